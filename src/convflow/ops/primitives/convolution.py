"""Convolution and its transpose, in PyTorch's layouts, over any number of spatial axes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from convflow.ir import sizes
from convflow.ir.dtypes import BOOL, Array
from convflow.ir.graph import TensorType, Value
from convflow.ir.sizes import Dim
from convflow.ops.core.base import Gradients, Primitive, ints
from convflow.ops.core.builder import emit, refuse, require, require_equal, same_dtype
from convflow.ops.core.windows import Box, NoWindow, Part, Reach, Reaches
from convflow.ops.primitives import elementwise as ew
from convflow.ops.primitives import views
from convflow.ops.primitives.im2col import unfold
from convflow.ops.primitives.joining import Padding, pad
from convflow.ops.primitives.matmul import MatMul
from convflow.ops.primitives.shape_tensors import static


@dataclass(frozen=True)
class Window:
    """One axis of a convolution: tap `j` joins position `t` to `t * stride + j * dilation - before`.

    The first is an output position and the second an input's, or the other way round if transposed.
    Inputs out of range are zero. `size` is the result's.
    """

    taps: int
    stride: int
    dilation: int
    before: Dim
    size: Dim

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1


def _joined_positions(
    windows: Sequence[Window], near: Sequence[int], far: Sequence[int]
) -> Iterator[tuple[tuple[Array, ...], tuple[Array, ...]]]:
    """For each tap: the positions `t` and their partners, where both are in range, as open meshes."""
    for tap in itertools.product(*(range(window.taps) for window in windows)):
        here, there = [], []
        for window, j, count, limit in zip(windows, tap, near, far, strict=True):
            partners = np.arange(count) * window.stride + j * window.dilation - ints([window.before])[0]
            here.append(np.flatnonzero((partners >= 0) & (partners < limit)))
            there.append(partners[here[-1]])
        yield np.ix_(*here), np.ix_(*there)


@dataclass(frozen=True)
class Conv(Primitive):
    """Input [batch, channels, *sizes] and weights [outputs, channels / groups, *taps], or if transposed
    [channels, outputs / groups, *taps]."""

    windows: tuple[Window, ...]
    groups: int
    transposed: bool
    precision: str = field(default="float32", repr=False)  # of floats, the least allowed; of integers, enough
    is_gradient: bool = field(default=False, repr=False)

    def infer(self, *inputs: Value) -> TensorType:
        x, w = inputs
        outputs = w.shape[1] * self.groups if self.transposed else w.shape[0]
        return TensorType(x.dtype, (x.shape[0], outputs, *(window.size for window in self.windows)))

    def reference(self, *arrays: Array) -> Array:
        x, w = arrays
        x = x.reshape(x.shape[0], self.groups, x.shape[1] // self.groups, *x.shape[2:])
        w = w.reshape(self.groups, w.shape[0] // self.groups, w.shape[1], math.prod(w.shape[2:]))
        w = w.swapaxes(1, 2) if self.transposed else w
        result_sizes = ints([window.size for window in self.windows])
        result = np.zeros((x.shape[0], *w.shape[:2], *result_sizes), x.dtype)
        ends = (x.shape[3:], result_sizes) if self.transposed else (result_sizes, x.shape[3:])
        leading: list[Any] = [...]
        for number, (here, there) in enumerate(_joined_positions(self.windows, *ends)):
            source, target = (here, there) if self.transposed else (there, here)
            result[*leading, *target] += np.einsum("ngc...,goc->ngo...", x[*leading, *source], w[..., number])
            if not self.transposed and not np.isfinite(w[..., number]).all():  # the padding's zeros are multiplied too
                is_padding = np.ones(result_sizes, bool)
                is_padding[target] = False
                result[..., is_padding] += (w[..., number] * 0).sum(-1)[..., None]
        return result.reshape(x.shape[0], w.shape[0] * w.shape[1], *result_sizes)

    def reaches(self, axis: int, *inputs: Value) -> Reaches:
        if axis == 1:
            raise NoWindow("that axis is its channels")
        if axis == 0:
            return [Reach(0), None]
        window = self.windows[axis - 2]
        stride, before = window.stride, window.before
        if window == Window(1, 1, window.dilation, 0, inputs[0].shape[axis]):
            return [Reach(axis), None]
        if self.transposed:
            return [Reach(axis, before - window.span + stride, before, per=stride, overhangs=True), None]
        return [Reach(axis, -before, window.span - 1 - before, stride, overhangs=True), None]

    def restricted(self, box: Box, inputs: Sequence[Value], parts: Sequence[Part]) -> Primitive:
        def moved(window: Window, start: Dim, size: Dim, read_from: Dim) -> Window:
            near, far = (read_from, start) if self.transposed else (start, read_from)
            return replace(window, before=window.before + far - near * window.stride, size=size)

        return replace(
            self, windows=tuple(map(moved, self.windows, box.starts[2:], box.shape[2:], parts[0].starts[2:]))
        )

    def gradient(self, dy: Value, result: Value, inputs: Sequence[Value], wanted: Sequence[bool]) -> Gradients:
        """The input's is the convolution in the other direction. Transposing also swaps the weights' two factors."""
        x, w = inputs
        back = _to_sizes_of(x, self.windows)
        joined = (back, dy, x) if self.transposed else (self.windows, x, dy)
        return [
            emit(Conv(back, self.groups, not self.transposed, is_gradient=True), dy, w) if wanted[0] else None,
            emit(WeightGradient(joined[0], self.groups), *joined[1:]) if wanted[1] else None,
        ]


def _to_sizes_of(x: Value, windows: Sequence[Window]) -> tuple[Window, ...]:
    return tuple(replace(window, size=size) for window, size in zip(windows, x.shape[2:], strict=True))


@dataclass(frozen=True)
class WeightGradient(Primitive):
    """From a plain convolution's input and the gradient of its result to the gradient of its weights."""

    windows: tuple[Window, ...]
    groups: int

    def infer(self, *inputs: Value) -> TensorType:
        x, dy = inputs
        return TensorType(x.dtype, (dy.shape[1], x.shape[1] // self.groups, *(window.taps for window in self.windows)))

    def reference(self, *arrays: Array) -> Array:
        x, dy = (a.reshape(a.shape[0], self.groups, a.shape[1] // self.groups, *a.shape[2:]) for a in arrays)
        leading: list[Any] = [...]
        spatial = [*range(4, x.ndim + 1)]
        taps = [
            np.einsum(
                dy[*leading, *here],
                [0, 1, 2, *spatial],
                x[*leading, *there],
                [0, 1, 3, *spatial],
                [1, 2, 3],
                dtype=np.float64,
            )
            for here, there in _joined_positions(self.windows, dy.shape[3:], x.shape[3:])
        ]
        shape = (arrays[1].shape[1], x.shape[2], *(window.taps for window in self.windows))
        return np.stack(taps, -1).reshape(shape).astype(x.dtype)

    def reaches(self, axis: int, *inputs: Value) -> Reaches:
        raise NoWindow("it sums over the batch and all positions")

    def gradient(self, dy: Value, result: Value, inputs: Sequence[Value], wanted: Sequence[bool]) -> Gradients:
        x, output_gradient = inputs
        return [
            emit(Conv(_to_sizes_of(x, self.windows), self.groups, True, is_gradient=True), output_gradient, dy)
            if wanted[0]
            else None,
            emit(Conv(self.windows, self.groups, False), x, dy) if wanted[1] else None,
        ]

    def as_product(self, x: Value, dy: Value) -> Value:
        """The same by a matrix product with the input's windows, for a back end that has no kernel for it."""
        shape, rank = self.infer(x, dy).shape, len(self.windows)
        for axis, window in enumerate(self.windows, 2):
            after = sizes.maximum(window.size - 1, 0) * window.stride + window.span - window.before - x.shape[axis]
            x = pad(x, [(window.before, after) if other == axis else (0, 0) for other in range(x.rank)])
            x = unfold(x, axis, window.size, window.taps, window.stride, window.dilation)
        positions, spatial = sizes.product([dy.shape[0], *dy.shape[2:]]), range(2, 2 + rank)
        x, dy = views.transpose(x, [1, *range(2 + rank, x.rank), 0, *spatial]), views.transpose(dy, [1, 0, *spatial])
        x = emit(views.Reshape((self.groups, sizes.product(shape[1:]), positions)), x)
        dy = emit(views.Reshape((self.groups, shape[0] // self.groups, positions)), dy)
        return emit(views.Reshape(shape), emit(MatMul(), dy, views.move_axis(x, 1, 2)))


@dataclass(frozen=True)
class ConvOptions:
    """One entry for each spatial axis."""

    strides: Sequence[int]
    dilations: Sequence[int]
    groups: int = 1


def filter_taps(x: Value, w: Value, options: ConvOptions) -> list[int]:
    """Check all that does not depend on padding or direction, and return the filter's sizes."""
    if x.rank < 3 or w.rank != x.rank:
        raise refuse("input ", x, " and weights ", w, " must both be [count, channels, *sizes], of one rank")
    for name, values in (("strides", options.strides), ("dilations", options.dilations)):
        if len(values) != x.rank - 2 or min(values) < 1:
            raise refuse(f"{name} must be {x.rank - 2} positive numbers, but are {list(values)}")
    first, _, *taps = (static(size, "the shape of a convolution's weights") for size in w.shape)
    if options.groups < 1 or first % options.groups:
        raise refuse(f"groups={options.groups} must be positive and divide the first size of the weights ", w)
    if 0 in taps:
        raise refuse("the weights ", w, " have no taps")
    return taps


def same_padding(size: Dim, taps: int, stride: int, dilation: int, odd_first: bool = False) -> tuple[Dim, Dim]:
    """The padding that makes `ceil(size / stride)` outputs."""
    span = (taps - 1) * dilation + 1
    needed = (sizes.ceil_divide(size, stride) - 1) * stride + span - size
    # It lies in [span - stride, span). Clamping only where that matters keeps the result's size a plain quotient.
    return split_padding(0 if span == 1 else needed if span >= stride else sizes.maximum(needed, 0), odd_first)


def split_padding(amount: Dim, odd_first: bool) -> tuple[Dim, Dim]:
    half = amount // 2
    return (amount - half, half) if odd_first else (half, amount - half)


def conv(x: Value, w: Value, bias: Value | None, options: ConvOptions, padding: Padding) -> Value:
    """Negative padding crops."""
    windows = []
    for size, taps, stride, dilation, (before, after) in _axes(x, w, options, padding):
        span, padded = (taps - 1) * dilation + 1, before + size + after
        require(
            sizes.at_least(padded, span),
            *("input ", x, " has an axis of ", padded, f" with its padding, but the filter spans {span}"),
            "; give a longer input or more padding",
        )
        windows.append(Window(taps, stride, dilation, before, (padded - span) // stride + 1))
    return _convolve(Conv(tuple(windows), options.groups, False), x, w, bias)


def conv_transpose(x: Value, w: Value, bias: Value | None, options: ConvOptions, cropping: Padding) -> Value:
    """`cropping` comes off the full result; a negative amount lengthens it."""
    windows = []
    for size, taps, stride, dilation, (before, after) in _axes(x, w, options, cropping):
        result = (size - 1) * stride + (taps - 1) * dilation + 1 - before - after
        require(sizes.at_least(size, 1), "input ", x, " has an empty spatial axis")
        require(sizes.at_least(result, 1), "input ", x, " gives an output size of ", result, "; use less padding")
        windows.append(Window(taps, stride, dilation, before, result))
    return _convolve(Conv(tuple(windows), options.groups, True), x, w, bias)


def _axes(
    x: Value, w: Value, options: ConvOptions, padding: Padding
) -> Iterator[tuple[Dim, int, int, int, tuple[Dim, Dim]]]:
    taps = filter_taps(x, w, options)
    if len(padding) != len(taps):
        raise refuse(f"expected padding for {len(taps)} axes, but got it for {len(padding)}")
    return zip(x.shape[2:], taps, options.strides, options.dilations, padding, strict=True)


def _convolve(op: Conv, x: Value, w: Value, bias: Value | None) -> Value:
    dtype = same_dtype(x, w, *([] if bias is None else [bias]))
    ew.require_native(dtype)
    if dtype == BOOL:
        raise refuse("cannot convolve ", x, "; cast it to a number first")
    needed = w.shape[0] if op.transposed else w.shape[1] * op.groups
    require(
        sizes.equal(x.shape[1], needed),
        *("input ", x, " has ", x.shape[1], " channels, but weights ", w, f" with groups={op.groups} need {needed}"),
        "; if the input is channels-last, transpose it first",
    )
    result = emit(op, x, w)
    if bias is not None:
        require_equal(
            bias.shape,
            [result.shape[1]],
            "the bias ",
            bias,
            " must have one value for each of the ",
            result.shape[1],
            " output channels",
        )
        result = ew.add(result, views.expand_dims(bias, range(1, x.rank - 1)))
    return result
