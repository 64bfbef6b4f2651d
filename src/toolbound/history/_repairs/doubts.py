"""The one place that reads our own prose: in messages that come from outside, where no ledger is at hand.

It finds the reasons to doubt a later write, and words them so that they outlast a trim and a trip through JSON.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Literal, NamedTuple

from toolbound._core import wording
from toolbound._core.blocks import WEB_RESULTS, as_blocks, connector_tool, text_block
from toolbound._core.entries import Doubts, ToolFacts
from toolbound._core.fingerprints import ANY_WRITE, any_call_of, fingerprint_as_sent
from toolbound._core.loading import BUILT_IN, SEARCH_TOOL, Loaded
from toolbound._core.text import parse_container, text_of
from toolbound._core.values import Json

_NOTED_UNKNOWN = re.compile(re.escape(wording.DROPPED_UNKNOWN).replace(re.escape("{name}"), "([^`]+)"))
_NOTED_EDIT = re.compile(re.escape(wording.EDITED).replace(r"\{id\}", r"(\S+)").replace(r"\{input\}", "(.*)"))
_NOTED_LATE = re.compile(re.escape(wording.NOTE) + r" The earlier call of `[^`]+` \((\S+)\)")
_NOTED_WRITES, _NOTED_ELSEWHERE = (
    re.compile(re.escape(sentence).replace(re.escape("{references}"), "([0-9a-f, ]+)"))
    for sentence in (wording.DROPPED_WRITES, wording.ELSEWHERE)
)
_NOTED_TOOLS = re.compile(re.escape(wording.WRITTEN_BY).replace(re.escape("{names}"), "((?:`[^`]+`(?:, )?)+)"))
_SUB_AGENTS_WRITE = re.compile(r"^- `([^`]+)` (.*) (was made|has an unknown outcome|was started)[^{}]*$", re.MULTILINE)
# A note names at most so many fingerprints. Past that it puts every write in doubt.
_MOST_REFERENCES = 120
# The tool name for output whose call is lost. Any tool may have written it.
_ANY_TOOL = ""
# Only an agent knows which tools write or are untrusted, so `trim` names them all. These words must not change.
_LEFT_OUT = f"{wording.NOTE} Some earlier calls are not shown."
_READ_FROM = "Their tools:"
_UNTOLD = {False: "Ran since the last answer:", True: "Failed since the last answer:"}
_NOTED_CALLS = re.compile(rf"({'|'.join([_READ_FROM, *_UNTOLD.values()])}) ((?:`[^`]*`(?:, )?)+)")
# Any other name is no tool's, and may be a sentence that an attacker had the model write.
_TOOL_NAME = re.compile(rf"({connector_tool('')}[^`]{{1,128}}|[\w.:-]{{0,128}})", re.ASCII)
_UNDECLARED = ToolFacts("write")


def _facts(tools: Mapping[str, ToolFacts], name: str) -> ToolFacts:
    return tools.get(name) or (ToolFacts("read") if name in BUILT_IN else _UNDECLARED)


class _Ran(NamedTuple):
    name: str
    input: Any
    failed: bool


@dataclass
class Seen:
    """Facts read from the messages alone.

    Attributes:
        plain: The doubts that show without knowing any tool: those in notes, unknown outcomes, and the web's results.
        read_from: The tools whose results the model has read.
        untold: The calls that ran since the last answer, by their fingerprints. One that only a note names has no
            input, and stands for any call of its tool.
        cleared: As in `Doubts`.
    """

    plain: Doubts = field(default_factory=Doubts)
    read_from: set[str] = field(default_factory=set)
    untold: dict[str, _Ran] = field(default_factory=dict)
    cleared: set[str] = field(default_factory=set)

    def has_untold(self, name: str, failed: bool) -> bool:
        """A call that was made also stands for one that failed."""
        return any(call.name == name and call.failed in (False, failed) for call in self.untold.values())

    def add(self, doubts: Doubts) -> None:
        self.plain |= doubts
        if doubts.unknown:
            self.cleared.clear()

    def doubts(self, tools: Mapping[str, ToolFacts], respell: Callable[[str, Json], Iterable[str]]) -> Doubts:
        """The doubts for an agent with these tools. `respell` gives the other fingerprints of a call of one of them."""
        untrusted = any(facts.untrusted and self.read_from & {name, _ANY_TOOL} for name, facts in tools.items())
        noted, writes, writers = {*self.plain.writes, *self.plain.elsewhere}, set[str](), set[str]()
        for fingerprint, call in self.untold.items():
            facts = _facts(tools, call.name).of(call.input)
            if facts.effect == "read" or (call.failed and not facts.can_fail_partway) or fingerprint in noted:
                continue
            can_respell = call.name in tools and isinstance(call.input, dict)
            writes |= {fingerprint, *(respell(call.name, call.input) if can_respell else ())}
            writers.add(call.name)
        cleared = tuple(self.cleared) if self.plain.unknown else ()
        return self.plain | Doubts(untrusted=untrusted, writes=tuple(writes), tools=tuple(writers), cleared=cleared)


class _Carrier(dict[str, Any]):
    """A message with facts for an agent that have no place in it. They survive a copy of its list, but not JSON.

    `trim` adds the input of the calls that it dropped, which spares approvals. `Run.messages` adds what later turns
    have done. All else that the guard needs is in a note.
    """

    carried: Seen


def with_carried(messages: list[Json], carried: Seen) -> list[Json]:
    if not messages or carried == Seen():
        return messages
    first = _Carrier(messages[0])
    first.carried = carried
    return [first, *messages[1:]]


def carried_by(messages: Iterable[object]) -> Seen:
    return next((message.carried for message in messages if isinstance(message, _Carrier)), Seen())


def is_only_words(messages: list[Json]) -> bool:
    """Whether they are one plain prompt, which shows nothing. Most runs start from that."""
    text = messages[0]["content"] if len(messages) == 1 else None
    return isinstance(text, str) and not text.startswith((wording.NOTE, wording.TOOL_OUTPUT))


def seen_in(messages: list[Json], dropped: Seen | None = None) -> Seen:
    """What the messages show. `dropped` is what their list carries besides."""
    seen = Seen(untold=dict(dropped.untold)) if dropped else Seen()
    answered = {str(block.get("tool_use_id")) for message in messages for block in _blocks(message)}
    calls: dict[str, Json] = {}
    results = _Results()
    for place, message in enumerate(messages, 1):
        blocks = list(_blocks(message))
        if (
            reads_as_answer(message)
            and not results.is_only_noted(blocks)
            and not _sends_back(messages[place : place + 1])
        ):
            seen.untold, results.ran = {}, {}
            if seen.plain.writes or seen.plain.restored:
                seen.plain = replace(seen.plain, writes=(), restored=False)
        for block in blocks:
            if block["type"] == "tool_use" and isinstance(block.get("name"), str):
                calls[str(block.get("id"))] = block
                # A call with no result is what a crash leaves behind. `repair` also treats its outcome as unknown.
                if str(block.get("id")) not in answered:
                    seen.add(Doubts(unknown=(block["name"],)))
            elif block["type"] == "tool_result" and (call := calls.get(str(block.get("tool_use_id")))):
                results.read(seen, call, block)
            elif block["type"] == "text" and message.get("role") != "assistant":
                _read_text(seen, text := text_of([block]))
                results.named = late[1] if (late := _NOTED_LATE.match(text)) else None
            elif block["type"] == "mcp_tool_use":
                seen.read_from.add(connector_tool(block.get("server_name")))
            elif block["type"] in WEB_RESULTS:
                seen.plain = replace(seen.plain, untrusted=True)
    if dropped:
        seen.add(dropped.plain)
    if results.unknown:
        seen.plain |= Doubts(unknown=tuple(name for name, _ in results.unknown))
    edits = edits_in(messages) if results.ran else {}
    # A call that was made takes the place of the same call that failed.
    for call, failed in sorted(chain(*results.ran.values()), key=lambda each: not each[1]):
        given = edits.get(str(call.get("id")), call.get("input"))
        seen.untold[fingerprint_as_sent(call["name"], given)] = _Ran(call["name"], given, failed)
    return seen


def _blocks(message: Json) -> Iterator[Json]:
    content = message.get("content")
    blocks = as_blocks(content) if isinstance(content, str | list) else []
    return (block for block in blocks if isinstance(block, dict) and isinstance(block.get("type"), str))


def _sends_back(following: list[Json]) -> bool:
    return any(text_of([block]).startswith(wording.SENT_BACK) for message in following for block in _blocks(message))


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
        if said.startswith(wording.UNTRUSTED_NOTE):
            seen.plain = replace(seen.plain, untrusted=True)
        self.was_late = call_id.startswith(wording.LATE_ID)
        if self.was_late and self.named:
            call_id, self.named = self.named, None
            self.unknown.discard((name, call_id))
            self.ran.pop(call_id, None)
        is_unknown = is_error and said.startswith(wording.UNKNOWN)
        if is_unknown:
            self.unknown.add((name, call_id))
            seen.cleared.clear()
        # A later successful call of the tool must have been approved despite the unknown outcome, so it clears that
        # doubt. A late result does not, because its call may have started earlier.
        elif not is_error and not self.was_late:
            seen.cleared.add(name)
            if name in seen.plain.unknown:
                seen.plain = replace(seen.plain, unknown=tuple(each for each in seen.plain.unknown if each != name))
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
    """A note can only add doubts, so a user who forges one gains nothing."""
    if text == wording.OUTSIDE:
        seen.plain |= Doubts(untrusted=True)
    elif text.startswith(wording.TOOL_OUTPUT):
        seen.read_from.add(_ANY_TOOL)
        seen.plain |= Doubts(untrusted="server call" in text[:40])
    elif text.startswith((wording.DROPPED, wording.UNSHOWN)):
        noted = Doubts(
            unknown=tuple(_NOTED_UNKNOWN.findall(text)),
            untrusted=wording.DROPPED_UNTRUSTED in text,
            writes=_items(_NOTED_WRITES, text),
            elsewhere=_items(_NOTED_ELSEWHERE, text),
            tools=_items(_NOTED_TOOLS, text),
            restored=wording.RESTORED in text,
        )
        seen.add(noted)
    elif text.startswith(_LEFT_OUT):
        for label, listed in _NOTED_CALLS.findall(text):
            for name in re.findall("`([^`]*)`", listed):
                if label == _READ_FROM:
                    seen.read_from.add(name)
                elif not seen.has_untold(name, failed := label == _UNTOLD[True]):
                    seen.untold[any_call_of(name)] = _Ran(name, None, failed)


def is_from_outside(message: Json) -> bool:
    """Whether a user's message holds text that is not the user's: an untrusted prompt, or output without its call."""
    texts = (text_of([block]) for block in _blocks(message))
    return any(text == wording.OUTSIDE or text.startswith(wording.TOOL_OUTPUT) for text in texts)


def stands_for_lost(block: Json) -> bool:
    """Whether a block says that some calls and results are not in its history."""
    openings = wording.SUMMARY, wording.WRITES, wording.DROPPED, wording.UNSHOWN, wording.TOOL_OUTPUT
    return block["type"] == "compaction" or text_of([block]).startswith(openings)


def _items(sentence: re.Pattern[str], text: str) -> tuple[str, ...]:
    return tuple(item.strip("`") for listed in sentence.findall(text) for item in listed.split(", "))


def note_of_lost(doubts: Doubts, messages: list[Json], opening: str) -> list[Json]:
    """A text block that names each of the doubts which the messages do not show to every agent, if there is any."""
    if doubts == Doubts():
        return []
    shown = seen_in(messages).plain
    lost = [wording.DROPPED_UNKNOWN.format(name=name) for name in doubts.unknown if name not in shown.unknown]
    lost += [wording.DROPPED_UNTRUSTED] * (doubts.untrusted and not shown.untrusted)
    lost += [wording.RESTORED] * (doubts.restored and not shown.restored)
    lost += _references(wording.DROPPED_WRITES, doubts.writes, {*shown.writes, *shown.elsewhere})
    lost += _references(wording.ELSEWHERE, doubts.elsewhere, {*shown.elsewhere})
    if (doubts.writes or doubts.elsewhere) and (names := [name for name in doubts.tools if name not in shown.tools]):
        lost.append(wording.WRITTEN_BY.format(names=", ".join(f"`{name}`" for name in names)))
    return [text_block(" ".join([opening, *lost]))] if lost else []


def _references(sentence: str, fingerprints: Iterable[str], shown: set[str]) -> list[str]:
    lost = [] if ANY_WRITE in shown else sorted(set(fingerprints) - shown)
    return (
        [sentence.format(references=", ".join(lost if len(lost) <= _MOST_REFERENCES else [ANY_WRITE]))] if lost else []
    )


def note_of_calls(before: Seen, kept: list[Json]) -> list[Json]:
    """A text block that names the tools of the dropped calls, if a doubt may come of any."""
    if not (before.read_from or before.untold):
        return []
    after = seen_in(kept)
    listed = {_READ_FROM: set[str]() if before.plain.untrusted else before.read_from - after.read_from}
    known = {*before.plain.writes, *before.plain.elsewhere}
    for fingerprint, call in before.untold.items():
        shown = after.untold.get(fingerprint) or after.untold.get(any_call_of(call.name))
        if fingerprint not in known and not (shown and shown.failed in (False, call.failed)):
            listed.setdefault(_UNTOLD[call.failed], set()).add(call.name)
    quoted = {label: [f"`{n}`" for n in sorted(names) if _TOOL_NAME.fullmatch(n)] for label, names in listed.items()}
    sentences = [f"{label} {', '.join(names)}." for label, names in quoted.items() if names]
    return [text_block(" ".join([_LEFT_OUT, *sentences]))] if sentences else []


def carrying(kept: list[Json], before: Seen, carried: Seen) -> list[Json]:
    """`kept`, with the calls that its note stands for attached, and what the whole list `carried`."""
    after = seen_in(kept).untold
    untold = {key: call for key, call in before.untold.items() if call.input is None or after.get(key) != call}
    return with_carried(kept, replace(carried, untold=untold))


class PastWrite(NamedTuple):
    """`call_id` is that of the call in the messages, which for a sub-agent's write is the call of the sub-agent."""

    call_id: str
    name: str
    input: Any
    fate: Literal["made", "unknown", "waiting"]


