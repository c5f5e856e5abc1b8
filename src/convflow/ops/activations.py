"""Activations that are a few elementwise functions."""

from convflow.ir.graph import Value
from convflow.ops import elementwise as ew
from convflow.ops.elementwise import Operand


def relu(x: Value) -> Value:
    return ew.maximum(x, 0)


def leaky_relu(x: Value, slope: Operand) -> Value:
    return ew.where(ew.less(x, 0), ew.multiply(x, slope), x)


def softplus(x: Value) -> Value:
    # log(1 + exp(x)), in a form that cannot overflow
    return ew.add(relu(x), ew.log1p(ew.exp(ew.negative(ew.absolute(x)))))


def clip(x: Value, low: Operand | None, high: Operand | None) -> Value:
    """Where the limits cross, `high` wins."""
    x = x if low is None else ew.maximum(x, low)
    return x if high is None else ew.minimum(x, high)
