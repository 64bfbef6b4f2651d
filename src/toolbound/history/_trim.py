"""Fits a history to a token budget."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from typing import Any

from toolbound._core.blocks import SERVER_CALLS
from toolbound._core.values import Json, require_number
from toolbound.history._models import restrictions
from toolbound.history._pairing import id_of
from toolbound.history._thinking import without_thinking
from toolbound.history._values import plain

# The most that the API charges for one image, which it scales down first.
_IMAGE_TOKENS = 5_000
_TOKENS_PER_VALUE = 4


def estimate_tokens(messages: Iterable[Any]) -> int:
    """A count that errs high: a token for every two bytes of UTF-8, which is 1.5 for a Chinese character.

    Every value adds 4, and an image counts as 5,000. A document that is sent by URL or file id cannot be
    sized from here, and counts as an image.
    """
    return _estimate(plain(list(messages)))


def _estimate(value: Any) -> int:
    if isinstance(value, dict):
        source = value.get("source")
        if isinstance(source, dict) and (value.get("type") == "image" or source.get("type") in ("url", "file")):
            return _IMAGE_TOKENS
        return sum(len(str(key)) // 2 + _estimate(item) for key, item in value.items())
    if isinstance(value, list):
        return sum(map(_estimate, value))
    return _TOKENS_PER_VALUE + len(str(value).encode(errors="replace")) // 2


def trim(
    messages: Iterable[Any],
    *,
    max_tokens: int,
    count: Callable[[list[Json]], int] | None = None,
    model: str | None = None,
) -> list[Json]:
    """Drop the oldest turns until the rest fits. A turn runs from a user's prompt to the next.

    The newest turn is always kept whole, even if it alone is over the budget. `messages` is not altered.

    Args:
        count: Gives the tokens of a list of messages, in place of `estimate_tokens`. It is called about
            log2(turns) times, always with a valid history.
        model: If it is known not to bind thinking to what came before, the thinking survives a cut.
    """
    require_number("max_tokens", max_tokens, zero=True)
    history: list[Json] = plain(list(messages))
    count = count or _estimate
    starts = _turn_starts(history)
    if not starts or count(history) <= max_tokens:
        return history

    def rest(start: int) -> list[Json]:
        return history[start:] if restrictions(model).binds is False else without_thinking(history[start:])

    first_to_fit = bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: count(rest(start)) <= max_tokens)
    return rest(starts[first_to_fit])


def _turn_starts(messages: list[Json]) -> list[int]:
    """Where a cut parts no call from its result: at a prompt, with no call open. Never 0."""
    starts: list[int] = []
    called_at: dict[str, int] = {}
    prompted = False
    for i, message in enumerate(messages):
        content = message.get("content")
        blocks = [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []
        is_prompt = message.get("role") == "user" and not any("tool_use_id" in block for block in blocks)
        if is_prompt and i and not prompted:
            starts.append(i)
        prompted = is_prompt
        for block in blocks:
            if block.get("type") in ("tool_use", *SERVER_CALLS):
                called_at[id_of(block, "id")] = i
            elif "tool_use_id" in block:
                call = called_at.get(id_of(block, "tool_use_id"), i)
                while starts and starts[-1] > call:
                    starts.pop()
    return starts
