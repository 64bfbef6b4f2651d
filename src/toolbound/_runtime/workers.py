"""Works on stored runs by their ids, with nobody waiting for the result: for the service and for workers."""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, suppress
from decimal import Decimal
from itertools import count
from typing import Any, NamedTuple

from toolbound._core.errors import DefinitionError, JournalError, RunNotFound
from toolbound._core.state import State
from toolbound._core.values import Caller, Identity
from toolbound._journal.leases import Lease, RunHeld
from toolbound._journal.reading import Stored, Summary
from toolbound._journal.records import Record
from toolbound._runtime import log
from toolbound._runtime.job import Job
from toolbound._runtime.live import LiveHub
from toolbound._runtime.lookups import Lookups
from toolbound._runtime.places import SharedPlaces, Workload, group_of
from toolbound._runtime.run import Finished, Run
from toolbound._runtime.runner import Runner
from toolbound._runtime.start import Prompt, RunOptions
from toolbound._runtime.streams import EventRelay

SWEEP_SECONDS = 3.0
_DEPS_SECONDS = 30
_UNCLAIMED_SECONDS = 30
_SOONEST_WAKE_SECONDS = 0.05
_LONGEST_TIMER_SECONDS = 600
_LAST_EVENTS_SECONDS = 5
_MOST_FAILURES = 4
DepsFactory = Callable[[Caller | None], Any]
Wake = Callable[[str, Identity], Awaitable[None]]
OnRest = Callable[[Run, Decimal | None], None]


class Taken(NamedTuple):
    """A run that was stored under our lease."""

    run: Stored
    lease: Lease


class NotOurs(RunHeld):
    """The run is another agent's, whose own worker will take it."""


