"""Reads YAML as OpenAPI means it: keys are text, and so are `no`, `on`, `12:30` and dates."""

import re
from typing import Any

import yaml

from toolbound._core.errors import DefinitionError

_MOST_DEPTH = 200
# How many values the aliases may add. Each can repeat the ones before it, so a few lines can stand for billions.
_MOST_REPEATED = 2_000_000
_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,3})?",
    "merge": r"<<",
}
_Base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _YamlLoader(_Base):  # type: ignore[misc]
    yaml_implicit_resolvers = {  # noqa: RUF012 (the library's own way to set them)
        None: [(_TAG + kind, re.compile(rf"(?:{form})\Z")) for kind, form in _SCALARS.items()]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[str, Any]:
        self.flatten_mapping(node)
        return {self.construct_scalar(key): self.construct_object(value, deep) for key, value in node.value}

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Apply the merges. A key that is written twice is refused, since the first would be lost in silence."""
        seen = set()
        for key, _ in node.value:
            if (name := self.construct_scalar(key)) in seen and name != "<<":
                raise yaml.MarkedYAMLError(problem=f"the key `{name}` appears twice", problem_mark=key.start_mark)
            seen.add(name)
        super().flatten_mapping(node)
        node.value = list({key.value: (key, value) for key, value in node.value}.values())


def parse_yaml(data: bytes) -> Any:
    try:
        _require_bounded(data)
        return yaml.load(data, _YamlLoader)
    except yaml.MarkedYAMLError as error:
        where = f", at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = (
            " Indent with spaces, not tabs." if "cannot start any token" in str(error.problem) and b"\t" in data else ""
        )
        raise DefinitionError(f"It is not valid YAML{where}: {error.problem}.{hint}") from None
    except yaml.reader.ReaderError as error:
        raise DefinitionError(
            f"It cannot be read at byte {error.position}: {error.reason}. Save it as UTF-8."
        ) from None
    except DefinitionError:
        raise
    except (ValueError, KeyError, AttributeError, TypeError):
        raise DefinitionError("It has a value that does not fit its YAML tag, or a number that is too long.") from None


def _require_bounded(data: bytes) -> None:
    """Go through the events first, because the library builds values by recursion, and expands whatever it is given."""
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    count = repeated = 0
    for event in yaml.parse(data, _YamlLoader):
        if isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // 100
            count += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        elif isinstance(event, yaml.AliasEvent):
            count += sizes.get(event.anchor, 0)
            repeated += sizes.get(event.anchor, 0)
        if len(opened) > _MOST_DEPTH:
            raise DefinitionError(f"It is nested too deeply, at line {_line(event)}.")
        if repeated > _MOST_REPEATED:
            raise DefinitionError(f"Its aliases repeat too much, at line {_line(event)}. Use `$ref`.")


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1
