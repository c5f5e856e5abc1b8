"""The first use of a model, and the starts after it: here, as another user, and on another CPU."""

import io
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import textwrap
import weakref
from pathlib import Path

import numpy as np
import pytest
from support.models import assert_same, model, node, normal
from support.systems import IS_POSIX

import convflow as cf
from convflow import progress
from convflow.api.files import loading, model_files
from convflow.api.graph.graph import model_of
from convflow.backends import compiling
from convflow.backends.llvm import codegen
from convflow.system import host

X = normal(1, 24, 50)
RUN = """
    import sys, zlib, numpy as np, convflow as cf
    {before}
    y = cf.compile(cf.load(sys.argv[1])).run({{"x": np.ones((1, 24, 50), "f")}})["y"]
    print(zlib.crc32(y), cf.compilations(), "convflow.compiler" in sys.modules, "llvmlite" in sys.modules)
"""
as_root = pytest.mark.skipif(not IS_POSIX or os.geteuid() != 0, reason="only root can become another user")


def layer(seed=0):
    nodes = [node("Conv", "x w", "h", pads=[1, 1]), node("Tanh", "h")]
    return model(nodes, {"x": X}, {"w": normal(24, 24, 3, seed=seed) / 8}, open_axes=[-1])


def started(script, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, input="")
    assert done.returncode == 0, done.stderr
    return done.stdout.split(), done.stderr


@pytest.fixture
def folder(monkeypatch):
    """One that every user can reach, with a model in it."""
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    (folder / "model.onnx").write_bytes(layer())
    (folder / "model.onnx").chmod(0o644)
    monkeypatch.setenv("CONVFLOW_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setattr(compiling, "_known", type(compiling._known)(4096))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


def run_model(folder, before=""):
    return started(RUN.format(before=before), folder / "model.onnx")


def test_another_model_finds_its_kernels_on_disk(folder):
    (first, count, *_), _ = run_model(folder)
    (folder / "model.onnx").write_bytes(layer(seed=1))
    (second, *rest), _ = run_model(folder)
    assert int(count) > 0 and second != first and rest == ["0", "True", "False"]


def test_a_cpu_with_another_l2_uses_the_same_programs(folder, monkeypatch):
    (answer, *_), _ = run_model(folder)
    before = "from convflow.backends.llvm import target as t; c = t._host_core(); "
    before += "t._host_core = lambda: c._replace(l2_bytes=7 << 20)"
    assert run_model(folder, before)[0] == [answer, "0", "False", "False"]
    monkeypatch.setenv("CONVFLOW_L2_BYTES", str(7 << 20))
    assert run_model(folder)[0][2] == "True"


# Python and convflow themselves may lie where that user cannot read, so they are read first.
NOBODY = "import os; from convflow.runtime import cache; cache.key_of(); os.setuid(65534)"


@as_root
def test_root_s_cache_serves_another_user_who_cannot_write_it(folder):
    (answer, *_), _ = run_model(folder)
    assert run_model(folder, NOBODY) == ([answer, "0", "False", "False"], "")


@as_root
@pytest.mark.parametrize(("hidden", "mode"), [("model.onnx", 0o600), (".", 0o700)])
def test_root_shares_no_weights_that_others_cannot_read_anyway(folder, hidden, mode):
    (folder / hidden).chmod(mode)
    cf.compile(cf.load(folder / "model.onnx"))
    cf.compile(cf.load(layer(seed=2)))
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.glob("cache/*.entry")} == {0o600}


@as_root
def test_an_entry_of_a_third_user_is_refused_with_a_warning(folder):
    run_model(folder)
    for path in folder.glob("cache/*"):
        os.chown(path, 12345, -1)
    (_, count, *_), warnings = run_model(folder)
    assert int(count) > 0 and warnings.count("UserWarning") == 1 and "written by another user" in warnings


def test_traced_functions_and_built_graphs_start_warm(folder):
    script = """
        import sys, numpy as np, convflow as cf
        from convflow.compiler import pipeline
        compiled, compile_region = [], pipeline.compile_region
        pipeline.compile_region = lambda *arguments: compiled.append(1) or compile_region(*arguments)
        factor = np.full(100, float(sys.argv[1]), "f")
        with cf.Graph() as graph:
            total = cf.Variable(np.float32(sys.argv[2]))
            y = total.assign_add(cf.sum(cf.placeholder("float32", ["n"], name="x") * factor))
        x = np.ones(100, "f")
        print(cf.jit(lambda x: cf.max(x * factor))(x), cf.compile(graph, [y]).run({"x": x})[y.name], len(compiled))
    """
    assert started(script, 2, 0)[0] == ["2.0", "200.0", "2"]
    assert started(script, 2, 0)[0] == ["2.0", "200.0", "0"]
    assert started(script, 2, 7)[0][:2] == ["2.0", "207.0"]
    assert started(script, 3, 0)[0] == ["3.0", "300.0", "2"]


