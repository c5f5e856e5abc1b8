"""Graphs: nodes and values in regions, the variables that outlive a run, and graphs as text.

A *source* graph is what a file or a user wrote: its values may have no type yet. Specialising it gives a
*typed* graph of primitives, in which every value has a dtype, a rank and symbolic sizes.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from convflow.errors import Error, InputError
from convflow.ir.dtypes import STRING, Array, DType, dtype_name
from convflow.ir.sizes import Dim, Shape, Size, Symbol, resolve, symbols_of

SEED = Symbol("seed", lower=float("-inf"))
"""Bound to the run's seed in every program."""
SERIES_BITS = 32
"""A node with a seed of its own reads only so many low bits of `SEED`: the place of the run in that node's series."""


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}{list(self.shape)}"


@dataclass(frozen=True)
class TensorInfo:
    """What a model says of an input or output. A size is a number or a name; None is unknown.

    With a `container` ("sequence", "optional" or "optional sequence"), the rest describes the tensors in it.
    """

    name: str
    dtype: DType | None
    shape: tuple[int | str, ...] | None
    container: str = ""

    def describe(self) -> str:
        shape = "of any shape" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        dtype = "any type" if self.dtype is None else "string" if self.dtype == STRING else self.dtype
        return f"{self.container} of {dtype} {shape}" if self.container else f"{dtype} {shape}"

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Of what is fed to this input."""
        if self.shape is not None:
            fits = len(shape) == len(self.shape)
            for size, wanted in zip(shape, self.shape, strict=False):
                fits = fits and (size == wanted or isinstance(wanted, str))
            if not fits:
                raise InputError(
                    f"input {self.name!r} has the shape {list(shape)}, but the model takes {self.describe()}"
                )


@dataclass(frozen=True)
class Origin:
    """A node's name and operator type as its author wrote them."""

    name: str
    op_type: str

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op_type})"


class Op:
    """What a node does. The operators themselves are in `convflow.ops`."""

    has_effect = False
    """Whether it must run even if nothing reads its results."""

    @property
    def regions(self) -> tuple[Region, ...]:
        return ()

    @property
    def binds(self) -> tuple[Symbol, ...]:
        """The symbols whose values are known once this node has run."""
        return ()


class Value:
    """A tensor. `known` holds its elements where they are constants, or sizes (as an object array).

    A known value has no producer and belongs to no region.
    """

    __slots__ = ("_type", "known", "name", "producer")

    def __init__(self, type: TensorType | None = None, name: str = "", producer: Node | None = None) -> None:
        self._type, self.name, self.producer = type, name, producer
        self.known: Array | None = None

    @staticmethod
    def of(known: Array, dtype: DType | None = None, name: str = "") -> Value:
        value = Value(TensorType(known.dtype if dtype is None else dtype, known.shape), name)
        value.known = known
        return value

    @property
    def is_typed(self) -> bool:
        return self._type is not None

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @property
    def dtype(self) -> DType:
        assert self._type is not None
        return self._type.dtype

    @property
    def shape(self) -> Shape:
        return tuple(map(resolve, self.unresolved_shape))

    @property
    def unresolved_shape(self) -> Shape:
        """As the value was made, with the symbols that it binds, even if they are now known to equal something."""
        assert self._type is not None
        return self._type.shape

    @property
    def rank(self) -> int:
        return len(self.unresolved_shape)

    @property
    def constant(self) -> Array | None:
        return None if self.known is None or self.known.dtype != self.dtype else self.known

    def known_sizes(self) -> list[Dim]:
        """The elements of a known tensor of integers or booleans, in row-major order."""
        assert self.known is not None
        return [item if isinstance(item, Size) else int(item) for item in self.known.ravel()]

    @property
    def op(self) -> Op | None:
        return self.producer.op if self.producer else None

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.producer.inputs if self.producer else ()


