"""The Piper voices, and a sentence for them."""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

VOICES = {
    "medium": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "high": "en/en_GB/cori/high/en_GB-cori-high.onnx",
}
SENTENCE = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ, ænd ðˈɛn ɹˈʌnz bˈæk ˌɪntʊ ðə kwˈaɪət fˈɔːɹɪst."
NOISE_OFF, NOISE_ON = (0, 1, 0), (0.667, 1, 0.8)


def voice_path(voice, suffix=""):
    return Path(hf_hub_download("rhasspy/piper-voices", VOICES[voice] + suffix))


def voice_feeds(voice, phonemes=SENTENCE, scales=NOISE_OFF):
    table = json.loads(voice_path(voice, ".json").read_text(encoding="utf-8"))["phoneme_id_map"]
    ids = [1, 0, *(number for phoneme in phonemes for number in (*table[phoneme], 0)), 2]
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.array(scales, np.float32)}
