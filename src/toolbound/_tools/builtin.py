"""The definitions of the two tools that are toolbound's own, and when an agent has the one that searches."""

import re
from functools import cache

from toolbound._core.errors import DefinitionError
from toolbound._core.loading import SEARCH_TOOL
from toolbound._core.text import to_json
from toolbound._core.values import Json
from toolbound._tools.spec import Spec
from toolbound.history._rules.settings import is_custom

# About 20,000 tokens.
_MOST_BYTES_UNSEARCHED = 80_000
_FINDS = re.compile("search|find|discover")
_SEARCHES = re.compile(f"{_FINDS.pattern}|look|load|get|list|select")
_SEARCH = {
    "name": SEARCH_TOOL,
    "description": (
        "Find and load more tools. Most of your tools are not listed until you search for them, so search before you "
        "say that you cannot do something. Then call the tool that you found. The tools are about:"
    ),
    "input_schema": {
        "type": "object",
        "properties": {
            "query": {"type": "string", "description": "A few words on what the tool should do, or its name."}
        },
        "required": ["query"],
    },
}


def _run_by_the_loop(given: Json) -> None:
    raise AssertionError("It needs its run.")


@cache
def builtin(name: str) -> Spec:
    from toolbound._tools.querying import DEFINITION

    definition = _SEARCH if name == SEARCH_TOOL else DEFINITION
    return Spec(_run_by_the_loop, definition | {"name": name}, {"effect": "read"})


def search_definition(deferred: list[Json]) -> Json:
    from toolbound._tools.index import kinds

    return _SEARCH | {"description": f"{_SEARCH['description']}\n{kinds(deferred)}"}


def searches(search: object, definitions: list[Json]) -> bool:
    """Whether an agent with this `search` option gets our search."""
    if not isinstance(search, bool | None):
        raise DefinitionError(f"search must be True, False or None, not {search!r}.")
    if search and any(each.get("name") == SEARCH_TOOL for each in definitions):
        raise DefinitionError(f"search=True adds the tool `{SEARCH_TOOL}`, and the agent has one of that name.")
    if search is not None:
        return search
    # A name such as `list_toolkits` is no sign of a search, unless there are deferred tools to find.
    has_own = any(_is_server_search(each) or each.get("name") == SEARCH_TOOL for each in definitions)
    has_own |= any(each.get("defer_loading") for each in definitions) and has_search(definitions)
    return not has_own and len(to_json(definitions).encode()) > _MOST_BYTES_UNSEARCHED


def _is_server_search(definition: Json) -> bool:
    return str(definition.get("type")).startswith("tool_search")


def has_search(definitions: list[Json], *, is_said: bool = False) -> bool:
    """A search of the application's own shows only in its name, such as `find_tools`.

    If it `is_said` not to need ours, a name such as `search_catalog` will do.
    """
    names = [str(each.get("name")).lower() for each in definitions if not each.get("defer_loading")]
    is_named = any(("tool" in name and _SEARCHES.search(name)) or (is_said and _FINDS.search(name)) for name in names)
    return is_named or any(map(_is_server_search, definitions))


def can_be_deferred(definition: Json) -> bool:
    """The model's code cannot search, and the API takes no cache marker on a deferred tool."""
    is_pinned = definition.get("defer_loading") is False or definition.get("cache_control")
    is_for_code = any(caller != "direct" for caller in definition.get("allowed_callers") or ())
    return is_custom(definition) and not (is_pinned or is_for_code)
