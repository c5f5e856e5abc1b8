"""Quantised products are exact, with every dot-product instruction."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator
from support.models import assert_same, model, node, normal, relative_error, run, session

import convflow as cf
from convflow.backends.cpu.backend import CpuBackend

BYTE_INSTRUCTIONS = {"split": "vpdpbusd", "avxvnni": "vpdpbusd", "dotprod": "sdot"}


def extremes(rng, shape, dtype):
    """Mostly the ends of the range, where an instruction would saturate."""
    limits = np.iinfo(dtype)
    return rng.choice(np.array([limits.min, limits.max, limits.max, 0, 1, 77], dtype), shape)


def conv(x, w, **options):
    function = torch.conv1d if x.ndim == 3 else torch.conv2d
    return function(*(torch.from_numpy(array.astype(np.float64)) for array in (x, w)), **options).numpy()


@settings(max_examples=10)
@given(
    channels=st.sampled_from([1, 3, 6, 18, 64, 2100]),
    outputs=st.sampled_from([3, 17, 70]),
    length=st.integers(3, 40),
    window=st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(0, 2)),
    dtypes=st.tuples(*[st.sampled_from([np.uint8, np.int8])] * 2),
    zero_points=st.tuples(*[st.sampled_from([0, 3, 127])] * 2),
    fed=st.sets(st.sampled_from(["w", "x0", "w0"])),
)
def test_convolutions_are_exact(every_multiplier, channels, outputs, length, window, dtypes, zero_points, fed):
    (taps, stride, padding), rng = window, np.random.default_rng(length)
    x, w = extremes(rng, (2, channels, length), dtypes[0]), extremes(rng, (outputs, channels, taps), dtypes[1])
    arrays = {"x": x, "w": w, "x0": dtypes[0](zero_points[0]), "w0": dtypes[1](zero_points[1])}
    feeds = {name: arrays.pop(name) for name in ["x", *sorted(fed)]}
    layer = node("ConvInteger", "x w x0 w0", strides=[stride], pads=[padding] * 2)
    (actual,) = run(model([layer], feeds, arrays), feeds)
    expected = conv(x - float(zero_points[0]), w - float(zero_points[1]), stride=stride, padding=padding)
    assert_same(actual, expected.astype(np.int32))


@pytest.mark.parametrize(("channels", "groups", "taps"), [(3, 1, 7), (96, 1, 3), (96, 96, 3), (48, 48, 5), (64, 2, 1)])
def test_first_depthwise_and_wide_layers_are_exact(every_multiplier, gemms, channels, groups, taps):
    rng, outputs = np.random.default_rng(taps), max(channels, 64) if groups == 1 else channels
    x, w = (
        extremes(rng, (1, channels, 30, 37), np.uint8),
        extremes(rng, (outputs, channels // groups, taps, taps), np.int8),
    )
    layer = node("ConvInteger", "x w x0", group=groups, pads=[taps // 2] * 4)
    (actual,) = run(model([layer], {"x": x}, {"w": w, "x0": np.uint8(9)}, open_axes=[-1]), {"x": x})
    assert_same(actual, conv(x - 9.0, w, padding=taps // 2, groups=groups).astype(np.int32))
    if groups <= 2 and every_multiplier in BYTE_INSTRUCTIONS:
        assert {op.tile.instruction.name for op in gemms} == {BYTE_INSTRUCTIONS[every_multiplier]}


@pytest.mark.parametrize(("largest", "instruction"), [(64, "pmaddubsw"), (65, "pmaddwd")])
def test_the_instruction_that_saturates_takes_only_weights_that_cannot(monkeypatch, gemms, largest, instruction):
    monkeypatch.setenv("CONVFLOW_CPU", "avx2")
    x, w = np.full((200, 256), 255, np.uint8), np.tile(np.int8([largest, -largest]), (256, 64))
    (actual,) = run(model([node("MatMulInteger", "x w")], {"x": x}, {"w": w}), {"x": x})
    assert_same(actual, x.astype(np.int32) @ w.astype(np.int32))
    if gemms[0].tile.lanes == 8 and gemms[0].tile.depth > 1:
        assert gemms[0].tile.instruction.name == instruction


def test_zeros_are_skipped_exactly(every_multiplier):
    rng = np.random.default_rng(0)
    x = extremes(rng, (1, 160, 9, 20), np.uint8) * (rng.random((1, 160, 9, 20)) < 0.1)
    w = extremes(rng, (200, 160, 3, 3), np.int8)
    (actual,) = run(model([node("ConvInteger", "x w", pads=[1] * 4)], {"x": x}, {"w": w}), {"x": x})
    assert_same(actual, conv(x, w, padding=1).astype(np.int32))


def dequantized_product(op_type, x, w, w_scale, w_zero, fed=(), **attributes):
    axis = 0 if op_type == "Conv" or attributes.get("transB") else w.ndim - 1
    arrays = {"x": x, "w": w, "xs": np.float32(0.5), "x0": np.uint8(3), "ws": w_scale, "w0": w_zero}
    feeds = {name: arrays.pop(name) for name in ["x", *fed]}
    nodes = [
        node("DequantizeLinear", "x xs x0", "a"),
        node("DequantizeLinear", "w ws w0", "b", axis=axis),
        node(op_type, "a b", **attributes),
    ]
    return run(model(nodes, feeds, arrays), feeds)[0]


@pytest.mark.parametrize("form", ["Conv", "MatMul", "Gemm", "fed"])
def test_qdq_layers_have_exact_sums(every_multiplier, gemms, form):
    """The halves cancel, but for one term. In float32 the first half's sum would have lost its last digits."""
    rng, depth = np.random.default_rng(1), 2048
    half, w_half = rng.integers(200, 256, (70, depth), np.uint8), rng.integers(100, 128, (depth, 80), np.int8)
    x, w = np.hstack([half, half]), np.vstack([w_half, -w_half])
    x[:, 0] = 3
    scale, zero = np.float32(2.0) ** rng.integers(-9, -3, 80).astype(np.float32), np.zeros(80, np.int8)
    scale, zero = (scale[0], zero[0]) if form == "fed" else (scale, zero)
    expected = ((x - 3.0) @ w * 0.5 * scale).astype(np.float32)
    if form == "Conv":
        actual = dequantized_product(form, x.T[None].copy(), w.T[..., None].copy(), scale, zero)[0].T
    elif form == "Gemm":
        actual = dequantized_product(form, x, w.T.copy(), scale, zero, transB=1)
    else:
        actual = dequantized_product("MatMul", x, w, scale, zero, fed=["w"] * (form == "fed"))
    assert np.array_equal(actual, expected)
    if every_multiplier in BYTE_INSTRUCTIONS:
        assert [op.tile.instruction.name for op in gemms] == [BYTE_INSTRUCTIONS[every_multiplier]]


