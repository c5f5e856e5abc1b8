"""Audio files."""

import warnings
from pathlib import Path
from typing import BinaryIO

import numpy as np

from convflow.errors import InputError
from convflow.ir.dtypes import Array, DType, is_float, is_integer

_MAX_CHANNELS = 8
_PCM = {"int16": "PCM_16", "int32": "PCM_32"}
WAV_BITS = {16: "PCM_16", 24: "PCM_24", 32: "FLOAT"}


def read_audio(path: Path, dtype: DType | None) -> tuple[Array, int]:
    """[frames, channels] and the rate. Full scale is 1, unless `dtype` is the file's own integer type."""
    import soundfile

    try:
        with path.open("rb") as raw, soundfile.SoundFile(raw) as file:
            whole = dtype is not None and is_integer(dtype)
            if whole and _PCM.get(str(dtype)) != file.subtype:
                raise InputError(
                    f"{path} holds {file.subtype_info} samples, but the model takes {dtype}, and convflow does not "
                    "rescale them; convert the file, or give a .npy file"
                )
            return file.read(dtype=str(dtype) if whole else "float64", always_2d=True), file.samplerate
    except (soundfile.SoundFileError, ValueError, MemoryError) as error:
        if isinstance(error, InputError):
            raise
        reason = str(getattr(error, "error_string", error)).rstrip(".")
        raise InputError(f"cannot read {path} as audio ({reason}); give a whole WAV, FLAC or OGG file") from None


def write_wav(file: BinaryIO, samples: Array, rate: int, bits: int = 16) -> None:
    """32 bits are floats. Axes of size 1 are dropped; of two that remain, the short one is the channels."""
    import soundfile

    frames = np.atleast_1d(np.squeeze(samples))
    if frames.ndim > 2 or (frames.ndim == 2 and sum(size <= _MAX_CHANNELS for size in frames.shape) != 1):
        raise InputError(f"an array of shape {list(samples.shape)} is not plainly one recording; save it as .npy")
    if frames.ndim == 2 and frames.shape[0] < frames.shape[1]:
        frames = frames.T
    if is_float(frames.dtype):
        frames = frames.astype(np.float64)
        if not np.isfinite(frames).all():
            raise InputError("the samples include NaN or infinity, which a WAV file cannot hold; save them as .npy")
    elif frames.dtype == np.int16:
        frames = frames / 32768
    else:
        raise InputError(f"{frames.dtype} samples have no agreed scale in a WAV file; save them as .npy")
    if bits < 32:
        if clipped := np.count_nonzero(np.abs(frames) > 1):
            warnings.warn(f"{clipped} samples lie outside [-1, 1] and were clipped", stacklevel=2)
        full_scale = 1 << (bits - 1)
        frames = np.clip(np.rint(frames * full_scale), -full_scale, full_scale - 1).astype(np.int32) << (32 - bits)
    soundfile.write(file, frames, rate, subtype=WAV_BITS[bits], format="WAV")
