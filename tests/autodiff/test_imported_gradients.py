"""Gradients through the operators of ONNX and TensorFlow files."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from support import models
from support.gradients import Checker, check, difference, normal
from support.models import node
from support.tensorflow import GraphDef
from support.tensorflow_flow import counted
from torch.nn import functional

import convflow as cf

slow = pytest.mark.slow


def function_of(nodes, feeds, constants=None, open_axes="all", opset=20):
    """An ONNX model's output as a function of its inputs."""
    model = cf.load(models.model(nodes, feeds, constants, open_axes=open_axes, opset=opset)).as_function()
    return lambda *args: model({}, dict(zip(feeds, args, strict=True)))["y"]


def assert_follows_differences(function, *args):
    both = cf.jit(cf.value_and_grad(lambda *args: cf.sum(cf.sin(function(*args))), tuple(range(len(args)))))
    for index, gradient in enumerate(both(*args)[1]):
        direction = normal(*gradient.shape, seed=3)
        slope = difference(lambda *moved: both(*moved)[0], args, {index: direction})
        np.testing.assert_allclose((gradient * direction).sum(), slope, rtol=1e-5, atol=1e-7)


ACTIVATIONS = {
    "Softplus": lambda x: functional.softplus(x, threshold=500),
    "Elu": functional.elu,
    "Gelu": functional.gelu,
    "LeakyRelu": functional.leaky_relu,
    "Erf": torch.erf,
    "Mish": functional.mish,
    "Selu": functional.selu,
    "Softsign": functional.softsign,
    "HardSwish": functional.hardswish,
}


@pytest.mark.parametrize(
    "name", [name if index < 2 else pytest.param(name, marks=slow) for index, name in enumerate(ACTIVATIONS)]
)
def test_activations_at_zero_and_far_out(name):
    x = np.array([0.0, -1000, 1000, 25, -25, *normal(7)])
    check(function_of([node(name, "x")], {"x": x}), ACTIVATIONS[name], x, differences=False, tolerance=1e-6)


@pytest.mark.parametrize(
    ("mode", "scale", "corners"),
    [
        ("linear", 2, False),
        pytest.param("nearest", 2, None, marks=slow),
        *(
            pytest.param(*case, marks=slow)
            for case in (("cubic", 3, True), ("linear", 3, True), ("linear", 0.5, False))
        ),
    ],
)
def test_resizing(mode, scale, corners):
    rule = {"coordinate_transformation_mode": "align_corners"} if corners else {}
    scales = {"scales": np.array([1, 1, scale, scale], np.float32)}
    function = function_of([node("Resize", "x _ scales", mode=mode, **rule)], {"x": normal(1, 2, 4, 6)}, scales)
    theirs = mode if mode == "nearest" else f"bi{mode}"
    checker = Checker(function, lambda x: functional.interpolate(x, None, scale, theirs, corners))
    for shape in ((1, 2, 4, 6), (2, 1, 2, 8)):
        checker(normal(*shape))


@pytest.mark.parametrize("reduction", ["none", *(pytest.param(x, marks=slow) for x in ("mul", "add", "max", "min"))])
def test_scatters_with_repeated_indices(reduction):
    indices, data, updates = np.array([[0, 2], [0, 1], [0, 2]]), normal(3, 2), normal(3, 2, seed=1)
    scatter = node("ScatterElements", "data indices updates", reduction=reduction)
    function = function_of([scatter], {"data": data, "updates": updates}, {"indices": indices})
    assert_follows_differences(function, data, updates)
    if theirs := {"mul": "prod", "max": "amax"}.get(reduction):
        reference = lambda data, updates: data.scatter_reduce(0, torch.tensor(indices), updates, theirs)  # noqa: E731
        check(function, reference, [[2.0, 0], [0, 1], [3, 1]], [[0.0, 1], [2, 1], [2, 0]], differences=False)


