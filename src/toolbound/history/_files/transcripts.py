"""Rebuilds the conversation from a Claude Code transcript, which is a tree of events with one block to a line."""

from collections import defaultdict
from copy import copy
from typing import Any, NamedTuple

from toolbound._core.blocks import text_block
from toolbound._core.values import Json
from toolbound.history._files.syntax import Unreadable


class EventLog(NamedTuple):
    """`sources` holds the index of the event at which each message starts."""

    messages: list[Json]
    sources: list[int]
    description: str


def is_transcript(records: list[Any]) -> bool:
    marks = {"parentUuid", "leafUuid", "isSidechain"}
    return any(
        isinstance(record, dict)
        and (record.keys() & marks or (_message(record) and record.keys() & {"sessionId", "session_id"}))
        for record in records
    )


def read_transcript(records: list[Any]) -> EventLog:
    events = [record if isinstance(record, dict) else {} for record in records]
    spoken = [n for n, event in enumerate(events) if _message(event)]
    if not spoken:
        raise Unreadable("it is a Claude Code transcript with no messages")
    # A subagent's own file holds nothing but a side chain.
    main = [n for n in spoken if not (events[n].get("isSidechain") or events[n].get("parent_tool_use_id"))] or spoken
    branch, is_whole = _branch(events, main[-1]) if "parentUuid" in events[main[-1]] else (main, True)
    kept = _with_parallel_calls(events, [n for n in branch if _message(events[n])], main)
    description = "a Claude Code transcript"
    if len(kept) < len(spoken):
        description = f"the latest branch of {description}, {len(kept):,} of {len(spoken):,} message lines"
    if not is_whole:
        description += ", back to a line whose parent is missing"
    return EventLog(*_joined(events, kept), description)


def _message(event: Json) -> Json:
    """An event's message, or {} if it is never sent. API errors are stored as assistant messages, but are not sent."""
    match event:
        case {"type": "user" | "assistant", "message": dict(message)} if not event.get("isApiErrorMessage"):
            return message
    return {}


def _ids(event: Json, kind: str, field: str) -> set[str]:
    blocks = _blocks(_message(event).get("content"))
    return {str(block.get(field)) for block in blocks if isinstance(block, dict) and block.get("type") == kind}


def _results(event: Json) -> set[str]:
    return _ids(event, "tool_result", "tool_use_id")


def _reply(event: Json) -> str:
    return str(_message(event).get("id") or "") if event.get("type") == "assistant" else ""


def _branch(events: list[Json], leaf: int) -> tuple[list[int], bool]:
    """The events up to `leaf`, and whether they reach a root. Compaction starts a new root."""
    by_id = {str(event["uuid"]): n for n, event in enumerate(events) if "uuid" in event}
    by_id.pop(str(events[leaf].get("uuid")), None)
    branch = [leaf]
    # Each id is taken once, so that a cycle ends.
    while (parent := events[branch[-1]].get("parentUuid")) and str(parent) in by_id:
        branch.append(by_id.pop(str(parent)))
    return branch[::-1], not parent


def _with_parallel_calls(events: list[Json], branch: list[int], main: list[int]) -> list[int]:
    """Add the events of parallel calls to a branch. Each result's parent is its own call, so they fork the tree."""
    lines: dict[str, dict[str, int]] = defaultdict(dict)
    answers: dict[str, int] = {}
    for n in main:
        lines[_reply(events[n])][str(events[n].get("uuid", n))] = n
        answers |= dict.fromkeys(_results(events[n]), n)
    answered = {call for n in branch for call in _results(events[n])}
    kept: list[int] = []
    for n in branch:
        if not (reply := _reply(events[n])):
            kept.append(n)
        elif parts := list(lines.pop(reply, {}).values()):
            calls = {call for part in parts for call in _ids(events[part], "tool_use", "id")}
            aside = {answers[call] for call in calls - answered if call in answers} if len(calls) > 1 else set()
            kept += [*parts, *sorted(aside)]
    return kept


def _joined(events: list[Json], kept: list[int]) -> tuple[list[Json], list[int]]:
    """The lines of one reply make one message, and so do the results that follow it."""
    messages: list[Json] = []
    sources: list[int] = []
    answer: Json | None = None
    for n in kept:
        event, content = events[n], _message(events[n]).get("content")
        if sources and _reply(event) and _reply(event) == _reply(events[sources[-1]]):
            _extend(messages[-1], content)
        elif _results(event) and answer is not None:
            _extend(answer, content)
        else:
            messages.append({"role": event["type"], "content": copy(content)})
            sources.append(n)
            if event["type"] == "assistant":
                answer = None
            elif _results(event):
                answer = messages[-1]
    return messages, sources


def _extend(message: Json, content: Any) -> None:
    message["content"] = _blocks(message["content"])
    message["content"] += _blocks(content)


def _blocks(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [text_block(content) if isinstance(content, str) else content]
