"""Resumes a stored run. One that its conversation has overtaken waits for its turn, and moves to the end."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from toolbound._core.entries import Entry, MovedToEnd, Resumed
from toolbound._core.errors import RunConflict
from toolbound._core.inbox import lacking_from, renewed
from toolbound._core.state import State, fold
from toolbound._journal import append, inbox, queue
from toolbound._journal.append import Commits, read_free
from toolbound._journal.database import Database, Execute, Stale
from toolbound._journal.leases import Lease, Leases, RunHeld
from toolbound._journal.queue import WaitBehind
from toolbound._journal.reading import RunReader, Stored
from toolbound._journal.recorder import JournalRecorder
from toolbound._journal.records import encode

Moving = Callable[[State, State], MovedToEnd]


class Resumer(NamedTuple):
    """The callbacks through which the current agent resumes a stored run.

    Attributes:
        resuming: The entry that resumes it, or None if there is nothing for it to do.
        moving: The entry that moves an overtaken run, given that run and the conversation's last.
        wait_behind: Waits a little while the conversation is busy.
    """

    resuming: Callable[[State], Resumed | None]
    moving: Moving
    wait_behind: WaitBehind


class Resumption:
    """Gives the lease of a stored run to this process, with a recorder for it."""

    def __init__(self, database: Database, leases: Leases, reader: RunReader) -> None:
        self._database, self._leases, self._reader = database, leases, reader

    async def follow(self, run_id: str, resumer: Resumer, lease: Lease) -> JournalRecorder:
        """Wait for the run that read our message.

        If its owner dies, resume it here, so that the message is answered.
        """

        def if_abandoned(state: State) -> Resumed | None:
            return resumer.resuming(state) if state.ended.status == "running" else None

        while True:
            try:
                return await self.resume(run_id, resumer._replace(resuming=if_abandoned), lease)
            except RunHeld:
                await resumer.wait_behind(1)

    async def resume(self, run_id: str, resumer: Resumer, lease: Lease, known: Stored | None = None) -> JournalRecorder:
        """If the run has changed since `known` was read, storing finds that out, and it is read again."""

        def entries(run: Stored, state: State) -> list[Entry]:
            # If a free run still names an owner, that owner died without releasing it.
            return [replace(entry, crashed=run.summary.owner is not None)] if (entry := resumer.resuming(state)) else []

        def store(execute: Execute, commits: Commits) -> None:
            commits.store(execute, self._database, self._leases)
            if commits.run.state.ended.status == "running":
                self._leases.take(execute, lease, commits.run.summary.number)

        while True:
            run = known if known and not known.summary.owner else await read_free(self._reader, self._leases, run_id)
            known = None
            # A queued run has no history to resume from, even if a failure has stopped it in the queue.
            if run.state.started.is_queued and run.state.phase.can_go_on:
                raise RunConflict(f"Run {run_id} is queued in its conversation. The service starts it in its turn.")
            with suppress(Stale):
                commits = Commits.of(run, partial(entries, run))
                if run.state.is_overtaken and run.state.ended.status == "running":
                    if await self._wait_to_move(run, lease, resumer.wait_behind):
                        continue
                    run = await self._move(commits, resumer.moving, lease)
                elif commits.steps:
                    await self._leases.acquire(store, commits)
                conversation, worked = run.summary.conversation_number, run.records[-1].worked
                return JournalRecorder(
                    self._database, self._leases, self._reader, lease, conversation, run.state, worked
                )

    async def _wait_to_move(self, run: Stored, lease: Lease, wait_behind: WaitBehind) -> bool:
        """Wait for the conversation to be free. Returns True if it queued or waited, so the run must be read again."""
        name, has_waited = run.summary.conversation, not lease.arrival
        if not lease.arrival:
            lease.arrival = await self._leases.acquire(queue.join, self._leases, lease, name, run.summary.identity)
        lease.arrival = lease.arrival._replace(is_moving=True)
        while ahead := await self._database.read(queue.count_ahead, self._leases, name, lease.arrival):
            await wait_behind(ahead)
            has_waited = True
        return has_waited

    async def _move(self, resumed: Commits, moving: Moving, lease: Lease) -> Stored:
        """Move an overtaken run to the end of its conversation, and take its lease. Raises `Stale` for a retry."""
        summary, state, records = resumed.run
        if not (found := await self._reader.last_in(summary.conversation)) or found.summary.number == summary.number:
            raise Stale
        end = append.closing(found)
        moved = moving(state, found.state)
        resumed.add([moved])
        parent_number, parent = append.parent_from(end)
        # The first entry omits the settings that it shares with the parent. The parent changes here, so store them in
        # full.
        start = encode(records[0], None)
        lacking = [renewed(late, state) for late in lacking_from(found.state.messages(), state)]

        def store(execute: Execute) -> None:
            assert lease.arrival
            self._database.lock_conversation(execute, summary.conversation_number)
            queue.take_turn(execute, self._leases, summary.conversation, lease.arrival, end.run.summary)
            end.store(execute, self._database, self._leases)
            resumed.store(execute, self._database, self._leases)
            inbox.post_again(execute, summary.conversation_number, lacking)
            append.restate(execute, summary.number, 0, start)
            append.put_at_end(execute, summary.conversation_number, summary.number, parent_number, moved.footing)
            self._leases.take(execute, lease, summary.number)

        await self._leases.acquire(store)
        return Stored(summary, fold(state.entries, state.position._replace(parent=parent)), records)
