"""Turns the document's schemas into JSON Schema for a request, with references into `$defs`."""

import re
from collections.abc import Iterator
from typing import Any

from toolbound._core.text import copied, digest, parse_json, to_json
from toolbound._core.values import Json
from toolbound._tools.foreign_schemas import make_valid
from toolbound._tools.schemas import UNIONS, nodes
from toolbound.openapi._document import ApiDocument

_DEFS = "#/$defs/"
_ONE = (
    "items",
    "contains",
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
    "not",
    "if",
    "then",
    "else",
)
_COMBINED = (*UNIONS, "allOf")
_MAPS = ("properties", "patternProperties", "dependentSchemas")
# Any other keyword, such as `title`, `xml` or an extension, costs tokens and tells the model nothing.
_PLAIN = {
    *("type", "format", "description", "default", "enum", "const", "required", "dependentRequired", "pattern"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"),
    *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains", "minProperties", "maxProperties"),
    *("contentMediaType", "contentEncoding", "deprecated"),
}
_LONGEST_EXAMPLE = 200
_IS_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?").fullmatch


class Definitions:
    """Each schema that is referred to is converted once, however many tools use it."""

    def __init__(self, document: ApiDocument) -> None:
        self._document = document
        self._references: dict[str, str] = {}
        self._converted: dict[str, Json] = {}
        self._uses: dict[str, list[str]] = {}

    def convert(self, source: Any) -> Json:
        schema = self._node(source)
        schema = schema if isinstance(schema, dict) else {} if schema else {"not": {}}
        make_valid(schema)
        return schema

    def resolve(self, reference: str) -> Json:
        """What a converted schema's `$ref` stands for."""
        name = reference.removeprefix(_DEFS)
        if name not in self._converted:
            schema = self.convert(self._document.at(self._references[name]))
            self._converted[name], self._uses[name] = schema, _names_in(schema)
        return self._converted[name]

    def complete(self, schema: Json) -> Json:
        """The schema with the definitions that it uses, and no others."""
        used: Json = {}
        left = _names_in(schema)
        for name in left:
            if name not in used:
                used[name] = self.resolve(name)
                left += self._uses[name]
        return schema | {"$defs": used} if used else schema

    def parts(self, schema: Json) -> list[Json]:
        """The schema, and all that describe the same value through `$ref`, `allOf` or a union."""
        found = [schema]
        for node in found:
            inner = [part for keyword in _COMBINED for part in node.get(keyword, ())]
            inner += [self.resolve(node["$ref"])] if "$ref" in node else []
            found += [part for part in inner if isinstance(part, dict) and not any(part is each for each in found)]
        return found

    def _node(self, source: Any, read_only: frozenset[str] = frozenset()) -> Json | bool:
        if not isinstance(source, dict):
            return source if isinstance(source, bool) else {}
        # One part of an `allOf` may require a field that another marks as read-only.
        read_only = read_only.union(self._read_only_fields(source))
        node: Json = {}
        for keyword, value in source.items():
            if keyword.startswith(("min", "max")) and keyword in _PLAIN and isinstance(value, str):
                # A quoted bound is invalid, and would be dropped.
                node[keyword] = parse_json(value) if _IS_NUMBER(value) else None
            elif keyword in _PLAIN:
                node[keyword] = copied(value)
            elif keyword == "$ref":
                node[keyword] = _DEFS + self._name(value)
            elif keyword in (*_COMBINED, "prefixItems", "items") and isinstance(value, list):
                node[keyword] = [self._node(part, read_only if keyword in _COMBINED else frozenset()) for part in value]
            elif keyword in _ONE:
                node[keyword] = self._node(value)
            elif keyword in _MAPS and isinstance(value, dict):
                node[keyword] = {key: self._node(part) for key, part in value.items() if key not in read_only}
        if isinstance(node.get("required"), list):
            node["required"] = [key for key in dict.fromkeys(map(str, node["required"])) if key not in read_only]
        # Generators write `oneOf` for branches that overlap, and leave the choice to a discriminator.
        if "oneOf" in node and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")
        examples = [source["example"]] if "example" in source else source.get("examples")
        if isinstance(examples, list) and len(to_json(examples)) <= _LONGEST_EXAMPLE:
            node["examples"] = examples
        return _or_null(node) if source.get("nullable") is True else node

    def _name(self, reference: Any) -> str:
        self._document.at(reference)
        name = re.sub(r"[^\w.-]", "_", reference.rpartition("/")[2], flags=re.ASCII)
        if self._references.setdefault(name, reference) != reference:
            name = f"{name}_{digest(reference)[:8]}"
            self._references[name] = reference
        return name

    def _read_only_fields(self, source: Json) -> Iterator[str]:
        if not source.keys() & {"properties", "required", "allOf"}:
            return
        for part in self._merged(source):
            for key, field in part["properties"].items() if isinstance(part.get("properties"), dict) else ():
                if any(each.get("readOnly") is True for each in self._merged(field)):
                    yield key

    def _merged(self, source: Any) -> list[Json]:
        """The document's schemas that all hold for a value, through `$ref` and `allOf`."""
        found = [source] if isinstance(source, dict) else []
        for node in found:
            inner = node["allOf"] if isinstance(node.get("allOf"), list) else []
            inner = [*inner, self._document.at(node["$ref"])] if "$ref" in node else inner
            found += [part for part in inner if isinstance(part, dict) and not any(part is each for each in found)]
        return found


def _or_null(node: Json) -> Json:
    if node.keys() & {"$ref", "const", *_COMBINED}:
        notes: Json = {key: node.pop(key) for key in ("description", "default") if key in node}
        return {"anyOf": [node, {"type": "null"}], **notes}
    if isinstance(node.get("type"), str) and node["type"] != "null":
        node["type"] = [node["type"], "null"]
    if isinstance(node.get("enum"), list) and None not in node["enum"]:
        node["enum"].append(None)
    return node


def _names_in(schema: Json) -> list[str]:
    return [node["$ref"].removeprefix(_DEFS) for node in nodes(schema) if "$ref" in node]
