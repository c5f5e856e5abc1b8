"""A recording is read whole or refused."""

import io
import re
import signal
import struct
from contextlib import ExitStack

import numpy as np
import pytest
import soundfile

import convflow as cf
from convflow.cli.data.audio import AudioFile, AudioPipe, read_to_end
from convflow.cli.data.flac import flac_part
from convflow.limits import without_collecting


def read_audio(path, dtype):
    with ExitStack() as opened:
        return read_to_end(AudioFile(path, dtype, opened).read)


SOUND = np.random.default_rng(0).uniform(-0.5, 0.5, (40001, 2))
TAGS = b"LIST\x0e\0\0\0INFOISFT\2\0\0\0a\0"
ID3V1 = b"TAG" + b"A title".ljust(124, b"\0") + b"\xff"
PLAIN = [
    *(("WAV", subtype, "FILE") for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")),
    *(("WAVEX", subtype, "FILE") for subtype in ("PCM_24", "FLOAT")),
    ("WAV", "PCM_24", "BIG"),
    ("RF64", "PCM_16", "FILE"),
]
PACKED = [("FLAC", "PCM_16"), ("OGG", "VORBIS"), ("OGG", "OPUS"), ("WAV", "ULAW"), ("WAV", "IMA_ADPCM")]

pytestmark = pytest.mark.filterwarnings("ignore:.*all are read")


def encoded(kind="WAV", subtype=None, endian="FILE", sound=SOUND, rate=16000):
    soundfile.write(file := io.BytesIO(), sound, rate, subtype, endian, kind)
    return file.getvalue()


def decoded(data):
    return soundfile.read(io.BytesIO(data), soundfile.info(io.BytesIO(data)).frames, always_2d=True)[0]


def declaring(data, size, is_closed=True):
    """A WAV file with another size in its header."""
    if data.startswith(b"RF64"):
        return data[:28] + struct.pack("<Q", size) + data[36:]
    at, form = data.index(b"data") + 4, ">I" if data.startswith(b"RIFX") else "<I"
    total = data[4:8] if is_closed else struct.pack(form, min(size + at - 4, 2**32 - 1))
    return data[:4] + total + data[8:at] + struct.pack(form, size) + data[at + 4 :]


def uncounted(flac):
    return flac[:21] + bytes([flac[21] & 0xF0]) + bytes(20) + flac[42:]


@pytest.fixture
def read(tmp_path):
    def read(data, dtype=None):
        (tmp_path / "a.wav").write_bytes(data)
        return read_audio(tmp_path / "a.wav", dtype)

    return read


def piped(data):
    pipe = AudioPipe.open(io.BytesIO(data), "the pipe", None, 1, 16)
    blocks = [pipe.read(1000)]
    while len(blocks[-1]):
        blocks.append(pipe.read(1000))
    return np.concatenate(blocks)


@pytest.mark.parametrize("form", PLAIN)
def test_a_wav_file_that_was_never_closed(read, form):
    whole = encoded(*form)
    expected = decoded(whole)
    for size in (0, 2400, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF):
        for data in (whole, declaring(whole, size), declaring(whole, size, is_closed=False)):
            np.testing.assert_array_equal(read(data), expected)
            np.testing.assert_array_equal(piped(data), expected)
        np.testing.assert_array_equal(read(declaring(whole, size) + TAGS * (form[2] != "BIG")), expected)


def test_an_unclosed_file_may_be_silent_hold_integers_and_stop_inside_a_frame(read):
    assert read(declaring(encoded(sound=np.zeros(9000)), 200)).shape == (9000, 1)
    steps = np.int16(SOUND * 30000)
    np.testing.assert_array_equal(read(declaring(encoded(sound=steps), 0)[:-1], np.dtype("int16")), steps[:-1])


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16"])
@pytest.mark.parametrize("tail", [TAGS, TAGS[:-5], b"abcd\1\0\0\0x\0" + bytes(99), ID3V1, bytes(300), b"\r\n"])
def test_what_follows_the_samples_is_not_sound(read, subtype, tail):
    whole = encoded(subtype=subtype, sound=SOUND[:, 0])
    np.testing.assert_array_equal(read(whole + tail), decoded(whole))
    np.testing.assert_array_equal(piped(whole + tail), decoded(whole))


def test_a_wrong_total_size_loses_nothing(read):
    whole = encoded()
    for total in (0, 8, 36, 2036):
        np.testing.assert_array_equal(read(whole[:4] + struct.pack("<I", total) + whole[8:]), decoded(whole))


@pytest.mark.parametrize("size", [4000, 0xFFFFFFFF])
def test_a_wav_file_of_more_than_4_gib(tmp_path, monkeypatch, size):
    monkeypatch.setattr("convflow.cli.data.audio_containers.find", lambda file, *_: file.seek(0, 2))  # for speed
    with (tmp_path / "a.wav").open("wb") as file:  # sparse
        file.write(declaring(encoded(), size, is_closed=False))
        file.seek(44 + 2**32 + 4000)
        file.write(TAGS)
    with ExitStack() as opened:
        audio = AudioFile(tmp_path / "a.wav", None, opened)
        assert audio.frames == 2**30 + 1000
        np.testing.assert_array_equal(audio.read(500), decoded(encoded())[:500])


@pytest.mark.parametrize("form", [("WAV", "PCM_16"), ("RF64", "PCM_16"), *PACKED])
def test_joined_files_are_one_recording(read, form):
    first, second = encoded(*form, sound=SOUND[:9000]), encoded(*form, sound=SOUND[9000:14000])
    np.testing.assert_array_equal(read(first + second + first), np.vstack([*map(decoded, (first, second, first))]))
    np.testing.assert_array_equal(read(first + ID3V1), decoded(first))
    with pytest.raises(cf.InputError, match="different rates"):
        read(first + encoded(*form, sound=SOUND[:900], rate=8000))
    with pytest.raises(cf.InputError, match="cut short"):
        read(first + second[:-200])


@pytest.mark.parametrize("form", [*PLAIN, *PACKED])
def test_a_file_that_is_cut_short_is_refused(read, form):
    whole = encoded(*form)
    marker = {"OGG": b"OggS", "FLAC": b"\xff\xf8\xc5"}.get(form[0], b"data")
    for end in (20, len(whole) // 2, len(whole) - 3, whole.rindex(marker)):
        with pytest.raises(cf.InputError, match=r"a\.wav.*cut short"):
            read(whole[:end])
        if form in PLAIN:
            with pytest.raises(cf.InputError, match="cut short"):
                piped(whole[:end])


def test_the_start_of_a_very_large_file_is_refused(read):
    with pytest.raises(cf.InputError, match="cut short"):
        read(declaring(encoded(), 3_000_000_000, is_closed=False))


@pytest.mark.parametrize("kind", ["OGG", "FLAC"])
def test_damage_in_the_middle_is_refused(read, kind):
    whole = encoded(kind)
    middle = len(whole) // 2
    damaged = [whole[:middle] + bytes(50) + whole[middle + 50 :]]
    if kind == "OGG":  # a page is missing
        damaged.append(whole[: whole.rindex(b"OggS", 0, middle)] + whole[whole.index(b"OggS", middle) :])
    for data in damaged + [uncounted(damaged[0])] * (kind == "FLAC"):
        with pytest.raises(cf.InputError, match=r"damaged|cut short"):
            read(data)


def test_files_in_which_one_cannot_seek(read):
    flac, gsm = encoded("FLAC"), encoded("WAV", "GSM610", sound=SOUND[:32000, 0])
    np.testing.assert_array_equal(read(uncounted(flac)), decoded(flac))
    np.testing.assert_array_equal(read(gsm), decoded(gsm))
    with pytest.raises(cf.InputError, match="compressed samples"):
        read(declaring(gsm, 0))


def test_what_cannot_be_shown_to_be_whole_is_refused(read):
    with pytest.raises(cf.InputError, match="but AIFF"):
        read(encoded("AIFF")[:5000])
    with pytest.raises(cf.InputError, match="more than one WAV"):
        piped(encoded() * 2)


@pytest.mark.parametrize("kind", ["WAV", "FLAC"])
def test_an_interrupt_is_never_swallowed(tmp_path, kind):
    (path := tmp_path / "a").write_bytes(encoded(kind, sound=np.tile(SOUND, (10, 1))))
    read_audio(path, None)
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(20):
            # Python would ignore an interrupt in Hypothesis's callback for the collector.
            with without_collecting(), pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.002)
                for _ in range(500):
                    assert len(read_audio(path, None)) == 10 * len(SOUND)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def recounted(flac, count):
    return flac[:22] + count.to_bytes(4) + flac[26:]


@pytest.mark.parametrize("frames", [100, 4096, 4097, 4096 + 192, 4096 + 576, 600_000])
@pytest.mark.parametrize("rate", [16000, 12345, 50_000, 96_010])
def test_a_flac_file_that_counts_too_few_samples_is_read_whole(read, frames, rate):
    sound = np.random.default_rng(0).integers(-9000, 9000, (frames, 1), np.int16)
    soundfile.write(file := io.BytesIO(), sound, rate, format="FLAC")
    for count in (1, frames // 2, frames - 1):
        with pytest.warns(UserWarning, match="more samples than its header"):
            np.testing.assert_array_equal(read(recounted(file.getvalue(), count) + b"TAG" + bytes(125)), sound / 32768)


@pytest.mark.filterwarnings("error")
def test_a_flac_excerpt_keeps_the_numbers_of_its_frames():
    soundfile.write(file := io.BytesIO(), sound := np.arange(4096 * 4, dtype=np.int16), 16000, format="FLAC")
    flac = file.getvalue()
    starts = [found.start() for found in re.finditer(b"\xff\xf8\xc5", flac)]
    excerpt = recounted(flac[: starts[0]] + flac[starts[1] :], 4096 * 3)
    assert (
        flac_part(io.BytesIO(excerpt), 0) == (b"", 0, len(excerpt), len(excerpt)) and len(starts) == len(sound) // 4096
    )
