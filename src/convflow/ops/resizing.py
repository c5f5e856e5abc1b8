"""Resizing, one axis at a time. Coordinates are float32 unless the data is float64, as in other engines: where
a sample falls exactly between two elements, the rounding decides which is nearest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import numpy as np

from convflow.ir import sizes
from convflow.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType, compute_dtype, is_float, is_integer
from convflow.ir.graph import Value
from convflow.ir.sizes import Dim
from convflow.ops import elementwise as ew
from convflow.ops import views
from convflow.ops.activations import clip
from convflow.ops.base import Gradients
from convflow.ops.builder import refuse, require
from convflow.ops.facts import size_from
from convflow.ops.indexing import take
from convflow.ops.joining import pad
from convflow.ops.marks import with_gradient
from convflow.ops.proportional import Proportional
from convflow.ops.reductions import reduce
from convflow.ops.sliding import unfold
from convflow.ops.sources import iota
from convflow.ops.windows import Reach

_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_CHOICES = {
    "mode": ("nearest", "linear", "cubic"),
    "coordinates": (*_CENTRED, "asymmetric", "align_corners", "tf_half_pixel_for_nn", "tf_crop_and_resize"),
    "rounding": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "floor_unless_shrinking"),
}
_LARGEST = 2.0**60  # floats are held to this before they become int64


@dataclass(frozen=True)
class ResizeOptions:
    """The meanings are those of ONNX's Resize. `outside` fills what a crop takes from beyond the input."""

    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    cubic_slope: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    outside: float = 0


@dataclass(frozen=True)
class Scaling:
    """One axis becomes `count` elements, `scale` (a float32 scalar) for each of the input's.

    `whole` is the scale if it is known to be a whole number. `crop` is a start and an end, as fractions.
    """

    count: Dim
    scale: Value
    whole: int | None = None
    crop: tuple[Value, Value] | None = None


def _real(size: Dim, dtype: DType = FLOAT32) -> Value:
    return ew.as_value(size, dtype)


def as_count(length: Value) -> Dim:
    return size_from(ew.cast(ew.where(ew.less(0, length), ew.minimum(length, _LARGEST), 0), INT64), lower=0)


def to_size(size: Dim, count: Dim) -> Scaling:
    require(sizes.at_least(count, 0), "cannot resize to the negative size ", count)
    whole = 1 if count == size else sizes.floor_divide(count, size)
    if isinstance(whole, int) and whole > 0 and whole * size == count:
        return Scaling(count, _real(whole), whole)
    return Scaling(count, ew.divide(_real(count), _real(sizes.maximum(size, 1))))


