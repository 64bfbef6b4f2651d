"""Works out what a model meant by a value that the schema refuses, wherever only one thing can be meant."""

import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from toolbound._core.text import parse_json, to_json
from toolbound._tools.schemas import Path, Schema, branches, choices, located, wanted_types

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError

# The new value for each place.
_Changes = dict[Path, Any]

_LEFT_OUT = object()
# The exponent is short, so that a few characters cannot stand for a huge integer.
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,999})(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,3})?")
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


class Mending:
    """Mends `data` in place. No place is changed twice, so mending comes to an end.

    `any_case` also respells enum values that differ only in case, which the API's structured output lets through.
    """

    def __init__(self, schema: Schema, data: Any, *, any_case: bool) -> None:
        self._schema = schema
        self._root = [data]
        self._any_case = any_case
        self._made: _Changes = {}

    @property
    def data(self) -> Any:
        return self._root[0]

    def mend(self, errors: Iterable["ValidationError"]) -> bool:
        """Returns whether anything changed."""
        changes = {path: value for error in errors for path, value in self._cure(error).items()}
        for path, value in changes.items():
            self._put(path, value)
        self._made |= changes
        return bool(changes)

    def restore_required(self, errors: Iterable["ValidationError"]) -> bool:
        """Put back each null that was left out of a required field, so that the model is told about what it sent."""
        missing = (
            (*path, error.kind.value)
            for error in _flattened(errors)
            if error.kind.name == "required"
            for path, _ in located(self.data, error.instance_path)
        )
        left_out = [path for path in missing if self._made.get(path) is _LEFT_OUT]
        for path in left_out:
            self._put(path, None)
        return bool(left_out)

    def _put(self, path: Path, value: Any) -> None:
        holder: Any = self._root
        *parents, key = (0, *path)
        for parent in parents:
            holder = holder[parent]
        if value is _LEFT_OUT:
            del holder[key]
        else:
            holder[key] = value

    def _cure(self, error: "ValidationError") -> _Changes:
        value = error.instance
        if isinstance(value, dict | list):
            return _least([self._cure_all(branch) for branch in branches(error)])
        meant: list[Any]
        if value is None:
            meant = [_LEFT_OUT] if self._schema.is_optional_field(error) else []
        elif isinstance(value, str):
            meant = _unquoted(value, error, is_float=self._schema.typed) or (
                _recased(value, error) if self._any_case else []
            )
        else:
            return {}
        places = (path for path, found in located(self.data, error.instance_path) if found == value)
        path = next((path for path in places if path not in self._made), None)
        return {path: meant[0]} if meant and path is not None else {}

    def _cure_all(self, errors: list["ValidationError"]) -> _Changes:
        """Use a branch of a union only if all its errors can be cured. Otherwise another branch may be meant."""
        cures = [self._cure(error) for error in errors]
        return {path: value for cure in cures for path, value in cure.items()} if all(cures) else {}


def _least(cures: list[_Changes]) -> _Changes:
    """The changes that every curable branch needs, if they are enough for one of them."""
    cures = [cure for cure in cures if cure]
    least = min(cures, key=len, default={})
    return least if all(least.items() <= cure.items() for cure in cures) else {}


def _flattened(errors: Iterable["ValidationError"]) -> Iterator["ValidationError"]:
    for error in errors:
        yield error
        for branch in branches(error):
            yield from _flattened(branch)


def _unquoted(text: str, error: "ValidationError", *, is_float: bool) -> list[Any]:
    """The value that the text spells in JSON, if the schema allows its type and no string.

    `is_float` means that the function gets a "number" as a float, which cannot hold every integer.
    """
    if not _refuses_all_text(error):
        return []
    wanted = {name for each in _flattened([error]) for name in _allowed_types(each)}
    if _NUMBER.fullmatch(text):
        return _number(text, wanted, is_float)
    try:
        value = parse_json(text)
        to_json(value).encode()
    except (ValueError, RecursionError):
        return []
    is_exact = isinstance(value, list | dict) or text in ("true", "false", "null")
    return [value] if is_exact and _TYPES[type(value)] in wanted else []


def _number(text: str, wanted: set[str], is_float: bool) -> list[int | float]:
    exact = Decimal(text)
    is_whole = exact == exact.to_integral_value()
    if "number" in wanted and not text.lstrip("-").isdigit() and Decimal(repr(float(text))) == exact:
        return [float(text)]
    fits = "integer" in wanted or ("number" in wanted and (not is_float or Decimal(float(exact)) == exact))
    return [int(exact)] if is_whole and fits else []


def _allowed_types(error: "ValidationError") -> list[str]:
    return wanted_types(error) or [_TYPES.get(type(choice), "string") for choice in choices(error) or ()]


def _refuses_all_text(error: "ValidationError") -> bool:
    if union := branches(error):
        return all(any(map(_refuses_all_text, branch)) for branch in union)
    allowed = _allowed_types(error)
    return error.kind.name == "falseSchema" or (bool(allowed) and "string" not in allowed)


def _recased(text: str, error: "ValidationError") -> list[str]:
    names = (choice for each in _flattened([error]) for choice in choices(each) or () if isinstance(choice, str))
    meant = {name for name in names if name.casefold() == text.casefold()}
    return list(meant) if len(meant) == 1 else []
