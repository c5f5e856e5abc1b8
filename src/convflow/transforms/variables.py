"""Turns variables into plain values: each becomes an input, and if it is assigned to, an output as well.

Reads and assignments take effect in the order of the nodes, among those that run.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from convflow.errors import InputError
from convflow.ir.graph import Node, Op, Origin, Region, Value
from convflow.ir.variables import VariableState
from convflow.ops.base import Composite
from convflow.ops.dataflow import Assign, Loop, Merge, Structured, Switch, Variable

_Current = dict[Value, Value]
"""The value that each variable has at some point."""


@dataclass
class Threaded:
    """`outputs` ends with the final values of the `written` variables."""

    nodes: list[Node]
    outputs: list[Value]
    variables: dict[Value, VariableState]
    written: list[VariableState]


@dataclass(frozen=True)
class _Read(Composite):
    """From (reference, current value) to the value, which is dead if the reference is."""

    def expand(self, *inputs: Value) -> Sequence[Value]:
        return [inputs[1]]


def thread_variables(nodes: Sequence[Node], outputs: Sequence[Value], given: Collection[Value] = ()) -> Threaded:
    variables = {
        node.outputs[0]: node.op.state
        for node in nodes
        if isinstance(node.op, Variable) and node.outputs[0] not in given
    }
    if not any(isinstance(node.op, Variable | Assign) for node in _walk(nodes)):
        return Threaded(list(nodes), list(outputs), {}, [])
    threader = _Threader(variables, nodes, given)
    written = threader.written_in(nodes)
    region = threader.region(Region([], [*nodes], [*outputs]), {value: value for value in variables}, written)
    return Threaded(region.nodes, region.outputs, variables, [variables[value] for value in written])


def _walk(nodes: Sequence[Node]) -> Iterable[Node]:
    return Region(nodes=list(nodes)).walk()


def _forwards_reference(node: Node) -> bool:
    return isinstance(node.op, Switch) and node.op.by_reference


class _Threader:
    def __init__(self, variables: Iterable[Value], nodes: Sequence[Node], given: Collection[Value]) -> None:
        self.referents = {value: value for value in variables}
        for node in _walk(nodes):
            if _forwards_reference(node) and node.inputs[0] in self.referents:
                ports = (port for port in node.outputs if port not in given)
                self.referents.update(dict.fromkeys(ports, self.referents[node.inputs[0]]))
            elif isinstance(node.op, Assign) and node.inputs[0] not in self.referents:
                raise InputError(f"{node.origin} assigns to {node.inputs[0].name!r}, which is fed or is no variable")

    def written_in(self, nodes: Sequence[Node]) -> list[Value]:
        assigned = (self.referents[node.inputs[0]] for node in _walk(nodes) if isinstance(node.op, Assign))
        return list(dict.fromkeys(assigned))

    def region(self, old: Region, current: _Current, returned: Sequence[Value]) -> Region:
        """The region also returns what the `returned` variables hold at its end."""
        new = Region([*old.inputs])

        def add(op: Op, inputs: Sequence[Value], origin: Origin, names: Sequence[str]) -> Value:
            new.nodes.append(Node(op, tuple(inputs), origin, tuple(Value(name=name) for name in names)))
            return new.nodes[-1].outputs[0]

        def read(value: Value) -> Value:
            variable = self.referents.get(value)
            if variable is None or variable is value:
                return current.get(value, value)
            return add(_Read(), [value, current[variable]], Origin(value.name, "Read"), [value.name])

        for node in old.nodes:
            if isinstance(node.op, Variable):
                continue
            kept = 1 if _forwards_reference(node) else 0
            changed = replace(node, inputs=(*node.inputs[:kept], *map(read, node.inputs[kept:])))
            written = self.written_in([node])
            if isinstance(node.op, Structured):
                changed = self.structured(changed, node.op, current, written)
            new.nodes.append(changed)
            for variable, value in zip(written, changed.outputs[len(changed.outputs) - len(written) :], strict=True):
                # Where the assignment is dead, the old value stays.
                current[variable] = add(Merge(), [value, current[variable]], node.origin, [variable.name, ""])
        new.outputs = [*map(read, old.outputs), *(current[variable] for variable in returned)]
        return new

    def structured(self, node: Node, op: Structured, current: _Current, written: Sequence[Value]) -> Node:
        """The node, with a further output for each variable that it writes. A loop carries them too."""
        carries = isinstance(op, Loop)
        bodies = []
        for body in op.bodies:
            carried = {variable: Value(name=variable.name) for variable in written if carries}
            bodies.append(self.region(body, current | carried, written))
            bodies[-1].inputs += carried.values()
        return replace(
            node,
            op=op.with_regions(bodies),
            inputs=(*node.inputs, *(current[variable] for variable in written if carries)),
            outputs=(*node.outputs, *(Value(name=variable.name) for variable in written)),
        )
