"""What all kernels share: the calling convention, arguments, and the division of work into tasks.

A kernel is `void(int64 *arguments, int64 task, void *scratch)`. Sizes and strides are arguments unless they
are 0 or 1, so one compiled kernel serves every launch that differs only in them.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from convflow.backends.llvm.abi import ALIGNMENT, Argument
from convflow.backends.llvm.builder import I8, I64, POINTER, Code, Function, Index, Local, Reg, Type, is_number
from convflow.backends.llvm.builder.checks import TRUSTED, Bounds, BoundsChecks, report_fault
from convflow.backends.llvm.dtypes import memory_type
from convflow.backends.llvm.target import Target
from convflow.ir import sizes
from convflow.ir.expressions import Buffer, Expr, Load, Strided, parts
from convflow.ir.sizes import Dim
from convflow.vm.arguments import Address, Bound, LaunchArgument

STRIP_POINTS = 1 << 16
"""A task that may visit more points looks this often whether it should stop."""


@dataclass
class Launch:
    function: Function
    arguments: list[LaunchArgument]
    tasks: Dim
    flops: Dim
    scratch_bytes: Dim
    effort: Dim  # see `Descriptor.EFFORT`
    distances: list[Dim]  # strides, spans and paddings, which no buffer bounds, so the bytecode has to


@dataclass(frozen=True)
class Cursor:
    """Where a leaf of an expression is at the corner of a box, and how it moves along each axis.

    `base` is a pointer to `element`s, or for a position (no `element`) an integer. `may_be_dense` lists the
    axes whose stride may turn out to be 1.
    """

    base: Reg
    element: Type | None
    strides: tuple[Index, ...]
    may_be_dense: frozenset[int] = frozenset()
    indexed: tuple[tuple[Index, Index], ...] = ()
    message: Index = 0

    def moves_along(self, axis: int) -> bool:
        return not is_number(self.strides[axis], 0)

    def is_dense_along(self, axis: int) -> bool:
        return is_number(self.strides[axis], 1)

    def moved(self, steps: Iterable[tuple[int, Index]]) -> "Cursor":
        base = self.base
        for axis, count in steps:
            if self.moves_along(axis) and not is_number(count, 0):
                distance = count * self.strides[axis]
                base = base + distance if self.element is None else base.at(distance, self.element)
        return Cursor(base, self.element, self.strides, self.may_be_dense, self.indexed, self.message)


Cursors = dict[Expr, Cursor]


@dataclass
class TaskBox:
    """The part of an iteration space that one task covers."""

    starts: list[Index] = field(default_factory=list)
    extents: list[Index] = field(default_factory=list)


class KernelCode(Code):
    """A kernel under construction, which collects its launch's arguments and scratch memory as they are asked for."""

    def __init__(self, target: Target) -> None:
        super().__init__(target, [POINTER, I64, POINTER])
        self.words, self.task, self.scratch = self.parameters
        self._arguments: list[LaunchArgument] = []
        self._scratch_bytes: Dim = 0
        self._bounds: dict[Buffer, Bounds] = {}
        self._unread: tuple[Reg, int] = self.words, -Argument.FIRST  # words, and the number of the first one's argument
        self.distances: list[Dim] = []

    def start_checks(self) -> BoundsChecks:
        words = self.parameters[0]
        words.bounds = TRUSTED
        return BoundsChecks(words, Local(self.index(0)))

    @contextmanager
    def part(self, family: str) -> Iterator[None]:
        """See `outlining`. It counts its own arguments from 0, so that its code is the same wherever they lie."""
        outer, count = (self._unread, dict(self._bounds)), len(self._arguments)

        def address_of(function: Function) -> Reg:
            self._unread, self._bounds = outer
            return self.argument(function)

        self._unread = self.words.at(Argument.FIRST + count, I64), count
        with self.outlining(family, address_of):
            yield

    def carve(self, size: Dim, name: str) -> Reg:
        """Bytes of the thread's scratch memory."""
        with self.at_entry():
            start = self.scratch.at(self.size(self._scratch_bytes), I8)
        self._scratch_bytes += sizes.round_up(size, ALIGNMENT)
        return self._bounded(start, size, f"the {name} in scratch memory")

    def stack(self, type: Type, count: int, name: str) -> Reg:
        size = count * type.lanes * type.element_bytes
        return self._bounded(self.allocate(type, count), size, f"the {name} on the stack")

    def _bounded(self, start: Reg, size: Dim, description: str) -> Reg:
        if not self.checks:
            return start
        with self.at_entry():
            pointer = Reg(self, POINTER, start.name)
            pointer.bounds = Bounds(start.to(I64), self.size(size), self.argument(Bound(description, "message")))
        return pointer

    def argument(self, source: LaunchArgument) -> Reg:
        self._arguments.append(source)
        with self.at_entry():
            type = POINTER if isinstance(source, Address | Function) else I64
            words, first = self._unread
            value = words.at(len(self._arguments) - 1 - first, I64).load(type)
        if self.checks and isinstance(source, Address):
            if source.buffer not in self._bounds:
                limits = Bound(source.buffer, "start"), Bound(source.buffer, "size"), Bound(source.buffer, "message")
                self._bounds[source.buffer] = Bounds(*map(self.argument, limits))
            value.bounds = self._bounds[source.buffer]
        return value

    def size(self, size: Dim) -> Index:
        return size if isinstance(size, int) and size in (0, 1) else self.argument(size)

    def cursors(self, roots: Iterable[Expr], without: Container[Expr] = ()) -> Cursors:
        return {part: self._cursor(part) for part in parts(*roots) if isinstance(part, Strided) and part not in without}

    def _cursor(self, leaf: Strided) -> Cursor:
        affine = leaf.affine
        strides = tuple(2 if stride == 2 else self.size(stride) for stride in affine.strides)  # see `access.load`
        if not isinstance(leaf, Load):
            return Cursor(self.argument(affine.offset), None, strides)
        return Cursor(
            self.argument(Address(leaf.buffer, affine.offset)),
            memory_type(leaf.dtype),
            strides,
            frozenset(axis for axis, stride in enumerate(affine.strides) if sizes.nominal(stride) == 1),
            tuple((self.argument(size), self.size(stride)) for size, stride in leaf.indexed),
            self.argument(leaf.origin) if leaf.origin else 0,
        )

    def box(
        self, shape: Sequence[Dim], tile: Sequence[Dim], order: Sequence[int], number: Reg | None = None
    ) -> TaskBox:
        """The box of this task, or of that `number`. They count with the last axis of `order` fastest."""
        box, rest = TaskBox([0] * len(shape), [0] * len(shape)), self.task if number is None else number
        for axis in reversed(order):
            size = self.size(shape[axis])
            if tile[axis] == shape[axis] and is_number(size, 1):
                box.extents[axis] = 1
                continue
            step = self.size(tile[axis])
            count = (size + step - 1) // step
            box.starts[axis], rest = rest % count * step, rest // count
            box.extents[axis] = 1 if is_number(step, 1) else self.min(step, size - box.starts[axis])
        return box

    @contextmanager
    def stoppable_loop(self, start: Index, stop: Index, step: int, strip: int | None) -> Iterator[Index]:
        """As `loop`, but the task ends early if its run has been stopped; see `runtime/runner.py`.

        It looks once for each `strip` of the range, which must be a multiple of `step`; or with None, never.
        """
        if strip is None:
            with self.loop(start, stop, step) as index:
                yield index
            return
        with self.loop(start, stop, strip, certain=True) as first:
            with self.when(self.words.load_atomically(Argument.FAULT).ne(0)):
                self.leave()
            with self.loop(first, self.min(first + strip, stop), step) as index:
                yield index

    def report_fault(self, message: Index, index: Reg, size: Index) -> None:
        """Record an index that is out of range, unless another task has, and end this task."""
        report_fault(self.words, message, index, size)
        self.leave()

    def launch(
        self, family: str, tasks: Dim, flops: Dim, effort: Dim | None = None, is_optimized: bool = True
    ) -> Launch:
        effort = flops if effort is None else effort
        function = self.finish(family, is_optimized=is_optimized)
        return Launch(function, self._arguments, tasks, flops, self._scratch_bytes, effort, self.distances)


def count_tasks(shape: Sequence[Dim], tile: Sequence[Dim]) -> Dim:
    return sizes.product(sizes.ceil_divide(size, step) for size, step in zip(shape, tile, strict=True))
