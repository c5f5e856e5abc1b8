"""Lays weights out for a register tile, narrows them for its instruction, and applies Winograd's transforms to them.

Packing is ordinary padding and views, so it folds for constant weights and is a kernel for others.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import reduce
from typing import cast

import numpy as np

from convflow.backends.cpu.lowering.cost_model import Transforms
from convflow.backends.cpu.machine import Lanes, RegisterTile
from convflow.backends.cpu.operators import INT16_WEIGHT_NORM, ROTATED_CHANNELS, CpuGemm, rotate
from convflow.ir import sizes
from convflow.ir.dtypes import FLOAT32, FLOAT64, INT16, INT32, Array, DType, dtype_named
from convflow.ir.graph import Value
from convflow.limits import require_memory
from convflow.ops.core.builder import Builder, constant, current, emit
from convflow.ops.primitives import elementwise as ew
from convflow.ops.primitives import reductions, views
from convflow.ops.primitives.convolution import Window
from convflow.ops.primitives.joining import Pad
from convflow.ops.primitives.lowered import Dense
from convflow.ops.primitives.matmul import matmul

_TINY = 1e-30  # weights that are all smaller still lose digits, so that no factor overflows
# A block stays in the cache, and is too small to wake OpenBLAS's threads, which would then spin beside the compiler.
_BLOCK_PRODUCTS = 1 << 18


@dataclass(frozen=True, eq=False)
class WeightPacking:
    """Of constant `weights`. An exported library does it again when it loads, so that it need store only those."""

    weights: Array
    op: CpuGemm
    divisors: Array | None

    def operands(self, w: Value) -> list[Value]:
        return _operands(w, self.op, self.divisors, FLOAT64)


_observer: ContextVar[Callable[[WeightPacking, list[Value]], None] | None] = ContextVar("observer", default=None)


@contextmanager
def observing(observer: Callable[[WeightPacking, list[Value]], None]) -> Iterator[None]:
    """It is shown each packing that folds, with the operands."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def packed_weights(w: Value, op: CpuGemm, divisors: Array | None = None) -> list[Value]:
    """From [*groups, outputs, channels, taps] to the operands that follow the input. Rotated ones are first divided."""
    if w.constant is None:
        return _operands(w, op, divisors)
    filters = tuple((window.taps, window.stride) for window in op.windows) if op.transforms else ()
    key = ("packed", w, op.tile, op.transforms, filters, op.narrows, op.rotated, op.keeps_plain)
    shared = current().shared
    if key not in shared:
        # A builder keeps all that it folds, and packing makes many copies on the way.
        with Builder().region():
            operands = _operands(w, op, divisors)
        if any(operand.constant is None for operand in operands):
            operands = _operands(w, op, divisors)
        if observer := _observer.get():
            observer(WeightPacking(w.constant, op, divisors), operands)
        shared[key] = operands
    return [*cast(list[Value], shared[key])]