@slow
@pytest.mark.parametrize(
    ("operator", "shapes", "constants"),
    [
        (node("Pad", "a pads b"), [(2, 3), ()], {"pads": [1, 0, 2, 3]}),
        (node("Det", "a"), [(2, 3, 3)], {}),
        (node("Mod", "a b", fmod=1), [(9,), (9,)], {}),
        (node("PRelu", "a b"), [(2, 3), (3,)], {}),
        (node("Clip", "a b c"), [(30,), (), ()], {}),
        (node("ReduceLogSumExp", "a axes"), [(3, 4)], {"axes": [1]}),
        (node("ReduceL2", "a axes"), [(3, 4)], {"axes": [1]}),
        (node("TopK", "a k", "y places"), [(3, 6)], {"k": [2]}),
        (node("GridSample", "a b"), [(1, 2, 4, 5), (1, 3, 3, 2)], {}),
        (node("DFT", "a"), [(2, 6, 1)], {}),
        (node("Einsum", "a b", equation="ii,ij->j"), [(3, 3), (3, 4)], {}),
    ],
    ids=lambda item: getattr(item, "op_type", ""),
)
def test_other_operators(operator, shapes, constants):
    feeds = {name: normal(*shape, seed=ord(name)) for name, shape in zip("abc", shapes, strict=False)}
    assert_follows_differences(function_of([operator], feeds, constants, ()), *feeds.values())


def lstm(x, w, r):
    hidden = memory = torch.zeros(x.shape[1], r.shape[-1], dtype=x.dtype)
    outputs = []
    for step in x:
        admitted, shown, kept, new = (step @ w[0].T + hidden @ r[0].T).chunk(4, 1)
        memory = kept.sigmoid() * memory + admitted.sigmoid() * new.tanh()
        outputs.append(hidden := shown.sigmoid() * memory.tanh())
    return torch.stack(outputs)[:, None]


def test_an_lstm_of_any_length():
    feeds = {"x": normal(5, 2, 3), "w": normal(1, 16, 3), "r": normal(1, 16, 4)}
    function = function_of([node("LSTM", "x w r", hidden_size=4)], feeds, open_axes=[0])
    checker = Checker(function, lstm)
    for steps in (5, 1):
        checker(normal(steps, 2, 3), feeds["w"], feeds["r"])


@slow
def test_an_lstm_has_one_product_in_each_trip_and_packs_nothing_there(monkeypatch, capsys):
    monkeypatch.setenv("CONVFLOW_DEBUG", "graph")
    feeds = {"x": normal(5, 2, 3), "w": normal(1, 16, 3), "r": normal(1, 16, 4)}
    function = function_of([node("LSTM", "x w r", hidden_size=4)], feeds, open_axes=[0])
    cf.grad(lambda *args: cf.sum(function(*args)), (0, 1, 2))(*feeds.values())
    lines = capsys.readouterr().err.partition("lowered graph")[2].splitlines()
    depth = min(len(line) - len(line.lstrip()) for line in lines if "While" in line)
    in_trips = "\n".join(line for line in lines if line[: depth + 1].isspace())
    assert [in_trips.count(name) for name in ("CpuGemm(", "CpuWeightGradient(", "Pad(", "Dense(")] == [2, 0, 0, 0]


