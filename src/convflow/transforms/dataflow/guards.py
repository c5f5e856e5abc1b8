"""A guard is a conjunction of atoms, held as a set of bits. Atoms 2n and 2n + 1 never hold together."""

from collections.abc import Iterator, Sequence

Guard = int
ALWAYS: Guard = 0


def _atoms(guard: Guard) -> Iterator[int]:
    while guard:
        yield (guard & -guard).bit_length() - 1
        guard &= guard - 1


def implies(premise: Guard, conclusion: Guard) -> bool:
    return not conclusion & ~premise


def excludes(a: Guard, b: Guard) -> bool:
    return any(b >> (atom ^ 1) & 1 for atom in _atoms(a))


def covers(guards: Sequence[Guard], common: Guard) -> bool:
    """Whether one of the guards is sure to hold where `common` does. A false "no" costs only a run-time test."""
    known, pending = set(guards), list(guards)
    while pending and common not in known:
        guard = pending.pop()
        for atom in _atoms(guard & ~common):
            rest = guard ^ 1 << atom
            if rest | 1 << (atom ^ 1) in known and rest not in known:
                known.add(rest)
                pending.append(rest)
    return common in known
