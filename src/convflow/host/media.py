"""Decoding the files that a graph is fed."""

import io
import wave
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from convflow.errors import InputError
from convflow.ir.dtypes import Array
from convflow.stopping import paced

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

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


def decode_frames(contents: Array, *, channels: int, bits: int, shrink: int, animated: bool) -> tuple[Array, Array]:
    """As [frames, height, width, channels], and whether the file is a GIF.

    With `channels` 0, it has those of the file. Only a JPEG can `shrink`.
    """
    from PIL import Image

    try:
        with Image.open(file := _file(contents), formats=("BMP", "GIF", "JPEG", "PNG", "WEBP")) as image:
            if is_gif := image.format == "GIF":
                frames = [_pixels(frame, channels or 3, bits) for frame in _painted(image, animated)]
            else:
                still = _with_fourth_byte(image, file) if image.format == "BMP" else image
                channels = channels or (1 if still.mode[0] in "1LI" else 3) + still.has_transparency_data
                # A JPEG's own luminance is its grey, with no detour through RGB.
                still.draft(_MODES[channels], (max(image.width // shrink, 1), max(image.height // shrink, 1)))
                frames = [_pixels(still, channels, bits)]
            return np.stack(frames), np.array(is_gif)
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError):
        raise InputError("its input is not a whole JPEG, PNG, GIF, BMP or WebP file; feed the file's bytes") from None


def _pixels(image: "Image", channels: int, bits: int) -> Array:
    if image.mode[0] == "I":  # 16-bit grey, which Pillow would clip to convert it
        pixels = np.full((image.height, image.width, channels), 65535, np.uint16)
        pixels[..., : 1 if channels < 3 else 3] = np.asarray(image)[..., None]
        return pixels if bits == 16 else (pixels >> 8).astype(np.uint8)
    narrow = np.atleast_3d(np.asarray(image.convert(_MODES[channels])))
    return narrow * np.uint16(257) if bits == 16 else narrow


def _painted(gif: "Image", animated: bool) -> Iterator["Image"]:
    """As in TensorFlow, what is transparent in a frame shows the frame before, or black."""
    from PIL import Image, ImageSequence

    canvas = Image.new("RGBA", gif.size, "black")
    for frame in paced(ImageSequence.Iterator(gif)) if animated else [gif]:
        yield (canvas := Image.alpha_composite(canvas, frame.convert("RGBA")))


def _with_fourth_byte(bitmap: "ImageFile", file: io.BytesIO) -> "Image":
    """TensorFlow takes it for alpha, and Pillow for padding."""
    from PIL import Image

    _, _, start, layout = bitmap.tile[0]
    if not isinstance(layout, tuple) or layout[0] != "BGRX":
        return bitmap
    return Image.frombytes("RGBA", bitmap.size, file.getvalue()[start:], "raw", "BGRA", *layout[1:])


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
