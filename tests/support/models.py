"""Small ONNX models, and running them on convflow and on ONNX Runtime."""

import numpy as np
from onnx import helper, numpy_helper

import convflow as cf
from support.guards import guarded
from support.systems import IS_UNDER_QEMU
from support.systems.peer import RemoteSession


def node(op_type, inputs, outputs="y", **attributes):
    """Names are separated by spaces, and `_` is one that is left out."""
    inputs, outputs = (["" if name == "_" else name for name in names.split()] for names in (inputs, outputs))
    return helper.make_node(op_type, inputs, outputs, **attributes)


def declare(name, array, open_axes=()):
    array = np.asarray(array)
    opened = range(array.ndim) if open_axes == "all" else [axis % array.ndim for axis in open_axes if array.ndim]
    shape = [f"{name}{axis}" if axis in opened else size for axis, size in enumerate(array.shape)]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def graph(nodes, inputs=(), outputs="y", constants=None):
    initializers = [numpy_helper.from_array(np.asarray(array), name) for name, array in (constants or {}).items()]
    return helper.make_graph(
        nodes, "graph", inputs, [helper.make_empty_tensor_value_info(name) for name in outputs.split()], initializers
    )


def model(nodes, feeds, constants=None, outputs="y", open_axes=(), opset=17):
    """As bytes. The inputs are declared like `feeds`, with `open_axes` (or "all") left open."""
    inputs = [declare(name, array, open_axes) for name, array in feeds.items()]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    if any(each.domain == "ai.onnx.ml" for each in nodes):
        opsets.append(helper.make_opsetid("ai.onnx.ml", 1))
    return helper.make_model(
        graph(nodes, inputs, outputs, constants), opset_imports=opsets, ir_version=10
    ).SerializeToString()


def run(data, feeds, **options):
    program = data if isinstance(data, cf.Program) else cf.compile(cf.load(data), **options)
    return list(program.run({name: guarded(array) for name, array in feeds.items()}).values())


def session(data):
    if IS_UNDER_QEMU:
        return RemoteSession(data)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(data, options)


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


def assert_close(actual, expected, tolerance=None):
    """To a more exact answer, which may be of a wider type."""
    assert actual.shape == expected.shape
    assert relative_error(actual, expected) <= (tolerance or (1e-12 if actual.dtype == np.float64 else 1e-5))


def assert_same(actual, expected, tolerance=1e-5):
    """Integers exactly; floats by relative L2 error, with NaN and infinities in the same places."""
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "biuOU":
        np.testing.assert_array_equal(actual, expected)
        return
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    assert relative_error(actual[finite], expected[finite]) <= tolerance


def assert_matches_onnxruntime(nodes, feeds, constants=None, tolerance=1e-5, **details):
    """With the inputs' sizes fixed, and again with them open."""
    feeds = {name: np.asarray(array) for name, array in feeds.items()}
    for open_axes in ((), "all"):
        data = model(nodes, feeds, constants, open_axes=open_axes, **details)
        for actual, expected in zip(run(data, feeds), session(data).run(None, feeds), strict=True):
            assert_same(actual, expected, tolerance)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)
