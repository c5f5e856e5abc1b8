"""Long inputs under `memory_limit`: peak resident memory, and the time for each sample against an unlimited run."""

import json
import math
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from racing import Settings, check, print_header, print_row
from support.tensorflow import CASES
from support.zoo import MODELS

LIMIT = "128MB"


@dataclass(frozen=True)
class Case:
    """An unlimited run of the `long` input would take gigabytes, so it is timed on the `short` one."""

    name: str
    model: Path
    long: Sequence[int]
    short: Sequence[int]
    outputs: Sequence[str] | None = None


def cases(settings: Settings) -> Iterator[Case]:
    if settings.wants(name := "wav2vec2 front, 10 minutes"):
        yield Case(name, MODELS["wav2vec2 front"].path(), (1, 600 * 16000), (1, 30 * 16000))
    folder = CASES / "models" / "lapsrn_x2"
    if settings.wants(name := "lapsrn_x2, 12 megapixels") and folder.is_dir():
        yield Case(name, folder / "model.pb", (1, 3000, 4000, 1), (1, 750, 1000, 1), ["NCHW_output:0"])


def measured(case: Case, shape: Sequence[int], threads: int, limit: str | None, save: str = "") -> tuple[float, int]:
    """Seconds for each sample, and bytes. An unlimited run is timed once its memory is in place."""
    options = {"outputs": case.outputs, "threads": threads, "memory_limit": limit}
    job = {"model": str(case.model), "options": options, "shape": shape, "warm_ups": limit is None, "save": save}
    command = [sys.executable, Path(__file__).with_name("bounded_run.py"), json.dumps(job)]
    seconds, growth = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return seconds / math.prod(shape), growth


def report(case: Case, threads: int, rounds: int, limit: str = LIMIT) -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = [str(Path(folder) / name) for name in ("limited.npy", "unlimited.npy")]
        measured(case, case.short, threads, limit, paths[0])  # this also fills the cache
        unlimited = statistics.median(measured(case, case.short, threads, None, paths[1])[0] for _ in range(rounds))
        check(f"the answer of {case.name} in tiles", *map(np.load, paths), 1e-5)
    limited, growth = measured(case, case.long, threads, limit)
    short = " x ".join(str(size) for size in case.short if size > 1)
    times = f"{limited * 1e9:.0f}", f"{unlimited * 1e9:.0f} (on {short})", f"{limited / unlimited:.2f}x"
    print_row(case.name, threads, f"{growth / 1e6:.0f}", *times)


def run(settings: Settings) -> None:
    columns = ["Peak MB beyond input and result", "ns a sample", "Unlimited, on a shorter input", "Time"]
    print_header(f'Within memory_limit="{LIMIT}"', ["Model", "Threads", *columns])
    for case in cases(settings):
        for threads in settings.threads:
            report(case, threads, min(settings.rounds, 3))
