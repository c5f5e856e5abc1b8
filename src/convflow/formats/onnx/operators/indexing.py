"""Gathers and scatters."""

from convflow.errors import ModelError
from convflow.formats.onnx.registry import onnx_op
from convflow.ir import sizes
from convflow.ir.graph import Value
from convflow.ir.sizes import Shape
from convflow.ops import indexing
from convflow.ops.builder import refuse, require

_COMBINATIONS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}

onnx_op("NonZero")(indexing.nonzero)


@onnx_op("Gather")
def gather(data: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.take(data, indices, axis)


@onnx_op("GatherElements")
def gather_elements(data: Value, indices: Value, *, axis: int = 0) -> Value:
    return indexing.gather(data, indexing.along_axis(data, indices, axis), indices.shape)


@onnx_op("GatherND")
def gather_nd(data: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return indexing.gather(data, *indexing.by_tuples(data, indices, batch_dims))


def _scatter(data: Value, addressing: indexing.Addressing, shape: Shape, updates: Value, reduction: str) -> Value:
    if reduction not in _COMBINATIONS:
        raise refuse(f"the reduction {reduction!r} is unknown", kind=ModelError)
    for fits in (int(updates.rank == len(shape)), *map(sizes.equal, updates.shape, shape)):
        require(fits, "the updates ", updates, " must have the shape ", shape)
    return indexing.scatter(data, addressing, updates, _COMBINATIONS[reduction])


@onnx_op("Scatter", "ScatterElements")
def scatter_elements(data: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none") -> Value:
    return _scatter(data, indexing.along_axis(data, indices, axis), indices.shape, updates, reduction)


@onnx_op("ScatterND")
def scatter_nd(data: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return _scatter(data, *indexing.by_tuples(data, indices), updates, reduction)
