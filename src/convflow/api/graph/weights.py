"""Finding the weights of a source graph, and copying the graph with others in their places."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from convflow.api.feeds import feed_as
from convflow.api.graph.model import Constant, GraphModel
from convflow.api.graph.weight_uses import Uses
from convflow.digests import digest_of_array
from convflow.errors import Error, InputError, did_you_mean
from convflow.importers.onnx.registry import OnnxNode
from convflow.importers.settings import reads_only_shapes, settings
from convflow.ir.dtypes import Array, is_float
from convflow.ir.graph import Node, Op, Region, SourceGraph, TensorInfo, Value, VariableState
from convflow.ops.control.dataflow import Merge, Pass, StoredVariable, Structured, Update, VariableOp
from convflow.ops.core.builder import Builder
from convflow.runtime import cache

Place = tuple[str, ...]
"""An output and an attribute of each ONNX node around one of a tensor's readers, then the tensor's name."""
_STATISTIC = re.compile(r"(^|[./])(running_(mean|var)|moving_(mean|variance))($|[/:#])")
_LAYER = re.compile("Conv|MatMul|BiasAdd|Gather")


@dataclass(frozen=True)
class Weight:
    """`value` is a constant of the source graph, or the output of a node that only yields one.

    One that is no parameter, such as a stored variance, can be replaced by name but is not offered for training.
    """

    value: Value
    place: Place
    held: Array | VariableState
    is_parameter: bool = True

    @property
    def array(self) -> Array:
        return self.held.value if isinstance(self.held, VariableState) else self.held

    def info(self, name: str) -> TensorInfo:
        return TensorInfo(name, self.array.dtype, self.array.shape)


def weights_of(model: GraphModel) -> dict[str, Weight]:
    if model.weights is None:
        model.weights = _find_weights(model.source, is_onnx=model.onnx_file is not None)
    return model.weights


def with_weights(model: GraphModel, weights: Mapping[str, Any]) -> GraphModel:
    known = weights_of(model)
    given = sorted(by_weight_name(weights, known).items())
    arrays = {name: np.array(feed_as("weight", data, known[name].info(name))) for name, data in given}
    source = _with_arrays(model.source, {known[name].value: array for name, array in arrays.items()})
    digests = [(name, digest_of_array(array)) for name, array in arrays.items() if model.digest]
    copy = GraphModel(model.digest and cache.key_of(model.digest, digests), source)
    copy.onnx_file, copy.changed = model.onnx_file, model.changed | arrays
    copy.replaced = model.replaced | {known[name].place: array for name, array in arrays.items()}
    return copy


def by_weight_name(weights: Any, known: Mapping[str, Weight]) -> dict[str, Any]:
    """Under the graph's own names for them."""
    if not isinstance(weights, Mapping):
        raise InputError(f"weights must be a dict from name to array, like graph.weights, not {type(weights).__name__}")
    found = {}
    for key, data in weights.items():
        name = key if key in known else str(key).removesuffix(":0")
        if name not in known:
            hint = did_you_mean(name, known, "graph.weights lists them")
            raise InputError(f"the graph has no weight named {key!r}; {hint}")
        if name in found:
            raise InputError(f"the weight {name!r} is given twice, under two of its names; drop one")
        found[name] = data
    return found


def _find_weights(source: SourceGraph, is_onnx: bool) -> dict[str, Weight]:
    """The float constants and variables that the outputs need, but for settings, literals and state."""
    located = list(_needed(source.region, ()))
    nodes = [node for node, _ in located]
    makers = {value: node for node in nodes for value in node.outputs}
    fixed, configuring = _state(nodes, makers) | _reread(nodes), _settings(nodes, makers)
    seen_from: dict[Value, Place] = {}
    for node, around in located:
        seen_from.update(dict.fromkeys(node.inputs, around))
        for body, inside in _bodies(node, around):
            seen_from.update(dict.fromkeys(body.outputs, inside))
    seen_from.update(dict.fromkeys(source.region.outputs, ()))
    weights: dict[str, Weight] = {}
    stored: dict[Value, Array] = {}
    for value, around in seen_from.items():
        maker = makers.get(value)
        if value in fixed or not value.name or (held := _held(maker) if maker else value.constant) is None:
            continue
        weight = Weight(
            value, (value.name,) if source.tensors.get(value.name) is value else (*around, value.name), held
        )
        name = stem = value.name if is_onnx else value.name.removesuffix(":0")
        if not is_float(weight.array.dtype) or not weight.array.size:
            continue
        stored[value] = weight.array
        is_setting = value in configuring and (weight.array.ndim < 2 or weight.array.size == 1)
        is_variable = maker is not None and isinstance(maker.op, VariableOp | StoredVariable)
        if not is_variable and (is_setting or (not weight.array.ndim and _is_literal(name, maker, source, is_onnx))):
            continue
        count = 1
        while name in weights or (is_onnx and source.tensors.get(name, value) is not value):
            count += 1  # ONNX's subgraphs may each use a name for a tensor of their own
            name = f"{stem}#{count}"
        weights[name] = weight
    others = _no_parameters(weights, source, Uses(nodes, makers, stored))
    if not is_onnx:
        others |= _never_variables(weights, source, nodes)
    return {name: replace(weight, is_parameter=name not in others) for name, weight in weights.items()}


