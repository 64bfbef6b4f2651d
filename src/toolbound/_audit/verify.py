"""`run.verify()`: checks a run's record against toolbound's guarantees, and its answer against the tool results."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

from toolbound._answers.checks import stale, untrue
from toolbound._answers.figures import Evidence
from toolbound._answers.grounds import Grounds
from toolbound._answers.working import Reckoner
from toolbound._audit.masking import Masker, masked
from toolbound._core import wording
from toolbound._core.blocks import SERVER_CALLS, as_blocks
from toolbound._core.decisions import RECONCILE
from toolbound._core.entries import (
    Asked,
    CallFinished,
    HandedOut,
    InputSchema,
    MovedToEnd,
    Policy,
    Settled,
    WriteStarted,
)
from toolbound._core.errors import DefinitionError
from toolbound._core.loading import BUILT_IN, READERS
from toolbound._core.state import State
from toolbound._core.text import printable, shorten, text_of, to_json
from toolbound._core.values import Call, Json
from toolbound._tools.validation import InvalidInput, Validator
from toolbound.history._repairs.doubts import edits_in
from toolbound.history._repairs.pairing import CODES as PAIRING_CODES
from toolbound.history._rules.check import scan

_NO_ANSWER = "there is no answer to check"
_MOST_EARLIER_ANSWERS = 20
# For each call that ran, by id: the policy and the schema that it was held to.
_RanUnder = dict[str, tuple[Policy, InputSchema | None]]


@dataclass(frozen=True, slots=True)
class Check:
    """One line of a `Report`.

    Attributes:
        name: What was checked: `calls`, `pairing`, `writes`, `figures`, `grounding`, `claims` or `freshness`.
        status: `"ok"`, `"failed"` or `"note"`. A note is for you to judge, and does not fail the report.
        message: What the check found.
    """

    name: str
    status: Literal["ok", "note", "failed"]
    message: str

    def __str__(self) -> str:
        return f"{self.status:<6} {self.name}: {printable(self.message)}"


@dataclass(frozen=True, slots=True)
class Report:
    """The result of `run.verify()`. It is true if no check failed, and it prints as one line for each check.

    Attributes:
        checks: Each `Check` that was made.
        unsupported: The numbers and identifiers in the answer that are in no tool result or prompt.
    """

    checks: list[Check]
    unsupported: list[str]

    @property
    def ok(self) -> bool:
        """Whether no check failed."""
        return all(check.status != "failed" for check in self.checks)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join(map(str, self.checks))


def verify(state: State, transcript: list[Json], history: list[Json], unknown_earlier: list[str]) -> Report:
    """Verify a run. Evidence comes from the transcript, because a summary may have replaced results in the history."""
    answer = state.replies.last_text if state.ended.status == "answered" else None
    counted, unsupported = _figures(state, transcript, answer)
    ran, masker, record = _ran_under(state), Masker(state), Grounds(state, [])
    checks = [
        _calls(state, ran),
        _pairing(state, transcript, history),
        _writes(state, ran, unknown_earlier),
        counted,
        _grounding(state),
        _judged("claims", answer, answer and untrue(answer, record), "it claims nothing that did not happen"),
        _judged("freshness", answer, answer and stale(answer, record), "it gives no old figure as current"),
    ]
    return Report([replace(check, message=masker.text(check.message)) for check in checks], unsupported)


def _judged(name: str, answer: str | None, objection: str | None, otherwise: str) -> Check:
    if answer is None:
        return Check(name, "note", _NO_ANSWER)
    return Check(name, "failed", objection) if objection else Check(name, "ok", otherwise)


def _figures(state: State, transcript: list[Json], answer: str | None) -> tuple[Check, list[str]]:
    if answer is None:
        return Check("figures", "note", _NO_ANSWER), []
    evidence = Evidence([_readable(state.settings.system), *_evidence(state, transcript)])
    failed = {block.get("tool_use_id") for _, block in _blocks(transcript) if block.get("is_error")}
    evidence.add_dates(
        [b["input"] for _, b in _blocks(transcript) if b["type"] == "tool_use" and b["id"] not in failed]
    )
    reckoner = Reckoner(evidence)
    said = [text_of(message["content"]) for message in transcript if message["role"] == "assistant"]
    for earlier in [text for text in said if text and text != answer][-_MOST_EARLIER_ANSWERS:]:
        reckoner.read(earlier)
    found: dict[str, str | None] = {}
    for figure, working in reckoner.read(answer):
        # A figure that stands twice is supported only if it is so both times.
        found[figure.text] = None if found.get(figure.text, "") is None else working
    if unsupported := [text for text, working in found.items() if working is None]:
        return Check("figures", "failed", f"no tool result or prompt holds {_listed(unsupported)}"), unsupported
    held = _listed(text for text, working in found.items() if not working)
    worked = _listed(f"{text} = {working}" for text, working in found.items() if working)
    parts = [held and f"a tool result or a prompt holds {held}", worked]
    return Check("figures", "ok", "; ".join(filter(None, parts)) or "none stated"), []


def _listed(items: Iterable[str]) -> str:
    return shorten(", ".join(items), 1000)


def _named(calls: Iterable[Call]) -> str:
    return _listed(f"{call.name} ({call.id})" for call in calls)


def _ran_under(state: State) -> _RanUnder:
    """The policy and schema in force when each call ran. The tools may have changed since, even during the run."""
    ran: _RanUnder = {}
    for before, entry in (top.opened(entry) for top, entry in state.replay()):
        if isinstance(entry, WriteStarted | HandedOut):
            ran[entry.call_id] = before.settings.policy, None
        elif isinstance(entry, Asked):
            ran.pop(entry.call_id, None)
        # These two endings may come from a later process, whose tools are not those that the call ran with.
        elif isinstance(entry, CallFinished) and entry.attempts and entry.reason not in ("interrupted", "settled"):
            schema = entry.schema or before.settings.schemas.get(before.calls[entry.call_id].name)
            ran[entry.call_id] = before.settings.policy, schema
    return ran


def _calls(state: State, ran_under: _RanUnder) -> Check:
    validators: dict[int, Validator] = {}
    bad = []
    for call_id, (policy, held_to) in ran_under.items():
        call = state.call(call_id)
        try:
            if held_to and id(held_to) not in validators:
                validators[id(held_to)] = Validator(held_to.schema, typed=held_to.typed)
            if held_to:
                validators[id(held_to)].validate(call.input)
        except InvalidInput:
            bad.append(call)
            continue
        except DefinitionError:
            # An earlier release took a schema that this one cannot read.
            pass
        bad += [call] * (call.name not in policy.tools and call.name not in BUILT_IN)
    if bad:
        return Check("calls", "failed", f"ran without a declared tool or valid input: {_named(bad)}")
    ran, asked = len(ran_under), sum(len(run.calls.all) for run in state.family)
    return Check("calls", "ok", f"{ran} of {asked} ran{', each a declared tool with valid input' if ran else ''}")


def _pairing(state: State, transcript: list[Json], history: list[Json]) -> Check:
    faults = [f.cause for f in scan(history) if f.severity == "error" and f.code in PAIRING_CODES]
    # A moved run's earlier results may be on another branch, so do not look for them in this transcript.
    has_moved = any(isinstance(entry, MovedToEnd) for entry in state.entries)
    answered = {block.get("tool_use_id") for _, block in _blocks(transcript, "user")}
    faults += [
        f"Call {call_id} has no result." for call_id in state.calls.all if call_id not in answered and not has_moved
    ]
    if faults:
        return Check("pairing", "failed", shorten(" ".join(faults), 1000))
    return Check("pairing", "ok", "every result carries its call's id, in a user turn")


def _writes(state: State, ran_under: _RanUnder, earlier: list[str]) -> Check:
    writes = [run.calls[call_id] for run in state.family for call_id in run.calls.writes]
    made = [call for call in writes if call.outcome == "ok"]
    unknown = [call for call in writes if call.outcome in ("unknown", "pending")]
    forbidden = [call for call in writes if call.id in ran_under and ran_under[call.id][0].read_only]
    edited = [
        f"{c.name} ({c.id}) from {to_json(c.asked)} to {to_json(c.input)}"
        for c in (masked(run, call) for run, call in state.every_call())
        if c.asked is not None
    ]
    groups = {"started in read-only mode": forbidden, "outcome unknown": unknown, "made": made}
    by = settlers(state)
    for call in writes:
        if by.get(call.id) == RECONCILE and call.reason == "settled":
            verdict = "made" if call.outcome == "ok" else "not made"
            groups.setdefault(f"settled by {by[call.id]} as {verdict}", []).append(call)
    message = "; ".join(f"{label}: {_named(calls)}" for label, calls in groups.items() if calls)
    message = "; ".join(filter(None, [message, f"edited by the approver: {_listed(edited)}" if edited else ""]))
    none = "none made, in read-only mode" if state.settings.policy.read_only else "none made"
    if earlier:
        message = f"{message or none}; earlier in the conversation, an outcome is unknown: {_listed(earlier)}"
    return Check("writes", "failed" if unknown or forbidden else "note" if earlier else "ok", message or none)


def settlers(state: State) -> dict[str, str]:
    """Who settled each write of a run and its sub-agents, by the call's id."""
    return {
        entry.call_id: entry.by
        for _, entry in map(state.opened, state.entries)
        if (isinstance(entry, Settled) or (isinstance(entry, CallFinished) and entry.reason == "settled")) and entry.by
    }


