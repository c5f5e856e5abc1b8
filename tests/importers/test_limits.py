"""The stated limits, and that work grows only linearly below them."""

import os
import sys
import tracemalloc
from functools import partial
from itertools import pairwise
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import helper
from support import ROOT
from support.chains import LINKS, X, calls_in, onnx_chain, own_constant, tensorflow_chain
from support.models import graph, ints, model, node, run
from support.tensorflow import GraphDef
from support.tensorflow_flow import counted

import convflow as cf
from convflow import limits

ONE = {"x": np.float32(1)}


def onnx_calls(depth, width, leaf=()):
    """Each function calls the next `width` times."""
    proto = onnx.load_from_string(model([node("f1", "x", domain="own")], ONE))
    for level in range(1, depth + 1):
        names = ["x", *(f"t{index}" for index in range(1, width)), "y"]
        calls = [node(f"f{level + 1}", a, b, domain="own") for a, b in pairwise(names)]
        body = calls if level < depth else [*leaf, node("Neg", "x")]
        proto.functions.append(helper.make_function("own", f"f{level}", ["x"], ["y"], body, []))
    return proto.SerializeToString()


def tensorflow_calls(depth, width):
    proto = GraphDef()
    for level in range(1, depth + 1):
        function, value = proto.function(f"f{level}", x="float32"), "x"
        for _ in range(width if level < depth else 0):
            value = f"{function.add(f'f{level + 1}', value)}:result_0:0"
        function.returns(value if level < depth else f"{function.add('Neg', value)}:y:0")
    proto.add("f1", proto.placeholder("x", shape=[]))
    return proto.bytes()


def onnx_branches(depth):
    proto = onnx.load_from_string(model([], ONE | {"p": True}, outputs="y0"))
    inner = proto.graph
    for level in range(depth):
        inner.node.append(node("If", "p", f"y{level}", else_branch=graph([node("Abs", "x", "e")], outputs="e")))
        inner = inner.node[0].attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        inner.output.add(name=f"y{level + 1}")
    inner.node.append(node("Neg", "x", f"y{depth}"))
    return proto.SerializeToString()


def tensorflow_branches(depth):
    proto = GraphDef()
    other, taken = (proto.function(name, p="bool", x="float32") for name in ("other", "f0"))
    other, taken = other.returns("x"), taken.returns(f"{taken.add('Neg', 'x')}:y:0")
    for level in range(1, depth):
        function = proto.function(f"f{level}", p="bool", x="float32")
        taken = function.returns(f"{function.add('If', 'p', 'p', 'x', then_branch=taken, else_branch=other)}:output:0")
    p, x = proto.placeholder("p", "bool", []), proto.placeholder("x", shape=[])
    proto.add("If", p, p, x, then_branch=taken, else_branch=other)
    return proto.bytes()


def assert_refused_quickly(data, cause):
    def load():
        with pytest.raises(cf.LimitError, match=cause):
            cf.load(data)

    load()  # imports the reader
    assert calls_in(load).total() < 100 * len(data)


@pytest.mark.parametrize("make", [onnx_calls, tensorflow_calls])
def test_functions_that_nest_or_multiply(make):
    assert run(make(limits.MAX_CALL_DEPTH, 1), ONE) == [-1]
    assert_refused_quickly(make(limits.MAX_CALL_DEPTH + 1, 1), "calls nest over 64 deep")
    assert_refused_quickly(make(400, 1), "calls nest over 64 deep")
    assert_refused_quickly(make(40, 2), "over 2,000,000 nodes")


@pytest.mark.parametrize("make", [onnx_branches, tensorflow_branches])
def test_branches_that_nest(make):
    assert run(make(limits.MAX_NESTING), ONE | {"p": np.array(True)}) == [-1]
    for depth in (limits.MAX_NESTING + 1, 60):
        assert_refused_quickly(make(depth), "nest over 30 deep")


def tensorflow_frames(depth):
    proto = GraphDef()
    x = proto.placeholder("x", shape=[])
    for level in range(depth):
        x = proto.add("Enter", x, frame_name=f"f{level}")
    for _ in range(depth):
        x = proto.add("Exit", x)
    proto.add("Neg", x)
    return proto.bytes()


def test_frames_that_nest():
    assert run(tensorflow_frames(limits.MAX_NESTING), ONE) == [-1]
    for depth in (limits.MAX_NESTING + 1, 300):
        assert_refused_quickly(tensorflow_frames(depth), "loops nest over 30 deep")


def tensorflow_switches(depth):
    """Each passes on the magnitude of a number other than zero."""
    proto = GraphDef()
    x, others = proto.placeholder("x", shape=[]), []
    for _ in range(depth):
        others.append(proto.add("Switch", x, proto.add("Cast", x, DstT=np.dtype(bool))))
        x = proto.add("Abs", f"{others[-1]}:1")
    for other in reversed(others):
        x = proto.add("Merge", other, x)
    proto.add("Neg", x)
    return proto.bytes()