class Worker:
    """Advances stored runs. `on_rest` gets each run that ends or begins to wait, and its cost since it was resumed."""

    def __init__(self, runner: Runner, deps: DepsFactory | None, on_rest: OnRest | None = None) -> None:
        self.runner = runner
        self.hub = LiveHub(runner.store.broadcast())
        self.has_deps = deps is not None
        # The rows of the runs that are at work here, as they were when taken up.
        self.at_work: dict[str, Summary] = {}
        self._deps = deps
        self._failures: Counter[str] = Counter()
        self._on_rest = on_rest
        self._reporting: set[asyncio.Task[Run]] = set()

    async def advance(self, run_id: str, wake: Wake, taken: Taken | None = None) -> float | None:
        """Work on a run until it ends or waits. Cancelling this leaves the run for another worker to resume.

        If the run waits with a call that will expire, returns the seconds until then. `wake` is called for
        the next queued run in the conversation. `taken` is given if this process has just stored the run.
        """
        expires = None
        try:
            expires = await self._advance(run_id, wake, taken)
        except (JournalError, RunHeld, RunNotFound):
            raise
        except Exception as error:
            self._failures[run_id] += 1
            if self._failures[run_id] < _MOST_FAILURES:
                raise
            # Stop the run. Otherwise it would be retried for ever, and take a slot from healthy runs.
            log.log_dispatch("a run could not be advanced, and is stopped", run_id, error)
            await self.runner.store.set_aside(run_id)
        finally:
            if taken:
                await self.runner.store.give_back(taken.lease)
        self._failures.pop(run_id, None)
        return expires and max(expires - time.time(), _SOONEST_WAKE_SECONDS)

    async def finish_reporting(self) -> None:
        """At shutdown, give `on_event` a moment to deliver its last events. No other process would deliver them."""
        if self._reporting:
            await asyncio.wait(self._reporting, timeout=_LAST_EVENTS_SECONDS)
        await self.hub.close()

    async def keep_reconciling(self) -> None:
        await Lookups(self.runner, self._deps_for).keep_going()

    async def _deps_for(self, state: State) -> object:
        if state.started.has_deps and not self._deps:
            raise DefinitionError("The run was started with deps, and this process was given none.")
        return await self._make_deps(state.started.caller)

    async def deps_to_screen(self, caller: Caller | None) -> object:
        """The `deps` for text that comes while no run is at work. Only a screen needs them."""
        return await self._make_deps(caller) if self.runner.settings.has_screen else None

    async def _make_deps(self, caller: Caller | None) -> object:
        return (
            await asyncio.wait_for(self.runner.threads.call(self._deps, caller), _DEPS_SECONDS) if self._deps else None
        )

    async def _advance(self, run_id: str, wake: Wake, taken: Taken | None) -> float | None:
        # Reading the run expires its overdue calls. A timer often finds that there is nothing left to do.
        stored = taken.run if taken else await self.runner.store.read(run_id)
        state, is_queued = stored.state, stored.summary.phase.name == "queued"
        if not is_queued and not state.phase.is_due and (_expiry(state) or math.inf) > time.time():
            return _expiry(state)
        if not self.runner.settings.owns(state):
            raise NotOurs(f"Run {run_id} belongs to another agent.")
        if is_queued and not await self.runner.start_queued(stored):
            return None
        deps, events = await self._deps_for(state), EventRelay()
        if taken:
            job = self.runner.start_submitted(*taken, deps, events)
        else:
            known = None if is_queued else stored
            job = self.runner.start_resuming(
                run_id, deps, None, events, only_due=True, has_made_deps=self.has_deps, known=known
            )
        try:
            # A run that we have just stored is ours already, and its follower is on the way.
            if not taken:
                await asyncio.shield(job.begun())
            if taken or job.was_running:
                self.at_work[run_id] = stored.summary._replace(status="running")
                await self._follow(job, events, taken)
        except asyncio.CancelledError:
            await job.stop(suspend=True)
            raise
        finally:
            self.at_work.pop(run_id, None)
        for queued in await self.runner.store.next_in(state.position.conversation) if job.has_queue else ():
            await wake(queued, stored.summary.identity)
        return _expiry(job.state)

    async def _follow(self, job: Job, events: EventRelay, taken: Taken | None) -> None:
        state = taken.run.state if taken else job.state
        number, before = state.position.number, state.cost
        with self.hub.holding(number, state.replies.rounds + 1) as live:
            last = await events.pass_on(lambda event: self.hub.publish(number, live.updates_for(event)))
            run = last.run if isinstance(last, Finished) else await asyncio.shield(job.task)
            live.let_go(_at_rest(taken.run, job) if taken else None)
            # The job now only waits for `on_event`, which must not hold up a decision or an expiry.
            self._reporting.add(job.task)
            job.task.add_done_callback(self._reporting.discard)
            if self._on_rest:
                self._on_rest(run, None if run.cost is None or before is None else run.cost - before)


def _at_rest(submitted: Stored, job: Job) -> Stored | None:
    """The run as the journal now has it, if it is small, and nobody but the job has added to it or to its secrets."""
    summary, state, records = submitted
    added = state.entries[len(records) :]
    if state.phase.status == "running" or len(added) != len(job.stamps) or job.lacks_secrets:
        return None
    run = Stored(summary, state, [*records, *(Record(e, *stamp) for e, stamp in zip(added, job.stamps, strict=True))])
    return run if run.is_small else None


def _expiry(state: State) -> float | None:
    return state.expires if state.ended.status == "waiting" else None


async def sweep(runner: Runner, begin_round: Callable[[], Awaitable[Wake]]) -> None:
    """Keep looking for runs and notices that nobody was woken for, as when a process dies just after storing one.

    `begin_round` is called before each search, and returns the function that is given what it finds.
    """
    is_ours: dict[str, bool] = {}
    while True:
        runner.notifier.wake()
        try:
            wake = await begin_round()
            due = await runner.store.due(time.time() - 1, runner.settings.name)
            is_ours = {run_id: is_ours[run_id] for run_id in due if run_id in is_ours}
            for run_id in _in_turns(due):
                # Only its entries say whose an unnamed run is. If they cannot be read, the worker reports that.
                with suppress(JournalError, RunNotFound):
                    if run_id not in is_ours:
                        is_ours[run_id] = runner.settings.owns(await runner.store.get(run_id))
                if is_ours.get(run_id, True):
                    await wake(run_id, due[run_id])
            await _clear_the_way(runner)
        except Exception as error:
            log.log_dispatch("the search for unfinished runs failed", None, error)
        await asyncio.sleep(SWEEP_SECONDS)


