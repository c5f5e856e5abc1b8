"""Functions to machine code, in this process or in a helper."""

import marshal
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from convflow.backends.llvm.builder import Function
from convflow.backends.llvm.linking import linked
from convflow.backends.llvm.target import Target

_lock = threading.Lock()  # a target machine serves one thread at a time
compiled = 0
"""How many functions this process has had compiled."""


def _description(function: Function, target: Target) -> tuple[str, str, str, int]:
    return target.triple, target.cpu, target.features, 2 if function.is_optimized else 0


def assembly(function: Function, target: Target) -> str:
    from convflow.backends.llvm.binding import optimized, target_machine

    with _lock, optimized(function.text, machine := target_machine(*_description(function, target))) as module:
        return str(machine.emit_assembly(module))


def machine_code(function: Function, target: Target) -> bytes:
    from convflow.backends.llvm.binding import object_file

    with _lock:
        return linked(object_file(function.text, *_description(function, target)), function.name)


class Helper:
    """Another process, which runs LLVM. It ends when its input does, and so with this one."""

    @staticmethod
    def is_possible() -> bool:
        """In a frozen or embedded Python, `sys.executable` is the application."""
        return Path(sys.executable or "").name.lower().startswith("python") and not hasattr(sys, "frozen")

    def __init__(self) -> None:
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path if isinstance(path, str))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-S", str(Path(__file__).with_name("binding.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": paths, "PYTHONINSPECT": ""},
        )

    def machine_code(self, functions: Sequence[Function], target: Target) -> list[bytes]:
        """Raises `OSError`, `EOFError` or `ValueError` if the helper has gone."""
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        request = marshal.dumps([(function.text, *_description(function, target)) for function in functions])
        requests.write(len(request).to_bytes(8) + request)
        requests.flush()
        objects = marshal.loads(replies.read(int.from_bytes(replies.read(8))))
        return [linked(elf, function.name) for elf, function in zip(objects, functions, strict=True)]

    def stop(self) -> None:
        self._process.kill()

    def close(self) -> None:
        with suppress(OSError), self._process:
            self.stop()
