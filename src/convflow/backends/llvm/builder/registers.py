"""Values in generated code, whose Python operators emit instructions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from convflow.backends.llvm.builder.types import I32, I64, POINTER, Type

if TYPE_CHECKING:
    from convflow.backends.llvm.builder.checks import Bounds
    from convflow.backends.llvm.builder.code import Code


class Reg:
    """A value in generated code. Integer arithmetic wraps, and `//` and `%` round toward zero."""

    __slots__ = ("bounds", "code", "name", "number", "type")

    def __init__(self, code: Code, type: Type, name: str, number: float | None = None) -> None:
        self.code, self.type, self.name, self.number = code, type, name, number
        self.bounds: Bounds | None = None

    def __str__(self) -> str:
        return f"{self.type!s} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a register has no value while code is generated; use Code.when or Code.select")

    def _binary(self, other: Operand, floating: str, signed: str, unsigned: str = "", swap: bool = False) -> Reg:
        code, a = self.code, self
        # Most operands need no unifying, which would take most of the time.
        if not isinstance(other, Reg):
            b = code.constant(a.type, other)
        elif other.type.lanes == a.type.lanes:
            b = other
        else:
            a, b = code.unify(a, other)
        a, b = (b, a) if swap else (a, b)
        type = a.type
        instruction = floating if type.kind == "f" else signed if type.kind == "i" else unsigned or signed
        result = type.holding("b", 1) if "cmp" in instruction else type
        return code.value(result, f"{instruction} {type!s} {a.name}, {b.name}")

    def _is_neutral(self, other: Operand, number: int) -> bool:
        return self.type.kind != "f" and not isinstance(other, Reg) and other == number

    def __add__(self, other: Operand) -> Reg:
        return self if self._is_neutral(other, 0) else self._binary(other, "fadd", "add")

    def __sub__(self, other: Operand) -> Reg:
        return self if self._is_neutral(other, 0) else self._binary(other, "fsub", "sub")

    def __rsub__(self, other: Operand) -> Reg:
        return self._binary(other, "fsub", "sub", swap=True)

    def __mul__(self, other: Operand) -> Reg:
        return self if self._is_neutral(other, 1) else self._binary(other, "fmul", "mul")

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Reg:
        return self._binary(other, "fdiv", "")

    def __rtruediv__(self, other: Operand) -> Reg:
        return self._binary(other, "fdiv", "", swap=True)

    def __floordiv__(self, other: Operand) -> Reg:
        return self if self._is_neutral(other, 1) else self._binary(other, "", "sdiv", "udiv")

    def __rfloordiv__(self, other: Operand) -> Reg:
        return self._binary(other, "", "sdiv", "udiv", swap=True)

    def __mod__(self, other: Operand) -> Reg:
        return self._binary(other, "frem", "srem", "urem")

    def __rmod__(self, other: Operand) -> Reg:
        return self._binary(other, "frem", "srem", "urem", swap=True)

    def __and__(self, other: Operand) -> Reg:
        return self._binary(other, "", "and")

    def __or__(self, other: Operand) -> Reg:
        return self._binary(other, "", "or")

    def __xor__(self, other: Operand) -> Reg:
        return self._binary(other, "", "xor")

    def __lshift__(self, other: Operand) -> Reg:
        return self._binary(other, "", "shl")

    def __rshift__(self, other: Operand) -> Reg:
        return self._binary(other, "", "ashr", "lshr")

    def __invert__(self) -> Reg:
        return self ^ -1

    def __neg__(self) -> Reg:
        return self.code.value(self.type, f"fneg {self}") if self.type.kind == "f" else 0 - self

    def __abs__(self) -> Reg:
        return self.code.intrinsic("fabs", self) if self.type.kind == "f" else self.code.select(self < 0, -self, self)

    def __lt__(self, other: Operand) -> Reg:
        return self._binary(other, "fcmp olt", "icmp slt", "icmp ult")

    def __le__(self, other: Operand) -> Reg:
        return self._binary(other, "fcmp ole", "icmp sle", "icmp ule")

    def __gt__(self, other: Operand) -> Reg:
        return self._binary(other, "fcmp ogt", "icmp sgt", "icmp ugt")

    def __ge__(self, other: Operand) -> Reg:
        return self._binary(other, "fcmp oge", "icmp sge", "icmp uge")

    def eq(self, other: Operand) -> Reg:
        return self._binary(other, "fcmp oeq", "icmp eq")

    def ne(self, other: Operand) -> Reg:
        return self._binary(other, "fcmp une", "icmp ne")

    def bits_as(self, type: Type) -> Reg:
        return self._converted("bitcast", type)

    def to(self, element: Type) -> Reg:
        """Convert each lane. A float that does not fit an integer type gives some value of that type."""
        old, new = self.type, element.of(self.type.lanes)
        if "p" in (old.kind, new.kind):
            return self._converted("ptrtoint" if old.kind == "p" else "inttoptr", new)
        if old.kind == "f" and new.kind == "f":
            return self._converted("fpext" if new.bits > old.bits else "fptrunc", new)
        if new.kind == "f":
            return self._converted("sitofp" if old.kind == "i" else "uitofp", new)
        if old.kind == "f":
            if new.bits < 32:
                return self.to(I32).to(new)
            return self.code.value(new, f"freeze {self._converted('fptosi' if new.kind == 'i' else 'fptoui', new)}")
        return self._converted("trunc" if new.bits < old.bits else "sext" if old.kind == "i" else "zext", new)

    def _converted(self, instruction: str, type: Type) -> Reg:
        if str(type) == str(self.type):
            return Reg(self.code, type, self.name)
        return self.code.value(type, f"{instruction} {self} to {type}")

    def splat(self, lanes: int) -> Reg:
        if self.type.lanes == lanes:
            return self
        if self.number is not None:
            return self.code.constant(self.type.of(lanes), self.number)
        first = self.code.value(self.type.of(lanes), f"insertelement {self.type.of(lanes)} poison, {self}, i32 0")
        return first.shuffle([0] * lanes)

    def lane(self, index: Index) -> Reg:
        if self.type.lanes == 1:
            return self
        return self.code.value(self.type.of(1), f"extractelement {self}, {self.code.index(index)}")

    def shuffle(self, lanes: Sequence[int], other: Reg | None = None) -> Reg:
        if len(lanes) == 1:
            return self.lane(lanes[0])
        mask = ", ".join(f"i32 {lane}" for lane in lanes)
        second = f"{self.type} poison" if other is None else other
        return self.code.value(
            self.type.of(len(lanes)), f"shufflevector {self}, {second}, {I32.of(len(lanes))} <{mask}>"
        )

    def any(self) -> Reg:
        return self.bits_as(Type("u", self.type.lanes)).ne(0)

    def at(self, offset: Index, element: Type) -> Reg:
        """A pointer, moved by a number of elements."""
        if isinstance(offset, int) and offset == 0:
            return self
        element = I64 if element == POINTER else element  # a pointer has a whole word, even where it needs only half
        moved = self.code.value(
            POINTER, f"getelementptr {element.of(1)!s}, ptr {self.name}, {self.code.index(offset)!s}"
        )
        moved.bounds = self.bounds
        return moved

    # All access to memory goes through the methods below, and `Code.clear`, so that it can be checked.

    def _accessed(self, offset: Index, type: Type, mask: Reg | None = None) -> Reg:
        code, pointer = self.code, self.at(offset, type)
        if code.checks:
            lanes: Index = type.lanes
            if mask is not None:
                bits = mask.bits_as(Type("u", type.lanes)).to(I64)
                lanes = 64 - code.call("llvm.ctlz.i64", I64, bits, code.constant(mask.type.of(1), False))
            code.checks.access(pointer, lanes * type.element_bytes)
        return pointer

    def load(self, type: Type, offset: Index = 0, aligned: bool = True) -> Reg:
        alignment = type.element_bytes if aligned else 1
        return self.code.value(type, f"load {type!s}, ptr {self._accessed(offset, type).name}, align {alignment}")

    def store(self, value: Reg | int, offset: Index = 0) -> None:
        value = self.code.index(value)
        self.code.do(
            f"store {value!s}, ptr {self._accessed(offset, value.type).name}, align {value.type.element_bytes}"
        )

    def load_masked(self, type: Type, mask: Reg) -> Reg:
        """The other lanes are zero."""
        arguments = self._accessed(0, type, mask), self.code.constant(I32, 1), mask, self.code.constant(type, 0)
        return self.code.call(f"llvm.masked.load.{type.suffix}.p0", type, *arguments, checked=True)

    def store_masked(self, value: Reg, mask: Reg) -> None:
        arguments = value, self._accessed(0, value.type, mask), self.code.constant(I32, 1), mask
        self.code.call(f"llvm.masked.store.{value.type.suffix}.p0", None, *arguments, checked=True)

    def load_atomically(self, offset: Index, ordering: str = "monotonic") -> Reg:
        return self.code.value(I64, f"load atomic i64, {self._accessed(offset, I64)} {ordering}, align 8")

    def atomically(self, operation: str, operand: Index, offset: Index) -> Reg:
        """Change an int64, and return its old value."""
        instruction = f"atomicrmw {operation} {self._accessed(offset, I64)}, {self.code.index(operand)} seq_cst"
        return self.code.value(I64, instruction)


Operand: TypeAlias = Reg | float
Index: TypeAlias = Reg | int


def is_number(index: Index, number: int) -> bool:
    return isinstance(index, int) and index == number
