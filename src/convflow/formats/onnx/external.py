"""Tensors whose data is in other files. A model names those files, so it must not be able to name just any."""

import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import onnx

from convflow.errors import ModelError


class ExternalFiles:
    """The files in the folder of `model`. `fetch` is asked to put a missing one there, by its relative name."""

    def __init__(self, model: Path, fetch: Callable[[str], object] | None = None) -> None:
        self._folder, self._fetch = model.parent, fetch
        # The hub's cache links both a model and its data into one other folder.
        self._allowed = {model.parent.resolve(), model.resolve().parent}

    def read(self, tensor: onnx.TensorProto) -> bytes:
        details = {entry.key: entry.value for entry in tensor.external_data}
        location = details.get("location", "")
        try:
            path = self._find(location)
            with path.open("rb") as file:
                size, start = os.fstat(file.fileno()).st_size, int(details.get("offset", 0))
                length = int(details.get("length", 0)) or size - start
                if not 0 <= start <= start + length <= size:
                    raise ValueError(f"it has {size} bytes, not {length} from offset {start} on; download it again")
                file.seek(start)
                return file.read(length)
        except (OSError, ValueError, RuntimeError, TypeError) as error:
            raise ModelError(f"the file {location!r} of tensor {tensor.name!r} cannot be read: {error}") from None

    def embed(self, message: Any) -> None:
        """Move the data of every tensor within a part of a model into the tensor itself."""
        if not isinstance(message, onnx.TensorProto):
            for field, value in message.ListFields():
                for part in () if field.message_type is None else [value] if hasattr(value, "ListFields") else value:
                    self.embed(part)
        elif message.data_location == onnx.TensorProto.EXTERNAL:
            message.raw_data = self.read(message)
            message.ClearField("data_location")
            message.ClearField("external_data")

    def _find(self, location: str) -> Path:
        relative = PurePosixPath(location)
        path = self._folder / relative
        if not relative.is_absolute() and ".." not in relative.parts:
            if self._fetch and not path.exists():
                self._fetch(str(relative))
            path = path.resolve()
            if any(map(path.is_relative_to, self._allowed)):
                if not path.is_file():
                    raise ValueError(f"there is no such file in {self._folder}; put it beside the model")
                return path
        raise ValueError("it lies outside the model's folder; move it there, and save the model again")
