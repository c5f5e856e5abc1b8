"""Structured control flow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from convflow.errors import Error
from convflow.ir import sizes
from convflow.ir.graph import Check, Op, Region, TensorType, Value
from convflow.ir.sizes import Dim, Symbol
from convflow.ops.builder import current, refuse, same_dtype
from convflow.ops.containers import declare_carried
from convflow.ops.facts import demand, size_from


@dataclass(frozen=True)
class Control(Op):
    """`symbols` are the sizes in `types` that are known only once the node has run."""

    condition: Dim
    bodies: tuple[Region, ...]
    types: tuple[TensorType, ...]
    symbols: tuple[Symbol, ...]

    @property
    def regions(self) -> tuple[Region, ...]:
        return self.bodies

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.symbols

    def with_regions(self, regions: Sequence[Region]) -> Self:
        return replace(self, bodies=tuple(regions))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.condition})"


@dataclass(frozen=True, repr=False)
class If(Control):
    """Runs the first body if the condition holds, else the second. A body that always fails has no outputs."""


@dataclass(frozen=True, repr=False)
class While(Control):
    """Runs its body on the operands, then on its own outputs, while `condition` and then `again` hold.

    `trip` counts from 0. `changing` are the sizes of the body's inputs that differ between trips.
    """

    again: Dim
    trip: Symbol
    changing: tuple[Symbol, ...]


def condition_of(predicate: Value) -> Dim:
    return 1 - sizes.equal(size_from(predicate), 0) if predicate.dtype.kind != "b" else size_from(predicate)


def _failing(error: Error) -> Region:
    return Region(checks=[Check(0, (str(error),), type(error))])


def cond(
    condition: Dim, if_true: Callable[[], Sequence[Value]], if_false: Callable[[], Sequence[Value]]
) -> Sequence[Value]:
    """An error in building a branch is raised only by a run that takes it."""
    if isinstance(condition, int):
        return if_true() if condition else if_false()
    builder = current()
    bodies, results, errors = [], [], []
    for build in (if_true, if_false):
        try:
            with builder.region() as body:
                body.outputs = list(build())
            results.append(body.outputs)
        except Error as error:
            body = _failing(error)
            errors.append(error)
        bodies.append(body)
    if not results:
        raise errors[0]
    if len(results[0]) != len(results[-1]):
        raise refuse(f"the branches have {len(results[0])} and {len(results[-1])} results; they must have as many")
    inner = {symbol for body in bodies for node in body.walk() for symbol in node.op.binds}
    symbols: list[Symbol] = []

    def joined(a: Dim, b: Dim) -> Dim:
        if a == b and inner.isdisjoint(sizes.symbols_of([a])):
            return a
        symbols.append(builder.symbol(f"n{len(builder.binders) + len(symbols)}"))
        return symbols[-1].size

    types = []
    for a, b in zip(results[0], results[-1], strict=True):
        if a.rank != b.rank:
            demand(condition.symbols, "the choice between branches of different rank")
        types.append(TensorType(same_dtype(a, b), tuple(map(joined, a.shape, b.shape))))
    return builder.add_node(If(condition, tuple(bodies), tuple(types), tuple(symbols)), [], types)


LoopBody = Callable[[Dim, Sequence[Value]], tuple[Dim, Sequence[Value]]]
"""From the trip's number and the carried values, to whether to go on and the next values."""


def while_loop(condition: Dim, body: LoopBody, initial: Sequence[Value]) -> Sequence[Value]:
    """The body is built again, with those sizes open, until no more sizes are seen to change."""
    if condition == 0:
        return initial
    builder = current()
    changing: set[tuple[int, int]] = set()

    def opened(prefix: str) -> tuple[list[TensorType], tuple[Symbol, ...]]:
        fresh = {
            place: builder.symbol(f"{prefix}{len(builder.binders) + n}") for n, place in enumerate(sorted(changing))
        }
        shapes = [
            tuple(fresh[index, axis].size if (index, axis) in fresh else size for axis, size in enumerate(value.shape))
            for index, value in enumerate(initial)
        ]
        return [TensorType(value.dtype, shape) for value, shape in zip(initial, shapes, strict=True)], tuple(
            fresh.values()
        )

    while True:
        try:
            with builder.region() as region:
                trip = builder.symbol("trip")
                carried, symbols = opened("carried")
                region.inputs = [Value(type) for type in carried]
                declare_carried(region.inputs, initial)
                builder.trips.append(trip.size)
                try:
                    again, results = body(trip.size, region.inputs)
                finally:
                    builder.trips.pop()
                region.outputs = list(results)
        except Error as error:
            if condition == 1:
                raise
            return cond(condition, _raiser(error), lambda: initial)
        changed = _changed_sizes(initial, region.outputs)
        if changed <= changing:
            break
        changing |= changed
    types, result_symbols = opened("n")
    op = While(condition, (region,), tuple(types), result_symbols, again, trip, symbols)
    return builder.add_node(op, initial, types)


def _raiser(error: Error) -> Callable[[], Sequence[Value]]:
    def fail() -> Sequence[Value]:
        raise error

    return fail


def _changed_sizes(initial: Sequence[Value], results: Sequence[Value]) -> set[tuple[int, int]]:
    if len(results) != len(initial):
        raise refuse(f"the loop carries {len(initial)} values, but its body returns {len(results)}")
    changed = set()
    for index, (before, after) in enumerate(zip(initial, results, strict=True)):
        if (before.dtype, before.rank) != (after.dtype, after.rank):
            raise refuse(
                f"carried value {index} starts as ", before, " and becomes ", after, "; its type and rank must stay"
            )
        changed |= {(index, axis) for axis in range(before.rank) if before.shape[axis] != after.shape[axis]}
    return changed
