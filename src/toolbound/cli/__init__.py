"""The `toolbound` command."""

import io
import os
import sys

import typer

from toolbound._core.errors import ToolboundError
from toolbound.cli import _demo, _history, _rehearse, _run, _runs, _serve, _simulate
from toolbound.cli._terminal import INTERRUPTED, MISUSE, complain

__all__ = ["main"]

app = typer.Typer(
    help="Run Claude's tool calls safely.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
app.command()(_run.run)
app.command()(_rehearse.rehearse)
app.command()(_demo.demo)
app.command()(_history.check)
app.command()(_history.repair)
app.command()(_serve.serve)
app.command()(_serve.worker)
app.command()(_simulate.simulate)
app.add_typer(_runs.app, name="runs")


def main() -> None:
    # `sys.stdin` is None if the descriptor was closed. Treat that as empty input.
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="toolbound")
    except ToolboundError as error:
        complain(str(error))
        sys.exit(MISUSE)
    except (KeyboardInterrupt, SystemExit) as stop:
        if isinstance(stop, SystemExit) and stop.code != INTERRUPTED:
            raise
        # An abandoned thread may be reading standard input, which would make Python abort during a normal shutdown.
        sys.stdout.flush()
        os._exit(INTERRUPTED)
