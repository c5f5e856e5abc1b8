"""Schedules branches and loops."""

import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from convflow.errors import ShapeError
from convflow.ir import sizes
from convflow.ir.dtypes import INT64, is_native
from convflow.ir.expressions import Affine, Buffer, Load, load
from convflow.ir.graph import Check, Node, Origin, Region, Value
from convflow.ir.plan import Assign, Branch, Extend, Move, Repeat, Step, Verify, WriteSizes
from convflow.ir.sizes import Dim, Symbol
from convflow.ops.control import Control, If, While
from convflow.transforms.scheduling.lazy import Lazy, fresh_place

if TYPE_CHECKING:
    from convflow.transforms.scheduling.scheduler import Scheduler


class ControlScheduler:
    def __init__(self, scheduler: "Scheduler") -> None:
        self.scheduler, self.timeline = scheduler, scheduler.timeline
        self.expiring: set[Value] = set()
        """Results of branches and loops whose memory the region being scheduled may give away when it ends."""
        self.carried: list[Value] = []
        """The inputs of the loop body being scheduled that it replaces, and so may overwrite."""
        self.repeats = False

    def lower(self, node: Node, last_uses: Collection[Value]) -> None:
        """`last_uses` are the values of the enclosing region that nothing but this node reads."""
        outer = self.expiring
        self.expiring = outer.union(self.carried).intersection(last_uses) if isinstance(node.op, If) else set()
        if isinstance(node.op, If):
            self.branch(node.op, node.outputs)
        else:
            assert isinstance(node.op, While)
            self.loop(node.op, node.inputs, node.outputs, node.origin)
        self.expiring = outer
        outer.update(node.outputs)

    @contextmanager
    def nested(self) -> Iterator[list[Step]]:
        scheduler = self.scheduler
        before = scheduler.values, scheduler.bound, self.expiring, self.carried, self.repeats
        scheduler.values, scheduler.bound = scheduler.values.new_child(), set(scheduler.bound)
        self.expiring, self.carried = set(self.expiring), []
        with self.timeline.block() as steps:
            yield steps
        scheduler.values, scheduler.bound, self.expiring, self.carried, self.repeats = before

    def hand_over(
        self, sources: Sequence[Value], targets: Sequence[Value], symbols: Sequence[Symbol], more: dict[Symbol, Dim]
    ) -> None:
        scheduler, pairs = self.scheduler, list(zip(sources, targets, strict=True))
        spare = {self.whole_buffer(value) for value in self.expiring}
        moves = []
        for source, target in pairs:
            if source is not target:
                buffer = self.whole_buffer(source)
                if buffer is None or buffer not in spare:
                    buffer = self.as_word(source) or scheduler.copy(source).buffer
                spare.discard(buffer)
                moves.append(Move(buffer, scheduler.declared[target]))
        values = dict(more)
        for source, target in pairs:
            found = zip(map(sizes.as_symbol, target.unresolved_shape), source.shape, strict=True)
            values.update({symbol: size for symbol, size in found if symbol is not None and symbol in symbols})
        for move in moves:
            self.timeline.append(move)
        self.timeline.append(Assign(values), values)

    def as_word(self, value: Value) -> Buffer | None:
        """One known element needs no kernel: it is the low bytes of a word that the walker stores."""
        if value.known is None or value.known.size != 1 or not is_native(value.dtype) or sys.byteorder != "little":
            return None
        if value.constant is None:
            word = sizes.resolve(value.known.item())
        else:
            word = int.from_bytes(value.constant.tobytes(), "little", signed=True)
        buffer = Buffer(INT64, 1)
        self.timeline.append(WriteSizes(buffer, (word,)))
        return buffer

    def whole_buffer(self, value: Value) -> Buffer | None:
        """The buffer that starts with the value's elements, in row-major order."""
        lazy = self.scheduler.values.get(value)
        if lazy and isinstance(lazy.expr, Load) and lazy.is_stored and lazy.expr.affine == Affine.dense(lazy.shape):
            return lazy.expr.buffer
        return None

    def branch(self, op: If, outputs: Sequence[Value]) -> None:
        buffers = [self.scheduler.declare(value).buffer for value in outputs]
        if_true, if_false = (self.side(body, op, outputs) for body in op.bodies)
        self.timeline.append(Branch(op.condition, if_true, if_false), [*buffers, *op.symbols])

    def side(self, body: Region, op: Control, outputs: Sequence[Value]) -> list[Step]:
        with self.nested() as steps:
            self.scheduler.run(body)
            if len(body.outputs) == len(outputs):
                self.hand_over(body.outputs, outputs, op.symbols, {})
        return steps

    def loop(self, op: While, initial: Sequence[Value], outputs: Sequence[Value], origin: Origin) -> None:
        scheduler, (body,), going = self.scheduler, op.bodies, Symbol("going")
        for value in body.captures():
            if scheduler.lazy(value).cost:
                scheduler.store(value)
        carried = len(initial)
        buffers = [scheduler.declare(value).buffer for value in body.inputs]
        stacks = [
            _Stack(self.scheduler, op, row, result, origin)
            for row, result in zip(body.outputs[carried:], outputs[carried:], strict=True)
        ]
        late = op.symbols[len(op.changing) :]
        self.hand_over(initial, body.inputs, op.changing, {**dict.fromkeys(late, 0), op.trip: 0, going: op.condition})
        for stack in stacks:
            stack.start()
        scheduler.bound.update([op.trip, *op.changing])
        with self.nested() as steps:
            self.carried = [old for old, new in zip(body.inputs, body.outputs, strict=False) if old is not new]
            self.repeats = True
            for stack in stacks:
                stack.begin_trip()
            scheduler.run(body)
            for stack in stacks:
                stack.end_trip()
            following = {op.trip: op.trip.size + 1, going: op.again}
            self.hand_over(body.outputs[:carried], body.inputs, op.changing, following)
        buffers += [stack.buffer for stack in stacks]
        self.timeline.append(Repeat(going, steps), buffers)
        final: dict[Symbol, Dim] = {new: old.size for new, old in zip(op.symbols, op.changing, strict=False)}
        final.update((symbol, op.trip.size) for symbol in late if symbol.size == op.trips)
        self.timeline.append(Assign(final), op.symbols)
        for value, buffer in zip(outputs, buffers, strict=True):
            scheduler.values[value] = Lazy(value.shape, load(buffer, Affine.dense(value.shape)))


