"""Stores a run's steps. Nothing else writes `entries` or `marks`, or a run's status and place."""

import json
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial

from toolbound._core.commit import Commit, commit_of
from toolbound._core.decisions import expiring, overtaking
from toolbound._core.entries import Entry, Inherited, Started
from toolbound._core.ledger import Row
from toolbound._core.phase import Phase
from toolbound._core.searching import indexed
from toolbound._core.state import State
from toolbound._core.steps import superseding
from toolbound._core.values import Identity
from toolbound._journal import inbox, marks, notices, queue, rates, reading, redactions, stats
from toolbound._journal.database import Database, Execute, Stale
from toolbound._journal.leases import Leases
from toolbound._journal.marks import IsHeld
from toolbound._journal.reading import RunReader, Stored, Summary
from toolbound._journal.records import Record, encode, settings_for


def store(execute: Execute, conversation: int, run: int, seq: int, body: str, commit: Commit, leases: Leases) -> bool:
    """Store one step. Returns False, and changes nothing, if another run has read one of its items of the inbox.

    If the commit `is_shared`, the caller holds the lock on the conversation.
    """
    if commit.read and not inbox.claim(execute, commit.read, run):
        return False
    execute("INSERT INTO entries (run, seq, body) VALUES (?, ?, ?)", [run, seq, body])
    if commit.is_shared:
        store_rows(execute, conversation, commit, leases.is_held)
        inbox.post_late(execute, conversation, filter(None, [commit.late]))
    if charges := commit.charged + commit.given_back:
        rates.lock(execute, leases.database, charges)
        rates.uncount(execute, commit.given_back)
        rates.count(execute, leases.database, commit.charged, run)
    if commit.cut:
        call_id, cut = commit.cut
        execute(
            "INSERT INTO wholes VALUES (?, ?, ?, ?, ?) ON CONFLICT (conversation, call_id, run) "
            "DO UPDATE SET is_complete = excluded.is_complete, body = excluded.body",
            [conversation, call_id, run, int(cut.is_complete), cut.whole],
        )
    notices.change(execute, leases, run, commit.notices)
    return True


def store_rows(execute: Execute, conversation: int, commit: Commit, is_held: IsHeld) -> None:
    for row in commit.removed:
        query = "DELETE FROM marks WHERE conversation = ? AND kind = ? AND subject = ? AND run = ? AND call_id = ?"
        execute(query, [conversation, *row])
    add_rows(execute, conversation, commit.adds(partial(marks.bearing_on, execute, conversation, is_held)))


def add_rows(execute: Execute, conversation: int, rows: Iterable[Row]) -> None:
    for row in rows:
        execute("INSERT INTO marks VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", [conversation, *row])


def take_hand_out(execute: Execute, database: Database, run: Summary, call_id: str) -> bool:
    """Whether we are the first to take this external write, which still waits for its result."""
    database.lock_conversation(execute, run.conversation_number)
    query = "SELECT kind FROM marks WHERE conversation = ? AND kind IN ('out', 'taken') AND run = ? AND call_id = ?"
    if [kind for (kind,) in execute(query, [run.conversation_number, run.number, call_id]).fetchall()] != ["out"]:
        return False
    add_rows(execute, run.conversation_number, [Row("taken", "", run.number, call_id)])
    return True


# A run's row


def insert_run(execute: Execute, started: Started, conversation: int, name: str, at: float, heard: int | None) -> int:
    """Insert the row of a run that has no position in its conversation yet, and return its number."""
    status = "queued" if started.is_queued else "running"
    whose = *Identity.of(started.caller), started.agent, started.version
    execute(
        "INSERT INTO runs (id, caller, tenant, agent, version, status, created, updated, conversation, heard, "
        "words, unindexed, caption, position) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0) "
        "ON CONFLICT (id) DO NOTHING",
        [started.run_id, *whose, status, at, at, conversation, heard, *indexed(started, name)],
    )
    query = "SELECT number, EXISTS (SELECT 1 FROM entries WHERE run = number AND seq = 0) FROM runs WHERE id = ?"
    number, is_taken = execute(query, [started.run_id]).fetchone()
    # Another request with this id came first. Raising also rolls back the closing of the previous run.
    if is_taken:
        raise Stale
    return int(number)


def start_queued(execute: Execute, run: int, started: Started, at: float, heard: int | None) -> None:
    """Make a queued run due. Its placeholder makes way for its real start."""
    execute("DELETE FROM entries WHERE run = ?", [run])
    execute(
        "UPDATE runs SET status = 'running', updated = ?, epoch = 0, heard = ?, agent = ?, version = ? "
        "WHERE number = ?",
        [at, heard, started.agent, started.version, run],
    )


def put_at_end(
    execute: Execute, conversation: int, run: int, parent: int | None, inherited: Inherited, same: Collection[str] = ()
) -> None:
    """`same` names the settings that the run's first entry leaves out."""
    _turn_to(execute, conversation, parent)
    last = "SELECT coalesce(max(position), 0) FROM runs WHERE conversation = ?"
    changes = f"parent = ?, has_checkpoint = ?, settings_from = ?, is_aside = 0, position = ({last}) + 1"
    values = parent, int(inherited.base is not None), settings_from(execute, parent, same), conversation
    execute(f"UPDATE runs SET {changes} WHERE number = ?", [*values, run])