def test_switches_that_nest(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SWITCH_NESTING", 5)
    assert run(tensorflow_switches(5), ONE) == [-1]
    with pytest.raises(cf.LimitError, match="nest over 5 deep"):
        run(tensorflow_switches(6), ONE)


@pytest.mark.slow
def test_switches_that_nest_as_deeply_as_allowed():
    assert run(tensorflow_switches(limits.MAX_SWITCH_NESTING), ONE) == [-1]
    with pytest.raises(cf.LimitError, match="nest over 1,000 deep"):
        run(tensorflow_switches(3 * limits.MAX_SWITCH_NESTING), ONE)


def test_a_graph_attribute_counts_for_each_use():
    choice, call = node("If", "p"), node("Neg", "x", "y0")
    for name in ("then_branch", "else_branch"):
        choice.attribute.add(name=name, ref_attr_name="g", type=onnx.AttributeProto.GRAPH)
    for level in range(25):
        call = node("twice", "p", f"y{level + 1}", domain="own", g=graph([call], outputs=f"y{level}"))
    proto = onnx.load_from_string(model([call], ONE | {"p": True}, outputs="y25"))
    proto.functions.append(helper.make_function("own", "twice", ["p"], ["y"], [choice], [], ["g"]))
    assert_refused_quickly(proto.SerializeToString(), "nodes")


@pytest.mark.parametrize("make", [onnx_chain, tensorflow_chain])
def test_plain_nodes_count_too(make, monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 50)
    assert_refused_quickly(make("add", 51), "over 50 nodes")


def test_tensors_that_the_file_does_not_hold(monkeypatch, tmp_path):
    proto = onnx.load_from_string(model([node("Neg", "w")], {}))
    values, indices = (onnx.numpy_helper.from_array(array, "w") for array in (np.float32([1]), ints(0)))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2**20, 2**20]))
    assert_refused_quickly(proto.SerializeToString(), "sparse tensor 'w'")
    table = node("Constant", "", "c", value=onnx.numpy_helper.from_array(np.zeros(1 << 16)))
    assert_refused_quickly(onnx_calls(15, 2, [table]), "once inlined")

    monkeypatch.setattr(limits, "MAX_UNSTORED_BYTES", 10_000)
    filled, proto = GraphDef(), onnx.load_from_string(model([node("Neg", "w0")], {}))
    for index in range(5):
        tensor = {"dtype": 1, "float_val": [1, 2], "tensor_shape": {"dim": [{"size": 1000}]}}
        value = filled.proto.node.add(name=f"w{index}", op="Const").attr["value"]
        value.CopyFrom(type(value)(tensor=tensor))
        place = {"data_location": 1, "external_data": [{"key": "location", "value": "w.bin"}]}
        proto.graph.initializer.add(name=f"w{index}", data_type=1, dims=[1000], **place)
    (tmp_path / "w.bin").write_bytes(bytes(4000))
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    for source in (filled.bytes(), tmp_path / "m.onnx"):
        with pytest.raises(cf.LimitError, match="more than its files hold"):
            cf.load(source)


def test_folding_stops_at_its_limit_and_a_huge_tensor_is_refused(monkeypatch, tmp_path):
    def doubling(times):
        nodes = [node("Concat", f"t{index} t{index}", f"t{index + 1}", axis=0) for index in range(times)]
        return model([*nodes, node("ReduceSum", f"t{times}")], {}, {"t0": np.float32([1, 2])})

    monkeypatch.setenv("CONVFLOW_CACHE_DIR", str(tmp_path))  # trimming the other tests' entries takes megabytes
    monkeypatch.setattr(limits, "MAX_FOLDED_BYTES", 1 << 16)
    assert run(doubling(16), {})[0] == 3 << 16
    tracemalloc.start()
    try:
        with pytest.raises(cf.LimitError, match=r"'t38' \(Concat\).*bytes"):
            run(doubling(60), {})
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_the_manual_states_the_limits():
    page = (ROOT / "docs" / "limits.md").read_text()
    depths = limits.MAX_NESTING, limits.MAX_SWITCH_NESTING, limits.MAX_CALL_DEPTH
    counts = [f"| {count:,} " for count in (limits.MAX_NODES, *depths)]
    sizes = f"{limits.MAX_UNSTORED_BYTES >> 30} GiB", f"{limits.MAX_TENSOR_BYTES >> 40} TiB"
    folded = f"{limits.MAX_FOLDED_BYTES >> 20} MiB, and {limits.FOLDED_PER_STORED_BYTE} bytes"
    assert [text for text in (*counts, *sizes, folded) if text not in page] == []


