"""Runs as one caller may see them. All of this takes time, so it is called off the event loop."""

from collections.abc import Iterator
from dataclasses import replace

from toolbound._audit import (
    Masker,
    behind_reasons,
    besides_input,
    call_view,
    for_approver,
    for_user,
    moment,
    overview,
    steps,
)
from toolbound._audit.questions import times_asked
from toolbound._core.blocks import as_blocks
from toolbound._core.entries import Ended, Joined, Replied
from toolbound._core.state import State
from toolbound._core.text import text_of
from toolbound._core.values import Call, Content, Identity, Json
from toolbound._runtime import Stored, Summary
from toolbound.service._access import Access
from toolbound.service._names import name_of

# The fields of a step or a call that hold what went into a tool or came out of it.
_DETAILS = ("input", "asked", "arguments", "cause", "question", "result", "summary")


def prompt_of(state: State) -> str:
    return text_of(state.transcript.prompt["content"])


def conversation_for(conversation: str, owner: Identity, access: Access) -> str:
    return name_of(conversation, owner) if access.owns(owner) else conversation


class View:
    """One caller's view of a run.

    The inputs and results of calls are masked for every caller. The prompt and the model's text are unmasked only for
    the run's owner. A `masker` that is given must have learned the run.
    """

    def __init__(self, state: State, access: Access, masker: Masker | None = None) -> None:
        self._state, self._access, self._masker = state, access, masker or Masker(state)
        self._owner = Identity.of(state.settings.caller)
        self.is_owner = access.owns(self._owner)

    def run(self, *, must_stop: bool = False) -> Json:
        state, access, owner = self._state, self._access, self._owner
        is_cancelling = must_stop and state.phase.status == "running"
        shown = overview(state, self._masker)
        failures = [entry for entry in state.entries if isinstance(entry, Ended) and entry.reason == "api_error"]
        if self.is_owner:
            shown |= {"last_text": state.replies.last_text, "text": shown["text"] and state.replies.last_text}
        if state.ended.reason == "unverified":
            shown["error"] = shown["error"] | {"message": "The answer did not pass its checks."}
        if state.ended.reason == "tool_failed" and not access.sees_calls:
            shown["error"] = shown["error"] | {"message": "A tool failed."}
        return shown | {
            "conversation": conversation_for(state.position.conversation, owner, access),
            "status": state.phase.status,
            "queued": state.phase.name == "queued",
            "cancelling": is_cancelling,
            "caller": owner.id,
            "tenant": owner.tenant,
            "after": state.started.after,
            "calls": list(map(self._without_details, shown["calls"])),
            "pending": [self._pending(call, is_cancelling) for call in state.pending],
            "unsettled": list(map(self.call, state.unsettled)),
            "failures": len(failures),
            "may": access.actions(owner),
        }

    def whole(self, summary: Summary) -> Json:
        times = {"created": moment(summary.created), "updated": moment(summary.updated)}
        return self.run(must_stop=bool(summary.must_stop)) | times | {"prompt": self.prompt()}

    def prompt(self) -> str:
        return self.words(prompt_of(self._state))

    def words(self, text: str) -> str:
        return text if self.is_owner else self._masker.text(text)

    def progress(self, text: str) -> str:
        shown: str = self._masker.text(text)
        return shown

    def call(self, call: Call) -> Json:
        return self._without_details(call_view(self._masker.call(self._state, call)))

    def _pending(self, call: Call, is_cancelling: bool) -> Json:
        """A waiting call.

        Whoever must give its result or approve it sees its input, arguments and cause, even if calls are otherwise
        hidden. Whoever must answer its question sees the question.
        A customer sees no caps or sources, which would teach them how to get past the guard.
        """
        calls = self._state.calls_with(call.id)
        until = calls.until.get(call.id)
        may_decide = "approve" in self._access.actions(self._owner)
        may_answer = self._access.may_answer(self._state, call)
        shown = self.call(call)
        hold = calls.times_held[call.id]
        if call.question:
            if may_answer:
                shown["question"] = self._masker.call(self._state, call).question
            hold = times_asked(self._state, call.id)
        elif may_answer or self._access.is_approver or (self.is_owner and self._access.sees_calls):
            whole = for_approver(self._state, call)
            shown |= {"input": whole.input} | besides_input(whole)
            if self._access.is_approver:
                shown |= behind_reasons(whole)
            elif may_decide:
                shown |= behind_reasons(replace(whole, caps=tuple(map(_without_others, whole.caps))))
        return shown | {"expires": until and moment(until), "hold": hold, "may": may_answer and not is_cancelling}

    def steps(self, stored: Stored, since: int = 0) -> list[Json]:
        """The steps as they are streamed, which is without drafts even for an operator."""
        return list(map(for_user, self.whole_steps(stored, since)))

    def whole_steps(self, stored: Stored, since: int = 0) -> list[Json]:
        found = [self._step(step, stored) for step in steps(self._state, stored.records, self._masker, since)]
        return found if self._access.is_approver else list(map(for_user, found))

    def _step(self, step: Json, stored: Stored) -> Json:
        entry = None if step["seq"] is None else stored.records[step["seq"]].entry
        if self.is_owner and isinstance(entry, Replied | Joined):
            return step | {"text": entry.text_for_user if isinstance(entry, Replied) else text_of(entry.content)}
        return self._without_details(step)

    def _without_details(self, shown: Json) -> Json:
        if self._access.sees_calls:
            return shown
        if shown.get("kind") == "inside":
            # Hide a sub-agent's text too. Its prompt and its replies are a tool's input and result.
            return shown | {"step": _without(self._without_details(shown["step"]), "text")}
        if shown.get("kind") == "decision":
            # The reason for a denial is the call's result.
            return _without(shown, *_DETAILS, "text")
        is_failure = shown.get("kind") == "ended" and self._state.ended.reason == "tool_failed"
        return _without(shown, *_DETAILS) | ({"text": "tool_failed. A tool failed."} if is_failure else {})

    def messages(self) -> Iterator[Json]:
        """What the user said and what the model replied, each call with its outcome. Our own notes are left out."""
        state = self._state
        yield self._message("user", state.transcript.prompt["content"])
        for entry in state.entries:
            if isinstance(entry, Joined):
                yield self._message("user", entry.content)
            elif isinstance(entry, Replied):
                blocks = [block for block in entry.content if block["type"] != "text" or not entry.withheld]
                if (reply := self._message("assistant", blocks))["content"]:
                    yield reply

    def _message(self, role: str, content: Content) -> Json:
        return {"role": role, "content": [shown for block in as_blocks(content) if (shown := self._block(role, block))]}

    def _block(self, role: str, block: Json) -> Json | None:
        match block["type"]:
            case "text":
                return {"type": "text", "text": self.words(block["text"])}
            case "tool_use":
                return {"type": "call"} | self.call(self._state.calls[block["id"]])
            # Nothing can be masked in a picture or a file.
            case "image" | "document" if role == "user":
                return block if self.is_owner else {"type": block["type"]}
        return None


def _without_others(cap: Json) -> Json:
    """A cap without what other callers have used. Only a cap with no `per` is counted for each caller."""
    return _without(cap, "runs") if cap["per"] is None else _without(cap, "runs", "used")


def _without(shown: Json, *fields: str) -> Json:
    return shown | {field: None for field in fields if field in shown}
