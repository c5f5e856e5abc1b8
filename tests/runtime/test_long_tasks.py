"""A single task that is too long to wait for: it can be stopped, and is right when it is not."""

import signal
import threading

import numpy as np
import pytest
import torch
from support.models import assert_same, ints, model, node, normal, run

import convflow as cf
from convflow.runtime import runner

pytestmark = pytest.mark.slow

REMAINDERS = [node("Sub", "a b", "d"), node("Mod", "d tiny", "s", fmod=1)]
"""At each point of a tensor that is never stored, a remainder that takes the C library many steps."""


def crossed(rows, columns):
    return {"a": normal(rows, 1, dtype=np.float64) * 1e300, "b": normal(1, columns, dtype=np.float64)}


def virtual(nodes, feeds, **constants):
    data = model([*REMAINDERS, *nodes], crossed(3, 5), {"tiny": np.float64(3e-300), **constants}, open_axes="all")
    return data, feeds, crossed(3, 5)


def long_sums():
    """Each of its two rows would take hours."""
    nodes = [node("Add", "a b", "d"), node("Sin", "d", "s"), node("ReduceMax", "s", axes=[1, 2])]
    small, feeds = ({"a": normal(2, n, 1), "b": normal(1, 1, n)} for n in (5, 1 << 21))
    return model(nodes, small, open_axes="all"), feeds, small


def empty_sums():
    nodes = [node("ReduceSum", "x axes")]
    data = model(nodes, {"x": normal(4, 3, 2)}, {"axes": ints(0, 2)}, open_axes="all")
    return data, {"x": np.empty((1 << 42, 3, 0), "f")}, {"x": normal(4, 3, 2)}


def scan():
    return virtual([node("CumSum", "s axis")], crossed(1, 1 << 24), axis=ints(1))


def scatter():
    nodes = [node("Shape", "s", "shape"), node("Expand", "zero shape", "i")]
    nodes.append(node("ScatterElements", "b i s", reduction="max"))
    return virtual(nodes, crossed(1 << 20, 1 << 16), zero=ints(0))


def sort():
    small = {"x": normal(9), "k": ints(9)}
    data = model([node("TopK", "x k", "_ y")], small, open_axes="all")
    return data, {"x": np.random.default_rng(0).random(1 << 24, "f"), "k": ints(1 << 24)}, small


@pytest.fixture
def watched(monkeypatch):
    """The run's arena, for each stretch that another thread ran."""
    arenas, interpret_watched = [], runner._interpret_watched

    def note(interpret, arena):
        arenas.append(arena)
        interpret_watched(interpret, arena)

    monkeypatch.setattr(runner, "_interpret_watched", note)
    return arenas


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("case", [long_sums, empty_sums, scan, scatter, sort])
def test_a_timeout_stops_it_and_the_program_still_works(case, threads, watched):
    data, feeds, small = case()
    program = cf.compile(cf.load(data), threads=threads)
    before = program.run(small)["y"]
    assert not watched
    with pytest.raises(cf.LimitError, match="timeout"):
        program.run(feeds, timeout=0.5)
    assert watched[-1].arguments[0], "no task was told to stop"
    assert_same(program.run(small)["y"], before, 0)


@pytest.mark.parametrize("options", [{}, {"memory_limit": "1GB"}])
def test_ctrl_c_stops_it(options):
    data, feeds, small = long_sums()
    program = cf.compile(cf.load(data), **options)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            program.run(feeds)
    finally:
        signal.signal(signal.SIGINT, handler)
    expected = np.sin(small["a"] + small["b"]).max((1, 2), keepdims=True)
    assert_same(program.run(small)["y"], expected)


def test_a_watched_sort_is_right(watched, guard_pages):
    feeds = {"x": normal(2, 700_003), "k": ints(600_001)}
    values, indices = run(model([node("TopK", "x k", "y i")], feeds, outputs="y i", open_axes="all"), feeds)
    expected = torch.sort(torch.tensor(feeds["x"]), stable=True, descending=True)
    assert watched
    assert_same(values, expected.values.numpy()[:, :600_001], 0)
    assert_same(indices, expected.indices.numpy()[:, :600_001])


def test_it_runs_where_no_thread_can_be_started(watched, monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    x = normal(600_000)
    assert_same(cf.sort(x), np.sort(x), 0)
    assert watched


def test_a_bad_index_in_a_watched_task_is_reported(watched):
    feeds = {"x": np.zeros(4, "f"), "i": np.zeros(1 << 24, np.int32), "u": np.zeros(1 << 24, "f")}
    feeds["i"][-1] = 7
    with pytest.raises(cf.InputError, match="index 7 is out of range"):
        cf.compile(cf.load(model([node("ScatterElements", "x i u")], feeds))).run(feeds)
    assert len(watched) == 1


@pytest.mark.parametrize("open_axes", [(), "all"])
@pytest.mark.parametrize("shape", [(17, 131_075), (70_001, 3), (65_536, 9)])
def test_strips_cover_every_point(shape, open_axes, guard_pages):
    x, axis = np.round(normal(*shape) * 4), int(np.argmax(shape))
    feeds = {"x": x, "i": np.arange(shape[0]).reshape(-1, 1) % 2}
    nodes = [node("CumSum", "x axis", "scan"), node("Softmax", "x", "soft", axis=axis)]
    nodes.append(node("ScatterND", "x i x", "sums", reduction="add"))
    scanned, soft, sums = run(model(nodes, feeds, {"axis": ints(axis)}, "scan soft sums", open_axes), feeds)
    assert_same(scanned, x.cumsum(axis), 0)
    assert_same(soft, torch.softmax(torch.tensor(x).double(), axis).float().numpy())
    assert_same(sums[:2], x[:2] + np.stack([x[0::2].sum(0), x[1::2].sum(0)]), 0)


def test_one_row_takes_one_heap_however_many_threads_there_are():
    feeds = {"x": normal(100_000), "k": ints(100_000)}
    data = model([node("TopK", "x k", "_ y")], feeds, open_axes="all")
    (order,) = run(data, feeds, threads=16, memory_limit="4MB")
    assert_same(order, np.argsort(-feeds["x"], kind="stable"))
