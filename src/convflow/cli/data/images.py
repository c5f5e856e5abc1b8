"""Image files."""

import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from convflow.errors import Error, InputError
from convflow.ir.dtypes import BOOL, Array, is_float, is_integer
from convflow.limits import require_room

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

_BYTES_PER_PIXEL = 32  # as decoded, and on the way to three floats
_PLAIN_MODES = ("L", "LA", "RGB", "RGBA", "F", "I", "I;16", "I;16B", "I;16L")
_ORIENTATION, _BITS_PER_SAMPLE = 0x0112, 0x0102


def _opened(path: Path) -> "ImageFile":
    from PIL import Image

    Image.init()
    return Image.open(path, formats=[name for name in Image.ID if name != "EPS"])  # a program, which Ghostscript runs


def is_image(path: Path) -> bool:
    try:
        with _opened(path):
            return True
    except Exception:  # each of Pillow's readers has errors of its own
        return False


def read_image(path: Path) -> Array:
    """[height, width, channels], upright as a viewer shows it, with the file's own range of values."""
    try:
        with _opened(path) as image:
            _require_nothing_lost(image, path)
            require_room(image.width * image.height * _BYTES_PER_PIXEL, f"reading {path}")
            mode = "L" if image.mode == "1" else "RGBA" if image.has_transparency_data else "RGB"
            pixels = np.atleast_3d(np.asarray(image if image.mode in _PLAIN_MODES else image.convert(mode)))
            # Only now, since Pillow turns a TIFF itself as it decodes it, and then drops the tag.
            orientation = image.getexif().get(_ORIENTATION)
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"cannot read {path} as an image ({error}); it may be cut short, so download or save it again"
        ) from None
    return _upright(pixels.astype(pixels.dtype.newbyteorder("="), copy=False), orientation)


def _require_nothing_lost(image: "ImageFile", path: Path) -> None:
    # The further frames of a camera's JPEG (MPO) are previews, and those of a PSD are its layers.
    if image.format not in ("MPO", "PSD") and (frames := getattr(image, "n_frames", 1)) > 1:
        raise InputError(f"{path} holds {frames} pictures; save the one that you want, or all of them as .npy")
    bits = np.max(getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, 8))
    is_deep = bits > 8 or any(re.search(r";16[BLN]|'RGB', 65535", str(tile[3])) for tile in image.tile)
    if is_deep and image.mode[0] not in "IF":
        raise InputError(f"{path} has 16-bit colour, of which only 8 bits can be read; save it with 8, or as .npy")


def _upright(pixels: Array, orientation: object) -> Array:
    """Pillow's `exif_transpose` also writes the other tags anew, and fails on any that has the wrong type."""
    if isinstance(orientation, str | bytes):
        digit = orientation[:1]
        orientation = ord(digit) % ord("0") if digit else None
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def write_png(file: BinaryIO, array: Array, is_scaled: bool = False) -> None:
    """Values run from 0 to 255, or to 65535 for uint16. The channels may come first or last.

    Values that seem to have another range are refused, unless the array `is_scaled` as the user asked.
    """
    from PIL import Image

    pixels = _as_picture(array)
    if pixels.dtype == BOOL:
        pixels = pixels * np.uint8(255)
    elif not (is_float(pixels.dtype) or is_integer(pixels.dtype)):
        raise InputError(f"{pixels.dtype} values cannot be pixels; save them as .npy")
    elif pixels.dtype != np.uint8 and not (pixels.dtype == np.uint16 and pixels.ndim == 2):
        pixels = _as_bytes(pixels.astype(np.float64), is_float(pixels.dtype), is_scaled)
    Image.fromarray(np.ascontiguousarray(pixels)).save(file, "PNG")


def _as_picture(array: Array) -> Array:
    pixels = array
    while pixels.ndim > 2 and 1 in (pixels.shape[0], pixels.shape[-1]):
        pixels = pixels[0] if pixels.shape[0] == 1 else pixels[..., 0]
    ends = [axis for axis in (0, 2) if pixels.ndim == 3 and pixels.shape[axis] in (3, 4)]
    if not pixels.size or (pixels.ndim != 2 and len(ends) != 1):
        raise InputError(f"an array of shape {list(array.shape)} is not plainly one picture; save it as .npy")
    return np.moveaxis(pixels, ends[0], 2) if ends else pixels


def _as_bytes(values: Array, were_floats: bool, is_scaled: bool) -> Array:
    if not np.isfinite(values).all():
        raise InputError("the pixels include NaN or infinity, which a PNG file cannot hold; save them as .npy")
    steps = np.rint(values)
    clipped = np.count_nonzero((steps < 0) | (steps > 255))
    if not is_scaled and (clipped or (were_floats and values.any() and values.max() < 2)):
        raise InputError(
            f"the pixels run from {values.min():.4g} to {values.max():.4g}, but a PNG file's from 0 to 255; give "
            "--out-scale 255 for a range of 0 to 1, or --out-scale 1 to round and clip them, or save them as .npy"
        )
    if clipped:
        warnings.warn(f"{clipped} values lie outside [0, 255] and were clipped", stacklevel=3)
    return steps.clip(0, 255).astype(np.uint8)