def _grounding(state: State) -> Check:
    if state.ended.status != "answered":
        return Check("grounding", "note", f"there is no answer ({state.ended.reason or state.ended.status})")
    served = any(block["type"] in SERVER_CALLS for _, block in _blocks(state.transcript.own))
    if not state.calls.all and not served:
        return Check("grounding", "note", "the answer came with no tool call")
    # A call that was invalid or not run is resolved by any later success of its tool. Other failures need a success
    # with the same input.
    open_failures: list[Call] = []
    for call in state.calls.all.values():
        if call.outcome != "ok":
            open_failures.append(call)
        else:
            open_failures = [
                failure
                for failure in open_failures
                if failure.name != call.name
                or not (failure.input == call.input or failure.outcome in ("invalid", "not_run"))
            ]
    asked = [call for _, call in state.every_call() if call.outcome == "ok"]
    read = {str(call.input.get("call_id")) for call in asked if call.name in READERS}
    if unread := [call for call in asked if call.cut and call.id not in read]:
        return Check("grounding", "note", f"the answer came after a cut result that was not read: {_named(unread)}")
    if open_failures:
        return Check("grounding", "note", f"the answer came after a call that never succeeded: {_named(open_failures)}")
    return Check("grounding", "ok", "the answer came after tool calls that succeeded")


