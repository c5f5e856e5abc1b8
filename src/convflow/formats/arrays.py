"""NumPy's files."""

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

_DAMAGED = (ValueError, MemoryError, EOFError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error)


def _not_whole(path: Path, kind: str, error: Exception, writer: str) -> InputError:
    return InputError(
        f"{path} is not a whole {kind} file of numbers ({error}); "
        f"download it again if it was cut short, or write it with numpy.{writer}"
    )


def read_npy(path: Path) -> Array:
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except _DAMAGED as error:
        raise _not_whole(path, ".npy", error, "save") from None


def read_npz(path: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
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
