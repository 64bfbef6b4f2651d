"""The journal as the rest of toolbound sees it. Each operation changes it in one transaction, or not at all.

An operation reads a run, lets the core work out the new entries away from the database's threads, and stores them
if the run is still as it was read. If it is not, the operation starts again.
"""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import cast

from toolbound._core.charges import Charge
from toolbound._core.commit import Snapshot
from toolbound._core.decisions import expiring, settling_itself
from toolbound._core.entries import Cut, Entry, Settled
from toolbound._core.errors import DefinitionError, JournalError, RunNotFound
from toolbound._core.ledger import Ledger
from toolbound._core.state import Position, State
from toolbound._core.steps import cancelling, reviving, setting_aside
from toolbound._core.text import printable, random_id
from toolbound._core.values import Identity, Json
from toolbound._journal import append, backup, marks, notices, queue, rates, reading, stats, upkeep
from toolbound._journal.append import Commits, read_free
from toolbound._journal.broadcast import Broadcast
from toolbound._journal.database import Database, Execute, Stale, blocking, off_loop
from toolbound._journal.interjections import interject
from toolbound._journal.leases import Lease, Leases, RunHeld
from toolbound._journal.reading import RunReader, Selection, Stored, Summary, can_be_stored
from toolbound._journal.recorder import JournalRecorder
from toolbound._journal.records import decode, prompt_in
from toolbound._journal.resume import Resumer, Resumption
from toolbound._journal.start import Created, Creator, Submission
from toolbound._journal.stats import By, Scope
from toolbound._tools.sensitive import Secrets

_PAGE = 200
# Prompts are read in small batches, because each may contain images.
_PROMPTS_AT_ONCE = 25


def _is_overdue(run: Summary) -> bool:
    return run.expires is not None and run.expires <= time.time()


def _require_number(run: Summary, number: int | None) -> None:
    """Raise unless this is the expected run. An erased run's id can be reused by another caller, but not its number."""
    if number not in (None, run.number):
        raise RunNotFound(f"Run {run.id} was erased.")


