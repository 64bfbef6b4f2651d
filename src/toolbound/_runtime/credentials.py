"""Keeps the credentials in a run's `params` out of its record, and finds them again when the run is resumed."""

import re
from collections.abc import Iterator
from typing import Any

from toolbound._core.errors import DefinitionError
from toolbound._core.text import printable
from toolbound._core.values import Json
from toolbound._tools.redaction import scrub_keys
from toolbound._tools.secret_patterns import is_secret_name

# A schema's keys name the fields of an answer, and not credentials.
_SCHEMAS = ("output_config", "output_format")
_LEFT_OUT = "[a credential, which is not stored]"
# A user, a query, or a part of the path that looks random.
_HAS_KEY = re.compile(r"[@?]|[^/]/(?=[\w-]*\d)(?=[\w-]*[A-Za-z])[\w-]{12,}")


def without_credentials(params: Json) -> Json:
    return {name: value if name in _SCHEMAS else _masked(value, name) for name, value in params.items()}


def _masked(value: Any, name: str, is_secret: bool = False) -> Any:
    is_secret = (
        is_secret or name in ("headers", "auth") or is_secret_name(name) or is_secret_name(name.removesuffix("s"))
    )
    if isinstance(value, dict):
        return {key: _masked(item, str(key), is_secret) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, name, is_secret) for item in value]
    if not isinstance(value, str):
        return value
    holds_secret = (
        scrub_keys(value) != value or value.startswith("Bearer ") or (name == "url" and _HAS_KEY.search(value))
    )
    return _LEFT_OUT if is_secret or holds_secret else value


def with_credentials(stored: Json, sources: list[Json], run_id: str) -> Json:
    """The stored `params`, with each credential from the first of the `sources` that has it."""

    def restored(value: Any, others: list[Any], path: str) -> Any:
        if isinstance(value, dict):
            others = [other for other in others if isinstance(other, dict) and _is_same_server(value, other)]
            return {key: restored(item, _at(others, key), f"{path}.{key}") for key, item in value.items()}
        if isinstance(value, list):
            return [restored(item, [*_like(item, n, others)], f"{path}[{n}]") for n, item in enumerate(value)]
        if value != _LEFT_OUT:
            return value
        if found := [other for other in others if isinstance(other, str)]:
            return found[0]
        raise DefinitionError(
            f"Run {run_id} was given `{printable(path)}`, which is not stored. Resume it with an agent whose params "
            "have that, or repeat the call of run() with its run_id."
        )

    return {
        name: value if name in _SCHEMAS else restored(value, _at(sources, name), f"params.{name}")
        for name, value in stored.items()
    }


def _at(dicts: list[Json], key: str) -> list[Any]:
    return [each[key] for each in dicts if key in each]


def _is_same_server(stored: Json, other: Json) -> bool:
    """A credential goes only to the server that it is for."""
    return all(stored.get(key) in (_LEFT_OUT, other.get(key)) for key in ("name", "url"))


def _like(item: Any, place: int, lists: list[Any]) -> Iterator[Any]:
    """The items that may stand for this one: any if it has a name to be known by, and else the one in its place."""
    for each in lists:
        if isinstance(each, list):
            yield from each if isinstance(item, dict) and "name" in item else each[place : place + 1]
