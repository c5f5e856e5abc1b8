"""`convflow run`."""

from pathlib import Path
from typing import Annotated

import typer

from convflow.errors import InputError
from convflow.files import atomic_write
from convflow.formats.arrays import read_npy, write_npy, write_npz
from convflow.formats.audio import write_wav
from convflow.frontend.loading import load
from convflow.frontend.program import Program, compile
from convflow.ir.dtypes import Array


def run(
    model: Annotated[str, typer.Argument(help="An ONNX file, or hf://owner/repo/path/file.onnx.")],
    out: Annotated[Path, typer.Option("--out", "-o", help=".npz holds every output; .npy and .wav hold one.")],
    feeds: Annotated[
        list[str] | None, typer.Option("--input", "-i", metavar="NAME=FILE", help="An input, from a .npy file.")
    ] = None,
    inputs: Annotated[
        list[str] | None, typer.Option("--inputs", metavar="NAMES", help="Inner tensors to feed.")
    ] = None,
    outputs: Annotated[
        list[str] | None, typer.Option("--outputs", metavar="NAMES", help="The tensors to compute.")
    ] = None,
    rate: Annotated[int | None, typer.Option(min=1, max=2**31 - 1, help="A WAV file's sample rate, in Hz.")] = None,
    threads: Annotated[int | None, typer.Option(help="By default, all cores.")] = None,
    seed: Annotated[int | None, typer.Option(help="Repeats the model's random numbers.")] = None,
) -> None:
    """Run a model once. NAMES are separated by commas, or given by repeating the option."""
    kind = out.suffix.lower()
    if kind not in (".npz", ".npy", ".wav"):
        raise InputError(f"cannot tell how to write {out}; end its name in .npz, .npy or .wav")
    if kind == ".wav" and rate is None:
        raise InputError("a WAV file needs a sample rate; give it with --rate")
    program = compile(load(model), _names(outputs), threads, inputs=_names(inputs))
    if kind != ".npz" and len(program.outputs) != 1:
        names = ", ".join(info.name for info in program.outputs)
        raise InputError(f"{kind} holds one output, but there are {names}; write .npz, or choose one with --outputs")
    arrays = _read_feeds(feeds or [], program)
    try:
        with atomic_write(out) as file:
            results = program.run(arrays, seed)
            if kind == ".npz":
                write_npz(file, results)
            elif kind == ".npy":
                write_npy(file, next(iter(results.values())))
            elif rate is not None:
                write_wav(file, next(iter(results.values())), rate)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror or error}") from None


def _names(options: list[str] | None) -> list[str] | None:
    return [name for option in options for name in option.split(",")] if options else None


def _read_feeds(feeds: list[str], program: Program) -> dict[str, Array]:
    arrays = {}
    for text in feeds:
        name, separator, path = text.partition("=")
        if not separator:
            if len(program.inputs) != 1:
                names = ", ".join(info.name for info in program.inputs)
                raise InputError(f"write -i NAME={text}, where NAME is one of the model's inputs: {names}")
            name, path = program.inputs[0].name, text
        if name in arrays:
            raise InputError(f"the input {name!r} is given twice")
        arrays[name] = read_npy(Path(path).expanduser())
    return arrays