def _rotated(w: Value, divisors: Array | None) -> Value:
    """In float64, where the sums are all but exact, so that a kernel and NumPy round to the same codes."""
    w = views.move_axis(w if divisors is None else ew.divide(w, constant(divisors)), -1, -2)
    filling = (*[0] * (w.rank - 1), sizes.round_up(w.shape[-1], ROTATED_CHANNELS) - w.shape[-1])
    w = emit(Pad((0,) * w.rank, filling), w, constant(0, w.dtype))
    rows = ew.cast(views.reshape(w, (sizes.product(w.shape) // ROTATED_CHANNELS, ROTATED_CHANNELS)), FLOAT64)
    product = matmul(rows, constant(rotate(np.eye(ROTATED_CHANNELS)) / ROTATED_CHANNELS))
    return views.move_axis(views.reshape(ew.cast(product, FLOAT32), w.shape), -1, -2)


def _operands(w: Value, op: CpuGemm, divisors: Array | None, mixing: DType = FLOAT32) -> list[Value]:
    """Constant weights are transformed in float64. A kernel whose `mixing` type is that too gives the same floats."""
    w = _rotated(w, divisors) if op.rotated else w
    tile, plain = op.tile, _packed(w, op.tile)
    if w.constant is None and (op.transforms or op.is_scaled):
        plain = emit(Dense(), plain)
    if not op.transforms:
        return _narrowed(plain, op)
    if op.keeps_plain:
        return [plain, _tap_shares(plain)]
    by_tap = views.move_axis(plain, -2, -3) if tile.interleaved_taps > 1 else plain
    if w.constant is None:
        taps = math.prod(window.taps for window in op.windows)
        matrix = _transformed(np.eye(taps), op.windows, op.transforms).astype(mixing)
        transformed = ew.cast(_mixed_taps(ew.cast(by_tap, mixing), matrix), FLOAT32)
    else:
        transformed = _packed(constant(_transformed_in_blocks(w.constant, op.windows, op.transforms)), tile)
    return [*_narrowed(plain, op), *_narrowed(transformed, op), _tap_shares(by_tap)]


def _narrowed(w: Value, op: CpuGemm) -> list[Value]:
    """Panels as the instruction's words; and where integers stand for floats, the scale of each tap of each output."""
    instruction, channels = op.tile.instruction, [w.rank - 2]
    if instruction.depth == 1:
        return [w]
    if instruction.weights == "bfloat16":
        w = ew.bitcast(ew.rounded(w, dtype_named("bfloat16")), INT16)
    if not op.is_scaled:
        return [_words(w, instruction.depth)]
    largest = ew.maximum(reductions.reduce("maximum", ew.absolute(w), channels), _TINY)
    factor = ew.divide(32767 if instruction.depth == 2 else 127, largest)
    if instruction.depth == 2:
        wide = ew.cast(w, FLOAT64)
        norm = ew.sqrt(reductions.reduce("add", ew.multiply(wide, wide), channels))
        factor = ew.minimum(factor, ew.cast(ew.divide(INT16_WEIGHT_NORM, norm), FLOAT32))
    codes = ew.cast(ew.round_even(ew.multiply(w, factor)), INT32)
    codes = ew.add(codes, 128) if instruction.weights == "uint8" else codes
    return [_words(codes, instruction.depth), ew.divide(1, factor)]


def _words(codes: Value, depth: int) -> Value:
    """Along the axis of channels, `depth` neighbours in each int32."""
    (*leading, channels, panel), bits = codes.shape, 32 // depth
    count = sizes.ceil_divide(channels, depth)
    grouped = emit(views.Reshape((*leading, count, depth, panel)), codes)
    fields = (ew.cast(views.narrow(grouped, codes.rank - 1, index, 1), INT32) for index in range(depth))
    shifted = (ew.shift_left(ew.bitwise_and(x, (1 << bits) - 1), index * bits) for index, x in enumerate(fields))
    return emit(views.Reshape((*leading, count, panel)), reduce(ew.bitwise_or, shifted))


def _tap_shares(w: Value) -> Value:
    """From [..., taps, channels, outputs]: for each tap, the least share that it has of any output's absolute weights.

    They are NaN, which rules out transforms, if an output's weights all have one sign: its sums must keep theirs.
    """
    taps, channels = w.rank - 3, w.rank - 2
    w = w if w.constant is None else constant(np.ascontiguousarray(w.constant))  # NumPy sums a copy much faster
    mass, signed = (reductions.reduce("add", terms, [channels], keep=True) for terms in (ew.absolute(w), w))
    total, signed = (reductions.reduce("add", sums, [taps], keep=True) for sums in (mass, signed))
    shares = ew.where(ew.less(ew.absolute(signed), total), ew.divide(mass, total), constant(math.nan, w.dtype))
    shares = ew.where(ew.equal(total, 0), constant(1, w.dtype), shares)
    return reductions.reduce("minimum", shares, [axis for axis in range(w.rank) if axis != taps], keep=False)


def _packed(w: Value, tile: RegisterTile) -> Value:
    """From [*groups, outputs, channels, taps] to panels. Zeros fill up the last, and the last word of channels."""
    axis = 0 if tile.across is Lanes.GROUPS else w.rank - 3
    panels, units = sizes.ceil_divide(w.shape[axis], tile.panel), {axis: tile.panel, w.rank - 2: tile.depth}
    filling = tuple(sizes.round_up(size, units.get(other, 1)) - size for other, size in enumerate(w.shape))
    if any(amount != 0 for amount in filling):
        w = emit(Pad((0,) * w.rank, filling), w, constant(0, w.dtype))
    w = emit(views.Reshape((*w.shape[:axis], panels, tile.panel, *w.shape[axis + 1 :])), w)
    return views.move_axis(w if tile.interleaved_taps > 1 else views.move_axis(w, -1, -2), axis + 1, -1)


def _mixed_taps(w: Value, matrix: Array) -> Value:
    """Packed weights, transformed at run time: row `j` of the matrix is what tap `j` adds to each new one."""
    taps = (views.narrow(w, w.rank - 3, tap, 1) for tap in range(len(matrix)))
    return reduce(
        ew.add, (ew.multiply(tap, constant(row[:, None, None])) for tap, row in zip(taps, matrix, strict=True))
    )


def _transformed_in_blocks(w: Array, windows: Sequence[Window], transforms: Transforms) -> Array:
    """In float64, rounded to float32."""
    filters = w.reshape(-1, w.shape[-1])
    taps = _transformed(np.zeros(w.shape[-1]), windows, transforms).size
    require_memory(len(filters) * taps * FLOAT32.itemsize)
    result = np.empty((taps, len(filters)), FLOAT32)
    step = max(_BLOCK_PRODUCTS // (taps * max(each.taps for each in transforms if each)), 1)
    with np.errstate(all="ignore"):
        for start in range(0, len(filters), step):
            result[:, start : start + step] = _transformed(filters[start : start + step], windows, transforms).T
    return np.moveaxis(result.reshape(taps, *w.shape[:-1]), 0, -1)


def _transformed(w: Array, windows: Sequence[Window], transforms: Transforms) -> Array:
    """The last axis goes from taps to [*points, *taps], in float64."""
    rank, leading = len(windows), w.shape[:-1]
    w = np.moveaxis(w, -1, 0).reshape(1, *(window.taps for window in windows), -1)
    for axis, (window, transform) in enumerate(zip(windows, transforms, strict=True), 1):
        if transform:
            w = transform.transform_filter(np.moveaxis(w, axis, 0), window.stride)
            w = np.moveaxis(w, 1, axis + 1).swapaxes(0, 1)
            w = w.reshape(-1, *w.shape[-rank - 1 :])
    return np.moveaxis(w.reshape(-1, *leading), 0, -1)
