"""Fetches a task's operands into the cache while it multiplies.

Packing and the epilogue only move data, so for a narrow layer they would wait on memory as long as the multiplying
takes. The task lists the ranges that it will need, and the inner loops fetch a few lines before each register tile.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from enum import IntEnum
from functools import cache

from convflow.backends.cpu.kernel import KernelCode
from convflow.backends.llvm.builder import I64, POINTER, Code, Function, Index, Local, Reg
from convflow.backends.llvm.target import Target

_LINE = 64


class _Word(IntEnum):
    NEXT = 0  # the address to fetch
    END = 1  # of the range in hand
    ENTRY = 2  # the word where the following range is listed
    PACE = 3  # bytes for each register tile
    RANGES = 4  # (start, end) pairs, up to (0, 0)


HEAD_WORDS = _Word.RANGES + 2


class PrefetchList:
    """`table` needs `HEAD_WORDS` words, and two for each range."""

    def __init__(self, code: KernelCode, table: Reg) -> None:
        self._code, self._table = code, table
        # While the list is written, these hold its end and the bytes in it.
        table.store(_Word.RANGES, _Word.ENTRY)
        table.store(0, _Word.PACE)

    def add(self, start: Reg, size: Index, repeats: Sequence[tuple[Index, Index]]) -> None:
        """A range for each point of a box, given the count and the stride in bytes along each of its axes."""
        code, address = self._code, start.to(I64)
        once: list[tuple[Index, Index]] = [(1, 0)]
        *outer, rows, columns = once * (2 - len(repeats)) + [*repeats]
        with ExitStack() as loops:
            for count, stride in outer:
                address += loops.enter_context(code.loop(0, count)) * stride
            code.call(code.argument(_adding_function(code.target)), None, self._table, address, size, *rows, *columns)

    def close(self, register_tiles: Index) -> None:
        table = self._table
        end, pace = table.load(I64, _Word.ENTRY), (table.load(I64, _Word.PACE) // register_tiles + _LINE) & -_LINE
        head: list[Index] = [0, 0, _Word.RANGES, pace]
        table.store(0, end)
        table.store(0, end + 1)
        for word, value in enumerate(head):
            table.store(value, word)


@cache
def _adding_function(target: Target) -> Function:
    code = Code(target, [POINTER, *[I64] * 6])
    table, first, size, rows, row_stride, columns, column_stride = code.parameters
    word, total = Local(table.load(I64, _Word.ENTRY)), Local(table.load(I64, _Word.PACE))
    with code.loop(0, rows) as row, code.loop(0, columns) as column:
        start = first + row * row_stride + column * column_stride
        table.store(start, word.value)
        table.store(start + size, word.value + 1)
        word.value += 2
        total.value += size + _LINE
    table.store(word.value, _Word.ENTRY)
    table.store(total.value, _Word.PACE)
    return code.finish("prefetch")


def fetch_some(code: Code, table: Reg) -> None:
    start, end = table.load(I64, _Word.NEXT), table.load(I64, _Word.END)
    stop = code.index(code.min(start + table.load(I64, _Word.PACE), end))
    with code.loop(start, stop, _LINE) as address:
        code.prefetch(code.index(address).to(POINTER), level=2)
    table.store(stop, _Word.NEXT)
    with code.when(stop >= end):
        entry = table.load(I64, _Word.ENTRY)
        following = table.load(I64.of(2), entry)
        table.store(following, _Word.NEXT)
        table.store(code.select(following.lane(1).eq(0), entry, entry + 2), _Word.ENTRY)
