"""Turns whatever a tool returned into content that the API takes and the model can read."""

import base64
import json
import math
import sys
from bisect import bisect_right
from collections.abc import AsyncIterator, Iterator
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

from toolbound._core.blocks import text_block
from toolbound._core.text import copied, to_json, whole_characters
from toolbound._core.values import Content, Json
from toolbound._tools.cutting import cut_blocks, cut_json, cut_text, first_fields, first_items
from toolbound._tools.jsonable import (
    MOST_KEPT,
    PICTURE_CHARS,
    UNREAD,
    Walk,
    has_rest,
    is_large,
    is_picture,
    is_rest,
    shows_nothing,
)
from toolbound._tools.sample import MOST_SHOWN, note, sample
from toolbound._tools.search_results import unmixed
from toolbound._tools.tables import parse, parse_data
from toolbound.history._repairs.reply import mend_result
from toolbound.history._rules.images import image_type
from toolbound.history._values import is_sendable, plain

# A result before it is cut: text, or a list of blocks and texts.
Whole: TypeAlias = str | list[Any]

EMPTY = "(no output)"
# In bytes of the request, of which the API takes 32 MB. Every later request carries the result again.
MOST_FOR_CODE = 8_000_000
_BLOCK_FIELDS = {
    "text": {"text", "citations"},
    "image": {"source"},
    "document": {"source", "title", "context", "citations"},
    "search_result": {"source", "title", "content", "citations"},
    "tool_reference": {"tool_name"},
}


class Rendering:
    """Reads a tool's result as text or blocks. `Walk` says how much of an iterator, and what the arguments mean.

    The constructor reads the value. If `is_waiting` is then true, await `finish` before calling `whole`.
    """

    def __init__(self, value: Any, limit: int, *, ends_at: float = math.inf, on_loop: bool = False) -> None:
        if isinstance(value, bytes | bytearray) and (media_type := image_type(bytes(value[:16]))):
            source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(value).decode()}
            value = {"type": "image", "source": source}
        self._walk = Walk(limit, ends_at=ends_at, on_loop=on_loop)
        self._may_be_blocks = isinstance(value, Iterator | AsyncIterator)
        self.is_large = is_large(value)
        if are_blocks(value):
            self._may_be_blocks, self._data = True, self._walk.convert(plain(value))
        else:
            self._data = value if not self.is_large and is_sendable(value) else self._walk.convert(value)

    @property
    def is_waiting(self) -> bool:
        return bool(self._walk.waiting)

    async def finish(self) -> None:
        await self._walk.finish()
        self.is_large = is_large(self._data)

    @property
    def is_partly_read(self) -> bool:
        return isinstance(self._data, list) and self._data[-1:] == [UNREAD]

    @property
    def shows_nothing(self) -> bool:
        return shows_nothing(self._data)

    def whole(self) -> Whole:
        if self._may_be_blocks and are_blocks(self._data):
            return _listed(self._data)
        if isinstance(self._data, str):
            return str.__str__(self._data)
        is_large = self.is_large or self._walk.is_past_limit
        return _in_pieces(self._data) if is_large else to_json(self._data)


def _in_pieces(data: Any) -> str:
    """JSON, written a hundred items at a time. The encoder keeps every other thread waiting until it is done."""
    if isinstance(data, dict):
        return "{" + ",".join(f"{to_json(key)}:{_in_pieces(item)}" for key, item in data.items()) + "}"
    if not isinstance(data, list):
        return to_json(data)
    batches = (data[at : at + 100] for at in range(0, len(data), 100))
    pieces = (",".join(map(_in_pieces, each)) if is_large(each[0]) else to_json(each)[1:-1] for each in batches)
    return "[" + ",".join(pieces) + "]"


class Shown(NamedTuple):
    """`content` is for the model. `whole` is what to keep if that is a part, and `is_complete` is about `whole`."""

    content: Content
    whole: Content | None
    is_complete: bool


