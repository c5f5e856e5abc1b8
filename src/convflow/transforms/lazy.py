"""Tensors that are still expressions, and the choice of layout for storing them."""

from dataclasses import dataclass

from convflow.errors import UnsupportedError
from convflow.ir import sizes
from convflow.ir.dtypes import DType, is_native, storage_dtype
from convflow.ir.expressions import Affine, Apply, Buffer, Expr, Load, load, loads, parts, reshape_groups
from convflow.ir.graph import Origin
from convflow.ir.sizes import Shape
from convflow.ops.elementwise import FUNCTIONS

_INDEXING_COST = 8


@dataclass(frozen=True)
class Lazy:
    """`origins` are the nodes whose work is still to be done."""

    shape: Shape
    expr: Expr
    origins: tuple[Origin, ...] = ()

    @property
    def cost(self) -> int:
        """Instructions for each element, besides plain loads."""
        found = parts(self.expr)
        functions = sum(FUNCTIONS[part.function].cost for part in found if isinstance(part, Apply))
        return functions + _INDEXING_COST * sum(isinstance(part, Load) and bool(part.args) for part in found)

    @property
    def is_stored(self) -> bool:
        return isinstance(self.expr, Load) and not self.expr.args

    def full_loads(self) -> list[Load]:
        """The loads that read another element at each point."""
        return [load for load in loads(self.expr) if not _repeats(load.affine, self.shape)]

    def preferred_order(self, leading: Buffer | None = None) -> list[int]:
        """The layout of its inputs, and of `leading` above all, so that storing it transposes nothing."""
        candidates = [load for load in self.full_loads() if not load.args]
        candidates.sort(key=lambda load: (load.buffer is not leading, load.buffer.data is not None))
        return candidates[0].affine.memory_order() if candidates else list(range(len(self.shape)))

    def order_for_reshape(self, shape: Shape) -> list[int]:
        """As near to the preferred layout as lets the reshape be a view."""
        preferred = self.preferred_order()
        runs = [axes for axes, _ in reshape_groups(self.shape, shape) if axes]
        runs.sort(key=lambda axes: preferred.index(axes[-1]))
        return [axis for axis, size in enumerate(self.shape) if size == 1] + [axis for axes in runs for axis in axes]


def _repeats(affine: Affine, shape: Shape) -> bool:
    return any(stride == 0 and size != 1 for stride, size in zip(affine.strides, shape, strict=True))


def fresh_place(dtype: DType, shape: Shape, order: list[int] | None = None) -> Load:
    """A new dense buffer, in row-major order unless another is given."""
    stored = storage_dtype(dtype)
    if not is_native(stored):
        raise UnsupportedError(f"tensors of type {dtype} are not supported")
    return load(Buffer(stored, sizes.product(shape), holds=dtype), Affine.dense(shape, order))
