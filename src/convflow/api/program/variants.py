"""The variants of one request: found in memory, else in the cache, else compiled."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from convflow.api.program.request import Request
from convflow.errors import DeviceError, ShapeError
from convflow.ir.dtypes import Array, container_of, dtype_named
from convflow.ir.graph import TensorInfo, VariableState
from convflow.ir.guards import NAMES_HOLD, Guard, GuardsNeeded, GuardValues, namesakes
from convflow.limits import without_collecting
from convflow.lru import LRU
from convflow.runtime import cache
from convflow.runtime.runner import Runnable, Runner
from convflow.runtime.stateful import StatefulRunner
from convflow.runtime.steps import StepRunner
from convflow.stopping import Holding
from convflow.vm.executable import Executable
from convflow.vm.steps import Compiled, StepInfo

if TYPE_CHECKING:
    from convflow.vm.segments import Segmented


_MAX_VARIANTS = 64
VariantKey = tuple[tuple[Guard, Any], ...]
"""The guards that lead to a variant, with their values."""


@dataclass(frozen=True)
class Variant:
    """A runner for each executable, or else the further `guards` that choose a variant."""

    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    runners: list[Runnable]
    guards: list[Guard]
    steps: StepInfo


class VariantCache(ABC):
    """`kind` goes into the cache's keys. The `root` is the variant that is compiled at once, for what is `assumed`."""

    def __init__(self, request: Request, kind: object, assumed: VariantKey = ()) -> None:
        self.request, self._kind, self._assumed = request, kind, assumed
        self._variants = LRU[Variant](_MAX_VARIANTS)
        self._finding = threading.Lock()
        self.variables: list[VariableState] = []
        self.root = self._find(assumed)
        groups = namesakes(self.root.inputs).values() if assumed else ()
        self._equal_sizes = [(*first, *other) for first, *others in groups for other in others]

    @abstractmethod
    def _compile(self, guard_values: GuardValues) -> Compiled: ...

    @abstractmethod
    def _runners(self, executables: list[Executable], key: VariantKey) -> list[Runnable]: ...

    def variant_for(self, arrays: Sequence[Array]) -> Variant:
        """Given an array for each of the root's inputs."""
        variant, key = self.root, self._assumed
        for first, first_axis, other, other_axis in self._equal_sizes:
            if arrays[first].shape[first_axis] != arrays[other].shape[other_axis]:
                variant, key = self._variants.get(()) or self._added(()), ()
        while variant.guards:
            by_name = {info.name: array for info, array in zip(variant.inputs, arrays, strict=True)}
            key += tuple((guard, guard.read(by_name[guard.input])) for guard in variant.guards)
            variant = self._variants.get(key) or self._added(key)
        return variant

    def _added(self, key: VariantKey) -> Variant:
        """Runs of the variants that are at hand go on meanwhile."""
        with Holding(self._finding):
            return self._variants.get(key) or self._variants.add(key, self._find(key))

    def _find(self, key: VariantKey) -> Variant:
        header, blobs = self.request.cached(partial(self._new_entry, key), self._kind, key)
        if header["variables"]:
            self.variables = [*self.request.subgraph.variables.values()]
        executables = cache.unpack_several(header["executables"], blobs)
        return Variant(
            inputs=[_decode(*info) for info in header["inputs"]],
            outputs=[_decode(*info) for info in header["outputs"]],
            runners=self._runners(executables, key) if executables else [],
            guards=[Guard(*guard) for guard in header["guards"]],
            steps=StepInfo(**header["steps"]),
        )

    @without_collecting()  # also while the compiler is imported
    def _new_entry(self, key: VariantKey) -> cache.Draft:
        compiled, subgraph = self._compile(dict(key)), self.request.subgraph
        outputs = zip(compiled.outputs or self.request.declared_outputs, self.request.output_names, strict=True)
        executables, blobs = cache.pack_several(compiled.executables)
        header = {
            "inputs": [*map(_encode, subgraph.inputs)],
            "outputs": [_encode(replace(info, name=name)) for info, name in outputs],
            "executables": executables,
            "guards": compiled.guards,
            "steps": asdict(compiled.steps),
            "variables": bool(subgraph.variables),
        }
        return header, blobs


