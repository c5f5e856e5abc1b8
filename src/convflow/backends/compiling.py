"""Gets the machine code of a program's functions: from memory, from the cache, or from LLVM on every core.

Helpers compile while Python goes on emitting. A small program is not worth starting one.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np

from convflow import debug, progress
from convflow.backends.llvm import codegen
from convflow.backends.llvm.builder import Function
from convflow.backends.llvm.target import Target
from convflow.lru import LRU
from convflow.runtime import cache
from convflow.stopping import PAUSE_SECONDS, pause
from convflow.system import host

_TEXT_PER_HELPER = 200_000  # characters of waiting IR, which take longer than its start
_TEXT_PER_BATCH = 100_000  # each batch has to wait for the GIL a few times
_MOST_HELPERS = 7  # about as many as Python can keep busy
_BYTES_PER_HELPER = 96 << 20
_LEAST_NODES_AHEAD = 100
_known = LRU[bytes](4096)
_started: list[codegen.Helper] = []  # and not yet taken by a queue


def _another_helper(running: int) -> codegen.Helper | None:
    if running >= min(host.usable_cores() - 1, _MOST_HELPERS) or not codegen.Helper.is_possible():
        return None
    if (spare := host.spare_bytes()) is not None and spare < _BYTES_PER_HELPER * (running + 2):
        return None
    try:
        return codegen.Helper()
    except OSError:
        return None


@contextmanager
def helper_ahead(nodes: int) -> Iterator[None]:
    """For a graph of many nodes, the first helper starts while that is lowered. Call it under the compiler's lock."""
    if nodes >= _LEAST_NODES_AHEAD and not _started and (helper := _another_helper(0)):
        _started.append(helper)
    try:
        yield
    finally:
        while _started:
            _started.pop().close()


class CodeQueue:
    """Use it in a `with`, which ends its helpers."""

    def __init__(self, target: Target) -> None:
        self._target, self._changed = target, threading.Condition()
        self._codes: dict[Function, bytes | None] = {}
        self._waiting: deque[Function] = deque()
        self._backlog = 0  # the characters that are waiting
        self._fresh: list[Function] = []
        self._helpers: list[tuple[codegen.Helper, threading.Thread]] = []
        self._may_grow = True
        self._is_finishing = self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for helper, thread in self._helpers:
            helper.stop()
            thread.join()
            helper.close()

    def add(self, function: Function) -> None:
        if function in self._codes:
            return
        debug.show("llvm", function.name, lambda: function.text)
        debug.show("asm", function.name, lambda: codegen.assembly(function, self._target))
        code = _known.get(function.name)
        if code is None and (entry := cache.read(cache.key_of(function.name), cache.KERNEL)):
            code = _known.add(function.name, entry[1][0].tobytes())
        with self._changed:
            self._codes[function] = code
            if code is None:
                self._waiting.append(function)
                self._backlog += len(function.text)
                self._changed.notify()
        is_behind = self._backlog > _TEXT_PER_HELPER * (len(self._helpers) + 1)
        if self._may_grow and (is_behind or (_started and code is None)):
            self._may_grow = self._add_helper()

    def _add_helper(self) -> bool:
        if not (helper := _started.pop() if _started else _another_helper(len(self._helpers))):
            return False
        thread = threading.Thread(target=self._feed, args=[helper], name="convflow compiler", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the system has no thread to spare
            helper.close()
            return False
        self._helpers.append((helper, thread))
        return True

    def _feed(self, helper: codegen.Helper) -> None:
        """If the helper fails, its batch goes back, and any error comes up again in the caller's thread."""
        while batch := self._next_batch():
            try:
                self._done(batch, helper.machine_code(batch, self._target))
            except Exception:
                with self._changed:
                    self._waiting += batch
                    self._changed.notify_all()
                return

    def _next_batch(self) -> list[Function]:
        batch: list[Function] = []
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            rest = self._backlog - (1 if self._is_finishing else _TEXT_PER_BATCH)
            while self._waiting and not self._is_closed and self._backlog > rest:
                batch.append(self._waiting.popleft())
                self._backlog -= len(batch[-1].text)
        return batch

    def _done(self, functions: list[Function], codes: list[bytes]) -> None:
        with self._changed:
            self._codes.update(zip(functions, codes, strict=True))
            self._fresh += functions
            self._changed.notify_all()

    def finish(self) -> dict[str, bytes]:
        """The code of all that was added, by name. This thread compiles too."""
        self._is_finishing = True
        with progress.stage("generating machine code"):
            while True:
                pause()
                with self._changed:
                    codes = {function.name: code for function, code in self._codes.items() if code is not None}
                    fresh, self._fresh = self._fresh, []
                    own = self._waiting.pop() if self._waiting else None
                    if not own and not fresh and len(codes) < len(self._codes):
                        self._changed.wait(PAUSE_SECONDS)
                for function in fresh:
                    _keep(function, codes[function.name])
                if len(codes) == len(self._codes):
                    return codes
                progress.advance(len(codes), len(self._codes))
                if own:
                    self._done([own], [codegen.machine_code(own, self._target)])


def _keep(function: Function, code: bytes) -> None:
    codegen.compiled += 1
    _known.add(function.name, code)
    cache.write(cache.key_of(function.name), None, [np.frombuffer(code, np.uint8)], cache.KERNEL, is_public=True)
