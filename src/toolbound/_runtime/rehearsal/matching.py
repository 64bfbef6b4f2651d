"""Tells whether a call is one that was recorded, however its input is spelled."""

import glob
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from toolbound._core.fingerprints import meaning
from toolbound._core.text import parse_container
from toolbound._core.values import Json
from toolbound._runtime.rehearsal.prose import is_reworded
from toolbound._runtime.rehearsal.turns import Recorded
from toolbound._tools.preview import as_shown
from toolbound._tools.redaction import MASK
from toolbound._tools.spec import Spec

_ABSENT = object()


class Gap(NamedTuple):
    """The paths at which two inputs differ. Those in `prose` are free text, which differs every time."""

    values: tuple[str, ...] = ()
    prose: tuple[str, ...] = ()


def gap_between(tool: Spec | None, recorded: Recorded, old: Json, new: Json) -> Gap:
    """`old` is the recorded call's input, or its edit. This may run the tool's validators, and so blocks."""
    schema = tool.held_to.schema if tool else {}
    properties = schema.get("properties") or {}
    defaults = {key: part["default"] for key, part in properties.items() if type(part) is dict and "default" in part}
    # A value that the model left out was the default of its day.
    old = defaults | {key: value for key, value in recorded.defaults.items() if key in properties} | old
    pairs = [(old, defaults | new)]
    # A validator is the application's code, and an old input may no longer fit.
    with suppress(Exception):
        if tool and meaning(old) != meaning(defaults | new):
            # Only a default that neither gave is left out, since it may be made anew. A validator may rename a key.
            unasked = properties.keys() - {*old, *new}
            got = (tool.validate(each).for_guards for each in (old, new))
            first, second = ({key: value for key, value in each.items() if key not in unasked} for each in got)
            pairs.append((_comparable(first), _comparable(second)))
    fixed = set(_fixed_in(schema))
    return min((_gap(*pair, fixed) for pair in pairs), key=lambda gap: (len(gap.values), len(gap.prose)))


def _comparable(values: Json) -> Any:
    return as_shown(meaning(values))


def _gap(old: Any, new: Any, fixed: set[tuple[str, str]]) -> Gap:
    values, prose = list[str](), list[str]()
    for path, name, before, after in _differences("", "", old, new):
        is_prose = _is_prose(name, before, after, fixed)
        (prose if is_prose else values).append(path)
    return Gap(tuple(values), tuple(prose))


def _differences(path: str, name: str, old: Any, new: Any) -> Iterator[tuple[str, str, Any, Any]]:
    if type(old) is dict and type(new) is dict and old.keys() != {"number"}:
        for key in {**old, **new}:
            inner = f"{path}.{key}" if path else key
            yield from _differences(inner, key, old.get(key, _ABSENT), new.get(key, _ABSENT))
    elif type(old) is list and type(new) is list and len(old) == len(new):
        for place, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(f"{path}[{place}]", name, *pair)
    elif not _is_same(old, new):
        yield path, name, old, new


def _is_same(old: Any, new: Any) -> bool:
    # A null is not the same as no value: it may clear a field.
    if old is _ABSENT or new is _ABSENT:
        return False
    # A case file is masked, and a mask stands for any value.
    if isinstance(old, str) and MASK in old:
        return fnmatchcase(str(new), "*".join(map(glob.escape, old.split(MASK))))
    return meaning(old) == meaning(new)


def _is_prose(name: str, old: Any, new: Any, fixed: set[tuple[str, str]]) -> bool:
    texts = ["" if value in (None, _ABSENT) else value for value in (old, new)]
    if not all(isinstance(text, str) and parse_container(text) is None for text in texts):
        return False
    is_fixed = ("field", name) in fixed or any(("value", text) in fixed for text in texts if text)
    return not is_fixed and is_reworded(name, *texts)


def _fixed_in(schema: Any) -> Iterator[tuple[str, str]]:
    """The values that are chosen from a list, as "no longer needed" may be, and the fields that have a pattern."""
    if type(schema) is dict:
        listed = schema["enum"] if type(schema.get("enum")) is list else [schema.get("const")]
        yield from (("value", each) for each in listed if isinstance(each, str))
        for name, part in schema["properties"].items() if type(schema.get("properties")) is dict else ():
            branches = [part, *part.get("anyOf", ())] if type(part) is dict else []
            yield from [("field", name)] * any(type(each) is dict and "pattern" in each for each in branches)
    for part in schema.values() if type(schema) is dict else schema if type(schema) is list else ():
        yield from _fixed_in(part)
