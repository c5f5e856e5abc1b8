"""Digests of content, for keys in the cache. A warm start waits for its model's, so large ones use several cores."""

import hashlib
import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import numpy.typing as npt

from convflow.system import host

_BLOCK_BYTES = 8 << 20  # each is hashed on its own
_READ_BYTES = 1 << 18  # stays in the cache between reading and hashing
_MOST_THREADS = 8


def digest_of_source(read: Callable[[int, int], bytes | memoryview], size: int) -> str:
    """`read` takes a size and an offset, in any thread."""

    def of_block(first: int) -> bytes:
        digest, end = hashlib.sha256(), min(first + _BLOCK_BYTES, size)
        for offset in range(first, end, _READ_BYTES):
            digest.update(read(min(_READ_BYTES, end - offset), offset))
        return digest.digest()

    if size <= _BLOCK_BYTES:
        return of_block(0).hex()
    blocks, found = range(0, size, _BLOCK_BYTES), dict[int, bytes]()
    waiting = iter(blocks)

    def work() -> None:
        with suppress(OSError, MemoryError):  # the caller tries that block again, and raises
            for first in waiting:
                found[first] = of_block(first)

    helpers = []
    with suppress(RuntimeError):  # the system has no thread to spare
        for _ in range(min(host.usable_cores(), len(blocks), _MOST_THREADS) - 1):
            (helper := threading.Thread(target=work, name="convflow digest", daemon=True)).start()
            helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    # Another function than a block's, so that no small file can pass for a large one.
    return hashlib.sha3_256(b"".join(found.get(first) or of_block(first) for first in blocks)).hexdigest()


def digest_of_bytes(data: bytes | memoryview) -> str:
    view = memoryview(data)
    return digest_of_source(lambda size, offset: view[offset : offset + size], len(view))


def digest_of_array(array: npt.NDArray[Any]) -> str:
    """Of its elements alone, in row-major order."""
    if array.dtype.hasobject:
        return digest_of_bytes(pickle.dumps(array.ravel().tolist()))
    return digest_of_bytes(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