def writes_in(messages: list[Json], tools: Mapping[str, ToolFacts]) -> list[PastWrite]:
    """The writes that the messages show. A late result takes the place of what was said of its call before."""
    calls: dict[str, Json] = {}
    found: dict[str, list[PastWrite]] = {}
    edits, named = edits_in(messages), None
    for block in (block for message in messages for block in _blocks(message)):
        if block["type"] == "text" and (late := _NOTED_LATE.match(text_of([block]))):
            named = late[1]
        elif block["type"] == "tool_use":
            calls[block["id"]] = block | {"input": edits.get(block["id"], block["input"])}
        elif block["type"] == "tool_result" and (call := calls.get(block["tool_use_id"])):
            if call["id"].startswith(wording.LATE_ID) and named:
                found.pop(named, None)
            found[call["id"]] = list(_writes_of(call, block, _facts(tools, call["name"]).of(call["input"])))
    return list(chain(*found.values()))


def _writes_of(call: Json, result: Json, facts: ToolFacts) -> Iterator[PastWrite]:
    said = text_of(result.get("content"))
    if facts.delegates:
        for name, given, fate in _SUB_AGENTS_WRITE.findall(said.partition(wording.SUB_AGENT_WRITES)[2]):
            yield PastWrite(call["id"], name, parse_container(given) or {}, "made" if fate == "was made" else "unknown")
    elif said in wording.WAITS:
        yield PastWrite(call["id"], call["name"], call["input"], "waiting")
    elif facts.is_write and not result.get("is_error"):
        yield PastWrite(call["id"], call["name"], call["input"], "made")
    elif facts.is_write and (
        said.startswith(wording.UNKNOWN) or (facts.can_fail_partway and not said.startswith(wording.NEVER_STARTED))
    ):
        yield PastWrite(call["id"], call["name"], call["input"], "unknown")


