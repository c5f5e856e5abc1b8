"""Protobuf's wire format, as far as it is read without `protobuf`."""

from collections.abc import Iterator
from contextlib import suppress

from convflow.errors import ModelError

NUMBER, SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    """The number that starts there, and where it ends."""
    number = 0
    for index, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, at + index + 1
    raise ModelError("a number is cut short")


def fields(data: memoryview) -> Iterator[tuple[int, int, memoryview]]:
    """The number, kind and content of each top-level field, up to the first damage."""
    at, kind = 0, NUMBER
    with suppress(ModelError):
        while at < len(data) and kind in (NUMBER, SIZED, *_FIXED_BYTES):
            tag, start = varint(data, at)
            number, kind = divmod(tag, 8)
            if kind == SIZED:
                size, start = varint(data, start)
                at = start + size
            else:
                at = start + _FIXED_BYTES[kind] if kind in _FIXED_BYTES else varint(data, start)[1]
            yield number, kind, data[start:at]
