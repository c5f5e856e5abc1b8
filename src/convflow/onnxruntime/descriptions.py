"""Inputs, outputs and metadata, as ONNX Runtime describes them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from convflow.ir.graph import TensorInfo
from convflow.onnxruntime.values import type_name

Sizes: TypeAlias = Sequence[int | str | None]

_NO_VERSION = 2**63 - 1


@dataclass(frozen=True)
class NodeArg:
    """An open size is its name, or None. The shape is empty where the rank is unknown."""

    name: str
    type: str
    _sizes: Sizes

    @property
    def shape(self) -> list[int | str | None]:
        return list(self._sizes)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata_from(fields: dict[str, Any]) -> ModelMetadata:
    metadata = ModelMetadata(**fields)
    if fields["version"] is None:
        metadata.version = _NO_VERSION
    return metadata


def completed_output(
    name: str, kind: str | None, declared: Sizes | None, inferred: TensorInfo, size_names: Collection[object]
) -> tuple[str, str | None, Sizes | None]:
    """What the file declares, filled in with the numbers and the inputs' `size_names` that compiling found."""
    if kind is None and inferred.dtype is not None:
        kind = type_name(inferred.dtype)
    if inferred.shape is None or not (kind or "").startswith("tensor"):
        return name, kind, declared
    found = [size if isinstance(size, int) or size in size_names else None for size in inferred.shape]
    if declared is None or len(declared) != len(found):
        return name, kind, found
    pairs = zip(declared, found, strict=True)
    return name, kind, [ours if theirs is None or isinstance(ours, int) else theirs for theirs, ours in pairs]
