"""How a program returns a value whose rank depends on the branches taken."""

from dataclasses import dataclass

from convflow.errors import UnsupportedError
from convflow.ir import sizes
from convflow.ir.dtypes import FLOAT32
from convflow.ir.graph import Value
from convflow.ir.sizes import Dim, Shape
from convflow.ops import views
from convflow.ops.builder import current
from convflow.ops.choices import (
    UNDEFINED,
    Bundle,
    Choice,
)
from convflow.ops.control.blanks import empty
from convflow.ops.control.branches import for_each_option, settled


@dataclass(frozen=True)
class OpenRank(views.Reshape):
    """Marks a program's output of which the first `absent` axes, all of size 1, are to be dropped."""

    absent: Dim

    def marked_shape(self) -> Shape:
        """With -1 for each axis to drop."""
        return tuple(sizes.select(sizes.less(axis, self.absent), -1, size) for axis, size in enumerate(self.shape))


def as_output(value: Value) -> Value:
    """What a program returns for a value."""
    value = settled(value)
    if isinstance(value, Bundle):
        raise UnsupportedError("a list of tensors, or its flow, cannot be an output; fetch what stacks or reads it")
    if not isinstance(value, Choice):
        return value
    if value is UNDEFINED:  # a check fails before it is reached
        return empty(FLOAT32, 1)
    rank = max(option.stored.rank for option in value.options)
    (padded,) = for_each_option(value, lambda x: [views.expand_dims(x, range(rank - x.rank))], apart=False)
    absent = sizes.total(option.condition * (rank - option.stored.rank) for option in value.options)
    return current().add_node(OpenRank(padded.shape, absent), [padded], [padded.type])[0]