@pytest.fixture
def helpers(folder, monkeypatch):
    """Even a small program starts them, and leaves all of its work to them."""
    found, start, finish = [], codegen.Helper.__init__, compiling.CodeQueue.finish

    def after_helpers(queue):
        while queue._waiting and any(thread.is_alive() for _, thread in queue._helpers):
            queue._helpers[0][1].join(0.01)
        return finish(queue)

    monkeypatch.setattr(compiling, "_TEXT_PER_HELPER", 1)
    monkeypatch.setattr(compiling, "_MOST_HELPERS", 1)
    monkeypatch.setattr(host, "usable_cores", lambda: 2)
    monkeypatch.setattr(codegen.Helper, "__init__", lambda self: found.append(self) or start(self))
    monkeypatch.setattr(compiling.CodeQueue, "finish", after_helpers)
    return found


def assert_layer_works():
    w, padded = normal(24, 24, 3) / 8, np.pad(X[0], [(0, 0), (1, 1)])
    expected = np.tanh(sum(w[..., tap] @ padded[:, tap : tap + 50] for tap in range(3)))[None]
    np.testing.assert_allclose(cf.compile(cf.load(layer())).run({"x": X})["y"], expected, atol=1e-5)


def test_a_helper_compiles_and_is_gone_afterwards(helpers, monkeypatch):
    monkeypatch.setattr(codegen, "machine_code", lambda *_: pytest.fail("it compiled here"))
    assert_layer_works()
    assert [helper._process.poll() is not None for helper in helpers] == [True]


def test_a_helper_that_was_started_ahead_is_used_or_ended(helpers, monkeypatch):
    monkeypatch.setattr(compiling, "_TEXT_PER_HELPER", 1 << 40)
    monkeypatch.setattr(compiling, "_LEAST_NODES_AHEAD", 0)
    monkeypatch.setattr(codegen, "machine_code", lambda *_: pytest.fail("it compiled here"))
    assert_layer_works()
    cf.compile(cf.load(layer()), outputs="y")  # all of whose kernels are known
    assert [helper._process.poll() is not None for helper in helpers] == [True, True]


def test_the_work_of_a_helper_that_dies_is_done_here(helpers, monkeypatch):
    ask = codegen.Helper.machine_code
    monkeypatch.setattr(codegen.Helper, "machine_code", lambda self, *job: self.stop() or ask(self, *job))
    assert_layer_works()
    assert len(helpers) == 1


def test_a_frozen_application_is_not_started_again(helpers, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert_layer_works()
    assert not helpers


def test_each_stage_is_timed(folder, monkeypatch, capsys):
    monkeypatch.setenv("CONVFLOW_DEBUG", "time")
    cf.compile(cf.load(layer()))
    stages = [line.split(": ")[1] for line in capsys.readouterr().err.splitlines()]
    assert stages[0] == "reading the model" and "generating machine code" in stages and len(stages) == 7


@pytest.mark.parametrize(("is_terminal", "quiet_seconds"), [(True, 0), (False, 0), (True, 1000)])
def test_a_long_compile_shows_progress_on_a_terminal(folder, monkeypatch, is_terminal, quiet_seconds):
    class Screen(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet_seconds)
    monkeypatch.setattr(sys, "stderr", screen := Screen())
    cf.compile(cf.load(layer()))
    if is_terminal and not quiet_seconds:
        assert "convflow is compiling: generating machine code" in screen.getvalue()
        assert "\n" not in screen.getvalue() and not screen.getvalue().split("\r")[-2].strip()
    else:
        assert not screen.getvalue()


def test_weights_are_the_same_from_a_cache_that_cannot_be_written(folder, monkeypatch):
    x, w = normal(3, 700), normal(700, 900)
    data = model([node("MatMul", "x w")], {"x": x}, {"w": w})
    mapped = cf.compile(cf.load(data)).run({"x": x})["y"]
    monkeypatch.setenv("CONVFLOW_CACHE_DIR", str(folder / "model.onnx" / "cache"))
    assert_same(cf.compile(cf.load(data)).run({"x": x})["y"], mapped)
    np.testing.assert_allclose(mapped, x @ w, atol=1e-3)


def test_a_large_model_s_own_weights_go_once_it_is_compiled(folder, monkeypatch):
    monkeypatch.setattr(loading, "_KEPT_BYTES", 0)
    monkeypatch.setattr(model_files, "_HELD_BYTES", 0)
    graph = cf.load(folder / "model.onnx")
    parsed = weakref.ref(model_of(graph).source)
    program = cf.compile(graph)
    y = program.run({"x": X})["y"]
    assert parsed() is None
    (folder / "model.onnx").unlink()
    assert_same(np.concatenate([piece["y"] for piece in program.chunks({"x": X})], -1), y, 1e-5)
    assert_same(np.tanh(cf.compile(graph, ["h"]).run({"x": X})["h"]), y, 1e-5)
    with pytest.raises(cf.InputError, match="'h' is not an input"):
        program.run({"x": X, "h": y})
    assert_same(graph.weights["w"], normal(24, 24, 3) / 8)
