"""From the records of a TensorFlow model to a source graph.

Loops stay as the file has them, so that only what some outputs need of them is compiled: the one kind of edge that
leads back to an earlier node is that from a NextIteration to a Merge.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from convflow.compiler.reference import interpret
from convflow.errors import Error, ModelError
from convflow.importers.tensorflow import operators  # noqa: F401 (fills the registry)
from convflow.importers.tensorflow.control_flow import TOKEN, control_flow_op
from convflow.importers.tensorflow.inlining import FORWARD, RESULTS, TRUTH, inline_functions
from convflow.importers.tensorflow.operators.tables import with_table_contents
from convflow.importers.tensorflow.operators.variables import UPDATES, TfUpdate
from convflow.importers.tensorflow.records import VARIABLES, Model, NodeDef, Port
from convflow.importers.tensorflow.registry import OUTPUT_NAMES, TfNode
from convflow.importers.translations import misfit
from convflow.ir.dtypes import Array, DType
from convflow.ir.graph import Node, Op, Origin, Region, SourceGraph, TensorInfo, Value
from convflow.ops.control.dataflow import Default, Merge, Pass, StoredVariable, SwitchOp
from convflow.ops.control.expansion import expand_nodes, expanded
from convflow.ops.control.frames import frames_of, in_order
from convflow.ops.core.builder import Builder
from convflow.stopping import pause

_MERGES, _BACK_EDGES = ("Merge", "RefMerge"), ("NextIteration", "RefNextIteration")
_SHOWN_AS = {FORWARD: "Identity", TRUTH: "Cast"}
_DECLARATION = {"dtype": DType | None, "shape": Sequence[int] | None}
_ATTRIBUTE_TYPES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("Placeholder", "PlaceholderV2", "PlaceholderWithDefault"), _DECLARATION),
    "Assert": {"summarize": int},
}
"""Of the operators that have no translation to declare them."""


def read_graph(model: Model) -> SourceGraph:
    """Its tensors are named `node:port`. Choosing its outputs and adding other names is left to `endpoints.py`."""
    reader = _GraphDefReader(model)
    for record in in_order([*reader.records.values()], reader.needs, _cycle):
        pause()
        reader.add(record)
    if any(record.op.removeprefix("Ref") in ("Enter", "Exit", "NextIteration") for record in reader.records.values()):
        frames_of(reader.region.nodes)
    if any(record.op.endswith("Switch") for record in model.nodes):
        for record in model.nodes:
            if record.op in ("NoOp", "Assert"):
                reader.make_fetchable(record)
    return SourceGraph(reader.region, {str(port): value for port, value in reader.values.items()}, reader.declared)


def _cycle(records: list[NodeDef]) -> Error:
    names = ", ".join(repr(record.name) for record in records[:8]) + ", ..." * (len(records) > 8)
    return ModelError(
        f"node {records[0].name!r} depends on its own output, through {names}; "
        "a cycle must pass from a NextIteration to a Merge"
    )


class _GraphDefReader:
    def __init__(self, model: Model) -> None:
        self.model, self.region = model, Region()
        self.records = with_table_contents(
            {record.name: record for record in inline_functions(model.nodes, model.functions)}
        )
        self.values: dict[Port, Value] = {}
        self.declared: dict[Value, TensorInfo] = {}
        self.ran: dict[str, Value] = {}
        """What a control edge from each node waits for."""
        self.handles: set[Value] = set()
        """The tensors that stand for a resource variable."""
        self.ports = {name: {0, *range(len(OUTPUT_NAMES.get(record.op, ())))} for name, record in self.records.items()}
        self.assignments: defaultdict[str, list[NodeDef]] = defaultdict(list)
        signed = model.signature.outputs.values() if model.signature else ()
        for port in (*(port for record in self.records.values() for port in record.inputs), *signed):
            self.ports[port.node].add(port.port)
        for record in self.records.values():
            if record.op in ("Assign", "AssignVariableOp") and len(record.inputs) == 2:
                self.assignments[record.inputs[0].node].append(record)

    def needs(self, record: NodeDef) -> Iterator[NodeDef]:
        """The nodes that must come first. A loop's Merge does not wait for its back edge."""
        sources = [self.records[port.node] for port in record.inputs]
        first = [source for source in sources if source.op not in _BACK_EDGES]
        yield from (first or sources) if record.op in _MERGES else sources
        yield from (self.records[name] for name in record.controls)

    def value(self, port: Port) -> Value:
        if port not in self.values:
            self.values[port] = Value(name=str(port))
        return self.values[port]

    def operand(self, record: NodeDef, port: Port) -> Value:
        if port not in self.values and (port.port or self.records[port.node].op not in _BACK_EDGES):
            raise ModelError(
                f"node {record.name!r} ({record.op}) reads {str(port)!r}, but that node has no such output"
            )
        return self.value(port)

    def emit(self, record: NodeDef, op: Op, inputs: Sequence[Value], outputs: Sequence[Value], op_type: str) -> None:
        controls = tuple(self.ran[name] for name in record.controls)
        node = Node(op, tuple(inputs), Origin(record.name, op_type), tuple(outputs), controls)
        for value in outputs:
            value.producer = node
        self.region.nodes.append(node)
        forwards = isinstance(op, Pass | SwitchOp | Merge) and op.by_reference and not self.handles.isdisjoint(inputs)
        if forwards or op_type == "VarHandleOp":
            self.handles.update(outputs[: 2 if isinstance(op, SwitchOp) else 1])

    def add(self, record: NodeDef) -> None:
        if defect := misfit(record.attributes, _ATTRIBUTE_TYPES.get(record.op, {})):
            raise ModelError(f"node {record.name!r} ({record.op}) is invalid: {defect}")
        first, inputs = Port(record.name), [self.operand(record, port) for port in record.inputs]
        content = record.attributes.get("value") if record.op == "Const" else None
        op_type, is_handle = _SHOWN_AS.get(record.op, record.op), not self.handles.isdisjoint(inputs)
        if record.op == RESULTS:
            self.ran[record.name] = Value(name=record.name) if inputs else self.value(first)
            self.emit(record, Pass(), [TOKEN], [self.ran[record.name]], record.attributes["op"])
            for index, value in enumerate(inputs):
                self.emit(record, Pass(by_reference=True), [value], [self.value(Port(record.name, index))], "Identity")
            return
        if isinstance(content, np.ndarray):
            if record.controls:
                self.emit(record, Pass(), [Value.of(content)], [self.value(first)], op_type)
            else:
                self.values[first] = Value.of(content, name=str(first))
            self.declared[self.values[first]] = TensorInfo(str(first), content.dtype, content.shape)
        elif record.op in ("Placeholder", "PlaceholderV2"):
            self.region.inputs.append(self.value(first))
            self.declare(record)
        elif record.op in VARIABLES:
            self.emit(record, StoredVariable(cache(lambda: self.first_value(record))), [], [self.value(first)], op_type)
        elif found := control_flow_op(record, inputs, self.records, is_handle):
            op, operands, count = found
            self.emit(record, op, operands, [self.value(Port(record.name, port)) for port in range(count)], op_type)
            if isinstance(op, Default):
                self.declare(record)
        else:
            self.add_translated(record, inputs)
        self.ran[record.name] = self.values[first]

    def add_translated(self, record: NodeDef, inputs: list[Value]) -> None:
        ports = sorted(self.ports[record.name])
        node, is_update = TfNode(record.op, record.attributes, ports), record.op in UPDATES and bool(inputs)
        while is_update and isinstance(inputs[0].op, TfUpdate):  # an update of a reference yields that reference too
            record = replace(record, controls=[*record.controls, Port.named(inputs[0].name).node])
            inputs[0] = inputs[0].operands[0]
        outputs = [self.value(Port(record.name, port)) for port in ports]
        self.emit(record, TfUpdate(node) if is_update else node, inputs, outputs, record.op)

    def make_fetchable(self, record: NodeDef) -> None:
        """TensorFlow skips a dead node that has no outputs, and raises nothing. Its tensor tells whether it ran."""
        port = Port(record.name)
        ran, skipped = self.values.pop(port), Value.of(np.array(False))
        self.emit(replace(record, controls=[]), Merge(), [ran, skipped], [self.value(port), Value()], record.op)

    def declare(self, record: NodeDef) -> None:
        value, shape = self.values[Port(record.name)], record.attributes.get("shape")
        sizes = None if shape is None else tuple("?" if size < 0 else size for size in shape)
        self.declared[value] = TensorInfo(value.name, record.attributes.get("dtype"), sizes)

    def first_value(self, variable: NodeDef) -> Array:
        """From the checkpoint, or else from its initialiser: the assignment that is named after it, or the first."""
        if variable.name in self.model.variables:
            return self.model.variables[variable.name]
        found = sorted(self.assignments[variable.name], key=lambda x: not x.name.startswith(f"{variable.name}/"))
        self.assignments[variable.name] = []  # so that an initialiser that reads its own variable ends
        try:
            return self.evaluate(self.values[found[0].inputs[1]])
        except (IndexError, Error):
            raise ModelError(
                f"the variable {variable.name!r} has no value: no checkpoint holds it, and it has no initialiser that "
                "can run alone; load the SavedModel or the .meta file beside its checkpoint, or feed the variable"
            ) from None
        finally:
            self.assignments[variable.name] = found

    def evaluate(self, value: Value) -> Array:
        nodes = self.region.needed_for([value])
        if Region(nodes=nodes, outputs=[value]).captures() or any(node.origin.op_type == "Switch" for node in nodes):
            raise ModelError("it depends on an input or a branch")
        with Builder().region() as region:
            expand_nodes(nodes)
            region.outputs = [expanded(value)]
        return np.array(interpret(region, [])[0], order="C")
