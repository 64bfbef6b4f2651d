"""Finds out what has changed in conversations, whichever process changed it, at a cost that ignores their length."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from toolbound._core.phase import Phase, PhaseName
from toolbound._core.values import Identity, Reason
from toolbound._journal.database import Database, Execute, slots

_AT_ONCE = 200
_SELECT = (
    "SELECT r.number, r.id, c.id, r.caller, r.tenant, r.status, r.reason, r.updated, r.unsettled, r.must_stop "
    "FROM conversations c, runs r WHERE"
)
# A query for each, since with OR a planner goes through all of a conversation's runs.
_OPEN_OR_LAST = (
    "r.conversation = c.number AND r.status IN ('queued', 'running', 'decided', 'waiting')",
    "r.conversation = c.number AND r.status = 'stopped' AND r.reason = 'api_error'",
    "r.number = (SELECT max(number) FROM runs WHERE conversation = c.number)",
)


class RunStatus(NamedTuple):
    number: int
    id: str
    conversation: str
    caller: str | None
    tenant: str | None
    status: PhaseName
    reason: Reason | None
    updated: float
    unsettled: int
    must_stop: int

    @property
    def phase(self) -> Phase:
        return Phase(self.status, self.reason)

    @property
    def identity(self) -> Identity:
        return Identity(self.caller, self.tenant)

    @property
    def is_open(self) -> bool:
        """Whether it can still change."""
        return self.phase.can_go_on or self.unsettled > 0


class Changes:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def outlines(self, conversations: Sequence[str]) -> dict[str, set[RunStatus]]:
        """Each conversation's open runs and its last run. Whatever happens in a conversation changes these."""

        def read(execute: Execute, some: Sequence[str]) -> list[RunStatus]:
            named = f"c.id IN ({slots(some)})"
            queries = [f"{_SELECT} {named} AND {test}" for test in _OPEN_OR_LAST]
            # Unsettled writes are few in the whole journal, so this one starts from their index.
            unsettled = "r.number IN (SELECT number FROM runs WHERE unsettled > 0) AND c.number = r.conversation"
            queries.append(f"{_SELECT} {named} AND {unsettled}")
            return [RunStatus(*row) for row in execute(" UNION ALL ".join(queries), [*some] * len(queries)).fetchall()]

        found: dict[str, set[RunStatus]] = defaultdict(set)
        for start in range(0, len(conversations), _AT_ONCE):
            for run in await self._database.read(read, conversations[start : start + _AT_ONCE]):
                found[run.conversation].add(run)
        return found

    async def after(self, conversation: str, number: int) -> list[RunStatus]:
        """The next few runs of a conversation."""
        query = f"{_SELECT} c.id = ? AND r.conversation = c.number AND r.number > ? ORDER BY r.number LIMIT {_AT_ONCE}"
        rows = await self._database.read(lambda execute: execute(query, [conversation, number]).fetchall())
        return [RunStatus(*row) for row in rows]

    async def numbered(self, numbers: Sequence[int]) -> list[RunStatus]:
        """These runs. One that is erased is left out."""

        def read(execute: Execute, some: Sequence[int]) -> list[RunStatus]:
            query = f"{_SELECT} c.number = r.conversation AND r.number IN ({slots(some)}) ORDER BY r.number"
            return [RunStatus(*row) for row in execute(query, some).fetchall()]

        batches = (numbers[start : start + _AT_ONCE] for start in range(0, len(numbers), _AT_ONCE))
        return [run for batch in batches for run in await self._database.read(read, batch)]
