"""Keeps a session alive on a loop thread of its own, so that callers may be on any thread or loop."""

import asyncio
import re
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from toolbound._core.errors import TransientError
from toolbound._core.values import Json
from toolbound._runtime.portal import loop_thread
from toolbound.mcp._sending import NO_ANSWER, NotSent, Report, SessionLost, send
from toolbound.mcp._session import Session
from toolbound.mcp._targets import CommandTarget, HttpTarget, ServerUnavailable, log

if TYPE_CHECKING:
    from mcp.types import CallToolResult
    from mcp.types import Tool as Listed

T = TypeVar("T")
CLOSED = "The tool's server has been closed, so the call was not sent."


class Connection:
    def __init__(self, target: CommandTarget | HttpTarget, start_timeout: float) -> None:
        self._target, self._start_timeout = target, start_timeout
        self._session: Session | None = None
        self._expired: list[Session] = []
        self._mending: asyncio.Task[Session | ServerUnavailable] | None = None
        self._closed = False
        self._thread = loop_thread()
        self._loop = self._thread.call(_running_loop)

    def list_tools(self) -> list["Listed"]:
        return self._thread.call(self._healthy).listing

    async def call(self, name: str, arguments: Json, report: Report) -> "CallToolResult":
        if self._closed:
            raise NotSent(CLOSED)
        return await self._on_loop(self._call(name, arguments, report))

    def close(self) -> None:
        self._closed = True
        self._thread.leave(self._clean_up, wait=True)

    async def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # The connection's event loop has ended. The caller was not cancelled.
            raise TransientError(NO_ANSWER) from None

    async def _call(self, name: str, arguments: Json, report: Report) -> "CallToolResult":
        try:
            try:
                return await send(await self._healthy(), name, arguments, report)
            except SessionLost:
                return await send(await self._healthy(), name, arguments, report)
        except ServerUnavailable as error:
            # The cause may quote the server's own output, which is for the operator.
            log.warning("%s", error)
            status = found[0] if (found := re.search(r" \(HTTP \d{3}\)", str(error))) else ""
            raise NotSent(f"The tool's server is not available{status}, so the call was not sent.") from None

    async def _healthy(self) -> Session:
        if self._session and self._session.is_open and not self._session.in_doubt:
            return self._session
        # All waiting calls share one reconnect task. It outlives their timeouts, so a slow start is not restarted again
        # and again.
        if self._mending is None or self._mending.done():
            self._mending = asyncio.create_task(self._mend())
        outcome = await asyncio.shield(self._mending)
        if isinstance(outcome, ServerUnavailable):
            raise ServerUnavailable(*outcome.args)
        return outcome

    async def _mend(self) -> Session | ServerUnavailable:
        """Check the session, and reconnect if needed.

        A failure is returned, since nobody may be waiting to catch it.
        """
        if old := self._session:
            if old.is_open and await old.answers():
                return old
            if old.expired:
                # An expired session closes after its last call. Closing it now would leave its open calls without
                # answers.
                self._expired = [session for session in (*self._expired, old) if not session.has_ended]
            else:
                await old.close()
        if self._closed:
            return ServerUnavailable(f"The MCP server `{self._target.label}` was closed.")
        if old:
            log.warning("Reconnecting to the MCP server `%s`.", self._target.label)
        session = self._session = Session(self._target, self._start_timeout)
        try:
            await session.started()
        except ServerUnavailable as error:
            return error
        return session

    async def _clean_up(self) -> None:
        await asyncio.gather(*(session.close() for session in (*self._expired, self._session) if session))


async def _running_loop() -> asyncio.AbstractEventLoop:
    return asyncio.get_running_loop()
