"""Reads the fields that may be a number or a string, which is how FastAPI and pydantic describe a `Decimal`."""

import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import cached_property
from typing import Any

from toolbound._core.values import Json
from toolbound._tools.patterns import Matcher
from toolbound._tools.schemas import UNIONS, Path, nodes, referred_to
from toolbound._tools.validation import InvalidInput

# The types that a schema allows at each place of a value. A place of which it says nothing is left out.
_Allowed = dict[Path, set[str]]

# Digits with a zero in front, such as "007", are an id.
_DECIMAL = re.compile(r"[-+]?(?:0|[1-9][0-9]*|[0-9]*\.[0-9]+|[0-9]+\.)(?:[eE][-+]?[0-9]{1,3})?")
_WHOLE = re.compile(r"(-?(?:0|[1-9][0-9]{0,999}))(?:\.0+)?")
_BOTH = {"integer", "string"}
_TYPES = {int: "integer", float: "number", list: "array", dict: "object"}


class Numbers:
    def __init__(self, schema: Json) -> None:
        self._root = schema

    def exact(self, data: Json) -> Json:
        """Valid `data` with a `Decimal` in each such field, or an `int` where it allows only whole numbers.

        If the schema has no such field, this is `data` itself.
        """
        if not self._has_any:
            return data
        try:
            exact: Json = _converted(data, (), _Walk(self._root).allowed(self._root, data, ()))
        except RecursionError:
            raise InvalidInput([((), "it is nested too deeply")]) from None
        return exact

    @cached_property
    def _has_any(self) -> bool:
        walk = _Walk(self._root)
        choices = (node for node in nodes(self._root) if _is_choice(node))
        return any(walk.allowed(node, None, ()).get((), set()) >= _BOTH for node in choices)


class _Walk:
    """Follows one value through a schema."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._matcher = Matcher()
        self._known: dict[tuple[int, Path], _Allowed] = {}

    def allowed(self, node: Any, value: Any, path: Path) -> _Allowed:
        if not isinstance(node, dict):
            return {}
        key = id(node), path
        if key not in self._known:
            # A schema may refer to itself.
            self._known[key] = {}
            self._known[key] = _merged(self._rules(node, value, path), is_union=False)
        return self._known[key]

    def _rules(self, node: Json, value: Any, path: Path) -> Iterator[_Allowed]:
        for part in self._included(node):
            yield self.allowed(part, value, path)
        for keyword in UNIONS:
            fitting = (branch for branch in node.get(keyword, ()) if self._may_fit(branch, value))
            yield _merged((self.allowed(branch, value, path) for branch in fitting), is_union=True)
        if isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                for part in self._parts_for(node, key):
                    yield self.allowed(part, item, (*path, key))
            return
        if types := _types(node):
            yield {path: types | {"integer"} if "number" in types else types}
        if (choices := _choices(node)) is not None:
            # A word such as "auto" among numbers does not make the field take numbers as text.
            has_text = any(isinstance(each, str) and _DECIMAL.fullmatch(each) for each in choices)
            types = {_TYPES[type(each)] for each in choices if type(each) in _TYPES}
            yield {path: types | ({"integer"} if "number" in types else set()) | ({"string"} if has_text else set())}

    def _included(self, node: Json) -> list[Any]:
        return [*node.get("allOf", ()), *([referred_to(self._root, node["$ref"])] if "$ref" in node else ())]

    def _parts_for(self, node: Json, key: str | int) -> list[Any]:
        if isinstance(key, int):
            first, rest = node.get("prefixItems", ()), node.get("items")
            if isinstance(rest, list):
                first, rest = rest, node.get("additionalItems")
            return [first[key] if key < len(first) else rest]
        parts = [part for each, part in node.get("patternProperties", {}).items() if self._matcher.matches(each, key)]
        if key in node.get("properties", ()):
            parts.append(node["properties"][key])
        return parts or [node.get("additionalProperties")]

    def _may_fit(self, node: Any, value: Any, within: tuple[int, ...] = ()) -> bool:
        """Tells a union's objects apart by their fields and tags, since a field may be only a string in one of them."""
        if not (isinstance(node, dict) and isinstance(value, dict | list)) or id(node) in within:
            return True
        if (types := _types(node)) and _TYPES[type(value)] not in types:
            return False
        if isinstance(value, dict):
            if not value.keys() >= set(node.get("required", ())):
                return False
            for key, item in value.items():
                if not all(self._may_hold(part, item) for part in self._parts_for(node, key)):
                    return False
        return all(self._may_fit(part, value, (*within, id(node))) for part in self._included(node))

    def _may_hold(self, node: Any, item: Any) -> bool:
        if not isinstance(node, dict):
            return node is not False
        tags = (_choices(part) for part in [node, *self._included(node)] if isinstance(part, dict))
        return all(choices is None or item in choices for choices in tags)


def _is_choice(node: Json) -> bool:
    return isinstance(node.get("type"), list) or any(keyword in node for keyword in (*UNIONS, "enum"))


def _types(node: Json) -> set[str]:
    named = node.get("type", ())
    return {named} if isinstance(named, str) else set(named)


def _choices(node: Json) -> list[Any] | None:
    return [node["const"]] if "const" in node else node.get("enum")


def _merged(parts: Iterable[_Allowed], *, is_union: bool) -> _Allowed:
    merged: _Allowed = {}
    for part in parts:
        for path, types in part.items():
            earlier = merged.get(path, types)
            merged[path] = earlier | types if is_union else earlier & types
    return merged


def _converted(value: Any, path: Path, allowed: _Allowed) -> Any:
    if isinstance(value, dict):
        return {key: _converted(item, (*path, key), allowed) for key, item in value.items()}
    if isinstance(value, list):
        return [_converted(item, (*path, place), allowed) for place, item in enumerate(value)]
    types = allowed.get(path, set())
    if not types >= _BOTH:
        return value
    if "number" in types:
        return Decimal(str(value)) if _DECIMAL.fullmatch(str(value)) else value
    return int(whole[1]) if (whole := _WHOLE.fullmatch(str(value))) else value
