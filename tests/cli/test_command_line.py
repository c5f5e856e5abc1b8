"""The `convflow` command, run in this process unless the process itself is the subject."""

import json
import os
import shutil
import struct
import subprocess
import sys
import zlib
from xml.etree import ElementTree

import numpy as np
import pytest
import soundfile
from onnx import TensorProto, helper
from PIL import Image, ImageOps
from support import piper
from support.command import cli as cli
from support.models import assert_same, graph, model, node, normal, session
from support.systems import IS_UNDER_QEMU, posix_only

from convflow.cli.data.arrays import write_npy

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
PIXELS = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)


def save(data):
    with open("m.onnx", "wb") as file:
        file.write(data)
    return data


def save_identity(shape, kind=TensorProto.FLOAT):
    body = graph([node("Identity", "x")], [helper.make_tensor_value_info("x", kind, shape)])
    save(helper.make_model(body, opset_imports=[helper.make_opsetid("", 17)], ir_version=10).SerializeToString())


def save_network():
    nodes = [
        node("Conv", "x w b", "h", name="/front/Conv"),
        node("Relu", "h", "r", name="/front/Relu"),
        node("Mul", "r gain", name="/back/Mul"),
    ]
    constants = {"w": normal(4, 3, 5), "b": normal(4)}
    feeds = {"x": normal(1, 3, 20), "gain": np.float32(2)}
    np.save("x.npy", feeds["x"])
    data = save(model(nodes, feeds, constants, "y r", open_axes=[-1]))
    return session(data).run(None, {name: np.asarray(array) for name, array in feeds.items()})


def fed(cli, source, *more):
    said = cli("run m.onnx -o y.npy -i", source, *more).err
    return np.load("y.npy"), said


def test_arrays_and_literals_in_and_an_archive_out(cli):
    y, r = save_network()
    np.savez("both.npz", x=np.load("x.npy"), gain=np.float32(2))
    for inputs in ("-i x=x.npy -i gain=2", "-i both.npz", "-i x=both.npz --set gain=2.0", "-i x.npy -i gain=2"):
        cli(f"run m.onnx {inputs} -o out.npz")
        with np.load("out.npz") as results:
            assert list(results) == ["y", "r"]
            assert_same(results["y"], y)
            assert_same(results["r"], r)
    assert cli("run m.onnx -i both.npz --json").json["outputs"][0] == {
        "name": "y",
        "dtype": "float32",
        "shape": [1, 4, 16],
    }


def test_cutting_and_pinning(cli):
    save_network()
    np.save("h.npy", normal(2, 4, 3))
    cli("run m.onnx --inputs h --outputs y -i h=h.npy -i gain=3 -o y.npy")
    assert_same(np.load("y.npy"), np.maximum(normal(2, 4, 3), 0) * 3)
    cli("run m.onnx --set r=[1.5,2] --outputs y -i gain=2 -o y.npy")
    assert np.load("y.npy").tolist() == [3, 4]


@pytest.mark.parametrize(
    ("text", "kind", "shape", "expected"),
    [
        ("16000", TensorProto.INT64, [], 16000),
        ("7", TensorProto.INT32, [1], [7]),
        (".5,1", TensorProto.FLOAT, [2], [0.5, 1]),
        ("[1,2]", TensorProto.INT64, ["n", "t"], [[1, 2]]),
        ("[[1],[2]]", TensorProto.DOUBLE, ["n", 1], [[1], [2]]),
        ("True", TensorProto.BOOL, [], True),
        ("a=b, c", TensorProto.STRING, [1], ["a=b, c"]),
    ],
)
def test_literals(cli, text, kind, shape, expected):
    save_identity(shape, kind)
    assert fed(cli, f"x={text}")[0].tolist() == expected


def test_an_array_gains_a_batch_and_has_its_channels_moved(cli):
    save_identity(["n", 3, "h", "w"])
    np.save("x.npy", normal(5, 7, 3))
    y, said = fed(cli, "x.npy")
    assert_same(y, normal(5, 7, 3).transpose(2, 0, 1)[None])
    assert "[1, 3, 5, 7]" in said
    assert "no input is one of those" in cli("run m.onnx -i x.npy --scale 2", status=2).err


