"""Writes the bytecode, and turns size expressions into instructions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from convflow.errors import LimitError
from convflow.ir.graph import SEED
from convflow.ir.sizes import Atom, Dim, SizeCall, Symbol
from convflow.vm.executable import INSTRUCTION_WORDS, Descriptor, Opcode, Register

_OPCODES = {
    "floor_divide": Opcode.FLOOR_DIVIDE,
    "min": Opcode.MIN,
    "max": Opcode.MAX,
    "broadcast": Opcode.BROADCAST,
    "if_zero": Opcode.IF_ZERO,
    "is_zero": Opcode.IS_ZERO,
    "is_nonnegative": Opcode.IS_NONNEGATIVE,
}


def instruction_places(words: Sequence[int], start: int, stop: int) -> Iterator[int]:
    """In a CPU's bytecode."""
    while start < stop:
        yield start
        launches = words[start] == Opcode.LAUNCH
        start += INSTRUCTION_WORDS + (Descriptor.ARGUMENTS + 2 * words[start + 2] if launches else 0)


class BytecodeWriter:
    def __init__(self) -> None:
        self.words: list[int] = []
        self.registers = [0] * Register.FIRST_FREE
        self._numbers: dict[int, int] = {0: Register.ZERO}
        self._symbols: dict[Symbol, int] = {SEED: Register.SEED}
        self._computed: dict[Dim | Atom | tuple[int, int, int], int] = {}

    @property
    def numbers(self) -> dict[int, int]:
        """The registers that never change, with their values."""
        return {register: number for number, register in self._numbers.items()}

    def new_register(self, initial: int = 0) -> int:
        self.registers.append(initial)
        return len(self.registers) - 1

    def emit(self, opcode: Opcode, a: int = 0, b: int = 0, c: int = 0) -> None:
        self.words += [opcode, a, b, c]

    @contextmanager
    def skipped_if_zero(self, register: int) -> Iterator[None]:
        """Sizes computed inside are forgotten afterwards, since the block may not run."""
        self.emit(Opcode.JUMP_IF_ZERO, register)
        target = len(self.words) - 2
        known = len(self._computed)
        yield
        while len(self._computed) > known:
            self._computed.popitem()
        self.words[target] = len(self.words)

    def symbol(self, symbol: Symbol) -> int:
        """The register to bind it in."""
        if symbol not in self._symbols:
            self._symbols[symbol] = self.new_register()
        return self._symbols[symbol]

    def size(self, size: Dim) -> int:
        """The register that holds a size from here on."""
        if isinstance(size, int):
            if not -(1 << 63) <= size < 1 << 63:
                raise LimitError(f"a size in this model is {size}, which does not fit in 64 bits")
            if size not in self._numbers:
                self._numbers[size] = self.new_register(size)
            return self._numbers[size]
        if size not in self._computed:
            terms = [
                self.combine(
                    Opcode.MULTIPLY, [*map(self._atom, term), *([self.size(factor)] if factor != 1 or not term else [])]
                )
                for term, factor in size.terms.items()
            ]
            self._computed[size] = self.combine(Opcode.ADD, terms)
        return self._computed[size]

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return self._symbols[atom]
        assert isinstance(atom, SizeCall)
        if atom not in self._computed:
            for call in (*atom.ahead(self._computed.__contains__), atom):
                operands = [self.size(arg) for arg in call.args] + [Register.ZERO] * (len(call.args) == 1)
                self._computed[call] = self.combine(_OPCODES[call.function], operands)
        return self._computed[atom]

    def combine(self, opcode: Opcode, registers: list[int]) -> int:
        def apply(a: int, b: int) -> int:
            if (opcode, a, b) not in self._computed:
                self._computed[opcode, a, b] = self.new_register()
                self.emit(opcode, self._computed[opcode, a, b], a, b)
            return self._computed[opcode, a, b]

        return reduce(apply, registers)
