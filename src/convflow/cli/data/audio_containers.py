"""Where the samples in a WAV or Ogg file end.

Decoders (libsndfile and FFmpeg alike) trust headers, so they read a file that was cut short, never closed or joined to
another as a shorter recording, without a word. Errors here continue a sentence that begins with the file's name.
"""

import os
import re
import struct
import zlib
from dataclasses import dataclass
from typing import BinaryIO, Literal, NamedTuple

from convflow.errors import InputError

WAV_START = re.compile(rb"R(?:IFF|IFX|F64)....WAVE", re.DOTALL)
CHUNK_NAME = re.compile(rb"[ -~]{4}|ID3|TAG")
CUT_SHORT = "is cut short; download or record it again"
_TAG = re.compile(rb"LIST|id3 |ID3[ \2-\4]|cue |bext|iXML|smpl|JUNK|PEAK|_PMX|APETAGEX")
_FILLER, MOST_FILLER_BYTES = re.compile(rb"\0*|[ -~\s]*"), 4096
_ID3V1_BYTES = 128
_BLOCK_BYTES = 1 << 20
_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_FIRST_PAGE, _LAST_PAGE = 2, 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class FilePart(NamedTuple):
    """A decoder is to get `header`, then the bytes from `start` to `stop`. The next part begins at `end`."""

    header: bytes
    start: int
    stop: int
    end: int


@dataclass(frozen=True)
class WavHeader:
    """`width` is the bytes of a sample, or 0 if they are compressed. `size` is the bytes of all, as declared."""

    rate: int
    channels: int
    width: int
    is_float: bool
    order: Literal["<", ">"]
    size: int

    @property
    def is_open_ended(self) -> bool:
        """Programs that write to a pipe declare about the largest size, signed or unsigned, that they can."""
        return self.size > 1 << 30 and (self.size + 0x10000) % (1 << 31) <= 0x10100


def read_wav_header(start: bytes, file: BinaryIO) -> WavHeader:
    """`start` is the 12 bytes that were already read. It stops at the first sample, and never seeks."""
    order: Literal["<", ">"] = ">" if start.startswith(b"RIFX") else "<"
    chunks = {b"fmt ": b"", b"ds64": b""}
    try:
        while True:
            name, size = struct.unpack(f"{order}4sI", file.read(8))
            if name == b"data":
                break
            left = size + size % 2
            while left and (block := file.read(min(left, _BLOCK_BYTES))):
                left -= len(block)
                if name in chunks:
                    chunks[name] = block
        encoding, channels, rate, _, step, bits = struct.unpack_from(f"{order}HHIIHH", chunks[b"fmt "])
        if encoding == _EXTENSIBLE:
            (encoding,) = struct.unpack_from(f"{order}I", chunks[b"fmt "], 24)
        if start.startswith(b"RF64"):
            (size,) = struct.unpack_from("<Q", chunks[b"ds64"], 8)
    except struct.error:
        raise InputError("has a WAV header that is damaged or cut short; download or record it again") from None
    width = (bits + 7) // 8
    is_plain = width in {_PCM: (1, 2, 3, 4), _FLOAT: (4, 8)}.get(encoding, ()) and 0 < step == channels * width
    return WavHeader(rate, channels, width if is_plain else 0, encoding == _FLOAT, order, size)


def end_of_metadata(file: BinaryIO, at: int, header: WavHeader) -> int | None:
    """The end of the file, or the start of another WAV file, if only chunks and tags lie from `at` to there."""
    end = file.seek(0, os.SEEK_END)
    for position in (at + header.size % 2, at):  # some writers leave out the byte that pads an odd size
        if (stop := _end_of_chunks(file, position, end, header)) is not None:
            return stop
        file.seek(position)
        if _TAG.match(head := file.read(8)) or (head.startswith(b"TAG") and end - position == _ID3V1_BYTES):
            return find(file, WAV_START, position)
    return None


def _end_of_chunks(file: BinaryIO, at: int, end: int, header: WavHeader) -> int | None:
    while at < end:
        file.seek(at)
        # Up to a sector of zeros, or a line of text, is what copying leaves behind.
        if header.size and end - at < MOST_FILLER_BYTES and _FILLER.fullmatch(file.read()):
            return end
        file.seek(at)
        if WAV_START.match(head := file.read(12)):
            return at
        if len(head) < 8 or not CHUNK_NAME.match(head):
            return None
        (size,) = struct.unpack_from(f"{header.order}I", head, 4)
        at += 8 + size + size % 2
    return end if at in (end, end + 1) else None


def wav_extent(file: BinaryIO, header: WavHeader) -> tuple[int, int]:
    """From the first sample: how many bytes of samples there really are, and where this WAV file ends."""
    start, end = file.tell(), file.seek(0, os.SEEK_END)
    if header.size > end - start and not header.is_open_ended:
        raise InputError(CUT_SHORT)
    for size in range(header.size, end - start + 1, 1 << 32):  # past 4 GiB the size wraps round
        if (stop := end_of_metadata(file, start + size, header)) is not None:
            return size, stop
    # The header was never brought up to date, so the samples run on to any closing tags.
    end = find(file, WAV_START, start)
    file.seek(tail := max(end - _BLOCK_BYTES, start))
    for tag in _TAG.finditer(file.read(end - tail)):
        if _end_of_chunks(file, tail + tag.start(), end, header):
            return tail + tag.start() - start, end
    return end - start, end


def ogg_end(file: BinaryIO, start: int) -> int:
    """Where the stream that begins at `start` gives way to the next, or the file ends (RFC 3533)."""
    file.seek(start)
    expected = None
    while len(head := file.read(27)) == 27:
        flags, serial, number, checksum, segments = struct.unpack("<5xB8xIIIB", head)
        body = file.read(sum(lengths := file.read(segments)))
        if len(lengths) < segments or len(body) < sum(lengths):
            break
        if expected and flags & _FIRST_PAGE and head.startswith(b"OggS"):
            raise InputError("is cut short, or holds several tracks; give one whole recording")
        is_next = (serial, number) == expected if expected else flags & _FIRST_PAGE
        if not is_next or checksum != _ogg_checksum(head[:22] + bytes(4) + head[26:] + lengths + body):
            raise InputError(f"is damaged before byte {file.tell():,}; download or record it again")
        if flags & _LAST_PAGE:
            return find(file, re.compile(b"OggS"), file.tell())
        expected = serial, number + 1
    raise InputError(CUT_SHORT)


def _ogg_checksum(page: bytes) -> int:
    """zlib's CRC, but with the bits in the other order, and not inverted."""
    mirrored = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int(f"{mirrored:032b}"[::-1], 2)


def find(file: BinaryIO, marker: re.Pattern[bytes], start: int) -> int:
    """The position of a marker of up to 12 bytes, or else the end of the file."""
    end = file.seek(0, os.SEEK_END)
    for position in range(start, end, _BLOCK_BYTES):
        file.seek(position)
        if found := marker.search(file.read(_BLOCK_BYTES + 12)):
            return position + found.start()
    return end
