"""The attributes that ONNX's convolutions and pools share."""

from collections.abc import Sequence

from convflow.errors import ModelError
from convflow.ir.graph import Value
from convflow.ir.sizes import Dim
from convflow.ops import convolution
from convflow.ops.builder import refuse
from convflow.ops.convolution import ConvOptions

Ints = Sequence[int] | None


def conv_options(
    x: Value, w: Value, strides: Ints, dilations: Ints, group: int, kernel_shape: Ints
) -> tuple[ConvOptions, list[int]]:
    options = ConvOptions(strides or [1] * (x.rank - 2), dilations or [1] * (x.rank - 2), group)
    taps = convolution.filter_taps(x, w, options)
    if kernel_shape and list(kernel_shape) != taps:
        raise refuse(f"kernel_shape is {list(kernel_shape)}, but the weights are ", w)
    return options, taps


def explicit_padding(rank: int, pads: Ints) -> list[tuple[Dim, Dim]]:
    """`pads` are all the befores, then all the afters."""
    if not pads:
        return [(0, 0)] * rank
    if len(pads) != 2 * rank or min(pads) < 0:
        raise refuse(f"pads must be {2 * rank} numbers, none negative, but are {list(pads)}", kind=ModelError)
    return list(zip(pads[:rank], pads[rank:], strict=True))


def fixed_padding(rank: int, pads: Ints, auto_pad: str) -> list[tuple[Dim, Dim]] | None:
    """None for the SAME modes, which depend on the input."""
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        return None
    if auto_pad not in ("NOTSET", "VALID", ""):
        raise refuse(f"auto_pad={auto_pad!r} is unknown", kind=ModelError)
    return explicit_padding(rank, None if auto_pad == "VALID" else pads)


def padding_of(
    x: Value, taps: Sequence[int], strides: Sequence[int], dilations: Sequence[int], pads: Ints, auto_pad: str
) -> list[tuple[Dim, Dim]]:
    return fixed_padding(len(taps), pads, auto_pad) or [
        convolution.same_padding(*axis, odd_first=auto_pad == "SAME_LOWER")
        for axis in zip(x.shape[2:], taps, strides, dilations, strict=True)
    ]
