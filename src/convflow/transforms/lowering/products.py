"""Convolutions and matrix products as contractions, each with its register tile, algorithm and packed weights."""

import math
from dataclasses import replace

import numpy as np

from convflow.ir.dtypes import FLOAT32, INT16, INT32, DType, dtype_named
from convflow.ir.graph import Value
from convflow.ir.sizes import Dim
from convflow.ops import elementwise as ew
from convflow.ops import views
from convflow.ops.base import ints
from convflow.ops.builder import emit
from convflow.ops.contraction import Contraction, Dense, Lanes
from convflow.ops.convolution import Conv, Window
from convflow.ops.matmul import MatMul
from convflow.ops.sources import constant
from convflow.target import CodeOptions
from convflow.transforms.lowering.algorithms import (
    Layer,
    choose_tile,
    choose_transforms,
    pairs_pay,
    sparse_threshold,
)
from convflow.transforms.lowering.contents import fits_int16, follows_rectifier, is_finite_constant
from convflow.transforms.lowering.gpu_products import contract_on_gpu
from convflow.transforms.lowering.packing import mixed_taps, packed, transformed_taps

_MAX_FED_TAPS = 16  # weights that change are transformed on every run, at a cost that grows with its square


def _unchanged(size: Dim) -> Window:
    return Window(1, 1, 1, 0, size)


def lower_conv(options: CodeOptions, op: Conv, x: Value, w: Value, *, channels_first: bool) -> Value:
    """`channels_first` is how the input and the result are expected to lie in memory. It affects only speed."""
    all_outputs, channels, *taps = ints(w.shape)
    w = emit(views.Reshape((op.groups, all_outputs // op.groups, channels, math.prod(taps))), w)
    x = views.move_axis(x, 1, -1)
    # The batch is one more axis of positions, so that many short inputs share a pass over the weights.
    windows = [_unchanged(x.shape[0]), *op.windows]
    result = _contract(
        options, emit(views.Reshape((*x.shape[:-1], op.groups, channels)), x), w, windows, channels_first
    )
    return views.move_axis(emit(views.Reshape((*(window.size for window in windows), all_outputs)), result), -1, 1)


def lower_matmul(options: CodeOptions, op: MatMul, a: Value, b: Value) -> Value:
    shape = op.infer(a, b).shape
    # Batch axes along which the right operand changes are groups; the others are positions.
    groups = [axis for axis in range(a.rank - 2) if b.shape[axis] != 1]
    positions = [axis for axis in range(a.rank - 1) if axis not in groups]
    order = [*positions, *groups, a.rank - 1]
    w = emit(
        views.Reshape((*(b.shape[axis] for axis in groups), b.shape[-1], b.shape[-2], 1)), views.move_axis(b, -1, -2)
    )
    result = _contract(options, views.transpose(a, order), w, [_unchanged(shape[axis]) for axis in positions])
    result = emit(views.Reshape(tuple(shape[axis] for axis in order)), result)
    return views.transpose(result, [order.index(axis) for axis in range(a.rank)])


def _contract(options: CodeOptions, x: Value, w: Value, windows: list[Window], channels_first: bool = False) -> Value:
    """`x` is [*positions, *groups, channels] and `w` is [*groups, outputs, channels, taps]."""
    kept = [axis for axis, window in enumerate(windows) if window != _unchanged(1) or x.shape[axis] != 1] or [0]
    x = emit(views.Reshape((*(x.shape[axis] for axis in kept), *x.shape[len(windows) :])), x)
    windows = [windows[axis] for axis in kept]
    if options.gpu:
        return contract_on_gpu(x, w, windows)
    layer = Layer.of(windows, w.shape)
    tile = choose_tile(
        layer, options.target, x.dtype.itemsize, w.rank == 4 and w.shape[0] == x.shape[-2], channels_first
    )
    may_transform = options.winograd and x.dtype == FLOAT32 and (w.constant is not None or layer.taps <= _MAX_FED_TAPS)
    transforms = choose_transforms(layer, tile) if may_transform else ()
    narrow = _narrow_dtype(options, x, w) if tile.across is Lanes.OUTPUTS and w.shape[-2] % 2 == 0 else None
    if narrow is not None and pairs_pay(layer, tile, transforms):
        x, w, tile, transforms = ew.cast(x, narrow), ew.cast(w, narrow), replace(tile, channels=2), ()
    elif w.constant is None and tile.across is Lanes.OUTPUTS and layer.channels >= 32:
        tile = replace(tile, interleaved_taps=layer.taps)
    operands = [x, packed(w, tile)]
    if transforms and w.constant is not None:
        operands.append(packed(constant(transformed_taps(w.constant, windows, transforms)), tile))
    elif transforms:
        matrix = transformed_taps(np.eye(layer.taps, dtype=FLOAT32), windows, transforms)
        operands[1] = emit(Dense(), operands[1])
        operands.append(mixed_taps(operands[1], tile, matrix))
    may_skip = x.dtype == FLOAT32 and follows_rectifier(x) and is_finite_constant(w)
    sparse_below = sparse_threshold(layer, tile, transforms) if may_skip else 0
    return emit(Contraction(tuple(windows), w.shape[-3], tile, transforms, sparse_below), *operands)


def _narrow_dtype(options: CodeOptions, x: Value, w: Value) -> DType | None:
    """A 16-bit type that the operands may be multiplied in."""
    if x.dtype == FLOAT32 and options.bfloat16:
        return dtype_named("bfloat16")
    return INT16 if x.dtype == INT32 and fits_int16(x) and fits_int16(w) else None
