"""The part of a run that is not in the journal: the text that is arriving, and what its tools are doing.

Followers only wait for a run's `LiveState` to change. One task of the `LiveHub` polls the journal for all of them.
"""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from toolbound._core.errors import JournalError
from toolbound._core.events import Retrying, RoundFinished, TextDelta, ThinkingDelta, ToolProgress, ToolStarted
from toolbound._journal.broadcast import KEPT_SECONDS, Broadcast
from toolbound._journal.reading import Stored
from toolbound._runtime.run import Event

# A change to a `LiveState`, as JSON: its kind, and then its values.
Update: TypeAlias = list[Any]
STEP: Update = ["step"]
_MOST_ACTIVITY = 200


class LiveState:
    """A run's live text and tool activity. Its worker updates it, and following processes apply the same updates.

    Attributes:
        pieces: The text of the reply of `round`. It is a new list whenever the text starts again.
        activity: The latest starts and reports of calls: a rising number, the call's id, and a report's text.
        steps: It rises whenever the journal may have more.
    """

    def __init__(self) -> None:
        self.round, self.steps = 0, 0
        self.pieces: list[str] = []
        self.activity: deque[tuple[int, str, str | None]] = deque(maxlen=_MOST_ACTIVITY)
        self._changed: asyncio.Event | None = None
        self._gathering: set[asyncio.Future[Stored | None]] = set()
        self._length = 0

    async def gather(self, seconds: float) -> Stored | None:
        """Let changes pile up for so long, or until the run is let go here, since no more can then come.

        Returns the run if its worker has just handed it over, which spares reading it.
        """
        loop = asyncio.get_running_loop()
        enough: asyncio.Future[Stored | None] = loop.create_future()
        self._gathering.add(enough)
        timer = loop.call_later(seconds, _end, enough, None)
        try:
            return await enough
        finally:
            timer.cancel()
            self._gathering.discard(enough)

    def let_go(self, run: Stored | None = None) -> None:
        for enough in self._gathering:
            _end(enough, run)

    @property
    def changed(self) -> asyncio.Event:
        """It is set at the next change."""
        self._changed = self._changed or asyncio.Event()
        return self._changed

    def updates_for(self, event: Event) -> list[Update]:
        match event:
            case TextDelta(text):
                # Before a reply's first text, make followers reread the journal. Some entries, such as a joined
                # message, have no event.
                return [*([] if self._length else [STEP]), ["text", self.round, self._length, text]]
            case ThinkingDelta():
                return []
            case ToolStarted(call):
                return [["call", call.id, None], STEP]
            case ToolProgress(call, text):
                # The progress may come from a sub-agent, whose new entries have no other event.
                return [["call", call.id, text], STEP]
            case Retrying() | RoundFinished():
                return [["text", self.round + isinstance(event, RoundFinished), 0, ""], STEP]
        return [STEP]

    @property
    def so_far(self) -> list[Update]:
        """The updates that bring a new follower up to date."""
        latest = {call_id: text for _, call_id, text in self.activity}
        return [["text", self.round, 0, "".join(self.pieces)], *(["latest", *each] for each in latest.items()), STEP]

    def apply(self, update: Update) -> None:
        match update:
            case ["text", round, 0, text]:
                self.round, self.pieces, self._length = round, [text], len(text)
            # Append only a piece that starts where our text ends. After a missed piece, the rest would make no sense.
            case ["text", self.round, self._length, text]:
                self.pieces.append(text)
                self._length += len(text)
            case ["call", call_id, text]:
                self.activity.append((self.activity[-1][0] + 1 if self.activity else 1, call_id, text))
            # All followers receive this catch-up update, so skip it if we already have it.
            case ["latest", call_id, text] if all(each[1:] != (call_id, text) for each in self.activity):
                self.apply(["call", call_id, text])
            case ["step"]:
                self.steps += 1
        if self._changed:
            self._changed.set()
            self._changed = None


def _end(gathering: "asyncio.Future[Stored | None]", run: Stored | None) -> None:
    if not gathering.done():
        gathering.set_result(run)


_TICK_SECONDS = 0.1
# While our runs are silent and we follow none elsewhere, we look for new listeners only this often.
_QUIET_SECONDS = 0.5
# A run started through the library sends no news, so we poll its number of entries. These are the shortest interval
# between polls, and the most runs polled in a second.
_COUNT_SECONDS, _COUNTED_A_SECOND = 0.5, 500


