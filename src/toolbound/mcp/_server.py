"""A server as its user sees it: settings, a lifetime, and tools."""

import atexit
import os
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

from toolbound._core.errors import DefinitionError
from toolbound._core.text import shorten
from toolbound._core.values import Json, names, require_number
from toolbound._threads import Threads
from toolbound._tools.spec import ToolOptions
from toolbound._tools.tool import Tool
from toolbound.mcp._connection import CLOSED, Connection
from toolbound.mcp._schemas import legal_names
from toolbound.mcp._sending import NotSent, Report
from toolbound.mcp._stderr import StderrMask
from toolbound.mcp._targets import CommandTarget, HttpTarget
from toolbound.mcp._tool import ServerSpec, hinted_effect

if TYPE_CHECKING:
    from mcp.types import CallToolResult
    from mcp.types import Tool as Listed


class MCPServer:
    """A connection to an MCP server, whose tools you can give to an agent. It needs the `mcp` extra.

    Enter it with `with` or `async with`, or call `open`. Its `tools` then work in any agent, thread or event loop.

    Args:
        command: The program to start, for a stdio server. Give either `command` or `url`.
        args: The program's arguments.
        env: The program's environment variables. It inherits only a few others, such as `PATH` and `HOME`.
        cwd: The program's working directory.
        url: The address of a streamable HTTP server.
        headers: The HTTP headers to send to `url`.
        allow: The tools to take, by the server's names for them. `None` takes all.
        options: Options of `tool`, keyed by the server's name for the tool. Those under `"*"` apply to every tool, as
            in `{"*": {"untrusted": True}}`.
        prefix: Text to put before each tool name that the model sees.
        trust_hints: Whether to take each tool's effect from the server: `readOnlyHint` makes a read, and
            `idempotentHint` an idempotent write. Otherwise every tool is a write. `options` take priority.
        start_timeout: The seconds allowed for starting the server and listing its tools, in up to 100 pages.
    """

    def __init__(
        self,
        command: str | os.PathLike[str] | None = None,
        args: Sequence[str | os.PathLike[str]] = (),
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        allow: Iterable[str] | None = None,
        options: Mapping[str, ToolOptions] | None = None,
        prefix: str = "",
        trust_hints: bool = False,
        start_timeout: float = 30,
    ) -> None:
        if find_spec("mcp") is None:
            raise DefinitionError('MCP needs an extra. In your clone of toolbound, run: pip install ".[mcp]"')
        self._target: CommandTarget | HttpTarget
        if url and not command:
            if args or env or cwd:
                raise DefinitionError("`args`, `env` and `cwd` go with `command`, not with `url`.")
            if not _is_http(url):
                raise DefinitionError("`url` must start with http:// or https:// and name a host.")
            self._target = HttpTarget(url, _sendable(headers or {}))
        elif command and not url:
            if headers or "://" in os.fspath(command):
                raise DefinitionError("For an HTTP server, give `url` and no `command`.")
            if isinstance(args, str):
                raise DefinitionError("`args` must be a list, with one item for each argument.")
            if not all(isinstance(value, str | os.PathLike) for value in (*args, *(env or {}).values())):
                raise DefinitionError("Each of `args`, and each value of `env`, must be text.")
            folder = os.fspath(cwd) if cwd else None
            words, variables = [os.fspath(arg) for arg in args], dict(env or {})
            self._target = CommandTarget(os.fspath(command), words, variables, folder, StderrMask(words, variables))
        else:
            raise DefinitionError("An MCP server needs either `command` or `url`.")
        require_number("start_timeout", start_timeout, whole=False)
        self._options = dict(options or {})
        if not all(isinstance(own, Mapping) for own in self._options.values()):
            raise DefinitionError('`options` must be keyed by tool name, as in {"search": {"effect": "read"}}.')
        self._allow = None if allow is None else names(allow)
        self._prefix, self._trust_hints, self._start_timeout = prefix, trust_hints, start_timeout
        self._tools: list[Tool] = []
        self._is_open = False
        self._lock = threading.Lock()
        # Each process has its own connection. Threads do not survive a fork, and a child must not use its parent's
        # pipes.
        self._by_process: dict[int, Connection] = {}

    @property
    def tools(self) -> list[Tool]:
        """The tools as they were listed when the server was opened."""
        if not self._is_open:
            raise DefinitionError("The MCP server is not open. Use it in `with` or `async with`, or call `open`.")
        return list(self._tools)

    def open(self) -> Self:
        """Connect and list the tools. Raises `ServerUnavailable` if the server does not answer."""
        return self._open(self._begin())

    def close(self) -> None:
        """End the session and the server's processes. This also happens when the interpreter exits."""
        with self._lock:
            self._is_open = False
            connection = self._by_process.get(os.getpid())
        if connection:
            connection.close()
        self._by_process.pop(os.getpid(), None)
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        connection = self._begin()
        try:
            return await Threads().run(self._open, connection)
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *exception: object) -> None:
        await Threads().run(self.close)

    def __repr__(self) -> str:
        return f"<MCPServer {self._target.label}>"

    def _begin(self) -> Connection:
        if self._is_open:
            raise DefinitionError("The MCP server is open already.")
        self._is_open = True
        atexit.register(self.close)
        return self._connection()

    def _open(self, connection: Connection, taken: Collection[str] = ()) -> Self:
        try:
            self._tools = self._adapt(connection.list_tools(), taken)
        except BaseException:
            self.close()
            raise
        return self

    def _connection(self) -> Connection:
        with self._lock:
            if not self._is_open:
                raise NotSent(CLOSED)
            if (pid := os.getpid()) not in self._by_process:
                self._by_process[pid] = Connection(self._target, self._start_timeout)
            return self._by_process[pid]

    async def _send(self, name: str, arguments: Json, report: Report) -> "CallToolResult":
        if isinstance(self._target, CommandTarget):
            self._target.masked.learn(arguments, names(self._options_of(name).get("sensitive")))
        return await self._connection().call(name, arguments, report)

    def _options_of(self, name: str) -> dict[str, Any]:
        return {**self._options.get("*", {}), **self._options.get(name, {})}

    def _adapt(self, listing: list["Listed"], taken: Collection[str]) -> list[Tool]:
        offered = [listed.name for listed in listing]
        for setting, named in (("allow", self._allow or frozenset()), ("options", self._options.keys() - {"*"})):
            if missing := set(named).difference(offered):
                has = shorten(", ".join(offered), 1000) or "none"
                raise DefinitionError(f"`{setting}` names `{min(missing)}`, which the MCP server lacks. It has: {has}.")
        chosen = [listed for listed in listing if self._allow is None or listed.name in self._allow]
        legal = legal_names([self._prefix + listed.name for listed in chosen], most=128, taken=taken)
        tools: list[Tool] = []
        for listed in chosen:
            options: dict[str, Any] = {"effect": hinted_effect(listed) if self._trust_hints else "write"}
            options |= self._options_of(listed.name)
            tools.append(Tool(ServerSpec(listed, legal[self._prefix + listed.name], self._send, options)))
        return tools


class ConfiguredServer(MCPServer):
    """One of a file's servers, whose tools all go to one agent."""

    def open_beside(self, others: Iterable[Tool]) -> Self:
        """Like `open`, but no tool gets a name that one of `others` has."""
        return self._open(self._begin(), taken={tool.name for tool in others})


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and bool(parts.hostname)


def _sendable(headers: Mapping[str, str]) -> dict[str, str]:
    """Validate the headers here, because the HTTP library's error would quote the value, which is usually a key."""
    for name, value in headers.items():
        if not (isinstance(value, str) and value.isascii() and value.strip().isprintable()):
            raise DefinitionError(f"The header `{name}` must be one line of ASCII text.")
    return {name: value.strip() for name, value in headers.items()}
