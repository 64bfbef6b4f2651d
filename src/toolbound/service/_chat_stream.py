"""The AI SDK's stream of chunks. It sends whatever the client's copy of a reply lacks.

The same code therefore serves a new reply, a replay, and a reply that continues after someone else's decision.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from toolbound._core.text import printable_json
from toolbound._core.values import Json
from toolbound.service._chat_message import ChatReply, Step
from toolbound.service._chat_request import ReplyPart
from toolbound.service._events import Event

# Keyed by a run's reason, or else its status. Any other ending is sent as an error, so that the page shows something.
_FINISH_REASONS = {
    "answered": "stop",
    "waiting": "tool-calls",
    "truncated": "length",
    "refused": "content-filter",
    "cancelled": "other",
}


class _PartState(NamedTuple):
    """The parts of a call's state that decide whether to send the call again.

    The client's `output` may be its own answer to the tool's question, and not the call's result.
    """

    state: str | None
    provider_executed: bool | None
    question: str | None
    output: tuple[Any, str | None]


class _SentCall(NamedTuple):
    standing: _PartState
    input: Any
    step: int
    was_denied: bool = False


@dataclass
class _Copy:
    """What the client has. `texts` has one for each step, as in `ChatReply.steps`."""

    texts: list[str] = field(default_factory=lambda: [""])
    calls: dict[str, _SentCall] = field(default_factory=dict)
    joined: set[str | None] = field(default_factory=set)

    @property
    def last_step(self) -> int:
        return len(self.texts) - 1

    def add(self, part: ReplyPart) -> None:
        if part.type == "step-start":
            self.texts.append("")
        elif part.type == "text":
            self.texts[-1] += part.text
        elif part.type == "data-joined":
            self.joined.add(part.id)
        elif part.tool_call_id:
            question = part.approval.id if part.approval and part.state == "approval-requested" else None
            standing = _PartState(part.state, part.provider_executed, question, (part.output, part.error_text))
            was_denied = part.approval is not None and part.approval.approved is False
            self.calls[part.tool_call_id] = _SentCall(standing, part.input, self.last_step, was_denied)


class ChatStream:
    """Streams one reply. `has` is the client's copy."""

    def __init__(self, reply: ChatReply, has: list[ReplyPart]) -> None:
        self._reply, self._copy = reply, _Copy()
        # A call that the client already holds as its own is not sent again anyway, and must stay its own.
        self._own = {part.tool_call_id for part in has if not part.provider_executed}
        self._is_text_open = self._is_step_open = False
        for part in has:
            self._copy.add(part)

    def start(self) -> str:
        return _as_sse({"type": "start", "messageId": self._reply.id, "messageMetadata": self._reply.metadata})

    def tell(self, events: list[Event], withheld: Collection[str]) -> str:
        """The chunks for these events. The client is not asked to run the external calls in `withheld`."""
        reply, chunks = self._reply, list[Json]()
        withheld = [call_id for call_id in withheld if call_id not in self._own]
        for event in events:
            reply.apply(event, withheld)
        for place in sorted(reply.changed):
            chunks += self._step(place, reply.steps[place])
        reply.changed.clear()
        for data in (event.data for event in events if event.kind == "progress"):
            progress = {"toolCallId": data["id"], "text": data["text"]}
            chunks.append({"type": "data-progress", "data": progress, "transient": True})
        return _as_sse(*chunks)

    def end(self) -> str:
        chunks, run = [*self._close_step()], self._reply.run
        if not run:
            chunks.append({"type": "error", "errorText": "The run cannot be read at the moment. Connect again."})
        elif reason := _FINISH_REASONS.get(run["reason"] or run["status"]):
            chunks.append({"type": "finish", "finishReason": reason, "messageMetadata": self._reply.metadata})
        else:
            chunks.append({"type": "message-metadata", "messageMetadata": self._reply.metadata})
            chunks.append({"type": "error", "errorText": f"The run stopped without an answer: {run['reason']}."})
        return _as_sse(*chunks) + "data: [DONE]\n\n"

    def _step(self, place: int, step: Step) -> Iterator[Json]:
        copy = self._copy
        while copy.last_step < place:
            yield from self._close_step()
            copy.texts.append("")
            self._is_step_open = True
            yield {"type": "start-step"}
        # The protocol can change only the last step's text. If that step's calls were sent, its text is already
        # complete.
        if place == copy.last_step and not any(call_id in copy.calls for call_id in step.calls):
            yield from self._text(step)
        for part in filter(None, map(self._reply.part, step.calls)):
            yield from self._call(part)
        yield from (part for part in step.joined if part["id"] not in copy.joined)
        copy.joined.update(part["id"] for part in step.joined)

    def _text(self, step: Step) -> Iterator[Json]:
        texts, text_id = self._copy.texts, str(self._copy.last_step)
        if not step.text.startswith(texts[-1]):
            texts[-1], self._is_text_open = "", False
            yield {"type": "reset-step"}
        if rest := step.text[len(texts[-1]) :]:
            if not self._is_text_open:
                yield {"type": "text-start", "id": text_id}
            texts[-1], self._is_text_open = step.text, True
            yield {"type": "text-delta", "id": text_id, "delta": rest}
        if step.is_text_whole:
            yield from self._close_text()

    def _close_text(self) -> Iterator[Json]:
        if self._is_text_open:
            self._is_text_open = False
            yield {"type": "text-end", "id": str(self._copy.last_step)}

    def _close_step(self) -> Iterator[Json]:
        yield from self._close_text()
        if self._is_step_open:
            self._is_step_open = False
            yield {"type": "finish-step"}

    def _call(self, part: Json) -> Iterator[Json]:
        call_id, state, last_step = part["toolCallId"], part["state"], self._copy.last_step
        is_ours = part["providerExecuted"]
        question = part["approval"]["id"] if state == "approval-requested" else None
        standing = _PartState(state, is_ours, question, (part.get("output"), part.get("errorText")))
        shown = self._copy.calls.get(call_id)
        # Only the client can put a call into `approval-responded`, and it then stays so while it runs.
        is_under_way = shown and state == "input-available" and is_ours and not self._reply.run
        if state == "approval-responded" or is_under_way or (shown and shown.standing == standing):
            return
        about = {"toolCallId": call_id, "providerExecuted": is_ours}
        # Send the input again if an approver may have edited it. Do so only in the last step, or the SDK would add a
        # second part.
        is_stale = shown and shown.step == last_step and (state == "input-available" or _differs(part, shown))
        if not shown or is_stale or not is_ours:
            name = part["type"].removeprefix("tool-")
            yield {"type": "tool-input-available", "toolName": name, "input": part["input"]} | about
        yield from _outcome(part, about, was_denied=bool(shown and shown.was_denied))
        self._copy.calls[call_id] = _SentCall(standing, part["input"], shown.step if shown else last_step)


def _differs(part: Json, shown: _SentCall) -> bool:
    """Whether the input has changed. A hidden input does not count, so the user keeps the one that they decided on."""
    return bool(part["input"]) and part["input"] != shown.input


def _outcome(part: Json, about: Json, *, was_denied: bool) -> Iterator[Json]:
    state, approval = part["state"], part.get("approval", {})
    # A page may expect a denied call to have an `approval`, and only an approval request gives it one.
    if state == "approval-requested" or (state == "output-denied" and not was_denied):
        why = {"reason": approval["requestReason"]} if "requestReason" in approval else {}
        why |= {"approvalDescriptor": approval["descriptor"]} if "descriptor" in approval else {}
        yield {"type": "tool-approval-request", "toolCallId": about["toolCallId"], "approvalId": approval["id"]} | why
    if state == "output-denied":
        yield {"type": "tool-output-denied", "toolCallId": about["toolCallId"]}
    elif state == "output-available":
        yield {"type": "tool-output-available", "output": part["output"]} | about
    elif state == "output-error":
        yield {"type": "tool-output-error", "errorText": part["errorText"]} | about


def _as_sse(*chunks: Json) -> str:
    return "".join(f"data: {printable_json(chunk)}\n\n" for chunk in chunks)
