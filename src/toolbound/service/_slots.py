"""Keeps the runs that are going on within `max_runs`."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager


class RunSlots:
    """Admits new runs while the load is below the limit.

    The dispatcher's `load` counts a run only once it is stored, so a burst of requests could all get in. We therefore
    also count the requests that are being admitted. Some of those may already be in the load, or may still fail. So a
    request that only they would keep out is not refused: it waits for them, and checks again.
    """

    def __init__(self, load: Callable[[], Awaitable[int]], most: int) -> None:
        self._load, self.most = load, most
        self._entered = self._through = 0
        self._one_is_through = asyncio.Event()

    @asynccontextmanager
    async def reserve(self) -> AsyncIterator[bool]:
        """Yield whether there is a place, and hold it for the block.

        The run must reach the dispatcher inside the block.
        """
        if not await self._has_room():
            yield False
            return
        self._entered += 1
        try:
            yield True
        finally:
            self._through += 1
            waited_for, self._one_is_through = self._one_is_through, asyncio.Event()
            waited_for.set()

    async def _has_room(self) -> bool:
        while True:
            # A request that gets through while the load is being read may be missing from it.
            through = self._through
            if (load := await self._load()) >= self.most:
                return False
            if load + self._entered - through < self.most:
                return True
            if self._through == through:
                await self._one_is_through.wait()
