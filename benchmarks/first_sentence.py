"""Speaks one sentence, importing nothing that the engine does not: first_sentence.py ENGINE MODEL FEEDS OUT"""

import sys

import numpy as np
import resident

engine, model, feeds_path, out = sys.argv[1:]
feeds = dict(np.load(feeds_path))
if engine == "convflow":
    import convflow as cf

    samples = cf.compile(cf.load(model), threads=2).run(feeds)["output"]
elif engine == "onnxruntime":
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    samples = onnxruntime.InferenceSession(model, options).run(None, feeds)[0]
else:
    import openvino

    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 2}
    samples = openvino.Core().compile_model(model, "CPU", config)(feeds)[0]
np.save(out, samples)
print(resident.peak())
