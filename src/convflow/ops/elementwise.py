"""Functions applied to each element. Operands have one shape: broadcasting is a view made beforehand."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec

import numpy as np

from convflow.errors import UnsupportedError
from convflow.ir import sizes
from convflow.ir.dtypes import (
    BOOL,
    INT32,
    INT64,
    STRING,
    Array,
    DType,
    compact,
    compute_dtype,
    container_of,
    is_float,
    is_native,
    storage_dtype,
)
from convflow.ir.graph import TensorType, Value
from convflow.ir.sizes import Dim, Size
from convflow.ops.base import Gradients, NoGradient, Primitive
from convflow.ops.builder import emit, refuse, same_dtype
from convflow.ops.host import host_call
from convflow.ops.marks import with_gradient, without_gradient
from convflow.ops.sources import constant, size_tensor
from convflow.ops.views import Broadcast, Reshape, broadcast_shapes, broadcast_to, stretch
from convflow.ops.windows import Reach, Reaches

Operand = Value | Size | float
"""Numbers and sizes take the type of the tensors beside them."""

_Rest = ParamSpec("_Rest")
_FLOATS, _NUMBERS, _INTEGERS, _BITS, _ALL = "f", "fiu", "iu", "biu", "bfiu"


@dataclass(frozen=True)
class Function:
    """`kinds` are NumPy's letters for the types that it takes; `cost` is roughly its count of instructions."""

    name: str
    kinds: str
    reference: Callable[..., Any]
    on_sizes: Callable[..., Dim | None] | None = None
    cost: int = 1
    result: DType | None = None

    def __call__(self, *operands: Operand) -> Value:
        values = _as_values(operands)
        dtype = same_dtype(*values)
        if dtype == STRING and self.name == "equal":  # equal strings have equal handles
            return _apply(self.name, BOOL, values)
        _require_native(dtype)
        if ("f" if is_float(dtype) else dtype.kind) not in self.kinds:
            raise refuse(f"{self.name} is not defined for {dtype}; cast the operands first")
        return _apply(self.name, dtype if self.result is None else self.result, values)


FUNCTIONS: dict[str, Function] = {}


@dataclass(frozen=True)
class Elementwise(Primitive):
    function: str
    dtype: DType

    def infer(self, *inputs: Value) -> TensorType:
        return TensorType(self.dtype, inputs[0].shape)

    def reference(self, *arrays: Array) -> Array:
        if self.function == "bitcast":
            return arrays[0].view(self.dtype)
        operands = [compact(array).astype(compute_dtype(array.dtype), copy=False) for array in arrays]
        result = np.asarray(FUNCTIONS[self.function].reference(*operands)).astype(self.dtype, copy=False)
        return np.broadcast_to(result, arrays[0].shape)

    def reaches(self, axis: int, *inputs: Value) -> Reaches:
        return [Reach(axis)] * len(inputs)

    def folded_elements(self, count: int, *arrays: Array) -> int:
        return math.prod(np.broadcast_shapes(*(compact(array).shape for array in arrays)))

    def fold_sizes(self, *inputs: Value) -> Array | None:
        rule = FUNCTIONS[self.function].on_sizes
        if rule is None or any(dtype not in (BOOL, INT32, INT64) for dtype in (self.dtype, *(x.dtype for x in inputs))):
            return None
        if self.function.startswith("bitwise") and self.dtype != BOOL:
            return None
        columns = [[item if isinstance(item, Size) else int(item) for item in np.ravel(x.known)] for x in inputs]  # type: ignore[arg-type]
        results = [rule(*row) for row in zip(*columns, strict=True)]
        return None if None in results else np.array(results, object).reshape(np.shape(inputs[0].known))  # type: ignore[arg-type]

    def gradient(self, dy: Value, result: Value, inputs: Sequence[Value], wanted: Sequence[bool]) -> Gradients:
        if self.function in NO_DERIVATIVE or not is_float(self.dtype):
            raise NoGradient(NO_DERIVATIVE.get(self.function, f"it yields {self.dtype}"))
        # Narrow floats are rounded once, at the end.
        wide = [widened(value) for value in (dy, result, *inputs)]
        rules = zip(DERIVATIVES[self.function], inputs, wanted, strict=True)
        return [cast(rule(*wide), x.dtype) if rule and is_wanted else None for rule, x, is_wanted in rules]


def _define(name: str, kinds: str, reference: Callable[..., Any], **details: Any) -> Function:
    FUNCTIONS[name] = Function(name, kinds, reference, **details)
    return FUNCTIONS[name]


