"""Stores a new run: finds the run that it continues, waits for its turn, and inserts it, once."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol
from weakref import WeakValueDictionary

from toolbound._core.conversation import changes_from
from toolbound._core.entries import Started
from toolbound._core.errors import RunConflict, RunNotFound
from toolbound._core.inbox import InboxItem
from toolbound._core.state import Position, State
from toolbound._core.values import Content, Identity
from toolbound._journal import ends, inbox, marks, queued_runs, turns
from toolbound._journal.database import Database, Execute, off_loop
from toolbound._journal.leases import Lease, Leases, RunHeld
from toolbound._journal.reading import RunReader, Stored, Summary
from toolbound._journal.records import Record, encode
from toolbound._journal.turns import WaitBehind
from toolbound._journal.writing import Amendment, Stale, insert


class Submission(Protocol):
    """A request for a run.

    Attributes:
        named_id: The run's id, if the application chose one.
        queues_in: The conversation at whose end it starts, if the application named one.
        after_id: The run that it continues, if the application named one.
        joins_with: The message, if a run that is at work in that conversation may read it instead.
        if_busy: What to do while another run works in that conversation.
        digest: It is the same for a repeat of the request.
    """

    @property
    def named_id(self) -> str | None: ...
    @property
    def queues_in(self) -> str | None: ...
    @property
    def after_id(self) -> str | None: ...
    @property
    def identity(self) -> Identity: ...
    @property
    def joins_with(self) -> Content | None: ...
    @property
    def if_busy(self) -> str: ...
    @property
    def digest(self) -> str: ...

    def require_same(self, stored: State) -> None:
        """Raise unless the stored run came from this very request."""

    def end_among(self, found: State | None) -> State | None:
        """The run to continue, given what the journal has for it. Raises if it cannot be continued."""

    def opening(self, end: State | None, letters: list[InboxItem]) -> tuple[str, Started]:
        """The run's conversation, and its first entry."""


class Created(NamedTuple):
    conversation: int
    state: State


class ReadElsewhere(NamedTuple):
    """The request's message was read by a run that was already running, so no new run is needed."""

    run_id: str


@dataclass(frozen=True)
class _Creation:
    """A new run, ready to insert.

    With `takes_turn`, it may start only while its conversation is free. `replaces` is the number of a queued run.
    """

    conversation: str
    record: Record
    started: Started
    body: str
    end: Amendment | None
    left_behind: Amendment | None
    letters: list[int]
    posted_as: str | None
    takes_turn: bool
    replaces: int | None = None


def _require_same_message(posted: inbox.Posted, new: Submission) -> None:
    if posted.request != new.digest:
        raise RunConflict(f"The run_id {posted.name} is taken by a message with another prompt.")


