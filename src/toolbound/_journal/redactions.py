"""The table `redactions`: what a search of a conversation's entries has found, so that a page can be masked alone.

A conversation's rows are numbered under its lock, so a process that has the first rows reads only those that follow.
"""

import json
import threading
import time
from typing import NamedTuple

from toolbound._core.entries import Entry
from toolbound._core.errors import JournalError
from toolbound._core.state import State
from toolbound._journal.database import Execute
from toolbound._tools.sensitive import Revealed, Secrets

# The size of the cache, in characters of rows, and the least that one conversation counts for.
_MOST_REMEMBERED, _LEAST_REMEMBERED = 10_000_000, 5000


def as_row(found: Revealed) -> str | None:
    """None if there is nothing to store. It is ASCII, because a value may hold a character that no database takes."""
    if not any(found):
        return None
    return json.dumps({name: sorted(items) for name, items in found._asdict().items() if items}, separators=(",", ":"))


def found_in(top: State, entry: Entry) -> str | None:
    """The row for an entry that is about to be applied to a run."""
    return as_row(top.position.secrets.search(top, entry))


def _from_row(body: str) -> Revealed:
    try:
        given = json.loads(body)
        fields, searched = (frozenset((a, b) for a, b in given.get(name, ())) for name in ("fields", "searched"))
        return Revealed(frozenset(map(str, given.get("values", ()))), fields, searched)
    except (ValueError, TypeError, AttributeError):
        raise JournalError("The journal is corrupt in the list of a conversation's sensitive values.") from None


def add(execute: Execute, conversation: int, row: str | None) -> None:
    """The caller holds the lock on the conversation."""
    if row:
        query = "SELECT coalesce(max(number), 0) FROM redactions WHERE conversation = ?"
        (last,) = execute(query, [conversation]).fetchone()
        execute("INSERT INTO redactions VALUES (?, ?, ?, ?)", [conversation, last + 1, time.time(), row])


def found_elsewhere(execute: Execute, conversation: int, run: State) -> bool:
    """Whether another process has found something to mask, while a run that knows of no sensitive value was at work.

    It may have started a branch, or settled an earlier run's write. Neither can happen during a first run.
    """
    secrets = run.position.secrets
    if run.started.after is None or not secrets.is_empty:
        return False
    rows = execute("SELECT body FROM redactions WHERE conversation = ?", [conversation]).fetchall()
    return any(
        found.values or any(field not in secrets.fields_of(run, tool) for tool, field in found.fields)
        for found in (_from_row(body) for (body,) in rows)
    )


class _Read(NamedTuple):
    """Secrets, and the number and the time of the last row in them. A restored or recreated journal reuses numbers."""

    secrets: Secrets
    last: tuple[int, float] = (0, 0.0)
    size: int = _LEAST_REMEMBERED


class News(NamedTuple):
    """The rows that follow those that were read before."""

    conversation: int
    before: _Read
    rows: list[tuple[int, float, str]]

    @property
    def size(self) -> int:
        return sum(len(body) for _, _, body in self.rows)


class SecretsReader:
    """Reads the secrets of conversations, and caches those that were used last."""

    def __init__(self) -> None:
        self._remembered: dict[int, _Read] = {}
        self._size = 0
        self._lock = threading.Lock()

    def fetch(self, execute: Execute, conversation: int) -> News:
        """Call this in the transaction that reads the entries, so that no secret of theirs is missing."""
        before = self._remembered.get(conversation)
        query = "SELECT number, at FROM redactions WHERE conversation = ? AND number = ?"
        if not before or (before.last[0] and execute(query, [conversation, before.last[0]]).fetchone() != before.last):
            before = _Read(Secrets(is_stored=True))
        query = "SELECT number, at, body FROM redactions WHERE conversation = ? AND number > ? ORDER BY number"
        return News(conversation, before, execute(query, [conversation, before.last[0]]).fetchall())

    def build(self, news: News) -> Secrets:
        conversation, read, rows = news
        for number, at, body in rows:
            read.secrets.keep(_from_row(body))
            read = _Read(read.secrets, (number, at), read.size + len(body))
        self._remember(conversation, read)
        return read.secrets

    def _remember(self, conversation: int, read: _Read) -> None:
        # A thread that finds the lock taken does without the cache, so none can wait for one that a fork has lost.
        if not self._lock.acquire(blocking=False):
            return
        try:
            if replaced := self._remembered.pop(conversation, None):
                self._size -= replaced.size
            while self._remembered and self._size + read.size > _MOST_REMEMBERED:
                self._size -= self._remembered.pop(next(iter(self._remembered))).size
            self._remembered[conversation] = read
            self._size += read.size
        finally:
            self._lock.release()

    def forget(self) -> None:
        with self._lock:
            self._remembered, self._size = {}, 0
