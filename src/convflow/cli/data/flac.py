"""Where a FLAC file ends, and how many samples its frames hold (RFC 9639). A decoder stops at the header's count."""

import re
from typing import BinaryIO

from convflow.cli.data.audio_containers import FilePart, find

_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_FRAME = re.compile(rb"\xff[\xf8\xf9]")
_HEAD_BYTES, _COUNT_BITS = 26, 36  # up to the end of the count
_TAIL_BYTES, _MOST_HEADER_BYTES = 1 << 20, 16
_MOST_METADATA_BLOCKS = 1 << 12


def flac_part(file: BinaryIO, start: int) -> FilePart:
    """It has a new `header` if its own counts too few samples. Frames have checksums, which the decoder tests."""
    first = find(file, _START, start)
    end = find(file, _START, first + 1)
    file.seek(first)
    head = file.read(_HEAD_BYTES)
    stated = int.from_bytes(head) % (1 << _COUNT_BITS)  # 0 for unknown
    block, frames = int.from_bytes(head[10:12]), _end_of_metadata(file, first + 4)
    file.seek(frames)
    opening = _samples_of(file.read(_MOST_HEADER_BYTES), block) or range(0)  # an excerpt may start at any number
    file.seek(tail := max(end - _TAIL_BYTES, frames))
    held = (_last_sample(file.read(max(end - tail, 0)), block) or opening.stop) - opening.start
    if 0 < stated < held < 1 << _COUNT_BITS:
        return FilePart((int.from_bytes(head) + held - stated).to_bytes(len(head)), first + len(head), end, end)
    return FilePart(b"", start, end, end)


def _end_of_metadata(file: BinaryIO, at: int) -> int:
    for _ in range(_MOST_METADATA_BLOCKS):
        file.seek(at)
        head = file.read(4)
        at += 4 + int.from_bytes(head[1:])
        if not head or head[0] & 0x80:
            break
    return at


def _last_sample(tail: bytes, block: int) -> int:
    """Where the last frame ends. Sound may look like a header by chance, but not like two that follow each other."""
    ends: dict[int, int] = {}  # of the frames seen so far, by their starts
    for found in reversed([*_FRAME.finditer(tail)]):
        if samples := _samples_of(tail[found.start() : found.start() + _MOST_HEADER_BYTES], block):
            if samples.stop in ends:
                return ends[samples.stop]
            ends[samples.start] = samples.stop
    return 0


def _samples_of(header: bytes, block: int) -> range | None:
    """Of the frame with this header, if it is one. Frames of a fixed `block` size are numbered, not their samples."""
    header = header.ljust(_MOST_HEADER_BYTES, b"\0")
    size_code, rate_code = divmod(header[2], 16)
    ones = 8 - (header[4] ^ 0xFF).bit_length()  # the number is coded as in UTF-8
    if not _FRAME.match(header) or not size_code or ones in (1, 8):
        return None
    number, at = header[4] & 0x7F >> ones, 4 + max(ones, 1)
    for byte in header[5:at]:
        number = number << 6 | byte & 0x3F
    size_bytes = {6: 1, 7: 2}.get(size_code, 0)
    if size_bytes:
        size = int.from_bytes(header[at : at + size_bytes]) + 1
    else:
        size = 192 if size_code == 1 else 144 << size_code if size_code < 6 else 1 << size_code
    if _checksum(header[: at + size_bytes + {12: 1, 13: 2, 14: 2}.get(rate_code, 0) + 1]):
        return None
    first = number if header[1] & 1 else number * block
    return range(first, first + size)


def _checksum(data: bytes) -> int:
    """CRC-8. It is 0 for data that ends in its own."""
    total = 0
    for byte in data:
        total ^= byte
        for _ in range(8):
            total = total << 1 ^ (0x107 if total & 0x80 else 0)
    return total
