"""Whose turn it is in a conversation. Every request that waits has a row in `queue`, in order of arrival.

A process that waits for its request has a lease, and its row counts while that process lives. Nobody waits for a
request that the service has accepted, so that is stored as a queued run, with its prompt alone, and its row names it.

A write that goes on after it was given up has a queue of its own. Nobody looks its outcome up until that is empty.
"""

import time
from collections.abc import Awaitable, Callable

from toolbound._core.errors import RunConflict, RunNotFound
from toolbound._core.text import printable
from toolbound._core.values import Identity
from toolbound._journal.database import Database, Execute, Stale
from toolbound._journal.leases import Arrival, Lease, Leases
from toolbound._journal.reading import Summary, end_of, numbered, summaries

MOST_IN_A_CONVERSATION, MOST_OF_A_CALLER = 20, 100
# If the workers leave a conversation alone for this long, other processes stop waiting for them.
_PICK_UP_SECONDS = 60
_LAST = 2**62

# It is called again and again while a conversation is busy, with the number of runs ahead.
WaitBehind = Callable[[int], Awaitable[None]]


class QueueFull(RunConflict):
    pass


def find_own(execute: Execute, conversation: str, caller: Identity, lock: str = "") -> int | None:
    """The conversation's number, if it has begun. Raises if it is another caller's."""
    row = execute(f"SELECT number, caller, tenant FROM conversations WHERE id = ?{lock}", [conversation]).fetchone()
    if row and Identity(*row[1:]) != caller:
        raise RunConflict(f"Conversation {printable(conversation)} belongs to another caller.")
    return int(row[0]) if row else None


def open_conversation(execute: Execute, database: Database, conversation: str, caller: Identity) -> int:
    """Lock a conversation, creating it if it is new, and return its number."""
    while (number := find_own(execute, conversation, caller, database.lock_row)) is None:
        query = "INSERT INTO conversations (id, caller, tenant) VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
        execute(query, [conversation, *caller])
    return number


def arrive(execute: Execute, conversation: str, caller: Identity) -> Arrival:
    """The place of a request that comes now and has no row yet, which is behind all that have one."""
    find_own(execute, conversation, caller)
    # The last run may still answer, but not before this prompt was sent. Those before it have ended.
    heard = (end.number if end.status == "answered" else end.parent for end in end_of(execute, conversation))
    return Arrival(_LAST, next(heard, None), is_served=True)


def join(execute: Execute, leases: Leases, lease: Lease, conversation: str, caller: Identity) -> Arrival:
    """Put a process that will wait at the end of the queue."""
    arrival = arrive(execute, conversation, caller)._replace(is_served=False)
    _drop_the_dead(execute, leases, conversation)
    leases.enlist(execute, lease)
    return arrival._replace(number=_insert(execute, conversation, lease.ticket, lease.owner, None))


def _drop_the_dead(execute: Execute, leases: Leases, name: str) -> None:
    query = "SELECT ticket, owner FROM queue WHERE conversation = ? AND run IS NULL"
    for ticket, owner in execute(query, [name]).fetchall():
        if not leases.is_waiting(execute, ticket, owner):
            execute("DELETE FROM queue WHERE ticket = ?", [ticket])


def start_making(execute: Execute, leases: Leases, lease: Lease, run: int, call_id: str) -> None:
    leases.enlist(execute, lease)
    _insert(execute, _queue_of_write(run, call_id), lease.ticket, lease.owner, None)


def is_being_made(execute: Execute, leases: Leases, run: int, call_id: str) -> bool:
    _drop_the_dead(execute, leases, name := _queue_of_write(run, call_id))
    return bool(execute("SELECT 1 FROM queue WHERE conversation = ?", [name]).fetchone())


def _queue_of_write(run: int, call_id: str) -> str:
    # No conversation's id has a line break.
    return f"{run}\n{call_id}"


def add_run(execute: Execute, conversation: str, run: int) -> int:
    """Put a queued run at the end of the queue, and return its number there."""
    return _insert(execute, conversation, str(run), "", run)


def _insert(execute: Execute, conversation: str, ticket: str, owner: str, run: int | None) -> int:
    execute(
        "INSERT INTO queue (ticket, conversation, owner, run) VALUES (?, ?, ?, ?)", [ticket, conversation, owner, run]
    )
    query = "SELECT number FROM queue WHERE ticket = ? AND conversation = ?"
    return int(execute(query, [ticket, conversation]).fetchone()[0])


def has_runs(execute: Execute, conversation: str) -> bool:
    query = "SELECT 1 FROM queue WHERE conversation = ? AND run IS NOT NULL LIMIT 1"
    return bool(execute(query, [conversation]).fetchone())


def arrival_of(execute: Execute, run: Summary) -> Arrival | None:
    """The place of a queued run, or None if it is not queued."""
    query = (
        "SELECT q.number, r.heard FROM queue q JOIN runs r ON r.number = q.run WHERE q.conversation = ? AND q.run = ?"
    )
    row = execute(query, [run.conversation, run.number]).fetchone()
    return Arrival(row[0], row[1], is_served=True) if row else None


