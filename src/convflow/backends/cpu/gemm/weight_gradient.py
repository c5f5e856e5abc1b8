"""The kernel for gradients of weights.

A task owns some of the weights and one piece of the positions, and goes through that piece a block at a time. It packs
both operands as a GEMM packs its input, and calls the same inner loops with the roles turned: a register
tile's rows are taps of channels, its panel of "weights" is the output's gradient, and the sum runs over positions.

Winograd's F(m, r) serves here with its matrices transposed. The input is transformed as usual and the gradient by the
transpose of the output transform; products add up at each point, and the totals go back to taps once, at the end.

A task starts again, with care, if a shortcut may have spoilt a sum: the transforms (see `magnitudes.py`), or the unused
lanes at the end of a line, whose zeros would make a NaN of an infinity.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from convflow.backends.cpu.gemm.blocking import Blocking, PackedAxis, Packing, even_share, packed_axis, position_tile
from convflow.backends.cpu.gemm.magnitudes import GradientTest, all_hold
from convflow.backends.cpu.gemm.microkernel import Depth, MicrokernelArguments, microkernel
from convflow.backends.cpu.gemm.prefetching import PrefetchList
from convflow.backends.cpu.gemm.transforming import TransformArguments, input_transform, weighted_sum
from convflow.backends.cpu.gemm.workspace import Workspace, dense_strides
from convflow.backends.cpu.kernel import Cursor, KernelCode, Launch, TaskBox, count_tasks
from convflow.backends.cpu.loops.access import Vector
from convflow.backends.cpu.loops.nest import Traversal
from convflow.backends.cpu.loops.transposing import emit_map
from convflow.backends.cpu.machine import Lanes
from convflow.backends.cpu.operators import CpuGemm, CpuWeightGradient, plausible_sizes
from convflow.backends.cpu.transforms import Winograd
from convflow.backends.llvm.abi import ALIGNMENT
from convflow.backends.llvm.builder import BOOL, I64, Index, Local, Reg
from convflow.backends.llvm.dtypes import memory_type
from convflow.backends.llvm.target import Target
from convflow.ir import sizes
from convflow.ir.expressions import Expr
from convflow.ir.plan import GemmKernel, WeightGradientKernel
from convflow.ir.sizes import Dim, Shape, nominal
from convflow.ops.primitives.convolution import Window
from convflow.vm.arguments import Address

# The terms of a sum in registers: as many as keep both operands in L1, and few enough for float32.
_DIRECT_DEPTH = 192
_TRANSFORMED_DEPTH = 64
_VECTORS_DEPTH = 96
_WIDTH = 64  # the channels or groups of a task, unless it has very few taps
_MAX_OUTPUTS = 256


@dataclass(frozen=True)
class _Blocks:
    """The extents of a block of positions, and of a task's share of the weights."""

    positions: Shape
    groups: Dim
    outputs: Dim
    channels: Dim
    axes: tuple[PackedAxis[Any], ...]


