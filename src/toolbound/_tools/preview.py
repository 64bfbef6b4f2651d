"""What an approver is shown of a call: every value that its function will get, as JSON."""

import copy
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

from toolbound._core.text import canonical, whole_characters

# An address differs in every process, and would make the same value look changed.
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_ABSENT = object()


def as_shown(value: Any) -> Any:
    """We walk models ourselves, since a serializer or `exclude=True` would hide a value that the function gets."""
    if value is None or type(value) in (str, int, bool):
        return value
    if (parts := _parts(value)) is not None:
        shown = {key: as_shown(item) for _, key, item in parts}
        return list(shown.values()) if isinstance(value, list | tuple) else shown
    if isinstance(value, set | frozenset):
        return sorted(map(as_shown, value), key=canonical)
    return as_shown(value.root) if getattr(value, "__pydantic_root_model__", False) else _leaf(value)


def _leaf(value: object) -> Any:
    from pydantic_core import to_jsonable_python

    # Converting an iterator would use it up.
    if isinstance(value, Iterator):
        return _described(value)
    try:
        shown = to_jsonable_python(value, fallback=_described)
    except ValueError:
        return _described(value)
    return repr(shown) if isinstance(shown, float) and not math.isfinite(shown) else shown


def _described(value: object) -> str:
    return whole_characters(_ADDRESS.sub("", repr(value)))


def kept_as_shown(value: Any, shown: Any, again: Any, given: Any, *, keeps_defaults: bool) -> Any:
    """`value`, with what was `shown` in place of each part that is made anew every time, such as `now()`.

    `again` is the preview of a second validation of the same input, and a part that differs in it is such a part. With
    `keeps_defaults`, so is a part that was not `given`, since a clock need not tick between two validations.
    """
    if (fresh := as_shown(value)) == shown:
        return value
    if (parts := _parts(value)) is None:
        is_made_anew = fresh != again or (keeps_defaults and given is _ABSENT)
        return _like(value, shown) if is_made_anew else value
    kept = {
        name: kept_as_shown(item, *(_part(each, key) for each in (shown, again, given)), keeps_defaults=keeps_defaults)
        for name, key, item in parts
    }
    return _with_parts(value, kept)


def _part(whole: Any, key: Any) -> Any:
    """The part of a JSON value. A scalar stands for all that a validator has made of it."""
    try:
        return whole[key] if isinstance(whole, dict | list) else whole
    except (LookupError, TypeError):
        return _ABSENT


def _parts(value: Any) -> list[tuple[Any, Any, Any]] | None:
    """Each part's name in the value, its key in the preview, and the part. None if the value has no parts."""
    if isinstance(value, Mapping):
        return [(key, str(as_shown(key)), item) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [(place, place, item) for place, item in enumerate(value)]
    if hasattr(value, "model_dump") and not getattr(value, "__pydantic_root_model__", False):
        aliases = {name: field.validation_alias for name, field in type(value).model_fields.items()}
        return [(name, alias if isinstance(alias := aliases.get(name), str) else name, item) for name, item in value]
    if is_dataclass(value):
        return [(field.name, field.name, getattr(value, field.name)) for field in fields(value)]
    return None


def _with_parts(value: Any, parts: dict[Any, Any]) -> Any:
    """A copy, since a validator may have returned an object that others use."""
    if isinstance(value, Mapping):
        return parts
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(parts.values())
    changed = copy.copy(value)
    for name, item in parts.items():
        object.__setattr__(changed, name, item)
    return changed


def _like(value: Any, shown: Any) -> Any:
    """What was shown, as the type of `value`. If that cannot be made, `value` stays, and the call waits again."""
    import pydantic

    with suppress(ValueError, pydantic.PydanticUserError):
        return value if shown is _ABSENT else pydantic.TypeAdapter(type(value)).validate_python(shown)
    return value
