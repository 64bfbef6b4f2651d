"""A session with one set of headers, which is replaced when it is lost."""

import asyncio
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from toolbound._core.values import Json
from toolbound.mcp._askers import Asker
from toolbound.mcp._credentials import Credentials
from toolbound.mcp._questions import Form
from toolbound.mcp._sending import NotSent, Report, SendAgain, send
from toolbound.mcp._session import Session
from toolbound.mcp._targets import ServerUnavailable, Target, log

if TYPE_CHECKING:
    from mcp.types import CallToolResult

CLOSED = "The tool's server has been closed, so the call was not sent."


class Connection:
    def __init__(
        self, target: Target, credentials: Credentials, start_timeout: float, on_change: Callable[[], None]
    ) -> None:
        self.credentials = credentials
        self.session: Session | None = None
        self._target = target
        self._start_timeout = start_timeout
        self._on_change = on_change
        self._expired: list[Session] = []
        self._mending: asyncio.Task[Session | ServerUnavailable] | None = None
        self._closed = False

    async def call(self, call: Asker, arguments: Json, form: Form, report: Report) -> "CallToolResult | Form":
        try:
            try:
                return await send(await self.healthy(), call, arguments, form, report)
            except SendAgain:
                return await send(await self.healthy(), call, arguments, form, report)
        except ServerUnavailable as error:
            # The cause may quote the server's own output, which is for the operator.
            log.warning("%s", error)
            status = found[0] if (found := re.search(r" \(HTTP \d{3}\)", str(error))) else ""
            raise NotSent(f"The tool's server is not available{status}, so the call was not sent.") from None

    async def healthy(self) -> Session:
        session = self.session
        if session and session.is_open and not (session.in_doubt or session.askers.has_abandoned):
            return session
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
        if old := self.session:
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
        session = self.session = Session(self._target, self.credentials, self._start_timeout, self._on_change)
        try:
            await session.started()
        except ServerUnavailable as error:
            return error
        if old:
            self._on_change()
        return session

    async def close(self) -> None:
        self._closed = True
        await asyncio.gather(*(session.close() for session in (*self._expired, self.session) if session))
