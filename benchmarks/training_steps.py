"""Training steps of two networks, on convflow and on PyTorch. A step updates its weights and returns the loss.

As a script, `training_steps.py NETWORK ENGINE THREADS` prints peak resident bytes: what full steps add, and in all.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import resident

DILATIONS = (1, 2, 4, 8, 16, 32)
WIDTHS = (3, 32, 64, 128)
LEARNING_RATE = 1e-3

Step = Callable[..., float]
"""It may be given a `batch`, to take only so many items."""


@dataclass(frozen=True)
class Network:
    """`loss(library, weights, x, target)` takes convflow or `torch.nn.functional`, which share these names."""

    loss: Callable
    weights: dict[str, np.ndarray]
    x: np.ndarray
    target: np.ndarray


def _layer(random: np.random.Generator, name: str, *shape: int) -> dict[str, np.ndarray]:
    bound = np.prod(shape[1:]) ** -0.5
    return {
        f"{name}.{part}": random.uniform(-bound, bound, size).astype(np.float32)
        for part, size in (("weight", shape), ("bias", shape[0]))
    }


def _residual_loss(library, weights, x, target):
    for number, dilation in enumerate(DILATIONS):
        w, b = weights[f"{number}.weight"], weights[f"{number}.bias"]
        x = x + library.relu(library.conv1d(x, w, b, padding=2 * dilation, dilation=dilation))
    if hasattr(library, "mse_loss"):
        return library.mse_loss(x, target)
    return library.mean((x - target) ** 2)


def residual_1d(batch: int = 8, length: int = 2000) -> Network:
    random, weights = np.random.default_rng(0), {}
    for number in range(len(DILATIONS)):
        weights |= _layer(random, str(number), 64, 64, 5)
    return Network(_residual_loss, weights, *random.standard_normal((2, batch, 64, length), np.float32))


def _classifier_loss(library, weights, x, target):
    for number in range(len(WIDTHS) - 1):
        x = library.conv2d(x, weights[f"{number}.weight"], padding=1)
        x = library.batch_norm(x, None, None, weights[f"{number}.scale"], weights[f"{number}.bias"], training=True)
        x = library.max_pool2d(library.relu(x), 2)
    x = (library.reshape if hasattr(library, "reshape") else type(x).reshape)(x, (x.shape[0], -1))
    scores = x @ weights["head.weight"].T + weights["head.bias"]
    if hasattr(library, "nll_loss"):
        return library.cross_entropy(scores, target)
    return -library.mean(library.take_along_axis(library.log_softmax(scores), target[:, None], axis=1))


def classifier_2d(batch: int = 32, side: int = 32) -> Network:
    random, weights = np.random.default_rng(0), {}
    for number, (channels, outputs) in enumerate(pairwise(WIDTHS)):
        weights |= _layer(random, str(number), outputs, channels, 3, 3)
        weights[f"{number}.scale"] = np.ones(outputs, np.float32)
    weights |= _layer(random, "head", 10, WIDTHS[-1] * (side // 8) ** 2)
    images = random.standard_normal((batch, WIDTHS[0], side, side), np.float32)
    return Network(_classifier_loss, weights, images, random.integers(10, size=batch))


NETWORKS = {"dilated residual 1-D": residual_1d, "small 2-D": classifier_2d}


def on_convflow(network: Network, threads: int) -> Step:
    import convflow as cf

    optimizer = cf.optim.Adam(LEARNING_RATE)
    held = [network.weights, optimizer.init(network.weights)]

    @cf.jit(threads=threads)
    def update(weights, state, x, target):
        loss, gradients = cf.value_and_grad(lambda weights: network.loss(cf, weights, x, target))(weights)
        return loss, *optimizer.update(gradients, state, weights)

    def step(batch: int | None = None) -> float:
        loss, *held[:] = update(*held, network.x[:batch], network.target[:batch])
        return float(loss)

    return step


def on_pytorch(network: Network, threads: int, channels_last: bool = False) -> Step:
    import torch

    def tensor(array: np.ndarray) -> torch.Tensor:
        copy = torch.tensor(array)
        return copy.contiguous(memory_format=torch.channels_last) if channels_last and copy.ndim == 4 else copy

    torch.set_num_threads(threads)
    weights = {name: tensor(array).requires_grad_() for name, array in network.weights.items()}
    optimizer = torch.optim.Adam(weights.values(), LEARNING_RATE, fused=True)
    x, target = tensor(network.x), tensor(network.target)

    def step(batch: int | None = None) -> float:
        optimizer.zero_grad()
        loss = network.loss(torch.nn.functional, weights, x[:batch], target[:batch])
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def on_pytorch_channels_last(network: Network, threads: int) -> Step:
    """PyTorch has that format only for images, so a sequence becomes an image of one row."""
    if network.x.ndim == 4:
        return on_pytorch(network, threads, channels_last=True)
    from types import SimpleNamespace

    from torch.nn import functional

    def conv1d(x, w, b, padding, dilation):
        return functional.conv2d(x, w, b, padding=(0, padding), dilation=(1, dilation))

    def as_image(array: np.ndarray) -> np.ndarray:
        return array[:, :, None] if array.ndim == 3 else array

    library = SimpleNamespace(conv1d=conv1d, relu=functional.relu, mse_loss=functional.mse_loss)
    weights = {name: as_image(array) for name, array in network.weights.items()}
    images = Network(
        lambda _, *args: network.loss(library, *args), weights, *map(as_image, (network.x, network.target))
    )
    return on_pytorch(images, threads, channels_last=True)


ENGINES = {"convflow": on_convflow, "PyTorch": on_pytorch, "PyTorch, channels last": on_pytorch_channels_last}


def _print_memory(name: str, engine: str, threads: str) -> None:
    step = ENGINES[engine](NETWORKS[name](), int(threads))
    step(batch=1)  # each engine loads and compiles what it needs
    before = resident.now()
    for _ in range(3):
        step()
    print(resident.peak() - before, resident.peak())


if __name__ == "__main__":
    _print_memory(*sys.argv[1:])
