"""Pickles a graph that was built in Python. A loaded one travels as its files' content instead.

`pickle` follows references by recursion, which a long chain of nodes would exhaust. So the linked objects are numbered,
and written one after the other.
"""

import hashlib
import io
import pickle
from typing import Any

import numpy as np

from convflow.api.graph.model import GraphBuilder, GraphModel
from convflow.api.graph.outputs import Operation, Output, info_of, value_of
from convflow.digests import digest_of_array
from convflow.ir.dtypes import Array, DType
from convflow.ir.graph import Node, Region, SourceGraph, Value, VariableState

_LINKED = (GraphModel, Value, Node, Region, Operation, Output)
_Typed = tuple[Value, DType, tuple[int | str, ...] | None, Array | None]


class _GraphPickler(pickle.Pickler):
    """Arrays, variables and other graphs are left `outside`, for the caller's own pickle to share."""

    def __init__(self, file: io.BytesIO, graph: object) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.linked: list[Any] = [graph]
        self.outside: list[Any] = []
        self._numbers = {id(graph): 0}

    def persistent_id(self, item: Any) -> int | None:
        if id(item) not in self._numbers:
            if isinstance(item, _LINKED):
                self._numbers[id(item)] = len(self.linked)
                self.linked.append(item)
            elif isinstance(item, (np.ndarray, VariableState, type(self.linked[0]))):
                self.outside.append(item)
                self._numbers[id(item)] = -len(self.outside)
        return self._numbers.get(id(item))

    def dump_linked(self) -> None:
        for item in self.linked:  # it grows meanwhile
            self.dump(_fields(item))


class _GraphUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, linked: list[Any], outside: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._items = [*linked, *reversed(outside)]

    def persistent_load(self, number: Any) -> Any:
        return self._items[number]


def _fields(item: Any) -> dict[str, Any]:
    if isinstance(item, GraphModel):  # shapes travel apart, and weights are found again
        return {name: field for name, field in vars(item).items() if name not in ("shapes", "_released")} | {
            "weights": None
        }
    return {name: getattr(item, name) for name in Value.__slots__} if isinstance(item, Value) else vars(item)


def _typed_values(builder: GraphBuilder) -> list[_Typed]:
    """Symbols mean nothing in another process, so shapes travel as the names of their sizes."""
    typed = builder.shapes.builder.expanded
    outputs = [output for operation in builder.operations for output in operation.outputs if value_of(output) in typed]
    return [(value_of(x), x.dtype, info_of(x).shape, typed[value_of(x)].constant) for x in outputs]


def packed(graph: object, model: GraphModel) -> tuple[bytes, list[type], list[Any]]:
    """The arguments of `unpacked`."""
    file = io.BytesIO()
    writer = _GraphPickler(file, graph)
    writer.dump((model, _typed_values(model) if isinstance(model, GraphBuilder) else []))
    writer.dump_linked()
    return file.getvalue(), [*map(type, writer.linked)], writer.outside


def digest_of(source: SourceGraph) -> str | None:
    """Of its pickle, which holds all that a program can depend on. None if it has none."""
    file = io.BytesIO()
    writer = _GraphPickler(file, source)
    try:
        writer.dump_linked()
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    digest = hashlib.sha256(file.getbuffer())
    for item in writer.outside:
        if isinstance(item, SourceGraph):
            return None
        array = item.initial if isinstance(item, VariableState) else item
        digest.update(pickle.dumps((item is array, array.dtype, array.shape)))
        if item is array:  # a variable's value is fed
            digest.update(digest_of_array(array).encode())
    return digest.hexdigest()


def unpacked(data: bytes, kinds: list[type], outside: list[Any]) -> Any:
    from convflow.api.graph.shape_inference import ShapeInference

    linked: list[Any] = [*map(object.__new__, kinds)]
    reader = _GraphUnpickler(data, linked, outside)
    model, typed_values = reader.load()
    for item in linked:
        for name, field in reader.load().items():
            setattr(item, name, field)
    if isinstance(model, GraphBuilder):
        model.shapes = ShapeInference()
    for value, dtype, shape, constant in typed_values:
        if constant is None:
            model.shapes.declare(value, dtype, shape)
        else:
            model.shapes.builder.expanded[value] = Value.of(constant)
    return linked[0]
