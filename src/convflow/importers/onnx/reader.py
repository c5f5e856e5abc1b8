"""From an ONNX file to a source graph."""

import graphlib
import itertools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto

from convflow.errors import ModelError
from convflow.importers.formats import SIZED, fields
from convflow.importers.inlined_size import FunctionSizes, InlinedSize
from convflow.importers.onnx import operators  # noqa: F401 (fills the registry)
from convflow.importers.onnx.metadata import declared_parameters
from convflow.importers.onnx.registry import OnnxNode
from convflow.importers.onnx.schemas import Schema, schema_of
from convflow.importers.onnx.tensors import ExternalFiles, TensorReader, info_of
from convflow.ir.dtypes import Array
from convflow.ir.graph import Node, Origin, Region, SourceGraph, TensorInfo, Value
from convflow.limits import MAX_NESTING
from convflow.stopping import pause

FunctionKey = tuple[str, str, str]
_NESTED_GRAPH = (1, 5, 6)  # the fields that lead from a graph to a node, to an attribute, and to its graph


def read_model(data: bytes, files: ExternalFiles | None) -> tuple[SourceGraph, list[Array]]:
    """Also returns the tensors that were read from `files`."""
    model = onnx.ModelProto()
    try:
        model.ParseFromString(data)
    except DecodeError:
        check_unparsed(data)
        raise ModelError("it is not an ONNX model, or is damaged or cut short; download or export it again") from None
    del data  # a third copy of the weights
    if not model.graph.output or not model.opset_import:
        raise ModelError(
            "it has no ONNX graph with outputs and an opset, so it may be cut short; download or export it again"
        )
    functions = {(domain_of(entry.domain), entry.name, entry.overload): entry for entry in model.functions}
    check_inlined_size(model.graph, functions)
    reader = _OnnxReader(_opsets(model), TensorReader(files), functions)
    tensors: ChainMap[str, Value] = ChainMap()
    region = reader.region(model.graph, tensors)
    source = SourceGraph(region, dict(tensors), _declared(model.graph, tensors), declared_parameters(model))
    return source, reader.tensors.external


def _declared(graph: onnx.GraphProto, tensors: Mapping[str, Value]) -> dict[Value, TensorInfo]:
    declared = {
        value: TensorInfo(name, value.dtype, value.known.shape)
        for name, value in tensors.items()
        if value.known is not None
    }
    # Sizes recorded for inner tensors are often stale, so only their types and ranks are kept.
    for proto in graph.value_info:
        if proto.name in tensors:
            info = info_of(proto)
            declared.setdefault(
                tensors[proto.name], TensorInfo(info.name, info.dtype, info.shape and ("?",) * len(info.shape))
            )
    return declared | {tensors[proto.name]: info_of(proto) for proto in (*graph.output, *graph.input)}


def _opsets(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in proto.opset_import}


class _Argument(NamedTuple):
    """An attribute as it was written, perhaps under another name for a caller, and as it was read."""

    proto: AttributeProto
    value: Any


