"""Linear quantisation, and exact integer products on the floating-point kernels.

Floats hold every integer up to 2^24 (float32) or 2^53 (float64), so a sum of products that stays within that is
exact in any order.
"""

from collections.abc import Callable
from functools import reduce
from typing import cast

import ml_dtypes
import numpy as np

from convflow.ir import sizes
from convflow.ir.dtypes import FLOAT32, FLOAT64, INT32, DType, is_float, is_integer
from convflow.ir.graph import Value
from convflow.ops import elementwise as ew
from convflow.ops import reductions, views
from convflow.ops.builder import refuse, require, same_dtype
from convflow.ops.matmul import matmul

UINT8: DType = np.dtype(np.uint8)
_EXACT_IN_FLOAT32 = 1 << 24
_MAX_PIECES = 32
_MAX_OFFSET = 255  # between two 8-bit numbers


def quantize(scaled: Value, zero_point: Value | None, dtype: DType, saturate: bool = True) -> Value:
    """`scaled` has been divided by the scale already. A NaN becomes the least integer."""
    scaled = ew.widened(scaled)
    if "int" not in dtype.name:
        return ew.cast(
            scaled if zero_point is None else ew.add(scaled, ew.cast(zero_point, scaled.dtype)), dtype, saturate
        )
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    whole = ew.round_even(ew.cast(scaled, FLOAT64) if limits.bits > 16 else scaled)
    if zero_point is not None:
        whole = ew.add(whole, ew.cast(zero_point, whole.dtype))
    return ew.cast(ew.minimum(ew.where(ew.less(limits.min, whole), whole, limits.min), limits.max), dtype)


def centered(x: Value, zero_point: Value | None) -> Value:
    """`x - zero_point`, as float32."""
    if zero_point is None:
        return ew.cast(x, FLOAT32)
    wide = FLOAT32 if same_dtype(x, zero_point).itemsize < 4 else x.dtype
    return ew.cast(ew.subtract(ew.cast(x, wide), ew.cast(zero_point, wide)), FLOAT32)


def dequantize(x: Value, scale: Value, zero_point: Value | None) -> Value:
    """As float32."""
    return ew.multiply(centered(x, zero_point), ew.cast(scale, FLOAT32))


def quantize_dynamically(x: Value) -> tuple[Value, Value, Value]:
    """To uint8, with the scale and zero point that span all of `x` and zero."""
    if not is_float(x.dtype):
        raise refuse("expected floats, but got ", x)
    low = ew.minimum(reductions.reduce("minimum", x, range(x.rank), keep=False), 0)
    high = ew.maximum(reductions.reduce("maximum", x, range(x.rank), keep=False), 0)
    scale = ew.where(ew.equal(low, high), 1, ew.divide(ew.subtract(high, low), 255))
    zero_point = quantize(ew.negative(ew.divide(low, scale)), None, UINT8)
    return quantize(ew.divide(x, scale), zero_point, UINT8), scale, zero_point


def _require_bytes(*operands: Value) -> None:
    for operand in operands:
        if not is_integer(operand.dtype) or operand.dtype.itemsize != 1:
            raise refuse("expected int8 or uint8, but got ", operand)


def _piece_length(weights: Value, axis: int) -> int:
    """How much of `axis` one float32 sum can take; 0 if that is too little, or not known."""
    length = weights.shape[axis]
    if not isinstance(length, int) or 0 in weights.shape:
        return 0
    budget = _EXACT_IN_FLOAT32 // _MAX_OFFSET
    steps = sorted({-(-length // pieces) for pieces in range(1, _MAX_PIECES + 1)}, reverse=True)
    if length * _MAX_OFFSET <= budget or weights.constant is None:
        return next((step for step in steps if step * _MAX_OFFSET <= budget), 0)
    # Real weights are mostly small, so their own sums allow far longer pieces than their type does.
    magnitudes = np.abs(weights.constant)
    sums = ((step, np.add.reduceat(magnitudes, range(0, length, step), axis).max()) for step in steps)
    return next((step for step, largest in sums if largest <= budget), 0)


def _summed_exactly(length: sizes.Dim, step: int, product: Callable[[DType, int, sizes.Dim], Value]) -> Value:
    """`product(dtype, start, count)` multiplies one piece."""
    if not step:
        return ew.cast(ew.round_even(product(FLOAT64, 0, length)), INT32)
    length = cast(int, length)
    pieces = (product(FLOAT32, start, min(step, length - start)) for start in range(0, length, step))
    return reduce(ew.add, (ew.cast(piece, INT32) for piece in pieces))


def integer_matmul(a: Value, a_zero: Value | None, b: Value, b_zero: Value | None) -> Value:
    """As int32. The zero points broadcast to their operands."""
    _require_bytes(a, b)
    left, right = centered(a, a_zero), centered(b, b_zero)
    if 0 in (left.rank, right.rank):
        raise refuse("cannot multiply ", a, " by ", b, ": both must have at least one axis")
    axis = max(right.rank - 2, 0)
    require(
        sizes.equal(left.shape[-1], right.shape[axis]), "cannot multiply ", a, " by ", b, ": the inner sizes differ"
    )

    def product(dtype: DType, start: int, count: sizes.Dim) -> Value:
        pieces = views.narrow(left, left.rank - 1, start, count), views.narrow(right, axis, start, count)
        return matmul(*(ew.cast(piece, dtype) for piece in pieces))

    return _summed_exactly(right.shape[axis], _piece_length(right, axis), product)


def integer_conv(
    x: Value,
    x_zero: Value | None,
    w: Value,
    w_zero: Value | None,
    groups: int,
    convolve: Callable[[Value, Value], Value],
) -> Value:
    """As int32. The zeros that `convolve` pads with stand for the zero point."""
    _require_bytes(x, w)
    if x.rank < 3 or w.rank != x.rank:
        raise refuse("input ", x, " and weights ", w, " must both be [count, channels, *sizes], of one rank")
    x, w = centered(x, x_zero), centered(w, w_zero)
    channels = w.shape[1]

    def product(dtype: DType, start: int, count: sizes.Dim) -> Value:
        piece = x
        if count != channels:
            grouped = views.narrow(views.reshape(x, [x.shape[0], groups, channels, *x.shape[2:]]), 2, start, count)
            piece = views.reshape(grouped, [x.shape[0], groups * count, *x.shape[2:]])
        return convolve(ew.cast(piece, dtype), ew.cast(views.narrow(w, 1, start, count), dtype))

    # With several taps, float32 may go through Winograd's transforms, which round.
    return _summed_exactly(channels, _piece_length(w, 1) if sizes.product(w.shape[2:]) == 1 else 0, product)
