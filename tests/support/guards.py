"""Memory that ends at an unreadable page, so that a kernel which overruns it kills the test."""

import ctypes
import mmap

import numpy as np

from convflow.runtime import arena

_libc = ctypes.CDLL(None)


def guarded_bytes(size):
    """Filled with 0xFF, which reads as NaN in every float type."""
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE), np.uint8)
    memory[:] = 0xFF
    for fence in (0, pages + mmap.PAGESIZE):
        assert _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + fence), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[mmap.PAGESIZE + pages - size :][:size]


def guarded(array):
    array = np.asarray(array)
    if not array.size or array.dtype.kind == "O":
        return array
    copy = guarded_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def guard_arenas(monkeypatch):
    """Give every buffer a fresh block of its exact size."""
    grow = arena.Arena.grow

    def grow_and_forget(self, slot, size, purpose):
        self.returned.clear()
        grow(self, slot, size, purpose)
        if size:
            self.registers[slot + 1] = 0

    monkeypatch.setattr(arena, "allocate", guarded_bytes)
    monkeypatch.setattr(arena.Arena, "grow", grow_and_forget)
