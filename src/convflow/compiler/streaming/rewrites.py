"""Rewrites that only a stream needs: they find windows, and remove needless uses of the whole length."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from convflow.compiler.rewrites.rules import RULES
from convflow.compiler.streaming.overlap_add import scatter_as_overlap_add
from convflow.ir import sizes
from convflow.ir.dtypes import compact, is_float
from convflow.ir.graph import Node, Region, Value
from convflow.ir.sizes import Dim, Shape, Size, Symbol
from convflow.ops.core.base import Primitive
from convflow.ops.core.builder import Rules, emit
from convflow.ops.core.windows import Reach
from convflow.ops.primitives import elementwise as ew
from convflow.ops.primitives import subtensors, views
from convflow.ops.primitives.elementwise import Elementwise
from convflow.ops.primitives.indexing import Gather, Scatter
from convflow.ops.primitives.iota import Iota, positions_along
from convflow.ops.primitives.joining import Concat, pad
from convflow.ops.primitives.views import Broadcast, Reshape, Transpose, beneath_shape_changes

_MAX_DENOMINATOR, _MAX_DEPTH = 1 << 10, 32
_BEYOND_INDICES = 1 << 63

_Split = tuple[int, Dim]
"""A batch and a length."""


@dataclass(frozen=True)
class _IndexRange:
    """At position `t` of `axis`, a value lies from `slope * t + low` to `slope * t + high`.

    After that it may have been rounded down, raised to at least `least`, and then cut down to `most`.
    """

    axis: int
    slope: Fraction = Fraction(1)
    low: Fraction = Fraction(0)
    high: Fraction = Fraction(0)
    is_rounded: bool = False
    least: int | None = None
    most: Dim | None = None


def _range_of(value: Value) -> tuple[Fraction, Fraction] | None:
    numbers = beneath_shape_changes(value).constant
    if numbers is None or not numbers.size or not np.isfinite(numbers := compact(numbers)).all():
        return None
    return Fraction(numbers.min().item()), Fraction(numbers.max().item())


def _index_range(value: Value, depth: int = _MAX_DEPTH) -> _IndexRange | None:
    op = value.op
    if isinstance(op, Iota):
        long = [axis for axis, size in enumerate(value.shape) if size != 1]
        return _IndexRange(long[0]) if len(long) == 1 and isinstance(value.shape[long[0]], Size) else None
    moving = [x for x in value.operands if beneath_shape_changes(x).known is None]
    if len(moving) != 1 or not depth or value.dtype.itemsize < 4 or not (span := _index_range(moving[0], depth - 1)):
        return None
    if isinstance(op, views.Broadcast):
        return span if value.shape[span.axis] == moving[0].shape[span.axis] else None
    if sources := views.kept_axes(value):
        return replace(span, axis=sources.index(span.axis))
    if not isinstance(op, Elementwise) or span.most is not None:
        return None
    if len(value.operands) == 1:
        return _converted(span, op.function, is_float(value.dtype))
    if len(value.operands) == 2 and (moving[0] is value.operands[0] or op.function not in ("subtract", "divide")):
        return _combined(span, op.function, value.operands[moving[0] is value.operands[0]])
    return None


def _converted(span: _IndexRange, function: str, to_float: bool) -> _IndexRange | None:
    if function == "cast" and to_float:
        return span
    rounds_down = function == "floor" or (function == "cast" and _is_nonnegative(span))
    return replace(span, is_rounded=True) if rounds_down else None


def _is_nonnegative(span: _IndexRange) -> bool:
    return span.low >= 0 or (span.least is not None and span.least >= 0)


def _combined(span: _IndexRange, function: str, other: Value) -> _IndexRange | None:
    held = beneath_shape_changes(other).known
    if function == "minimum" and held is not None and held.size == 1 and isinstance(held.item(), Size):
        return replace(span, most=held.item())
    if (found := _range_of(other)) is None:
        return None
    low, high = (-found[1], -found[0]) if function == "subtract" else found
    if (function == "minimum" and low >= _BEYOND_INDICES) or (function == "maximum" and high <= -_BEYOND_INDICES):
        return span  # as on the side that a Clip leaves open
    is_whole = low == high and low.denominator == 1
    if function in ("add", "subtract") and (is_whole or (span.least is None and not span.is_rounded)):
        least = None if span.least is None else span.least + int(low)
        return replace(span, low=span.low + low, high=span.high + high, least=least)
    if span.least is not None or low != high:
        return None
    if function == "maximum" and is_whole:
        return replace(span, least=int(low))
    if function in ("multiply", "divide") and low > 0 and not span.is_rounded:
        return _scaled(span, low if function == "multiply" else 1 / low)
    return None


def _scaled(span: _IndexRange, factor: Fraction) -> _IndexRange | None:
    meant = factor.limit_denominator(_MAX_DENOMINATOR)
    if abs(meant - factor) > factor / 2**23:
        return None
    slack = meant != factor or meant.denominator.bit_count() > 1  # floats hold such a factor only roughly
    return _IndexRange(span.axis, span.slope * meant, span.low * meant - slack, span.high * meant + slack)


def _find_reach(op: Gather, data: Value, *indices: Value) -> Value | None:
    """Tells a gather what it reads, if its indices follow their position, as in exported resizing and framing."""
    if (
        op.near
        or op.roughly
        or len(indices) != 1
        or not (span := _index_range(indices[0]))
        or not _is_nonnegative(span)
    ):
        return None
    axis = op.follows.index(None)
    if span.axis in op.follows or (span.most is not None and sizes.resolve(span.most) != data.shape[axis] - 1):
        return None
    step, per = span.slope.as_integer_ratio()
    first, last = (math.floor(offset * per) for offset in (span.low, span.high))
    head = 0 if span.least is None else span.least + 1
    reach = Reach(axis, first, last, step, per, overhangs=True, head=head, tail=1)
    return emit(replace(op, near=(span.axis, reach)), data, *indices)


def keep_the_start_in_place(op: Concat, *pieces: Value) -> Value | None:
    """`concat([x[:k], rest])`, as long as `x`, is a choice by position, which follows `x` as it arrives."""
    head, axis = pieces[0], op.axis
    if len(pieces) != 2 or not isinstance(head.op, views.Slice) or not isinstance(count := head.shape[axis], int):
        return None
    (x,), rest = head.operands, pieces[1]
    is_start = set(head.op.starts) == {0} and set(head.op.steps) == {1}
    if not is_start or not isinstance(x.shape[axis], Size) or op.infer(*pieces).shape != x.shape:
        return None
    delayed = pad(rest, [(count * (other == axis), 0) for other in range(x.rank)])
    return ew.where(ew.less(positions_along(axis, x.shape[axis], x.rank), count), x, delayed)


STREAM_RULES: Rules = {
    **RULES,
    Concat: [*RULES[Concat], keep_the_start_in_place],
    Gather: [*RULES.get(Gather, ()), _find_reach],
    Scatter: [*RULES.get(Scatter, ()), scatter_as_overlap_add],
}


def put_time_first(region: Region, lengths: Collection[Symbol]) -> None:
    """Where a batch and time are flattened into rows, as for a linear layer or a long FFT, make time the slower.

    Work that treats all rows alike does not mind their order, and a range of time is then a range of rows. The region
    changes in place, and only if all such rows are split into batch and time again.
    """

    def split_of(shape: Shape) -> _Split | None:
        axis = next((axis for axis, size in enumerate(shape) if sizes.symbols_of([size]) & set(lengths)), 0)
        batch = sizes.product(shape[:axis])
        return (batch, shape[axis]) if isinstance(batch, int) and batch > 1 else None

    flattened: dict[Value, _Split] = {}
    swaps: dict[Node, tuple[Dim, Dim]] = {}
    for node in region.nodes:
        splits = {flattened[value] for value in node.reads() if value in flattened}
        if splits:
            split = splits.pop()
            if not splits and isinstance(node.op, Reshape) and split_of(node.op.shape) == split:
                swaps[node] = split[::-1]
            elif not splits and _treats_rows_alike(node, flattened, split):
                flattened[node.outputs[0]] = split
            else:
                return
        elif (
            isinstance(node.op, Reshape)
            and (found := split_of(node.inputs[0].shape))
            and _has_rows(node.op.shape, found)
        ):
            flattened[node.outputs[0]] = swaps[node] = found
    if flattened.keys().isdisjoint(region.outputs):
        region.nodes = [
            new for node in region.nodes for new in (_swapped(node, *swaps[node]) if node in swaps else [node])
        ]


def _has_rows(shape: Shape, split: _Split) -> bool:
    rows = sizes.product(split)
    each = sizes.floor_divide(shape[0], rows) if shape else 0
    return isinstance(each, int) and each > 0 and each * rows == shape[0]


def _treats_rows_alike(node: Node, flattened: Collection[Value], split: _Split) -> bool:
    if not isinstance(node.op, Primitive) or not _has_rows(node.outputs[0].shape, split):
        return False
    if (reaches := subtensors.window_of(node, 0)) is None:
        return False
    for operand, reach in zip(node.inputs, reaches, strict=True):
        if operand in flattened:
            if reach is None or reach.axis != 0 or not (reach.is_identity or isinstance(node.op, Reshape)):
                return False
        elif reach and not (isinstance(operand.op, Broadcast) and operand.operands[0].shape[reach.axis] == 1):
            return False
    return True


def _swapped(reshape: Node, slower: Dim, faster: Dim) -> list[Node]:
    """The reshape, after nodes that exchange the two slowest factors of its operand."""
    (x,), nodes = reshape.inputs, []
    rest = sizes.floor_divide(sizes.product(x.shape), slower * faster)
    for op in (Reshape((slower, faster, rest)), Transpose((1, 0, 2))):
        nodes.append(Node(op, (x,), reshape.origin))
        x = Value(op.infer(x), producer=nodes[-1])
        nodes[-1].outputs = (x,)
    reshape.inputs = (x,)
    return [*nodes, reshape]