@dataclass(frozen=True)
class _OnnxReader:
    """Reads the main graph or, with the fields from `callers` on, the body of a function for one call.

    `absent` are the inputs that the call leaves out. Nodes of a standard function are `blamed` on their caller.
    """

    opsets: dict[str, int]
    tensors: TensorReader
    functions: dict[FunctionKey, onnx.FunctionProto]
    callers: tuple[FunctionKey, ...] = ()
    prefix: str = ""
    arguments: dict[str, _Argument] = field(default_factory=dict)
    absent: frozenset[str] = frozenset()
    blamed: Origin | None = None

    def named(self, name: str) -> str:
        return self.prefix + _as_text(name)

    def region(self, graph: onnx.GraphProto, scope: ChainMap[str, Value]) -> Region:
        """Fills the innermost map of `scope`. An initializer that is also an input counts as a constant."""
        own = scope.maps[0]
        for named in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer), *graph.input):
            _as_text(named.name)
        own.update((proto.name, Value.of(self.tensors.array(proto), name=proto.name)) for proto in graph.initializer)
        for sparse in graph.sparse_initializer:
            own[sparse.values.name] = Value.of(self.tensors.dense(sparse), name=sparse.values.name)
        inputs = [own.setdefault(proto.name, Value(name=proto.name)) for proto in graph.input if proto.name not in own]
        nodes = self.nodes(graph.node, scope)
        outputs = [_lookup(scope, proto.name, "an output") for proto in graph.output]
        types = {own[proto.name]: proto.type.tensor_type for proto in graph.input}
        ranks = {value: len(type.shape.dim) for value, type in types.items() if type.HasField("shape")}
        return Region(inputs, _in_order(nodes), outputs, declared_ranks=ranks)

    def nodes(self, protos: Sequence[onnx.NodeProto], scope: ChainMap[str, Value]) -> list[Node]:
        own = scope.maps[0]
        for name in (name for proto in protos for name in proto.output if name):
            if name in own:
                raise ModelError(f"the tensor {name!r} is defined twice")
            own[name] = Value(name=self.named(name))
        return [node for proto in protos for node in self.node(proto, scope)]

    def node(self, proto: onnx.NodeProto, scope: ChainMap[str, Value]) -> list[Node]:
        """One node, or the body of the model's own function that it calls."""
        pause()
        domain, op_type = domain_of(_as_text(proto.domain)), _as_text(proto.op_type)
        origin = self.blamed or Origin(self.named(proto.name or next(iter(proto.output), "")), op_type)
        names = ["" if name in self.absent and name not in scope else name for name in proto.input]
        while names and not names[-1]:
            names.pop()
        inputs = [_lookup(scope, name, origin) if name else None for name in names]
        outputs = [scope[name] if name else None for name in proto.output]
        arguments = self.read_arguments(proto.attribute, scope)
        opset = self.opsets.get(domain, 1)
        if (key := (domain, op_type, proto.overload)) in self.functions:
            return self.inline(key, origin, inputs, outputs, arguments)
        schema = schema_of(domain, op_type, opset)
        attributes = {name: argument.value for name, argument in arguments.items()}
        types = {name: argument.proto.type for name, argument in arguments.items()}
        output_names = [value.name if value else "" for value in outputs]
        defect = schema.defect(names, types) if schema else None
        op = OnnxNode(domain, op_type, opset, attributes, names, output_names, defect)
        if schema and not (op.translation and op.translation.takes_inputs(len(names))):
            op.defect = defect or schema.excess(len(names))
        if schema and schema.function_opset and not op.translation:
            # A copy, since any part of the parsed file would keep all of it in memory.
            call = onnx.NodeProto(op_type=op_type, domain=domain, input=names, output=output_names)
            for name, argument in arguments.items():
                call.attribute.append(argument.proto)
                call.attribute[-1].name = name
            op.definition = partial(
                replace(self, functions={}, arguments={}, blamed=origin).define, schema, call, scope
            )
        return [_node(op, inputs, outputs, origin)]

    def read_arguments(self, protos: Iterable[AttributeProto], scope: ChainMap[str, Value]) -> dict[str, _Argument]:
        arguments = {}
        for proto in protos:
            _as_text(proto.name)
            if not proto.ref_attr_name:
                arguments[proto.name] = _Argument(proto, self.attribute(proto, scope))
            elif passed := self.arguments.get(proto.ref_attr_name):
                arguments[proto.name] = passed
        return arguments

    def body(
        self,
        function: onnx.FunctionProto,
        inputs: Sequence[Value | None],
        arguments: dict[str, _Argument],
        scope: ChainMap[str, Value],
    ) -> list[Node]:
        """Fills the innermost map of `scope`."""
        if len(inputs) > len(function.input):
            raise ModelError(f"the function {function.name!r} takes {len(function.input)} inputs, not {len(inputs)}")
        scope.update((name, value) for name, value in zip(function.input, inputs, strict=False) if value)
        return replace(
            self,
            opsets=self.opsets | _opsets(function),
            arguments=self.read_arguments(function.attribute_proto, scope) | arguments,
            absent=frozenset(function.input).difference(scope.maps[0]),
        ).nodes(function.node, scope)

    def inline(
        self,
        key: FunctionKey,
        origin: Origin,
        inputs: Sequence[Value | None],
        outputs: Sequence[Value | None],
        arguments: dict[str, _Argument],
    ) -> list[Node]:
        function = self.functions[key]
        if key in self.callers:
            raise ModelError(f"the function {function.name!r} calls itself")
        if len(outputs) > len(function.output):
            raise ModelError(f"{origin} names {len(outputs)} outputs, but its function has {len(function.output)}")
        scope: ChainMap[str, Value] = ChainMap()
        inner = replace(self, callers=(*self.callers, key), prefix=f"{origin.name}/")
        nodes = inner.body(function, inputs, arguments, scope)
        for name, output in zip(function.output, outputs, strict=False):
            if output:
                op = OnnxNode("", "Identity", self.opsets.get("", 1), {}, [name], [output.name])
                nodes.append(_node(op, [_lookup(scope, name, origin)], [output], origin))
        return nodes

    def define(
        self, schema: Schema, call: onnx.NodeProto, outer: ChainMap[str, Value], operands: Sequence[Value]
    ) -> Region:
        """The body that the standard gives an operator. Graphs among its attributes may use `outer`."""
        function = schema.body(call, operands)
        inputs = [Value(name=name) if name else None for name in call.input]
        scope = ChainMap({}, {name: outer[name] for name in _names_used(call) if name in outer})
        inner = replace(self, prefix=f"{next(filter(None, call.output), '')}/")
        nodes = inner.body(function, inputs, self.read_arguments(call.attribute, outer), scope)
        wanted = (formal for formal, name in itertools.zip_longest(function.output, call.output) if name)
        return Region([*filter(None, inputs)], nodes, [_lookup(scope, name, self.blamed or "") for name in wanted])

    def attribute(self, proto: AttributeProto, scope: ChainMap[str, Value]) -> Any:
        match proto.type:
            case AttributeProto.GRAPH:
                return self.region(proto.g, scope.new_child())
            case AttributeProto.TENSOR:
                return self.tensors.array(proto.t)
            case AttributeProto.SPARSE_TENSOR:
                return self.tensors.dense(proto.sparse_tensor)
            case AttributeProto.STRING:
                return proto.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in proto.strings]
        try:
            return onnx.helper.get_attribute_value(proto)
        except ValueError:
            raise ModelError(f"the attribute {proto.name!r} has no readable value") from None