def _nothing(state: State) -> list[Entry]:
    return []


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._leases = Leases(database)
        self._reader = RunReader(database, from_checkpoint=True)
        self._whole_reader = RunReader(database)
        self._creator = Creator(database, self._leases, self._reader)
        self._resumption = Resumption(database, self._leases, self._reader)
        self.outbox = notices.Outbox(self._leases)

    def broadcast(self) -> Broadcast:
        """A way to tell the journal's other processes what is not in any entry."""
        return Broadcast(self.database, random_id("process"))

    def close(self) -> None:
        """Close the connections. This blocks, and the next use connects again."""
        self._forget_readings()
        self.database.close()
        self._leases.close()

    def _forget_readings(self) -> None:
        self._reader.forget()
        self._whole_reader.forget()

    # Reading

    async def read(self, run_id: str) -> Stored:
        """A run, with its ancestors back to the last compaction."""
        return await self._up_to_date(await self._reader.read(run_id))

    async def read_alone(self, run_id: str) -> Stored:
        """A run without its ancestors. That is enough to show it, but not to work on it."""
        (run,) = await self._reader.load_alone(lambda execute: [reading.summary(execute, run_id)])
        return await self._up_to_date(run)

    async def get(self, run_id: str) -> State:
        return (await self.read(run_id)).state

    async def completed(self, state: State) -> State:
        """Load the ancestors from before a run's checkpoint. If they cannot be read, return the run unchanged."""
        first = state.ancestry()[0]
        if first.inherited.base:
            with suppress(RunNotFound, JournalError):
                stored = (await self._whole_reader.read(first.id)).state
                if stored.position.number == first.position.number and stored.position.parent:
                    return state.preceded_by(stored.position.parent)
        return state

    async def extended(self, run: Stored) -> Stored:
        """A run from `read_alone` as it is now. If it has only gained entries, those are applied to `run` itself."""
        summary, state, records = run

        def fetch(execute: Execute) -> tuple[Summary, list[tuple[int, str]]]:
            _require_number(now := reading.summary(execute, summary.id), summary.number)
            return now, reading.entry_rows(execute, summary.number, first=len(records))

        def extend() -> None:
            for record in decode(summary.id, rows, state.started, len(records)):
                state.apply(record.entry)
                records.append(record)

        (now, rows), secrets = await self._reader.with_secrets([summary], fetch)
        if now.position != summary.position:
            _require_number((anew := await self.read_alone(summary.id)).summary, summary.number)
            return anew
        state.position = state.position._replace(secrets=secrets[summary.conversation_number])
        await reading.decoding(sum(len(body) for _, body in rows), extend)
        return Stored(now, state, records)

    async def summary(self, run_id: str) -> Summary:
        return await self.database.read(reading.summary, run_id)

    async def summaries(self, limit: int, selection: Selection, *, skip: int = 0) -> list[Summary]:
        """Newest first."""
        return await self.database.read(reading.latest, limit, selection, skip)

    async def with_cut_off(self, selection: Selection) -> Selection:
        """Let `unsettled` also find the writes whose process died. Nobody has recorded those as unknown yet."""
        if not selection.unsettled:
            return selection
        return replace(selection, cut_off=await self.database.read(marks.cut_off, self._leases.is_held))

    async def beside(self, conversation: str, edge: int | None, most: int) -> tuple[list[Summary], list[Summary]]:
        """A conversation's last runs below a number, and its first from that number on. Both are oldest first."""
        onward = "r.conversation = (SELECT number FROM conversations WHERE id = ?) AND r.number >= ? ORDER BY 1 LIMIT ?"

        def read(execute: Execute) -> tuple[list[Summary], list[Summary]]:
            earlier = reading.latest(execute, most, Selection(conversation=conversation, before=edge))
            return earlier[::-1], [] if edge is None else reading.summaries(execute, onward, [conversation, edge, most])

        return await self.database.read(read)

    def every_summary(self, selection: Selection) -> Iterator[Summary]:
        """Newest first, and read some at a time. This blocks."""
        while page := blocking(self.summaries(_PAGE, selection)):
            yield from page
            selection = replace(selection, before=page[-1].number)

    async def prompts(self, runs: list[Summary], to_mask: list[Summary]) -> tuple[dict[int, str], dict[int, Secrets]]:
        """The text of each run's prompt, and the secrets for each of those `to_mask`, both by the run's number.

        A run that was erased has no prompt.
        """
        prompts: dict[int, str] = {}
        secrets: dict[int, Secrets] = {}
        for start in range(0, len(runs), _PROMPTS_AT_ONCE):
            numbers = {run.number for run in runs[start : start + _PROMPTS_AT_ONCE]}
            others = [run for run in to_mask if run.number in numbers]
            rows, found = await self._reader.with_secrets(others, partial(reading.prompt_rows, runs=numbers))
            prompts |= await off_loop(None, dict, ((number, prompt_in(body)) for number, body in rows))
            secrets |= {run.number: found[run.conversation_number] for run in others}
        return prompts, secrets

    async def pages(self, selection: Selection) -> AsyncIterator[list[Stored]]:
        """The runs, newest first, some at a time."""
        ancestors: dict[int, State] = {}
        while page := await self._reader.load(partial(reading.latest, limit=_PAGE, selection=selection), ancestors):
            yield [await self._up_to_date(run) for run in page]
            selection = replace(selection, before=(last := page[-1].summary.number))
            ancestors = {number: state for number, state in ancestors.items() if number < last}

    async def load_alone(self, runs: list[Summary]) -> list[Stored]:
        """Like `read_alone`, for these runs in this order. One that was erased is left out."""
        order = {run.number: place for place, run in enumerate(runs)}
        found = await self._reader.load_alone(lambda execute: reading.numbered(execute, order))
        return [await self._up_to_date(run) for run in sorted(found, key=lambda run: order[run.summary.number])]

    async def snapshots(self, runs: list[State]) -> dict[str, Snapshot]:
        """For each conversation of these runs, what it takes to go on from any of them away from the journal."""
        numbers: dict[str, list[int]] = defaultdict(list)
        for run in runs:
            numbers[run.position.conversation].append(run.position.number)

        def read(execute: Execute, conversation: str) -> Snapshot:
            if not (found := reading.numbered(execute, numbers[conversation][:1])):
                return Snapshot(Ledger(), [])
            only = found[0].number if len(numbers[conversation]) == 1 else None
            return marks.snapshot(execute, found[0].conversation_number, self._leases.is_held, only)

        return await self.database.read(lambda execute: {name: read(execute, name) for name in numbers})

    async def whole(self, run: int, call_id: str) -> Cut | None:
        """A cut result of this run, or else the latest under that id in its conversation."""
        query = (
            "SELECT w.is_complete, w.body FROM wholes w JOIN runs r ON r.conversation = w.conversation "
            "WHERE r.number = ? AND w.call_id = ? ORDER BY w.run = r.number DESC, w.run DESC LIMIT 1"
        )
        if not can_be_stored(call_id):
            return None
        row = await self.database.read(lambda execute: execute(query, [run, call_id]).fetchone())
        return Cut(bool(row[0]), row[1]) if row else None

    async def caller_of(self, conversation: str) -> Identity | None:
        query = "SELECT caller, tenant FROM conversations WHERE id = ?"
        if not can_be_stored(conversation):
            return None
        row = await self.database.read(lambda execute: execute(query, [conversation]).fetchone())
        return Identity(*row) if row else None

    async def conversation(self, conversation: str) -> list[Stored]:
        """Its runs, oldest first."""
        if not isinstance(conversation, str):
            kind = type(conversation).__name__
            raise DefinitionError(f"Give the conversation's id as text, such as run.conversation, not a {kind}.")
        every_run = partial(reading.latest, limit=2**31, selection=Selection(conversation=conversation))
        runs = await self._reader.load(every_run)
        if not runs:
            raise RunNotFound(
                f"There is no conversation {printable(conversation)} in the journal. `toolbound runs list` has the ids."
            )
        if any([await self._expire(run.summary) for run in runs if _is_overdue(run.summary)]):
            runs = await self._reader.load(every_run)
        return runs[::-1]

    async def stats(self, by: By, scope: Scope) -> list[Json]:
        """Figures for each day, caller, tenant, model or tool. Each run counts as of when it last ended or waited."""
        rows = await stats.fetch(self.database, by, scope)
        return await off_loop(None, stats.figures, by, rows)

    async def due(self, before: float, agent: str | EllipsisType | None = ...) -> dict[str, Identity]:
        """The runs that have work to do and no live owner, each with its caller.

        With `agent`, those of other names are left out. Running ones count only if last updated `before` this time.
        """

        def find(execute: Execute) -> dict[str, Identity]:
            # Read only a few columns, since every run that is at work comes up in every sweep.
            query = "SELECT number, id, owner, agent, caller, tenant FROM runs WHERE"
            runs = execute(f"{query} status IN ('running', 'decided') AND updated < ? ORDER BY 1", [before]).fetchall()
            runs += execute(f"{query} expires <= ? AND status = 'waiting'", [time.time()]).fetchall()
            queued = queue.whose_turn(execute, self._leases)
            runs += [(run.number, run.id, run.owner, run.agent, *run.identity) for run in queued]
            runs = [run for run in runs if agent is ... or run[3] in (None, agent)]
            alive = {owner for owner in {run[2] for run in runs} if owner and self.database.is_alive(execute, owner)}
            return {
                run_id: Identity(caller, tenant)
                for number, run_id, owner, _, caller, tenant in runs
                if owner not in alive and not self._leases.holds(number)
            }

        return await self.database.read(find)

    async def standing_still(self, since: float) -> list[list[Summary]]:
        return await self.database.read(queue.standing_still, self._leases, since)

    async def count_due(self, agent: str | None, *, only_owned: bool = False) -> dict[Identity, int]:
        """How many of each caller's runs have work to do. With `only_owned`, only those that a process has taken."""
        query = (
            "SELECT caller, tenant, count(*) FROM runs WHERE status IN ('running', 'decided') "
            f"AND coalesce(agent, '') = ? {'AND owner IS NOT NULL' * only_owned} GROUP BY caller, tenant"
        )
        rows = await self.database.read(lambda execute: execute(query, [agent or ""]).fetchall())
        return {Identity(caller, tenant): count for caller, tenant, count in rows}

    async def oldest_notice(self, whose: Selection) -> float | None:
        """The Unix time of the oldest undelivered notice of a tenant or a caller, or with `any_tenant`, of anyone."""
        return await self.database.read(notices.oldest, whose)

    async def check(self) -> None:
        """Raise `JournalError` if the journal cannot be read."""
        await self.summaries(1, Selection())

    # Working on a run

    @asynccontextmanager
    async def start(self, new: Submission, resumer: Resumer) -> AsyncIterator[JournalRecorder]:
        """Store a run, and hold its lease for the block.

        If the request was made before, resume the run that it started. If another run has read its message, wait until
        that run ends or waits.
        """
        async with self._leases.lend() as lease:
            if can_be_stored(new.queues_in):
                # Join the queue before anything else is awaited, or a request that came later could get there first.
                await self._creator.arrive(new, lease)
                overdue = "r.expires <= ? AND c.id = ?", [time.time(), new.queues_in]
                for run in await self.database.read(reading.summaries, *overdue):
                    await self._expire(run)
            created = await self._creator.create(new, lease, resumer.wait_behind)
            if isinstance(created, Created):
                yield JournalRecorder(self.database, self._leases, self._reader, lease, *created, worked=0.0)
                return
        async with self._leases.lend() as lease:
            if created:
                yield await self._resumption.follow(created.run_id, resumer, lease)
            else:
                assert new.named_id
                yield await self._resumption.resume(new.named_id, resumer, lease)

    async def submit(self, new: Submission, lease: Lease | None = None) -> tuple[Stored, bool]:
        """Store a run for any worker. Returns it, and whether the request is new.

        For a joined message, that is the run that will read it. With a `lease`, a run that can start at once is stored
        as ours, which spares resuming it. The caller must then `hold` the run, or `give_back` the lease.
        """
        run, is_new = await self._creator.submit(new, lease)
        return await self.read(run) if isinstance(run, str) else run, is_new

    @asynccontextmanager
    async def hold(self, run: Stored, lease: Lease) -> AsyncIterator[JournalRecorder]:
        """Work on a run that was submitted with this lease."""
        lease.is_unused = False
        async with self._leases.lend(lease):
            conversation = run.summary.conversation_number
            yield JournalRecorder(self.database, self._leases, self._reader, lease, conversation, run.state, 0.0)

    async def give_back(self, lease: Lease) -> None:
        await self._leases.give_back(lease)

    async def start_queued(self, new: Submission, queued: Stored) -> bool:
        """Start a queued run at the end of its conversation, if its turn has come."""
        return await self._creator.start_queued(new, queued)

    async def next_in(self, conversation: str) -> list[str]:
        """The queued run whose turn has come, if there is one."""
        return [run.id for run in await self.database.read(queue.whose_turn, self._leases, conversation)]

    @asynccontextmanager
    async def resume(
        self, run_id: str, resumer: Resumer, known: Stored | None = None
    ) -> AsyncIterator[JournalRecorder]:
        """Hold a stored run for the block. `known` is the run as just read, which spares reading it again."""
        async with self._leases.lend() as lease:
            yield await self._resumption.resume(run_id, resumer, lease, known)

    # Changing a run without its lease

    async def take_hand_out(self, run: Summary, call_id: str) -> bool:
        """Whether the caller is the first, in any process, to take an external write that waits for its result."""
        return await self.database.write(append.take_hand_out, self.database, run, call_id)

    async def unsettled_beside(self, run: State) -> list[State]:
        selection = Selection(conversation=run.position.conversation, unsettled=True)
        found = await self._reader.load_alone(partial(reading.latest, limit=_PAGE, selection=selection))
        return [each.state for each in found if each.summary.number != run.position.number]

    async def is_being_made(self, run: int, call_id: str) -> bool:
        """Whether a live process is still at work on a write that it has given up on."""
        return await self.database.write(queue.is_being_made, self._leases, run, call_id)

    async def settle_own(self, run: Position, run_id: str, entry: Settled) -> Settled:
        """Record the result of a write that finished after its run was released, and return the stored entry.

        The run's number is checked too, because the id may belong to another run by now.
        """
        state = await self.amend(run_id, partial(settling_itself, entry=entry), run.number)
        return cast(Settled, state.owner_of(entry.call_id).entries[-1])

    async def cancel(self, run_id: str, *, number: int | None = None) -> State:
        """Cancel a run.

        If another process holds it, it is still running when this returns, but starts no more writes.
        """

        def ask_owner(execute: Execute) -> bool:
            _require_number(run := reading.summary(execute, run_id), number)
            execute("UPDATE runs SET must_stop = 1 WHERE number = ? AND status = 'running'", [run.number])
            return bool(execute("SELECT 1 FROM runs WHERE number = ? AND must_stop = 1", [run.number]).fetchone())

        while True:
            try:
                return await self.amend(run_id, cancelling, number)
            except RunHeld:
                if await self.database.write(ask_owner):
                    _require_number((run := await self.read(run_id)).summary, number)
                    return run.state

    async def revive(self, run_id: str, *, number: int | None = None) -> State:
        """Make a run that a failure stopped due again, so that a worker resumes it."""
        return await self.amend(run_id, reviving, number)

    async def set_aside(self, run_id: str) -> None:
        """Stop a run that no worker can take up, and leave it resumable."""
        await self.amend(run_id, setting_aside)

    async def amend(self, run_id: str, entries: Callable[[State], Iterable[Entry]], number: int | None = None) -> State:
        """Add entries to a run. `number` pins it, because an erased run's id can be reused."""
        while True:
            run = await read_free(self._reader, self._leases, run_id)
            _require_number(run.summary, number)
            with suppress(Stale):
                # Store an expiry in its own transaction first, so that it is kept even if `entries` raises.
                is_overdue = _is_overdue(run.summary) and bool(list(expiring(run.state, time.time())))
                if (commits := Commits.of(run, _nothing if is_overdue else entries)).steps:
                    await self.database.write(commits.store, self.database, self._leases)
                if not is_overdue:
                    return run.state

    async def decide(self, run_id: str, call_id: str, entry: Callable[[State], Entry], number: int | None) -> State:
        """Add a decision, an answer or a result for a waiting call, whether or not a process holds its run."""
        while True:
            with suppress(RunHeld):
                return await self.amend(run_id, lambda state: [entry(state)], number)
            _require_number((run := await self._reader.read(run_id)).summary, number)
            with suppress(Stale):
                await interject(self._leases, run, call_id, entry(run.state))
                return run.state

    async def _up_to_date(self, run: Stored) -> Stored:
        """Expire the run's overdue calls, and return the run as it is then.

        A read-only journal returns it unchanged.
        """
        if _is_overdue(run.summary) and await self._expire(run.summary):
            with suppress(RunNotFound):
                return await self._reader.read(run.summary.id)
        return run

    async def _expire(self, run: Summary) -> bool:
        if self.database.is_read_only:
            return False
        with suppress(RunHeld, RunNotFound, JournalError):
            return bool(await self.amend(run.id, _nothing))
        return False

    # The journal as a whole

    async def charge(self, charge: Charge) -> float:
        """Charge a rate limit and return 0. If the limit is reached, charge nothing and return the seconds to wait."""
        return await self.database.run(rates.seconds_until_room, self.database, charge, True)

    async def prune(self, before: float, *, dry_run: bool = False) -> int:
        """Delete the conversations in which every run ended before a time, and count their runs."""
        if dry_run:
            return await self.database.read(upkeep.count_old_runs, before)
        return await off_loop(None, upkeep.prune, self.database, before)

    async def count_kept(self, before: float) -> int:
        """The conversations that `prune` keeps only for an unsettled write."""
        return await self.database.read(upkeep.count_kept, before)

    async def forget(
        self, *, conversation: str | None = None, caller: Identity | None = None, force: bool = False
    ) -> int:
        """Erase a conversation, or all those of a caller, and count their runs."""
        try:
            if caller is None and isinstance(conversation, str):
                return await off_loop(None, upkeep.forget_conversation, self.database, conversation, force)
            if caller is not None and conversation is None:
                return await off_loop(None, upkeep.forget_caller, self.database, caller, force)
            raise DefinitionError("Say what to forget: the id of either a conversation or a caller.")
        finally:
            self._forget_readings()

    async def delete(self, conversation: str) -> int:
        """Like `forget`, but cheap enough for any caller: it skips the SQLite rewrite, which would block every run."""
        try:
            return await off_loop(None, upkeep.delete_conversation, self.database, conversation)
        finally:
            self._forget_readings()

    async def delete_caller(self, caller: Identity, *, force: bool) -> int:
        """The first half of `forget`. The second is `erase_traces`."""
        try:
            return await off_loop(None, upkeep.delete_caller, self.database, caller, force)
        finally:
            self._forget_readings()

    async def erase_traces(self) -> None:
        await off_loop(None, partial(self.database.erase_traces, thorough=True))

    async def count_deleted(self) -> int:
        return await self.database.read(self.database.count_deleted)

    async def back_up(self, path: Path) -> int:
        """Write a copy in which no unfinished run can make a write without approval, and count those runs."""
        return await off_loop(None, backup.back_up, self.database, path)
