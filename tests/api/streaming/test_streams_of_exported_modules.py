"""Streams of what PyTorch's exporters write, cut at odd places, against PyTorch on the whole signal."""

import warnings

import numpy as np
import pytest
import torch
from support.audio_modules import blocked_modules, streaming_modules
from support.models import assert_same, normal, session

import convflow as cf

IN_CI = {
    "tracer": ["codec", "codec_by_ceiling", "tasnet", "spectral_mask", "pre_emphasis", "unfolded"],
    "dynamo": ["linear"],
}
# These fail to export, or come out with a fixed length.
NOT_EXPORTABLE = [("overlap_add", "tracer"), ("codec", "dynamo"), ("crnn", "dynamo"), ("codec_by_ceiling", "dynamo")]
CASES = [
    pytest.param(name, exporter, marks=[] if name in IN_CI[exporter] else pytest.mark.slow)
    for name in streaming_modules()
    for exporter in ("tracer", "dynamo")
    if (name, exporter) not in NOT_EXPORTABLE
]


def exported(module, path, dynamo=False):
    if dynamo:
        options = {"dynamic_shapes": (dict.fromkeys((0, 2), torch.export.Dim.AUTO),), "verbose": False}
    else:
        options = {"dynamic_axes": {"x": {0: "batch", 2: "time"}}, "opset_version": 18}
    with warnings.catch_warnings(action="ignore"):
        example = (torch.from_numpy(normal(2, 4, 61)),)
        torch.onnx.export(module.eval(), example, path, input_names=["x"], output_names=["y"], dynamo=dynamo, **options)
    return cf.load(path)


@pytest.mark.parametrize(("name", "exporter"), CASES)
def test_module(name, exporter, tmp_path):
    torch.manual_seed(0)
    module, random = streaming_modules()[name], np.random.default_rng(0)
    stream = cf.stream(exported(module, tmp_path / "module.onnx", exporter == "dynamo"), {"x": -1})
    for length, cuts in ((300, 9), (61, 150), (62, 0), (63, 3), (24, 30), (11, 2), (5, 4), (1, 0), (200, 1)):
        x = normal(1 if name == "quantised" else 2, 4, length)  # it folds the batch into time
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                expected = module(torch.from_numpy(x)).numpy()
        except RuntimeError:
            assert length < 24
            continue
        if name == "fractional":  # PyTorch rounds the coordinates otherwise, which shows as the positions grow
            (expected,) = session(tmp_path / "module.onnx").run(None, {"x": x})
        pieces = [
            stream.push({"x": piece})["y"] for piece in np.split(x, np.sort(random.integers(0, length, cuts)), -1)
        ]
        tail = stream.flush()["y"]
        assert_same(np.concatenate([*pieces, tail], stream.output_axes["y"]), expected)
    assert tail.shape[-1] <= (stream.lookahead + 1) * expected.shape[-1] / length + 24 < expected.shape[-1] + 24


@pytest.mark.parametrize("name", blocked_modules())
def test_what_needs_the_whole_signal_is_refused(name, tmp_path):
    module, operator = blocked_modules()[name]
    with pytest.raises(cf.UnsupportedError, match=rf"node '.*' \(({operator})\)"):
        cf.stream(exported(module, tmp_path / "module.onnx"), {"x": -1})
