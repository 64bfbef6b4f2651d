"""Tells whether a call is one that was recorded, however its input is spelled."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from toolbound._core.fingerprints import meaning
from toolbound._core.values import Json
from toolbound._runtime.rehearsal.turns import Recorded
from toolbound._tools.preview import as_shown
from toolbound._tools.redaction import MASK
from toolbound._tools.spec import Spec

_ABSENT = object()
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]{1,2}|[^\W\d_]{2,}")
_FOR_PROSE = re.compile(
    "(?i)body|text|message|msg|reply|answer|note|remark|memo|reason|summary|comment|description|content|subject|title|"
    "thought|explanation|内容|正文|备注|原因|回复|标题|说明"
)
# A long value of such a field is still exact: another address or query is another write.
_EXACT = re.compile("(?i)addr|street|destination|location|name|sql|query|command|code|script|path|url|地址|姓名|名称")
_WORDS_OF_ANY_PROSE = 8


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
            given = {*old, *new}
            got = (tool.validate(each).for_guards for each in (old, new))
            first, second = ({key: value for key, value in each.items() if key in given} for each in got)
            pairs.append((_comparable(first), _comparable(second)))
    fixed = set(_fields_with_choices(schema))
    return min((_gap(*pair, fixed) for pair in pairs), key=lambda gap: (len(gap.values), len(gap.prose)))


def _comparable(values: Json) -> Any:
    return as_shown(meaning(values))


def _gap(old: Any, new: Any, fixed: set[str]) -> Gap:
    values, prose = list[str](), list[str]()
    for path, name, before, after in _differences("", "", old, new):
        is_prose = name not in fixed and _is_prose(name, before, after)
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
    if old in (None, _ABSENT) or new in (None, _ABSENT):
        return old in (None, _ABSENT) and new in (None, _ABSENT)
    # A case file is masked, and a mask stands for any value.
    if isinstance(old, str) and MASK in old:
        return old == MASK or bool(re.fullmatch(".*".join(map(re.escape, old.split(MASK, 3))), str(new), re.DOTALL))
    return meaning(old) == meaning(new)


def _is_prose(name: str, old: Any, new: Any) -> bool:
    texts = [value for value in (old, new) if value not in (None, _ABSENT, "")]
    if not all(isinstance(text, str) for text in texts) or _EXACT.search(name):
        return False
    words = [len(_WORD.findall(text)) * (" " in text or not text.isascii()) for text in texts]
    if _FOR_PROSE.search(name):
        return max(words, default=0) >= 2
    return len(texts) == 2 and min(words) >= _WORDS_OF_ANY_PROSE


def _fields_with_choices(schema: Any) -> Iterator[str]:
    """The fields whose values are chosen from a list, as "no longer needed" may be."""
    for name, part in (schema.get("properties") or {}).items() if type(schema) is dict else ():
        branches = [part, *part.get("anyOf", ())] if type(part) is dict else []
        if any(type(each) is dict and each.keys() & {"enum", "const", "$ref", "pattern"} for each in branches):
            yield name
    for part in schema.values() if type(schema) is dict else schema if type(schema) is list else ():
        yield from _fields_with_choices(part)
