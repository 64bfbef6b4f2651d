"""Makes JSON data of any value, and reads no more of a lazy one than can be shown."""

import asyncio
import base64
import json
import math
import re
from collections import UserString, deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from inspect import isasyncgen, isgenerator
from itertools import accumulate
from typing import Any

from toolbound._core.text import to_json
from toolbound._core.values import Json
from toolbound._tools.records import RowOfPairs, attributes, declared_fields, has, unwrapped

UNREAD = "[cut: more items were not read]"
_DEEPEST_OBJECT = 32
# Once the limit is reached, each further iterator still gives this many items, since it may be a small field.
_FEW = 5
# The limit is on text, so an image counts only a little: just enough to end an endless series of images.
_PICTURE_CHARS = 500
# Converting more than this takes over a few milliseconds. The unit is one plain value.
_MOST_WORK_IN_PLACE = 5000
_WORK_OF_AN_OBJECT = 10
_CHARS_FOR_ONE = 100


def jsonable(value: Any) -> Any:
    """Convert a value to JSON data, with no limit. The value must hold no iterators."""
    return Walk(math.inf).convert(value)


def is_large(value: Any) -> bool:
    """Whether converting a value would hold up an event loop. This takes little time, and reads nothing lazy."""
    # An object that raises when it is looked at will do so again when it is converted, and is reported then.
    with suppress(Exception):
        return any(work > _MOST_WORK_IN_PLACE for work in accumulate(_work_in(value)))
    return False


def _work_in(value: Any) -> Iterator[int]:
    """The work for each part of a value. A container's comes before its items are looked at."""
    unseen = [value]
    seen: set[int] = set()
    while unseen:
        item = unseen.pop()
        if isinstance(item, str | bytes | bytearray):
            yield len(item) // _CHARS_FOR_ONE
        elif isinstance(item, dict | list | tuple | set | frozenset):
            yield len(item)
            unseen += item.values() if isinstance(item, dict) else item
        elif not (item is None or isinstance(item, int | float) or id(item) in seen):
            yield _WORK_OF_AN_OBJECT
            seen.add(id(item))
            unseen.append(_held_by(item))


def _held_by(value: Any) -> list[Any]:
    """What an object holds in public fields. An iterator may be tied to its thread, and is read only in part anyway."""
    if isinstance(value, type | Iterator | AsyncIterator):
        return []
    if is_dataclass(value):
        return [getattr(value, field.name, None) for field in fields(value)]
    held = vars(value) if type(value).__dictoffset__ else {}
    return [item for name, item in list(held.items()) if not str(name).startswith("_")]


def more_items(count: int) -> str:
    return f"[cut: {count:,} more items]"


