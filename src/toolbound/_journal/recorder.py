"""Appends to a run under its lease."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

from toolbound._core.charges import Charge
from toolbound._core.commit import Commit, Snapshot, commit_of
from toolbound._core.entries import (
    Answered,
    CallFinished,
    Decided,
    Ended,
    Entry,
    HandedOut,
    Inside,
    Joined,
    Replied,
    Settled,
    WriteStarted,
)
from toolbound._core.errors import RunConflict, RunNotFound
from toolbound._core.gate import Candidate, open_doubts
from toolbound._core.inbox import InboxItem
from toolbound._core.ledger import Ledger, Lookup
from toolbound._core.phase import Phase
from toolbound._core.recorder import Writers
from toolbound._core.state import State
from toolbound._core.steps import next_step
from toolbound._journal import append, inbox, marks, queue, rates, redactions
from toolbound._journal.database import Database, Execute, Stale, Unreachable
from toolbound._journal.leases import PULSE_SECONDS, Lease, Leases
from toolbound._journal.reading import HAS_UNREAD, RunReader, decoding, end_of, entry_rows, numbered
from toolbound._journal.records import Record, decode, encode, settings_for

T = TypeVar("T")
OUTAGE_SECONDS = 60.0


class _Append(NamedTuple):
    seq: int
    commit: Commit
    body: str
    found: str | None
    worked: float
    candidate: Candidate | None
    unless_joined: bool


def _without_whole(entry: Entry) -> Entry:
    """Once it is stored, a large result need not stay in memory."""
    if isinstance(entry, Inside):
        return replace(entry, entry=_without_whole(entry.entry))
    assert isinstance(entry, CallFinished | Settled) and entry.cut
    return replace(entry, cut=replace(entry.cut, whole=None))


@dataclass
class JournalRecorder:
    """The `Recorder` for a run in a journal. If the run has nothing to do, the lease does not hold it."""

    database: Database
    leases: Leases
    reader: RunReader
    lease: Lease
    conversation_number: int
    state: State
    worked: float
    is_durable: bool = True
    has_unread: bool = False

    def __post_init__(self) -> None:
        self.has_unread = self.lease.has_unread
        self.interjected: set[str] = set()
        # For each entry that it has appended, the rest of its `Record`.
        self.stamps: list[tuple[float, float, int]] = []
        # Whether, at its rest, the journal would mask more of the run than its state would.
        self.lacks_secrets = False
        self._charging = asyncio.Lock()
        self._at_rest: Snapshot | None = None
        # Whether a queued run may be waiting for this one to end.
        self.has_queue = True
        # A reply that has been applied, and is stored in the transaction of the ending that follows it.
        self._answer: _Append | None = None

    def on_cancel(self, cancel: Callable[[], object]) -> None:
        self.lease.on_cancel = cancel
        if self.lease.cancelled:
            cancel()

    async def consult(self, call: Lookup, judge: Callable[[Ledger], T]) -> T:
        return judge(await self._read(lambda execute: self._ledger(execute, call)))

    def _ledger(self, execute: Execute, call: Lookup) -> Ledger:
        ledger = marks.bearing_on(execute, self.conversation_number, self.leases.is_held, call)
        ledger.used = rates.used(execute, self.database, call.charges)
        return ledger

    async def snapshot(self) -> Snapshot:
        """The conversation as it was when the run ended or began to wait."""
        await self._store_answer()
        return self._at_rest or await self._read(self._snapshot)

    def _snapshot(self, execute: Execute) -> Snapshot:
        return marks.snapshot(execute, self.conversation_number, self.leases.is_held, self.state.position.number)

    async def writers(self, most: int) -> Writers:
        own, conversation = self.state.position.number, self.conversation_number
        wanted, more, doubts = await self._read(
            lambda execute: marks.writers(execute, conversation, self.leases.is_held, own, most)
        )
        others = await self.reader.load(lambda execute: numbered(execute, wanted - {own}))
        runs = [*(run.state for run in sorted(others, key=lambda run: run.summary.position)), self.state]
        return Writers(runs, more, min(runs, key=lambda run: run.position.number).started, doubts)

    async def within_rate(self, charge: Charge, *, spend: bool) -> bool:
        # Without the lock, parallel calls would race for the last uses that a rate limit allows.
        async with self._charging:
            return not await self._through_outage(lambda: rates.seconds_until_room(self.database, charge, spend))

    async def give_back(self, charge: Charge) -> None:
        await self._through_outage(lambda: rates.give_back(self.database, charge))

    async def still_making(self, call_id: str, end: Future[None]) -> Future[None]:
        lease, released = Lease(), Future[None]()

        def enlist() -> None:
            with self.database.transaction(write=True, flush=False) as execute:
                queue.start_making(execute, self.leases, lease, self.state.position.number, call_id)

        def release() -> None:
            self.leases.release(lease)
            released.set_result(None)

        try:
            await self._through_outage(enlist)
        finally:
            # It needs a thread, since `end` may come on an event loop.
            end.add_done_callback(lambda _: threading.Thread(target=release, daemon=True).start())
        return released

    async def unread(self) -> list[InboxItem]:
        return await self._read(self._unread)

    def _unread(self, execute: Execute) -> list[InboxItem]:
        """A user's message goes only to the conversation's last run."""
        items = inbox.unread(execute, self.conversation_number)
        if any(item.message for item in items):
            (end,) = end_of(execute, self.state.position.conversation)
            return [item for item in items if item.late or end.number == self.state.position.number]
        return items

    async def append(
        self, entry: Entry, worked: float, candidate: Candidate | None = None, *, unless_joined: bool = False
    ) -> bool:
        while not self._is_outdated(entry):
            try:
                return await self._try_appending(entry, worked, candidate, unless_joined)
            except Stale:
                await self.catch_up()
        return False

    def _is_outdated(self, stored: Entry) -> bool:
        if not self.interjected:
            return False
        run, entry = self.state.opened(stored)
        if isinstance(entry, Ended):
            return entry.status == "waiting" and any(map(run.find, self.interjected))
        return getattr(entry, "call_id", None) in self.interjected

    async def catch_up(self) -> None:
        state, first = self.state, len(self.state.entries)

        def fetch() -> list[tuple[int, str]]:
            with self.database.transaction(write=True, flush=False) as execute:
                # If we had lost the lease, the entries could be a successor's.
                self._check_lease(execute)
                return entry_rows(execute, state.position.number, first)

        if not self._may_be_behind:
            return
        rows = await self._through_outage(fetch)
        size = sum(len(body) for _, body in rows)
        for record in decode(state.id, rows, state.started, first):
            _, entry = state.opened(record.entry)
            assert isinstance(entry, Decided | Answered | CallFinished)
            # Its sensitive values are stored, but this process has not read them, and would log them.
            await decoding(size, partial(redactions.found_in, state, record.entry))
            state.apply(record.entry)
            self.interjected.add(entry.call_id)
            # It may have put a late result into the inbox.
            self.has_unread = True

    @property
    def _may_be_behind(self) -> bool:
        """Only a call that waits can be interjected on, so other runs are spared the query."""
        return any(run.calls.open and (run.calls.holds or run.calls.handed_out) for run in self.state.family)

    async def _try_appending(
        self, entry: Entry, worked: float, candidate: Candidate | None, unless_joined: bool
    ) -> bool:
        """Raises `Stale` if someone has interjected an entry that we have not applied."""
        state = self.state
        state.check(entry)
        record = Record(entry, round(worked, 6))
        body = encode(record, settings_for(entry, state))
        stamp = record.worked, record.at, len(body)
        found = await decoding(len(body), lambda: redactions.found_in(state, entry))
        step = _Append(len(state.entries), commit_of(state, entry), body, found, worked, candidate, unless_joined)
        if isinstance(entry, Replied) and entry.stop_reason == "end_turn" and self._can_wait(step):
            state.apply_checked(entry)
            self.stamps.append(stamp)
            self._answer = step
            if not isinstance(next_step(state), Ended):
                await self._store_answer()
            return True
        if stored := await self._store(step):
            state.apply_checked(_without_whole(entry) if step.commit.cut else entry)
            self.stamps.append(stamp)
        return stored

    def _can_wait(self, step: _Append) -> bool:
        """Whether nothing but this run needs to know of the step. If the process dies first, we ask again."""
        return not (step.commit.is_shared or step.found or self._answer or self.has_unread or self._may_be_behind)

    async def _store_answer(self) -> None:
        if step := self._answer:
            self._answer = None
            await self._store(step)

    async def _store(self, step: _Append) -> bool:
        stored = await self._through_outage(lambda: self._append(step, False), lambda: self._append(step, True))
        if self.lease.cancelled and self.lease.on_cancel:
            self.lease.on_cancel()
        return stored

    def _append(self, step: _Append, is_retry: bool) -> bool:
        # On a retry the entry may already be stored: a connection can break after the commit but before its
        # confirmation.
        if is_retry and self._answer and self._is_there(self._answer):
            self._answer = None
        stored = (is_retry and self._is_there(step)) or self._commit(step)
        self._answer = None
        self.has_unread |= step.commit.late is not None
        if stored and isinstance(step.commit.entry, Ended):
            self.leases.drop(self.lease)
        return stored

    def _is_there(self, step: _Append) -> bool:
        with self.database.transaction(write=True) as execute:
            # Taking the lock waits for our earlier commit, if that is still in progress.
            execute(f"SELECT 1 FROM runs WHERE number = ?{self.database.lock_row}", [self.lease.run])
            query = "SELECT body FROM entries WHERE run = ? AND seq = ?"
            row = execute(query, [self.lease.run, step.seq]).fetchone()
        return bool(row and row[0] == step.body)

    def _commit(self, step: _Append) -> bool:
        state, commit, conversation = self.state, step.commit, self.conversation_number
        run, entry = state.opened(commit.entry)
        number = state.position.number
        with self.database.transaction(write=True, flush=not commit.can_be_got_again) as execute:
            if commit.is_shared or step.found or step.unless_joined or isinstance(commit.entry, Ended):
                self.database.lock_conversation(execute, conversation)
            self._check_lease(execute)
            # A query of its own, since PostgreSQL would answer a subquery as of before the wait for the run's lock.
            if self._may_be_behind and entry_rows(execute, number, step.seq):
                raise Stale
            if answer := self._answer:
                append.store(execute, conversation, number, answer.seq, answer.body, answer.commit, self.leases)
            if not self._may_take(execute, run, entry, step):
                return False
            if not append.store(execute, conversation, number, step.seq, step.body, commit, self.leases):
                return False
            redactions.add(execute, conversation, step.found)
            if isinstance(commit.entry, Ended):
                append.sum_up(execute, state, Phase(commit.entry.status, commit.entry.reason), step.worked)
                # Read it here, since the next run of the conversation may start as soon as we commit.
                self._at_rest = self._snapshot(execute)
                self.has_queue = queue.has_runs(execute, state.position.conversation)
                self.lacks_secrets = redactions.found_elsewhere(execute, conversation, state)
            elif isinstance(entry, Settled) or (isinstance(entry, CallFinished) and entry.outcome == "unknown"):
                append.count_unsettled(
                    execute, number, len(state.unsettled) + (-1 if isinstance(entry, Settled) else 1)
                )
        return True

    def _may_take(self, execute: Execute, run: State, entry: Entry, step: _Append) -> bool:
        goes_on = isinstance(entry, WriteStarted | HandedOut) or (isinstance(entry, Ended) and entry.is_resumable)
        if goes_on and self.lease.cancelled:
            return False
        rates.lock(execute, self.database, step.commit.charged)
        if step.candidate and open_doubts(run, step.candidate, self._ledger(execute, step.candidate.lookup(run))):
            return False
        if isinstance(entry, Joined):
            return self._has_message(execute)
        return not (step.unless_joined and self._has_message(execute))

    def _has_message(self, execute: Execute) -> bool:
        return self.has_unread and any(item.message for item in self._unread(execute))

    def _check_lease(self, execute: Execute) -> None:
        query = f"SELECT epoch, must_stop, {HAS_UNREAD}, owner FROM runs WHERE number = ?{self.database.lock_row}"
        if not (row := execute(query, [self.lease.run]).fetchone()):
            raise RunNotFound(f"Run {self.state.id} was erased from the journal while it was running.")
        # The epoch alone would not do, because a restore turns it back, and it can then reach ours again.
        if (row[0], row[3]) != (self.lease.epoch, self.lease.owner):
            raise RunConflict(f"Run {self.state.id} was taken over by another process, or its journal was restored.")
        self.lease.cancelled, self.has_unread = bool(row[1]), bool(row[2])

    async def _read(self, function: Callable[[Execute], T]) -> T:
        def read() -> T:
            with self.database.transaction(write=False) as execute:
                return function(execute)

        return await self._through_outage(read)

    async def _through_outage(self, attempt: Callable[[], T], again: Callable[[], T] | None = None) -> T:
        """Run `attempt`, and retry (with `again`, if given) while the database is down, for up to `OUTAGE_SECONDS`.

        Giving up at once would turn a write's known result into an unknown outcome. We sleep on the event loop and not
        on a database thread, so that other runs do not have to wait for a thread.
        """
        give_up = time.monotonic() + OUTAGE_SECONDS
        while True:
            try:
                return await self.database.run(attempt)
            except Unreachable:
                if time.monotonic() > give_up:
                    raise
            attempt = again or attempt
            await asyncio.sleep(PULSE_SECONDS)
