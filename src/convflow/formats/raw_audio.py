"""Audio through pipes: interleaved little-endian samples, which are integers of 16 or 24 bits or floats of 32."""

import io
import warnings
import wave
from typing import Any, BinaryIO

import numpy as np

from convflow.errors import InputError
from convflow.formats.audio import UNKNOWN_WAV_BYTES, Quantizer
from convflow.ir.dtypes import Array, DType, is_integer


class AudioPipe:
    """If the data begin with a WAV header, that overrides `rate`, `channels` and `bits`. A rate of 0 is unknown.

    Full scale is 1, unless `dtype` is the samples' own integer type.
    """

    frames = None

    def __init__(
        self, pipe: io.BufferedIOBase, name: str, dtype: DType | None, rate: int, channels: int, bits: int
    ) -> None:
        self._pipe, self._name, self._held, self._left = pipe, name, pipe.read(12), float("inf")
        self.rate, self.channels, self._width, self._is_float = rate, channels, bits // 8, bits == 32
        if self._held.startswith((b"fLaC", b"OggS", b"RF64", b"\x93NUMPY")):
            raise InputError(f"{name} holds a file's format, but a pipe takes raw samples or WAV; give the file itself")
        if self._held.startswith(b"RIFF") and self._held.endswith(b"WAVE"):
            self._read_header()
        self._whole = dtype is not None and is_integer(dtype)
        if self._whole and (self._is_float or str(dtype) != f"int{8 * self._width}"):
            raise InputError(
                f"{name} holds {8 * self._width}-bit {'floats' if self._is_float else 'samples'}, but the model "
                f"takes {dtype}, and convflow does not rescale them; convert them first"
            )

    def _read_header(self) -> None:
        start: Any = _Rewound(self._held, self._pipe)
        try:
            with wave.open(start, "rb") as header:
                self.channels, self._width, self.rate, frames = header.getparams()[:4]
            if self._width not in (2, 3, 4):
                raise wave.Error(f"{8 * self._width}-bit samples")
        except (wave.Error, EOFError, RuntimeError) as error:
            raise InputError(
                f"cannot read the WAV data in {self._name} ({str(error) or 'it ends early'}); "
                "send 16-bit WAV or raw samples, or give the file itself"
            ) from None
        self._held, self._is_float = b"", False
        if 0 < (size := frames * self.channels * self._width) < UNKNOWN_WAV_BYTES:
            self._left = size

    def read(self, frames: int) -> Array:
        """Up to so many frames, without waiting for more than one. It returns none only at the end."""
        step, data = self.channels * self._width, self._held
        while len(data) < step and (more := self._pipe.read1(int(min(frames * step - len(data), self._left)))):
            data += more
            self._left -= len(more)
        if 0 < len(data) < step:
            warnings.warn(f"{self._name} ends inside a sample, which is dropped; check --bits", stacklevel=2)
            data = b""
        used = min(len(data) // step, frames) * step
        self._held = data[used:]
        return self._decoded(data[:used]).reshape(-1, self.channels)

    def _decoded(self, data: bytes) -> Array:
        if self._is_float or self._whole:
            return np.frombuffer(data, "<f4" if self._is_float else f"<i{self._width}")
        words = np.zeros((len(data) // self._width, 4), np.uint8)
        words[:, 4 - self._width :] = np.frombuffer(data, np.uint8).reshape(-1, self._width)
        return np.asarray(words.view("<i4") / float(1 << 31))


class _Rewound:
    """A pipe, with the bytes that were taken from it put back."""

    def __init__(self, taken: bytes, pipe: io.BufferedIOBase) -> None:
        self._taken, self._pipe = io.BytesIO(taken), pipe

    def read(self, size: int) -> bytes:
        start = self._taken.read(size)
        return start + self._pipe.read(min(size - len(start), 1 << 20))


class RawWriter(Quantizer):
    def __init__(self, pipe: BinaryIO, bits: int) -> None:
        super().__init__(bits)
        self._pipe = pipe

    def write(self, frames: Array) -> None:
        words = self.quantized(frames).ravel()
        octets = words.astype(words.dtype.newbyteorder("<"), copy=False).view(np.uint8).reshape(-1, 4)
        self._pipe.write(octets[:, 4 - self._bits // 8 :].tobytes())
        self._pipe.flush()
