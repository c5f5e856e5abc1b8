"""`cf.load`."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from convflow import progress
from convflow.api.files.model_files import Bytes, Content, File, Neighbours, from_hub, main_file, open_file
from convflow.api.graph.graph import Graph, graph_of, model_of
from convflow.api.graph.model import GraphModel
from convflow.digests import digest_of_array, digest_of_bytes
from convflow.errors import InputError, LimitError, ModelError
from convflow.importers import hub
from convflow.importers.formats import impostor, is_tensorflow
from convflow.ir.dtypes import Array
from convflow.ir.graph import SourceGraph
from convflow.limits import require_memory, within_means, without_collecting
from convflow.runtime import cache
from convflow.system import host

_KEPT_BYTES = 128 << 20  # a larger file is parsed again if need be


def load(model: str | os.PathLike[str] | bytes, signature: str | None = None) -> Graph:
    """Open an ONNX or TensorFlow model from a path, from its bytes, or from `hf://owner/repo/path/file.onnx`.

    `signature` chooses among those of a SavedModel; by default it is "serving_default", or the only one.
    A model that has been read before is parsed only if a program turns out not to be in the cache.
    """
    content: Content
    address = None
    if isinstance(model, bytes | bytearray | memoryview):
        content = Bytes(bytes(model), "the given bytes", None)
    elif isinstance(model, str) and model.startswith(hub.SCHEME):
        address, path = from_hub(model)
        content = open_file(path)
    elif isinstance(model, str | os.PathLike):
        content = open_file(main_file(Path(model)))
    else:
        raise InputError(f"a model is a path, a hub address or bytes, not {type(model).__name__}")
    if not isinstance(signature, str | None):
        raise InputError(f"signature must be a name, not {type(signature).__name__}")
    files = _Files(content, Neighbours(content.path, address), signature)
    key = cache.key_of("valid", content.digest, signature)
    entry = cache.read(key)
    if entry and files.are_as_before(entry[0]["name"], entry[0]["neighbours"]):
        return _loaded(files, entry[0]["is_onnx"])
    source = files.parse()
    graph = _loaded(files, files.is_onnx, source)
    if not files.external:  # which only parsing finds
        header = {"name": files.name, "neighbours": files.neighbours.digests(), "is_onnx": files.is_onnx}
        cache.write(key, header, is_public=model_of(graph).is_public)
    return graph


def _loaded(files: "_Files", is_onnx: bool, source: SourceGraph | None = None) -> Graph:
    model = GraphModel(files.digest(), source or files.parse)
    model.onnx_file, model.recipe = files.onnx_file if is_onnx else None, (_loaded, (files, is_onnx))
    model.is_public = files.are_public()
    model.read_again = files.parse if is_onnx and files.is_large and not files.external else None
    return graph_of(model)


class _Files:
    """`is_onnx`, and the digests of the `external` tensors of such a model, are known once it is parsed.

    A pickled one holds all that was read, and no path.
    """

    def __init__(self, main: Content, neighbours: Neighbours, signature: str | None) -> None:
        self._main, self.neighbours, self._signature = main, neighbours, signature
        self.name = main.path.name if main.path else None
        self.is_onnx, self.is_large = False, isinstance(main, File) and main.size > _KEPT_BYTES
        self.external: list[str] = []
        self._carried: dict[str, Array] = {}

    def are_as_before(self, name: str | None, digests: dict[str, str | None]) -> bool:
        """A checkpoint is found by the main file's name, so that counts too where there is one."""
        if digests and name != self.name:
            return False
        for neighbour in digests:
            self.neighbours.open(neighbour)
        return self.neighbours.digests() == digests

    def are_public(self) -> bool:
        paths = [content.path for content in (self._main, *self.neighbours.opened.values()) if content]
        return not self.external and all(path and host.is_public(path) for path in paths)

    def digest(self) -> str:
        """Of all that the graph is read from."""
        others = [self._signature, *self.external, *self.neighbours.digests().values()]
        return cache.key_of(self._main.digest, others) if any(others) else self._main.digest

    def onnx_file(self) -> tuple[bytes, Path | None]:
        if self._main.path or not self._carried:
            return self._main.read(), self._main.path
        from convflow.importers.onnx.tensors import CarriedFiles

        return CarriedFiles(self._carried).embedded_in(self._main.read()), None

    def parse(self) -> SourceGraph:
        try:
            with within_means("read"), progress.stage("reading the model"), without_collecting():
                held = [self._main.read()]  # so that parsing can let go of the bytes
                require_memory(2 * len(held[0]))
                return self._tensorflow(held.pop()) if is_tensorflow(held[0]) else self._onnx(held)
        except ModelError as error:
            raise ModelError(f"cannot load {self._main.name}: {error}") from None
        except LimitError as error:
            raise LimitError(f"cannot load {self._main.name}: {error}") from None

    def _tensorflow(self, data: bytes) -> SourceGraph:
        from convflow.importers.tensorflow.files import read_model

        @functools.cache
        def read(name: str) -> bytes | None:
            content = self.neighbours.open(name)
            return content.read() if content else None

        return read_model(data, self.name, read, self._signature)

    def _onnx(self, held: list[bytes]) -> SourceGraph:
        if verdict := impostor(held[0]):
            raise ModelError(f"it is {verdict}")
        from convflow.importers.onnx.reader import read_model
        from convflow.importers.onnx.tensors import CarriedFiles, NotedFiles

        noted = NotedFiles(self._main.path, self.neighbours.fetch) if self._main.path else None
        source, external = read_model(held.pop(), CarriedFiles(self._carried) if self._carried else noted)
        if noted and noted.keys:
            self._carried = dict(zip(noted.keys, external, strict=True))
        if self._signature is not None:
            raise InputError("an ONNX model has no signatures; leave the signature out")
        self.is_onnx, self.external = True, [*map(digest_of_array, external)]
        return source


def interface_of(graph: Graph, read: Callable[[], bytes]) -> dict[str, Any]:
    """`read` gives the bytes that `graph` was loaded from."""
    if entry := cache.read(cache.key_of("interface", model_of(graph).digest)):
        return dict(entry[0])
    from convflow.importers.onnx.metadata import read_interface

    data = read()
    interface = read_interface(data)
    # Keyed by what was read, in case the file was replaced meanwhile.
    cache.write(cache.key_of("interface", digest_of_bytes(data)), interface, is_public=model_of(graph).is_public)
    return interface
