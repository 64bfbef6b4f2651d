"""Rules that hold for every value in a request, and the copy that makes plain JSON of one."""

import json
import math
from collections.abc import Iterator, Mapping
from datetime import date
from typing import Any

from toolbound._core.text import whole_characters
from toolbound.history._findings import DROP, Fault, Path, put

_JSON_NAMES = {dict: "an object", list: "a list", str: "text", bool: "a boolean", type(None): "null"}


def plain(value: Any) -> Any:
    """A deep copy in which SDK objects, tuples and dates are what the SDK would send for them."""
    kind = type(value)
    if kind is str or kind is int or value is None:
        return value
    if kind is dict or isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, date):
        return value.isoformat()
    if hasattr(value, "model_dump") and not isinstance(value, type):
        hidden = getattr(value, "__api_exclude__", None)
        fields = plain(value.model_dump(exclude_unset=True, by_alias=True, exclude=hidden, warnings=False))
        if getattr(value, "type", None) == "message" and "role" in fields:
            return {"role": fields["role"], "content": plain(value.content)}
        return fields
    return value


def is_sendable(value: Any) -> bool:
    """Whether a value can be written as UTF-8 JSON."""
    kind = type(value)
    if kind is str:
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                return False
        return True
    if kind is dict:
        for key, item in value.items():
            if type(key) is not str or not (key.isascii() or is_sendable(key)):
                return False
            if not (type(item) is str and item.isascii()) and not is_sendable(item):
                return False
        return True
    if kind is list:
        return all(map(is_sendable, value))
    return value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


def value_faults(value: Any, path: Path) -> Iterator[Fault]:
    """Say where a value is not sendable."""
    if type(value) is dict:
        if not all(type(key) is str and is_sendable(key) for key in value):
            mended = {whole_characters(str(key)): item for key, item in value.items()}
            code = "lone_surrogate" if all(isinstance(key, str) for key in value) else "not_json"
            fix = put(path, mended, "Made the keys text.") if path and len(mended) == len(value) else None
            yield Fault(code, path, "A key here is not valid text.", fix)
        for key, item in value.items():
            yield from value_faults(item, (*path, key))
    elif type(value) is list:
        for index, item in enumerate(value):
            yield from value_faults(item, (*path, index))
    elif is_sendable(value):
        return
    elif type(value) is str:
        fix = put(path, whole_characters(value), "Replaced the half character with U+FFFD.")
        yield Fault("lone_surrogate", path, "The text holds half of a character, such as a cut emoji.", fix)
    elif isinstance(value, float):
        yield Fault("not_json", path, f"JSON has no {value}.", put(path, json.dumps(value), "Made it text."))
    else:
        yield Fault("not_json", path, f"JSON has no {type(value).__name__}.")


def kind_of(value: object) -> str:
    return _JSON_NAMES.get(type(value)) or (
        "a number" if isinstance(value, int | float) else f"a Python {type(value).__name__}"
    )


def as_text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)


def wrong_type(path: Path, value: object, wanted: str, *mended: Any) -> Fault:
    """`wanted` is the API's word for the type. `mended`, if given, is what to put there instead."""
    done = "Removed it." if mended == (DROP,) else "Rewrote it as the API expects it."
    fix = put(path, mended[0], done) if mended else None
    return Fault("wrong_type", path, f"This is {kind_of(value)}, and the API wants a valid {wanted}.", fix, wanted)
