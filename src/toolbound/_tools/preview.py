"""What an approver is shown of a call: every value that its function will get, as JSON."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from toolbound._core.text import canonical, whole_characters

# An address differs in every process, and would make the same value look changed.
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def as_shown(value: Any) -> Any:
    """We walk models ourselves, since a serializer or `exclude=True` would hide a value that the function gets."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, Mapping):
        return {str(as_shown(key)): as_shown(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_shown(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(as_shown, value), key=canonical)
    if hasattr(value, "model_dump"):
        if getattr(value, "__pydantic_root_model__", False):
            return as_shown(value.root)
        aliases = {name: field.alias for name, field in type(value).model_fields.items() if field.alias}
        return {aliases.get(name, name): as_shown(item) for name, item in value}
    if is_dataclass(value):
        return {field.name: as_shown(getattr(value, field.name)) for field in fields(value)}
    return _leaf(value)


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


def with_defaults_kept(given: Any, earlier: Any, shown: Any, fresh: Any) -> Any:
    """`given`, with the `shown` value for each default that comes out otherwise in `fresh`, such as `now()`.

    `earlier` is the input from which `shown` was made. What that input had is no default.
    """
    values = given, earlier, shown, fresh
    if all(isinstance(each, list) and len(each) == len(given) for each in values):
        return [with_defaults_kept(*items) for items in zip(*values, strict=True)]
    if not all(isinstance(each, dict) for each in values):
        return given
    defaults = (key for key in fresh if key in shown and key not in given and key not in earlier)
    inner = {key: with_defaults_kept(*(each.get(key) for each in values)) for key in given}
    return inner | {key: shown[key] for key in defaults if shown[key] != fresh[key]}
