"""A transposed convolution as plain ones.

Output `q * stride + r` of the uncropped result gets only the taps with `j * dilation % stride == r`. So each
phase `r` is a plain convolution over `q`, and phases that read the same inputs are its further output channels.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from convflow.ir import sizes
from convflow.ir.dtypes import compact, is_float
from convflow.ir.graph import Value
from convflow.ir.sizes import Dim
from convflow.ops.control.branches import cond, condition_of
from convflow.ops.core.base import ints
from convflow.ops.core.builder import constant, emit
from convflow.ops.primitives import elementwise as ew
from convflow.ops.primitives import views
from convflow.ops.primitives.convolution import Conv, Window
from convflow.ops.primitives.im2col import Sliding, col2im
from convflow.ops.primitives.indexing import take
from convflow.ops.primitives.joining import Concat, pad
from convflow.ops.primitives.reductions import reduce


@dataclass
class _Phases:
    """Neighbouring phases with one window; `taps` has a row for each. No window means that no tap lands here."""

    count: int
    taps: list[list[int]]
    window: Window | None


def _steps(window: Window) -> Dim:
    return sizes.ceil_divide(window.before % window.stride + window.size, window.stride)


def _phases(window: Window) -> list[_Phases]:
    """In time that depends on the taps alone, however large the stride."""
    taps: dict[int, list[int]] = {}
    for tap in reversed(range(window.taps)):
        taps.setdefault(tap * window.dilation % window.stride, []).append(tap)
    dilation = window.dilation // math.gcd(window.dilation, window.stride)
    runs: list[_Phases] = []
    covered = 0
    for phase, row in sorted(taps.items()):
        if phase > covered:
            runs.append(_Phases(phase - covered, [], None))
        before = row[0] * window.dilation // window.stride - window.before // window.stride
        plain = Window(len(row), 1, dilation, before, _steps(window))
        if not runs or runs[-1].window != plain:
            runs.append(_Phases(0, [], plain))
        runs[-1].count += 1
        runs[-1].taps.append(row)
        covered = phase + 1
    return runs + [_Phases(window.stride - covered, [], None)] * (covered < window.stride)


def _picked_taps(w: Value, taps: list[list[int]], axis: int) -> Value:
    """The taps of a phase are evenly spaced, so those of a single one are a view."""
    first, *others = taps
    if others:
        return take(w, constant(np.array(taps)), axis)
    step = first[1] - first[0] if len(first) > 1 else 1
    return views.expand_dims(views.narrow(w, axis, first[0], len(first), step), [axis])


def _tap_by_tap(op: Conv, x: Value, w: Value) -> Value:
    rank, outputs = len(op.windows), op.infer(x, w).shape[1]
    pointwise = Conv(tuple(Window(1, 1, 1, 0, size) for size in x.shape[2:]), op.groups, True)
    products = emit(pointwise, x, views.reshape(w, [w.shape[0], -1, *[1] * rank]))
    products = views.reshape(products, [x.shape[0], outputs, *w.shape[2:], *x.shape[2:]])
    products = views.transpose(products, [0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank)])
    slidings = [Sliding(axis, window.stride, window.dilation) for axis, window in enumerate(op.windows, 2)]
    full = [(size - 1) * window.stride + window.span for size, window in zip(x.shape[2:], op.windows, strict=True)]
    ends = [(-window.before, window.before + window.size - size) for size, window in zip(full, op.windows, strict=True)]
    return pad(col2im(products, slidings, (x.shape[0], outputs, *full)), [(0, 0), (0, 0), *ends])


def _may_meet_padding(op: Conv, x: Value, w: Value, may_branch: bool) -> Dim:
    """Whether a weight that is not finite would be multiplied by the zeros beyond the input's ends, and leave a NaN.

    Training would pay for a second path in every layer, so the changing weights of a gradient are not looked at.
    """
    reads_inside = (
        phases.window is None or (phases.window.taps, phases.window.before, phases.window.size) == (1, 0, size)
        for window, size in zip(op.windows, x.shape[2:], strict=True)
        for phases in _phases(window)
    )
    if all(reads_inside) or not is_float(w.dtype):
        return 0
    if w.constant is not None:
        return int(not np.isfinite(compact(w.constant)).all())
    if op.is_gradient:
        return 0
    if not may_branch:
        return 1
    zero_or_nan = reduce("add", ew.multiply(w, 0), range(w.rank), keep=False)
    return condition_of(ew.isnan(zero_or_nan))


def split_into_phases(op: Conv, x: Value, w: Value, *, may_branch: bool) -> Value | None:
    if not op.transposed:
        return None
    rank, batch, groups = len(op.windows), x.shape[0], op.groups
    channels, outputs, *taps = ints(w.shape)
    grouped = emit(views.Reshape((groups, channels // groups, outputs, *taps)), w)
    steps = [_steps(window) for window in op.windows]

    def convolve(chosen: list[_Phases]) -> Value:
        """[batch, step, phase, step, phase, ..., groups, outputs]"""
        counts = [phases.count for phases in chosen]
        windows = tuple(phases.window for phases in chosen if phases.window is not None)
        if len(windows) < rank:
            return ew.full([batch, *itertools.chain(*zip(steps, counts, strict=True)), groups, outputs], 0, x.dtype)
        picked = grouped
        for axis, phases in enumerate(chosen):
            picked = _picked_taps(picked, phases.taps, 3 + 2 * axis)
        picked = views.transpose(picked, [0, *range(3, picked.rank, 2), 2, 1, *range(4, picked.rank, 2)])
        picked = emit(views.Reshape((groups * math.prod(counts) * outputs, *picked.shape[-rank - 1 :])), picked)
        result = emit(
            views.Reshape((batch, groups, *counts, outputs, *steps)),
            emit(replace(op, windows=windows, transposed=False), x, picked),
        )
        pairs = ((rank + 3 + axis, 2 + axis) for axis in range(rank))
        return views.transpose(result, [0, *itertools.chain(*pairs), 1, rank + 2])

    def join(chosen: list[_Phases]) -> Value:
        if len(chosen) == rank:
            return convolve(chosen)
        return emit(Concat(2 + 2 * len(chosen)), *(join([*chosen, more]) for more in _phases(op.windows[len(chosen)])))

    lengths = [count * window.stride for count, window in zip(steps, op.windows, strict=True)]
    pairs = zip(op.windows, lengths, strict=True)
    uncropped = tuple(replace(each, before=each.before // each.stride * each.stride, size=n) for each, n in pairs)
    (result,) = cond(
        _may_meet_padding(op, x, w, may_branch),
        lambda: [views.move_axis(_tap_by_tap(replace(op, windows=uncropped), x, w), 1, -1)],
        lambda: [emit(views.Reshape((batch, *lengths, groups * outputs)), join([]))],
    )
    for axis, window in enumerate(op.windows, 1):
        result = views.narrow(result, axis, window.before % window.stride, window.size)
    return views.move_axis(result, -1, 1)
