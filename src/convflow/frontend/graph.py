"""The graph as users hold it."""

import difflib
from collections.abc import Callable

from convflow.errors import InputError
from convflow.ir.graph import SourceGraph, Value


class Graph:
    """A dataflow graph. `cf.load` returns one, and `cf.compile` makes it runnable."""

    def __init__(self) -> None:
        self._digest: str | None = None
        self._read: Callable[[], SourceGraph] | None = None
        self._parsed: SourceGraph | None = None

    @classmethod
    def _of_file(cls, digest: str, source: SourceGraph | Callable[[], SourceGraph]) -> "Graph":
        """`digest` identifies the content, so that a cached program can stand in for reading it."""
        graph = cls()
        graph._digest = digest
        graph._parsed, graph._read = (source, None) if isinstance(source, SourceGraph) else (None, source)
        return graph

    @property
    def _source(self) -> SourceGraph:
        if self._parsed is None:
            if self._read is None:
                raise InputError("this graph is empty; get one from cf.load")
            self._parsed = self._read()
        return self._parsed

    def _tensor(self, name: str) -> Value:
        tensors = self._source.tensors
        if name not in tensors:
            near = difflib.get_close_matches(name, tensors, n=3)
            hint = f"; did you mean {' or '.join(map(repr, near))}?" if near else ""
            raise InputError(f"the graph has no tensor named {name!r}{hint}")
        return tensors[name]