def _no_parameters(weights: Mapping[str, Weight], source: SourceGraph, uses: Uses) -> set[str]:
    """The file's word counts, unless an exporter has merged a parameter with statistics that happen to equal it."""
    operands, in_formulas = uses.fixed_operands(), uses.fixed_in_formulas()

    def is_parameter(name: str, weight: Weight) -> bool:
        if weight.value in operands:
            return False
        if (declared := source.parameters.get(weight.value.name)) is not None:
            return declared
        is_mask = bool((weight.array == -np.inf).any())
        return not (weight.value in in_formulas or _STATISTIC.search(name) or is_mask)

    return {name for name, weight in weights.items() if not is_parameter(name, weight)}


def _never_variables(weights: Mapping[str, Weight], source: SourceGraph, nodes: list[Node]) -> set[str]:
    """The plain constants of a graph whose variables were frozen, but for those that tools fold layers' weights to."""
    frozen = {name for name in weights if _was_variable(name, source)}
    if not frozen or source.parameters or any(isinstance(node.op, VariableOp) for node in nodes):
        return set()
    in_layers = {value for node in nodes if _LAYER.search(node.origin.op_type) for value in node.inputs}
    plain = {name: weight.value for name, weight in weights.items() if not isinstance(weight.value.op, StoredVariable)}
    return {name for name, value in plain.items() if name not in frozen and value not in in_layers}


def _bodies(node: Node, around: Place) -> Iterator[tuple[Region, Place]]:
    if not isinstance(node.op, OnnxNode):
        return ((body, around) for body in node.op.regions)
    attributes = node.op.attributes.items()
    return ((body, (*around, node.outputs[0].name, key)) for key, body in attributes if isinstance(body, Region))


def _needed(region: Region, around: Place) -> Iterator[tuple[Node, Place]]:
    """Each node after those inside it."""
    for node in region.needed_for(region.outputs):
        for body in _bodies(node, around):
            yield from _needed(*body)
        yield node, around


def _held(node: Node) -> Array | VariableState | None:
    op = node.op
    if isinstance(op, VariableOp | Constant):
        return op.state if isinstance(op, VariableOp) else op.array
    if isinstance(op, Pass) and node.origin.op_type == "Const":  # one of TensorFlow's that waits for another node
        return node.inputs[0].constant
    if isinstance(op, StoredVariable) or (isinstance(op, OnnxNode) and (op.domain, op.op_type) == ("", "Constant")):
        try:
            with Builder().region():
                return op.expand()[0].constant
        except Error:  # it may be fed or cut away; if not, compiling says what is wrong
            return None
    return None


def _is_literal(name: str, maker: Node | None, source: SourceGraph, is_onnx: bool) -> bool:
    """Whether a scalar is a number in a formula, such as an epsilon. One that was declared as a parameter is not."""
    if is_onnx:
        return maker is not None
    if source.parameters.get(name):
        return False
    if maker and isinstance(maker.op, Constant):
        return bool(re.fullmatch(r"Const(_\d+)?", name.rpartition("/")[2]))
    return not _was_variable(name, source)


def _was_variable(name: str, source: SourceGraph) -> bool:
    """Freezing leaves a variable's reader in place."""
    return f"{name}/read" in source.tensors or bool(re.search(r"ReadVariableOp(_\d+)?/resource$|/read/", name))


