"""Speak a sentence with an unmodified Piper voice: python examples/speak.py [VOICE.onnx]"""

import json
import sys
import time
from pathlib import Path

import soundfile
from huggingface_hub import hf_hub_download

import convflow as cf

REPOSITORY, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# "The quick brown fox jumps over the lazy dog, and then runs back into the quiet forest."
PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ, ænd ðˈɛn ɹˈʌnz bˈæk ˌɪntʊ ðə kwˈaɪət fˈɔːɹɪst."

try:
    if len(sys.argv) > 1:
        model_path, config_path = sys.argv[1], f"{sys.argv[1]}.json"
    else:
        model_path, config_path = (hf_hub_download(REPOSITORY, name) for name in (VOICE, f"{VOICE}.json"))
    config = json.loads(Path(config_path).read_bytes())
    program = cf.compile(cf.load(model_path))
except Exception as error:
    sys.exit(
        f"Could not get the voice{' from the Hugging Face hub' * (len(sys.argv) == 1)}: {error}\n"
        "To use a local one, with its .onnx.json beside it: make demo VOICE=path/to/voice.onnx"
    )

# Piper's ids: a start mark, each phoneme followed by a gap, and an end mark.
ids = [1, 0, *(number for phoneme in PHONEMES for number in (*config["phoneme_id_map"][phoneme], 0)), 2]
scales = [config["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]

start = time.perf_counter()
samples = program.run({"input": [ids], "input_lengths": [len(ids)], "scales": scales})["output"].ravel()
seconds = time.perf_counter() - start

rate = config["audio"]["sample_rate"]
soundfile.write("speech.wav", samples, rate)
duration = len(samples) / rate
print(f"Wrote speech.wav: {duration:.1f} s in {seconds:.2f} s, {duration / seconds:.0f} times faster than real time")