def _require_native(dtype: DType) -> None:
    if not is_native(dtype):
        raise refuse(f"arithmetic on {dtype} is not supported", kind=UnsupportedError)


def _as_values(operands: Sequence[Operand]) -> list[Value]:
    dtype = next((operand.dtype for operand in operands if isinstance(operand, Value)), INT64)
    return [as_value(operand, dtype) for operand in operands]


def as_value(operand: Operand, dtype: DType) -> Value:
    if isinstance(operand, Value):
        return operand
    if dtype == STRING and operand == 0:
        return constant("", STRING)
    return cast(size_tensor(operand), dtype) if isinstance(operand, Size) else constant(operand, dtype)


def _apply(function: str, dtype: DType, values: Sequence[Value]) -> Value:
    shape = broadcast_shapes(*(value.shape for value in values))
    return emit(Elementwise(function, dtype), *(stretch(value, shape) for value in values))


def _divide(a: Array, b: Array) -> Array:
    """Integers round toward zero."""
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


def _divide_sizes(a: Dim, b: Dim) -> Dim:
    signs = [1 - 2 * sizes.less(size, 0) for size in (a, b)]
    return sizes.floor_divide(a * signs[0], b * signs[1]) * signs[0] * signs[1]


def _multiply_sizes(a: Dim, b: Dim) -> Dim | None:
    """Sizes must not overflow where tensors wrap, and polynomials must stay short: such products stay tensors."""
    large = any(len(size.terms) > 8 if isinstance(size, Size) else abs(size) >= 1 << 31 for size in (a, b))
    return None if large else a * b


def _power(a: Array, b: Array) -> Array:
    if is_float(a.dtype):
        return np.power(a, b)
    return np.where(b >= 0, np.power(a, np.maximum(b, 0)), np.where(np.abs(a) == 1, np.power(a, b & 1), 0))


def _erf(x: Array) -> Array:
    return np.vectorize(math.erf, otypes=[np.float64])(x)  # type: ignore[no-any-return]


add = _define("add", _NUMBERS, np.add, on_sizes=operator.add)
subtract = _define("subtract", _NUMBERS, np.subtract, on_sizes=operator.sub)
multiply = _define("multiply", _NUMBERS, np.multiply, on_sizes=_multiply_sizes)
divide = _define("divide", _NUMBERS, _divide, on_sizes=_divide_sizes, cost=3)
floor_divide = _define("floor_divide", _INTEGERS, np.floor_divide, on_sizes=sizes.floor_divide, cost=30)
remainder = _define("remainder", _NUMBERS, np.remainder, on_sizes=lambda a, b: a % b if b != 0 else 0, cost=30)
fmod = _define("fmod", _NUMBERS, np.fmod, cost=30)
power = _define("power", _NUMBERS, _power, cost=100)
maximum = _define("maximum", _ALL, np.maximum, on_sizes=sizes.maximum)
minimum = _define("minimum", _ALL, np.minimum, on_sizes=sizes.minimum)
negative = _define("negative", _NUMBERS, np.negative, on_sizes=operator.neg)
absolute = _define("absolute", _NUMBERS, np.abs, on_sizes=lambda a: sizes.maximum(a, -a))
sqrt = _define("sqrt", _FLOATS, np.sqrt, cost=5)
floor = _define("floor", _FLOATS, np.floor)
ceil = _define("ceil", _FLOATS, np.ceil)
round_even = _define("round_even", _FLOATS, np.rint)
exp = _define("exp", _FLOATS, np.exp, cost=18)
expm1 = _define("expm1", _FLOATS, np.expm1, cost=20)
log = _define("log", _FLOATS, np.log, cost=25)
log1p = _define("log1p", _FLOATS, np.log1p, cost=30)
tanh = _define("tanh", _FLOATS, np.tanh, cost=22)
sigmoid = _define("sigmoid", _FLOATS, lambda x: 1 / (1 + np.exp(-x)), cost=22)
erf = _define("erf", _FLOATS, _erf, cost=35)
sin = _define("sin", _FLOATS, np.sin, cost=30)
cos = _define("cos", _FLOATS, np.cos, cost=30)
tan = _define("tan", _FLOATS, np.tan, cost=60)
asin = _define("asin", _FLOATS, np.arcsin, cost=45)
acos = _define("acos", _FLOATS, np.arccos, cost=45)
atan = _define("atan", _FLOATS, np.arctan, cost=35)
atan2 = _define("atan2", _FLOATS, np.arctan2, cost=35)
sinh = _define("sinh", _FLOATS, np.sinh, cost=45)
cosh = _define("cosh", _FLOATS, np.cosh, cost=25)
asinh = _define("asinh", _FLOATS, np.arcsinh, cost=50)
acosh = _define("acosh", _FLOATS, np.arccosh, cost=45)
atanh = _define("atanh", _FLOATS, np.arctanh, cost=40)
log2 = _define("log2", _FLOATS, np.log2, cost=25)
log10 = _define("log10", _FLOATS, np.log10, cost=25)
copysign = _define("copysign", _FLOATS, np.copysign)
equal = _define("equal", _ALL, np.equal, on_sizes=sizes.equal, result=BOOL)
less = _define("less", _ALL, np.less, on_sizes=sizes.less, result=BOOL)
less_equal = _define("less_equal", _ALL, np.less_equal, on_sizes=lambda a, b: sizes.at_least(b, a), result=BOOL)
bitwise_and = _define("bitwise_and", _BITS, np.bitwise_and, on_sizes=operator.mul)
bitwise_or = _define("bitwise_or", _BITS, np.bitwise_or, on_sizes=sizes.either)
bitwise_xor = _define("bitwise_xor", _BITS, np.bitwise_xor, on_sizes=lambda a, b: a + b - 2 * a * b)
bitwise_not = _define("bitwise_not", _BITS, np.invert, on_sizes=lambda a: 1 - a)
shift_left = _define("shift_left", _INTEGERS, np.left_shift)
shift_right = _define("shift_right", _INTEGERS, np.right_shift)
_define("cast", _ALL, lambda x: x, on_sizes=lambda a: a)
_define("bitcast", _NUMBERS, lambda x: x)
_define("where", _ALL, np.where, on_sizes=sizes.select)


