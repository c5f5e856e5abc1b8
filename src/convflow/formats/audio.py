"""Audio files."""

import warnings
from typing import BinaryIO

import numpy as np

from convflow.errors import InputError
from convflow.ir.dtypes import Array, is_float

_MAX_CHANNELS = 8


def write_wav(file: BinaryIO, samples: Array, rate: int) -> None:
    """As 16-bit PCM. Axes of size 1 are dropped; of two that remain, the short one is the channels."""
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
        if clipped := np.count_nonzero(np.abs(frames) > 1):
            warnings.warn(f"{clipped} samples lie outside [-1, 1] and were clipped", stacklevel=2)
        frames = np.clip(np.rint(frames * 32768), -32768, 32767).astype(np.int16)
    elif frames.dtype != np.int16:
        raise InputError(f"{frames.dtype} samples have no agreed scale in a WAV file; save them as .npy")
    soundfile.write(file, frames, rate, subtype="PCM_16", format="WAV")
