"""Strings, and the operators on text. A tensor of strings is an object array of `str`."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from convflow.ir.dtypes import BOOL, STRING, Array
from convflow.stopping import paced, pause


def _each(function: Callable[[Any], Any], x: Array, dtype: Any = STRING) -> Array:
    return np.array([*map(function, paced(x.ravel().tolist()))], dtype).reshape(x.shape)


def strings(*, items: Sequence[str], shape: Sequence[int]) -> Array:
    return np.array(items, STRING).reshape(shape)


def concat(a: Array, b: Array) -> Array:
    pairs = np.broadcast(a, b)
    return np.array([left + right for left, right in paced(pairs)], STRING).reshape(pairs.shape)


def split(x: Array, *, delimiter: str, limit: int) -> tuple[Array, Array]:
    """The pieces, padded with empty strings, and their counts. Without a delimiter, runs of spaces separate."""
    rows = [_pieces(text, delimiter, limit) for text in paced(x.flat)]
    width = max(map(len, rows), default=0)
    padded = np.array([row + [""] * (width - len(row)) for row in paced(rows)], STRING).reshape(*x.shape, width)
    return padded, np.array([*map(len, rows)], np.int64).reshape(x.shape)


def _pieces(text: str, delimiter: str, limit: int) -> list[str]:
    if not delimiter:
        return text.strip().split(None, limit)
    return text.split(delimiter, limit) if text else []


def normalize(x: Array, *, case: str, case_sensitive: bool, stopwords: Sequence[str]) -> Array:
    """Without the stop words; one empty string stands for none at all."""
    fold = str if case_sensitive else str.lower
    change = str.lower if case == "LOWER" else str.upper if case == "UPPER" else str
    dropped = {fold(word) for word in stopwords}
    kept = [change(word) for word in paced(x.flat) if fold(word) not in dropped]
    return np.array(kept or [""], STRING).reshape(*x.shape[:-1], -1)


def join(rows: Array, *, separator: str) -> Array:
    joined = [separator.join(rows[at]) for at in paced(np.ndindex(rows.shape[:-1]))]
    return np.array(joined, STRING).reshape(rows.shape[:-1])


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def change(x: Array, *, method: str, ascii_only: bool) -> Array:
    """By the method of `str` that has this name: lower, upper or strip."""
    if not ascii_only:
        return _each(getattr(str, method), x)
    return _each(lambda text: getattr(_encoded(text), method)().decode(errors="surrogateescape"), x)


def length(x: Array, *, in_bytes: bool) -> Array:
    return _each(lambda text: len(_encoded(text) if in_bytes else text), x, np.int32)


def formatted(x: Array, *, form: str) -> Array:
    if x.dtype.kind == "c":
        return _each(lambda item: f"({form % item.real},{form % item.imag})", x)
    return _each(lambda item: form % item, x)


def fill_template(*tensors: Array, pieces: Sequence[str], edge: int) -> Array:
    """Tensors go between the pieces, with only `edge` elements at each end of an axis unless that is negative."""

    def written(x: Array, depth: int) -> str:
        pause()
        if x.ndim:
            is_cut = 0 <= edge < len(x) / 2
            places = [*range(edge), None, *range(len(x) - edge, len(x))] if is_cut else [*range(len(x))]
            gap = "\n" * (x.ndim - 1) + " " * (depth + 1) if x.ndim > 1 else " "
            return f"[{gap.join('...' if at is None else written(x[at, ...], depth + 1) for at in places)}]"
        if x.dtype == STRING:
            return f'"{x.item()}"' if depth else str(x.item())
        if x.dtype.kind == "c":
            return f"({written(x.real, depth)},{written(x.imag, depth)})"
        if x.dtype.kind != "f":
            return str(int(x))
        short, exact = (f"{x.item():.{digits}g}" for digits in ((6, 9) if x.itemsize == 4 else (15, 17)))
        return short if x.dtype.type(short) == x else exact

    filled = (written(x, 0) + piece for x, piece in zip(tensors, pieces[1:], strict=True))
    return np.array(pieces[0] + "".join(filled), STRING)


@lru_cache(maxsize=64)
def compiled_pattern(pattern: str) -> Any:
    """By RE2, as ONNX and TensorFlow specify. It never backtracks, so a match takes time linear in its string."""
    import re2

    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    try:
        return re2.compile(_encoded(pattern), options)
    except re2.error as error:
        reason = error.args[0]
        raise ValueError(reason.decode(errors="replace") if isinstance(reason, bytes) else reason) from None


def full_match(x: Array, *, pattern: str) -> Array:
    compiled = compiled_pattern(pattern)
    return _each(lambda text: compiled.fullmatch(_encoded(text)) is not None, x, BOOL)


def count_ngrams(
    rows: Array, *, ngrams: Sequence[Sequence[str | int]], columns: Sequence[int], width: int, max_skip: int
) -> Array:
    """How often each of `ngrams` occurs in each row, with its words evenly spaced up to `max_skip` apart."""
    column_of = {tuple(ngram): column for ngram, column in zip(ngrams, columns, strict=True)}
    lengths = {len(ngram) for ngram in column_of}
    counts = np.zeros((len(rows), width), np.float32)
    for found, words in zip(counts, rows.tolist(), strict=True):
        for length in lengths:
            for step in range(1, min(max_skip + 1, len(words)) + 1 if length > 1 else 2):
                pause()
                for ngram in paced(zip(*(words[place * step :] for place in range(length)), strict=False)):
                    if ngram in column_of:
                        found[column_of[ngram]] += 1
    return counts
