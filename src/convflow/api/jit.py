"""`cf.jit`: a Python function run once on `Output`s, and the graph that it builds compiled."""

import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Sequence
from types import GeneratorType
from typing import Any

import numpy as np

from convflow.api.array.calls import LARGEST_SIZE, OperatorCall, constant, placeholder
from convflow.api.array.operands import tensor
from convflow.api.control.flow import control_dependencies, merge
from convflow.api.graph.graph import Graph, builder_of, current_scope, is_building, model_of, require_visible
from convflow.api.graph.model import Constant
from convflow.api.graph.outputs import Output, Symbolic, SymbolicInt, number_of, output_of, value_of
from convflow.api.graph.shape_inference import ShapeInference
from convflow.api.graph.traced_float import TracedFloat, exact_output
from convflow.api.program.options import check_arithmetic, check_options
from convflow.api.program.program import Program, compile
from convflow.api.trees import flatten, unflatten
from convflow.autodiff.backward import Differentiate
from convflow.backends.llvm.target import current_target
from convflow.digests import digest_of_array
from convflow.errors import InputError
from convflow.ir.dtypes import FLOAT64, INT64
from convflow.ir.graph import Op, Region
from convflow.ir.sizes import Symbol, symbols_of
from convflow.lru import LRU
from convflow.ops.control.dataflow import AssignOp, Structured, VariableOp

_MAX_TRACES = 64
_programs = LRU[Program](32)


def _op_key(op: Op) -> Hashable:
    if isinstance(op, Constant):
        return op.array.dtype, op.array.shape, digest_of_array(op.array)
    if isinstance(op, Structured):
        return type(op), *map(_region_key, op.bodies)
    if isinstance(op, Differentiate):
        return "gradients", len(op.watched), op.scalar
    if isinstance(op, VariableOp):
        return op.state
    return repr(op) if isinstance(op, OperatorCall) else op  # the text tells 0.0 from -0.0


def _region_key(region: Region) -> Hashable:
    """Python's graphs give each value a name of its own."""
    nodes = [
        (_op_key(node.op), node.origin, *(tuple(x.name for x in each) for each in (node.inputs, node.controls)))
        for node in region.nodes
    ]
    return tuple(x.name for x in region.inputs), tuple(nodes), tuple(x.name for x in region.outputs)


def compile_once(graph: Graph, outputs: Sequence[str]) -> Program:
    source = model_of(graph).source
    inputs = tuple(source.declared[value] for value in source.region.inputs)
    key = _region_key(source.region), inputs, tuple(outputs), current_target()
    return _programs.get(key) or _programs.add(key, compile(graph, outputs))


class _Trace:
    """A function's program, which serves every call whose arguments agree with what Python read while tracing.

    Each entry of `_assumed` is a leaf's index, an axis (None for a number's own value) and what was found there.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        structure: Any,
        leaves: list[Any],
        compiler: Callable[..., Program],
        narrows: bool = False,
    ) -> None:
        self._assumed: set[tuple[int, int | None, Any]] = set()
        self._feeds: dict[str, int] = {}
        with Graph() as graph:
            shapes = builder_of(graph).shapes
            shapes.tracing = True
            stand_ins = [self._stand_in(shapes, index, leaf) for index, leaf in enumerate(leaves)]
            args, kwargs = unflatten(structure, iter(stand_ins))
            results, self._structure = flatten(function(*args, **kwargs))
            self._results = [_fetch(result) for result in results]
            effects = _after_assignments(graph)
            if narrows:
                _pin_weights(graph, [stand_ins[index] for index in self._feeds.values()])
        shapes.examples.clear()  # whatever outlives the trace can no longer add to its assumptions
        shapes.tracing = False
        for index, stand_in in enumerate(stand_ins):
            if isinstance(stand_in, SymbolicInt) and isinstance(number := number_of(stand_in), int):
                self._assumed.add((index, None, _identity(number)))
            elif isinstance(stand_in, Output) and index in self._feeds.values():
                fixed = enumerate(stand_in.shape or ())
                self._assumed.update((index, axis, size) for axis, size in fixed if isinstance(size, int))
        outputs = [result for result, convert in self._results if convert] + effects
        self._program = compiler(graph, outputs) if outputs else None
        needed = {info.name for info in self._program.inputs} if self._program else set()
        self._feeds = {name: index for name, index in self._feeds.items() if name in needed}

    def _stand_in(self, shapes: ShapeInference, index: int, leaf: Any) -> Any:
        """What the function gets in place of a leaf of its arguments."""
        name = f"argument{index}"
        if isinstance(leaf, np.ndarray):
            output = placeholder(leaf.dtype, [f"{name}.{axis}" for axis in range(leaf.ndim)], name)
            shapes.set_example_shape(value_of(output), leaf.shape)
        elif _is_number(leaf):
            output = placeholder(INT64 if isinstance(leaf, int) else FLOAT64, [], name)
        else:
            return leaf
        self._feeds[output.name] = index
        if isinstance(leaf, int):
            return SymbolicInt(shapes, shapes.set_example_value(value_of(output), leaf), lambda: output)

        def read() -> float:
            self._assumed.add((index, None, _identity(leaf)))
            return float(leaf)

        return TracedFloat(output, read) if isinstance(leaf, float) else output

    def fits(self, leaves: Sequence[Any]) -> bool:
        return all(
            (_identity(leaves[index]) if axis is None else leaves[index].shape[axis]) == number
            for index, axis, number in self._assumed
        )

    def run(self, leaves: Sequence[Any]) -> Any:
        arrays = (
            self._program.run({name: leaves[index] for name, index in self._feeds.items()}) if self._program else {}
        )
        results, given = [], set()
        for result, convert in self._results:
            if convert:
                results.append(convert(arrays[result].copy() if result in given else arrays[result]))
                given.add(result)
            else:
                results.append(result.copy() if isinstance(result, np.ndarray) else result)
        return unflatten(self._structure, iter(results))


def _pin_weights(graph: Graph, arguments: Sequence[Any]) -> None:
    """Fix the shape of each matrix among the arguments that another tensor is multiplied by, as it is or transposed.

    A product whose weights have open sizes stays float32, since they could be a cache that grows with every call.
    """
    shapes = builder_of(graph).shapes

    def open_sizes(output: Output) -> frozenset[Symbol]:
        return frozenset(symbols_of(shapes.shape(value_of(output)) or ()))

    matrices = {open_sizes(x) for x in arguments if isinstance(x, Output) and x.ndim == 2}
    products = (operation.inputs for operation in graph.operations if operation.type == "MatMul")
    operands = [(open_sizes(x), open_sizes(w)) for x, w in products]
    shapes.pin(size for x, w in operands if w in matrices and not w <= x for size in w)


def _after_assignments(graph: Graph) -> list[str]:
    """A tensor to fetch so that every assignment runs, as it would in Python, whether or not a result needs it."""
    writers = [
        operation
        for operation in builder_of(graph).top_level_operations()
        if (node := value_of(operation.outputs[0]).producer)
        if any(isinstance(inner.op, AssignOp) for inner in Region(nodes=[node]).walk())
    ]
    if not writers:
        return []
    token = constant(True)
    with control_dependencies(writers):  # a Merge stays alive even where one of them is dead
        return [merge([token])[0].name]


def _identity(number: float) -> str:
    """Unlike the number, this equals itself for NaN, and tells -0.0 from 0.0."""
    return repr(number)


def _is_number(leaf: Any) -> bool:
    return type(leaf) is float or (type(leaf) is int and abs(leaf) < LARGEST_SIZE)


def _is_tensor(leaf: Any) -> bool:
    return (hasattr(leaf, "__array__") or hasattr(leaf, "__dlpack__")) and not isinstance(leaf, type | Symbolic)


def _fetch(result: Any) -> tuple[Any, Callable[[Any], Any] | None]:
    """A tensor's name and what makes a result of its array, or else a result that is the same for every call."""
    if isinstance(result, TracedFloat):
        return exact_output(result).name, float
    if isinstance(result, Symbolic | SymbolicInt):
        output = output_of(result)
        require_visible(current_scope().graph, output, "the traced function's result")
        return output.name, int if isinstance(result, SymbolicInt) else np.asarray
    holds_tensors = any(isinstance(item, Output | SymbolicInt) for item in getattr(result, "__dict__", {}).values())
    if holds_tensors or isinstance(result, GeneratorType):
        raise InputError(
            f"a traced function cannot return tensors in a {type(result).__name__}; use dicts, lists and tuples"
        )
    return result.copy() if isinstance(result, np.ndarray) else result, None


