"""Finds what a JSON value has wrong by a JSON Schema. `jsonschema_rs` does the checking, apart from patterns."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from toolbound._core.errors import DefinitionError
from toolbound._core.text import copied
from toolbound._core.values import Json
from toolbound._tools.patterns import Matcher, compiled

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError, Validator

Path = tuple[str | int, ...]

# It stands for the value in the library's messages, since the value may be huge.
VALUE = "\ufffc"
UNIONS = ("anyOf", "oneOf")
DEFINITIONS = ("$defs", "definitions")
_ONE = (
    *("items", "additionalItems", "unevaluatedItems", "contains", "additionalProperties", "unevaluatedProperties"),
    *("propertyNames", "not", "if", "then", "else", "contentSchema"),
)
_LISTS = (*UNIONS, "allOf", "prefixItems", "items")
_MAPS = (*DEFINITIONS, "properties", "patternProperties", "dependentSchemas", "dependencies")
_FOR_UNNAMED = ("additionalProperties", "patternProperties", "unevaluatedProperties", "items", "prefixItems")
_DRAFT = re.compile(r"https?://json-schema\.org/(draft-0[467]|draft/2019-09|draft/2020-12)/schema#?")
# Under this name, a pattern escapes the library's own test of its syntax.
_PATTERN = "x-toolbound-pattern"


class Schema:
    def __init__(self, source: Json, *, typed: bool) -> None:
        """With `typed`, pydantic validates the input afterwards, so `pattern` and `multipleOf` are left to it."""
        from jsonschema_rs import ValidationError, ValidationErrorKind

        self.typed = typed
        self._source: Json = copied(source)
        parts = list(nodes(self._source))
        for node in parts:
            _prepare(node, typed)
        self._has_key_patterns = any("patternProperties" in node for node in parts)
        self._has_patterns = self._has_key_patterns
        try:
            for pattern in (each for node in parts for each in node.get("patternProperties") or ()):
                compiled(pattern)
            self._validator = self._compile({}, Matcher())
        except ValidationError as error:
            if isinstance(error.kind, ValidationErrorKind.Referencing):
                why = f"Its schema refers to what is not inside it. Nothing is fetched: use `$defs`. {error.message}"
                raise DefinitionError(why) from None
            where = ".".join(map(str, error.instance_path)).replace(_PATTERN, "pattern")
            what = error.message.replace(VALUE, "it")
            raise DefinitionError(f"Its schema is not valid JSON Schema, at `{where}`: {what}.") from None
        except ValueError as error:
            raise DefinitionError(f"Its schema is not valid JSON Schema: {error}.") from None

    def errors(self, data: Any, matcher: Matcher) -> list["ValidationError"]:
        # Patterns are matched within the time of one call, so a validator that has any serves that call alone.
        validator = self._compile(data, matcher) if self._has_patterns else self._validator
        return list(validator.iter_errors(data))

    def fields_beside(self, error: "ValidationError") -> list[str] | None:
        """The properties of the schema whose keyword gave the error, if that schema can be found."""
        for _, node in located(self._source, error.schema_path[:-1]):
            if isinstance(node, dict) and node.get("additionalProperties") is False:
                return list(node.get("properties") or ())
        return None

    def is_optional_field(self, error: "ValidationError") -> bool:
        """Whether the schema names the value's key, and does not require it. A map's entry or a list's item is none."""
        node: Any = self._source
        holder, name = None, None
        steps = iter(error.evaluation_path)
        for keyword in steps:
            if keyword == "properties":
                holder, name = node, next(steps, None)
                node = _inside(node, [keyword, name])
                continue
            name = None if keyword in _FOR_UNNAMED else name
            node = _inside(node, [keyword])
            node = referred_to(self._source, node) if keyword == "$ref" else node
        is_required = name in (_inside(holder, ["required"]) or ())
        return name is not None and error.instance_path[-1:] == [name] and not is_required

    def _compile(self, data: Any, matcher: Matcher) -> "Validator":
        from jsonschema_rs import RegexOptions, validator_for

        def pattern_keyword(parent: Json, pattern: str, path: object) -> _Keyword:
            self._has_patterns = True
            compiled(pattern)
            return _Keyword(partial(matcher.matches, pattern), f"does not match the pattern {pattern}")

        patterns = dict.fromkeys(("pattern", _PATTERN), pattern_keyword)
        keywords: dict[str, Any] = {"format": _format_keyword} if self.typed else patterns
        return validator_for(
            _with_keys_matched(self._source, data, matcher) if self._has_key_patterns else self._source,
            keywords=keywords,
            validate_formats=False,
            # This engine's time is linear. It gets lists of keys, which may be long.
            pattern_options=RegexOptions(size_limit=2**30),
            mask=VALUE,
            offline=True,
        )


