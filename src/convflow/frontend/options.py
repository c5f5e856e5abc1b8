"""The options of `cf.compile`, checked."""

import numbers
import re
import warnings
from dataclasses import dataclass

from convflow.errors import DeviceError, InputError
from convflow.ir.executable import MAX_THREADS
from convflow.runtime.threads import default_threads
from convflow.target import CodeOptions, current_target

_UNITS = {"": 1} | {
    f"{prefix}{i}": base**power for power, prefix in enumerate("kmgt", 1) for i, base in (("", 1000), ("i", 1024))
}


@dataclass(frozen=True)
class Options:
    code: CodeOptions
    threads: int
    memory_limit: int | None


def check_options(
    threads: int | None = None,
    precision: str = "float32",
    device: str = "cpu",
    memory_limit: int | str | None = None,
    winograd: bool = True,
) -> Options:
    if threads is not None and not (isinstance(threads, numbers.Integral) and 1 <= threads <= MAX_THREADS):
        raise InputError(f"threads must be a number from 1 to {MAX_THREADS}, or None for all cores, but is {threads!r}")
    if precision not in ("float32", "bfloat16"):
        raise InputError(f"precision must be 'float32' or 'bfloat16', but is {precision!r}")
    target = current_target()
    if precision == "bfloat16" and not target.has_bfloat16:
        warnings.warn(
            "this CPU has no bfloat16 instructions that convflow uses, so the model runs in float32", stacklevel=3
        )
    if device != "cpu":
        raise DeviceError(f"the device {device!r} is not available; use device='cpu'")
    return Options(
        CodeOptions(target, bool(winograd), precision == "bfloat16" and target.has_bfloat16),
        int(threads or default_threads()),
        _bytes_in(memory_limit),
    )


def _bytes_in(limit: int | str | None) -> int | None:
    if limit is None:
        return None
    match = re.fullmatch(r"\s*(\d+(?:\.\d*)?(?:e\+?\d\d?)?)\s*([kmgt]i?|)b?\s*", str(limit).lower())
    if match is None:
        raise InputError(f"memory_limit must be a number of bytes or text such as '256MB', but is {limit!r}")
    return int(float(match[1]) * _UNITS[match[2]])
