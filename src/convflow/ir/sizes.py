"""Symbolic sizes: integer polynomials over symbols and over a few functions of other sizes.

A size that is known is a plain `int`. Polynomials are kept canonical, so `==` means "provably equal".
Conditions are sizes too, with the value 0 or 1.

A `Size` is a sum of terms, each an integer times some atoms. An atom is a `Symbol` or a `SizeCall`, like `min(a, b)`.
The functions here simplify as they build, by the `bounds` of their arguments, and make a call only where they cannot.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar, cast
from weakref import WeakValueDictionary

_MAX_PRODUCT_TERMS = 64  # multiplied out, a product of sums grows exponentially with the rank
_MAX_RECURSION = 32  # calls that nest deeper are worked out from the inside; see `SizeCall.ahead`
_MAX_MERGED_DIVISOR = 1 << 31  # merged without end, a chain of strides would overflow
_serials = itertools.count()
_Function = TypeVar("_Function", bound=Callable[..., Any])
_caches: list[Any] = []


def _remembered(function: _Function) -> _Function:
    """A graph asks the same few questions of its sizes over and over. Answers last until a bound changes."""
    _caches.append(lru_cache(maxsize=1 << 13)(function))
    return cast(_Function, _caches[-1])


def forget_answers() -> None:
    for cache in _caches:
        cache.cache_clear()


class Atom:
    """A factor of a term. Atoms compare by identity."""

    symbols: frozenset[Symbol]
    is_condition = False

    def __init__(self) -> None:
        self.serial = next(_serials)

    def bounds(self) -> tuple[float, float]:
        raise NotImplementedError

    @property
    def size(self) -> Size:
        return Size({(self,): 1})


class Symbol(Atom):
    """An integer that is bound at run time. Checked constraints narrow `lower` or set `alias`."""

    refinements = 0
    """How often any symbol's bounds have changed. What a call has worked out holds until this moves."""

    def __init__(self, name: str, lower: float = 0, upper: float = math.inf) -> None:
        super().__init__()
        self.name, self.lower, self.upper = name, lower, upper
        self.alias: Dim | None = None
        self.typical: int | None = None  # its `nominal` value, if that is not the usual one
        self.symbols = frozenset([self])

    def bounds(self) -> tuple[float, float]:
        return self.lower, self.upper

    def assume_at_least(self, lower: int) -> None:
        if lower > self.lower:
            self.lower = lower
            Symbol.refinements += 1
            forget_answers()

    def __repr__(self) -> str:
        return self.name


