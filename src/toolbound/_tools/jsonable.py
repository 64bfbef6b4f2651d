"""Makes JSON data of any value, and reads no more of a lazy one than can be kept."""

import asyncio
import base64
import json
import math
import re
import time
from collections import UserString, deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from inspect import isasyncgen, isgenerator
from itertools import accumulate
from typing import Any

from toolbound._core.text import to_json
from toolbound._core.values import Json
from toolbound._tools.records import RowOfPairs, attributes, declared_fields, has, unwrapped

UNREAD = "[cut: more items were not read]"
_REST = r"\[cut: (?:more items were not read|\d[\d,]{0,30} more items)\]"
_ENDS_A_LIST = re.compile(rf'"{_REST}"\]')
# The most of one result that is kept, in bytes.
MOST_KEPT = 20_000_000
# Past the tool's own limit, these end an endless iterator: a fast one, and a slow one.
MOST_ITEMS = 250_000
MOST_SECONDS_WAITED = 3.0
_SECONDS_ON_LOOP = 0.005
_DEEPEST_OBJECT = 32
# Once there is no more room, each further iterator still gives this many items, since it may be a small field.
_FEW = 5
# The limit is on text, so an image counts only a little: just enough to end an endless series of images.
PICTURE_CHARS = 500
# Converting more than this takes over a few milliseconds. The unit is one plain value.
_MOST_WORK_IN_PLACE = 5000
_WORK_OF_AN_OBJECT = 10
_CHARS_FOR_ONE = 100
_END, _LATE = object(), object()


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


def is_rest(item: Any) -> bool:
    """Whether this is the note that ends a list in place of its other items."""
    return isinstance(item, str) and re.fullmatch(_REST, item) is not None


def has_rest(text: str) -> bool:
    """Whether JSON has a list that ends with such a note."""
    return _ENDS_A_LIST.search(text) is not None


def is_picture(item: Any) -> bool:
    match item:
        case {"type": "image" | "document", "source": {"type": "base64", "data": str()}}:
            return True
    return False


class _Room:
    """How much more the iterators of one result may give. Up to the tool's limit, only its timeout stops them."""

    def __init__(self, limit: float, ends_at: float) -> None:
        self.to_show, self.to_keep = limit, max(limit, MOST_KEPT)
        self._items, self._patience = MOST_ITEMS, MOST_SECONDS_WAITED
        # Leave time to write down what was read, before the call times out.
        self._stops_at, self._ends_at = math.inf, ends_at

    @property
    def seconds(self) -> float:
        """How long the next item may take."""
        return math.inf if self.to_show >= 0 else min(self._patience, self._stops_at - time.monotonic())

    @property
    def is_full(self) -> bool:
        return self.to_keep < 0 or self._items <= 0 or self.seconds <= 0

    def take(self, item: Any, before: tuple[float, float], waited: float) -> None:
        """`before` is the room before the item was converted, so that an iterator within it counts only once."""
        size = len(to_json(item)) + 1
        if before[0] < 0:
            self._items -= 1
            self._patience -= waited
        self.to_show, self.to_keep = before[0] - (PICTURE_CHARS if is_picture(item) else size), before[1] - size
        if self.to_show < 0 and self._stops_at == math.inf:
            self._stops_at = (time.monotonic() + self._ends_at) / 2


