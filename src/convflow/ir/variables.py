"""The state that outlives a run."""

import os
import threading
import weakref

from convflow.ir.dtypes import Array

_all: "weakref.WeakSet[VariableState]" = weakref.WeakSet()


class VariableState:
    """`value` is replaced, never changed in place. A run that may replace it holds `lock` throughout."""

    def __init__(self, initial: Array) -> None:
        self.initial = self.value = initial
        self.lock = threading.Lock()
        _all.add(self)


def _renew_locks() -> None:
    for state in _all:
        state.lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_locks)
