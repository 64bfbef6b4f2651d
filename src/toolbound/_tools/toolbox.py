"""The tools of one agent."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from toolbound._core.errors import DefinitionError
from toolbound._core.state import State
from toolbound._core.values import Json
from toolbound._tools.spec import Spec
from toolbound._tools.tool import Tool, spec_of, tool
from toolbound.history._rules.settings import is_custom
from toolbound.history._values import plain

# Anthropic defines these, and the client has to run them.
_CLIENT_TYPES = ("bash_", "text_editor_", "memory_", "computer_", "browser_", "wait_")


class Toolbox:
    def __init__(self, items: Iterable[Any]) -> None:
        if callable(items) or isinstance(items, Mapping | str):
            raise DefinitionError("tools must be a list, even of one tool.")
        items = list(items) if isinstance(items, Iterable) else [items] if items else []
        if any(hasattr(type(item), "tools") and not callable(item) for item in items):
            raise DefinitionError("tools holds an MCP server. Open it, and pass `server.tools`.")
        self.tools: dict[str, Spec] = {}
        self.definitions: list[Json] = []
        self.hidden: Collection[str] = ()
        for item in items:
            if isinstance(item, Mapping):
                self.definitions.append(_server_tool(plain(item)))
                continue
            own = item if isinstance(item, Tool) else tool(item)
            if spec_of(own).is_unbound:
                raise DefinitionError(f"Tool `{own.name}` is a method. Take it from an instance, not the class.")
            self.tools[own.name] = spec_of(own)
            self.definitions.append(plain(own.definition))
        self.facts = {name: own.facts for name, own in self.tools.items()}
        self.reconciles = any(own.reconciles for own in self.tools.values())
        self.inner_writes = tuple(sorted({name for own in self.tools.values() for name in _inner_writes(own)}))

    def without(self, hidden: Collection[str]) -> "Toolbox":
        """A copy without the hidden tools. The order is kept, so callers with the same tools share a prompt cache."""
        rest = copy.copy(self)
        rest.hidden = hidden
        rest.tools = {name: own for name, own in self.tools.items() if name not in hidden}
        rest.definitions = [definition for definition in self.definitions if definition.get("name") not in hidden]
        return rest

    def fingerprints_of(self, name: str, sent: Json) -> tuple[str, ...]:
        return self.tools[name].fingerprints_of(sent) if name in self.tools else ()

    def tool_for(self, run: State, call_id: str) -> Spec | None:
        """The tool that a call names, which may be one of a sub-agent's."""
        if not (call := run.find(call_id)):
            return None
        tools: Mapping[str, Spec] = self.tools
        for _, outer in reversed(run.owner_of(call_id).callers):
            tools = tools[outer.name].inner if outer.name in tools else {}
        return tools.get(call.name)


def _inner_writes(sub_agent: Spec) -> Iterator[str]:
    for name, own in sub_agent.inner.items():
        yield from [name] if own.facts.is_write else _inner_writes(own)


def _server_tool(definition: Json) -> Json:
    kind = str(definition.get("type"))
    if is_custom(definition) or kind == "function" or kind.startswith(_CLIENT_TYPES):
        raise DefinitionError(
            f"Tool `{definition.get('name', kind)}` runs on your side, so it needs a handler: "
            "use Tool.from_schema(definition, handler)."
        )
    return definition