class Creator:
    def __init__(self, database: Database, leases: Leases, reader: RunReader) -> None:
        self._database, self._leases, self._reader = database, leases, reader
        self._arriving: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    async def create(self, new: Submission, lease: Lease, wait_behind: WaitBehind) -> Created | ReadElsewhere | None:
        """Store a run for this process to work on. None if the request was made before."""
        while await self.arrive(new, lease):
            own = None
            if new.queues_in:
                own = await self._wait_for_turn(new, new.queues_in, lease, wait_behind)
                if own and own.reader:
                    return ReadElsewhere(own.reader)
            with suppress(Stale):
                creation = await self._prepare(new, lease.arrived, own)
                return await self._leases.acquire(self._insert, creation, lease)
        return None

    async def submit(self, new: Submission) -> tuple[State | str, bool]:
        """Store a run for any worker: at the end of its conversation, or queued if the conversation is busy.

        Returns the run's state or the id of the run that handles the request, and whether the request is new.
        """
        while True:
            if earlier := await self._submitted_before(new):
                return earlier, False
            with suppress(Stale):
                is_busy = await self._database.read(self._is_busy, new) if new.queues_in else False
                if is_busy:
                    if new.if_busy == "refuse":
                        raise RunConflict("The conversation is busy with another run.")
                    started = replace(new.opening(None, [])[1], is_queued=True)
                    body = encode(Record(started, 0.0), None)
                    return await self._database.write(self._enqueue, new, started, body), True
                creation = await self._prepare(new, None, None)
                return (await self._database.write(self._insert, creation, None)).state, True

    def _is_busy(self, execute: Execute, new: Submission, queued: int | None = None) -> bool:
        assert new.queues_in
        turns.find_own(execute, new.queues_in, new.identity)
        return turns.is_busy(execute, self._leases, new.queues_in, queued)

    async def _submitted_before(self, new: Submission) -> str | None:
        def find(execute: Execute) -> str | None:
            if not (new.named_id and new.queues_in and (own := inbox.find(execute, new.queues_in, new.named_id))):
                return None
            turns.find_own(execute, new.queues_in, new.identity)
            _require_same_message(own, new)
            return own.reader or next((run.id for run in queued_runs.ahead_of(execute, new.queues_in)), None)

        # Check the runs before the inbox. A joined message's queued run is deleted when the message is read, so the
        # other order could miss both.
        was_made = await self._was_made_before(new)
        joined = await self._database.read(find) if new.named_id and new.queues_in else None
        return joined or (new.named_id if was_made else None)

    def _enqueue(self, execute: Execute, new: Submission, started: Started, body: str) -> str:
        assert new.queues_in
        conversation = turns.open_conversation(execute, self._database, new.queues_in, new.identity)
        if not self._is_busy(execute, new) or inbox.find(execute, new.queues_in, started.run_id):
            raise Stale
        queued_runs.require_room(execute, conversation, new.identity)
        number = _insert_row(execute, started, conversation, time.time())
        insert(execute, number, 0, [body])
        if not new.joins_with:
            return started.run_id
        arrived = inbox.last_arrival(execute, conversation)
        inbox.post_message(execute, conversation, new.joins_with, started.run_id, new.digest, arrived)
        return queued_runs.ahead_of(execute, new.queues_in)[0].id

    async def start_queued(self, new: Submission, queued: Stored) -> bool:
        """Start a queued run. Returns False if its turn has not come, or if it is no longer queued."""
        summary = queued.summary

        def look(execute: Execute) -> tuple[bool, inbox.Posted | None]:
            is_free = queued_runs.is_queued(execute, summary.number) and not self._is_busy(execute, new, summary.number)
            return is_free, inbox.find(execute, summary.conversation, summary.id)

        while (found := await self._database.read(look))[0]:
            with suppress(Stale):
                # Leave out the messages that were joined later. The run reads them after its prompt, in the usual way.
                creation = await self._prepare(new, 1, found[1], queued)
                await self._database.write(self._insert, creation, None)
                return True
        return False

    async def arrive(self, new: Submission, lease: Lease) -> bool:
        """Join the conversation's queue, if there is one to join. False if the request was made before."""
        if not new.queues_in or lease.has_queued:
            return not await self._was_made_before(new)
        # Without the lock, tasks that were started in order would race each other on the database's threads.
        async with self._arriving.setdefault((asyncio.get_running_loop(), new.queues_in), asyncio.Lock()):
            if await self._was_made_before(new):
                return False
            await self._leases.acquire(turns.join_queue, self._leases, lease, new.queues_in, new.identity, flush=False)
        return True

    async def _wait_for_turn(
        self, new: Submission, conversation: str, lease: Lease, wait_behind: WaitBehind
    ) -> inbox.Posted | None:
        """Wait until the conversation is free. Returns the request's own message in the inbox, if it has one.

        A request with `if_busy="join"` posts its message, and stops waiting once a run has read it. A repeat of that
        request also stops then, even if the repeat does not ask to join.
        """
        name, own = new.named_id or lease.ticket, None

        def look(execute: Execute) -> tuple[int, inbox.Posted | None]:
            # Another caller may have begun the conversation since we joined its queue.
            turns.find_own(execute, conversation, new.identity)
            ahead = turns.count_ahead(execute, self._leases, lease, conversation)
            return ahead, inbox.find(execute, conversation, name) if new.joins_with or new.named_id else None

        while True:
            ahead, own = await self._database.read(look)
            if own:
                _require_same_message(own, new)
            if not ahead or (own and own.reader):
                return own
            if new.joins_with and not own:
                await self._database.write(self._post, new, lease, name)
            await wait_behind(1 if new.joins_with else ahead)

    def _post(self, execute: Execute, new: Submission, lease: Lease, name: str) -> None:
        assert new.queues_in and new.joins_with
        number = turns.find_own(execute, new.queues_in, new.identity, self._database.lock_row)
        # The conversation has no row yet if its first run is still being stored.
        if number is None or inbox.find(execute, new.queues_in, name):
            return
        # Do not post the message if the running run was started by this same request.
        if not execute("SELECT 1 FROM runs WHERE id = ?", [name]).fetchone():
            inbox.post_message(execute, number, new.joins_with, name, new.digest, lease.arrived)

    async def _was_made_before(self, new: Submission) -> bool:
        if not new.named_id or not (found := await self._find(new.named_id)):
            return False
        new.require_same(found.state)
        return True

    async def _find(self, run_id: str) -> Stored | None:
        with suppress(RunNotFound):
            return await self._reader.read(run_id)
        return None

    async def _prepare(
        self, new: Submission, before: int | None, own: inbox.Posted | None, queued: Stored | None = None
    ) -> _Creation:
        """Build the new run. It reads the letters that arrived `before` a queue number, and `own` is its prompt."""
        if new.queues_in:
            found = await ends.read(self._reader, new.queues_in)
        else:
            found = await self._find(new.after_id) if new.after_id is not None else None
        # A repeat of this request may have created the run while we waited. That run must not become our parent.
        if found and found.summary.id == new.named_id and new.queues_in:
            raise Stale
        end = ends.closing(found) if new.end_among(found.state if found else None) and found else None
        letters: list[InboxItem] = []
        if end and end.run.summary.has_unread:
            letters = await self._database.read(inbox.unread, end.run.summary.conversation_number, before)
            letters = [letter for letter in letters if not own or letter.number != own.number]
        opening = partial(new.opening, end.run.state if end else None, letters)
        # After a compaction, `opening` searches all earlier messages for secrets, which is too slow for the event loop.
        is_slow = end and end.run.state.was_compacted
        conversation, started = await off_loop(None, opening) if is_slow else opening()
        if queued:
            footing = replace(started.footing, restored=started.footing.restored or queued.state.restored)
            started = replace(started, request=queued.state.started.request, footing=footing)
        record, parent = Record(started, 0.0), ends.parent_from(end)[1]
        read = [letter.number for letter in letters]
        body, replaces = encode(record, parent.started if parent else None), queued.summary.number if queued else None
        left_behind = await self._passing_end(conversation) if end and not new.queues_in else None
        posted_as = own.name if own else new.named_id
        takes_turn = bool(new.queues_in)
        return _Creation(conversation, record, started, body, end, left_behind, read, posted_as, takes_turn, replaces)

    async def _passing_end(self, conversation: str) -> Amendment | None:
        """Pass the conversation's last run if it is waiting, because the new branch becomes the end."""

        def find(execute: Execute) -> list[Summary]:
            return [end for end in turns.end_of(execute, conversation) if end.phase.status == "waiting"]

        return next(map(ends.closing, await self._reader.load(find)), None)

    def _insert(self, execute: Execute, creation: _Creation, lease: Lease | None) -> Created:
        started, at = creation.started, creation.record.at
        caller = Identity.of(started.caller)
        conversation = turns.open_conversation(execute, self._database, creation.conversation, caller)
        if creation.takes_turn:
            ends.take_turn(execute, self._leases, creation.conversation, creation.end, lease, creation.replaces)
        if creation.end:
            creation.end.store(execute, self._database, self._leases)
        if creation.left_behind:
            try:
                creation.left_behind.store(execute, self._database, self._leases)
            except RunHeld:
                raise Stale from None
        parent_number, parent = ends.parent_from(creation.end)
        if number := creation.replaces:
            if not queued_runs.is_queued(execute, number):
                raise Stale
            execute("DELETE FROM entries WHERE run = ?", [number])
        else:
            number = _insert_row(execute, started, conversation, at)
        execute(
            f"UPDATE runs SET status = 'running', updated = ?, epoch = 0, {ends.AT_THE_END} WHERE number = ?",
            [at, parent_number, ends.has_base(started), conversation, number],
        )
        # This request, or a repeat of it, may also have posted its prompt to the inbox. Mark that letter as read too.
        own = inbox.find(execute, creation.conversation, creation.posted_as) if creation.posted_as else None
        prompt = [own.number] if own and own.request == started.request else []
        if not inbox.claim(execute, creation.letters + prompt, number):
            raise Stale
        state = State(started, Position(creation.conversation, number, parent))
        insert(execute, number, 0, [creation.body])
        marks.apply(execute, conversation, number, changes_from(state, started), self._leases.is_held)
        if lease:
            self._leases.take(execute, lease, number)
        return Created(conversation, state)


def _insert_row(execute: Execute, started: Started, conversation: int, at: float) -> int:
    """Insert the row of a run that has no position in its conversation yet, and return its number."""
    execute(
        "INSERT INTO runs (id, caller, tenant, status, created, updated, conversation, position) "
        "VALUES (?, ?, ?, 'queued', ?, ?, ?, 0) ON CONFLICT (id) DO NOTHING",
        [started.run_id, *Identity.of(started.caller), at, at, conversation],
    )
    (number,) = execute("SELECT number FROM runs WHERE id = ?", [started.run_id]).fetchone()
    # Another request with this id came first. Raising also rolls back the closing of the previous run.
    if execute("SELECT 1 FROM entries WHERE run = ? AND seq = 0", [number]).fetchone():
        raise Stale
    return int(number)
