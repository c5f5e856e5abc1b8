"""Updates and lengthens what a loop carries where it lies, so that a trip costs what it changes and no more."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from convflow.errors import IndexRangeError
from convflow.ir import sizes
from convflow.ir.dtypes import compact
from convflow.ir.expressions import Affine, Load, load, loads
from convflow.ir.graph import Check, Value
from convflow.ir.plan import Extend, Loops, Move, Store, Verify
from convflow.ir.sizes import Dim, Size
from convflow.ops.indexing import Scatter
from convflow.ops.joining import Pad
from convflow.ops.views import View
from convflow.transforms.scheduling.lazy import fresh_place

if TYPE_CHECKING:
    from convflow.transforms.scheduling.scheduler import Scheduler


def take_over(scheduler: "Scheduler", data: Value, shape: sizes.Shape, result: Value) -> Load | None:
    """The memory of `data` under a new name, if it is the trip's to give away. It may be made longer.

    Whatever is still to be computed from the old contents is stored first. If nothing reads that, it is removed.
    """
    control = scheduler.control
    buffer, owners = control.whole_buffer(data), [*control.carried, *control.expiring]
    if buffer is None or not control.repeats or buffer not in map(control.whole_buffer, owners):
        return None
    for value in dict.fromkeys([*scheduler.values.maps[0], *owners]):
        if any(found.buffer is buffer for found in loads(scheduler.lazy(value).expr)):
            scheduler.store(value)
    place = fresh_place(data.dtype, shape)
    scheduler.timeline.append(Move(buffer, place.buffer))
    scheduler.timeline.append(Extend(place.buffer, place.buffer.count))
    control.expiring.add(result)
    return place


def only_lengthens(op: Pad) -> bool:
    return all(amount == 0 for amount in (*op.before, *op.after[1:]))


def write_block(scheduler: "Scheduler", op: Scatter, whole: Load, inputs: Sequence[Value]) -> bool:
    """A scatter whose indices are all sizes is a plain store, with one check ahead of it."""
    data, updates, *indices = inputs
    found = [*map(_one_size, indices)]
    spread = any(size != 1 and axis not in op.follows for axis, size in enumerate(updates.shape))
    if op.combine or spread or any(index is None for index in found):
        return False
    offset: Dim = 0
    strides: list[Dim] = [0] * updates.rank
    positions = (index for index in found if index is not None)
    for axis, size, stride in zip(op.follows, data.shape, whole.affine.strides, strict=True):
        if axis is None:
            index = next(positions)
            inside = sizes.less(index, size) * sizes.at_least(index, -size)
            fits = sizes.either(inside, sizes.equal(sizes.product(updates.shape), 0))
            message = f"{scheduler.origin}: index ", index, " is out of range for an axis of size ", size
            scheduler.timeline.append(Verify(Check(fits, message, IndexRangeError)))
            offset += (index + sizes.less(index, 0) * size) * stride
        elif updates.shape[axis] != 1:
            strides[axis] += stride
    store = Store(load(whole.buffer, Affine(offset, tuple(strides))), scheduler.lazy(updates).expr)
    scheduler.timeline.append(Loops(updates.shape, [store], list(scheduler.origins([updates]))))
    return True


def _one_size(index: Value) -> Dim | None:
    while isinstance(index.op, View):
        index = index.operands[0]
    if index.known is None or len(set(compact(index.known).flat)) != 1:
        return None
    item = index.known.flat[0]
    return sizes.resolve(item) if isinstance(item, Size) else int(item)
