"""A run as a stream of events.

An event from the journal has its entry's number as its id, so any instance can resume the stream. Events from the run's
`LiveState` have no id. A stream reads each entry once, and reads only when the `LiveState` signals a change.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from fastapi import HTTPException

from toolbound import JournalError, RunNotFound
from toolbound._audit import Masker
from toolbound._core.blocks import as_blocks
from toolbound._core.text import printable_json
from toolbound._core.values import Json
from toolbound._runtime import LiveState, SharedPlaces, Stored, Summary
from toolbound.service._access import Access
from toolbound.service._runs import Runs
from toolbound.service._views import View

MOST_STREAMS, MOST_STREAMS_EACH = 2048, 1000
# Proxies commonly drop a connection that is silent for 30 or 60 s.
_KEEP_ALIVE_SECONDS = 25
# Changes come in bursts, such as a reply, its call's start and its result. A short wait lets us read them all at once.
_GATHER_SECONDS = 0.02
# Reports of progress up to this length are masked without a change of thread.
_FEW_CHARACTERS = 2000


class Event(NamedTuple):
    kind: str
    data: Json
    seq: int | None = None

    def as_sse(self) -> str:
        numbered = "" if self.seq is None else f"id: {self.seq}\n"
        return f"{numbered}event: {self.kind}\ndata: {printable_json(self.data)}\n\n"


def next_keep_alive() -> float:
    """A time on the event loop's clock. It is rounded down, so that many idle streams share one wake-up."""
    step = _KEEP_ALIVE_SECONDS / 10
    return (asyncio.get_running_loop().time() + _KEEP_ALIVE_SECONDS) // step * step


def _drop_files(run: Stored) -> None:
    """No event has the prompt's pictures, and each stream would hold its own copy of them."""
    for block in as_blocks(run.state.transcript.prompt["content"]):
        if isinstance(source := block.get("source"), dict) and source.get("type") == "base64":
            source["data"] = ""


def _is_short(activity: list[tuple[int, str, str | None]]) -> bool:
    return sum(len(text or "") for _, _, text in activity) <= _FEW_CHARACTERS


class Streams:
    """Keeps the open streams within their limits."""

    def __init__(self, runs: Runs) -> None:
        self._runs, self._open = runs, SharedPlaces(MOST_STREAMS)
        runs.metrics.streams.set_function(lambda: self._open.taken)

    def require_room(self, access: Access) -> None:
        if not self._has_room(access):
            raise HTTPException(429, "Too many event streams are open.", {"Retry-After": "1"})

    def _has_room(self, access: Access) -> bool:
        _, own = self._open.held_by(access.identity)
        return own < MOST_STREAMS_EACH and self._open.has_room(access.identity)

    @contextmanager
    def place(self, access: Access) -> Iterator[bool]:
        """Hold a place for a stream, if there is one.

        A burst of requests can all pass `require_room`. The streams that are too many end, and are resumed.
        """
        count = int(self._has_room(access))
        self._open.take(access.identity, count)
        try:
            yield bool(count)
        finally:
            self._open.take(access.identity, -count)

    async def follow(self, run: Summary, access: Access, last_seen: int = 0) -> AsyncGenerator[list[Event]]:
        """Yield the run's events in batches. An empty batch means that it is time to send a keep-alive."""
        with self.place(access) as has_place:
            if not has_place:
                return
            # If the journal is unreachable, the stream just ends and the client resumes it.
            with suppress(JournalError, RunNotFound), self._runs.worker.hub.following(run.number) as live:
                async for events in EventStream(self._runs, run, live, access, last_seen):
                    yield events


