"""A conversation's inbox in its table. Whoever posts or claims an item holds the lock on the conversation's row."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import NamedTuple

from toolbound._core.inbox import InboxItem, LateResult, first_id
from toolbound._core.text import to_json
from toolbound._core.values import Content
from toolbound._journal.database import Execute
from toolbound._journal.leases import Arrival
from toolbound._journal.records import builder


class Posted(NamedTuple):
    """A joined message. `request` is its digest, and `reader` the id of the run that has read it, if one has."""

    name: str
    number: int
    request: str
    reader: str | None


def post_late(execute: Execute, conversation: int, results: Iterable[LateResult]) -> None:
    for late in results:
        execute("INSERT INTO inbox (conversation, body) VALUES (?, ?)", [conversation, to_json(asdict(late))])


def post_again(execute: Execute, conversation: int, results: Iterable[LateResult]) -> None:
    """Post the results, except those that are already unread in the inbox."""
    waiting = {first_id(item.late.call) for item in unread(execute, conversation) if item.late}
    post_late(execute, conversation, (late for late in results if first_id(late.call) not in waiting))


def post_message(
    execute: Execute, conversation: int, message: Content, name: str, request: str, arrival: Arrival
) -> None:
    execute(
        "INSERT INTO inbox (conversation, body, name, request, arrived, heard) VALUES (?, ?, ?, ?, ?, ?)",
        [conversation, to_json({"message": message}), name, request, arrival.number, arrival.heard],
    )


def heard_with(execute: Execute, item: int) -> int | None:
    """The last run whose ending the sender of a message could know of."""
    row = execute("SELECT heard FROM inbox WHERE number = ?", [item]).fetchone()
    return row[0] if row else None


def find(execute: Execute, conversation: str, name: str) -> Posted | None:
    query = (
        "SELECT i.number, i.request, r.id FROM inbox i JOIN conversations c ON c.number = i.conversation "
        "LEFT JOIN runs r ON r.number = i.reader WHERE c.id = ? AND i.name = ?"
    )
    row = execute(query, [conversation, name]).fetchone()
    return Posted(name, *row) if row else None


def unread(execute: Execute, conversation: int, before: int | None = None) -> list[InboxItem]:
    """The unread items: late results first, then the messages that arrived `before` a queue number, in order."""
    query = (
        "SELECT number, body FROM inbox WHERE conversation = ? AND reader IS NULL AND arrived < ? "
        "ORDER BY arrived, number"
    )
    return [_item(*row) for row in execute(query, [conversation, before or 2**62]).fetchall()]


def _item(number: int, body: str) -> InboxItem:
    data = json.loads(body)
    if "message" in data:
        return InboxItem(number, message=data["message"])
    return InboxItem(number, late=builder(LateResult)(data))


def claim(execute: Execute, numbers: Iterable[int], run: int) -> bool:
    """Mark items as read by `run`. Returns False, and changes nothing, if another run has read one of them."""
    numbers = list(numbers)
    if not all(execute("SELECT 1 FROM inbox WHERE number = ? AND reader IS NULL", [n]).fetchone() for n in numbers):
        return False
    for number in numbers:
        execute("UPDATE inbox SET reader = ?, body = '' WHERE number = ?", [run, number])
        _drop_queued_run(execute, number)
    return True


def _drop_queued_run(execute: Execute, item: int) -> None:
    """Delete the queued run of a joined message that has been read. That run existed in case nobody read it."""
    query = (
        "SELECT r.number FROM inbox i JOIN runs r ON r.id = i.name AND r.conversation = i.conversation "
        "WHERE i.number = ? AND r.status = 'queued'"
    )
    for (number,) in execute(query, [item]).fetchall():
        for table, column in (("queue", "run"), ("entries", "run"), ("tallies", "run"), ("runs", "number")):
            execute(f"DELETE FROM {table} WHERE {column} = ?", [number])
