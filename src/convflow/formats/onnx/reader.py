"""From an ONNX file to a source graph."""

import graphlib
from collections import ChainMap
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, defs

from convflow.errors import ModelError
from convflow.formats.onnx import operators  # noqa: F401 (fills the registry)
from convflow.formats.onnx.registry import OnnxNode
from convflow.formats.onnx.tensors import TensorReader, info_of
from convflow.ir.dtypes import Array
from convflow.ir.graph import Node, Origin, Region, SourceGraph, TensorInfo, Value


def read_model(data: bytes, folder: Path | None) -> tuple[SourceGraph, list[Array]]:
    """Also returns the tensors that were read from other files in `folder`."""
    model = onnx.ModelProto()
    try:
        model.ParseFromString(data)
    except DecodeError:
        raise ModelError("it is not an ONNX model, or is damaged or cut short; download or export it again") from None
    if not model.graph.output or not model.opset_import:
        raise ModelError(
            "it has no ONNX graph with outputs and an opset, so it may be cut short; download or export it again"
        )
    reader = _Reader({_domain(entry.domain): entry.version for entry in model.opset_import}, TensorReader(folder))
    tensors: ChainMap[str, Value] = ChainMap()
    region = reader.region(model.graph, tensors)
    declared = {
        value: TensorInfo(name, value.dtype, value.known.shape)
        for name, value in tensors.items()
        if value.known is not None
    }
    # Sizes recorded for inner tensors are often stale, so only their types and ranks are kept.
    for proto in model.graph.value_info:
        if proto.name in tensors:
            info = info_of(proto)
            declared.setdefault(
                tensors[proto.name], TensorInfo(info.name, info.dtype, info.shape and ("?",) * len(info.shape))
            )
    declared |= {tensors[proto.name]: info_of(proto) for proto in (*model.graph.output, *model.graph.input)}
    return SourceGraph(region, dict(tensors), declared), reader.tensors.external


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


class _Schema(NamedTuple):
    attribute_types: dict[str, int]
    optional_inputs: frozenset[int]
    least_inputs: int


@cache
def _schema(op_type: str, opset: int, domain: str) -> _Schema | None:
    try:
        schema = defs.get_schema(op_type, opset, domain)
    except (defs.SchemaError, TypeError):
        return None
    optional = (
        index
        for index, entry in enumerate(schema.inputs)
        if entry.option == defs.OpSchema.FormalParameterOption.Optional
    )
    return _Schema(
        {name: cast(int, entry.type) for name, entry in schema.attributes.items()},
        frozenset(optional),
        schema.min_input,
    )


def _defect(proto: onnx.NodeProto, schema: _Schema) -> str | None:
    for attribute in proto.attribute:
        if int(schema.attribute_types.get(attribute.name, attribute.type)) != attribute.type:
            return f"its attribute {attribute.name!r} has the wrong type"
    names = [*proto.input, *[""] * (schema.least_inputs - len(proto.input))]
    missing = [index for index, name in enumerate(names) if not name and index not in schema.optional_inputs]
    return f"its input {missing[0]} is missing" if missing else None


class _Reader:
    def __init__(self, opsets: dict[str, int], tensors: TensorReader) -> None:
        self.opsets, self.tensors = opsets, tensors

    def region(self, graph: onnx.GraphProto, scope: ChainMap[str, Value]) -> Region:
        """Fills the innermost map of `scope`. An initializer that is also an input counts as a constant."""
        own = scope.maps[0]
        own.update((proto.name, Value.of(self.tensors.array(proto), name=proto.name)) for proto in graph.initializer)
        own.update((p.values.name, Value.of(self.dense(p), name=p.values.name)) for p in graph.sparse_initializer)
        inputs = [own.setdefault(proto.name, Value(name=proto.name)) for proto in graph.input if proto.name not in own]
        for name in (name for proto in graph.node for name in proto.output if name):
            if name in own:
                raise ModelError(f"the tensor {name!r} is defined twice")
            own[name] = Value(name=name)
        nodes = [self.node(proto, scope) for proto in graph.node]
        return Region(inputs, _in_order(nodes), [_lookup(scope, proto.name, "an output") for proto in graph.output])

    def node(self, proto: onnx.NodeProto, scope: ChainMap[str, Value]) -> Node:
        domain, input_names, output_names = _domain(proto.domain), list(proto.input), list(proto.output)
        origin = Origin(proto.name or next(iter(output_names), ""), proto.op_type)
        attributes = {attribute.name: self.attribute(attribute, scope) for attribute in proto.attribute}
        opset = self.opsets.get(domain, 1)
        schema = _schema(proto.op_type, opset, domain)
        while input_names and not input_names[-1]:
            input_names.pop()
        op = OnnxNode(
            domain, proto.op_type, opset, attributes, input_names, output_names, schema and _defect(proto, schema)
        )
        node = Node(op, tuple(_lookup(scope, name, origin) for name in input_names if name), origin)
        node.outputs = tuple(scope[name] for name in output_names if name)
        for value in node.outputs:
            value.producer = node
        return node

    def attribute(self, proto: AttributeProto, scope: ChainMap[str, Value]) -> Any:
        match proto.type:
            case AttributeProto.GRAPH:
                return self.region(proto.g, scope.new_child())
            case AttributeProto.TENSOR:
                return self.tensors.array(proto.t)
            case AttributeProto.SPARSE_TENSOR:
                return self.dense(proto.sparse_tensor)
            case AttributeProto.STRING:
                return proto.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in proto.strings]
        try:
            return onnx.helper.get_attribute_value(proto)
        except ValueError:
            raise ModelError(f"the attribute {proto.name!r} has no readable value") from None

    def dense(self, proto: onnx.SparseTensorProto) -> Array:
        values, indices = self.tensors.array(proto.values), self.tensors.array(proto.indices)
        try:
            result = np.zeros(tuple(proto.dims), values.dtype)
            result.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), result.shape)] = values
        except (ValueError, IndexError, TypeError, MemoryError) as error:
            raise ModelError(f"the sparse tensor {proto.values.name!r} is invalid: {error}") from None
        return result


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
