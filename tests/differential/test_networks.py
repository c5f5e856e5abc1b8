"""A share of the random networks. `make differential ARGS="--replay SEED"` shows one."""

import math

import pytest
from support.machines import MACHINES

from differential.blocks import BLOCKS
from differential.cases import L2_KIB, draw
from differential.layers import KINKED, LISTED_WIDTHS, SMOOTH
from differential.modes import MODES
from differential.precisions import PRECISIONS
from differential.workers import outcomes

SHARE = range(72)
KEPT = (2379, 2927)  # transposed layers with fed weights, in tiles
LAYERS = ("plain", "strided", "dilated", "grouped", "depthwise", "pointwise", "transposed", "linear", "MaxPool")
WANTED = {
    "mode": MODES,
    "precision": PRECISIONS,
    "machine": MACHINES,
    "l2_kib": L2_KIB,
    "width": (3, *LISTED_WIDTHS, 512),
    "block": BLOCKS,
    "layer": LAYERS,
    "rank": (1, 2, 3),
    "outputs": ("one", "several"),
    "weights": ("constant", "fed"),
    "lengths": ("fixed", "last open", "all open"),
    "threads": (1, 2),
    "winograd": (False, True),
}


def missing(cases, wanted):
    covered = set().union(*(case.features for case in cases))
    return [(topic, value) for topic, values in wanted.items() for value in values if (topic, value) not in covered]


def test_the_share_agrees_with_pytorch():
    done = list(outcomes([*SHARE, *KEPT]))
    failures = [f"{draw(outcome.seed)}\n{outcome.failure}" for outcome in done if outcome.failure]
    assert not failures, "\n\n".join(failures)
    assert {"several tiles", "several chunks"} <= {event for outcome in done for event in outcome.events}


def test_the_share_covers_every_setting():
    cases = list(map(draw, SHARE))
    assert not missing(cases, WANTED)
    assert 2 * sum(case.checked for case in cases) == len(cases)


@pytest.fixture(scope="module")
def whole_run():
    return list(map(draw, range(2000)))


@pytest.mark.parametrize("machine", MACHINES)
def test_a_whole_run_covers_every_setting_on_each_machine(whole_run, machine):
    cases = [case for case in whole_run if case.machine == machine]
    wanted = WANTED | {"machine": [machine], "activation": SMOOTH + KINKED}
    for checked in (False, True):
        assert not missing([case for case in cases if case.checked == checked], wanted)


def test_a_whole_run_has_each_precision_and_width_in_each_mode(whole_run):
    for mode in MODES:
        assert not missing([case for case in whole_run if case.mode == mode], {"width": LISTED_WIDTHS})
    pairs = {
        (mode, name) for mode in MODES for name, row in PRECISIONS.items() if mode != "gradient" or not row.quantised
    }
    assert {(case.mode, case.precision) for case in whole_run} == pairs


def test_inputs_have_hundreds_to_thousands_of_positions(whole_run):
    networks = [case.network for case in whole_run]
    positions = [net.batch * math.prod(net.input_shape[axis] for axis in net.length_axes) for net in networks]
    assert 150 < min(positions) < 300
    assert 5000 < max(positions) < 10_000


def test_a_case_follows_from_its_seed():
    first, second = draw(5), draw(5)
    assert str(first) == str(second)
    assert first.network.model(first.network.arrays(), ["x"], ()) == second.network.model(
        second.network.arrays(), ["x"], ()
    )
