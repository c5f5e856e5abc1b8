"""Structured control flow: the `If` and `While` nodes of a typed graph, and the functions that build them."""

from convflow.ops.control.blanks import zeros
from convflow.ops.control.branches import cond, condition_of, for_each_option, settled
from convflow.ops.control.loops import element_at, scan, while_loop
from convflow.ops.control.nodes import Control, If, While
from convflow.ops.control.outputs import OpenRank, as_output

__all__ = [
    "Control",
    "If",
    "OpenRank",
    "While",
    "as_output",
    "cond",
    "condition_of",
    "element_at",
    "for_each_option",
    "scan",
    "settled",
    "while_loop",
    "zeros",
]
