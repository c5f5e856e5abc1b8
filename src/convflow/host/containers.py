"""Sequences and optionals. An optional is None, or else its element."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from convflow.errors import IndexRangeError, InputError
from convflow.ir.dtypes import Array
from convflow.stopping import paced


class Tensors:
    """An immutable sequence. Those that grew from one another share a list, so a loop appends in constant time."""

    def __init__(self, items: list[Array]) -> None:
        self._items, self._length = items, len(items)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Array]:
        return islice(self._items, self._length)

    def __getitem__(self, index: int) -> Array:
        return self._items[index]

    def appended(self, tensor: Array) -> "Tensors":
        items = self._items if len(self._items) == self._length else list(self)
        items.append(tensor)
        return Tensors(items)


def _present(sequence: Tensors | None) -> Tensors:
    if sequence is None:
        raise InputError("it needs a sequence, but got an empty optional")
    return sequence


def _index(sequence: Tensors, position: Array, past_end: int = 0) -> int:
    index, count = int(position.item()), len(sequence)
    if not -count <= index < count + past_end:
        raise IndexRangeError(f"position {index} is out of range for a sequence of {count} tensors")
    return index + count * (index < 0)


def construct(*tensors: Array) -> Tensors:
    return Tensors([tensor.copy() for tensor in paced(tensors)])


def split(x: Array, each: Array, *, axis: int, keep_axis: bool) -> Tensors:
    """Into pieces of `each` positions, the last perhaps shorter."""
    cuts = range(int(each), x.shape[axis], int(each))
    pieces = np.split(x, cuts, axis) if x.shape[axis] else []
    return construct(*(piece if keep_axis else piece.squeeze(axis) for piece in pieces))


def insert(sequence: Tensors | None, tensor: Array, position: Array | None = None) -> Tensors:
    sequence = _present(sequence)
    index = len(sequence) if position is None else _index(sequence, position, past_end=1)
    if index == len(sequence):
        return sequence.appended(tensor.copy())
    items = list(sequence)
    return Tensors([*items[:index], tensor.copy(), *items[index:]])


def erase(sequence: Tensors | None, position: Array) -> Tensors:
    items = list(_present(sequence))
    del items[_index(_present(sequence), position)]
    return Tensors(items)


def at(sequence: Tensors | None, position: Array) -> Array:
    sequence = _present(sequence)
    return sequence[_index(sequence, position)]


def length(sequence: Tensors | None) -> Array:
    return np.array(len(_present(sequence)), np.int64)


def concat(sequence: Tensors | None, *, axis: int, new_axis: bool) -> Array:
    items = list(_present(sequence))
    if not items:
        raise InputError("cannot join an empty sequence")
    return np.stack(items, axis) if new_axis else np.concatenate(items, axis)


def optional(tensor: Array | None = None) -> Array | None:
    return None if tensor is None else tensor.copy()


def has_element(element: Tensors | Array | None) -> Array:
    return np.array(element is not None)


def get_element(element: Tensors | Array | None) -> Tensors | Array:
    if element is None:
        raise InputError("the optional is empty; test it with OptionalHasElement first")
    return element