@pytest.mark.parametrize(
    ("name", "subtype", "error"),
    [
        ("a.wav", "PCM_U8", 1e-2),
        ("a.wav", "PCM_24", 1e-6),
        ("a.WAV", "FLOAT", 1e-7),
        ("a.flac", "PCM_16", 1e-4),
        ("a.ogg", "VORBIS", 0.1),
    ],
)
def test_stereo_audio_of_any_depth(cli, name, subtype, error):
    sound = np.sin(np.arange(800)[:, None] * [0.1, 0.2]) / 2
    soundfile.write(name, sound, 8000, subtype)
    save_identity(["n", 2, "t"])
    np.testing.assert_allclose(fed(cli, name)[0], sound.T[None], atol=error)


def test_audio_passes_through_unchanged_at_its_own_rate(cli):
    sound = (normal(300) * 5000).astype(np.int16)
    soundfile.write("a.wav", sound, 11025)
    for kind in (TensorProto.FLOAT, TensorProto.INT16):
        save_identity(["n", "t"], kind)
        cli("run m.onnx -i a.wav -o b.wav")
        back, rate = soundfile.read("b.wav", dtype="int16")
        assert (back.tolist(), rate, soundfile.info("b.wav").subtype) == (sound.tolist(), 11025, "PCM_16")


def test_clipping_is_reported(cli):
    save_identity([1, "t"])
    assert "1 samples lie outside" in cli("run m.onnx -i x=0.5,3,-1 -o b.wav --rate 8000 --bits 24").err
    np.testing.assert_allclose(soundfile.read("b.wav")[0], [0.5, 1, -1], atol=1e-6)


def test_audio_that_does_not_plainly_fit(cli):
    soundfile.write("a.wav", np.zeros((50, 2)), 8000, "PCM_24")
    save_identity(["n", "a", "b"])
    assert "--layout x=NCT or --layout x=NTC" in cli("run m.onnx -i a.wav", status=2).err
    assert fed(cli, "a.wav", "--layout", "x=NTC")[0].shape == (1, 50, 2)
    save_identity([1, 1, "t"])
    assert "mix channels" in cli("run m.onnx -i a.wav", status=2).err
    save_identity([1, 2, "t"], TensorProto.INT16)
    assert "does not rescale" in cli("run m.onnx -i a.wav", status=2).err


def test_a_rate_that_is_not_the_audios_is_refused(cli):
    soundfile.write("a.wav", np.zeros(50), 44100)
    soundfile.write("b.wav", np.zeros(50), 16000)
    for name in ("sr", "sample_rate:0", "serving_default_sampling_rate"):
        nodes = [node("Identity", "x"), node("Identity", name, "z")]
        save(model(nodes, {"x": normal(1, 50), name: np.int64(0)}, outputs="y z"))
        for command in ("run m.onnx -i x=a.wav -i", "run m.onnx --stream -i x=a.wav -i", "run m.onnx -i x=a.wav --set"):
            assert "16000 Hz and 44100 Hz" in cli(f"{command} {name}=16000", status=2).err
        assert "16000 Hz and 44100 Hz" in cli(f"batch m.onnx a.wav b.wav -o out -i {name}=16000", status=1).err
        assert os.path.exists("out/b.wav.npz") and not os.path.exists("out/a.wav.npz")
    save(model([node("Mul", "x rate")], {"x": normal(1, 50), "rate": normal(1, 1)}))
    cli("run m.onnx -i x=a.wav -i rate=1.5")
    save(model([node("Add", "x echo")], {"x": normal(1, 50), "echo": normal(1, 50)}))
    assert "16000 Hz and 44100 Hz" in cli("run m.onnx -i x=a.wav -i echo=b.wav", status=2).err


@pytest.mark.parametrize("shape", [["n", 3, "h", "w"], [1, "h", "w", 3], [3, 5, 7]])
def test_a_picture_passes_through_unchanged(cli, shape):
    Image.fromarray(PIXELS).convert("RGBA").save("a.png")
    save_identity(shape)
    assert "not rescaled" in cli("run m.onnx -i a.png -o b.png").err
    assert_same(np.asarray(Image.open("b.png")), PIXELS)


