"""`cf.save`."""

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from convflow.errors import InputError, UnsupportedError
from convflow.frontend.graph import Graph
from convflow.frontend.program import Tensors, tensor_names
from convflow.ir.graph import Region
from convflow.ir.variants import Fact, FactsNeeded

if TYPE_CHECKING:
    import onnx

    from convflow.transforms.specialize import Cut


def save(graph: Graph, path: str | os.PathLike[str], outputs: Tensors | None = None) -> None:
    """Write what `outputs` need (by default the graph's own) as an ONNX file. It replaces `path` once it is whole."""
    if not isinstance(graph, Graph):
        raise InputError(f"cf.save takes a Graph, not {type(graph).__name__}; pass the graph and then the path")
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be the name of a file, not {type(path).__name__}")
    names = tensor_names(outputs, graph, "outputs")
    if names == []:
        raise InputError("outputs is empty; name at least one tensor, or leave it out")
    names = names or list(dict.fromkeys(value.name for value in graph._source.region.outputs))
    from convflow.formats.onnx.writing.protos import write_model

    model = _translated(graph, names) if graph._onnx_file is None else _excerpt(graph, names)
    try:
        write_model(model, Path(path))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {path}: {getattr(error, 'strerror', error)}; choose another path") from None


def _specialized(graph: Graph, names: list[str]) -> tuple["Cut", Region]:
    from convflow.transforms.specialize import Cut

    cut = Cut(graph._source, {}, [*map(graph._tensor, names)])
    try:
        return cut, cut.specialize({}, makes_variants=False)
    except FactsNeeded as needed:
        raise UnsupportedError(f"this graph cannot be saved: {'; '.join(map(_remedy, needed.facts))}") from None


def _remedy(fact: Fact) -> str:
    if fact.kind == "value":
        return f"its ranks or operators depend on the value of {fact.input!r}, so make that a constant"
    if fact.kind == "size":
        return f"its operators depend on the size of axis {fact.axis} of {fact.input!r}, so declare that as a number"
    return f"an ONNX input has one type and rank, so declare those of {fact.input!r}"


def _translated(graph: Graph, names: list[str]) -> "onnx.ModelProto":
    from convflow.formats.onnx.writing.regions import model_of
    from convflow.frontend.pipeline import lock

    with lock:
        cut, region = _specialized(graph, names)
        if cut.written:
            warnings.warn(
                "ONNX keeps no state, so every run of the saved model starts from the variables' present values",
                stacklevel=3,
            )
        variables = zip(region.inputs[len(cut.inputs) :], cut.variables.values(), strict=True)
        return model_of(region, cut.inputs, names, {value: state.value for value, state in variables})


def _excerpt(graph: Graph, names: list[str]) -> "onnx.ModelProto":
    from convflow.formats.onnx.writing.excerpt import excerpt

    def describe(name: str) -> "onnx.ValueInfoProto | None":
        from convflow.formats.onnx.writing.regions import output_info
        from convflow.frontend.pipeline import lock

        with lock:
            try:
                _, region = _specialized(graph, [name])
                return None if region.outputs[0].dtype.names else output_info(name, region.outputs[0], region)
            except UnsupportedError:
                return None

    assert graph._onnx_file is not None
    return excerpt(*graph._onnx_file(), [graph._tensor(name).name for name in names], describe)
