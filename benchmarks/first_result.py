"""Runs a model once, importing nothing that the engine does not: first_result.py ENGINE MODEL THREADS FEEDS OUT"""

import sys

import numpy as np
import resident

engine, model, threads, feeds_path, out = sys.argv[1:]
feeds = dict(np.load(feeds_path))
if engine == "convflow":
    import convflow as cf

    result, *_ = cf.compile(cf.load(model), threads=int(threads)).run(feeds).values()
elif engine == "export":
    sys.path.insert(0, model)
    import net

    result, *_ = net.load(int(threads)).run(feeds).values()
elif engine == "onnxruntime":
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = int(threads), 3
    result = onnxruntime.InferenceSession(model, options).run(None, feeds)[0]
else:
    import openvino

    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": int(threads)}
    result = openvino.Core().compile_model(model, "CPU", config)(feeds)[0]
np.save(out, result)
print(resident.peak())
