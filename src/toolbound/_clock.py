"""A run's deadline and its cancellation, which every wait in the run goes through.

Cancellation is a signal rather than an exception thrown into the loop, so that it can never fall between a
write and the record of it.
"""

import asyncio
import math
import random
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, cast

from toolbound._threads import Interrupt

T = TypeVar("T")
# How long a task that was cut short gets to close its connections and run its `finally` blocks.
_GRACE_SECONDS = 0.1
_FOR_EVER = 1e9
_LONGEST_BACKOFF_SECONDS = 8.0


class Expired(Exception):
    """A wait was cut short."""

    def __init__(self, reason: Literal["timeout", "deadline", "cancelled"]) -> None:
        super().__init__(reason)
        self.reason = reason

    @property
    def interruption(self) -> Literal["deadline", "cancelled"]:
        """Why the wait ended, for a wait that had no timeout of its own."""
        return "cancelled" if self.reason == "cancelled" else "deadline"


@dataclass
class Stop:
    """The cancellation of a run, which its sub-agents share.

    Attributes:
        raised: A `KeyboardInterrupt` or the like from the user's code, to be raised once the run ends.
        is_suspending: The cancellation is only to hand the run back, and must not end it.
    """

    signal: "asyncio.Future[None]"
    is_set: bool = False
    is_suspending: bool = False
    raised: BaseException | None = None

    def wake(self) -> None:
        if not self.signal.done():
            self.signal.set_result(None)


class Clock:
    """A run's clock. It has no deadline until `start` is called, but can be cancelled before that.

    A sub-agent's clock also runs out when the one `above` it does.
    """

    def __init__(self, above: "Clock | None" = None) -> None:
        self._seconds = math.inf
        self._origin = time.monotonic()
        self._above = above
        self.stop: Stop = above.stop if above else Stop(asyncio.get_running_loop().create_future())

    def start(self, seconds: float, worked: float) -> None:
        self._seconds, self._origin = seconds, time.monotonic() - worked

    @property
    def top(self) -> "Clock":
        return self._above.top if self._above else self

    @property
    def worked(self) -> float:
        return time.monotonic() - self._origin

    @property
    def left(self) -> float:
        own = self._seconds - self.worked
        return min(own, self._above.left) if self._above else own

    @property
    def interruption(self) -> Literal["deadline", "cancelled"] | None:
        return "cancelled" if self.stop.is_set else "deadline" if self.left <= 0 else None

    def cancel(self) -> None:
        self.stop.is_set = True
        self.stop.wake()

    def suspend(self) -> None:
        self.stop.is_suspending |= not self.stop.is_set
        self.cancel()

    def cancel_from_thread(self) -> None:
        self.stop.is_set = True
        # The event loop may have closed since.
        with suppress(RuntimeError):
            self.stop.signal.get_loop().call_soon_threadsafe(self.stop.wake)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Time spent waiting for a person is not working time."""
        seconds, self._seconds, since = self._seconds, math.inf, time.monotonic()
        try:
            with self._above.paused() if self._above else nullcontext():
                yield
        finally:
            self._seconds = seconds
            self._origin += time.monotonic() - since

    async def within(self, work: Coroutine[Any, Any, T], timeout: float = math.inf, *, is_write: bool = False) -> T:
        """Await `work`, or raise `Expired` on a timeout, the deadline or a cancellation.

        A write is interrupted only by its own timeout, because half a write is worse than a late one. A cancellation
        waits for the write, and the deadline leaves it running. Work that ignores being cancelled is left behind.
        """
        left = self.left
        limit = min(timeout, left)
        # This does the job of `asyncio.wait` at half the cost, which matters because every request and call comes here.
        loop = asyncio.get_running_loop()
        woken: asyncio.Future[None] = loop.create_future()

        def wake(_: object = None) -> None:
            if not woken.done():
                woken.set_result(None)

        async def work_and_wake() -> T:
            # The task's callback would wake us a turn of the event loop later.
            cast("asyncio.Task[T]", asyncio.current_task()).remove_done_callback(ended)
            try:
                return await work
            finally:
                wake()

        def ended(_: object) -> None:
            """A task that is cancelled before its first step has done neither."""
            work.close()
            wake()

        task = loop.create_task(work_and_wake())
        task.add_done_callback(ended)
        if not is_write:
            self.stop.signal.add_done_callback(wake)
        timer = loop.call_later(min(limit, _FOR_EVER), wake)
        try:
            await woken
        except BaseException:
            task.cancel()
            raise
        finally:
            timer.cancel()
            self.stop.signal.remove_done_callback(wake)
        if task.done():
            try:
                return task.result()
            except Interrupt as interrupt:
                self.stop.raised = interrupt.__cause__
                self.cancel()
                raise Expired("cancelled") from None
        task.add_done_callback(lambda task: task.cancelled() or task.exception())
        if is_write and left < timeout:
            loop.call_later(min(timeout - left, _FOR_EVER), task.cancel)
            raise Expired("deadline")
        cancelled = self.stop.signal.done() and not is_write
        task.cancel()
        await asyncio.wait([task], timeout=_GRACE_SECONDS)
        raise Expired("cancelled" if cancelled else "timeout" if timeout < left else "deadline")

    async def sleep(self, seconds: float) -> None:
        """Return early if the run is cancelled."""
        await asyncio.wait([self.stop.signal], timeout=seconds)


def backoff(attempts: int, first: float) -> float:
    """The seconds to wait after so many failed attempts, of a request or a tool. The wait doubles from `first`."""
    seconds: float = min(first * 2 ** min(attempts - 1, 10), _LONGEST_BACKOFF_SECONDS)
    return seconds * random.uniform(0.75, 1)
