"""Where a server is, and how its transport is opened and closed."""

import logging
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from toolbound._core.errors import ToolboundError
from toolbound.mcp._credentials import Credentials
from toolbound.mcp._statuses import on_request, on_response
from toolbound.mcp._stderr import StderrMask

if TYPE_CHECKING:
    from httpx2 import Auth
    from mcp.client._transport import TransportStreams

log = logging.getLogger("toolbound.mcp")
# A whole result arrives as one event. `mcp` limits an event to 1 MiB by default, which is less than a screenshot.
_LARGEST_EVENT_BYTES = 128 * 1024 * 1024
# Set only in the task that sends the answer to a question. The session's own token may have expired while it waited.
renewed_headers: ContextVar[dict[str, str]] = ContextVar("toolbound_mcp_renewed_headers")


class ServerUnavailable(ToolboundError):
    """An MCP server could not be started or reached, or did not list its tools."""


@dataclass
class Signs:
    """What a transport knows of its server's health, beyond the protocol."""

    has_exited: Callable[[], bool] = lambda: False
    last_words: str = ""


@dataclass(frozen=True)
class CommandTarget:
    command: str
    args: list[str] = field(repr=False)
    env: dict[str, str] = field(repr=False)
    cwd: str | None
    masked: StderrMask = field(repr=False)

    @property
    def label(self) -> str:
        return self.command

    @asynccontextmanager
    async def open(self, signs: Signs, credentials: Credentials) -> AsyncIterator["TransportStreams"]:
        from mcp.client.stdio import StdioServerParameters, stdio_client

        parameters = StdioServerParameters(command=self.command, args=self.args, env=self.env, cwd=self.cwd)
        source, sink = os.pipe()
        reader = threading.Thread(target=self._relay, args=(source, signs), name="toolbound-mcp-stderr", daemon=True)
        reader.start()
        process = None
        try:
            with os.fdopen(sink, "w") as errors:
                transport = stdio_client(parameters, errors)
                async with transport as streams:
                    if process := _process_of(transport):
                        signs.has_exited = lambda: process.returncode is not None
                    yield streams
        finally:
            # Kill the process group. `mcp` does so only if the server itself lingers, which would leave its children
            # running.
            if process and sys.platform != "win32":
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            reader.join(timeout=0.5)

    def _relay(self, source: int, signs: Signs) -> None:
        with os.fdopen(source, encoding="utf-8", errors="replace") as lines:
            while line := lines.readline(10_000):
                if line := self.masked(line.strip()):
                    log.debug("%s: %s", self.label, line)
                    # Keep the last line with "Error" in it. Node and npm print a stack, a version or a log path after
                    # the error.
                    if "Error" in line or "Error" not in signs.last_words:
                        signs.last_words = line


def _process_of(transport: AbstractAsyncContextManager[Any]) -> Any:
    """The server's process, read from `mcp`'s internals. If this stops working, `mcp` still stops the server itself."""
    frame = getattr(getattr(transport, "gen", None), "ag_frame", None)
    return frame.f_locals.get("process") if frame else None


@dataclass(frozen=True)
class HttpTarget:
    url: str = field(repr=False)
    auth: "Auth | None" = field(repr=False)

    @property
    def label(self) -> str:
        """The host alone, since any other part of a URL may hold a key."""
        return urlsplit(self.url).netloc.rpartition("@")[2]

    @asynccontextmanager
    async def open(self, signs: Signs, credentials: Credentials) -> AsyncIterator["TransportStreams"]:
        import httpx2
        from mcp.client.streamable_http import streamable_http_client

        async def renew(request: httpx2.Request) -> None:
            if not self.auth:
                request.headers.update(renewed_headers.get({}))
            elif token := request.headers.get("authorization"):
                credentials.learn({"authorization": token})

        async def note(response: httpx2.Response) -> None:
            # `mcp` reports a 401 and a 500 in the same words.
            if response.request.method == "POST":
                signs.last_words = f"HTTP {response.status_code}" if response.is_error else ""

        # Reading has no timeout here, because each tool has its own.
        timeout = httpx2.Timeout(None, connect=10)
        hooks: dict[str, list[Callable[..., Any]]] = {"request": [renew, on_request], "response": [note, on_response]}
        async with (
            httpx2.AsyncClient(headers=credentials.headers, auth=self.auth, timeout=timeout, event_hooks=hooks) as http,
            streamable_http_client(
                self.url, http_client=http, max_sse_event_size=_LARGEST_EVENT_BYTES, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams


Target = CommandTarget | HttpTarget


def is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and bool(parts.hostname)
