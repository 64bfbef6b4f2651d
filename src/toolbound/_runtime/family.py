"""Sets up the loop of a run, and the loops of the sub-agents that it calls."""

import asyncio
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from toolbound._clock import Clock
from toolbound._core.entries import CallFinished, Inside
from toolbound._core.events import Progress, ToolProgress, ToolStarted
from toolbound._core.recorder import Recorder
from toolbound._core.state import State
from toolbound._core.sub_agents import outcome_of
from toolbound._model.client import Client
from toolbound._model.clients import as_client
from toolbound._model.priced import PricedTransport
from toolbound._model.transport import HttpTransport
from toolbound._runtime.late_writes import LateWrites
from toolbound._runtime.loop import drive
from toolbound._runtime.observers import Observer, Observers
from toolbound._runtime.on_event import EventHook
from toolbound._runtime.quirks import ModelQuirks
from toolbound._runtime.run import Finished
from toolbound._runtime.scribe import Scribe
from toolbound._runtime.settings import Settings
from toolbound._runtime.start import RunOptions, RunRequest, taking_up
from toolbound._runtime.streams import EventQueue
from toolbound._runtime.sub_agent import SubAgent
from toolbound._runtime.work import Shared, Work
from toolbound._threads import Threads
from toolbound._tools.guard import Cleared
from toolbound._tools.output import Output, WrongOutput
from toolbound._tools.redaction import scrub
from toolbound._tools.results import cut_text
from toolbound.history._findings import InvalidHistory


class Family:
    """A run and its sub-agents, for as long as this process holds the run.

    `client` is used by each agent that has no client of its own. `deliveries` keeps the `on_event` tasks alive.
    """

    def __init__(
        self,
        recorder: Recorder,
        clock: Clock,
        client: Client,
        deps: object,
        threads: Threads,
        late_writes: LateWrites,
        deliveries: set["asyncio.Task[None]"],
    ) -> None:
        self._recorder, self._clock, self._client, self._deps = recorder, clock, client, deps
        self._threads, self._late_writes, self._deliveries = threads, late_writes, deliveries
        self._hooks: list[EventHook] = []

    async def run(self, agent: Settings, quirks: ModelQuirks, log: Observer, events: EventQueue | None) -> list[object]:
        recorder, clock, state = self._recorder, self._clock, self._recorder.state
        # `shared` points back at this object. Keeping it as an attribute would make a reference cycle.
        shared = Shared(recorder, Scribe(recorder, clock), self._deps, self._threads, self._late_writes, self._delegate)
        shared.call_ids.update(call_id for run in state.family for call_id in run.calls.all)
        clock.start(state.started.limits.seconds, recorder.worked)
        recorder.on_cancel(clock.cancel_from_thread)
        with closing(self._late_writes):
            return await drive(self._work(shared, state, agent, self._client, quirks, clock, events, log, events))

    async def announce(self, finished: Finished) -> None:
        """Give `on_event` the last event, and wait for every observer to catch up."""
        for hook in self._hooks:
            hook.finish(finished)
        for hook in self._hooks:
            await hook.catch_up(self._clock)

    def _work(
        self,
        shared: Shared,
        state: State,
        agent: Settings,
        client: Client,
        quirks: ModelQuirks,
        clock: Clock,
        events: EventQueue | None,
        *watchers: Observer | None,
    ) -> Work:
        # This import is slow, so it is kept out of `import toolbound`.
        from toolbound._runtime.tracing import Tracing

        hook = None
        if agent.on_event:
            self._hooks.append(hook := EventHook(agent.on_event, state, shared.deps, shared.threads, self._deliveries))
        tracing = Tracing(client.endpoint, state, agent.max_tokens)
        observers = Observers(tracing, quirks, *filter(None, [*watchers, hook]))
        headers = agent.headers
        http = HttpTransport(client, lambda: headers | tracing.headers(), shared.threads, scrub)
        transport = PricedTransport(http, agent.prices, shared.threads, is_regional=client.endpoint.is_regional)
        return Work(state, agent, quirks, client, transport, clock, observers, events, shared)

    async def _delegate(self, above: Work, cleared: Cleared) -> CallFinished | None:
        """Start the sub-agent of a call, or go on with it where it was left."""
        tool, state, call_id = cleared.tool, above.state, cleared.context.call_id
        assert isinstance(tool, SubAgent)
        agent, began = tool.settings_under(above.agent, state), time.monotonic()
        if not (child := state.children.get(call_id)):
            options: RunOptions = {"caller": state.settings.caller, "run_id": state.id}
            try:
                new = RunRequest(agent, cleared.arguments.sent["prompt"], options, tool.quirks, has_deps=False)
                await above.record(Inside(call_id, new.opening(None, [])[1]))
            except InvalidHistory as error:
                return CallFinished(call_id, "invalid", "invalid_input", str(error))
            child = state.children[call_id]
        elif child.ended.status != "stopped" and (entry := taking_up(agent, state.settings.caller, tool.quirks, child)):
            await above.record(child.wrapped(entry))
        if child.ended.status == "running":
            clock = Clock(above.clock)
            clock.start(child.started.limits.seconds, 0.0)
            relay = _Relay(partial(above.observers.happened, state), state, call_id)
            client = above.client if agent.client is above.agent.client else as_client(agent.client)
            await drive(self._work(above.shared, child, agent, client, tool.quirks, clock, None, tool.log, relay))
        if child.ended.status in ("running", "waiting"):
            return None
        answer = cut_text(_last_words(child, agent.output), tool.rules.max_result_chars)
        return replace(outcome_of(child, answer), seconds=time.monotonic() - began)


def _last_words(child: State, output: Output | None) -> str:
    if output and (reply := child.replies.last):
        # Fall back to plain text: a closing message need not fit the output type, and the type may have changed.
        with suppress(WrongOutput):
            return output.as_json(reply.content)
    return child.replies.last_text


class _Relay(Observer):
    """Reports a sub-agent's tool calls to the parent run's observers, as progress of the parent's call."""

    def __init__(self, tell: Callable[[Progress], None], above: State, call_id: str) -> None:
        self._tell, self._call = tell, above.calls[call_id]

    def happened(self, state: State, event: Progress) -> None:
        if isinstance(event, ToolStarted):
            self._tell(ToolProgress(self._call, event.call.name))
        elif isinstance(event, ToolProgress):
            self._tell(ToolProgress(self._call, f"{event.call.name}: {event.text}"))
