"""The variants of one request: found in memory, else in the cache, else compiled."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from convflow.frontend.recent import Recent
from convflow.frontend.request import Request
from convflow.ir.dtypes import Array, container_of, dtype_named
from convflow.ir.executable import Executable
from convflow.ir.graph import TensorInfo
from convflow.ir.steps import StepInfo
from convflow.ir.variables import VariableState
from convflow.ir.variants import Fact, Facts
from convflow.locks import new_lock
from convflow.runtime import cache
from convflow.runtime.runner import Runnable
from convflow.stopping import Holding

_MAX_VARIANTS = 64
Answers = tuple[tuple[Fact, Any], ...]


@dataclass
class Compiled:
    """What the compiler makes of some facts. With `questions` it has no executables, and the rest is at most a guess.

    The `outputs` are unnamed. Only a stream or a tail has `steps`.
    """

    outputs: list[TensorInfo] = field(default_factory=list)
    executables: list[Executable] = field(default_factory=list)
    questions: list[Fact] = field(default_factory=list)
    steps: StepInfo = field(default_factory=lambda: StepInfo(0, []))


@dataclass(frozen=True)
class Variant:
    """A runner for each executable, or else the further `questions` that choose a variant."""

    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    runners: list[Runnable]
    questions: list[Fact]
    steps: StepInfo


class VariantTable(ABC):
    """`kind` goes into the cache's keys. The `root` is the variant that assumes nothing."""

    def __init__(self, request: Request, kind: object) -> None:
        self.request, self._kind = request, kind
        self._recent = Recent[Variant](_MAX_VARIANTS)
        self._finding = new_lock()
        self.variables: list[VariableState] = []
        self.root = self._find(())

    @abstractmethod
    def _compile(self, facts: Facts) -> Compiled: ...

    @abstractmethod
    def _runners(self, executables: list[Executable], answers: Answers) -> list[Runnable]: ...

    def variant_for(self, arrays: Sequence[Array]) -> Variant:
        """Given an array for each of the root's inputs."""
        variant = self.root
        answers: Answers = ()
        while variant.questions:
            by_name = {info.name: array for info, array in zip(variant.inputs, arrays, strict=True)}
            answers += tuple((fact, fact.read(by_name[fact.input])) for fact in variant.questions)
            variant = self._recent.get(answers) or self._added(answers)
        return variant

    def _added(self, answers: Answers) -> Variant:
        """Runs of the variants that are at hand go on meanwhile."""
        with Holding(self._finding):
            return self._recent.get(answers) or self._recent.add(answers, self._find(answers))

    def _find(self, answers: Answers) -> Variant:
        header, blobs = self.request.cached(partial(self._new_entry, answers), self._kind, answers)
        if header["variables"]:
            self.variables = [*self.request.cut.variables.values()]
        executables = cache.unpack_several(header["executables"], blobs)
        return Variant(
            inputs=[_decode(*info) for info in header["inputs"]],
            outputs=[_decode(*info) for info in header["outputs"]],
            runners=self._runners(executables, answers) if executables else [],
            questions=[Fact(*fact) for fact in header["questions"]],
            steps=StepInfo(**header["steps"]),
        )

    def _new_entry(self, answers: Answers) -> cache.Entry:
        compiled, cut = self._compile(dict(answers)), self.request.cut
        outputs = zip(compiled.outputs or self._declared_outputs(), self.request.output_names, strict=True)
        executables, blobs = cache.pack_several(compiled.executables)
        header = {
            "inputs": [*map(_encode, cut.inputs)],
            "outputs": [_encode(replace(info, name=name)) for info, name in outputs],
            "executables": executables,
            "questions": compiled.questions,
            "steps": asdict(compiled.steps),
            "variables": bool(cut.variables),
        }
        return header, blobs

    def _declared_outputs(self) -> list[TensorInfo]:
        declared = self.request.graph._source.declared
        return [declared.get(value, TensorInfo("", None, None)) for value in self.request.cut.outputs]


def _encode(info: TensorInfo) -> tuple[str, str | None, Sequence[int | str] | None, str]:
    """A model may declare an output to be of a type that no array has."""
    dtype = None if info.dtype is None or container_of(info.dtype) else info.dtype.name
    return info.name, dtype, info.shape, info.container


def _decode(name: str, dtype: str | None, shape: Sequence[int | str] | None, container: str) -> TensorInfo:
    return TensorInfo(
        name, None if dtype is None else dtype_named(dtype), None if shape is None else tuple(shape), container
    )
