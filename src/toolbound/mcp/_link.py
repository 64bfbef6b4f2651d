"""Keeps a server's sessions on a loop thread of its own, so that callers may be on any thread or loop."""

import asyncio
from typing import TYPE_CHECKING

from toolbound._core.errors import TransientError
from toolbound._runtime.portal import loop_thread
from toolbound.mcp._connection import CLOSED
from toolbound.mcp._content import Content
from toolbound.mcp._exchange import CallExchanges, CallRequest
from toolbound.mcp._pool import ConnectionPool
from toolbound.mcp._sending import NO_ANSWER, NotSent
from toolbound.mcp._targets import Target
from toolbound.mcp._watcher import GetHeaders, ListWatcher, OnListing

if TYPE_CHECKING:
    from mcp.types import Tool as Listed


class ServerLink:
    """All that one process holds of a server."""

    def __init__(self, target: Target, start_timeout: float, headers: GetHeaders, on_listing: OnListing) -> None:
        changed = asyncio.Event()
        self._pool = ConnectionPool(target, start_timeout, changed.set)
        self._watcher = ListWatcher(self._pool, changed, headers, on_listing)
        self._exchanges = CallExchanges(self._pool)
        self._closed = False
        self._thread = loop_thread()
        self._loop = self._thread.call(_running_loop)

    def list_tools(self) -> tuple[list["Listed"], str | None]:
        return self._thread.call(self._watcher.list_tools)

    def watch(self) -> None:
        self._thread.call(self._watch)

    async def call(self, request: CallRequest) -> Content:
        if self._closed:
            raise NotSent(CLOSED)
        try:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._call(request), self._loop))
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # The link's event loop has ended. The caller was not cancelled.
            raise TransientError(NO_ANSWER) from None

    def close(self) -> None:
        self._closed = True
        self._thread.leave(self._clean_up, wait=True)

    async def _watch(self) -> None:
        if not self._closed:
            self._watcher.start()

    async def _call(self, request: CallRequest) -> Content:
        await self._watch()
        return await self._exchanges.call(request)

    async def _clean_up(self) -> None:
        self._watcher.stop()
        self._exchanges.close()
        await self._pool.close()


async def _running_loop() -> asyncio.AbstractEventLoop:
    return asyncio.get_running_loop()
