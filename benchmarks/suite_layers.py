"""A sweep of single layers against ONNX Runtime, OpenVINO and PyTorch."""

import statistics

from layers import LAYER_COLUMN, SPEECH_LAYERS, Layer
from racing import Settings, milliseconds, print_header, print_row, race

SWEEP = [
    *SPEECH_LAYERS,
    Layer(37, 53, 5, 1, 1, [8000]),
    Layer(3, 5, 9, 1, 1, [100000]),
    Layer(64, 1, 7, 1, 1, [50000]),
    Layer(1, 1, 255, 1, 1, [100000]),
    Layer(1, 514, 512, 128, 1, [160000]),
    Layer(256, 256, 31, 1, 1, [4000], groups=256),
    Layer(128, 128, 9, 1, 1, [4000], groups=4),
    Layer(64, 128, 16, 8, 1, [32000]),
    Layer(64, 64, 3, 1, 512, [16000]),
    Layer(192, 192, 1, 1, 1, [2000]),
    Layer(128, 128, 3, 1, 1, [4]),
    Layer(32, 32, 3, 1, 1, [20], batch=256),
    Layer(16, 16, 3, 1, 1, [1000000]),
    Layer(256, 128, 16, 8, 1, [500], transposed=True),
    Layer(514, 1, 512, 128, 1, [1000], transposed=True),
    Layer(3, 64, 7, 2, 1, [224, 224]),
    Layer(64, 64, 3, 1, 1, [56, 56]),
    Layer(256, 256, 3, 1, 1, [14, 14]),
    Layer(256, 64, 1, 1, 1, [56, 56]),
    Layer(96, 96, 3, 1, 1, [112, 112], groups=96),
    Layer(64, 32, 4, 2, 1, [64, 64], transposed=True),
    Layer(32, 32, 3, 1, 1, [16, 32, 32]),
]


def run(settings: Settings) -> None:
    for threads in settings.threads:
        columns = [LAYER_COLUMN, "convflow ms", "ONNX Runtime ms", "OpenVINO ms", "PyTorch ms", "Over the fastest"]
        print_header(f"Single layers, {threads} thread{'s' * (threads > 1)}", columns)
        ratios = []
        for layer in SWEEP:
            if settings.wants(str(layer)):
                ours, *peers = race(layer.engines(threads), settings.rounds).values()
                ratios.append(min(peers) / ours)
                print_row(layer, *map(milliseconds, (ours, *peers)), f"{ratios[-1]:.2f}x")
        if ratios:
            print_row("Geometric mean", "", "", "", "", f"{statistics.geometric_mean(ratios):.2f}x")
