"""Constants, ranges and random numbers."""

from collections.abc import Sequence

import numpy as np

from convflow.errors import ModelError
from convflow.formats.onnx.registry import OnnxNode, onnx_op
from convflow.formats.onnx.tensors import dtype_of
from convflow.ir.dtypes import FLOAT32, INT64, Array, DType
from convflow.ir.graph import Value
from convflow.ir.sizes import Shape
from convflow.ops import elementwise as ew
from convflow.ops import random, views
from convflow.ops.builder import refuse
from convflow.ops.facts import sizes_from
from convflow.ops.ranges import arange
from convflow.ops.sources import constant


@onnx_op("Constant")
def constant_node(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_string: str | None = None,
    value_strings: Sequence[str] | None = None,
) -> Value:
    forms = [
        (None, (value, sparse_value)),
        (FLOAT32, (value_float, value_floats)),
        (INT64, (value_int, value_ints)),
        (np.dtype(object), (value_string, value_strings)),
    ]
    given = [np.asarray(data, dtype) for dtype, pair in forms for data in pair if data is not None]
    if len(given) != 1:
        raise refuse(f"it must have one value attribute, but has {len(given)}", kind=ModelError)
    return constant(given[0])


@onnx_op("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Array | None = None) -> Value:
    fill = constant(0, FLOAT32) if value is None else views.reshape(constant(value), [])
    return views.broadcast_to(fill, sizes_from(shape))


@onnx_op("Range")
def range_node(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    return arange(start, limit, delta)


def _drawing(
    node: OnnxNode, like: Value | None, shape: Sequence[int] | None, dtype: int | None, seed: float | None
) -> tuple[Shape, DType, str, int | None]:
    """A node's own seed replaces the run's."""
    if like is not None:
        sizes, default = like.shape, like.dtype
    elif shape is not None:
        sizes, default = views.require_shape(shape), FLOAT32
    else:
        raise refuse("it has no shape", kind=ModelError)
    own_seed = None if seed is None else int(np.float32(seed).view(np.int32))
    return sizes, default if dtype is None else dtype_of(dtype), node.outputs[0], own_seed


@onnx_op("RandomNormal", "RandomNormalLike")
def random_normal(
    like: Value | None = None,
    *,
    node: OnnxNode,
    shape: Sequence[int] | None = None,
    dtype: int | None = None,
    seed: float | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
) -> Value:
    return ew.add(ew.multiply(random.normal(*_drawing(node, like, shape, dtype, seed)), scale), mean)


@onnx_op("RandomUniform", "RandomUniformLike")
def random_uniform(
    like: Value | None = None,
    *,
    node: OnnxNode,
    shape: Sequence[int] | None = None,
    dtype: int | None = None,
    seed: float | None = None,
    low: float = 0.0,
    high: float = 1.0,
) -> Value:
    return ew.add(ew.multiply(random.uniform(*_drawing(node, like, shape, dtype, seed)), high - low), low)
