"""Gradients compared with PyTorch's autograd and with finite differences."""

from functools import partial

import numpy as np
import torch

import convflow as cf
from support import models

normal = partial(models.normal, dtype=np.float64)


def weighted(function):
    """The sum of a function's result times weights, which are the first argument."""
    return lambda weights, *args: cf.sum(function(*args) * weights)


def floats_among(args):
    return tuple(index for index, x in enumerate(args) if np.asarray(x).dtype.kind == "f")


class Checker:
    """Traces a function once, for all the arguments that it is then checked on."""

    def __init__(self, function, reference=None):
        self.function, self.reference, self.compiled = function, reference or function, None

    def __call__(self, *args, differences=True, tolerance=1e-9):
        args, wanted = [*map(np.asarray, args)], floats_among(args)
        self.compiled = self.compiled or cf.jit(cf.value_and_grad(weighted(self.function), [1 + x for x in wanted]))
        tensors = [torch.tensor(x, requires_grad=index in wanted) for index, x in enumerate(args)]
        result = self.reference(*tensors)
        weights = normal(*result.shape, seed=1).astype(result.detach().numpy().dtype)
        loss = (result * torch.tensor(weights)).sum()
        if loss.requires_grad:
            loss.backward()
        value, found = self.compiled(weights, *args)
        np.testing.assert_allclose(value, loss.item(), rtol=tolerance, atol=tolerance)
        for index, gradient in zip(wanted, found, strict=True):
            expected = np.zeros_like(args[index]) if tensors[index].grad is None else tensors[index].grad.numpy()
            np.testing.assert_allclose(gradient, expected, rtol=tolerance, atol=tolerance, strict=True)
        if differences:
            directions = {index: normal(*args[index].shape, seed=2 + index) for index in wanted}
            slope = difference(lambda *moved: self.compiled(weights, *moved)[0], args, directions)
            expected = sum((gradient * directions[index]).sum() for index, gradient in zip(wanted, found, strict=True))
            np.testing.assert_allclose(slope, expected, rtol=1e-5, atol=1e-6)


def difference(function, args, directions, step=1e-6):
    """The central difference along `directions`, which has an array for each position that moves."""

    def at(distance):
        moved = [x + distance * directions[index] if index in directions else x for index, x in enumerate(args)]
        return function(*map(np.asarray, moved))

    return (at(step) - at(-step)) / (2 * step)


def check(function, reference, *args, **options):
    Checker(function, reference)(*args, **options)
