"""Puts each argument in its place in an HTTP request."""

import uuid
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from toolbound._core.text import to_json
from toolbound._core.values import Json
from toolbound._tools.validation import InvalidInput
from toolbound.openapi._inputs import FORM, MULTIPART, Argument, Inputs
from toolbound.openapi._paths import PathTemplate, encoded

_DELIMITERS = {"spaceDelimited": " ", "pipeDelimited": "|"}
_Pairs = Iterator[tuple[str, str]]


class ApiRequest(NamedTuple):
    """`target` is the encoded path and query, to go after the base URL."""

    method: str
    target: str
    body: bytes | None = None
    media_type: str = ""


def request_for(
    method: str, path: PathTemplate, others: Sequence[PathTemplate], inputs: Inputs, data: Json
) -> ApiRequest:
    """Raises `InvalidInput` for a value that would not stay in its place."""
    in_path, query = {}, list[tuple[str, str]]()
    for key, each in inputs.arguments.items():
        if each.place == "path":
            in_path[str(each.name)] = _in_path(key, each, data.get(key))
        elif each.place == "query":
            _require_own_keys(key, inputs, data.get(key))
            query += _pairs(each, data.get(key))
    target = path.filled(in_path, others) + (f"?{urlencode(query, quote_via=quote)}" if query else "")
    return ApiRequest(method, target, *_body(inputs, data))


def body_fields(inputs: Inputs, data: Json) -> Json:
    """The arguments that go in the body, by the API's names."""
    rest = {key: value for key, value in data.items() if key not in inputs.arguments}
    named = {each.name: data[key] for key, each in inputs.arguments.items() if each.place == "body" and key in data}
    return (rest if inputs.body and inputs.body.rest is not False else {}) | {n or "": v for n, v in named.items()}


def _in_path(key: str, argument: Argument, value: Any) -> str:
    items = _items(value) if isinstance(value, list | dict) and argument.style != "json" else [value]
    texts = ["" if item is None else _text(item) for item in items or [None]]
    return ",".join(encoded(key, text, has_slashes=argument.has_slashes) for text in texts)


def _require_own_keys(key: str, inputs: Inputs, value: Any) -> None:
    """An exploded object's keys become parameters, so they could set any other."""
    own = inputs.arguments[key]
    if isinstance(value, dict) and own.style == "form" and own.explodes:
        taken = {each.name for each in inputs.arguments.values() if each is not own}
        for name in (name for name in value if name not in own.keys and (own.keys or name in taken)):
            raise InvalidInput([((key,), f"it cannot have the field {name!r}")])


def _pairs(argument: Argument, value: Any) -> _Pairs:
    name = str(argument.name)
    if value is None or value in ([], {}):
        return
    # In a form, an object is sent as JSON unless the document says otherwise.
    if argument.style == "json" or (isinstance(value, dict) and (argument.place, argument.style) == ("body", "form")):
        yield name, to_json(value)
    elif argument.style == "deepObject" or not isinstance(value, list | dict):
        yield from _bracketed(name, value)
    elif not argument.explodes:
        yield name, _DELIMITERS.get(argument.style, ",").join(map(_text, _items(value)))
    elif isinstance(value, list):
        yield from ((name, _text(item)) for item in value if item is not None)
    else:
        yield from (pair for key, item in value.items() for pair in _pairs(Argument("body", key, {}, False), item))


def _bracketed(name: str, value: Any) -> _Pairs:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _bracketed(f"{name}[{key}]", item)
    elif value is not None:
        yield name, _text(value)


def _items(value: list[Any] | Json) -> list[Any]:
    return value if isinstance(value, list) else [each for pair in value.items() for each in pair]


def _text(value: Any) -> str:
    if isinstance(value, float):
        # JSON Schema takes 7.0 for an integer, and servers do not. Nor do all of them read 1e-07.
        return f"{Decimal(repr(value)):f}".removesuffix(".0")
    return value if isinstance(value, str) else to_json(value)


def _body(inputs: Inputs, data: Json) -> tuple[bytes | None, str]:
    body, fields = inputs.body, body_fields(inputs, data)
    if not body or not (fields or body.is_required):
        return None, ""
    is_whole = any(each.name is None for each in body.arguments)
    value: Any = fields.get("") if is_whole else fields
    if body.media_type.endswith("json"):
        return to_json(value).encode(), body.media_type
    if body.media_type not in (FORM, MULTIPART):
        return str(value).encode(), f"{body.media_type}; charset=utf-8"
    known = {each.name: each for each in body.arguments}
    pairs = [
        pair
        for name, item in value.items()
        for pair in _pairs(known.get(name, Argument("body", name, {}, False)), item)
    ]
    return (urlencode(pairs).encode(), FORM) if body.media_type == FORM else _multipart(pairs)


def _multipart(pairs: list[tuple[str, str]]) -> tuple[bytes, str]:
    boundary = uuid.uuid4().hex
    # These are the escapes that browsers use.
    escapes = str.maketrans({'"': "%22", "\r": "%0D", "\n": "%0A", "\\": "%5C"})
    parts = (
        f'--{boundary}\r\nContent-Disposition: form-data; name="{name.translate(escapes)}"\r\n\r\n{text}\r\n'
        for name, text in pairs
    )
    return f"{''.join(parts)}--{boundary}--\r\n".encode(), f"{MULTIPART}; boundary={boundary}"
