"""Starts an agent's runs, and holds what they share. Both agent classes only forward to this."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any

from toolbound._clock import Clock
from toolbound._core.entries import Resumed, Settled
from toolbound._core.errors import DefinitionError, RunConflict
from toolbound._core.recorder import Recorder
from toolbound._core.state import State
from toolbound._core.values import Caller
from toolbound._journal.database import blocking
from toolbound._journal.reading import Stored
from toolbound._journal.store import Store
from toolbound._journal.taking_up import Resumer
from toolbound._model.client import Client
from toolbound._model.clients import Clients
from toolbound._runtime import log
from toolbound._runtime.family import Family
from toolbound._runtime.job import Job
from toolbound._runtime.late_writes import LateWrites
from toolbound._runtime.memory import MemoryRates, MemoryRecorder, SharedConversation
from toolbound._runtime.quirks import ModelQuirks
from toolbound._runtime.run import Finished, Run
from toolbound._runtime.settings import Settings
from toolbound._runtime.start import Prompt, RunOptions, RunRequest, moving, resumption
from toolbound._runtime.streams import EventQueue
from toolbound._runtime.sub_agent import SubAgent
from toolbound._threads import Threads
from toolbound._tools.tool import Tool

# A queued run polls at this interval times the number of runs ahead of it, up to the longest interval.
_QUEUE_POLL_SECONDS = 0.025
_LONGEST_QUEUE_POLL_SECONDS = 0.5


class Runner:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.threads = Threads(partial(_clean_up, settings.thread_cleanups))
        self._clients = Clients(settings.client)
        self._quirks = ModelQuirks()
        self._rates = MemoryRates()
        self._log = log.Log(settings.toolbox)
        # Keep the jobs alive. The event loop holds tasks only weakly, and a caller that was cancelled twice holds none.
        self._jobs: set[Job] = set()
        self._deliveries: set[asyncio.Task[None]] = set()

    @property
    def store(self) -> Store:
        if self.settings.journal is None:
            raise DefinitionError('This needs a journal. Pass journal="runs.db" to the agent.')
        return self.settings.journal

    async def run(self, prompt: Prompt, options: RunOptions) -> Run:
        return await self.start(prompt, options).result()

    async def resume(self, run_id: str, deps: object, caller: Caller | None) -> Run:
        return await self.take_up(run_id, deps, caller).result()

    def start(self, prompt: Prompt, options: RunOptions, events: EventQueue | None = None) -> Job:
        """Start a new run. A request that was made before gets its stored run."""
        deps = options.get("deps")
        new = RunRequest(self.settings, prompt, options, self._quirks, has_deps=deps is not None)
        client, system = self._clients.get(), options.get("system")
        # The other options are stored with the run, but a function cannot be.
        unstored = {"system": system} if callable(system) else {}

        async def work(job: Job) -> Run:
            if self.settings.journal is None:
                shared = new.shared_conversation()
                holding = _in_memory(new, shared, self._rates)
                return await self._work(job, unstored, holding, client, deps, events, shared)
            holding = self.store.start(new, self._resumer(job, new.caller, deps, new=new))
            return await self._work(job, unstored, holding, client, deps, events)

        return self._kept(Job(work))

    async def submit(self, prompt: Prompt, options: RunOptions, *, has_deps: bool) -> tuple[State, bool]:
        """Store a run for any worker. Returns its state, and whether the request is new."""
        return await self.store.submit(RunRequest(self.settings, prompt, options, self._quirks, has_deps=has_deps))

    async def start_queued(self, queued: Stored) -> bool:
        """Start a run that `submit` queued, with the agent's current settings, if its turn has come."""
        started, prompt = queued.state.started, queued.state.transcript.prompt["content"]
        options: RunOptions = {"run_id": started.run_id, "caller": started.caller}
        options["conversation"] = queued.summary.conversation
        new = RunRequest(self.settings, prompt, options, self._quirks, has_deps=started.has_deps)
        return await self.store.start_queued(new, queued)

    def take_up(
        self,
        run_id: str,
        deps: object,
        caller: Caller | None,
        events: EventQueue | None = None,
        *,
        only_due: bool = False,
    ) -> Job:
        """Resume a stored run. With `only_due`, a run that has stopped is left alone."""
        store, client = self.store, self._clients.get()

        async def work(job: Job) -> Run:
            holding = store.take_up(run_id, self._resumer(job, caller, deps, only_due=only_due))
            return await self._work(job, {}, holding, client, deps, events)

        return self._kept(Job(work))

    def _resumer(
        self, job: Job, caller: Caller | None, deps: object, *, only_due: bool = False, new: RunRequest | None = None
    ) -> Resumer:
        resuming = partial(self._resuming, caller, deps, only_due)
        return Resumer(resuming, partial(moving, self.settings), partial(_wait_behind, new, job.clock))

    def _resuming(self, caller: Caller | None, deps: object, only_due: bool, state: State) -> Resumed | None:
        if only_due and not state.phase.is_due:
            return None
        entry = resumption(self.settings, caller, self._quirks, state)
        # Do not warn in a worker: it has called its deps function, and None is a valid result.
        if entry and state.started.has_deps and deps is None and not only_due:
            log.log_missing_deps(state)
        return entry

    def _kept(self, job: Job) -> Job:
        self._jobs.add(job)
        job.task.add_done_callback(lambda _: self._jobs.discard(job))
        return job

    async def _work(
        self,
        job: Job,
        unstored: Mapping[str, Any],
        holding: AbstractAsyncContextManager[Recorder],
        client: Client,
        deps: object,
        events: EventQueue | None,
        shared: SharedConversation | None = None,
    ) -> Run:
        """Hold the run, and drive it as far as it goes."""
        run, outputs, family = None, [], None
        try:
            async with holding as recorder:
                job.begin(state := recorder.state)
                if job.was_running:
                    late_writes = LateWrites(state.id, partial(self._settle, recorder))
                    family = Family(recorder, job.clock, client, deps, self.threads, late_writes, self._deliveries)
                    agent = self.settings.with_changes(**{**state.started.own, **unstored})
                    outputs = await family.run(agent, self._quirks, self._log, events)
            run = Run(state, self.settings.output, outputs, shared, self.settings.journal)
        finally:
            finished = Finished(run) if run and run.status != "running" else None
            if events:
                events.close(finished)
        # The lease is released by now, so `on_event` can approve or deny the run's calls.
        if family and finished:
            await family.announce(finished)
        return run

    def as_tool(self, options: Mapping[str, Any]) -> Tool:
        return Tool(SubAgent(self.settings, self._quirks, self._log, options))

    def _settle(self, recorder: Recorder, entry: Settled) -> Settled:
        if isinstance(recorder, MemoryRecorder):
            recorder.settle(entry)
            return entry
        return blocking(self.store.settle_own(recorder.state.position, recorder.state.id, entry))

    async def ready(self, *, needs_client: bool = True) -> None:
        """Fail now, rather than in the first run, if there is no key or the journal cannot be used."""
        if needs_client:
            self._clients.get()
        await self.store.check()

    async def close(self) -> None:
        """Cancel the runs on this event loop, and let go of connections and threads."""
        here = asyncio.get_running_loop()
        await asyncio.gather(*(job.stop() for job in list(self._jobs) if job.task.get_loop() is here))
        for task in [task for task in self._deliveries if task.get_loop() is here]:
            task.cancel()
        await self._clients.close()
        self.threads.close()
        if self.settings.journal:
            await asyncio.to_thread(self.settings.journal.close)