def _turn_to(execute: Execute, conversation: int, run: int | None) -> None:
    """Set aside the runs that this one does not descend from, and take back those that it does."""
    taken_back, fork = [], 0
    query = "SELECT parent, position, is_aside FROM runs WHERE number = ?"
    while run is not None and (row := execute(query, [run]).fetchone()):
        if not row[2] or run in taken_back:
            fork = row[1]
            break
        taken_back.append(run)
        run = row[0]
    execute(
        "UPDATE runs SET is_aside = 1 WHERE conversation = ? AND position > ? AND is_aside = 0", [conversation, fork]
    )
    for number in taken_back:
        execute("UPDATE runs SET is_aside = 0 WHERE number = ?", [number])


def settings_from(execute: Execute, parent: int | None, same: Collection[str]) -> str | None:
    """Where the settings are stored that a run shares with its parent. A parent's first entry never changes."""
    if not (same and (row := execute("SELECT settings_from FROM runs WHERE number = ?", [parent]).fetchone())):
        return None
    earlier = json.loads(row[0] or "{}")
    return json.dumps({name: earlier.get(name, parent) for name in same}, separators=(",", ":"))


def restate(execute: Execute, run: int, seq: int, body: str) -> None:
    """Store an entry in another form that means the same."""
    execute("UPDATE entries SET body = ? WHERE run = ? AND seq = ?", [body, run, seq])


def sum_up(execute: Execute, state: State, phase: Phase, worked: float) -> None:
    """Update a run's row and tallies, and clear its owner. A cancel request is kept while the run can still go on."""
    if phase.name == "running":
        # It is only being resumed. Its figures stay as they were when it last ended or waited.
        changes = "status = 'running', reason = NULL, updated = ?, expires = NULL, unsettled = ?, owner = NULL"
        query = f"UPDATE runs SET {changes}, epoch = epoch + 1 WHERE number = ?"
        execute(query, [time.time(), len(state.unsettled), state.position.number])
        return
    expires = state.expires if phase.name in ("waiting", "decided") else None
    tallies = stats.tally(state, worked)
    cost = tallies["run", ""].nanodollars
    counts = state.replies.rounds, state.usage.total_tokens, expires, len(state.unsettled), cost
    execute(
        "UPDATE runs SET status = ?, reason = ?, updated = ?, rounds = ?, tokens = ?, expires = ?, unsettled = ?, "
        "nanodollars = ?, owner = NULL, epoch = epoch + 1, must_stop = must_stop * ? WHERE number = ?",
        [*phase, time.time(), *counts, int(phase.can_go_on), state.position.number],
    )
    stats.keep(execute, state.position.number, tallies)


def count_unsettled(execute: Execute, run: int, count: int) -> None:
    execute("UPDATE runs SET unsettled = ? WHERE number = ?", [count, run])


# A run that nobody holds


async def read_free(reader: RunReader, leases: Leases, run_id: str) -> Stored:
    """Read a run in order to add to it. Raises `RunHeld` if someone holds it."""

    def find(execute: Execute) -> list[Summary]:
        # Check the owner in a read transaction first. An owner that froze during a write would block our write.
        leases.require_free(execute, summary := reading.summary(execute, run_id))
        return [summary]

    return (await reader.load(find))[0]


@dataclass
class Commits:
    """New steps of a run that nobody holds. They are stored only if the run has not changed since it was read."""

    run: Stored
    steps: list[tuple[str, Commit]] = field(default_factory=list)
    found: list[str | None] = field(default_factory=list)

    @classmethod
    def of(cls, run: Stored, entries: Callable[[State], Iterable[Entry]]) -> "Commits":
        """Expire the run's overdue calls, and then apply the entries to `run.state`."""
        commits = cls(run)
        commits.add(expiring(run.state, time.time()))
        commits.add(entries(run.state))
        return commits

    def add(self, entries: Iterable[Entry]) -> None:
        _, state, records = self.run
        for entry in entries:
            body = encode(Record(entry, records[-1].worked), settings_for(entry, state))
            self.steps.append((body, commit_of(state, entry)))
            self.found.append(redactions.found_in(state, entry))
            state.apply(entry)

    def store(self, execute: Execute, database: Database, leases: Leases) -> None:
        summary, state, records = self.run
        database.lock_conversation(execute, summary.conversation_number)
        execute(f"SELECT 1 FROM runs WHERE number = ?{database.lock_row}", [summary.number])
        now = reading.numbered(execute, [summary.number])
        if now:
            leases.require_free(execute, now[0])
        (last,) = execute("SELECT max(seq) FROM entries WHERE run = ?", [summary.number]).fetchone()
        # Compare the position too: when a queued run starts, its position changes but its number of entries does not.
        if not now or last != len(records) - 1 or now[0].position != summary.position:
            raise Stale
        for seq, (body, commit) in enumerate(self.steps, len(records)):
            store(execute, summary.conversation_number, summary.number, seq, body, commit, leases)
        for row in self.found:
            redactions.add(execute, summary.conversation_number, row)
        if self.steps:
            if summary.status == "queued" and state.phase.name != "queued":
                queue.withdraw(execute, summary)
            elif summary.status != "queued" and state.phase.name == "queued":
                queue.add_run(execute, summary.conversation, summary.number)
            sum_up(execute, state, state.phase, records[-1].worked)


def closing(end: Stored) -> Commits:
    """The steps that close or overtake the conversation's last run.

    Without them that run could be resumed in place, which would change the history of the run that follows it.
    """
    return Commits.of(end, overtaking if end.state.ended.status == "waiting" else superseding)


def parent_from(end: Commits | None) -> tuple[int | None, State | None]:
    """The number and state of the next run's parent. A waiting run can still change, so its own parent is used."""
    if end is None:
        return None, None
    summary, state, _ = end.run
    return (summary.parent, state.position.parent) if state.ended.status == "waiting" else (summary.number, state)
