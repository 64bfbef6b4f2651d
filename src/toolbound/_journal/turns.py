"""Taking turns in a conversation: who may go on with it, and when."""

import time
from collections.abc import Awaitable, Callable

from toolbound._core.errors import RunConflict, RunNotFound
from toolbound._core.text import printable
from toolbound._core.values import Identity
from toolbound._journal import queued_runs
from toolbound._journal.database import Database, Execute
from toolbound._journal.leases import Lease, Leases
from toolbound._journal.reading import Summary, summaries

# A run that the service accepted has no owner until a worker picks it up. For this long it still counts as alive.
_PICK_UP_SECONDS = 60

# It is called again and again while a conversation is busy, with the number of runs ahead.
WaitBehind = Callable[[int], Awaitable[None]]


def find_own(execute: Execute, conversation: str, caller: Identity, lock: str = "") -> int | None:
    """The conversation's number, if it has begun. Raises if it is another caller's."""
    row = execute(f"SELECT number, caller, tenant FROM conversations WHERE id = ?{lock}", [conversation]).fetchone()
    if row and Identity(*row[1:]) != caller:
        raise RunConflict(f"Conversation {printable(conversation)} belongs to another caller.")
    return int(row[0]) if row else None


def join_queue(execute: Execute, leases: Leases, lease: Lease, conversation: str, caller: Identity) -> None:
    find_own(execute, conversation, caller)
    for ticket, owner in execute("SELECT ticket, owner FROM queue WHERE conversation = ?", [conversation]).fetchall():
        if not leases.is_waiting(execute, ticket, owner):
            execute("DELETE FROM queue WHERE ticket = ?", [ticket])
    leases.queue(execute, lease, conversation)


def count_ahead(execute: Execute, leases: Leases, lease: Lease, conversation: str) -> int:
    """Count the running runs of the conversation and the requests queued before this lease. Dead owners are skipped."""
    query = "SELECT ticket, owner FROM queue WHERE conversation = ? ORDER BY number"
    queue = execute(query, [conversation]).fetchall()
    if lease.ticket not in (tickets := [ticket for ticket, _ in queue]):
        raise RunNotFound(
            f"The run never started: conversation {conversation} was erased, or its place in the queue was lost."
        )
    ahead = sum(leases.is_waiting(execute, *row) for row in queue[: tickets.index(lease.ticket)])
    query = (
        "SELECT r.number, r.owner, r.epoch, r.updated FROM runs r JOIN conversations c ON c.number = r.conversation "
        "WHERE c.id = ? AND r.status = 'running'"
    )
    for number, owner, epoch, accepted in execute(query, [conversation]).fetchall():
        awaits_worker = epoch == 0 and time.time() - accepted < _PICK_UP_SECONDS
        ahead += awaits_worker or leases.is_held(execute, number, owner)
    return ahead


def is_busy(execute: Execute, leases: Leases, conversation: str, queued: int | None = None) -> bool:
    """Whether a submitted run must wait for its turn. `queued` is its number if it is already queued."""
    tickets = execute("SELECT ticket, owner FROM queue WHERE conversation = ?", [conversation]).fetchall()
    is_awaited = any(leases.is_waiting(execute, *row) for row in tickets)
    return is_awaited or bool(queued_runs.ahead_of(execute, conversation, queued))


def end_of(execute: Execute, conversation: str) -> list[Summary]:
    """The run that started or moved last, if there is any."""
    return summaries(execute, "c.id = ? AND r.position > 0 ORDER BY r.position DESC LIMIT 1", [conversation])


def open_conversation(execute: Execute, database: Database, conversation: str, caller: Identity) -> int:
    """Lock a conversation, creating it if it is new, and return its number."""
    while (number := find_own(execute, conversation, caller, database.lock_row)) is None:
        query = "INSERT INTO conversations (id, caller, tenant) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
        execute(query, [conversation, *caller])
    return number
