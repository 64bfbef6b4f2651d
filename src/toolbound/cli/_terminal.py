"""Printing. Text from a user, a model or a tool is never read as markup or as an escape code."""

import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, TextIO

from toolbound._core.text import printable, printable_json

if TYPE_CHECKING:
    from rich.console import Console

FAILED, MISUSE, WAITING, INCOMPLETE, INTERRUPTED = 1, 2, 3, 4, 130
STYLES = {"model": "blue", "good": "green", "bad": "red", "wary": "yellow", "plain": "dim"}

# Text, or text and its Rich style.
Part = str | tuple[str, str]


def exit_status(status: str) -> int:
    # A run comes back as "running" only if it was decided just now, and has yet to be resumed.
    return {"answered": 0, "waiting": WAITING, "running": WAITING}.get(status, FAILED)


def console(file: TextIO) -> "Console":
    from rich.console import Console

    return Console(file=file, soft_wrap=True, markup=False, emoji=False, highlight=False)


def say(*parts: Part, file: TextIO | None = None) -> None:
    """One line, on standard output by default."""
    file = file or sys.stdout
    pairs = [(printable(part), "") if isinstance(part, str) else (printable(part[0]), part[1]) for part in parts]
    if file.isatty():
        from rich.text import Text

        console(file).print(Text.assemble(*pairs))
    else:
        print("".join(text for text, _ in pairs), file=file, flush=True)


def aligned(headings: list[str], rows: list[list[str]], *, right: Collection[str]) -> list[list[str]]:
    """The headings and the rows, with each cell padded to its column. `right` names the columns of numbers."""
    # A Chinese character takes two columns.
    from rich.cells import cell_len

    widths = [max(map(cell_len, column)) for column in zip(headings, *rows, strict=True)]

    def padded(heading: str, cell: str, width: int) -> str:
        gap = " " * (width - cell_len(cell))
        return f"{gap}{cell}  " if heading in right else f"{cell}{gap}  "

    return [list(map(padded, headings, row, widths)) for row in [headings, *rows]]


def complain(message: str) -> None:
    first, *rest = message.split("\n")
    say(("error: ", "bold red"), first, file=sys.stderr)
    for line in rest:
        say(line, file=sys.stderr)


def print_json(value: object, *, indent: int | None = 2, file: TextIO | None = None) -> None:
    print(printable_json(value, indent), file=file or sys.stdout, flush=True)


@contextmanager
def reserved_stdout() -> Iterator[TextIO]:
    """Yield the real standard output, and send whatever the user's code and its children print to standard error."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace") as reserved:
        os.dup2(2, 1)
        try:
            with redirect_stdout(sys.stderr):
                yield reserved
        finally:
            os.dup2(reserved.fileno(), 1)
