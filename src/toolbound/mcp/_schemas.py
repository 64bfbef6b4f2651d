"""Derives two schemas from a server's input schema: one that we can enforce, and one that the API accepts."""

import copy
import re
from collections.abc import Collection
from typing import Any

from toolbound._core.errors import DefinitionError
from toolbound._core.text import digest, shorten, to_json
from toolbound._core.values import Json
from toolbound._tools.patterns import BadPattern, compiled
from toolbound._tools.schemas import DEFINITIONS, UNIONS, Schema, nodes
from toolbound.history._rules.schemas import metaschema


def legal_names(
    originals: Collection[str], *, most: int, also: str = "", taken: Collection[str] = ()
) -> dict[str, str]:
    """A distinct legal name for each original. Legal names are kept, and the order of the list does not matter."""
    plain = {name: re.sub(f"[^a-zA-Z0-9_{also}-]", "_", name) for name in originals}
    wanted = list(plain.values())
    chosen = {}
    for name, legal in plain.items():
        is_distinct = legal == name or (wanted.count(legal) == 1 and legal.strip("_"))
        fits = is_distinct and 0 < len(legal) <= most and legal not in taken
        chosen[name] = legal if fits else f"{legal[: most - 9]}_{digest(name, len(taken))[:8]}"
    return chosen


def enforceable(original: Json) -> Json:
    """The same rules in draft 2020-12, less those that cannot be checked here, which are left to the server."""
    schema = copy.deepcopy(original)
    parts = list(nodes(schema))
    for node in parts:
        _modernise(node)
        _drop_foreign_patterns(node)
    if not metaschema().is_valid(schema):
        # Fix inner schemas first, so that an error removes one keyword and not everything around it.
        for node in reversed(parts):
            for keyword in {str(error.instance_path[0]) for error in metaschema().iter_errors(node)}:
                del node[keyword]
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
                _note(flat, f"Give one of these sets of fields: {shorten(to_json(choices), 1000)}.")
    for key, part in properties.items():
        # A Chinese key becomes underscores and a hash, so put the original name in the description for the model.
        if keys[key] != key and isinstance(part, dict):
            _note(part, f"This is the field `{key}`.")
    flat["properties"] = {keys[key]: part for key, part in properties.items()}
    return {"type": "object", **flat, "required": [keys.get(key, key) for key in required]}, originals


def _fields(node: Any, root: Json, within: tuple[int, ...] = ()) -> tuple[Json, list[str]]:
    """Every property that any branch names, and those that are always required."""
    if not isinstance(node, dict) or id(node) in within:
        return {}, []
    within = (*within, id(node))
    properties, required = dict(node.get("properties", {})), list(node.get("required", []))
    for part in [*node.get("allOf", []), *([_resolve(root, node["$ref"])] if "$ref" in node else [])]:
        more, needed = _fields(part, root, within)
        properties, required = more | properties, required + needed
    choices: dict[str, list[Any]] = {}
    for branch in (branch for keyword in UNIONS for branch in node.get(keyword, [])):
        for key, part in _fields(branch, root, within)[0].items():
            if part not in choices.setdefault(key, []):
                choices[key].append(part)
    for key, parts in choices.items():
        properties.setdefault(key, parts[0] if len(parts) == 1 else {"anyOf": parts})
    return properties, list(dict.fromkeys(required))


def _modernise(node: Json) -> None:
    node.pop("$schema", None)
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if node.get(flag) is True and bound in node:
            node[flag] = node.pop(bound)
    if isinstance(node.get("dependencies"), dict):
        for key, rule in node.pop("dependencies").items():
            node.setdefault("dependentRequired" if isinstance(rule, list) else "dependentSchemas", {})[key] = rule
    if isinstance(properties := node.get("properties"), dict):
        required = node["required"] if isinstance(node.get("required"), list) else []
        for key, part in properties.items():
            if not isinstance(part, dict | bool):
                properties[key] = {}
            elif isinstance(part, dict) and part.get("required") is True:
                required.append(key)
        if required:
            node["required"] = list(dict.fromkeys(map(str, required)))


def _drop_foreign_patterns(node: Json) -> None:
    if isinstance(node.get("pattern"), str) and not _compiles(node["pattern"]):
        _note(node, f"Must match the pattern {node.pop('pattern')}")
    if isinstance(patterns := node.get("patternProperties"), dict) and not all(map(_compiles, patterns)):
        node["patternProperties"] = {pattern: part for pattern, part in patterns.items() if _compiles(pattern)}
        # The keys that the pattern let in would now count as extra.
        node.pop("additionalProperties", None)
        node.pop("unevaluatedProperties", None)


def _compiles(pattern: str) -> bool:
    try:
        compiled(pattern)
    except BadPattern:
        return False
    return True


def _note(node: Json, words: str) -> None:
    node["description"] = f"{node.get('description') or ''} {words}".strip()


def _resolve(root: Json, reference: str) -> Any:
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        return Registry().resolver_with_root(DRAFT202012.create_resource(root)).lookup(reference).contents
    except (Unresolvable, ValueError, TypeError):
        return None
