"""convflow: a dataflow tensor engine for convolutional networks.

The names in `__all__` are the public interface. Submodules are internal unless the manual says otherwise.
"""

import typing as _typing

from convflow import optim as optim
from convflow.errors import DeadTensorError as DeadTensorError
from convflow.errors import DeviceError as DeviceError
from convflow.errors import Error as Error
from convflow.errors import InputError as InputError
from convflow.errors import LimitError as LimitError
from convflow.errors import ModelError as ModelError
from convflow.errors import UnsupportedError as UnsupportedError
from convflow.frontend import exports as _exports
from convflow.frontend.calls import constant as constant
from convflow.frontend.calls import placeholder as placeholder
from convflow.frontend.gradients import grad as grad
from convflow.frontend.gradients import gradients as gradients
from convflow.frontend.gradients import value_and_grad as value_and_grad
from convflow.frontend.graph import Graph as Graph
from convflow.frontend.graph import scope as scope
from convflow.frontend.grids.functions import OpType as OpType
from convflow.frontend.grids.grid import Grid as Grid
from convflow.frontend.grids.pointers import GridPointers as GridPointers
from convflow.frontend.loading import load as load
from convflow.frontend.operators import *  # noqa: F403
from convflow.frontend.outputs import Operation as Operation
from convflow.frontend.outputs import Output as Output
from convflow.frontend.program import Program as Program
from convflow.frontend.program import compilations as compilations
from convflow.frontend.program import compile as compile
from convflow.frontend.saving import save as save
from convflow.frontend.streaming.base import Stream as Stream
from convflow.frontend.streaming.opening import stream as stream
from convflow.frontend.structured import cond as cond
from convflow.frontend.structured import while_loop as while_loop
from convflow.frontend.switching import Switch as Switch
from convflow.frontend.switching import control_dependencies as control_dependencies
from convflow.frontend.switching import merge as merge
from convflow.frontend.switching import switch as switch
from convflow.frontend.tracing import jit as jit
from convflow.frontend.training.checkpoints import load_checkpoint as load_checkpoint
from convflow.frontend.training.checkpoints import save_checkpoint as save_checkpoint
from convflow.frontend.variable import Variable as Variable
from convflow.frontend.variable import ref_switch as ref_switch

__version__ = "0.1.0"

if not _typing.TYPE_CHECKING:
    __all__ = ["optim", *_exports.public_names(globals())]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
