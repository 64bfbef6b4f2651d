"""`toolbound runs export`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from toolbound import Run
from toolbound._core.errors import DefinitionError
from toolbound._runtime import blocking, case_text
from toolbound.cli._files import write_file
from toolbound.cli._options import DEFAULT_JOURNAL, JournalOption, journal_to_look_at
from toolbound.cli._terminal import say


def export(
    run_id: Annotated[str, typer.Argument(metavar="RUN")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write to FILE, not to standard output.")
    ] = None,
    journal: JournalOption = DEFAULT_JOURNAL,
) -> None:
    """Write a run as a masked case file, whose expected writes you can edit, for `rehearse` and for pytest."""
    with journal_to_look_at(journal) as store:
        # The file is UTF-8 whatever the terminal's encoding, since standard output is usually redirected to it.
        data = case_text(Run(blocking(store.get(run_id)), store=store)).encode()
    if output is None:
        sys.stdout.buffer.write(data)
    else:
        if output.is_file() and output.stat().st_size and not _holds(output, data):
            raise DefinitionError(f"{output} exists and may have been edited, so it is kept. Choose another name.")
        # If this fails, so does the write, which says why.
        with suppress(OSError):
            output.parent.mkdir(parents=True, exist_ok=True)
        write_file(output, data)
        say(f'Wrote {output}. Edit "expect" to say what should have happened.', file=sys.stderr)
    if b'"type": "base64"' in data:
        say("The case holds images or documents, which cannot be masked.", file=sys.stderr)


def _holds(path: Path, data: bytes) -> bool:
    with suppress(OSError):
        return path.stat().st_size == len(data) and path.read_bytes() == data
    return False
