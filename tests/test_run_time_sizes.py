"""Shapes that depend on data: right, and with expressions that stay small however long the chain."""

import pytest
from support.models import assert_same, ints, model, node, normal, run, session

from convflow.ir import sizes


def chain(count, *steps):
    """Each step is an operator, its further inputs and its attributes."""
    steps = steps * count
    names = ["x", *(f"t{index}" for index in range(1, len(steps))), "y"]
    return [node(op, f"{names[n]} {rest}", names[n + 1], **more) for n, (op, rest, more) in enumerate(steps)]


CHAINS = {
    "reshape": (chain(8, ("Reshape", "s", {}), ("Transpose", "", {})), {"s": ints(2, -1, 3, 2)}),
    "slice and pad": (
        chain(6, ("Slice", "a b axis", {}), ("Pad", "p", {})),
        {"a": ints(1), "b": ints(-1), "p": ints(0, 0, 0, 1, 0, 0, 0, 0, 1, 0)},
    ),
    "slice and join": (
        chain(12, ("Slice", "a b axis", {}), ("Concat", "x", {"axis": 3})),
        {"a": ints(1), "b": ints(-1)},
    ),
    "steps": (
        chain(2, ("Slice", "a b axes c", {})),
        {"a": ints(0, -1, 0, 3), "b": ints(9, -9, 3, 0), "c": ints(1, -1, 1, -1)},
    ),
    "high rank": (
        chain(1, ("Unsqueeze", "axes", {}), ("Pad", "p", {}), ("Flatten", "", {})),
        {"p": ints(*[1, 0, 0] * 5, -1, 0, 1)},
    ),
    "expand and tile": (
        chain(1, ("Expand", "s", {}), ("Tile", "r", {}), ("ReduceSum", "axis", {})),
        {"s": ints(2, 1, 3, 1, 5, 2), "r": ints(1, 2, 1, 3, 2, 1)},
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_chains_of_fed_sizes(name, guard_pages):
    nodes, given = CHAINS[name]
    feeds = {"x": normal(2, 3, 4, 5, 2), **given}
    data = model(nodes, feeds, {"axis": ints(3), "axes": ints(0, 1, 2, 3)})
    assert_same(run(data, feeds)[0], session(data).run(None, feeds)[0])


def test_a_product_of_many_sums_stays_short():
    symbols = [sizes.Symbol(f"n{index}") for index in range(60)]
    product = sizes.product(a.size + b.size + 1 for a, b in zip(symbols[::2], symbols[1::2], strict=True))
    assert len(product.terms) <= 64
    assert len(str(product)) < 100_000
    assert sizes.substitute(product, dict.fromkeys(symbols, 1)) == 3**30
    assert sizes.at_least(product, 1) == 1
