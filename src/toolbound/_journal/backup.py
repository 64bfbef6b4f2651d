"""Makes a copy of a journal that is safe to restore.

The original keeps running after the copy, so a run that is unfinished in the copy may make writes that the copy does
not record. Each such run is marked. The copy gets its final name and its journal header only after that.
"""

import json
import os
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

from toolbound._core.entries import BackedUp
from toolbound._core.errors import DefinitionError, JournalError
from toolbound._journal.append import Commits
from toolbound._journal.database import Database, Execute, OldFormat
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
            try:
                count = _copy(database, draft)
            except OldFormat:
                count = _copy_old(database, draft)
            _publish(draft, path)
    except OSError as error:
        raise JournalError(f"{path} cannot be written: {str(error.strerror).lower()}.") from None
    except JournalError as error:
        raise JournalError(f"No backup was made. {error}") from error
    return count


def _copy(database: Database, draft: Path) -> int:
    with closing(database.copy_to(draft)) as copy:
        with copy.transaction(write=True) as execute:
            count = mark_unfinished(execute, copy)
        with copy.transaction(write=True) as execute:
            label_file(execute)
    return count


def _copy_old(database: Database, draft: Path) -> int:
    """Keep the format, so that the release that wrote the journal can open the copy."""
    import sqlite3

    database.copy_unmigrated(draft)
    try:
        with closing(sqlite3.connect(draft, isolation_level=None)) as copy:
            (version,) = copy.execute("PRAGMA user_version").fetchone()
            copy.executescript("PRAGMA application_id = 0; PRAGMA journal_mode = DELETE; BEGIN")
            count = _mark_old(copy.execute, version)
            copy.commit()
            # A copy of the pages also has what was deleted from them.
            copy.execute("VACUUM")
            label_file(copy.execute, version)
    except (sqlite3.Error, ValueError, LookupError, TypeError) as error:
        raise JournalError(f"The journal is damaged, or its copy cannot be written: {error}.") from None
    return count


def _mark_old(execute: Execute, version: int) -> int:
    """`mark_unfinished` as the release of format 2 did it."""
    if version == 1:
        if execute(f"SELECT 1 FROM runs r WHERE {IS_UNFINISHED}", []).fetchone():
            raise JournalError("Format 1 cannot mark its unfinished runs. Stop its processes, and copy its files.")
        return 0
    for statement in ("UPDATE runs SET owner = NULL", "DELETE FROM queue", "DELETE FROM news"):
        execute(statement, [])
    unfinished = execute(f"SELECT number FROM runs r WHERE {IS_UNFINISHED}", []).fetchall()
    for (run,) in unfinished:
        seq, last = execute("SELECT seq, body FROM entries WHERE run = ? ORDER BY seq DESC LIMIT 1", [run]).fetchone()
        mark = {"format": 2, "kind": "backed_up", "at": time.time(), "worked": json.loads(last)["worked"]}
        execute("INSERT INTO entries (run, seq, body) VALUES (?, ?, ?)", [run, seq + 1, json.dumps(mark)])
    return len(unfinished)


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
