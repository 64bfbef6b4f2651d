"""Prints docs/reference/api.md, from the docstrings of the public API. `scripts/docs --write` saves it."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).parent.parent
INTRODUCTION = """\
<!-- Made from the docstrings by `scripts/docs --write`. Edit those, and not this page. -->
# API reference

Every public class and function. [Concepts](../concepts.md) defines the terms. A value after `=` is the default.
"""
# Title, module, guide and names. Of two names that differ only in case, the first gets the plain anchor.
SECTIONS = [
    ("Agents", "toolbound", "agents", "Agent AsyncAgent Limits Caller"),
    ("Tools", "toolbound", "tools", "tool Tool Context Cap"),
    ("Rehearsal", "toolbound", "rehearsal", "Rehearsal Case Difference"),
    ("Results", "toolbound", "agents", "Run Call Conversation Usage Failure Report Check"),
    (
        "Streams and events",
        "toolbound",
        "agents",
        "Stream AsyncStream Event TextDelta ThinkingDelta ToolStarted ToolProgress ToolFinished RoundFinished Retrying "
        "Compacted Finished",
    ),
    ("Exceptions for tools to raise", "toolbound", "tools", "ToolError TransientError PermissionDenied QuotaExceeded"),
    (
        "Exceptions to catch",
        "toolbound",
        "agents",
        "ToolboundError DefinitionError NoAnswer RunNotFound RunConflict JournalError InvalidHistory",
    ),
    ("Histories", "toolbound.history", "history", "check repair trim estimate_tokens Finding Repair Change"),
    ("Middleware", "toolbound.middleware", "history", "RepairHistory"),
    ("MCP", "toolbound.mcp", "mcp", "MCPServer ServerUnavailable"),
    ("OpenAPI", "toolbound.openapi", "openapi", "OpenAPI"),
    ("Notices", "toolbound.notify", "people", "Webhook"),
    ("The service", "toolbound.service", "service", "create_app"),
    ("Workers", "toolbound.temporal", "deployment", "work"),
    ("Testing", "toolbound.testing", "testing", "FakeClaude call Reply HttpError Request record replay"),
]


def sections_of(thing: Any, kind: str) -> list[Any]:
    parsed = thing.docstring.parse("google", warnings=False) if thing and thing.docstring else []
    return [section.value for section in parsed if section.kind.value == kind]


def unwrapped(text: str) -> str:
    return re.sub(r"(?<!\n)\n(?!\n) *", " ", text)


def prose(thing: Any) -> str:
    if not (text := "\n\n".join(sections_of(thing, "text"))):
        raise LookupError(f"{thing.path} has no docstring.")
    return unwrapped(text)


def parameters(function: Any) -> list[Any]:
    return [each for each in function.parameters if each.name not in ("self", "cls")] if function else []


def default_of(parameter: Any) -> str:
    if parameter.default is None or "variadic" in parameter.kind.value:
        return ""
    return "=" + str(parameter.default).replace("'", '"').replace("dict()", "{}")


def signature(name: str, function: Any) -> str:
    parts: list[str] = []
    for each in parameters(function):
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(each.kind.value, "")
        if each.kind.value == "keyword-only" and not any(part.startswith("*") for part in parts):
            parts.append("*")
        parts.append(f"{stars}{each.name}{default_of(each)}")
    return f"`{'await ' * ('async' in function.labels)}{name}({', '.join(parts)})`"


def listed(title: str, described: list[list[Any]], function: Any, more: list[str]) -> Iterator[str]:
    defaults = {each.name: default_of(each) for each in parameters(function)}
    lines = [
        f"- `{item.name}{defaults.get(item.name, '')}`: {unwrapped(item.description)}"
        for items in described
        for item in items
    ]
    if lines or more:
        yield from (f"{title}:", "\n".join(lines + more))


def function_text(name: str, function: Any) -> Iterator[str]:
    yield from (signature(name, function), prose(function))
    yield from listed("Arguments", sections_of(function, "parameters"), function, [])


def class_text(cls: Any) -> Iterator[str]:
    members = {name: member for name, member in {**cls.members, **cls.all_members}.items() if name[0] != "_"}
    init = cls.all_members.get("__init__")
    # `AsyncAgent` refers to `Agent` for what the two inherit.
    is_twin = cls.name == "AsyncAgent"
    arguments = [] if is_twin else sections_of(cls, "parameters") + sections_of(init, "parameters")
    is_value = "dataclass" in cls.labels
    if arguments or cls.name in ("Limits", "Caller", "Cap", "HttpError"):
        yield signature(cls.name, init)
    yield prose(cls)
    if bases := [f"`{base}`" for base in cls.bases if str(base).endswith(("Error", "Exception"))]:
        yield f"A subclass of {' and '.join(bases)}."
    yield from listed("Arguments", arguments, init, [])
    properties = [
        f"- `{name}`: {' '.join(prose(member).split())}"
        for name, member in members.items()
        if "property" in member.labels
    ]
    yield from listed("Attributes", sections_of(cls, "attributes"), init if is_value else None, properties)
    methods = sorted((each for each in members.values() if each.is_function), key=lambda each: each.inherited)
    if is_twin:
        yield "Methods:"
        yield "\n".join(f"- {signature(each.name, each)}: {prose(each)}" for each in methods if not each.inherited)
        return
    for method in methods:
        yield f"#### {cls.name}.{method.name}"
        yield from function_text(method.name, method)


def page() -> str:
    package: Any = griffe.load("toolbound", search_paths=[ROOT / "src"], allow_inspection=False)
    parts = [INTRODUCTION.strip()]
    for title, module, guide, names in SECTIONS:
        parts += [f"## {title}", f"Import these from `{module}`. For examples, see [the guide](../guides/{guide}.md)."]
        for name in names.split():
            thing = package.modules_collection[f"{module}.{name}"]
            parts.append(f"### {name}")
            if thing.is_class:
                parts += class_text(thing)
            else:
                parts += function_text(name, thing) if thing.is_function else [prose(thing)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    sys.stdout.buffer.write(page().encode())
