"""The rules for a tool's input schema."""

import copy
import json
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING, Any

from toolbound._core.values import Json
from toolbound.history._findings import Fault, Fix, Path, put, quote
from toolbound.history._values import as_text

if TYPE_CHECKING:
    from jsonschema_rs import Validator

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
        # A tool's input is always an object, so adding the type to a schema that has none changes nothing.
        implied = "type" not in schema and "$ref" not in schema
        fix = put((*at, "type"), "object", 'Added `"type": "object"`.') if implied else None
        yield Fault("schema_root", at, f"The schema {of} does not describe an object.", fix)
    if invalid := _metaschema_errors(json.dumps(schema, default=str, skipkeys=True)):
        fix = _without_old_required(schema, at)
        for where, problem in invalid:
            cause = f"The schema {of} is not valid JSON Schema: {quote(problem)}."
            yield Fault("schema_invalid", (*at, *where), cause, fix if where[-1:] == ("required",) else None)
        return
    if keyword := next((keyword for keyword in _COMBINATORS if keyword in schema), None):
        cause = f"The schema {of} has `{keyword}` at its root."
        yield Fault("schema_root_union", (*at, keyword), cause, _without_root_union(tool, path, keyword))
    for key in schema.get("properties") or ():
        if not _is_legal_key(str(key)):
            yield Fault("schema_property_name", (*at, "properties"), f"The API refuses parameter {quote(key)} {of}.")


@lru_cache(maxsize=4096)
def _metaschema_errors(schema_json: str) -> list[tuple[Path, str]]:
    """Cached, since the same tools are checked again and again."""
    # The SDK's own types let these two be null.
    schema = {k: v for k, v in json.loads(schema_json).items() if v is not None or k not in ("properties", "required")}
    try:
        return list({tuple(error.instance_path): error.message for error in metaschema().iter_errors(schema)}.items())
    except ValueError:
        # It has a lone surrogate, or is nested too deeply to tell. Other rules speak of those.
        return []


@cache
def metaschema() -> "Validator":
    """The validator of schemas in draft 2020-12."""
    from jsonschema_rs import validator_for

    return validator_for({"$ref": "https://json-schema.org/draft/2020-12/schema"}, validate_formats=False, offline=True)


def _without_old_required(schema: Json, at: Path) -> Fix | None:
    """Convert draft 3's `required: true` on a property into the parent's `required` list."""
    mended = copy.deepcopy(schema)
    parts = dict(subschemas(mended))
    flags = {
        w: part.pop("required")
        for w, part in parts.items()
        if type(part) is dict and type(part.get("required")) is bool
    }
    for where, required in flags.items():
        if required and where[-2:-1] == ("properties",):
            listed = parts[where[:-2]].setdefault("required", [])
            if isinstance(listed, list) and where[-1] not in listed:
                listed.append(where[-1])
    return put(at, mended, "Left `required` to each parent's list.") if flags else None


def _without_root_union(tool: Json, path: Path, keyword: str) -> Fix:
    schema = tool["input_schema"]
    by_reference = {"/".join(["#", *map(str, where)]): part for where, part in subschemas(schema)}
    branches = [by_reference.get(b.get("$ref", ""), b) for b in schema[keyword] if isinstance(b, dict)]
    own = schema.get("properties") or {}
    properties, required = dict(own), list(schema.get("required") or ())
    for branch in (branch for branch in branches if isinstance(branch, dict)):
        for name, part in (branch.get("properties") or {}).items():
            if (known := properties.setdefault(name, part)) != part and name not in own:
                properties[name] = {"allOf" if keyword == "allOf" else "anyOf": [known, part]}
        if keyword == "allOf":
            required += [name for name in branch.get("required") or () if name not in required]
    mended = {key: value for key, value in schema.items() if key != keyword} | {"properties": properties}
    mended |= {"required": required} if required else {}
    rule = f"The input must also satisfy this JSON Schema: {as_text({keyword: schema[keyword]})}"
    description = f"{tool.get('description') or ''}\n\n{rule}".lstrip()
    done = f"Moved `{keyword}` into the description. Go on validating calls against the original."
    return Fix(done, {(*path, "input_schema"): copy.deepcopy(mended), (*path, "description"): description})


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
