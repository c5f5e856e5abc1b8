"""Element types. They are NumPy's, with bfloat16 from `ml_dtypes`, which is imported only when needed."""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = npt.NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)


def dtype_named(name: str) -> DType:
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name, name))


def is_narrow_float(dtype: DType) -> bool:
    return dtype.itemsize == 2 and dtype.kind not in "iu" and dtype.name in ("float16", "bfloat16")


def is_float(dtype: DType) -> bool:
    return dtype in (FLOAT32, FLOAT64) or is_narrow_float(dtype)


def is_integer(dtype: DType) -> bool:
    return issubclass(dtype.type, np.integer)


def is_native(dtype: DType) -> bool:
    """Whether generated kernels can hold this type."""
    return dtype == BOOL or is_integer(dtype) or is_float(dtype)


def compute_dtype(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in."""
    return FLOAT32 if is_narrow_float(dtype) else dtype


def compact(array: Array) -> Array:
    """One copy of what a broadcast array repeats, with the same rank."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
