"""The numeric operators whose work is too irregular for a kernel."""

import math

import numpy as np

from convflow.ir.dtypes import STRING, Array
from convflow.stopping import paced, pause

_PIECE = 1 << 20  # elements that NumPy is given at once, since it cannot be interrupted


def _gathered(values: Array, places: Array) -> Array:
    """`values[places]`, in pieces."""
    found = np.empty(len(places), values.dtype)
    for start in paced(range(0, len(places), _PIECE)):
        found[start : start + _PIECE] = values[places[start : start + _PIECE]]
    return found


def _sorting_order(keys: Array) -> Array:
    """`argsort`, of a long array by splitting it at its median again and again."""
    pause()
    if len(keys) <= _PIECE:
        return keys.argsort()
    half = len(keys) // 2
    order = keys.argpartition(half)
    for side in (order[:half], order[half:]):
        side[:] = _gathered(side, _sorting_order(_gathered(keys, side)))
    return order


def _ranks(x: Array) -> Array:
    """For each element, how many distinct ones are smaller. All NaNs count as one, the largest."""
    keys = x.ravel()
    if x.dtype == STRING:
        rank_of = {text: rank for rank, text in enumerate(paced(sorted(set(paced(keys)))))}
        return np.array([rank_of[text] for text in paced(keys)], np.int64).reshape(x.shape)
    order, ranks = _sorting_order(keys), np.zeros(len(keys), np.int64)
    for start in paced(range(0, len(keys), _PIECE)):
        places = order[start : start + _PIECE + 1]  # it overlaps the piece before
        ordered = keys[places]
        is_new = (ordered[1:] != ordered[:-1]) & (ordered[:-1] == ordered[:-1])
        ranks[places[1:]] = ranks[places[0]] + is_new.cumsum()
    return ranks.reshape(x.shape)


def _row_ranks(rows: Array) -> Array:
    """Each pair of neighbouring columns becomes one, until one is left."""
    if not rows.size:
        return np.zeros(len(rows), np.int64)
    ranks = _ranks(rows.astype(np.float32) if rows.dtype.kind == "V" else rows)
    while ranks.shape[1] > 1:
        pairs = ranks[:, ::2] * ranks.size
        pairs[:, : ranks.shape[1] // 2] += ranks[:, 1::2]
        ranks = _ranks(pairs)
    return ranks[:, 0]


def unique(x: Array, *, axis: int, by_value: bool) -> tuple[Array, ...]:
    """The distinct slices, where each is first seen, the slice for each position, and the counts."""
    slices = np.moveaxis(x, axis, 0)
    inverse = _row_ranks(slices.reshape(len(slices), math.prod(slices.shape[1:])))
    distinct = int(inverse.max(initial=-1)) + 1
    first, counts = np.full(distinct, len(inverse)), np.zeros(distinct, np.int64)
    for start in paced(range(0, len(inverse), _PIECE)):
        piece = inverse[start : start + _PIECE]
        np.minimum.at(first, piece, np.arange(start, start + len(piece)))
        np.add.at(counts, piece, 1)
    if not by_value:
        order = _sorting_order(first)
        inverse = _gathered(_ranks(first), inverse)
        first, counts = _gathered(first, order), _gathered(counts, order)
    return _gathered(x, first) if x.ndim == 1 else x.take(first, axis), first, inverse, counts


def determinant(x: Array) -> Array:
    matrices = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    found, step = np.empty(len(matrices), x.dtype), max(_PIECE // max(x.shape[-1] ** 2, 1), 1)
    for start in paced(range(0, len(matrices), step)):
        found[start : start + step] = np.linalg.det(matrices[start : start + step].astype(np.float64))
    return found.reshape(x.shape[:-2])
