"""The tools of one agent."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from toolbound._core.errors import DefinitionError
from toolbound._core.loading import READERS, SEARCH_TOOL, Loaded
from toolbound._core.state import State
from toolbound._core.values import Json
from toolbound._tools.builtin import builtin, can_be_deferred, has_search, search_definition, searches
from toolbound._tools.index import Index
from toolbound._tools.spec import Spec
from toolbound._tools.tool import Tool, spec_of, tool
from toolbound.history._rules.references import referred_to
from toolbound.history._rules.settings import is_custom
from toolbound.history._values import plain

# Anthropic defines these, and the client has to run them.
_CLIENT_TYPES = ("bash_", "text_editor_", "memory_", "computer_", "browser_", "wait_")
# How many sets of visible tools are remembered.
_MOST_VIEWS = 64


class Toolbox:
    def __init__(self, items: Iterable[Any], *, search: bool | None = None) -> None:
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
        self.reader = READERS[READERS[0] in self.tools]
        findable = [each for each in self.definitions if can_be_deferred(each)] * searches(search, self.definitions)
        self._defer(findable)
        self.can_find = has_search(self.definitions, is_said=search is False)
        self._index = Index(findable)
        self._without: dict[frozenset[str], Toolbox] = {}

    def _defer(self, definitions: list[Json]) -> None:
        """Leave these tools to our search."""
        self.deferred: dict[str, Json] = {each["name"]: each for each in definitions}
        self.definitions = [*self.definitions, *([search_definition(definitions)] if definitions else [])]
        self._lasting = [each for each in self.definitions if each.get("name") not in self.deferred]
        self._outline = list(map(_without_schema, self._lasting))

    def outline(self, messages: list[Json]) -> list[Json]:
        """What the rules for these messages need to know of the tools."""
        named = referred_to(messages) if self.deferred else ()
        return self._outline + [_without_schema(self.deferred[name]) for name in named if name in self.deferred]

    def offered(self, loaded: Collection[str], *, by_reference: bool) -> list[Json]:
        """The tools of a request. Those that every conversation has come first, so that all share their cache."""
        reader = [builtin(self.reader).definition] if self.reader in loaded else []
        if not self.deferred:
            return self._lasting + reader
        found = [each for name, each in self.deferred.items() if name in loaded]
        rest = (each | {"defer_loading": True} for name, each in self.deferred.items() if name not in loaded)
        return [*map(_sent, self._lasting + found), *reader, *(rest if by_reference else ())]

    def search(self, query: str) -> list[str]:
        return self._index.search(query, self.deferred)

    def find(self, name: str, loaded: Loaded) -> Spec | None:
        """A tool of the application's, whether or not it was found, or one of ours that the model has."""
        is_ours = (name == SEARCH_TOOL and self.deferred) or (name == self.reader and loaded.has_cut)
        return self.tools.get(name) or (builtin(name) if is_ours else None)

    def with_tools(self, tools: dict[str, Spec]) -> "Toolbox":
        """A copy in which these stand in for the tools of the same names."""
        other = copy.copy(self)
        other.tools, other.facts = tools, {name: own.facts for name, own in tools.items()}
        other.reconciles, other._without = any(own.reconciles for own in tools.values()), {}  # noqa: SLF001 (a copy)
        return other

    def without(self, hidden: Collection[str]) -> "Toolbox":
        """A copy without the hidden tools. The order is kept, so callers with the same tools share a prompt cache."""
        if rest := self._without.get(key := frozenset(hidden)):
            return rest
        if len(self._without) >= _MOST_VIEWS:
            self._without.clear()
        rest = copy.copy(self)
        rest.hidden = hidden
        rest.tools = {name: own for name, own in self.tools.items() if name not in hidden}
        own = self.definitions[:-1] if self.deferred else self.definitions
        rest.definitions = [definition for definition in own if definition.get("name") not in hidden]
        # What the search says of the kinds of tool must not give the hidden ones away.
        Toolbox._defer(rest, [each for name, each in self.deferred.items() if name not in hidden])
        rest._without, self._without[key] = {}, rest  # noqa: SLF001 (a copy of ourselves)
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


def _without_schema(definition: Json) -> Json:
    kept = {key: value for key, value in definition.items() if key not in ("strict", "input_examples")}
    return kept | {"input_schema": {"type": "object"}} if "input_schema" in kept else kept


def _sent(definition: Json) -> Json:
    """A tool that the model has in full. An endpoint without the API's search may refuse the field."""
    return {key: value for key, value in definition.items() if key != "defer_loading"}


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
