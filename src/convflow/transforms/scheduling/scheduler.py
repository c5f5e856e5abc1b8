"""From a lowered graph to a plan: which tensors are stored, in which layout, and by which kernel.

Views and elementwise nodes stay lazy, as expressions, until something needs them in memory.
"""

import json
from collections import ChainMap, Counter
from collections.abc import Sequence
from dataclasses import replace

from convflow.ir import sizes
from convflow.ir.dtypes import BOOL, INT64, STRING, Array, compact, storage_dtype
from convflow.ir.expressions import (
    Affine,
    Apply,
    Buffer,
    Expr,
    Literal,
    Load,
    Reduction,
    load,
    loads,
    parts,
    position,
    restride,
)
from convflow.ir.graph import SEED, Check, Node, Origin, Region, TensorType, Value
from convflow.ir.plan import (
    Assign,
    BindSizes,
    CallHost,
    Contract,
    Correlate,
    Loops,
    Plan,
    Sort,
    Step,
    Store,
    Verify,
    WriteSizes,
)
from convflow.ir.sizes import Dim, Shape, Symbol
from convflow.ops.contraction import Contraction, Dense
from convflow.ops.control import Control, OpenRank
from convflow.ops.correlation import Correlation
from convflow.ops.elementwise import Elementwise
from convflow.ops.facts import ReadSizes
from convflow.ops.gpu_product import GpuProduct
from convflow.ops.host import HostCall
from convflow.ops.indexing import Gather, Indexing, Scatter
from convflow.ops.joining import Concat, Pad
from convflow.ops.lasting import Append, NameSizes, Recall
from convflow.ops.memory import Borrow, Read, Write
from convflow.ops.reductions import Reduce, Scan, identity_of
from convflow.ops.sorting import ArgSort
from convflow.ops.sources import Iota
from convflow.ops.views import Reshape, Slice, View
from convflow.transforms.scheduling.chaining import chain_products
from convflow.transforms.scheduling.control import ControlScheduler
from convflow.transforms.scheduling.fusion import Timeline, clashes, remove_dead_stores
from convflow.transforms.scheduling.in_place import only_lengthens, take_over, write_block
from convflow.transforms.scheduling.lazy import Lazy, fresh_place
from convflow.transforms.scheduling.scalars import merge_scalar_kernels

_CHEAP = 6  # instructions that are better done twice than stored and loaded
_MAX_LAZY_PARTS = 64


def schedule(region: Region) -> Plan:
    plan = Plan()
    scheduler = Scheduler(plan.steps)
    for value in region.inputs:
        place = scheduler.declare(value)
        symbols = tuple(map(sizes.as_symbol, value.unresolved_shape))
        plan.inputs.append((place.buffer, symbols))
        scheduler.bound.update(symbol for symbol in symbols if symbol)
    scheduler.run(region)
    for value in region.outputs:
        scheduler.origin = value.producer.origin if value.producer else Origin(value.name, "copy")
        shape = value.op.marked_shape() if isinstance(value.op, OpenRank) else value.shape
        plan.outputs.append((scheduler.copy(value).buffer, shape))
    borrowed = {buffer for buffer, _ in plan.inputs if buffer.borrowed}
    results = {buffer for buffer, _ in plan.outputs} | scheduler.lasting
    remove_dead_stores(plan.steps, borrowed | results)
    if not borrowed and merge_scalar_kernels(plan.steps):
        remove_dead_stores(plan.steps, set(results))
    if not borrowed:
        chain_products(plan.steps, results)
    return plan


def _made_a_layer_later(region: Region) -> set[Value]:
    """Values whose operands all had to be kept while another layer ran."""
    layers, made_after, found = 0, dict[Value, int](), set[Value]()
    for node in region.nodes:
        if all(made_after.get(value, 0) < layers for value in node.inputs):
            found.update(node.outputs)
        layers += isinstance(node.op, Contraction | GpuProduct | Correlation)
        newest = max((made_after.get(value, 0) for value in node.inputs), default=0)
        made_after.update(dict.fromkeys(node.outputs, newest if isinstance(node.op, View) else layers))
    return found


def _literal(array: Array) -> Literal:
    return Literal(array.dtype, (), array.tobytes())


def _has_long_offset(lazy: Lazy) -> bool:
    """Each slice of an open size may add a term, so a chain of them is stored now and then."""
    offsets = (load.affine.offset for load in loads(lazy.expr))
    return any(isinstance(offset, sizes.Size) and len(offset.terms) > _MAX_LAZY_PARTS for offset in offsets)


