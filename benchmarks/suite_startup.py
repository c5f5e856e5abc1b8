"""From launching a process to Piper medium's first sentence, on two threads; and how time grows with length."""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from engines import on_convflow
from racing import Settings, check, milliseconds, print_header, print_row, race
from support.piper import voice_feeds, voice_path
from support.zoo import MODELS, noise

import convflow as cf

STARTS = {
    "ONNX Runtime": "onnxruntime",
    "OpenVINO": "openvino",
    "convflow, empty cache": "convflow",
    "convflow, warm cache": "convflow",
}


def one_round(folder: Path) -> dict[str, tuple[float, float]]:
    """Seconds and peak megabytes of each start. The cold one fills the cache for the warm one."""
    np.savez(folder / "feeds.npz", **voice_feeds("medium"))
    environment = os.environ | {"CONVFLOW_CACHE_DIR": str(folder / "cache")}
    results, answers, model = {}, [], voice_path("medium")
    for name, engine in STARTS.items():
        arguments = [
            Path(__file__).with_name("first_sentence.py"),
            engine,
            model,
            folder / "feeds.npz",
            folder / "out.npy",
        ]
        start = time.perf_counter()
        done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, check=True)
        results[name] = time.perf_counter() - start, int(done.stdout.split()[-1]) / 2**20
        answers.append(np.load(folder / "out.npy"))
        check(f"the answer of {name}", answers[-1], answers[0], 1e-3)
    return results


def run(settings: Settings) -> None:
    compileall.compile_dir(Path(cf.__file__).parent, quiet=1)  # as pip does when it installs a package
    rounds = []
    for _ in range(min(settings.rounds, 3)):
        with tempfile.TemporaryDirectory() as folder:
            rounds.append(one_round(Path(folder)))
    print_header("Start-up", ["Process", "Seconds", "Peak MiB"])
    for name in STARTS:
        seconds, memory = (statistics.median(column) for column in zip(*(row[name] for row in rounds), strict=True))
        print_row(name, f"{seconds:.2f}", f"{memory:.0f}")

    front = MODELS["wav2vec2 front"]
    ((name, usual),) = front.typical_feeds().items()
    lengths = {str(n): on_convflow(front.path(), {name: noise(1, n)}, 2) for n in (usual.size, 10 * usual.size)}
    short, long = race(lengths, settings.rounds, tolerance=None).values()
    print_header("Length", ["Model", *(f"{length} samples, ms" for length in lengths), "Growth"])
    print_row("wav2vec2 front", milliseconds(short), milliseconds(long), f"{long / short:.1f}x")
