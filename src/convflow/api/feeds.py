"""From what users pass in to arrays that generated code may read."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from convflow.errors import InputError
from convflow.host.containers import Tensors
from convflow.ir.dtypes import FLOAT32, FLOAT64, STRING, Array, DType, dtype_named, is_float
from convflow.ir.graph import TensorInfo
from convflow.limits import require_room
from convflow.runtime.dlpack import BFLOAT, UNSIGNED, tensor_in
from convflow.stopping import paced


class _AsUnsigned:
    """Hands on a tensor's capsule with its elements relabelled as integers. Each capsule is the reader's own."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__()
        header = tensor_in(capsule)
        if (header.type_code, header.bits) != (BFLOAT, 16):
            raise BufferError("it calls itself bfloat16, but DLPack gives another type")
        header.type_code = UNSIGNED
        return capsule


def read_bfloat16(tensor: Any) -> Array:
    relabelled: Any = _AsUnsigned(tensor)
    return np.from_dlpack(relabelled).view(dtype_named("bfloat16"))


def as_array(data: Any, what: str) -> Array:
    """From anything that NumPy or DLPack can read, without a copy where possible."""
    if isinstance(data, np.ndarray):
        return np.asarray(data)
    try:
        dtype = getattr(data, "dtype", "")
        if hasattr(data, "__dlpack__") and str(dtype).endswith("bfloat16") and not _has_numpy_type(data):
            return read_bfloat16(data)
        if hasattr(data, "__dlpack__") and not hasattr(data, "__array__"):
            return np.from_dlpack(data)
        return np.asarray(data)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InputError(f"{what} cannot be read as an array: {error}") from None


def _has_numpy_type(data: Any) -> bool:
    return hasattr(data, "__array__") and isinstance(data.dtype, np.dtype)


def is_literal(data: Any) -> bool:
    """Python's own numbers and lists have no type to keep."""
    return isinstance(data, int | float | list | tuple) and not isinstance(data, np.generic)


def dense(array: Array) -> Array:
    """As kernels read it: row-major and aligned."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned:
        return array
    require_room(array.nbytes, "a contiguous copy of an input")
    return array.copy()


def feed(data: Any, info: TensorInfo) -> Array:
    """Dense and aligned, with the input's type and fixed sizes."""
    if info.container:
        return _boxed(data, info)
    array = data if type(data) is np.ndarray else as_array(data, f"input {info.name!r}")
    if array.dtype.kind in "OSUT" and (info.dtype is None or info.dtype == STRING):
        array = _strings(array if array is data else np.array(data, STRING), info.name)
    elif info.dtype is None:
        literal_floats = is_literal(data) and array.dtype == FLOAT64
        array = array.astype(FLOAT32 if literal_floats else array.dtype.newbyteorder("="), copy=False)
    elif array.dtype != info.dtype:
        require_room(array.nbytes + array.size * info.dtype.itemsize, f"converting input {info.name!r}")  # and back
        array = _converted(array, info.dtype, info.name, is_literal(data))
    info.check_shape(array.shape)
    return dense(array)


def feeder(info: TensorInfo) -> Callable[[Any], Array]:
    """`feed` for one input. It skips the checks for an array like the last that passed, as streams send."""
    dtype = None if info.container or info.dtype == STRING else info.dtype
    accepted: tuple[int, ...] | None = None

    def feed_again(data: Any) -> Array:
        nonlocal accepted
        if type(data) is np.ndarray and data.dtype is dtype and data.shape == accepted:
            flags = data.flags
            if flags.c_contiguous and flags.aligned:
                return data
        array = feed(data, info)
        accepted = array.shape
        return array

    return feed_again


def _boxed(data: Any, info: TensorInfo) -> Array:
    """A sequence or an optional, as the one element of an object array. Shapes are checked where they are read."""
    box, element = np.empty((), STRING), replace(info, shape=None, container="")
    if data is None and "optional" in info.container:
        return box
    if info.container == "optional":
        box[()] = feed(data, element)
    elif isinstance(data, list | tuple):
        box[()] = Tensors([feed(item, element) for item in data])
    else:
        raise InputError(f"input {info.name!r} is a sequence; give a list of arrays, not {type(data).__name__}")
    return box


def _strings(array: Array, name: str) -> Array:
    items = array.ravel().tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        raise InputError(f"input {name!r} must be all numbers or all strings, but holds other objects")
    # Bytes that are no text, such as an image file's, survive as escapes.
    texts = [item.decode(errors="surrogateescape") if isinstance(item, bytes) else str(item) for item in paced(items)]
    return np.array(texts, STRING).reshape(array.shape)


def _converted(array: Array, dtype: DType, name: str, literal: bool) -> Array:
    if dtype == STRING:
        if array.size:
            raise InputError(f"input {name!r} must be strings, but is of type {array.dtype}")
        return array.astype(STRING)
    if literal and dtype.kind == "c" and array.dtype.kind in "biufc":
        return array.astype(dtype)
    if array.dtype.kind not in "biu" and not is_float(array.dtype.newbyteorder("=")):
        raise InputError(f"input {name!r} must be numbers of type {dtype}, but is of type {array.dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        real = converted.real if dtype.kind == "c" else converted
        unchanged = (real.astype(array.dtype) == array) & ((real < 0) == (array < 0))
        if (literal and is_float(dtype)) or np.all(unchanged | ((converted != converted) & (array != array))):
            return converted
    raise InputError(
        f"input {name!r} is of type {array.dtype}, but the model takes {dtype}, which cannot hold all its values; "
        f"if that is acceptable, cast it with .astype('{dtype}')"
    )


def feed_as(role: str, data: Any, info: TensorInfo) -> Array:
    """`feed`, with errors that call it a `role`, such as a weight."""
    try:
        return feed(data, info)
    except InputError as error:
        raise InputError(str(error).replace("input", role, 1)) from None


def find_named(name: str, infos: Sequence[TensorInfo]) -> TensorInfo | None:
    """Port 0 of an operation goes by the operation's name too."""
    close = [info for info in infos if info.name.removesuffix(":0") == name.removesuffix(":0")]
    return min(close, key=lambda info: info.name != name, default=None)
