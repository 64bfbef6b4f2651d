"""Converts a run to the AI SDK's messages: the user's message, and one reply built from the run's events.

The SDK expects the browser to run any call that is not marked `providerExecuted`. So we mark every call, except an
external one whose result this caller may give. If that is a write, only the one stream that has taken it leaves it
unmarked. A call that waits on its tool's question is ours to run. The question is in the reply's metadata.

The SDK also sends approvals only when no other call of the last step is open. So we do not yet show a call that waits
for its turn, and a sub-agent's waiting calls get a step of their own.
"""

import base64
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from toolbound._core.state import State
from toolbound._core.text import parse_container, to_json
from toolbound._core.values import Json
from toolbound._runtime import Stored, Summary
from toolbound.service._events import Event
from toolbound.service._views import View

# A reply has its run's id. A stored message of the user's has that id with this ending.
PROMPT = ".prompt"
_LARGEST_EXACT = 2**53 - 1
# The fields of a waiting call that the page gets with a request for approval.
_DESCRIPTOR = ("arguments", "cause", "caps", "sources")


def user_message(run_id: str, view: View) -> Json:
    parts = [part for block in next(view.messages())["content"] if (part := user_part(block))]
    return {"id": run_id + PROMPT, "role": "user", "parts": parts}


def user_part(block: Json) -> Json | None:
    if block["type"] == "text":
        return {"type": "text", "text": block["text"]}
    source = block["source"]
    # Through the library, a prompt may also point to a file that is kept elsewhere.
    if source["type"] not in ("base64", "text"):
        return None
    data = source["data"] if source["type"] == "base64" else base64.b64encode(source["data"].encode()).decode()
    part = {"type": "file", "mediaType": source["media_type"], "url": f"data:{source['media_type']};base64,{data}"}
    return part | ({"filename": block["title"]} if block.get("title") else {})


def writes_out(state: State) -> list[str]:
    """The ids of the external writes that wait for their results."""
    return [
        call.id for call in state.pending if call.reason == "external" and call.id in state.calls_with(call.id).writes
    ]


def _for_browser(value: Any) -> Any:
    """Make a value safe for the browser.

    Long integers become strings, because JavaScript would round them. A value with a key such as `__proto__` becomes
    JSON text, because the SDK would drop the whole stream.
    """

    def exact(value: Any) -> Any:
        if isinstance(value, dict):
            if "__proto__" in value or isinstance(value.get("constructor"), dict | list):
                raise ValueError
            return {key: exact(item) for key, item in value.items()}
        if isinstance(value, list):
            return [exact(item) for item in value]
        return str(value) if isinstance(value, int) and abs(value) > _LARGEST_EXACT else value

    try:
        return exact(value)
    except (ValueError, RecursionError):
        return to_json(value)


def _as_pending(call: Json) -> Json:
    pending = {"toolCallId": call["id"], "reason": call["reason"], "expires": call["expires"], "may": call["may"]}
    if question := call.get("question"):
        question = question | {"schema": _for_browser(question["schema"])}
        pending |= {"toolName": call["name"], "question": question, "hold": call["hold"]}
    return pending


@dataclass(frozen=True)
class _ChatCall:
    """One call of a reply. `facts` holds the latest value of each field of its events."""

    facts: Json
    may_approve: bool

    @cached_property
    def part(self) -> Json | None:
        facts = self.facts
        if not (state := self._state()):
            return None
        about = {"type": f"tool-{facts['name']}", "toolCallId": facts["id"], "providerExecuted": True}
        # The browser takes the function's place, so it gets what the function would, which is what was approved.
        given = facts.get("arguments") if facts.get("waits_for") == "external" else None
        return about | {"input": _for_browser(given or facts.get("input") or {})} | state

    def _state(self) -> Json | None:
        facts = self.facts
        outcome, result, waits_for = facts.get("outcome", "pending"), facts.get("result"), facts.get("waits_for")
        approval = facts.get("approval") if self.may_approve else None
        if outcome == "ok":
            parsed = parse_container(result or "")
            return {"state": "output-available", "output": result if parsed is None else _for_browser(parsed)}
        if outcome == "denied" and approval and approval.get("approved") is False:
            return {"state": "output-denied", "approval": approval}
        if outcome != "pending":
            return {"state": "output-error", "errorText": f"{outcome}: {result}" if result else outcome}
        if waits_for == "question":
            return {"state": "input-available"}
        if waits_for == "external":
            return {"state": "input-available", "providerExecuted": facts["is_withheld"]}
        if waits_for and approval:
            descriptor = {name: _for_browser(facts[name]) for name in _DESCRIPTOR if facts[name] is not None}
            more = {"descriptor": descriptor} if descriptor else {}
            return {"state": "approval-requested", "approval": approval | more}
        if waits_for or facts.get("has_started"):
            return {"state": "input-available"}
        return {"state": "approval-responded", "approval": approval} if approval and "approved" in approval else None


@dataclass
class Step:
    text: str = ""
    is_text_whole: bool = False
    calls: list[str] = field(default_factory=list)
    joined: list[Json] = field(default_factory=list)


