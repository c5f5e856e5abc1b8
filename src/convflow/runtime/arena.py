"""The memory of one run: its registers, and a block for each slot; and the rule for keeping it for the next."""

import contextlib
import ctypes
import math
import threading
import time
import weakref
from collections.abc import Sequence
from functools import cache

import numpy as np

from convflow.backends.llvm.abi import ALIGNMENT
from convflow.errors import LimitError
from convflow.ir.dtypes import UINT8, Array, DType
from convflow.limits import cause_of, require_memory
from convflow.runtime.blocks import release_block
from convflow.system import host
from convflow.vm.executable import Pieces, Register

_SMALL_BYTES = 1 << 16  # such blocks are never handed over or counted, so generated code sees to them
_HANDOVER_BYTES = 1 << 17  # below this, a copy costs less than coming back for a new block
_MAPPED_BYTES = 32 << 20  # below this, `malloc` saves page faults by using freed memory again
_LARGE_BYTES = 32 << 20  # a smaller arena is always kept
_KEPT_SECONDS = 10.0
_PAGE_BYTES = 4096  # the least of any system


class OverLimitError(LimitError):
    """The intermediates would come to `needed` bytes, or more."""

    needed = 0


_physical_bytes = cache(host.physical_bytes)


def mapped(size: int) -> Array:
    """Dropping it returns it to the system, whatever `malloc` would do."""
    is_scarce = require_memory(size)
    try:
        memory = np.frombuffer(host.fresh_pages(size), np.uint8)
    except (OSError, OverflowError):
        raise MemoryError from None
    return _touched(memory) if is_scarce else memory


def _touched(memory: Array) -> Array:
    memory[::_PAGE_BYTES] = 0
    return memory


def allocate(size: int) -> Array:
    if size >= _MAPPED_BYTES:
        return mapped(size)
    is_scarce, memory = require_memory(size), np.empty(size + ALIGNMENT, np.uint8)
    memory = _touched(memory) if is_scarce else memory
    return memory[-memory.ctypes.data % ALIGNMENT :][:size]


def joined(data: Array | Pieces) -> Array:
    if not isinstance(data, Pieces):
        return data
    memory, done = allocate(data.nbytes), 0
    for portion in data:
        memory.data[done : done + len(portion)] = portion
        done += len(portion)
    return memory


def _release_small(registers: "ctypes.Array[ctypes.c_int64]", slots: Sequence[int], small_bytes: int) -> None:
    for slot in slots:
        if 0 < registers[slot + 1] <= small_bytes:
            release_block(registers[slot])


