"""Reads an OpenAPI document, follows its references, and lists its operations."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from toolbound._core.errors import DefinitionError
from toolbound._core.text import digest, printable, shorten, whole_characters
from toolbound._core.values import Json

_METHODS = ("get", "head", "post", "put", "patch", "delete", "options", "trace")
_log = logging.getLogger("toolbound.openapi")


@dataclass(frozen=True)
class Operation:
    """`source` is the document's object for it, and `shared` holds the parameters of its whole path."""

    id: str
    method: str
    path: str
    source: Json
    shared: Any

    def __str__(self) -> str:
        return f"`{self.id}` ({self.method} {self.path})"


class ApiDocument:
    def __init__(self, spec: Mapping[str, Any] | str | os.PathLike[str]) -> None:
        self._root = _as_json(spec if isinstance(spec, Mapping) else _read(spec))
        _require_version(self._root)

    def operations(self) -> list[Operation]:
        """Each has an id of its own, so that allowing one never allows another."""
        found = list(self._operations())
        for suffix in (lambda each: each.method.lower(), lambda each: digest(each.path)[:8]):
            counts = Counter(each.id for each in found)
            found = [replace(each, id=f"{each.id}_{suffix(each)}") if counts[each.id] > 1 else each for each in found]
        return found

    def _operations(self) -> Iterator[Operation]:
        for path, listed in as_object(self._root.get("paths"), "`paths`").items():
            if path.startswith("x-"):
                continue
            as_object(listed, f"The path `{path}`")
            try:
                item = self.followed(listed, "It")
            except DefinitionError as error:
                note_left_out(f"The path `{path}`", error)
                continue
            for method in (key for key in item if key.lower() in _METHODS):
                source = as_object(item[method], f"`{method}` of the path `{path}`")
                name = source.get("operationId") or "_".join([method.lower(), *re.findall(r"\w+", path)])
                yield Operation(str(name), method.upper(), path, source, item.get("parameters"))

    def followed(self, value: Any, what: str) -> Json:
        """An object of the document, which may be given by reference."""
        found, seen = as_object(value, what), []
        while "$ref" in found:
            if (reference := found["$ref"]) in seen:
                raise DefinitionError(f"The `$ref` `{reference}` leads back to itself. Correct it.")
            seen.append(reference)
            beside = {key: part for key, part in found.items() if key != "$ref"}
            found = as_object(self.at(reference), f"`{reference}`") | beside
        return found

    def at(self, reference: object) -> Any:
        if not isinstance(reference, str) or not reference.startswith("#/"):
            raise DefinitionError(
                f"The `$ref` `{shorten(str(reference), 200)}` is no path within the document, and nothing is fetched. "
                "Bundle the document into one file."
            )
        found = self._root
        try:
            for step in reference.split("/")[1:]:
                key = unquote(step).replace("~1", "/").replace("~0", "~")
                found = found[int(key) if isinstance(found, list) else key]
        except (LookupError, TypeError, ValueError):
            raise DefinitionError(f"The `$ref` `{reference}` points to nothing. Define it, or correct it.") from None
        return found


def as_object(value: Any, what: str) -> Json:
    """Generators write null for an empty one."""
    if not isinstance(value, dict | None):
        raise DefinitionError(f"{what} must be an object, and is {shorten(repr(value), 60)}.")
    return value or {}


def note_left_out(what: str, why: object) -> None:
    _log.warning("%s", printable(f"{what} is left out. {why}"))


def _read(spec: object) -> Any:
    if not isinstance(spec, str | os.PathLike):
        raise DefinitionError("Give the document as a dict, such as `app.openapi()`, or as the path of a file.")
    if re.match(r"https?:/", os.fspath(spec)):
        raise DefinitionError("Nothing is fetched. Download the document, and give the path of the file.")
    try:
        data = Path(spec).read_bytes()
    except (OSError, ValueError) as error:
        raise DefinitionError(f"The file cannot be read: {getattr(error, 'strerror', error)}.") from None
    try:
        return json.loads(data)
    except UnicodeDecodeError as error:
        raise DefinitionError(f"It is not UTF-8, at byte {error.start}. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        if Path(spec).suffix.lower() == ".json":
            raise DefinitionError(f"It is not valid JSON: {error}.") from None

    from toolbound.openapi._yaml import parse_yaml

    return parse_yaml(data)


def _as_json(document: Any) -> Any:
    """A copy with only what JSON has. A dict may come from another YAML reader, with dates and numbers as keys."""

    def spelt(value: object) -> object:
        if isinstance(value, Mapping):
            return dict(value)
        return value.isoformat() if isinstance(value, date) else str(value)

    try:
        text = json.dumps(document, default=spelt, skipkeys=True, ensure_ascii=False)
        return json.loads(whole_characters(text), parse_constant=lambda _: None)
    except (ValueError, RecursionError):
        raise DefinitionError("It contains itself, or is nested too deeply. Use `$ref` for recursion.") from None


def _require_version(root: Any) -> None:
    if isinstance(root, dict) and "swagger" in root:
        raise DefinitionError(
            f"It is Swagger 2 (`swagger: {shorten(str(root['swagger']), 20)}`). "
            "Convert it to OpenAPI 3, for example with swagger2openapi."
        )
    if not isinstance(root, dict) or not re.match(r"3(\.|$)", str(root.get("openapi"))):
        raise DefinitionError("It is no OpenAPI 3 document, which has a field such as `openapi: 3.1.0` at its top.")
