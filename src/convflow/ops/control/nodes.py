"""The nodes of a typed graph that own regions."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from convflow.ir.graph import Op, Region, TensorType
from convflow.ir.sizes import Dim, Symbol


@dataclass(frozen=True)
class Control(Op):
    """`symbols` are the sizes in `types` that are known only once the node has run."""

    condition: Dim
    bodies: tuple[Region, ...]
    types: tuple[TensorType, ...]
    symbols: tuple[Symbol, ...]
    has_effect: bool = field(default=False, kw_only=True)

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

    `trip` counts from 0. `changing` are the sizes of the body's inputs that differ between trips; `symbols` begins
    with their final values. Further outputs of the body are stacked along a new first axis, of size `trips`, which
    is one of `symbols` unless it is known beforehand.
    """

    again: Dim
    trip: Symbol
    changing: tuple[Symbol, ...]
    trips: Dim = 0
