"""The compiler's stages, in order. A warm start never imports this."""

import ctypes
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from convflow import debug, progress
from convflow.backends.base import Backend
from convflow.backends.compiling import helper_ahead
from convflow.backends.llvm.codegen import machine_code
from convflow.backends.llvm.target import describe
from convflow.compiler.lowering.loop_invariants import hoist_packing
from convflow.compiler.lowering.rules import lowering_rules
from convflow.compiler.precision import assign_precisions
from convflow.compiler.rewrites.channel_scales import fold_channel_scales
from convflow.compiler.rewrites.rebuild import rebuild
from convflow.compiler.scheduling.scheduler import schedule
from convflow.compiler.specialize import Subgraph
from convflow.ir import sizes
from convflow.ir.dtypes import container_of, element_dtype
from convflow.ir.graph import Region, TensorInfo, Value, format_region
from convflow.ir.guards import GuardValues
from convflow.ir.plan import Plan, format_steps
from convflow.ir.sizes import Size
from convflow.limits import within_means, without_collecting
from convflow.ops.control import Control, OpenRank
from convflow.runtime.loader import NativeCode
from convflow.stopping import Holding
from convflow.vm.executable import Executable
from convflow.vm.float_mode import default_mode, swapping_function

lock = Holding(threading.RLock())
"""Held while graphs are built: sizes and expressions are interned in shared tables."""
_is_compiling = False


@contextmanager
def _default_float_mode() -> Iterator[None]:
    """Constants fold in NumPy, and must come out the same in a thread that flushes subnormal numbers to zero."""
    if math.ulp(0.0) * 2 > 0:
        yield
        return
    target = describe("generic")
    function = swapping_function(target)
    code = NativeCode({function.name: machine_code(function, target)})
    swap = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(code.address(function.name))
    before = swap(default_mode(target))
    try:
        yield
    finally:
        swap(before)


@contextmanager
def compiling() -> Iterator[None]:
    global _is_compiling
    with lock, within_means("compile"), _default_float_mode(), progress.task(), without_collecting():
        is_outermost, _is_compiling = not _is_compiling, True
        try:
            yield
        finally:
            if is_outermost:
                _is_compiling = False
                sizes.forget_answers()


def compile_subgraph(subgraph: Subgraph, guards: GuardValues, backend: Backend) -> tuple[Executable, list[TensorInfo]]:
    """The program and what is known of its outputs, which are left unnamed."""
    with compiling():
        with progress.stage("inferring shapes"):
            region = assign_precisions(subgraph.specialize(guards), backend.precision)
        outputs = [*map(described, region.outputs[: len(subgraph.outputs)])]
        return compile_region(region, backend), [*map(_as_container, outputs)]


def described(value: Value) -> TensorInfo:
    shape = tuple(str(size) if isinstance(size, Size) else size for size in value.shape)
    return TensorInfo("", value.dtype, None if isinstance(value.op, OpenRank) else shape)


def _as_container(info: TensorInfo) -> TensorInfo:
    if info.dtype is None or not container_of(info.dtype):
        return info
    return TensorInfo(info.name, element_dtype(info.dtype), None, container_of(info.dtype))


def compile_region(region: Region, backend: Backend, may_branch: bool = True) -> Executable:
    """Unless it `may_branch`, a dry run can tell all the memory that it will use."""
    with compiling(), helper_ahead(len(region.nodes)):
        return backend.assemble(plan_region(region, backend, may_branch))


def plan_region(region: Region, backend: Backend, may_branch: bool = True) -> Plan:
    with compiling():
        debug.show("graph", "typed graph", lambda: format_region(region))
        with progress.stage("packing weights"):
            fold_channel_scales(region)
            lowered = rebuild(region, lowering_rules(backend, region, may_branch))
            assert may_branch or not any(isinstance(node.op, Control) for node in lowered.nodes)
            hoist_packing(lowered)
        debug.show("graph", "lowered graph", lambda: format_region(lowered))
        with progress.stage("scheduling"):
            plan = schedule(lowered, backend)
        debug.show("plan", "plan", lambda: format_steps(plan.steps))
        return plan
