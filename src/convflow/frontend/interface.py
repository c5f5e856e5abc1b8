"""An ONNX file's own account of its inputs, outputs and metadata, cached so that a warm start parses nothing."""

import hashlib
from collections.abc import Callable
from typing import Any

from convflow.frontend.graph import Graph
from convflow.runtime import cache


def interface_of(graph: Graph, read: Callable[[], bytes]) -> dict[str, Any]:
    """`read` gives the bytes that `graph` was loaded from."""
    if entry := cache.read(cache.key_of("interface", graph._digest)):
        return dict(entry[0])
    from convflow.formats.onnx.interface import read_interface

    data = read()
    interface = read_interface(data)
    # Keyed by what was read, in case the file was replaced meanwhile.
    cache.write(cache.key_of("interface", hashlib.sha256(data).hexdigest()), interface)
    return interface
