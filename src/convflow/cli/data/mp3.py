"""The frames of an MP3 file (ISO 11172-3 and 13818-3, layer III).

Decoders skip what they cannot read, and guess the length of a file that does not state it, so the frames are counted
here. Errors continue a sentence that begins with the file's name.
"""

import os
import re
import struct
from typing import BinaryIO, NamedTuple

from convflow.cli.data.audio_containers import CUT_SHORT, MOST_FILLER_BYTES, FilePart
from convflow.errors import InputError

FRAME_START = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
_MPEG_1 = 3
_RATES = {_MPEG_1: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_KILOBITS_1 = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_KILOBITS_2 = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_LYRICS_END = re.compile(rb"LYRICS(?:200|END)")
_MOST_LYRICS_BYTES = 1 << 20
_HEAD_BYTES = 64  # enough for a header, its side information and a count of frames


class _FrameHeader(NamedTuple):
    """`audio` is where the data begin, after the side information; a frame with a count has its tag there."""

    size: int
    audio: int
    form: tuple[int, bool]


def _frame_header(head: bytes) -> _FrameHeader | None:
    if len(head) < 4 or not FRAME_START.match(head) or (index := head[2] >> 2 & 3) == 3:
        return None
    version, is_mono = head[1] >> 3 & 3, head[3] >> 6 == 3
    rate = _RATES[version][index]
    kilobits, factor, sides = (_KILOBITS_1, 144, (32, 17)) if version == _MPEG_1 else (_KILOBITS_2, 72, (17, 9))
    size = factor * 1000 * kilobits[head[2] >> 4] // rate
    return _FrameHeader(size + (head[2] >> 1 & 1), 4 + sides[is_mono], (rate, is_mono)) if size else None


def _stated_count(head: bytes, frame: _FrameHeader) -> int | None:
    """Of the frames that follow a first one which holds no sound; 0 if it does not say, and None for other frames."""
    if len(head) == _HEAD_BYTES and head[frame.audio : frame.audio + 4] in (b"Xing", b"Info"):
        flags, count = struct.unpack_from(">II", head, frame.audio + 4)
        return int(count) if flags & 1 else 0
    return 0 if head[36:40] == b"VBRI" else None


def _counting_frame(head: bytes, count: int) -> bytes:
    header = bytes([0xFF, head[1] | 1, 0x90 | head[2] & 0x0C, head[3]])  # no checksum or padding, a middling bit rate
    frame = _frame_header(header)
    assert frame
    return (header.ljust(frame.audio, b"\0") + b"Xing" + struct.pack(">II", 1, count)).ljust(frame.size, b"\0")


def _head(file: BinaryIO, at: int) -> bytes:
    file.seek(at)
    return file.read(_HEAD_BYTES)


def _past_tags(file: BinaryIO, at: int) -> int:
    """Past ID3, APE and Lyrics3 tags, and the zeros that pad them."""
    while True:
        head = _head(file, at)
        file.seek(at)
        if head.startswith(b"ID3") and len(head) >= 10:
            at += 10 + sum(byte << 7 * (3 - n) for n, byte in enumerate(head[6:10])) + 10 * (head[5] >> 4 & 1)
        elif head.startswith(b"TAG"):
            at += 128
        elif head.startswith(b"APETAGEX") and len(head) >= 32:
            at += 32 + int.from_bytes(head[12:16], "little")
        elif head.startswith(b"LYRICSBEGIN") and (end := _LYRICS_END.search(file.read(_MOST_LYRICS_BYTES))):
            at += end.end()
        elif head.startswith(b"\0"):
            file.seek(at)
            filler = file.read(MOST_FILLER_BYTES)
            at += len(filler) - len(filler.lstrip(b"\0"))
        else:
            return at


def mp3_part(file: BinaryIO, start: int) -> FilePart | None:
    """The first of the files that were joined from `start` on, as a rule the only one; None if it is not MP3."""
    size, first = file.seek(0, os.SEEK_END), _past_tags(file, start)
    head = _head(file, first)
    if first > size:
        raise InputError(CUT_SHORT)
    if not (lead := _frame_header(head)):
        return None
    stated = _stated_count(head, lead)
    at = sound = first if stated is None else first + lead.size
    count = 0
    while (frame := _frame_header(next_head := _head(file, at))) and frame.form == lead.form:
        if _stated_count(next_head, frame) is not None:
            break
        at, count = at + frame.size, count + 1
    end = _past_tags(file, at)
    # Zeros may follow the last frame, but between two they have taken the place of sound.
    if end < size and (not _frame_header(_head(file, end)) or _head(file, at).startswith(b"\0")):
        raise InputError(f"is damaged at byte {at:,}; download or record it again")
    if end > size or count < (stated or 1):
        raise InputError(CUT_SHORT)
    if count == stated:  # its own first frame also tells the encoder's delay
        return FilePart(b"", first, at, end)
    return FilePart(_counting_frame(head, count), sound, at, end)
