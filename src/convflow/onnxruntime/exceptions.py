"""ONNX Runtime's exception classes. Each is also a convflow error, so that handlers for either work."""

# ruff: noqa: N818
from convflow import errors

__all__ = [
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoaded",
    "NoModel",
    "NoSuchFile",
    "NotFound",
    "NotImplemented",
    "RuntimeException",
]


class Fail(errors.Error, RuntimeError):
    """A run could not be finished."""


class InvalidArgument(errors.InputError):
    """A name, type or shape is wrong."""


class NoSuchFile(errors.ModelNotFoundError):
    """The model's file does not exist."""


class InvalidProtobuf(errors.ModelError):
    """The model cannot be read."""


class InvalidGraph(errors.ModelError):
    """The model's nodes do not fit together."""


class NotImplemented(errors.UnsupportedError):
    """The model needs something that convflow lacks."""


class RuntimeException(errors.LimitError):
    """A run needs more memory than there is."""


class EPFail(errors.DeviceError):
    """The device cannot be used."""


class EngineError(errors.Error):
    """Never raised; handlers name it."""


class ModelLoaded(errors.Error):
    """Never raised; handlers name it."""


class NoModel(errors.Error):
    """Never raised; handlers name it."""


class NotFound(errors.Error):
    """Never raised; handlers name it."""


_KINDS: dict[type[errors.Error], type[errors.Error]] = {
    errors.ModelNotFoundError: NoSuchFile,
    errors.UnsupportedError: NotImplemented,
    errors.LimitError: RuntimeException,
    errors.DeviceError: EPFail,
}


def translated(error: errors.Error, otherwise: type[errors.Error]) -> errors.Error:
    """`otherwise` is for faults of the model or its inputs, whose class depends on the stage that found them."""
    kind = next((theirs for ours, theirs in _KINDS.items() if isinstance(error, ours)), otherwise)
    return kind(str(error))
