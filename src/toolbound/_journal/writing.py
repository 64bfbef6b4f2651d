"""The pieces of the transactions that write. A conversation's row is always locked before those of its runs."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from toolbound._core.conversation import Change, changes_from
from toolbound._core.decisions import expiring
from toolbound._core.entries import Entry
from toolbound._core.inbox import LateResult, late_result
from toolbound._core.phase import Phase
from toolbound._core.state import State
from toolbound._core.tally import tally
from toolbound._journal import inbox, marks, queued_runs, reading, stats
from toolbound._journal.database import Database, Execute
from toolbound._journal.leases import Leases
from toolbound._journal.reading import RunReader, Stored, Summary, summaries
from toolbound._journal.records import Record, encode, settings_for


class Stale(Exception):
    """The data that an operation read has changed, so the operation must start again."""


def lock_conversation(execute: Execute, database: Database, number: int) -> None:
    # Without row locks, a transaction that writes has the whole database to itself.
    if database.lock_row:
        execute(f"SELECT 1 FROM conversations WHERE number = ?{database.lock_row}", [number])


def insert(execute: Execute, run: int, first: int, bodies: Iterable[str]) -> None:
    for seq, body in enumerate(bodies, first):
        execute("INSERT INTO entries (run, seq, body) VALUES (?, ?, ?)", [run, seq, body])


def sum_up(execute: Execute, state: State, phase: Phase, worked: float) -> None:
    """Update a run's row and tallies, and clear its owner. A cancel request is kept while the run can still go on."""
    expires = state.expires if phase.name in ("waiting", "decided") else None
    counts = state.replies.rounds, state.usage.total_tokens, expires, len(state.unsettled)
    execute(
        "UPDATE runs SET status = ?, reason = ?, updated = ?, rounds = ?, tokens = ?, expires = ?, unsettled = ?, "
        "owner = NULL, epoch = epoch + 1, cancel = cancel * ? WHERE number = ?",
        [*phase, time.time(), *counts, int(phase.can_go_on), state.position.number],
    )
    stats.keep(execute, state.position.number, tally(state, worked))


async def read_free(reader: RunReader, leases: Leases, run_id: str) -> Stored:
    """Read a run in order to amend it. Raises `RunHeld` if someone holds it."""

    def find(execute: Execute) -> list[Summary]:
        # Check the owner in a read transaction first. An owner that froze during a write would block our write.
        leases.require_free(execute, summary := reading.summary(execute, run_id))
        return [summary]

    return (await reader.load(find))[0]


@dataclass
class Amendment:
    """New entries for a run that nobody holds. They are stored only if the run has not changed since it was read."""

    run: Stored
    bodies: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    late: list[LateResult] = field(default_factory=list)

    @classmethod
    def of(cls, run: Stored, entries: Callable[[State], Iterable[Entry]]) -> "Amendment":
        """Expire the run's overdue calls, and then apply the entries to `run.state`."""
        amendment = cls(run)
        amendment.add(expiring(run.state, time.time()))
        amendment.add(entries(run.state))
        return amendment

    def add(self, entries: Iterable[Entry]) -> None:
        _, state, records = self.run
        for entry in entries:
            self.changes += changes_from(state, entry)
            self.late += filter(None, [late_result(state, entry)])
            self.bodies.append(encode(Record(entry, records[-1].worked), settings_for(entry, state)))
            state.apply(entry)

    def store(self, execute: Execute, database: Database, leases: Leases) -> None:
        summary, state, records = self.run
        lock_conversation(execute, database, summary.conversation_number)
        execute(f"SELECT 1 FROM runs WHERE number = ?{database.lock_row}", [summary.number])
        now = summaries(execute, "r.number = ?", [summary.number])
        if now:
            leases.require_free(execute, now[0])
        (last,) = execute("SELECT max(seq) FROM entries WHERE run = ?", [summary.number]).fetchone()
        # Compare the position too: when a queued run starts, its position changes but its number of entries does not.
        if not now or last != len(records) - 1 or now[0].position != summary.position:
            raise Stale
        if self.bodies:
            insert(execute, summary.number, len(records), self.bodies)
            marks.apply(execute, summary.conversation_number, summary.number, self.changes, leases.is_held)
            inbox.post_late(execute, summary.conversation_number, self.late)
            if summary.phase.name == "queued" and state.phase.name != "queued":
                queued_runs.withdraw(execute, summary)
            sum_up(execute, state, state.phase, records[-1].worked)
