"""Asks at the terminal for the fields of an answer, one by one."""

from collections.abc import Callable
from typing import Any

from toolbound._core.text import parse_json, printable, printable_json
from toolbound._core.values import Json
from toolbound.cli._keyboard import Keyboard, yes_or_no


def fill_in(schema: Json, keyboard: Keyboard, say: Callable[[str], None]) -> Json:
    """The answer is not checked here. What cannot be read as its field's type stays text, for the check to refuse."""
    answer = {}
    for name, given in schema.get("properties", {}).items():
        field = _without_null(given) if isinstance(given, dict) else {}
        if about := " · ".join(str(field[key]) for key in ("title", "description") if field.get(key)):
            say(f"    {about}")
        hints = [_wanted(field)]
        if field.get("default") is not None:
            hints.append(f"Enter gives {printable_json(field['default'])}")
        elif name not in schema.get("required", ()):
            hints.append("optional")
        if typed := keyboard.line(printable(f"    {name} ({'; '.join(hints)}): ")):
            answer[name] = _value(typed, field)
        elif field.get("default") is not None:
            answer[name] = field["default"]
    return answer


def _without_null(field: Json) -> Json:
    """`Optional[int]` in Pydantic is a choice of a number and null. An empty line serves for the null."""
    others = [option for option in field.get("anyOf", ()) if isinstance(option, dict) and option.get("type") != "null"]
    return field | {"anyOf": []} | others[0] if len(others) == 1 else field


def _choices(field: Json) -> list[Json]:
    options = field.get("oneOf") or field.get("anyOf") or [{"const": value} for value in field.get("enum", ())]
    return options if all(isinstance(option, dict) and "const" in option for option in options) else []


def _named(choice: Json) -> str:
    value = choice["const"] if isinstance(choice["const"], str) else printable_json(choice["const"])
    return f"{value} = {choice['title']}" if choice.get("title") else value


def _wanted(field: Json) -> str:
    kind, items = field.get("type"), field.get("items")
    if choices := _choices(field):
        return " / ".join(map(_named, choices))
    if kind == "array" and isinstance(items, dict) and (choices := _choices(items)):
        return f"a JSON list of {' / '.join(map(_named, choices))}"
    return {"boolean": "y/n", "string": "text", "integer": "integer", "number": "number"}.get(str(kind), "JSON")


def _value(typed: str, field: Json) -> Any:
    if field.get("type") == "string" or any(choice["const"] == typed for choice in _choices(field)):
        return typed
    if field.get("type") == "boolean" and (said := yes_or_no(typed)) is not None:
        return said
    try:
        return parse_json(typed)
    except ValueError:
        return typed
