"""The programs of functions that are traced on every call: a graph that has been seen is not compiled again."""

import hashlib
from collections.abc import Hashable, Sequence

from convflow.frontend.calls import Call, Constant
from convflow.frontend.graph import Graph
from convflow.frontend.program import Program, compile
from convflow.frontend.recent import Recent
from convflow.ir.graph import Op, Region
from convflow.ops.backward.request import Differentiate
from convflow.ops.dataflow import Structured, Variable
from convflow.target import current_target

_MAX_PROGRAMS = 32

_programs = Recent[Program](_MAX_PROGRAMS)


def _op_key(op: Op) -> Hashable:
    if isinstance(op, Constant):
        return op.array.dtype, op.array.shape, hashlib.sha256(op.array.tobytes()).digest()
    if isinstance(op, Structured):
        return type(op), *map(_region_key, op.bodies)
    if isinstance(op, Differentiate):
        return "gradients", len(op.watched), op.scalar
    if isinstance(op, Variable):
        return op.state
    return repr(op) if isinstance(op, Call) else op  # the text tells 0.0 from -0.0


def _region_key(region: Region) -> Hashable:
    """Python's graphs give each value a name of its own."""
    nodes = [
        (_op_key(node.op), node.origin, *(tuple(x.name for x in each) for each in (node.inputs, node.controls)))
        for node in region.nodes
    ]
    return tuple(x.name for x in region.inputs), tuple(nodes), tuple(x.name for x in region.outputs)


def compile_once(graph: Graph, outputs: Sequence[str]) -> Program:
    source = graph._source
    inputs = tuple(source.declared[value] for value in source.region.inputs)
    key = _region_key(source.region), inputs, tuple(outputs), current_target()
    return _programs.get(key) or _programs.add(key, compile(graph, outputs))