def test_pixels_are_scaled_only_on_request(cli):
    Image.fromarray(PIXELS).save("a.png")
    save_identity([1, 3, 5, 7])
    y, _ = fed(cli, "a.png", "--scale", "1/255", "--mean", "x=0.1,0.2,0.3", "--std", "0.5")
    assert_same(y, np.float32((PIXELS / 255 - [0.1, 0.2, 0.3]) / 0.5).transpose(2, 0, 1)[None])
    assert "--out-scale 255" in cli("run m.onnx -i a.png --scale 1/255 -o b.png", status=2).err
    assert "--out-scale 1" in cli("run m.onnx -i a.png --scale 2 -o b.png", status=2).err
    assert "were clipped" in cli("run m.onnx -i a.png --scale 2 --out-scale 1 -o b.png").err
    assert_same(np.asarray(Image.open("b.png")), np.uint8(np.minimum(PIXELS * 2.0, 255)))
    cli("run m.onnx -i a.png --scale 1/255 --out-scale 255 -o b.png")
    assert_same(np.asarray(Image.open("b.png")), PIXELS)


def test_a_photograph_is_turned_upright_and_deep_grey_is_kept(cli):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PIXELS).save("a.jpg", exif=exif)
    save_identity(["h", "w", 3], TensorProto.UINT8)
    assert_same(fed(cli, "a.jpg")[0], np.rot90(np.asarray(Image.open("a.jpg")), -1))
    Image.fromarray(np.uint16([[0, 60000], [300, 2]])).save("a.png")
    save_identity(["n", 1, "h", "w"])
    assert fed(cli, "a.png")[0].tolist() == [[[[0, 60000], [300, 2]]]]


@pytest.mark.parametrize(("name", "kind"), [("a.webp", "WEBP"), ("a.bmp", "BMP"), ("a.tif", "TIFF"), ("a", "PPM")])
def test_other_kinds_of_picture(cli, name, kind):
    Image.fromarray(PIXELS).save(name, kind, lossless=True)
    save_identity(["h", "w", 3], TensorProto.UINT8)
    assert_same(fed(cli, name)[0], PIXELS)


