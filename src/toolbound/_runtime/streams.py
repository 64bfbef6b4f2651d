"""What `agent.stream` returns, and the queue that carries a run's events to it."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Generic, Self

from toolbound._core.entries import Entry
from toolbound._core.errors import ToolboundError
from toolbound._core.events import Progress, TextDelta, ThinkingDelta
from toolbound._core.state import State
from toolbound._runtime.job import Job
from toolbound._runtime.observers import Observer, events_of
from toolbound._runtime.portal import Closed, Portal, suspends
from toolbound._runtime.run import Event, OutputT, Run
from toolbound._threads import unwrapping


class EventQueue(Observer):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: deque[Event] = deque()
        self._closed = False
        self._asleep = False
        self._arrived = asyncio.Event()
        self._idle = asyncio.Event()

    def recorded(self, state: State, entry: Entry, error: BaseException | None) -> None:
        for event in () if state.is_sub_agent else events_of(state, entry):
            self.put(event)

    def happened(self, state: State, event: Progress) -> None:
        self.put(event)

    def put(self, event: Event) -> None:
        """Add an event, from any thread. The event loop is woken only if the reader is waiting."""
        if self._closed:
            return
        self._events.append(event)
        if self._asleep:
            self._asleep = False
            self._loop.call_soon_threadsafe(self._arrived.set)

    def close(self, last: Event | None) -> None:
        self._closed = True
        if last:
            self._events.append(last)
        self._arrived.set()

    async def take(self) -> list[Event]:
        """Wait for events and return them all. An empty list means that the run has ended."""
        while True:
            self._arrived.clear()
            self._asleep = True
            if self._events or self._closed:
                self._asleep = False
                self._idle.clear()
                return self.drain()
            self._idle.set()
            await self._arrived.wait()

    def drain(self) -> list[Event]:
        return [self._events.popleft() for _ in range(len(self._events))]

    @property
    def is_caught_up(self) -> bool:
        return not self._events and self._idle.is_set()

    async def caught_up(self) -> None:
        """Wait until the reader has handled every event, so that a reader who leaves can stop the run's next step."""
        while not self.is_caught_up:
            self._idle.clear()
            await self._idle.wait()


class EventRelay(EventQueue):
    """Hands each event to a function on the event loop at once, so that no task has to be woken to read it."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.get_ident()
        self._hear: Callable[[Event], None] | None = None
        self._last: Event | None = None

    @property
    def is_caught_up(self) -> bool:
        return True

    def put(self, event: Event) -> None:
        if self._closed:
            return
        self._events.append(event)
        if threading.get_ident() == self._thread:
            self._hand_over()
        else:
            self._loop.call_soon_threadsafe(self._hand_over)

    def _hand_over(self) -> None:
        while self._hear and self._events:
            self._last = self._events.popleft()
            self._hear(self._last)

    async def pass_on(self, hear: Callable[[Event], None]) -> Event | None:
        """Give `hear` the events so far and all that follow, and return the last."""
        self._hear = hear
        try:
            self._hand_over()
            await self._arrived.wait()
            self._hand_over()
        finally:
            self._hear = None
        return self._last


_GATHER_SECONDS = 0.002


Start = Callable[[EventQueue], Job]


class EventReader:
    """Starts a run and reads its events. `ready` holds those that have been fetched and not yet handed out."""

    job: Job

    def __init__(self, start: Start) -> None:
        self._start = start
        self.events: EventQueue | None = None
        self.ready: deque[Event] = deque()

    @property
    def has_ended(self) -> bool:
        return self.events is not None and self.job.task.done()

    async def open(self) -> None:
        if self.events:
            raise ToolboundError("A stream can be entered only once.")
        events = EventQueue()
        self.job = self._start(events)
        await self.job.begun()
        self.events = events

    async def fill(self) -> None:
        if self.events is None:
            raise ToolboundError("Enter the stream first: `with agent.stream(…) as stream`.")
        self.ready.extend(await self.events.take())
        if not self.ready:
            await self.job.result()

    async def next(self) -> Event | None:
        """None once the run has ended."""
        if not self.ready:
            with unwrapping():
                await self.fill()
        return self.ready.popleft() if self.ready else None


class _BaseStream(Generic[OutputT]):
    def __init__(self, start: Start) -> None:
        self._reader = EventReader(start)
        self._ready = self._reader.ready

    @property
    def run(self) -> Run[OutputT]:
        """The `Run`. Read it after the last event, or after leaving the block. Before that it raises."""
        if not self._reader.has_ended:
            raise ToolboundError("The run has not ended. Read the stream to its end, or leave the `with` block.")
        return self._reader.job.task.result()


class AsyncStream(_BaseStream[OutputT]):
    """The events of one run. Enter it with `async with`, and read it with `async for`.

    Leaving the block early cancels the run.
    """

    async def __aenter__(self) -> Self:
        await self._reader.open()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._reader.job.stop()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if event := await self._reader.next():
            return event
        raise StopAsyncIteration


class Stream(_BaseStream[OutputT]):
    """The events of one run. Enter it with `with`, and read it with `for`.

    Leaving the block early cancels the run. With a journal, an exception other than Ctrl-C does not cancel the run, so
    you can resume it.
    """

    def __init__(self, start: Start, portal: Portal) -> None:
        super().__init__(start)
        self._portal = portal
        self._thread = portal.thread
        self._in_text = False

    def __enter__(self) -> Self:
        self._thread = self._portal.thread
        self._thread.call(self._reader.open)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._reader.has_ended:
            with suppress(Closed):
                self._thread.call(partial(self._reader.job.stop, suspend=error is not None and suspends(error)))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        if not self._ready and self._reader.events and self._in_text:
            # Fetching each token from the other thread costs more than reading it, so let a few collect first.
            time.sleep(_GATHER_SECONDS)
            self._ready.extend(self._reader.events.drain())
        try:
            if not self._ready:
                self._thread.call(self._reader.fill)
        except Closed:
            self._ready.extend(self._reader.events.drain() if self._reader.events else ())
        if not self._ready:
            raise StopIteration
        self._in_text = isinstance(self._ready[0], TextDelta | ThinkingDelta)
        return self._ready.popleft()
