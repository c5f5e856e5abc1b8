"""How a contraction is cut into tasks that fit the cache, and how a task lays out its input.

Blocks are size expressions, worked out at run time from the lengths. They never depend on the thread count.
"""

import enum
import math
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from convflow.ir import sizes
from convflow.ir.sizes import Dim, Shape, nominal
from convflow.ops.contraction import Contraction, Lanes
from convflow.ops.convolution import Window
from convflow.target import Target

_MAX_ROWS = 192
_MAX_CHANNELS = 512
_WANTED_TASKS = 8
_LEAST_TASK_PRODUCTS = 1 << 20

Number = TypeVar("Number", bound=Any)
"""A size, while planning; a register, in the kernel."""


class Staging(enum.Enum):
    """How the input along one axis is copied to scratch memory, as one or more segments."""

    WHOLE = enum.auto()  # everything from the first tap of the first output to the last tap of the last
    BY_TAP = enum.auto()  # a segment for each tap, where most of that range would go unread
    BY_PHASE = enum.auto()  # a segment for each phase of the stride, so that vectors of positions are dense


@dataclass(frozen=True)
class StagedAxis(Generic[Number]):
    """Segment `i` starts `i * segment_step` into the input and takes every `step`-th position."""

    mode: Staging
    taps: Number
    stride: Number
    dilation: Number

    @property
    def segments(self) -> Number | int:
        return self.taps if self.mode is Staging.BY_TAP else self.step

    @property
    def segment_step(self) -> Number | int:
        return self.dilation if self.mode is Staging.BY_TAP else 1

    @property
    def step(self) -> Number | int:
        return 1 if self.mode is Staging.WHOLE else self.stride

    @property
    def row_step(self) -> Number | int:
        return self.stride if self.mode is Staging.WHOLE else 1

    def segment_length(self, outputs: Number) -> Any:
        if self.mode is Staging.BY_TAP:
            return outputs
        return (outputs - 1) * self.row_step + (self.taps - 1) * self.dilation // self.step + 1

    def tap_offset(self, tap: Number, segment_length: Number) -> Any:
        if self.mode is Staging.BY_PHASE:
            return tap * self.dilation % self.stride * segment_length + tap * self.dilation // self.stride
        return tap * (self.dilation if self.mode is Staging.WHOLE else segment_length)


@dataclass(frozen=True)
class Blocking:
    """`tile` is a task's extent along each axis of the result, and `order` the order of tasks."""

    tile: Shape
    order: tuple[int, ...]
    channels: Dim
    axes: tuple[StagedAxis[Any], ...]


def _even_share(size: Dim, most: Dim, multiple: int) -> Dim:
    """Cut `size` into equal pieces of at most about `most`."""
    pieces = sizes.maximum(sizes.ceil_divide(size, most), 1)
    return sizes.maximum(sizes.round_up(sizes.ceil_divide(size, pieces), multiple), multiple)


def _staged_axis(window: Window, outputs: int, needs_dense: bool) -> StagedAxis[Any]:
    modes = [Staging.BY_PHASE if needs_dense and window.stride > 1 else Staging.WHOLE, Staging.BY_TAP]
    options = [StagedAxis(mode, window.taps, window.stride, window.dilation) for mode in modes]
    return min(options, key=lambda axis: axis.segments * axis.segment_length(outputs))


def choose_blocking(op: Contraction, source_shape: Shape, itemsize: int, target: Target) -> Blocking:
    registers, windows = op.tile, op.windows
    groups, all_channels = source_shape[len(windows) : -1], source_shape[-1]
    taps = math.prod(window.taps for window in windows)
    quarter = target.l2_bytes // itemsize // 4

    # A panel of weights is read once for each register tile, so it has to stay in L2.
    most_channels = max(min(quarter // (taps * registers.panel), _MAX_CHANNELS), 16)
    if registers.across is Lanes.POSITIONS:
        most_channels = 64
    fits = isinstance(all_channels, int) and all_channels <= most_channels
    channels = all_channels if fits else _even_share(all_channels, most_channels, 16)

    group_tile: list[Dim] = [1] * len(groups)
    if registers.across is Lanes.GROUPS:
        group_tile = [_even_share(groups[0], max(128 // nominal(channels), registers.panel), registers.panel)]
    width = nominal(sizes.product(group_tile))
    unit = 1 if registers.across is Lanes.GROUPS else registers.panel
    most_outputs = sizes.round_up(16 if registers.across is not Lanes.OUTPUTS else 256, unit)

    spread = math.prod(min(window.stride, window.taps) for window in windows)
    row_elements = width * (nominal(channels) * spread + min(nominal(op.outputs), nominal(most_outputs)))
    row_unit = registers.lanes if registers.across is Lanes.POSITIONS else 1
    products = max(width * nominal(all_channels) * taps * min(nominal(op.outputs), nominal(most_outputs)), 1)
    rows = min(2 * quarter // max(row_elements, 1), max(_MAX_ROWS, min(_LEAST_TASK_PRODUCTS // products, 4096)))
    rows = max(rows, 4 * registers.rows * row_unit)
    positions = _position_tile(windows, rows, registers.rows * row_unit, row_unit)

    # Where positions give too few tasks, outputs are cut finer; each cut stages the input again.
    tiles = sizes.product(sizes.ceil_divide(w.size, step) for w, step in zip(windows, positions, strict=True))
    if registers.across is Lanes.OUTPUTS:
        cuts = sizes.ceil_divide(_WANTED_TASKS, sizes.maximum(tiles * sizes.product(groups), 1))
        most_outputs = sizes.clamp(sizes.ceil_divide(op.outputs, cuts), 64 if taps > 1 else 96, most_outputs)
    tile = (*positions, *group_tile, _even_share(op.outputs, most_outputs, unit))

    order = list(range(len(tile)))
    if nominal(all_channels * op.outputs * sizes.product(groups)) * taps > 2 * quarter:
        order = [*order[len(windows) :], *order[: len(windows)]]  # weights that outgrow L2 change slowest
    axes = [
        _staged_axis(window, nominal(step), row_unit > 1 and axis == len(windows) - 1)
        for axis, (window, step) in enumerate(zip(windows, positions, strict=True))
    ]
    return Blocking(tile, tuple(order), channels, tuple(axes))


def _position_tile(windows: tuple[Window, ...], rows: int, multiple: int, least_multiple: int) -> list[Dim]:
    """A box of about `rows` positions, kept squarish over the axes that have a halo."""
    halos = sum(window.span > window.stride for window in windows[:-1])
    last = windows[-1].size
    longest = max(rows // 4**halos, 16 * least_multiple) if halos else rows
    tile = [sizes.minimum(_even_share(last, longest, multiple), sizes.maximum(sizes.round_up(last, least_multiple), 1))]
    for window in reversed(windows[:-1]):
        halos -= window.span > window.stride
        tile.insert(0, _even_share(window.size, sizes.maximum(rows // 3**halos // sizes.product(tile), 1), 1))
    return tile
