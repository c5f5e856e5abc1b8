"""The variants of a program that runs in one call, on whichever device and within whatever memory it was given."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from convflow.frontend.request import Request
from convflow.frontend.variant_table import Answers, Compiled, VariantTable
from convflow.ir.dtypes import Array
from convflow.ir.executable import Executable
from convflow.ir.graph import TensorInfo
from convflow.ir.variants import Facts, FactsNeeded
from convflow.runtime import cache
from convflow.runtime.runner import Runnable, Runner
from convflow.runtime.stateful import StatefulRunner

if TYPE_CHECKING:
    from convflow.ir.segments import Segmented


class Variants(VariantTable):
    def __init__(self, request: Request) -> None:
        super().__init__(request, "whole")

    def runner_for(self, arrays: Sequence[Array]) -> Runnable:
        return (self.root.runners or self.variant_for(arrays).runners)[0]

    def _compile(self, facts: Facts) -> Compiled:
        from convflow.frontend.pipeline import compile_cut

        try:
            executable, found = compile_cut(self.request.cut, facts, self.request.options.code)
        except FactsNeeded as needed:
            return Compiled(questions=needed.facts)
        return Compiled([*map(_with_declared_names, found, self._declared_outputs())], [executable])

    def _runners(self, executables: list[Executable], answers: Answers) -> list[Runnable]:
        (executable,), options = executables, self.request.options
        written = self.request.cut.written if self.variables else []
        runner: Runnable
        if options.gpu:
            from convflow.runtime.cuda.runner import GpuRunner

            runner = GpuRunner(executable, options.gpu, host_results=len(written))
        elif options.memory_limit is not None:
            from convflow.runtime.tiling.bounded import BoundedRunner

            segmented = partial(_segmented, self.request, answers)
            runner = BoundedRunner(executable, options.threads, options.memory_limit, segmented)
        else:
            runner = Runner(executable, options.threads)
        return [StatefulRunner(runner, self.variables, written) if self.variables else runner]


def _segmented(request: Request, answers: Answers, banded: bool) -> "Segmented | None":
    from convflow.runtime.tiling import entries

    def compiled() -> cache.Entry:
        from convflow.frontend.segmenting import compile_segments

        return entries.pack(compile_segments(request.cut, dict(answers), request.options.code, banded))

    return entries.unpack(*request.cached(compiled, "segments", answers, banded))


def _with_declared_names(found: TensorInfo, declared: TensorInfo) -> TensorInfo:
    """The model's own name for an open size says more than the expression for it."""
    if found.container and declared.container:
        return declared
    if found.shape is None or declared.shape is None or len(found.shape) != len(declared.shape):
        return found
    pairs = zip(found.shape, declared.shape, strict=True)
    return replace(
        found,
        shape=tuple(
            name if isinstance(size, str) and isinstance(name, str) and name != "?" else size for size, name in pairs
        ),
    )
