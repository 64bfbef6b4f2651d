"""Starts an agent's runs, and holds what they share. Both agent classes only forward to this."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from toolbound._clock import Clock
from toolbound._core.entries import Resumed, Settled
from toolbound._core.errors import DefinitionError, RunConflict
from toolbound._core.state import State
from toolbound._core.values import Caller, Json
from toolbound._journal.database import blocking
from toolbound._journal.leases import Lease
from toolbound._journal.reading import Stored
from toolbound._journal.recorder import JournalRecorder
from toolbound._journal.resume import Resumer
from toolbound._journal.store import Store
from toolbound._model.client import Client
from toolbound._model.clients import Clients
from toolbound._runtime import log
from toolbound._runtime.builtins import run_builtin
from toolbound._runtime.execution import Execution, RunTool, connect
from toolbound._runtime.functions import run_function
from toolbound._runtime.job import Job
from toolbound._runtime.late_writes import LateWrites
from toolbound._runtime.loop import drive
from toolbound._runtime.memory import MemoryRecorder, MemoryStore
from toolbound._runtime.memory_rates import MemoryRates
from toolbound._runtime.notices import Notifier
from toolbound._runtime.observers import Observers
from toolbound._runtime.on_event import EventHooks
from toolbound._runtime.quirks import ModelQuirks
from toolbound._runtime.reconciling import Unknowns
from toolbound._runtime.results import CallResult
from toolbound._runtime.run import Finished, Run
from toolbound._runtime.screening import Screen
from toolbound._runtime.settings import Settings
from toolbound._runtime.start import Prompt, RunOptions, RunRequest, moving, resumption, settings_of
from toolbound._runtime.streams import EventQueue
from toolbound._runtime.sub_agent import SubAgent, run_sub_agent
from toolbound._threads import Threads
from toolbound._tools.context import Context, context_of
from toolbound._tools.guard import Cleared
from toolbound._tools.tool import Tool

Holding: TypeAlias = AbstractAsyncContextManager[MemoryRecorder | JournalRecorder]
# A queued run polls at this interval times the number of runs ahead of it, up to the longest interval.
_QUEUE_POLL_SECONDS = 0.025
_LONGEST_QUEUE_POLL_SECONDS = 0.5


class Runner:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.threads = Threads(partial(_clean_up, settings.thread_cleanups))
        self.notifier = Notifier(settings, self.threads)
        weakref.finalize(self, self.notifier.close, wait=False).atexit = False
        self._clients = Clients(settings.client)
        self.quirks = ModelQuirks()
        self._rates = MemoryRates()
        self._log = log.Log(settings.toolbox)
        # Keep the jobs alive. The event loop holds tasks only weakly, and a caller that was cancelled twice holds none.
        self._jobs: set[Job] = set()
        self._background: set[asyncio.Task[None]] = set()

    @property
    def store(self) -> Store:
        if self.settings.journal is None:
            raise DefinitionError('This needs a journal. Pass journal="runs.db" to the agent.')
        return self.settings.journal

    async def run(self, prompt: Prompt, options: RunOptions) -> Run:
        return await self.start(prompt, options).result()

    async def resume(self, run_id: str, deps: object, caller: Caller | None) -> Run:
        return await self.start_resuming(run_id, deps, caller).result()

    def start(self, prompt: Prompt, options: RunOptions, events: EventQueue | None = None) -> Job:
        """Start a new run. A request that was made before gets its stored run."""
        deps, system = options.get("deps"), options.get("system")
        new = self._request(prompt, options, has_deps=deps is not None)

        def hold(job: Job) -> Holding:
            if self.settings.journal is None:
                return _in_memory(new, self._rates)
            return self.store.start(new, self._resumer(job, new.caller, lacks_deps=deps is None, new=new))

        # The other options are stored with the run, but a credential must not be, and a function cannot be.
        unstored = {"system": system} if callable(system) else {}
        return self._job(hold, deps, events, partial(self._agent_for, new.params, unstored))

    async def submit(
        self, prompt: Prompt, options: RunOptions, *, has_deps: bool, lease: Lease | None = None
    ) -> tuple[Stored, bool]:
        """Store a run for any worker. Returns it, and whether the request is new."""
        return await self.store.submit(self._request(prompt, options, has_deps=has_deps), lease)

    def start_submitted(self, run: Stored, lease: Lease, deps: object, events: EventQueue) -> Job:
        """Start a run that `submit` has stored under this lease."""
        return self._job(lambda _: self.store.hold(run, lease), deps, events, partial(self._agent_for, {}, {}))

    def _request(self, prompt: Prompt, options: RunOptions, *, has_deps: bool) -> RunRequest:
        new = RunRequest(self.settings, prompt, options, self.quirks, has_deps=has_deps)
        if not self.settings.screens:
            return new
        after = options.get("after")
        caller = new.caller or (after.caller if isinstance(after, Run) else None)
        return new.screened_by(
            Screen(self.settings.screens, self.threads, Context(caller=caller, deps=options.get("deps")))
        )

    def screen_for(self, state: State, call_id: str, deps: object = None) -> Screen | None:
        """The screen for text that someone gives about a call of a stored run."""
        screens = self.settings.screens_for(state, call_id)
        return Screen(screens, self.threads, context_of(state, deps, state.find(call_id))) if screens else None

    async def start_queued(self, queued: Stored) -> bool:
        """Start a run that `submit` queued, with the agent's current settings, if its turn has come."""
        started, prompt = queued.state.started, queued.state.transcript.prompt["content"]
        options: RunOptions = {"run_id": started.run_id, "caller": started.caller}
        options |= {"conversation": queued.summary.conversation, "untrusted": started.untrusted}
        new = RunRequest(self.settings, prompt, options, self.quirks, has_deps=started.has_deps)
        return await self.store.start_queued(new, queued)

    def start_resuming(
        self,
        run_id: str,
        deps: object,
        caller: Caller | None,
        events: EventQueue | None = None,
        *,
        only_due: bool = False,
        has_made_deps: bool = False,
        known: Stored | None = None,
    ) -> Job:
        """Resume a stored run. With `only_due`, a run that has stopped is left alone.

        `has_made_deps` says that `deps` came from the application's function for them, which may return None.
        """
        store, lacks_deps = self.store, deps is None and not has_made_deps

        def hold(job: Job) -> Holding:
            return store.resume(run_id, self._resumer(job, caller, lacks_deps=lacks_deps, only_due=only_due), known)

        return self._job(hold, deps, events, partial(self._agent_for, {}, {}))

    async def play(self, recorder: MemoryRecorder, agent: Settings, deps: object, run_tool: RunTool) -> Run:
        """Drive a run that is not a real one, with another way to run its tools. Nothing of it is logged."""
        return await self._job(lambda _: nullcontext(recorder), deps, None, lambda _: agent, run_tool).result()

    def _resumer(
        self,
        job: Job,
        caller: Caller | None,
        *,
        lacks_deps: bool,
        only_due: bool = False,
        new: RunRequest | None = None,
    ) -> Resumer:
        def resuming(state: State) -> Resumed | None:
            if only_due and not state.phase.is_due:
                return None
            entry = resumption(self.settings, caller, self.quirks, state)
            if entry and state.started.has_deps and lacks_deps:
                raise DefinitionError(f"Run {state.id} was started with deps, which are not stored. Pass deps= again.")
            if entry:
                # Raise before the run is changed, if a credential is missing.
                settings_of(state, self.settings, new.params if new else {})
            return entry

        return Resumer(resuming, partial(moving, self.settings), partial(_wait_behind, new, job.clock))

    def _agent_for(self, params: Json, unstored: Json, state: State) -> Settings:
        return settings_of(state, self.settings, params).with_changes(**unstored)

    def _job(
        self,
        hold: Callable[[Job], Holding],
        deps: object,
        events: EventQueue | None,
        agent_for: Callable[[State], Settings],
        stand_in: RunTool | None = None,
    ) -> Job:
        client = self._clients.get()
        job = Job(lambda job: self._execute(job, hold(job), client, deps, events, agent_for, stand_in))
        self._jobs.add(job)
        job.task.add_done_callback(lambda _: self._jobs.discard(job))
        return job

    async def _execute(
        self,
        job: Job,
        holding: Holding,
        client: Client,
        deps: object,
        events: EventQueue | None,
        agent_for: Callable[[State], Settings],
        stand_in: RunTool | None,
    ) -> Run:
        """Hold the run, and drive it as far as it goes."""
        finished, outputs, hooks = None, [], EventHooks(deps, self.threads, self._background)
        try:
            async with holding as recorder:
                job.begin(state := recorder.state)
                if job.was_running:
                    execution = self._execution(recorder, job.clock, agent_for(state), client, deps, events, hooks)
                    if stand_in:
                        execution = replace(execution, run_tool=stand_in, observers=Observers(self.quirks))
                    with closing(execution.late_writes):
                        outputs = await drive(execution)
                if isinstance(recorder, MemoryRecorder):
                    memory = recorder.memory
                else:
                    memory = MemoryStore(await recorder.snapshot())
                    job.has_queue, job.stamps = recorder.has_queue, recorder.stamps
                    job.lacks_secrets = recorder.lacks_secrets
            run = Run(state, self.settings.output, outputs, memory, None if stand_in else self.settings.journal)
            finished = None if state.ended.status == "running" else Finished(run)
        finally:
            if events:
                events.close(finished)
            if not stand_in:
                self.notifier.wake(job.state if job.was_running else None)
        # The lease is released by now, so `on_event` can approve or deny the run's calls.
        if finished:
            await hooks.announce(finished, job.clock)
        return run

    def _execution(
        self,
        recorder: MemoryRecorder | JournalRecorder,
        clock: Clock,
        agent: Settings,
        client: Client,
        deps: object,
        events: EventQueue | None,
        hooks: EventHooks,
    ) -> Execution:
        state = recorder.state
        clock.start(state.started.limits.seconds, recorder.worked)
        recorder.on_cancel(clock.cancel_from_thread)
        unknowns = recorder if isinstance(recorder, MemoryRecorder) else self.store
        transport, tracing = connect(state, agent, client, self.threads)
        return Execution(
            state=state,
            agent=agent,
            quirks=self.quirks,
            client=client,
            transport=transport,
            clock=clock,
            observers=Observers(tracing, self.quirks, self._log, events, hooks.add(agent.on_event, state)),
            events=events,
            recorder=recorder,
            unknowns=unknowns,
            run_tool=run_tool,
            deps=deps,
            threads=self.threads,
            late_writes=LateWrites(state.id, partial(_settle, unknowns, state)),
            hooks=hooks,
            background=self._background,
            call_ids={call.id for _, call in state.every_call()},
        )

    def as_tool(self, options: Mapping[str, Any]) -> Tool:
        return Tool(SubAgent(self.settings, self.quirks, self._log, options))

    async def ready(self, *, needs_client: bool = True) -> None:
        """Fail now, rather than in the first run, if there is no key or the journal cannot be used."""
        if needs_client:
            self._clients.get()
        await self.store.check()

    async def close(self) -> None:
        """Cancel the runs on this event loop, and let go of connections and threads."""
        here = asyncio.get_running_loop()
        await asyncio.gather(*(job.stop() for job in list(self._jobs) if job.task.get_loop() is here))
        for task in [task for task in self._background if task.get_loop() is here]:
            task.cancel()
        if self.settings.notify is not None:
            await asyncio.to_thread(self.notifier.close)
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


def _settle(unknowns: Unknowns, state: State, entry: Settled) -> Settled:
    return blocking(unknowns.settle_own(state.position, state.id, entry))


async def run_tool(execution: Execution, cleared: Cleared) -> CallResult | None:
    if cleared.tool.name not in execution.agent.toolbox.tools:
        return await run_builtin(execution, cleared)
    return await (run_sub_agent if cleared.tool.facts.delegates else run_function)(execution, cleared)


@asynccontextmanager
async def _in_memory(new: RunRequest, rates: MemoryRates) -> AsyncIterator[MemoryRecorder]:
    await new.admit()
    memory, parent = new.place_in_memory()
    yield MemoryRecorder(memory, new.opening, parent, rates)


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
