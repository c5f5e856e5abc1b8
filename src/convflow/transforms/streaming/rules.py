"""Rewrites that only a stream needs: they take the length of the whole input out of places where it is no obstacle."""

import math
from typing import NamedTuple

from convflow.ir import sizes
from convflow.ir.dtypes import INT64, is_float
from convflow.ir.graph import Value
from convflow.ir.sizes import Dim, Size
from convflow.ops import elementwise as ew
from convflow.ops import views
from convflow.ops.builder import Rules
from convflow.ops.elementwise import Elementwise
from convflow.ops.indexing import Gather
from convflow.ops.joining import Concat, pad
from convflow.ops.sources import positions_along, size_tensor
from convflow.transforms.rewrites import RULES
from convflow.transforms.streaming.indices import find_reach

_MAX_DENOMINATOR = 1 << 10
_MAX_DEPTH = 14
_NO_BOUND = 1 << 62


class _Ratio(NamedTuple):
    top: Dim
    bottom: int = 1

    @property
    def is_rounded(self) -> bool:
        """Whether floats cannot hold it, so that only its floor and its ceiling can be relied on."""
        return self.bottom.bit_count() > 1


def _ratio(value: Value, depth: int = _MAX_DEPTH) -> _Ratio | None:
    """The exact value of a single number that is made from sizes and simple constants."""
    if value.known is not None:
        item = value.known.item()
        if isinstance(item, Size):
            return _Ratio(sizes.resolve(item))
        found = _Ratio(*float(item).as_integer_ratio()) if math.isfinite(item) else None
        return found if found and found.bottom <= _MAX_DENOMINATOR else None
    op, operands = value.op, value.operands
    if not depth or value.dtype.itemsize == 2:
        return None
    if isinstance(op, views.Reshape | views.Broadcast):
        return _ratio(operands[0], depth - 1)
    if not isinstance(op, Elementwise) or not (is_float(value.dtype) or op.function == "less"):
        return None
    ratios = [ratio for operand in operands if (ratio := _ratio(operand, depth - 1))]
    return _combined(op.function, *ratios) if len(ratios) == len(operands) else None


def _combined(function: str, a: _Ratio, b: _Ratio | None = None, c: _Ratio | None = None) -> _Ratio | None:
    """An elementwise function of one, two or three ratios, where floats would give just that."""
    if b is None:
        floor, ceiling = _Ratio(sizes.floor_divide(*a)), _Ratio(sizes.ceil_divide(*a))
        return {"cast": a, "floor": floor, "ceil": ceiling, "negative": _Ratio(-a.top, a.bottom)}.get(function)
    if c is not None:
        return _Ratio(_chosen(a.top, b.top, c.top)) if function == "where" and b.bottom == c.bottom == 1 else None
    left, right, bottom = a.top * b.bottom, b.top * a.bottom, a.bottom * b.bottom
    if function in ("add", "subtract") and (1 in (a.bottom, b.bottom) or not (a.is_rounded or b.is_rounded)):
        return _Ratio(left + right if function == "add" else left - right, bottom)
    if a.is_rounded or b.is_rounded:
        return None
    match function:
        case "multiply":
            return _Ratio(a.top * b.top, bottom)
        case "divide" if isinstance(right, int) and right > 0:
            return _Ratio(left, right)
        case "less":
            return _Ratio(sizes.less(left, right))
        case "minimum":
            return a if b == _Ratio(_NO_BOUND) else _Ratio(sizes.minimum(left, right), bottom)
        case "maximum":
            return _Ratio(sizes.maximum(left, right), bottom)
    return None


def _chosen(condition: Dim, if_true: Dim, if_false: Dim) -> Dim:
    if condition == sizes.less(if_false, if_true):
        return sizes.maximum(if_true, if_false)
    return sizes.select(condition, if_true, if_false)


def count_exactly(op: Elementwise, x: Value, *others: Value) -> Value | None:
    """Exporters pass lengths through floats, as in `ceil(length / stride)`. A stream outlasts what those can count."""
    if op != Elementwise("cast", INT64) or not is_float(x.dtype) or sizes.product(x.shape) != 1:
        return None
    if (ratio := _ratio(x)) is None:
        return None
    top, bottom = ratio
    above, below = (sizes.floor_divide(sizes.maximum(side, 0), bottom) for side in (top, -top))
    return views.reshape(size_tensor(top if bottom == 1 else above - below), x.shape)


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
    Elementwise: [*RULES[Elementwise], count_exactly],
    Concat: [*RULES[Concat], keep_the_start_in_place],
    Gather: [*RULES.get(Gather, ()), find_reach],
}