def listed_in(messages: list[Json]) -> tuple[list[str], int]:
    """The lines of the list of writes with which a compacted history begins, and how many more it counts."""
    texts = (text_of([block]) for message in messages[:1] for block in _blocks(message))
    lines = next((text for text in texts if text.startswith(wording.WRITES)), "").split("\n")
    more = re.fullmatch(r"- and (\d{1,9}) more", lines[-1])
    return [line for line in lines if line.startswith(tuple(wording.FATES.values()))], int(more[1]) if more else 0


def loaded_in(messages: list[Json], reader: str) -> Loaded:
    """What the messages have loaded, and so which tools the request for their last reply had."""
    loaded, names, referred = Loaded(), dict[object, object](), set[str]()
    for message in messages:
        if message.get("role") == "assistant":
            sent = [name for name in loaded.found if name not in referred] + [reader] * loaded.has_cut
            loaded = replace(loaded, offered=tuple(sent))
        for block in _blocks(message):
            if block["type"] == "tool_use":
                names[block.get("id")] = name = block.get("name")
                loaded = loaded.adding([name]) if isinstance(name, str) and name in loaded.found else loaded
            elif block["type"] == "tool_result" and text_of(block.get("content")).startswith(wording.CUT):
                loaded = loaded.adding(has_cut=True)
            elif block["type"] == "tool_result" and names.get(block.get("tool_use_id")) == SEARCH_TOOL:
                referred.update(found := [b["tool_name"] for b in _blocks(block) if b["type"] == "tool_reference"])
                match parse_container(text_of(block.get("content"))):
                    case {"loaded": list(listed)}:
                        found = listed
                loaded = loaded.adding(map(str, reversed(found)))
    return loaded


def late_calls_in(messages: list[Json]) -> list[Json]:
    """The calls that only bring the late result of an earlier call."""
    calls = (block for message in messages for block in _blocks(message) if block["type"] == "tool_use")
    return [call for call in calls if call["id"].startswith(wording.LATE_ID)]
