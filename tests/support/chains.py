"""Long chains of nodes in both formats, and the work that they take, counted without a clock."""

import sys
from collections import Counter

import numpy as np

from support.models import ints, model, node
from support.tensorflow import GraphDef

X = np.float32([[1, -2], [3, 4]])

# A link: its operator in ONNX and in TensorFlow, and its second operand.
LINKS = {
    "add": [("Add", "AddV2", "one")],
    "add the input": [("Add", "AddV2", "x")],
    "arithmetic": [("Add", "AddV2", "own"), ("Relu", "Relu", None), ("Mul", "Mul", "own")],
    "identity": [("Identity", "Identity", None)],
    "multiply": [("MatMul", "MatMul", "swap")],
    "views": [("Transpose", "Transpose", "turn"), ("Reshape", "Reshape", "row"), ("Reshape", "Reshape", "square")],
    "softmax": [("Softmax", "Softmax", None)],
    "gather": [("Gather", "Gather", "turn")],
    "residual": [("Tanh", "Tanh", None), ("Add", "AddV2", "previous")],
}
CONSTANTS = {
    "one": np.float32(1),
    "swap": np.float32([[0, 1], [1, 0]]),
    "turn": ints(1, 0),
    "row": ints(1, -1),
    "square": ints(-1, 2),
}


def own_constant(index):
    return np.float32([0.99, 0.98]) - np.float32(index / 1e6)


def _constants(kind, length):
    own = (index for index in range(length) if LINKS[kind][index % len(LINKS[kind])][2] == "own")
    return CONSTANTS | {f"own{index}": own_constant(index) for index in own}


def _links(kind, length):
    for index in range(length):
        onnx_op, tf_op, other = LINKS[kind][index % len(LINKS[kind])]
        first = f"t{index - 1}" if index else "x"
        second = {"previous": f"t{index - 2}" if index > 1 else "x", "own": f"own{index}"}.get(other, other)
        yield onnx_op, tf_op, [first, *filter(None, [second])], f"t{index}"


def onnx_chain(kind, length):
    nodes = [
        node(op, " ".join(inputs[: 1 if op == "Transpose" else 2]), name)
        for op, _, inputs, name in _links(kind, length)
    ]
    return model(nodes, {"x": X}, _constants(kind, length), f"t{length - 1}", open_axes=[0])


def tensorflow_chain(kind, length):
    graph = GraphDef()
    graph.placeholder("x", shape=[None, 2])
    for name, array in _constants(kind, length).items():
        graph.constant(array, name=name)
    for _, op, inputs, name in _links(kind, length):
        graph.add(op, *inputs, name=name)
    return graph.bytes()


def calls_in(action):
    """How often each function, Python's or C's, is called or resumed."""
    counts = Counter()

    def count(frame, event, argument):
        if event in ("call", "c_call"):
            counts[frame.f_code] += 1

    sys.setprofile(count)
    try:
        action()
    finally:
        sys.setprofile(None)
    return counts