class LiveHub:
    """The `LiveState` of each run, keyed by run number, because an id can be reused."""

    def __init__(self, broadcast: Broadcast) -> None:
        self._broadcast = broadcast
        self._lives: dict[int, LiveState] = {}
        self._held: Counter[int] = Counter()
        self._followed: Counter[int] = Counter()
        self._exchange: asyncio.Task[None] | None = None
        # The updates since the last tick. They go out if it turns out that another process listens.
        self._outbox: list[tuple[int, Update]] = []
        self._listened_to_until = 0.0
        # The runs that are followed here and held elsewhere, and what is known of them.
        self._elsewhere: set[int] = set()
        self._lengths: dict[int, int | None] = {}
        self._subscribed_to: set[int] = set()
        self._subscribed_at = self._counted_at = self._quiet_until = -math.inf

    @contextmanager
    def holding(self, run: int, round: int) -> Iterator[LiveState]:
        """Yield the `LiveState` of a run that this process works on. `round` is the round that comes next."""
        with self._using(run, self._held) as live:
            self.publish(run, [["text", round, 0, ""], STEP])
            try:
                yield live
            finally:
                self.publish(run, [STEP])
                live.let_go()

    @contextmanager
    def following(self, run: int) -> Iterator[LiveState]:
        with self._using(run, self._followed) as live:
            yield live

    @contextmanager
    def _using(self, run: int, users: Counter[int]) -> Iterator[LiveState]:
        users[run] += 1
        self._locate(run)
        live = self._lives[run] = self._lives.get(run) or LiveState()
        if not self._exchange or self._exchange.done():
            self._exchange = asyncio.create_task(self._keep_in_step(), name="toolbound news")
        try:
            yield live
        finally:
            users[run] -= 1
            if not users[run]:
                del users[run]
            self._locate(run)
            if run not in self._held and run not in self._followed:
                del self._lives[run]
                self._subscribed_to.discard(run)

    def _locate(self, run: int) -> None:
        """Update `_elsewhere` for one run. With thousands of streams, working it out at each tick would be costly."""
        if run in self._followed and run not in self._held:
            self._elsewhere.add(run)
        else:
            self._elsewhere.discard(run)

    def publish(self, run: int, updates: list[Update]) -> None:
        self._quiet_until = -math.inf
        for update in updates:
            self._lives[run].apply(update)
        self._outbox += [(run, update) for update in updates]

    async def close(self) -> None:
        if self._exchange:
            self._exchange.cancel()
            await asyncio.wait([self._exchange])

    async def _keep_in_step(self) -> None:
        last: int | None = None
        while True:
            # Sleep first. A run that is about to start in this process is held by then, and needs no news.
            await asyncio.sleep(_TICK_SECONDS)
            if not self._lives and not self._outbox:
                return
            if not self._elsewhere and time.monotonic() < self._quiet_until:
                continue
            elsewhere, self._quiet_until = set(self._elsewhere), time.monotonic() + _QUIET_SECONDS
            try:
                last = await (self._tune_in() if last is None else self._hear(last, elsewhere))
                await self._speak(elsewhere)
                await self._count(elsewhere)
            except JournalError:
                # Wake the followers, so that they get the error themselves. Text that was not sent arrives with the
                # round's entry.
                self.nudge(elsewhere)
                await asyncio.sleep(_COUNT_SECONDS)

    async def _tune_in(self) -> int:
        last, is_listened_to = await self._broadcast.tune_in()
        if is_listened_to:
            self._grant([])
        return last

    async def _hear(self, last: int, elsewhere: set[int]) -> int:
        for message in await self._broadcast.receive(last, only_subscriptions=not elsewhere):
            last = message.number
            if message.is_subscription:
                self._grant(message.items)
                continue
            for run, update in message.items:
                if run in self._elsewhere:
                    self._lives[run].apply(update)
        return last

    def _grant(self, subscribed_to: list[int]) -> None:
        """Start sending news of every run, because a request for updates may come before its run starts here."""
        was_silent = time.monotonic() >= self._listened_to_until
        self._listened_to_until = time.monotonic() + KEPT_SECONDS
        for run in self._held.keys() if was_silent else self._held.keys() & subscribed_to:
            self._outbox += [(run, update) for update in self._lives[run].so_far]

    async def _speak(self, elsewhere: set[int]) -> None:
        sent, self._outbox = self._outbox, []
        if sent and time.monotonic() < self._listened_to_until:
            await self._broadcast.send(sent, is_subscription=False)
        new = elsewhere - self._subscribed_to
        if new or (elsewhere and time.monotonic() - self._subscribed_at > KEPT_SECONDS / 3):
            await self._broadcast.send(sorted(new), is_subscription=True)
            self._subscribed_to, self._subscribed_at = elsewhere & self._followed.keys(), time.monotonic()

    async def _count(self, elsewhere: set[int]) -> None:
        if time.monotonic() - self._counted_at < max(_COUNT_SECONDS, len(elsewhere) / _COUNTED_A_SECOND):
            return
        found, before = await self._broadcast.lengths([*elsewhere]), self._lengths
        self._lengths, self._counted_at = {run: found.get(run) for run in elsewhere}, time.monotonic()
        self.nudge({run for run, length in self._lengths.items() if length != before.get(run, 0)})

    def nudge(self, runs: set[int]) -> None:
        """Make this process's followers of these runs read the journal again."""
        for run in runs & self._lives.keys():
            self._lives[run].apply(STEP)
