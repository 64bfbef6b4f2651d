"""The first message of a compacted history: the summary, our own list of the writes, and the doubts that still hold."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from toolbound._compaction.estimate import estimate
from toolbound._core import wording
from toolbound._core.blocks import blocks_in, text_block
from toolbound._core.entries import ToolFacts
from toolbound._core.text import printable_json, shorten, text_of
from toolbound._core.values import Json
from toolbound._tools.redaction import without_fields
from toolbound.history._repairs.doubts import edits_in, note_of_lost, seen_in

_MOST_WRITES, _FEWEST_WRITES, _LONGEST_LINE = 40, 5, 300
_MADE, _UNKNOWN = "- made: ", "- outcome unknown: "
_WAITED = "- was waiting, and still is unless its outcome came later: "
_MORE = re.compile(r"- and (\d{1,9}) more")
_UNDECLARED = ToolFacts("write")


def is_summary_message(message: Json) -> bool:
    return all(map(is_summary_block, blocks_in([message])))


def is_summary_block(block: Json) -> bool:
    return text_of([block]).startswith((wording.SUMMARY, wording.WRITES, wording.DROPPED))


def earlier_summary(dropped: list[Json]) -> str:
    """The latest summary in the dropped messages, ours or the server's. It covers any earlier one."""
    own = [text_of([block]) for block in blocks_in(dropped[:1])]
    found = [text.partition("\n\n")[2] for text in own if text.startswith(wording.SUMMARY)]
    found += [text_of(block.get("content")) for block in blocks_in(dropped) if block["type"] == "compaction"]
    return next(filter(None, reversed(found)), "")


def summary_message(
    summary: str, *, is_whole: bool, dropped: list[Json], kept: list[Json], tools: Mapping[str, ToolFacts], room: float
) -> Json:
    """The first message of a compacted history.

    `is_whole` means that the summary covers all that is dropped. `room` is the space for the list of writes.
    """
    blocks = [text_block(f"{wording.SUMMARY_LABEL}\n\n{summary}")] if summary else []
    blocks += _writes(dropped, tools, room)
    # The note is for an application that stores the history itself, since the gate has its own record. It omits the
    # fingerprints of writes, which could be many. `Run.messages` adds those while they matter.
    doubts = replace(seen_in([*dropped, *kept]).doubts(tools), writes=())
    blocks += note_of_lost(doubts, seen_in(kept).doubts(tools)) or ([] if is_whole else [text_block(wording.DROPPED)])
    return {"role": "user", "content": blocks}


def _writes(dropped: list[Json], tools: Mapping[str, ToolFacts], room: float) -> list[Json]:
    listed = (text for block in blocks_in(dropped[:1]) if (text := text_of([block])).startswith(wording.WRITES))
    earlier = next(listed, "").split("\n")
    lines = [line for line in earlier if line.startswith((_MADE, _UNKNOWN, _WAITED))] + list(
        _new_writes(dropped, tools)
    )
    # Unknown outcomes matter most, and then the newest writes.
    ranked = sorted(range(len(lines)), key=lambda n: (not lines[n].startswith(_MADE), n), reverse=True)[:_MOST_WRITES]
    while len(ranked) > _FEWEST_WRITES and estimate([lines[n] for n in ranked]) > room:
        ranked.pop()
    more = len(lines) - len(ranked) + (int(found[1]) if (found := _MORE.fullmatch(earlier[-1])) else 0)
    shown = [lines[n] for n in sorted(ranked)] + ([f"- and {more} more"] if more else [])
    return [text_block("\n".join([wording.WRITES, *shown]))] if shown else []


def _new_writes(dropped: list[Json], tools: Mapping[str, ToolFacts]) -> Iterator[str]:
    """A line for each write in the dropped messages. Results are omitted, or they would look like the user's words."""
    calls: dict[str, Json] = {}
    edits = edits_in(dropped)
    for block in blocks_in(dropped):
        if block["type"] == "tool_use":
            calls[block["id"]] = block | {"input": edits.get(block["id"], block["input"])}
        elif block["type"] == "tool_result" and (call := calls.get(block["tool_use_id"])):
            facts, said = tools.get(call["name"], _UNDECLARED), text_of(block.get("content"))
            may_have_acted = facts.can_fail_partway and not said.startswith(wording.NEVER_STARTED)
            is_unknown = block.get("is_error") and (said.startswith(wording.UNKNOWN) or may_have_acted)
            waits = said in wording.WAITS
            if waits or (facts.effect != "read" and (is_unknown or not block.get("is_error"))):
                # Mask sensitive fields now. Once the input is plain text, they can no longer be found.
                what = f"{call['name']} {printable_json(_brief(without_fields(call['input'], facts.sensitive)))}"
                yield shorten((_WAITED if waits else _UNKNOWN if is_unknown else _MADE) + what, _LONGEST_LINE)


def _brief(value: object) -> object:
    """Shorten the strings in a value, so that one long text does not push the other fields out of the line."""
    if isinstance(value, dict):
        return {key: _brief(item) for key, item in value.items()}
    return (
        [_brief(item) for item in value]
        if isinstance(value, list)
        else shorten(value, 60)
        if isinstance(value, str)
        else value
    )
