"""Loops whose carried values may be bundles, or have no type until a trip has given them one."""

from collections.abc import Sequence

from convflow.ir.graph import Value
from convflow.ir.sizes import Dim
from convflow.ops.choices import (
    UNDEFINED,
    Bundle,
    any_option,
    fitted,
    flattened,
    layout_of,
    made_so_far,
    narrowed,
    regrouped,
)
from convflow.ops.control.blanks import zeros
from convflow.ops.control.branches import settled
from convflow.ops.control.loops import LoopBody, while_loop


class _TooNarrow(Exception):  # noqa: N818 (a signal, not an error)
    def __init__(self, results: dict[int, Value]) -> None:
        self.results = results


def stand_in(like: Value) -> Value:
    """Zeros for a value that is never read. It keeps the fixed sizes, which kernels are specialised on."""
    if isinstance(like, Bundle):
        return like.with_parts([*map(stand_in, like.parts)])
    option = any_option(like)
    return zeros([size if isinstance(size, int) else 0 for size in option.shape], option.stored.dtype)


def carry(condition: Dim, body: LoopBody, initial: Sequence[Value]) -> Sequence[Value]:
    """As `while_loop`. The body is built again whenever it returns more than the initial values can hold."""
    start, is_outer = [*map(narrowed, initial)], made_so_far()

    def defined(values: Sequence[Value]) -> list[Value]:
        return flattened([value for value, first in zip(values, start, strict=True) if first is not UNDEFINED])

    def spread(parts: Sequence[Value]) -> list[Value]:
        values = iter(regrouped([first for first in start if first is not UNDEFINED], parts))
        return [UNDEFINED if first is UNDEFINED else next(values) for first in start]

    def trip(number: Dim, parts: Sequence[Value]) -> tuple[Dim, Sequence[Value]]:
        carried = spread(parts)
        again, results = body(number, carried)
        pairs = zip(carried, map(narrowed, results), strict=True)
        results = [old if new is UNDEFINED else fitted(new, old) for old, new in pairs]
        wider = {
            index: new
            for index, (old, new) in enumerate(zip(carried, results, strict=True))
            if (old is UNDEFINED) != (new is UNDEFINED) or layout_of(old) != layout_of(new)
        }
        if wider:
            raise _TooNarrow(wider)
        return again, defined(results)

    while True:
        try:
            return spread(while_loop(condition, trip, [*map(settled, defined(start))]))
        except _TooNarrow as narrow:
            for index, result in narrow.results.items():
                start[index] = stand_in(result) if start[index] is UNDEFINED else fitted(start[index], result, is_outer)
