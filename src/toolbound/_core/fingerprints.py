"""Tells when a write repeats another."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from decimal import Context, Decimal
from enum import Enum
from typing import Any, TypeAlias

from toolbound._core.text import digest
from toolbound._core.values import Json

# One way to state a call's input, without its tool's name.
Spelling: TypeAlias = tuple[str, object]

# It stands for every write, where there are too many to name.
ANY_WRITE = digest("any write")
_EXACT = Context(prec=1000, traps=[])


def spellings(asked: Json, validated: Json, with_defaults: dict[str, Any]) -> tuple[Spelling, ...]:
    """The spellings of a write. Two calls of a tool are the same write if they share any.

    The input as sent still matches when a default such as `now()` differs each time. The input as the function gets it
    still matches when a default is spelled out, or when 10 is written "10.00".
    """
    return ("sent", meaning(asked)), ("sent", meaning(validated)), ("got", meaning(with_defaults))


def fingerprints(name: str, spelled: Iterable[Spelling]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(digest(name, *spelling) for spelling in spelled))


def fingerprint_as_sent(name: str, sent: object) -> str:
    """The fingerprint that can be computed from a history alone, without the tool."""
    return digest(name, "sent", meaning(sent))


def any_call_of(name: str) -> str:
    """The fingerprint of a write whose other spellings are not known. Every write of its tool matches it."""
    return digest(name, "any")


def meaning(value: Any) -> object:
    """A value in a form that is the same for all its spellings."""
    if isinstance(value, Enum):
        return meaning(value.value)
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, int | float | Decimal):
        return {"number": str(Decimal(str(value)).normalize(_EXACT))}
    if isinstance(value, Mapping):
        return {str(key): meaning(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [meaning(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(meaning, value), key=repr)
    if hasattr(value, "get_secret_value"):
        return meaning(value.get_secret_value())
    if hasattr(value, "model_dump"):
        return meaning(dict(value))
    if is_dataclass(value):
        return {field.name: meaning(getattr(value, field.name)) for field in fields(value)}
    return repr(value)
