"""From launching a process to a model's first result, on two threads; and how time grows with length."""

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


def one_round(folder: Path, model: Path, feeds: dict[str, np.ndarray]) -> dict[str, tuple[float, float]]:
    """Seconds and peak megabytes of each start. The cold one fills the cache for the warm one."""
    np.savez(folder / "feeds.npz", **feeds)
    environment = os.environ | {"CONVFLOW_CACHE_DIR": str(folder / "cache")}
    results, answers = {}, []
    for name, engine in STARTS.items():
        arguments = [
            Path(__file__).with_name("first_result.py"),
            engine,
            model,
            "2",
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
    print_header("Start-up", ["Model", "Process", "Seconds", "Peak MiB"])
    models = {"Piper medium": (voice_path("medium"), voice_feeds("medium"))}
    models |= {name: (MODELS[name].path(), MODELS[name].typical_feeds()) for name in ("YOLOv8n", "Kokoro front")}
    for model, (path, feeds) in models.items():
        rounds = []
        for _ in range(min(settings.rounds, 5)):
            with tempfile.TemporaryDirectory() as folder:
                rounds.append(one_round(Path(folder), path, feeds))
        for name in STARTS:
            seconds, memory = map(statistics.median, zip(*(row[name] for row in rounds), strict=True))
            print_row(model, name, f"{seconds:.2f}", f"{memory:.0f}")

    front = MODELS["wav2vec2 front"]
    ((name, usual),) = front.typical_feeds().items()
    lengths = {str(n): on_convflow(front.path(), {name: noise(1, n)}, 2) for n in (usual.size, 10 * usual.size)}
    short, long = race(lengths, settings.rounds, tolerance=None).values()
    print_header("Length", ["Model", *(f"{length} samples, ms" for length in lengths), "Growth"])
    print_row("wav2vec2 front", milliseconds(short), milliseconds(long), f"{long / short:.1f}x")
