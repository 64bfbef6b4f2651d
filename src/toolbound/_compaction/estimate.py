"""Guesses at tokens. No tokenizer is right for every endpoint, so a guess is scaled by what the endpoint has counted.

A weight is a token for every four bytes of UTF-8.
"""

from collections.abc import Collection, Iterable
from typing import Any

from toolbound._core.blocks import THINKING, as_blocks, blocks_in, text_block
from toolbound._core.code_calls import as_read, is_for_code
from toolbound._core.text import to_json
from toolbound._core.values import Json
from toolbound._tools.results import fit

BYTES = 4
_PICTURE = 1_500
# A page of a PDF is some 2,000 tokens, and some 100 KB of base64.
_PDF_BYTES = 50
_UNREAD = ("signature", "cache_control")


def estimate(value: Any) -> int:
    return _bytes(value, media=True) // BYTES


def estimate_read(messages: list[Json], code_calls: Collection[str]) -> int:
    """The weight of what the model reads, which leaves out these calls of its code and their results."""
    return estimate(as_read(messages, code_calls))


def fewest_tokens(messages: Iterable[Json]) -> int:
    """A count that errs low, so that it never starts a compaction that was not needed."""
    read = [block for block in blocks_in(messages) if block["type"] not in THINKING]
    return _bytes(read, media=False) // 5


def _bytes(value: Any, *, media: bool) -> int:
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode(errors="replace"))
    if isinstance(value, list):
        return sum(_bytes(item, media=media) for item in value)
    if not isinstance(value, dict):
        return BYTES
    if value.get("type") in ("image", "document", "base64") and (tokens := _media_tokens(value)):
        return tokens * BYTES * media
    total = 0
    for key, item in value.items():
        if key not in _UNREAD and (media or not key.startswith("encrypted_")):
            total += len(key) + _bytes(item, media=media)
    return total


def _media_tokens(value: Json) -> int | None:
    match value:
        case {"type": "image", "source": dict()} | {"type": "document", "source": {"type": "url" | "file"}}:
            return _PICTURE
        case {"type": "base64", "data": str(data)}:
            return max(_PICTURE, len(data) // _PDF_BYTES)
    return None


def fair_share(estimates: Iterable[int], room: float) -> int:
    """The largest cap such that the weights, each cut to that cap, fit into `room` together."""
    ordered = sorted(estimates)
    for n, lightest in enumerate(ordered):
        if lightest * (left := len(ordered) - n) > room:
            return int(room / left)
        room -= lightest
    return ordered[-1] if ordered else 0


# The smallest size that a block is cut to. It fits an id, an error's cause, or the words that mark an unknown outcome.
_LEAST = 80
_CUT = "\n[Cut: only the start fits into the context.]"


def clip(messages: list[Json], which: list[int], room: float, code_calls: Collection[str] = ()) -> list[Json]:
    """The history, with the largest blocks of these messages cut to one size, so that together they fit `room`.

    The results of `code_calls` take no room, and stay whole.
    """
    read = as_read([messages[n] for n in which], code_calls)
    cap = max(fair_share(map(estimate, blocks_in(read)), room), _LEAST)
    clipped = list(messages)
    for n in which:
        blocks = as_blocks(messages[n]["content"])
        shorter = [block if is_for_code(block, code_calls) else _clip_block(block, cap) for block in blocks]
        if shorter != blocks:
            clipped[n] = messages[n] | {"content": shorter}
    return clipped


def _clip_block(block: Json, cap: int) -> Json:
    if estimate(block) <= cap:
        return block
    if block["type"] == "tool_result":
        words = as_words(block.get("content"))
        # Cut it like any tool result, so that JSON stays valid. `fit` counts characters, so convert the cap.
        return block | {"content": fit(words, cap * BYTES * len(words) // max(len(words.encode()), 1))}
    return text_block(clip_text(as_words(block), cap))


def clip_text(text: str, cap: float) -> str:
    raw, most = text.encode(), int(cap * BYTES)
    return text if len(raw) <= most else raw[: max(most - len(_CUT), 0)].decode(errors="ignore") + _CUT


def as_words(value: object) -> str:
    """The readable text of any content. An image or a PDF becomes a short placeholder."""
    match value:
        case str():
            return value
        case list():
            return "\n".join(filter(None, map(as_words, value)))
        case {"type": "thinking" | "redacted_thinking"}:
            return ""
        case {"type": "text", "text": text} | {"type": "document", "source": {"type": "text", "data": text}}:
            return as_words(text)
        case {"id": _, "name": name, "input": arguments}:
            return f"[Call of {name}: {to_json(arguments)}]"
        case {"type": "document", "source": {"content": content}}:
            return as_words(content)
        case {"type": "image" | "document" as kind}:
            return f"[An {kind} was here.]" if kind == "image" else "[A document was here.]"
        case dict():
            return as_words([value.get(field) for field in ("title", "url", "source", "content", "stdout", "stderr")])
    return ""
