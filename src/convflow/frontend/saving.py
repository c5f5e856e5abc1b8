"""`cf.save`."""

import itertools
import os
import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from convflow.errors import Error, InputError, UnsupportedError
from convflow.frontend.feeds import feed
from convflow.frontend.graph import Graph
from convflow.frontend.naming import Tensors, output_names
from convflow.frontend.paths import checked_path, writing_to
from convflow.frontend.program import compile
from convflow.ir.dtypes import BOOL, FLOAT32, STRING, Array
from convflow.ir.graph import Region, TensorInfo, Value
from convflow.ir.variants import Fact, Facts, FactsNeeded

if TYPE_CHECKING:
    import onnx

    from convflow.transforms.specialize import Cut

_LIKELY_RANKS = (0, 2, 3, 4, 1, 5)  # a setting, or else a batch of something
_MAX_TRIALS = 64
_MAX_CANDIDATES = 1 << 16  # combinations of ranks, of which the likeliest are tried


def save(graph: Graph, path: str | os.PathLike[str], outputs: Tensors | None = None) -> None:
    """Write what `outputs` need (by default the graph's own) as an ONNX file. It replaces `path` once it is whole."""
    if not isinstance(graph, Graph):
        raise InputError(f"cf.save takes a Graph, not {type(graph).__name__}; pass the graph and then the path")
    save_cut(graph, checked_path(path, "pass the graph and then the path"), output_names(outputs, graph))


def save_cut(
    graph: Graph,
    path: Path,
    outputs: list[str] | None,
    inputs: Sequence[str] | None = None,
    declared: Sequence[TensorInfo] = (),
    pinned: Mapping[str, Array] | None = None,
) -> None:
    """`declared` replaces what the graph says of some inputs, and those that are `pinned` become constants."""
    from convflow.formats.onnx.writing.protos import write_model

    names = outputs or list(dict.fromkeys(value.name for value in graph._source.region.outputs))
    model = None if graph._onnx_file is None or inputs or declared else _pruned_file(graph, names)
    if model is None:
        model = _with_defaults(graph, names, inputs or [], declared, pinned or {})
    with writing_to(path):
        write_model(model, path)


def _cut(graph: Graph, outputs: list[str], inputs: Sequence[str] | None = None) -> "Cut":
    from convflow.transforms.specialize import Cut

    return Cut(graph._source, graph._feeds(inputs), [*map(graph._tensor, outputs)])


def _specialized(cut: "Cut", facts: Facts, from_file: bool = False) -> Region:
    try:
        return cut.specialize(facts, makes_variants=False)
    except FactsNeeded as needed:
        remedies = "; ".join(map(_remedy, needed.facts))
        options = " (`convflow convert` takes --shape and --set)" * from_file
        raise UnsupportedError(f"this graph cannot be saved: {remedies}{options}") from None


def _remedy(fact: Fact) -> str:
    if fact.kind == "value":
        return f"its ranks or operators depend on the value of {fact.input!r}, so make that a constant"
    if fact.kind == "size":
        return f"its operators depend on the size of axis {fact.axis} of {fact.input!r}, so declare that as a number"
    return f"an ONNX input has one type and rank, so declare those of {fact.input!r}"


def _with_ranks_found(cut: "Cut", facts: Facts) -> Region:
    """TensorFlow's placeholders often have no rank, which ONNX's inputs need. Each gets the first that fits."""
    given, failures = cut.inputs, Counter[tuple[type[Error], str]]()
    unranked = [info.name for info in given if info.shape is None and not info.container]
    trials = itertools.islice(itertools.product(range(len(_LIKELY_RANKS)), repeat=len(unranked)), _MAX_CANDIDATES)
    for trial in sorted(trials, key=sum)[:_MAX_TRIALS]:
        ranks = {name: _LIKELY_RANKS[place] for name, place in zip(unranked, trial, strict=True)}
        cut.inputs = [_completed(info, ranks.get(info.name)) for info in given]
        try:
            region = _specialized(cut, facts, from_file=True)
        except Error as error:
            failures[type(error), str(error)] += 1
            continue
        for before, after in zip(given, cut.inputs, strict=True):
            if before.shape is None or before.dtype is None:
                dtype = "string" if after.dtype == STRING else after.dtype
                warnings.warn(
                    f"the model leaves the type or rank of {after.name!r} open, so it is saved as {dtype} of "
                    f"rank {len(after.shape or ())}; `convflow convert` takes another from --shape or -i",
                    stacklevel=6,
                )
        return region
    if len(failures) > 1:
        reason = next((text for kind, text in failures if kind is UnsupportedError), failures.most_common(1)[0][0][1])
        names = ", ".join(map(repr, unranked))
        raise UnsupportedError(f"no rank was found for {names}; give --shape to `convflow convert` ({reason})")
    kind, message = next(iter(failures))
    raise kind(message)


