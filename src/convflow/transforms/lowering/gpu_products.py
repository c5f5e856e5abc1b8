"""Convolutions and matrix products for a GPU: choose the kernel, lay out the weights, and cut up long sums."""

from dataclasses import replace

from convflow.ir import sizes
from convflow.ir.dtypes import INT32
from convflow.ir.graph import Value
from convflow.ir.sizes import Dim, Shape
from convflow.ops import elementwise as ew
from convflow.ops import views
from convflow.ops.builder import emit
from convflow.ops.contraction import Dense
from convflow.ops.convolution import Window
from convflow.ops.gpu_product import VECTOR_BYTES, GpuProduct, count_taps
from convflow.ops.joining import Pad
from convflow.ops.reductions import reduce
from convflow.ops.sources import constant

_MAX_DIRECT_DEPTH = 4096
_SHORTEST_PIECE, _LONGEST_PIECE = 1024, 32768  # a longer float32 sum would near a relative error of 1e-5
_WANTED_BLOCKS, _BLOCK_SIDE = 512, 32


def contract_on_gpu(x: Value, w: Value, windows: list[Window]) -> Value:
    """`x` is [*positions, *groups, channels] and `w` is [*groups, outputs, channels, taps]."""
    if x.dtype.itemsize < 4:  # sums wrap alike in any wider type
        return ew.cast(contract_on_gpu(ew.cast(x, INT32), ew.cast(w, INT32), windows), x.dtype)
    groups, (outputs, channels), last = x.shape[len(windows) : -1], w.shape[-3:-1], windows[-1]
    op = GpuProduct(tuple(windows), outputs)
    if _is_direct(windows, groups, channels, outputs):
        op = replace(op, direct=True)
    else:
        slides = last.taps // last.stride if last.taps % last.stride == 0 else 1
        op = replace(op, slides=slides, pieces=_count_pieces(windows, groups, channels, outputs))
    w = _matrices(w, op)
    result = emit(replace(op, aligned_weights=w.constant is not None), x, w)
    return result if op.pieces == 1 else reduce("add", result, [result.rank - 2])


def _is_direct(windows: list[Window], groups: Shape, channels: Dim, outputs: Dim) -> bool:
    if not isinstance(channels, int) or not isinstance(outputs, int):
        return False
    depth, rows = channels * count_taps(windows), sizes.product(window.size for window in windows)
    grouped = sizes.product(groups) != 1
    depthwise = channels * outputs <= 2 or (grouped and channels * outputs <= 8)
    tiny_matrices = grouped and isinstance(rows, int) and rows * outputs <= 64 and depth <= 16
    return (depthwise and depth <= _MAX_DIRECT_DEPTH) or tiny_matrices


def _count_pieces(windows: list[Window], groups: Shape, channels: Dim, outputs: Dim) -> Dim:
    """Adding the pieces up takes another launch, so only sums that may be long beside their number are cut."""
    depth, rows = channels * count_taps(windows), sizes.product(window.size for window in windows)
    if isinstance(depth, int):
        few = isinstance(outputs, int) and outputs * (rows if isinstance(rows, int) else _BLOCK_SIDE) <= 128**2
        if depth <= (8 * _SHORTEST_PIECE if few else _LONGEST_PIECE):
            return 1
    elif not isinstance(rows * outputs, int):
        return 1
    blocks = sizes.product([sizes.ceil_divide(rows, _BLOCK_SIDE), sizes.ceil_divide(outputs, _BLOCK_SIDE), *groups])
    filling = sizes.minimum(depth // _SHORTEST_PIECE, _WANTED_BLOCKS // sizes.maximum(blocks, 1))
    return sizes.maximum(filling, sizes.ceil_divide(depth, _LONGEST_PIECE), 1)


def _matrices(w: Value, op: GpuProduct) -> Value:
    """Constants are laid out for the widest loads. Other weights are read where they lie, unless they have taps."""
    *groups, outputs, channels, taps = w.shape
    slides, *outer, phases, _ = op.depth_shape(channels)
    w = emit(views.Reshape((*groups, outputs, channels, sizes.product(outer), slides, phases)), w)
    first = len(groups)
    w = views.transpose(w, [first + 3, first + 2, first + 4, first + 1, *range(first + 1)])
    w = emit(views.Reshape((taps * channels, *groups, outputs)), w if taps == 1 else emit(Dense(), w))
    filling = -outputs % (VECTOR_BYTES // w.dtype.itemsize)
    if w.constant is not None and not op.direct and filling != 0:
        w = emit(Pad((0,) * w.rank, (*[0] * (w.rank - 1), filling)), w, constant(0, w.dtype))
    return w
