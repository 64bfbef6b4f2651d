"""Validates a call's input against its JSON Schema, and describes errors so that the model can correct them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from toolbound._core.text import copied, shorten, to_json
from toolbound._core.values import Json
from toolbound._tools.mending import Mending
from toolbound._tools.patterns import Matcher
from toolbound._tools.schemas import VALUE, Schema, branches, choices, located, wanted_types

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError

_MOST_PROBLEMS = 10

Problems = Iterable[tuple[Sequence[object], str]]


def listed(problems: Problems, whole: str) -> str:
    lines = (f"- {'.'.join(map(str, path)) or whole}: {what}" for path, what in problems)
    return "\n".join(shorten(line, 500) for line in islice(lines, _MOST_PROBLEMS))


class InvalidInput(Exception):
    def __init__(self, problems: Problems) -> None:
        self.problems = list(islice(problems, _MOST_PROBLEMS))
        super().__init__(f"Invalid input, so the tool was not run:\n{listed(self.problems, 'input')}")


class Validator:
    def __init__(self, schema: Json, *, typed: bool) -> None:
        self._schema = Schema(schema, typed=typed)

    def validate(self, data: Json, *, any_case: bool = False) -> Json:
        """A copy of `data` that satisfies the schema, mended where its meaning is plain. See `Mending`."""
        try:
            # The library would take an infinite number for null.
            to_json(data).encode()
            return self._mended(Mending(self._schema, copied(data), any_case=any_case))
        except (ValueError, RecursionError) as error:
            raise InvalidInput([((), f"it cannot be read ({error})")]) from None

    def problems(self, data: Json) -> Problems:
        """What `data` has wrong as it is, with nothing mended."""
        try:
            return [problem for error in self._errors(data, Matcher()) for problem in self._describe(error, data)]
        except InvalidInput as error:
            return error.problems
        except ValueError as error:
            return [((), f"it cannot be read ({error})")]

    def _mended(self, mending: Mending) -> Json:
        matcher = Matcher()
        errors = self._errors(mending.data, matcher)
        while errors and mending.mend(errors):
            errors = self._errors(mending.data, matcher)
        if not errors:
            mended: Json = mending.data
            return mended
        if mending.restore_required(errors):
            errors = self._errors(mending.data, matcher)
        raise InvalidInput(problem for error in errors for problem in self._describe(error, mending.data))

    def _errors(self, data: Any, matcher: Matcher) -> list["ValidationError"]:
        errors = self._schema.errors(data, matcher)
        # Under `not`, a text that does not match would pass. So the whole input is refused.
        if matcher.gave_up_on is not None:
            raise InvalidInput([((), f"it takes too long to match against the pattern {matcher.gave_up_on}")])
        return errors

    def _describe(self, error: "ValidationError", data: Any) -> Iterator[tuple[Sequence[object], str]]:
        union = branches(error)
        # Describe the union branch that the value nearly fits. "Wrong type" from the other branches helps less.
        near = [branch for branch in union if not any(_is_wrong_type(each, error) for each in branch)]
        if near:
            for each in min(near, key=lambda branch: (any(e.kind.name == "const" for e in branch), len(branch))):
                yield from self._describe(each, data)
            return
        path, found = next(located(data, error.instance_path), (error.instance_path, error.instance))
        value = _quoted(found)
        if wanted := [name for branch in union or [[error]] for each in branch for name in wanted_types(each)]:
            yield path, f"expected {' or '.join(dict.fromkeys(wanted))}, got {value}"
        elif error.kind.name == "enum":
            yield path, f"{value} is not one of {choices(error)}"
        elif error.kind.name == "required":
            yield path, f"{error.kind.value!r} is a required property"
        elif error.schema_path[-1:] == ["additionalProperties"]:
            fields = self._schema.fields_beside(error)
            what = error.message if error.kind.name == "additionalProperties" else "No other fields are allowed"
            yield path, what if fields is None else f"{what}. The fields are: {', '.join(fields) or 'none'}"
        elif union or error.kind.name == "falseSchema":
            yield path, "no value is allowed here"
        else:
            yield path, error.message.replace(VALUE, _quoted(error.instance), 1)


def _quoted(value: Any) -> str:
    """A value is quoted whole or not at all, since a part of a sensitive one could not be found and masked."""
    if len(text := to_json(value)) <= 80:
        return text
    return f"a text of {len(value):,} characters" if isinstance(value, str) else "a long value"


def _is_wrong_type(error: "ValidationError", union: "ValidationError") -> bool:
    return error.kind.name in ("type", "falseSchema") and error.instance_path == union.instance_path
