"""A connection for each caller and set of headers. They are bounded in number, and closed when idle."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio

from toolbound._core.values import Caller
from toolbound.mcp._connection import CLOSED, Connection
from toolbound.mcp._credentials import Credentials
from toolbound.mcp._sending import NotSent
from toolbound.mcp._targets import Target

_MOST_SESSIONS = 100
_IDLE_SECONDS = 300.0
_QUEUE_SECONDS = 10.0

# Two callers with the same headers are still kept apart, since a server may keep state for a session.
_Key = tuple[tuple[str | None, str] | None, frozenset[tuple[str, str]]]


@dataclass
class _Slot:
    connection: Connection
    users: int = 0
    timer: asyncio.TimerHandle | None = None


class ConnectionPool:
    """`on_change` is called when the server's tools may have changed."""

    def __init__(self, target: Target, start_timeout: float, on_change: Callable[[], None]) -> None:
        self._target = target
        self._start_timeout = start_timeout
        self._on_change = on_change
        # The least recently used comes first.
        self._slots: dict[_Key, _Slot] = {}
        self._kept: _Key | None = None
        self._closing: set[asyncio.Task[None]] = set()
        self._freed = asyncio.Event()
        self._is_closed = False

    @asynccontextmanager
    async def using(
        self, caller: Caller | None, headers: dict[str, str], *, keep: bool = False
    ) -> AsyncIterator[Connection]:
        """With `keep`, the connection stays open until another is kept in its place."""
        key = ((caller.tenant, caller.id) if caller else None, frozenset(headers.items()))
        slot = await self._take(key, headers)
        if keep and key != self._kept:
            slot.users += 1
            if self._kept:
                self._release(self._kept)
            self._kept = key
        try:
            with slot.connection.credentials.masking_logs():
                yield slot.connection
        finally:
            self._release(key)

    async def close(self) -> None:
        self._is_closed = True
        self._freed.set()
        for key in list(self._slots):
            self._drop(key)
        await asyncio.gather(*self._closing)

    async def _take(self, key: _Key, headers: dict[str, str]) -> _Slot:
        with anyio.move_on_after(_QUEUE_SECONDS) as queue:
            while key not in self._slots and len(self._slots) >= _MOST_SESSIONS:
                if idle := next((other for other, slot in self._slots.items() if not slot.users), None):
                    self._drop(idle)
                else:
                    self._freed.clear()
                    await self._freed.wait()
        if queue.cancelled_caught:
            raise NotSent("All sessions with the tool's server are in use, so the call was not sent.")
        if self._is_closed:
            raise NotSent(CLOSED)
        slot = self._slots.pop(key, None)
        slot = slot or _Slot(Connection(self._target, Credentials(headers), self._start_timeout, self._on_change))
        self._slots[key] = slot
        slot.users += 1
        if slot.timer:
            slot.timer.cancel()
        return slot

    def _release(self, key: _Key) -> None:
        if slot := self._slots.get(key):
            slot.users -= 1
            if not slot.users:
                slot.timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._drop, key)
                self._freed.set()

    def _drop(self, key: _Key) -> None:
        slot = self._slots.pop(key)
        if slot.timer:
            slot.timer.cancel()
        closing = asyncio.create_task(slot.connection.close())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)