def _kind(leaves: list[Any], index: int) -> object:
    """What a trace takes for granted of a leaf. Other libraries' tensors are replaced by arrays."""
    leaf = leaves[index]
    if _is_number(leaf):
        return type(leaf)
    if _is_tensor(leaf):
        leaves[index] = array = tensor(leaf)
        return array.dtype, array.ndim
    try:
        hash(leaf)
    except TypeError:
        raise InputError(
            f"cf.jit cannot take a {type(leaf).__name__}: arguments are arrays, numbers, dicts, lists and tuples of "
            "them, and hashable constants"
        ) from None
    return type(leaf), leaf, "constant"


def _in_graph(leaves: list[Any]) -> bool:
    return is_building() or any(isinstance(leaf, Output | SymbolicInt) for leaf in leaves)


def retraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `jit`, but Python runs on every call, so what the function reads besides its arguments may change."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten((args, kwargs))
        if _in_graph(leaves):
            return function(*args, **kwargs)
        leaves = [tensor(leaf) if _is_tensor(leaf) else leaf for leaf in leaves]
        return _Trace(function, structure, leaves, compile_once).run(leaves)

    return call


def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Callable[..., Any]:
    """Compile a function of arrays, and of dicts, lists and tuples of them. `options` are those of `cf.compile`.

    It is traced once for each structure, type and rank of its arguments. Sizes and numbers stay open, unless the
    function's Python code reads them. Arrays that it does not get as arguments are constants.
    """
    if unknown := options.keys() - inspect.signature(check_options).parameters.keys():
        raise InputError(f"cf.jit has no option {unknown.pop()!r}; it takes cf.compile's, such as threads")
    precision = options.get("precision", "float32")
    check_arithmetic(precision, options.get("winograd", True))
    if function is None:
        return functools.partial(jit, **options)
    if not callable(function):
        raise InputError(f"cf.jit takes a function, not {type(function).__name__}")
    traces = LRU[list[_Trace]](_MAX_TRACES)
    lock = threading.RLock()

    def find(key: Hashable, leaves: list[Any]) -> _Trace | None:
        return next((trace for trace in traces.get(key) or () if trace.fits(leaves)), None)

    @functools.wraps(function)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten((args, kwargs))
        if _in_graph(leaves):
            return function(*args, **kwargs)
        key = (structure, *[_kind(leaves, index) for index in range(len(leaves))])
        if (trace := find(key, leaves)) is None:
            with lock:
                if (trace := find(key, leaves)) is None:
                    compiler = functools.partial(compile, **options)
                    trace = _Trace(function, structure, leaves, compiler, narrows=precision != "float32")
                    traces.add(key, [trace, *(traces.get(key) or ())][:_MAX_TRACES])
        return trace.run(leaves)

    return compiled
