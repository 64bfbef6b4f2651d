"""The rule that a tool which the messages refer to is declared."""

from collections.abc import Callable, Iterator
from typing import Any

from toolbound._core.blocks import text_block
from toolbound._core.values import Json
from toolbound.history._findings import DROP, Fault, Path, put, quote
from toolbound.history._rules.walk import is_summary, walk

REFERRING = frozenset({"tool_reference", "tool_search_tool_result", "tool_addition", "tool_removal"})


def reference_faults(body: Json) -> Iterator[Fault]:
    tools = body.get("tools") or []
    # With no model and no tools this is only a wrapped transcript, so we cannot know which tools are declared.
    if type(tools) is not list or not body.keys() & {"model", "tools"} or body.get("mcp_servers"):
        return
    names = [tool.get("name") if type(tool) is dict else None for tool in [*tools, *definitions(body["messages"])]]
    # A toolset has no name, and the request does not list its members.
    if all(type(name) is str for name in names):
        declared = set(names)
        yield from unresolved(body["messages"], lambda name: name not in declared)


def referred_to(messages: list[Any]) -> set[str]:
    """The tools that a search result in the messages has loaded."""
    names = (block.get("tool_name") for _, block in walk(messages) if block["type"] == "tool_reference")
    return {name for name in names if isinstance(name, str)}


def definitions(messages: list[Any]) -> Iterator[Json]:
    """The tools that the messages themselves define."""
    for _, block in walk(messages):
        changes = block.get("tool_changes") if block["type"] == "compaction" else [block]
        for change in changes if type(changes) is list else ():
            match change:
                case {"type": "tool_addition", "tool": {"definition": dict(definition)}}:
                    yield definition


def unresolved(messages: list[Any], is_gone: Callable[[str], bool]) -> list[Fault]:
    gone: dict[Path, str] = {}
    results: dict[Path, Json] = {}
    for path, block in walk(messages):
        match block:
            case {"type": "tool_reference", "tool_name": str(name)} if is_gone(name):
                gone[path] = name
            case {"type": "tool_addition" | "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
                gone |= {path: name} if is_gone(name) else {}
            case {"type": "tool_result", "content": list()}:
                results[*path, "content"] = block
            case _ if is_summary(block):
                gone.clear()
    emptied = {at for at, result in results.items() if all((*at, k) in gone for k in range(len(result["content"])))}
    faults = []
    for path, name in gone.items():
        # Text cannot be mixed with references, so leave a note only if no reference remains in the result.
        note = text_block(f"[The tool {quote(name)} is no longer available.]")
        fix = put(path, note if path[:-1] in emptied else DROP, "Removed the reference.")
        faults.append(Fault("tool_reference_unknown", path, f"The tool {quote(name)} is not declared.", fix, name))
    return faults
