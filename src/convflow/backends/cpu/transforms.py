"""Fast convolution along one axis: Winograd's minimal filtering, and FFT tiles.

Both make a tile of outputs from few products: inputs and taps are taken to some *points*, multiplied there, and
brought back. A strided filter is one filter for each phase of the input, and a dilated one works on interleaved
sequences.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache, cached_property
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.polynomial import polynomial

from convflow.ir.dtypes import Array

# By the count of products. Each number stands for a pair of points, plus and minus, which share most of their
# arithmetic. Infinity is always a point, and 0 is one where the count is even. Short binary fractions, spread
# evenly around 1, keep the rounding errors least. More than 8 points are accurate enough on noise, but multiply a
# real vocoder's error by four.
_POINTS = {
    4: (1,),
    5: (0.5, 1.25),
    6: (0.625, 1.5),
    7: (0.25, 0.8125, 2),
    8: (0.5, 1, 2),
}
POINT_COUNTS = tuple(_POINTS)
FFT_LENGTHS = (32, 64)


class Matrices(NamedTuple):
    """`outputs @ ((taps @ filter) * (inputs @ data))` is the correlation."""

    inputs: Array
    taps: Array
    outputs: Array


@dataclass(frozen=True)
class Transform(ABC):
    """A longer filter is cut into `pieces` of as many taps as outputs, which share the transformed inputs."""

    outputs: int
    taps: int
    pieces: int = 1

    widest_range: ClassVar[int]
    """How many times its window's mean magnitude the largest of a tile may be, for an output's error to stay under
    1e-4 of the sum of its own terms' sizes."""
    least_tiles: ClassVar[int]
    """With no more than these, the larger weights cost more than the fewer products save."""

    @property
    def inputs(self) -> int:
        return self.outputs + self.taps - 1

    @property
    @abstractmethod
    def points(self) -> int: ...

    @property
    @abstractmethod
    def matrices(self) -> Matrices: ...

    @cached_property
    def amplification(self) -> float:
        """By how much a relative error in the sums of products grows in the result, for uncorrelated data."""
        inputs, taps, outputs = (np.square(matrix) for matrix in self.matrices)
        return math.sqrt((outputs @ (inputs.sum(1) * taps.sum(1))).mean() / self.taps)

    def transform_filter(self, w: Array, stride: int) -> Array:
        """From [taps, ...] to [points, pieces * stride, ...], in float64."""
        padded = np.zeros((self.pieces * self.taps * stride, *w.shape[1:]))
        padded[: len(w)] = w
        pieces = padded.reshape(self.pieces, self.taps, -1)
        transformed: Array = (self.matrices.taps @ pieces).swapaxes(0, 1)
        return transformed.reshape(self.points, self.pieces * stride, *w.shape[1:])


class Winograd(Transform):
    """F(outputs, taps). Its points are values of polynomials: pairs of opposite ones first, and infinity last."""

    widest_range = 16  # an error is at most some 5e-6 of what the terms would sum to at the largest magnitude
    least_tiles = 2

    @property
    def points(self) -> int:
        return self.inputs

    @property
    def pairs(self) -> int:
        return len(_POINTS[self.points])

    @property
    def matrices(self) -> Matrices:
        return _winograd_matrices(self.outputs, self.taps)


class Fft(Transform):
    """Its points are the two real bins, and three for each complex one, whose product takes three real ones."""

    widest_range = 96  # likewise, 6e-7
    least_tiles = 4

    @property
    def points(self) -> int:
        return self.inputs // 2 * 3 - 1

    @property
    def matrices(self) -> Matrices:
        return _fft_matrices(self.outputs, self.taps)


@cache
def _fft_matrices(outputs: int, taps: int) -> Matrices:
    """(a + ib)(c + id) is c(a + b) - b(c + d), plus i times c(a + b) + a(d - c). The taps take the division."""
    length = outputs + taps - 1
    angles = 2 * np.pi * np.outer(np.arange(length // 2 + 1), np.arange(length)) / length
    cos, sin = np.cos(angles), np.sin(angles)

    def planes(*complex_bins: Array) -> Array:
        return np.vstack([cos[[0, -1]], np.stack(complex_bins, 1)[1:-1].reshape(-1, length)])

    return Matrices(
        planes(cos - sin, cos, -sin),
        planes(cos, sin - cos, cos + sin)[:, :taps] / length,
        planes(2 * (cos - sin), -2 * sin, -2 * cos).T[:outputs],
    )


@cache
def _winograd_matrices(outputs: int, taps: int) -> Matrices:
    count = outputs + taps - 1
    points = [sign * float(point) for point in _POINTS[count] for sign in (1, -1)] + [0.0] * (count % 2 == 0)

    def powers(length: int) -> Array:
        return np.vstack([np.vander(points, length, increasing=True), np.eye(length)[-1]])

    # Lagrange's basis, left monic: its denominators go to the filter, which is transformed only once.
    basis = [polynomial.polyfromroots([other for other in points if other != point]) for point in points]
    scales = [*(polynomial.polyval(point, row) for point, row in zip(points, basis, strict=True)), 1]
    inputs = np.array([*(np.append(row, 0) for row in basis), polynomial.polyfromroots(points)])
    return Matrices(inputs, powers(taps) / np.array(scales)[:, None], powers(outputs).T)
