"""A product's axes of positions: those of a convolution's windows, and its batch or a matrix's rows."""

from collections.abc import Sequence

from convflow.ir.sizes import Dim, Shape
from convflow.ops.convolution import Window


def pointwise(size: Dim) -> Window:
    """Each position reads only its own."""
    return Window(taps=1, stride=1, dilation=1, before=0, size=size)


def axes_to_walk(windows: Sequence[Window], input_shape: Shape) -> list[int]:
    """All but the axes that are a single point on both sides. A kernel needs at least one."""
    return [axis for axis, window in enumerate(windows) if window != pointwise(1) or input_shape[axis] != 1] or [0]
