"""Exports published PyTorch models to ONNX. `python -m support.exports NAME FILE` writes one."""

import sys
import warnings

import torch
import transformers


class OneOutput(torch.nn.Module):
    def __init__(self, model, field):
        super().__init__()
        self.model, self.field = model, field

    def forward(self, x):
        return self.model(x)[self.field]


def resnet50():
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return OneOutput(model, "logits"), (1, 3, 224, 224), {0: "batch", 2: "height", 3: "width"}


def wav2vec2():
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    return OneOutput(model, "logits"), (1, 4000), {0: "batch", 1: "samples"}


def wav2vec2_front():
    whole, shape, open_axes = wav2vec2()
    return whole.model.wav2vec2.feature_extractor, shape, open_axes


def whisper_encoder():
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return OneOutput(encoder, "last_hidden_state"), (1, 80, 3000), {0: "batch"}


def export(name, path):
    model, shape, open_axes = globals()[name]()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model.eval(),
            (torch.zeros(shape),),
            path,
            input_names=["input"],
            output_names=["output"],
            dynamic_axes={"input": open_axes},
            opset_version=17,
            dynamo=False,
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    export(*sys.argv[1:])