@settings(max_examples=12)
@given(
    dtype=st.sampled_from([np.uint8, np.int8]),
    depth=st.sampled_from([1, 9, 300]),
    spread=st.sampled_from([1, 5, 128]),
    density=st.sampled_from([0.02, 1]),
    per_output=st.booleans(),
)
def test_weights_are_recovered_from_any_grid(dtype, depth, spread, density, per_output):
    rng, middle = np.random.default_rng([depth, spread]), 128 * (dtype == np.uint8)
    shape = (40,) if per_output else ()
    zero, scale = (middle + rng.integers(-3, 4, shape)).astype(dtype), rng.uniform(1e-3, 1, shape).astype(np.float32)
    w = np.where(rng.random((depth, 40)) < density, middle + rng.integers(-spread, spread, (depth, 40)), zero).astype(
        dtype
    )
    x = rng.integers(0, 256, (20, depth), np.uint8)
    actual = dequantized_product("MatMul", x, w, scale, zero)
    np.testing.assert_allclose(actual, (x - 3.0) @ (w - zero.astype(float)) * 0.5 * scale, rtol=1e-6)


def test_float_weights_and_sums_beyond_int32_stay_floats(gemms):
    x = np.full((3, 70000), 255, np.uint8)
    on_grid = np.tile(np.int8([[127], [126]]), (35000, 20))
    actual = dequantized_product("MatMul", x, on_grid, np.float32(1), np.int8(0))
    assert relative_error(actual, (x - 3.0) @ on_grid * 0.5) < 1e-5
    x, w = x[:, :64], normal(64, 20)
    nodes = [node("DequantizeLinear", "x s", "a"), node("MatMul", "a w")]
    (actual,) = run(model(nodes, {"x": x}, {"s": np.float32(0.1), "w": w}), {"x": x})
    assert relative_error(actual, x * 0.1 @ w) < 1e-6
    assert {op.tile.instruction.name for op in gemms} == {"fma"}


