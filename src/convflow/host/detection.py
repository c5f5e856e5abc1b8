"""Non-maximum suppression. A box is two opposite corners, and of equal scores the first wins."""

import heapq
from collections.abc import Callable

import numpy as np

from convflow.errors import InputError
from convflow.ir.dtypes import Array
from convflow.stopping import pause

_BLOCK = 128  # candidates that are compared with each other in one go

Overlaps = Callable[[Array, Array], Array]
"""From two lists of candidates to the matrix of their overlaps."""


def _overlaps_of(first: Array, second: Array) -> Overlaps:
    """Intersection over union, which for boxes without area is NaN and so exceeds no threshold."""
    lows, highs = np.minimum(first.T, second.T, order="C"), np.maximum(first.T, second.T, order="C")
    areas = (highs[0] - lows[0]) * (highs[1] - lows[1])

    def overlaps(rows: Array, columns: Array) -> Array:
        sides = np.minimum(highs.take(rows, 1)[:, :, None], highs.take(columns, 1)[:, None])
        sides -= np.maximum(lows.take(rows, 1)[:, :, None], lows.take(columns, 1)[:, None])
        np.maximum(sides, 0, out=sides)
        shared = sides[0] * sides[1]
        return np.asarray(shared / (areas[rows, None] + areas[columns] - shared))

    return overlaps


def _best_first(scores: Array, least: float | None) -> Array:
    eligible = np.arange(len(scores)) if least is None else (scores > least).nonzero()[0]
    return eligible[(-scores[eligible]).argsort(kind="stable")]


def _select(overlaps: Overlaps, left: Array, most: int, threshold: float) -> list[int]:
    chosen: list[int] = []
    while len(left) and len(chosen) < most:
        pause()
        block, left = left[:_BLOCK], left[_BLOCK:]
        if chosen:
            block = block[~(overlaps(block, np.array(chosen)) > threshold).any(axis=1)]
        # Row `n` holds a bit for each candidate that candidate `n` would suppress.
        rows = np.packbits(threshold < overlaps(block, block).T, axis=1, bitorder="little")
        suppressed = 0
        for number, candidate in enumerate(block.tolist()):
            if not suppressed >> number & 1:
                chosen.append(candidate)
                suppressed |= int.from_bytes(rows[number].tobytes(), "little")
    return chosen[:most]


def _select_softly(overlaps: Overlaps, scores: Array, most: int, least: float, sigma: float) -> tuple[list[int], Array]:
    """Each chosen box lowers the scores of those that it overlaps, by a Gaussian of the overlap."""
    scores, chosen = scores.copy(), list[int]()
    queue = [(-scores[index], index, 0) for index in _best_first(scores, least).tolist()]
    while queue and len(chosen) < most:
        pause()
        key, index, seen = heapq.heappop(queue)
        shared = np.nan_to_num(overlaps(np.array([index]), np.array(chosen[seen:], np.int64)))
        scores[index] *= np.exp(-0.5 / sigma * np.square(shared).sum())
        if scores[index] == -key:
            chosen.append(index)
        elif scores[index] > least:
            heapq.heappush(queue, (-scores[index], index, len(chosen)))
    return chosen, scores


def _checked(threshold: Array) -> float:
    if not 0 <= threshold.item() <= 1:
        raise InputError(f"iou_threshold must lie in [0, 1], but is {threshold.item()}")
    return float(threshold.item())


def _count(limit: Array) -> int:
    if limit.item() < 0:
        raise InputError(f"the most boxes to choose must not be negative, but is {limit.item()}")
    return int(limit.item())


def by_class(
    boxes: Array, scores: Array, limit: Array, overlap: Array, least_score: Array | None = None, *, centred: bool
) -> Array:
    """Rows of (batch, class, box), best first within each class."""
    most, threshold, least = int(limit.item()), _checked(overlap), None if least_score is None else least_score.item()
    first, second = boxes[..., :2], boxes[..., 2:]
    if centred:
        first, second = first - second / 2, first + second / 2
    chosen: list[tuple[int, int, int]] = []
    for batch, table in enumerate(scores):
        overlaps = _overlaps_of(first[batch], second[batch])
        for kind in range(len(table)) if least is None else (table > least).any(axis=1).nonzero()[0]:
            chosen += [
                (batch, kind, box) for box in _select(overlaps, _best_first(table[kind], least), most, threshold)
            ]
    return np.array(chosen, np.int64).reshape(-1, 3)


def one_class(
    boxes: Array, scores: Array, limit: Array, overlap: Array, least: Array, sigma: Array, *, precomputed: bool
) -> tuple[Array, Array]:
    """The chosen boxes' numbers and their scores. If `precomputed`, the matrix of overlaps stands in for the boxes."""
    if sigma.item() < 0:
        raise InputError(f"soft_nms_sigma must not be negative, but is {sigma.item()}")
    most, threshold = _count(limit), overlap.item() if precomputed else _checked(overlap)
    ranked = _best_first(scores, least.item())
    if len(ranked) < 2:
        return ranked[:most].astype(np.int32), scores[ranked[:most]]
    overlaps: Overlaps = (
        (lambda rows, columns: boxes[np.ix_(rows, columns)])
        if precomputed
        else _overlaps_of(boxes[:, :2], boxes[:, 2:])
    )
    if sigma.item() > 0:
        chosen, scores = _select_softly(overlaps, scores, most, least.item(), sigma.item())
    else:
        chosen = _select(overlaps, ranked, most, threshold)
    indices = np.array(chosen, np.int32)
    return indices, scores[indices]


def across_classes(
    boxes: Array, scores: Array, each: Array, total: Array, overlap: Array, least: Array
) -> tuple[Array, ...]:
    """For boxes [batch, n, 1 or classes, 4] and scores [batch, n, classes]: the `total` best that are left of all
    classes. Returns their boxes, scores and classes, filled up with zeros, and their counts."""
    most, room, threshold = _count(each), _count(total), _checked(overlap)
    found, counts = np.zeros((len(boxes), room, 6), np.float32), np.zeros(len(boxes), np.int32)
    for batch, (corners, table) in enumerate(zip(boxes, scores, strict=True)):
        corners = np.broadcast_to(corners, (*table.shape, 4))
        pairs: list[tuple[int, int]] = []
        for kind in (table > least.item()).any(axis=0).nonzero()[0]:
            left = _best_first(table[:, kind], least.item())
            overlaps = _overlaps_of(corners[left, kind, :2], corners[left, kind, 2:])
            pairs += [(left[n], kind) for n in _select(overlaps, np.arange(len(left)), most, threshold)]
        numbers, kinds = np.array(pairs, np.int64).reshape(-1, 2).T
        rows = np.column_stack([corners[numbers, kinds], table[numbers, kinds], kinds])
        rows = rows[_best_first(rows[:, 4], None)[:room]]
        found[batch, : len(rows)], counts[batch] = rows, len(rows)
    return found[..., :4], found[..., 4], found[..., 5], counts
