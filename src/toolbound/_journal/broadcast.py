"""How processes tell one another what is not in any entry, such as text that is still arriving.

It is a table, since PostgreSQL's LISTEN does not pass through a pooler and SQLite has nothing of the kind. A row is
of use for a moment only.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from toolbound._journal.database import Database, Execute

KEPT_SECONDS = 30.0
_MOST_IN_A_QUERY = 500


class Message(NamedTuple):
    """A message between processes.

    With `is_subscription`, the sender asks for updates on the runs numbered in `items`. Otherwise `items` are updates.
    """

    number: int
    is_subscription: bool
    items: list[Any]


class Broadcast:
    """Sends and receives news for one process. A process never receives its own news."""

    def __init__(self, database: Database, name: str) -> None:
        self._database, self._name = database, name

    async def send(self, items: list[Any], *, is_subscription: bool) -> None:
        def post() -> None:
            with database.transaction(write=True, flush=False) as execute:
                # The lock makes rows visible in the order of their numbers, so that a reader skips none.
                database.lock_name(execute, "news")
                now = database.now(execute)
                execute("DELETE FROM news WHERE at < ?", [now - KEPT_SECONDS])
                values = [now, self._name, int(is_subscription), body]
                execute("INSERT INTO news (at, sender, is_subscription, body) VALUES (?, ?, ?, ?)", values)

        # Encode as ASCII, because a piece of text may end in half a character, which no database accepts.
        database, body = self._database, json.dumps(items, separators=(",", ":"))
        await database.run(post)

    async def tune_in(self) -> tuple[int, bool]:
        """The number of the latest news, and whether another process has recently asked for updates."""

        def look(execute: Execute) -> tuple[int, bool]:
            (last,) = execute("SELECT coalesce(max(number), 0) FROM news", []).fetchone()
            query = "SELECT 1 FROM news WHERE is_subscription = 1 AND sender != ? AND at > ? LIMIT 1"
            return last, bool(execute(query, [self._name, self._database.now(execute) - KEPT_SECONDS]).fetchone())

        return await self._database.read(look)

    async def receive(self, after: int, *, only_subscriptions: bool) -> list[Message]:
        query = (
            "SELECT number, is_subscription, body FROM news "
            "WHERE number > ? AND sender != ? AND is_subscription >= ? ORDER BY 1"
        )
        rows = await self._database.read(
            lambda execute: execute(query, [after, self._name, int(only_subscriptions)]).fetchall()
        )
        return [Message(number, bool(is_subscription), json.loads(body)) for number, is_subscription, body in rows]

    async def lengths(self, runs: Sequence[int]) -> dict[int, int]:
        """How many entries each run has. One that is erased is left out."""

        def count(execute: Execute, some: Sequence[int]) -> list[tuple[int, int]]:
            last = "SELECT max(seq) + 1 FROM entries WHERE run = runs.number"
            query = f"SELECT number, ({last}) FROM runs WHERE number IN ({', '.join('?' * len(some))})"
            return execute(query, some).fetchall()

        batches = (runs[start : start + _MOST_IN_A_QUERY] for start in range(0, len(runs), _MOST_IN_A_QUERY))
        return {run: length for batch in batches for run, length in await self._database.read(count, batch)}
