"""Unmodified programs written for ONNX Runtime. `python -m support.clients ENGINE CLIENT IN.npz OUT.npz` runs one.

Each takes arrays and returns arrays. It runs in a process of its own, because a process has one `onnxruntime`.
"""

import sys
from pathlib import Path

import numpy as np


def piper_tts(voice, text):
    from piper import PiperVoice, SynthesisConfig

    # Asking for alignments makes Piper patch the model, and open it from bytes.
    speaker = PiperVoice.load(str(voice), include_alignments=True)
    chunks = list(
        speaker.synthesize(str(text), SynthesisConfig(noise_scale=0, noise_w_scale=0), include_alignments=True)
    )
    return {
        "samples": np.concatenate([chunk.audio_float_array for chunk in chunks]),
        "phoneme_samples": np.concatenate([chunk.phoneme_id_samples for chunk in chunks]),
    }


def silero_vad(samples):
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, audio = load_silero_vad(onnx=True), torch.from_numpy(samples)
    return {
        "speech": [(span["start"], span["end"]) for span in get_speech_timestamps(audio, model)],
        "chances": model.audio_forward(audio, 16000).numpy(),
        "chances_in_a_batch_at_8_kHz": model.audio_forward(torch.stack([audio[::2], audio[::2].flip(0)]), 8000).numpy(),
    }


def rapidocr(image):
    import rapidocr

    models = Path(rapidocr.__file__).parent / "models"
    files = {"Det": "PP-OCRv6_det_small", "Cls": "ch_ppocr_mobile_v2.0_cls_mobile", "Rec": "PP-OCRv6_rec_small"}
    params = {f"{stage}.model_path": str(models / f"{name}.onnx") for stage, name in files.items()}
    result = rapidocr.RapidOCR(params=params | {"Det.limit_side_len": 160})(image)
    return {"lines": result.txts, "boxes": result.boxes, "scores": result.scores}


if __name__ == "__main__":
    engine, client, arguments, results = sys.argv[1:]
    if engine == "convflow":
        import convflow.onnxruntime

        convflow.onnxruntime.install()
    np.savez(results, **globals()[client](**np.load(arguments)))
    assert sys.modules["onnxruntime"].InferenceSession.__module__.startswith(engine)
