"""The open sizes in an `Output`'s shape, as users compute with them."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from convflow.errors import InputError
from convflow.ir import sizes
from convflow.ir.sizes import Dim, Size

if TYPE_CHECKING:
    from convflow.frontend.graph import Graph
    from convflow.frontend.outputs import Output

_LONGEST_NAME = 40


def operators() -> Any:
    """The operators import the classes whose methods call them, so they are looked up late."""
    from convflow.frontend import operators

    return operators


def _both_ways(function: Callable[[Any, Any], Any], exact: bool = True) -> tuple[Any, Any]:
    """`exact` is for a function that takes sizes to a size."""

    def forward(self: Extent, other: Any) -> Any:
        return self._combine(function, other, exact)

    def backward(self: Extent, other: Any) -> Any:
        return self._combine(lambda a, b: function(b, a), other, exact)

    return forward, backward


class Extent:
    """A size that each run gives anew. It serves as an operand, and in shapes and slices.

    Where Python itself needs the number, `cf.jit` supplies that of the call being traced, and keeps the trace for
    calls that agree on it.
    """

    def __init__(self, graph: Graph, size: Size, build: Callable[[], Output]) -> None:
        self.graph, self._size, self._as_output = graph, size, build

    @staticmethod
    def of(output: Output, axis: int, size: Size) -> Extent:
        from convflow.frontend.operators.axes import size_along

        return Extent(output.graph, size, lambda: size_along(output, axis))

    def _combine(self, function: Callable[[Any, Any], Any], other: Any, exact: bool) -> Any:
        if not isinstance(other, Extent | numbers.Real):
            if hasattr(other, "_as_output"):
                return NotImplemented
            return function(int(self), other)
        if exact and isinstance(other, Extent | numbers.Integral):
            size: Dim = function(self._size, other._size if isinstance(other, Extent) else int(other))
            if isinstance(size, int):
                return size
            return Extent(self.graph, size, lambda: function(self._as_output(), other))
        number = self.graph._shadow.number(self._size)
        return function(self._as_output() if number is None else number, other)

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv, exact=False)
    __pow__, __rpow__ = _both_ways(operator.pow, exact=False)
    __lshift__, __rlshift__ = _both_ways(operator.lshift, exact=False)
    __rshift__, __rrshift__ = _both_ways(operator.rshift, exact=False)
    __and__, __rand__ = _both_ways(operator.and_, exact=False)
    __or__, __ror__ = _both_ways(operator.or_, exact=False)
    __lt__, __gt__ = _both_ways(operator.lt, exact=False)
    __le__, __ge__ = _both_ways(operator.le, exact=False)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> int:
        return abs(int(self))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __eq__(self, other: object) -> bool:
        """In a graph: whether they are provably equal, or `other` is this size's name."""
        if isinstance(other, str):
            return other == repr(self)
        if not isinstance(other, Extent | numbers.Real):
            return NotImplemented
        if isinstance(other, Extent) and sizes.resolve(self._size - other._size) == 0:
            return True
        return self.graph._shadow.tracing and int(self) == (int(other) if isinstance(other, Extent) else other)

    def __hash__(self) -> int:
        return hash(int(self) if self.graph._shadow.tracing else repr(self))

    def __index__(self) -> int:
        number = self.graph._shadow.number(self._size)
        if number is None:
            raise InputError(
                f"the size {self} has no value until its graph runs, so Python cannot read it; "
                "pass it to convflow's operators, or give the placeholder a fixed size"
            )
        return number

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(int(self), dtype)

    def __bool__(self) -> bool:
        return int(self) != 0

    def __repr__(self) -> str:
        number = self.graph._shadow.number(self._size)
        return self._name if number is None else str(number)

    def __format__(self, spec: str) -> str:
        return format(int(self), spec) if spec else repr(self)

    @property
    def _name(self) -> str:
        size = sizes.resolve(self._size)
        if symbol := sizes.as_symbol(size):
            return symbol.name
        return "?" if len(text := str(size)) > _LONGEST_NAME or "?" in text else text