class Walk:
    """Reads iterators until, together, they have given `limit` characters.

    An async iterator cannot be read in a tool's thread. `convert` leaves a list in its place, and `finish` fills that.
    """

    def __init__(self, limit: float) -> None:
        self._left = limit
        self.waiting: list[tuple[AsyncIterator[Any], list[Any]]] = []
        self._enclosing: list[int] = []
        # Keep a reference to each object, so that its `id` cannot be reused.
        self._seen: dict[int, object] = {}

    def convert(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return self.convert(value.value)
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else json.dumps(value)
        # Walk a copy. Off the event loop, the application may change a dict or a set while we read it.
        if type(value) is dict:
            return self._fields(value.copy().items())
        if type(value) is RowOfPairs:
            return self._fields(value)
        if type(value) in (list, tuple):
            return [self.convert(item) for item in value]
        if isinstance(value, bytes | bytearray | memoryview):
            return _decoded(bytes(value))
        if isinstance(value, type | UserString):
            return str(value)
        return self._structure(value)

    def _structure(self, value: Any) -> Any:
        if has(value, "model_dump"):
            return self.convert(value.model_dump(by_alias=True))
        if (record := declared_fields(value)) is not None:
            return self._object(value, record)
        if isinstance(value, Mapping):
            return self._fields(list(value.items()))
        if (inner := unwrapped(value)) is not value:
            return self._read(inner, value) if isinstance(inner, Iterator) else self.convert(inner)
        if isinstance(value, list | tuple):
            return [self.convert(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(map(self.convert, list(value)), key=repr)
        # Iterators and deques skip pydantic, which would read them to the end and ignore the limit.
        if not isinstance(value, Iterator | deque) and (known := _standard(value)) is not None:
            return known
        if has(value, "tolist"):
            return self.convert(value.tolist())
        if isinstance(value, Iterable):
            return self._read(iter(value), value)
        if isinstance(value, AsyncIterable):
            self.waiting.append((aiter(value), kept := [UNREAD]))
            return kept
        return self._object(value, record) if (record := attributes(value)) else _text(value)

    def _fields(self, pairs: Iterable[tuple[Any, Any]]) -> Json:
        data: Json = {}
        for key, item in pairs:
            key = key if type(key) is str else self.convert(key)
            name = first = str.__str__(key) if isinstance(key, str) else to_json(key)
            copies = 1
            while name in data:
                copies += 1
                name = f"{first} ({copies})"
            data[name] = self.convert(item)
        return data

    def _object(self, value: Any, record: RowOfPairs) -> Any:
        """Convert an object's fields.

        Cycles, depth and repeats are cut short, or linked objects could take for ever.
        """
        name, is_repeat, before = type(value).__name__, id(value) in self._seen, self._left
        if id(value) in self._enclosing:
            return f"[the enclosing {name}]"
        if len(self._enclosing) >= _DEEPEST_OBJECT or (is_repeat and before < 0 and self._enclosing):
            return f"[cut: {name}]"
        self._seen[id(value)] = value
        self._enclosing.append(id(value))
        data = self._fields(record)
        self._enclosing.pop()
        if is_repeat:
            self._left = before - len(to_json(data))
        return data

    def _read(self, items: Iterator[Any], source: Any) -> list[Any]:
        kept: list[Any] = []
        at_least = _FEW if self._left < 0 else 0
        try:
            for item in items:
                if not self._keep(item, kept, at_least):
                    return [*kept, _rest(source, len(kept))]
            return kept
        finally:
            # Close the generator in this thread, because its `finally` may release a connection that belongs here.
            if isgenerator(items):
                items.close()

    async def finish(self) -> None:
        waiting, self.waiting = self.waiting, []
        for items, kept in waiting:
            kept.clear()
            at_least = _FEW if self._left < 0 else 0
            try:
                async for item in items:
                    keep = partial(self._keep, item, kept, at_least)
                    if not (await asyncio.to_thread(keep) if is_large(item) else keep()):
                        kept.append(UNREAD)
                        break
                    # An iterator within this item may be valid only until the next item is taken.
                    await self.finish()
            finally:
                if isasyncgen(items):
                    await items.aclose()

    def _keep(self, item: Any, kept: list[Any], at_least: int) -> bool:
        """Adds an iterator's item to `kept`, and says whether there was room for it."""
        if (before := self._left) < 0 and len(kept) >= at_least:
            return False
        kept.append(self.convert(item))
        self._left = before - _size(kept[-1])
        return True


def _size(item: Any) -> int:
    match item:
        case {"type": "image" | "document", "source": {"type": "base64"}}:
            return _PICTURE_CHARS
    return len(to_json(item)) + 1


def _rest(source: Any, shown: int) -> str:
    try:
        return UNREAD if isinstance(source, Iterator) else more_items(len(source) - shown)
    except (TypeError, OverflowError):
        return UNREAD


def _decoded(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return f"base64:{base64.b64encode(data).decode()}"


def _standard(value: Any) -> Any:
    """Dates, decimals, paths and the like. None for what pydantic does not know."""
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value, fallback=lambda _: None, inf_nan_mode="strings", bytes_mode="base64")


def _text(value: Any) -> str:
    """An object's text without its memory address, which tells the model nothing and makes equal results differ."""
    if (text := str(value)) == object.__repr__(value):
        return f"<{type(value).__name__}>"
    return re.sub(rf"(?i) at 0x[0-9a-f]{{6,}}(?=[>;,:])|(?: at)? ?0x0*{id(value):x}", "", text)
