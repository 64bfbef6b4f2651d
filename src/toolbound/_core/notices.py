"""Which steps call for a person, and which make that needless again."""

from typing import Literal, TypeAlias

from toolbound._core.entries import (
    Answered,
    Asked,
    BackedUp,
    CallFinished,
    Decided,
    Ended,
    Entry,
    HandedOut,
    Held,
    Resumed,
    Settled,
    WriteStarted,
)
from toolbound._core.state import NO_CALL, State

NoticeType: TypeAlias = Literal["call.waiting", "write.unknown", "run.stopped"]
# By the id of a call, or `NO_CALL` for the run itself. Each has one notice at most, and None drops it.
NoticeChanges: TypeAlias = dict[str, NoticeType | None]


def notice_changes(state: State, entry: Entry) -> NoticeChanges:
    """`state` is the run or the sub-agent that the entry belongs to."""
    if not state.top.settings.notifies:
        return {}
    match entry:
        case Held() | HandedOut() | Asked():
            return {entry.call_id: "call.waiting"}
        case CallFinished(outcome="unknown"):
            return {entry.call_id: "write.unknown"}
        case CallFinished() | Decided() | Answered() | Settled() | WriteStarted():
            return {entry.call_id: None}
        case Ended(reason="api_error") if not state.is_sub_agent:
            return {NO_CALL: "run.stopped"}
        case Ended() | Resumed() if not state.is_sub_agent:
            return {NO_CALL: None}
        case BackedUp():
            # A backup takes approvals back, so these calls may wait again. Delivery drops those that do not.
            calls = (run.calls for run in state.family)
            return {call.id: "call.waiting" for each in calls for call in each.unanswered if not each.is_held(call.id)}
    return {}
