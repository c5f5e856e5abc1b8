"""Resize and Upsample against ONNX Runtime."""

import numpy as np
import pytest
from support.models import assert_matches_onnxruntime, assert_same, ints, model, node, normal, run, session

import convflow as cf

COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def assert_matches_at_each_size(nodes, constants, shapes, tolerance=1e-5, opset=19):
    outputs = " ".join(made.output[0] for made in nodes if made.op_type == "Resize")
    data = model(nodes, {"x": normal(*shapes[0])}, constants, outputs, open_axes=[0, 2, 3], opset=opset)
    program, peer = cf.compile(cf.load(data)), session(data)
    run(program, {"x": normal(*shapes[0])})
    compiled = cf.compilations()
    for shape in shapes:
        feeds = {"x": normal(*shape)}
        for actual, expected in zip(run(program, feeds), peer.run(None, feeds), strict=True):
            assert_same(actual, expected, tolerance)
    assert cf.compilations() == compiled


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("scales", [(2, 3), (0.7, 1.5)])
def test_every_mode(coordinates, scales, guard_pages):
    modes = [{"nearest_mode": rounding} for rounding in ROUNDINGS] + [{"mode": "linear"}]
    modes += [{"mode": "cubic", "exclude_outside": scales[0] < 1, "cubic_coeff_a": -0.5}]
    nodes = [
        node("Resize", "x _ s", f"y{number}", coordinate_transformation_mode=coordinates, **mode)
        for number, mode in enumerate(modes)
    ]
    shapes = [(1, 3, 10, 7), (2, 3, 2, 1), (1, 3, 31, 20)]
    assert_matches_at_each_size(nodes, {"s": np.float32([1, 1, *scales])}, shapes)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_antialias_to_given_sizes(mode, policy, guard_pages):
    details = {"antialias": 1, "exclude_outside": policy == "stretch", "keep_aspect_ratio_policy": policy}
    nodes = [node("Resize", "x _ _ n", mode=mode, axes=[3, 2], **details)]
    assert_matches_at_each_size(nodes, {"n": ints(5, 6)}, [(1, 2, 20, 33), (2, 2, 4, 3), (1, 2, 7, 9)])


def test_output_length_is_the_float32_product():
    scales = [0.7, 1 / 3, 1 / 300, 0.9, 1.1, 2**-0.5, 0.35, 1.3]
    constants = {f"s{number}": np.float32([1, 1, 1, scale]) for number, scale in enumerate(scales)}
    nodes = [node("Resize", f"x _ {name}", f"y{name}", mode="linear") for name in constants]
    assert_matches_at_each_size(nodes, constants, [(1, 1, 1, n) for n in (*range(300, 400), 600, 2100, 90000)])


def test_constant_scales_keep_sizes_symbolic():
    data = model([node("Resize", "x _ s")], {"x": normal(1, 2, 4, 4)}, {"s": np.float32([1, 1, 2, 0.5])}, "y", [2, 3])
    assert cf.compile(cf.load(data)).outputs[0].shape == (1, 2, "2*x2", "floor_divide(x3, 2)")


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_fed_crop(mode):
    feeds = {"x": normal(1, 2, 6, 9), "r": np.float32([0, 0, 0.2, -0.3, 1, 1, 1.2, 0.9])}
    details = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    assert_matches_onnxruntime([node("Resize", "x r _ n", mode=mode, **details)], feeds, {"n": ints(1, 2, 7, 5)})


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets(mode):
    feeds = {"x": normal(1, 2, 5, 7)}
    assert_matches_onnxruntime([node("Upsample", "x", mode=mode, scales=[1.0, 1.0, 2.0, 1.5])], feeds, opset=7)
    assert_matches_onnxruntime([node("Upsample", "x s", mode=mode)], feeds | {"s": np.float32([1, 1, 3, 2])}, opset=9)
    assert_matches_onnxruntime([node("Resize", "x s", mode=mode)], feeds, {"s": np.float32([1, 1, 0.6, 2])}, opset=10)


@pytest.mark.parametrize(("dtype", "mode"), [(np.float16, "linear"), (np.float16, "nearest"), (np.uint8, "nearest")])
def test_types(dtype, mode):
    feeds, constants = {"x": (np.abs(normal(1, 2, 3, 5, 7)) * 40).astype(dtype)}, {"s": np.float32([1, 1, 2, 0.6, 2.5])}
    assert_matches_onnxruntime([node("Resize", "x _ s", mode=mode)], feeds, constants, 1e-3)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_between_convolutions(mode, every_cpu):
    constants = {"w": normal(20, 3, 1, 1), "v": normal(5, 20, 3, 3), "s": np.float32([1, 1, 2, 2])}
    nodes = [node("Conv", "x w", "a"), node("Resize", "a _ s", "b", mode=mode), node("Conv", "b v")]
    assert_matches_onnxruntime(nodes, {"x": normal(2, 3, 5, 7)}, constants)


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf])
def test_bad_scales_are_refused(scale):
    feeds = {"x": normal(1, 4), "s": np.float32([1, scale])}
    with pytest.raises(cf.InputError, match="positive and finite"):
        run(model([node("Resize", "x _ s")], feeds), feeds)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
def test_interpolated_integers(dtype):
    feeds = {"x": (normal(1, 2, 5, 7) * 50).astype(np.int64).astype(dtype)}
    assert_matches_onnxruntime([node("Resize", "x _ s", mode="linear")], feeds, {"s": np.float32([1, 1, 2, 4])})
