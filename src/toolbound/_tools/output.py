"""A typed answer: the schema that the API is given for it, and its validation."""

from typing import Any

from toolbound._core.errors import DefinitionError
from toolbound._core.values import Json
from toolbound._tools.signature import problems_of
from toolbound._tools.strict import strict_schema
from toolbound._tools.validation import listed
from toolbound.history._schemas import is_recursive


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
                f"output must be a type that JSON can express, such as a model, not {kind!r}."
            ) from None
        if is_recursive(schema):
            raise DefinitionError("output refers to itself, which the API's structured output does not allow.")
        self.format: Json = {"type": "json_schema", "schema": strict_schema(schema, "output")}

    def parse(self, text: str) -> Any:
        """The API enforces only part of the schema, and the type's own validators not at all."""
        import pydantic

        try:
            return self._adapter.validate_json(text, strict=True)
        except pydantic.ValidationError as error:
            raise WrongOutput(listed(problems_of(error), "answer")) from None
