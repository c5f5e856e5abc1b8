"""Casts to and from strings and the types under 16 bits."""

import numpy as np

from convflow.errors import InputError
from convflow.ir.dtypes import BOOL, STRING, Array, DType, dtype_named, is_integer, is_narrow_float
from convflow.stopping import paced

_E8M0 = "float8_e8m0fnu"
_E8M0_BIAS = 127


def cast(x: Array, *, to: str, saturate: bool, round_mode: str) -> Array:
    dtype = dtype_named(to)
    if x.dtype == STRING:
        x = _parsed(x, dtype)
    elif x.dtype.itemsize == 1 and x.dtype != BOOL:  # ml_dtypes cannot cast between all pairs of its own types
        x = x.astype(np.int16 if _is_whole(x.dtype) else np.float32)
    if dtype == STRING:
        return _written(x)
    if to == _E8M0:
        return _power_of_two(x.astype(np.float64), saturate, round_mode).view(dtype)
    if to.startswith("float") and dtype.itemsize == 1:
        import ml_dtypes

        x, largest = x.astype(np.float64), float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        return np.asarray(np.clip(x, -largest, largest) if saturate else x).astype(dtype)
    return (x.astype(np.float32) if is_narrow_float(x.dtype) else x).astype(dtype)


def _is_whole(dtype: DType) -> bool:
    return "int" in dtype.name


def _power_of_two(x: Array, saturate: bool, round_mode: str) -> Array:
    """The biased exponents, or 255 for NaN."""
    fraction, exponent = np.frexp(np.abs(x))  # the fraction lies in [0.5, 1)
    rounds_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[round_mode]
    biased = np.where(x == 0, 0, np.maximum(exponent - 1 + rounds_up + _E8M0_BIAS, 0))
    return np.where(np.isfinite(x), np.minimum(biased, 255 - saturate), 255).astype(np.uint8)


def _parsed(x: Array, dtype: DType) -> Array:
    def number(text: str) -> float:
        try:
            return int(text) if is_integer(dtype) and text.strip().lstrip("+-").isdigit() else float(text)
        except ValueError:
            raise InputError(f"the string {text!r} is not a number") from None

    return np.array([*map(number, paced(x.flat))], dtype if is_integer(dtype) else np.float64).reshape(x.shape)


def _written(x: Array) -> Array:
    if x.dtype == BOOL or is_integer(x.dtype):
        texts = [str(int(number)) for number in paced(x.flat)]
    else:
        special = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
        texts = [special.get(text := f"{float(number):.8g}", text) for number in paced(x.flat)]
    return np.array(texts, STRING).reshape(x.shape)
