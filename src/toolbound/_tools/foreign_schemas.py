"""Adapts names and schemas that others wrote: those of an MCP server, or of an OpenAPI document."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from toolbound._core.text import digest
from toolbound._core.values import Json
from toolbound._tools.patterns import BadPattern, compiled
from toolbound._tools.schemas import UNIONS, nodes
from toolbound.history._rules.schemas import metaschema


def legal_names(
    originals: Collection[str], *, most: int, also: str = "", taken: Collection[str] = ()
) -> dict[str, str]:
    """A distinct legal name for each original. Legal names are kept, and the order of the list does not matter."""
    plain = {name: re.sub(f"[^a-zA-Z0-9_{also}-]", "_", name) for name in originals}
    wanted = Counter(plain.values())
    chosen = {}
    for name, legal in plain.items():
        is_distinct = legal == name or (wanted[legal] == 1 and legal.strip("_"))
        fits = is_distinct and 0 < len(legal) <= most and legal not in taken
        chosen[name] = legal if fits else f"{legal[: most - 9]}_{digest(name, len(taken))[:8]}"
    return chosen


def make_valid(schema: Json) -> None:
    """Respell the schema in draft 2020-12, in place, and remove what is invalid."""
    parts = list(nodes(schema))
    for node in parts:
        _modernise(node)
        _drop_foreign_patterns(node)
    if not metaschema().is_valid(schema):
        # Fix inner schemas first, so that an error removes one keyword and not everything around it.
        for node in reversed(parts):
            for keyword in {str(error.instance_path[0]) for error in metaschema().iter_errors(node)}:
                del node[keyword]


def fields_of(node: Any, resolve: Callable[[str], Any], within: tuple[int, ...] = ()) -> tuple[Json, list[str]]:
    """Every property that any branch names, and those that are always required."""
    if not isinstance(node, dict) or id(node) in within:
        return {}, []
    within = (*within, id(node))
    properties, required = dict(node.get("properties", {})), list(node.get("required", []))
    for part in [*node.get("allOf", []), *([resolve(node["$ref"])] if "$ref" in node else [])]:
        more, needed = fields_of(part, resolve, within)
        properties, required = more | properties, required + needed
    choices: dict[str, list[Any]] = {}
    for branch in (branch for keyword in UNIONS for branch in node.get(keyword, [])):
        for key, part in fields_of(branch, resolve, within)[0].items():
            if part not in choices.setdefault(key, []):
                choices[key].append(part)
    for key, parts in choices.items():
        properties.setdefault(key, parts[0] if len(parts) == 1 else {"anyOf": parts})
    return properties, list(dict.fromkeys(required))


def add_note(node: Json, words: str) -> None:
    node["description"] = f"{node.get('description') or ''} {words}".strip()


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
        add_note(node, f"Must match the pattern {node.pop('pattern')}")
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
