"""Teach a voice detector to hear alarms instead, and save it as ONNX: python examples/fine_tune.py [STEPS]

The model is Silero VAD, by the Silero Team, read from its package's files; ONNX Runtime runs the result. So first run
`pip install onnxruntime` and `pip install --no-deps 'silero-vad==6.3.*'`.
"""

import sys
from importlib.metadata import PackageNotFoundError, distribution

import numpy as np
import onnxruntime
from rich.progress import track

import convflow as cf

RATE, SAMPLES, SAVED = 16000, 576, "alarm_detector.onnx"


def sounds(rng, count):
    """The model's inputs for some frames of noise, and which of them have a beep in them."""
    beeps = rng.random((count, 1)) < 0.5
    turns = rng.uniform(800, 3000, (count, 1)) * np.arange(SAMPLES) / RATE + rng.random((count, 1))
    noise = rng.uniform(0.01, 0.1, (count, 1)) * rng.normal(size=(count, SAMPLES))
    audio = (noise + 0.2 * beeps * np.sin(2 * np.pi * turns)).astype("float32")
    return {"input": audio, "state": np.zeros((2, count, 128), "float32")}, beeps


def main(steps=200):
    original = str(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx"))
    graph, rate = cf.load(original), {"sr": np.array(RATE)}
    model, optimizer = graph.as_function("output"), cf.optim.Adam(2e-3)

    def cross_entropy(weights, inputs, beeps):
        heard = model(weights, inputs | rate)["output"]
        return -cf.mean(cf.log(cf.where(beeps, heard, 1 - heard) + 1e-6))

    @cf.jit
    def step(weights, state, inputs, beeps):
        return optimizer.update(cf.grad(cross_entropy)(weights, inputs, beeps), state, weights)

    # The file holds a network for each sample rate. Train this one's, but leave its Fourier transform as it is.
    weights = {name: array for name, array in graph.weights.items() if name.startswith(("16k/enc", "16k/dec"))}
    state, rng = optimizer.init(weights), np.random.default_rng(0)
    for _ in track(range(steps), "Fine-tuning"):
        weights, state = step(weights, state, *sounds(rng, 32))
    cf.save(graph.with_weights(weights), SAVED)

    (inputs, beeps), accuracies = sounds(rng, 500), []
    for path in (original, SAVED):
        (heard,) = onnxruntime.InferenceSession(path).run(["output"], inputs | rate)
        accuracies.append(np.mean((heard > 0.5) == beeps))
    print(f"Wrote {SAVED}. Its accuracy on ONNX Runtime is {accuracies[1]:.1%}; the original's is {accuracies[0]:.1%}")
    return accuracies


if __name__ == "__main__":
    try:
        main(*map(int, sys.argv[1:2]))
    except PackageNotFoundError:
        sys.exit("The model comes with its package: pip install --no-deps 'silero-vad==6.3.*'")
