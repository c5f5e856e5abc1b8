"""Fitting an array's axes to an input's shape.

A layout names each axis by a letter: N for a batch, C for channels, and T (time) or H and W for positions.
"""

from collections.abc import Sequence

import numpy as np

from convflow.errors import InputError
from convflow.ir.dtypes import Array
from convflow.ir.graph import TensorInfo


def fits(shape: Sequence[int], info: TensorInfo) -> bool:
    if info.shape is None:
        return True
    pairs = zip(shape, info.shape, strict=False)
    return len(shape) == len(info.shape) and all(isinstance(wanted, str) or size == wanted for size, wanted in pairs)


def arranged(array: Array, axes: str, layout: str) -> Array:
    """`axes` are the array's letters. Only axes of size 1 come and go."""
    dropped = [letter for letter in axes if letter not in layout]
    if not set(layout) <= {*axes, "N"} or any(layout.count(letter) > 1 for letter in axes):
        raise InputError(f"the layout {layout!r} must have each of the letters {axes} once, and N for a batch")
    if any(array.shape[axes.index(letter)] != 1 for letter in dropped):
        raise InputError(f"the layout {layout!r} leaves out {''.join(dropped)}, but {axes} is {list(array.shape)}")
    order = [axes.index(letter) for letter in (*layout.replace("N", ""), *dropped)]
    return array.transpose(order).reshape(
        [1 if letter == "N" else array.shape[axes.index(letter)] for letter in layout]
    )


def layouts_for(array: Array, axes: str, info: TensorInfo) -> list[str]:
    """The usual layouts of positions and channels (which `axes` has last) that fit, and that differ in effect."""
    positions = axes[:-1]
    cores = ["C" + positions, positions + "C"]
    cores = [positions, *cores] if array.shape[-1] == 1 else cores
    if info.shape is None:
        return ["N" + core for core in cores]
    if array.shape[0] == 1 and positions == "T":
        cores += ["C", ""] if array.size == 1 else ["C"]  # one row is a vector too, and one cell a scalar
    found: dict[str, Array] = {}
    for layout in (core.rjust(len(info.shape), "N") for core in cores):
        result = arranged(array, axes, layout)
        if fits(result.shape, info) and not any(_same(result, other) for other in found.values()):
            found[layout] = result
    return list(found)


def _same(a: Array, b: Array) -> bool:
    """Of two views of one array."""
    return a.shape == b.shape and np.squeeze(a).strides == np.squeeze(b).strides


def fit_array(array: Array, info: TensorInfo) -> Array:
    """For an array whose axes have no names: as it is, with a batch axis, or with its channels at the other end."""
    if info.shape is None or array.ndim > len(info.shape):
        return array
    batched = array.reshape((1,) * (len(info.shape) - array.ndim) + array.shape)
    if fits(batched.shape, info):
        return batched
    if batched.ndim < 3:
        return array
    moved = [np.moveaxis(batched, -1, 1), np.moveaxis(batched, 1, -1)]
    found: list[Array] = []
    for candidate in moved:
        if fits(candidate.shape, info) and not any(_same(candidate, other) for other in found):
            found.append(candidate)
    if len(found) > 1:
        raise InputError(
            f"input {info.name!r} takes {info.describe()}, and {list(array.shape)} is ambiguous: its channels could "
            f"be moved to give {' or '.join(str(list(each.shape)) for each in found)}; save it in the model's layout"
        )
    return found[0] if found else array
