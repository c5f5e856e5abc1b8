"""`convflow run`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from convflow.cli.console import AsJson, print_json, print_table, progress, writing
from convflow.cli.job import Job, takes_job
from convflow.errors import InputError
from convflow.formats.arrays import flattened, write_npy, write_npz
from convflow.formats.audio import WAV_BITS, write_wav
from convflow.formats.images import write_png
from convflow.ir.dtypes import STRING, Array

_SHOWN_VALUES = 6


@takes_job
def run(
    job: Job,
    out: Annotated[
        Path | None, Option("--out", "-o", help=".npz holds every output; .npy, .wav and .png hold one.")
    ] = None,
    rate: Annotated[
        int | None, Option(min=1, max=2**31 - 1, help="A WAV file's sample rate; by default the input audio's.")
    ] = None,
    bits: Annotated[int, Option(help="Of a WAV file's samples: 16, 24, or 32 for floats.")] = 16,
    out_scale: Annotated[float | None, Option(help="Multiply by this before writing a .wav or .png file.")] = None,
    timeout: Annotated[float | None, Option(help="Give up after so many seconds.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run a model once. Without --out, show the start of each output."""
    kind = out.suffix.lower() if out else ".npz"
    if kind not in (".npz", ".npy", ".wav", ".png"):
        raise InputError(f"cannot tell how to write {out}; end its name in .npz, .npy, .wav or .png")
    if bits not in WAV_BITS:
        raise InputError(f"--bits must be 16, 24 or 32, but is {bits}")
    if out_scale is not None and kind not in (".wav", ".png"):
        raise InputError("--out-scale is for .wav and .png files")
    program = job.compile()
    if kind != ".npz" and (len(program.outputs) != 1 or program.outputs[0].container):
        names = ", ".join(info.name for info in program.outputs)
        raise InputError(f"{kind} holds one tensor, but the outputs are {names}; write .npz, or choose with --outputs")
    arrays = job.arrays(program.inputs)
    rate = rate or (min(job.audio_rates) if len(job.audio_rates) == 1 else 0)
    if kind == ".wav" and not rate:
        raise InputError("a WAV file needs a sample rate; give it with --rate")

    def compute() -> dict[str, Array]:
        with progress("running"):
            return flattened(program.run(arrays, job.seed, timeout))

    if out is None:
        _report(compute(), as_json)
        return
    with writing(out) as file:  # opened first, so that a wrong path costs no run
        results = compute()
        if kind == ".npz":
            write_npz(file, results)
        else:
            (result,) = results.values()
            result = result if out_scale is None else result.astype(np.float64) * out_scale
            if kind == ".npy":
                write_npy(file, result)
            elif kind == ".wav":
                write_wav(file, result, rate, bits)
            else:
                write_png(file, result)
    if as_json:
        _report(results, as_json)


def _report(results: Mapping[str, Array], as_json: bool) -> None:
    described = [(name, "string" if x.dtype == STRING else x.dtype.name, list(x.shape)) for name, x in results.items()]
    if as_json:
        print_json({"outputs": [dict(zip(("name", "dtype", "shape"), row, strict=True)) for row in described]})
        return
    starts = [
        " ".join(map(str, array.flat[:_SHOWN_VALUES])) + " ..." * (array.size > _SHOWN_VALUES)
        for array in results.values()
    ]
    rows = [(*row, start) for row, start in zip(described, starts, strict=True)]
    print_table(("output", "type", "shape", "values"), rows, "<<<<")
