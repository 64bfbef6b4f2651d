"""The first message of a compacted history: the summary, the record's list of the writes, and the doubts that hold."""

from collections.abc import Iterator, Mapping
from typing import Literal

from toolbound._compaction.estimate import estimate
from toolbound._core import wording
from toolbound._core.blocks import blocks_in, text_block
from toolbound._core.entries import ToolFacts
from toolbound._core.recorder import Writers
from toolbound._core.state import State
from toolbound._core.text import printable_json, shorten, text_of
from toolbound._core.transcript import brought_by
from toolbound._core.values import Json
from toolbound._tools.redaction import without_fields
from toolbound.history._repairs.doubts import PastWrite, late_calls_in, listed_in, note_of_lost, writes_in

MOST_WRITES, _FEWEST_WRITES, _LONGEST_LINE = 40, 5, 300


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
    summary: str, record: Writers, *, is_whole: bool, kept: list[Json], tools: Mapping[str, ToolFacts], room: float
) -> Json:
    """`is_whole` means that the summary covers all that is dropped. `room` is the space for the list of writes."""
    blocks = [text_block(f"{wording.SUMMARY_LABEL}\n\n{summary}")] if summary else []
    blocks += _list_of_writes(record, kept, tools, room)
    blocks += note_of_lost(record.doubts, kept, wording.DROPPED) or ([] if is_whole else [text_block(wording.DROPPED)])
    return {"role": "user", "content": blocks}


def _list_of_writes(record: Writers, kept: list[Json], tools: Mapping[str, ToolFacts], room: float) -> list[Json]:
    """A block that lists the writes whose calls are not `kept`, if there are any.

    Results are left out, or they would look like the user's words.
    """
    # Only the messages with which the conversation began are not on record.
    outside = brought_by(record.first)
    lines, more = listed_in(outside)
    for late in late_calls_in(outside):
        # Its outcome has come since it was listed.
        stale = (_line(PastWrite("", late["name"], late["input"], fate), tools) for fate in ("unknown", "waiting"))
        if line := next((line for line in stale if line in lines), None):
            lines.remove(line)
    on_record = {call_id for run in record.runs for call_id in run.calls.all}
    writes = [(write, tools) for write in writes_in(outside, tools) if write.call_id not in on_record]
    writes += (found for run in record.runs for found in _recorded_writes(run))
    there = {block.get("id") for block in blocks_in(kept)}
    lines += (_line(write, known, tools) for write, known in writes if write.call_id not in there)
    # Unknown outcomes matter most, and then the newest writes.
    made = wording.FATES["made"]
    ranked = sorted(range(len(lines)), key=lambda n: (not lines[n].startswith(made), n), reverse=True)[:MOST_WRITES]
    while len(ranked) > _FEWEST_WRITES and estimate([lines[n] for n in ranked]) > room:
        ranked.pop()
    more += record.more + len(lines) - len(ranked)
    shown = [lines[n] for n in sorted(ranked)] + ([f"- and {more} more"] if more else [])
    return [text_block("\n".join([wording.WRITES, *shown]))] if shown else []


def _recorded_writes(top: State) -> Iterator[tuple[PastWrite, Mapping[str, ToolFacts]]]:
    """The writes of a run and its sub-agents, each with the tools of the agent that made it."""
    for run, call in top.every_call():
        outer = next((leading for caller, leading in run.callers if caller is top), call)
        if call.outcome == "pending" and not run.sub_agent_of(call.id):
            yield PastWrite(outer.id, call.name, call.input, "waiting"), run.settings.known_tools
        elif call.id in run.calls.writes and (call.outcome in ("ok", "unknown") or call.id in run.calls.partial):
            fate: Literal["made", "unknown"] = "made" if call.outcome == "ok" else "unknown"
            yield PastWrite(outer.id, call.name, call.input, fate), run.settings.known_tools


def _line(write: PastWrite, *toolsets: Mapping[str, ToolFacts]) -> str:
    # Mask sensitive fields now. Once the input is plain text, they can no longer be found.
    sensitive = {field for tools in toolsets if write.name in tools for field in tools[write.name].sensitive}
    given = printable_json(_brief(without_fields(write.input, sensitive)))
    return shorten(f"{wording.FATES[write.fate]}{write.name} {given}", _LONGEST_LINE)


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
