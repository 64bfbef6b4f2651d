"""A conversation as a stream of events: one for each run that is added or changes.

One task polls the journal for all the streams. The library and the command line change runs too, and send no news.
"""

import asyncio
import signal
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import APIRouter, Header, HTTPException, Query
from fastapi.responses import StreamingResponse

from toolbound import JournalError
from toolbound._audit import moment
from toolbound._core.text import printable
from toolbound._runtime import Changes, RunStatus, Selection
from toolbound.service._access import Access
from toolbound.service._events import Event, Streams, next_keep_alive
from toolbound.service._http import KEEP_ALIVE, Who, as_stream, new_router
from toolbound.service._names import id_of
from toolbound.service._runs import Runs

POLL_SECONDS = 0.5
# Polling takes at most this share of the time, however many conversations are followed and however slow the journal is.
_POLLING_SHARE = 0.1
# The client reconnects, and so a login that has been revoked does not go on listening for ever.
LONGEST_SECONDS = 900
Name = Annotated[str | None, Query(min_length=1, max_length=255)]


def following_routes(runs: Runs, streams: Streams) -> APIRouter:
    router, changes = new_router("/v1/events"), Changes(runs.store.database)
    watcher = _Watcher(changes)

    @router.get("", response_class=StreamingResponse, responses={200: {"content": {"text/event-stream": {}}}})
    async def follow_conversation(
        conversation: Annotated[str, Query(min_length=1, max_length=255)],
        who: Who,
        caller: Name = None,
        tenant: Name = None,
        last_event_id: Annotated[int, Header(ge=0, lt=2**63)] = 0,
    ) -> StreamingResponse:
        """`run` for each run so far, then `ready`, and then `run` whenever one is added or changes."""
        if printable(conversation) != conversation:
            raise HTTPException(422, "A conversation's name is printable, and on one line.")
        found = await runs.reading.id_for(conversation, who, Selection(caller=caller, tenant=tenant))
        # Another's conversation looks like one that has not begun, and such a one will be the caller's own.
        if caller is None and not ((owner := await runs.store.caller_of(found)) and who.sees(owner)):
            found = await id_of(runs.store, conversation, who.identity)
        streams.require_room(who)

        async def chunks() -> AsyncIterator[str]:
            with streams.place(who) as has_place, suppress(JournalError):
                if has_place:
                    async with aclosing(_Follower(runs, changes, found, who, last_event_id).follow(watcher)) as batches:
                        async for events in batches:
                            yield "".join(event.as_sse() for event in events) or KEEP_ALIVE

        return as_stream(chunks())

    return router


@dataclass
class _Watched:
    """`changed` is set when `outline` changes, and then replaced."""

    followers: int = 0
    outline: set[RunStatus] | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class _Watcher:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._watched: dict[str, _Watched] = {}
        self._polling: asyncio.Task[None] | None = None

    @contextmanager
    def watching(self, conversation: str) -> Iterator[_Watched]:
        watched = self._watched.setdefault(conversation, _Watched())
        watched.followers += 1
        if not self._polling or self._polling.done():
            self._polling = asyncio.create_task(self._keep_polling(), name="toolbound conversations")
        try:
            yield watched
        finally:
            watched.followers -= 1
            if not watched.followers:
                del self._watched[conversation]

    async def _keep_polling(self) -> None:
        while self._watched:
            began, asked = time.monotonic(), dict(self._watched)
            # An outage only delays the events.
            with suppress(JournalError):
                outlines = await self._changes.outlines([*asked])
                for conversation, watched in asked.items():
                    if watched.outline != outlines[conversation]:
                        watched.outline = outlines[conversation]
                        _wake(watched)
            if _is_shutting_down():
                for watched in self._watched.values():
                    _wake(watched)
            await asyncio.sleep(min(max(POLL_SECONDS, (time.monotonic() - began) / _POLLING_SHARE), 10 * POLL_SECONDS))


def _wake(watched: _Watched) -> None:
    watched.changed.set()
    watched.changed = asyncio.Event()


def _is_shutting_down() -> bool:
    """uvicorn waits for every response to end before it tells the app, so we ask the server that handles the signal."""
    return getattr(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), "should_exit", False) is True


class _Follower:
    """What one client has been told.

    An event's id is a run's number, up to which no run can change any more. So any instance can resume the stream.
    """

    def __init__(self, runs: Runs, changes: Changes, conversation: str, access: Access, last_seen: int) -> None:
        self._lane = runs.reading.throttle.of(access)
        self._changes, self._conversation, self._access = changes, conversation, access
        self._last = last_seen
        self._open: dict[int, RunStatus] = {}

    async def follow(self, watcher: _Watcher) -> AsyncGenerator[list[Event]]:
        """Yield events in batches. An empty batch means that it is time to send a keep-alive."""
        ends, is_ready = time.monotonic() + LONGEST_SECONDS, False
        with watcher.watching(self._conversation) as watched:
            while time.monotonic() < ends and not _is_shutting_down():
                changed = watched.changed
                if events := await self._changed():
                    yield self._with_id(events)
                while events := await self._added():
                    yield self._with_id(events)
                if not is_ready:
                    is_ready = True
                    yield [Event("ready", {})]
                while not changed.is_set() and time.monotonic() < ends:
                    try:
                        async with asyncio.timeout_at(next_keep_alive()):
                            await changed.wait()
                    except TimeoutError:
                        yield []

    async def _changed(self) -> list[Event]:
        async with self._lane:
            now = await self._changes.numbered([*self._open])
        events = [_as_event(run) for run in now if run != self._open[run.number]]
        erased = self._open.keys() - {run.number for run in now}
        events += [Event("gone", {"id": self._open[number].id}) for number in sorted(erased)]
        self._open = {run.number: run for run in now if run.is_open}
        return events

    async def _added(self) -> list[Event]:
        async with self._lane:
            found = await self._changes.after(self._conversation, self._last)
        # A conversation has one owner, so the caller sees all of its runs or none.
        added = [run for run in found if self._access.sees(run.identity)]
        self._last = added[-1].number if added else self._last
        self._open |= {run.number: run for run in added if run.is_open}
        return [_as_event(run) for run in added]

    def _with_id(self, events: list[Event]) -> list[Event]:
        """Only the last event gets one, or a client that was cut off in a batch would resume after the whole of it."""
        return [*events[:-1], events[-1]._replace(seq=min(self._open) - 1 if self._open else self._last)]


def _as_event(run: RunStatus) -> Event:
    status = {"id": run.id, "status": run.phase.status, "reason": run.reason, "queued": run.status == "queued"}
    is_cancelling = bool(run.must_stop) and run.phase.status == "running"
    return Event(
        "run", status | {"cancelling": is_cancelling, "updated": moment(run.updated), "unsettled": run.unsettled}
    )