def not_equal(a: Operand, b: Operand) -> Value:
    return bitwise_not(equal(a, b))


def cast(x: Value, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Value:
    """`saturate` concerns the floats under 16 bits, and `round_mode` only float8_e8m0fnu, as in ONNX."""
    if x.dtype == dtype:
        return x
    if not (is_native(x.dtype) and is_native(dtype)):
        for side in (x.dtype, dtype):
            _require_native(side if container_of(side) else storage_dtype(side))
        if round_mode not in ("up", "down", "nearest"):
            raise refuse(f"unknown round_mode {round_mode!r}; use up, down or nearest")
        return host_call("cast", [x], dtype, x.shape, to=dtype.name, saturate=saturate, round_mode=round_mode)
    return not_equal(x, 0) if dtype == BOOL else emit(Elementwise("cast", dtype), x)


def bitcast(x: Value, dtype: DType) -> Value:
    """The same bits as another type of the same width. Kernels widen 16-bit floats, so a NaN's payload may change."""
    if x.dtype == dtype:
        return x
    _require_native(x.dtype)
    _require_native(dtype)
    if x.dtype.itemsize != dtype.itemsize:
        raise refuse("cannot read the bits of ", x, f" as {dtype}, whose width differs")
    if dtype.itemsize == 1 or not (is_float(x.dtype) or is_float(dtype)):
        return cast(x, dtype)
    if x.dtype.name == "bfloat16":  # in a register it cannot be told from float16, but is the top half of a float32
        return bitcast(cast(shift_right(bitcast(widened(x), INT32), 16), np.dtype(np.int16)), dtype)
    if is_float(x.dtype) and is_float(dtype):
        x = bitcast(x, np.dtype(np.int16))
    return emit(Elementwise("bitcast", dtype), x)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    if condition.dtype != BOOL:
        raise refuse("the condition must be boolean, but is ", condition)
    choices = _as_values([if_true, if_false])
    return _apply("where", same_dtype(*choices), [condition, *choices])


def full(shape: Sequence[Dim], fill: Operand, dtype: DType) -> Value:
    return broadcast_to(as_value(fill, dtype), shape)


def widened(x: Value) -> Value:
    """In the type that arithmetic on it is done in."""
    return cast(x, compute_dtype(x.dtype))


def widened_float(x: Value) -> Value:
    if not is_float(x.dtype):
        raise refuse("expected floating-point numbers, but got ", x, "; cast it first")
    return widened(x)


def rounded_once(
    function: Callable[Concatenate[Value, _Rest], Value],
) -> Callable[Concatenate[Value, _Rest], Value]:
    """Make a function of several steps take its first operand widened, and round only its result."""

    @functools.wraps(function)
    def wrapper(x: Value, /, *args: _Rest.args, **kwargs: _Rest.kwargs) -> Value:
        return cast(function(widened(x), *args, **kwargs), x.dtype)

    return wrapper


def isnan(x: Value) -> Value:
    return not_equal(x, x)


def isinf(x: Value) -> Value:
    return equal(absolute(x), math.inf) if is_float(x.dtype) else full(x.shape, False, BOOL)


def isfinite(x: Value) -> Value:
    return less(absolute(x), math.inf) if is_float(x.dtype) else full(x.shape, True, BOOL)


def trunc(x: Value) -> Value:
    return where(less(x, 0), ceil(x), floor(x)) if is_float(x.dtype) else x


def sign(x: Value) -> Value:
    """A NaN stays."""
    one = as_value(1, x.dtype)
    return without_gradient(where(less(0, x), one, x if x.dtype.kind in "bu" else where(less(x, 0), -1, x)))


def root_of_powers(total: Value, p: float = 2) -> Value:
    """The last step of a norm. Where that is 0 so is its gradient, although the root's slope is infinite."""

    def gradient(dy: Value, root: Value, total: Value) -> Gradients:
        return [where(equal(total, 0), 0, chained(dy, divide(root, multiply(total, p))))]

    return with_gradient(sqrt(total) if p == 2 else power(total, 1 / p), [total], gradient)


def _alike(values: Sequence[Value]) -> list[Value]:
    shape = broadcast_shapes(*(value.shape for value in values))
    return [stretch(widened(value), shape) for value in values]


def hypot(a: Operand, b: Operand) -> Value:
    def gradient(dy: Value, length: Value, *sides: Value) -> Gradients:
        return [chained(dy, divide(side, where(equal(length, 0), 1, length))) for side in sides]

    values = _as_values([a, b])
    dtype = same_dtype(*values)
    x, y = (absolute(widened(value)) for value in values)
    larger = maximum(x, y)
    ratio = divide(minimum(x, y), where(equal(larger, 0), 1, larger))  # the squares themselves might overflow
    length = multiply(larger, sqrt(add(multiply(ratio, ratio), 1)))
    length = where(bitwise_or(isinf(x), isinf(y)), math.inf, length)
    return cast(with_gradient(length, _alike(values), gradient), dtype)


def logaddexp(a: Operand, b: Operand) -> Value:
    def gradient(dy: Value, total: Value, x: Value, y: Value) -> Gradients:
        lead = where(bitwise_and(equal(x, y), isinf(x)), 0, subtract(x, y))
        return [chained(dy, sigmoid(lead)), chained(dy, sigmoid(negative(lead)))]

    values = _as_values([a, b])
    dtype = same_dtype(*values)
    x, y = map(widened, values)
    gap = where(equal(x, y), 0, absolute(subtract(x, y)))  # equal infinities have no difference
    return cast(with_gradient(add(maximum(x, y), log1p(exp(negative(gap)))), _alike(values), gradient), dtype)


# Derivatives


def _is_finite_constant(x: Value) -> bool:
    while isinstance(x.op, Broadcast | Reshape):
        x = x.operands[0]
    return x.constant is not None and bool(np.isfinite(compact(x.constant)).all())


def _zero_stays(dy: Value, term: Value) -> Value:
    """What nothing depends on, such as the side that a `where` does not take, gets 0 even if its slope is not finite.

    Only a NaN is replaced, so the term keeps its own derivative where `dy` merely happens to be 0.
    """
    return where(equal(term, term), term, where(equal(dy, 0), 0, term))


def chained(dy: Value, slope: Operand) -> Value:
    """The chain rule's product."""
    term = multiply(dy, slope)
    return _zero_stays(dy, term) if isinstance(slope, Value) and not _is_finite_constant(slope) else term


def _over(dy: Value, divisor: Value) -> Value:
    return _zero_stays(dy, divide(dy, divisor))


def _one_minus_square(x: Value) -> Value:
    return multiply(subtract(1, x), add(x, 1))


def _if_greater(dy: Value, a: Value, b: Value) -> Value:
    """A tie is shared."""
    return where(less(a, b), 0, where(equal(a, b), multiply(dy, 0.5), dy))


def _of_base(dy: Value, y: Value, a: Value, b: Value) -> Value:
    return chained(dy, multiply(b, power(a, where(bitwise_and(equal(a, 0), equal(b, 0)), 0, subtract(b, 1)))))


def _of_exponent(dy: Value, y: Value, a: Value, b: Value) -> Value:
    return chained(dy, multiply(y, log(where(bitwise_and(equal(a, 0), less_equal(0, b)), 1, a))))


def _of_angle(dy: Value, side: Value, a: Value, b: Value) -> Value:
    length = hypot(a, b)
    length = where(equal(length, 0), 1, length)
    return chained(dy, divide(divide(side, length), length))


def _unchanged(dy: Value, *values: Value) -> Value:
    return dy


def _of_modulus(dy: Value, y: Value, a: Value, b: Value) -> Value:
    return chained(dy, round_even(divide(subtract(y, a), b)))


DERIVATIVES: dict[str, Sequence[Callable[..., Value] | None]] = {
    "add": [_unchanged, _unchanged],
    "subtract": [_unchanged, lambda dy, y, a, b: negative(dy)],
    "multiply": [lambda dy, y, a, b: chained(dy, b), lambda dy, y, a, b: chained(dy, a)],
    "divide": [lambda dy, y, a, b: _over(dy, b), lambda dy, y, a, b: chained(dy, negative(divide(y, b)))],
    "remainder": [_unchanged, _of_modulus],
    "fmod": [_unchanged, _of_modulus],
    "power": [_of_base, _of_exponent],
    "maximum": [lambda dy, y, a, b: _if_greater(dy, a, b), lambda dy, y, a, b: _if_greater(dy, b, a)],
    "minimum": [lambda dy, y, a, b: _if_greater(dy, b, a), lambda dy, y, a, b: _if_greater(dy, a, b)],
    "negative": [lambda dy, y, x: negative(dy)],
    "absolute": [lambda dy, y, x: where(less(0, x), dy, where(less(x, 0), negative(dy), 0))],
    "sqrt": [lambda dy, y, x: _over(dy, add(y, y))],
    "floor": [None],
    "ceil": [None],
    "round_even": [None],
    "exp": [lambda dy, y, x: chained(dy, y)],
    "expm1": [lambda dy, y, x: chained(dy, exp(x))],
    "log": [lambda dy, y, x: _over(dy, x)],
    "log1p": [lambda dy, y, x: _over(dy, add(x, 1))],
    "log2": [lambda dy, y, x: _over(dy, multiply(x, math.log(2)))],
    "log10": [lambda dy, y, x: _over(dy, multiply(x, math.log(10)))],
    "tanh": [lambda dy, y, x: chained(dy, _one_minus_square(y))],
    "sigmoid": [lambda dy, y, x: chained(dy, multiply(y, subtract(1, y)))],
    "erf": [lambda dy, y, x: chained(dy, multiply(exp(negative(multiply(x, x))), 2 / math.sqrt(math.pi)))],
    "sin": [lambda dy, y, x: chained(dy, cos(x))],
    "cos": [lambda dy, y, x: chained(dy, negative(sin(x)))],
    "tan": [lambda dy, y, x: chained(dy, add(multiply(y, y), 1))],
    "asin": [lambda dy, y, x: _over(dy, sqrt(_one_minus_square(x)))],
    "acos": [lambda dy, y, x: _over(dy, negative(sqrt(_one_minus_square(x))))],
    "atan": [lambda dy, y, x: _over(dy, add(multiply(x, x), 1))],
    "atan2": [lambda dy, y, a, b: _of_angle(dy, b, a, b), lambda dy, y, a, b: _of_angle(dy, negative(a), a, b)],
    "sinh": [lambda dy, y, x: chained(dy, cosh(x))],
    "cosh": [lambda dy, y, x: chained(dy, sinh(x))],
    "asinh": [lambda dy, y, x: _over(dy, hypot(x, 1))],
    "acosh": [lambda dy, y, x: _over(dy, multiply(sqrt(subtract(x, 1)), sqrt(add(x, 1))))],
    "atanh": [lambda dy, y, x: _over(dy, _one_minus_square(x))],
    "copysign": [lambda dy, y, a, b: where(equal(a, 0), 0, where(equal(y, a), dy, negative(dy))), None],
    "cast": [_unchanged],
    "where": [None, lambda dy, y, c, a, b: where(c, dy, 0), lambda dy, y, c, a, b: where(c, 0, dy)],
}
"""For each operand: from the result's gradient, the result and the operands, to its gradient. Kinks are PyTorch's."""

NO_DERIVATIVE = {
    "bitcast": "it reads bits as another type",
    **dict.fromkeys(("equal", "less", "less_equal"), "it yields booleans"),
    **dict.fromkeys(("floor_divide", "shift_left", "shift_right"), "it takes integers"),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"), "it takes integers"),
}
