"""Winograd's input and output transforms along one axis of a tile in scratch memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from convflow.codegen.builder import F32, I64, POINTER, Code, Function, Index, Reg, Variable
from convflow.ops.winograd import Winograd
from convflow.target import Target


class Pass(NamedTuple):
    """The arguments of a transform. Strides count elements.

    `data` is [outer, positions, rows, width], its rows `pitch` apart. `planes` is [points, outer, tiles, rows, width],
    dense but for the stride between points.
    """

    data: Reg
    planes: Reg
    outer: Index
    tiles: Index
    rows: Index
    width: Index
    pitch: Index
    outer_stride: Index
    point_stride: Index
    accumulate: Index = 0


def _start(target: Target) -> tuple[Code, Pass]:
    code = Code(target, [POINTER] * 2 + [I64] * 8, I64)
    return code, Pass(*code.parameters)


@contextmanager
def _each_vector(code: Code, job: Pass, transform: Winograd) -> Iterator[tuple[Reg, Reg, Index]]:
    """Yields where a tile's vector is in the data and in the first plane, and the stride between positions."""
    step = job.rows * job.pitch
    with code.loop(0, job.outer) as outer, code.loop(0, job.tiles) as tile, code.loop(0, job.rows) as row:
        data = job.data.at(outer * job.outer_stride + tile * transform.outputs * step + row * job.pitch, F32)
        planes = job.planes.at(((outer * job.tiles + tile) * job.rows + row) * job.width, F32)
        with code.loop(0, job.width, code.target.lanes(4)) as lane:
            yield data.at(lane, F32), planes.at(lane, F32), step


def weighted_sum(factors: Sequence[float], vectors: Sequence[Reg]) -> Reg:
    terms = sorted(((float(f), v) for f, v in zip(factors, vectors, strict=True) if f), key=lambda term: term[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for factor, vector in terms[1:]:
        if abs(factor) == 1:
            total = total + vector if factor == 1 else total - vector
        else:
            total = total.code.multiply_add(vector, factor, total)
    return total


@cache
def input_transform(target: Target, transform: Winograd, of_gradient: bool = False) -> Function:
    """The gradient of the outputs takes the transpose of their transform."""
    code, job = _start(target)
    matrix = transform.matrices.outputs.T if of_gradient else transform.matrices.inputs
    with _each_vector(code, job, transform) as (data, planes, step):
        values = [data.load(F32.of(target.lanes(4)), index * step) for index in range(matrix.shape[1])]
        for point in range(0, 2 * transform.pairs, 2):
            # The rows of two opposite points agree in every other place and are opposite in the rest.
            same = weighted_sum(matrix[point] * (abs(matrix[point] - matrix[point + 1]) < 1e-9), values)
            opposite = weighted_sum(matrix[point] * (abs(matrix[point] + matrix[point + 1]) < 1e-9), values)
            planes.store(same + opposite, point * job.point_stride)
            planes.store(same - opposite, (point + 1) * job.point_stride)
        for point in range(2 * transform.pairs, transform.points):
            planes.store(weighted_sum(matrix[point], values), point * job.point_stride)
    code.leave(0)
    return code.finish("winograd_input")


@cache
def output_transform(target: Target, transform: Winograd, may_accumulate: bool) -> Function:
    """The function returns whether any result is NaN or infinite."""
    code, job = _start(target)
    vector, paired = F32.of(target.lanes(4)), 2 * transform.pairs
    poison = Variable(code.constant(vector, 0))
    for accumulate in code.either(code.index(job.accumulate).ne(0)) if may_accumulate else [False]:
        with _each_vector(code, job, transform) as (data, planes, step):
            values = [planes.load(vector, point * job.point_stride) for point in range(transform.points)]
            pairs = list(zip(values[:paired:2], values[1:paired:2], strict=True))
            by_parity = [a + b for a, b in pairs], [a - b for a, b in pairs]
            results = [
                weighted_sum([*row[:paired:2], *row[paired:]], [*by_parity[index % 2], *values[paired:]])
                for index, row in enumerate(transform.matrices.outputs)
            ]
            for index, result in enumerate(results):
                data.store(result + data.load(vector, index * step) if accumulate else result, index * step)
            # Zero times anything finite is zero.
            poison.value = code.multiply_add(weighted_sum([1] * len(results), results), 0, poison.value)
    code.leave(poison.value.ne(0).any().to(I64))
    return code.finish("winograd_output")