def _completed(info: TensorInfo, rank: int | None) -> TensorInfo:
    """Open sizes get the names by which the outputs' sizes refer to them."""
    sizes = info.shape if rank is None else ("?",) * rank
    stem = re.sub(r"\W", "_", info.name.removesuffix(":0"))
    shape = sizes and tuple(f"{stem}_{axis}" if size == "?" else size for axis, size in enumerate(sizes))
    return replace(info, dtype=FLOAT32 if info.dtype is None else info.dtype, shape=shape)


def _with_defaults(
    graph: Graph, names: list[str], inputs: Sequence[str], declared: Sequence[TensorInfo], pinned: Mapping[str, Array]
) -> "onnx.ModelProto":
    """An input that has a default gets an initializer. Flags do not, since their other side is mostly for training."""
    from onnx import numpy_helper

    from convflow.frontend.inspection import Excerpt

    optional = Excerpt(graph, list(inputs), names).optional_inputs if graph._digest else []
    defaults: dict[str, Array] = {}
    for info in optional:
        with suppress(Error):  # one that depends on other inputs cannot be an initializer
            if info.dtype != BOOL:
                defaults |= compile(graph, [info.name]).run({})
    if not defaults:
        return _translated(graph, names, inputs, declared, pinned)
    unranked = (info for info in optional if info.name in defaults and info.shape is None)
    ranked = [_completed(info, defaults[info.name].ndim) for info in unranked]
    try:
        model = _translated(graph, names, [*inputs, *defaults], [*ranked, *declared], pinned)
    except Error as error:
        model = _translated(graph, names, inputs, declared, pinned)
        warnings.warn(f"the defaults of {', '.join(defaults)} are saved as constants ({error})", stacklevel=4)
        return model
    kept = (entry.name for entry in model.graph.input if entry.name in defaults)
    model.graph.initializer.extend(numpy_helper.from_array(defaults[name], name) for name in kept)
    return model


def _translated(
    graph: Graph,
    names: list[str],
    inputs: Sequence[str] | None,
    declared: Sequence[TensorInfo],
    pinned: Mapping[str, Array],
) -> "onnx.ModelProto":
    """The graph's typed primitives as ONNX's operators, with variables and `pinned` inputs as constants."""
    from convflow.formats.onnx.writing.regions import model_of
    from convflow.frontend.pipeline import lock

    with lock:
        cut = _cut(graph, names, inputs)
        arrays = {info.name: feed(pinned[info.name], info) for info in cut.inputs if info.name in pinned}
        known = {info.name: info for info in declared}
        known |= {name: TensorInfo(name, array.dtype, array.shape) for name, array in arrays.items()}
        cut.inputs = [known.get(info.name, info) for info in cut.inputs]
        fixed = [Fact("value", name) for name, array in arrays.items() if array.dtype != STRING]
        facts = {fact: fact.read(arrays[fact.input]) for fact in fixed}
        region = _specialized(cut, facts) if graph._digest is None else _with_ranks_found(cut, facts)
        if cut.written:
            warnings.warn(
                "ONNX keeps no state, so every run of the saved model starts from the variables' present values",
                stacklevel=5,
            )
        fed = dict(zip(region.inputs, cut.inputs, strict=False))
        variables = zip(region.inputs[len(fed) :], cut.variables.values(), strict=True)
        frozen = {value: state.value for value, state in variables}
        frozen |= {value: arrays[info.name] for value, info in fed.items() if info.name in arrays}
        region.inputs = [value for value in fed if value not in frozen]
        return model_of(region, [_narrowed(fed[value], value) for value in region.inputs], names, frozen)


def _narrowed(info: TensorInfo, value: Value) -> TensorInfo:
    """With the sizes that the operators turned out to require."""
    pairs = zip(value.shape, info.shape or (), strict=False)
    return replace(info, shape=tuple(found if isinstance(found, int) else size for found, size in pairs))


def _pruned_file(graph: Graph, names: list[str]) -> "onnx.ModelProto | None":
    """A loaded ONNX model's own nodes, without those that these outputs do not need."""
    from convflow.formats.onnx.writing.excerpt import excerpt

    def describe(name: str) -> "onnx.ValueInfoProto | None":
        from convflow.formats.onnx.writing.regions import output_info
        from convflow.frontend.pipeline import lock

        with lock:
            try:
                region = _specialized(_cut(graph, [name]), {})
                return None if region.outputs[0].dtype.names else output_info(name, region.outputs[0], region)
            except UnsupportedError:
                return None

    assert graph._onnx_file is not None
    return excerpt(*graph._onnx_file(), [graph._tensor(name).name for name in names], describe, graph._replaced)
