"""A new axis of size 1, at a place that may be known only at run time: it moves sizes and strides, but no data."""

from dataclasses import dataclass

from convflow.ir import sizes
from convflow.ir.expressions import Affine
from convflow.ir.graph import Value
from convflow.ir.sizes import Dim, Shape
from convflow.ops import views
from convflow.ops.builder import emit, require
from convflow.ops.facts import sizes_from


def _inserted(items: Shape, place: Dim, new: Dim) -> Shape:
    """The items, with `new` before the one at `place`."""
    pairs = enumerate(zip((*items, new), (new, *items), strict=True))
    return tuple(
        sizes.select(sizes.less(place, index), previous, sizes.select(sizes.less(index, place), own, new))
        for index, (own, previous) in pairs
    )


@dataclass(frozen=True)
class InsertAxis(views.Reshape):
    """Knowing the place, it takes any strides, where a reshape to the same open sizes would need dense ones."""

    place: Dim

    def restride(self, affine: Affine, shape: Shape) -> Affine:
        return Affine(affine.offset, _inserted(affine.strides, self.place, 0))


def insert_axis(x: Value, axis: Value) -> Value:
    """`axis` has one element, which counts from the end of the result if it is negative."""
    count = sizes.product(axis.shape)
    require(sizes.equal(count, 1), "the axis must be a tensor with a single value, but is ", axis)
    (place,) = sizes_from(views.reshape(axis, []))
    limits = f" into a tensor with {x.rank} dimensions; it must lie in [{-x.rank - 1}, {x.rank}]"
    near = sizes.clamp(place, -x.rank - 2, x.rank + 1)  # so that comparing the extreme int64 cannot overflow
    for in_range in (sizes.at_least(near, -x.rank - 1), sizes.at_least(x.rank, near)):
        require(in_range, "cannot insert axis ", place, limits)
    if isinstance(place, int):
        return views.expand_dims(x, [place])
    place = place + sizes.less(place, 0) * (x.rank + 1)
    return emit(InsertAxis(tuple(sizes.maximum(size, 0) for size in _inserted(x.shape, place, 1)), place), x)
