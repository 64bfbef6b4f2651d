"""Finds the reasons to doubt a later write in a list of messages, and keeps them when the list is trimmed."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain

from toolbound._core import wording
from toolbound._core.blocks import WEB_RESULTS, as_blocks, connector_tool, text_block
from toolbound._core.entries import Doubts, ToolFacts
from toolbound._core.fingerprints import fingerprint_as_sent
from toolbound._core.text import parse_container, text_of
from toolbound._core.values import Json
from toolbound.history._repairs.summaries import joined, parted

_NOTED_UNKNOWN = re.compile(re.escape(wording.DROPPED_UNKNOWN).replace(re.escape("{name}"), "([^`]+)"))
_NOTED_EDIT = re.compile(re.escape(wording.EDITED).replace(r"\{id\}", r"(\S+)").replace(r"\{input\}", "(.*)"))
_NOTED_LATE = re.compile(re.escape(wording.NOTE) + r" The earlier call of `[^`]+` \((\S+)\)")
_NOTED_WRITE = re.compile(r"\b[0-9a-f]{32}\b")
# The tool name for output whose call is lost. Any tool may have written it.
_ANY_TOOL = ""


@dataclass
class Seen:
    """Facts read from the messages alone. `doubts` turns them into doubts, given an agent's tools.

    Attributes:
        unknown: The tools with an unknown outcome.
        read_from: The tools whose results the model has read.
        writes: The fingerprints that a note gives of writes since the last answer.
        untold: For each call that ran since the last answer: its tool, its fingerprint, and whether it failed.
    """

    unknown: set[str] = field(default_factory=set)
    untrusted: bool = False
    read_from: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    untold: set[tuple[str, str, bool]] = field(default_factory=set)

    def doubts(self, tools: Mapping[str, ToolFacts]) -> Doubts:
        untrusted = any(facts.untrusted and self.read_from & {name, _ANY_TOOL} for name, facts in tools.items())
        writes = self.writes | {
            fingerprint
            for name, fingerprint, failed in self.untold
            if name in tools and tools[name].effect != "read" and (not failed or tools[name].can_fail_partway)
        }
        return Doubts(tuple(sorted(self.unknown)), self.untrusted or untrusted, tuple(sorted(writes)))


class Trimmed(list[Json]):
    """What `trim` returns when it has dropped calls.

    Only an agent knows which tools write or are untrusted, so this keeps the names and fingerprints for it to judge.
    """

    def __init__(self, kept: Iterable[Json] = (), dropped: Seen | None = None) -> None:
        super().__init__(kept)
        self.dropped = dropped or Seen()


def dropped_from(messages: object) -> Seen:
    return messages.dropped if isinstance(messages, Trimmed) else Seen()


def seen_in(messages: list[Json], dropped: Seen | None = None) -> Seen:
    """What the messages show. `dropped` is what was seen in earlier messages that were trimmed."""
    seen = Seen(read_from=set(dropped.read_from), untold=set(dropped.untold)) if dropped else Seen()
    answered = {str(block.get("tool_use_id")) for message in messages for block in _blocks(message)}
    calls: dict[str, Json] = {}
    results = _Results()
    for message in messages:
        blocks = list(_blocks(message))
        if reads_as_answer(message) and not results.is_only_noted(blocks):
            seen.writes, seen.untold, results.ran = set(), set(), {}
        for block in blocks:
            if block["type"] == "tool_use" and isinstance(block.get("name"), str):
                calls[str(block.get("id"))] = block
                # A call with no result is what a crash leaves behind. `repair` also treats its outcome as unknown.
                if str(block.get("id")) not in answered:
                    seen.unknown.add(block["name"])
            elif block["type"] == "tool_result" and (call := calls.get(str(block.get("tool_use_id")))):
                results.read(seen, call, block)
            elif block["type"] == "text" and message.get("role") != "assistant":
                _read_text(seen, text := text_of([block]))
                results.named = late[1] if (late := _NOTED_LATE.match(text)) else None
            elif block["type"] == "mcp_tool_use":
                seen.read_from.add(connector_tool(block.get("server_name")))
            else:
                seen.untrusted |= block["type"] in WEB_RESULTS
    seen.unknown.update(name for name, _ in results.unknown)
    edits = edits_in(messages) if results.ran else {}
    for call, failed in chain(*results.ran.values()):
        given = edits.get(str(call.get("id")), call.get("input"))
        seen.untold.add((call["name"], fingerprint_as_sent(call["name"], given), failed))
    return seen


def _blocks(message: Json) -> Iterator[Json]:
    content = message.get("content")
    blocks = as_blocks(content) if isinstance(content, str | list) else []
    return (block for block in blocks if isinstance(block, dict) and isinstance(block.get("type"), str))


def reads_as_answer(message: Json) -> bool:
    """Whether a message has the form of a final answer. A paused turn ends with a server call or its result instead."""
    if message.get("role") != "assistant":
        return False
    blocks = list(_blocks(message))
    ends_with_text = bool(text_of(blocks[-1:]).strip())
    return ends_with_text and all(block["type"] != "tool_use" for block in blocks)


@dataclass
class _Results:
    """What the results say so far, by call id. A late result takes the place of what was said of its call before.

    Attributes:
        ran: The calls that ran since the last answer, and whether they failed. Some endpoints use an id twice.
        unknown: The tool and the id of each call whose outcome is unknown.
        named: The id of the original call, taken from the note that comes before a late result.
    """

    ran: dict[str, list[tuple[Json, bool]]] = field(default_factory=dict)
    unknown: set[tuple[str, str]] = field(default_factory=set)
    named: str | None = None
    was_late: bool = False

    def is_only_noted(self, blocks: list[Json]) -> bool:
        """Whether this is the loop's own "Noted." after a late result, which tells the user nothing."""
        return self.was_late and text_of(blocks) == wording.LATE_READ

    def read(self, seen: Seen, call: Json, result: Json) -> None:
        said, is_error = text_of(result.get("content")), bool(result.get("is_error"))
        call_id, name = str(call.get("id")), call["name"]
        seen.read_from.add(name)
        self.was_late = call_id.startswith(wording.LATE_ID)
        if self.was_late and self.named:
            call_id, self.named = self.named, None
            self.unknown.discard((name, call_id))
            self.ran.pop(call_id, None)
        is_unknown = is_error and said.startswith(wording.UNKNOWN)
        if is_unknown:
            self.unknown.add((name, call_id))
        # A later successful call of the tool must have been approved despite the unknown outcome, so it clears that
        # doubt. A late result does not, because its call may have started earlier.
        elif not is_error and not self.was_late:
            seen.unknown.discard(name)
            self.unknown = {other for other in self.unknown if other[0] != name}
        if not (is_error and said.startswith(wording.NEVER_STARTED)):
            failed = is_error and not is_unknown and said != wording.WAITS_FOR_RESULT
            self.ran.setdefault(call_id, []).append((call, failed))


