"""Splits a long reduction to few values into partial ones, which threads can share, and one that combines them.

Pieces have a fixed size, so the order of sums does not depend on the number of threads.
"""

from dataclasses import replace

import numpy as np

from convflow.codegen.loops import Piecewise, with_simplest_axes
from convflow.ir import sizes
from convflow.ir.dtypes import FLOAT32, FLOAT64
from convflow.ir.expressions import Affine, Apply, Buffer, Expr, Literal, Load, Reduction, load, parts, transform
from convflow.ir.plan import Loops, Step, Store
from convflow.ir.sizes import Shape

_PIECE = 1 << 14  # points
_LEAST_ROWS = 64  # in a piece of a reduction down columns, so that the partial results stay few
_FEW_VALUES = 16


def split_long_reductions(steps: list[Step]) -> None:
    for step in steps:
        for block in step.blocks():
            split_long_reductions(block)
    steps[:] = [part for step in steps for part in (_split(step) if isinstance(step, Loops) else [step])]


def _reductions(stores: list[Store]) -> list[Reduction]:
    return [part for part in parts(*(store.value for store in stores)) if isinstance(part, Reduction)]


def _split(whole: Loops) -> list[Loops]:
    length = sizes.product(whole.shape[axis] for axis in whole.reduced)
    found = _reductions(whole.stores) if sizes.bounds(length)[1] > 2 * _PIECE else []
    if not found or 0 in whole.shape or any(reduction.running for reduction in found):
        return [whole]
    kernel = with_simplest_axes(whole)
    row = tuple(1 if axis in kernel.reduced else size for axis, size in enumerate(kernel.shape))
    down_columns = len(row) - 1 not in kernel.reduced
    if sizes.nominal(sizes.product(row)) >= _FEW_VALUES and not down_columns:
        return [whole]
    piece = _piece(kernel, down_columns)
    counts = tuple(
        sizes.ceil_divide(size, piece[axis]) if axis in kernel.reduced else size
        for axis, size in enumerate(kernel.shape)
    )
    stores, kernels = kernel.stores, []
    # Each round does the reductions that wait for no other.
    while found := _reductions(stores):
        ready = [r for r in found if not any(isinstance(part, Reduction) for part in parts(*r.args))]
        partial, combined = zip(*(_in_two_steps(reduction, counts) for reduction in ready), strict=True)
        first, totals = list(partial), dict[Expr, Expr](zip(ready, combined, strict=True))
        full = [store for store in stores if not store.per_row]
        if len(ready) == len(found) and not _reductions(full):
            first += full
            second, stores = _substituted([store for store in stores if store.per_row], totals), []
        else:
            second = [Store(_temporary(total, row), total, per_row=True) for total in totals.values()]
            stores = _substituted(stores, {old: store.place for old, store in zip(ready, second, strict=True)})
        kernels += [
            Piecewise(kernel.shape, first, kernel.origins, kernel.reduced, piece=piece),
            replace(kernel, shape=counts, stores=second),
        ]
    for shape, per_row in ((row, True), (kernel.shape, False)):
        if rest := [Store(store.place, store.value) for store in stores if store.per_row == per_row]:
            kernels.append(Loops(shape, rest, kernel.origins))
    return kernels


def _piece(kernel: Loops, down_columns: bool) -> Shape:
    piece = list(kernel.shape)
    left = sizes.maximum(_PIECE // sizes.maximum(piece[-1], 1), _LEAST_ROWS) if down_columns else _PIECE
    for axis in reversed(kernel.reduced):
        piece[axis] = left if axis == kernel.reduced[0] else sizes.clamp(piece[axis], 1, left)
        left = sizes.maximum(left // piece[axis], 1)
    return tuple(piece)


def _temporary(value: Expr, shape: Shape) -> Load:
    return load(Buffer(value.dtype, sizes.product(shape)), Affine.dense(shape))


def _in_two_steps(reduction: Reduction, counts: Shape) -> tuple[Store, Expr]:
    """The store of the partial results, and the total made from them."""
    partial = reduction
    if reduction.dtype == FLOAT32 and reduction.function == "add":
        terms = Apply(FLOAT64, reduction.args, "cast")
        partial = Reduction(FLOAT64, (terms,), "add", Literal(FLOAT64, (), np.float64(0).tobytes()))
    place = _temporary(partial, counts)
    total = replace(partial, args=(place,))
    return Store(place, partial, True), total if partial is reduction else Apply(FLOAT32, (total,), "cast")


def _substituted(stores: list[Store], values: dict[Expr, Expr]) -> list[Store]:
    changed = transform([store.value for store in stores], lambda part: values.get(part, part))
    return [replace(store, value=value) for store, value in zip(stores, changed, strict=True)]
