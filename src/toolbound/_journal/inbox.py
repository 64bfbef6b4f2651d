"""A conversation's letters in their table. Whoever posts or claims one holds the lock on the conversation's row."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import NamedTuple

from toolbound._core.inbox import InboxItem, LateResult, first_id
from toolbound._core.text import to_json
from toolbound._core.values import Content
from toolbound._journal import queued_runs
from toolbound._journal.database import Execute
from toolbound._journal.records import builder

# For a query on `runs`: whether the run's conversation has an unread letter.
HAS_UNREAD = "EXISTS (SELECT 1 FROM inbox WHERE inbox.conversation = runs.conversation AND inbox.reader IS NULL)"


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
    waiting = {first_id(letter.late.call) for letter in unread(execute, conversation) if letter.late}
    post_late(execute, conversation, (late for late in results if first_id(late.call) not in waiting))


def post_message(execute: Execute, conversation: int, message: Content, name: str, request: str, arrived: int) -> None:
    """Post a user's message. `arrived` is the sender's number in the queue."""
    execute(
        "INSERT INTO inbox (conversation, body, name, request, arrived) VALUES (?, ?, ?, ?, ?)",
        [conversation, to_json({"message": message}), name, request, arrived],
    )


def last_arrival(execute: Execute, conversation: int) -> int:
    """The `arrived` value for a sender who is not in the queue. It sorts the message after all earlier ones."""
    query = "SELECT coalesce(max(arrived), 0) FROM inbox WHERE conversation = ? AND reader IS NULL"
    return max(1, int(execute(query, [conversation]).fetchone()[0]))


def find(execute: Execute, conversation: str, name: str) -> Posted | None:
    query = (
        "SELECT i.number, i.request, r.id FROM inbox i JOIN conversations c ON c.number = i.conversation "
        "LEFT JOIN runs r ON r.number = i.reader WHERE c.id = ? AND i.name = ?"
    )
    row = execute(query, [conversation, name]).fetchone()
    return Posted(name, *row) if row else None


def unread(execute: Execute, conversation: int, before: int | None = None) -> list[InboxItem]:
    """The unread letters: late results first, then the messages that arrived `before` a queue number, in order."""
    query = (
        "SELECT number, body FROM inbox WHERE conversation = ? AND reader IS NULL AND arrived < ? "
        "ORDER BY arrived, number"
    )
    return [_letter(*row) for row in execute(query, [conversation, before or 2**62]).fetchall()]


def _letter(number: int, body: str) -> InboxItem:
    data = json.loads(body)
    if "message" in data:
        return InboxItem(number, message=data["message"])
    return InboxItem(number, late=builder(LateResult)(data))


def claim(execute: Execute, numbers: Iterable[int], run: int) -> bool:
    """Mark letters as read by `run`. Returns False, and changes nothing, if another run has read one of them."""
    numbers = list(numbers)
    if not all(execute("SELECT 1 FROM inbox WHERE number = ? AND reader IS NULL", [n]).fetchone() for n in numbers):
        return False
    for number in numbers:
        execute("UPDATE inbox SET reader = ?, body = '' WHERE number = ?", [run, number])
        queued_runs.drop(execute, number)
    return True
