"""NumPy's files."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from convflow.errors import InputError
from convflow.ir.dtypes import Array


def read_npy(path: Path) -> Array:
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, MemoryError) as error:
        raise InputError(f"{path} is not a whole .npy file of numbers ({error}); write it with numpy.save") from None


def write_npy(file: BinaryIO, array: Array) -> None:
    np.lib.format.write_array(file, array, allow_pickle=False)


def write_npz(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    # numpy.savez takes the names as keywords, so it cannot store one called "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
