"""The numeric operators whose work is too irregular for a kernel."""

import io

import numpy as np

from convflow.errors import InputError
from convflow.ir.dtypes import Array

_IMAGE_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")


def non_max_suppression(
    boxes: Array, scores: Array, limit: Array, overlap: Array, least_score: Array | None = None, *, centred: bool
) -> Array:
    """Rows of (batch, class, box), best first within each class."""
    most, threshold = int(limit.item()), overlap.item()
    if not 0 <= threshold <= 1:
        raise InputError(f"iou_threshold must lie in [0, 1], but is {threshold}")
    first, second = boxes[..., :2], boxes[..., 2:]
    if centred:
        first, second = first - second / 2, first + second / 2
    lows, highs = np.minimum(first, second), np.maximum(first, second)
    areas = np.prod(highs - lows, axis=-1)
    eligible = np.ones(scores.shape, bool) if least_score is None else scores > least_score.item()
    chosen: list[tuple[int, int, int]] = []
    for batch, kind in np.argwhere(eligible.any(axis=-1)).tolist():
        low, high, area = lows[batch], highs[batch], areas[batch]
        left = np.flatnonzero(eligible[batch, kind])
        left = left[np.argsort(-scores[batch, kind, left], kind="stable")]
        for _ in range(min(most, len(left))):
            if not len(left):
                break
            best, left = left[0], left[1:]
            chosen.append((batch, kind, best))
            sides = np.maximum(np.minimum(high[left], high[best]) - np.maximum(low[left], low[best]), 0)
            shared = sides[:, 0] * sides[:, 1]
            left = left[~(shared / (area[left] + area[best] - shared) > threshold)]
    return np.array(chosen, np.int64).reshape(-1, 3)


def unique(x: Array, *, axis: int, by_value: bool) -> tuple[Array, ...]:
    """The distinct slices, where each is first seen, the slice for each position, and the counts."""
    # Ranks in place of values let strings and narrow floats be compared by slices too.
    ranks = np.unique(x.astype(np.float32) if x.dtype.kind == "V" else x, return_inverse=True)[1].reshape(x.shape)
    _, first, inverse, counts = np.unique(ranks, True, True, True, axis=axis if x.ndim > 1 else None)
    order = np.arange(len(first)) if by_value else np.argsort(first)
    return x.take(first[order], axis), first[order], np.argsort(order)[inverse.ravel()], counts[order]


def determinant(x: Array) -> Array:
    return np.asarray(np.linalg.det(x.astype(np.float64))).astype(x.dtype)


def decode_image(data: Array, *, pixel_format: str) -> Array:
    """As [height, width, channels]; empty if the bytes are no image, as ONNX specifies."""
    from PIL import Image

    grey = pixel_format == "Grayscale"
    try:
        with Image.open(io.BytesIO(data.tobytes()), formats=_IMAGE_FORMATS) as image:
            narrow = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if image.mode[0] == "I" else image
            pixels = np.asarray(narrow.convert("L" if grey else "RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return np.zeros((0, 0, 1 if grey else 3), np.uint8)
    return pixels[..., None] if grey else pixels[..., :: -1 if pixel_format == "BGR" else 1]
