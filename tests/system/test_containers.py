"""A container's limits, from files laid out as the kernel's are, and from the kernel itself where it allows that."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image
from support.models import ints, model, node, normal
from support.piper import voice_feeds, voice_path
from support.systems import linux_only

import convflow as cf
from convflow import limits

pytestmark = linux_only
MB = 1 << 20


def container(folder, files):
    from convflow.system.linux import Linux

    for name, text in {"membership": "0::/service/job", **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return Linux(folder, folder / "membership")


def test_the_quota_of_a_group_above_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    files = {"service/cpu.max": "250000 100000", "service/job/cpu.max": "max 100000"}
    assert container(tmp_path, files).usable_cores() == 3


def limited(folder, limit, version=2):
    names = {
        1: ("memory/service/memory.limit_in_bytes", "memory/service/memory.usage_in_bytes", "total_"),
        2: ("service/memory.max", "service/memory.current", ""),
    }
    most, used, prefix = names[version]
    counts = f"anon {70 * MB}\n{prefix}active_file {10 * MB}\n{prefix}inactive_file {20 * MB}"
    return container(folder, {most: limit, used: 100 * MB, f"{os.path.dirname(most)}/memory.stat": counts})


@pytest.mark.parametrize("version", [1, 2])
def test_cached_files_do_not_count_against_the_limit(tmp_path, version):
    assert limited(tmp_path, 256 * MB, version).spare_bytes() == 186 * MB


@pytest.mark.parametrize("limit", ["max", 2**63 - 4096])
def test_no_limit(tmp_path, limit):
    assert limited(tmp_path, limit).spare_bytes() is None


def test_a_run_beyond_the_limit_is_refused_and_the_program_still_works(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "host", limited(tmp_path, 256 * MB))
    feeds = {"x": normal(1), "shape": ints(3)}
    program = cf.compile(cf.load(model([node("Expand", "x shape")], feeds)))
    with pytest.raises(cf.LimitError, match=r"needs 400,000,000 bytes.*container's memory limit"):
        program.run(feeds | {"shape": ints(100_000_000)})
    assert program.run(feeds)["y"].shape == (3,)


def test_a_model_beyond_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "host", limited(tmp_path, 110 * MB))
    with pytest.raises(cf.LimitError, match="container's memory limit"):
        cf.load(model([node("Add", "x w")], {"x": normal(1)}, {"w": np.zeros(2 * MB, np.float32)}))


def test_compiling_stops_when_the_limit_is_all_but_reached(tmp_path, monkeypatch):
    graph = cf.load(model([node("Softplus", "x")], {"x": normal(41)}))
    monkeypatch.setattr(limits, "host", limited(tmp_path, 80 * MB))
    with pytest.raises(cf.LimitError, match=r"compile.*container's memory limit"):
        cf.compile(graph)


def test_an_input_is_not_copied_beyond_the_limit(tmp_path, monkeypatch):
    program = cf.compile(cf.load(model([node("Neg", "x")], {"x": normal(1)}, open_axes=[0])))
    monkeypatch.setattr(limits, "host", limited(tmp_path, 256 * MB))
    for dtype in ("float32", "int8"):
        with pytest.raises(cf.LimitError, match=r"input.*container's memory limit"):
            program.run({"x": np.broadcast_to(np.zeros((), dtype), 100 * MB)})


@pytest.fixture
def within():
    """Runs Python in a new group below this process's own."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    version, limit = ("memory", "memory.limit_in_bytes") if "memory" in groups else ("", "memory.max")
    folder = Path(f"/sys/fs/cgroup/{version}{groups[version]}/convflow-test-{os.getpid()}")
    try:
        folder.mkdir()
    except OSError as error:
        pytest.skip(f"it needs to make a cgroup ({error.strerror})")

    def run(megabytes, *arguments):
        (folder / limit).write_text(str(megabytes * MB))
        joining = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', folder / "cgroup.procs"]
        return subprocess.run([*joining, sys.executable, *arguments], capture_output=True, text=True)

    try:
        if not (folder / limit).exists():
            pytest.skip("it needs the memory controller in a new cgroup")
        yield run
    finally:
        folder.rmdir()


def outcome(done):
    """Of the command line."""
    return "refused" if done.returncode == 2 and "container's memory limit" in done.stderr else done.returncode


@pytest.mark.slow
def test_no_limit_kills_a_first_start(within, tmp_path, monkeypatch):
    np.savez(tmp_path / "feeds.npz", **voice_feeds("medium"))
    command = ["-m", "convflow", "run", voice_path("medium"), "-i", tmp_path / "feeds.npz", "-o", tmp_path / "y.npy"]
    found = set()
    for megabytes in (60, 120, *range(230, 340, 10), 500):
        monkeypatch.setenv("CONVFLOW_CACHE_DIR", str(tmp_path / str(megabytes)))
        found.add(outcome(within(megabytes, *command)))
    assert found == {"refused", 0}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.wav", "x.png"])
def test_no_limit_kills_a_large_run(within, tmp_path, monkeypatch, name):
    """One kernel makes both results, so neither has been used when the other is allocated."""
    monkeypatch.chdir(tmp_path)
    x, shape = np.zeros((1, 1, 24 * MB), np.float32), (1, 1, 4)
    if name == "x.png":
        Image.new("RGB", (4096, 2048)).save(name)
        shape = (1, 3, 4, 4)
    elif name == "x.wav":
        soundfile.write(name, x.ravel(), 16000)
    else:
        np.save(name, x) if name == "x.npy" else np.savez_compressed(name, x=x)
    nodes = [node("Exp", "x", "a"), node("Neg", "a", "b")]
    Path("m.onnx").write_bytes(model(nodes, {"x": normal(*shape)}, outputs="a b", open_axes=range(2, len(shape))))
    command = ["-m", "convflow", "run", "m.onnx", "-i", name, "-o", "y.npz"]
    assert {outcome(within(megabytes, *command)) for megabytes in (900, *range(90, 500, 30))} == {"refused", 0}
