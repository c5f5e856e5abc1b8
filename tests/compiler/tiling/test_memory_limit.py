"""`memory_limit`: tiles give the one-pass answer, within the limit."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.guards import guarded_bytes
from support.models import assert_same, ints, normal, run, session
from support.piper import NOISE_ON, voice_feeds, voice_path
from support.tensorflow import GraphDef, case
from support.tiling import Network, least_limit, most_calls
from support.zoo import MODELS

import convflow as cf
from convflow.runtime.tiling import tiled


@pytest.fixture(autouse=True)
def strict_tiles(monkeypatch):
    """Memory starts as NaN and ends at a guard page, and no tile may need more than was laid out for it."""
    serve = tiled.SegmentRunner._serve

    def serve_without_growing(self, status, arena, heap, timings):
        assert status.name != "NEEDS_MEMORY" or arena._limit is not None
        serve(self, status, arena, heap, timings)

    monkeypatch.setattr(tiled, "allocate", guarded_bytes)
    monkeypatch.setattr(tiled.SegmentRunner, "_serve", serve_without_growing)


def check(data, x, limit=None, factor=1.5, expected=None):
    """By default, under a limit not far above the least."""
    feeds = {"x": x}
    limit = limit or int(least_limit(cf.load(data), feeds, threads=2) * factor)
    program = cf.compile(cf.load(data), threads=2, memory_limit=limit)
    for actual, wanted in zip(run(program, feeds), expected or session(data).run(None, feeds), strict=True):
        assert_same(actual, wanted)
    return program, limit


def layer(name, *arguments, **options):
    return st.tuples(st.just(name), st.tuples(*arguments), st.fixed_dictionaries(options))


def among(*options):
    return st.sampled_from(options)


LAYERS = st.one_of(
    layer("conv", among(3, 8, 20), st.integers(1, 5), st.integers(1, 3), st.integers(1, 3), st.booleans()),
    layer("conv", among(4, 16), pads=st.tuples(st.integers(0, 6), st.integers(2, 6))),
    layer("transposed", among(2, 8), st.integers(1, 5), st.integers(1, 3)),
    layer("activation", among("Tanh", "Relu", "Softplus")),
    layer("pool", among("MaxPool", "AveragePool"), st.integers(2, 3), st.integers(1, 2)),
    layer("pad", among("constant", "edge", "reflect"), st.integers(0, 2), st.integers(0, 2)),
    layer(
        "resize",
        among("nearest", "linear", "cubic"),
        among(0.5, 1.5, 2),
        among("half_pixel", "asymmetric", "align_corners"),
    ),
    layer("residual", among(2, 3), among(1, 4)),
    layer("softmax", among(1, -1)),
    layer("crop", st.integers(0, 2), st.integers(1, 2)),
    *map(layer, ["instance_norm", "group_norm", "excite", "u_turn", "lengthen"]),
)


def check_random_network(layers, rank, batch, extra, is_open, factor):
    network = Network(rank, 2)
    network.conv(8)
    for name, arguments, options in layers:
        getattr(network, name)(*arguments, **options)
    network.conv(2)
    x = normal(batch, 2, *([6000 + extra] if rank == 1 else [90 + extra, 130 - extra]))
    data = network.model(x, None if is_open else ())
    check(data, x, factor=factor, expected=run(data, {"x": x}))


RANDOM = {
    "layers": st.lists(LAYERS, min_size=1, max_size=3),
    "rank": among(1, 2),
    "batch": among(1, 1, 3),
    "extra": st.integers(0, 20),
    "is_open": st.booleans(),
    "factor": among(1, 1.3, 2, 5),
}


@settings(max_examples=3)
@given(**RANDOM)
def test_a_few_random_networks_give_the_one_pass_answer(**drawn):
    check_random_network(**drawn)


@pytest.mark.slow
@settings(max_examples=max(settings().max_examples, 30))
@given(**RANDOM)
def test_random_networks_give_the_one_pass_answer(**drawn):
    check_random_network(**drawn)


@pytest.mark.slow
def test_tiles_that_differ_only_in_their_phase_of_a_stride_all_have_room():
    layers = [("transposed", (8, 1, 3), {}), ("u_turn", (), {}), ("softmax", (1,), {})]
    check_random_network(layers, rank=2, batch=1, extra=9, is_open=True, factor=1.3)


def stack(rank=1, middle=lambda network: None, outputs=1):
    network = Network(rank, 1)
    network.conv(16)
    network.activation()
    middle(network)
    network.conv(16)
    network.activation()
    network.conv(outputs)
    return network


LONG = normal(1, 1, 100_000)


def test_a_run_that_fits_is_left_alone():
    data, feeds = stack().model(LONG), {"x": LONG}
    plain, limited = (cf.compile(cf.load(data), memory_limit=limit) for limit in (None, "100MB"))
    assert_same(*run(limited, feeds), *run(plain, feeds), 0)
    assert [(row.nodes, row.calls) for row in limited.profile(feeds)] == [(r.nodes, 1) for r in plain.profile(feeds)]


def test_no_length_compiles_anything():
    data = stack().model(LONG)
    program, compiled = cf.compile(cf.load(data), memory_limit="1MB"), cf.compilations()
    for x in (LONG[..., :5], LONG, LONG[..., :33_333], normal(3, 1, 20_001), LONG[..., :1], LONG[:0]):
        assert_same(*run(program, {"x": x}), *session(data).run(None, {"x": x}))
    assert cf.compilations() == compiled
    assert most_calls(program, {"x": LONG}) > 10


def test_the_least_limit_is_exact_and_names_its_node():
    graph, feeds = cf.load(stack().model(LONG)), {"x": LONG}
    least = least_limit(graph, feeds, threads=2)
    assert least < LONG.nbytes // 2
    check(stack().model(LONG), LONG, least)
    with pytest.raises(cf.LimitError, match=rf"is {least} bytes, set by node 'Conv_\d' \(Conv\)"):
        cf.compile(graph, threads=2, memory_limit=least - 1).run(feeds)


@pytest.mark.parametrize("name", ["instance_norm", "group_norm", "excite"])
def test_a_reduction_takes_one_more_pass_over_only_what_it_needs(name):
    data, feeds = stack(middle=getattr(Network, name)).model(LONG), {"x": LONG + 3}
    program, _ = check(data, feeds["x"], 1_000_000, expected=run(data, feeds))
    layers = [[row for row in p.profile(feeds) if row.op_type == "Conv"] for p in (program, cf.compile(cf.load(data)))]
    limited, plain = ({row.name: row.flops for row in rows} for rows in layers)
    assert limited["Conv_0"] < 2.1 * plain["Conv_0"]
    assert sum(limited.values()) < 1.6 * sum(plain.values())


def test_both_axes_of_an_image_are_tiled():
    """Rows of the image, or columns, would not fit."""
    x = normal(1, 1, 700, 800)
    check(stack(2).model(x), x, 250_000)


@pytest.mark.slow
@pytest.mark.parametrize("grow", [Network.u_turn, lambda network: network.resize("linear", 2, "align_corners")])
def test_a_resize_whose_scale_depends_on_the_length_is_tiled(grow):
    data = stack(middle=grow).model(LONG)
    check(data, LONG[..., 1:], 500_000, expected=run(data, {"x": LONG[..., 1:]}))


@pytest.mark.slow
@pytest.mark.parametrize("op_type", ["ResizeBilinear", "ResizeNearestNeighbor"])
@pytest.mark.parametrize("corners", [True, False])
def test_tensorflow_resizes(op_type, corners):
    graph, feeds = GraphDef(), {"x": normal(1, 400, 300, 2)}
    x = graph.add("Tanh", graph.placeholder("x", shape=[1, 400, 300, 2]))
    y = graph.add(op_type, graph.add(op_type, x, [100, 900], align_corners=corners), [300, 150], align_corners=corners)
    limited = cf.compile(graph.load(), outputs=y, memory_limit="100kB")
    assert_same(*run(limited, feeds), graph.run(y, feeds))


def test_many_short_inputs_are_tiled_over_the_batch():
    x = normal(3000, 1, 12)
    program, _ = check(stack().model(x, ()), x, 300_000)
    assert most_calls(program, {"x": x}) > 10


def test_a_classifier_keeps_its_head_whole():
    network = stack(outputs=16)
    network.add("Flatten", network.add("GlobalMaxPool", network.last))
    network.add("Softmax", network.add("MatMul", network.last, network.weights(16, 10)))
    check(network.model(LONG), LONG, 500_000)


def test_outputs_share_their_trunk():
    network = stack(outputs=4)
    first = network.last
    network.last, network.channels = "Tanh_3", 16
    data = network.model(LONG, outputs=f"{first} {network.conv(2, stride=2)} x")
    program, _ = check(data, LONG, 1_000_000)
    limited, plain = (sum(row.flops for row in p.profile({"x": LONG})) for p in (program, cf.compile(cf.load(data))))
    assert limited < 1.3 * plain


def test_a_wide_layer_is_split_into_bands():
    """Its running sum takes all of time at once, so only its channels can be cut."""
    network, x = Network(1, 2), normal(1, 2, 4000)
    network.conv(128)
    network.add("CumSum", network.activation(), ints(2)[0])
    network.conv(depthwise=True)
    network.conv(2)
    data = network.model(x)
    _, limit = check(data, x, factor=1, expected=run(data, {"x": x}))
    assert limit < 128 * 4000 * 4 // 2


def test_noise_is_that_of_one_pass():
    def noisy(network):
        network.add("Add", network.last, network.add("RandomNormalLike", network.last))

    graph = cf.load(stack(middle=noisy).model(LONG))
    limited, plain = (cf.compile(graph, memory_limit=limit).run({"x": LONG}, seed=5) for limit in ("1MB", None))
    assert_same(*limited.values(), *plain.values())


def test_stages_follow_a_size_that_depends_on_data():
    network = Network(1, 1)
    chosen = network.add("Reshape", network.add("Greater", "x", np.float32(0)), ints(-1))
    network.add("Compress", "x", chosen, axis=2)
    for outputs in (32, 32, 1):
        network.conv(outputs)
    x = LONG[..., :20_000]
    _, limit = check(network.model(x), x, factor=1)
    assert limit < 32 * 4 * 10_000


@pytest.mark.slow
def test_a_recurrent_layer_runs_whole_between_tiled_ones():
    network = stack()
    steps = network.add("Transpose", network.last, perm=[2, 0, 1])
    states = network.add("GRU", steps, network.weights(1, 3, 1), network.weights(1, 3, 1), hidden_size=1)
    network.add("Transpose", network.add("Squeeze", states, ints(1)), perm=[1, 2, 0])
    network.conv(16)
    network.conv(1)
    x = LONG[..., :20_000]
    _, limit = check(network.model(x), x, factor=1)
    assert limit < 16 * x.nbytes // 2


def test_bad_sizes_are_reported_as_without_a_limit():
    network = stack()
    network.add("Reshape", network.last, ints(-1, 7))
    with pytest.raises(cf.InputError, match="cannot reshape"):
        cf.compile(cf.load(network.model(LONG)), memory_limit="1MB").run({"x": LONG})


def test_timeouts_and_threads():
    data = stack().model(LONG)
    program = cf.compile(cf.load(data), memory_limit="1MB")
    with pytest.raises(cf.LimitError, match="timeout"):
        program.run({"x": LONG}, timeout=1e-6)
    feeds = [{"x": LONG[..., start:]} for start in (0, 1, 50_000, 99_000) * 2]
    with ThreadPoolExecutor(4) as pool:
        for results, feed in zip(pool.map(lambda feed: run(program, feed), feeds), feeds, strict=True):
            assert_same(*results, *session(data).run(None, feed))


def test_variables_are_updated_once_for_each_run():
    w = normal(16, 1, 1)
    with cf.Graph() as graph:
        total = cf.Variable(np.zeros(16, np.float32))
        hidden = cf.tanh(cf.conv1d(cf.placeholder("float32", [1, 1, "n"], name="x"), w))
        y = total.assign_add(cf.max(cf.conv1d(hidden, np.eye(16, dtype=np.float32)[..., None]), axis=(0, 2)))
    program = cf.compile(graph, y, memory_limit="1MB")
    for _ in range(2):
        program.run({"x": LONG})
    assert_same(total.numpy(), 2 * np.tanh(w[..., 0] * LONG[0]).max(1))


_MEASURE = """
import re, sys, pathlib
import numpy as np, convflow as cf
def status(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
program, x = cf.compile(cf.load(sys.argv[1]), threads=2, memory_limit="8MB"), np.ones((1, 1, 3_000_000), np.float32)
before = status("VmRSS")
(y,) = program.run({"x": x}).values()
print(status("VmHWM") - before - y.nbytes, "convflow.compiler.pipeline" in sys.modules)
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="resident memory is read from /proc")
def test_resident_memory_stays_within_the_limit_and_a_warm_start_compiles_nothing(tmp_path):
    """One pass would take 400 MB, and a copy of the input or the result 12 MB."""
    path = tmp_path / "model.onnx"
    path.write_bytes(stack(middle=Network.instance_norm).model(LONG))
    cf.compile(cf.load(path), memory_limit="1MB")
    done = subprocess.run([sys.executable, "-c", _MEASURE, path], capture_output=True, check=True, text=True)
    growth, compiled = done.stdout.split()
    assert (int(growth) < 9_000_000, compiled) == (True, "False"), growth


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size", "limit"),
    [
        ("wav2vec2 front", (1, 48000), "6MB"),
        ("ResNet-50", (1, 3, 320, 320), "9MB"),
        ("PP-OCR detector", (1, 320, 480), "10MB"),
    ],
)
def test_real_models(name, size, limit):
    graph, feeds = cf.load(MODELS[name].path()), MODELS[name].feeds(*size)
    program = cf.compile(graph, threads=2, memory_limit=limit)
    assert_same(*run(program, feeds), *run(cf.compile(graph), feeds))
    assert most_calls(program, feeds) > 1


@pytest.mark.slow
def test_piper_with_noise():
    graph, feeds = cf.load(voice_path("medium")), voice_feeds("medium", scales=NOISE_ON)
    limited, plain = (cf.compile(graph, threads=2, memory_limit=limit) for limit in ("8MB", None))
    # Any other order of sums moves this voice by about 3e-5.
    assert_same(*limited.run(feeds, seed=1).values(), *plain.run(feeds, seed=1).values(), 1e-4)


@pytest.mark.slow
def test_a_tensorflow_image_model():
    lapsrn = case("models", "lapsrn_x2")
    feeds = dict.fromkeys(lapsrn.inputs, normal(1, 200, 260, 1))
    assert_same(*run(lapsrn.compile(threads=2, memory_limit="6MB"), feeds), *run(lapsrn.compile(), feeds))
