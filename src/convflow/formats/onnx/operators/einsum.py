"""Einsum."""

from convflow.formats.onnx.registry import onnx_op
from convflow.ir.graph import Value
from convflow.ops.einsum import einsum


@onnx_op("Einsum")
def einsum_node(*operands: Value, equation: str) -> Value:
    return einsum(equation, *operands)
