"""Looking after a journal: `toolbound runs prune`, `forget` and `backup`."""

import asyncio
import sys
import time
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from toolbound._core.errors import DefinitionError
from toolbound._core.text import counted
from toolbound._core.values import Identity
from toolbound._runtime import OpenWrite, blocking, open_store, runner_of
from toolbound._tools.notes import erase_notes
from toolbound.cli._loading import load_agent
from toolbound.cli._options import (
    DEFAULT_JOURNAL,
    AgentsJournalOption,
    JournalOption,
    JsonOption,
    existing_journal,
    journal_of,
    journal_to_look_at,
    seconds_in,
)
from toolbound.cli._terminal import print_json, say


def prune(
    older_than: Annotated[str, typer.Option(metavar="AGE", help="Such as 30d, 12h or 90m.")],
    journal: JournalOption = DEFAULT_JOURNAL,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count the runs, and delete nothing.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Delete the conversations in which every run ended more than AGE ago, and no write is unsettled."""
    before = time.time() - seconds_in("--older-than", older_than)
    with journal_to_look_at(journal) if dry_run else nullcontext(existing_journal(journal)) as store:
        count = blocking(store.prune(before, dry_run=dry_run))
        kept = blocking(store.count_kept(before))
    if as_json:
        print_json({"runs": count, "deleted": not dry_run, "kept_conversations": kept})
        return
    say(f"{'Would delete' if dry_run else 'Deleted'} {counted(count, 'run')}.")
    if kept:
        verb = "Would keep" if dry_run else "Kept"
        say(f"{verb} {counted(kept, 'conversation')} with an unsettled write. See: toolbound runs list --unsettled")


def forget(
    conversation: Annotated[str | None, typer.Option(metavar="ID", help="Erase this conversation.")] = None,
    caller: Annotated[str | None, typer.Option(metavar="ID", help="Erase all of this caller's conversations.")] = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="The caller's tenant, if they have one.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Erase even a write that is running or unsettled.")] = False,
    agent: Annotated[
        str | None, typer.Option(metavar="MODULE:NAME", help="Erase the caller's notes in this agent's memory too.")
    ] = None,
    journal: AgentsJournalOption = None,
    as_json: JsonOption = False,
) -> None:
    """Erase one conversation, or all of a caller's conversations, including waiting and running runs."""
    if (conversation is None) == (caller is None):
        raise DefinitionError("Give either --conversation ID or --caller ID.")
    if tenant is not None and caller is None:
        raise DefinitionError("--tenant goes with --caller.")
    whose = None if caller is None else Identity(caller, tenant)
    runner = runner_of(load_agent(agent)) if agent else None
    store = journal_of(runner.settings if runner else None, journal)
    try:
        count = blocking(store.forget(conversation=conversation, caller=whose, force=force))
    except OpenWrite as refusal:
        raise OpenWrite(str(refusal).replace("`force`", "--force")) from None
    if runner and whose:
        asyncio.run(erase_notes(runner.settings.toolbox.tools, whose, runner.threads))
    if as_json:
        print_json({"runs": count})
    else:
        say(f"Erased {counted(count, 'run')}.")
    if caller is not None and tenant is None and not count:
        say("A caller who has a tenant is erased only with --tenant.", file=sys.stderr)


def backup(
    file: Annotated[Path, typer.Argument(help="Where to write the copy.")],
    journal: JournalOption = DEFAULT_JOURNAL,
    as_json: JsonOption = False,
) -> None:
    """Copy a journal that may be in use. In the copy, every write of an unfinished run needs approval.

    It takes a SQLite journal, and never overwrites FILE. If it is killed, delete the `.toolbound-*` folder beside FILE.
    """
    with closing(open_store(journal, read_only=True)) as store:
        count = blocking(store.back_up(file))
    if as_json:
        print_json({"file": str(file), "unfinished": count})
    else:
        say(f"Wrote {file}, with {counted(count, 'unfinished run')}.")
