"""Quantised models against their float originals, both on convflow."""

from engines import on_convflow, on_onnxruntime
from onnxruntime import quantization
from racing import Settings, check, milliseconds, print_header, print_row, race
from support.zoo import MODELS, made_once, on_hub


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter([feeds])

    def get_next(self):
        return next(self._feeds, None)


def _static_resnet(form: str):
    original = MODELS["ResNet-50"]
    options = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType.QUInt8}

    def write(path):
        calibration = _Calibration(original.typical_feeds())
        quantization.quantize_static(original.path(), path, calibration, per_channel=True, reduce_range=True, **options)

    original.path()
    return made_once(f"resnet50_{form}", write)


CASES = {
    ("MiniLM", "dynamic"): lambda: on_hub("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    ("ResNet-50", "QDQ"): lambda: _static_resnet("QDQ"),
    ("ResNet-50", "QOperator"): lambda: _static_resnet("QOperator"),
}


def run(settings: Settings) -> None:
    columns = ["Model", "Form", "Threads", "Float ms", "Quantised ms", "Over float", "Off ONNX Runtime's answer"]
    print_header("Quantised models", columns)
    for (name, form), path in CASES.items():
        feeds = MODELS[name].typical_feeds()
        for threads in settings.threads if settings.wants(f"{name} {form}") else ():
            quantized = on_convflow(path(), feeds, threads)
            # A value that rounds the other way moves a whole step, so engines agree only loosely.
            error = check(f"{name} ({form})", quantized(), on_onnxruntime(path(), feeds, threads)(), 0.15)
            engines = {"float": on_convflow(MODELS[name].path(), feeds, threads), "quantized": quantized}
            wide, narrow = race(engines, settings.rounds, tolerance=None).values()
            print_row(name, form, threads, *map(milliseconds, (wide, narrow)), f"{wide / narrow:.2f}x", f"{error:.1g}")
