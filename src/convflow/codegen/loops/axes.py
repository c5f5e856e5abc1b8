"""Gives a kernel the fewest axes that its operands allow, in the order of its memory."""

from dataclasses import replace

from convflow.codegen.expressions import roots_of
from convflow.ir import sizes
from convflow.ir.expressions import Affine, Load, Strided, loads, parts, restride
from convflow.ir.plan import Loops, Store


def _leading(kernel: Loops) -> Affine:
    """The operand whose layout the loops follow: a store, or else the load that moves along the most axes."""
    full = [store.place for store in kernel.stores if not store.per_row] or loads(*roots_of(kernel.stores))
    return min((leaf.affine for leaf in full), key=lambda affine: affine.strides.count(0))


def with_simplest_axes(kernel: Loops) -> Loops:
    """In memory order, without axes of size 1, and with neighbours merged where every operand allows it."""
    affines = {part.affine for part in parts(*roots_of(kernel.stores)) if isinstance(part, Strided)}
    order = range(len(kernel.shape)) if kernel.serial else _leading(kernel).memory_order()
    runs: list[list[int]] = []
    for axis in (axis for axis in order if kernel.shape[axis] != 1):
        outer = runs[-1][-1] if runs else axis
        if (
            runs
            and (outer in kernel.reduced) == (axis in kernel.reduced)
            and all(affine.strides[outer] == affine.strides[axis] * kernel.shape[axis] for affine in affines)
        ):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    roots = restride(roots_of(kernel.stores), lambda affine: affine.transposed([run[-1] for run in runs]))
    assert roots is not None
    stores = [
        Store(place, value, old.per_row)
        for place, value, old in zip(roots[::2], roots[1::2], kernel.stores, strict=True)
        if isinstance(place, Load)
    ]
    shape = tuple(sizes.product(kernel.shape[axis] for axis in run) for run in runs)
    reduced = tuple(axis for axis, run in enumerate(runs) if run[0] in kernel.reduced)
    return replace(kernel, shape=shape, stores=stores, reduced=reduced)
