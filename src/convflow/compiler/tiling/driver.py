"""Compiles a graph's segments. A warm start never imports this."""

from collections.abc import Sequence

from convflow.backends.base import Backend
from convflow.compiler import pipeline
from convflow.compiler.precision import assign_precisions
from convflow.compiler.specialize import Subgraph
from convflow.compiler.tiling.segments import Segmenter, prepared
from convflow.compiler.tiling.tiles import paste_region
from convflow.ir.dtypes import DType, dtype_name, storage_dtype
from convflow.ir.guards import GuardValues
from convflow.ir.sizes import Dim, Symbol, symbols_of
from convflow.vm.bytecode import BytecodeWriter
from convflow.vm.segments import Formula, Segment, Segmented, SegmentTensor, pasted_axes


def _formula(results: Sequence[Dim], parameters: Sequence[Symbol]) -> Formula:
    bytecode, used = BytecodeWriter(), symbols_of(results)
    arguments = [(position, bytecode.symbol(symbol)) for position, symbol in enumerate(parameters) if symbol in used]
    registers = [*map(bytecode.size, results)]
    return Formula([*map(int, bytecode.registers)], [*map(int, bytecode.words)], arguments, [*map(int, registers)])


def compile_segments(subgraph: Subgraph, guards: GuardValues, backend: Backend, banded: bool) -> Segmented | None:
    with pipeline.lock:
        region = prepared(assign_precisions(subgraph.specialize(guards), backend.precision), banded)
        if region is None:
            return None
        segmenter = Segmenter(region)
        pieces = list(segmenter.pieces())
        numbers = {value: number for number, value in enumerate(segmenter.orders)}
        pastes: dict[tuple[DType, int, str | None], int] = {}
        segments = []
        for piece in pieces:
            inputs, outputs = ([numbers[value] for value in values] for values in (piece.inputs, piece.outputs))
            segment = Segment(str(piece.origin), inputs, outputs, piece.known, piece.tile is None, piece.binds)
            segments.append(segment)
            if tile := piece.tile:
                known, (result,) = segmenter.symbols[: piece.known], piece.outputs
                segment.axes, segment.reduced, segment.cut = tile.axes, tile.reduced, tile.cut
                segment.reads = [(tile.inputs.index(value), axes) for value, _, axes in tile.reads]
                segment.extents = _formula(tile.extents, known)
                ranges = [n for _, box, axes in tile.reads for a in axes for n in (box.starts[a], box.shape[a])]
                segment.reach = _formula(ranges, [*known, *tile.ranges])
                form = storage_dtype(result.dtype), len(pasted_axes(segmenter.orders[result], tile.axes))
                for combine in dict.fromkeys([None, tile.combine] if tile.axes else []):
                    segment.pastes.append(len(pieces) + pastes.setdefault((*form, combine), len(pastes)))
        # A tile runs in memory that was laid out beforehand.
        executables = [pipeline.compile_region(each.region, backend, may_branch=not each.tile) for each in pieces]
        executables += [pipeline.compile_region(paste_region(*form), backend) for form in pastes]
        objects = {name: code for executable in executables for name, code in executable.objects.items()}
        for executable in executables:
            executable.objects = objects
        tensors = [
            SegmentTensor(dtype_name(value.dtype), order, _formula(value.shape, segmenter.symbols))
            for value, order in segmenter.orders.items()
        ]
        results = [numbers[value] for value in segmenter.results]
        return Segmented(tensors, list(segmenter.sources.values()), segments, results, executables)