class SizeCall(Atom):
    """A function of sizes that a polynomial cannot express."""

    def __init__(self, function: str, args: tuple[Dim, ...]) -> None:
        super().__init__()
        self.function, self.args = function, args
        self.symbols = symbols_of(args)
        self.is_condition = function in ("is_zero", "is_nonnegative")
        self._bounds, self._bounds_age = (-math.inf, math.inf), -1
        self.nominal, self.nominal_age = 0, -1
        self._text: str | None = None
        self.depth: int = 1 + max((call.depth for call in self._inner()), default=0)

    def _inner(self) -> list[SizeCall]:
        return [atom for arg in self.args for term in _terms(arg) for atom in term if isinstance(atom, SizeCall)]

    def ahead(self, is_done: Callable[[SizeCall], bool]) -> list[SizeCall]:
        """The calls within it to work out first, in this order, so that recursion into it stays shallow."""
        if self.depth <= _MAX_RECURSION:
            return []
        found, pending = set[SizeCall](), self._inner()
        while pending:
            if (call := pending.pop()) not in found and call.depth >= _MAX_RECURSION and not is_done(call):
                found.add(call)
                pending += call._inner()
        return sorted(found, key=lambda call: call.serial)

    def bounds(self) -> tuple[float, float]:
        if self._bounds_age != Symbol.refinements:
            for call in (*self.ahead(lambda call: call._bounds_age == Symbol.refinements), self):
                call._bounds, call._bounds_age = call._find_bounds(), Symbol.refinements
        return self._bounds

    def _find_bounds(self) -> tuple[float, float]:
        if self.is_condition:
            return 0, 1
        lows, highs = zip(*map(bounds, self.args), strict=True)
        if self.function == "min":
            return min(lows), min(highs)
        if self.function == "max":
            return max(lows), max(highs)
        if self.function == "if_zero":
            return (min(lows[0], lows[1]) if lows[0] else min(1, lows[1])), max(highs)
        if self.function == "broadcast":
            return (max(lows) if max(lows) > 1 else min(lows)), max(highs)
        divisor = self.args[1]
        if isinstance(divisor, int):
            low, high = (end if math.isinf(end) else end // divisor for end in (lows[0], highs[0]))
            return low, high
        return (0, highs[0]) if min(lows) >= 0 else (-math.inf, math.inf)

    def __repr__(self) -> str:
        if self._text is None:
            for call in (*self.ahead(lambda call: call._text is not None), self):
                text = ", ".join(map(str, call.args))
                # Nested sizes share their parts, so that written out in full they can be exponentially long.
                call._text = f"{call.function}({text if len(text) < 200 else '...'})"
        return str(self._text)


Monomial: TypeAlias = tuple[Atom, ...]


class Size:
    """A polynomial with at least one atom. Build sizes with arithmetic, not with this constructor."""

    __slots__ = ("_hash", "symbols", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        parts = [atom.symbols for term in terms for atom in term]
        self.symbols: frozenset[Symbol] = parts[0] if len(parts) == 1 else frozenset().union(*parts)
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Size) and self._hash == other._hash and self.terms == other.terms)

    def __bool__(self) -> bool:
        raise TypeError(f"the size {self} has no truth value until run time")

    @_remembered
    def __add__(self, other: Dim) -> Dim:
        if other == 0:
            return self
        terms = dict(self.terms)
        for term, factor in _terms(other).items():
            terms[term] = terms.get(term, 0) + factor
        return _polynomial(terms)

    @_remembered
    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        counts = len(self.terms), len(_terms(other))
        if min(counts) > 1 and math.prod(counts) > _MAX_PRODUCT_TERMS:
            return _opaque(self) * _opaque(other)
        if isinstance(other, int):
            return _polynomial({term: factor * other for term, factor in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), _terms(other).items()):
            fresh = (atom for atom in right if not (atom.is_condition and atom in left))
            term = tuple(sorted((*left, *fresh), key=lambda atom: atom.serial))
            terms[term] = terms.get(term, 0) + a * b
        return _polynomial(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    @_remembered
    def __sub__(self, other: Dim) -> Dim:
        terms = dict(self.terms)
        for term, factor in _terms(other).items():
            terms[term] = terms.get(term, 0) - factor
        return _polynomial(terms)

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        parts = []
        for term, factor in sorted(self.terms.items(), key=lambda item: -len(item[0])):
            words = [str(abs(factor))] * (abs(factor) != 1 or not term) + [repr(atom) for atom in term]
            parts.append(("- " if factor < 0 else "+ ") + "*".join(words))
        return " ".join(parts).removeprefix("+ ")


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]

_calls: WeakValueDictionary[tuple[str, tuple[Dim, ...] | frozenset[Dim]], SizeCall] = WeakValueDictionary()


def _call(function: str, *args: Dim) -> Size:
    key = (function, args if function in ("floor_divide", "if_zero") else frozenset(args))
    call = _calls.get(key)
    if call is None:
        call = _calls[key] = SizeCall(function, args)
    return call.size


def _opaque(size: Dim) -> Size:
    """The same value as a single atom, which arithmetic does not look into."""
    return _call("floor_divide", size, 1)


def _terms(size: Dim) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Size) else {(): size}


def _polynomial(terms: dict[Monomial, int]) -> Dim:
    terms = {term: factor for term, factor in terms.items() if factor}
    return Size(terms) if any(terms) else terms.get((), 0)


# What is known of a size


def linear_form(size: Dim) -> tuple[int, Atom, int] | None:
    """`(a, atom, b)` where the size is `a * atom + b`."""
    terms = [(term, factor) for term, factor in _terms(size).items() if term]
    if len(terms) != 1 or len(terms[0][0]) != 1:
        return None
    return terms[0][1], terms[0][0][0], _terms(size).get((), 0)


def as_symbol(size: Dim) -> Symbol | None:
    match linear_form(size):
        case (1, Symbol() as symbol, 0):
            return symbol
    return None


def _arguments(function: str, size: Dim) -> tuple[Dim, ...]:
    """The operands of an associative function, so that nested calls flatten."""
    match linear_form(size):
        case (1, SizeCall() as call, 0) if call.function == function:
            return call.args
    return (size,)


def symbols_of(sizes: Iterable[Dim]) -> frozenset[Symbol]:
    return frozenset().union(*(size.symbols for size in sizes if isinstance(size, Size)))


