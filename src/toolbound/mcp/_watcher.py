"""Lists a server's tools, and again whenever they may have changed."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from toolbound._core.errors import ToolboundError
from toolbound.mcp._connection import Connection
from toolbound.mcp._pool import ConnectionPool
from toolbound.mcp._targets import log

if TYPE_CHECKING:
    from mcp.types import Tool as Listed

GetHeaders = Callable[[], Awaitable[dict[str, str]]]
# Takes the tools and the server's instructions.
OnListing = Callable[[list["Listed"], str | None], None]

_SHORTEST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 300.0


class ListWatcher:
    """The list is always that of the session without a caller, since every caller's model gets to see it."""

    def __init__(
        self, pool: ConnectionPool, changed: asyncio.Event, headers: GetHeaders, on_listing: OnListing
    ) -> None:
        self._pool = pool
        self._changed = changed
        self._headers = headers
        self._on_listing = on_listing
        self._connection: Connection | None = None
        self._listed = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    async def list_tools(self) -> tuple[list["Listed"], str | None]:
        async with self._pool.using(None, await self._headers(), keep=True) as connection:
            session = await connection.healthy()
            listing = session.listing if self._connection is None else await session.list_again()
        self._connection = connection
        self._listed.set()
        return listing, session.instructions

    def start(self) -> None:
        if not self._tasks:
            self._tasks = [asyncio.create_task(self._follow()), asyncio.create_task(self._subscribe())]
            # A forked process has its parent's list, and no session yet.
            if self._connection is None:
                self._changed.set()

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _follow(self) -> None:
        pause = _SHORTEST_PAUSE_SECONDS
        while await self._changed.wait():
            self._changed.clear()
            try:
                await asyncio.to_thread(self._on_listing, *await self.list_tools())
                pause = _SHORTEST_PAUSE_SECONDS
            except Exception as error:
                cause = error if isinstance(error, ToolboundError) else type(error).__name__
                log.warning("An MCP server's tools could not be listed again, so the last list stands: %s", cause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                self._changed.set()
            await asyncio.sleep(pause)

    async def _subscribe(self) -> None:
        """A server without sessions tells of changes only on a stream that the client keeps open."""
        pause = _SHORTEST_PAUSE_SECONDS
        while await self._listed.wait():
            self._listed.clear()
            began = time.monotonic()
            if self._connection and self._connection.session and await self._connection.session.listen():
                has_lasted = time.monotonic() - began > pause + 10
                pause = _SHORTEST_PAUSE_SECONDS if has_lasted else min(2 * pause, _LONGEST_PAUSE_SECONDS)
                await asyncio.sleep(pause)
                # Listing mends the session and renews its headers, and the next stream is opened after that.
                self._listed.clear()
                self._changed.set()
