"""Lightens the results that the model's code has had. They cost no tokens, but each request carries their bytes."""

from toolbound._compaction.plan import end_of_last_reply
from toolbound._core.blocks import as_blocks, blocks_in, is_programmatic
from toolbound._core.code_calls import code_calls_in, is_for_code
from toolbound._core.text import text_of
from toolbound._core.values import Json
from toolbound.history._rules.media import weight

# A rewrite voids the thinking that follows it, so it has to save this many characters.
_WORTH_A_REWRITE = 250_000
# The start stays, because the guard reads it for an unknown outcome or a denial when a history comes from outside.
_START = 120
_LEFT_OUT = "\n[The code got the whole result. The rest is left out here.]"


def without_spent_results(messages: list[Json], least: int = _WORTH_A_REWRITE) -> list[Json] | None:
    """The history with only the start of each result whose code has ended. None if that saves less than `least`."""
    ended = {block.get("tool_use_id") for block in blocks_in(messages)}
    calls = (block for block in blocks_in(messages) if is_programmatic(block) and "id" in block)
    return _lightened(messages, {call["id"] for call in calls if call["caller"].get("tool_id") in ended}, least)


def shed_results(messages: list[Json]) -> list[Json] | None:
    """A lighter history, for an endpoint that refused its size. The results that code still waits for stay whole.

    Those of code that has ended go first, and then those that running code got in earlier requests.
    """
    least = weight(messages) // 20
    # The last reply holds the calls that wait.
    delivered = code_calls_in(messages[: max(end_of_last_reply(messages) - 1, 0)])
    return without_spent_results(messages, least) or _lightened(messages, delivered, least)


def is_mostly_awaited(messages: list[Json]) -> bool:
    """Whether results that code waits for are nearly all of the request, so that no compaction could make it fit."""
    code_calls, unseen = code_calls_in(messages), messages[end_of_last_reply(messages) :]
    return weight([block for block in blocks_in(unseen) if is_for_code(block, code_calls)]) > 0.9 * weight(messages)


def _lightened(messages: list[Json], code_calls: set[str], least: int) -> list[Json] | None:
    lighter, saved = list(messages), 0
    for n, message in enumerate(messages):
        for place, block in enumerate(blocks := list(as_blocks(message["content"]))):
            if block["type"] != "tool_result" or block["tool_use_id"] not in code_calls:
                continue
            text = text_of(block.get("content"))
            if (saving := len(text) - _START - len(_LEFT_OUT)) > 0:
                blocks[place] = block | {"content": text[:_START] + _LEFT_OUT}
                lighter[n] = message | {"content": blocks}
                saved += saving
    return lighter if saved > least else None