def edits_in(messages: list[Json]) -> dict[str, Json]:
    """The inputs that approvers put in place of the model's, by call id."""
    found = (_noted_edit(block) for message in messages if message.get("role") == "user" for block in _blocks(message))
    return {edit[1]: data for edit in found if edit and isinstance(data := parse_container(edit[2]), dict)}


def _noted_edit(block: Json) -> re.Match[str] | None:
    if block["type"] != "tool_result":
        return _NOTED_EDIT.fullmatch(text_of([block]))
    # The note comes after the tool's own output. It must name this call, so that a tool cannot fake an edit of another.
    edit = _NOTED_EDIT.fullmatch(text_of(list(_blocks(block))[1:][-1:]))
    return edit if edit and edit[1] == block.get("tool_use_id") else None


def _read_text(seen: Seen, text: str) -> None:
    if text.startswith(wording.TOOL_OUTPUT):
        seen.read_from.add(_ANY_TOOL)
        seen.untrusted |= "server call" in text[:40]
    elif text.startswith(wording.DROPPED):
        seen.unknown.update(_NOTED_UNKNOWN.findall(text))
        seen.writes.update(_NOTED_WRITE.findall(text))
        seen.untrusted |= wording.DROPPED_UNTRUSTED in text


def note_of_lost(before: Doubts, after: Doubts) -> list[Json]:
    """A text block that names each doubt which a shorter history no longer shows, if there is any."""
    lost = [wording.DROPPED_UNKNOWN.format(name=name) for name in before.unknown if name not in after.unknown]
    lost += [wording.DROPPED_UNTRUSTED] if before.untrusted and not after.untrusted else []
    if writes := sorted(set(before.writes) - set(after.writes)):
        lost.append(wording.DROPPED_WRITES.format(references=", ".join(writes)))
    return [text_block(" ".join([wording.DROPPED, *lost]))] if lost else []


def noting_lost(kept: list[Json], before: Doubts, tools: Mapping[str, ToolFacts]) -> list[Json]:
    """`kept`, starting with a note of the doubts that it no longer shows."""
    if not kept or before == Doubts() or not (note := note_of_lost(before, seen_in(kept).doubts(tools))):
        return kept
    head, rest = parted(kept)
    return joined(head, note, rest)


def carrying(kept: list[Json], before: Seen) -> list[Json]:
    """`kept`, with the facts from the dropped messages attached, for an agent to judge later."""
    after = seen_in(kept)
    lost = Seen(read_from=before.read_from - after.read_from, untold=before.untold - after.untold)
    return kept if lost == Seen() else Trimmed(kept, lost)