def by_scale(size: Dim, scale: Value) -> Scaling:
    """To `floor(size * scale)`, with the product in float32. A constant scale keeps that a formula of the size."""
    scale = ew.cast(scale, FLOAT32)
    is_valid = ew.bitwise_and(ew.less(0, scale), ew.less(scale, _LARGEST))
    require(size_from(is_valid), "the scales must be positive and finite")
    if scale.constant is not None:
        number = float(scale.constant)
        ratio = Fraction(number).limit_denominator(4096)
        if ratio.denominator == 1 and ratio == number:
            return Scaling(size * ratio.numerator, scale, ratio.numerator)
        # A scale that is this little below its fraction still rounds up to each whole product.
        if isinstance(size, sizes.Size) and np.float32(ratio) == number and number >= ratio * (1 - 2.0**-25):
            return Scaling(size * ratio.numerator // ratio.denominator, scale)
    return Scaling(as_count(ew.multiply(scale, size)), scale)


def to_fit(shape: Sequence[Dim], limits: Sequence[Dim], cover: bool) -> list[Scaling]:
    """One scale for all axes: the largest that stays within the limits, or the least that covers them."""
    scale, *others = (to_size(size, limit).scale for size, limit in zip(shape, limits, strict=True))
    for other in others:
        scale = ew.maximum(scale, other) if cover else ew.minimum(scale, other)
    return [Scaling(as_count(ew.add(ew.multiply(scale, size), 0.5)), scale) for size in shape]


def resize(x: Value, scalings: Mapping[int, Scaling], options: ResizeOptions) -> Value:
    """Interpolated integers are rounded and saturate, except that plain linear ones round toward zero."""
    for name, choices in _CHOICES.items():
        if getattr(options, name) not in choices:
            raise refuse(f"unknown {name} {getattr(options, name)!r}; use one of {', '.join(choices)}")
    if x.dtype == BOOL and options.mode != "nearest":
        raise refuse("cannot interpolate ", x, "; cast it to a number first")
    changing = {axis: scaling for axis, scaling in scalings.items() if scaling.whole != 1 or scaling.crop}
    for axis, scaling in changing.items():
        has_source = sizes.either(sizes.at_least(x.shape[axis], 1), sizes.equal(scaling.count, 0))
        require(has_source, f"cannot resize axis {axis} of ", x, ", which is empty")
    repeats = {axis: s.whole for axis, s in changing.items() if s.whole and _only_repeats(s.whole, options)}
    real = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    exact = compute_dtype(x.dtype) if is_float(x.dtype) else FLOAT32 if x.dtype.itemsize < 4 else FLOAT64
    result, masks = x if options.mode == "nearest" or not changing else ew.cast(x, exact), []
    # The last axis goes first: its reads are the least regular, and there are fewer before other axes have grown.
    for axis in sorted(changing.keys() - repeats.keys(), reverse=True):
        scaling, size = changing[axis], x.shape[axis]
        source = _coordinates(size, scaling, options.coordinates, real)
        if options.coordinates == "tf_crop_and_resize":
            inside = ew.bitwise_and(ew.less_equal(0, source), ew.less_equal(source, size - 1))
            masks.append(views.expand_dims(inside, range(1, x.rank - axis)))
        if options.mode == "nearest":
            indices = clamped_index(_nearest(source, scaling, options.rounding), size)
            result = take(result, indices, axis, _reach(axis, scaling, options, 0))
        else:
            result = interpolate(result, axis, source, scaling, options)
    for inside in masks:
        result = ew.where(inside, result, options.outside)
    if options.mode == "linear" and not options.antialias and not is_float(x.dtype) and changing:
        # As in ONNX Runtime, on which quantised models are tuned. The nudge keeps a flat area from losing a level.
        whole = ew.floor(ew.add(ew.absolute(result), 2.0**-12))
        result = ew.where(ew.less(result, 0), ew.negative(whole), whole)
    return repeat_elements(rounded_to(result, x.dtype), repeats)


def rounded_to(x: Value, dtype: DType) -> Value:
    if x.dtype == dtype or is_float(dtype):
        return ew.cast(x, dtype)
    if not is_integer(dtype):
        raise refuse(f"cannot interpolate {dtype}; cast it to a wider real type first")
    limits = np.iinfo(dtype)
    highest = limits.max if dtype.itemsize < 8 else float(np.nextafter(float(limits.max), 0))
    return ew.cast(clip(ew.round_even(x), limits.min, highest), dtype)


def _only_repeats(scale: int, options: ResizeOptions) -> bool:
    if options.mode != "nearest":
        return False
    if options.coordinates in _CENTRED:
        return options.rounding.startswith("round")
    if options.coordinates == "asymmetric" and (scale, options.rounding) == (2, "round_prefer_floor"):
        return True
    return options.coordinates in ("asymmetric", "tf_half_pixel_for_nn") and options.rounding.startswith("floor")


def repeat_elements(x: Value, repeats: Mapping[int, int]) -> Value:
    """Each element so many times in a row, along each of the axes."""
    if not repeats:
        return x
    pairs = [(size, repeats.get(axis, 1)) for axis, size in enumerate(x.shape)]
    spread = views.stretch(views.expand_dims(x, range(1, 2 * x.rank, 2)), tuple(n for pair in pairs for n in pair))
    return views.reshape(spread, [size * times for size, times in pairs])


def _coordinates(size: Dim, scaling: Scaling, rule: str, dtype: DType) -> Value:
    """Where in the input each element of the result lies."""
    target, scale = ew.cast(iota([scaling.count]), dtype), ew.cast(scaling.scale, dtype)
    last, steps = _real(size - 1, dtype), _real(sizes.maximum(scaling.count - 1, 1), dtype)
    is_single = ew.as_value(sizes.equal(scaling.count, 1), BOOL)
    if rule == "tf_crop_and_resize":
        start, end = (ew.cast(ew.as_value(edge, dtype), dtype) for edge in scaling.crop or (0, 1))
        spread = ew.divide(ew.multiply(ew.multiply(target, ew.subtract(end, start)), last), steps)
        middle = ew.multiply(ew.multiply(ew.add(start, end), 0.5), last)
        return ew.where(is_single, middle, ew.add(ew.multiply(start, last), spread))
    if rule == "align_corners":
        return ew.divide(ew.multiply(target, last), steps)
    if rule == "asymmetric":
        return ew.divide(target, scale)
    source = ew.divide(ew.add(target, 0.5), scale)
    if rule == "tf_half_pixel_for_nn":
        return ew.where(ew.equal(scale, 1), target, source)
    if rule == "half_pixel_symmetric":
        covered = ew.divide(_real(scaling.count, dtype), ew.multiply(scale, size))
        source = ew.add(source, ew.multiply(ew.multiply(_real(size, dtype), 0.5), ew.subtract(1, covered)))
    source = ew.subtract(source, 0.5)
    return ew.where(is_single, 0, source) if rule == "pytorch_half_pixel" else source


def _reach(axis: int, scaling: Scaling, options: ResizeOptions, radius: Dim) -> Reach | None:
    """Where the taps lie, `radius` on each side or else the nearest: exactly, if the position alone tells."""
    if options.coordinates == "tf_crop_and_resize":
        return None
    rough = Proportional(axis, count=scaling.count, radius=radius)
    if scaling.scale.constant is None or options.coordinates == "align_corners":
        return rough
    ratio = Fraction(float(scaling.scale.constant)).limit_denominator(4096)
    if not ratio or np.float32(ratio) != scaling.scale.constant:
        return rough
    # In units of 1 / per, position t lies at t * step + shift.
    step, per = 2 * ratio.denominator, 2 * ratio.numerator
    shift = 0 if options.coordinates == "asymmetric" else (step - per * (options.coordinates in _CENTRED)) // 2
    ahead = radius * per
    if radius == 0 and options.rounding != "floor":
        ahead = per // 2 if options.rounding.startswith("round") else per - 1
    is_exact = per & (per - 1) == step & (step - 1) == 0 and options.coordinates != "half_pixel_symmetric"
    first, last = shift - (radius + 1) * per, shift + ahead + (0 if is_exact else per)
    return Reach(axis, first, last, step, per, overhangs=True, head=1, tail=1)


def _nearest(source: Value, scaling: Scaling, rounding: str) -> Value:
    if rounding == "round_prefer_floor":
        return ew.ceil(ew.subtract(source, 0.5))
    if rounding == "round_prefer_ceil":
        return ew.floor(ew.add(source, 0.5))
    if rounding == "floor_unless_shrinking":
        return ew.where(ew.less(scaling.scale, 1), ew.ceil(source), ew.floor(source))
    return ew.floor(source) if rounding == "floor" else ew.ceil(source)


def clamped_index(position: Value, size: Dim) -> Value:
    """Whole floats as int64 in `[0, size)`. A NaN gives 0."""
    bounded = ew.where(ew.less(0, position), ew.minimum(position, _LARGEST), 0)
    return ew.minimum(ew.cast(bounded, INT64), size - 1)


def cubic_weight(distance: Value, slope: float) -> Value:
    """Keys' kernel, for distances that are not negative."""
    square = ew.multiply(distance, distance)
    near = ew.add(ew.multiply(ew.subtract(ew.multiply(distance, slope + 2), slope + 3), square), 1)
    beyond = ew.minimum(ew.subtract(distance, 2), 0)
    far = ew.multiply(ew.multiply(ew.subtract(distance, 1), slope), ew.multiply(beyond, beyond))
    return ew.where(ew.less(distance, 1), near, far)


def interpolate(x: Value, axis: int, source: Value, scaling: Scaling, options: ResizeOptions) -> Value:
    size, radius = x.shape[axis], 1 if options.mode == "linear" else 2
    reach: Dim = radius
    narrowing = ew.as_value(1, source.dtype)
    if options.antialias and not scaling.whole:  # shrinking widens the filter
        narrowing = ew.cast(ew.where(ew.less(0, scaling.scale), ew.minimum(scaling.scale, 1), 1), source.dtype)
        reach = as_count(ew.ceil(ew.divide(radius, narrowing))) * sizes.minimum(scaling.count, 1)
    # Positions and weights are [taps, count].
    positions = ew.add(ew.floor(source), ew.cast(ew.subtract(iota([2 * reach, 1]), reach - 1), source.dtype))
    distance = ew.multiply(ew.absolute(ew.subtract(positions, source)), narrowing)
    weights = ew.maximum(ew.subtract(1, distance), 0) if radius == 1 else cubic_weight(distance, options.cubic_slope)
    if options.exclude_outside:
        weights = ew.where(ew.bitwise_and(ew.less_equal(0, positions), ew.less(positions, size)), weights, 0)
    if options.exclude_outside or options.antialias:
        total = reduce("add", weights, [0])
        weights = ew.divide(weights, ew.where(ew.equal(total, 0), 1, total))
    result = weighted_sum(x, axis, positions, weights, _reach(axis, scaling, options, reach))
    if not scaling.whole or scaling.crop or options.coordinates == "tf_crop_and_resize":
        return result
    return with_gradient(result, [x, positions, weights], partial(_upsampling_gradient, axis, scaling.whole, radius))


def _upsampling_gradient(
    axis: int, scale: int, radius: int, dy: Value, y: Value, x: Value, positions: Value, weights: Value
) -> Gradients:
    """With a whole scale, each element is read only within a window of the result, so nothing need be scattered."""
    size, margin = x.shape[axis], radius * scale

    def windows(values: Value, along: int) -> Value:
        padding = [(margin, margin) if other == along else (0, 0) for other in range(values.rank)]
        return unfold(pad(values, padding), along, size, 2 * margin + scale, scale)

    is_own = ew.equal(windows(clamped_index(positions, size), 1), iota([1, size, 1]))
    table = reduce("add", ew.where(is_own, windows(ew.cast(weights, x.dtype), 1), 0), [0], keep=False)
    table = views.expand_dims(table, range(1, x.rank - axis))
    return [reduce("add", ew.chained(table, windows(dy, axis)), [-1], keep=False), None, None]


def weighted_sum(x: Value, axis: int, positions: Value, weights: Value, nearby: Reach | None = None) -> Value:
    """Resamples an axis. Both tables are [taps, count], and the positions are whole floats, which are clamped."""
    indices, weights = clamped_index(positions, x.shape[axis]), ew.cast(weights, x.dtype)
    taps = weights.shape[0]

    def term(indices: Value, weights: Value) -> Value:
        weights = views.expand_dims(weights, range(1 + axis - x.rank, 0))
        # An infinity or NaN must not spread to where it has no weight.
        return ew.where(ew.equal(weights, 0), 0, ew.multiply(take(x, indices, axis, nearby), weights))

    if isinstance(taps, sizes.Size) or not 1 <= taps <= 4:
        return reduce("add", term(indices, weights), [axis], keep=False)
    result, *terms = (term(*(views.select_index(v, 0, tap) for v in (indices, weights))) for tap in range(taps))
    for other in terms:
        result = ew.add(result, other)
    return result
