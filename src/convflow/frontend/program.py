"""`cf.compile`, and the programs that it returns."""

import numbers
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from convflow.errors import InputError
from convflow.frontend.feeds import feed
from convflow.frontend.graph import Graph
from convflow.frontend.options import check_options
from convflow.frontend.variants import Variants
from convflow.ir.dtypes import Array
from convflow.ir.graph import TensorInfo


@dataclass(frozen=True)
class ProfileRow:
    """One launch: `name` and `op_type` are those of its main node, and `nodes` names all that are fused into it.

    `native` is false where NumPy ran. In a loop, `seconds` and `flops` are summed over the `calls`.
    """

    name: str
    op_type: str
    nodes: tuple[str, ...]
    seconds: float
    flops: int
    calls: int
    native: bool

    def __getitem__(self, field: str) -> Any:
        return vars(self)[field]


class Program:
    """A compiled graph; get one from `cf.compile`. Many threads may run it at once."""

    def __init__(self, variants: Variants) -> None:
        self._variants = variants
        self._inputs = variants.root.inputs
        self._output_names = [info.name for info in variants.root.outputs]
        self._accepted = {info.name for info in self._inputs}
        self._optional = dict.fromkeys(info.name for info in self._inputs if "optional" in info.container)

    @property
    def inputs(self) -> list[TensorInfo]:
        """Each has a `name`, a `dtype` and a `shape`, in which an open size is a name."""
        return list(self._inputs)

    @property
    def outputs(self) -> list[TensorInfo]:
        return list(self._variants.root.outputs)

    def run(
        self, inputs: Mapping[str, Any] | None = None, seed: int | None = None, timeout: float | None = None
    ) -> dict[str, Array]:
        """The outputs by name. The same `seed` repeats any random numbers; `timeout` is in seconds."""
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout > 0):
            raise InputError(f"timeout must be a positive number of seconds, or None, but is {timeout!r}")
        arrays = self._arrays(inputs)
        results = self._variants.runner_for(arrays).run(arrays, _seed(seed), timeout)
        return dict(zip(self._output_names, results, strict=True))

    def profile(self, inputs: Mapping[str, Any] | None = None, seed: int | None = None) -> list[ProfileRow]:
        """A row for each launch that ran, in order. It is timed on a second run, once memory is in place."""
        arrays, chosen = self._arrays(inputs), _seed(seed)
        runner = self._variants.runner_for(arrays)
        launches = runner.executable.launches
        timings = np.zeros((len(launches) + 1, 3), np.int64)
        runner.run(arrays, chosen)
        runner.run(arrays, chosen, timings=timings)
        return [
            ProfileRow(launch.name, launch.op_type, tuple(launch.nodes), nanoseconds / 1e9, flops, calls, launch.native)
            for launch, (nanoseconds, flops, calls) in zip(launches, timings.tolist(), strict=False)
            if calls
        ]

    def _arrays(self, inputs: Mapping[str, Any] | None) -> list[Array]:
        if inputs is None:
            inputs = {}
        elif not isinstance(inputs, dict | Mapping):
            raise InputError(f"inputs must be a dict from name to array, not {type(inputs).__name__}")
        if not self._accepted.issuperset(inputs):
            for name in inputs.keys() - self._accepted:
                self._variants.check_spare_feed(str(name))
                self._accepted.add(name)
        if self._optional:
            inputs = self._optional | dict(inputs)
        try:
            return [feed(inputs[info.name], info) for info in self._inputs]
        except KeyError:
            missing = ", ".join(
                f"{info.name!r} ({info.describe()})" for info in self._inputs if info.name not in inputs
            )
            raise InputError(f"missing input: {missing}") from None


def _seed(seed: int | None) -> int:
    if seed is None:
        return int.from_bytes(os.urandom(8), signed=True)
    if not isinstance(seed, numbers.Integral):
        raise InputError(f"seed must be an integer or None, but is {seed!r}")
    return (int(seed) + 2**63) % 2**64 - 2**63


def _names(tensors: str | Iterable[str] | None, argument: str) -> list[str] | None:
    if tensors is None:
        return None
    names = list(tensors) if isinstance(tensors, Iterable) and not isinstance(tensors, str) else [tensors]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"{argument} must be names of tensors, but is {tensors!r}")
    return list(dict.fromkeys(names))


def compile(
    graph: Graph,
    outputs: str | Iterable[str] | None = None,
    threads: int | None = None,
    precision: str = "float32",
    device: str = "cpu",
    memory_limit: int | str | None = None,
    winograd: bool = True,
    *,
    inputs: str | Iterable[str] | None = None,
) -> Program:
    """Compile what `outputs` need (by default the model's own) from the tensors named in `inputs`."""
    if not isinstance(graph, Graph):
        raise InputError(f"cf.compile takes a Graph, not {type(graph).__name__}; open a model with cf.load first")
    options = check_options(threads, precision, device, memory_limit, winograd)
    output_names = _names(outputs, "outputs")
    if output_names == []:
        raise InputError("outputs is empty; name at least one tensor, or leave it out")
    return Program(Variants(graph, _names(inputs, "inputs"), output_names, options))


def compilations() -> int:
    """How many kernels this process has compiled so far. Those found in a cache do not count."""
    machine = sys.modules.get("convflow.codegen.machine")  # not worth importing just to learn that it is unused
    return 0 if machine is None else int(machine.compiled)
