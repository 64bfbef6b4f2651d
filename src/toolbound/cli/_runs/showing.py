"""`toolbound runs show`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from toolbound._audit.masking import Masker
from toolbound._audit.page import page
from toolbound._audit.timeline import timeline
from toolbound._core.errors import DefinitionError
from toolbound._runtime import blocking
from toolbound.cli._files import require_room_for_page, write_file
from toolbound.cli._next_steps import next_steps, open_ends
from toolbound.cli._options import (
    DEFAULT_JOURNAL,
    JournalOption,
    JsonOption,
    journal_to_look_at,
)
from toolbound.cli._terminal import print_json, say
from toolbound.cli._timeline import print_timelines


def show(
    run_id: Annotated[str | None, typer.Argument(metavar="RUN")] = None,
    conversation: Annotated[str | None, typer.Option(metavar="ID", help="Show all the runs of a conversation.")] = None,
    journal: JournalOption = DEFAULT_JOURNAL,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a self-contained HTML page to FILE.")] = None,
    reveal: Annotated[bool, typer.Option("--reveal", help="Do not mask secrets and sensitive fields.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Explain a run, or a whole conversation: rounds, calls, decisions and tokens, and why each run ended."""
    if (run_id is None) == (conversation is None):
        raise DefinitionError("Give the id of a run, or --conversation ID.")
    with journal_to_look_at(journal) as store:
        if run_id is not None:
            runs = [blocking(store.read_alone(run_id))]
        else:
            runs = blocking(store.conversation(str(conversation)))
    masker = Masker(runs[-1].state, reveal=reveal)
    views = [timeline(run.state, run.records, masker) | open_ends(run.state) for run in runs]
    if html:
        require_room_for_page(html)
        write_file(html, page(run_id or str(conversation), views).encode())
        say(f"Wrote {html}.", file=sys.stderr)
    if as_json:
        whose = {key: views[-1][key] for key in ("caller", "tenant")}
        print_json(views[0] if run_id is not None else {"id": conversation, **whose, "runs": views})
    elif not html:
        print_timelines(views, [next_steps(run.state) for run in runs])
