"""The inner loops of every contraction: one panel of weights against rows of staged input."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from convflow.codegen.builder import I8, I64, POINTER, Code, Function, Index, Reg, Type, Variable
from convflow.codegen.prefetching import fetch_some
from convflow.ops.contraction import Lanes, RegisterTile
from convflow.target import Target

_UNROLL = 4


class Multiplication(NamedTuple):
    """The arguments of a multiply function. Offsets and strides count elements.

    `sums[row, column] (+)= source[rows[row] + taps[tap] + step * depth_stride] * weights[tap, step, column]`,
    over all taps and `depth` steps. `rows` and `sums` have room for a whole last register tile.
    As many weights as are used are meanwhile fetched from `ahead` into the cache, for the next call.
    """

    source: Reg
    rows: Reg
    taps: Reg
    weights: Reg
    sums: Reg
    ahead: Reg
    wish_list: Reg
    row_count: Index
    tap_count: Index
    depth: Index
    depth_stride: Index
    weights_tap_stride: Index
    sums_row_stride: Index
    sums_column_stride: Index
    accumulate: Index


@cache
def multiply_function(target: Target, element: Type, tile: RegisterTile, dense_depth: bool) -> Function:
    code = Code(target, [POINTER] * 7 + [I64] * 8)
    job = Multiplication(*code.parameters)
    job = job._replace(depth_stride=1) if dense_depth else job
    # The rows left over go to the lowest tile that holds them.
    heights = range(2, tile.rows, 2)
    done, ahead = Variable(code.index(0)), Variable(job.ahead)
    tiles = code.max((job.row_count + tile.rows // 2) // tile.rows, 1)
    pace = _UNROLL * tile.panel * element.bits // 8 // tiles

    def fetch_ahead() -> None:
        code.prefetch(ahead.value, level=2)
        ahead.value = ahead.value.at(pace, I8)

    with code.loop(0, job.row_count - max(heights, default=0), tile.rows) as first:
        fetch_some(code, job.wish_list)
        _emit_tile(code, job, element, tile, first, tile.rows, _UNROLL if dense_depth else 1, fetch_ahead)
        done.value = code.index(first + tile.rows)
    left = job.row_count - done.value
    for height in heights:
        with code.when((left > height - 2) & (left <= height)):
            _emit_tile(code, job, element, tile, done.value, height, 1)
    return code.finish("multiply")


def _emit_tile(
    code: Code,
    job: Multiplication,
    element: Type,
    tile: RegisterTile,
    first: Index,
    height: int,
    unroll: int,
    meanwhile: Callable[[], None] | None = None,
) -> None:
    vector, columns = element.of(tile.lanes), range(tile.columns)
    rows = [job.source.at(job.rows.load(I64, first + row), element) for row in range(height)]
    totals = [[Variable(code.constant(vector, 0)) for _ in columns] for _ in rows]

    def emit_step(offset: Index, weights: Reg, step: int) -> None:
        if tile.across is Lanes.POSITIONS:
            factors = [weights.load(element, step * tile.panel + column).splat(tile.lanes) for column in columns]
        else:
            factors = [weights.load(vector, step * tile.panel + column * tile.lanes) for column in columns]
        for row, row_totals in zip(rows, totals, strict=True):
            place = row.at(offset, element).at(step, element)
            if tile.across is Lanes.GROUPS:
                inputs = [place.load(vector, column * tile.lanes) for column in columns]
            else:
                inputs = [
                    place.load(element if tile.across is Lanes.OUTPUTS else vector).splat(tile.lanes)
                ] * tile.columns
            for total, x, factor in zip(row_totals, inputs, factors, strict=True):
                total.value = code.multiply_add(x, factor, total.value)

    unrolled = job.depth & -unroll
    with code.loop(0, job.tap_count) as tap:
        start, weights = job.taps.load(I64, tap), job.weights.at(tap * job.weights_tap_stride, element)
        for low, high, count in [(0, unrolled, unroll), (unrolled, job.depth, 1)][: 1 + (unroll > 1)]:
            with code.loop(low, high, count) as depth:
                if meanwhile and count > 1:
                    meanwhile()
                for step in range(count):
                    emit_step(start + depth * job.depth_stride, weights.at(depth * tile.panel, element), step)

    for accumulate in code.either(code.index(job.accumulate).ne(0)):
        place = job.sums.at(first * job.sums_row_stride, element)
        for row_totals in totals:
            for column, total in enumerate(row_totals):
                offset = column * (job.sums_column_stride if tile.across is Lanes.POSITIONS else tile.lanes)
                place.store(total.value + place.load(vector, offset) if accumulate else total.value, offset)
            place = place.at(job.sums_row_stride, element)
