"""Pooling, normalisation, resizing, recurrence, spectra and sorting, each alone, against ONNX Runtime."""

from collections.abc import Iterator

import numpy as np
from engines import on_convflow, on_onnxruntime
from racing import Settings, milliseconds, print_header, print_row, race
from support.models import model, node, normal

IMAGE = (1, 64, 112, 112)


def single(op_type: str, shape: tuple[int, ...], *constants: np.ndarray | None, outputs: str = "y", **attributes):
    """A model of one node, and its feeds."""
    names = ["_" if array is None else f"constant{number}" for number, array in enumerate(constants)]
    arrays = {name: array for name, array in zip(names, constants, strict=True) if array is not None}
    feeds = {"x": normal(*shape)}
    return model([node(op_type, " ".join(["x", *names]), outputs, **attributes)], feeds, arrays, opset=19), feeds


def cases() -> Iterator[tuple[str, tuple[bytes, dict[str, np.ndarray]]]]:
    yield "MaxPool 3x3/2, 64x112x112", single("MaxPool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    yield "AveragePool 2x2/2, 64x112x112", single("AveragePool", IMAGE, kernel_shape=[2, 2], strides=[2, 2])
    yield "GlobalAveragePool, 64x112x112", single("GlobalAveragePool", IMAGE)
    yield "InstanceNormalization, 64x112x112", single("InstanceNormalization", IMAGE, normal(64), normal(64))
    yield "LayerNormalization, 1500x384", single("LayerNormalization", (1, 1500, 384), normal(384), normal(384))
    for mode in ("nearest", "linear", "cubic"):
        yield f"Resize {mode} x2, 64x112x112", single("Resize", IMAGE, None, np.float32([1, 1, 2, 2]), mode=mode)
    for kind, gates in (("LSTM", 4), ("GRU", 3)):
        for batch, hidden in ((1, 64), (1, 256), (16, 256)):
            weights = normal(1, gates * hidden, hidden) * hidden**-0.5
            layer = single(kind, (500, batch, hidden), weights, weights[:, ::-1], hidden_size=hidden)
            yield f"{kind}, 500 steps, batch {batch}, {hidden} units", layer
    for frame, step in ((512, 160), (2048, 512)):
        yield f"STFT {frame}/{step}, 160000", single("STFT", (1, 160000, 1), np.int64(step), normal(frame))
    yield "DFT, 65536", single("DFT", (1, 65536, 2))
    yield "TopK 10 of 50000, 16 rows", single("TopK", (16, 50000), np.int64([10]), outputs="y places")


def run(settings: Settings) -> None:
    engines = {"convflow": on_convflow, "ONNX Runtime": on_onnxruntime}
    for threads in settings.threads:
        columns = ["Operator", *(f"{name} ms" for name in engines), "Over ONNX Runtime"]
        print_header(f"Single operators, {threads} thread{'s' * (threads > 1)}", columns)
        for name, (data, feeds) in cases():
            if settings.wants(name):
                runners = {engine: prepare(data, feeds, threads) for engine, prepare in engines.items()}
                ours, theirs = race(runners, settings.rounds, tolerance=1e-3).values()
                print_row(name, milliseconds(ours), milliseconds(theirs), f"{theirs / ours:.2f}x")