class Walk:
    """Reads iterators until, together, they have given `limit` characters, and then on while there is `_Room`.

    An async iterator cannot be read in a tool's thread. `convert` leaves a list in its place, and `finish` fills that.
    With `on_loop` the same goes for every iterator, so that other tasks get their turns. `ends_at` is when the call
    times out, by `time.monotonic`.
    """

    def __init__(self, limit: float, *, ends_at: float = math.inf, on_loop: bool = False) -> None:
        self._room, self._on_loop = _Room(limit, ends_at), on_loop
        self.waiting: list[tuple[Iterator[Any] | AsyncIterator[Any], Any, list[Any]]] = []
        self._turn_ends = 0.0
        self._enclosing: list[int] = []
        # Keep a reference to each object, so that its `id` cannot be reused.
        self._seen: dict[int, object] = {}
        self._limit, self._repeated, self._in_repeat = limit, 0, False

    @property
    def is_past_limit(self) -> bool:
        return self._room.to_show < 0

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
            self.waiting.append((aiter(value), value, kept := [UNREAD]))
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

        Cycles, depth and repeats are cut short, or linked objects could take for ever. Rows may share an object, as
        orders do a customer, so past the limit it is only the repeats within a repeat that go.
        """
        name, is_repeat, before, was_in_repeat = (
            type(value).__name__,
            id(value) in self._seen,
            self._repeated,
            self._in_repeat,
        )
        if id(value) in self._enclosing:
            return f"[the enclosing {name}]"
        is_too_much = before > (self._limit if was_in_repeat else max(self._limit, MOST_KEPT))
        if len(self._enclosing) >= _DEEPEST_OBJECT or (is_repeat and is_too_much and self._enclosing):
            return f"[cut: {name}]"
        self._seen[id(value)] = value
        self._enclosing.append(id(value))
        self._in_repeat |= is_repeat
        data = self._fields(record)
        self._in_repeat = was_in_repeat
        self._enclosing.pop()
        if is_repeat:
            self._repeated = before + len(to_json(data))
        return data

    def _read(self, items: Iterator[Any], source: Any) -> list[Any]:
        # Within an object, the objects around it must be known while it is read.
        if self._on_loop and not (self._enclosing and isinstance(source, Sized)):
            self.waiting.append((items, source, kept := [UNREAD]))
            return kept
        kept = []
        at_least = _FEW if self._room.is_full else 0
        try:
            asked = time.monotonic()
            for item in items:
                if self._room.is_full and len(kept) >= at_least:
                    return [*kept, _rest(source, len(kept))]
                self._keep(item, kept, 0 if isinstance(source, Sized) else time.monotonic() - asked)
                asked = time.monotonic()
            return kept
        finally:
            # Close the generator in this thread, because its `finally` may release a connection that belongs here.
            if isgenerator(items):
                items.close()

    async def finish(self) -> None:
        waiting, self.waiting = self.waiting, []
        for items, source, kept in waiting:
            kept.clear()
            try:
                if not await self._fill(items, kept, is_timed=not isinstance(source, Sized)):
                    kept.append(_rest(source, len(kept)))
            finally:
                if isasyncgen(items):
                    await items.aclose()
                elif isgenerator(items):
                    items.close()

    async def _fill(self, items: Iterator[Any] | AsyncIterator[Any], kept: list[Any], *, is_timed: bool) -> bool:
        """Read on the event loop, in turns. Returns whether the iterator came to its end."""
        at_least = _FEW if self._room.is_full else 0
        while True:
            asked = time.monotonic()
            item = next(items, _END) if isinstance(items, Iterator) else await self._next(items)
            if item is _END or item is _LATE or (self._room.is_full and len(kept) >= at_least):
                return item is _END
            waited = time.monotonic() - asked if is_timed else 0
            if is_large(item):
                await asyncio.to_thread(self._keep, item, kept, waited)
            else:
                self._keep(item, kept, waited)
            # An iterator within this item may be valid only until the next item is taken.
            if self.waiting:
                await self.finish()
            if time.monotonic() > self._turn_ends:
                await asyncio.sleep(0)
                self._turn_ends = time.monotonic() + _SECONDS_ON_LOOP

    async def _next(self, items: AsyncIterator[Any]) -> Any:
        if (seconds := self._room.seconds) == math.inf:
            return await anext(items, _END)
        try:
            async with asyncio.timeout(max(seconds, _SECONDS_ON_LOOP)) as timeout:
                return await anext(items, _END)
        except TimeoutError:
            if not timeout.expired():
                raise
            self._room.to_keep = -1
            return _LATE

    def _keep(self, item: Any, kept: list[Any], waited: float) -> None:
        before = self._room.to_show, self._room.to_keep
        kept.append(self.convert(item))
        self._room.take(kept[-1], before, waited)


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
