"""Turns whatever a tool returned into content that the API takes and the model can read."""

import base64
import json
import math
import re
from bisect import bisect_left
from collections.abc import AsyncIterator, Iterator
from itertools import islice
from typing import Any, TypeAlias

from toolbound._core.blocks import text_block
from toolbound._core.text import to_json, whole_characters
from toolbound._core.values import Content, Json
from toolbound._tools.jsonable import UNREAD, Walk, is_large, more_items
from toolbound._tools.search_results import unmixed
from toolbound.history._repairs.reply import mend_result
from toolbound.history._rules.images import image_type
from toolbound.history._values import is_sendable, plain

# A result before it is cut: text, or a list of blocks and texts.
Whole: TypeAlias = str | list[Any]

EMPTY = "(no output)"
# Python's fast encoder keeps every other thread waiting until it is done. Going piece by piece does not.
_in_pieces = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).iterencode
_BLOCK_FIELDS = {
    "text": {"text", "citations"},
    "image": {"source"},
    "document": {"source", "title", "context", "citations"},
    "search_result": {"source", "title", "content", "citations"},
    "tool_reference": {"tool_name"},
}


class Rendering:
    """Reads a tool's result as text or blocks. Of an iterator, it reads about `limit` characters.

    The constructor reads the value. If `is_waiting` is then true, await `finish` before calling `whole`.
    """

    def __init__(self, value: Any, limit: int) -> None:
        if isinstance(value, bytes | bytearray) and (media_type := image_type(bytes(value[:16]))):
            source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(value).decode()}
            value = {"type": "image", "source": source}
        self._limit, self._walk = limit, Walk(limit)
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

    def whole(self) -> Whole:
        if self._may_be_blocks and are_blocks(self._data):
            return _listed(self._data)
        if isinstance(self._data, str):
            return str.__str__(self._data)
        return "".join(_in_pieces(self._data)) if self.is_large else to_json(self._data)


def fit(whole: Whole, limit: int, *, text_only: bool = False) -> Content:
    """Cut a result to `limit` characters, in a form that the API takes. `text_only` is for the model's own code."""
    return _render_text(whole, limit) if isinstance(whole, str) else _render_blocks(whole, limit, text_only)


def is_slow_to_fit(whole: Whole, limit: int) -> bool:
    """Whether `fit` has JSON to parse, much to copy or an image to scale, which would hold up an event loop."""
    if isinstance(whole, str):
        return len(whole) > limit
    return is_large(whole) or any(isinstance(block, dict) and block.get("type") == "image" for block in whole)


def _render_blocks(items: list[Any], limit: int, text_only: bool) -> Content:
    blocks = [text_block(item) if isinstance(item, str) else item for item in items]
    # Drop cache markers. One in every result would soon exceed the API's limit of four.
    blocks = [{key: item for key, item in block.items() if key != "cache_control"} for block in blocks]
    if text_only:
        blocks = [b if b["type"] == "text" else text_block(f"[A {b['type']} cannot be given to code.]") for b in blocks]
    # Call `unmixed` twice, because mending may replace a search result with a text note.
    return unmixed(mend_result(unmixed(_fit_blocks(blocks, limit)[0]))) or EMPTY


def _render_text(text: str, limit: int) -> str:
    if len(text) > limit:
        data = _parsed(text)
        text = cut_text(text, limit) if data is None else _cut_json(data, limit) or to_json(cut_text(text, limit // 2))
    return whole_characters(text) if text.strip() else EMPTY


def _parsed(text: str) -> Any:
    """The list or object in a text, if it is JSON that can be written again. Otherwise None.

    The parser calls our functions as it goes. Without those calls, every other thread would wait until it is done.
    """

    def finite(number: str) -> float:
        if not math.isfinite(value := float(number)):
            raise ValueError(f"{number} is not JSON")
        return value

    if not text.lstrip().startswith(("[", "{")):
        return None
    try:
        return json.loads(
            text,
            object_hook=lambda fields: fields,
            parse_int=lambda number: int(number),
            parse_float=finite,
            parse_constant=finite,
        )
    except (ValueError, RecursionError):
        return None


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


def _fit_blocks(blocks: list[Any], limit: int) -> tuple[list[Json], int]:
    """The blocks that fit, and what is left of the limit."""
    kept: list[Json] = []
    for n, block in enumerate(blocks):
        if limit <= 0:
            return [*kept, text_block(f"[Cut: {len(blocks) - n:,} more blocks are not shown.]")], limit
        block = block if isinstance(block, dict) else text_block(block if isinstance(block, str) else to_json(block))
        source = block["source"] if isinstance(block.get("source"), dict) else {}
        places = [(block, "text"), (block, "content"), (source, "content")]
        for holder, key in [*places, (source, "data")] if source.get("type") == "text" else places:
            if isinstance(inner := holder.get(key), str):
                holder[key] = cut_text(inner, limit)
                limit -= len(inner)
            elif isinstance(inner, list):
                holder[key], limit = _fit_blocks(inner, limit)
        if block.get("type") == "search_result":
            limit -= len(f"{block.get('title')}{block.get('source')}")
        kept.append(block)
    return kept, limit


def cut_text(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    note = f"\n[Cut: the result has {len(text):,} characters, and only the start is shown.]"
    return text[: max(limit - len(note), 0)] + note


def _cut_json(data: Any, limit: int) -> str | None:
    """The most of `data` that fits, found by doubling and halving so that a huge value is never walked whole."""

    def too_long(size: int) -> bool:
        return len(to_json(_shrink(data, size))) > limit

    high = 1
    while high < limit and not too_long(high):
        high *= 2
    # Each try walks all the kept data, so stop the search when it is within 1%.
    sizes = range(high // 2, high + 1, max(high // 128, 1))
    fitting = bisect_left(sizes, True, key=too_long)
    return to_json(_shrink(data, sizes[fitting - 1])) if fitting else None


def _shrink(value: Any, size: int) -> Any:
    """Keep `size` items of each list and four times as many characters of each string, and all small fields."""
    if isinstance(value, str) and len(value) > (chars := max(size * 4, 60)) + 40:
        return f"{value[:chars]}… [cut: {len(value) - chars:,} more characters]"
    if isinstance(value, list):
        return _shrink_list(value, size)
    if not isinstance(value, dict):
        return value
    # A dict with more than 100 keys is treated as an index and cut. A smaller one is a record, and keeps its fields.
    if len(value) <= max(100, size):
        return {key: _shrink(item, size) for key, item in value.items()}
    kept = {key: _shrink(item, size) for key, item in islice(value.items(), size)}
    return kept | {"[cut]": f"{len(value) - size:,} more fields"}


def _shrink_list(items: list[Any], size: int) -> list[Any]:
    """Keep `size` items and count the rest in a note. The count of an earlier note is carried over."""
    last = items[-1] if items and isinstance(items[-1], str) else ""
    earlier = re.fullmatch(r"\[cut: (\d[\d,]{0,30}) more items\]", last)
    count = len(items) - bool(earlier or last == UNREAD)
    keep = count if count <= 5 and size else min(size, count)
    missing = count - keep + (int(earlier[1].replace(",", "")) if earlier else 0)
    rest = [UNREAD] if last == UNREAD else [more_items(missing)] if missing else []
    return [*(_shrink(item, size) for item in items[:keep]), *rest]
