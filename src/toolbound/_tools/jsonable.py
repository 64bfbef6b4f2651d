"""Makes JSON data of any value, and reads no more of a lazy one than can be kept."""

import asyncio
import base64
import json
import math
import re
import time
from collections import UserString, deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from inspect import isasyncgen, isgenerator
from itertools import accumulate
from typing import Any, NamedTuple
from uuid import UUID

from toolbound._core.text import to_json
from toolbound._core.values import Json
from toolbound._tools.records import RowOfPairs, attributes, declared_fields, has, holds_data, is_a, unwrapped

UNREAD = "[cut: more items were not read]"
_REST = r"\[cut: (?:more items were not read|\d[\d,]{0,30} more items)\]"
_ENDS_A_LIST = re.compile(rf'"{_REST}"\]')
# The most of one result that is kept, in bytes.
MOST_KEPT = 20_000_000
# Past the tool's own limit, these end an endless iterator: a fast one, and a slow one.
MOST_ITEMS = 250_000
MOST_SECONDS_WAITED, _USUAL_TIMEOUT = 3.0, 30
_SECONDS_ON_LOOP = 0.005
_DEEPEST_OBJECT = 32
# Once there is no more room, some further iterators still give a few items, since each may be a small field.
_FEW = 5
_MOST_SMALL_FIELDS = 20
# The limit is on text, so an image counts only a little: just enough to end an endless series of images.
PICTURE_CHARS = 500
# Converting more than this takes over a few milliseconds. The unit is one plain value.
_MOST_WORK_IN_PLACE = 5000
_WORK_OF_AN_OBJECT = 10
_CHARS_FOR_ONE = 100
_END = object()


def jsonable(value: Any) -> Any:
    """Convert a value to JSON data, with no limit. The value must hold no iterators."""
    return Walk(math.inf).convert(value)


def is_large(value: Any) -> bool:
    """Whether converting a value would hold up an event loop. This takes little time, and reads nothing lazy."""
    if type(value) is str:
        return len(value) // _CHARS_FOR_ONE > _MOST_WORK_IN_PLACE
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
        case {"type": "image" | "document", "source": {"type": "base64"}}:
            return True
    return False


class _Opaque(str):
    """Stands for an object of which only the class is shown."""


def shows_nothing(data: Any) -> bool:
    """Whether converted data is only objects whose fields are not shown."""
    if not isinstance(data, dict | list):
        return type(data) is _Opaque
    items = data.values() if isinstance(data, dict) else data
    return bool(data) and all(shows_nothing(item) or (place and is_rest(item)) for place, item in enumerate(items))


class _Waiting(NamedTuple):
    """An iterator to read on the event loop, the list that stands in its place, and the objects around it."""

    items: Iterator[Any] | AsyncIterator[Any]
    source: Any
    kept: list[Any]
    enclosing: list[int]


