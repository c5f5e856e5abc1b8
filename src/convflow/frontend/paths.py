"""The paths that users give to the functions that save and load."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from convflow.errors import InputError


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
