"""The names that ONNX Runtime defines in its extension module."""

# ruff: noqa: F401, F403
from convflow.onnxruntime.descriptions import ModelMetadata, NodeArg
from convflow.onnxruntime.environment import get_all_providers, get_available_providers, get_device
from convflow.onnxruntime.exceptions import *
from convflow.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
