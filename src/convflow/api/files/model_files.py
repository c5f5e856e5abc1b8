"""The paths that users give: finding a model's files, and holding on to them until they are parsed."""

import contextlib
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from convflow.digests import digest_of_bytes, digest_of_source
from convflow.errors import InputError, ModelError, ModelNotFoundError
from convflow.importers.folders import beside
from convflow.importers.formats import TABLE_MAGIC
from convflow.importers.hub import HubFile, NotInRepositoryError
from convflow.limits import require_memory
from convflow.system import host


def checked_path(path: object, remedy: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be the name of a file, not {type(path).__name__}; {remedy}")
    return Path(path)


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turns a failure to write into an error that names the path."""
    if not path.name:
        raise InputError(f"cannot write {path}: it is a folder; name a file in it")
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {path}: {getattr(error, 'strerror', error)}; choose another path") from None


_HELD_BYTES = 16 << 20
_SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt")
_MODEL_SUFFIXES = (".meta", ".pb", ".pbtxt", ".onnx", ".keras", ".h5", ".tflite")


class Bytes:
    def __init__(self, data: bytes, name: str, path: Path | None) -> None:
        self._data, self.name, self.path = data, name, path
        self.digest = digest_of_bytes(data)

    def read(self) -> bytes:
        return self._data

    def __reduce__(self) -> Any:
        return Bytes, (self._data, os.path.basename(self.name), None)


class File:
    """Held open rather than in memory, so that it can still be read after it is deleted or replaced."""

    def __init__(self, path: Path) -> None:
        self.name, self.path = str(path), path
        self._file = host.open_plain(path)
        weakref.finalize(self, self._file.close)
        self.size = os.fstat(self._file.fileno()).st_size
        self.digest = digest_of_source(partial(host.read_at, self._file), self.size)

    def read(self) -> bytes:
        size, step = os.fstat(self._file.fileno()).st_size, 1 << 30
        require_memory(size * (1 + (size > step)))
        data = b"".join(host.read_at(self._file, min(step, size - start), start) for start in range(0, size, step))
        if digest_of_bytes(data) != self.digest:
            raise ModelError(f"{self.name} has changed since it was loaded; load it again")
        return data

    def __reduce__(self) -> Any:
        return Bytes, (self.read(), self.path.name, None)


Content = Bytes | File


def open_file(path: Path) -> Content:
    try:
        return File(path) if path.stat().st_size > _HELD_BYTES else Bytes(path.read_bytes(), str(path), path)
    except FileNotFoundError:
        raise ModelNotFoundError(f"{path} does not exist; check the path") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {getattr(error, 'strerror', error)}; give the model's file") from None


def main_file(path: Path) -> Path:
    """Of a SavedModel's folder, or of a checkpoint that is given by its folder, its prefix or any of its files."""
    with contextlib.suppress(OSError):
        if path.is_dir():
            return _in_folder(path)
        if not path.exists() or path.suffix.startswith(".data-") or _is_checkpoint(path):
            metas = (path.with_name(f"{prefix}.meta") for prefix in (path.name, path.stem))
            return next(filter(Path.is_file, metas), path)
    return path


def _is_checkpoint(path: Path) -> bool:
    if not path.is_file():  # a pipe can be read only once
        return False
    with path.open("rb") as file:
        file.seek(-len(TABLE_MAGIC), os.SEEK_END)
        return file.read() == TABLE_MAGIC


def _in_folder(folder: Path) -> Path:
    for name in _SAVED_MODELS:
        if (folder / name).is_file():
            return folder / name
    found = [path for path in sorted(folder.iterdir()) if path.suffix in _MODEL_SUFFIXES or path.name == "model.json"]
    found += [path.parent for name in _SAVED_MODELS for path in sorted(folder.glob(f"*/{name}"))]
    if len(found) == 1 and found[0].suffix == ".meta":
        return found[0]
    hint = f", such as {' or '.join(map(str, found[-3:]))}" if found else ""
    raise ModelError(f"{folder} is a folder with no saved_model.pb in it; give the model's file{hint}")


def from_hub(address: str) -> tuple[HubFile, Path]:
    """The model's main file, pinned so that its neighbours come from the same commit, and its local copy."""
    given = HubFile.at(address)
    files = [given] if given.path.name else []
    if given.path.suffix not in _MODEL_SUFFIXES:  # it may be a SavedModel's folder
        files += [replace(given, path=given.path / name) for name in _SAVED_MODELS]
    failures = []
    for file in files:
        try:
            return file.pinned(copy := file.download()), copy
        except NotInRepositoryError as failure:
            failures.append(failure)
    raise failures[0]


class Neighbours:
    """The files beside a model's main one. Each is opened once, so that parsing later sees what loading saw."""

    def __init__(self, main: Path | None, address: HubFile | None) -> None:
        self._main, self._address = main, address
        self.opened: dict[str, Content | None] = {}

    def __reduce__(self) -> Any:
        return Neighbours, (None, None), {"opened": self.opened}

    def fetch(self, name: str) -> None:
        if self._address:
            replace(self._address, path=self._address.path.parent / name).download()

    def open(self, name: str) -> Content | None:
        if self._main is None:
            return self.opened.setdefault(name, None)
        if name not in self.opened:
            try:
                path = beside(self._main, name, self.fetch)
                exists = os.path.isfile(path) and name != self._main.name
            except NotInRepositoryError:
                exists = False
            self.opened[name] = open_file(path) if exists else None
        return self.opened[name]

    def digests(self) -> dict[str, str | None]:
        return {name: content.digest if content else None for name, content in self.opened.items()}
