"""The sound in an M4A or MP4 file, decoded by FFmpeg, which is made to stop at damage instead of hiding it."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO

import numpy as np

from convflow.cli.data.audio_containers import CUT_SHORT
from convflow.cli.data.mp4_boxes import TrackIndex, track_indexes
from convflow.errors import InputError
from convflow.ir.dtypes import Array, DType, is_integer

# A stated duration may count the encoder's delay, and follow a clock that drifts from the samples'.
_SLACK_SECONDS, _LEAST_SHARE = 0.3, 0.98
_EQUAL_PACKETS = ("aac", "alac")
_SPARE_PACKETS = 4  # an encoder's delay is up to three, and its padding one
_TOO_LITTLE = "is damaged: it holds less sound than it states; download or record it again"


class M4aDecoder:
    def __init__(self, file: BinaryIO, path: str, dtype: DType | None, opened: ExitStack) -> None:
        try:
            import av
        except ImportError:
            raise InputError(f"{path} is an M4A file, which needs PyAV: pip install 'convflow[m4a]'") from None
        if dtype is not None and is_integer(dtype):
            raise InputError(f"{path} holds compressed samples, but the model takes {dtype}; convert it to WAV")
        self._path = path
        try:
            self._indexes = track_indexes(file)
        except InputError as error:
            raise InputError(f"{path} {error}") from None
        with self._explaining():
            # By name, since FFmpeg would read a Python file through callbacks; `file:` keeps it from being an address.
            container = opened.enter_context(av.open(f"file:{path}", format="mp4", metadata_errors="ignore"))
            tracks = container.streams.audio
            if len(tracks) != 1:
                raise InputError(f"{path} holds {len(tracks)} sound tracks; give a file with one")
            if not tracks[0].codec_context:
                raise InputError(f"{path} holds sound in a format that cannot be decoded; convert it to WAV")
            tracks[0].codec_context.options = {"err_detect": "crccheck+bitstream+buffer+explode"}
            self._decoded = self._audio_frames(container, tracks[0])
            # The header of HE-AAC may state half the rate, so the first frame is asked.
            if (first := next(self._decoded, None)) is None:
                raise InputError(f"{path} {CUT_SHORT}")
        self.rate, self.channels = first.sample_rate, len(first.layout.channels)
        self.frames = int((tracks[0].duration or 0) * (tracks[0].time_base or 0) * self.rate) or None
        self._held = self._samples(first)

    def read(self, frames: int) -> Array:
        blocks, count = [self._held], len(self._held)
        with self._explaining():
            while count < frames and (frame := next(self._decoded, None)):
                blocks.append(self._samples(frame))
                count += len(blocks[-1])
        samples = np.concatenate(blocks)
        self._held = samples[frames:]
        return samples[:frames]

    def _audio_frames(self, container: Any, track: Any) -> Iterator[Any]:
        packets, reached, seconds, longest = 0, 0, 0.0, 0.0
        for packet in container.demux(track):
            if packet.is_corrupt:
                raise InputError(f"{self._path} {CUT_SHORT}")
            if packet.size:
                packets, reached = packets + 1, (packet.pts or 0) + (packet.duration or 0)
            for frame in packet.decode():
                seconds += frame.samples / frame.sample_rate
                longest = max(longest, frame.samples / frame.sample_rate)
                yield frame
        if packets < track.frames and reached < (track.duration or 0):  # an edit may leave the last packets out
            raise InputError(f"{self._path} {CUT_SHORT}")
        if seconds + _SLACK_SECONDS < _LEAST_SHARE * (track.duration or 0) * (track.time_base or 0):
            raise InputError(f"{self._path} {_TOO_LITTLE}")
        if (index := self._indexes.get(track.id)) and track.codec_context.name in _EQUAL_PACKETS:
            self._require_all(index, seconds, longest)

    def _require_all(self, index: TrackIndex, seconds: float, packet_seconds: float) -> None:
        """FFmpeg drops the packets that lie past any of the file's stated lengths."""
        stored, slack = index.packets * packet_seconds, _SPARE_PACKETS * packet_seconds
        if seconds >= stored - slack:
            return
        if index.edited_seconds is None or abs(seconds - index.edited_seconds) > slack:
            raise InputError(f"{self._path} {_TOO_LITTLE}")
        warnings.warn(
            f"{self._path} is trimmed to {seconds:.2f} of the {stored:.2f} seconds that it stores", stacklevel=1
        )

    def _samples(self, frame: Any) -> Array:
        if (frame.sample_rate, len(frame.layout.channels)) != (self.rate, self.channels):
            raise InputError(f"{self._path} changes its rate or channels midway; convert it to WAV")
        stored = frame.to_ndarray()
        samples = (stored.T if frame.format.is_planar else stored.reshape(-1, self.channels)).astype(np.float64)
        if stored.dtype.kind == "f":
            return np.asarray(samples)
        return np.asarray(samples / 2.0 ** (8 * stored.itemsize - 1) - (stored.dtype.kind == "u"))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        import av

        try:
            yield
        except av.FFmpegError as error:
            raise InputError(
                f"cannot read {self._path} as audio ({error.strerror}); it is damaged, so download or record it again"
            ) from None
