"""A weight that is not finite reaches only the outputs that it reaches in PyTorch, though kernels pad with zeros."""

import numpy as np
import pytest
import torch
from support.models import model, node, normal, run

import convflow as cf

LAYERS = [
    ((2, 6, 40), (6, 5, 4), {"stride": 2}),
    ((1, 64, 300), (64, 32, 16), {"stride": 8, "padding": 4}),
    ((1, 32, 50), (32, 32, 3), {"padding": 1, "dilation": 2}),
    ((2, 8, 9), (8, 1, 2), {"stride": 2, "output_padding": 1, "groups": 8}),
    ((2, 8, 7, 9), (8, 3, 3, 3), {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2}),
]


def spoilt(shape, value):
    w = normal(*shape, seed=1)
    w.flat[0], w.flat[-1] = value, -value
    return w


def assert_as_in_pytorch(actual, x, w, **options):
    convolve = getattr(torch, f"conv_transpose{x.ndim - 2}d")
    expected = convolve(torch.from_numpy(x).double(), torch.from_numpy(w).double(), **options)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(("x_shape", "w_shape", "options"), LAYERS)
def test_fed_and_constant_weights(every_cpu, monkeypatch, x_shape, w_shape, options):
    monkeypatch.setenv("CONVFLOW_CHECK", "1")
    x, convolve = normal(*x_shape), getattr(cf, f"conv_transpose{len(x_shape) - 2}d")
    for w in (spoilt(w_shape, value) for value in (np.inf, 1, np.nan)):
        assert_as_in_pytorch(convolve(x, w, **options), x, w, **options)
    assert_as_in_pytorch(cf.jit(lambda x: convolve(x, w, **options))(x), x, w, **options)


@pytest.mark.parametrize("value", [1, np.inf])
def test_in_tiles(value):
    feeds = {"x": normal(1, 8, 30_000), "w": spoilt((8, 8, 4), value)}
    nodes = [node("ConvTranspose", "x w", "wide", strides=[2]), node("Neg", "wide")]
    program = cf.compile(cf.load(model(nodes, feeds)), memory_limit="500KB")
    (y,) = program.run(feeds).values()
    assert_as_in_pytorch(-y, *feeds.values(), stride=2)
    assert max(row.calls for row in program.profile(feeds)) > 1


def test_on_a_gpu(gpu):
    feeds = {"x": normal(1, 8, 30), "w": spoilt((8, 8, 4), np.inf)}
    (y,) = run(model([node("ConvTranspose", "x w", strides=[2])], feeds), feeds, device="cuda")
    assert_as_in_pytorch(y, *feeds.values(), stride=2)


def test_in_a_stream():
    x, w = normal(1, 8, 50), spoilt((8, 8, 4), np.inf)
    with cf.Graph() as graph:
        operands = cf.placeholder("float32", [1, 8, "time"], name="x"), cf.placeholder("float32", w.shape, name="w")
        y = cf.conv_transpose1d(*operands, stride=2)
    stream = cf.stream(graph, axes={"x": -1})
    pieces = [stream.push({"x": x[..., :20], "w": w}), stream.push({"x": x[..., 20:]}), stream.flush()]
    assert_as_in_pytorch(np.concatenate([piece[y.name] for piece in pieces], -1), x, w, stride=2)