class ChatReply:
    """The assistant's message for one run.

    Attributes:
        steps: The first holds what came before any reply of the model's.
        changed: The places of the steps that have changed since someone last emptied it.
        run: The whole run, once its event has come.
    """

    def __init__(self, run: Summary, *, may_approve: bool) -> None:
        self.id, self._order, self._may_approve = run.id, run.number, may_approve
        self.steps, self.changed = [Step()], set[int]()
        self.run: Json | None = None
        self._calls: dict[str, _ChatCall] = {}
        self._step_of_call: dict[str, int] = {}
        self._step_of_round: dict[int, int] = {}
        self._delegating: set[str] = set()

    @classmethod
    def of(cls, stored: Stored, view: View) -> "ChatReply":
        run = view.run(must_stop=bool(stored.summary.must_stop))
        reply = cls(stored.summary, may_approve="approve" in run["may"])
        for step in view.steps(stored):
            reply.apply(Event(step["kind"], step, step["seq"]))
        reply.apply(Event("run", run), writes_out(stored.state))
        return reply

    def apply(self, event: Event, withheld: Collection[str] = ()) -> None:
        """`withheld` goes with the run's last event. It has the external calls that this client must not run."""
        kind, data = event.kind, event.data
        match kind:
            case "text":
                step = self._round(data["round"])
                step.text = step.text[: data["offset"]] + data["text"]
            case "retrying":
                self._round(data["round"]).text = ""
            case "round":
                step = self._round(data["round"])
                step.text, step.is_text_whole = data["text"], True
            case "joined":
                self.steps[-1].joined.append({"type": "data-joined", "id": str(event.seq), "data": data["text"]})
                self.changed.add(len(self.steps) - 1)
            case "inside":
                self._inside(data)
            case "run":
                self._rest(data, withheld)
            case _:
                self._about_call(kind, data)

    def _round(self, round: int) -> Step:
        if round not in self._step_of_round:
            self._step_of_round[round] = len(self.steps)
            self.steps.append(Step())
        self.changed.add(self._step_of_round[round])
        return self.steps[self._step_of_round[round]]

    def _inside(self, step: Json) -> None:
        """Of a sub-agent's calls, only those that have waited for someone are shown."""
        if step["id"] not in self._delegating:
            self._delegating.add(step["id"])
            self._note(step, has_started=True)
        while step["kind"] == "inside":
            step = step["step"]
        waits = step["kind"] in ("held", "question")
        if waits and step["id"] not in self._calls and self._delegating & {*self.steps[-1].calls}:
            self.steps.append(Step())
        if waits or step.get("id") in self._calls:
            self._about_call(step["kind"], step)

    def _about_call(self, kind: str, step: Json) -> None:
        match kind:
            case "started" | "question":
                self._note(step, has_started=True)
            case "call":
                self._note(step, has_started=True, outcome=step["outcome"], result=step["result"])
            case "settled":
                self._note(step, outcome="ok" if step["happened"] else "failed", result=step["result"])
            case "held":
                # A call can be held again for a new reason, and an answer to the first question must not count then.
                why = {"requestReason": step["text"]} if step["text"] else {}
                self._note(step, approval={"id": f"{step['id']}:{step['seq']}"} | why)
            case "decision":
                asked = self._calls[step["id"]].facts.get("approval") if step["id"] in self._calls else None
                why = {"reason": step["text"]} if step["text"] else {}
                self._note(step, approval=(asked or {"id": step["id"]}) | {"approved": step["approved"]} | why)

    def _rest(self, run: Json, withheld: Collection[str]) -> None:
        self.run, order = run, {call["id"]: place for place, call in enumerate(run["calls"])}
        for call in run["calls"]:
            if call["id"] in self._delegating:
                self._note(call)
        for call in run["pending"]:
            more = {name: call.get(name) for name in _DESCRIPTOR}
            waits_for = "question" if call.get("question") else call["reason"]
            self._note(call, waits_for=waits_for, is_withheld=call["id"] in withheld or not call["may"], **more)
        for step in self.steps:
            step.calls.sort(key=lambda call_id: order.get(call_id, len(order)))

    def _note(self, about: Json, **news: Any) -> None:
        call_id = about["id"]
        if call_id not in self._calls:
            self._step_of_call[call_id] = len(self.steps) - 1
            self.steps[-1].calls.append(call_id)
        known = self._calls[call_id].facts if call_id in self._calls else {}
        given = {name: about[name] for name in ("id", "name", "input") if about.get(name) is not None}
        self._calls[call_id] = _ChatCall(known | given | news, self._may_approve)
        self.changed.add(self._step_of_call[call_id])

    def part(self, call_id: str) -> Json | None:
        return self._calls[call_id].part

    def question_about(self, call_id: str) -> str:
        """The id of the approval that a waiting call needs now."""
        return str(self._calls[call_id].facts["approval"]["id"])

    @property
    def metadata(self) -> Json:
        if not (run := self.run):
            return {"order": self._order, "status": "running", "reason": None, "pending": []}
        shown = {name: run[name] for name in ("status", "reason", "cancelling")}
        return shown | {"order": self._order, "pending": list(map(_as_pending, run["pending"]))}

    def message(self) -> Json:
        return {"id": self.id, "role": "assistant", "metadata": self.metadata, "parts": list(self._parts())}

    def _parts(self) -> Iterator[Json]:
        for place, step in enumerate(self.steps):
            if place:
                yield {"type": "step-start"}
            if step.text:
                yield {"type": "text", "text": step.text, "state": "done"}
            yield from filter(None, map(self.part, step.calls))
            yield from step.joined