def _settings(nodes: list[Node], makers: Mapping[Value, Node]) -> set[Value]:
    """All that goes into a setting which follows from constants and shapes alone."""
    varying: set[Value] = set()

    def varies(value: Value) -> bool:
        return value in varying or (value.known is None and value not in makers)

    for node in nodes:
        depends = isinstance(node.op, Merge) or node.op.regions or any(map(varies, node.inputs))
        if depends and not reads_only_shapes(node):
            varying.update(node.outputs)
    pending = [value for node in nodes for value in settings(node) if not varies(value)]
    found: set[Value] = set()
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            if (maker := makers.get(value)) and not reads_only_shapes(maker):
                pending += maker.inputs
    return found


def _reread(nodes: list[Node]) -> set[Value]:
    """What the bodies of operators such as SequenceMap use. Expanding one reads those from the file again."""
    bodies = [
        body for node in nodes if isinstance(node.op, OnnxNode) and node.op.definition for body in node.op.regions
    ]
    return {value for body in bodies for value in (*body.outputs, *(x for node in body.walk() for x in node.reads()))}


def _state(nodes: list[Node], makers: Mapping[Value, Node]) -> set[Value]:
    """The variables of a file that a run assigns to."""
    pending, found = [node.inputs[0] for node in nodes if isinstance(node.op, Update)], set()
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            if maker := makers.get(value):
                pending += maker.inputs if isinstance(maker.op, Merge) else maker.inputs[:1]
    return {value for value in found if value in makers and isinstance(makers[value].op, StoredVariable)}


def _with_arrays(source: SourceGraph, arrays: Mapping[Value, Array]) -> SourceGraph:
    """A copy in which those weights hold other arrays. It shares all other values."""
    constants = {old: Value.of(array, name=old.name) for old, array in arrays.items() if old.known is not None}
    makers: dict[Value, tuple[Op, tuple[Value, ...]]] = {}
    for node in source.region.walk():
        if node.outputs and (array := arrays.get(node.outputs[0])) is not None:
            makers[node.outputs[0]] = _holding(node, array)
    return SourceGraph(
        _copied(source.region, constants, makers),
        {name: constants.get(value, value) for name, value in source.tensors.items()},
        {constants.get(value, value): info for value, info in source.declared.items()},
        source.parameters,
    )


def _holding(node: Node, array: Array) -> tuple[Op, tuple[Value, ...]]:
    """The operator and operands of a node of the same kind that yields `array`."""
    match node.op:
        case VariableOp():
            return VariableOp(VariableState(array)), ()
        case StoredVariable():
            return StoredVariable(lambda: array), ()
        case Constant():
            return Constant(array), ()
        case OnnxNode():
            return replace(node.op, attributes={"value": array}), ()
    return node.op, (Value.of(array),)


def as_constants(source: SourceGraph, weights: Mapping[str, Weight]) -> tuple[SourceGraph, dict[str, Value]]:
    """A copy in which each weight is read from a constant, for which a builder can then take any value.

    A constant, unlike an input, may stand in any of TensorFlow's frames. A `cf.Variable` stays, since a subgraph makes
    an input of it anyway.
    """
    constants = {name: weight.value for name, weight in weights.items()}
    makers: dict[Value, tuple[Op, tuple[Value, ...]]] = {}
    for name, weight in weights.items():
        if weight.value.known is None and not isinstance(weight.held, VariableState):
            constants[name] = Value.of(weight.array)
            makers[weight.value] = Pass(), (constants[name],)
    return replace(source, region=_copied(source.region, {}, makers)), constants


def _copied(
    region: Region, values: Mapping[Value, Value], makers: Mapping[Value, tuple[Op, tuple[Value, ...]]]
) -> Region:
    nodes = []
    for node in region.nodes:
        op, inputs = makers.get(node.outputs[0], (node.op, node.inputs)) if node.outputs else (node.op, node.inputs)
        bodies = {body: _copied(body, values, makers) for body in op.regions}
        if isinstance(op, OnnxNode) and bodies:
            op = replace(
                op, attributes={k: bodies[x] if isinstance(x, Region) else x for k, x in op.attributes.items()}
            )
        elif isinstance(op, Structured):
            op = op.with_regions([*bodies.values()])
        inputs, controls = (tuple(values.get(x, x) for x in each) for each in (inputs, node.controls))
        nodes.append(replace(node, op=op, inputs=inputs, controls=controls))
    return replace(region, nodes=nodes, outputs=[values.get(value, value) for value in region.outputs])
