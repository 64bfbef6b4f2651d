"""Deletes conversations, each as a whole, since its runs point into one another."""

import time
from collections.abc import Sequence

from toolbound._core.errors import RunConflict, RunNotFound
from toolbound._core.state import State
from toolbound._core.values import Identity
from toolbound._journal import rates
from toolbound._journal.database import Database, Execute
from toolbound._journal.reading import can_be_stored

# Delete in batches, with pauses, so that live runs can write in between.
_BATCH = 200
_PAUSE_SECONDS = 0.01
# Such a conversation is the only record that a write may have been made.
_HAS_OPEN_WRITE = (
    "(EXISTS (SELECT 1 FROM runs r WHERE r.conversation = c.number AND r.unsettled > 0) "
    "OR EXISTS (SELECT 1 FROM marks m WHERE m.conversation = c.number AND m.kind IN ('writing', 'out')))"
)
_HAS_ENDED = (
    "NOT EXISTS (SELECT 1 FROM runs r WHERE r.conversation = c.number "
    "AND NOT (r.status IN ('answered', 'stopped') AND r.updated < ?))"
)
_IS_OLD = f"{_HAS_ENDED} AND NOT {_HAS_OPEN_WRITE}"


class OpenWrite(RunConflict):
    pass


def count_old_runs(execute: Execute, before: float) -> int:
    query = f"SELECT count(*) FROM runs WHERE conversation IN (SELECT c.number FROM conversations c WHERE {_IS_OLD})"
    return int(execute(query, [before]).fetchone()[0])


def count_kept(execute: Execute, before: float) -> int:
    """The conversations that `prune` keeps only for an unsettled write."""
    query = f"SELECT count(*) FROM conversations c WHERE {_HAS_ENDED} AND {_HAS_OPEN_WRITE}"
    return int(execute(query, [before]).fetchone()[0])


def prune(database: Database, before: float) -> int:
    """Delete the conversations in which all runs ended before a time and no write is unsettled, and count the runs."""
    deleted = _delete_where(database, _IS_OLD, [before], is_erasure=False)
    rates.prune(database)
    database.erase_traces(thorough=False)
    return deleted


def forget_conversation(database: Database, conversation: str, force: bool) -> int:
    """Erase a conversation. The caller's rate counts stay, so that deleting a chat cannot reset a rate limit."""
    deleted = _erase(database, "c.id = ?", [conversation], force=force)
    # Do this even if nothing was deleted, because an earlier attempt may have failed at this step.
    database.erase_traces(thorough=True)
    return deleted


def delete_conversation(database: Database, conversation: str) -> int:
    deleted = _erase(database, "c.id = ?", [conversation], force=False)
    database.erase_traces(thorough=False)
    return deleted


def forget_caller(database: Database, caller: Identity, force: bool) -> int:
    deleted = delete_caller(database, caller, force)
    database.erase_traces(thorough=True)
    return deleted


def delete_caller(database: Database, caller: Identity, force: bool) -> int:
    test = "c.caller = ? AND c.tenant IS NULL" if caller.tenant is None else "c.caller = ? AND c.tenant = ?"
    deleted = _erase(database, test, [caller.id] if caller.tenant is None else caller, force=force)
    rates.forget(database, caller)
    return deleted


def require_not_erased(execute: Execute, run: State) -> None:
    """A run's number and time tell it from a pruned run and from another journal's, and say nothing of anyone."""
    position = run.position
    if execute("SELECT 1 FROM erased WHERE number = ? AND created = ?", [position.number, position.began]).fetchone():
        raise RunNotFound(f"Run {run.id} was erased. Continuing it would store its conversation again.")


def _erase(database: Database, test: str, values: Sequence[object], *, force: bool) -> int:
    """Delete the conversations that pass the test. Without `force`, raise if one has a write without an outcome."""
    if not all(map(can_be_stored, values)):
        return 0
    if force:
        return _delete_where(database, test, values, is_erasure=True)
    _require_no_open_write(database, test, values)
    deleted = _delete_where(database, f"{test} AND NOT {_HAS_OPEN_WRITE}", values, is_erasure=True)
    # A write may have started meanwhile, and kept its conversation.
    _require_no_open_write(database, test, values)
    return deleted


def _require_no_open_write(database: Database, test: str, values: Sequence[object]) -> None:
    with database.transaction(write=False) as execute:
        row = execute(f"SELECT c.id FROM conversations c WHERE {test} AND {_HAS_OPEN_WRITE} LIMIT 1", values).fetchone()
    if row:
        raise OpenWrite(
            f"Conversation {row[0]} has a write that is running, or whose outcome is unknown, and is its only record. "
            "Wait for that write or settle it, or erase it all the same with `force`."
        )


def _delete_where(database: Database, test: str, values: Sequence[object], *, is_erasure: bool) -> int:
    deleted, last = 0, 0
    while True:
        with database.transaction(write=True) as execute:
            query = f"SELECT c.number FROM conversations c WHERE c.number > ? AND {test} ORDER BY c.number LIMIT ?"
            batch = execute(query, [last, *values, _BATCH]).fetchall()
            for (last,) in batch:
                database.lock_conversation(execute, last)
                # Test again, because a run may have been added before we took the lock.
                query = f"SELECT c.id FROM conversations c WHERE c.number = ? AND {test}"
                if row := execute(query, [last, *values]).fetchone():
                    deleted += _delete(execute, database, last, is_erasure=is_erasure)
                    if is_erasure:
                        execute("DELETE FROM queue WHERE conversation = ?", [row[0]])
        if len(batch) < _BATCH:
            return deleted
        time.sleep(_PAUSE_SECONDS)


def _delete(execute: Execute, database: Database, number: int, *, is_erasure: bool) -> int:
    # Lock the runs first, so that their owners cannot add an entry that we would miss.
    runs = execute(f"SELECT number FROM runs WHERE conversation = ?{database.lock_row}", [number]).fetchall()
    if is_erasure:
        execute("INSERT INTO erased SELECT number, created FROM runs WHERE conversation = ?", [number])
    execute("DELETE FROM entries WHERE run IN (SELECT number FROM runs WHERE conversation = ?)", [number])
    execute("DELETE FROM tallies WHERE run IN (SELECT number FROM runs WHERE conversation = ?)", [number])
    execute("DELETE FROM notices WHERE run IN (SELECT number FROM runs WHERE conversation = ?)", [number])
    execute("DELETE FROM runs WHERE conversation = ?", [number])
    execute("DELETE FROM inbox WHERE conversation = ?", [number])
    # News may hold the text of a reply. It is short-lived, so deleting all of it does no harm.
    execute("DELETE FROM news WHERE is_subscription = 0", [])
    execute("DELETE FROM marks WHERE conversation = ?", [number])
    execute("DELETE FROM wholes WHERE conversation = ?", [number])
    execute("DELETE FROM redactions WHERE conversation = ?", [number])
    execute("DELETE FROM conversations WHERE number = ?", [number])
    return len(runs)
