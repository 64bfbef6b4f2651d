"""Which entries may follow which. A run refuses any other."""

from collections.abc import Mapping, Sequence
from typing import Protocol, assert_never

from toolbound._core.calls import Calls
from toolbound._core.entries import (
    Adjusted,
    Answered,
    Asked,
    BackedUp,
    CallFinished,
    ContextGiven,
    Decided,
    Deferred,
    Ended,
    Entry,
    FellBack,
    HandedOut,
    Held,
    Inside,
    Instructed,
    Joined,
    LateResultsRead,
    MovedToEnd,
    Noted,
    Overtaken,
    Replied,
    Resumed,
    Retooled,
    Rewritten,
    Settled,
    Started,
    Undone,
    WriteStarted,
)
from toolbound._core.replies import Replies
from toolbound._core.values import Call

# The entries that may be added only while the run is running.
_WORK = (
    Replied,
    Noted,
    ContextGiven,
    Adjusted,
    Rewritten,
    Retooled,
    Joined,
    LateResultsRead,
    Held,
    Deferred,
    WriteStarted,
    HandedOut,
    Asked,
    Instructed,
    FellBack,
)


class Ordered(Protocol):
    """The part of `State` that these rules read."""

    ended: Ended
    calls: Calls
    replies: Replies
    is_overtaken: bool
    call_id: str

    @property
    def rewrites(self) -> Sequence[Rewritten]: ...
    @property
    def children(self) -> Mapping[str, "Ordered"]: ...
    @property
    def pending(self) -> list[Call]: ...
    def owner_of(self, call_id: str) -> "Ordered": ...


def objection(run: Ordered, entry: Entry) -> str | None:
    """Why the entry cannot follow, if it cannot."""
    calls, status = run.calls, run.ended.status
    if isinstance(entry, Inside):
        return _inside(run, entry)
    if isinstance(entry, Settled) and entry.corrects:
        return None if calls.is_contradicted_by(entry) else "it was not settled the other way"
    if isinstance(entry, Settled):
        return None if any(call.id == entry.call_id for call in calls.unsettled) else "its outcome is not unknown"
    if not run.ended.is_resumable:
        return f"it has ended as {run.ended.reason or status}"
    if isinstance(entry, _WORK) and (idle := _why_idle(run)):
        return idle
    match entry:
        case Replied() | Noted() | ContextGiven() | Adjusted() | Rewritten() | Retooled() | LateResultsRead():
            return "a call has no result" if calls.asked else None
        case CallFinished() | Held() | Deferred() | Decided() | WriteStarted() | HandedOut() | Asked():
            return _about_call(run, entry)
        case Started():
            return "it has started already"
        case Undone(count):
            return None if 0 < count <= len(run.rewrites) else "there is no such rewrite"
        case Overtaken():
            waits_at_end = status == "waiting" and not run.is_overtaken
            return None if waits_at_end else "it does not wait at the end of its conversation"
        case MovedToEnd():
            return (
                None if status == "running" and run.is_overtaken else "it is not being resumed after it was overtaken"
            )
        case Answered():
            return None if entry.call_id in calls.open and calls[entry.call_id].question else "it has no question"
        case Ended():
            return _about_ending(run, entry)
        case Resumed() | BackedUp() | Instructed() | FellBack() | Joined():
            return None
        case _:
            assert_never(entry)


def _about_ending(run: Ordered, entry: Ended) -> str | None:
    if not entry.is_resumable and run.calls.asked:
        return "a call has no result"
    if entry.status == "waiting" and not run.pending:
        return "no call is held"
    # A sub-agent may write its answer beside its last calls, and end with an empty reply.
    has_answer = run.replies.verdict == "answer" or (run.call_id and run.replies.verdict == "empty")
    return "the last reply is no answer" if entry.status == "answered" and not has_answer else None


def _why_idle(run: Ordered) -> str | None:
    return (
        f"it is {run.ended.status}"
        if run.ended.status != "running"
        else "it was overtaken"
        if run.is_overtaken
        else None
    )


def _is_open(run: Ordered, call_id: str) -> bool:
    return call_id in run.calls.open


def _about_call(
    run: Ordered, entry: Held | Deferred | Decided | WriteStarted | HandedOut | Asked | CallFinished
) -> str | None:
    calls, call_id = run.calls, entry.call_id
    if not _is_open(run, call_id):
        return f"call {call_id} is not open"
    if call_id in calls.handed_out and not isinstance(entry, CallFinished):
        return f"call {call_id} was handed out"
    if call_id in run.children and run.children[call_id].ended.status in ("running", "waiting"):
        return f"the sub-agent of call {call_id} has not ended"
    if isinstance(entry, WriteStarted | HandedOut):
        if not calls.is_approved(call_id):
            return f"call {call_id} is not approved"
        if call_id in calls.writes and call_id not in calls.repeatable:
            return f"call {call_id} was started already"
    return None


def _inside(run: Ordered, entry: Inside) -> str | None:
    call_id, inner, above = entry.call_id, entry.entry, run.owner_of(entry.call_id)
    child = above.children.get(call_id)
    if child and isinstance(inner, Settled):
        return objection(child, inner)
    if not _is_open(above, call_id):
        return f"call {call_id} is not open"
    if isinstance(inner, (*_WORK, Started, Resumed)) and (idle := _why_idle(run) or _why_idle(above)):
        return idle
    if child:
        return objection(child, inner)
    if not isinstance(inner, Started):
        return f"the sub-agent of call {call_id} has not started"
    return None if above.calls.is_approved(call_id) else f"call {call_id} is not approved"
