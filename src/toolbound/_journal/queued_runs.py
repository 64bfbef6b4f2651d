"""Runs that the service has accepted while their conversation was busy. No process waits for them.

Such a run is stored with its prompt alone, and has no position in its conversation. When its turn comes, that start
is replaced by one that goes on from the conversation's end.
"""

from toolbound._core.errors import RunConflict
from toolbound._core.values import Identity
from toolbound._journal.database import Execute
from toolbound._journal.reading import Summary, summaries

MOST_IN_A_CONVERSATION, MOST_OF_A_CALLER = 20, 100
# For a query on `runs r`: it is queued, and no run of its conversation is at work or queued ahead of it.
_IS_NEXT = (
    "r.status = 'queued' AND NOT EXISTS (SELECT 1 FROM runs o WHERE o.conversation = r.conversation "
    "AND (o.status = 'running' OR (o.status = 'queued' AND o.number < r.number)))"
)


class QueueFull(RunConflict):
    pass


def is_queued(execute: Execute, run: int) -> bool:
    return bool(execute("SELECT 1 FROM runs WHERE number = ? AND status = 'queued'", [run]).fetchone())


def ahead_of(execute: Execute, conversation: str, number: int | None = None) -> list[Summary]:
    """The runs that a queued run with this number, or a new one, must wait for. Those at work come first.

    A run whose process has died is among them, since a worker will take it up.
    """
    where = "c.id = ? AND (r.status = 'running' OR (r.status = 'queued' AND r.number < ?))"
    return summaries(execute, f"{where} ORDER BY r.position DESC, r.number", [conversation, number or 2**62])


def whose_turn(execute: Execute, conversation: str | None = None) -> list[Summary]:
    """The queued runs that can start, in one conversation or in all."""
    if conversation is None:
        return summaries(execute, f"{_IS_NEXT} ORDER BY r.number", [])
    return summaries(execute, f"c.id = ? AND {_IS_NEXT}", [conversation])


def require_room(execute: Execute, conversation: int, caller: Identity) -> None:
    query = "SELECT conversation, tenant FROM runs WHERE status = 'queued' AND caller = ?"
    theirs = [number for number, tenant in execute(query, [caller.id]).fetchall() if tenant == caller.tenant]
    if theirs.count(conversation) >= MOST_IN_A_CONVERSATION:
        raise QueueFull(f"{MOST_IN_A_CONVERSATION} runs are queued in this conversation, which is the limit.")
    if len(theirs) >= MOST_OF_A_CALLER:
        raise QueueFull(f"{MOST_OF_A_CALLER} of your runs are queued, which is the limit.")


def withdraw(execute: Execute, run: Summary) -> None:
    """Remove the inbox message of a queued run that has stopped, so that no other run reads it."""
    query = "DELETE FROM inbox WHERE conversation = ? AND name = ? AND reader IS NULL"
    execute(query, [run.conversation_number, run.id])


def drop(execute: Execute, letter: int) -> None:
    """Delete the queued run of a joined message that has been read. That run existed in case nobody read it."""
    query = (
        "SELECT r.number FROM inbox i JOIN runs r ON r.id = i.name AND r.conversation = i.conversation "
        "WHERE i.number = ? AND r.status = 'queued'"
    )
    for (number,) in execute(query, [letter]).fetchall():
        for table, column in (("entries", "run"), ("tallies", "run"), ("runs", "number")):
            execute(f"DELETE FROM {table} WHERE {column} = ?", [number])
