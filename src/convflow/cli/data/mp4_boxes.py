"""What an MP4 file says of its tracks' lengths (ISO/IEC 14496-12).

FFmpeg skips a box that it cannot read, and with it any sound that the box lists. Errors here continue a sentence that
begins with the file's name.
"""

import os
import struct
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, BinaryIO

from convflow.cli.data.audio_containers import CUT_SHORT
from convflow.errors import InputError

_DAMAGED = "has a damaged index; download or record it again"
_UNKNOWN_SIZE, _LONG_SIZE = 0, 1
_MOST_BYTES = 1 << 16  # of a box that are read: thousands of edits


@dataclass
class TrackIndex:
    packets: int
    edited_seconds: float | None  # how long its edit list makes it, if its header says so too


class _Box:
    """Its content lies from `start` to `end`."""

    def __init__(self, file: BinaryIO, start: int, end: int) -> None:
        self._file, self.start, self.end = file, start, end

    def children(self, problem: str = _DAMAGED) -> defaultdict[bytes, list["_Box"]]:
        found, at = defaultdict[bytes, list[_Box]](list), self.start
        while at < self.end:
            self._file.seek(at)
            head = self._file.read(min(16, self.end - at))
            if self.start and head == bytes(4):  # QuickTime may close a list so
                break
            size, name, long_size = struct.unpack(">I4sQ", head.ljust(16, b"\0"))
            header, size = (16, long_size) if size == _LONG_SIZE else (8, size)
            size = self.end - at if size == _UNKNOWN_SIZE and not self.start else size
            if not header <= size <= self.end - at:
                raise InputError(problem)
            found[name].append(_Box(self._file, at + header, at + size))
            at += size
        return found

    def child(self, *names: bytes) -> "_Box":
        """The first that has any of those names."""
        children = self.children()
        for name in names:
            if children[name]:
                return children[name][0]
        raise InputError(_DAMAGED)

    def content(self, *layouts: str) -> tuple[str, bytes]:
        """The layout for its version, and what follows that and the flags."""
        self._file.seek(self.start)
        data = self._file.read(min(self.end - self.start, _MOST_BYTES))
        if not data or data[0] >= len(layouts):
            raise InputError(_DAMAGED)
        return f">{layouts[data[0]]}", data[4:]

    def fields(self, *layouts: str) -> tuple[Any, ...]:
        return struct.unpack_from(*self.content(*layouts))


def track_indexes(file: BinaryIO) -> dict[int, TrackIndex]:
    """By the tracks' numbers."""
    top = _Box(file, 0, file.seek(0, os.SEEK_END)).children(CUT_SHORT)
    if len(top[b"ftyp"]) > 1:
        raise InputError("joins several M4A files; give each by itself")
    if not top[b"moov"]:
        raise InputError(CUT_SHORT)
    try:
        (scale,) = top[b"moov"][0].child(b"mvhd").fields("8xI84x", "16xI88x")
        tracks = dict(_track(box, scale) for box in top[b"moov"][0].children()[b"trak"])
        listings = int(any(track.packets for track in tracks.values()))
        for fragment in top[b"moof"]:
            parts = [(part.child(b"tfhd"), part.children()[b"trun"]) for part in fragment.children()[b"traf"]]
            listings += any(runs for _, runs in parts)
            for header, runs in parts:
                tracks[header.fields("I")[0]].packets += sum(run.fields("I", "I")[0] for run in runs)
    except (struct.error, KeyError, ZeroDivisionError):
        raise InputError(_DAMAGED) from None
    if top[b"moof"] and sum(data.end > data.start for data in top[b"mdat"]) > listings:  # some data is in no list
        raise InputError(_DAMAGED)
    return tracks


def _track(track: _Box, scale: int) -> tuple[int, TrackIndex]:
    number, duration = track.child(b"tkhd").fields("8xI4xI", "16xI4xQ")
    media, edited = track.child(b"mdia"), None
    media.child(b"mdhd")
    (packets,) = media.child(b"minf").child(b"stbl").child(b"stsz", b"stz2").fields("4xI")
    for edits in (box for parent in track.children()[b"edts"] for box in parent.children()[b"elst"]):
        layout, data = edits.content("Ii4x", "Qq4x")
        entries = [*struct.iter_unpack(layout, data[4:][: int.from_bytes(data[:4]) * struct.calcsize(layout)])]
        if abs(sum(length for length, _ in entries) - duration) <= len(entries):  # each may have been rounded
            edited = sum(length for length, start in entries if start >= 0) / scale  # the others are pauses
    return number, TrackIndex(packets, edited)
