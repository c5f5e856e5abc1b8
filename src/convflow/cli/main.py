"""The `convflow` command."""

import sys
import warnings

import typer

from convflow.cli.run import run
from convflow.errors import Error

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(run)


@app.callback()
def describe() -> None:
    """Run convolutional networks on vector kernels that are compiled for this CPU."""


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: print(f"convflow: warning: {message}", file=sys.stderr)
    try:
        app(prog_name="convflow")
    except Error as error:
        print(f"convflow: {error}", file=sys.stderr)
        sys.exit(2)
