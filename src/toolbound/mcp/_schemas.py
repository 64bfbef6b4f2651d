"""Derives two schemas from a server's input schema: one that we can enforce, and one that the API accepts."""

import copy
import re
from functools import partial
from typing import Any

from toolbound._core.errors import DefinitionError
from toolbound._core.text import shorten, to_json
from toolbound._core.values import Json
from toolbound._tools.foreign_schemas import add_note, fields_of, legal_names, make_valid
from toolbound._tools.schemas import DEFINITIONS, UNIONS, Schema, nodes


def enforceable(original: Json) -> Json:
    """The same rules in draft 2020-12, less those that cannot be checked here, which are left to the server."""
    schema = copy.deepcopy(original)
    make_valid(schema)
    parts = list(nodes(schema))
    for node in parts:
        if "$ref" in node and _resolve(schema, node["$ref"]) is None:
            del node["$ref"]
    try:
        Schema(schema, typed=False)
    except DefinitionError:
        # Each part is valid by now, so the fault is in how they refer to each other, or in what they refer to.
        for node in parts:
            for keyword in ("$id", "$ref", "$dynamicRef"):
                node.pop(keyword, None)
    return schema


def for_api(schema: Json) -> tuple[Json, dict[str, str]]:
    """A plain object with legal keys, and the original of each key that was changed."""
    is_compound = any(keyword in schema for keyword in (*UNIONS, "allOf", "$ref"))
    shown = copy.deepcopy(schema)
    keys = legal_names(_fields(schema, schema)[0], most=64, also=".")
    originals = {legal: key for key, legal in keys.items() if legal != key}
    if not is_compound and not originals:
        return shown, {}

    # The root is about to be flattened, so references into it are redirected to a copy.
    inward = [n for n in nodes(shown) if re.match(r"#($|/(?!\$defs/|definitions/))", n.get("$ref", ""))]
    properties, required = _fields(shown, shown)
    for node in inward:
        node["$ref"] = "#/$defs/original_input" + node["$ref"][1:]
    flat = {key: shown[key] for key in ("description", *DEFINITIONS) if key in shown}
    if inward:
        root = {key: part for key, part in shown.items() if key not in (*DEFINITIONS, "$id")}
        flat["$defs"] = flat.get("$defs", {}) | {"original_input": root}
    if not is_compound and "patternProperties" not in shown and "additionalProperties" in shown:
        flat["additionalProperties"] = shown["additionalProperties"]
    for keyword in UNIONS:
        if keyword in schema:
            choices = [[keys.get(key, key) for key in _fields(branch, schema)[1]] for branch in schema[keyword]]
            if all(choices):
                add_note(flat, f"Give one of these sets of fields: {shorten(to_json(choices), 1000)}.")
    for key, part in properties.items():
        # A Chinese key becomes underscores and a hash, so put the original name in the description for the model.
        if keys[key] != key and isinstance(part, dict):
            add_note(part, f"This is the field `{key}`.")
    flat["properties"] = {keys[key]: part for key, part in properties.items()}
    return {"type": "object", **flat, "required": [keys.get(key, key) for key in required]}, originals


def _fields(node: Any, root: Json) -> tuple[Json, list[str]]:
    return fields_of(node, partial(_resolve, root))


def _resolve(root: Json, reference: str) -> Any:
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        return Registry().resolver_with_root(DRAFT202012.create_resource(root)).lookup(reference).contents
    except (Unresolvable, ValueError, TypeError):
        return None
