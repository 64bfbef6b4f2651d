"""Stores a new run: finds the run that it continues, waits for its turn, and inserts it, once."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol
from weakref import WeakValueDictionary

from toolbound._core.commit import Commit, commit_of
from toolbound._core.entries import Started
from toolbound._core.errors import RunConflict, RunNotFound
from toolbound._core.inbox import InboxItem
from toolbound._core.state import Position, State
from toolbound._core.values import Content, Identity
from toolbound._journal import append, inbox, queue, redactions, upkeep
from toolbound._journal.append import Commits
from toolbound._journal.database import Database, Execute, Stale, off_loop
from toolbound._journal.leases import Arrival, Lease, Leases, RunHeld
from toolbound._journal.queue import WaitBehind
from toolbound._journal.reading import RunReader, Stored, Summary, decoding, end_of, numbered, whole_conversation
from toolbound._journal.records import Record, encode, left_out
from toolbound._tools.sensitive import Secrets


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

    async def admit(self) -> None:
        """Make the prompt fit to be stored, or raise. It may take time, so the request's arrival is noted first."""

    def require_same(self, stored: State) -> None:
        """Raise unless the stored run came from this very request."""

    def may_join(self, run: State, *, is_served: bool) -> bool:
        """Whether a run is its own agent's."""

    def end_among(self, found: State | None) -> State | None:
        """The run to continue, given what the journal has for it. Raises if it cannot be continued."""

    def copied_run(self) -> State | None:
        """The last run of any journal whose history it would copy, if it continues none of this journal."""

    def opening(self, end: State | None, items: list[InboxItem]) -> tuple[str, Started]:
        """The run's conversation, and its first entry."""


class Created(NamedTuple):
    conversation: int
    state: State


class ReadElsewhere(NamedTuple):
    """The request's message was read by a run that was already running, so no new run is needed."""

    run_id: str


