"""An agent's settings, checked when it is built so that a mistake does not wait for the first request."""

import copy
import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from toolbound._core.blocks import connector_tool
from toolbound._core.entries import ToolFacts
from toolbound._core.errors import DefinitionError
from toolbound._core.state import State
from toolbound._core.text import printable
from toolbound._core.values import Call, Content, Failure, Json, Limits, require_number
from toolbound._journal.store import Store
from toolbound._model.cures import allowed_max_tokens
from toolbound._model.fallback import known_to_reject, params_without, rejected_by
from toolbound._pricing.prices import Prices, require_prices
from toolbound._tools.context import Context
from toolbound._tools.output import Output
from toolbound._tools.toolbox import Toolbox
from toolbound.history._rules.check import scan
from toolbound.history._values import plain

_Answer = bool | Json | Literal["remember"]
Approver = Callable[[Context, Call], _Answer | Awaitable[_Answer]]
ToolChoice = str | Mapping[str, Any] | None
SystemFunction = Callable[[Context], Any]
CheckFunction = Callable[[Context, Any], Any]
ScreenFunction = Callable[[Context, str], str | Awaitable[str]]
ContextFunction = Callable[[Context], str | Awaitable[str | None] | None]
Notify = Callable[[Json], object]
System = str | Iterable[Any] | SystemFunction | None

# How long `check`, `screen`, `context` and `notify` may take, and the names that `check` knows.
HOOK_SECONDS = 30
_CHECKS = ("calls", "pairing", "writes", "figures", "grounding", "claims", "freshness")

