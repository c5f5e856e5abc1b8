"""Activations that an attribute names, in recurrent layers and fused operators."""

from collections.abc import Callable, Iterator

from convflow.errors import UnsupportedError
from convflow.ir.graph import Value
from convflow.ops import activations
from convflow.ops import elementwise as ew
from convflow.ops.builder import refuse

_WITH_DEFAULTS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: ew.add(ew.multiply(x, alpha), beta), (1, 0)),
    "clip": (activations.clip, (float("-inf"), float("inf"))),
    "elu": (activations.elu, (1,)),
    "hardsigmoid": (activations.hard_sigmoid, (0.2, 0.5)),
    "hardswish": (activations.hard_swish, ()),
    "leakyrelu": (activations.leaky_relu, (0.01,)),
    "parametricsoftplus": (lambda x, a, b: ew.multiply(activations.softplus(ew.multiply(x, b)), a), (1, 1)),
    "relu": (activations.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: ew.multiply(ew.tanh(ew.multiply(x, beta)), alpha), (1, 1)),
    "selu": (activations.selu, (1.6732632423543772, 1.0507009873554805)),
    "sigmoid": (ew.sigmoid, ()),
    "softplus": (activations.softplus, ()),
    "softsign": (activations.softsign, ()),
    "tanh": (ew.tanh, ()),
    "thresholdedrelu": (activations.thresholded_relu, (1,)),
    "": (lambda x: x, ()),
}


def activation_named(name: str, alphas: Iterator[float], betas: Iterator[float]) -> Callable[[Value], Value]:
    """Takes the next alpha, and the next beta, only if the activation has one."""
    if name.lower() not in _WITH_DEFAULTS:
        raise refuse(f"the activation {name!r} is not supported", kind=UnsupportedError)
    function, defaults = _WITH_DEFAULTS[name.lower()]
    parameters = [next(given, default) for given, default in zip((alphas, betas), defaults, strict=False)]
    return lambda x: function(x, *parameters)
