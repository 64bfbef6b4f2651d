"""A run at work: all that its loop needs. Every change to the run, or to one of its sub-agents, is recorded here."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from toolbound._clock import Clock
from toolbound._core.entries import Asked, CallFinished, Ended, Entry
from toolbound._core.gate import Candidate
from toolbound._core.recorder import Recorder
from toolbound._core.state import State
from toolbound._core.steps import takes_messages
from toolbound._model.client import Client
from toolbound._model.priced import PricedTransport
from toolbound._model.transport import HttpTransport, Transport
from toolbound._runtime.late_writes import LateWrites
from toolbound._runtime.observers import Observer, Observers
from toolbound._runtime.on_event import EventHooks
from toolbound._runtime.quirks import ModelQuirks
from toolbound._runtime.reconciling import Reconciler, Unknowns
from toolbound._runtime.results import CallResult
from toolbound._runtime.screening import Screen
from toolbound._runtime.settings import Settings
from toolbound._runtime.streams import EventQueue
from toolbound._threads import Threads
from toolbound._tools.context import Context
from toolbound._tools.guard import Cleared
from toolbound._tools.redaction import scrub

# Runs a call that has passed the gate. It returns None if the call stays open, as when its sub-agent waits.
RunTool: TypeAlias = Callable[["Execution", Cleared], Awaitable[CallResult | None]]


class Suspended(Exception):
    """The run was suspended, and is left for another process to resume."""


class Unprepared(Exception):
    """A call that a person has approved or answered cannot start for now. The whole run stops, and can be resumed."""


@dataclass(frozen=True, kw_only=True)
class Execution:
    """One run, or one sub-agent's. A sub-agent's is a copy of its caller's, with its own values down to `events`.

    Attributes:
        events: It is given if someone reads the run as a stream.
        hooks: The `on_event` of each agent.
        background: The agent's tasks that may outlive their runs. They are cancelled when it closes.
        call_ids: The call ids in use. Decisions name a call by its id alone, so no id may be used twice.
        one_question: Held while the approver is asked.
    """

    state: State
    agent: Settings
    quirks: ModelQuirks
    client: Client
    transport: Transport
    clock: Clock
    observers: Observers
    events: EventQueue | None

    recorder: Recorder
    unknowns: Unknowns
    run_tool: RunTool
    deps: object
    threads: Threads
    late_writes: LateWrites
    hooks: EventHooks
    background: set["asyncio.Task[None]"]
    call_ids: set[str]
    one_question: asyncio.Lock = field(default_factory=asyncio.Lock)
    _recording: asyncio.Lock = field(default_factory=asyncio.Lock)
    _failures: list[Exception] = field(default_factory=list)

    @property
    def reconciler(self) -> Reconciler:
        return Reconciler(self.agent, self.unknowns, self.threads, self.clock, self.deps)

    def screen_for(self, context: Context) -> Screen | None:
        return Screen(self.agent.screens, self.threads, context) if self.agent.screens else None

    async def catch_up(self) -> None:
        async with self._recording:
            if not self._failures:
                await self.recorder.catch_up()

    async def record(
        self, entry: Entry, error: BaseException | None = None, candidate: Candidate | None = None
    ) -> bool:
        """Record an entry and tell the observers. Returns False if `Recorder.append` refuses it.

        `error` is an exception that only the log may see.
        """
        clock, top, stored = self.clock, self.state.top, self.state.wrapped(entry)
        run, entry = top.opened(stored)
        # Record a write's known outcome even while suspending. Any other step can be repeated on resume.
        is_known = isinstance(entry, CallFinished) and entry.call_id in run.calls.writes and entry.outcome != "unknown"
        if clock.stop.is_suspending and self.recorder.is_durable and not (is_known or isinstance(entry, Asked)):
            raise Suspended
        # Starting a write, answering and waiting cannot be undone, so a new message from the user must be read first.
        is_start = candidate is not None and candidate.call_id not in run.calls.writes
        is_final = is_start or (isinstance(stored, Ended) and stored.status != "stopped")
        yields = is_final and not clock.top.interruption and takes_messages(top)
        async with self._recording:
            # After one failed append nobody knows what the journal holds, so nothing may follow it.
            if self._failures:
                raise self._failures[0]
            try:
                if not await self.recorder.append(stored, clock.top.worked, candidate, unless_joined=yields):
                    return False
            except Exception as failure:
                self._failures.append(failure)
                clock.cancel()
                self.observers.unrecorded(run, entry, failure)
                raise
        self.observers.recorded(run, entry, error)
        return True


def connect(state: State, agent: Settings, client: Client, threads: Threads) -> tuple[Transport, Observer]:
    """The way to an agent's model, and the observer that traces its run."""
    # This import is slow, so it is kept out of `import toolbound`.
    from toolbound._runtime.tracing import Tracing

    tracing, headers = Tracing(client.endpoint, state, agent.max_tokens), agent.headers
    http = HttpTransport(client, lambda: headers | tracing.headers(), tracing.received, threads, scrub)
    return PricedTransport(http, agent.prices, threads, is_regional=client.endpoint.is_regional), tracing
