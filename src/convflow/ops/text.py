"""Operators on strings, which run on the host."""

from convflow.errors import UnsupportedError
from convflow.host.text import compiled_pattern
from convflow.ir.dtypes import BOOL, STRING
from convflow.ir.graph import Value
from convflow.ops import views
from convflow.ops.builder import refuse
from convflow.ops.host import host_call


def require_strings(*values: Value) -> None:
    for value in values:
        if value.dtype != STRING:
            raise refuse("expected strings, but got ", value)


def concat(a: Value, b: Value) -> Value:
    require_strings(a, b)
    return host_call("string_concat", [a, b], STRING, views.broadcast_shapes(a.shape, b.shape))


def full_match(x: Value, pattern: str) -> Value:
    require_strings(x)
    try:
        compiled_pattern(pattern)
    except ValueError as error:
        raise refuse(f"the pattern {pattern!r} is not in RE2's syntax: {error}", kind=UnsupportedError) from None
    return host_call("regex_full_match", [x], BOOL, x.shape, pattern=pattern)
