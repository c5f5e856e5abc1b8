"""The kernel for convolutions and matrix products.

A task *packs* its input in scratch memory (applying any fused function, the padding and the change of layout),
*multiplies* it by each panel of weights, and in its *epilogue* makes the fused stores from the sums. The inner
loops therefore see no borders, strides or layouts, and are compiled once for all layers.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from convflow.backends.cpu.gemm.blocking import Packing, choose_blocking, operator_of, producer_blocking
from convflow.backends.cpu.gemm.microkernel import MicrokernelArguments
from convflow.backends.cpu.gemm.panels import dequantized_panel, gathered_panel
from convflow.backends.cpu.gemm.sparse import (
    MARKED_WORDS,
    SparseArguments,
    block_words,
    mark_function,
    sparse_microkernel,
)
from convflow.backends.cpu.gemm.transforming import TransformedPath, transforms_pay
from convflow.backends.cpu.gemm.workspace import Workspace
from convflow.backends.cpu.kernel import Cursor, Cursors, KernelCode, Launch, TaskBox, count_tasks
from convflow.backends.cpu.machine import Lanes, Machine
from convflow.backends.llvm.builder import BOOL, F32, I64, Index, Local, Reg
from convflow.backends.llvm.target import Target
from convflow.ir import sizes
from convflow.ir.plan import GemmKernel
from convflow.ir.sizes import Dim, nominal

# The kernel itself only calls its parts, which hold all the loops over data. Beside a task this long it costs nothing.
_LONG_TASK_FLOPS = 1 << 20


def emit_gemm(kernel: GemmKernel, target: Target) -> Launch:
    code, blocking = KernelCode(target), choose_blocking(kernel, Machine(target))
    space = Workspace(kernel, code, blocking, code.box(kernel.shape, blocking.tile, blocking.order))
    _compute(space)
    tasks, flops = count_tasks(kernel.shape, blocking.tile), count_flops(kernel)
    return code.launch("gemm", tasks, flops, is_optimized=nominal(flops) < _LONG_TASK_FLOPS * nominal(tasks))


def _produce(consumer: Workspace, box: TaskBox, packed: Cursor) -> None:
    """The producer's epilogue writes that box of the consumer's input where it is packed."""
    kernel, code, rank = consumer.kernel.producer, consumer.code, consumer.rank
    assert kernel is not None

    def wide_axis(across: Lanes) -> int:
        return -2 if across is Lanes.GROUPS else -1

    def moved(values: Sequence[Index], others: int) -> list[Index]:
        result = [*values[:rank], *[others] * (len(kernel.shape) - rank)]
        result[wide_axis(operator_of(kernel).tile.across)] = values[wide_axis(consumer.across)]
        return result

    held: Cursors = {kernel.stores[0].place: replace(packed, strides=tuple(moved(packed.strides, 0)))}
    blocking = producer_blocking(kernel, consumer.blocking, Machine(code.target))
    _compute(Workspace(kernel, code, blocking, TaskBox(moved(box.starts, 0), moved(box.extents, 1)), held=held))


def _compute(space: Workspace) -> None:
    code, kernel = space.code, space.kernel
    channels, block = code.size(kernel.source_shape[-1]), code.size(space.blocking.channels)
    direct = Local(~transforms_pay(space) if space.op.transforms else code.constant(BOOL, True))
    space.list_prefetches()
    with code.forever() as done:
        spoiled = Local(code.index(0))
        # With no channels at all, one empty pass writes the zeros.
        with code.loop(0, code.max(channels, 1), block) as first:
            count = code.min(block, channels - first)
            if kernel.producer:
                space.pack(first, count, partial(_produce, space))
            else:
                with code.part("pack"):
                    space.pack(first, count)
            marks, made = _mark_nonzeros(space, count) if space.op.sparse_below else (None, 0)
            pending = Local(code.constant(BOOL, True))
            if space.op.transforms:
                with code.when(~direct.value & code.index(made).eq(0)), code.part("transformed"):
                    fast = TransformedPath(space)
                    with code.when(fast.guard.allows_transforms(count)):
                        spoiled.value |= fast.multiply(first, count)
                        pending.value = code.constant(BOOL, False)
            with code.when(pending.value), code.part("direct"):
                space.narrow(space.packed.base, math.prod(space.spans), code.size(space.pitch), count)
                if marks is not None:
                    _multiply_sparsely(space, first, count, marks, made)
                multiply_directly(space, first, count, made)
        # The transforms may overflow, and spread a NaN or an infinity over their tile, so such a task is done again.
        with code.when(spoiled.value.eq(0)):
            done()
        direct.value = code.constant(BOOL, True)
    with code.part("epilogue"):
        space.epilogue()


def count_flops(kernel: GemmKernel) -> Dim:
    """As if done directly."""
    taps = math.prod(window.taps for window in operator_of(kernel).windows)
    own = 2 * taps * sizes.product([*kernel.shape, kernel.source_shape[-1]])
    return own + count_flops(kernel.producer) if kernel.producer else own


def _mark_nonzeros(space: Workspace, channels: Index) -> tuple[Reg, Reg]:
    """Returns the marks, and how many outputs to make with them: all whole strips, if there are zeros enough."""
    code, strip, words = space.code, space.registers.strip, space.words(channels)
    assert (
        space.pitch // space.per_word % MARKED_WORDS == 0 and space.words(space.blocking.channels) % MARKED_WORDS == 0
    )
    marks = code.carve(space.most_packed * space.pitch // 8 + 8, "marks of nonzeros")
    size, pitch = space.packed_size // space.per_word, code.size(space.pitch // space.per_word)
    function = code.argument(mark_function(code.target, I64 if space.op.narrows else space.word))
    nonzeros = code.call(function, I64, space.packed.base, marks, size, pitch, words)
    pays = nonzeros * 100 < size // pitch * words * code.argument(space.op.sparse_below)
    return marks, code.select(pays, code.index(space.box.extents[-1]) // strip * strip, 0)


def _multiply_sparsely(space: Workspace, first_channel: Index, channels: Index, marks: Reg, outputs: Index) -> None:
    code, tile, rank, words = space.code, space.registers, space.rank, space.words(channels)
    with code.when(code.index(outputs) > 0):
        row_count, tap_count = space.fill_tables(space.axes, space.positions, space.word_strides, rank)
        tap_stride, block = code.size(space.words(space.kernel.source_shape[-1]) * tile.panel), block_words(tile)
        starts = space.box.starts[rank:]
        function = code.argument(sparse_microkernel(code.target, space.word, space.total, tile))
        with code.loop(0, outputs, tile.strip) as output:
            weights, scales = space.panel_of([*starts[:-1], (starts[-1] + output) // tile.panel], first_channel)
            following = weights.at(tile.strip // tile.panel * tap_count * tap_stride, F32)
            with code.loop(0, tap_count) as tap, code.loop(0, words, block) as word:
                start, left = weights.at(tap * tap_stride + word * tile.panel, F32), code.index(words - word)
                next_tap = code.select(
                    code.index(tap + 1) < tap_count, weights.at((tap + 1) * tap_stride, F32), following
                )
                job = SparseArguments(
                    source=space.packed.base,
                    marks=marks,
                    rows=space.row_table,
                    weights=start,
                    scales=scales.at(tap * tile.panel, F32),
                    sums=space.sums.base.at(output, F32),
                    ahead=code.select(left > block, start.at(block * tile.panel, F32), next_tap),
                    prefetch_list=space.prefetch_list,
                    row_count=row_count,
                    start=space.tap_table.load(I64, tap) + word,
                    wanted=~(code.index(-2) << code.min(left, block) - 1),
                    scale_offset=left,
                    scales_panel_stride=tap_count * tile.panel,
                    panel_stride=tap_count * tap_stride,
                    sums_row_stride=space.sums.strides[rank - 1],
                    accumulate=first_channel + tap + word,
                )
                code.call(function, None, *job)


def multiply_directly(space: Workspace, first_channel: Index, channels: Index, first_output: Index = 0) -> None:
    code, word, panel, rank = space.code, space.word, space.registers.panel, space.rank
    # With few channels, the last axis's taps join them in the innermost loop.
    last, all_channels = space.blocking.axes[-1], space.kernel.source_shape[-1]
    all_words, strides = space.words(all_channels), space.word_strides
    adjacent = space.across is Lanes.OUTPUTS and last.mode is Packing.WHOLE and last.dilation == 1
    adjacent = adjacent and space.pitch == all_channels and nominal(all_words) < 32 and not space.op.narrows
    merged = last.taps > 1 and (adjacent or (all_channels == 1 and last.mode is not Packing.BY_PHASE))
    dense_depth = adjacent if merged else space.across is Lanes.OUTPUTS

    row_count, tap_count = space.fill_tables(space.axes, space.positions, strides, rank - merged)
    depth, depth_stride, tap_stride = space.words(channels), strides[-1], code.size(all_words * panel)
    panel_size = tap_count * tap_stride * (space.axes[-1].taps if merged else 1)
    if space.registers.interleaved_taps > 1:
        tap_stride = panel
    if merged:
        axis = space.axes[-1]
        depth, tap_stride = depth * axis.taps, tap_stride * axis.taps
        depth_stride = axis.tap_offset(1, space.lengths[-1]) * strides[rank - 1]
    function = space.microkernel_for(space.registers, dense_depth, all_words * (last.taps if merged else 1))
    make_panel = dequantized_panel if space.op.blocks else gathered_panel if space.op.unpacked else None
    across_groups = space.across is Lanes.GROUPS
    starts, extents = space.box.starts[rank:], space.box.extents[rank:]
    with (
        code.loop(0, extents[0] if across_groups else 1, panel) as group,
        code.loop(first_output, extents[-1], 1 if across_groups else panel) as output,
    ):
        if across_groups:
            indices = [(starts[0] + group) // panel, starts[1] + output]
        else:
            indices = [*starts[:-1], (starts[-1] + output) // panel]
        if make_panel:
            weights = scales = make_panel(space, indices, first_channel, channels)
        else:
            weights, scales = space.panel_of(indices, first_channel)
        job = MicrokernelArguments(
            source=space.packed.base.at(group, word),
            rows=space.row_table,
            taps=space.tap_table,
            weights=weights,
            scales=scales,
            sums=space.sums.base.at(group + output * space.sums.strides[-1], space.total),
            ahead=weights if make_panel else weights.at(panel_size, word),
            prefetch_list=space.prefetch_list,
            row_count=row_count,
            tap_count=tap_count,
            depth=depth,
            depth_stride=depth_stride,
            weights_tap_stride=tap_stride,
            sums_row_stride=space.sums.strides[rank - 1] * space.row_unit,
            sums_column_stride=space.sums.strides[-1],
            accumulate=first_channel,
        )
        code.call(function, None, *job)
