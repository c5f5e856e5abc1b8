"""The kernel for convolutions and matrix products.

A task *stages* its input in scratch memory (applying any fused function, the padding and the change of layout),
*multiplies* it by each panel of weights, and *finishes* by making the fused stores from the sums. The inner
loops therefore see no borders, strides or layouts, and are compiled once for all layers.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from convflow.codegen.blocking import StagedAxis, Staging, choose_blocking
from convflow.codegen.builder import BOOL, I8, I64, Index, Reg, Variable
from convflow.codegen.formats import memory_type
from convflow.codegen.kernel import Address, Cursor, Cursors, KernelCode, Launch, count_tasks
from convflow.codegen.multiply import Multiplication, multiply_function
from convflow.codegen.nest import Walk
from convflow.codegen.transposing import emit_map
from convflow.ir import sizes
from convflow.ir.executable import ALIGNMENT
from convflow.ir.expressions import Affine, Buffer, load
from convflow.ir.plan import Contract, Store
from convflow.ir.sizes import Dim, Shape, nominal
from convflow.ops.contraction import Contraction, Lanes
from convflow.target import Target


def emit_contraction(kernel: Contract, target: Target) -> Launch:
    return _Emitter(kernel, target).emit()


def _dense_strides(extents: Sequence[Index], innermost: Index) -> tuple[list[Index], Index]:
    """Row-major strides, and the size of the whole."""
    strides: list[Index] = []
    for extent in reversed(extents):
        strides.insert(0, innermost)
        innermost = innermost * extent
    return strides, innermost


class _Emitter:
    def __init__(self, kernel: Contract, target: Target) -> None:
        assert isinstance(kernel.op, Contraction)
        self.kernel, self.op, self.registers = kernel, kernel.op, kernel.op.tile
        self.rank, self.across = len(self.op.windows), self.registers.across
        self.element, self.itemsize = memory_type(kernel.sums.dtype), kernel.sums.dtype.itemsize
        self.blocking = choose_blocking(self.op, kernel.source_shape, self.itemsize, target)
        self.taps = math.prod(window.taps for window in self.op.windows)
        self.code = code = KernelCode(target)
        self.box = code.box(kernel.shape, self.blocking.tile, self.blocking.order)
        self.axes: list[StagedAxis[Index]] = [
            StagedAxis(axis.mode, 1, code.size(axis.stride), 1)
            if axis.taps == 1
            else StagedAxis(axis.mode, code.argument(axis.taps), code.size(axis.stride), code.argument(axis.dilation))
            for axis in self.blocking.axes
        ]
        self.positions = self.box.extents[: self.rank]
        self.row_unit = self.registers.lanes if self.across is Lanes.POSITIONS else 1
        self.positions[-1] = (self.positions[-1] + (self.row_unit - 1)) // self.row_unit * self.row_unit
        self.lengths = [axis.segment_length(count) for axis, count in zip(self.axes, self.positions, strict=True)]
        self.plan_memory()

    def plan_memory(self) -> None:
        """Carve up the scratch memory, and lay out the staged input and the sums over the kernel's axes."""
        code, tile, channels = self.code, self.blocking.tile, self.blocking.channels
        width, groups = sizes.product(tile[self.rank : -1]), len(tile) - self.rank - 1
        pitch = channels * width
        if isinstance(pitch, int) and pitch * self.itemsize % 1024 == 0:
            pitch += ALIGNMENT // self.itemsize  # rows a multiple of the page size apart would share a cache set
        most_staged = sizes.product(
            a.segments * a.segment_length(n) for a, n in zip(self.blocking.axes, tile, strict=False)
        )
        most_rows = sizes.product(tile[: self.rank]) + self.registers.rows * self.row_unit
        self.scratch_bytes: Dim = 0
        self.rows, self.tap_table = self.carve(8 * most_rows), self.carve(8 * self.taps)
        staged = self.carve(most_staged * pitch * self.itemsize)
        sums = self.carve(most_rows * width * tile[-1] * self.itemsize)

        def layout(base: Reg, extents: Sequence[Index], pitch: Dim, plane: Dim) -> tuple[Cursor, Index]:
            strides, size = _dense_strides(extents, 1 if self.across is Lanes.POSITIONS else code.size(pitch))
            channel_stride = code.size({Lanes.OUTPUTS: 1, Lanes.GROUPS: width, Lanes.POSITIONS: plane}[self.across])
            cursor = Cursor(
                base, self.element, (*strides, *[int(self.across is Lanes.GROUPS)] * groups, channel_stride)
            )
            return cursor, code.size(plane * pitch) if self.across is Lanes.POSITIONS else size

        spans = [axis.segments * length for axis, length in zip(self.axes, self.lengths, strict=True)]
        self.staged, self.staged_size = layout(staged, spans, pitch, most_staged)
        self.sums, _ = layout(sums, self.positions, width * tile[-1], most_rows)

        # With few channels, the last axis's taps join them in the innermost loop.
        last, all_channels = self.blocking.axes[-1], self.kernel.source_shape[-1]
        adjacent = self.across is Lanes.OUTPUTS and last.mode is Staging.WHOLE and last.dilation == 1
        adjacent = adjacent and pitch == all_channels
        self.merged = last.taps > 1 and (adjacent or (all_channels == 1 and last.mode is not Staging.BY_PHASE))
        self.dense_depth = adjacent if self.merged else self.across is Lanes.OUTPUTS

    def carve(self, size: Dim) -> Reg:
        start = self.code.scratch.at(self.code.size(self.scratch_bytes), I8)
        self.scratch_bytes += sizes.round_up(size, ALIGNMENT)
        return start

    def emit(self) -> Launch:
        code, kernel = self.code, self.kernel
        row_count, tap_count = self.fill_tables()
        channels, block = code.size(kernel.source_shape[-1]), code.size(self.blocking.channels)
        # With no channels at all, one empty pass writes the zeros.
        with code.loop(0, code.max(channels, 1), block) as first:
            count = code.min(block, channels - first)
            self.stage(first, count)
            self.multiply(first, count, row_count, tap_count)
        self.finish()
        flops = 2 * self.taps * sizes.product([*kernel.shape, kernel.source_shape[-1]])
        return code.launch("contract", count_tasks(kernel.shape, self.blocking.tile), flops, self.scratch_bytes)

    def fill_table(self, table: Reg, counts: Sequence[Index], offset: Callable[[int, Index], Index]) -> Reg:
        """List a box's points as offsets into the staged input."""
        filled = Variable(self.code.index(0))
        with ExitStack() as loops:
            total: Index = 0
            for axis, count in enumerate(counts):
                total = total + offset(axis, loops.enter_context(self.code.loop(0, count))) * self.staged.strides[axis]
            table.store(total, filled.value)
            filled.value += 1
        return filled.value

    def fill_tables(self) -> tuple[Index, Index]:
        units = [*[1] * (self.rank - 1), self.row_unit]
        counts = [count // unit for count, unit in zip(self.positions, units, strict=True)]
        row_count = self.fill_table(self.rows, counts, lambda axis, row: row * units[axis] * self.axes[axis].row_step)
        self.rows.store(self.code.constant(I64.of(self.registers.rows), 0), row_count)
        taps = [axis.taps for axis in (self.axes[:-1] if self.merged else self.axes)]
        return row_count, self.fill_table(
            self.tap_table, taps, lambda axis, tap: self.axes[axis].tap_offset(tap, self.lengths[axis])
        )

    def map(self, stores: Sequence[Store], cursors: Cursors, extents: Sequence[Index], shape: Shape) -> None:
        """Vectors run along the axis that is dense in scratch memory, unless that is very short."""
        plausible = [nominal(size) for size in shape]
        plausible[self.rank : -1] = [nominal(size) for size in self.blocking.tile[self.rank : -1]]
        along = {Lanes.OUTPUTS: len(shape) - 1, Lanes.GROUPS: self.rank, Lanes.POSITIONS: self.rank - 1}[self.across]
        if plausible[along] < 4:
            along = self.rank - 1
        lanes = self.code.target.lanes(4)
        whole = along >= self.rank and shape[along] % lanes == 0 and self.registers.panel % lanes == 0
        order = sorted(range(len(shape)), key=lambda axis: axis == along)
        emit_map(self.code, stores, cursors, Walk(extents, order, along, lanes, not whole), plausible)

    def stage(self, first_channel: Index, channels: Index) -> None:
        code, kernel = self.code, self.kernel
        limits = [code.size(size) for size in kernel.source_shape[: self.rank]]
        corners = [
            start * axis.stride - code.size(window.before)
            for start, axis, window in zip(self.box.starts, self.axes, self.op.windows, strict=False)
        ]
        overhangs = code.constant(BOOL, False)
        for corner, limit, axis, length in zip(corners, limits, self.axes, self.lengths, strict=True):
            end = corner + (axis.segments - 1) * axis.segment_step + (length - 1) * axis.step
            overhangs = overhangs | (code.index(corner) < 0) | (code.index(end) >= limit)
        with code.when(overhangs):
            zeros = self.staged.base, code.constant(I8, 0), self.staged_size * self.itemsize, code.constant(BOOL, False)
            code.call("llvm.memset.p0.i64", None, *zeros)

        with ExitStack() as blocks:
            sources, targets, extents, any_inside = [], [], [], code.index(channels) > 0
            for corner, limit, axis, length in zip(corners, limits, self.axes, self.lengths, strict=True):
                segment = blocks.enter_context(code.loop(0, axis.segments))
                start = corner + segment * axis.segment_step
                low, high = ((code.max(edge - start, 0) + (axis.step - 1)) // axis.step for edge in (0, limit))
                sources.append(start + low * axis.step)
                targets.append(segment * length + low)
                extents.append(code.min(high, length) - low)
                any_inside = any_inside & (code.index(extents[-1]) > 0)
            blocks.enter_context(code.when(any_inside))
            sources += [*self.box.starts[self.rank : -1], first_channel]
            cursors = {
                leaf: self.stepping(cursor.moved(enumerate(sources)))
                for leaf, cursor in code.cursors([kernel.source]).items()
            }
            place = load(Buffer(kernel.source.dtype, 0), Affine(0, ()))
            cursors[place] = self.staged.moved(enumerate(targets))
            extents += [*self.box.extents[self.rank : -1], channels]
            self.map([Store(place, kernel.source)], cursors, extents, kernel.source_shape)

    def stepping(self, cursor: Cursor) -> Cursor:
        strides = list(cursor.strides)
        for index, axis in enumerate(self.axes):
            strides[index] = strides[index] * axis.step if cursor.moves_along(index) else 0
        return replace(cursor, strides=tuple(strides))

    def multiply(self, first_channel: Index, channels: Index, row_count: Index, tap_count: Index) -> None:
        code, kernel, element, panel = self.code, self.kernel, self.element, self.registers.panel
        # A group axis of size 1 is shared by all groups.
        dense = Affine.dense(kernel.weights_shape).strides
        steps = [
            code.size(stride * (1 - sizes.equal(size, 1)))
            for stride, size in zip(dense[:-3], kernel.weights_shape, strict=False)
        ]
        weights = code.argument(Address(kernel.weights.buffer, 0)).at(first_channel * panel, element)
        tap_stride = code.size(kernel.source_shape[-1] * panel)
        depth, depth_stride = channels, self.staged.strides[-1]
        if self.merged:
            last = self.axes[-1]
            depth, tap_stride = depth * last.taps, tap_stride * last.taps
            depth_stride = last.tap_offset(1, self.lengths[-1]) * self.staged.strides[self.rank - 1]
        function = code.argument(multiply_function(code.target, element, self.registers, self.dense_depth))
        across_groups = self.across is Lanes.GROUPS
        starts, extents = self.box.starts[self.rank :], self.box.extents[self.rank :]
        with (
            code.loop(0, extents[0] if across_groups else 1, panel) as group,
            code.loop(0, extents[-1], 1 if across_groups else panel) as output,
        ):
            if across_groups:
                indices = [(starts[0] + group) // panel, starts[1] + output]
            else:
                indices = [*starts[:-1], (starts[-1] + output) // panel]
            for index, step in zip(indices, steps, strict=True):
                weights = weights.at(index * step, element)
            job = Multiplication(
                source=self.staged.base.at(group, element),
                rows=self.rows,
                taps=self.tap_table,
                weights=weights,
                sums=self.sums.base.at(group + output * self.sums.strides[-1], element),
                row_count=row_count,
                tap_count=tap_count,
                depth=depth,
                depth_stride=depth_stride,
                weights_tap_stride=tap_stride,
                sums_row_stride=self.sums.strides[self.rank - 1] * self.row_unit,
                sums_column_stride=self.sums.strides[-1],
                accumulate=first_channel,
            )
            code.call(function, None, *job)

    def finish(self) -> None:
        kernel = self.kernel
        roots = [expr for store in kernel.stores for expr in (store.place, store.value)]
        outside = self.code.cursors(roots, without=kernel.sums)
        cursors = {leaf: cursor.moved(enumerate(self.box.starts)) for leaf, cursor in outside.items()}
        self.map(kernel.stores, cursors | {kernel.sums: self.sums}, self.box.extents, kernel.shape)
