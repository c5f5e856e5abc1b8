"""What the commands print. Reports go to standard output, and all else to standard error."""

import json
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import typer

from convflow.errors import Error, InputError
from convflow.files import atomic_write

AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
_PATIENCE_SECONDS = 0.4
_collected: ContextVar[list[str] | None] = ContextVar("notes", default=None)


def printable(text: object) -> str:
    """Names come from files, and must not steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(text))


def note(text: object) -> None:
    if (notes := _collected.get()) is None:
        print(f"convflow: {printable(text)}", file=sys.stderr)
    else:
        notes.append(str(text))


@contextmanager
def collected_notes() -> Iterator[list[str]]:
    """Notes go to the list, and are not printed."""
    notes: list[str] = []
    token = _collected.set(notes)
    try:
        yield notes
    finally:
        _collected.reset(token)


def explained(error: Exception) -> str:
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"cannot use {error.filename}: {error.strerror}"
    if isinstance(error, OSError) and error.strerror:
        return f"cannot read or write: {error.strerror}"
    if isinstance(error, MemoryError):
        return "out of memory; use a smaller input"
    return f"internal error: {error!r}; set CONVFLOW_DEBUG=0 to see where"


@contextmanager
def progress(activity: str) -> Iterator[None]:
    """A spinner, on a terminal only, once the work has proved slow."""
    if not sys.stderr.isatty():
        yield
        return
    with ExitStack() as shown:

        def show() -> None:
            from rich.console import Console
            from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

            columns = SpinnerColumn("line"), TextColumn(activity, markup=False), TimeElapsedColumn()
            bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            shown.enter_context(bar).add_task("")

        timer = threading.Timer(_PATIENCE_SECONDS, show)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()


@contextmanager
def progress_bar(activity: str, total: int | None, unit: str = "samples") -> Iterator[Callable[[int], None]]:
    """On a terminal only. It yields a function that takes how many more of the `unit` are done."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import progress as parts
    from rich.console import Console

    columns = (
        parts.TextColumn(activity, markup=False),
        parts.BarColumn(),
        parts.TaskProgressColumn(),
        parts.TextColumn(f"{{task.completed:,}} {unit}"),
        parts.TimeRemainingColumn(elapsed_when_finished=True) if total else parts.TimeElapsedColumn(),
    )
    with parts.Progress(*columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=4) as bar:
        task = bar.add_task("", total=total)
        yield lambda done: bar.advance(task, done)


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    try:
        with atomic_write(path.expanduser()) as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]], align: str) -> None:
    """`align` has a `<` or a `>` for each column."""
    lines = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (f"{cell:{side}{width}}" for cell, side, width in zip(line, align, widths, strict=True))
        print("  ".join(cells).rstrip())


def with_prefix(amount: float, unit: str) -> str:
    """As in 28.1 GFLOP."""
    power = next((power for power in (4, 3, 2, 1) if amount >= 0.9995 * 1000**power), 0)
    return f"{amount / 1000**power:.3g} {' kMGT'[power].strip()}{unit}"