@dataclass(eq=False)
class Node:
    """In a source graph, a node also depends on the producers of its `controls`, without reading those."""

    op: Op
    inputs: tuple[Value, ...]
    origin: Origin
    outputs: tuple[Value, ...] = ()
    controls: tuple[Value, ...] = ()

    def reads(self) -> list[Value]:
        """The inputs and controls, and what the node's regions use from outside."""
        found = [*self.inputs, *self.controls]
        for region in self.op.regions:
            found += region.captures()
        return found


@dataclass(frozen=True)
class Check:
    """A condition on sizes that must hold. The message is text and sizes, to be joined if it does not."""

    condition: Dim
    message: tuple[str | Dim, ...]
    error: type[Error]

    @property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_of([self.condition])


@dataclass(eq=False)
class Region:
    """Nodes in an order in which they can run. They may use the values of enclosing regions.

    Each check runs as soon as its symbols are bound, so everything that mentions them can rely on it.
    """

    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    declared_ranks: dict[Value, int] = field(default_factory=dict)
    """Of the inputs of a source graph's region, where its author gave them."""

    def captures(self) -> list[Value]:
        own = {*self.inputs, *(value for node in self.nodes for value in node.outputs)}
        used = [*(value for node in self.nodes for value in node.reads()), *self.outputs]
        return [value for value in dict.fromkeys(used) if value not in own and value.known is None]

    def bound_symbols(self) -> set[Symbol]:
        """Those that its own nodes bind."""
        return {symbol for node in self.nodes for symbol in node.op.binds}

    def needed_for(self, outputs: Iterable[Value], given: Collection[Value] = ()) -> list[Node]:
        """The nodes that the outputs depend on, if the `given` values are supplied from outside."""
        makers = {value: node for node in self.nodes for value in node.outputs if value not in given}
        pending = [node for node in self.nodes if node.op.binds or node.op.has_effect]
        pending += [makers[value] for value in outputs if value in makers]
        needed: set[Node] = set()
        while pending:  # not one pass from the end, since a TensorFlow loop has edges that lead back
            if (node := pending.pop()) not in needed:
                needed.add(node)
                pending += [makers[value] for value in node.reads() if value in makers]
        return [node for node in self.nodes if node in needed]

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for region in node.op.regions:
                yield from region.walk()


@dataclass(eq=False)
class SourceGraph:
    """A region with what its author declared. `tensors` names its top-level values."""

    region: Region
    tensors: dict[str, Value]
    declared: dict[Value, TensorInfo]
    parameters: dict[str, bool] = field(default_factory=dict)
    """By the name of a value, whether it was a trainable parameter, where the file tells."""


class VariableState:
    """`value` is replaced, never changed in place. A run that may replace it holds `lock` throughout."""

    def __init__(self, initial: Array) -> None:
        self.initial = self.value = initial
        self.lock = threading.Lock()

    def __reduce__(self) -> Any:
        return VariableState, (self.initial,), {"value": self.value}


def format_region(region: Region) -> str:
    return "\n".join(_lines(region, {}, ""))


def _lines(region: Region, names: dict[Value, str], indent: str) -> list[str]:
    def name(value: Value) -> str:
        return names.setdefault(value, f"%{len(names)}")

    def declare(value: Value) -> str:
        return f"{name(value)}: {value.type}" if value.is_typed else name(value)

    lines = [f"{indent}({', '.join(map(declare, region.inputs))}) {{"]
    lines += [f"{indent}  check {check.condition}" for check in region.checks]
    for node in region.nodes:
        outputs, inputs = ", ".join(map(declare, node.outputs)), ", ".join(map(name, node.inputs))
        lines.append(f"{indent}  {outputs} = {node.op!r} {inputs}  # {node.origin.name}")
        for inner in node.op.regions:
            lines += _lines(inner, names, indent + "  ")
    return [*lines, f"{indent}}} -> {', '.join(map(name, region.outputs))}"]
