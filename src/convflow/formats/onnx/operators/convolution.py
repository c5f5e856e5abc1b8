"""Convolutions."""

from collections.abc import Sequence

from convflow.errors import ModelError
from convflow.formats.onnx.registry import onnx_op
from convflow.ir import sizes
from convflow.ir.graph import Value
from convflow.ir.sizes import Dim
from convflow.ops import convolution
from convflow.ops.builder import refuse
from convflow.ops.convolution import ConvOptions

Ints = Sequence[int] | None


def _options(
    x: Value, w: Value, strides: Ints, dilations: Ints, group: int, kernel_shape: Ints
) -> tuple[ConvOptions, list[int]]:
    options = ConvOptions(strides or [1] * (x.rank - 2), dilations or [1] * (x.rank - 2), group)
    taps = convolution.filter_taps(x, w, options)
    if kernel_shape and list(kernel_shape) != taps:
        raise refuse(f"kernel_shape is {list(kernel_shape)}, but the weights are ", w)
    return options, taps


def explicit_padding(rank: int, pads: Ints, auto_pad: str) -> list[tuple[Dim, Dim]] | None:
    """None for the SAME modes."""
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        return None
    if auto_pad not in ("NOTSET", "VALID", ""):
        raise refuse(f"auto_pad={auto_pad!r} is unknown", kind=ModelError)
    if not pads or auto_pad == "VALID":
        return [(0, 0)] * rank
    if len(pads) != 2 * rank or min(pads) < 0:
        raise refuse(f"pads must be {2 * rank} numbers, none negative, but are {list(pads)}", kind=ModelError)
    return list(zip(pads[:rank], pads[rank:], strict=True))


@onnx_op("Conv")
def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    options, taps = _options(x, w, strides, dilations, group, kernel_shape)
    padding = explicit_padding(len(taps), pads, auto_pad) or [
        convolution.same_padding(*axis, odd_first=auto_pad == "SAME_LOWER")
        for axis in zip(x.shape[2:], taps, options.strides, options.dilations, strict=True)
    ]
    return convolution.conv(x, w, bias, options, padding)


@onnx_op("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    options, taps = _options(x, w, strides, dilations, group, kernel_shape)
    extras, rank = output_padding or [0] * len(taps), len(taps)
    if len(extras) != rank or min(extras) < 0 or (output_shape and len(output_shape) not in (rank, rank + 2)):
        raise refuse(f"output_padding and output_shape must have {rank} numbers each, none negative", kind=ModelError)
    explicit = explicit_padding(rank, pads, auto_pad)
    cropping = []
    for axis, (size, stride, extra) in enumerate(zip(x.shape[2:], options.strides, extras, strict=True)):
        full = (size - 1) * stride + (taps[axis] - 1) * options.dilations[axis] + 1 + extra
        if explicit and not output_shape:
            before, after = explicit[axis]
        else:
            wanted = output_shape[axis - rank] if output_shape else size * stride
            before, after = convolution.split_padding(
                sizes.maximum(full - wanted, 0), odd_first=auto_pad != "SAME_UPPER"
            )
            after = full - wanted - before if output_shape else after
        cropping.append((before, after - extra))
    return convolution.conv_transpose(x, w, bias, options, cropping)
