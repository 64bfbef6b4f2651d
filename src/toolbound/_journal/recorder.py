"""Appends to a run under its lease."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from toolbound._core.conversation import Change, Conversation, Link, changes_from
from toolbound._core.entries import (
    CallFinished,
    Ended,
    Entry,
    HandedOut,
    Joined,
    LateResultsRead,
    Replied,
    Settled,
    WriteStarted,
)
from toolbound._core.errors import RunConflict, RunNotFound
from toolbound._core.gate import Candidate, open_doubt
from toolbound._core.inbox import InboxItem, LateResult, late_result
from toolbound._core.phase import Phase
from toolbound._core.recorder import Charge
from toolbound._core.state import State
from toolbound._journal import inbox, marks, rates, turns
from toolbound._journal.database import Database, Execute, Unreachable
from toolbound._journal.leases import PULSE_SECONDS, Lease, Leases
from toolbound._journal.records import Record, encode, settings_for
from toolbound._journal.writing import insert, lock_conversation, sum_up

T = TypeVar("T")
OUTAGE_SECONDS = 60.0


@dataclass(frozen=True, slots=True)
class _Append:
    entry: Entry
    body: str
    worked: float
    changes: list[Change]
    candidate: Candidate | None
    late: LateResult | None
    unless_joined: bool


@dataclass
class JournalRecorder:
    """The `Recorder` for a run in a journal. If the run has nothing to do, the lease does not hold it."""

    database: Database
    leases: Leases
    lease: Lease
    conversation_number: int
    state: State
    worked: float
    is_durable: bool = True
    has_unread: bool = False

    def __post_init__(self) -> None:
        self.has_unread = self.lease.has_unread
        self._charging = asyncio.Lock()

    def on_cancel(self, cancel: Callable[[], object]) -> None:
        self.lease.on_cancel = cancel
        if self.lease.cancelled:
            cancel()

    async def conversation(self, candidate: Candidate) -> Conversation:
        def read() -> Conversation:
            with self.database.transaction(write=False) as execute:
                return self._conversation(execute, candidate)

        return await self._through_outage(read)

    def _conversation(self, execute: Execute, candidate: Candidate) -> Conversation:
        conversation = marks.read(execute, self.conversation_number, candidate, self.leases.is_held)
        # A moved run still answers its old request, so judge it by its old parent. What the user was told while it
        # waited does not count.
        if moved := self.state.first_move:
            conversation.runs[self.state.position.number] = Link(moved.left)
        return conversation

    async def within_rate(self, charge: Charge, *, spend: bool) -> bool:
        # Without the lock, parallel calls would race for the last uses that a rate limit allows.
        async with self._charging:
            return not await self._through_outage(lambda: rates.seconds_until_room(self.database, charge, spend))

    async def give_back(self, charge: Charge) -> None:
        await self._through_outage(lambda: rates.give_back(self.database, charge))

    async def letters(self) -> list[InboxItem]:
        def read() -> list[InboxItem]:
            with self.database.transaction(write=False) as execute:
                return self._letters(execute)

        return await self._through_outage(read)

    def _letters(self, execute: Execute) -> list[InboxItem]:
        """The unread letters for this run. A user's message goes only to the conversation's last run."""
        letters = inbox.unread(execute, self.conversation_number)
        if any(letter.message for letter in letters):
            (end,) = turns.end_of(execute, self.state.position.conversation)
            return [letter for letter in letters if letter.late or end.number == self.state.position.number]
        return letters

    async def append(
        self, entry: Entry, worked: float, candidate: Candidate | None = None, *, unless_joined: bool = False
    ) -> bool:
        state = self.state
        state.check(entry)
        body = encode(Record(entry, worked), settings_for(entry, state))
        append = _Append(
            entry, body, worked, [*changes_from(state, entry)], candidate, late_result(state, entry), unless_joined
        )
        stored = await self._through_outage(lambda: self._append(append, False), lambda: self._append(append, True))
        if stored:
            state.apply(entry)
        if self.lease.cancelled and self.lease.on_cancel:
            self.lease.on_cancel()
        return stored

    def _append(self, append: _Append, is_retry: bool) -> bool:
        # On a retry the entry may already be stored: a connection can break after the commit but before its
        # confirmation.
        stored = (is_retry and self._is_there(append)) or self._commit(append)
        self.has_unread |= append.late is not None
        if stored and isinstance(append.entry, Ended):
            self.leases.drop(self.lease)
        return stored

    def _is_there(self, append: _Append) -> bool:
        with self.database.transaction(write=True) as execute:
            # Taking the lock waits for our earlier commit, if that is still in progress.
            execute(f"SELECT 1 FROM runs WHERE number = ?{self.database.lock_row}", [self.lease.run])
            query = "SELECT body FROM entries WHERE run = ? AND seq = ?"
            row = execute(query, [self.lease.run, len(self.state.entries)]).fetchone()
        return bool(row and row[0] == append.body)

    def _commit(self, append: _Append) -> bool:
        state, number = self.state, self.state.position.number
        run, entry = state.opened(append.entry)
        # Replies and the results of reads are not flushed. If a power cut loses one, we can simply get it again.
        can_be_got_again = isinstance(entry, Replied) or (
            isinstance(entry, CallFinished) and entry.call_id not in run.calls.writes
        )
        read = (
            entry.letters if isinstance(entry, LateResultsRead) else [entry.letter] if isinstance(entry, Joined) else []
        )
        with self.database.transaction(write=True, flush=not can_be_got_again) as execute:
            if append.changes or append.late or append.unless_joined or read:
                lock_conversation(execute, self.database, self.conversation_number)
            self._check_lease(execute)
            goes_on = isinstance(entry, WriteStarted | HandedOut) or (isinstance(entry, Ended) and entry.is_resumable)
            if goes_on and self.lease.cancelled:
                return False
            if append.candidate and open_doubt(run, append.candidate, self._conversation(execute, append.candidate)):
                return False
            if isinstance(entry, Joined) and not self._has_message(execute):
                return False
            if (append.unless_joined and self._has_message(execute)) or not inbox.claim(execute, read, number):
                return False
            insert(execute, number, len(state.entries), [append.body])
            marks.apply(execute, self.conversation_number, number, append.changes, self.leases.is_held)
            inbox.post_late(execute, self.conversation_number, filter(None, [append.late]))
            if isinstance(entry, Ended) and run is state:
                sum_up(execute, state, Phase(entry.status, entry.reason), append.worked)
            elif isinstance(entry, Settled) or (isinstance(entry, CallFinished) and entry.outcome == "unknown"):
                unsettled = len(state.unsettled) + (-1 if isinstance(entry, Settled) else 1)
                execute("UPDATE runs SET unsettled = ? WHERE number = ?", [unsettled, number])
        return True

    def _has_message(self, execute: Execute) -> bool:
        return self.has_unread and any(letter.message for letter in self._letters(execute))

    def _check_lease(self, execute: Execute) -> None:
        query = f"SELECT epoch, cancel, {inbox.HAS_UNREAD} FROM runs WHERE number = ?{self.database.lock_row}"
        if not (row := execute(query, [self.lease.run]).fetchone()):
            raise RunNotFound(f"Run {self.state.id} was erased from the journal while it was running.")
        if row[0] != self.lease.epoch:
            raise RunConflict(f"Run {self.state.id} was taken over by another process.")
        self.lease.cancelled, self.has_unread = bool(row[1]), bool(row[2])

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
