"""Five operations that end in a sum: a grid against NumPy and numexpr."""

from collections.abc import Callable

import numexpr
import numpy as np
from racing import Settings, milliseconds, print_header, print_row, race

import convflow as cf

ELEMENTS = 10_000_000


def runners(x: np.ndarray, y: np.ndarray, threads: int) -> dict[str, Callable[[], object]]:
    """Each leaves `abs(x * y + 1.5) - x` in an array of its own, which is allocated beforehand, and returns its sum."""
    ours, numpys, numexprs = (np.zeros_like(x) for _ in range(3))
    of, shift = cf.GridPointers.of, x.dtype.type(1.5)
    total = of("sum", ours)
    steps = [of("multiply", x, y, ours), of("add", ours, shift, ours), of("abs", ours, z=ours)]
    grid = cf.Grid([*steps, of("subtract", ours, x, ours), total], threads=threads)
    numexpr.set_num_threads(threads)
    operands = {"x": x, "y": y, "shift": shift}

    def on_convflow() -> object:
        grid.run()
        return total.z

    def on_numpy_in_place() -> object:
        np.multiply(x, y, out=numpys)
        np.add(numpys, shift, out=numpys)
        np.abs(numpys, out=numpys)
        return np.subtract(numpys, x, out=numpys).sum()

    return {
        "convflow": on_convflow,
        "NumPy": lambda: (np.abs(x * y + shift) - x).sum(),
        "NumPy with out=": on_numpy_in_place,
        # Its own sum runs on one thread and adds float32 one by one, which loses the answer's digits.
        "numexpr": lambda: numexpr.evaluate("abs(x * y + shift) - x", operands, out=numexprs).sum(),
    }


def run(settings: Settings) -> None:
    peers = ["NumPy", "NumPy with out=", "numexpr"]
    print_header(
        f"A five-operation grid ending in a sum, over {ELEMENTS:,} elements (ms, and times as long as convflow)",
        ["type", "threads", "convflow", *peers],
    )
    for dtype in filter(settings.wants, ("float32", "float64")):
        x, y = np.random.default_rng(0).standard_normal((2, ELEMENTS), np.dtype(dtype))
        for threads in settings.threads:
            seconds = race(runners(x, y, threads), settings.rounds)
            cells = (f"{milliseconds(seconds[peer])} ({seconds[peer] / seconds['convflow']:.1f}x)" for peer in peers)
            print_row(dtype, threads, milliseconds(seconds["convflow"]), *cells)
