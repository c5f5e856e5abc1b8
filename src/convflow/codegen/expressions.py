"""What the emitters, for the CPU and the GPU alike, ask about a kernel's stores and their expressions."""

from collections.abc import Iterable

from convflow.ir.dtypes import FLOAT32
from convflow.ir.expressions import Apply, Expr, Reduction, Strided, parts
from convflow.ir.plan import Store
from convflow.ops.elementwise import FUNCTIONS

_COSTLY = 10  # instructions; a function with more is a polynomial or a call


def roots_of(stores: Iterable[Store]) -> list[Expr]:
    """Each store's place, then its value."""
    return [expr for store in stores for expr in (store.place, store.value)]


def inputs_of(stores: Iterable[Store]) -> list[Expr]:
    """What has to be computed to make them: values, and the indices of places."""
    return [expr for store in stores for expr in (store.value, *store.place.args)]


def reductions_in(roots: Iterable[Expr]) -> list[Reduction]:
    return [part for part in parts(*roots) if isinstance(part, Reduction)]


def varies_along(part: Expr, axes: Iterable[int]) -> bool:
    """By its own strides, whatever its operands do."""
    return isinstance(part, Strided) and any(part.affine.strides[axis] != 0 for axis in axes)


def adds_in_float64(reduction: Reduction) -> bool:
    """A long float32 sum would lose its digits."""
    return reduction.dtype == FLOAT32 and reduction.function == "add"


def count_operations(roots: Iterable[Expr]) -> int:
    """For one point, as the profile counts flops."""
    return sum(isinstance(part, Apply | Reduction) for part in parts(*roots))


def arithmetic_cost(roots: Iterable[Expr]) -> int:
    """For one point, roughly, in instructions."""
    return sum(FUNCTIONS[part.function].cost for part in parts(*roots) if isinstance(part, Apply | Reduction))


def is_costly(part: Expr) -> bool:
    return isinstance(part, Apply) and FUNCTIONS[part.function].cost > _COSTLY


def has_long_chains(roots: Iterable[Expr]) -> bool:
    """Whether its dependent instructions outrun what a core looks ahead, so that several vectors should go through
    them side by side."""
    return any(is_costly(part) and part.dtype == FLOAT32 for part in parts(*roots))
