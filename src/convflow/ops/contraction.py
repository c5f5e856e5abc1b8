"""The form in which convolutions and matrix products reach a CPU: channels last, with packed weights."""

import enum
import math
from dataclasses import dataclass

import numpy as np

from convflow.ir.dtypes import Array
from convflow.ir.graph import TensorType, Value
from convflow.ir.sizes import Dim
from convflow.ops.base import Primitive, ints
from convflow.ops.convolution import Conv, Window


class Lanes(enum.Enum):
    """What the lanes of a vector run across."""

    OUTPUTS = enum.auto()  # ordinary layers
    GROUPS = enum.auto()  # depthwise layers, and others with many narrow groups
    POSITIONS = enum.auto()  # layers with few channels in all


@dataclass(frozen=True)
class RegisterTile:
    """The sums that stay in registers: `rows` positions (or vectors of them) by `columns` vectors."""

    across: Lanes
    rows: int
    columns: int
    lanes: int

    @property
    def panel(self) -> int:
        """How many weights lie side by side: of as many outputs or, across groups, of as many groups."""
        return self.columns * (1 if self.across is Lanes.POSITIONS else self.lanes)


@dataclass(frozen=True)
class Contraction(Primitive):
    """[*positions, *groups, channels] to [*positions, *groups, outputs], with a window on each axis of positions.

    Weights are [*groups, panels, taps, channels, panel], and their groups broadcast. Across groups they are
    [panels, outputs, taps, channels, panel]. The last panel is filled up with zeros.
    """

    windows: tuple[Window, ...]
    outputs: Dim
    tile: RegisterTile

    def infer(self, *inputs: Value) -> TensorType:
        groups = inputs[0].shape[len(self.windows) : -1]
        return TensorType(inputs[0].dtype, (*(window.size for window in self.windows), *groups, self.outputs))

    def reference(self, *arrays: Array) -> Array:
        x, packed = arrays
        rank, (outputs,) = len(self.windows), ints([self.outputs])
        groups, channels, taps = x.shape[rank:-1], x.shape[-1], [window.taps for window in self.windows]
        count = math.prod(groups)
        if self.tile.across is Lanes.GROUPS:
            w = np.moveaxis(packed, -1, 1).reshape(-1, *packed.shape[1:-1])[:count]
        else:
            w = np.moveaxis(np.broadcast_to(packed, (*groups, *packed.shape[-4:])), -1, -3)
            w = w.reshape(count, -1, *w.shape[-2:])[:, :outputs]
        w = w.swapaxes(-1, -2).reshape(count * outputs, channels, *taps)
        x = np.moveaxis(x.reshape(*x.shape[:rank], count * channels), -1, 0)
        result: Array = np.moveaxis(Conv(self.windows, count, False).reference(x[None], w)[0], 0, -1)
        return result.reshape(*result.shape[:-1], *groups, outputs)