@pytest.mark.parametrize(("name", "mode"), [("a.png", "P"), ("a.gif", "P"), ("a.webp", "RGB"), ("a.png", "RGBA")])
def test_grey_fits_one_channel_however_it_is_stored(cli, name, mode):
    Image.fromarray(PIXELS[..., 0]).convert(mode).save(name, lossless=True)
    save_identity([1, 1, "h", "w"], TensorProto.UINT8)
    assert_same(fed(cli, name)[0][0, 0], PIXELS[..., 0])
    Image.fromarray(PIXELS).convert(mode).save(name, lossless=True)
    assert "mix channels" in cli(f"run m.onnx -i {name}", status=2).err


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_beside_a_tag_of_the_wrong_type(cli, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    save_identity(["h", "w", 3], TensorProto.UINT8)
    for name in ("a.tif", "a.jpg"):
        Image.fromarray(PIXELS).save(name, exif=exif)
        upright = np.asarray(ImageOps.exif_transpose(Image.open(name)))
        assert_same(fed(cli, name)[0], upright)
    tags = struct.pack("<HHHII HHI4sI", 2, 0x0112, 3, 1, orientation, 0x011A, 2, 3, b"72", 0)  # a resolution, as text
    Image.fromarray(PIXELS).save("a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    assert_same(fed(cli, "a.jpg")[0], upright)


def test_a_picture_that_cannot_be_read_whole_is_refused(cli, tmp_path):
    save_identity(["h", "w", 3])
    Image.fromarray(PIXELS).save("a.tif", save_all=True, append_images=[Image.fromarray(~PIXELS)])
    assert "holds 2 pictures" in cli("run m.onnx -i a.tif", status=2).err
    chunks = b"IHDR" + struct.pack(">IIBB3x", 1, 1, 16, 2), b"IDAT" + zlib.compress(bytes(range(7))), b"IEND"
    body = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    (tmp_path / "a.ppm").write_bytes(b"P6 1 1 65535 " + bytes(range(6)))
    for name in ("a.png", "a.ppm"):
        assert "16-bit colour" in cli(f"run m.onnx -i {name}", status=2).err


@pytest.mark.parametrize(
    ("shape", "expected"),
    [(["n", "f"], [[1.5, 2], [3, 4], [5, 6]]), (["n", 2, "t"], [[[1.5, 3, 5], [2, 4, 6]]])],
)
def test_a_spreadsheet(cli, tmp_path, shape, expected):
    (tmp_path / "a.csv").write_text("PK;a;b\r\nMo;1,5;2\r\nDi;3;4\r\nMi;5;6\r\n")
    save_identity(shape)
    y, said = fed(cli, "a.csv")
    assert y.tolist() == expected
    assert "left out column 'PK'" in said


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run none.onnx -o y.npz", "none.onnx does not exist"),
        ("inspect x.npy", "not an ONNX model"),
        ("run m.onnx -i x=none.npy -o y.npz", "does not exist"),
        ("run m.onnx -i x=x.npy -o y.npz", "missing input: 'gain'"),
        ("run m.onnx -i x=x.npy -i x=x.npy -o y.npz", "given twice"),
        ("run m.onnx -i x=x.npy -i gain=1 -i other=1 -o y.npz", "no input named 'other'"),
        ("run m.onnx -i x.npy -o y.npz", "write -i NAME="),
        ("run m.onnx -i x=1,2 -i gain=1 -o y.npz", "has the shape [2]"),
        ("run m.onnx -i x=x.npy -i gain=1e99 -o y.npz", "cannot hold"),
        ("run m.onnx -i x=. -i gain=1 -o y.npz", "cannot use .:"),
        *(
            (f"run m.onnx -i x=bad.{kind} -o y.npz", f"bad.{kind}")
            for kind in ["npy", "npz", "wav", "png", "csv", "xlsx", "bin"]
        ),
        ("run m.onnx -i x=x.npy -i gain=1 -o y.npy", "choose with --outputs"),
        ("run m.onnx -i x=x.npy -i gain=1 --outputs y -o y.wav", "--rate"),
        ("run m.onnx -i x=x.npy -i gain=1 -o nowhere/y.npz", "cannot write"),
        ("run m.onnx -o y.txt", "end its name in"),
        ("run m.onnx --set gain -o y.npz", "NAME=VALUE"),
        ("profile m.onnx --shape z=1", "must name an input"),
        ("draw m.onnx --scope nothing", "no scope"),
        ("bench m.onnx --peers nothing", "not an installed peer"),
    ],
)
def test_mistakes_get_status_2_and_leave_no_file(cli, tmp_path, line, message):
    save_network()
    for kind in ("npy", "npz", "wav", "png", "csv", "xlsx", "bin"):
        (tmp_path / f"bad.{kind}").write_bytes(b"not what it claims")
    before = set(tmp_path.iterdir())
    result = cli(line, status=2)
    assert message in result.err.splitlines()[-1]
    assert (result.out, set(tmp_path.iterdir())) == ("", before)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no device that is always full")
def test_a_full_disk_is_named():
    with open("/dev/full", "wb", buffering=0) as full, pytest.raises(OSError, match="No space left"):
        write_npy(full, normal(3))


def test_the_process_prints_one_line_and_no_traceback(tmp_path):
    command = [sys.executable, "-m", "convflow", "run", tmp_path / "none.onnx", "-o", tmp_path / "y.npz"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, len(ended.stderr.splitlines())) == (2, "", 1)


@posix_only
def test_progress_shows_on_a_terminal_only():
    script = "import time\nfrom convflow.cli.console import progress\nwith progress('compiling'): time.sleep(1)"
    command, (screen, terminal) = [sys.executable, "-c", script], os.openpty()
    subprocess.run(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}, check=True)
    os.write(terminal, b".")
    assert b"compiling" in os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""


def test_inspect(cli):
    save_network()
    report = cli("inspect m.onnx --shape x=1,3,104 --json").json
    assert report["inputs"][0] == {"name": "x", "dtype": "float32", "shape": [1, 3, "x2"]}
    assert (report["operators"], report["parameters"]) == ({"Conv": 1, "Relu": 1, "Mul": 1}, 64)
    assert (report["flops"], report["flops_exact"], report["unsupported"]) == (2 * 100 * 60, True, [])
    assert "Arithmetic: 1.92 kFLOP" in cli("inspect m.onnx -i x=x.npy").out


def save_branching():
    taken = graph([node("Neg", "x", "a", name='<b>"&\\N\x1b')], outputs="a")
    other = graph([node("Mystery", "x", "b", name="inner")], outputs="b")
    nodes = [node("If", "p", then_branch=taken, else_branch=other, name="gate"), node("Enigma", "x", "z", name="outer")]
    save(model(nodes, {"x": normal(2), "p": np.array(True)}, outputs="y z"))


