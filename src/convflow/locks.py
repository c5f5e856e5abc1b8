"""Locks that survive `fork`.

A child has only the thread that forked, so nobody would release what the others held. A lock over state that is whole
at every moment is simply free in the child. Work that a child could not pick up half way holds the fork up instead:
whatever is marked by `delaying_forks`, such as compiling, and any import that convflow has caused.
"""

import _imp
import logging  # before our hooks are registered, so that a fork runs its hook after ours
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any, Generic, TypeVar

from convflow.stopping import Holding

_Result = TypeVar("_Result")
_IMPORT_PATIENCE_SECONDS = 30  # an import may itself be waiting for the thread that forks
_renewed: "weakref.WeakSet[Any]" = weakref.WeakSet()  # the locks that are free in a child
_door = threading.RLock()  # a thread that is about to fork keeps it shut
_at_work: "weakref.WeakSet[Any]" = weakref.WeakSet()  # a lock for each thread, held while it delays forks
_foreign: list[AbstractContextManager[Any]] = []


def new_lock() -> threading.Lock:
    lock = threading.Lock()
    _renewed.add(lock)
    return lock


def new_reentrant_lock() -> "threading.RLock":
    lock = threading.RLock()
    _renewed.add(lock)
    return lock


def hold_across_forks(lock: AbstractContextManager[Any]) -> None:
    """For another library's reentrant lock."""
    _foreign.append(lock)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.working: Any = threading.RLock()
        self.held = ExitStack()


_thread = _Thread()


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Any number of threads may be inside at once. Another thread's `fork` waits until none is."""
    with ExitStack() as held:
        if not _thread.working._is_owned():
            with Holding(_door):
                _at_work.add(_thread.working)
                held.enter_context(_thread.working)
        yield


class ExclusiveWork:
    """A reentrant lock, whose holder delays forks."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._entries: list[ExitStack] = []

    def __enter__(self) -> None:
        with ExitStack() as held:
            held.enter_context(delaying_forks())
            held.enter_context(Holding(self._lock))
            self._entries.append(held.pop_all())

    def __exit__(self, *exception: object) -> None:
        self._entries.pop().close()


def _imports_for_us(frame: FrameType | None) -> bool:
    """Whether a thread with this stack is inside an import that convflow's code has led to."""
    is_importing = False
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if is_importing and package == __package__:
            return True
        is_importing = is_importing or frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        frame = frame.f_back
    return False


def _hold_imports() -> ExitStack:
    """Waits until no other thread imports for us, and lets none begin. An import may need any of the locks taken."""
    logging_lock = vars(logging)["_lock"]  # it comes before the import lock, whoever takes both
    give_up, own = time.monotonic() + _IMPORT_PATIENCE_SECONDS, threading.get_ident()
    while True:
        with ExitStack() as held:
            for lock in _foreign:
                held.enter_context(lock)
            logging_lock.acquire()
            held.callback(lambda: logging_lock._is_owned() and logging_lock.release())  # a child's is free already
            _imp.acquire_lock()
            held.callback(_imp.release_lock)
            others = (frame for thread, frame in sys._current_frames().items() if thread != own)
            if not any(map(_imports_for_us, others)) or time.monotonic() > give_up:
                return held.pop_all()
        time.sleep(0.005)


def _before_fork() -> None:
    _thread.held.enter_context(_door)
    for lock in list(_at_work):
        _thread.held.enter_context(lock)
    _thread.held.enter_context(_hold_imports())


def _after_fork() -> None:
    _thread.held.close()


def _in_child() -> None:
    _after_fork()
    for lock in _renewed:
        if not (hasattr(lock, "_is_owned") and lock._is_owned()):
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


class cached_property(Generic[_Result]):  # noqa: N801 (it stands in for the standard one)
    """Without the lock that Python 3.11 shares between all instances. If threads race, all get the first result."""

    def __init__(self, compute: Callable[[Any], _Result]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> _Result:
        if instance is None:
            return self  # type: ignore[return-value]
        result: _Result = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return result
