"""What Switch and Merge are raised to.

A *guard* is an int64 scalar that is 1 where a value is alive. Guards are sizes, so they cost no kernel. A value that
may be dead is never an operand here: it is an output of a region, which is read only where its guard holds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from convflow.errors import DeadTensorError
from convflow.ir import sizes
from convflow.ir.dtypes import INT32
from convflow.ir.graph import Region, Value
from convflow.ops import control
from convflow.ops.base import Composite
from convflow.ops.builder import current
from convflow.ops.choices import UNDEFINED, any_of, both
from convflow.ops.dataflow import scalar_predicate
from convflow.ops.expansion import expand_region, expanded
from convflow.ops.facts import size_from
from convflow.ops.sources import constant, size_tensor


@dataclass(frozen=True)
class AllOf(Composite):
    def expand(self, *inputs: Value) -> Sequence[Value]:
        return [size_tensor(reduce(both, map(size_from, inputs)))]


@dataclass(frozen=True)
class AnyOf(Composite):
    def expand(self, *inputs: Value) -> Sequence[Value]:
        return [size_tensor(any_of([*map(size_from, inputs)]))]


@dataclass(frozen=True, eq=False, repr=False)
class _Guarded(Composite):
    body: Region

    @property
    def regions(self) -> tuple[Region, ...]:
        return (self.body,)

    def __repr__(self) -> str:
        return type(self).__name__


class Forward(_Guarded):
    """The body's outputs, as they are."""

    def expand(self, *inputs: Value) -> Sequence[Value]:
        return expand_region(self.body, [])


class Gate(_Guarded):
    """Runs its body if the guard that is its operand holds."""

    def expand(self, *inputs: Value) -> Sequence[Value]:
        count = len(self.body.outputs)
        return control.cond(size_from(inputs[0]), lambda: expand_region(self.body, []), lambda: [UNDEFINED] * count)


class Decide(_Guarded):
    """From a predicate's guard to the guards "alive and false" and "alive and true". The body yields the predicate."""

    def expand(self, *inputs: Value) -> Sequence[Value]:
        def as_size(pred: Value) -> Sequence[Value]:
            return [size_tensor(size_from(scalar_predicate(pred)))]

        def read() -> Sequence[Value]:
            return control.for_each_option(expanded(self.body.outputs[0]), as_size, apart=False)

        alive = size_from(inputs[0])
        (pred,) = control.cond(alive, read, lambda: [UNDEFINED])
        if pred is UNDEFINED:
            return [size_tensor(0)] * 2
        holds = size_from(pred, lower=0)
        return [size_tensor(both(alive, 1 - holds)), size_tensor(both(alive, holds))]


class Pick(_Guarded):
    """The first of the body's outputs whose guard holds, and its position. The first operand is the result's guard."""

    def expand(self, *inputs: Value) -> Sequence[Value]:
        alive, *guards = map(size_from, inputs)

        def among(indices: Sequence[int]) -> Sequence[Value]:
            if len(indices) == 1:
                return [expanded(self.body.outputs[indices[0]]), constant(indices[0], INT32)]
            first, second = indices[: len(indices) // 2], indices[len(indices) // 2 :]
            return control.cond(any_of([guards[i] for i in first]), lambda: among(first), lambda: among(second))

        possible = [index for index, guard in enumerate(guards) if guard != 0]
        return control.cond(alive if possible else 0, lambda: among(possible), lambda: [UNDEFINED] * 2)


@dataclass(frozen=True, eq=False, repr=False)
class Fetch(_Guarded):
    """The body's output, which must be alive: each operand is a guard that holds unless its message is the reason.

    A program's own outputs fail `at_run_time`, even if they are dead in every run.
    """

    messages: tuple[str, ...]
    at_run_time: bool

    def expand(self, *inputs: Value) -> Sequence[Value]:
        for guard, message in zip(inputs, self.messages, strict=True):
            condition = sizes.resolve(size_from(guard))
            if condition == 0 and not self.at_run_time:
                raise DeadTensorError(message)
            current().check(condition, [message], DeadTensorError, named=False)
        return expand_region(self.body, [])