def test_inspect_lists_all_that_is_unsupported(cli):
    save_branching()
    assert cli("inspect m.onnx --json").json["unsupported"] == [
        {"operator": "Enigma", "nodes": ["outer"]},
        {"operator": "Mystery", "nodes": ["inner"]},
    ]
    save(model([node("Relu", "x", novelty=1)], {"x": normal(2)}))
    assert "'novelty' is not supported" in cli("inspect m.onnx").out


@needs_graphviz
def test_draw_nests_regions_and_keeps_names_as_text(cli):
    save_branching()
    assert cli("draw m.onnx").out.strip() == "m.svg"
    texts = [element.text for element in ElementTree.parse("m.svg").iter("{http://www.w3.org/2000/svg}text")]
    assert {"gate", "then_branch", "else_branch", "Mystery", '<b>"&\\N\\x1b'} <= set(texts)
    boxes = cli("draw m.onnx --json").json["boxes"]
    assert {"in": ["gate", "else_branch"], "scope": "", "nodes": ["inner"]} in boxes


def test_draw_after_compiling_and_without_graphviz(cli, monkeypatch, tmp_path):
    save_network()
    report = cli("draw m.onnx --compiled --outputs r --json").json
    assert [box["nodes"] for box in report["boxes"]][:2] == [["x"], ["/front/Conv"]]
    assert [0, 1] in report["edges"]
    monkeypatch.setenv("PATH", "")
    assert "Graphviz is not installed" in cli("draw m.onnx --compiled -o g.svg").err
    assert "with Relu" in (tmp_path / "g.dot").read_text()


def test_piper_is_drawn_in_few_boxes(cli):
    path = piper.voice_path("medium")
    boxes = cli("draw --json", path).json["boxes"]
    assert 15 < len(boxes) <= 48
    assert {"enc_p", "dp", "flow", "dec"} <= {[*box["in"], box["scope"]][0] for box in boxes}
    assert sum(box["in"][:1] == ["dec"] for box in cli("draw --json --scope dec", path).json["boxes"]) > 10


def test_profile_and_its_trace(cli, tmp_path):
    save_network()
    report = cli("profile m.onnx -i x=x.npy --trace t.json --json").json
    conv = next(kernel for kernel in report["kernels"] if kernel["name"] == "/front/Conv")
    assert (conv["flops"], conv["native"]) == (2 * 16 * 60, True)
    assert sum(kernel["share"] for kernel in report["kernels"]) == pytest.approx(1)
    slices = [event for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert [event["name"] for event in slices] == [kernel["name"] for kernel in report["kernels"]]
    result = cli("profile m.onnx")
    assert "/front/Conv" in result.out
    assert "x: made up as float32 [1, 3, 256]" in result.err


@pytest.mark.skipif(IS_UNDER_QEMU, reason="ONNX Runtime crashes under qemu")
def test_bench_checks_answers(cli):
    save_network()
    ours, theirs = cli("bench m.onnx --seconds 0 --peers onnxruntime --json").json["engines"]
    assert (ours["name"], theirs["name"], theirs["agrees"]) == ("convflow", "onnxruntime", True)
    cut = cli("bench m.onnx --outputs h --seconds 0 --peers onnxruntime --json").json["engines"][1]
    assert cut["agrees"] is True
    assert "inner tensor" in cli("bench m.onnx --inputs h --shape h=1,4,2 --seconds 0 --peers onnxruntime").out
    # Here a sum of integers wraps around, and there it saturates.
    nodes = [node("ReduceSum", "large", "sum"), node("CastLike", "sum x", "real"), node("Add", "x real")]
    save(model(nodes, {"x": normal(9)}, {"large": np.full(8, 2**31 - 1, np.int32)}))
    result = cli("bench m.onnx --seconds 0 --peers onnxruntime")
    assert "DIFFER" in result.out
    assert "warning" in result.err


def test_cache_clears_only_its_own_files(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("CONVFLOW_CACHE_DIR", str(tmp_path))
    save_identity([1])
    (tmp_path / "diary.entry").write_text("mine")
    cli("run m.onnx -i x=1")
    held = cli("cache show --json").json
    assert held["entries"] > 0
    assert cli("cache clear --json").json == held
    assert ": 0 entries" in cli("cache").out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["diary.entry", "m.onnx"]
