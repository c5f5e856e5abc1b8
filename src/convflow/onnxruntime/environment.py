"""Providers, and the settings of the whole process."""

import operator
import random
import warnings
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, TypeAlias

from convflow.onnxruntime.exceptions import InvalidArgument

INTERFACE_VERSION = "1.32.0"
"""The release of ONNX Runtime whose interface this follows. Programs compare it to choose features."""
CPU_PROVIDER = "CPUExecutionProvider"

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]

_seed: int | None = None


def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_all_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return INTERFACE_VERSION


def get_build_info() -> str:
    return f"convflow {import_module('convflow').__version__}, standing in for ONNX Runtime {INTERFACE_VERSION}"


def check_providers(providers: Providers | None, provider_options: Sequence[Mapping[str, Any]] | None) -> None:
    """Like ONNX Runtime, warns of those that are absent and carries on with the CPU."""
    entries = [providers] if isinstance(providers, str) else list(providers or ())
    if entries and provider_options and len(provider_options) != len(entries):
        raise InvalidArgument("provider_options must have one entry for each of the providers")
    for entry in entries:
        name = entry[0] if isinstance(entry, tuple | list) and len(entry) == 2 else entry
        if not isinstance(name, str):
            raise InvalidArgument(f"a provider is a name, or a pair of a name and its options, not {entry!r}")
        if name != CPU_PROVIDER:
            warnings.warn(f"the provider {name!r} is not available in convflow; using {CPU_PROVIDER}", stacklevel=3)


def set_seed(seed: int) -> None:
    """Sessions made from now on draw the same series of random numbers."""
    global _seed
    _seed = operator.index(seed)


def seed_source() -> random.Random | None:
    return None if _seed is None else random.Random(_seed)


def _accept(*arguments: Any, **keywords: Any) -> None:
    """convflow has no log, telemetry or vendor libraries to set up."""


set_default_logger_severity = set_default_logger_verbosity = _accept
enable_telemetry_events = disable_telemetry_events = preload_dlls = _accept
