"""Races convflow against PyTorch with cuDNN on one GPU, in float32 with TF32 off. `make bench-gpu` runs it.

Both engines take and return tensors on the GPU, and every call is timed until the GPU has finished it.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from layers import LAYER_COLUMN, SPEECH_LAYERS, Layer
from racing import check, milliseconds, print_header, print_row, take_turn
from support.models import model, normal

import convflow as cf

_TOLERANCE = 1e-4
_MEL_BANDS = 80
_RATES, _TAPS, _DILATIONS = (8, 8, 2, 2), (3, 7, 11), (1, 3, 5)  # HiFi-GAN V1


class Cuda:
    """How tensors reach the GPU, and how results are awaited and read."""

    name = "cuda"

    def for_pytorch(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.name)

    def for_convflow(self, tensor: torch.Tensor) -> object:
        return tensor

    def wait(self) -> None:
        torch.cuda.synchronize()


class Contestants:
    """One computation on both engines."""

    def __init__(self, cuda: Cuda, program: cf.Program, pytorch: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._cuda, self._program, self._pytorch = cuda, program, pytorch

    def calls(self, array: np.ndarray) -> Sequence[Callable[[], object]]:
        """convflow's, which waits by itself, and PyTorch's."""
        tensor = self._cuda.for_pytorch(array)
        feeds = {"x": self._cuda.for_convflow(tensor)}
        self._cuda.wait()

        def theirs() -> torch.Tensor:
            result = self._pytorch(tensor)
            self._cuda.wait()
            return result

        return lambda: next(iter(self._program.run(feeds).values())), theirs


def compare(case: object, ours: object, theirs: torch.Tensor) -> None:
    check(f"the answer for {case}", ours, theirs.cpu().numpy(), _TOLERANCE)


def race_layer(cuda: Cuda, layer: Layer, rounds: int) -> list[float]:
    x, weights = layer.input(), layer.weights()
    program = cf.compile(cf.load(model([layer.node("x", "y")], {"x": x}, weights, open_axes=[-1])), device="cuda")
    w, bias = map(cuda.for_pytorch, weights.values())
    options = layer.stride, layer.padding, layer.dilation, layer.groups
    calls = Contestants(cuda, program, lambda x: torch.conv1d(x, w, bias, *options)).calls(x)
    compare(layer, *(call() for call in calls))
    turns = [[take_turn(call) for call in calls] for _ in range(rounds)]
    return [statistics.median(seconds) for seconds in zip(*turns, strict=True)]


def race_layers(cuda: Cuda, layers: Sequence[Layer], rounds: int) -> float:
    print_header("1-D layers (ms)", [LAYER_COLUMN, "convflow", "cuDNN", "Speed-up"])
    ratios = []
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):  # its best for each shape
        for layer in layers:
            ours, theirs = race_layer(cuda, layer, rounds)
            ratios.append(theirs / ours)
            print_row(layer, milliseconds(ours), milliseconds(theirs), f"{ratios[-1]:.2f}")
    mean = statistics.geometric_mean(ratios)
    print_row("Geometric mean (target: 1)", "", "", f"{mean:.2f}")
    return mean


def hifigan(x, engine, weight: Callable[..., object], channels: int):
    """The decoder, on `torch` or `cf`. `weight(name, *shape)` gives each of its parameters."""

    def leaky(x, slope=0.1):
        return torch.nn.functional.leaky_relu(x, slope) if engine is torch else cf.where(x < 0, x * slope, x)

    def conv(x, name, inputs, outputs, taps, dilation=1):
        filters, bias = weight(name, outputs, inputs, taps), weight(f"{name} bias", outputs)
        return engine.conv1d(x, filters, bias, 1, (taps - 1) * dilation // 2, dilation)

    x = conv(x, "first", _MEL_BANDS, channels, 7)
    for stage, rate in enumerate(_RATES):
        channels //= 2
        filters, bias = weight(f"{stage}", 2 * channels, channels, 2 * rate), weight(f"{stage} bias", channels)
        x, total = engine.conv_transpose1d(leaky(x), filters, bias, rate, rate // 2), None
        for taps in _TAPS:
            y = x
            for dilation in _DILATIONS:
                inner = conv(leaky(y), f"{stage} {taps} {dilation} a", channels, channels, taps, dilation)
                y = y + conv(leaky(inner), f"{stage} {taps} {dilation} b", channels, channels, taps)
            total = y if total is None else total + y
        x = total / len(_TAPS)
    return engine.tanh(conv(leaky(x, 0.01), "last", channels, 1, 7))


def race_decoder(cuda: Cuda, lengths: Sequence[int], channels: int = 512) -> float:
    """The first length warms both engines up, and is not counted."""
    arrays: dict[str, np.ndarray] = {}

    def drawn(name: str, *shape: int) -> np.ndarray:
        arrays[name] = normal(*shape, seed=len(arrays)) * (float(np.prod(shape[1:])) ** -0.5 if shape[1:] else 0.1)
        return arrays[name]

    with cf.Graph() as graph:
        audio = hifigan(cf.placeholder("float32", [1, _MEL_BANDS, "frames"], name="x"), cf, drawn, channels)
    tensors = {name: cuda.for_pytorch(array) for name, array in arrays.items()}
    program = cf.compile(graph, audio, device="cuda")
    both = Contestants(cuda, program, lambda x: hifigan(x, torch, lambda name, *_: tensors[name], channels))
    times = []
    # With `benchmark`, PyTorch would try every algorithm again at each new length.
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        for length in lengths:
            answers, seconds = [], []
            for call in both.calls(normal(1, _MEL_BANDS, length)):
                start = time.perf_counter()
                answers.append(call())
                seconds.append(time.perf_counter() - start)
            compare(f"HiFi-GAN on {length} frames", *answers)
            times.append(seconds)
    ours, theirs = np.mean(times[1:], axis=0)
    print_header("A new length at every call (mean ms)", ["Model", "convflow", "PyTorch", "Speed-up (target: 2)"])
    case = f"HiFi-GAN, {min(lengths)} to {max(lengths)} frames"
    print_row(case, milliseconds(ours), milliseconds(theirs), f"{theirs / ours:.2f}")
    return float(theirs / ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="turns that each engine takes on each layer")
    parser.add_argument("--calls", type=int, default=50, choices=range(1, 700), metavar="N", help="of the decoder")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit(
            f"PyTorch {torch.__version__} finds no GPU; check `nvidia-smi`, or remove the environment and name a "
            "build for your driver in TORCH_CUDA"
        )
    torch.set_float32_matmul_precision("highest")
    print(f"{torch.cuda.get_device_name()}; torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    lengths = np.random.default_rng(0).permutation(np.arange(100, 800))[: arguments.calls + 1].tolist()
    with torch.inference_mode():
        race_layers(Cuda(), SPEECH_LAYERS, arguments.rounds)
        race_decoder(Cuda(), lengths)


if __name__ == "__main__":
    main()
