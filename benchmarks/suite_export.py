"""Exported models: the native library against `Program.run`, its start, and WebAssembly against onnxruntime-web."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import platformdirs
from engines import Feeds, on_convflow
from racing import Settings, check, milliseconds, print_header, print_row, race
from support import zoo
from support.libraries import module_in
from support.piper import voice_feeds, voice_path

import convflow as cf

HERE = Path(__file__).parent
WEB_PEER = "onnxruntime-web@1.31.1"
CASES = {
    "Piper medium": (partial(voice_path, "medium"), partial(voice_feeds, "medium")),
    "YOLOv8n": (zoo.MODELS["YOLOv8n"].path, zoo.MODELS["YOLOv8n"].typical_feeds),
    "MiniLM, quantised": (zoo.QUANTIZED["MiniLM, dynamic, 32 texts"].path, partial(zoo.tokens, 1, 128)),
    "Silero VAD": (zoo.MODELS["Silero VAD"].path, zoo.MODELS["Silero VAD"].typical_feeds),
}
WEB_CASES = ("Piper medium", "YOLOv8n")


def seconds_to_answer(model: Path, folder: Path, threads: int) -> tuple[float, np.ndarray]:
    engine = "export" if model.is_dir() else "onnxruntime"
    arguments = [HERE / "first_result.py", engine, model, str(threads), folder / "feeds.npz", folder / "out.npy"]
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start, np.load(folder / "out.npy")


def race_native(case: str, model: Path, feeds: Feeds, folder: Path, settings: Settings) -> None:
    size = sum(file.stat().st_size for file in cf.export(cf.load(model), folder, "net"))
    np.savez(folder / "feeds.npz", **feeds)
    for threads in settings.threads:
        library = module_in(folder).load(threads)
        runners = {
            "Program.run": on_convflow(model, feeds, threads),
            "library": partial(lambda loaded: next(iter(loaded.run(feeds).values())), library),
        }
        own, exported = race(runners, settings.rounds, tolerance=1e-3).values()
        starts = [[seconds_to_answer(x, folder, threads) for x in (model, folder)] for _ in range(settings.rounds)]
        check(f"the first answer of {case}", starts[0][1][1], runners["Program.run"](), 1e-3)
        peer, ours = (min(seconds for seconds, _ in column) for column in zip(*starts, strict=True))
        times = [milliseconds(own), milliseconds(exported), f"{exported / own:.2f}", f"{peer:.2f}", f"{ours:.2f}"]
        print_row(case, threads, *times, f"{size / model.stat().st_size:.2f}")


def race_web(case: str, model: Path, feeds: Feeds, folder: Path, peers: Path, rounds: int) -> None:
    cf.export(cf.load(model), folder, "net", "wasm", chunks=False)
    listed = {
        name: {"dtype": x.dtype.name, "shape": x.shape, "values": x.ravel().tolist()} for name, x in feeds.items()
    }
    (folder / "feeds.json").write_text(json.dumps(listed))
    command = ["node", HERE / "wasm_race.mjs", folder, model, peers, str(rounds)]
    ours, peer = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout).values()
    check(f"{case} in WebAssembly", ours["answer"], peer["answer"], 1e-3)
    print_row(case, *(milliseconds(x["seconds"]) for x in (peer, ours)), f"{peer['seconds'] / ours['seconds']:.2f}x")


def run(settings: Settings) -> None:
    starts = ["ONNX Runtime's first answer, s", "The library's, s"]
    print_header("Export", ["Model", "Threads", "Program.run ms", "Library ms", "Ratio", *starts, "Folder / model"])
    for case in filter(settings.wants, CASES):
        with tempfile.TemporaryDirectory() as folder:
            race_native(case, *(make() for make in CASES[case]), Path(folder), settings)
    if not (shutil.which("node") and shutil.which("npm")):
        print("\nWebAssembly was left out, since it needs Node and npm.")
        return
    peers = Path(platformdirs.user_cache_dir("convflow-test-models")) / WEB_PEER
    if not (peers / "node_modules" / "onnxruntime-web").exists():
        subprocess.run(["npm", "install", "--silent", "--ignore-scripts", "--prefix", peers, WEB_PEER], check=True)
    print_header("WebAssembly, on one thread in Node", ["Model", f"{WEB_PEER} ms", "convflow ms", "Speed"])
    for case in filter(settings.wants, WEB_CASES):
        with tempfile.TemporaryDirectory() as folder:
            race_web(case, *(make() for make in CASES[case]), Path(folder), peers, settings.rounds)
