"""A typed answer: the schema that the API is given for it, and its validation."""

from typing import Any

from toolbound._core.errors import DefinitionError
from toolbound._core.text import parse_json, text_of, to_json
from toolbound._core.values import Json
from toolbound._tools.signature import problems_of
from toolbound._tools.strict import strict_schema
from toolbound._tools.validation import InvalidInput, Validator, listed
from toolbound.history._rules.schemas import is_recursive


class WrongOutput(Exception):
    """Its message lists what is wrong, field by field."""


class Output:
    def __init__(self, kind: Any) -> None:
        import pydantic

        if isinstance(kind, dict):
            raise DefinitionError("output must be a type. A hand-written schema goes into params, as output_config.")
        try:
            self._adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(kind)
            schema = self._adapter.json_schema()
        except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation, TypeError, KeyError):
            raise DefinitionError(
                f"output must be a type that JSON can express, such as a model or `A | B`, not {kind!r}."
            ) from None
        if is_recursive(schema):
            raise DefinitionError("output refers to itself, which the API's structured output does not allow.")
        try:
            self.format: Json = {"type": "json_schema", "schema": strict_schema(schema, "output")}
        except DefinitionError as error:
            raise DefinitionError(f"The API requires output to fit its strict mode. {error}") from None
        self._validator = Validator(schema, typed=True)

    def parse(self, content: list[Json]) -> Any:
        """Parse and validate the answer.

        The API enforces only part of the schema, and none of the type's validators.
        """
        import pydantic

        try:
            return self._adapter.validate_json(self.as_json(content))
        except pydantic.ValidationError as error:
            raise WrongOutput(listed(problems_of(error), "answer")) from None

    def as_json(self, content: list[Json]) -> str:
        """The reply's answer as JSON, validated against the schema. This runs none of the application's code."""
        try:
            return to_json(self._validator.validate(_answer_in(content), any_case=True))
        except InvalidInput as error:
            raise WrongOutput(listed(error.problems, "answer")) from None


def _answer_in(content: list[Json]) -> Any:
    """The JSON of the last text block, unless that block is only the end of it."""
    # What the model says ahead of a server tool is not its answer.
    start = max((n for n, block in enumerate(content) if "tool_use_id" in block), default=0)
    texts = [n for n, block in enumerate(content) if block["type"] == "text" and n >= start] or [start]
    last, before = texts[-1], texts[-2:][0]
    # A model that takes over from another may go on with its text, or start again. A gateway may split a text anywhere.
    is_taken_over = any(block["type"] == "fallback" for block in content[before:last])
    problems = {}
    for first in [before, last, start] if is_taken_over else [last, start]:
        try:
            return parse_json(text_of(content[first:]))
        except ValueError as error:
            problems[first] = f"it is not JSON ({error})"
    raise InvalidInput([((), problems[last])])
