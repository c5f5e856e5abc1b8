"""One task of a GEMM: its box, its scratch memory, and the way data gets into and out of that."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

from convflow.backends.analysis import has_long_chains, roots_of
from convflow.backends.cpu.gemm.blocking import Blocking, Number, PackedAxis, Packing, operator_of
from convflow.backends.cpu.gemm.microkernel import UNROLL, Depth, microkernel
from convflow.backends.cpu.gemm.narrowing import LEAST_PITCH, narrowing_function
from convflow.backends.cpu.gemm.prefetching import HEAD_WORDS, PrefetchList
from convflow.backends.cpu.kernel import Cursor, Cursors, KernelCode, TaskBox
from convflow.backends.cpu.loops.nest import Traversal, emit_nest
from convflow.backends.cpu.loops.transposing import emit_map
from convflow.backends.cpu.machine import Lanes, Machine, RegisterTile
from convflow.backends.cpu.operators import growth, plausible_sizes
from convflow.backends.llvm.abi import ALIGNMENT
from convflow.backends.llvm.builder import BOOL, I32, I64, Index, Local, Reg, Type
from convflow.backends.llvm.dtypes import memory_type
from convflow.ir import sizes
from convflow.ir.expressions import Affine, Buffer, Load, load
from convflow.ir.plan import GemmKernel, Store
from convflow.ir.sizes import Dim, Shape, nominal
from convflow.vm.arguments import Address


def dense_strides(extents: Sequence[Index], innermost: Index) -> tuple[list[Index], Index]:
    """Row-major strides, and the size of the whole."""
    strides: list[Index] = []
    for extent in reversed(extents):
        strides.insert(0, innermost)
        innermost = innermost * extent
    return strides, innermost


class Workspace:
    """`positions` are the box's extents, rounded up to whole vectors or tiles, and `lengths` the packed segments'.

    `packed` is given where the input is in scratch memory already, and `held` for what the stores read from there.
    """

    def __init__(
        self,
        kernel: GemmKernel,
        code: KernelCode,
        blocking: Blocking,
        box: TaskBox,
        packed: Cursor | None = None,
        held: Cursors | None = None,
    ) -> None:
        self.kernel, self.op = kernel, operator_of(kernel)
        self.registers = self.op.tile
        self.rank, self.across = len(self.op.windows), self.registers.across
        self.element, self.itemsize = memory_type(kernel.source.dtype), kernel.source.dtype.itemsize
        self.total, self.word = memory_type(kernel.sums.dtype), I32 if self.registers.depth > 1 else self.element
        self.per_word = self.word.bits // self.element.bits  # packed elements
        self.code, self.blocking, self.box = code, blocking, box
        self.axes = [axis.converted(code.size) for axis in blocking.axes]
        self.positions = [
            (extent + (axis.unit - 1)) // axis.unit * axis.unit
            for extent, axis in zip(self.box.extents, self.axes, strict=False)
        ]
        self.lengths = [axis.segment_length(count) for axis, count in zip(self.axes, self.positions, strict=True)]
        self.row_unit = self.registers.lanes if self.across is Lanes.POSITIONS else 1

        width = sizes.product(blocking.tile[self.rank : -1])
        self.pitch = (blocking.channels + blocking.padding) * width
        if self.op.narrows:
            self.pitch = sizes.round_up(self.pitch, max(self.op.channel_unit, LEAST_PITCH))
        if self.op.transforms:
            self.pitch = sizes.round_up(self.pitch, self.registers.lanes)
        elif isinstance(self.pitch, int) and self.pitch * self.itemsize % 1024 == 0:
            self.pitch += ALIGNMENT // self.itemsize  # rows a multiple of the page size apart would share a cache set
        pairs = zip(blocking.axes, blocking.tile, strict=False)
        self.most_packed = sizes.product(axis.segments * axis.segment_length(count) for axis, count in pairs)
        most_rows = sizes.product(blocking.tile[: self.rank]) + self.registers.rows * self.row_unit
        self.row_table = code.carve(8 * most_rows, "table of rows")
        self.tap_table = code.carve(8 * sum(blocking.most_taps), "table of taps")
        self.spans = spans = [axis.segments * length for axis, length in zip(self.axes, self.lengths, strict=True)]
        self.packed, self.packed_size = (
            (packed, 0) if packed else self._layout("packed input", self.element, spans, self.pitch, self.most_packed)
        )
        self.sums, _ = self._layout("sums", self.total, self.positions, width * blocking.tile[-1], most_rows)

        self.sources = {} if packed or kernel.producer else code.cursors([kernel.source])
        self.held: Cursors = {kernel.sums: self.sums, **(held or {})}
        self.stores = [store for store in kernel.stores if not store.per_row]
        outside = code.cursors(roots_of(self.stores), without=self.held)
        self.operands = {leaf: cursor.moved(enumerate(self.box.starts)) for leaf, cursor in outside.items()}
        code.distances += [each for window in self.op.windows for each in (window.stride, window.span, window.before)]
        self.corners = [
            start * axis.stride - code.size(window.before)
            for start, axis, window in zip(self.box.starts, self.axes, self.op.windows, strict=False)
        ]
        pairs = zip(blocking.axes[:-1], blocking.tile, strict=False)
        lines = sizes.product(count * axis.stride + axis.covered_taps * axis.dilation for axis, count in pairs)
        ranges = lines * width * (len(self.sources) * blocking.channels + len(self.operands) * blocking.tile[-1])
        self.prefetch_bytes = 8 * (HEAD_WORDS + 2 * ranges)
        self.prefetch_list = code.carve(self.prefetch_bytes, "prefetch list")

    def _layout(
        self, name: str, element: Type, extents: Sequence[Index], pitch: Dim, plane: Dim
    ) -> tuple[Cursor, Index]:
        """Room for `plane` positions of `pitch` elements, over the kernel's axes, and how much of it is in use."""
        code, groups = self.code, self.blocking.tile[self.rank : -1]
        strides, size = dense_strides(extents, 1 if self.across is Lanes.POSITIONS else code.size(pitch))
        channel_stride = {Lanes.OUTPUTS: 1, Lanes.GROUPS: sizes.product(groups), Lanes.POSITIONS: plane}[self.across]
        strides += [*[int(self.across is Lanes.GROUPS)] * len(groups), code.size(channel_stride)]
        cursor = Cursor(code.carve(plane * pitch * element.element_bytes, name), element, tuple(strides))
        return cursor, code.size(plane * pitch) if self.across is Lanes.POSITIONS else size

    def _prefetch(
        self, prefetches: PrefetchList, cursors: Cursors, shape: Shape, most_channels: Dim, extents: Sequence[Index]
    ) -> None:
        # Channels last, only whole rows make long ranges; wider layers have arithmetic enough to hide behind.
        row, last = sizes.product(shape[self.rank :]), self.rank - 1
        width = sizes.product(self.blocking.tile[self.rank : -1])
        channels_last = row if nominal(row) <= nominal(width * most_channels) else None
        for leaf in (leaf for leaf in cursors if isinstance(leaf, Load) and not leaf.args):
            stride = leaf.affine.strides[last]
            if stride in (1, channels_last) and (stride == 1 or self.blocking.axes[-1].mode is Packing.WHOLE):
                axes = [axis for axis in range(len(shape) if stride == 1 else last) if axis != last]
                cursor, size = cursors[leaf], leaf.dtype.itemsize
                repeats = [(extents[axis], cursor.strides[axis] * size) for axis in axes if cursor.moves_along(axis)]
                prefetches.add(cursor.base, extents[last] * cursor.strides[last] * size, repeats)

    def prefetch_next_input(self, prefetches: PrefetchList, channels: Dim) -> None:
        """What the next box along the last axis will pack."""
        if any(axis.mode is Packing.BY_TAP for axis in self.axes):
            return
        reach = self.lengths[-1] * self.axes[-1].step
        starts = [*self.corners[:-1], self.corners[-1] + reach, *self.box.starts[self.rank : -1]]
        following = {leaf: cursor.moved(enumerate(starts)) for leaf, cursor in self.sources.items()}
        advance = self.box.extents[self.rank - 1] * self.axes[-1].stride
        extents = [*self.lengths[:-1], advance, *self.box.extents[self.rank : -1], self.code.size(channels)]
        self._prefetch(prefetches, following, self.kernel.source_shape, channels, extents)

    def list_prefetches(self) -> None:
        """What this task will read in its epilogue, and what the next will pack."""
        code, prefetches = self.code, PrefetchList(self.code, self.prefetch_list)
        outputs = Machine(code.target).most_outputs(self.registers)
        outputs = outputs if self.across is Lanes.OUTPUTS else nominal(self.blocking.tile[-1])
        self._prefetch(prefetches, self.operands, self.kernel.shape, outputs, self.box.extents)
        self.prefetch_next_input(prefetches, self.blocking.channels)
        each = self.registers.rows * self.registers.columns * self.registers.lanes
        eighths = int(8 * growth(self.op.transforms))  # sizes are integers
        register_tiles = sizes.product(self.blocking.tile) * eighths // (8 * each)
        prefetches.close(code.argument(sizes.maximum(register_tiles, 1)))

    def fill_tables(
        self, axes: Sequence[PackedAxis[Index]], rows: Sequence[Index], strides: Sequence[Index], tap_axes: int
    ) -> tuple[Index, Index]:
        """List the offsets of the rows, and of the taps along the first `tap_axes` axes; returns their counts."""
        units = [*[1] * (self.rank - 1), self.row_unit]
        counts = [count // unit for count, unit in zip(rows, units, strict=True)]
        row_count = self.fill(self.row_table, counts, lambda a, row: row * units[a] * axes[a].row_step * strides[a])
        self.row_table.store(self.code.constant(I64.of(self.registers.rows), 0), row_count)
        taps = [axis.taps for axis in axes[:tap_axes]]
        return row_count, self.fill(
            self.tap_table, taps, lambda a, tap: axes[a].tap_offset(tap, self.lengths[a]) * strides[a]
        )

    def fill(self, table: Reg, counts: Sequence[Index], offset: Callable[[int, Index], Index]) -> Reg:
        """List, for each point of a box, the sum of its offsets along the axes; returns how many there are."""
        filled = Local(self.code.index(0))
        with ExitStack() as loops:
            total: Index = 0
            for axis, count in enumerate(counts):
                total = total + offset(axis, loops.enter_context(self.code.loop(0, count)))
            table.store(total, filled.value)
            filled.value += 1
        return filled.value

    def _map(
        self, stores: Sequence[Store], cursors: Cursors, extents: Sequence[Index], shape: Shape, block: Shape
    ) -> None:
        """Over one `block` of `shape`. Vectors run along the axis that is dense in scratch memory, if it is long."""
        plausible = [*plausible_sizes(self.op.windows), *map(nominal, shape[self.rank :])]
        plausible[self.rank : -1] = [nominal(size) for size in self.blocking.tile[self.rank : -1]]
        along = {Lanes.OUTPUTS: len(shape) - 1, Lanes.GROUPS: self.rank, Lanes.POSITIONS: self.rank - 1}[self.across]
        if plausible[along] < 4:
            along = self.rank - 1
        lanes, panel = self.code.target.lanes(4), self.registers.panel

        def divides(count: int) -> bool:
            return along >= self.rank and shape[along] % count == 0 and block[along] % count == 0

        if has_long_chains(store.value for store in stores):
            lanes *= 3 if panel == 3 * lanes and divides(panel) else 4 if panel == 4 * lanes and divides(panel) else 2
        elif (narrowest := min(store.place.dtype.itemsize for store in stores)) < 4:
            # Narrow results fill a register only from several vectors.
            lanes *= next((count for count in (4 // narrowest, 2) if divides(count * lanes)), 1)
        order = sorted(range(len(shape)), key=lambda axis: axis == along)
        emit_map(self.code, stores, cursors, Traversal(extents, order, along, lanes, not divides(lanes)), plausible)

    def pack(
        self, first_channel: Index, channels: Index, produce: Callable[[TaskBox, Cursor], None] | None = None
    ) -> None:
        """Copies the input into scratch memory, unless it is to `produce` that box of it there."""
        code, kernel = self.code, self.kernel
        limits = [code.size(size) for size in kernel.source_shape[: self.rank]]
        overhangs = code.constant(BOOL, False)
        for corner, limit, axis, length in zip(self.corners, limits, self.axes, self.lengths, strict=True):
            end = corner + (axis.segments - 1) * axis.segment_step + (length - 1) * axis.step
            overhangs = overhangs | (code.index(corner) < 0) | (code.index(end) >= limit)
        with code.when(overhangs), code.part("clear") if produce else nullcontext():
            code.clear(self.packed.base, self.packed_size * self.itemsize)

        with ExitStack() as blocks:
            sources, targets, extents, any_inside = [], [], [], code.index(channels) > 0
            for corner, limit, axis, length in zip(self.corners, limits, self.axes, self.lengths, strict=True):
                segment = blocks.enter_context(code.loop(0, axis.segments))
                start = corner + segment * axis.segment_step
                low, high = ((code.max(edge - start, 0) + (axis.step - 1)) // axis.step for edge in (0, limit))
                sources.append(start + low * axis.step)
                targets.append(segment * length + low)
                extents.append(code.min(high, length) - low)
                any_inside = any_inside & (code.index(extents[-1]) > 0)
            blocks.enter_context(code.when(any_inside))
            sources += [*self.box.starts[self.rank : -1], first_channel]
            extents += [*self.box.extents[self.rank : -1], channels]
            if produce:
                produce(TaskBox(sources, extents), self.packed.moved(enumerate(targets)))
                return
            cursors = {leaf: self._stepping(cursor.moved(enumerate(sources))) for leaf, cursor in self.sources.items()}
            place = load(Buffer(kernel.source.dtype, 0), Affine(0, ()))
            cursors[place] = self.packed.moved(enumerate(targets))
            block = (*self.blocking.tile[:-1], self.blocking.channels)
            self._map([Store(place, kernel.source)], cursors, extents, kernel.source_shape, block)

    def _stepping(self, cursor: Cursor) -> Cursor:
        strides = list(cursor.strides)
        for index, axis in enumerate(self.axes):
            strides[index] = strides[index] * axis.step if cursor.moves_along(index) else 0
        return replace(cursor, strides=tuple(strides))

    def words(self, channels: Number) -> Any:
        """How many steps of the instruction take that many channels."""
        unit = self.op.channel_unit
        return (channels + (unit - 1)) // unit * (unit // self.registers.depth)

    @property
    def word_strides(self) -> list[Index]:
        """Of the packed input."""
        *outer, innermost = self.packed.strides
        return [*(stride // self.per_word for stride in outer), innermost]

    def narrow(self, rows: Reg, count: Index, pitch: Index, channels: Index) -> None:
        """Makes rows of floats the instruction's operands, if they are not."""
        if self.op.narrows:
            function = narrowing_function(self.code.target, self.registers.instruction, self.op.rotated)
            self.code.call(self.code.argument(function), None, rows, count, pitch, channels)

    def panel_of(self, indices: Sequence[Index], first_channel: Index, transformed: bool = False) -> tuple[Reg, Reg]:
        """Where a panel's weights start, and its scales if it has any."""
        operand = transformed * (1 + self.op.is_scaled)
        first_word = first_channel // self.registers.depth * (1 if transformed else self.registers.interleaved_taps)
        weights = self.operand_at(operand, indices).at(first_word * self.registers.panel, self.word)
        return weights, self.operand_at(operand + 1, indices) if self.op.is_scaled else weights

    def operand_at(self, operand: int, indices: Sequence[Index]) -> Reg:
        """A place in one of the kernel's weights. A group axis of size 1 is shared by all groups."""
        code, (place, shape) = self.code, self.kernel.weights[operand]
        offset: Index = 0
        for index, stride, size in zip(indices, Affine.dense(shape).strides, shape, strict=False):
            offset = offset + index * code.size(stride * (1 - sizes.equal(size, 1)))
        return code.argument(Address(place.buffer, 0)).at(offset, memory_type(place.dtype))

    def microkernel_for(self, tile: RegisterTile, dense: bool, depth: Dim) -> Reg:
        """The microkernel for a `depth`, in words, that is cut only at multiples of its unrolling."""
        whole = isinstance(depth, int) and depth % UNROLL == 0
        kind = Depth.SINGLE if depth == 1 else Depth.STRIDED if not dense else Depth.WHOLE if whole else Depth.DENSE
        return self.code.argument(microkernel(self.code.target, self.word, self.total, tile, kind))

    def epilogue(self) -> None:
        code, kernel, box, cursors = self.code, self.kernel, self.box, self.operands | self.held
        self._map(self.stores, cursors, box.extents, kernel.shape, self.blocking.tile)
        if partial := [store for store in kernel.stores if store.per_row]:
            pairs = enumerate(zip(box.starts, self.blocking.tile, strict=True))
            numbers = [(a, start // code.size(step) if a in kernel.reduced else start) for a, (start, step) in pairs]
            cursors |= {leaf: cursor.moved(numbers) for leaf, cursor in code.cursors(s.place for s in partial).items()}
            along, lanes = len(kernel.shape) - 1 - (self.across is Lanes.GROUPS), 2 * self.registers.lanes
            order = sorted(range(len(kernel.shape)), key=lambda axis: axis == along)
            has_tail = kernel.shape[along] % lanes != 0 or self.blocking.tile[along] % lanes != 0
            emit_nest(code, partial, cursors, Traversal(box.extents, order, along, lanes, has_tail, kernel.reduced))
