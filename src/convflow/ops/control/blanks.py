"""Tensors for results that a branch or a loop must have, but has not computed."""

from collections.abc import Sequence

import numpy as np

from convflow.ir.dtypes import STRING, DType
from convflow.ir.graph import Value
from convflow.ir.sizes import Dim
from convflow.ops import views
from convflow.ops.sources import constant


def zeros(shape: Sequence[Dim], dtype: DType) -> Value:
    """Of any type: strings are empty."""
    return views.stretch(_blank((), dtype), tuple(shape))


def empty(dtype: DType, rank: int) -> Value:
    return _blank((0,) * rank, dtype)


def _blank(shape: tuple[int, ...], dtype: DType) -> Value:
    return constant(np.full(shape, "", dtype) if dtype == STRING else np.zeros(shape, dtype))
