"""Branches and loops."""

from collections.abc import Sequence

from convflow.errors import ModelError, UnsupportedError
from convflow.formats.onnx.registry import onnx_op
from convflow.ir import sizes
from convflow.ir.dtypes import BOOL
from convflow.ir.graph import Region, Value
from convflow.ir.sizes import Dim
from convflow.ops import control
from convflow.ops.builder import refuse
from convflow.ops.expansion import expand_region
from convflow.ops.facts import size_from
from convflow.ops.sources import constant, size_tensor


@onnx_op("If")
def if_node(predicate: Value, *, then_branch: Region, else_branch: Region) -> Sequence[Value]:
    if then_branch.inputs or else_branch.inputs:
        raise refuse("its branches must have no inputs", kind=ModelError)
    condition = control.condition_of(predicate)
    return control.cond(condition, lambda: expand_region(then_branch, []), lambda: expand_region(else_branch, []))


@onnx_op("Loop")
def loop(count: Value | None = None, predicate: Value | None = None, *initial: Value, body: Region) -> Sequence[Value]:
    if len(body.inputs) != 2 + len(initial) or len(body.outputs) < 1 + len(initial):
        raise refuse(f"its body's inputs and outputs do not fit {len(initial)} carried values", kind=ModelError)
    if len(body.outputs) > 1 + len(initial):
        raise refuse("scan outputs are not supported", kind=UnsupportedError)
    limit = None if count is None else size_from(count)

    def goes_on(trips: Dim, wanted: Value | None) -> Dim:
        return (1 if limit is None else sizes.less(trips, limit)) * (
            1 if wanted is None else control.condition_of(wanted)
        )

    def trip(number: Dim, carried: Sequence[Value]) -> tuple[Dim, Sequence[Value]]:
        again, *results = expand_region(body, [size_tensor(number), constant(True, BOOL), *carried])
        return goes_on(number + 1, again), results

    return control.while_loop(goes_on(0, predicate), trip, initial)
