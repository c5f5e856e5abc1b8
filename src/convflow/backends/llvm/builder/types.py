"""The types of registers: scalars, and vectors of them."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple


class Type(NamedTuple):
    kind: str  # f, i, u, b(oolean) or p(ointer); bfloat only as an instruction's operand
    bits: int
    lanes: int = 1

    @cache  # noqa: B019 (there are few types, and these take much of the time to emit)
    def of(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

    @cache  # noqa: B019
    def holding(self, kind: str, bits: int | None = None) -> Type:
        return Type(kind, bits or self.bits, self.lanes)

    @property
    def element_bytes(self) -> int:
        return max(self.bits // 8, 1)

    @property
    def suffix(self) -> str:
        """As in the names of intrinsics."""
        return f"{f'v{self.lanes}' * (self.lanes > 1)}{'f' if self.kind == 'f' else 'i'}{self.bits}"

    @cache  # noqa: B019
    def __str__(self) -> str:
        element = _FLOAT_NAMES[self.bits] if self.kind == "f" else _OTHER_NAMES.get(self.kind, f"i{self.bits}")
        return element if self.lanes == 1 else f"<{self.lanes} x {element}>"


_OTHER_NAMES = {"p": "ptr", "bfloat": "bfloat"}
_FLOAT_NAMES = {16: "half", 32: "float", 64: "double"}
BOOL, I8, I32, I64, POINTER = Type("b", 1), Type("i", 8), Type("i", 32), Type("i", 64), Type("p", 64)
U16, U32, U64 = Type("u", 16), Type("u", 32), Type("u", 64)
F32, F64 = Type("f", 32), Type("f", 64)
