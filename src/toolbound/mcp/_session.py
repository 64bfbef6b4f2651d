"""One session with a server, held by one task from its handshake to its end, as `mcp` requires."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import anyio

from toolbound._core.text import shorten
from toolbound._core.values import Json
from toolbound._tools.redaction import scrub
from toolbound.mcp._schemas import enforceable
from toolbound.mcp._statuses import Status, watching
from toolbound.mcp._targets import CommandTarget, HttpTarget, ServerUnavailable, Signs

if TYPE_CHECKING:
    from mcp import Client
    from mcp.types import Tool as Listed

_MOST_PAGES = 100
_PROBE_SECONDS = 3.0


class Session:
    """One session with a server.

    `in_doubt` means that a call got no answer, so the server must be checked before the next call. `expired` means that
    the server no longer knows the session.
    """

    client: "Client"
    listing: list["Listed"]

    def __init__(self, target: CommandTarget | HttpTarget, start_timeout: float) -> None:
        self._target, self._start_timeout = target, start_timeout
        self.in_doubt = self.expired = False
        self._calls = 0
        self._signs = Signs()
        self._cause = f"no answer within {start_timeout:g} seconds"
        self._ready = False
        self._settled = asyncio.Event()
        # We cancel through a scope. `Task.cancel` would break through the shield that `mcp` uses while it stops the
        # process.
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + start_timeout)
        self._task = asyncio.create_task(self._hold())

    async def _hold(self) -> None:
        from mcp import Client

        try:
            with self._scope:
                # A result that breaks the server's own output schema is still the answer to a write that happened.
                async with Client(
                    self._target.open(self._signs), cache=None, validate_tool_results=False, middleware=[_mend_listing]
                ) as client:
                    self.client, self.listing = client, await _list_tools(client)
                    self._scope.deadline, self._ready = float("inf"), True
                    self._settled.set()
                    await anyio.sleep_forever()
        except Exception as error:
            self._cause = _cause(error)
        finally:
            self._settled.set()

    async def started(self) -> None:
        await self._settled.wait()
        if not self._ready:
            words = f" ({self._signs.last_words})" if self._signs.last_words else ""
            cause = shorten(scrub(" ".join(f"{self._cause.rstrip('.')}{words}".split())), 400)
            raise ServerUnavailable(f"The MCP server `{self._target.label}` is not available: {cause}.")

    @property
    def is_open(self) -> bool:
        is_over = self.expired or self._scope.cancel_called or self.has_ended
        return self._ready and not (is_over or self._signs.has_exited())

    @property
    def has_ended(self) -> bool:
        return self._task.done()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            if self.expired and not self._calls:
                self._scope.cancel()

    async def probe(self) -> Status:
        """How the server answers a harmless request in this session."""
        with watching("tools/list") as status:
            await self.answers()
        return status

    async def answers(self) -> bool:
        """Whether the server still responds. This lists tools, because not every version of the protocol has `ping`."""
        try:
            with anyio.fail_after(_PROBE_SECONDS):
                await self.client.list_tools()
        except Exception:
            return False
        self.in_doubt = False
        return True

    async def close(self) -> None:
        self._scope.cancel()
        await asyncio.wait([self._task])


async def _mend_listing(message: Any, call_next: Any) -> Json:
    """`mcp` would refuse a whole listing over one sloppy schema, so schemas are mended before it sees them."""
    result: Json = await call_next(message)
    if message.method == "tools/list":
        for listed in result.get("tools") or ():
            schema = listed.get("inputSchema")
            listed["inputSchema"] = enforceable(schema if isinstance(schema, dict) else {}) | {"type": "object"}
            listed.pop("outputSchema", None)
    return result


async def _list_tools(client: "Client") -> list["Listed"]:
    found: dict[str, Listed] = {}
    cursor = None
    for _ in range(_MOST_PAGES):
        page = await client.list_tools(cursor=cursor)
        found |= {listed.name: listed for listed in page.tools}
        if not (cursor := page.next_cursor):
            return list(found.values())
    raise ServerUnavailable(f"its list of tools does not end after {_MOST_PAGES} pages")


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__
