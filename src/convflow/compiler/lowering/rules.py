"""The rules under which a typed graph is built again to lower it."""

from functools import partial

from convflow.backends.base import Backend
from convflow.compiler.lowering.activations import quicken_gelu, quicken_softmax
from convflow.compiler.lowering.scatters import add_in_float64
from convflow.compiler.lowering.transposed_conv import split_into_phases
from convflow.compiler.rewrites.quantized import merge_scales
from convflow.compiler.rewrites.rules import RULES
from convflow.ir.graph import Region, Value
from convflow.ops.core.builder import Rules
from convflow.ops.primitives import elementwise as ew
from convflow.ops.primitives.block_matmul import BlockMatMul
from convflow.ops.primitives.complex_numbers import Paired, as_bits, refuse_arithmetic
from convflow.ops.primitives.convolution import Conv, WeightGradient
from convflow.ops.primitives.elementwise import Elementwise
from convflow.ops.primitives.indexing import Scatter
from convflow.ops.primitives.matmul import MatMul
from convflow.ops.primitives.reductions import Reduce, Scan
from convflow.ops.primitives.sorting import ArgSort


def lowering_rules(backend: Backend, region: Region, may_branch: bool) -> Rules:
    """For each operator, the first rule that builds a replacement wins."""
    rules = {op: [*found] for op, found in RULES.items()}
    for op in (Conv, MatMul, Reduce, Scan, Scatter, ArgSort):
        rules.setdefault(op, []).insert(0, refuse_arithmetic)
    rules[Paired] = [as_bits]
    rules[Scatter].append(add_in_float64)
    for product in (Conv, MatMul, WeightGradient):
        rules.setdefault(product, []).append(_zeros_if_empty)
    rules[Conv].append(partial(split_into_phases, may_branch=may_branch))
    rules[Elementwise] += [merge_scales, quicken_gelu, quicken_softmax]
    for kind, own in backend.lowering_rules(region).items():
        rules.setdefault(kind, []).extend(own)
    rules.setdefault(BlockMatMul, []).append(BlockMatMul.as_product)
    return rules


def _zeros_if_empty(op: Conv | WeightGradient | MatMul, x: Value, w: Value) -> Value | None:
    shape = op.infer(x, w).shape
    return ew.full(shape, 0, x.dtype) if 0 in (*x.shape, *w.shape, *shape) else None
