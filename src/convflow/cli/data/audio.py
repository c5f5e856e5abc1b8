"""Reading audio from files and pipes, whole or block by block. Samples are [frames, channels]."""

import io
import math
import os
import tempfile
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias, cast

import numpy as np

from convflow.cli.data import audio_containers as containers
from convflow.cli.data.flac import flac_part
from convflow.cli.data.m4a import M4aDecoder
from convflow.cli.data.mp3 import mp3_part
from convflow.errors import InputError
from convflow.ir.dtypes import Array, DType, is_integer
from convflow.limits import require_room

AUDIO_IN_WORDS = "WAV, FLAC, OGG, Opus, MP3 or M4A"
_PCM = {"int16": "PCM_16", "int32": "PCM_32"}
_BLOCK_FRAMES, _BLOCK_BYTES = 1 << 16, 1 << 20
_UNCOUNTED = (1 << 63) - 1
_MOST_METADATA_BYTES = 16 << 20
_OTHER_FORMATS = (
    b"fLaC",
    b"OggS",
    b"\x93NUMPY",
    b"ID3\3",
    b"ID3\4",
    b"FORM",
    b".snd",
    b"caff",
    b"riff",
    b"\x1aE\xdf\xa3",
)


class RawSamples:
    """Uncompressed samples, read as they come: from a pipe, or from a WAV file whose header has the wrong size.

    They are interleaved, and `size` bytes long. Full scale is 1, unless `dtype` is their own integer type.
    """

    def __init__(
        self, file: BinaryIO, name: str, dtype: DType | None, header: containers.WavHeader, size: float
    ) -> None:
        self._file, self._name, self._header, self._left, self._held = file, name, header, size, b""
        self.rate, self.channels, self._step = header.rate, header.channels, header.channels * header.width
        if not header.width:
            raise InputError(f"{name} holds compressed samples, which need a file whose header has their true size")
        self.frames = None if size == math.inf else int(size) // self._step
        self._whole = dtype is not None and is_integer(dtype)
        if self._whole and (header.is_float or header.width == 1 or str(dtype) != f"int{8 * header.width}"):
            raise InputError(
                f"{name} holds {8 * header.width}-bit {'floats' if header.is_float else 'samples'}, but the model "
                f"takes {dtype}, and convflow does not rescale them; convert them first"
            )

    def read(self, frames: int) -> Array:
        """Up to so many frames, without waiting for more than one. It returns none only at the end."""
        while frames and len(self._held) < self._step and (more := self._more(frames * self._step - len(self._held))):
            self._held += more
        used = min(len(self._held) // self._step, frames) * self._step
        data, self._held = self._held[:used], self._held[used:]
        return self._decoded(data).reshape(-1, self.channels)

    def _more(self, size: int) -> bytes:
        data = cast(io.BufferedIOBase, self._file).read1(int(min(size, self._left)))
        if not data and 0 < self._left < math.inf:
            raise InputError(f"{self._name} {containers.CUT_SHORT}")
        self._left -= len(data)
        return data

    def _decoded(self, data: bytes) -> Array:
        order, width = self._header.order, self._header.width
        if self._header.is_float or self._whole:
            stored = np.frombuffer(data, f"{order}{'i' if self._whole else 'f'}{width}")
            return stored.astype(f"i{width}" if self._whole else np.float64)
        if width == 1:  # the only size that is unsigned
            return np.asarray(np.frombuffer(data, np.uint8) / 128 - 1)
        words = np.zeros((len(data) // width, 4), np.uint8)
        words[:, 4 - width :] = np.frombuffer(data, np.uint8).reshape(-1, width)[:, :: 1 if order == "<" else -1]
        return np.asarray(words.view("<i4") / float(1 << 31))


class AudioPipe(RawSamples):
    """A rate of 0 is unknown: the data had no WAV header."""

    @staticmethod
    def open(pipe: BinaryIO, name: str, dtype: DType | None, channels: int, bits: int) -> "AudioPipe":
        """A WAV header overrides `channels` and `bits`. Without one, samples are little-endian, and 32 bits floats."""
        start = pipe.read(12)
        if start.startswith(_OTHER_FORMATS) or start[4:8] == b"ftyp":
            raise InputError(f"{name} holds a file's format, but a pipe takes raw samples or WAV; give the file itself")
        if not containers.WAV_START.match(start):
            audio = AudioPipe(
                pipe, name, dtype, containers.WavHeader(0, channels, bits // 8, bits == 32, "<", 0), math.inf
            )
            audio._held = start
            return audio
        try:
            header = containers.read_wav_header(start, pipe)
        except InputError as error:
            raise InputError(f"cannot read the WAV data in {name}: it {error}") from None
        return AudioPipe(pipe, name, dtype, header, math.inf if header.is_open_ended else header.size)

    def _more(self, size: int) -> bytes:
        data = super()._more(size) if self._left else self._past_declared_size()
        if not data and self._held and not self.rate:
            raise InputError(f"{self._name} ends inside a sample; check --bits, and the number of channels")
        return data

    def _past_declared_size(self) -> bytes:
        """Nothing if tags follow, or else more samples, which the writer could not go back to count."""
        rest = self._file.read(5)
        if (
            not rest.strip(b"\0")
            or containers.CHUNK_NAME.match(rest)
            or containers.CHUNK_NAME.match(rest, self._header.size % 2)
        ):
            rest += self._file.read(_MOST_METADATA_BYTES if rest.strip(b"\0") else containers.MOST_FILLER_BYTES)
        end = containers.end_of_metadata(io.BytesIO(rest), 0, self._header)
        if end is None:
            self._left = math.inf
            return rest
        if end < len(rest) or len(rest) > _MOST_METADATA_BYTES:
            raise InputError(f"{self._name} holds more than one WAV file; send raw samples, or give it as a file")
        return b""


class AudioFile:
    """It gives every sample of the file, or an error. Files that were joined end to end are one recording.

    Full scale is 1, unless `dtype` is the file's own integer type. `frames` is a forecast, for showing progress.
    """

    def __init__(self, path: Path, dtype: DType | None, opened: ExitStack) -> None:
        self._path = path
        self._parts = opened.enter_context(closing(_parts(path, dtype)))
        part = next(self._parts)
        self.rate, self.channels, self.frames, self._empty = part.rate, part.channels, part.frames, part.read(0)
        self._part: _Part | None = part

    def read(self, frames: int) -> Array:
        """Up to so many frames. It returns none only at the end."""
        while frames and self._part:
            if len(block := self._part.read(frames)):
                return block
            self._part = next(self._parts, None)
            if self._part and (self._part.rate, self._part.channels) != (self.rate, self.channels):
                raise InputError(f"{self._path} joins recordings of different rates or channels; give each by itself")
        return self._empty


def read_to_end(read: Callable[[int], Array]) -> Array:
    data = bytearray()  # which grows in place, where a list would be copied
    while len(block := read(_BLOCK_FRAMES)):
        data += block.tobytes()
        require_room(len(data), "a whole recording, unless you pass --stream,")  # for it to grow, or be converted
    return np.frombuffer(data, block.dtype).reshape(-1, block.shape[1])


class _Decoder:
    """libsndfile gets a descriptor: it would read a Python file through callbacks, which swallow Ctrl-C."""

    def __init__(self, file: BinaryIO, name: str, dtype: DType | None, opened: ExitStack) -> None:
        import soundfile

        class Sequential(soundfile.SoundFile):  # type: ignore[misc]
            def seekable(self) -> bool:
                return False  # or soundfile seeks after each read, which fails in a FLAC file that has no count

        self._name, self._done = name, 0
        os.lseek(file.fileno(), 0, os.SEEK_SET)
        with self._explaining():
            # A copy, since libsndfile closes the descriptor of a file that it cannot open, whatever it is told.
            self._sound = sound = opened.enter_context(Sequential(os.dup(file.fileno())))
        self.format = sound.format
        whole = dtype is not None and is_integer(dtype)
        if whole and _PCM.get(str(dtype)) != sound.subtype:
            raise InputError(
                f"{name} holds {sound.subtype_info} samples, but the model takes {dtype}, and convflow does not "
                "rescale them; convert the file, or give a .npy file"
            )
        self._dtype = str(dtype) if whole else "float64"
        self.rate, self.channels = int(sound.samplerate), int(sound.channels)
        self.frames = None if sound.frames == _UNCOUNTED else int(sound.frames)

    def read(self, frames: int) -> Array:
        if self.frames is not None:  # the FLAC decoder takes tags after the last frame for damage
            frames = min(frames, self.frames - self._done)
        with self._explaining():
            block = np.asarray(self._sound.read(frames, self._dtype, always_2d=True))
        self._done += len(block)
        if len(block) < frames and self.frames is not None:
            raise InputError(f"{self._name} {containers.CUT_SHORT}")
        return block

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        import soundfile

        try:
            yield
        except soundfile.SoundFileError as error:
            reason = str(getattr(error, "error_string", error)).rstrip(".")
            raise InputError(
                f"cannot read {self._name} as audio ({reason}); "
                f"it may be cut short, so give a whole {AUDIO_IN_WORDS} file"
            ) from None


_Part: TypeAlias = _Decoder | M4aDecoder | RawSamples


def _parts(path: Path, dtype: DType | None) -> Generator[_Part]:
    """A reader for each of the files that were joined to make this one, as a rule one. Each is closed by the next."""
    with path.open("rb") as file:
        start, size = 0, file.seek(0, os.SEEK_END)
        while True:
            with ExitStack() as opened:
                end, part = _part(file, start, size, str(path), dtype, opened)
                yield part
            if (start := end) == size:
                return


def _part(
    file: BinaryIO, start: int, size: int, name: str, dtype: DType | None, opened: ExitStack
) -> tuple[int, _Part]:
    """Where the part that begins at `start` ends, and its reader."""
    file.seek(start)
    head, header, mp3, flac = file.read(12), None, None, None
    if head[4:8] == b"ftyp" and not start:
        return size, M4aDecoder(file, name, dtype, opened)
    try:
        if containers.WAV_START.match(head):
            header, first = containers.read_wav_header(head, file), file.tell()
            length, end = containers.wav_extent(file, header)
        elif mp3 := mp3_part(file, start):
            end = mp3.end
        elif head.startswith(b"OggS"):
            end = containers.ogg_end(file, start)
        else:
            end = (flac := flac_part(file, start)).end
    except InputError as error:
        raise InputError(f"{name} {error}") from None
    # libsndfile reads on to the end of a file that is shorter than its header says, but never past the size in it.
    if header and (length > header.size or (header.width and length < header.size)):
        if length > header.size and header.width and not header.is_open_ended:
            _warn_of_more(name)
        file.seek(first)
        return end, RawSamples(file, name, dtype, header, length)
    if flac and flac.header:
        _warn_of_more(name)
    alone = file
    prefix, start, stop, _ = mp3 or flac or (b"", start, end, end)
    if prefix or stop - start < size:
        alone = opened.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        alone.write(prefix)
        file.seek(start)
        alone.writelines(file.read(min(_BLOCK_BYTES, stop - at)) for at in range(start, stop, _BLOCK_BYTES))
        alone.flush()
    decoder = _Decoder(alone, name, dtype, opened)
    if not (header or mp3 or head.startswith(b"OggS") or decoder.format == "FLAC"):  # nothing has shown it to be whole
        raise InputError(f"{name} is not a plain {AUDIO_IN_WORDS} file, but {decoder.format}; convert it to one")
    return end, decoder


def _warn_of_more(name: str) -> None:
    warnings.warn(f"{name} holds more samples than its header says; all are read", stacklevel=1)
