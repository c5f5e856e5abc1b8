"""Reductions and scans."""

from collections.abc import Callable, Sequence
from functools import partial

from convflow.formats.onnx.operators.shapes import axes_of
from convflow.formats.onnx.registry import OnnxNode, onnx_op
from convflow.ir.graph import Value
from convflow.ops import joining, reductions, views
from convflow.ops.builder import normalize_axis, refuse
from convflow.ops.facts import static_ints

_REDUCTIONS: dict[str, Callable[[Value, Sequence[int], bool], Value]] = {
    "ReduceSum": partial(reductions.reduce, "add"),
    "ReduceProd": partial(reductions.reduce, "multiply"),
    "ReduceMax": partial(reductions.reduce, "maximum"),
    "ReduceMin": partial(reductions.reduce, "minimum"),
    "ReduceMean": reductions.mean,
}


@onnx_op(*_REDUCTIONS)
def reduce(
    x: Value,
    given: Value | None = None,
    *,
    node: OnnxNode,
    axes: Sequence[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    listed = axes_of(given, axes) or range(0 if noop_with_empty_axes else x.rank)
    return _REDUCTIONS[node.op_type](x, sorted({normalize_axis(axis, x.rank) for axis in listed}), bool(keepdims))


@onnx_op("ArgMax", "ArgMin")
def arg_extreme(x: Value, *, node: OnnxNode, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    function = "maximum" if node.op_type == "ArgMax" else "minimum"
    return reductions.arg_extreme(function, x, axis, bool(keepdims), bool(select_last_index))


@onnx_op("CumSum", "CumProd")
def cumulate(x: Value, given: Value, *, node: OnnxNode, exclusive: int = 0, reverse: int = 0) -> Value:
    axes = static_ints(given, "the axis")
    if len(axes) != 1:
        raise refuse("it needs one axis, but got ", given)
    axis, is_sum = normalize_axis(axes[0], x.rank), node.op_type == "CumSum"
    x = views.flip(x, axis) if reverse else x
    if exclusive:
        x = joining.pad(x, [(1, -1) if other == axis else (0, 0) for other in range(x.rank)], fill=0 if is_sum else 1)
    result = reductions.scan("add" if is_sum else "multiply", x, axis)
    return views.flip(result, axis) if reverse else result
