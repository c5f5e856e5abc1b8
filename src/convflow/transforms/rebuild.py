"""The driver of passes over typed graphs: it builds a graph again, without dead code, under a set of rules."""

from convflow.ir import sizes
from convflow.ir.graph import Region, TensorType, Value
from convflow.ops.base import Primitive
from convflow.ops.builder import Builder, Rules
from convflow.ops.control import Control
from convflow.ops.expansion import expanded


def rebuild(region: Region, rules: Rules) -> Region:
    return _rebuild(Builder(rules), region)


def _rebuild(builder: Builder, old: Region) -> Region:
    with builder.region() as new:
        new.inputs, new.checks = old.inputs, list(old.checks)
        builder.expanded.update((value, value) for value in old.inputs)
        for node in old.needed_for(old.outputs):
            op, inputs = node.op, [expanded(value) for value in node.inputs]
            with builder.blaming(node.origin):
                if isinstance(op, Primitive):
                    results: tuple[Value, ...] = (builder.emit(op.map_sizes(sizes.resolve), *inputs),)
                else:
                    if isinstance(op, Control):
                        op = op.with_regions([_rebuild(builder, inner) for inner in op.regions])
                    types = [TensorType(value.dtype, value.unresolved_shape) for value in node.outputs]
                    results = builder.add_node(op, inputs, types)
            builder.expanded.update(zip(node.outputs, results, strict=True))
        new.outputs = [expanded(value) for value in old.outputs]
    new.nodes = new.needed_for(new.outputs)
    return new
