"""Hands a run's events to the agent's `on_event`, in order, in a task of its own so that the run never waits for it."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from toolbound._clock import Clock, Expired
from toolbound._core.entries import Entry
from toolbound._core.events import Progress, ToolProgress
from toolbound._core.state import State
from toolbound._core.text import copied
from toolbound._runtime import log
from toolbound._runtime.observers import Observer, events_of
from toolbound._runtime.run import Event, Finished
from toolbound._threads import Interrupt, Threads
from toolbound._tools.context import Context, context_of

OnEvent = Callable[[Context, Event], Any]
# Past this backlog, reports of progress are dropped. Every other event is bounded by the run's limits.
_LONGEST_BACKLOG = 1000
# How long the observer gets for the last events of a run that has no time left.
_GRACE_SECONDS = 0.25


class EventHook(Observer):
    """Delivers one run's events to `on_event`. `tasks` keeps the delivery task alive after the run ends."""

    def __init__(
        self, function: OnEvent, state: State, deps: object, threads: Threads, tasks: set["asyncio.Task[None]"]
    ) -> None:
        self._function, self._state, self._deps, self._threads, self._tasks = function, state, deps, threads, tasks
        self._backlog: deque[Event] = deque()
        self._task: asyncio.Task[None] | None = None

    def recorded(self, state: State, entry: Entry, error: BaseException | None) -> None:
        for event in events_of(state, entry) if state is self._state else ():
            self.put(event)

    def happened(self, state: State, event: Progress) -> None:
        if not isinstance(event, ToolProgress) or len(self._backlog) < _LONGEST_BACKLOG:
            self.put(event)

    def finish(self, finished: Finished) -> None:
        """Queue the `Finished` event. Sub-agents skip it, or the application would hear of one waiting call twice."""
        if not self._state.is_sub_agent:
            self.put(finished)

    def put(self, event: Event) -> None:
        self._backlog.append(event)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._deliver(), name="toolbound on_event")
            self._tasks.add(self._task)
            self._task.add_done_callback(self._tasks.discard)

    async def _deliver(self) -> None:
        while self._backlog:
            event: Any = self._backlog.popleft()
            if call := getattr(event, "call", None):
                event = replace(event, call=replace(call, input=copied(call.input), result=copied(call.result)))
            try:
                await self._threads.call(self._function, context_of(self._state, self._deps, call), event)
            except (Exception, Interrupt) as error:
                log.log_observer_failure(self._state, event, error)

    async def catch_up(self, clock: Clock) -> None:
        """Wait for what is left, but not past the run's deadline. The rest is then delivered in the background."""
        if self._task:
            try:
                await clock.within(asyncio.wait([self._task]))
            except Expired:
                await asyncio.wait([self._task], timeout=_GRACE_SECONDS)


class EventHooks:
    """The hooks of a run and its sub-agents."""

    def __init__(self, deps: object, threads: Threads, tasks: set["asyncio.Task[None]"]) -> None:
        self._deps, self._threads, self._tasks = deps, threads, tasks
        self._hooks: list[EventHook] = []

    def add(self, function: OnEvent | None, state: State) -> EventHook | None:
        if not function:
            return None
        self._hooks.append(EventHook(function, state, self._deps, self._threads, self._tasks))
        return self._hooks[-1]

    async def announce(self, finished: Finished, clock: Clock) -> None:
        """Give `on_event` the last event, and wait for every hook to catch up."""
        for hook in self._hooks:
            hook.finish(finished)
        for hook in self._hooks:
            await hook.catch_up(clock)
