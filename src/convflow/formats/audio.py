"""Audio files, whole or block by block. Samples are [frames, channels]."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from convflow.errors import InputError
from convflow.ir.dtypes import Array, DType, is_float, is_integer

MAX_CHANNELS = 8
_MAX_WAV_BYTES = (1 << 32) - 4096  # its header counts in 32 bits
UNKNOWN_WAV_BYTES = 0x7F000000  # programs that write to a pipe declare this much or more
_PCM = {"int16": "PCM_16", "int32": "PCM_32"}
WAV_BITS = {16: "PCM_16", 24: "PCM_24", 32: "FLOAT"}


def _missing_bytes(path: Path) -> int:
    """libsndfile reads half a WAV or Ogg file as a shorter recording, without a word."""
    with path.open("rb") as file:
        start, size, end = file.read(12), os.fstat(file.fileno()).st_size, 0
        if start.startswith(b"RIFF"):
            while len(header := file.read(8)) == 8:
                length = int.from_bytes(header[4:], "little")
                if header.startswith(b"data"):
                    end = file.tell() + length if length < UNKNOWN_WAV_BYTES else 0
                    break
                file.seek(length + length % 2, os.SEEK_CUR)
        elif start.startswith(b"OggS"):
            file.seek(0)
            while len(header := file.read(27)) == 27 and header.startswith(b"OggS"):
                end = file.tell() + header[26] + sum(file.read(header[26]))  # a page lists its segments' lengths
                file.seek(end)
    return max(end - size, 0)


class AudioFile:
    """Full scale is 1, unless `dtype` is the file's own integer type."""

    def __init__(self, path: Path, dtype: DType | None, closing: ExitStack) -> None:
        import soundfile

        self._path = path
        if missing := _missing_bytes(path):
            raise InputError(f"{path} is cut short, by at least {missing:,} bytes; download or record it again")
        with self._explaining():
            self._file = file = closing.enter_context(soundfile.SoundFile(closing.enter_context(path.open("rb"))))
        whole = dtype is not None and is_integer(dtype)
        if whole and _PCM.get(str(dtype)) != file.subtype:
            raise InputError(
                f"{path} holds {file.subtype_info} samples, but the model takes {dtype}, and convflow does not "
                "rescale them; convert the file, or give a .npy file"
            )
        self._dtype = str(dtype) if whole else "float64"
        self.rate, self.channels, self.frames = int(file.samplerate), int(file.channels), int(file.frames)

    def read(self, frames: int = -1) -> Array:
        """By default, all that is left."""
        with self._explaining():
            return np.asarray(self._file.read(frames, self._dtype, always_2d=True))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        import soundfile

        try:
            yield
        except (soundfile.SoundFileError, ValueError, MemoryError) as error:
            reason = str(getattr(error, "error_string", error)).rstrip(".")
            raise InputError(
                f"cannot read {self._path} as audio ({reason}); "
                "it may be cut short, so give a whole WAV, FLAC or OGG file"
            ) from None


def read_audio(path: Path, dtype: DType | None) -> tuple[Array, int]:
    """The samples and the rate."""
    with ExitStack() as closing:
        file = AudioFile(path, dtype, closing)
        return file.read(), file.rate


class Quantizer:
    """To float32 for 32 bits, else to the upper bits of int32. `close` warns of all the samples that clipped."""

    def __init__(self, bits: int) -> None:
        self._bits, self._clipped = bits, 0

    def quantized(self, frames: Array) -> Array:
        if is_float(frames.dtype):
            frames = frames.astype(np.float64, order="C")
            if not np.isfinite(frames).all():
                raise InputError("the samples include NaN or infinity, which a WAV file cannot hold; save them as .npy")
        elif frames.dtype == np.int16:
            frames = np.ascontiguousarray(frames) / 32768
        else:
            raise InputError(f"{frames.dtype} samples have no agreed scale in a WAV file; save them as .npy")
        if self._bits == 32:
            return frames.astype(np.float32)
        self._clipped += int(np.count_nonzero(np.abs(frames) > 1))
        full_scale = 1 << (self._bits - 1)
        steps: Array = np.clip(np.rint(frames * full_scale), -full_scale, full_scale - 1)
        return steps.astype(np.int32) << (32 - self._bits)

    def close(self) -> None:
        if self._clipped:
            warnings.warn(f"{self._clipped} samples lie outside [-1, 1] and were clipped", stacklevel=2)


class WavWriter(Quantizer):
    """The first block sets the number of channels, and `close` completes the header."""

    def __init__(self, file: BinaryIO, rate: int, bits: int) -> None:
        super().__init__(bits)
        self._file, self._rate, self._bytes = file, rate, 0
        self._sound: Any = None

    def write(self, frames: Array) -> None:
        import soundfile

        self._bytes += frames.size * self._bits // 8
        if self._bytes > _MAX_WAV_BYTES:
            raise InputError("a WAV file holds at most 4 GiB; write .npy, or raw samples with --stream -o -")
        try:
            if self._sound is None:
                form = self._rate, frames.shape[1], WAV_BITS[self._bits]
                self._sound = soundfile.SoundFile(self._file.fileno(), "w", *form, format="WAV", closefd=False)
            self._sound.write(self.quantized(frames))
        except (soundfile.SoundFileError, AssertionError) as error:  # soundfile asserts that all was written
            reason = getattr(error, "error_string", "a short write").rstrip(".")
            raise OSError(f"{reason} (the disk may be full)") from None

    def close(self) -> None:
        if self._sound is not None:
            self._sound.close()
        super().close()


def write_wav(file: BinaryIO, samples: Array, rate: int, bits: int = 16) -> None:
    """32 bits are floats. Axes of size 1 are dropped; of two that remain, the short one is the channels."""
    frames = np.atleast_1d(np.squeeze(samples))
    if frames.ndim > 2 or (frames.ndim == 2 and sum(size <= MAX_CHANNELS for size in frames.shape) != 1):
        raise InputError(f"an array of shape {list(samples.shape)} is not plainly one recording; save it as .npy")
    writer = WavWriter(file, rate, bits)
    try:
        writer.write(frames[:, None] if frames.ndim == 1 else frames.T if frames.shape[0] < frames.shape[1] else frames)
    finally:
        writer.close()
