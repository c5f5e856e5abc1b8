"""Turning the nodes of a source graph into primitives."""

from collections.abc import Collection, Sequence

from convflow.ir.graph import Node, Region, Value
from convflow.ops.base import Composite
from convflow.ops.builder import current


def expanded(value: Value) -> Value:
    """The typed value that stands for a value of the source graph."""
    builder = current()
    if value not in builder.expanded:
        assert value.known is not None
        builder.expanded[value] = builder.known(value.known, value.dtype)
    return builder.expanded[value]


def expand_nodes(nodes: Sequence[Node], given: Collection[Value] = ()) -> None:
    """The `given` values keep their stand-ins, even if their producers run for another output."""
    builder = current()
    for node in nodes:
        assert isinstance(node.op, Composite)
        with builder.blaming(node.origin):
            results = node.op.expand(*map(expanded, node.inputs))
        pairs = zip(node.outputs, results, strict=True)
        builder.expanded.update((value, result) for value, result in pairs if value not in given)


def expand_region(region: Region, inputs: Sequence[Value]) -> list[Value]:
    current().expanded.update(zip(region.inputs, inputs, strict=True))
    expand_nodes(region.needed_for(region.outputs))
    return [expanded(value) for value in region.outputs]
