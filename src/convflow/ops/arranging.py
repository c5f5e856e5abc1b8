"""Repeating, masking and reordering elements."""

from collections.abc import Sequence

from convflow.ir import sizes
from convflow.ir.dtypes import BOOL, INT64, DType
from convflow.ir.graph import Value
from convflow.ir.sizes import Dim
from convflow.ops import elementwise as ew
from convflow.ops import indexing, joining, reductions, views
from convflow.ops.builder import emit, normalize_axes, normalize_axis, refuse, require, require_equal
from convflow.ops.sources import positions_along


def tile(x: Value, repeats: Sequence[Dim]) -> Value:
    if len(repeats) != x.rank:
        raise refuse("it needs one count for each axis of ", x, f", but has {len(repeats)}")
    pairs = list(zip(views.checked_shape(repeats), x.shape, strict=True))
    spread = views.stretch(views.expand_dims(x, range(0, 2 * x.rank, 2)), tuple(n for pair in pairs for n in pair))
    return emit(views.Reshape(tuple(count * size for count, size in pairs)), spread)


def diagonals(rows: Dim, columns: Dim) -> Value:
    """Which diagonal each element is on: 0 is the main one, and those above it are positive."""
    return ew.subtract(positions_along(1, columns, 2), positions_along(0, rows, 2))


def eye(rows: Dim, columns: Dim, diagonal: Dim, dtype: DType) -> Value:
    return ew.cast(ew.equal(diagonals(rows, columns), diagonal), dtype)


def triangle(x: Value, diagonal: ew.Operand, upper: bool) -> Value:
    """Of the last two axes, with zeros elsewhere."""
    if x.rank < 2:
        raise refuse("expected matrices, but got ", x)
    found = diagonals(x.shape[-2], x.shape[-1])
    return ew.where(ew.less_equal(diagonal, found) if upper else ew.less_equal(found, diagonal), x, 0)


def one_hot(indices: Value, depth: Dim, axis: int = -1) -> Value:
    """Booleans along a new axis; all false for an index outside [0, depth)."""
    axis = normalize_axis(axis, indices.rank + 1)
    require(sizes.at_least(depth, 0), "the depth ", depth, " is negative")
    return ew.equal(views.expand_dims(ew.cast(indices, INT64), [axis]), positions_along(axis, depth, indices.rank + 1))


def compress(x: Value, keep: Value, axis: int) -> Value:
    """As NumPy's: `keep` may be shorter than the axis."""
    if keep.rank != 1 or keep.dtype != BOOL:
        raise refuse("the condition must be a vector of booleans, but is ", keep)
    return indexing.take(x, views.squeeze(indexing.nonzero(keep), [0]), axis)


def reverse_sequences(x: Value, lengths: Value, batch_axis: int, time_axis: int) -> Value:
    """The first `lengths[b]` steps of each sequence, backwards; the rest stay."""
    batch_axis, time_axis = normalize_axes([batch_axis, time_axis], x.rank)
    require_equal(
        lengths.shape,
        [x.shape[batch_axis]],
        "the lengths ",
        lengths,
        f" must have one entry for each place on axis {batch_axis} of ",
        x,
    )
    ends = views.expand_dims(ew.cast(lengths, INT64), [axis for axis in range(x.rank) if axis != batch_axis])
    steps = positions_along(time_axis, x.shape[time_axis], x.rank)
    source = ew.where(ew.less(steps, ends), ew.subtract(ew.subtract(ends, 1), steps), steps)
    return indexing.gather(x, [source if axis == time_axis else axis for axis in range(x.rank)], x.shape)


def cumulate(function: str, x: Value, axis: int, exclusive: bool, reverse: bool) -> Value:
    """Running sums or products, which may leave out each element itself, and may start from the end."""
    axis = normalize_axis(axis, x.rank)
    x = views.flip(x, axis) if reverse else x
    if exclusive:
        shift = [(1, -1) if other == axis else (0, 0) for other in range(x.rank)]
        x = joining.pad(x, shift, fill=int(function == "multiply"))
    result = reductions.scan(function, x, axis)
    return views.flip(result, axis) if reverse else result


def _images(x: Value, block: int) -> sizes.Shape:
    if x.rank != 4 or block < 1:
        raise refuse(
            "expected [batch, channels, height, width] and a positive block size, but got ", x, f" and {block}"
        )
    return x.shape


def depth_to_space(x: Value, block: int, channels_first: bool) -> Value:
    """With `channels_first`, the cells of a block are neighbouring channels, as in PyTorch's `pixel_shuffle`."""
    batch, depth, height, width = _images(x, block)
    require(sizes.equal(depth % block**2, 0), "the channels of ", x, f" must be a multiple of {block**2}")
    channels = depth // block**2
    inner = (channels, block, block) if channels_first else (block, block, channels)
    x = emit(views.Reshape((batch, *inner, height, width)), x)
    x = views.transpose(x, (0, 1, 4, 2, 5, 3) if channels_first else (0, 3, 4, 1, 5, 2))
    return emit(views.Reshape((batch, channels, height * block, width * block)), x)


def space_to_depth(x: Value, block: int, channels_first: bool) -> Value:
    """The inverse of `depth_to_space`."""
    batch, channels, height, width = _images(x, block)
    for size in (height, width):
        require(sizes.equal(size % block, 0), "the height and width of ", x, f" must be multiples of {block}")
    x = emit(views.Reshape((batch, channels, height // block, block, width // block, block)), x)
    x = views.transpose(x, (0, 1, 3, 5, 2, 4) if channels_first else (0, 3, 5, 1, 2, 4))
    return emit(views.Reshape((batch, channels * block**2, height // block, width // block)), x)
