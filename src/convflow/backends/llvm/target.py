"""Descriptions of the machines that kernels are generated for."""

import os
import re
from dataclasses import dataclass, field, replace
from functools import cache

from convflow.errors import DeviceError, InputError
from convflow.system import host
from convflow.system.base import Core
from convflow.system.x86 import x86_core

_AVX2 = ("avx", "avx2", "fma", "bmi", "bmi2", "f16c", "popcnt")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")
_LEAST_L2_BYTES, _USUAL_L2_BYTES, _MOST_L2_BYTES = 64 << 10, 512 << 10, 1 << 30
INSTRUCTION_SETS = ("generic", "avx2", "avx512")
REQUIRED_FEATURES = {"generic": (), "avx2": _AVX2, "avx512": _AVX512}
_EXTENSIONS = {"generic": {"dotprod"}, "avx2": {"avxvnni"}, "avx512": {"avx512bf16", "avx512vnni"}}


@dataclass(frozen=True)
class Target:
    """Its `repr` is part of keys in the cache. It leaves out what only guides choices, such as the L2's size."""

    name: str
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    l2_bytes: int = field(repr=False)
    checked: bool = False  # whether kernels check every access
    is_amd: bool = field(default=False, repr=False)
    has_one_integer_multiplier: bool = field(default=False, repr=False)  # as before Skylake and Zen 3
    system: str = "linux"  # whose calling convention and services it meets; objects are ELF for all of them
    given_l2_bytes: int | None = None  # if a user asked for that size

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def is_wasm(self) -> bool:
        return self.triple.startswith("wasm")

    @property
    def has_fma(self) -> bool:
        return self.has("fma") or self.triple.startswith(("aarch64", "nvptx"))

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize


def current_target() -> Target:
    """The best instruction set that this CPU has and `CONVFLOW_CPU` allows, with the environment's other settings."""
    cap = os.environ.get("CONVFLOW_CPU", "").strip().lower() or INSTRUCTION_SETS[-1]
    if cap not in INSTRUCTION_SETS:
        raise InputError(f"CONVFLOW_CPU is {cap!r}; set it to one of {', '.join(INSTRUCTION_SETS)}, or unset it")
    allowed = INSTRUCTION_SETS[: INSTRUCTION_SETS.index(cap) + 1]
    name = [name for name in available_sets() if name in allowed][-1]
    target = describe(name, extended=name != cap or cap == INSTRUCTION_SETS[-1])
    check, l2_bytes = (os.environ.get(f"CONVFLOW_{name}", "").strip() for name in ("CHECK", "L2_BYTES"))
    if check not in ("", "0", "1"):
        raise InputError(f"CONVFLOW_CHECK is {check!r}; set it to 1 or 0, or unset it")
    if l2_bytes and not (re.fullmatch("[0-9]{1,10}", l2_bytes) and _LEAST_L2_BYTES <= int(l2_bytes) <= _MOST_L2_BYTES):
        raise InputError(
            f"CONVFLOW_L2_BYTES is {l2_bytes!r}; set it to a number from {_LEAST_L2_BYTES} to {_MOST_L2_BYTES}"
        )
    given = int(l2_bytes) if l2_bytes else None
    return replace(target, l2_bytes=given or target.l2_bytes, given_l2_bytes=given, checked=check == "1")


@cache
def _host_core() -> Core:
    if host.architecture not in ("x86_64", "aarch64"):
        raise DeviceError(f"convflow runs on x86-64 and on 64-bit Arm, but this Python is for {host.architecture}")
    return x86_core(host) if host.architecture == "x86_64" else host.arm_core()


def available_sets() -> tuple[str, ...]:
    return tuple(name for name in INSTRUCTION_SETS if _host_core().features.issuperset(REQUIRED_FEATURES[name]))


@cache
def describe(name: str, extended: bool = True) -> Target:
    """An instruction set as this machine has it; if `extended`, with any dot-product instructions."""
    return target_for(name, host.architecture, host.name, _host_core(), extended)


def target_for(name: str, architecture: str, system: str, core: Core, extended: bool = True) -> Target:
    features, l2_bytes = core
    # A named CPU would bring features that a cap or a hypervisor has switched off.
    flags = [*REQUIRED_FEATURES[name], *sorted(features & _EXTENSIONS[name] if extended else ())]
    is_arm, is_amd = architecture == "aarch64", "sse4a" in features
    flags += ["neon"] * is_arm
    flags += ["reserve-x18"] * (is_arm and system != "linux")  # those systems keep it for themselves
    return Target(
        name,
        f"{architecture}-unknown-linux-gnu",
        cpu="generic" if name == "generic" else "x86-64-v3",
        features=",".join(f"+{flag}" for flag in flags),
        vector_bytes=16 << INSTRUCTION_SETS.index(name),
        registers=32 if name == "avx512" or is_arm else 16,
        l2_bytes=max(l2_bytes or _USUAL_L2_BYTES, _USUAL_L2_BYTES // 2),
        is_amd=is_amd,
        # Each of these came with the second multiplier.
        has_one_integer_multiplier=not is_arm and ("vaes" if is_amd else "clflushopt") not in features,
        system=system,
    )
