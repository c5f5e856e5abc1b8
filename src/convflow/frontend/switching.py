"""TensorFlow's Switch and Merge, and control dependencies."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from convflow.errors import InputError
from convflow.frontend.calls import as_output, scope_for
from convflow.frontend.extents import operators
from convflow.frontend.graph import Scope, current_scope
from convflow.frontend.operands import Converted, Tensor, common, common_type, is_weak, tensor
from convflow.frontend.outputs import Operation, Output, Symbolic
from convflow.ir.dtypes import BOOL, INT32, Array, DType
from convflow.ops import dataflow


def require_predicate(pred: Array | Output, user: str) -> None:
    if pred.dtype != BOOL or pred.ndim:
        found = pred._info.describe() if isinstance(pred, Output) else f"{pred.dtype} {list(pred.shape)}"
        raise InputError(
            f"the predicate of {user} must be a scalar of type bool, but is {found}; compare, reduce or squeeze it"
        )


def predicate(pred: Tensor, scope: Scope, user: str) -> Output:
    found = as_output(pred, scope)
    require_predicate(found, user)
    return found


def operand_like(data: Tensor, dtype: DType) -> Any:
    """Python's numbers take the type if they are not of a higher kind. Everything else keeps its own."""
    operand = common(data, dtype.type(0))[0] if is_weak(data) else tensor(data)
    return operators().astype(*operand) if isinstance(operand, Converted) else operand


def output_like(data: Tensor, dtype: DType, scope: Scope) -> Output:
    with scope.new_sub_scope(""):
        return as_output(operand_like(data, dtype), scope)


def shared_type(items: Sequence[Any]) -> DType:
    """Of outputs and numbers of which a run yields one: the first output's, or else the numbers' own."""
    return next((item.dtype for item in items if isinstance(item, Output)), None) or common_type(*items)


class Switch:
    """Forwards `data` to `output_true` if `pred` holds, else to `output_false`. The other output is dead.

    Whatever depends on a dead tensor is dead too: it is not computed, and raises nothing.
    """

    _type, _op = "Switch", dataflow.Switch()

    def __init__(self, scope: Scope, data: Tensor, pred: Tensor) -> None:
        if not isinstance(scope, Scope):
            raise InputError(f"Switch takes a scope first, such as graph.root, not {type(scope).__name__}")
        inputs = [as_output(data, scope), predicate(pred, scope, f"a {self._type}")]
        with scope:
            origin = scope._origin(self._type, None)
            self.operation: Operation = scope.graph._add_node(origin, self._op, inputs, [inputs[0].dtype] * 2)

    @property
    def output_false(self) -> Output:
        return self.operation.outputs[0]

    @property
    def output_true(self) -> Output:
        return self.operation.outputs[1]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.operation.outputs)

    def __len__(self) -> int:
        return 2

    def __getitem__(self, port: int) -> Any:
        return self.operation.outputs[port]

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise InputError(f"the Switch {self.operation.name!r} has two outputs; use output_false or output_true")

    def __repr__(self) -> str:
        return f"<Switch {self.operation.name!r}>"


def named_scope(name: str | None, *items: Any) -> Scope:
    scope = scope_for(*items)
    return scope if name is None else scope.with_op_name(name)


def switch(data: Tensor, pred: Tensor, *, name: str | None = None) -> Switch:
    """A `Switch` in the current scope. It unpacks to `output_false, output_true`."""
    return Switch(named_scope(name, data, pred), data, pred)


class Merged(NamedTuple):
    output: Output
    value_index: Output


def merge(inputs: Sequence[Tensor], *, name: str | None = None) -> Merged:
    """The first of the inputs that is alive, and its position. Both are dead if all the inputs are."""
    items = list(inputs) if isinstance(inputs, Iterable) and not isinstance(inputs, Symbolic) else []
    if not items:
        raise InputError(f"cf.merge takes a list of one or more tensors, not {inputs!r}")
    scope = scope_for(*items)
    items = [item if is_weak(item) else as_output(item, scope) for item in items]
    dtype = shared_type(items)
    outputs = [output_like(item, dtype, scope) for item in items]
    origin = scope._origin("Merge", name)
    if any(output.dtype != dtype for output in outputs):
        found = ", ".join(str(output.dtype) for output in outputs)
        raise InputError(f"{origin}: the inputs' types should be the same, but are {found}; cast them to one type")
    merged = Merged(*scope.graph._add_node(origin, dataflow.Merge(), outputs, [dtype, INT32]).outputs)
    scope.graph._shadow.declare(merged.value_index._value, INT32, [])
    return merged


def control_dependencies(dependencies: Iterable[Any] | None) -> Scope:
    """Operations made inside `with cf.control_dependencies([...]):` run after these, and are dead if one is.

    An output stands for its operation, so a Switch counts as alive whichever way it went. None drops the
    dependencies of the enclosing blocks.
    """
    if dependencies is None:
        return replace(current_scope(), _controls=())
    if isinstance(dependencies, Symbolic) or not isinstance(dependencies, Iterable):
        raise InputError(f"cf.control_dependencies takes a list, not {type(dependencies).__name__}")
    outputs = [*map(_first_output, dependencies)]
    scope = scope_for(*outputs)
    for output in outputs:
        scope.graph._require_visible(output, "control_dependencies")
    return replace(scope, _controls=(*scope._controls, *outputs))


def _first_output(item: Any) -> Output:
    if isinstance(item, Symbolic) and isinstance(output := item._as_output(), Output):
        return output
    operation = item.operation if isinstance(item, Switch) else item
    if not isinstance(operation, Operation):
        raise InputError(f"a control dependency must be an operation or an output, not {type(item).__name__}")
    return operation.outputs[0]
