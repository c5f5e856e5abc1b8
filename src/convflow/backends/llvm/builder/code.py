"""A function under construction: its constants, calls, variables and control flow."""

from __future__ import annotations

import hashlib
import itertools
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

from convflow.backends.llvm.builder.checks import TRUSTED, Bounds, BoundsChecks
from convflow.backends.llvm.builder.registers import Index, Operand, Reg
from convflow.backends.llvm.builder.types import BOOL, I8, I32, I64, POINTER, Type
from convflow.backends.llvm.target import Target

_SYSTEM_RULES = {
    # A stack grows there only if each page is touched in turn, and nothing below its pointer is safe.
    "windows": ' noredzone "probe-stack"="inline-asm"',
    "macos": ' "frame-pointer"="non-leaf"',
}


@dataclass(frozen=True)
class Function:
    """IR that defines one function, which is named for its content."""

    name: str
    text: str
    is_optimized: bool = True


class Local:
    """Lives in a register once LLVM has promoted it."""

    def __init__(self, initial: Reg) -> None:
        self._type, self._slot = initial.type, initial.code.allocate(initial.type)
        self._slot.bounds = TRUSTED
        self.value = initial

    @property
    def value(self) -> Reg:
        return self._slot.load(self._type)

    @value.setter
    def value(self, value: Reg) -> None:
        self._slot.store(value.splat(self._type.lanes))


def _pointers(registers: Iterable[Reg]) -> list[Reg]:
    return [register for register in registers if register.type == POINTER]


@lru_cache(maxsize=4096)
def _literal(type: Type, number: float) -> str:
    if type.kind == "f":
        if type.bits == 32:
            (number,) = struct.unpack("f", struct.pack("f", number))
        text = f"0x{struct.pack('>d', number).hex()}"
    elif type.kind == "b":
        text = "true" if number else "false"
    else:
        half = 1 << type.bits - 1
        text = str((int(number) + half) % (2 * half) - half)
    return text if type.lanes == 1 else f"splat ({type.of(1)} {text})"


