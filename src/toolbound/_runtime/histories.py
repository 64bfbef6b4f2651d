"""What a run hands on: a history that is valid whatever its status, and what the next run inherits with it."""

from dataclasses import replace
from typing import NamedTuple

from toolbound._core import wording
from toolbound._core.blocks import SERVER_CALLS, THINKING, as_blocks, blocks_in
from toolbound._core.commit import changed_tools
from toolbound._core.entries import Checkpoint, ContextGiven, Inherited, Policy, Replied
from toolbound._core.inbox import InboxItem, any_is_cut, as_messages, lacking_from, shown_by
from toolbound._core.reports import while_unfinished
from toolbound._core.state import State
from toolbound._core.text import canonical
from toolbound._core.values import Call, Json
from toolbound._tools.redaction import texts_in
from toolbound._tools.sensitive import secrets_of
from toolbound.history._models import is_foreign, judged_as
from toolbound.history._repairs.reply import without_unfinished_server_calls


def continuable_history(state: State) -> list[Json]:
    """The run's history with its open calls closed, so that a user turn can follow."""
    return _closed_off(state, state.messages(), bool(state.replies.open_server_calls))


def whole_transcript(state: State) -> list[Json]:
    """Like `continuable_history`, with nothing compacted."""
    # Search the messages for open server calls, because a waiting run may have left one and is not among the ancestors.
    messages = state.whole_transcript()
    called = {block.get("id") for block in blocks_in(messages) if block["type"] in SERVER_CALLS}
    return _closed_off(state, messages, bool(called - {block.get("tool_use_id") for block in blocks_in(messages)}))


def as_user_saw(transcript: list[Json], runs: list[State]) -> list[Json]:
    """A transcript without the text that the checks held back, their objections, and the application's context."""
    entries = [entry for run in runs for entry in run.entries]
    replies = [entry for entry in entries if isinstance(entry, Replied)]
    notes = {reply.objection.note for reply in replies if reply.objection}
    notes |= {wording.OUTSIDE, *(entry.text for entry in entries if isinstance(entry, ContextGiven))}
    # A message may be a copy of its reply, but one that has passed after a failure with the same words is not.
    withheld = {canonical(reply.content) for reply in replies if reply.withheld}
    passed = {id(reply.content) for reply in replies if not reply.withheld}
    seen: list[Json] = []
    for message in transcript:
        kept = blocks = as_blocks(message["content"])
        if message["role"] == "user":
            kept = [block for block in blocks if block["type"] != "text" or block["text"] not in notes]
        elif withheld and id(blocks) not in passed and canonical(blocks) in withheld:
            kept = [block for block in blocks if block["type"] not in ("text", *THINKING)]
        if kept:
            seen.append(message if len(kept) == len(blocks) else message | {"content": kept})
    return seen


def _closed_off(state: State, messages: list[Json], has_open_server_calls: bool) -> list[Json]:
    calls = state.calls

    def closed(call: Call) -> Call:
        if call.outcome != "pending":
            return call
        if child := state.sub_agent_of(call.id):
            return replace(call, result=while_unfinished(child))
        return replace(
            call, result=wording.unknown("The call has no result yet.") if call.id in calls.writes else "Not run."
        )

    if calls.asked and not calls.late:
        results = calls.results([closed(call) for call in calls.of_last_reply])
        no_longer_held = (call for call in calls.of_last_reply if call.outcome != "pending" or call.id in calls.writes)
        messages.append(results | {"content": results["content"] + calls.edit_notes(no_longer_held)})
    messages += state.unread
    if not has_open_server_calls:
        return messages
    model = judged_as(state.settings.policy.model, state.settings.adjustments)
    # Which Claude model comes next is not known, so the strictest rules apply.
    return without_unfinished_server_calls(messages, model if is_foreign(model) else None)


def with_late_results(state: State, late: list[InboxItem]) -> list[Json]:
    """The run's history, followed by the late results that a next run would read first."""
    history = continuable_history(state) + as_messages(late, ends_turn=True)
    # A later run may have read the news of this one's settlements.
    if state.is_sub_agent or not any(call.reason == "settled" for _, call in state.every_call()):
        return history
    return history + as_messages((InboxItem(0, late=each) for each in lacking_from(history, state)), ends_turn=True)


class Inheritance(NamedTuple):
    """`history` is the run's starting history. `stored` is the messages that it can point to instead of copying."""

    history: list[Json]
    stored: list[Json]
    inherited: Inherited


def inherit_from(end: State, items: list[InboxItem], policy: Policy, *, is_elsewhere: bool = False) -> Inheritance:
    """What a run inherits from `end`, the last run of its conversation, and from the inbox.

    A waiting run can still change, so it cannot be a parent, and its messages are copied instead. `is_elsewhere` means
    that `end` is not stored in the same place as the new run.
    """
    window = end.size.window if end.settings.policy.model == policy.model else None
    size, changed = replace(end.size, window=window), changed_tools(end.settings.policy, policy)
    loaded = end.loaded.adding(has_cut=any_is_cut(items))
    if is_elsewhere:
        history = with_late_results(end, items)
        base = Checkpoint(summarised_secrets(end, history)) if _is_compacted(end) else None
        return Inheritance(history, [], Inherited(size=size, base=base, changed_tools=changed, loaded=loaded))
    read, history = as_messages(items, ends_turn=True), continuable_history(end)
    is_waiting = end.is_overtaken and end.ended.is_resumable
    # After a compaction the history is short. Storing a copy is cheap, and later turns need not load the earlier runs.
    is_checkpoint = end.was_compacted or (is_waiting and end.inherited.base)
    inherited = Inherited(
        size=size,
        base=Checkpoint() if is_checkpoint else None,
        inserted=(_said_in(end) if is_waiting else []) + read,
        shown=(end.writes_seen if is_waiting else ()) + shown_by(items),
        restored=end.restored and end.ended.status != "answered",
        changed_tools=changed,
        loaded=loaded,
    )
    parent = end.position.parent if is_waiting else end
    stored = [] if is_checkpoint else [*(parent.messages() if parent else []), *inherited.inserted]
    return Inheritance(history + read, stored, inherited)


def _is_compacted(end: State) -> bool:
    return bool(end.was_compacted or end.ancestry(from_checkpoint=True)[0].inherited.base)


def summarised_secrets(end: State, history: list[Json]) -> tuple[str, ...]:
    """The secrets in a compacted history. Elsewhere, nothing else says that they came from a sensitive field."""
    if not _is_compacted(end):
        return ()
    return tuple(sorted(secrets_of(end).known.within("\n".join(texts_in(history)))))


def _said_in(run: State) -> list[Json]:
    is_first = run.position.parent is None and run.inherited.base is None
    return run.whole_transcript() if is_first else run.transcript.said