class _Room:
    """How much more the iterators of one result may give. Up to the tool's limit, only its timeout stops them."""

    def __init__(self, limit: float, ends_at: float) -> None:
        self.to_show, self.to_keep = limit, max(limit, MOST_KEPT)
        # A tool that is given more time than usual is expected to be slow.
        timeout = ends_at - time.monotonic() if ends_at < math.inf else 0
        self._items, self._patience = MOST_ITEMS, MOST_SECONDS_WAITED * max(timeout / _USUAL_TIMEOUT, 1)
        self._small_fields = _MOST_SMALL_FIELDS
        # Leave time to write down what was read, before the call times out.
        self._stops_at, self._ends_at = math.inf, ends_at

    @property
    def seconds(self) -> float:
        """How long to wait for an item past the limit. Even with no room, the first items of a small field are read."""
        return min(max(self._patience, 1), (self._ends_at - time.monotonic()) / 2)

    @property
    def is_full(self) -> bool:
        return self.to_keep < 0 or self._items <= 0 or self._patience <= 0 or time.monotonic() > self._stops_at

    def grant_few(self) -> int:
        """How many items an iterator that starts now may give, even if there is no room."""
        if not self.is_full:
            return 0
        self._small_fields -= 1
        return _FEW if self._small_fields >= 0 else 0

    def take(self, item: Any, before: tuple[float, float], waited: float | None) -> None:
        """`before` is the room before the item was converted, so that an iterator within it counts only once."""
        size = len(to_json(item)) + 1
        if before[0] < 0 and waited is not None:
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
        self.waiting: list[_Waiting] = []
        self._turn_ends = 0.0
        self._enclosing: list[int] = []
        # Keep a reference to each object, so that its `id` cannot be reused.
        self._seen: dict[int, object] = {}
        self._limit, self._repeated, self._in_repeat = limit, 0, False

    @property
    def is_past_limit(self) -> bool:
        return self._room.to_show < 0

    def convert(self, value: Any) -> Any:
        if type(value) is str or type(value) is int:
            return value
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
        # Most rows have such cells, and the search below takes ten times as long.
        if type(value) in (Decimal, date, datetime, UUID):
            return _standard(value)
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
            return self._later(aiter(value), value)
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
        name, is_repeat = type(value).__name__, id(value) in self._seen
        before, was_in_repeat = self._repeated, self._in_repeat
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
        if self._on_loop:
            return self._later(items, source)
        kept: list[Any] = []
        may_be_endless = _may_be_endless(source)
        at_least = self._room.grant_few()
        try:
            asked = time.monotonic()
            for item in items:
                if self._room.is_full and len(kept) >= at_least:
                    return [*kept, _rest(source, len(kept))]
                self._keep(item, kept, time.monotonic() - asked if may_be_endless else None)
                asked = time.monotonic()
            return kept
        finally:
            # Close the generator in this thread, because its `finally` may release a connection that belongs here.
            if isgenerator(items):
                items.close()

    def _later(self, items: Iterator[Any] | AsyncIterator[Any], source: Any) -> list[Any]:
        kept = [UNREAD]
        self.waiting.append(_Waiting(items, source, kept, self._enclosing.copy()))
        return kept

    async def finish(self) -> None:
        self._on_loop = True
        waiting, self.waiting, outer = self.waiting, [], self._enclosing
        for items, source, kept, enclosing in waiting:
            self._enclosing = enclosing
            kept.clear()
            try:
                if not await self._fill(items, kept, _may_be_endless(source)):
                    kept.append(_rest(source, len(kept)))
            finally:
                if isasyncgen(items):
                    await items.aclose()
                elif isgenerator(items):
                    items.close()
        self._enclosing = outer

    async def _fill(self, items: Iterator[Any] | AsyncIterator[Any], kept: list[Any], may_be_endless: bool) -> bool:
        """Read on the event loop, in turns. Returns whether the iterator came to its end."""
        at_least = self._room.grant_few()
        if self._room.is_full and not at_least:
            return False
        # A timer for each item would take longer than the item, so one lasts for as long as we only read.
        timeout = asyncio.timeout(None)
        try:
            async with timeout:
                while True:
                    if self.is_past_limit and timeout.when() is None:
                        timeout.reschedule(asyncio.get_running_loop().time() + self._room.seconds)
                    asked = time.monotonic()
                    item = next(items, _END) if isinstance(items, Iterator) else await anext(items, _END)
                    if timeout.expired():
                        raise TimeoutError
                    if item is _END or (self._room.is_full and len(kept) >= at_least):
                        return item is _END
                    await self._keep_in_turn(item, kept, time.monotonic() - asked if may_be_endless else None, timeout)
        except TimeoutError:
            if not timeout.expired():
                raise
            self._room.to_keep = -1
            return False

    async def _keep_in_turn(self, item: Any, kept: list[Any], waited: float | None, timeout: asyncio.Timeout) -> None:
        if is_large(item):
            timeout.reschedule(None)
            await asyncio.to_thread(self._keep, item, kept, waited)
        else:
            self._keep(item, kept, waited)
        # An iterator within this item may be valid only until the next item is taken.
        if self.waiting:
            timeout.reschedule(None)
            await self.finish()
        if time.monotonic() > self._turn_ends:
            timeout.reschedule(None)
            await asyncio.sleep(0)
            self._turn_ends = time.monotonic() + _SECONDS_ON_LOOP

    def _keep(self, item: Any, kept: list[Any], waited: float | None) -> None:
        before = self._room.to_show, self._room.to_keep
        kept.append(self.convert(item))
        self._room.take(kept[-1], before, waited)


def _may_be_endless(source: Any) -> bool:
    """A frame or an array has an end, so only its size limits it. The `len` of a lazy collection may run a query."""
    return not (type(source) is deque or is_a(source, "pandas", "NDFrame") or is_a(source, "numpy", "ndarray"))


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
    name = type(value).__name__
    if (text := str(value)) == object.__repr__(value):
        text = f"<{name}>"
    # The second is Django's default. Nobody chose such an object's fields for the model, so they are not sent.
    if (text == f"<{name}>" or text.startswith(f"{name} object (")) and holds_data(value):
        return _Opaque(f"[fields not shown: {text}]")
    return re.sub(rf"(?i) at 0x[0-9a-f]{{6,}}(?=[>;,:])|(?: at)? ?0x0*{id(value):x}", "", text)
