"""A SavedModel's signatures: the tensors that it is meant to be fed and asked for, under keys of their own."""

from collections.abc import Mapping

from convflow.errors import InputError, ModelError, UnsupportedError
from convflow.formats.tensorflow.messages import Message
from convflow.formats.tensorflow.records import Model, NodeDef, Port, Signature
from convflow.formats.tensorflow.tensors import dtype_of, shape_of

_DEFAULT = "serving_default"


def signature_names(protos: Mapping[str, Message]) -> list[str]:
    return sorted(name for name in protos if not name.startswith("__saved_model_"))


def apply_signature(model: Model, protos: Mapping[str, Message], name: str | None) -> None:
    names = signature_names(protos)
    if name is None and not names:
        if any(node.name == "saver_filename" for node in model.nodes):
            raise ModelError(
                "it was saved by TensorFlow 2 without a signature, so only Python objects say how to call it; "
                "save it again with model.export(folder), or tf.saved_model.save(model, folder, signatures=function)"
            )
        return
    chosen = name if name is not None else names[0] if len(names) == 1 else _DEFAULT
    if chosen not in names:
        choices = f"choose one of {', '.join(map(repr, names))}" if names else "it has none, so leave that out"
        raise InputError(f"the model has no signature {chosen!r}; {choices}")
    proto, nodes = protos[chosen], {node.name: node for node in model.nodes}

    def port(key: str, info: Message) -> Port:
        if not info.name:
            raise UnsupportedError(f"{key!r} of the signature {chosen!r} is sparse or ragged; choose another signature")
        if (found := Port.named(info.name)).node not in nodes:
            raise ModelError(f"the signature {chosen!r} uses {info.name!r}, but no node has that name")
        return found

    inputs, outputs = ({key: port(key, side[key]) for key in sorted(side)} for side in (proto.inputs, proto.outputs))
    model.signature = Signature(inputs, outputs)
    for key in inputs:
        if not nodes[inputs[key].node].op.startswith("Placeholder"):
            _cut(model, nodes, inputs[key], proto.inputs[key])


def _cut(model: Model, nodes: dict[str, NodeDef], port: Port, info: Message) -> None:
    """A signature may feed an inner tensor, often the one after the parsing of a request."""
    assert model.signature
    shape = shape_of(info.tensor_shape) if info.HasField("tensor_shape") else None
    attributes = {"dtype": dtype_of(info.dtype) if info.dtype else None, "shape": shape}
    users = [*(node.inputs for node in model.nodes), model.signature.inputs.values(), model.signature.outputs.values()]
    if all(used.port == 0 for ports in users for used in ports if used.node == port.node):
        node = nodes[port.node]
        node.op, node.inputs, node.controls, node.attributes = "Placeholder", [], [], attributes
        return
    fed = Port(f"{port.node} (output {port.port})")  # no name that TensorFlow allows has a space
    model.nodes.append(nodes.setdefault(fed.node, NodeDef(fed.node, "Placeholder", attributes=attributes)))
    for node in model.nodes:
        node.inputs = [fed if used == port else used for used in node.inputs]
    for side in (model.signature.inputs, model.signature.outputs):
        side.update({key: fed for key, used in side.items() if used == port})