@slow
@pytest.mark.parametrize(
    ("kind", "gates", "options"),
    [
        ("GRU", 3, {"direction": "reverse"}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("RNN", 1, {"direction": "bidirectional"}),
        ("LSTM", 4, {"direction": "bidirectional"}),
    ],
)
def test_recurrent_layers_with_lengths(kind, gates, options):
    ways = 2 if options.get("direction") == "bidirectional" else 1
    shapes = {"x": (5, 2, 3), "w": (ways, 4 * gates, 3), "r": (ways, 4 * gates, 4), "b": (ways, 8 * gates)}
    feeds = {name: normal(*shape) for name, shape in {**shapes, "h": (ways, 2, 4)}.items()}
    layer = node(kind, "x w r b lengths h", hidden_size=4, **options)
    assert_follows_differences(function_of([layer], feeds, {"lengths": np.int32([5, 3])}, ()), *feeds.values())


def test_a_loop_with_stacked_results_that_ends_early():
    inputs = [models.declare(name, x) for name, x in (("i", np.int64(0)), ("going", True), ("h", normal(3)))]
    steps = [
        node("Mul", "h a", "next"),
        node("Cos", "next", "row"),
        node("ReduceL1", "next", "size", keepdims=0),
        node("Less", "size limit", "again"),
    ]
    body = models.graph(steps, inputs, "again next row")
    nodes = [node("Loop", "most yes x", "last rows", body=body), node("Mul", "rows last")]
    feeds, constants = {"x": normal(3), "a": np.full(3, 1.4)}, {"most": 50, "yes": True, "limit": 9.0}
    assert_follows_differences(function_of(nodes, feeds, constants, ()), *feeds.values())


@slow
@pytest.mark.parametrize("grows", [False, True])
def test_a_tensorflow_loop_over_tensor_arrays(grows):
    graph, double = GraphDef(), np.dtype(np.float64)
    x, a = graph.placeholder("x", "float64", [-1, 2]), graph.placeholder("a", "float64", [2])
    count = graph.add("StridedSlice", graph.add("Shape", x), [0], [1], [1], shrink_axis_mask=1)
    places = graph.add("Range", 0, count, 1)
    source = graph.add("TensorArrayV3", count, dtype=double)
    filled = graph.add("TensorArrayScatterV3", source, places, x, f"{source}:1")
    target = graph.add("TensorArrayV3", 0 if grows else count, dtype=double, dynamic_size=grows)

    def step(i, h, flow, a, source, filled, target):
        row = graph.add("TensorArrayReadV3", source, i, filled, dtype=double)
        h = graph.add("Tanh", graph.add("Add", graph.add("Mul", h, a), row))
        return h, graph.add("TensorArrayWriteV3", target, i, h, flow)

    _, flow = counted(graph, "frame", count, [a, f"{target}:1"], [a, source, filled, target], step)
    rows = graph.add("TensorArrayGatherV3", target, places, flow, dtype=double)
    graph.add("Mul", rows, graph.add("StopGradient", a), name="y")
    model = graph.load().as_function(["y"])

    def reference(x, a):
        h, rows = a, []
        for row in x:
            rows.append(h := (h * a + row).tanh())
        return torch.stack(rows) * a.detach()

    checker = Checker(lambda x, a: model({}, {"x": x, "a": a})["y"], reference)
    for length in (4, 1):
        checker(normal(length, 2), normal(2), differences=False)


@slow
def test_calls_of_one_model_share_a_program_and_those_of_another_do_not():
    x = normal(3)
    square, cube = (function_of([node("Pow", "x p")], {"x": x}, {"p": power}) for power in (2.0, 3.0))
    np.testing.assert_allclose(cf.grad(lambda x: cf.sum(cube(x)))(x), 3 * x**2)
    cf.grad(lambda x: cf.sum(square(x)))(x)
    before = cf.compilations()
    np.testing.assert_allclose(cf.grad(lambda x: cf.sum(square(x)))(x[1:]), 2 * x[1:])
    assert cf.compilations() == before


def test_what_has_no_gradient_is_named():
    unique = helper.make_node("Unique", ["x"], ["y"], name="distinct")
    with pytest.raises(cf.UnsupportedError, match=r"'distinct' \(Unique\).*no gradient"):
        cf.grad(lambda x: cf.sum(function_of([unique], {"x": normal(3)})(x)))(normal(3))
    nodes = [helper.make_node("Cast", ["x"], ["n"], "rounding", to=TensorProto.INT32), node("CastLike", "n x")]
    with pytest.raises(cf.UnsupportedError, match=r"'rounding' \(Cast\).*no gradient"):
        cf.grad(lambda x: cf.sum(function_of(nodes, {"x": normal(3)})(x)))(normal(3))