def _encode(info: TensorInfo) -> tuple[str, str | None, Sequence[int | str] | None, str]:
    """A model may declare an output to be of a type that no array has."""
    dtype = None if info.dtype is None or container_of(info.dtype) else info.dtype.name
    return info.name, dtype, info.shape, info.container


def _decode(name: str, dtype: str | None, shape: Sequence[int | str] | None, container: str) -> TensorInfo:
    return TensorInfo(
        name, None if dtype is None else dtype_named(dtype), None if shape is None else tuple(shape), container
    )


class Variants(VariantCache):
    def __init__(self, request: Request) -> None:
        try:
            super().__init__(request, "whole", ((NAMES_HOLD, True),))
        except ShapeError:
            if not namesakes(request.subgraph.inputs):
                raise
            super().__init__(request, "whole")  # they cannot hold

    def runner_for(self, arrays: Sequence[Array]) -> Runnable:
        return self.variant_for(arrays).runners[0]

    def _compile(self, guard_values: GuardValues) -> Compiled:
        from convflow.compiler.pipeline import compile_subgraph

        try:
            executable, found = compile_subgraph(self.request.subgraph, guard_values, self.request.options.backend)
        except GuardsNeeded as needed:
            return Compiled(guards=needed.guards)
        return Compiled([*map(with_declared_names, found, self.request.declared_outputs)], [executable])

    def _runners(self, executables: list[Executable], key: VariantKey) -> list[Runnable]:
        (executable,), options = executables, self.request.options
        written = self.request.subgraph.written if self.variables else []
        runner: Runnable
        if options.memory_limit is not None:
            from convflow.runtime.tiling.bounded import BoundedRunner

            segmented = partial(_segmented, self.request, key)
            runner = BoundedRunner(executable, options.threads, options.memory_limit, segmented)
        else:
            runner = options.backend.runner(executable, options.threads, host_results=len(written))
        return [StatefulRunner(runner, self.variables, written) if self.variables else runner]


def _segmented(request: Request, key: VariantKey, banded: bool) -> "Segmented | None":
    from convflow.runtime.tiling.bounded import pack_segments, unpack_segments

    def compiled() -> cache.Draft:
        from convflow.compiler.tiling.driver import compile_segments

        return pack_segments(compile_segments(request.subgraph, dict(key), request.options.backend, banded))

    return unpack_segments(*request.cached(compiled, "segments", key, banded))


def with_declared_names(found: TensorInfo, declared: TensorInfo) -> TensorInfo:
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


class StepPrograms(VariantCache):
    """Of a stream along `axes`, which `resolve` restates for the inputs that it has; without those, of a tail.

    The runners of each variant are a head and a step. There are none if nothing streams.
    """

    def __init__(
        self,
        request: Request,
        axes: Mapping[str, int] | None = None,
        resolve: Callable[[Sequence[TensorInfo]], Mapping[str, int]] | None = None,
    ) -> None:
        if not request.options.backend.addresses_host_memory:
            raise DeviceError(
                "chunks, and streams other than those with state= or frame=, work only on the CPU; "
                "use program.run, or device='cpu'"
            )
        self._resolve = resolve
        super().__init__(request, "tail" if axes is None else dict(axes))

    def _compile(self, guard_values: GuardValues) -> Compiled:
        from convflow.compiler.streaming.driver import compile_steps

        subgraph = self.request.subgraph
        return compile_steps(
            subgraph, self._resolve and self._resolve(subgraph.inputs), guard_values, self.request.options.backend
        )

    def _runners(self, executables: list[Executable], key: VariantKey) -> list[Runnable]:
        options = self.request.options
        head = Runner(executables[0], options.threads, options.memory_limit)
        step = StepRunner(executables[1], options.threads, options.memory_limit)
        return [StatefulRunner(head, self.variables, written=[]) if self.variables else head, step]


def output_axes_of(names: Sequence[str], axes: Sequence[int | None]) -> dict[str, int]:
    """`axes` is empty while nothing is known of them."""
    return {name: axis for name, axis in zip(names, axes, strict=False) if axis is not None}
