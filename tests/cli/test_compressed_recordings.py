"""MP3, M4A and Opus are read whole, or refused. FFmpeg writes the files, and gives the expected samples."""

import sys
from contextlib import ExitStack
from pathlib import Path

import av
import numpy as np
import pytest
from support.models import assert_close
from support.recordings import record, tones

import convflow as cf
from convflow.cli.data.audio import AudioFile, read_to_end
from convflow.cli.reading import kind_of

# Silence takes few bits, so a length that is guessed from the first frames is wrong.
SOUND = np.concatenate(
    [tones(48000, 24000) + np.random.default_rng(0).normal(0, 0.1, (24000, 2)), np.zeros((24000, 2))]
)
UNCOUNTED = {"write_xing": "0", "id3v2_version": "0"}
FILES = [
    ("a.mp3", "mp3", {}),
    ("a.m4a", "aac", {}),
    ("a.m4a", "aac", {"movflags": "faststart"}),
    ("a.m4a", "alac", {}),
    ("a.opus", "libopus", {}),
]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(data):
    Path("unnamed").write_bytes(data)
    assert kind_of(Path("unnamed")) == "audio"
    with ExitStack() as opened:
        return read_to_end(AudioFile(Path("unnamed"), None, opened).read)


def packet_starts(name):
    with av.open(name) as file:
        return [packet.pos for packet in file.demux() if packet.size]


@pytest.mark.parametrize(("name", "codec", "options"), FILES)
def test_a_whole_file_is_read(name, codec, options):
    samples = read(record(name, codec, SOUND, 48000, options))
    assert len(SOUND) <= len(samples) < len(SOUND) + 1024 * (codec == "aac") + 1
    if codec == "alac":
        assert_close(samples, SOUND, 1e-5)
        return
    with av.open(name) as file:
        expected = np.concatenate([frame.to_ndarray().T for frame in file.decode()])
    assert_close(samples, expected, 2e-2 if codec == "libopus" else 1e-4)


@pytest.mark.parametrize(("name", "codec", "options"), FILES)
def test_a_cut_or_damaged_file_is_refused(name, codec, options):
    data = record(name, codec, SOUND, 48000, options)
    between = packet_starts(name)[5] or len(data) // 2
    for spoilt in (data[:between], data[:-1], data[:40], data[:between] + bytes(900) + data[between + 900 :]):
        with pytest.raises(cf.InputError, match=r"cut short|damaged"):
            read(spoilt)


@pytest.mark.parametrize(("rate", "channels"), [(48000, 2), (22050, 1), (8000, 2)])
def test_an_mp3_file_that_states_no_length(rate, channels):
    low, high = (record(f"{bits}.mp3", "mp3", SOUND[:, :channels], rate, UNCOUNTED, bits) for bits in (32000, 64000))
    Path("varying.mp3").write_bytes(high + low)
    with av.open("varying.mp3") as file:
        expected = np.concatenate([frame.to_ndarray().T for frame in file.decode()])
    assert_close(read(high + low), expected[529:], 1e-4)  # without the decoder's own delay
    with pytest.raises(cf.InputError, match="cut short"):
        read(low[:-5])


def test_tags_and_joined_files():
    mp3, m4a = record("a.mp3", "mp3", SOUND, 48000), record("a.m4a", "aac", SOUND, 48000)
    tagged = mp3 + b"APETAGEX" + bytes(4) + bytes([32, 0, 0, 0]) + bytes(48) + b"TAG".ljust(128, b"x")
    np.testing.assert_array_equal(read(tagged + mp3 + bytes(100)), np.concatenate([read(mp3)] * 2))
    with pytest.raises(cf.InputError, match="joins several"):
        read(m4a + m4a)


def test_an_m4a_file_whose_last_box_states_no_size():
    data = record("a.m4a", "aac", SOUND, 48000, {"movflags": "faststart"})
    at = data.index(b"mdat")
    open_ended = data[: at - 4] + bytes(4) + data[at:]
    np.testing.assert_array_equal(read(open_ended), read(data))
    with pytest.raises(cf.InputError, match="cut short"):
        read(open_ended[: packet_starts("a.m4a")[20]])


def test_m4a_names_its_extra(monkeypatch):
    data = record("a.m4a", "aac", SOUND, 48000)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(cf.InputError, match=r"convflow\[m4a\]"):
        read(data)


FRAGMENTED = {"movflags": "frag_keyframe+empty_moov", "frag_duration": "200000"}


def changed(data, name, offset, new):
    """At an offset from the name of the last box of that name."""
    at = data.rindex(name) + offset
    return data[:at] + new + data[at + len(new) :]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("codec", ["aac", "alac"])
@pytest.mark.parametrize(
    ("options", "name", "offset", "new"),
    [
        ({}, b"mvhd", 4, b"\1"),
        ({}, b"mdhd", 0, b"x"),
        ({}, b"elst", 12, (200).to_bytes(4)),
        *((FRAGMENTED, name, 0, b"x") for name in (b"moof", b"traf", b"tfhd", b"trun")),
        (FRAGMENTED, b"tfhd", 8, b"\7"),
        (FRAGMENTED, b"mfhd", -4, b"\7"),
    ],
)
def test_a_damaged_index_does_not_shorten_the_recording(codec, options, name, offset, new):
    data = record("a.m4a", codec, SOUND, 48000, options)
    assert len(read(data)) >= len(SOUND)
    with pytest.raises(cf.InputError, match="damaged"):
        read(changed(data, name, offset, new))


def test_a_trimmed_file_is_read_as_it_plays_with_a_warning():
    data = record("a.m4a", "alac", SOUND, 48000)
    scale = int.from_bytes(data[data.rindex(b"mvhd") + 16 :][:4])
    quarter = (scale // 4).to_bytes(4)
    with pytest.warns(UserWarning, match="trimmed to 0.2. of the 1.0. seconds"):
        samples = read(changed(changed(data, b"elst", 12, quarter), b"tkhd", 24, quarter))
    assert_close(samples[:12000], SOUND[:12000], 1e-5)
