"""Keeps one caller's large or many requests from holding up those of the others."""

import asyncio
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakValueDictionary

from toolbound._core.values import Identity
from toolbound._threads import Threads
from toolbound.service._access import Access

T = TypeVar("T")
_WIDTH = 2


class CallerThrottle:
    """Limits how many of one caller's requests read the journal and mask at once. Each caller has its own lane."""

    def __init__(self) -> None:
        self._throttle: WeakValueDictionary[Identity, asyncio.Semaphore] = WeakValueDictionary()
        self._threads = Threads()

    def of(self, access: Access) -> asyncio.Semaphore:
        """The caller's lane. Do not enter it while already inside it, because that can deadlock."""
        return self._throttle.setdefault(access.identity, asyncio.Semaphore(_WIDTH))

    async def compute_for(self, access: Access, function: Callable[[], T]) -> T:
        """Enter the caller's lane, and run a function there."""
        async with self.of(access):
            return await self.compute(function)

    async def compute(self, function: Callable[[], T]) -> T:
        """Run a function in a thread, from within a lane. We avoid the event loop's small pool, which runs need."""
        return await self._threads.run(function)
