"""Gives up a stream that makes no progress. A socket's timeout cannot, because any ping resets it."""

import asyncio
import time
from collections.abc import Awaitable

from toolbound._model.errors import Disconnected
from toolbound._model.reading import Reader


async def unless_stalled(posting: Awaitable[None], reader: Reader, seconds: float) -> None:
    """Await a request. Raises `Disconnected` if its response has begun, and then makes no progress for `seconds`."""
    limit = asyncio.timeout(None)
    watch = _Watch(reader, seconds, limit)
    try:
        async with limit:
            await posting
    except TimeoutError:
        if not limit.expired():
            raise
        raise Disconnected(f"The stream made no progress for {seconds:g} seconds.", timed_out=True) from None
    finally:
        watch.timer.cancel()


class _Watch:
    """Looks at the reader only when its time could be up, so that an event costs no timer."""

    def __init__(self, reader: Reader, seconds: float, limit: asyncio.Timeout) -> None:
        self._reader = reader
        self._seconds = seconds
        self._limit = limit
        self._loop = asyncio.get_running_loop()
        # The reader may be in a thread, where the loop's own clock can be stale.
        self._offset = self._loop.time() - time.monotonic()
        self.timer = self._loop.call_later(seconds, self._look)

    def _look(self) -> None:
        now = self._loop.time()
        progressed_at = self._reader.progressed_at
        due = self._seconds + (now if progressed_at is None else progressed_at + self._offset)
        if due > now:
            self.timer = self._loop.call_at(due, self._look)
        else:
            self._limit.reschedule(now)
