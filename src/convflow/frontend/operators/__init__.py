"""The array operators. Given arrays they compute now, and given `Output`s they add to that graph.

A name in the `__all__` of one of these modules is public as `cf.name`; it is listed nowhere else.
"""

# ruff: noqa: F403
import typing

from convflow.frontend import exports
from convflow.frontend.operators.axes import *
from convflow.frontend.operators.bands import *
from convflow.frontend.operators.convolution import *
from convflow.frontend.operators.creation import *
from convflow.frontend.operators.data_types import *
from convflow.frontend.operators.elementwise import *
from convflow.frontend.operators.indexing import *
from convflow.frontend.operators.manipulation import *
from convflow.frontend.operators.normalization import *
from convflow.frontend.operators.pooling import *
from convflow.frontend.operators.products import *
from convflow.frontend.operators.sorting import *
from convflow.frontend.operators.statistics import *

if not typing.TYPE_CHECKING:
    __all__ = exports.public_names(globals())