def _choose_blocks(op: CpuWeightGradient, x_shape: Shape, outputs: Dim, target: Target, itemsize: int) -> _Blocks:
    tile, windows, transform = op.tile, op.windows, op.transform
    groups, channels = x_shape[-2:]
    per_row, units, depth = [1] * len(windows), [1] * len(windows), _DIRECT_DEPTH
    if transform:
        per_row[-1], units[-1], depth = transform.outputs, transform.outputs * windows[-1].dilation, _TRANSFORMED_DEPTH
    elif tile.across is Lanes.POSITIONS:
        per_row[-1], units[-1], depth = tile.lanes, tile.lanes, _VECTORS_DEPTH
    plausible = tuple(replace(w, size=size) for w, size in zip(windows, plausible_sizes(windows), strict=True))
    # Long lines matter more than a small halo, since the innermost loop runs along them.
    flat = [[replace(window, taps=1) for window in each] for each in (windows, plausible)]
    positions, likely = (position_tile(tuple(each), depth, per_row, units, 1) for each in flat)
    transforms = [*[None] * (len(windows) - 1), transform]
    axes = tuple(map(packed_axis, windows, map(nominal, likely), units, transforms))

    taps = math.prod(axis.between_transforms().taps for axis in axes) * (transform.points if transform else 1)
    most_channels = {Lanes.OUTPUTS: _WIDTH * (2 if taps < 3 else 1), Lanes.GROUPS: 16, Lanes.POSITIONS: 16}[tile.across]
    fits = isinstance(channels, int) and channels <= most_channels
    channels = channels if fits else even_share(channels, most_channels, 16)
    width: Dim = 1
    if tile.across is Lanes.GROUPS:
        width = even_share(groups, max(_WIDTH // nominal(channels), tile.panel), tile.panel)
    # The sums get a third of L2.
    each = taps * nominal(channels * width) * op.parts_per_piece * itemsize
    unit = tile.panel if tile.across is Lanes.OUTPUTS else 1
    most_outputs = max(min(target.l2_bytes // 3 // each, _MAX_OUTPUTS) // unit, 1) * unit
    return _Blocks(tuple(positions), width, even_share(outputs, most_outputs, unit), channels, axes)


def emit_weight_gradient(kernel: WeightGradientKernel, target: Target) -> Launch:
    return _WeightGradientEmitter(kernel, target).emit()


class _WeightGradientEmitter:
    """The sums of each panel lie in scratch memory as [points, channels, taps, panel]."""

    def __init__(self, kernel: WeightGradientKernel, target: Target) -> None:
        assert isinstance(kernel.op, CpuWeightGradient)
        self.kernel, self.op, self.code = kernel, kernel.op, KernelCode(target)
        op, code = self.op, self.code
        self.element, self.itemsize = memory_type(kernel.sums.dtype), kernel.sums.dtype.itemsize
        (_, x_shape), (_, dy_shape) = kernel.operands
        self.blocks = blocks = _choose_blocks(op, x_shape, dy_shape[-1], target, self.itemsize)
        self.shape = (op.pieces, *dy_shape[-2:], x_shape[-1])
        self.share = (1, blocks.groups, blocks.outputs, blocks.channels)
        task = code.box(self.shape, self.share, range(4))
        self.piece, self.first_group, self.first_output, self.first_channel = task.starts
        _, self.groups, self.outputs, self.channels = task.extents

        # Across positions, too, the inner loops multiply vectors by vectors.
        self.across = op.tile.across
        self.tile = replace(op.tile, across=Lanes.GROUPS) if self.across is Lanes.POSITIONS else op.tile
        self.panel_groups = self.tile.panel if self.across is Lanes.GROUPS else 1
        self.panel_outputs = self.tile.panel if self.across is Lanes.OUTPUTS else 1
        self.points = op.transform.points if op.transform else 1
        self.most_rows = blocks.channels * math.prod(axis.between_transforms().taps for axis in blocks.axes)
        plane = (self.most_rows + self.tile.rows) * self.tile.panel
        self.panels = (blocks.groups // self.panel_groups) * (blocks.outputs // self.panel_outputs)
        self.sums_bytes = self.panels * self.points * plane * self.itemsize
        self.sums, self.plane_stride = code.carve(self.sums_bytes, "sums"), code.argument(plane)
        self.taps = math.prod(window.taps for window in op.windows)
        if op.transform:
            self.balances = code.carve(4 * self.taps, "balances")
            code.clear(self.balances, code.size(4 * self.taps))
        self.careful = Local(code.constant(BOOL, False))

    def emit(self) -> Launch:
        code, counts = self.code, [window.size for window in self.op.windows]
        blocks, pieces = code.argument(count_tasks(counts, self.blocks.positions)), code.argument(self.op.pieces)
        with code.forever() as done:
            code.clear(self.sums, code.argument(self.sums_bytes))
            with code.loop(blocks * self.piece // pieces, blocks * (self.piece + 1) // pieces) as block:
                self.add_block(code.box(counts, self.blocks.positions, range(len(counts)), code.index(block)))
            with code.when(self.careful.value | self.sums_are_sound()):
                done()
            self.careful.value = code.constant(BOOL, True)
        self.epilogue()
        flops = 2 * sizes.product([*counts, *self.kernel.shape[1:]])
        return code.launch("weight_gradient", count_tasks(self.shape, self.share), flops)

    def sums_are_sound(self) -> Reg:
        code, vector = self.code, self.element.of(self.tile.lanes)
        if self.op.transform:
            return all_hold(self.balances, code.size(self.taps))
        has_nan = Local(code.constant(BOOL, False))
        if self.across is Lanes.POSITIONS:
            with code.loop(0, code.argument(self.sums_bytes // self.itemsize), vector.lanes) as index:
                sums = self.sums.load(vector, index)
                has_nan.value |= sums.ne(sums).any()
        return ~has_nan.value

    @contextmanager
    def each_panel(self) -> Iterator[tuple[Index, Index, Reg]]:
        """Yields its first group and output within the task, and its sums."""
        code = self.code
        with (
            code.loop(0, self.groups, self.panel_groups) as group,
            code.loop(0, self.outputs, self.panel_outputs) as output,
        ):
            across = code.size(self.blocks.outputs // self.panel_outputs)
            number = group // self.panel_groups * across + output // self.panel_outputs
            yield group, output, self.sums.at(number * self.points * self.plane_stride, self.element)

    def workspace(
        self, operand: tuple[Expr, Shape], op: CpuGemm, blocking: Blocking, box: TaskBox, group: Index, groups: Index
    ) -> Workspace:
        """For packing alone: as if for a GEMM that has one output and stores nothing."""
        source, shape = operand
        result = (*(window.size for window in op.windows), shape[-2], 1)
        box = TaskBox([*box.starts, self.first_group + group, 0], [*box.extents, groups, 1])
        return Workspace(GemmKernel(result, [], [], op, source, shape, [], self.kernel.sums), self.code, blocking, box)

    def input_space(self, box: TaskBox) -> Workspace:
        op, blocks, line = self.op, self.blocks, ALIGNMENT // self.itemsize
        room = blocks.channels
        if self.across is Lanes.OUTPUTS and not op.transform and nominal(room) >= 2 * line:
            # The inner loops walk down columns; rows an odd number of lines apart spread over all cache sets.
            room = sizes.round_up(room + line, 2 * line) - line
        transforms = (*[None] * (len(op.windows) - 1), op.transform) if op.transform else ()
        blocking = Blocking(
            (*blocks.positions, blocks.groups, 1), (), blocks.channels, blocks.axes, room - blocks.channels
        )
        packing = CpuGemm(op.windows, 1, op.tile, transforms)
        return self.workspace(self.kernel.operands[0], packing, blocking, box, 0, self.groups)

    def gradient_space(self, box: TaskBox, group: Index, groups: Index, width: Dim, outputs: Dim) -> Workspace:
        windows = tuple(Window(1, 1, 1, 0, window.size) for window in self.op.windows)
        pairs = zip(windows, self.blocks.axes, strict=True)
        axes = tuple(PackedAxis.of(Packing.WHOLE, window, axis.unit, None) for window, axis in pairs)
        blocking = Blocking((*self.blocks.positions, width, 1), (), outputs, axes)
        packing = CpuGemm(windows, 1, self.op.tile)
        return self.workspace(self.kernel.operands[1], packing, blocking, box, group, groups)

    def list_prefetches(self, x: Workspace, box: TaskBox) -> Reg:
        """Both operands of the next block."""
        code, blocks = self.code, self.blocks
        dy = self.gradient_space(box, 0, self.groups, blocks.groups, blocks.outputs)
        table = code.carve(x.prefetch_bytes + dy.prefetch_bytes, "prefetch list")
        prefetches = PrefetchList(code, table)
        for space, channels in ((x, blocks.channels), (dy, blocks.outputs)):
            space.prefetch_next_input(prefetches, channels)
        prefetches.close(code.argument(sizes.maximum(self.panels * self.points * self.most_rows // self.tile.rows, 1)))
        return table

    def add_block(self, box: TaskBox) -> None:
        x = self.input_space(box)
        prefetch_list = self.list_prefetches(x, box)
        x.pack(self.first_channel, self.channels)
        for directly in self.code.either(self.careful.value) if self.op.transform else [True]:
            self.multiply(x, box, prefetch_list, None if directly else self.op.transform)

    def multiply(self, x: Workspace, box: TaskBox, prefetch_list: Reg, transform: Winograd | None) -> None:
        code, element, panel = self.code, self.element, self.tile.panel
        source, strides, last = x.packed.base, list(x.packed.strides), x.rank - 1
        source_stride: Index = 0
        room, depth = x.positions[-1] // x.row_unit, box.extents[last]
        axes, most_rows = x.axes, self.blocks.channels * self.taps
        if self.across is Lanes.POSITIONS:
            depth = code.select(self.careful.value, depth // x.row_unit, room)
        if transform:
            guard = GradientTest(x, self.channels)
            source, source_stride, strides[: x.rank] = self.transformed(x, transform, False)
            room = depth = room // x.axes[-1].tile_outputs
            axes, most_rows = [axis.between_transforms() for axis in x.axes], self.most_rows

        # The inner loops' rows are the taps of each channel, and their taps are the lines of the block.
        rows, lines = code.carve(8 * (most_rows + self.tile.rows), "table of rows"), x.row_table

        def row_offset(axis: int, index: Index) -> Index:
            if axis == 0:
                return index * strides[-1]
            offset: Index = axes[axis - 1].tap_offset(index, x.lengths[axis - 1])
            return offset * strides[axis - 1]

        row_count = x.fill(rows, [self.channels, *(axis.taps for axis in axes)], row_offset)
        rows.store(code.constant(I64.of(self.tile.rows), 0), row_count)
        line_count = x.fill(lines, x.positions[:-1], lambda axis, index: index * axes[axis].row_step * strides[axis])

        function = code.argument(microkernel(code.target, element, element, self.tile, Depth.STRIDED))
        with self.each_panel() as (group, output, sums):
            groups = code.min(self.panel_groups, self.groups - group)
            dy = self.gradient_space(box, group, groups, self.panel_groups, self.panel_outputs)
            outputs = code.min(self.panel_outputs, self.outputs - output)
            dy.pack(self.first_output + output, outputs)
            if transform:
                guard.add(dy, outputs, self.balances)
            factors, factors_stride, _ = self.transformed(dy, transform, True) if transform else (dy.packed.base, 0, ())
            with code.loop(0, code.size(self.points if transform else 1)) as point:
                job = MicrokernelArguments(
                    source=source.at(point * source_stride + group, element),
                    rows=rows,
                    taps=lines,
                    weights=factors.at(point * factors_stride, element),
                    scales=factors,
                    sums=sums.at(point * self.plane_stride, element),
                    ahead=factors,
                    prefetch_list=prefetch_list,
                    row_count=row_count,
                    tap_count=line_count,
                    depth=depth,
                    depth_stride=x.row_unit * axes[last].row_step * strides[last],
                    weights_tap_stride=room * panel,
                    sums_row_stride=panel,
                    sums_column_stride=0,
                    accumulate=1,
                )
                code.call(function, None, *job)
                if self.across is Lanes.POSITIONS:
                    with code.when(code.index(depth) < room):
                        self.add_tails(job, box.extents[last] - depth * x.row_unit)

    def add_tails(self, job: MicrokernelArguments, count: Index) -> None:
        """One more step of depth, in only the first `count` lanes."""
        code, vector = self.code, self.element.of(self.tile.lanes)
        used = Vector.partial(code, 0, vector.lanes, count).mask
        assert used is not None and self.tile.columns == 1
        with code.loop(0, job.row_count) as row, code.loop(0, job.tap_count) as line:
            start = job.rows.load(I64, row) + job.taps.load(I64, line) + job.depth * job.depth_stride
            factors = job.weights.load(vector, line * job.weights_tap_stride + job.depth * vector.lanes)
            sums = job.sums.at(row * job.sums_row_stride, self.element)
            sums.store(
                code.multiply_add(code.select(used, job.source.load(vector, start), 0), factors, sums.load(vector))
            )

    def transformed(self, space: Workspace, transform: Winograd, is_gradient: bool) -> tuple[Reg, Reg, list[Index]]:
        """The planes of what has been packed, the stride between them, and the strides of their positions."""
        code, blocking = self.code, space.blocking

        def extents(axes: Sequence[PackedAxis[Any]], counts: Sequence[Any]) -> list[Any]:
            outer = [axis.segments * axis.segment_length(count) for axis, count in zip(axes[:-1], counts, strict=False)]
            last = counts[len(outer)]
            return [*outer, last // transform.outputs if is_gradient else axes[-1].transformed_length(last)]

        line = ALIGNMENT // self.itemsize
        room = sizes.round_up(sizes.product(extents(blocking.axes, blocking.tile)) * space.pitch, 2 * line) + line
        planes = code.carve(self.itemsize * self.points * room, "transformed operand")
        stride, pitch = code.argument(room), space.pitch
        spans, window = extents(space.axes, space.positions), self.op.windows[-1]
        spread = code.size(window.dilation * (1 if is_gradient else window.stride))
        row, outer_stride = code.size(pitch) * spread, code.size(pitch) * space.lengths[-1]
        job = TransformArguments(
            space.packed.base, planes, math.prod(spans[:-1]), spans[-1] // spread, 1, row, row, outer_stride, stride
        )
        code.call(code.argument(input_transform(code.target, transform, is_gradient)), I64, *job)
        return planes, stride, dense_strides(spans, code.size(pitch))[0]

    def epilogue(self) -> None:
        """Each panel's sums are transposed into the result."""
        code, kernel, panel = self.code, self.kernel, self.tile.panel
        (store,), taps = kernel.stores, self.taps
        strides = [code.size(stride) for stride in store.place.affine.strides]
        result = Cursor(code.argument(Address(store.place.buffer, 0)), self.element, tuple(strides))
        with self.each_panel() as (group, output, sums):
            starts = [self.piece * self.op.parts_per_piece, self.first_group + group, self.first_output + output]
            corner = result.moved(enumerate([*starts, self.first_channel * code.size(taps)]))
            axis, count = {
                Lanes.POSITIONS: (0, panel),
                Lanes.GROUPS: (1, self.groups - group),
                Lanes.OUTPUTS: (2, self.outputs - output),
            }[self.across]
            totals = self.back_to_taps(sums, self.op.transform) if self.op.transform else sums
            cursors: dict[Expr, Cursor] = {
                store.place: replace(corner, strides=(strides[axis], 1)),
                store.value: Cursor(totals, self.element, (1, panel)),
            }
            traversal = Traversal(
                [code.min(count, panel), self.channels * code.size(taps)], [0, 1], 1, code.target.lanes(4)
            )
            emit_map(code, kernel.stores, cursors, traversal, [panel, nominal(self.blocks.channels) * taps])

    def back_to_taps(self, sums: Reg, transform: Winograd) -> Reg:
        code, window, panel = self.code, self.op.windows[-1], self.tile.panel
        outer_taps, vector = math.prod(w.taps for w in self.op.windows[:-1]), self.element.of(self.tile.lanes)
        totals = code.carve(self.blocks.channels * outer_taps * window.taps * panel * self.itemsize, "totals")
        with (
            code.when(self.careful.value),
            code.loop(0, self.channels * code.size(self.taps * panel), vector.lanes) as i,
        ):
            totals.store(sums.load(vector, i), i)
        rows = code.select(self.careful.value, 0, self.channels * code.size(outer_taps))
        with code.loop(0, rows) as row, code.loop(0, panel, vector.lanes) as lane:
            source = sums.at(row * (transform.pieces * window.stride * panel) + lane, self.element)
            for tap in range(window.taps):
                step, phase = divmod(tap, window.stride)
                piece, column = divmod(step, transform.taps)
                start = source.at((piece * window.stride + phase) * panel, self.element)
                values = [start.load(vector, self.plane_stride * point) for point in range(self.points)]
                total = weighted_sum([*transform.matrices.taps[:, column]], values)
                totals.store(total, (row * window.taps + tap) * panel + lane)
        return totals