_NOT_PARAMS = {
    **dict.fromkeys(("model", "max_tokens", "system", "tools", "tool_choice", "thinking"), "pass it to the agent"),
    "messages": "use history=",
    "stream": "use agent.stream",
    "thread": "the loop keeps the history itself",
    "timeout": "set it on the client",
    "extra_headers": "set default_headers on the client",
    "extra_query": "set default_query on the client",
    "extra_body": "put its fields into params",
}
# The SDK's `create` takes these beside the body's fields, and sends them as headers.
_HEADER_PARAMS = {"workspace_id": "anthropic-workspace-id", "user_profile_id": "anthropic-user-profile-id"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str
    toolbox: Toolbox
    client: Any
    system: Content | SystemFunction | None
    max_tokens: int
    tool_choice: ToolChoice
    thinking: Json | None
    output: Output | None
    cache: bool
    compaction: Literal["summarize", "trim"] | None
    params: Json
    limits: Limits
    prices: Prices
    read_only: bool
    on_tool_error: Literal["report", "stop"]
    approver: Approver | None
    on_event: Callable[[Context, Any], Any] | None
    journal: Store | None
    fallback: tuple[str, ...] = ()
    thread_cleanup: Callable[[], object] | None = None
    name: str | None = None
    version: str | None = None
    checks: tuple[str | CheckFunction, ...] = ()
    screens: tuple[ScreenFunction, ...] = ()
    context: ContextFunction | None = None
    notify: Notify | None = None
    console_url: str | None = None
    host: str | None = None

    def __post_init__(self) -> None:
        for model in (self.model, *self.fallback):
            if not isinstance(model, str) or not model.strip():
                raise DefinitionError(f'model must be a name such as "claude-opus-5-5", not {model!r}.')
        require_name("name", self.name)
        require_name("version", self.version)
        require_number("max_tokens", self.max_tokens)
        require_type("limits", self.limits, Limits)
        self.require_prices(self.limits)
        if self.on_tool_error not in ("report", "stop"):
            raise DefinitionError(f'on_tool_error must be "report" or "stop", not {self.on_tool_error!r}.')
        if self.compaction not in ("summarize", "trim", None):
            raise DefinitionError(f'compaction must be "summarize", "trim" or None, not {self.compaction!r}.')
        if not (self.approver is None or callable(self.approver)):
            raise DefinitionError("approver must be a function of (ctx, call).")
        if not (self.on_event is None or callable(self.on_event)):
            raise DefinitionError("on_event must be a function of (ctx, event).")
        for check in (each for each in self.checks if not callable(each) and each not in _CHECKS):
            raise DefinitionError(f"check takes functions of (ctx, run) and {', '.join(_CHECKS)}, not {check!r}.")
        if not all(map(callable, self.screens)):
            raise DefinitionError("screen must be a function of (ctx, text).")
        if not (self.context is None or callable(self.context)):
            raise DefinitionError("context must be a function of (ctx).")
        if not (self.notify is None or callable(self.notify)):
            raise DefinitionError(
                "notify must be a function of (notice), such as toolbound.notify.Webhook(url, secret)."
            )
        if self.notify is not None and self.journal is None:
            raise DefinitionError(
                'notify needs a journal, which keeps each notice until it is delivered. Pass journal="runs.db".'
            )
        if not (self.console_url is None or re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", str(self.console_url))):
            raise DefinitionError('console_url must be an address such as "https://agent.example.com/".')
        cleanup = self.thread_cleanup
        if not (cleanup is None or callable(cleanup)) or inspect.iscoroutinefunction(cleanup):
            raise DefinitionError("thread_cleanup must be a sync function that takes no arguments.")
        for field in self.params.keys() & _NOT_PARAMS:
            raise DefinitionError(f"params cannot hold `{field}`: {_NOT_PARAMS[field]}.")
        for field in _HEADER_PARAMS:
            if not ((value := self._header(field)).isascii() and value.isprintable()):
                raise DefinitionError(f"`{field}` is sent as a header, so it must be one line of ASCII, not {value!r}.")
        if self.output and "format" in (self.params.get("output_config") or {}):
            raise DefinitionError("Pass output= or a format in params, not both.")
        self._require_search()
        self.check(self.system, choice := self.choice(self.tool_choice))
        for model in self.fallback:
            try:
                self.falling_back_to(model).check(self.system, choice)
            except DefinitionError as error:
                raise DefinitionError(f"The fallback {model} cannot be used with these settings. {error}") from None

    def _require_search(self) -> None:
        definitions = self.toolbox.definitions
        name = next((each.get("name") for each in definitions if each.get("defer_loading")), None)
        # With these betas, a message may add a deferred tool.
        if (
            name
            and not self.toolbox.can_find
            and not any(re.search("inline-tools|tool-changes", b) for b in self.betas)
        ):
            raise DefinitionError(
                f"Tool `{name}` has defer_loading=True, and the model has nothing to find it by. Pass search=True, or "
                "add the API's tool search. If a tool with `search` in its name finds tools, pass search=False."
            )

    def require_prices(self, limits: Limits) -> None:
        """Raise if there is a cost limit and a model that the run may use has no price."""
        require_prices(self.prices, limits, [self.model, *self.fallback])
        for inner in self.sub_agents if limits.cost is not None else ():
            inner.with_changes(prices=inner.prices.ahead_of(self.prices)).require_prices(limits)

    def owns(self, run: State) -> bool:
        """Whether a service or a worker of this agent may take up a run. Several agents may share a journal."""
        if run.started.agent:
            return run.started.agent == self.name
        theirs, ours = run.settings.policy.tools.keys(), self.facts.keys()
        # An agent that has just been given a name still has the runs that it started with the very same tools.
        return theirs == ours or (not self.name and not theirs.isdisjoint(ours))

    @property
    def has_screen(self) -> bool:
        return bool(self.screens) or any(inner.has_screen for inner in self.sub_agents)

    def screens_for(self, run: State, call_id: str) -> tuple[ScreenFunction, ...]:
        """The screens for the result of a call, which may be a sub-agent's."""
        agent, screens = self, self.screens
        for _, outer in reversed(run.owner_of(call_id).callers):
            agent = getattr(agent.toolbox.tools.get(outer.name), "agent", agent.with_changes(screens=()))
            screens = agent.screens + screens
        return screens

    @property
    def sub_agents(self) -> list["Settings"]:
        agents = (getattr(tool, "agent", None) for tool in self.toolbox.tools.values())
        return [agent for agent in agents if isinstance(agent, Settings)]

    @property
    def thread_cleanups(self) -> list[Callable[[], object]]:
        """Sub-agents work in the threads of the agent that calls them, so their cleanups are included."""
        found = [self.thread_cleanup, *(each for inner in self.sub_agents for each in inner.thread_cleanups)]
        return [each for index, each in enumerate(found) if each is not None and each not in found[:index]]

    def with_changes(self, **changes: Any) -> Self:
        """Like `dataclasses.replace`, but skips the checks, which are slow when there are many tools."""
        if not changes:
            return self
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def falling_back_to(self, model: str) -> Self:
        return self.with_changes(model=model).without(known_to_reject(model, self.fixed))

    def cured_of(self, failure: Failure) -> Self | None:
        """These settings without the feature that `failure` says the model lacks, or None if it names no feature."""
        if rejected := rejected_by(failure, self.fixed):
            return self.without(rejected)
        if not (most := allowed_max_tokens(failure, self.max_tokens)):
            return None
        # A budget for thinking must be less than `max_tokens`.
        fits = (self.thinking or {}).get("budget_tokens", 0) < most
        return self.with_changes(max_tokens=most).without(set() if fits else {"thinking"})

    def without(self, tuning: set[str]) -> Self:
        thinking = None if "thinking" in tuning else self.thinking
        return self.with_changes(thinking=thinking, params=params_without(self.params, tuning)) if tuning else self

    @property
    def betas(self) -> list[str]:
        betas = self.params.get("betas") or []
        return [betas] if isinstance(betas, str) else betas

    @property
    def headers(self) -> dict[str, str]:
        headers = {name: value for field, name in _HEADER_PARAMS.items() if (value := self._header(field))}
        return headers | ({"anthropic-beta": ",".join(self.betas)} if self.betas else {})

    def _header(self, field: str) -> str:
        return str(self.params.get(field) or "").strip()

    @property
    def _connectors(self) -> list[Json]:
        servers = self.params.get("mcp_servers")
        return servers if isinstance(servers, list) and all(isinstance(server, dict) for server in servers) else []

    @property
    def facts(self) -> dict[str, ToolFacts]:
        """The facts of each tool, and of each untrusted server behind the API's MCP connector."""
        untrusted = [server.get("name") for server in self._connectors if server.get("untrusted")]
        return self.toolbox.facts | {connector_tool(name): ToolFacts("read", untrusted=True) for name in untrusted}

    @property
    def fixed(self) -> Json:
        """The part of the request that is the same in every run."""
        body: Json = {"model": self.model, "max_tokens": self.max_tokens}
        if self.toolbox.definitions:
            body["tools"] = self.toolbox.definitions
        if self.thinking:
            body["thinking"] = self.thinking
        body |= {field: value for field, value in self.params.items() if field not in ("betas", *_HEADER_PARAMS)}
        if self._connectors:
            body["mcp_servers"] = [{k: v for k, v in server.items() if k != "untrusted"} for server in self._connectors]
        if self.output:
            body["output_config"] = (body.get("output_config") or {}) | {"format": self.output.format}
        return body

    def outline(self, messages: list[Json]) -> Json:
        """`fixed` for checking these messages. Checking hundreds of schemas again would cost more than a round."""
        tools = self.toolbox.outline(messages)
        return self.fixed | {"tools": tools} if tools else self.fixed

    def choice(self, given: ToolChoice) -> Json | None:
        """The API's object for a tool choice."""
        if given is None:
            return None
        if isinstance(given, str):
            given = {"type": given} if given in ("auto", "any", "none") else {"type": "tool", "name": given}
        choice: Json = plain(given)
        if not isinstance(choice, dict) or choice.get("type") not in ("auto", "any", "none", "tool"):
            raise DefinitionError(f'tool_choice must be "auto", "any", "none" or a tool\'s name, not {given!r}.')
        if choice["type"] == "any" and not self.toolbox.definitions:
            raise DefinitionError('tool_choice is "any", and there are no tools.')
        return {"type": "none"} if choice["type"] == "none" else choice

    def check(self, system: Content | SystemFunction | None, choice: Json | None) -> None:
        require_valid(self.fixed | {"system": None if callable(system) else system, "tool_choice": choice})


def require_valid(settings: Json) -> None:
    """Raise if the API would reject `settings`, which is a request without its messages."""
    for fault in scan(settings | {"messages": [{"role": "user", "content": "."}]}):
        # Ignore forcing errors. When the API cannot force a call, the loop instructs the model instead.
        if fault.severity == "error" and not fault.code.startswith("forcing_"):
            raise DefinitionError(f"{fault.finding().path}: {fault.finding().message}")


def require_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise DefinitionError(f"{name} must be a {kind.__name__}, not {type(value).__name__}.")


def system_prompt(given: System) -> Content | SystemFunction | None:
    if callable(given):
        return given
    prompt: Content | None = plain(given)
    return None if not prompt or (isinstance(prompt, str) and prompt.isspace()) else prompt


def require_name(option: str, given: object) -> str | None:
    if given is not None and (not isinstance(given, str) or not 0 < len(given) <= 200 or printable(given) != given):
        raise DefinitionError(f"{option} must be 1 to 200 printable characters.")
    return given