def count_ahead(execute: Execute, leases: Leases, conversation: str, arrival: Arrival) -> int:
    """How many runs and requests this one must wait for. At 0 it is its turn.

    It always waits for live processes. Whether it waits for the workers depends on who asks. A served request does,
    since they are also its own way to start. Any other does only while they show signs of life.
    """
    query = "SELECT number, ticket, owner, run FROM queue WHERE conversation = ? AND number <= ? ORDER BY number"
    rows = execute(query, [conversation, arrival.number]).fetchall()
    if not arrival.is_served and arrival.number not in (row[0] for row in rows[-1:]):
        raise RunNotFound(
            f"The run never started: conversation {conversation} was erased, or its place in the queue was lost."
        )
    rows = [row for row in rows if row[0] < arrival.number]
    waiting = sum(run is None and leases.is_waiting(execute, ticket, owner) for _, ticket, owner, run in rows)
    # A run that moves is older than any that is queued, and may hold the very worker that those need.
    queued = 0 if arrival.is_moving else sum(run is not None for *_, run in rows)
    query = (
        "SELECT r.number, r.owner, r.epoch FROM runs r JOIN conversations c ON c.number = r.conversation "
        "WHERE c.id = ? AND r.status = 'running'"
    )
    running = execute(query, [conversation]).fetchall()
    unheld = [epoch for number, owner, epoch in running if not leases.is_held(execute, number, owner)]
    held = len(running) - len(unheld)
    if arrival.is_served:
        return held + waiting + len(unheld) + queued
    # A run with the epoch 0 was accepted, and no worker has taken it yet. The others have lost their process.
    for_workers = unheld.count(0) + queued
    is_attended = for_workers and (held or time.time() - _last_change(execute, conversation) < _PICK_UP_SECONDS)
    return held + waiting + (for_workers if is_attended else 0)


def _last_change(execute: Execute, conversation: str) -> float:
    runs = [*end_of(execute, conversation), *unfinished(execute, conversation)]
    return max((run.updated for run in runs), default=0.0)


def unfinished(execute: Execute, conversation: str) -> list[Summary]:
    """The runs that are at work, and then those that are queued."""
    where = "c.id = ? AND r.status IN ('running', 'queued') ORDER BY r.position DESC, r.number"
    return summaries(execute, where, [conversation])


def standing_still(execute: Execute, leases: Leases, since: float) -> list[list[Summary]]:
    """The unfinished runs of each conversation that has a queue, and in which nobody has worked since then."""
    names = execute("SELECT DISTINCT conversation FROM queue WHERE run IS NOT NULL", []).fetchall()
    lines = (unfinished(execute, name) for (name,) in names if _last_change(execute, name) < since)
    return [line for line in lines if line[1:] and not leases.is_held(execute, line[0].number, line[0].owner)]


def whose_turn(execute: Execute, leases: Leases, conversation: str | None = None) -> list[Summary]:
    """The queued runs that can start, in one conversation or in all."""
    where, values = ("conversation = ?", [conversation]) if conversation else ("TRUE", [])
    firsts = f"SELECT min(number) FROM queue WHERE {where} AND run IS NOT NULL GROUP BY conversation"
    rows = execute(f"SELECT conversation, number, run FROM queue WHERE number IN ({firsts})", values).fetchall()
    free = (run for name, number, run in rows if not count_ahead(execute, leases, name, Arrival(number, None, True)))
    return [found for run in sorted(free) for found in numbered(execute, [run])]


def take_turn(execute: Execute, leases: Leases, conversation: str, arrival: Arrival, end: Summary | None) -> None:
    """Leave the queue. Raises `Stale` if `end` is no longer the conversation's last run, or if another is ahead."""
    if [run.number for run in end_of(execute, conversation)] != ([end.number] if end else []):
        raise Stale
    if count_ahead(execute, leases, conversation, arrival):
        raise Stale
    execute("DELETE FROM queue WHERE number = ?", [arrival.number])


def require_room(execute: Execute, conversation: int, caller: Identity) -> None:
    query = "SELECT conversation, tenant FROM runs WHERE status = 'queued' AND caller = ?"
    theirs = [number for number, tenant in execute(query, [caller.id]).fetchall() if tenant == caller.tenant]
    if theirs.count(conversation) >= MOST_IN_A_CONVERSATION:
        raise QueueFull(f"{MOST_IN_A_CONVERSATION} runs are queued in this conversation, which is the limit.")
    if len(theirs) >= MOST_OF_A_CALLER:
        raise QueueFull(f"{MOST_OF_A_CALLER} of your runs are queued, which is the limit.")


def withdraw(execute: Execute, run: Summary) -> None:
    """Take a queued run that has stopped out of the queue, and its message out of the inbox."""
    execute("DELETE FROM queue WHERE conversation = ? AND run = ?", [run.conversation, run.number])
    query = "DELETE FROM inbox WHERE conversation = ? AND name = ? AND reader IS NULL"
    execute(query, [run.conversation_number, run.id])
