"""Runs a model once, in a process of its own: bounded_run.py JOB, where the job is JSON (see suite_memory.py).

Prints the seconds, and the bytes by which resident memory rose beyond the input and the result.
"""

import json
import sys
import time

import numpy as np
import resident

import convflow as cf

job = json.loads(sys.argv[1])
program = cf.compile(cf.load(job["model"]), **job["options"])
name = program.inputs[0].name
x = np.random.default_rng(0).random(job["shape"], np.float32)
for _ in range(job["warm_ups"]):
    program.run({name: x})
before, started = resident.now(), time.perf_counter()
(y,) = program.run({name: x}).values()
seconds, growth = time.perf_counter() - started, resident.peak() - before - y.nbytes
if job["save"]:
    np.save(job["save"], y)
print(json.dumps([seconds, growth]))