async def _clear_the_way(runner: Runner) -> None:
    """Stop a run that one of ours waits behind, if its agent does not come for it. A deploy may have renamed that."""
    store, owns = runner.store, runner.settings.owns
    for first, *behind in await store.standing_still(time.time() - _UNCLAIMED_SECONDS):
        with suppress(JournalError, RunNotFound, RunHeld):
            if not owns(await store.get(first.id)) and owns(await store.get(behind[-1].id)):
                unclaimed = NotOurs("It belongs to another agent, which has not come for it.")
                log.log_dispatch("a run holds up its conversation, and is stopped", first.id, unclaimed)
                await store.set_aside(first.id)


def _in_turns(due: dict[str, Identity]) -> list[str]:
    """The runs, ordered so that tenants take turns, and so do each tenant's callers. A backlog then delays no other."""

    def by_turn(runs: list[str], owner: Callable[[Identity], Identity]) -> list[str]:
        turns: dict[Identity, Iterator[int]] = defaultdict(count)
        return sorted(runs, key=lambda run_id: next(turns[owner(due[run_id])]))

    return by_turn(by_turn(list(due), lambda caller: caller), group_of)


class LocalDispatcher:
    """Works on woken runs in this process, at most `most` at a time."""

    def __init__(self, worker: Worker, most: int) -> None:
        self._worker = worker
        self._workload = Workload(most, self._work)
        self._taken: dict[str, Taken] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}

    async def places(self) -> SharedPlaces:
        return self._workload.places

    async def wake(self, run_id: str, caller: Identity) -> None:
        self._workload.start(run_id, caller)

    async def submit(self, prompt: Prompt, options: RunOptions) -> tuple[Stored, bool]:
        """Store a run, and start it if it is due. Returns it, and whether the request is new."""
        runner, has_deps, lease = self._worker.runner, self._worker.has_deps, Lease(is_unused=True)
        async with AsyncExitStack() as unless_started:
            unless_started.push_async_callback(runner.store.give_back, lease)
            # Making `deps` can take long, and meanwhile the run must stay free, so that it can be cancelled.
            run, is_new = await runner.submit(prompt, options, has_deps=has_deps, lease=None if has_deps else lease)
            summary, state, _ = run
            if lease.run == summary.number and self._workload.can_start(summary.id, summary.identity):
                unless_started.pop_all()
                # The worker changes its run, and the response is still to be made from this one.
                self._taken[summary.id] = Taken(run._replace(state=State(state.started, state.position)), lease)
                self._workload.start(summary.id, summary.identity)
                return run, is_new
        if is_new and state.phase.is_due:
            await self.wake(summary.id, summary.identity)
        return run, is_new

    async def keep_sweeping(self) -> None:
        async def begin_round() -> Wake:
            return self.wake

        await asyncio.gather(sweep(self._worker.runner, begin_round), self._worker.keep_reconciling())

    async def _work(self, run_id: str, caller: Identity) -> None:
        if timer := self._timers.pop(run_id, None):
            timer.cancel()
        try:
            seconds = await self._worker.advance(run_id, self.wake, self._taken.pop(run_id, None))
        except (RunHeld, RunNotFound):
            return
        except Exception as error:
            log.log_dispatch("a run could not be advanced, and will be tried again", run_id, error)
            return
        # The sweep would also find the expired call, but up to `SWEEP_SECONDS` late.
        if seconds and seconds < _LONGEST_TIMER_SECONDS:
            self._timers[run_id] = asyncio.get_running_loop().call_later(seconds, self._workload.start, run_id, caller)

    async def drain(self, seconds: float) -> None:
        """Give the runs some time to end, and hand back those that have not."""
        await self._workload.drain(seconds)
        while self._timers:
            self._timers.popitem()[1].cancel()
        await self._worker.finish_reporting()
        # The application may be started again.
        self._workload.is_open = True