class EventStream:
    _stored: Stored
    _view: View

    def __init__(self, runs: Runs, run: Summary, live: LiveState, access: Access, last_seen: int) -> None:
        self._runs, self._run, self._live, self._access, self._last_seen = runs, run, live, access, last_seen
        self._masker: Masker | None = None
        self._round, self._text = 1, ""
        # How much of the `LiveState` has been sent.
        self._pieces, self._pieces_sent, self._activity_sent = list[str](), 0, 0
        self._started: set[str] = set()
        self._at_rest = False

    async def __aiter__(self) -> AsyncIterator[list[Event]]:
        live, steps = self._live, None
        while not self._at_rest:
            may_go_on = steps is not None or self._run.phase.status == "running"
            handed_over = await live.gather(_GATHER_SECONDS) if may_go_on else None
            changed, events = live.changed, list[Event]()
            if handed_over or live.steps != steps:
                # Take the activity before reading the journal, so that the journal has every call that the activity
                # names.
                steps, activity = live.steps, [each for each in live.activity if each[0] > self._activity_sent]
                if handed_over and _is_short(activity):
                    self._stored, self._masker = handed_over, Masker()
                    events += self._news(activity)
                else:
                    # A thread cannot be stopped, so keep the caller's place in the lane until it finishes, even if
                    # the client hangs up.
                    events += await asyncio.shield(self._in_lane(activity))
            if not self._at_rest:
                events += self._text_so_far()
            if events:
                yield events
            while not self._at_rest and not changed.is_set():
                try:
                    async with asyncio.timeout_at(next_keep_alive()):
                        await changed.wait()
                except TimeoutError:
                    yield []

    async def _in_lane(self, activity: list[tuple[int, str, str | None]]) -> list[Event]:
        async with self._runs.reading.throttle.of(self._access):
            return await self._from_journal(activity)

    async def _from_journal(self, activity: list[tuple[int, str, str | None]]) -> list[Event]:
        if self._masker is None:
            stored, is_new = await self._runs.reading.read(self._run), True
        else:
            length, stored = len(self._stored.records), await self._runs.store.extended(self._stored)
            is_new = stored.state is not self._stored.state
            if not (is_new or activity or len(stored.records) > length):
                return []
        if is_new:
            _drop_files(stored)
        self._stored, self._masker = stored, Masker() if is_new else self._masker
        news = self._news(activity)
        is_small = stored.is_small and _is_short(activity)
        return list(news) if is_small else await self._runs.reading.throttle.compute(lambda: list(news))

    def _news(self, activity: list[tuple[int, str, str | None]]) -> Iterator[Event]:
        assert self._masker
        state = self._stored.state
        self._masker.learn(state)
        self._view = View(state, self._access, self._masker)
        for step in self._view.steps(self._stored, self._last_seen):
            if step["seq"] is None:
                continue
            if step["kind"] == "round":
                yield from self._say(step["round"], step["text"])
            elif step["kind"] == "call":
                # Send the call's start and progress before its result, even if we missed the start.
                yield from self._activity([each for each in activity if each[1] == step["id"]])
                is_external = "by" in step and step["reason"] != "settled"
                yield from self._start(step["id"]) if step["attempts"] and not is_external else ()
            yield Event(step["kind"], step, step["seq"])
        self._last_seen = max(self._last_seen, len(self._stored.records) - 1)
        still_open = {call.id for call in state.calls.unanswered}
        yield from self._activity([each for each in activity if each[1] in still_open])
        self._activity_sent = activity[-1][0] if activity else self._activity_sent
        if self._round != state.replies.rounds + 1:
            self._round, self._text = state.replies.rounds + 1, ""
        self._at_rest = state.phase.status != "running"
        if self._at_rest:
            yield Event("run", self._view.run())

    def _activity(self, activity: list[tuple[int, str, str | None]]) -> Iterator[Event]:
        for _, call_id, text in activity:
            yield from self._start(call_id)
            if text is not None:
                name = self._stored.state.calls[call_id].name
                yield Event("progress", {"id": call_id, "name": name, "text": self._view.progress(text)})

    def _start(self, call_id: str) -> Iterator[Event]:
        if call_id not in self._started:
            self._started.add(call_id)
            call = self._view.call(self._stored.state.calls[call_id])
            yield Event("started", {field: call[field] for field in ("id", "name", "input")})

    def _text_so_far(self) -> Iterator[Event]:
        live = self._live
        # Only the owner gets live text. A piece of text cannot be masked, because a secret may span two pieces.
        if not self._view.is_owner or live.round != self._round:
            return
        if live.pieces is not self._pieces:
            yield from self._say(live.round, "".join(live.pieces))
        elif rest := "".join(live.pieces[self._pieces_sent :]):
            yield Event("text", {"round": live.round, "offset": len(self._text), "text": rest})
            self._text += rest
        self._pieces, self._pieces_sent = live.pieces, len(live.pieces)

    def _say(self, round: int, text: str) -> Iterator[Event]:
        """Send what the client lacks of a round's text."""
        if round != self._round:
            self._round, self._text = round, ""
        if not text.startswith(self._text):
            self._text = ""
            yield Event("retrying", {"round": round})
        if rest := text[len(self._text) :]:
            yield Event("text", {"round": round, "offset": len(self._text), "text": rest})
        self._text = text
