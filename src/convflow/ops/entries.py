"""Follows the entries of a short tensor back through the operators that only move them.

Exporters pack the amounts of a Pad or a Reshape into one list. If one of them depends on data, the others should still
be known: otherwise the channels of every later layer would be open.
"""

import math
from typing import NamedTuple

import numpy as np

from convflow.ir.dtypes import INT32, INT64
from convflow.ir.graph import Value
from convflow.ops.base import Primitive, ints
from convflow.ops.builder import SMALL_ELEMENTS
from convflow.ops.elementwise import Elementwise

_MAX_DEPTH = 16


class Entry(NamedTuple):
    """`place` counts in row-major order."""

    source: Value
    place: int


def short_count(value: Value) -> int | None:
    """Its number of elements, if that is fixed and small."""
    if not all(isinstance(size, int) for size in value.shape):
        return None
    return count if (count := math.prod(ints(value.shape))) <= SMALL_ELEMENTS else None


def entries_of(value: Value) -> list[Entry]:
    """Where each element comes from, in row-major order. The value must have a `short_count`."""
    found: dict[Value, list[Entry]] = {}

    def follow(value: Value, depth: int) -> list[Entry]:
        if value not in found:
            if depth and _only_moves(value):
                found[value] = _moved(value, [follow(operand, depth - 1) for operand in value.operands])
            else:
                found[value] = [Entry(value, place) for place in range(short_count(value) or 0)]
        return found[value]

    return follow(value, _MAX_DEPTH)


def _only_moves(value: Value) -> bool:
    op, operands = value.op, value.operands
    if not isinstance(op, Primitive) or op.sizes() or None in map(short_count, operands):
        return False
    if op == Elementwise("cast", INT64):
        return operands[0].dtype == INT32
    return op.data_operands is not None and operands[op.data_operands] == operands


def _moved(value: Value, given: list[list[Entry]]) -> list[Entry]:
    """The operator's own reference moves the entries' numbers."""
    assert isinstance(value.op, Primitive)
    entries: list[Entry] = []
    numbers = []
    for operand, own in zip(value.operands, given, strict=True):
        numbers.append(np.arange(len(entries), len(entries) + len(own)).reshape(ints(operand.shape)))
        entries += own
    return [entries[number] for number in value.op.reference(*numbers).flat]
