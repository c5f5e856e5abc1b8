"""Streams on two threads: Piper's first audio, a causal stack fed 10 ms pieces, and an hour of input."""

import statistics
import time

import numpy as np
import resident
from engines import on_onnxruntime
from racing import Settings, check, milliseconds, print_header, print_row, race, settle
from support.models import model, node, normal
from support.piper import VOICES, voice_feeds, voice_path

import convflow as cf

THREADS = 2
PIPER_RATE, FIRST_SECONDS = 22050, 0.04
RATE, PIECE = 16000, 160


def playback(program: cf.Program, feeds: dict[str, np.ndarray]) -> tuple[float, float]:
    """Seconds until there is enough to play, and the least audio left to play when a later piece arrives."""
    settle()
    start = time.perf_counter()
    arrivals = [(time.perf_counter() - start, piece["output"].size / PIPER_RATE) for piece in program.chunks(feeds)]
    first, heard, margins = None, 0.0, []
    for arrival, seconds in arrivals:
        if first is not None:
            margins.append(heard - (arrival - first))
        heard += seconds
        if first is None and heard >= FIRST_SECONDS:
            first = arrival
    return first, min(margins, default=heard)


def piper(voice: str, rounds: int) -> None:
    path, feeds = voice_path(voice), voice_feeds(voice)
    program = cf.compile(cf.load(path), threads=THREADS)

    def joined() -> np.ndarray:
        pieces = [piece["output"] for piece in program.chunks(feeds)]
        return np.concatenate(pieces, program.output_axes["output"])

    runners = {"chunks": joined, "run": lambda: program.run(feeds)["output"]}
    check("the joined speech", *(run() for run in runners.values()), 1e-4)  # a voice amplifies rounding errors
    runners["ONNX Runtime"] = on_onnxruntime(path, feeds, THREADS)
    streamed, whole, peer = race(runners, rounds, tolerance=1e-3).values()
    firsts, margins = zip(*(playback(program, feeds) for _ in range(rounds)), strict=True)
    first = statistics.median(firsts)
    print_row(
        voice,
        *map(milliseconds, (first, peer)),
        f"{peer / first:.1f}x",
        f"{min(margins) * 1e3:.0f}",
        *map(milliseconds, (streamed, whole)),
        f"{streamed / whole:.2f}x",
    )


def causal_stack(channels: int, layers: int) -> tuple[bytes, int]:
    """Residual layers of 3 taps, dilated by 1, 2, 4, ...; and how many earlier samples an output depends on."""
    nodes = [node("Conv", "audio first", "h0")]
    weights = {"first": normal(channels, 1, 1), "last": normal(1, channels, 1)}
    for n in range(layers):
        weights[f"w{n}"] = normal(channels, channels, 3, seed=n) / (3 * channels) ** 0.5
        nodes += [
            node("Conv", f"h{n} w{n}", f"c{n}", dilations=[2**n], pads=[2 ** (n + 1), 0]),
            node("Tanh", f"c{n}", f"t{n}"),
            node("Add", f"h{n} t{n}", f"h{n + 1}"),
        ]
    nodes.append(node("Conv", f"h{layers} last"))
    return model(nodes, {"audio": normal(1, 1, 1)}, weights, open_axes=[-1]), 2 * (2**layers - 1)


def small_pieces(channels: int, layers: int, rounds: int) -> None:
    data, history = causal_stack(channels, layers)
    stream = cf.stream(cf.load(data), {"audio": -1}, threads=THREADS)
    audio = normal(1, 1, 1000 * PIECE)
    window = {"audio": audio[..., -history - PIECE :].copy()}
    rerun, whole = on_onnxruntime(data, window, THREADS), on_onnxruntime(data, {"audio": audio}, THREADS)()
    check("the receptive field's result", rerun()[..., -PIECE:], whole[..., -PIECE:], 1e-5)
    pushes, reruns = [], []
    for _ in range(rounds):
        settle()
        results = []
        for piece in np.split(audio, 1000, -1):
            start = time.perf_counter()
            results.append(stream.push({"audio": piece})["y"])
            pushes.append(time.perf_counter() - start)
        check("the stream's result", np.concatenate([*results, stream.flush()["y"]], -1), whole, 1e-5)
        reruns.append(race({"ONNX Runtime": rerun}, 1)["ONNX Runtime"])
    mean, peer = statistics.mean(pushes), statistics.median(reruns)
    times = statistics.median(pushes), mean, np.percentile(pushes, 99), peer
    print_row(f"{layers} layers of {channels}", history + 1, *map(milliseconds, times), f"{peer / mean:.1f}x")


def an_hour() -> None:
    data, history = causal_stack(16, 8)
    stream = cf.stream(cf.load(data), {"audio": -1}, threads=THREADS)
    minute, random, memory, made = normal(1, 1, 60 * RATE), np.random.default_rng(0), [], 0
    start = time.perf_counter()
    for _ in range(60):
        for piece in np.split(minute, np.sort(random.integers(0, 59 * RATE, 500)), -1):
            last = stream.push({"audio": piece})["y"]
            made += last.size
        memory.append(resident.now() / 2**20)
    seconds = time.perf_counter() - start
    if made + stream.flush()["y"].size != 60 * minute.size:
        raise SystemExit("the hour's output has the wrong length")
    expected = on_onnxruntime(data, {"audio": minute[..., -RATE - history :].copy()}, THREADS)()
    check("the hour's last second", last[..., -RATE:], expected[..., -RATE:], 1e-5)
    print_row(*(f"{value:.1f}" for value in (memory[0], memory[-1], max(memory), seconds)))


def run(settings: Settings) -> None:
    first = ["First audio ms", "ONNX Runtime ms", "Sooner", "Least margin ms"]
    print_header("Piper as it speaks", ["Voice", *first, "All chunks ms", "run ms", "Cost"])
    for voice in filter(settings.wants, VOICES):
        piper(voice, settings.rounds)
    if settings.wants("causal stack"):
        pushes = ["push, median ms", "mean", "99th percentile"]
        print_header("A causal stack, 10 ms at a time", ["Stack", "Field", *pushes, "ONNX Runtime ms", "Cheaper"])
        for channels, layers in ((64, 10), (32, 10), (128, 8)):
            small_pieces(channels, layers, settings.rounds)
    if settings.wants("hour"):
        print_header("An hour through a stream", ["Resident MiB after a minute", "after an hour", "most", "Seconds"])
        an_hour()
