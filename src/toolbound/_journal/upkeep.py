"""Deletes conversations, each as a whole, since its runs point into one another."""

import time
from collections.abc import Sequence

from toolbound._core.values import Identity
from toolbound._journal import rates
from toolbound._journal.database import Database, Execute
from toolbound._journal.reading import can_be_stored
from toolbound._journal.writing import lock_conversation

# Delete in batches, with pauses, so that live runs can write in between.
_BATCH = 200
_PAUSE_SECONDS = 0.01
_IS_OLD = (
    "NOT EXISTS (SELECT 1 FROM runs r WHERE r.conversation = c.number "
    "AND NOT (r.status IN ('answered', 'stopped') AND r.updated < ?))"
)


def count_old_runs(execute: Execute, before: float) -> int:
    query = f"SELECT count(*) FROM runs WHERE conversation IN (SELECT c.number FROM conversations c WHERE {_IS_OLD})"
    return int(execute(query, [before]).fetchone()[0])


def prune(database: Database, before: float) -> int:
    """Delete the conversations in which every run ended before a time. Returns the number of runs."""
    deleted = _delete_where(database, _IS_OLD, [before], with_queue=False)
    rates.prune(database)
    database.erase_traces(thorough=False)
    return deleted


def forget_conversation(database: Database, conversation: str) -> int:
    """Erase a conversation. The caller's rate counts stay, so that deleting a chat cannot reset a rate limit."""
    return _forget(database, "c.id = ?", [conversation])


def delete_conversation(database: Database, conversation: str) -> int:
    deleted = _delete_where(database, "c.id = ?", [conversation], with_queue=True)
    database.erase_traces(thorough=False)
    return deleted


def forget_caller(database: Database, caller: Identity) -> int:
    rates.forget(database, caller)
    if caller.tenant is None:
        return _forget(database, "c.caller = ? AND c.tenant IS NULL", [caller.id])
    return _forget(database, "c.caller = ? AND c.tenant = ?", caller)


def _forget(database: Database, test: str, values: Sequence[object]) -> int:
    """Delete the conversations that pass the test, whatever their runs are doing."""
    deleted = _delete_where(database, test, values, with_queue=True) if all(map(can_be_stored, values)) else 0
    # Do this even if nothing was deleted, because an earlier attempt may have failed at this step.
    database.erase_traces(thorough=True)
    return deleted


def _delete_where(database: Database, test: str, values: Sequence[object], *, with_queue: bool) -> int:
    deleted, last = 0, 0
    while True:
        with database.transaction(write=True) as execute:
            query = f"SELECT c.number FROM conversations c WHERE c.number > ? AND {test} ORDER BY c.number LIMIT ?"
            batch = execute(query, [last, *values, _BATCH]).fetchall()
            for (last,) in batch:
                lock_conversation(execute, database, last)
                # Test again, because a run may have been added before we took the lock.
                query = f"SELECT c.id FROM conversations c WHERE c.number = ? AND {test}"
                if row := execute(query, [last, *values]).fetchone():
                    deleted += _delete(execute, database, last)
                    if with_queue:
                        execute("DELETE FROM queue WHERE conversation = ?", [row[0]])
        if len(batch) < _BATCH:
            return deleted
        time.sleep(_PAUSE_SECONDS)


def _delete(execute: Execute, database: Database, number: int) -> int:
    # Lock the runs first, so that their owners cannot add an entry that we would miss.
    runs = execute(f"SELECT number FROM runs WHERE conversation = ?{database.lock_row}", [number]).fetchall()
    execute("DELETE FROM entries WHERE run IN (SELECT number FROM runs WHERE conversation = ?)", [number])
    execute("DELETE FROM tallies WHERE run IN (SELECT number FROM runs WHERE conversation = ?)", [number])
    execute("DELETE FROM runs WHERE conversation = ?", [number])
    execute("DELETE FROM inbox WHERE conversation = ?", [number])
    # News may hold the text of a reply. It is short-lived, so deleting all of it does no harm.
    execute("DELETE FROM news WHERE is_wish = 0", [])
    execute("DELETE FROM marks WHERE conversation = ?", [number])
    execute("DELETE FROM conversations WHERE number = ?", [number])
    return len(runs)
