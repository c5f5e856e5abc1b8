"""Speak typed text with the unmodified piper-tts package, running on convflow: python examples/say.py [TEXT]"""

import argparse
import sys

import numpy as np
import soundfile
from huggingface_hub import hf_hub_download

import convflow.onnxruntime

convflow.onnxruntime.install()  # before piper imports onnxruntime

REPOSITORY, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="*", help="by default, lines are read from standard input")
parser.add_argument("--voice", help="a Piper voice's .onnx file, with its .onnx.json beside it")
parser.add_argument("--output", default="speech.wav")
arguments = parser.parse_args()

try:
    from piper import PiperVoice
except ImportError:
    sys.exit("This example needs Piper: pip install piper-tts")

try:
    paths = (
        [arguments.voice] if arguments.voice else [hf_hub_download(REPOSITORY, VOICE + end) for end in ("", ".json")]
    )
    voice = PiperVoice.load(*paths)
except Exception as error:
    sys.exit(f"Could not get the voice: {error}\nTo use a local one: --voice path/to/voice.onnx")

if not arguments.text and sys.stdin.isatty():
    print("Type some lines, then press Ctrl-D.")
lines = [" ".join(arguments.text)] if arguments.text else sys.stdin
sentences = [chunk.audio_float_array for line in lines for chunk in voice.synthesize(line)]
if not sentences:
    sys.exit("There was nothing to say.")

samples, rate = np.concatenate(sentences), voice.config.sample_rate
soundfile.write(arguments.output, samples, rate)
print(f"Wrote {arguments.output}: {len(samples) / rate:.1f} s")
