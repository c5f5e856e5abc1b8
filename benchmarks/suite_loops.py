"""A million trips of scalar loops, against the same ONNX Loop in ONNX Runtime."""

import numpy as np
from engines import Runner, on_convflow, on_onnxruntime
from onnx import TensorProto, helper, numpy_helper
from racing import Settings, milliseconds, print_header, print_row, race

import convflow as cf

TRIPS = 1_000_000
FEEDS = {"n": np.array(TRIPS), "x": np.array(0, np.float32)}


def _scalar(name: str, element: int = TensorProto.FLOAT) -> object:
    return helper.make_tensor_value_info(name, element, [])


def _model(counted: bool, stacks: bool = False) -> bytes:
    """`x = x * 0.99999 + 1`, `n` times: by the Loop's own count, or by a counter that the body tests."""
    node = helper.make_node
    nodes = [node("Mul", ["v", "decay"], ["scaled"]), node("Add", ["scaled", "unit"], ["next"])]
    inputs = [_scalar("trip", TensorProto.INT64), _scalar("go", TensorProto.BOOL), _scalar("v")]
    outputs = [_scalar("again", TensorProto.BOOL), _scalar("next")]
    if counted:
        nodes.append(node("Identity", ["go"], ["again"]))
    else:
        nodes += [node("Add", ["i", "one"], ["j"]), node("Less", ["j", "n"], ["again"])]
        inputs.append(_scalar("i", TensorProto.INT64))
        outputs.append(_scalar("j", TensorProto.INT64))
    if stacks:
        nodes.append(node("Identity", ["next"], ["row"]))
        outputs.append(_scalar("row"))
    loop = node(
        "Loop",
        ["n", "true", "x"] if counted else ["", "true", "x", "zero"],
        ["y", "more"][: len(outputs) - 1],
        body=helper.make_graph(nodes, "body", inputs, outputs),
    )
    constants = {"decay": np.float32(0.99999), "unit": np.float32(1), "zero": 0, "one": 1, "true": True}
    graph = helper.make_graph(
        [loop],
        "loop",
        [_scalar("n", TensorProto.INT64), _scalar("x")],
        [helper.make_empty_tensor_value_info("more" if stacks else "y")],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10).SerializeToString()


def _while_loop() -> Runner:
    with cf.Graph() as graph:
        n, x = cf.placeholder("int64", [], name="n"), cf.placeholder("float32", [], name="x")
        _, y = cf.while_loop(lambda i, v: i < n, lambda i, v: (i + 1, v * 0.99999 + 1), (0, x))
    program = cf.compile(graph, outputs=[y], threads=1)
    return lambda: program.run(FEEDS)[y.name]


def run(settings: Settings) -> None:
    print_header("A million trips of a scalar loop", ["Loop", "convflow, ms", "ONNX Runtime, ms", "Times as fast"])
    cases = {
        "Loop with a count": _model(counted=True),
        "Loop with a condition": _model(counted=False),
        "Loop with a scan output": _model(counted=True, stacks=True),
        "cf.while_loop": _model(counted=False),
    }
    for name, model in cases.items():
        if settings.wants(name):
            ours = _while_loop() if name == "cf.while_loop" else on_convflow(model, FEEDS, 1)
            runners = {"convflow": ours, "ONNX Runtime": on_onnxruntime(model, FEEDS, 1)}
            mine, theirs = race(runners, settings.rounds).values()
            print_row(name, milliseconds(mine), milliseconds(theirs), f"{theirs / mine:.0f}")