def _clean_up(cleanups: list[Callable[[], object]]) -> None:
    """A failure is only logged. The tool has already ended, and a write that happened must still be reported."""
    for cleanup in cleanups:
        try:
            cleanup()
        except (Exception, SystemExit) as error:
            log.log_cleanup_failure(error)


@asynccontextmanager
async def _in_memory(new: RunRequest, shared: SharedConversation, rates: MemoryRates) -> AsyncIterator[Recorder]:
    yield MemoryRecorder(shared, new.opening, new.parent_in_memory(), rates)


async def _wait_behind(new: RunRequest | None, clock: Clock, ahead: int) -> None:
    """Sleep for one poll of a busy conversation, or raise if the run must not wait. `new` is None for a resumed run."""
    if new and new.if_busy == "refuse":
        raise RunConflict(f"Conversation {new.queues_in} is busy with another run.")
    await clock.sleep(min(ahead * _QUEUE_POLL_SECONDS, _LONGEST_QUEUE_POLL_SECONDS))
    if not clock.interruption:
        return
    if new is None:
        raise RunConflict("The resumption was cancelled while the conversation was busy. The run still waits.")
    fate = "The other run may already have read its message" if new.joins_with else "It never started"
    raise RunConflict(f"The run was cancelled while conversation {new.queues_in} was busy. {fate}.")
