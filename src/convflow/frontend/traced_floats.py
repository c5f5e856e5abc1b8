"""The Python floats among a traced function's arguments."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from convflow.frontend.extents import Extent, operators
from convflow.frontend.outputs import Deferred, Output, Symbolic
from convflow.ir.dtypes import FLOAT32


def _both_ways(name: str, reflected: str | None = None) -> tuple[Any, Any]:
    function = getattr(operator, name)

    def method(dunder: str, combine: Callable[[Any, Any], Any]) -> Callable[[TracedFloat, Any], Any]:
        def call(self: TracedFloat, other: Any) -> Any:
            if not isinstance(other, TracedFloat | Extent | numbers.Real):
                return getattr(Symbolic, dunder)(self, other)
            if reflected:
                return combine(float(self), float(other))
            exact = combine(self.exact, other.exact if isinstance(other, TracedFloat) else other)
            return TracedFloat(exact, lambda: combine(float(self), float(other)))

        return call

    return method(f"__{name}__", function), method(f"__{reflected or 'r' + name}__", lambda a, b: function(b, a))


class TracedFloat(Deferred):
    """Each run feeds it anew, and like a Python float it takes the type of the tensors beside it.

    Where Python itself needs the number, `read` gives that of the call being traced, and ties the trace to it.
    """

    def __init__(self, exact: Output, read: Callable[[], float]) -> None:
        self.exact, self._read = exact, read

    def _as_output(self) -> Output:
        output: Output = operators().astype(self.exact, FLOAT32)
        return output

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("truediv")
    __pow__, __rpow__ = _both_ways("pow")
    __lt__, __gt__ = _both_ways("lt", "gt")
    __le__, __ge__ = _both_ways("le", "ge")

    def __neg__(self) -> Any:
        return self * -1.0

    def __float__(self) -> float:
        return self._read()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(float(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*(float(x) if isinstance(x, TracedFloat) else x for x in inputs), **options)

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def __int__(self) -> int:
        return int(float(self))

    def __bool__(self) -> bool:
        return bool(float(self))

    def __eq__(self, other: object) -> bool:
        return float(self) == other if isinstance(other, TracedFloat | Extent | numbers.Real) else NotImplemented

    def __hash__(self) -> int:
        return hash(float(self))

    def __repr__(self) -> str:
        return repr(float(self))
