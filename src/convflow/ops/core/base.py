"""The two kinds of operator: the primitives of a typed graph, and the composites of a source graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, ClassVar, Self, cast

from convflow.ir.dtypes import Array
from convflow.ir.graph import Op, TensorType, Value
from convflow.ir.sizes import Dim, Size
from convflow.ops.core.windows import Box, NoWindow, Part, Reaches

Gradients = Sequence[Value | None]
"""One for each operand, of its shape and type. None stands for zeros."""


class NoGradient(Exception):  # noqa: N818 (a signal, not an error)
    """Says why an operator has none."""


@dataclass(frozen=True)
class Primitive(Op):
    """An operator with one result that every pass and back end knows.

    Its shape rule takes valid operands for granted: the function that builds it checks them.
    """

    data_operands: ClassVar[slice | None] = None
    """For an operator that only moves elements: the operands that they come from."""

    def infer(self, *inputs: Value) -> TensorType:
        """Its shape rule."""
        raise NotImplementedError

    def reference(self, *arrays: Array) -> Array:
        """The result in NumPy, once all sizes in the operator are numbers."""
        raise NotImplementedError

    def gradient(self, dy: Value, result: Value, inputs: Sequence[Value], wanted: Sequence[bool]) -> Gradients:
        """Given the gradient `dy` of the result, build those of the operands that are `wanted`."""
        raise NoGradient(f"{type(self).__name__} has no rule")

    def reaches(self, axis: int, *inputs: Value) -> Reaches:
        """Its window: what a range along `axis` of the result reads of each operand."""
        raise NoWindow("any of its results may depend on any position")

    def restricted(self, box: Box, inputs: Sequence[Value], parts: Sequence[Part]) -> "Primitive | Value":
        """The operator that makes a box of the result from the parts of `inputs` that it reaches, or that box."""
        return self

    def folded_elements(self, count: int, *arrays: Array) -> int:
        """How many elements the reference allocates for a result of `count`."""
        return count

    def fold_sizes(self, *inputs: Value) -> Array | None:
        """The result as sizes, given inputs that are all known, some of them symbolically."""
        if self.data_operands is None:
            return None
        data = inputs[self.data_operands]
        if any(value.constant is None and value not in data for value in inputs):
            return None
        arrays = [cast(Array, value.known) for value in inputs]
        arrays[self.data_operands] = [array.astype(object) for array in arrays[self.data_operands]]
        return self.reference(*arrays)

    def map_sizes(self, change: Callable[[Size], Dim]) -> Self:
        """A copy in which each symbolic size among the attributes is changed."""
        return cast(Self, _with_sizes(self, change))

    def sizes(self) -> list[Size]:
        """The symbolic sizes among the attributes."""
        return _sizes_in(self)


def _with_sizes(item: Any, change: Callable[[Size], Dim]) -> Any:
    if isinstance(item, Size):
        return change(item)
    if isinstance(item, tuple):
        return tuple(_with_sizes(part, change) for part in item)
    if is_dataclass(item) and not isinstance(item, type):
        return replace(item, **{name: _with_sizes(part, change) for name, part in vars(item).items()})
    return item


def _sizes_in(item: Any) -> list[Size]:
    if isinstance(item, Size):
        return [item]
    parts = item if isinstance(item, tuple) else vars(item).values() if is_dataclass(type(item)) else ()
    return [size for part in parts if not isinstance(part, int | str) for size in _sizes_in(part)]


class Composite(Op):
    """An operator of a source graph that builds primitives once its operands have types."""

    def expand(self, *inputs: Value) -> Sequence[Value]:
        raise NotImplementedError

    @property
    def unsupported(self) -> str | None:
        """What to call it in a list of missing operators, if it cannot expand."""
        return None


def ints(sizes: Sequence[Dim]) -> tuple[int, ...]:
    """Sizes that are known to be numbers."""
    assert all(isinstance(size, int) for size in sizes)
    return cast(tuple[int, ...], tuple(sizes))
