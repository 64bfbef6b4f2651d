"""A server as its user sees it: settings, a lifetime, and tools."""

import asyncio
import atexit
import inspect
import os
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

from toolbound._core.errors import DefinitionError
from toolbound._core.text import printable, shorten
from toolbound._core.values import Json, names, require_number
from toolbound._threads import Threads
from toolbound._tools.context import Context, answer_to_question, can_ask, prepared
from toolbound._tools.foreign_schemas import legal_names
from toolbound._tools.headers import Headers, preparing, sendable
from toolbound._tools.spec import ToolOptions
from toolbound._tools.tool import Tool
from toolbound.mcp._connection import CLOSED
from toolbound.mcp._content import Content
from toolbound.mcp._exchange import CallRequest
from toolbound.mcp._link import ServerLink
from toolbound.mcp._sending import NotSent
from toolbound.mcp._stderr import StderrMask
from toolbound.mcp._targets import CommandTarget, HttpTarget, Target, is_http, log
from toolbound.mcp._tool import ServerSpec, hinted_effect, is_for_model

if TYPE_CHECKING:
    from httpx2 import Auth
    from mcp.types import Tool as Listed


class MCPServer:
    """A connection to an MCP server, whose tools you can give to an agent. It needs the `mcp` extra.

    Enter it with `with` or `async with`, or call `open`. Its `tools` then work in any agent, thread or event loop.

    Each caller, tenant and set of headers has its own session, so a header that changes on every call costs a handshake
    each time. A process keeps up to 100 sessions, and closes one after five idle minutes. Past 50 questions that hold a
    call open, the caller with the most loses their oldest. One event of a streamed answer may have 128 MiB.

    A `pattern` that cannot be compiled, an invalid keyword and a `$ref` to outside the schema are left to the server to
    enforce. A server that leaves a call unanswered has three seconds to show that it is alive, or is replaced.

    Args:
        command: The program to start, for a stdio server. Give either `command` or `url`.
        args: The program's arguments.
        env: The program's environment variables. It inherits only a few others, such as `PATH` and `HOME`.
        cwd: The program's working directory.
        url: The address of a streamable HTTP server.
        headers: The HTTP headers to send to `url`, or a function of `(ctx)`, sync or async, that returns those of a
            call's caller. Each caller then has a session of their own. To list the tools, the function gets a `Context`
            whose `caller` is `None`.
        auth: An `httpx2.Auth` that signs in for all callers alike, such as one from `mcp.client.oauth`. Unlike
            `headers`, it can renew a token that the server has just refused.
        allow: The tools to take, by the server's names for them. `None` takes all that are meant for a model.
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
        headers: Headers | None = None,
        auth: "Auth | None" = None,
        allow: Iterable[str] | None = None,
        options: Mapping[str, ToolOptions] | None = None,
        prefix: str = "",
        trust_hints: bool = False,
        start_timeout: float = 30,
    ) -> None:
        if find_spec("mcp") is None:
            raise DefinitionError('MCP needs an extra. In your clone of toolbound, run: pip install ".[mcp]"')
        self._target: Target
        if url and not command:
            if args or env or cwd:
                raise DefinitionError("`args`, `env` and `cwd` go with `command`, not with `url`.")
            if not is_http(url):
                raise DefinitionError("`url` must start with http:// or https:// and name a host.")
            if callable(headers) and "@" in urlsplit(url).netloc:
                raise DefinitionError("The user in `url` would replace each caller's token. Take it out of `url`.")
            self._target = HttpTarget(url, _usable(auth, headers))
        elif command and not url:
            if headers or auth or "://" in os.fspath(command):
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
        self._headers = {} if callable(headers) else sendable(headers or {})
        self._prepare = preparing(headers) if callable(headers) else None
        # The loop of `async with`, to which an async `headers` may be tied.
        self._home: asyncio.AbstractEventLoop | None = None
        self._taken: Collection[str] = ()
        self._tools: dict[str, tuple[Listed, Tool]] = {}
        self._instructions: str | None = None
        self._is_open = False
        self._lock = threading.Lock()
        # Each process has its own link. Threads do not survive a fork, and a child must not use its parent's
        # pipes.
        self._by_process: dict[int, ServerLink] = {}

    @property
    def tools(self) -> list[Tool]:
        """The server's tools as they are now, sorted by its names for them. An agent keeps those that it was given."""
        self._require_open()
        return [tool for _, tool in self._tools.values()]

    @property
    def instructions(self) -> str | None:
        """The server's advice on using its tools, if it sent any. The model sees it only if you put it in `system`."""
        self._require_open()
        return self._instructions

    def open(self) -> Self:
        """Connect and list the tools. Raises `ServerUnavailable` if the server does not answer."""
        return self._open(self._begin())

    def close(self) -> None:
        """End the sessions and the server's processes. This also happens when the interpreter exits.

        If a signal kills your process instead, the server only sees its input close.
        """
        with self._lock:
            self._is_open = False
            link = self._by_process.get(os.getpid())
        if link:
            link.close()
        self._by_process.pop(os.getpid(), None)
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        link = self._begin()
        self._home = asyncio.get_running_loop()
        try:
            return await Threads().run(self._open, link)
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *exception: object) -> None:
        await Threads().run(self.close)

    def __repr__(self) -> str:
        return f"<MCPServer {self._target.label}>"

    def _require_open(self) -> None:
        if not self._is_open:
            raise DefinitionError("The MCP server is not open. Use it in `with` or `async with`, or call `open`.")

    def _begin(self) -> ServerLink:
        if self._is_open:
            raise DefinitionError("The MCP server is open already.")
        self._is_open = True
        self._home = None
        atexit.register(self.close)
        return self._link()

    def _open(self, link: ServerLink) -> Self:
        try:
            listing, instructions = link.list_tools()
            self._require_named(listing)
            self._adopt(listing, instructions, is_first=True)
            link.watch()
        except BaseException:
            self.close()
            raise
        return self

    def _link(self) -> ServerLink:
        with self._lock:
            if not self._is_open:
                raise NotSent(CLOSED)
            if (pid := os.getpid()) not in self._by_process:
                self._by_process[pid] = ServerLink(
                    self._target, self._start_timeout, self._listing_headers, self._adopt
                )
            return self._by_process[pid]

    async def _listing_headers(self) -> dict[str, str]:
        is_at_home = self._prepare and self._home and self._home.is_running()
        loop = self._home if self._home and is_at_home else asyncio.get_running_loop()
        try:
            getting = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._headers_for(Context()), loop))
            return await asyncio.wait_for(getting, self._start_timeout)
        except Exception as error:
            raise DefinitionError(
                f"`headers` failed with {type(error).__name__} when `ctx.caller` was None. It is called that way to "
                "list the tools, and should then return your application's own headers, or {}."
            ) from error

    async def _headers_for(self, context: Context) -> dict[str, str]:
        if not self._prepare:
            return self._headers
        # A run has made them already, before it recorded the call's start.
        if (headers := prepared(context)) is None:
            headers = await asyncio.to_thread(self._prepare, context)
        return dict(await headers if inspect.isawaitable(headers) else headers)

    async def _send(self, name: str, arguments: Json, context: Context) -> Content:
        if isinstance(self._target, CommandTarget):
            self._target.masked.learn(arguments, names(self._options_of(name).get("sensitive")))
        request = CallRequest(
            name=name,
            arguments=arguments,
            caller=context.caller,
            shares_session=not self._prepare,
            headers=await self._headers_for(context),
            report=context.progress,
            can_ask=can_ask(context),
            answer=answer_to_question(context),
        )
        return await self._link().call(request)

    def _options_of(self, name: str) -> dict[str, Any]:
        return {**self._options.get("*", {}), **self._options.get(name, {})}

    def _require_named(self, listing: list["Listed"]) -> None:
        offered = [listed.name for listed in listing]
        for setting, named in (("allow", self._allow or frozenset()), ("options", self._options.keys() - {"*"})):
            if missing := set(named).difference(offered):
                has = shorten(", ".join(offered), 1000) or "none"
                raise DefinitionError(f"`{setting}` names `{min(missing)}`, which the MCP server lacks. It has: {has}.")

    def _adopt(self, listing: list["Listed"], instructions: str | None, *, is_first: bool = False) -> None:
        allow = self._allow
        chosen = [listed for listed in listing if (is_for_model(listed) if allow is None else listed.name in allow)]
        legal = legal_names([self._prefix + listed.name for listed in chosen], most=128, taken=self._taken)
        tools = {}
        for listed in chosen:
            name = legal[self._prefix + listed.name]
            before = self._tools.get(name)
            try:
                tools[name] = before if before and before[0] == listed else (listed, self._tool(listed, name))
            except DefinitionError as error:
                if is_first:
                    raise
                log.warning("A tool of the MCP server `%s` is left out. %s", self._target.label, printable(str(error)))
        self._tools = tools
        self._instructions = instructions

    def _tool(self, listed: "Listed", name: str) -> Tool:
        options: dict[str, Any] = {"effect": hinted_effect(listed) if self._trust_hints else "write"}
        spec = ServerSpec(listed, name, self._send, options | self._options_of(listed.name))
        spec.prepare = self._prepare
        return Tool(spec)


class ConfiguredServer(MCPServer):
    """One of a file's servers, whose tools all go to one agent."""

    def open_beside(self, others: Iterable[Tool]) -> Self:
        """Like `open`, but no tool gets a name that one of `others` has."""
        self._taken = {tool.name for tool in others}
        return self.open()


def _usable(auth: "Auth | None", headers: Headers | None) -> "Auth | None":
    from httpx2 import Auth

    if not isinstance(auth, Auth | None):
        raise DefinitionError("`auth` must be an `httpx2.Auth`. For a token, or for each caller's own, use `headers`.")
    if auth and callable(headers):
        raise DefinitionError("`auth` would replace each caller's token. Give either it or a function as `headers`.")
    return auth
