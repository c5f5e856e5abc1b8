"""The node tests that come with the `onnx` package, and the list of those that convflow refuses."""

import fnmatch
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from convflow import onnx_backend

REFUSED_FILE = Path(__file__).parents[1] / "onnx_unsupported.txt"


@cache
def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return {case.name.removeprefix("test_"): case for case in load_model_tests(kind="node")}


@cache
def refusals():
    """From a pattern of names to the reason."""
    lines = (line for line in REFUSED_FILE.read_text().splitlines() if line and not line.startswith("#"))
    return dict(line.split(maxsplit=1) for line in lines)


def reason_for(name):
    return next((reason for pattern, reason in refusals().items() if fnmatch.fnmatchcase(name, pattern)), None)


def _arrays(items):
    return [onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item for item in items]


def check(case):
    """By the suite's own comparison and tolerances."""
    prepared = onnx_backend.prepare(case.model)
    for inputs, expected in case.data_sets:
        Runner.assert_similar_outputs(_arrays(expected), prepared.run(_arrays(inputs)), case.rtol, case.atol)
