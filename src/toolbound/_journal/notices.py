"""The notices that are still to be delivered. A row only points to its run and call, and holds no words.

A process claims a notice under a lease, so no other delivers it while that process lives, and any may once it is dead.
"""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import NamedTuple

from toolbound._core.notices import NoticeChanges, NoticeType
from toolbound._core.text import random_id
from toolbound._journal.database import Execute
from toolbound._journal.leases import Lease, Leases
from toolbound._journal.reading import Selection

# The pause after a failed attempt doubles, from the first to the longest.
FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 300.0
_WITH_RUNS = "FROM notices n JOIN runs r ON r.number = n.run"


class NoticeRow(NamedTuple):
    """`wait` is the seconds until its next attempt is due."""

    id: str
    type: NoticeType
    run_id: str
    run: int
    call_id: str
    created: float
    attempts: int
    wait: float


def change(execute: Execute, leases: Leases, run: int, changes: NoticeChanges) -> None:
    for call_id, kind in changes.items():
        execute("DELETE FROM notices WHERE run = ? AND call_id = ?", [run, call_id])
        if kind:
            now = leases.database.now(execute)
            execute(
                "INSERT INTO notices (run, call_id, id, kind, created, due) VALUES (?, ?, ?, ?, ?, ?)",
                [run, call_id, random_id("notice"), kind, now, now],
            )


def oldest(execute: Execute, whose: Selection) -> float | None:
    """When the oldest undelivered notice was stored. Of `whose`, only the tenant and the caller count."""
    tests = {"r.tenant = ?": whose.tenant, "r.caller = ?": whose.caller}
    given = {test: value for test, value in tests.items() if value is not None}
    others = "1 = 1" if whose.any_tenant or whose.tenant is not None else "r.tenant IS NULL"
    query = f"SELECT min(n.created) {_WITH_RUNS} WHERE {' AND '.join([others, *given])}"
    found: float | None = execute(query, list(given.values())).fetchone()[0]
    return found


class Outbox:
    def __init__(self, leases: Leases) -> None:
        self._leases, self._database = leases, leases.database

    async def upcoming(self, agent: str | None, most: int, without: Collection[str]) -> list[NoticeRow]:
        """The next notices of the runs with this name or none, new ones first, but for those with the ids `without`."""
        query = (
            f"SELECT n.id, n.kind, r.id, n.run, n.call_id, n.created, n.attempts, n.due - ? {_WITH_RUNS} "
            "WHERE r.agent IS NULL OR r.agent = ? ORDER BY n.attempts > 0, n.due LIMIT ?"
        )

        def read(execute: Execute) -> list[NoticeRow]:
            rows = execute(query, [self._database.now(execute), agent or "", most + len(without)]).fetchall()
            return [NoticeRow(*row) for row in rows if row[0] not in without]

        return await self._database.read(read)

    @asynccontextmanager
    async def claim(self, notice: NoticeRow) -> AsyncIterator[bool]:
        """Hold a notice for one attempt. Yields False if it is gone, or another process has it or has just tried."""
        async with self._leases.lend() as lease:
            yield await self._leases.acquire(self._claim, notice, lease, flush=False)

    def _claim(self, execute: Execute, notice: NoticeRow, lease: Lease) -> bool:
        query = f"SELECT ticket, owner FROM notices WHERE id = ? AND attempts = ?{self._database.lock_row}"
        row = execute(query, [notice.id, notice.attempts]).fetchone()
        if not row or (row[0] and self._leases.is_waiting(execute, *row)):
            return False
        self._leases.enlist(execute, lease)
        # The attempt counts from now, so that a notice that kills its process is tried ever more rarely too.
        due = self._database.now(execute) + _pause(notice)
        query = "UPDATE notices SET ticket = ?, owner = ?, attempts = attempts + 1, due = ? WHERE id = ?"
        execute(query, [lease.ticket, lease.owner, due, notice.id])
        return True

    async def put_off(self, notice: NoticeRow) -> None:
        def write(execute: Execute) -> None:
            query = "UPDATE notices SET ticket = NULL, owner = NULL, due = ? WHERE id = ? AND attempts = ?"
            execute(query, [self._database.now(execute) + _pause(notice), notice.id, notice.attempts + 1])

        await self._database.write(write)

    async def remove(self, notice: NoticeRow) -> None:
        await self._database.write(lambda execute: execute("DELETE FROM notices WHERE id = ?", [notice.id]))


def _pause(notice: NoticeRow) -> float:
    return min(FIRST_PAUSE_SECONDS * 2.0 ** min(notice.attempts, 20), _LONGEST_PAUSE_SECONDS)
