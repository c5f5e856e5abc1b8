"""NumPy's files, for arrays that arrive piece by piece and need not fit in memory."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np

from convflow.errors import InputError
from convflow.formats.arrays import storable
from convflow.ir.dtypes import STRING, Array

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
