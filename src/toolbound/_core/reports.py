"""What a run's model is told of a sub-agent's run."""

from collections.abc import Iterator

from toolbound._core import wording
from toolbound._core.blocks import as_blocks, text_block
from toolbound._core.entries import CallFinished, Replied
from toolbound._core.state import State
from toolbound._core.text import shorten, text_of, to_json
from toolbound._core.values import Call, Content, Json

_MOST_LISTED, _LONGEST_INPUT = 20, 300
_FATES = {
    "ok": "was made",
    "unknown": "has an unknown outcome, and may have taken effect",
    "pending": "was started, and may have taken effect",
}


def _early_reply(child: State) -> list[Json]:
    """The reply with a sub-agent's last calls, if it had nothing to add to their results.

    When it is then asked for an answer, it tends to point back to that reply, which its parent has not seen.
    """
    is_silent_after = False
    for reply in (entry for entry in reversed(child.entries) if isinstance(entry, Replied)):
        if any(block["type"] == "tool_use" for block in reply.content):
            return reply.content if is_silent_after and not reply.withheld else []
        is_silent = reply.stop_reason in ("end_turn", "stop_sequence") and not text_of(reply.content).strip()
        is_silent_after = is_silent and not reply.objection
    return []


def _early_report(child: State) -> str:
    return text_of(_early_reply(child)).strip()


def has_answered_early(state: State) -> bool:
    """Whether a sub-agent that stays silent has answered beside its last calls. That counts only if they were ok."""
    replies = state.replies
    if not (state.above and replies.verdict == "empty" and replies.last and not replies.last.mistyped):
        return False
    calls = (state.calls[block["id"]] for block in _early_reply(state) if block["type"] == "tool_use")
    return bool(_early_report(state)) and all(call.outcome == "ok" for call in calls)


def report_of(child: State) -> str:
    """A sub-agent's last words, behind what it wrote beside its last calls if it then had nothing to add."""
    early = _early_report(child)
    last = child.replies.last_text
    return last if early in last else f"{early}\n\n{last}"


def outcome_of(child: State, last_words: str | None = None, reason: str | None = None) -> CallFinished:
    """The result of the call that started a sub-agent, once the sub-agent has ended.

    `last_words` is its last reply, formatted as a tool result. `reason` is given if the parent run stopped it.
    """
    words = report_of(child) if last_words is None else last_words
    if child.ended.status == "answered":
        said: Content = words
        # The answer may not mention writes of unknown outcome, so list them for the parent's model.
        if unknown := _listing(child, "unknown"):
            said = [*as_blocks(said), text_block(unknown.strip())]
        return CallFinished(child.call_id, "ok", None, said, attempts=1)
    reason = "superseded" if was_superseded(child) else reason or child.ended.reason
    told = wording.SUB_AGENT_SUPERSEDED if reason == "superseded" else wording.SUB_AGENT_STOPPED.format(reason=reason)
    if reason == "max_rounds" and child.replies.verdict == "answer":
        told += f" {wording.SUB_AGENT_CLOSING}\n{words}"
    elif _early_report(child):
        told += f" {wording.SUB_AGENT_EARLY}\n{words}"
    return CallFinished(child.call_id, "failed", reason, told + _listing(child, "ok", "unknown"), attempts=1)


def while_waiting(child: State) -> str:
    said = wording.WAITS_INSIDE if child.phase.name == "waiting" else wording.DECIDED_INSIDE
    return said + _listing(child, "ok", "unknown")


def while_unfinished(child: State) -> str:
    """The placeholder result for a sub-agent that is still running, is waiting, or has lost its process."""
    return wording.SUB_AGENT_UNFINISHED + _listing(child, "ok", "unknown", "pending")


def was_superseded(child: State) -> bool:
    return any(call.reason == "superseded" for call in child.calls.all.values())


def _writes(child: State) -> Iterator[Call]:
    return (run.calls[call_id] for run in child.family for call_id in run.calls.writes)


def _listing(child: State, *outcomes: str) -> str:
    # Unknown writes come first, so that they stay if the list is cut.
    writes = sorted((call for call in _writes(child) if call.outcome in outcomes), key=lambda c: c.outcome == "ok")
    lines = [
        f"\n- `{call.name}` {shorten(to_json(call.input), _LONGEST_INPUT)} {_FATES[call.outcome]}."
        for call in writes[:_MOST_LISTED]
    ]
    more = [f"\n- {len(writes) - _MOST_LISTED} more."] if writes[_MOST_LISTED:] else []
    return "".join([f"\n{wording.SUB_AGENT_WRITES}", *lines, *more]) if writes else ""
