"""Other libraries' bfloat16 tensors, which NumPy's own reader of DLPack refuses."""

import ctypes
from typing import Any

import numpy as np

from convflow.ir.dtypes import Array, dtype_named

_UNSIGNED, _BFLOAT = 1, 4


class _Header(ctypes.Structure):
    """The first fields of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _AsUnsigned:
    """Hands on a tensor's capsule with its elements relabelled as integers. Each capsule is the reader's own."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__()
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        header = _Header.from_address(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))
        if (header.type_code, header.bits) != (_BFLOAT, 16):
            raise BufferError("it calls itself bfloat16, but DLPack gives another type")
        header.type_code = _UNSIGNED
        return capsule


def read_bfloat16(tensor: Any) -> Array:
    relabelled: Any = _AsUnsigned(tensor)
    return np.from_dlpack(relabelled).view(dtype_named("bfloat16"))