class Arena:
    """A slot is two registers: the address of its block, then the block's size. Results do not count to `limit`."""

    def __init__(self, registers: Array, argument_words: int, output_slots: frozenset[int], limit: int | None) -> None:
        self.registers = (ctypes.c_int64 * len(registers)).from_buffer_copy(registers.data)
        self.arguments = (ctypes.c_int64 * argument_words)()
        self._output_slots, self._limit = output_slots, limit
        self._blocks: dict[int, Array] = {}  # by address, since the interpreter swaps blocks between slots
        self.returned: dict[int, Array] = {}  # by slot: the block of a result that its owner has since dropped
        self.peak_bytes = self.largest_bytes = 0  # the most that it has held, and that a slot has been asked for
        self._small_bytes = 0
        self._windows: dict[int, Array] = {}  # on small blocks, by address; they may reach beyond them

    def leave_small_blocks_to_the_interpreter(self, slots: Sequence[int]) -> None:
        """Before its first run. A block's size then tells whose it is."""
        self.registers[Register.OWN_BYTES] = self._small_bytes = _SMALL_BYTES
        weakref.finalize(self, _release_small, self.registers, slots, _SMALL_BYTES).atexit = False

    def give_back(self) -> None:
        """It cannot be used afterwards."""
        self._blocks, self.returned = {}, {}
        host.trim_heap()

    @property
    def intermediate_bytes(self) -> int:
        return sum(map(len, self._blocks.values())) - sum(self.registers[out + 1] for out in self._output_slots)

    def _release(self, slot: int) -> Array | None:
        address, size = self.registers[slot], self.registers[slot + 1]
        self.registers[slot] = self.registers[slot + 1] = 0
        if 0 < size <= self._small_bytes:
            release_block(address)
        return self._blocks.pop(address, None)

    def grow(self, slot: int, size: int, purpose: str) -> None:
        """The slot's contents are dead, so nothing is copied."""
        old_size = self.registers[slot + 1]
        self._release(slot)
        held = sum(map(len, self._blocks.values()))
        if held + size > _physical_bytes():
            raise LimitError(
                f"{purpose} needs {size:,} bytes, which is more than this machine has; use a smaller input"
            )
        self.peak_bytes, self.largest_bytes = max(self.peak_bytes, held + size), max(self.largest_bytes, size)
        if self._limit is None:
            # So that a value that grows in a loop, or a result that grows from run to run, rarely comes back here.
            size = max(size, old_size + old_size // 4, self._small_bytes + 1)
        elif slot not in self._output_slots and (needed := self.intermediate_bytes + size) > self._limit:
            error = OverLimitError(
                f"{purpose} brings the intermediates to {needed:,} bytes; raise memory_limit from {self._limit:,}"
            )
            error.needed = needed
            raise error
        try:
            block = allocate(size)
        except MemoryError as error:
            raise LimitError(
                f"{purpose} needs {size:,} bytes, which could not be allocated{cause_of(error)}; use a smaller input"
            ) from None
        self._hold(slot, block)

    def _hold(self, slot: int, block: Array) -> None:
        address = block.ctypes.data
        self._blocks[address], self.registers[slot], self.registers[slot + 1] = block, address, len(block)

    def reuse_results(self) -> None:
        """Before a run. Fresh memory faults on every page, which for a light layer costs more than the arithmetic."""
        while self.returned:
            slot, block = self.returned.popitem()
            if not self.registers[slot + 1]:
                self._hold(slot, block)

    def extend(self, slot: int, size: int, purpose: str) -> None:
        """Grow and keep the contents. Doubling makes the copies linear in the final size."""
        address, held = self.registers[slot], self.registers[slot + 1]
        old = self.read(address, UINT8, [held]).copy() if 0 < held <= self._small_bytes else self._blocks.get(address)
        doubled = 2 * held
        try:
            self.grow(slot, max(size, doubled), purpose)
        except LimitError:
            self.grow(slot, max(size, min(size + size // 8, doubled)), purpose)
        if old is not None:
            new = self._blocks[self.registers[slot]]
            new[: len(old)] = old[: len(new)]

    def read(self, address: int, dtype: DType, shape: Sequence[int]) -> Array:
        """In place, and so valid only until the run goes on."""
        size = math.prod(shape) * dtype.itemsize
        if not size:
            return np.empty(shape, dtype)
        return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype).reshape(shape)

    def write(self, address: int, array: Array) -> None:
        self.read(address, array.dtype, array.shape)[...] = array

    def take(self, slot: int, dtype: DType, shape: list[int]) -> Array:
        """A result that the caller owns: the block itself if it is large and a good fit, else a copy."""
        if 0 in shape:
            return np.empty(shape, dtype)
        address = self.registers[slot]
        block = self._blocks.get(address)
        if block is None and (block := self._windows.get(address)) is None:
            block = self._windows[address] = self.read(address, UINT8, [self._small_bytes])
        result: Array = np.ndarray(shape, dtype, block)
        if result.nbytes < _HANDOVER_BYTES:
            return result.copy()
        if result.nbytes < len(block) // 2:
            with contextlib.suppress(MemoryError):
                require_memory(result.nbytes)
                return result.copy()
        self._release(slot)
        # Every view of the result keeps `lent` alive, since NumPy follows bases no further than a memoryview.
        lent = np.frombuffer(block.data, np.uint8)
        weakref.finalize(lent, self.returned.__setitem__, slot, block).atexit = False
        return np.ndarray(shape, dtype, lent)


class IdleArenas:
    """Arenas between runs. They are kept, because fresh memory faults on every page.

    A large one is kept only while runs that need about that much come less than `_KEPT_SECONDS` apart. One of four
    times that size does not even wait for a second run.
    """

    def __init__(self) -> None:
        self._arenas: list[Arena] = []
        self.pop, self.clear = self._arenas.pop, self._arenas.clear
        self._deadlines: dict[int, float] = {}  # by the bit length of an arena's size
        self._timer: threading.Timer | None = None

    def __bool__(self) -> bool:
        return bool(self._arenas)

    def put(self, arena: Arena) -> None:
        """After a run that ended well."""
        if arena.peak_bytes < _LARGE_BYTES:
            self._arenas.append(arena)
            return
        is_lone = arena.peak_bytes >= 4 * _LARGE_BYTES and self._has_expired(arena)
        is_kept = not is_lone or arena.registers[Register.TIMINGS]  # a profile times its second run
        if 4 * arena.registers[Register.LARGEST] >= arena.largest_bytes:
            self._deadlines[arena.peak_bytes.bit_length()] = time.monotonic() + _KEPT_SECONDS
        if not is_kept:
            arena.give_back()
            return
        self._arenas.append(arena)
        if not (self._timer and self._timer.is_alive()):
            self._sweep_later()

    def _has_expired(self, arena: Arena) -> bool:
        return time.monotonic() >= self._deadlines.get(arena.peak_bytes.bit_length(), 0)

    def _sweep_later(self) -> None:
        sweep = weakref.WeakMethod(self._sweep)
        self._timer = timer = threading.Timer(_KEPT_SECONDS, lambda: (alive := sweep()) and alive())
        timer.daemon = True
        with contextlib.suppress(RuntimeError):  # the system has no thread to spare, or Python is exiting
            timer.start()

    def _sweep(self) -> None:
        self._timer = None
        for arena in [arena for arena in self._arenas.copy() if arena.peak_bytes >= _LARGE_BYTES]:
            if self._has_expired(arena):
                with contextlib.suppress(ValueError):  # a run has just taken it
                    self._arenas.remove(arena)
                    arena.give_back()
            elif not self._timer:
                self._sweep_later()

    def __del__(self) -> None:
        if self._timer:
            self._timer.cancel()
