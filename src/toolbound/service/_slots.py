"""Keeps the runs that are going on within `max_runs`."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from toolbound._core.values import Identity
from toolbound._runtime import SharedPlaces


class RunSlots:
    """Admits a new run while its caller has room.

    The dispatcher's `places` count a run only once it is stored, so a burst of requests could all get in. We therefore
    also count the requests that are being admitted, as if they were the caller's own. Some of those are another's, may
    already have a place, or may still fail. So a request that only they would keep out is not refused: it waits for
    them, and checks again.
    """

    def __init__(self, places: Callable[[], Awaitable[SharedPlaces]]) -> None:
        self._places = places
        self._entered = self._through = 0
        self._one_is_through = asyncio.Event()

    @asynccontextmanager
    async def reserve(self, caller: Identity) -> AsyncIterator[bool]:
        """Yield whether there is a place, and hold it for the block.

        The run must reach the dispatcher inside the block.
        """
        if not await self._has_room(caller):
            yield False
            return
        self._entered += 1
        try:
            yield True
        finally:
            self._through += 1
            waited_for, self._one_is_through = self._one_is_through, asyncio.Event()
            waited_for.set()

    async def _has_room(self, caller: Identity) -> bool:
        while True:
            # A request that gets through while the places are being read may be missing from them.
            through = self._through
            places = await self._places()
            if not places.has_room(caller):
                return False
            if places.has_room(caller, after=self._entered - through):
                return True
            if self._through == through:
                await self._one_is_through.wait()
