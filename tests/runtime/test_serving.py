"""Life in a server: forks, memory over time, and stopping a run. See also test_runtime.py and test_cache.py."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support import TESTS
from support.models import assert_same, graph, ints, model, node, normal, session
from support.systems import IS_UNDER_QEMU, linux_only, posix_only

import convflow as cf
from convflow.compiler import pipeline
from convflow.host import numeric
from convflow.ir import expressions, sizes
from convflow.runtime import arena, runner

X = normal(1, 8, 100)
LAYERS = [node("Conv", "x w", "h", pads=[1, 1]), node("Conv", "h w", pads=[1, 1], strides=[2])]


def network(seed=0):
    return model(LAYERS, {"x": X}, {"w": normal(8, 8, 3, seed=seed)}, open_axes=[-1])


def resident_megabytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def succeeds_in_a_fork(work):
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


@pytest.fixture(scope="module")
def endless():
    """A loop that adds `step` to a variable until it reaches 5."""
    with cf.Graph() as built:
        step, total = cf.placeholder("float32", [], name="step"), cf.Variable(np.float32(0))
        y = total.assign(cf.while_loop(lambda v: v < 5, lambda v: v + step, step * 0))
    return cf.compile(built, y), y.name


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(IS_UNDER_QEMU, reason="qemu aborts in any such child that starts a thread")
@posix_only
def test_a_forked_worker_runs_its_parents_programs_and_compiles_more(endless):
    (stateful, name), program = endless, cf.compile(cf.load(network()), threads=2)
    feeds = {"x": normal(2, 3), "axes": ints(0)}
    summing = cf.compile(cf.load(model([node("ReduceSum", "x axes", keepdims=0)], feeds)))
    expected = session(network()).run(None, {"x": X})[0]

    def everything():
        assert_same(program.run({"x": X})["y"], expected)
        assert stateful.run({"step": 1}) == {name: 5}
        assert_same(summing.run(feeds | {"axes": [1]})["y"], feeds["x"].sum(1))
        assert_same(cf.add(X, X), 2 * X)

    with ThreadPoolExecutor(1) as pool:  # its thread is alive at the forks, but outside convflow
        pool.submit(program.run, {"x": X}).result()
        assert succeeds_in_a_fork(everything)
        everything()
        assert succeeds_in_a_fork(everything)


def test_a_timeout_stops_compiling_and_is_not_kept_as_a_fault_of_a_branch():
    feeds = {"x": normal(2, 3), "axes": ints(1), "p": np.array(True)}
    sides = {f"{y}_branch": graph([node("ReduceSum", "x axes", y, keepdims=0)], outputs=y) for y in ("then", "else")}
    program = cf.compile(cf.load(model([node("If", "p", **sides)], feeds)))
    with pytest.raises(cf.LimitError, match="timeout"):
        program.run(feeds, timeout=1e-9)
    with pipeline.lock, ThreadPoolExecutor(1) as pool:  # as while another thread compiles
        assert "timeout" in str(pool.submit(program.run, feeds, timeout=0.01).exception(30))
    assert_same(program.run(feeds)["y"], feeds["x"].sum(1))


def test_a_timeout_stops_the_wait_for_a_variable(endless):
    program, _ = endless
    with program._variants.variables[0].lock, pytest.raises(cf.LimitError, match="timeout"):
        program.run({"step": 1}, timeout=0.01)


def test_no_pattern_makes_a_match_take_long():
    feeds = {"x": np.array(["a" * 5000 + "!", "aé"], object)}
    data = model([node("RegexFullMatch", "x", pattern=r"([[:alpha:]]+)+\pL")], feeds, opset=20)
    assert_same(cf.compile(cf.load(data)).run(feeds)["y"], session(data).run(None, feeds)[0])


@pytest.mark.parametrize("shape", [(200,), (0,), (60, 3), (40, 2, 2), (3, 0)])
def test_host_functions_in_pieces(shape, monkeypatch):
    monkeypatch.setattr(numeric, "_PIECE", 7)
    x = np.random.default_rng(0).integers(0, 3 if shape[1:] else 90, shape).astype("f")
    if shape == (200,):
        x[::50] = np.nan
    values, first, inverse, counts = np.unique(x, True, True, True, axis=0 if shape[1:] else None)
    for by_value, order in ((True, np.arange(len(first))), (False, first.argsort())):
        expected = values[order], first[order], order.argsort()[inverse.ravel()], counts[order]
        for actual, wanted in zip(numeric.unique(x, axis=0, by_value=by_value), expected, strict=True):
            assert_same(actual, wanted)
    if len(shape) == 3:
        assert_same(numeric.determinant(x), np.linalg.det(x))


def test_a_known_variant_runs_while_another_compiles():
    feeds = {"x": normal(2, 3), "axes": ints(0)}
    program = cf.compile(cf.load(model([node("ReduceSum", "x axes", keepdims=0)], feeds)))
    program.run(feeds)
    with program._variants._finding:
        assert_same(program.run(feeds)["y"], feeds["x"].sum(0))


@linux_only
def test_idle_workers_sleep():
    in_a_new_process("idle_workers_sleep")


def in_a_new_process(check):
    command = [sys.executable, "-c", f"from runtime import test_serving; test_serving.{check}()"]
    subprocess.run(command, cwd=TESTS, check=True)


def idle_workers_sleep():
    def busy_ticks():
        own, total = str(threading.get_native_id()), 0
        for task in set(os.listdir("/proc/self/task")) - {own}:
            with open(f"/proc/self/task/{task}/stat") as file:
                total += sum(map(int, file.read().rpartition(")")[2].split()[11:13]))
        return total

    def check():
        alone = len(os.listdir("/proc/self/task"))
        cf.compile(cf.load(network()), threads=2).run({"x": np.ones((1, 8, 100_000), "f")})
        time.sleep(0.1)
        before = busy_ticks()
        time.sleep(0.3)
        assert len(os.listdir("/proc/self/task")) == alone + 1 and busy_ticks() - before <= 1

    assert succeeds_in_a_fork(check)  # there, no other library has threads


@pytest.mark.parametrize(
    "check",
    [
        "is_flat_over_a_thousand_lengths",
        "is_given_back_after_one_huge_input",
        pytest.param("is_flat_over_loading_compiling_and_dropping", marks=pytest.mark.slow),
    ],
)
@linux_only
def test_memory(check):
    """In a new process: in one with a well-used heap, resident memory moves with where `malloc` finds room."""
    in_a_new_process(check)


def is_flat_over_a_thousand_lengths():
    program, x = cf.compile(cf.load(network())), np.ones(8 * 20_000, "f")
    program.run({"x": x.reshape(1, 8, -1)})
    before, kernels = resident_megabytes(), cf.compilations()
    for length in np.random.default_rng(0).choice(np.arange(1, 20_000), 1000, replace=False):
        program.run({"x": x[: 8 * length].reshape(1, 8, -1)})
    assert resident_megabytes() - before < 5 and cf.compilations() == kernels


def is_given_back_after_one_huge_input():
    program, huge = cf.compile(cf.load(network())), np.zeros((1, 8, 10_000_000), "f")
    program.run({"x": X})
    before = resident_megabytes()
    program.run({"x": huge})
    assert resident_megabytes() - before < 10


@pytest.fixture
def arenas_made(monkeypatch):
    """With a megabyte counting as large."""
    monkeypatch.setattr(arena, "_LARGE_BYTES", 1 << 20)
    made, new_arena = [], runner.Runner._new_arena

    def noted(self, limit):
        made.append(weakref.ref(new := new_arena(self, limit)))
        return new

    monkeypatch.setattr(runner.Runner, "_new_arena", noted)
    return made


def test_steady_runs_keep_their_memory_until_only_small_ones_come(arenas_made, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 1.0)
    monkeypatch.setattr(arena, "time", clock)
    program, large = cf.compile(cf.load(network())), {"x": np.zeros((1, 8, 200_000), "f")}
    for _ in range(10):
        program.run(large)
    clock.monotonic = lambda: 10.0
    program.run({"x": X})
    assert [each() is not None for each in arenas_made] == [False, True]
    clock.monotonic = lambda: 12.0
    program.run({"x": X})
    assert arenas_made[1]() is None


def test_mixed_sizes_settle_on_one_arena(arenas_made):
    program, large = cf.compile(cf.load(network())), {"x": np.zeros((1, 8, 50_000), "f")}
    for _ in range(20):
        for feeds in (large, *[{"x": X}] * 5):
            program.run(feeds)
    assert len(arenas_made) <= 3


def test_memory_that_lies_unused_is_given_back(arenas_made, monkeypatch):
    monkeypatch.setattr(arena, "_KEPT_SECONDS", 0.3)
    program, freed = cf.compile(cf.load(network())), threading.Event()
    while not (arenas_made and (kept := arenas_made[-1]())):
        program.run({"x": np.zeros((1, 8, 50_000), "f")})
    weakref.finalize(kept, freed.set)
    del kept
    assert freed.wait(30)
    assert program.run({"x": X})["y"].shape == (1, 8, 50)


@linux_only
def test_all_that_a_program_holds_is_freed_with_it():
    def once(seed):
        program = cf.compile(loaded := cf.load(network(seed)))
        program.run({"x": X})
        held = [*map(weakref.ref, (loaded, program._variants.root.runners[0]._code))]
        del program, loaded
        for _ in range(3):  # an interned object's key holds its parts until it has gone
            gc.collect()
        assert not any(each() for each in held)
        return len(sizes._calls), len(expressions._Interned._instances), len(os.listdir("/proc/self/fd"))

    assert all(later <= first for first, later in zip(once(10**7), once(10**7 + 1), strict=True))


def is_flat_over_loading_compiling_and_dropping():
    levels = []
    for seed in range(150):
        cf.compile(cf.load(network(seed))).run({"x": X})
        if seed in (49, 149):
            gc.collect()
            levels.append(resident_megabytes())
    assert levels[1] - levels[0] < 3


def test_ctrl_c_stops_an_endless_loop(endless):
    program, name = endless
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            program.run({"step": 0}, timeout=60)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert program.run({"step": 1}) == {name: 5}


def long_launch():
    """Hours of sums in one kernel, over a tensor that is never stored."""
    nodes = [node("Sub", "a b", "d"), node("Sin", "d", "s"), node("ReduceMax", "s", axes=[1])]
    feeds = {"a": np.ones((1 << 22, 1), "f"), "b": np.ones((1, 1 << 20), "f")}
    small = {"a": normal(3, 1), "b": normal(1, 5)}
    return model(nodes, small, open_axes="all"), feeds, small, {}


def many_tiles():
    nodes = [node("Conv", f"h{layer} w", f"h{layer + 1}") for layer in range(2)] + [node("Relu", "h2")]
    data = model(nodes, {"h0": X}, {"w": normal(8, 8, 31)}, open_axes=[-1])
    return data, {"h0": np.zeros((1, 8, 1 << 24), "f")}, {"h0": X}, {"memory_limit": "1MB"}


def many_boxes():
    corners = np.arange(200_000, dtype="f").reshape(1, -1, 1) + np.array([0, 0, 0.5, 0.5], "f")
    feeds = {"boxes": corners, "scores": np.ones((1, 1, 200_000), "f")}
    nodes = [node("NonMaxSuppression", "boxes scores most overlap")]
    data = model(nodes, feeds, {"most": ints(1 << 30), "overlap": np.array([0.5], "f")}, open_axes="all")
    return data, feeds, {"boxes": corners[:, :3], "scores": feeds["scores"][..., :3]}, {}


@pytest.mark.parametrize("case", [long_launch, many_boxes, pytest.param(many_tiles, marks=pytest.mark.slow)])
def test_a_timeout_stops_it_and_the_program_still_works(case):
    data, feeds, small, options = case()
    program = cf.compile(cf.load(data), **options)
    with pytest.raises(cf.LimitError, match="timeout"):
        program.run(feeds, timeout=0.02)
    assert_same(program.run(small)["y"], session(data).run(None, small)[0])
