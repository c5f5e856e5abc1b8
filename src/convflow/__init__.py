"""convflow: a dataflow tensor engine for convolutional networks.

The names in `__all__` are the public interface. Submodules are internal unless the manual says otherwise.
"""

from convflow.errors import DeadTensorError, DeviceError, Error, InputError, LimitError, ModelError, UnsupportedError
from convflow.frontend.graph import Graph
from convflow.frontend.loading import load
from convflow.frontend.program import Program, compilations, compile

__version__ = "0.1.0"

__all__ = [
    "DeadTensorError",
    "DeviceError",
    "Error",
    "Graph",
    "InputError",
    "LimitError",
    "ModelError",
    "Program",
    "UnsupportedError",
    "compilations",
    "compile",
    "load",
]
