"""Whole training steps (forward, backward and Adam) against PyTorch in the faster of its memory formats."""

import subprocess
import sys

import training_steps
from racing import Settings, check, milliseconds, print_header, print_row, race
from training_steps import ENGINES, NETWORKS

_CHECKED_STEPS = 4


def peak_megabytes(name: str, engine: str, threads: int) -> str:
    """In a process of its own: what full batches add to a batch of one, and in brackets the whole process."""
    command = [sys.executable, training_steps.__file__, name, engine, str(threads)]
    growth, whole = map(int, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split())
    return f"{growth / 1e6:.0f} ({whole / 1e6:.0f})"


def report(name: str, threads: int, rounds: int) -> None:
    steps = {engine: prepare(NETWORKS[name](), threads) for engine, prepare in ENGINES.items()}
    ours, *theirs = ([step() for _ in range(_CHECKED_STEPS)] for step in steps.values())
    for losses in theirs:
        check(f"the loss of {name}", ours, losses, 1e-3)
    seconds = race(steps, rounds, tolerance=None)
    own, peer = seconds.pop("convflow"), min(seconds, key=seconds.__getitem__)
    memory = (peak_megabytes(name, engine, threads) for engine in ("convflow", peer))
    print_row(
        name,
        threads,
        milliseconds(own),
        f"{milliseconds(seconds[peer])} ({peer})",
        f"{seconds[peer] / own:.2f}x",
        *memory,
    )


def run(settings: Settings) -> None:
    columns = ["convflow ms", "Peer ms", "Over PyTorch", "convflow peak MB (process)", "PyTorch peak MB (process)"]
    print_header("A training step", ["Network", "Threads", *columns])
    for name in filter(settings.wants, NETWORKS):
        for threads in settings.threads:
            report(name, threads, settings.rounds)
