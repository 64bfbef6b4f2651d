"""Shortens text, JSON and blocks. A marker stands at every cut, so that half a word is never taken for a whole one."""

import re
from bisect import bisect_left
from itertools import islice
from typing import Any

from toolbound._core.blocks import text_block
from toolbound._core.text import to_json
from toolbound._core.values import Json
from toolbound._tools.jsonable import UNREAD, is_rest, more_items
from toolbound._tools.tables import MOST_FIELDS

# The places between words, and between the values of JSON.
_GAP = re.compile(r'(?<=\s)|(?<=[}\]"],)|(?<=,)(?=["{\[])')
_FARTHEST_GAP = 200


def cut_text(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    note = f"\n[Cut: the result has {len(text):,} characters, and only the start is shown.]"
    return text[: max(limit - len(note), 0)] + note


def gap_before(text: str, at: int, reach: int = _FARTHEST_GAP) -> int:
    """The start of the line or else of the word at `at`, if that is within reach. Otherwise `at`."""
    if not 0 < at < len(text):
        return min(max(at, 0), len(text))
    start = max(at - min(reach, _FARTHEST_GAP), 0)
    line = text.rfind("\n", start, at) + 1
    return line or max((gap.end() for gap in _GAP.finditer(text, start, at + 1) if gap.end() <= at), default=at)


def marker(text: str, at: int, words: str) -> str:
    """What stands before `text[at:]`. It touches the first word only if that is cut in two."""
    return f"\n[cut: {words}]\n" + ("\n" if _GAP.match(text, at) else "")


def start_and_end(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    room = max(limit - 45, 0)
    reach = min(room // 6, _FARTHEST_GAP)
    head, tail = gap_before(text, room * 2 // 3, reach), gap_before(text, len(text) - room // 3 + reach, reach)
    return text[:head] + marker(text, tail, f"{tail - head:,} characters") + text[tail:]


def cut_blocks(blocks: list[Any], limit: int) -> tuple[list[Json], int]:
    """The blocks that fit, and what is left of the limit. The blocks that were given stay as they are."""
    kept: list[Json] = []
    for n, given in enumerate(blocks):
        if limit <= 0:
            return [*kept, text_block(f"[Cut: {len(blocks) - n:,} more blocks are not shown.]")], limit
        block = (
            {**given} if isinstance(given, dict) else text_block(given if isinstance(given, str) else to_json(given))
        )
        source: Json = {}
        if isinstance(block.get("source"), dict):
            source = block["source"] = {**block["source"]}
        if block.get("type") == "search_result":
            limit -= len(f"{block.get('title')}{block.get('source')}")
        places = [(block, "text"), (block, "content"), (source, "content")]
        for holder, key in [*places, (source, "data")] if source.get("type") == "text" else places:
            if isinstance(inner := holder.get(key), str):
                holder[key] = cut_text(inner, limit)
                limit -= len(inner)
            elif isinstance(inner, list):
                holder[key], limit = cut_blocks(inner, limit)
        kept.append(block)
    return kept, limit


def cut_json(data: Any, limit: int) -> str | None:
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
        keep = len(value) if size and len(value) - is_rest(value[-1] if value else None) <= 5 else size
        return [_shrink(item, size) for item in first_items(value, keep)]
    if not isinstance(value, dict):
        return value
    kept = value if len(value) <= MOST_FIELDS else first_fields(value, size)
    return {key: _shrink(item, size) for key, item in kept.items()}


def first_fields(fields: Json, size: int) -> Json:
    rest = {"[cut]": f"{len(fields) - size:,} more fields"} if len(fields) > size else {}
    return dict(islice(fields.items(), size)) | rest


def first_items(items: list[Any], size: int) -> list[Any]:
    """Keep `size` items and count the rest in a note. The count of an earlier note is carried over."""
    earlier = items[-1] if items and is_rest(items[-1]) else ""
    count = len(items) - bool(earlier)
    keep = min(size, count)
    missing = count - keep + int(re.sub(r"\D", "", earlier) or 0)
    return [*items[:keep], *([UNREAD] if earlier == UNREAD else [more_items(missing)] if missing else [])]