class Scheduler:
    def __init__(self, steps: list[Step]) -> None:
        self.timeline = Timeline(steps)
        self.origin = Origin("", "")
        self.bound: set[Symbol] = {SEED}
        self.values: ChainMap[Value, Lazy] = ChainMap()
        self.shared: set[Buffer] = set()
        self.lasting: set[Buffer] = set()
        self.declared: dict[Value, Buffer] = {}
        self.constants: dict[Value, Buffer] = {}
        self.reshaped: dict[Value, Shape] = {}
        self.late: set[Value] = set()
        self.control = ControlScheduler(self)

    def run(self, region: Region) -> None:
        uses = Counter([*(value for node in region.nodes for value in set(node.reads())), *region.outputs])
        self.reshaped |= {node.inputs[0]: node.op.shape for node in region.nodes if isinstance(node.op, Reshape)}
        self.late |= _made_a_layer_later(region)
        waiting = self.verify(region.checks)
        for node in region.nodes:
            self.origin = node.origin
            if isinstance(node.op, Control):
                self.control.lower(node, [value for value in node.reads() if uses[value] == 1])
            elif (result := self.lower(node)) is not None:
                self.values[node.outputs[0]] = result
            for value in node.outputs:
                if uses[value] > 1:
                    self.share(value)
            if node.op.binds:
                self.bound.update(node.op.binds)
                waiting = self.verify(waiting)
        assert not waiting

    def verify(self, checks: list[Check]) -> list[Check]:
        """Run the checks whose symbols are bound, and return the rest."""
        for check in checks:
            if check.symbols <= self.bound:
                message = (
                    p if isinstance(p, str) or sizes.symbols_of([p]) <= self.bound else "?" for p in check.message
                )
                self.timeline.append(Verify(replace(check, message=tuple(message))))
        return [check for check in checks if not check.symbols <= self.bound]

    def lower(self, node: Node) -> Lazy | None:
        op, inputs = node.op, node.inputs
        match op:
            case View():
                return self.view(op, inputs[0])
            case Elementwise():
                return self.elementwise(op, inputs, node.outputs[0])
            case Iota():
                return Lazy(op.shape, position(Affine.dense(op.shape)))
            case Reduce() | Scan():
                return self.reduce(op, inputs[0])
            case Gather():
                element = self.indexed(op, self.stored(inputs[0]), inputs[0].shape, inputs[1:])
                lazy = Lazy(inputs[1].shape, element, self.origins(inputs[1:]))
                if any(len(parts(index)) > _MAX_LAZY_PARTS for index in element.args):  # only gathers make so many
                    return Lazy(lazy.shape, self.write(lazy, self.place_for(lazy)))
                return lazy
            case Scatter():
                return self.scatter(op, node.outputs[0], *inputs)
            case ArgSort():
                return self.sort(op, inputs[0])
            case Concat():
                return self.concat(op, inputs)
            case Pad():
                return self.pad(op, node.outputs[0], *inputs)
            case Dense():
                return Lazy(inputs[0].shape, self.dense(inputs[0]))
            case Contraction() | GpuProduct():
                return self.contract(op, *inputs)
            case Correlation():
                return self.correlate(op, inputs)
            case Borrow() | Read() | Write():
                return self.access(op, inputs, node.outputs[0])
            case ReadSizes():
                self.timeline.append(BindSizes(self.dense(inputs[0]).buffer, op.symbols), op.symbols)
            case NameSizes():
                for symbol, size in op.names:
                    self.timeline.append(Assign({symbol: size}), [symbol])
            case Recall():
                result = node.outputs[0]
                place = load(Buffer(storage_dtype(result.dtype), 0, address=op.address), Affine.dense(result.shape))
                return Lazy(result.shape, place)
            case Append():
                return self.append(op, inputs[0], node.outputs[0].shape)
            case HostCall():
                self.call_host(op, inputs, node.outputs)
            case _:
                raise AssertionError(f"{op} was not lowered")
        return None

    # Where values live

    def lazy(self, value: Value) -> Lazy:
        if value not in self.values:
            self.values[value] = Lazy(value.shape, self.known(value))
        return self.values[value]

    def known(self, value: Value) -> Expr:
        assert value.known is not None
        if value.dtype == STRING:
            place = fresh_place(STRING, value.shape)
            text = json.dumps({"items": value.known.ravel().tolist(), "shape": value.shape})
            self.timeline.append(CallHost("strings", text, self.origin, [], [(value.type, place.buffer)]))
            return place
        if value.constant is not None:
            distinct = compact(value.constant).view(storage_dtype(value.dtype))
            place = fresh_place(value.dtype, distinct.shape)
            if distinct.size == 1:
                return _literal(distinct)
            return load(self.constants.setdefault(value, replace(place.buffer, data=distinct)), place.affine)
        items = tuple(map(sizes.resolve, value.known.flat))
        expr: Expr = position(Affine(items[0], (0,) * value.rank))
        if len(set(items)) > 1:
            expr = fresh_place(INT64, value.shape)
            self.timeline.append(WriteSizes(expr.buffer, items))
        return expr if value.dtype == INT64 else Apply(value.dtype, (expr,), "cast")

    def declare(self, value: Value) -> Load:
        """Give a dense buffer to a value that is provided from elsewhere."""
        place = fresh_place(value.dtype, value.shape)
        self.values[value], self.declared[value] = Lazy(value.shape, place), place.buffer
        return place

    def origins(self, values: Sequence[Value]) -> tuple[Origin, ...]:
        return tuple(dict.fromkeys([*(origin for value in values for origin in self.lazy(value).origins), self.origin]))

    def place_for(self, lazy: Lazy, shape: Shape | None = None) -> Load:
        host = self.timeline.host_for(lazy.expr)
        written = set(host.writes() if host else ())
        leading = next((load.buffer for load in lazy.full_loads() if load.buffer in written), None)
        return fresh_place(lazy.expr.dtype, lazy.shape if shape is None else shape, lazy.preferred_order(leading))

    def write(self, lazy: Lazy, place: Load) -> Load:
        self.timeline.store(lazy.shape, Store(place, lazy.expr), lazy.origins or [self.origin])
        return place

    def store(self, value: Value, order: list[int] | None = None) -> Load:
        lazy = self.lazy(value)
        place = self.write(lazy, self.place_for(lazy) if order is None else fresh_place(value.dtype, lazy.shape, order))
        self.values[value] = Lazy(lazy.shape, place)
        return place

    def stored(self, value: Value) -> Load:
        expr = self.lazy(value).expr
        return expr if isinstance(expr, Load) and not expr.args else self.store(value)

    def copy(self, value: Value) -> Load:
        """In a row-major buffer that nothing else uses."""
        return self.write(self.lazy(value), fresh_place(value.dtype, value.shape))

    def dense(self, value: Value) -> Load:
        expr = self.lazy(value).expr
        if isinstance(expr, Load) and not expr.args and expr.affine == Affine.dense(value.shape):
            return expr
        return self.store(value, list(range(value.rank)))

    def is_cheap(self, value: Value) -> bool:
        lazy = self.lazy(value)
        return lazy.cost <= _CHEAP and len(lazy.full_loads()) <= 1

    def share(self, value: Value) -> None:
        if not self.is_cheap(value):
            self.store(value)
        self.shared.update(load.buffer for load in loads(self.lazy(value).expr))

    # Operators

    def view(self, op: View, x: Value) -> Lazy:
        shape = op.result_shape(x.shape)
        repeats = sizes.nominal(sizes.product(shape) - sizes.product(x.shape)) > 0
        if (repeats and self.lazy(x).cost > 2) or (isinstance(op, Slice) and _has_long_offset(self.lazy(x))):
            self.store(x)
        viewed = restride([self.lazy(x).expr], lambda affine: op.restride(affine, x.shape))
        if viewed is None:
            place = self.store(x, self.lazy(x).order_for_reshape(shape))
            viewed = restride([place], lambda affine: op.restride(affine, x.shape))
        assert viewed is not None
        return Lazy(shape, viewed[0], self.lazy(x).origins)

    def elementwise(self, op: Elementwise, inputs: Sequence[Value], made: Value) -> Lazy:
        expr = Apply(storage_dtype(op.dtype), tuple(self.lazy(value).expr for value in inputs), op.function)
        lazy = Lazy(inputs[0].shape, expr, self.origins(inputs))
        if len(parts(expr)) > _MAX_LAZY_PARTS:
            return Lazy(lazy.shape, self.write(lazy, self.place_for(lazy)))
        # Joining a kernel pays at once if it saves one of that kernel's stores, or uses its reductions.
        host = self.timeline.host_for(expr)
        saved = (
            {s.place.buffer for s in host.stores if s.per_row or s.place.buffer not in self.shared} if host else set()
        )
        if isinstance(host, Contract) and op.dtype == BOOL and made in self.late:
            # A mask takes a quarter of the room of a result that would be kept for it alone, as a rectifier's is.
            saved |= {s.place.buffer for s in host.stores} - self.timeline.loaded
        if any(load.buffer in saved for load in loads(expr)):
            place = self.place_for(lazy)
            if self.timeline.join(lazy.shape, Store(place, expr), lazy.origins):
                return Lazy(lazy.shape, place)
        return lazy

    def reduce(self, op: Reduce | Scan, x: Value) -> Lazy:
        lazy, shape = self.lazy(x), op.infer(x).shape
        place = self.place_for(lazy, shape)
        identity = _literal(identity_of(op.function, x.dtype))
        value = Reduction(x.dtype, (lazy.expr,), op.function, identity, isinstance(op, Scan))
        if isinstance(op, Scan):
            self.timeline.append(Loops(shape, [Store(place, value)], list(self.origins([x])), (op.axis,)))
        else:
            self.timeline.store(lazy.shape, Store(place, value, per_row=True), self.origins([x]), op.axes)
        return Lazy(shape, place)

    def indexed(self, op: Indexing, data: Load, data_shape: Shape, indices: Sequence[Value]) -> Load:
        shape = indices[0].shape
        strides: list[Dim] = [0] * len(shape)
        indexed = []
        for axis, size, stride in zip(op.follows, data_shape, data.affine.strides, strict=True):
            if axis is None:
                indexed.append((size, stride))
            elif shape[axis] != 1:
                strides[axis] += stride
        args = tuple(self.lazy(index).expr for index in indices)
        return Load(
            data.dtype, args, Affine(data.affine.offset, tuple(strides)), data.buffer, tuple(indexed), self.origin
        )

    def scatter(self, op: Scatter, made: Value, data: Value, updates: Value, *indices: Value) -> Lazy:
        result = take_over(self, data, data.shape, made)
        if result is None:
            result = self.write(self.lazy(data), self.place_for(self.lazy(data)))
        elif write_block(self, op, result, [data, updates, *indices]):
            return Lazy(data.shape, result)
        place, value = self.indexed(op, result, data.shape, indices), self.lazy(updates).expr
        if op.combine:
            value = Apply(data.dtype, (place, value), op.combine)
        origins = list(self.origins([updates, *indices]))
        self.timeline.append(Loops(updates.shape, [Store(place, value)], origins, serial=True))
        return Lazy(data.shape, result)

    def sort(self, op: ArgSort, x: Value) -> Lazy:
        shape, source = op.infer(x).shape, self.dense(x)
        place = fresh_place(INT64, shape)
        self.timeline.append(Sort(shape, [Store(place, source)], [self.origin], source, x.shape[-1], op.descending))
        return Lazy(shape, place)

    def write_box(self, piece: Lazy, whole: Load, starts: Sequence[Dim]) -> None:
        if 0 not in piece.shape:
            self.write(piece, load(whole.buffer, whole.affine.sliced(tuple(starts), (1,) * len(starts), piece.shape)))

    def concat(self, op: Concat, pieces: Sequence[Value]) -> Lazy:
        shape = op.infer(*pieces).shape
        largest = max(pieces, key=lambda piece: sizes.nominal(piece.shape[op.axis]))
        whole = self.place_for(self.lazy(largest), shape)
        starts: list[Dim] = [0] * len(shape)
        for piece in pieces:
            self.write_box(self.lazy(piece), whole, starts)
            starts[op.axis] += piece.shape[op.axis]
        return Lazy(shape, whole)

    def pad(self, op: Pad, made: Value, x: Value, fill: Value) -> Lazy:
        shape = op.infer(x, fill).shape
        whole = take_over(self, x, shape, made) if only_lengthens(op) else None
        if whole is None:
            whole = self.place_for(self.lazy(x), shape)
            if (merged := self.reshaped.get(made)) and whole.affine.reshaped(shape, merged) is None:
                order = Lazy(shape, whole).order_for_reshape(merged)
                whole = fresh_place(whole.dtype, shape, order)
            self.write_box(self.lazy(x), whole, op.before)
        filler = restride([self.lazy(fill).expr], lambda affine: Affine(affine.offset, (0,) * x.rank))
        assert filler is not None
        for axis, (before, size, after) in enumerate(zip(op.before, x.shape, op.after, strict=True)):
            for start, count in ((0, before), (before + size, after)):
                border = Lazy((*x.shape[:axis], count, *shape[axis + 1 :]), filler[0])
                self.write_box(border, whole, [*op.before[:axis], start, *[0] * (x.rank - axis - 1)])
        return Lazy(shape, whole)

    def append(self, op: Append, x: Value, shape: Shape) -> Lazy:
        lazy, dtype = self.lazy(x), storage_dtype(x.dtype)
        others = [axis for axis in lazy.preferred_order() if axis != op.axis]
        row, length = sizes.product(shape[axis] for axis in others), shape[op.axis]
        line = Buffer(dtype, op.moving * length * row, address=(1 - op.moving) * op.address)
        whole = load(line, Affine.dense(shape, [op.axis, *others]))
        before, after = Buffer(dtype, 0, address=op.address), Buffer(dtype, 0, address=op.target)

        def copy(source: Buffer, start: Dim, target: Buffer, count: Dim) -> None:
            store = Store(load(target, Affine(0, (1,))), load(source, Affine(start * row, (1,))))
            self.timeline.append(Loops((count * row,), [store], [self.origin]))

        copy(before, 0, line, op.moving * op.kept)
        self.write_box(lazy, whole, [op.kept if axis == op.axis else 0 for axis in range(x.rank)])
        copy(line, length - op.saved, after, op.saved)
        self.lasting.update((line, after))
        return Lazy(shape, whole)

    def contract(self, op: Contraction | GpuProduct, x: Value, *packed: Value) -> Lazy:
        if not self.is_cheap(x):
            self.store(x)
        in_memory = self.dense if isinstance(op, Contraction) else self.stored
        shape, source, weights = op.infer(x).shape, self.lazy(x), [(in_memory(w), w.shape) for w in packed]
        place, sums = (fresh_place(op.infer(x).dtype, shape) for _ in range(2))
        origins = list(dict.fromkeys([self.origin, *source.origins]))
        kernel = Contract(shape, [Store(place, sums)], origins, op, source.expr, source.shape, weights, sums)
        self.timeline.append(kernel, joinable=True)
        return Lazy(shape, place)

    def correlate(self, op: Correlation, inputs: Sequence[Value]) -> Lazy:
        for value in inputs:
            if not self.is_cheap(value):
                self.store(value)
        shape, operands = op.infer(*inputs).shape, [(self.lazy(value).expr, value.shape) for value in inputs]
        place, sums = (fresh_place(inputs[0].dtype, shape) for _ in range(2))
        origins = list(dict.fromkeys([self.origin, *self.origins(inputs)]))
        self.timeline.append(Correlate(shape, [Store(place, sums)], origins, op, operands, sums))
        return Lazy(shape, place)

    def access(self, op: Borrow | Read | Write, inputs: Sequence[Value], result: Value) -> Lazy:
        if isinstance(op, Borrow):
            buffers = [self.declared[address] for address in inputs]
            self.shared.update(buffers)
            for buffer in buffers:
                buffer.borrowed = True
            for a, b in op.overlaps:
                buffers[a].overlaps.append(buffers[b])
                buffers[b].overlaps.append(buffers[a])
        else:
            place = load(self.declared[inputs[1]], Affine(0, op.strides))
            if isinstance(op, Read):
                return Lazy(result.shape, place)
            if clashes([Store(place, self.lazy(inputs[2]).expr)]):
                self.store(inputs[2])
            self.write(self.lazy(inputs[2]), place)
        return Lazy(result.shape, Literal(result.dtype, (), bytes(1)))

    def call_host(self, op: HostCall, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        def bound_shape(value: Value) -> Shape:
            pairs = zip(value.unresolved_shape, value.shape, strict=True)
            return tuple(own if sizes.as_symbol(own) in op.symbols else size for own, size in pairs)

        operands = [(value.type, self.dense(value)) for value in inputs]
        results = [(TensorType(value.dtype, bound_shape(value)), self.declare(value).buffer) for value in outputs]
        step = CallHost(op.function, op.attributes, self.origin, operands, results, op.symbols)
        self.timeline.append(step, op.symbols)
