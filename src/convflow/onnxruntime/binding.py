"""`IOBinding`: inputs and outputs that are named once, and used by many runs."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convflow.ir.dtypes import Array
from convflow.onnxruntime.exceptions import Fail, InvalidArgument
from convflow.onnxruntime.values import OrtValue, contents, dtype_from, require_cpu


def _array_at(name: str, element_type: Any, shape: Sequence[int] | None, address: int | None) -> Array:
    """The caller vouches that the memory is there, and keeps it alive."""
    if element_type is None or shape is None or any(size < 0 for size in shape):
        raise InvalidArgument(f"binding {name!r} to an address needs its element_type and its full shape")
    dtype = dtype_from(element_type)
    if 0 in shape:
        return np.empty(shape, dtype)
    if dtype.hasobject or not address or address < 0:
        raise InvalidArgument(f"{name!r} cannot be bound to the address {address} as {dtype}; bind an array instead")
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


class IOBinding:
    """Bound inputs are read at each run, so changes to their memory are seen."""

    def __init__(self, session: object) -> None:
        self._inputs: dict[str, Any] = {}
        self._targets: dict[str, OrtValue | None] = {}
        self._results: list[OrtValue] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        require_cpu(device_type)
        self._inputs[name] = _array_at(name, element_type, shape, buffer_ptr)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without an address, each run allocates the output."""
        require_cpu(device_type)
        self._targets[name] = None if buffer_ptr is None else OrtValue(_array_at(name, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._targets[name] = ortvalue

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results = None

    def synchronize_inputs(self) -> None:
        """There is no device to wait for."""

    synchronize_outputs = synchronize_inputs

    def get_outputs(self) -> list[OrtValue]:
        if self._results is None:
            raise Fail("there are no outputs yet; call run_with_iobinding first")
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [value.numpy().copy() if value.is_tensor() else value._content for value in self.get_outputs()]

    def _run(self, run: Callable[..., list[Any]], run_options: object) -> None:
        if not self._targets:
            raise Fail("no output is bound; call bind_output first")
        results = run(list(self._targets), contents(self._inputs), run_options)
        pairs = list(zip(self._targets.values(), results, strict=True))
        for name, (target, result) in zip(self._targets, pairs, strict=True):
            if target is not None:
                _check_fit(name, target.numpy(), np.asarray(result))
        for target, result in pairs:
            if target is not None:
                target.numpy()[...] = result
        self._results = [target or OrtValue(result) for target, result in pairs]


def _check_fit(name: str, target: Array, result: Array) -> None:
    if (target.dtype, target.shape) != (result.dtype, result.shape) or not target.flags.writeable:
        raise InvalidArgument(
            f"output {name!r} is {result.dtype}{list(result.shape)}, but is bound to "
            f"{'' if target.flags.writeable else 'a read-only '}{target.dtype}{list(target.shape)}; "
            "bind memory that fits, or bind only its name"
        )
