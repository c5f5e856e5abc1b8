"""Results of branches that no one tensor type describes: their rank depends on the branch, or one has no result.

A `Choice` exists only while a graph is built. Its consumers are copied for each option until their ranks agree.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from convflow.ir import sizes
from convflow.ir.graph import Value
from convflow.ir.sizes import Dim, Shape
from convflow.ops.builder import current, emit
from convflow.ops.views import Reshape


@dataclass(frozen=True)
class Option:
    """Where `condition` holds, `stored` has this `shape`. Elsewhere it may be empty."""

    condition: Dim
    stored: Value
    shape: Shape

    def value(self) -> Value:
        """Only for code that runs where the condition holds."""
        shape = tuple(map(sizes.resolve, self.shape))
        return self.stored if self.stored.shape == shape else emit(Reshape(shape), self.stored)


class Choice(Value):
    """At most one option holds, and nothing reads a choice in a run in which none does."""

    __slots__ = ("options",)

    def __init__(self, options: Sequence[Option]) -> None:
        super().__init__()
        self.options = tuple(options)


UNDEFINED = Choice(())
"""The result of a branch whose result is never read."""


def both(a: Dim, b: Dim) -> Dim:
    """As a product, but opaque: products of many negated conditions have exponentially many terms."""
    if isinstance(a, int) or isinstance(b, int) or a == b:
        return a * b
    return sizes.at_least(a + b, 2)


def any_of(conditions: Sequence[Dim]) -> Dim:
    distinct = [condition for condition in dict.fromkeys(conditions) if condition != 0]
    return distinct[0] if len(distinct) == 1 else sizes.at_least(sizes.total(distinct), 1)


def assume(condition: Dim) -> None:
    """For the rest of the region being built."""
    current().shared.update({("holds", condition): 1, ("holds", 1 - condition): 0})


def decided(condition: Dim) -> Dim:
    """A number where the enclosing branches settle the condition."""
    condition = sizes.resolve(condition)
    found = current().shared.get(("holds", condition))
    return found if isinstance(found, int) else condition


def options_of(value: Value) -> list[Option]:
    """Those that may hold here."""
    if not isinstance(value, Choice):
        return [Option(1, value, value.shape)]
    options = [Option(decided(option.condition), option.stored, option.shape) for option in value.options]
    return [option for option in options if option.condition == 1] or [
        option for option in options if option.condition != 0
    ]


def narrowed(value: Value) -> Value:
    """A plain value if only one option is left."""
    if not isinstance(value, Choice):
        return value
    options = options_of(value)
    return options[0].value() if len(options) == 1 else Choice(options) if options else UNDEFINED