@_remembered
def bounds(size: Dim) -> tuple[float, float]:
    """The least and the greatest value that a size can have; either may be infinite."""
    low: float = 0
    high: float = 0
    for term, factor in _terms(size).items():
        ends: tuple[float, float] = (factor, factor)
        for atom in term:
            corners = [a * b if a and b else 0 for a in ends for b in atom.bounds()]
            ends = min(corners), max(corners)
        low, high = low + ends[0], high + ends[1]
    return low, high


def is_modest(size: Dim) -> bool:
    """Whether a tensor's element may be multiplied as a size, which must not overflow or grow into many terms."""
    return len(size.terms) <= 8 if isinstance(size, Size) else abs(size) < 1 << 31


# Arithmetic


def product(sizes: Iterable[Dim]) -> Dim:
    return math.prod(sizes)


def total(sizes: Iterable[Dim]) -> Dim:
    return sum(sizes)


@_remembered
def floor_divide(a: Dim, b: Dim) -> Dim:
    """Division by zero gives zero, as it does in kernels."""
    if isinstance(b, Size):
        exact = _exact_quotient(a, b)
        return _call("floor_divide", a, b) if exact is None else exact
    if b == 0:
        return 0
    if isinstance(a, int):
        return a // b
    if b < 0:
        return floor_divide(-a, -b)
    # Multiples of the divisor come out whole, and the rest is put in lowest terms: (8n + 2m + 5) // 4 is
    # 2n + 1 + m // 2. A quotient of a quotient becomes one.
    whole = {term: factor // b for term, factor in a.terms.items() if not term or factor % b == 0}
    rest = a - _polynomial(whole) * b
    common = math.gcd(b, *(factor for term, factor in _terms(rest).items() if term))
    rest, b = _polynomial({term: factor // common for term, factor in _terms(rest).items()}), b // common
    low, high = bounds(rest)
    if b == 1 or (low >= 0 and high < b):
        return _polynomial(whole) + (rest if b == 1 else 0)
    match linear_form(rest):
        case (1, SizeCall(function="floor_divide", args=(inner, int(divisor))), shift) if (
            divisor * b <= _MAX_MERGED_DIVISOR
        ):
            return _polynomial(whole) + floor_divide(inner + shift * divisor, divisor * b)
    return _polynomial(whole) + _call("floor_divide", rest, b)


def _exact_quotient(a: Dim, b: Size) -> Dim | None:
    """Long division by leading terms; None where something is left over."""

    def leading(size: Dim) -> tuple[Monomial, int]:
        return max(_terms(size).items(), key=lambda item: (len(item[0]), [-atom.serial for atom in item[0]]))

    divisor, divisor_factor = leading(b)
    quotient: Dim = 0
    for _ in range(16):  # terms of the quotient; a longer one is no simpler than the call
        if a == 0:
            return quotient
        term, factor = leading(a)
        if factor % divisor_factor or any(term.count(atom) < divisor.count(atom) for atom in divisor):
            break
        atoms = list(term)
        for atom in divisor:
            atoms.remove(atom)
        step = _polynomial({tuple(atoms): factor // divisor_factor})
        a, quotient = a - step * b, quotient + step
    return None


def ceil_divide(a: Dim, b: Dim) -> Dim:
    """For a positive divisor."""
    return floor_divide(a + b - 1, b)


def round_up(a: Dim, multiple: Dim) -> Dim:
    return ceil_divide(a, multiple) * multiple


def _extreme(function: str, sign: int, sizes: Iterable[Dim]) -> Dim:
    """Of the candidates, only those stay that no other is sure to beat."""

    def least_lead(a: Dim, b: Dim) -> float:
        return bounds(a - b if sign > 0 else b - a)[0]

    kept: list[Dim] = []
    for size in (part for whole in sizes for part in _arguments(function, whole)):
        if not any(least_lead(other, size) >= 0 for other in kept):
            kept = [other for other in kept if least_lead(size, other) < 0] + [size]
    return kept[0] if len(kept) == 1 else _call(function, *kept)


@_remembered
def minimum(*sizes: Dim) -> Dim:
    return _extreme("min", -1, sizes)


@_remembered
def maximum(*sizes: Dim) -> Dim:
    return _extreme("max", 1, sizes)


def clamp(size: Dim, low: Dim, high: Dim) -> Dim:
    """Where the limits cross, `low` wins."""
    return maximum(minimum(size, high), low)


@_remembered
def broadcast(*sizes: Dim) -> Dim:
    """The size that these broadcast to, given that they do. It is not their maximum: 0 with 1 is 0."""
    parts = list(dict.fromkeys(part for size in sizes for part in _arguments("broadcast", size) if part != 1))
    for part in sorted(parts, key=lambda part: isinstance(part, Size)):
        if equal(part, 1) == 0:
            return part
    return _call("broadcast", *parts) if len(parts) > 1 else (parts[0] if parts else 1)


# Conditions


@_remembered
def broadcasts_to(size: Dim, target: Dim) -> Dim:
    return 1 if size == target else either(equal(size, 1), equal(size, target))


@_remembered
def at_least(a: Dim, b: Dim) -> Dim:
    low, high = bounds(a - b)
    return 1 if low >= 0 else 0 if high < 0 else _call("is_nonnegative", a - b)


def less(a: Dim, b: Dim) -> Dim:
    return 1 - at_least(a, b)


@_remembered
def equal(a: Dim, b: Dim) -> Dim:
    difference = a - b
    if isinstance(difference, int):
        return int(difference == 0)
    low, high = bounds(difference)
    if low > 0 or high < 0:
        return 0
    # The sign is made canonical, so that `equal(a, b)` and `equal(b, a)` are one atom.
    first = min((term for term in difference.terms if term), key=lambda term: [atom.serial for atom in term])
    return _call("is_zero", difference if difference.terms[first] > 0 else -difference)


def either(a: Dim, b: Dim) -> Dim:
    """Of two conditions. That both hold is their product, and that one does not is `1 - a`."""
    return a + b - a * b


def select(condition: Dim, if_true: Dim, if_false: Dim) -> Dim:
    return condition * if_true + (1 - condition) * if_false


def if_zero(size: Dim, fallback: Dim) -> Dim:
    """`size`, or `fallback` where that is 0."""
    if equal(size, 0) == 0 or size == fallback:
        return size
    if size == 0:
        return fallback
    # Often the fallback is 0 whenever the size is.
    if isinstance(size, Size) and len(size.terms) == 1 and isinstance(fallback, Size):
        (atoms,) = size.terms
        if all(set(term) >= {atom for atom in atoms if atom.bounds()[0] <= 0} for term in fallback.terms):
            return size
    return _call("if_zero", size, fallback)


# Putting values in for symbols

_FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "floor_divide": floor_divide,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
    "if_zero": if_zero,
    "is_zero": lambda size: equal(size, 0),
    "is_nonnegative": lambda size: at_least(size, 0),
}


def substitute(size: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    done: dict[Atom, Dim] = {}

    def atom_value(atom: Atom) -> Dim:
        if atom not in done:
            if isinstance(atom, SizeCall):
                for call in (*atom.ahead(done.__contains__), atom):
                    done[call] = _FUNCTIONS[call.function](*map(value, call.args))
            else:
                assert isinstance(atom, Symbol)
                done[atom] = values.get(atom, atom.size)
        return done[atom]

    def value(size: Dim) -> Dim:
        if isinstance(size, int) or not any(symbol in values for symbol in size.symbols):
            return size
        return total(factor * product(map(atom_value, term)) for term, factor in size.terms.items())

    return value(size)


def resolve(size: Dim) -> Dim:
    """Apply the equalities that constraints have established."""
    if isinstance(size, int):
        return size
    for symbol in size.symbols:
        if symbol.alias is not None:
            return resolve(_replaced(size, symbol, symbol.alias))
    return size


@_remembered
def _replaced(size: Dim, symbol: Symbol, alias: Dim) -> Dim:
    return substitute(size, {symbol: alias})


@_remembered
def nominal(size: Dim) -> int:
    """A plausible value, for choices of layout that affect only speed."""
    if isinstance(size, int):
        return size
    return sum(factor * math.prod(map(_nominal_atom, term)) for term, factor in size.terms.items())


def _nominal_atom(atom: Atom) -> int:
    if isinstance(atom, Symbol):
        return int(min(max(256, 8 * atom.lower), atom.upper)) if atom.typical is None else atom.typical
    assert isinstance(atom, SizeCall)
    if atom.nominal_age != Symbol.refinements:
        for call in (*atom.ahead(lambda call: call.nominal_age == Symbol.refinements), atom):
            call.nominal = cast(int, _FUNCTIONS[call.function](*map(nominal, call.args)))
            call.nominal_age = Symbol.refinements
    return atom.nominal
