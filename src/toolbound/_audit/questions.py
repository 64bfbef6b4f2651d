"""A tool's question as people see it."""

from collections.abc import Callable, Iterator
from typing import Any

from toolbound._core.errors import RunConflict
from toolbound._core.state import State
from toolbound._core.text import printable_json
from toolbound._core.values import Json
from toolbound._tools.redaction import MASK

_DEEPEST = 32


def shown_question(question: Json, mask: Callable[[Any], Any]) -> Json:
    """The question with each of its texts masked.

    A schema is not masked by field name, since nobody could then fill in a field called `card`.
    """

    def texts(value: Any, depth: int) -> Any:
        if isinstance(value, dict):
            return {mask(key): texts(item, depth - 1) for key, item in value.items()} if depth else MASK
        if isinstance(value, list):
            return [texts(item, depth - 1) for item in value] if depth else MASK
        return mask(value)

    def field(name: str, schema: Any) -> Any:
        # A form would send a masked default back as the answer.
        if isinstance(schema, dict) and "default" in schema and mask(given := {name: schema["default"]}) != given:
            return {key: value for key, value in schema.items() if key != "default"}
        return schema

    if (schema := question["schema"] or None) and isinstance(schema.get("properties"), dict):
        schema = schema | {"properties": {name: field(name, each) for name, each in schema["properties"].items()}}
    return {"message": mask(question["message"]), "schema": texts(schema, _DEEPEST), "url": mask(question["url"])}


def parts_of(question: Json | None) -> Iterator[tuple[str, str]]:
    """Labelled texts for a masked question."""
    if question:
        yield "asks", question["message"]
        if question["url"]:
            yield "visit", question["url"]
        if question["schema"]:
            yield "answer's schema", printable_json(question["schema"])


def times_asked(state: State, call_id: str) -> int:
    return len(state.calls_with(call_id).questions.get(call_id, ()))


def require_same_question(state: State, call_id: str, seen: int | None) -> None:
    """`seen` is `times_asked` as it was when the person read the question."""
    if (call := state.find(call_id)) and call.question and seen not in (None, times_asked(state, call_id)):
        raise RunConflict(f"Call {call_id} has another question by now. Look at it again.")