@pytest.mark.parametrize("scale", [0.1, -0.1])
@pytest.mark.parametrize("ceil_mode", [0, 1])
def test_tensors_stay_8_bit_through_pools_and_shortcuts(monkeypatch, scale, ceil_mode):
    plans, assemble = [], CpuBackend.assemble
    monkeypatch.setattr(CpuBackend, "assemble", lambda self, plan: plans.append(plan) or assemble(self, plan))
    rng = np.random.default_rng(ceil_mode)
    feeds = {"x": rng.integers(0, 256, (1, 32, 20, 20), np.uint8)}
    constants = {"s": np.float32(scale), "ws": np.float32(2**-9), "z": np.uint8(128), "t": np.float32(0.13)}
    constants |= {f"w{n}": rng.integers(-63, 64, (32, 32, 1, 1), np.int8) for n in (1, 2, 3)}
    nodes = [node("DequantizeLinear", "x s z", "h0")]
    for n, source in ((1, "h0"), (2, "pooled"), (3, "pooled")):
        nodes += [
            node("DequantizeLinear", f"w{n} ws", f"f{n}"),
            node("Conv", f"{source} f{n}", f"c{n}"),
            node("QuantizeLinear", f"c{n} s z", f"q{n}"),
            node("DequantizeLinear", f"q{n} s z", f"h{n}"),
        ]
        pool = node("MaxPool", "h1", "pooled", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=ceil_mode)
        nodes += [pool] * (n == 1)
    data = model([*nodes, node("Add", "h2 h3", "sum"), node("QuantizeLinear", "sum t z")], feeds, constants, opset=21)
    difference = run(data, feeds)[0].astype(int) - ReferenceEvaluator(data).run(None, feeds)[0]
    assert np.abs(difference).max() <= 2 and np.count_nonzero(difference) < difference.size / 50
    assert scale < 0 or {buffer.dtype.itemsize for step in plans[0].steps for buffer in step.writes()} == {1}


def test_weights_that_are_only_near_a_grid_are_not_rounded_to_it():
    x, w = np.uint8([[0, 255], [255, 255]]), np.float32([[1, 1], [5e-5, -0.99995]])
    (actual,) = run(model([node("Cast", "x", "a", to=1), node("MatMul", "a w")], {"x": x}, {"w": w}), {"x": x})
    np.testing.assert_allclose(actual, x @ w.astype(float), rtol=2e-3)


def test_a_residual_block_is_one_kernel_for_each_layer_and_matches_onnxruntime():
    rng, x = np.random.default_rng(2), np.random.default_rng(3).integers(0, 256, (1, 64, 12, 12), np.uint8)
    constants = {"s": np.float32(0.03), "ws": np.float32(7e-4), "z": np.uint8(0), "middle": np.uint8(120)}
    constants |= {f"w{n}": rng.integers(-63, 64, (64, 64, 1, 1), np.int8) for n in (1, 2)}
    nodes = [node("DequantizeLinear", "x s z", "h0")]
    for n, zero in ((1, "z"), (2, "middle")):
        nodes += [
            node("DequantizeLinear", f"w{n} ws", f"f{n}"),
            node("Conv", f"h{n - 1} f{n}", f"c{n}"),
            node("QuantizeLinear", f"c{n} s {zero}", f"q{n}"),
            node("DequantizeLinear", f"q{n} s {zero}", f"h{n}"),
        ]
    nodes += [node("Add", "h0 h2", "sum"), node("QuantizeLinear", "sum s z")]
    data = model(nodes, {"x": x}, constants)
    program = cf.compile(cf.load(data))
    difference = program.run({"x": x})["y"].astype(int) - session(data).run(None, {"x": x})[0]
    assert np.abs(difference).max() <= 1 and np.count_nonzero(difference) < difference.size / 200
    assert len(program.profile({"x": x})) == 2


@pytest.mark.parametrize(
    ("bits", "block", "has_zero_points"), [(4, 32, False), (4, 128, True), (8, 16, True), (2, 64, False)]
)
def test_block_quantised_weights_stay_narrow(every_cpu, monkeypatch, tmp_path, bits, block, has_zero_points):
    monkeypatch.setenv("CONVFLOW_CHECK", "1")
    monkeypatch.setenv("CONVFLOW_CACHE_DIR", str(tmp_path))
    rng, channels, outputs = np.random.default_rng(bits), 1100, 500
    blocks = -(-channels // block)
    constants = {
        "b": rng.integers(0, 256, (outputs, blocks, block * bits // 8), np.uint8),
        "s": rng.uniform(0.01, 0.1, (outputs, blocks)).astype(np.float32),
    } | ({"z": rng.integers(0, 256, (outputs, -(-blocks * bits // 8)), np.uint8)} if has_zero_points else {})
    attributes = {"K": channels, "N": outputs, "bits": bits, "block_size": block}
    layer = node("MatMulNBits", " ".join(["x", *constants]), domain="com.microsoft", **attributes)
    data = model([layer], {"x": normal(2, 9, channels)}, constants, open_axes=[1])
    program = cf.compile(cf.load(data))
    for feeds in ({"x": normal(2, rows, channels)} for rows in (1, 250)):
        assert_same(program.run(feeds)["y"], session(data).run(None, feeds)[0], 1e-5)
    stored = sum(path.stat().st_size for path in tmp_path.iterdir())
    assert stored < outputs * blocks * (block * bits / 8 + 8) * 1.1 + 200_000
