"""How far a stream looks ahead and back."""

from fractions import Fraction

import numpy as np

from convflow.ir.dtypes import Array
from convflow.ir.graph import Value
from convflow.transforms.streaming.flow import Flow, is_recurrent
from convflow.transforms.streaming.trends import Trends

_POSITIONS = np.arange(1 << 13)  # enough for every phase of the strides


def delay_and_field(flow: Flow) -> tuple[int, int | None]:
    """The most input samples that an output waits for beyond its own place, and the most that it spans."""
    trends = Trends(flow.lengths)
    delay, field = 0, 1
    for output in flow.region.outputs:
        # For each position of the output: the first and last of each value that it reads, and the last it waits for.
        rates: dict[Value, Fraction] = {output: Fraction(1)}
        lows: dict[Value, Array] = {output: _POSITIONS}
        highs, waits = dict(lows), dict(lows)
        for node in reversed(flow.reaches):
            for result in (value for value in node.outputs if value in rates):
                for operand, reach in flow.moving_operands(node):
                    first, last, head = (trends.values(size)[-1] for size in (reach.first, reach.last, reach.head))
                    low = (lows[result] * reach.step + first) // reach.per
                    high, wait = ((ends[result] * reach.step + last) // reach.per for ends in (highs, waits))
                    rates[operand] = rates[result] * reach.step / reach.per
                    lows[operand] = np.minimum(lows.get(operand, low), low)
                    highs[operand] = np.maximum(highs.get(operand, high), high)
                    waits[operand] = np.maximum(np.maximum(waits.get(operand, wait), wait), head - 1)
        for piece in (value for value in flow.pieces if value in rates):
            step, per = rates[piece].as_integer_ratio()
            # An output that stops short of the end also waits until it is known to exist.
            cropped = trends.values(flow.length(piece)) - trends.values(flow.length(output)) * step // per
            delay = max(delay, int((waits[piece] - _POSITIONS * step // per).max()), int(cropped[1:].max()))
            field = max(field, int((highs[piece] - lows[piece]).max()) + 1)
    remembers = any(is_recurrent(node, flow.axes[flow.made_by(node)[0]]) for node in flow.reaches)
    return delay, None if remembers else field
