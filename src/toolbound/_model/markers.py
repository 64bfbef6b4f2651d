"""Where a request's cache markers go.

The cache is written only at a marker, and a read finds only what was written. So besides the end of the conversation,
each point up to which other conversations send the same text needs a marker of its own.
"""

from collections.abc import Collection
from itertools import accumulate, takewhile
from typing import Any, Literal, NamedTuple, TypeAlias

from toolbound._core.blocks import THINKING, as_blocks
from toolbound._core.text import to_json
from toolbound._core.values import Json

# The head of a request is what goes ahead of its messages.
Field: TypeAlias = Literal["tools", "system"]

MARKER: Json = {"type": "ephemeral"}
# A read looks for an earlier write at this many positions, the marker's own included.
LOOK_BACK = 20
# No model caches under 512 tokens. A head that is surely shorter is sent as it was given.
_FEWEST_CHARACTERS = 1_024


class Spot(NamedTuple):
    field: Field
    place: int


class Variation(NamedTuple):
    """What differs between the conversations of one agent.

    Attributes:
        loaded: The tools that only this conversation has.
        after_gap: The tools from the first one that some caller does not see.
        system: A function makes the system prompt.
    """

    loaded: Collection[str] = ()
    after_gap: Collection[str] = ()
    system: bool = False


def shared_spots(fixed: Json, varies: Variation) -> list[Spot]:
    """The ends of the prefixes that conversations share, the most useful first."""
    tools, system = fixed.get("tools", ()), as_blocks(fixed.get("system") or [])
    lengths = accumulate(len(to_json(part)) * (not part.get("defer_loading")) for part in [*tools, *system])
    if (first := next((n for n, length in enumerate(lengths) if length >= _FEWEST_CHARACTERS), None)) is None:
        return []
    lasting = [n for n, tool in enumerate(tools) if _takes_marker(tool) and tool.get("name") not in varies.loaded]
    common = list(takewhile(lambda n: tools[n].get("name") not in varies.after_gap, lasting))
    in_tools = [Spot("tools", n) for n in dict.fromkeys(lasting[-1:] + common[-1:]) if not markers(tools[n])]
    # With a marker of its own, the application has said where the shared part of the system prompt ends.
    texts = [] if markers(system) else [n for n, block in enumerate(system) if not _is_blank(block)]
    in_system = [Spot("system", n) for n in texts]
    # What a function makes for one caller is likely to be in its last block.
    spots = [*in_system[-2:-1], *in_tools, *in_system[-1:]] if varies.system else [*in_system[-1:], *in_tools]
    return [spot for spot in spots if _order(spot, fixed) >= first]


def _takes_marker(tool: Json) -> bool:
    # A toolset may defer its tools in settings of its own.
    return not tool.get("defer_loading") and not str(tool.get("type")).endswith("_toolset")


def _is_blank(block: Json) -> bool:
    return not str(block.get("text", ".")).strip()


def _order(spot: Spot, fixed: Json) -> int:
    return spot.place + (len(fixed.get("tools", ())) if spot.field == "system" else 0)


def with_markers(fixed: Json, spots: list[Spot], messages: list[Json]) -> Json:
    """A copy of `fixed` with a marker at each spot. `messages` are those that have markers of the application's."""
    marked = dict(fixed)
    head = [*fixed.get("tools", ()), *as_blocks(fixed.get("system") or [])]
    for spot in spots:
        # An hour may not follow five minutes. It costs no more here, since the later marker covers this text anyway.
        is_long = lasts_an_hour([*head[_order(spot, fixed) :], messages, fixed])
        parts = marked[spot.field] = list(as_blocks(marked[spot.field]))
        parts[spot.place] = parts[spot.place] | {"cache_control": MARKER | {"ttl": "1h"} if is_long else MARKER}
    return marked


def with_last_block_marked(message: Json) -> Json:
    *blocks, last = as_blocks(message.get("content") or "")
    if last["type"] in THINKING or _is_blank(last):
        return message
    return message | {"content": [*blocks, last | {"cache_control": MARKER}]}


def end_out_of_reach(messages: list[Json]) -> int | None:
    """The message that ended the request before this one, if a read from the last block cannot look back to it."""
    blocks = 0
    for n in range(len(messages) - 1, 0, -1):
        blocks += len(as_blocks(messages[n].get("content") or []))
        if messages[n]["role"] == "assistant":
            return n - 1 if blocks >= LOOK_BACK and _positions(messages[n:]) >= LOOK_BACK else None
    return None


def _positions(messages: list[Json]) -> int:
    kinds = [block["type"] for message in messages for block in as_blocks(message.get("content") or [])]
    return len(kinds) - sum(map(shares_position, kinds, kinds[1:]))


def shares_position(before: object, kind: object) -> bool:
    """A run of calls, or of results, is one position."""
    return before == kind and kind in ("tool_use", "tool_result")


def unmarked(value: Any) -> Any:
    if not markers(value):
        return value
    if isinstance(value, list):
        return list(map(unmarked, value))
    return {key: unmarked(item) if key == "content" else item for key, item in value.items() if key != "cache_control"}


def markers(value: object) -> int:
    if isinstance(value, list):
        return sum(map(markers, value))
    return bool(value.get("cache_control")) + markers(value.get("content")) if isinstance(value, dict) else 0


def lasts_an_hour(value: object) -> bool:
    """Whether any marker in it does."""
    if isinstance(value, list):
        return any(map(lasts_an_hour, value))
    if not isinstance(value, dict):
        return False
    marker = value.get("cache_control")
    return (isinstance(marker, dict) and marker.get("ttl") == "1h") or lasts_an_hour(value.get("content"))