def show(whole: Whole, limit: int, *, call_id: str, reader: str) -> Shown:
    """The result itself if it has at most `limit` characters. Otherwise a sample, and how to use the tool `reader`."""
    is_complete = _was_read_to_its_end(whole)
    content = whole if isinstance(whole, str) else cut_blocks(_blocks(whole), sys.maxsize)[0]
    if is_complete and (len(content) <= limit if isinstance(content, str) else _fits(content, limit)):
        return Shown(_sendable(content), None, True)
    kept = _kept_text(whole_characters(content)) if isinstance(content, str) else _kept_blocks(content)
    is_complete = is_complete and kept.is_complete
    blocks = [] if isinstance(kept.content, str) else kept.content
    pictures = [block for block in blocks if not _texts(block)]
    # Documents and search results stay blocks, so that they can be cited.
    citable = [block for block in blocks if block["type"] != "text" and _texts(block)]
    text, room = as_text(kept.content), min(limit, MOST_SHOWN)
    parsed = parse(text)
    first = note(text, parsed.table, room, call_id=call_id, reader=reader, is_complete=is_complete)
    room -= len(first) + 1
    if citable:
        # Each level of blocks may end with a note of its own.
        shown = [text_block(first), *cut_blocks([block for block in blocks if _texts(block)], room - 180)[0]]
    else:
        shown = [text_block(whole_characters("\n".join(filter(None, [first, sample(text, parsed, room)]))))]
    most = max(limit // PICTURE_CHARS, 1)
    # Mending is done in place, and what is kept must stay as the tool gave it.
    shown += copied(pictures[:most])
    if len(pictures) > most:
        shown.append(text_block(f"[Cut: {len(pictures) - most:,} more blocks are not shown.]"))
    return Shown(_sendable(shown) if len(shown) > 1 else shown[0]["text"], kept.content, is_complete)


def for_code(whole: Whole) -> str | None:
    """All of a result as text for the model's own code, which would take a part for the whole. None if it cannot be."""
    if not _was_read_to_its_end(whole):
        return None
    if not isinstance(whole, str):
        whole = "\n".join(b.get("text", f"[A {b['type']} cannot be given to code.]") for b in _blocks(whole))
    if len(whole) > MOST_FOR_CODE:
        return None
    text = whole_characters(whole) if whole.strip() else EMPTY
    return text if _bytes(to_json(text)) <= MOST_FOR_CODE else None


def fit(whole: Whole, limit: int) -> Content:
    """Cut to `limit` characters what is not kept whole, such as an error's text. JSON stays valid."""
    if not isinstance(whole, str):
        return _sendable(cut_blocks(_blocks(whole), limit)[0])
    if len(whole) <= limit or (data := parse_data(whole)) is None:
        return _sendable(cut_text(whole, limit))
    return _sendable(cut_json(data, limit) or to_json(cut_text(whole, limit // 2)))


def is_slow_to_fit(whole: Whole, limit: int) -> bool:
    """Whether there is JSON to parse, much to copy or an image to scale, which would hold up an event loop."""
    if isinstance(whole, str):
        return len(whole) > min(limit, MOST_SHOWN * 100)
    return is_large(whole) or any(isinstance(block, dict) and block.get("type") == "image" for block in whole)


def as_text(content: Content) -> str:
    """All the text of a result, with that of its documents and search results."""
    return content if isinstance(content, str) else "\n".join(text for block in content for text in _texts(block))


def _texts(block: Any) -> list[str]:
    if isinstance(block, list):
        return [text for inner in block for text in _texts(inner)]
    if not isinstance(block, dict):
        return [block] if isinstance(block, str) else []
    if block.get("type") == "search_result":
        return [f"{block.get('title')} ({block.get('source')})", *_texts(block.get("content"))]
    source = block["source"] if isinstance(block.get("source"), dict) else {}
    return _texts(block.get("text", source.get("data" if source.get("type") == "text" else "content")))


def _fits(blocks: list[Json], limit: int) -> bool:
    return sum(map(len, _texts(blocks))) <= limit


def _was_read_to_its_end(whole: Whole) -> bool:
    """The result itself says so, since it passes through a screen as plain text or blocks."""
    return not (has_rest(whole) if isinstance(whole, str) else any(map(is_rest, _texts(whole[-1:]))))


def _blocks(items: list[Any]) -> list[Json]:
    blocks = [text_block(item) if isinstance(item, str) else item for item in items]
    # Drop cache markers. One in every result would soon exceed the API's limit of four.
    return [{key: item for key, item in block.items() if key != "cache_control"} for block in blocks]


def _sendable(content: Content) -> Content:
    if isinstance(content, str):
        return whole_characters(content) if content.strip() else EMPTY
    # Call `unmixed` twice, because mending may replace a search result with a text note.
    return unmixed(mend_result(unmixed(content))) or EMPTY


class _Kept(NamedTuple):
    content: Content
    is_complete: bool


def _bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _kept_text(text: str) -> _Kept:
    """At most `MOST_KEPT` bytes. Rows are dropped whole, so that the others can still be queried."""
    if _bytes(text) <= MOST_KEPT:
        return _Kept(text, True)
    parsed = parse(text)
    if parsed.table and parsed.data is not None:
        root = holder = [parsed.data]
        key: Any = 0
        for step in parsed.table.path:
            holder, key = holder[key], step
        rows, holder[key] = holder[key], None
        room = MOST_KEPT - _bytes(_in_pieces(root) + parsed.before + parsed.after) - 100
        sizes = (_bytes(to_json(row)) + 1 for row in (rows.items() if isinstance(rows, dict) else rows))
        count = bisect_right(list(accumulate(sizes)), room)
        if count > 1:
            holder[key] = first_fields(rows, count) if isinstance(rows, dict) else first_items(rows, count)
            kept = "\n".join(filter(None, [parsed.before, _in_pieces(root[0]), parsed.after]))
            return _Kept(whole_characters(kept), count == len(rows))
    start = text[:MOST_KEPT].encode()[: MOST_KEPT - 100].decode(errors="ignore")
    end = start.rfind("\n", len(start) // 2) + 1
    # A cell of CSV may hold line breaks, and the last row must not end within one.
    while parsed.table and end and start.count('"', 0, end) % 2 and len(start) - end < 2000:
        end = start.rfind("\n", 0, end - 1) + 1
    start = start[: end or None]
    return _Kept(f"{start}\n[cut: {len(text) - len(start):,} more characters]", False)


def _kept_blocks(blocks: list[Json]) -> _Kept:
    written = _in_pieces(blocks)
    if (safe := whole_characters(written)) != written:
        blocks = json.loads(safe)
    if _bytes(safe) <= MOST_KEPT:
        return _Kept(blocks, True)
    # Only text can be read on in, so that is what stays.
    text = _kept_text(as_text(blocks))
    room = MOST_KEPT - _bytes(to_json(text.content)) - 100
    pictures = [block for block in blocks if is_picture(block)]
    count = bisect_right(list(accumulate(len(to_json(block)) + 1 for block in pictures)), room)
    kept = [text_block(str(text.content)), *pictures[:count]] if count else text.content
    return _Kept(kept, text.is_complete and count == len(pictures))


def _is_block(value: Any) -> bool:
    """Whether a value is a content block. The test is strict, so that a record with a `type` field stays data."""
    kind = value.get("type") if isinstance(value, dict) else None
    if not isinstance(kind, str) or kind not in _BLOCK_FIELDS:
        return False
    match value:
        case _ if value.keys() - _BLOCK_FIELDS[kind] - {"type", "cache_control"}:
            return False
        case {"text": str()} | {"tool_name": str()}:
            return True
        case {"type": "image" | "document", "source": {"type": "base64" | "url" | "file" | "text" | "content"}}:
            return True
        case {"type": "search_result", "source": str(), "title": str(), "content": list()}:
            return True
    return False


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def are_blocks(value: Any) -> bool:
    items = _listed(value)
    return all(isinstance(item, str) or _is_block(item) for item in items) and any(map(_is_block, items))
