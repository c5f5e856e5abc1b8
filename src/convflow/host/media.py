"""Decoding the files that a graph is fed."""

import io
import wave

import numpy as np

from convflow.errors import InputError
from convflow.ir.dtypes import Array
from convflow.stopping import paced

_IMAGE_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def _file(contents: Array) -> io.BytesIO:
    return io.BytesIO(contents.item().encode(errors="surrogateescape"))


def decode_image(data: Array, *, pixel_format: str) -> Array:
    """As [height, width, channels]; empty if the bytes are no image, as ONNX specifies."""
    from PIL import Image

    grey = pixel_format == "Grayscale"
    try:
        with Image.open(io.BytesIO(data.tobytes()), formats=_IMAGE_FORMATS) as image:
            narrow = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if image.mode[0] == "I" else image
            pixels = np.asarray(narrow.convert("L" if grey else "RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return np.zeros((0, 0, 1 if grey else 3), np.uint8)
    return pixels[..., None] if grey else pixels[..., :: -1 if pixel_format == "BGR" else 1]


def decode_frames(contents: Array, *, channels: int, bits: int, shrink: int, animated: bool) -> Array:
    """As [frames, height, width, channels]. With `channels` 0, it has those of the file; only a JPEG can `shrink`."""
    from PIL import Image, ImageSequence

    try:
        with Image.open(_file(contents), formats=("BMP", "GIF", "JPEG", "PNG", "WEBP")) as image:
            if not channels:
                has_alpha = image.has_transparency_data and image.format != "GIF"
                is_grey = image.mode[0] in "1LI" and image.format != "GIF"
                channels = (1 if is_grey else 3) + has_alpha
            # A JPEG's own luminance is its grey, with no detour through RGB.
            image.draft(_MODES[channels], (max(image.width // shrink, 1), max(image.height // shrink, 1)))
            frames = []
            for frame in paced(ImageSequence.Iterator(image)) if animated and image.format == "GIF" else [image]:
                if frame.mode[0] == "I":
                    pixels = np.full((frame.height, frame.width, channels), 65535, np.uint16)
                    pixels[..., : 1 if channels < 3 else 3] = np.asarray(frame)[..., None]
                    frames.append(pixels if bits == 16 else (pixels >> 8).astype(np.uint8))
                else:
                    pixels = np.atleast_3d(np.asarray(frame.convert(_MODES[channels])))
                    frames.append(pixels * np.uint16(257) if bits == 16 else pixels)
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError):
        raise InputError("its input is not a whole JPEG, PNG, GIF, BMP or WebP file; feed the file's bytes") from None
    return np.stack(frames)


def decode_wav(contents: Array, *, channels: int, samples: int) -> tuple[Array, Array]:
    """[samples, channels] and the rate. Missing samples are zeros, and missing channels repeat the last."""
    try:
        with wave.open(_file(contents)) as file:
            if file.getsampwidth() != 2:
                raise InputError(f"it reads 16-bit samples, but the file's have {8 * file.getsampwidth()} bits")
            data = np.frombuffer(file.readframes(file.getnframes()), "<i2")
            data, rate = data.reshape(file.getnframes(), file.getnchannels()), file.getframerate()
    except InputError:
        raise
    except (wave.Error, EOFError, RuntimeError, ValueError):
        raise InputError("its input is not a whole WAV file of PCM samples; feed the file's bytes") from None
    if channels >= 0:
        data = data[:, np.minimum(np.arange(channels), data.shape[1] - 1)]
    if samples >= 0:
        data = np.pad(data[:samples], [(0, max(samples - len(data), 0)), (0, 0)])
    return data / np.float32(32768), np.array(rate, np.int32)
