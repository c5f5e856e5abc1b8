"""Runs cases in forks of a warm process, with capped memory and time, and says how each one ended."""

import faulthandler
import gc
import json
import os
import re
import resource
import signal
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple

CASES_PER_CHILD = 500
CPU_SECONDS, WALL_SECONDS = 5, 60
SPARE_BYTES = 3 << 30


class Outcome(NamedTuple):
    """Only a fault has `details`. Its `kind` says what happened and where, so that like faults go together."""

    kind: str
    details: str = ""


class WrongAnswerError(Exception):
    """Its arguments are the operators concerned, and the difference."""


def outcomes(attempt, seeds, deadline, cpu_seconds=CPU_SECONDS):
    """Each seed with its outcome. `attempt` takes a seed, and returns a word for how it went unless it fails."""
    gc.freeze()  # or each child would copy the whole heap, only to find that it is alive
    while seeds and time.monotonic() < deadline:
        reading, writing = os.pipe()
        with tempfile.TemporaryFile("w+", errors="replace") as last_words:
            if not (child := os.fork()):
                status = 1
                try:
                    os.close(reading)
                    _serve(attempt, seeds[:CASES_PER_CHILD], deadline, cpu_seconds, writing, last_words)
                    status = 0
                finally:
                    os._exit(status)
            os.close(writing)
            with open(reading) as lines:
                for line in lines:
                    yield seeds[0], Outcome(*json.loads(line))
                    seeds = seeds[1:]
            if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
                last_words.seek(0)
                yield seeds[0], _death(code, last_words.read())
                seeds = seeds[1:]


def _serve(attempt, seeds, deadline, cpu_seconds, pipe, last_words):
    os.dup2(last_words.fileno(), 2)
    faulthandler.enable(2, all_threads=False)
    for alarm in (signal.SIGPROF, signal.SIGALRM):
        signal.signal(alarm, signal.SIG_DFL)
        faulthandler.register(alarm, 2, all_threads=False, chain=True)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if (usage := Path("/proc/self/statm")).exists():  # only Linux enforces the limit
        cap = int(usage.read_text().split()[0]) * resource.getpagesize() + SPARE_BYTES
        hard = resource.getrlimit(resource.RLIMIT_AS)[1]
        resource.setrlimit(resource.RLIMIT_AS, (cap if hard == resource.RLIM_INFINITY else min(cap, hard), hard))
    with open(pipe, "w") as lines:
        for seed in seeds:
            if time.monotonic() > deadline:
                return
            last_words.seek(0)
            last_words.truncate()
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
            signal.alarm(WALL_SECONDS)
            try:
                outcome = Outcome(attempt(seed))
            except Exception as error:
                outcome = _failure(error)
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.alarm(0)
            print(json.dumps(outcome), file=lines, flush=True)


def _failure(error):
    if isinstance(error, WrongAnswerError):
        return Outcome(f"wrong answer of {error.args[0]}", error.args[1])
    frames = [(frame.filename, frame.name) for frame in traceback.extract_tb(error.__traceback__)]
    details = "".join(traceback.format_exception(error, limit=-12))[-4000:]
    return Outcome(f"{type(error).__name__} in {_place(frames[::-1])}", details)


def _death(code, last_words):
    cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
    frames = re.findall(r'File "(.*)", line \d+ in (.*)', last_words)
    return Outcome(
        f"{'hang' if cause in ('SIGPROF', 'SIGALRM') else cause} in {_place(frames)}", last_words[:3000] or cause
    )


def _place(frames):
    """The innermost function that is convflow's own."""
    own = (f"{file.rpartition('/src/convflow/')[2]}:{name}" for file, name in frames if "/src/convflow/" in file)
    return next(own, "the case itself")