class Code:
    """One function under construction."""

    def __init__(self, target: Target, parameters: Sequence[Type], result: Type | None = None) -> None:
        self.target = target
        self._numbers, self._prefix = itertools.count(), "%v"
        self._types: dict[str, Type] = {}
        self._result = result
        self._declarations: dict[str, None] = {}
        self._entry: list[str] = []
        self._lines: list[str] = []
        self.parameters = [Reg(self, type, f"%p{index}") for index, type in enumerate(parameters)]
        self._types |= {parameter.name: parameter.type for parameter in self.parameters}
        self._hidden: list[Reg] = []
        self.checks: BoundsChecks | None = None
        if target.checked:
            self.checks = self.start_checks()

    def start_checks(self) -> BoundsChecks:
        """The caller passes the fault record and each pointer's bounds, as `hidden_arguments` lists them."""

        def hidden(type: Type) -> Reg:
            self._hidden.append(Reg(self, type, f"%h{len(self._hidden)}"))
            return self._hidden[-1]

        record = hidden(POINTER)
        record.bounds = TRUSTED
        for pointer in _pointers(self.parameters):
            pointer.bounds = Bounds(hidden(I64), hidden(I64), hidden(I64))
        return BoundsChecks(record, Local(self.index(0)))

    def finish(self, family: str, foreign: bool = False, is_optimized: bool = True) -> Function:
        """If `foreign`, it is called by other code than ours, and so by the system's convention.

        Unless it `is_optimized`, it compiles five times as fast, and runs about three times as slowly.
        """
        self.do("unreachable" if self._result else "ret void")
        if self.checks:
            self.checks.emit_exits()
        body = "\n".join([*self._entry, *self._lines])
        return self._function(
            family, self.parameters + self._hidden, body, foreign, is_optimized or self.target.is_wasm
        )

    def _function(
        self, family: str, parameters: Sequence[Reg], body: str, foreign: bool = False, is_optimized: bool = True
    ) -> Function:
        rest = f"({', '.join(map(str, parameters))}) #0 {{\n{body}\n}}\n" + "\n".join(self._declarations)
        rest += f"\nattributes #0 = {{ {self.attributes} }}\n"
        name = f"{family}_{hashlib.sha256(f'{self.target}{is_optimized}{rest}'.encode()).hexdigest()[:24]}"
        return Function(name, f"define {self._convention(foreign)}{self._result or 'void'} @{name}{rest}", is_optimized)

    @contextmanager
    def outlining(self, family: str, address_of: Callable[[Function], Reg]) -> Iterator[None]:
        """What is emitted inside becomes a function of its own, which is called here with the values that it uses.

        So a part that many kernels have in common is compiled once. It can hand values back only through `Local`s.
        """
        assert self._prefix == "%v" and not self._result
        outer = self._numbers, self._prefix, self._entry, self._lines, self._declarations, self.checks
        self._numbers, self._prefix, self._entry, self._lines, self._declarations = itertools.count(), "%r", [], [], {}
        self.checks = self.checks and self.start_checks()
        yield
        self.do("ret void")
        if self.checks:
            self.checks.emit_exits()
        used: dict[str, str] = {}
        # Private functions are defined among the declarations, so these names are all the caller's.
        body = re.sub(
            r"%[vp]\d+", lambda x: used.setdefault(x[0], f"%c{len(used)}"), "\n".join(self._entry + self._lines)
        )
        function = self._function(family, [Reg(self, self._types[old], new) for old, new in used.items()], body)
        self._numbers, self._prefix, self._entry, self._lines, self._declarations, self.checks = outer
        self._call(address_of(function), None, [Reg(self, self._types[name], name) for name in used])
        if self.checks:
            self.checks.leave_if_faulted()

    def _convention(self, foreign: bool) -> str:
        return "win64cc " if foreign and self.target.system == "windows" and self.target.is_x86 else ""

    @property
    def attributes(self) -> str:
        return 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"' + _SYSTEM_RULES.get(
            self.target.system, ""
        )

    # Values

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def value(self, type: Type, instruction: str) -> Reg:
        name = f"{self._prefix}{next(self._numbers)}"
        self._types[name] = type
        self._lines.append(f"{name} = {instruction}")
        return Reg(self, type, name)

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Emit straight-line code whose values are available everywhere."""
        body, self._lines = self._lines, self._entry
        try:
            yield
        finally:
            self._lines = body

    def allocate(self, type: Type, count: int = 1) -> Reg:
        """Memory on the stack, with no bounds. A kernel uses `KernelCode.stack`."""
        with self.at_entry():
            return self.value(POINTER, f"alloca {type}, i32 {count}{', align 64' * (count > 8)}")

    def constant(self, type: Type, number: float) -> Reg:
        # Floats are not remembered, since 0.0 equals -0.0.
        return Reg(self, type, (_literal.__wrapped__ if type.kind == "f" else _literal)(type, number), number)

    def index(self, index: Index) -> Reg:
        return index if isinstance(index, Reg) else Reg(self, I64, _literal(I64, index), index)

    def lane_numbers(self, type: Type) -> Reg:
        return Reg(self, type, "<" + ", ".join(f"{type.of(1)} {lane}" for lane in range(type.lanes)) + ">")

    def vector(self, elements: Sequence[Reg]) -> Reg:
        if len(elements) == 1:
            return elements[0]
        result = Reg(self, elements[0].type.of(len(elements)), "poison")
        for lane, element in enumerate(elements):
            result = self.value(result.type, f"insertelement {result}, {element}, i32 {lane}")
        return result

    def unify(self, *operands: Operand, lanes: int = 1) -> list[Reg]:
        """Give numbers the type of the registers beside them (int64 if none), and all the same lanes."""
        first = None
        for operand in operands:
            if isinstance(operand, Reg):
                first, lanes = first or operand.type, max(lanes, operand.type.lanes)
        type = (first or I64).of(lanes)
        return [item.splat(lanes) if isinstance(item, Reg) else self.constant(type, item) for item in operands]

    def select(self, condition: Reg, if_true: Operand, if_false: Operand) -> Reg:
        a, b = self.unify(if_true, if_false, lanes=condition.type.lanes)
        return self.value(a.type, f"select {condition}, {a}, {b}")

    def min(self, a: Index, b: Index) -> Index:
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self.select(self.index(a) < b, a, b)

    def max(self, a: Index, b: Index) -> Index:
        return max(a, b) if isinstance(a, int) and isinstance(b, int) else self.select(self.index(a) > b, a, b)

    def call(
        self, function: str | Reg, result: Type | str | None, *args: Index, checked: bool = False, foreign: bool = False
    ) -> Reg:
        """Call an intrinsic by its name, or through a pointer a generated function or a `foreign` one.

        `result` may be the text of a structure type. `checked` says that what a named one accesses has been checked.
        """
        registers = [self.index(arg) for arg in args]
        if not self.checks or checked or foreign:
            return self._call(function, result, registers, foreign)
        if isinstance(function, str):
            assert not _pointers(registers), f"{function} would access memory unchecked"
            return self._call(function, result, registers)
        registers += map(self.index, self.checks.hidden_arguments(_pointers(registers)))
        value = self._call(function, result, registers)
        self.checks.leave_if_faulted()
        return value

    def _call(self, function: str | Reg, result: Type | str | None, registers: list[Reg], foreign: bool = False) -> Reg:
        if isinstance(function, str):
            parameters = ", ".join(str(register.type) for register in registers)
            self._declarations[f"declare {result or 'void'} @{function}({parameters})"] = None
        callee = f"@{function}" if isinstance(function, str) else function.name
        instruction = f"call {self._convention(foreign)}{result or 'void'} {callee}({', '.join(map(str, registers))})"
        if result is None:
            self.do(instruction)
            return Reg(self, I64, "poison")
        return self.value(result if isinstance(result, Type) else I64, instruction)

    def call_private(self, name: str, definitions: Iterable[str], *operands: Reg) -> Reg:
        """A function that is compiled with this one, from that IR. Its result has the type of its first operand."""
        self._declarations.update(dict.fromkeys(definitions))
        return self.value(operands[0].type, f"call {operands[0].type} @{name}({', '.join(map(str, operands))})")

    def intrinsic(self, name: str, *operands: Operand) -> Reg:
        args = self.unify(*operands)
        return self.call(f"llvm.{name}.{args[0].type.suffix}", args[0].type, *args)

    def multiply_add(self, a: Operand, b: Operand, c: Operand) -> Reg:
        x, y, z = self.unify(a, b, c)
        return self.intrinsic("fmuladd", x, y, z) if x.type.kind == "f" else x * y + z

    def member(self, pair: Reg, index: int) -> Reg:
        """Of an int64 and a flag, as a `cmpxchg` or an operation with overflow gives them."""
        return self.value((I64, BOOL)[index], f"extractvalue {{i64, i1}} {pair.name}, {index}")

    def clear(self, start: Reg, size: Index) -> None:
        """Set `size` bytes to zero."""
        if self.checks:
            self.checks.access(start, size)
        width = self.target.vector_bytes
        whole = self.index(size) & -width
        for low, high, type in ((0, whole, I8.of(width)), (whole, size, I8)):
            with self.loop(low, high, type.lanes) as offset:
                self.do(f"store {self.constant(type, 0)}, {start.at(offset, I8)}, align 1")

    def prefetch(self, pointer: Reg, level: int = 1) -> None:
        """Into the L1 or L2 cache. It never faults, so the address may be out of range."""
        settings = (self.constant(I32, number) for number in (0, 4 - level, 1))
        self.call("llvm.prefetch.p0", None, pointer, *settings, checked=True)

    # Control flow

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def place(self, label: str) -> None:
        """Start a block, which the code so far runs into."""
        self.do(f"br label %{label}\n{label}:")

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}\n{self.label()}:")

    def leave(self, result: Index | None = None) -> None:
        self.do(f"ret {'void' if result is None else self.index(result)}\n{self.label()}:")

    def abandon(self) -> None:
        """Return, with a result that means nothing."""
        self.leave(self._result and self.constant(self._result, 0))

    def _unless(self, condition: Reg, label: str) -> None:
        then = self.label()
        self.do(f"br {condition}, label %{then}, label %{label}\n{then}:")

    @contextmanager
    def when(self, condition: Reg) -> Iterator[None]:
        end = self.label()
        self._unless(condition, end)
        yield
        self.place(end)

    def either(self, condition: Reg) -> Iterator[bool]:
        """Iterate to emit both sides: `True` for the code that runs if the condition holds, then `False`."""
        end = self.label()
        with self.when(condition):
            yield True
            self.jump(end)
        yield False
        self.place(end)

    def switch(self, selector: Reg, cases: Iterable[int]) -> Iterator[int]:
        """Iterate to emit the code for each case."""
        labels, end = {case: self.label() for case in cases}, self.label()
        table = " ".join(f"{selector.type} {int(case)}, label %{label}" for case, label in labels.items())
        self.do(f"switch {selector}, label %{end} [{table}]\n{self.label()}:")
        for case, label in labels.items():
            self.place(label)
            yield case
            self.jump(end)
        self.place(end)

    @contextmanager
    def forever(self) -> Iterator[Callable[[], None]]:
        """Yields the function that emits a `break`."""
        start, end = self.label(), self.label()
        self.place(start)
        yield lambda: self.jump(end)
        self.jump(start)
        self.place(end)

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1, certain: bool = False) -> Iterator[Index]:
        """`certain` promises at least one trip."""
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and start < stop <= start + step:
            yield start
            return
        counter, body, end = Local(self.index(start)), self.label(), self.label()
        if not certain:
            self._unless(self.index(start) < stop, end)
        self.place(body)
        index = counter.value
        yield index
        following = counter.value = self.value(index.type, f"add nsw {index}, {self.index(step).name}")
        self._unless(following >= stop, body)
        self.place(end)