def _blocks(messages: list[Json], role: str | None = None) -> Iterator[tuple[str, Json]]:
    for message in messages:
        if role in (None, message["role"]):
            yield from ((message["role"], block) for block in as_blocks(message.get("content") or []))


def _evidence(state: State, transcript: list[Json]) -> Iterator[Any]:
    """The sources for an answer's figures. For a sub-agent we use its tool results, as a model wrote its answer."""
    for run in state.ancestry():
        for child in run.children.values():
            yield from _evidence(child, child.whole_transcript())
    sub_agents = {name for name, facts in state.settings.known_tools.items() if facts.delegates}
    delegated = {b["id"] for _, b in _blocks(transcript) if b["type"] == "tool_use" and b["name"] in sub_agents}
    yield from _sources(transcript[1:] if state.is_sub_agent else transcript, delegated)
    yield from map(_readable, _edits(transcript))


def _edits(transcript: list[Json]) -> Iterator[Json]:
    """The inputs that approvers edited, which count as evidence. Each is in a note, or in the late call after one."""
    yield from edits_in(transcript).values()
    for (role, note), (_, call) in pairwise(_blocks(transcript)):
        if role == "user" and str(note.get("text")).endswith(wording.LATE_EDITED) and call["type"] == "tool_use":
            yield call["input"] if call["id"].startswith(wording.LATE_ID) else {}


def _sources(messages: list[Json], delegated: set[str]) -> Iterator[Any]:
    """What users said and tools returned. The model's own words and arguments prove nothing."""
    for role, block in _blocks(messages):
        if "tool_use_id" in block:
            failed = block.get("is_error") or block.get("status") == "failed" or block["tool_use_id"] in delegated
            yield None if failed else _readable(block.get("content"))
        elif role != "assistant" and not _is_note(str(block.get("text"))):
            yield _readable(block)


def _is_note(text: str) -> bool:
    return text.startswith(wording.NOTE) and not text.startswith(wording.CONTEXT)


def _readable(value: Any) -> Any:
    """A value without base64 data and encrypted fields, in which any number could turn up by chance."""
    if isinstance(value, list):
        return [_readable(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") == "base64" or str(value.get("type")).endswith("_error"):
        return None
    return [_readable(item) for key, item in value.items() if not key.startswith(("encrypted_", "cache_control"))]