class _Stack:
    """A result that gets a row on each trip, written in place."""

    def __init__(self, scheduler: "Scheduler", op: While, row: Value, result: Value, origin: Origin) -> None:
        self.scheduler, self.timeline, self.op, self.row, self.origin = scheduler, scheduler.timeline, op, row, origin
        self.row_shape = result.unresolved_shape[1:]
        self.row_count = sizes.product(self.row_shape)
        self.buffer = fresh_place(result.dtype, result.unresolved_shape).buffer
        found = zip(map(sizes.as_symbol, self.row_shape), row.shape, strict=True)
        self.late_sizes = {symbol: size for symbol, size in found if symbol is not None and symbol in op.symbols}
        self.grows = bool(self.late_sizes) or sizes.as_symbol(op.trips) in op.symbols

    def start(self) -> None:
        self.timeline.append(Extend(self.buffer, 0 if self.grows else self.buffer.count))

    def make_room(self) -> None:
        self.timeline.append(Extend(self.buffer, (self.op.trip.size + 1) * self.row_count))

    def begin_trip(self) -> None:
        """Ahead of the body where possible, so that the kernel that makes the row can store it."""
        if self.grows and not self.late_sizes:
            self.make_room()

    def end_trip(self) -> None:
        trip = self.op.trip.size
        if self.late_sizes:
            for symbol, size in self.late_sizes.items():
                same = sizes.either(sizes.equal(trip, 0), sizes.equal(symbol.size, size))
                message = f"{self.origin}: a result that is stacked must keep its shape, but a size went from "
                self.timeline.append(Verify(Check(same, (message, symbol.size, " to ", size), ShapeError)))
            assignment = Assign(self.late_sizes)
            self.timeline.append(assignment)
            self.make_room()
            # No store may join a kernel that runs before the room is made.
            self.timeline.append(Assign({}), self.late_sizes)
        lazy = self.scheduler.lazy(self.row)
        self.scheduler.write(lazy, load(self.buffer, Affine(trip * self.row_count, Affine.dense(lazy.shape).strides)))
