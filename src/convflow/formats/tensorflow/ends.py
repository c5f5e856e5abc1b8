"""A bare graph does not say what its outputs are. These are the likely ones."""

import graphlib
import re
from collections.abc import Collection, Sequence

from convflow.formats.tensorflow.records import NodeDef, Port

# What trains, logs or saves a network reads its tensors without making them any less its results.
_TRAINING_OPS = re.compile(r"(Resource)?(Sparse)?Apply\w+|\w*Summary(V2)?|Save\w*|Restore\w*|MergeV2Checkpoints")
_TRAINING_SCOPES = re.compile(r"(^|/)(gradients|gradient_tape|save|report_uninitialized_variables)(_\d+)?/")
_NO_RESULTS = re.compile(
    r"NoOp|ControlTrigger|Assert|Assign\w*|Variable(V2)?|VarHandleOp|Is\w+Initialized|VarIs\w+|Placeholder\w*|Const|"
    r"(Ref)?(Switch|Enter|NextIteration)|LoopCond|TensorArray(Close|Write|Scatter)?V\d|.*(Table|Queue|Iterator).*",
    re.DOTALL,
)
_ONE_RESULT = re.compile(r"(Ref)?Merge|FusedBatchNorm\w*")
_SIZES = ("Shape", "ShapeN", "Size", "Rank", "TensorArraySizeV3")
_DEPTH_STEPS = {"Enter": 1, "Switch": 1, "Merge": -1, "Exit": -2}


def likely_outputs(nodes: Sequence[NodeDef], available: Collection[Port]) -> list[Port]:
    """The nodes that nothing reads, but for leftovers wherever there is something better."""
    named = {node.name: node for node in nodes}
    onward = {
        node.name: [port.node for port in node.inputs if not named[port.node].op.endswith("NextIteration")]
        for node in nodes
    }
    training, fed, depth = set[str](), set[str](), dict[str, int]()
    try:
        order = [*graphlib.TopologicalSorter({n.name: onward[n.name] + n.controls for n in nodes}).static_order()]
    except graphlib.CycleError:
        order = list(named)
    for name in order:
        node, sources = named[name], onward[name]
        if _TRAINING_OPS.fullmatch(node.op) or _TRAINING_SCOPES.search(name) or not training.isdisjoint(sources):
            training.add(name)
        if node.op.startswith("Placeholder") or (node.op not in _SIZES and not fed.isdisjoint(sources)):
            fed.add(name)
        closes_loop = len(sources) < len(node.inputs)
        step = 0 if closes_loop else _DEPTH_STEPS.get(node.op.removeprefix("Ref"), 0)
        depth[name] = max(max((depth.get(other, 0) for other in (*sources, *node.controls)), default=0) + step, 0)
    users = [node for node in nodes if node.name not in training]
    read = {name for node in users for name in (*(port.node for port in node.inputs), *node.controls)}
    ports: dict[str, list[Port]] = {}
    for port in sorted(available):
        if port.node in named and (port.port == 0 or not _ONE_RESULT.fullmatch(named[port.node].op)):
            ports.setdefault(port.node, []).append(port)

    def merit(node: NodeDef) -> tuple[bool, ...]:
        is_result = node.name not in training and not _NO_RESULTS.fullmatch(node.op)
        is_last = node.name not in read
        return is_result, is_last, depth[node.name] == 0, node.name in fed, not node.op.endswith("Exit")

    merits = {node.name: merit(node) for node in nodes if node.name in ports}
    best = max(merits.values(), default=())
    return [port for name, found in merits.items() if found == best for port in ports[name]]
