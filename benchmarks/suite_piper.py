"""The Piper voices on one sentence of 203 ids, with noise off."""

from engines import all_engines
from racing import Settings, milliseconds, print_header, print_row, race
from support.piper import VOICES, voice_feeds, voice_path


def run(settings: Settings) -> None:
    columns = [
        "Voice",
        "Threads",
        "convflow ms",
        "ONNX Runtime ms",
        "OpenVINO ms",
        "Over ONNX Runtime",
        "Over the faster",
    ]
    print_header("Piper", columns)
    for voice in filter(settings.wants, VOICES):
        for threads in settings.threads:
            engines = all_engines(voice_path(voice), voice_feeds(voice), threads)
            ours, *peers = race(engines, settings.rounds, tolerance=1e-3).values()
            ratios = (f"{peer / ours:.2f}x" for peer in (peers[0], min(peers)))
            print_row(voice, threads, *map(milliseconds, (ours, *peers)), *ratios)