def _as_text(name: str | bytes) -> str:
    if isinstance(name, bytes):  # what protobuf makes of text that is not UTF-8
        raise ModelError(f"the name {name!r} is not valid text, so the file is damaged; download or export it again")
    return name


def _node(op: OnnxNode, inputs: Iterable[Value | None], outputs: Iterable[Value | None], origin: Origin) -> Node:
    node = Node(op, tuple(filter(None, inputs)), origin, tuple(filter(None, outputs)))
    for value in node.outputs:
        value.producer = node
    return node


def _names_used(call: onnx.NodeProto) -> Iterator[str]:
    """By the graphs among a node's attributes."""
    for attribute in call.attribute:
        yield from (output.name for output in attribute.g.output)
        for node in attribute.g.node:
            yield from (*node.input, *_names_used(node))


def _lookup(scope: ChainMap[str, Value], name: str, user: Origin | str) -> Value:
    try:
        return scope[name]
    except KeyError:
        raise ModelError(f"{user} uses the tensor {name!r}, which nothing defines") from None


def _in_order(nodes: list[Node]) -> list[Node]:
    """The file's own order where it is valid, as it should be: exporters write one that keeps few tensors alive."""
    place = {node: index for index, node in enumerate(nodes)}
    needs = {node: [value.producer for value in node.reads() if value.producer in place] for node in nodes}
    if all(place[earlier] < place[node] for node in nodes for earlier in needs[node] if earlier):
        return nodes
    try:
        return [node for node in graphlib.TopologicalSorter(needs).static_order() if node]
    except graphlib.CycleError as error:
        raise ModelError(f"{error.args[1][0].origin} depends on its own output") from None


# Holds an ONNX model to the limits on size and nesting, before any of it is read


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def check_inlined_size(graph: onnx.GraphProto, functions: Mapping[FunctionKey, onnx.FunctionProto]) -> None:
    def of_nodes(nodes: Sequence[onnx.NodeProto]) -> InlinedSize:
        size = InlinedSize(len(nodes))
        for node in nodes:
            uses = 1
            if functions and (key := (domain_of(node.domain), node.op_type, node.overload)) in functions:
                size.include(called[key], calls=1)
                prefix = node.name or next(iter(node.output), "")  # of every name inside the call
                size.copied_bytes += len(prefix) * called[key].nodes
                uses = max(called[key].references, 1)
            add_attributes(size, node.attribute, uses)
        return size

    def add_attributes(size: InlinedSize, attributes: Iterable[onnx.AttributeProto], uses: int) -> None:
        for attribute in attributes:
            if attribute.ref_attr_name:
                size.references += uses
            elif attribute.HasField("g"):
                inner = of_nodes(attribute.g.node)
                size.include(inner, uses, nesting=1)
                size.references += uses * inner.references

    def of_function(key: FunctionKey) -> InlinedSize:
        size = of_nodes(functions[key].node)
        add_attributes(size, functions[key].attribute_proto, max(size.references, 1))
        size.copied_bytes += functions[key].ByteSize()
        return size

    called = FunctionSizes(of_function)
    of_nodes(graph.node).check()


def check_unparsed(data: bytes) -> None:
    """Protobuf refuses deep nesting just as it does damage, so this tells them apart."""
    parts = [memoryview(data)]
    for wanted in (onnx.ModelProto.GRAPH_FIELD_NUMBER, *_NESTED_GRAPH * (MAX_NESTING + 1)):
        parts = [inner for part in parts for number, kind, inner in fields(part) if (number, kind) == (wanted, SIZED)]
    InlinedSize(nesting=MAX_NESTING + bool(parts)).check()
