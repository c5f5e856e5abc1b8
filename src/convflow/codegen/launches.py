"""Finds the emitter for a kernel on the CPU, and emits each form of kernel once."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from convflow.codegen.forms import Counterparts, Particulars, form_of
from convflow.codegen.kernel import Launch
from convflow.codegen.loops.emitter import emit_loops
from convflow.codegen.products.chain import emit_chain
from convflow.codegen.products.contraction import emit_contraction
from convflow.codegen.products.correlation import emit_correlation
from convflow.codegen.sorting import emit_sort
from convflow.ir.plan import Chain, Contract, Correlate, Kernel, Loops, Sort
from convflow.target import Target

EMITTERS: dict[type[Kernel], Callable[[Any, Target], Launch]] = {
    Loops: emit_loops,
    Contract: emit_contraction,
    Correlate: emit_correlation,
    Chain: emit_chain,
    Sort: emit_sort,
}


class Launches:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._emitted: dict[Hashable, tuple[Launch, Particulars]] = {}

    def of(self, kernel: Kernel) -> Launch:
        form, particulars = form_of(kernel)
        if form not in self._emitted:
            emit = next(emit for kind, emit in EMITTERS.items() if isinstance(kernel, kind))
            self._emitted[form] = emit(kernel, self._target), particulars
        launch, earlier = self._emitted[form]
        return replace(launch, arguments=Counterparts(earlier, particulars).of(launch.arguments))
