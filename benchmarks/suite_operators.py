"""Pooling, normalisation, resizing, recurrence, spectra and sorting, each alone, against ONNX Runtime."""

from collections.abc import Iterator

import numpy as np
from engines import on_convflow, on_onnxruntime
from onnx import TensorProto, helper, numpy_helper
from racing import Settings, milliseconds, print_header, print_row, race

IMAGE = (1, 64, 112, 112)


def normal(*shape: int, scale: float = 1) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32) * np.float32(scale)


def single(op_type: str, shape: tuple[int, ...], *constants: np.ndarray | None, outputs: int = 1, **attributes):
    """A model of one node, and its feeds."""
    names = ["" if array is None else f"constant{number}" for number, array in enumerate(constants)]
    graph = helper.make_graph(
        [helper.make_node(op_type, ["x", *names], [f"y{number}" for number in range(outputs)], **attributes)],
        op_type,
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_empty_tensor_value_info("y0")],
        [
            numpy_helper.from_array(np.asarray(array), name)
            for name, array in zip(names, constants, strict=True)
            if name
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=10)
    return model.SerializeToString(), {"x": normal(*shape)}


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
            weights = normal(1, gates * hidden, hidden, scale=hidden**-0.5)
            model = single(kind, (500, batch, hidden), weights, weights[:, ::-1], hidden_size=hidden)
            yield f"{kind}, 500 steps, batch {batch}, {hidden} units", model
    for frame, step in ((512, 160), (2048, 512)):
        yield f"STFT {frame}/{step}, 160000", single("STFT", (1, 160000, 1), np.int64(step), normal(frame))
    yield "DFT, 65536", single("DFT", (1, 65536, 2))
    yield "TopK 10 of 50000, 16 rows", single("TopK", (16, 50000), np.int64([10]), outputs=2)


def run(settings: Settings) -> None:
    engines = {"convflow": on_convflow, "ONNX Runtime": on_onnxruntime}
    for threads in settings.threads:
        columns = ["Operator", *(f"{name} ms" for name in engines), "Over ONNX Runtime"]
        print_header(f"Single operators, {threads} thread{'s' * (threads > 1)}", columns)
        for name, (model, feeds) in cases():
            if settings.wants(name):
                runners = {engine: prepare(model, feeds, threads) for engine, prepare in engines.items()}
                ours, theirs = race(runners, settings.rounds, tolerance=1e-3).values()
                print_row(name, milliseconds(ours), milliseconds(theirs), f"{theirs / ours:.2f}x")
