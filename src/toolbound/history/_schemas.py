"""The rules for a tool's input schema."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any

from toolbound._core.values import Json
from toolbound.history._findings import DROP, Fault, Fix, Path, put, quote
from toolbound.history._values import as_text

_is_legal_key = re.compile(r"[a-zA-Z0-9_.-]{1,64}").fullmatch
_COMBINATORS = ("oneOf", "allOf", "anyOf")


def subschemas(schema: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """A schema and all the schemas within it, of the kinds that strict mode knows."""
    yield path, schema
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        if keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
            for name, part in value.items():
                yield from subschemas(part, (*path, keyword, name))
        elif keyword in (*_COMBINATORS, "prefixItems") and isinstance(value, list):
            for index, part in enumerate(value):
                yield from subschemas(part, (*path, keyword, index))
        elif keyword in ("items", "additionalProperties") and isinstance(value, dict):
            yield from subschemas(value, (*path, keyword))


def schema_faults(tool: Json, path: Path) -> Iterator[Fault]:
    schema, at, of = tool.get("input_schema"), (*path, "input_schema"), f"of tool {quote(tool.get('name'))}"
    if not isinstance(schema, dict):
        yield Fault("schema_root", at, f"The schema {of} is {'missing' if schema is None else 'not an object'}.")
        return
    if schema.get("type") != "object":
        # Input is always an object, so a schema that does not say otherwise loses nothing by saying so.
        implied = "type" not in schema and "$ref" not in schema
        fix = put((*at, "type"), "object", 'Added `"type": "object"`.') if implied else None
        yield Fault("schema_root", at, f"The schema {of} does not describe an object.", fix)
    if invalid := _metaschema_errors(json.dumps(schema, default=str, skipkeys=True)):
        for where, problem in invalid:
            cause = f"The schema {of} is not valid JSON Schema: {quote(problem)}."
            yield Fault("schema_invalid", (*at, *where), cause, _without_old_required(schema, at, where))
        return
    if keyword := next((keyword for keyword in _COMBINATORS if keyword in schema), None):
        cause = f"The schema {of} has `{keyword}` at its root."
        yield Fault("schema_root_union", (*at, keyword), cause, _without_root_union(tool, path, keyword))
    for key in schema.get("properties") or ():
        if not _is_legal_key(str(key)):
            yield Fault("schema_property_name", (*at, "properties"), f"The API refuses parameter {quote(key)} {of}.")


@lru_cache(maxsize=1024)
def _metaschema_errors(schema_json: str) -> list[tuple[Path, str]]:
    """Cached, since the same tools are checked again and again and this takes a millisecond or two."""
    from jsonschema import Draft202012Validator

    # The SDK's own types let these two be null.
    schema = {k: v for k, v in json.loads(schema_json).items() if v is not None or k not in ("properties", "required")}
    errors = Draft202012Validator(Draft202012Validator.META_SCHEMA).iter_errors(schema)
    return list({tuple(error.absolute_path): error.message for error in errors}.items())


def _without_old_required(schema: Json, at: Path, where: Path) -> Fix | None:
    """Draft 3 had `required: true` on the property itself."""
    parts = dict(subschemas(schema))
    owner = parts.get(where[:-1])
    if where[-1:] != ("required",) or not isinstance(owner, dict) or not isinstance(owner["required"], bool):
        return None
    edits: dict[Path, Any] = {(*at, *where): DROP}
    if owner["required"] and where[-3:-2] == ("properties",):
        parent = parts[where[:-3]]
        listed = parent["required"] if isinstance(parent.get("required"), list) else []
        marked = [k for k, p in parent["properties"].items() if isinstance(p, dict) and p.get("required") is True]
        edits[*at, *where[:-3], "required"] = [*listed, *(key for key in marked if key not in listed)]
    return Fix("Left `required` to the parent's list.", edits)


def _without_root_union(tool: Json, path: Path, keyword: str) -> Fix:
    schema = tool["input_schema"]
    properties = dict(schema.get("properties") or {})
    for branch in schema[keyword]:
        for name, part in branch.get("properties", {}).items() if isinstance(branch, dict) else ():
            known = properties.setdefault(name, part)
            if known != part and name not in (schema.get("properties") or {}):
                properties[name] = {"anyOf": [known, part]}
    mended = {key: value for key, value in schema.items() if key != keyword} | {"properties": properties}
    rule = f"The input must also satisfy this JSON Schema: {as_text({keyword: schema[keyword]})}"
    description = f"{tool.get('description') or ''}\n\n{rule}".lstrip()
    done = f"Moved `{keyword}` into the description. Go on validating calls against the original."
    return Fix(done, {(*path, "input_schema"): mended, (*path, "description"): description})


def strict_faults(schema: Json, path: Path, owner: str) -> Iterator[Fault]:
    for at, part in subschemas(schema, path):
        if not isinstance(part, dict):
            yield Fault("strict_schema", at, f"{owner} is strict, and takes a value of any type.")
        elif part.get("type") == "object" and part.get("additionalProperties") is not False:
            cause = f"{owner} is strict, and has an object without `additionalProperties: false`."
            yield Fault("strict_schema", at, cause)
        elif not str(part.get("$ref", "#")).startswith("#"):
            yield Fault("strict_schema", at, f"{owner} is strict, and refers to another document.")
    if is_recursive(schema):
        yield Fault("strict_recursive", path, f"{owner} is strict, and its schema refers to itself.")


def is_recursive(schema: Json) -> bool:
    refers: dict[str, set[str]] = {}
    for at, part in subschemas(schema):
        if isinstance(part, dict) and isinstance(part.get("$ref"), str):
            owner = f"#/{at[0]}/{at[1]}" if at[:1] in (("$defs",), ("definitions",)) else "#"
            refers.setdefault(owner, set()).add(part["$ref"])
    try:
        TopologicalSorter(refers).prepare()
    except CycleError:
        return True
    return False


def count_parameters(schema: Json) -> tuple[int, int]:
    """How many parameters are optional, and how many have a union type."""
    optional = unions = 0
    for _, part in subschemas(schema):
        properties = part.get("properties") if isinstance(part, dict) else None
        for name, value in properties.items() if isinstance(properties, dict) else ():
            optional += not (isinstance(part.get("required"), list) and name in part["required"])
            unions += isinstance(value, dict) and ("anyOf" in value or isinstance(value.get("type"), list))
    return optional, unions
