"""NumPy's files: whole, or for arrays that arrive piece by piece and need not fit in memory."""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError
from types import SimpleNamespace
from typing import IO, Any, BinaryIO

import numpy as np

from convflow.errors import InputError
from convflow.ir.dtypes import STRING, Array
from convflow.limits import require_room

_DAMAGED = (ValueError, MemoryError, EOFError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error)


def _not_whole(path: Path, kind: str, error: Exception, writer: str) -> InputError:
    return InputError(
        f"{path} is not a whole {kind} file of numbers ({error}); "
        f"download it again if it was cut short, or write it with numpy.{writer}"
    )


def read_npy(path: Path) -> Array:
    try:
        with path.open("rb") as file:
            require_room(path.stat().st_size, f"reading {path}")
            return np.lib.format.read_array(file, allow_pickle=False)
    except _DAMAGED as error:
        raise _not_whole(path, ".npy", error, "save") from None


def read_npz(path: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            require_room(sum(member.file_size for member in archive.infolist()), f"reading {path}")
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                for name in archive.namelist()
            }
    except (*_DAMAGED, RuntimeError) as error:
        raise _not_whole(path, ".npz", error, "savez") from None


def storable(array: Array) -> Array:
    """The format has no name for bfloat16 and its kin, so they are widened, which loses nothing."""
    if array.dtype == STRING:
        return array.astype(str)
    if array.dtype.type.__module__ != "numpy":
        return array.astype(np.int8 if "int" in array.dtype.name else np.float32)
    return array


def write_npy(file: IO[bytes], array: Array) -> None:
    # Given a real file, NumPy writes through C's stdio, and loses the cause of a failure such as a full disk.
    plain: Any = SimpleNamespace(write=file.write)
    np.lib.format.write_array(plain, storable(array), allow_pickle=False)


def write_npz(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    # numpy.savez takes the names as keywords, so it cannot store one called "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_npy(member, array)


def flattened(results: Mapping[str, Any]) -> dict[str, Array]:
    """The tensors of a sequence `y` become `y.0`, `y.1`, ...; an empty optional has none."""
    arrays: dict[str, Array] = {}
    for name, result in results.items():
        if isinstance(result, list):
            arrays |= {f"{name}.{index}": item for index, item in enumerate(result)}
        elif result is not None:
            arrays[name] = result
    return arrays


_BLOCK_BYTES = 4 << 20


class Spool:
    """Keeps the pieces in `file`, time first: only their total length tells where each belongs in a .npy file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._length = file, 0

    def append(self, piece: Array, axis: int) -> None:
        if piece.dtype == STRING:
            raise InputError("strings cannot be written piece by piece; drop --stream, or choose other --outputs")
        self._is_scalar = not piece.ndim
        piece, axis = np.atleast_1d(storable(piece)), axis % max(piece.ndim, 1)
        if piece.shape[axis] or not self._length:
            self._dtype, self._before, self._after = piece.dtype, piece.shape[:axis], piece.shape[axis + 1 :]
        self._file.write(np.moveaxis(piece, axis, 0).tobytes())
        self._length += piece.shape[axis]

    def write_npy(self, file: IO[bytes]) -> None:
        shape = () if self._is_scalar else (*self._before, self._length, *self._after)
        np.lib.format.write_array_header_1_0(file, {"descr": self._dtype.str, "fortran_order": False, "shape": shape})
        # In the file, each of the `rows` holds a `cell` of bytes for every step of time.
        rows, cell = math.prod(self._before), math.prod(self._after) * self._dtype.itemsize
        start, steps = file.tell(), max(_BLOCK_BYTES // max(rows * cell, 1), 1)
        self._file.seek(0)
        for step in range(0, self._length if rows * cell else 0, steps):
            block = np.frombuffer(self._file.read(steps * rows * cell), f"V{cell}").reshape(-1, rows)
            for row in range(rows):
                file.seek(start + (row * self._length + step) * cell)
                file.write(block[:, row].tobytes())


def write_spooled_npz(file: BinaryIO, spools: Mapping[str, Spool], folder: Path) -> None:
    """A member of an archive cannot seek, so each passes through a temporary file in `folder`."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, spool in spools.items():
            with tempfile.TemporaryFile(dir=folder) as whole, archive.open(f"{name}.npy", "w", force_zip64=True) as to:
                spool.write_npy(whole)
                whole.seek(0)
                shutil.copyfileobj(whole, to)
