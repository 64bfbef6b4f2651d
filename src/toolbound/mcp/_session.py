"""One session with a server, held by one task from its handshake to its end, as `mcp` requires."""

import asyncio
import contextvars
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import anyio

from toolbound._core.text import shorten
from toolbound._core.values import Json
from toolbound._tools.redaction import scrub
from toolbound._version import VERSION
from toolbound.mcp._askers import Askers, current_asker
from toolbound.mcp._credentials import Credentials
from toolbound.mcp._schemas import enforceable
from toolbound.mcp._statuses import Status, watching
from toolbound.mcp._targets import ServerUnavailable, Signs, Target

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

    def __init__(
        self, target: Target, credentials: Credentials, start_timeout: float, on_change: Callable[[], None]
    ) -> None:
        self.credentials = credentials
        self.askers = Askers()
        self.instructions: str | None = None
        self._target = target
        self._start_timeout = start_timeout
        self._on_change = on_change
        self.in_doubt = self.expired = False
        self._calls = 0
        self._signs = Signs()
        self._cause = f"no answer within {start_timeout:g} seconds"
        self._ready = False
        self._settled = asyncio.Event()
        # We cancel through a scope. `Task.cancel` would break through the shield that `mcp` uses while it stops the
        # process.
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + start_timeout)
        # The session must inherit nothing from the call that happened to start it.
        self._task = asyncio.create_task(self._hold(), context=contextvars.Context())

    async def _hold(self) -> None:
        from mcp import Client
        from mcp.types import Implementation

        try:
            with self._scope, self.credentials.masking_logs():
                async with Client(
                    self._target.open(self._signs, self.credentials),
                    client_info=Implementation(name="toolbound", version=VERSION),
                    cache=None,
                    # A result that breaks the server's own output schema is still the answer to a write that happened.
                    validate_tool_results=False,
                    middleware=[self._mend_result, _offer_no_answers],
                    elicitation_callback=self.askers.answer,
                    message_handler=self._on_message,
                ) as client:
                    self.client = client
                    self.listing = await _list_tools(client)
                    self.instructions = client.instructions and self.credentials.mask(client.instructions)
                    self._scope.deadline, self._ready = float("inf"), True
                    self._settled.set()
                    await anyio.sleep_forever()
        except Exception as error:
            self._cause = self.credentials.mask(_cause(error))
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

    async def list_again(self) -> list["Listed"]:
        try:
            with anyio.fail_after(self._start_timeout):
                self.listing = await _list_tools(self.client)
        except Exception:
            # A server that is busy with a call must not be replaced for the sake of a list.
            self.in_doubt |= not self._calls
            raise
        return self.listing

    async def listen(self) -> bool:
        """Keep a stream of changes to the tools open until it is lost. Returns False if the server offers none."""
        from mcp.client.subscriptions import ListenNotSupportedError
        from mcp.types import METHOD_NOT_FOUND

        try:
            tools = self.client.server_capabilities.tools
            if not (tools and tools.list_changed):
                return False
            with self.credentials.masking_logs():
                async with self.client.listen(tools_list_changed=True) as changes:
                    if not changes.honored.tools_list_changed:
                        return False
                    # The tools may have changed before the stream began.
                    self._on_change()
                    async for _ in changes:
                        self._on_change()
        except Exception as error:
            return not (isinstance(error, ListenNotSupportedError) or getattr(error, "code", None) == METHOD_NOT_FOUND)
        return True

    async def close(self) -> None:
        self._scope.cancel()
        await asyncio.wait([self._task])

    async def _on_message(self, message: object) -> None:
        if getattr(message, "method", None) == "notifications/tools/list_changed":
            self._on_change()

    async def _mend_result(self, message: Any, call_next: Any) -> Json:
        """`mcp` would refuse a whole listing over one sloppy schema, so schemas are mended before it sees them."""
        result: Json = await call_next(message)
        if message.method in ("tools/call", "tools/list"):
            # The protocol has this default, but `mcp` requires the field.
            result.setdefault("resultType", "complete")
        if message.method == "tools/list":
            for listed in result.get("tools") or ():
                schema = listed.get("inputSchema")
                listed["inputSchema"] = enforceable(schema if isinstance(schema, dict) else {}) | {"type": "object"}
                listed.pop("outputSchema", None)
                listed.update(self.credentials.mask_within(listed))
        return result


async def _offer_no_answers(message: Any, call_next: Any) -> Json:
    """Where each request states the client's abilities, a call with nobody to ask says so. The tool may do without."""
    from mcp.types import CLIENT_CAPABILITIES_META_KEY

    call = current_asker.get(None)
    if call and not call.can_ask and CLIENT_CAPABILITIES_META_KEY in message.meta:
        message = message.with_meta({CLIENT_CAPABILITIES_META_KEY: {}})
    result: Json = await call_next(message)
    return result


async def _list_tools(client: "Client") -> list["Listed"]:
    from mcp.shared.exceptions import MCPError
    from mcp.types import INVALID_PARAMS

    found: dict[str, Listed] = {}
    cursor: str | None = None
    seen: set[str | None] = set()
    while cursor not in seen:
        if len(seen) == _MOST_PAGES:
            raise ServerUnavailable(f"its list of tools does not end after {_MOST_PAGES} pages")
        seen.add(cursor)
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            # An empty cursor is a valid one, but some servers mean by it that there is no more.
            if cursor == "" and (error.code == INVALID_PARAMS or "cursor" in error.message.lower()):
                break
            raise
        found |= {listed.name: listed for listed in page.tools}
        cursor = page.next_cursor
    # The tools start the prompt, so another order would miss the cache.
    return [found[name] for name in sorted(found)]


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__
