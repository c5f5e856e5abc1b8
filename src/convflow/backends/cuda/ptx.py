"""LLVM IR to PTX, which the driver compiles for whichever GPU it finds."""

import re
import threading
from functools import lru_cache

from convflow import debug
from convflow.backends.llvm import codegen as host
from convflow.backends.llvm.binding import optimized, target_machine
from convflow.backends.llvm.builder import Function
from convflow.backends.llvm.target import Target
from convflow.stopping import pause

TARGET = Target("cuda", "nvptx64-nvidia-cuda", "sm_75", "+ptx63", 16, 255, 4 << 20)
"""The oldest GPU that is served, and the first version of PTX that knows it."""

_lock = threading.Lock()


def translate(function: Function) -> str:
    machine = target_machine(TARGET.triple, TARGET.cpu, TARGET.features, 3)
    with _lock, optimized(function.text, machine) as module:
        # LLVM ends the process over an intrinsic that the target lacks, and the driver has no library to link.
        unknown = [part.name for part in module.functions if part.is_declaration and not _is_built_in(part.name)]
        assert not unknown, f"{function.name} calls {unknown}"
        text = str(machine.emit_assembly(module))
    assert ".extern" not in text, f"{function.name} needs {re.findall(r'[.]extern.*', text)}"
    return text


def _is_built_in(name: str) -> bool:
    names = "nvvm|fabs|copysign|sqrt|floor|ceil|trunc|rint|fma|fmuladd|ctpop|fshl|[su]min|[su]max"
    return re.match(rf"llvm\.({names})\.", name) is not None


@lru_cache(maxsize=4096)
def ptx_of(function: Function) -> str:
    """A module whose one entry has the function's name."""
    pause()
    debug.show("llvm", function.name, lambda: function.text)
    text = translate(function)
    host.compiled += 1
    debug.show("asm", function.name, lambda: text)
    return text