class _Creation(NamedTuple):
    """A new run, ready to insert.

    With an `arrival`, it may start only in its turn. `replaces` is the queued run whose turn that is.
    """

    conversation: str
    record: Record
    state: State
    body: str
    found: str | None
    end: Commits | None
    left_behind: Commits | None
    items: list[InboxItem]
    posted_as: str | None
    arrival: Arrival | None
    replaces: Summary | None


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
            await new.admit()
            own = None
            if new.queues_in:
                own = await self._wait_for_turn(new, new.queues_in, lease, wait_behind)
                if own and own.reader:
                    return ReadElsewhere(own.reader)
            with suppress(Stale):
                creation = await self._prepare(new, lease.arrival, own)
                return await self._leases.acquire(self._insert, creation, lease)
        return None

    async def submit(self, new: Submission, lease: Lease | None) -> tuple[Stored | str, bool]:
        """Store a run for any worker: at the end of its conversation, or queued if the conversation is busy.

        Returns the run, or the id of the run that handles the request, and whether the request is new. `lease` gets the
        run if that can start at once.
        """
        arrival = await self._database.read(queue.arrive, new.queues_in, new.identity) if new.queues_in else None
        while True:
            if earlier := await self._submitted_before(new):
                return earlier, False
            await new.admit()
            with suppress(Stale):
                ahead = (
                    await self._database.read(queue.count_ahead, self._leases, new.queues_in, arrival) if arrival else 0
                )
                if ahead:
                    if new.if_busy == "refuse":
                        raise RunConflict("The conversation is busy with another run.")
                    started = replace(new.opening(None, [])[1], is_queued=True)
                    body = encode(Record(started, 0.0), None)
                    joins = await self._may_join(new, is_served=True)
                    return await self._database.write(self._enqueue, new, arrival, started, body, joins), True
                creation = await self._prepare(new, arrival, None)
                return await self._leases.acquire(self._insert_for_worker, creation, lease), True

    def _insert_for_worker(self, execute: Execute, creation: _Creation, lease: Lease | None) -> Stored:
        state = self._insert(execute, creation, lease).state
        (summary,) = numbered(execute, [state.position.number])
        return Stored(summary, state, [replace(creation.record, size=len(creation.body))])

    async def _submitted_before(self, new: Submission) -> str | None:
        def find(execute: Execute) -> str | None:
            if not (new.named_id and new.queues_in and (own := inbox.find(execute, new.queues_in, new.named_id))):
                return None
            queue.find_own(execute, new.queues_in, new.identity)
            _require_same_message(own, new)
            return own.reader or next((run.id for run in queue.unfinished(execute, new.queues_in)), None)

        # Check the runs before the inbox. A joined message's queued run is deleted when the message is read, so the
        # other order could miss both.
        was_made = await self._was_made_before(new)
        joined = await self._database.read(find) if new.named_id and new.queues_in else None
        return joined or (new.named_id if was_made else None)

    def _enqueue(
        self, execute: Execute, new: Submission, arrival: Arrival, started: Started, body: str, joins: bool
    ) -> str:
        name = new.queues_in
        assert name
        conversation = queue.open_conversation(execute, self._database, name, new.identity)
        if not queue.count_ahead(execute, self._leases, name, arrival) or inbox.find(execute, name, started.run_id):
            raise Stale
        queue.require_room(execute, conversation, new.identity)
        number = append.insert_run(execute, started, conversation, name, time.time(), arrival.heard)
        append.store(execute, conversation, number, 0, body, Commit(started), self._leases)
        arrival = arrival._replace(number=queue.add_run(execute, name, number))
        if not (new.joins_with and joins):
            return started.run_id
        inbox.post_message(execute, conversation, new.joins_with, started.run_id, new.digest, arrival)
        return queue.unfinished(execute, name)[0].id

    async def start_queued(self, new: Submission, queued: Stored) -> bool:
        """Start a queued run. Returns False if its turn has not come, or if it is no longer queued."""
        run = queued.summary

        def in_its_turn(execute: Execute) -> tuple[Arrival, inbox.Posted | None] | None:
            arrival = queue.arrival_of(execute, run)
            if arrival and not queue.count_ahead(execute, self._leases, run.conversation, arrival):
                return arrival, inbox.find(execute, run.conversation, run.id)
            return None

        while found := await self._database.read(in_its_turn):
            with suppress(Stale):
                await self._database.write(self._insert, await self._prepare(new, *found, queued), None)
                return True
        return False

    async def arrive(self, new: Submission, lease: Lease) -> bool:
        """Join the conversation's queue, if there is one to join. False if the request was made before."""
        if not new.queues_in or lease.arrival:
            return not await self._was_made_before(new)
        # Without the lock, tasks that were started in order would race each other on the database's threads.
        async with self._arriving.setdefault((asyncio.get_running_loop(), new.queues_in), asyncio.Lock()):
            if await self._was_made_before(new):
                return False
            joining = self._leases, lease, new.queues_in, new.identity
            lease.arrival = await self._leases.acquire(queue.join, *joining, flush=False)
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
            queue.find_own(execute, conversation, new.identity)
            assert lease.arrival
            ahead = queue.count_ahead(execute, self._leases, conversation, lease.arrival)
            return ahead, inbox.find(execute, conversation, name) if new.joins_with or new.named_id else None

        while True:
            ahead, own = await self._database.read(look)
            if own:
                _require_same_message(own, new)
            if not ahead or (own and own.reader):
                return own
            if not own and await self._may_join(new, is_served=False):
                await self._database.write(self._post, new, lease, name)
            await wait_behind(1 if new.joins_with else ahead)

    async def _may_join(self, new: Submission, *, is_served: bool) -> bool:
        """A message must not reach another agent's tools, so behind that agent's run it queues."""
        if not (new.joins_with and new.queues_in):
            return False
        ahead = await self._reader.load(partial(queue.unfinished, conversation=new.queues_in))
        return all(new.may_join(run.state, is_served=is_served) for run in ahead)

    def _post(self, execute: Execute, new: Submission, lease: Lease, name: str) -> None:
        assert new.queues_in and new.joins_with and lease.arrival
        number = queue.find_own(execute, new.queues_in, new.identity, self._database.lock_row)
        # The conversation has no row yet if its first run is still being stored.
        if number is None or inbox.find(execute, new.queues_in, name):
            return
        # Do not post the message if the running run was started by this same request.
        if not execute("SELECT 1 FROM runs WHERE id = ?", [name]).fetchone():
            inbox.post_message(execute, number, new.joins_with, name, new.digest, lease.arrival)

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
        self, new: Submission, arrival: Arrival | None, own: inbox.Posted | None, queued: Stored | None = None
    ) -> _Creation:
        """Build the new run. It reads the inbox's items that came before its `arrival`, and `own` is its prompt."""
        if new.queues_in:
            found = await self._reader.last_in(new.queues_in)
        else:
            found = await self._find(new.after_id) if new.after_id is not None else None
        # A repeat of this request may have created the run while we waited. That run must not become our parent.
        if found and found.summary.id == new.named_id and new.queues_in:
            raise Stale
        end = append.closing(found) if new.end_among(found.state if found else None) and found else None
        if not end and (copied := new.copied_run()):
            await self._database.read(upkeep.require_not_erased, copied)
        items: list[InboxItem] = []
        if end and end.run.summary.has_unread:
            before = arrival.number if arrival else None
            items = await self._database.read(inbox.unread, end.run.summary.conversation_number, before)
            items = [item for item in items if not own or item.number != own.number]
        conversation, started = new.opening(end.run.state if end else None, items)
        if queued:
            inherited = replace(started.footing, restored=started.footing.restored or queued.state.restored)
            started = replace(started, request=queued.state.started.request, footing=inherited)
        record, parent = Record(started, 0.0), append.parent_from(end)[1]
        body = encode(record, parent.started if parent else None)
        left_behind = await self._overtaking_end(conversation) if end and not new.queues_in else None
        posted_as, replaces = own.name if own else new.named_id, queued.summary if queued else None
        secrets = end.run.state.position.secrets if end else Secrets(is_stored=True)
        # It gets its number when it is inserted.
        state = State(started, Position(conversation, 0, parent, replaces.created if replaces else record.at, secrets))
        row = await self._search(state, len(body), end)
        return _Creation(conversation, record, state, body, row, end, left_behind, items, posted_as, arrival, replaces)

    async def _search(self, new: State, size: int, end: Commits | None) -> str | None:
        """The row of secrets to store with the new run's first entry."""
        secrets, started = new.position.secrets, new.started
        if not end:
            return await decoding(size, lambda: redactions.as_row(secrets.search_whole([new])))
        if not secrets.needs_whole_search(started):
            return await decoding(size, lambda: redactions.as_row(secrets.search(new, started)))
        # After a deploy has made a field sensitive, this happens once in each conversation that goes on.
        earlier = await self._database.read(whole_conversation, end.run.summary.conversation_number)
        return await off_loop(None, lambda: redactions.as_row(secrets.search_whole([*earlier.readable(), new])))

    async def _overtaking_end(self, conversation: str) -> Commits | None:
        """Overtake the conversation's last run if it is waiting, because the new branch becomes the end."""

        def find(execute: Execute) -> list[Summary]:
            return [end for end in end_of(execute, conversation) if end.status in ("waiting", "decided")]

        return next(map(append.closing, await self._reader.load(find)), None)

    def _insert(self, execute: Execute, creation: _Creation, lease: Lease | None) -> Created:
        state, at, queued = creation.state, creation.record.at, creation.replaces
        started = state.started
        caller = Identity.of(started.caller)
        conversation = queue.open_conversation(execute, self._database, creation.conversation, caller)
        if queued and not queue.arrival_of(execute, queued):
            raise Stale
        self._make_way(execute, creation)
        parent_number, parent = append.parent_from(creation.end)
        # This request, or a repeat of it, may also have posted its prompt to the inbox. Mark that as read too.
        own = inbox.find(execute, creation.conversation, creation.posted_as) if creation.posted_as else None
        prompt = [own.number] if own and own.request == started.request else []
        heard = _heard(execute, creation, prompt, parent_number)
        if queued:
            append.start_queued(execute, number := queued.number, started, at, heard)
        else:
            number = append.insert_run(execute, started, conversation, creation.conversation, at, heard)
        same = left_out(started, parent.started if parent else None)
        append.put_at_end(execute, conversation, number, parent_number, started.footing, same)
        redactions.add(execute, conversation, creation.found)
        state.position = state.position._replace(number=number)
        commit = commit_of(state, started)
        commit.read = (*(item.number for item in creation.items), *prompt)
        if not append.store(execute, conversation, number, 0, creation.body, commit, self._leases):
            raise Stale
        if lease:
            self._leases.take(execute, lease, number)
        return Created(conversation, state)

    def _make_way(self, execute: Execute, creation: _Creation) -> None:
        """Take the turn, and close or overtake the runs that the new one leaves behind."""
        if creation.arrival:
            end = creation.end.run.summary if creation.end else None
            queue.take_turn(execute, self._leases, creation.conversation, creation.arrival, end)
        if creation.end:
            creation.end.store(execute, self._database, self._leases)
        if creation.left_behind:
            try:
                creation.left_behind.store(execute, self._database, self._leases)
            except RunHeld:
                raise Stale from None


def _heard(execute: Execute, creation: _Creation, prompt: list[int], parent: int | None) -> int | None:
    """The last run whose ending the user could know of when they sent the oldest message that the new run reads."""
    sent = [item.number for item in creation.items if item.message] + prompt
    if sent:
        return inbox.heard_with(execute, sent[0])
    return creation.arrival.heard if creation.arrival else parent
