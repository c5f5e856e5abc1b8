"""Convolutions and matrix products as contractions: choose a register tile, and pack the weights for it.

Packing is ordinary padding and views, so it folds for constant weights and is a kernel for others.
"""

import math
from functools import partial

from convflow.ir import sizes
from convflow.ir.graph import Op, Value
from convflow.ir.sizes import Dim, nominal
from convflow.ops import elementwise as ew
from convflow.ops import views
from convflow.ops.base import ints
from convflow.ops.builder import Rule, Rules, emit
from convflow.ops.contraction import Contraction, Lanes, RegisterTile
from convflow.ops.convolution import Conv, Window
from convflow.ops.joining import Pad
from convflow.ops.matmul import MatMul
from convflow.ops.sources import constant
from convflow.target import Target
from convflow.transforms.phases import split_into_phases
from convflow.transforms.rewrites import RULES

_FMA_LATENCY = 4
_MAX_ROWS = 8  # each row takes an address register


def lowering_rules(target: Target) -> Rules:
    lowering: dict[type[Op], list[Rule]] = {
        Conv: [*RULES[Conv], _without_products, split_into_phases, partial(_lower_conv, target)],
        MatMul: [_without_products, partial(_lower_matmul, target)],
    }
    return RULES | lowering


def _without_products(op: Conv | MatMul, x: Value, w: Value) -> Value | None:
    return ew.full(op.infer(x, w).shape, 0, x.dtype) if 0 in x.shape or 0 in w.shape else None


def _unchanged(size: Dim) -> Window:
    return Window(1, 1, 1, 0, size)


def _lower_conv(target: Target, op: Conv, x: Value, w: Value) -> Value:
    all_outputs, channels, *taps = ints(w.shape)
    w = emit(views.Reshape((op.groups, all_outputs // op.groups, channels, math.prod(taps))), w)
    x = views.move_axis(x, 1, -1)
    # The batch is one more axis of positions, so that many short inputs share a pass over the weights.
    windows = [_unchanged(x.shape[0]), *op.windows]
    result = _contract(target, emit(views.Reshape((*x.shape[:-1], op.groups, channels)), x), w, windows)
    return views.move_axis(emit(views.Reshape((*(window.size for window in windows), all_outputs)), result), -1, 1)


def _lower_matmul(target: Target, op: MatMul, a: Value, b: Value) -> Value:
    shape = op.infer(a, b).shape
    # Batch axes along which the right operand changes are groups; the others are positions.
    groups = [axis for axis in range(a.rank - 2) if b.shape[axis] != 1]
    positions = [axis for axis in range(a.rank - 1) if axis not in groups]
    order = [*positions, *groups, a.rank - 1]
    w = emit(
        views.Reshape((*(b.shape[axis] for axis in groups), b.shape[-1], b.shape[-2], 1)), views.move_axis(b, -1, -2)
    )
    result = _contract(target, views.transpose(a, order), w, [_unchanged(shape[axis]) for axis in positions])
    result = emit(views.Reshape(tuple(shape[axis] for axis in order)), result)
    return views.transpose(result, [order.index(axis) for axis in range(a.rank)])


def _contract(target: Target, x: Value, w: Value, windows: list[Window]) -> Value:
    """`x` is [*positions, *groups, channels] and `w` is [*groups, outputs, channels, taps]."""
    kept = [axis for axis, window in enumerate(windows) if window != _unchanged(1) or x.shape[axis] != 1] or [0]
    x = emit(views.Reshape((*(x.shape[axis] for axis in kept), *x.shape[len(windows) :])), x)
    windows = [windows[axis] for axis in kept]
    tile = choose_tile(target, x.dtype.itemsize, windows, w.shape, w.rank == 4 and w.shape[0] == x.shape[-2])
    axis = 0 if tile.across is Lanes.GROUPS else w.rank - 3
    panels = sizes.ceil_divide(w.shape[axis], tile.panel)
    filling = tuple(panels * tile.panel - size if other == axis else 0 for other, size in enumerate(w.shape))
    packed = emit(Pad((0,) * w.rank, filling), w, constant(0, w.dtype))
    packed = emit(views.Reshape((*w.shape[:axis], panels, tile.panel, *w.shape[axis + 1 :])), packed)
    packed = views.move_axis(views.move_axis(packed, -1, -2), axis + 1, -1)
    return emit(Contraction(tuple(windows), w.shape[-3], tile), x, packed)


def choose_tile(
    target: Target, itemsize: int, windows: list[Window], weights: sizes.Shape, plain_groups: bool
) -> RegisterTile:
    """The tile with the fewest estimated cycles, for two multiply-adds and two loads in a cycle."""
    lanes = target.lanes(max(itemsize, 4))
    *group_sizes, outputs, channels, taps = (max(nominal(size), 1) for size in weights)
    *outer, length = (max(nominal(window.size), 1) for window in windows)
    groups = math.prod(group_sizes)

    def cycles(tile: RegisterTile) -> float:
        rows = math.prod(outer) * (math.ceil(length / lanes) if tile.across is Lanes.POSITIONS else length)
        height = min(rows, tile.rows)
        products = height * tile.columns
        fetched = tile.columns + (products if tile.across is Lanes.GROUPS else height)
        # A tile that loads less for each product leaves more slack, which decides between near equals.
        step = max(products / 2, fetched / 2, _FMA_LATENCY) + fetched / 10
        if tile.across is Lanes.GROUPS:
            panels = math.ceil(groups / tile.panel) * outputs
        else:
            panels = groups * math.ceil(outputs / tile.panel)
        multiplying = panels * rows / height * (step * channels * taps + products)
        # Moving an element costs a fraction of a cycle where vectors run along channels, and more where not.
        if tile.across is Lanes.POSITIONS:
            moving = (groups * (channels + outputs) - 2) * 0.7
        else:
            moving = 0 if tile.across is Lanes.GROUPS else groups * 6
        return multiplying + math.prod(outer) * length * moving

    tiles = [
        RegisterTile(across, min((target.registers - columns - 1) // columns, _MAX_ROWS), columns, lanes)
        for across in Lanes
        for columns in (1, 2, 3, 4)
        if across is not Lanes.GROUPS or plain_groups
    ]
    return min([*tiles, RegisterTile(Lanes.OUTPUTS, 1, 8, lanes)], key=cycles)