def referred_to(root: Json, reference: object) -> Any:
    """The part of a schema that a `$ref` names by a pointer, an `$anchor` or an `$id`, or None."""
    base, _, fragment = unquote(str(reference)).partition("#")
    start = next((node for node in nodes(root) if node.get("$id") == base), root) if base else root
    if fragment and not fragment.startswith("/"):
        return next((node for node in nodes(start) if node.get("$anchor") == fragment), None)
    node: Any = start
    for part in fragment.split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        node = _inside(node, [int(key) if isinstance(node, list) and key.isdecimal() else key])
    return node


def _inside(node: Any, path: list[Any]) -> Any:
    """The part of a schema at this path, or None."""
    return next((found for _, found in located(node, path)), None)


class _Keyword:
    """A rule for strings, in the form that the library calls."""

    def __init__(self, accepts: Callable[[str], object], complaint: str) -> None:
        self._accepts = accepts
        self._complaint = complaint

    def validate(self, value: object) -> None:
        if isinstance(value, str) and not self._accepts(value):
            raise ValueError(f"{VALUE} {self._complaint}")


def _format_keyword(parent: Json, form: str, path: object) -> _Keyword:
    """Require dates in ISO format. pydantic would read "20240101" as seconds since 1970."""
    start = r"\d{4}-\d\d-\d\d" if form in ("date", "date-time") else ""
    return _Keyword(re.compile(start).match, f"is not an ISO {form}, which starts like 2026-01-31")


def _prepare(node: Json, typed: bool) -> None:
    for keyword in ("contentEncoding", "contentMediaType", *(("pattern", "multipleOf") if typed else ())):
        node.pop(keyword, None)
    if isinstance(node.get("pattern"), str):
        node[_PATTERN] = node.pop("pattern")
    if "$schema" in node and not _DRAFT.fullmatch(str(node["$schema"])):
        del node["$schema"]
    # People write `#/$defs/订单`, and the library takes only a proper URI.
    for keyword in ("$ref", "$id"):
        if isinstance(node.get(keyword), str):
            node[keyword] = quote(node[keyword], safe="%#/:?@!$&'()*+,;=")


def _with_keys_matched(source: Json, data: Any, matcher: Matcher) -> Json:
    """Replace each pattern for keys by the keys in `data` that it matches, since the library can't ask us about one."""
    schema: Json = copied(source)
    keys = set(_keys_in(data))
    for node in [node for node in nodes(schema) if isinstance(node.get("patternProperties"), dict)]:
        listed = {}
        for number, (pattern, part) in enumerate(node["patternProperties"].items()):
            matched = [re.sub(r"\W", _hex, key) for key in keys if matcher.matches(pattern, key)]
            # The first choice matches nothing. It keeps apart two patterns that match the same keys.
            listed["^(?:" + "|".join([f"{number}^", *matched]) + ")$"] = part
        node["patternProperties"] = listed
    return schema


def _hex(found: re.Match[str]) -> str:
    return rf"\x{{{ord(found[0]):x}}}"


def _keys_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _keys_in(item)


def nodes(node: Any) -> Iterator[Json]:
    """Each schema, before the schemas inside it. A property named `pattern` is not mistaken for a keyword."""
    if not isinstance(node, dict):
        return
    yield node
    for part in children(node):
        yield from nodes(part)


def children(node: Json) -> list[Any]:
    """The schemas directly inside this one."""
    parts: list[Any] = []
    for keyword, value in node.items():
        if isinstance(value, dict):
            parts += value.values() if keyword in _MAPS else [value] if keyword in _ONE else []
        elif isinstance(value, list) and keyword in _LISTS:
            parts += value
    return parts


def branches(error: "ValidationError") -> list[list["ValidationError"]]:
    """The errors of each branch, if the error is that no branch of a union fits."""
    from jsonschema_rs import ValidationErrorKind as Kind

    return error.kind.context if isinstance(error.kind, Kind.AnyOf | Kind.OneOfNotValid) else []


def wanted_types(error: "ValidationError") -> list[str]:
    return error.kind.value if error.kind.name == "type" else []


def choices(error: "ValidationError") -> list[Any] | None:
    """The values that an `enum` or a `const` allows, if the error is from one."""
    from jsonschema_rs import ValidationErrorKind as Kind

    if isinstance(error.kind, Kind.Enum):
        return error.kind.options
    return [error.kind.expected_value] if isinstance(error.kind, Kind.Constant) else None


def located(value: Any, steps: Sequence[str | int], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The places that one of the library's paths may mean, with their values, the likeliest first.

    It gives the keys "7", "007" and "+7" all as 7, and leaves out the key "".
    """
    if not steps:
        yield path, value
    elif isinstance(value, list) and isinstance(steps[0], int) and steps[0] < len(value):
        yield from located(value[steps[0]], steps[1:], (*path, steps[0]))
    elif isinstance(value, dict):
        for key in filter(value.__contains__, _spellings(steps[0])):
            yield from located(value[key], steps[1:], (*path, key))
    if isinstance(value, dict) and "" in value:
        yield from located(value[""], steps, (*path, ""))


def _spellings(step: str | int) -> Iterator[str]:
    if isinstance(step, str):
        return iter([step])
    return (sign + "0" * zeros + str(step) for zeros in range(32) for sign in ("", "+"))