def assert_linear(action, length):
    """At three times the length, a function that is called quadratically often would be called ninefold."""
    # An empty cache, or the occasional look through all its entries would be counted.
    with TemporaryDirectory() as folder, mock.patch.dict(os.environ, CONVFLOW_CACHE_DIR=folder):
        short, long = (calls_in(partial(action, count)) for count in (length, 3 * length))
    assert long.total() < 3.6 * short.total()
    assert [code for code, count in long.items() if count > 5 * short[code] + 3000] == []


def run_chain(data):
    return run(data, {"x": X})[0]


@pytest.mark.parametrize("make", [onnx_chain, tensorflow_chain])
@pytest.mark.parametrize("kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind != "views")) for kind in LINKS])
def test_work_is_linear_in_the_length_of_a_chain(make, kind):
    run_chain(make(kind, 6))  # compiles the kernels
    # The first stretch of additions is cheaper than the others: no kernel is there yet for them to join.
    assert_linear(lambda length: run_chain(make(kind, length)), 500 if kind.startswith("add") else 150)


def in_a_row(count, link):
    proto = GraphDef()
    x = proto.placeholder("x", shape=[])
    for index in range(count):
        x = link(proto, x, index)
    proto.add("Neg", x)
    return proto.bytes()


def one_branch(proto, x, index):
    sides = proto.add("Switch", x, proto.add("Cast", x, DstT=np.dtype(bool)))
    return proto.add("Merge", proto.add("Neg", sides), proto.add("Abs", f"{sides}:1"))


def one_loop(proto, x, index):
    return counted(proto, f"f{index}", 2, [x], [], lambda trip, x: [proto.add("Neg", x)])[0]


@pytest.mark.slow
@pytest.mark.parametrize("link", [one_branch, one_loop])
def test_work_is_linear_in_the_number_of_branches_and_loops(link):
    assert run(in_a_row(3, link), ONE) == [-1]
    assert_linear(lambda count: run(in_a_row(count, link), ONE), 60)


@pytest.mark.slow
def test_a_long_chain_of_views_leads_into_a_convolution_and_streams():
    turns = [
        ("Transpose", "{}", {"perm": [1, 0, 2]}),
        ("Unsqueeze", "{} zero", {}),
        ("Transpose", "{}", {"perm": [1, 0, 2, 3]}),
        ("Squeeze", "{} zero", {}),
    ]
    links = enumerate(turns * 400)
    nodes = [node(op, operands.format(f"t{i}"), f"t{i + 1}", **attributes) for i, (op, operands, attributes) in links]
    x, constants = np.float32([[[1, 2, 4, 8]]]), {"zero": ints(0), "w": np.float32([[[1, 10]]])}
    data = model([*nodes, node("Conv", f"t{len(nodes)} w")], {"t0": x}, constants, open_axes=[2])
    assert run(data, {"t0": x})[0].tolist() == [[[21, 42, 84]]]
    assert cf.stream(cf.load(data), axes={"t0": 2}).push({"t0": x})["y"].tolist() == [[[21, 42, 84]]]


def sizing_chain(op_type, operands, length, **attributes):
    nodes = [node(op_type, operands.format(f"t{index}"), f"t{index + 1}", **attributes) for index in range(length)]
    constants = {"one": ints(1), "last": ints(-1), "end": ints(2**62), "w": np.float32([[[1]]]), "swap": ints(1, 0)}
    x = np.arange(5000, dtype=np.float32).reshape(1, 1, -1) if op_type != "Gather" else ints(0, 1, 1)
    return run(model(nodes, {"t0": x}, constants, f"t{length}", open_axes=[-1]), {"t0": x})[0].ravel().tolist()


@pytest.mark.slow
def test_sizes_and_indices_that_each_depend_on_the_last():
    assert sizing_chain("Slice", "{} one end last", 1200) == [*range(1200, 5000)]
    assert sizing_chain("Conv", "{} w", 70, strides=[3]) == [0]
    assert sizing_chain("Gather", "swap {}", 601) == [1, 0, 0]
    short, long = (calls_in(lambda n=n: sizing_chain("Slice", "{} one end last", n)).total() for n in (150, 450))
    assert long < 3.6 * short


@pytest.mark.slow
@pytest.mark.parametrize("make", [onnx_chain, tensorflow_chain])
def test_a_chain_of_100_000_nodes(make):
    np.testing.assert_array_equal(run_chain(make("identity", 100_000)), X)


@pytest.mark.slow
@pytest.mark.parametrize("make", [onnx_chain, tensorflow_chain])
def test_a_chain_of_arithmetic_that_is_deeper_than_the_stack(make):
    expected, length = X, 3 * sys.getrecursionlimit()
    for index in range(0, length, 3):
        expected = np.maximum(expected + own_constant(index), 0) * own_constant(index + 2)
    np.testing.assert_allclose(run_chain(make("arithmetic", length)), expected, rtol=1e-4)
