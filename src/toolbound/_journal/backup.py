"""Makes a copy of a journal that is safe to restore.

The original keeps running after the copy, so a run that is unfinished in the copy may make writes that the copy does
not record. Each such run is marked. The copy gets its final name and its journal header only after that.
"""

import os
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from toolbound._core.entries import BackedUp
from toolbound._core.errors import DefinitionError, JournalError
from toolbound._journal.append import Commits
from toolbound._journal.database import Database, Execute
from toolbound._journal.leases import Leases
from toolbound._journal.reading import IS_UNFINISHED, RunReader, summaries
from toolbound._journal.schema import label_file

# SQLite treats a file with one of these endings as part of another database.
_SIDE_FILES = ("-wal", "-shm", "-journal")


def back_up(database: Database, path: Path) -> int:
    """Write a backup to `path`, and return the number of unfinished runs in it."""
    if path.name.endswith(_SIDE_FILES):
        raise DefinitionError(f"SQLite keeps names like {path.name} for its own files. Choose another.")
    for name in (f"{path}{ending}" for ending in ("", *_SIDE_FILES)):
        if os.path.lexists(name):
            raise DefinitionError(f"{name} exists, and a backup never overwrites a file. Choose another name.")
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".toolbound-") as folder:
            draft = Path(folder, "unfinished")
            draft.touch(0o600)
            with closing(database.copy_to(draft)) as copy:
                with copy.transaction(write=True) as execute:
                    count = mark_unfinished(execute, copy)
                with copy.transaction(write=True) as execute:
                    label_file(execute)
            _publish(draft, path)
    except OSError as error:
        raise JournalError(f"{path} cannot be written: {str(error.strerror).lower()}.") from None
    except JournalError as error:
        raise JournalError(f"No backup was made. {error}") from error
    return count


def mark_unfinished(execute: Execute, copy: Database, *, skip_damaged: bool = False) -> int:
    """Mark each unfinished run of a journal that is a copy of another, and count them."""
    # The original's processes have nothing to do with the copy.
    execute("UPDATE runs SET owner = NULL WHERE owner IS NOT NULL", [])
    execute("DELETE FROM queue WHERE run IS NULL", [])
    execute("DELETE FROM news", [])
    execute("UPDATE notices SET ticket = NULL, owner = NULL", [])
    # Read no more than a worker would, so that a run that is too damaged to mark is also too damaged to go on.
    reader, leases = RunReader(copy, from_checkpoint=True), Leases(copy)
    unfinished = summaries(execute, IS_UNFINISHED, [])
    for summary in unfinished:
        try:
            run = reader.read_within(execute, summary)
        except JournalError as error:
            if skip_damaged:
                continue
            advice = (
                f"Run {summary.id} is unfinished, and cannot be marked. Its conversation is {summary.conversation}."
            )
            raise JournalError(f"{error} {advice}") from None
        Commits.of(run, lambda _: [BackedUp()]).store(execute, copy, leases)
        # Restore the timestamp, so that a backup does not delay the pruning of the run.
        execute("UPDATE runs SET updated = ? WHERE number = ?", [summary.updated, summary.number])
    return len(unfinished)


def _publish(draft: Path, path: Path) -> None:
    try:
        # Unlike a rename, this cannot replace a file that has appeared meanwhile.
        os.link(draft, path)
    except OSError:
        if os.path.lexists(path):
            raise
        # Not every file system has links.
        draft.rename(path)
    # Not every file system can flush a directory.
    with suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
