"""Turns the kernels of a plan into launches on the GPU, emitting each form of kernel once."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any

from convflow.codegen.cuda.kernel import MAX_ARGUMENTS, MAX_COUNT, Launch
from convflow.codegen.cuda.maps import emit_map, emit_sizes
from convflow.codegen.cuda.products import emit_product
from convflow.codegen.cuda.reductions import emit_reductions, emit_scan
from convflow.codegen.cuda.scatters import emit_scatter
from convflow.codegen.cuda.sorting import emit_sort
from convflow.codegen.expressions import reductions_in, roots_of
from convflow.codegen.forms import Counterparts, Particulars, form_of
from convflow.codegen.loops.axes import with_simplest_axes
from convflow.errors import DeviceError
from convflow.ir import sizes
from convflow.ir.expressions import Buffer, loads, sizes_in
from convflow.ir.graph import Check, Origin
from convflow.ir.plan import Contract, Kernel, Loops, Sort, Step, Verify, WriteSizes
from convflow.ir.sizes import Dim


def emit_loops(kernel: Loops) -> list[Launch]:
    kernel = with_simplest_axes(kernel)
    if (half := len(kernel.stores) // 2) and _arguments_of(kernel) > MAX_ARGUMENTS:
        halves = kernel.stores[:half], kernel.stores[half:]
        return [launch for stores in halves for launch in emit_loops(replace(kernel, stores=stores))]
    reductions = reductions_in(kernel.inputs())
    if kernel.serial:
        return emit_scatter(kernel)
    if any(reduction.running for reduction in reductions):
        return emit_scan(kernel)
    return emit_reductions(kernel) if reductions or kernel.reduced else [emit_map(kernel)]


def _arguments_of(kernel: Loops) -> int:
    """At most. Stores never read each other's results, so too many for one launch can be shared among several."""
    roots = roots_of(kernel.stores)
    origins = {leaf.origin for leaf in loads(*roots)}
    partials = reductions_in(roots)
    return len(loads(*roots)) + len({*sizes_in(*roots)}) + len(origins) + len(partials) + 2 * len(kernel.shape) + 16


EMITTERS: dict[type[Kernel], Callable[[Any], list[Launch]]] = {
    Loops: emit_loops,
    Sort: emit_sort,
    Contract: emit_product,
}
"""An emitter may make buffers of its own, to pass results from one of its launches to the next."""


def lower_kernels(steps: list[Step]) -> None:
    """Replace every `Kernel` and `WriteSizes` by launches and their checks, but for kernels with a 0 in their shape."""
    _Lowering().run(steps)


class _Lowering:
    def __init__(self) -> None:
        self._emitted: dict[Hashable, tuple[list[Launch], Particulars]] = {}

    def run(self, steps: list[Step]) -> None:
        lowered: list[Step] = []
        checked: set[Dim] = set()
        for step in steps:
            for block in step.blocks():
                self.run(block)
            if isinstance(step, WriteSizes):
                lowered += [replace(launch, origins=[Origin("sizes", "Shape")]) for launch in emit_sizes(step)]
            elif isinstance(step, Kernel) and 0 not in step.shape:
                launches = self.launches(step)
                lowered += [*_checks(launches, checked), *launches]
            else:
                lowered.append(step)
                checked = checked if isinstance(step, Verify) else set()  # it may give a symbol a new value
        steps[:] = lowered

    def launches(self, kernel: Kernel) -> list[Launch]:
        form, particulars = form_of(kernel)
        # Unlike the CPU's emitters, these also look at how large a buffer is, and at where it lies.
        buffers = [buffer for buffer in particulars if isinstance(buffer, Buffer)]
        form = form, *((buffer.count, buffer.borrowed, buffer.address, buffer.data is None) for buffer in buffers)
        if form not in self._emitted:
            emit = next(emit for kind, emit in EMITTERS.items() if isinstance(kernel, kind))
            self._emitted[form] = emit(kernel), particulars
        launches, earlier = self._emitted[form]
        ours = Counterparts(earlier, particulars)
        return [
            replace(
                launch, arguments=ours.of(launch.arguments), written=ours.of(launch.written), origins=kernel.origins
            )
            for launch in launches
        ]


def _checks(launches: list[Launch], checked: set[Dim]) -> Iterator[Verify]:
    """That int32 can index everything."""
    for launch in launches:
        for count in (*(buffer.count for buffer in (*launch.reads(), *launch.writes())), *launch.counts):
            if count not in checked and (fits := sizes.at_least(MAX_COUNT, count)) != 1:
                checked.add(count)
                limit = f" elements, but a GPU kernel takes at most {MAX_COUNT}; split the input, or use device='cpu'"
                yield Verify(Check(fits, (f"{launch.origins[0]}: it works on ", count, limit), DeviceError))
