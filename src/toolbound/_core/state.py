"""The state of a run: a fold over its entries."""

from collections import Counter
from dataclasses import replace
from typing import Literal, TypeAlias

from toolbound._core.blocks import SERVER_CALLS, WEB_RESULTS, as_blocks, result_block, text_block
from toolbound._core.entries import (
    Adjusted,
    CallFinished,
    Decided,
    Doubts,
    Ended,
    Entry,
    Held,
    InputSchema,
    Noted,
    Policy,
    Replied,
    Resumed,
    Started,
    ToolFacts,
    WriteStarted,
)
from toolbound._core.text import canonical, copied, text_of
from toolbound._core.values import Call, Json, Usage

# What a reply amounts to. "cut" holds calls that were cut short, and "missed" lacks a required call.
Verdict: TypeAlias = Literal[
    "answer", "calls", "paused", "cut", "empty", "missed", "mistyped", "malformed", "truncated", "refused", "protocol"
]

# A call of a tool that does not exist is refused, so it changes nothing.
_NO_TOOL = ToolFacts("read")


class State:
    """Only `apply` changes it, and its cost does not depend on how long the run has been."""

    def __init__(self, started: Started) -> None:
        self.started = started
        self.policy = started.policy
        self.caller = started.caller
        self.ended = Ended("running")

        # The conversation. A message is replaced, never edited, and only while it is unsent.
        self.messages = list(started.messages)
        self._sent = 0
        self.call_ids = {
            block["id"]
            for message in self.messages
            for block in as_blocks(message.get("content") or [])
            if block["type"] == "tool_use"
        }
        self.open_server_calls: dict[str, Json] = {}
        self.container = started.container
        self.adjustments = set(started.adjustments)
        self.noted = False

        # The replies.
        self.rounds = 0
        self.usage = Usage()
        self.reply: Replied | None = None
        self.verdict: Verdict | None = None
        self.strikes: Counter[Verdict] = Counter()
        self.last_text = ""
        self.choice = started.tool_choice

        # The calls. `asked` holds the last reply's blocks until all of them have results.
        self.calls: dict[str, Call] = {}
        self.asked: dict[str, Json] = {}
        self.decisions: dict[str, Decided] = {}
        self.writes: dict[str, tuple[str, ...]] = {}
        self.starts: Counter[str] = Counter()
        self.repeatable: set[str] = set()
        self.failed: Call | None = None
        self.out_of_quota: set[str] = set()
        self._seen: Counter[tuple[str, ...]] = Counter()
        self.repeated: dict[str, int] = {}

        # For an audit, which may come after the agent's tools have changed.
        self.known_tools = dict(started.policy.tools)
        self.schemas: dict[str, InputSchema] = {}
        self.ran_under: dict[str, tuple[Policy, InputSchema | None]] = {}

        # The reasons to doubt a write.
        self.writes_made: set[str] = set()
        self.unknown_tools = set(started.doubts.unknown)
        self.untrusted = started.doubts.untrusted

    @property
    def doubts(self) -> Doubts:
        return Doubts(tuple(sorted(self.unknown_tools)), self.untrusted)

    @property
    def unanswered(self) -> list[Call]:
        return [call for call_id in self.asked if (call := self.calls[call_id]).outcome == "pending"]

    @property
    def held(self) -> list[Call]:
        return [call for call in self.unanswered if call.reason and call.id not in self.decisions]

    @property
    def is_due(self) -> bool:
        """Whether there is work to do now: it is running, or what it waited for has been decided."""
        return self.ended.status == "running" or (
            self.ended.status == "waiting" and self.unanswered[0] not in self.held
        )

    @property
    def forcing(self) -> bool:
        return self.choice is not None and self.choice["type"] in ("any", "tool")

    @property
    def unforced_choice(self) -> Json:
        return {key: value for key, value in (self.choice or {}).items() if key != "name"} | {"type": "auto"}

    def facts(self, call: Call) -> ToolFacts:
        return self.policy.tools.get(call.name, _NO_TOOL)

    def apply(self, entry: Entry) -> None:
        match entry:
            case Replied():
                self._replied(entry)
            case CallFinished():
                self._call_finished(entry)
            case WriteStarted():
                self._write_started(entry)
            case Held():
                self.calls[entry.call_id] = replace(self.calls[entry.call_id], reason=entry.doubt)
            case Resumed():
                self._resumed(entry)
            case Decided():
                self._decided(entry)
            case Noted():
                self._noted(entry)
            case Adjusted():
                self._adjusted(entry)
            case Ended():
                self.ended = entry
            case Started():
                raise ValueError("A run starts once.")

    def _resumed(self, entry: Resumed) -> None:
        self.ended = Ended("running")
        self.caller = entry.caller
        self.policy = replace(entry.policy, read_only=entry.policy.read_only or self.policy.read_only)
        for name, facts in entry.policy.tools.items():
            earlier = self.known_tools.get(name, facts)
            self.known_tools[name] = replace(facts, sensitive=tuple(sorted({*earlier.sensitive, *facts.sensitive})))
        self.adjustments = set(entry.adjustments)

    def _write_started(self, entry: WriteStarted) -> None:
        call = self.calls[entry.call_id]
        self.writes[call.id] = entry.fingerprints
        self.starts[call.id] += 1
        self.ran_under[call.id] = self.policy, None
        if self.facts(call).effect == "idempotent":
            self.repeatable.add(call.id)

    def _replied(self, reply: Replied) -> None:
        self.rounds += 1
        self.usage += reply.usage
        self.reply = reply
        self.container = reply.container or self.container
        self.last_text = text_of(reply.content) or self.last_text
        self.noted, self.repeated = False, {}
        if reply.content:
            self.messages.append({"role": "assistant", "content": reply.content})
        self._sent = len(self.messages)
        called = []
        for block in reply.content:
            if block["type"] == "tool_use":
                self.asked[block["id"]] = block
                self.calls[block["id"]] = Call(block["id"], block["name"], copied(block["input"]))
                self.call_ids.add(block["id"])
                called.append(block["name"])
            elif block["type"] in SERVER_CALLS:
                self.open_server_calls[block["id"]] = block
                called.append(block.get("name"))
            elif isinstance(block.get("tool_use_id"), str):
                self.open_server_calls.pop(block["tool_use_id"], None)
                self.untrusted |= block["type"] in WEB_RESULTS

        verdict = self._judge(reply)
        if self.choice and self.forcing and verdict in ("calls", "answer", "paused"):
            if called and self.choice.get("name", called[0]) in called:
                self.choice = self.unforced_choice
            elif verdict != "paused":
                verdict = "missed"
        if verdict == "answer" and reply.mistyped:
            verdict = "mistyped"
        if verdict == "calls":
            self.strikes.clear()
        self.strikes[verdict] += 1
        self.verdict = verdict

    def _judge(self, reply: Replied) -> Verdict:
        match reply.stop_reason:
            # Some gateways send calls under `end_turn`.
            case "tool_use" | "end_turn" if self.asked:
                return "calls"
            case "end_turn" | "stop_sequence" if not self.asked:
                return "answer" if text_of(reply.content).strip() else "empty"
            case "pause_turn" | "compaction":
                return "paused"
            case "max_tokens" if self.asked:
                return "cut"
            case "max_tokens" | "model_context_window_exceeded" | "server_timeout":
                return "truncated"
            case "schema_enforcement_failed":
                return "malformed"
            case "refusal":
                return "refused"
        return "protocol"

    def _decided(self, decision: Decided) -> None:
        self.decisions[decision.call_id] = decision
        if decision.approved:
            self.unknown_tools.discard(self.calls[decision.call_id].name)

    def _call_finished(self, entry: CallFinished) -> None:
        asked = self.calls[entry.call_id]
        if asked.outcome != "pending":
            raise ValueError(f"Call {asked.id} has a result already.")
        call = self.calls[asked.id] = replace(
            asked,
            outcome=entry.outcome,
            reason=entry.reason,
            result=entry.result,
            attempts=entry.attempts,
            seconds=entry.seconds,
        )
        if entry.schema:
            self.schemas[call.name] = entry.schema
        if call.attempts and call.reason != "interrupted":
            self.ran_under[call.id] = self.policy, self.schemas.get(call.name)
        if call.outcome == "unknown":
            self.unknown_tools.add(call.name)
        if call.id in self.writes and call.outcome in ("ok", "unknown"):
            self.writes_made.update(self.writes[call.id])
        if call.reason == "quota_exceeded":
            self.out_of_quota.add(call.name)
        if call.attempts and call.outcome != "ok":
            self.failed = self.failed or call
        if not self.unanswered:
            self._close_round()

    def results(self, calls: list[Call]) -> Json:
        """The user message that answers the last reply."""
        blocks = [result_block(self.asked[c.id], c.result or "", is_error=c.outcome != "ok") for c in calls]
        return {"role": "user", "content": blocks}

    def _close_round(self) -> None:
        calls = [self.calls[call_id] for call_id in self.asked]
        self.messages.append(self.results(calls))
        self.asked = {}
        # Only from here on can the model have read these results.
        self.untrusted |= any(call.attempts and self.known_tools.get(call.name, _NO_TOOL).untrusted for call in calls)
        if self.verdict == "calls":
            self._count_repeats(calls)

    def _count_repeats(self, calls: list[Call]) -> None:
        # Twins within a reply count once: the model had not seen the first result when it asked again.
        fresh: dict[tuple[str, ...], str] = {}
        for call in calls:
            if call.id in self.writes and call.outcome == "ok":
                self._seen.clear()
                fresh.clear()
            elif not self.facts(call).polling:
                # The message for an exception holds a reference that differs each time.
                result = None if call.reason == "exception" else call.result
                said = result if isinstance(result, str) else canonical(result)
                fresh[call.name, canonical(call.input), call.outcome, said] = call.name
        self._seen.update(fresh.keys())
        for key, name in fresh.items():
            if self._seen[key] > 1:
                self.repeated[name] = max(self._seen[key], self.repeated.get(name, 0))

    def _noted(self, note: Noted) -> None:
        self.noted = True
        last = self.messages[-1]
        if len(self.messages) > self._sent and last["role"] == "user":
            self.messages[-1] = last | {"content": [*as_blocks(last["content"]), text_block(note.text)]}
        else:
            self.messages.append({"role": "user", "content": [text_block(note.text)]})

    def _adjusted(self, entry: Adjusted) -> None:
        self.adjustments.add(entry.what)
        if entry.messages is not None:
            self.messages = list(entry.messages)
        self._sent = len(self.messages)
        if entry.what == "container":
            self.container = None
        if entry.what == "forcing":
            self.noted = False
