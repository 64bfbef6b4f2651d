"""The messages that a run hands on: valid whatever its status, and with a note of the doubts that they do not show."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile

from toolbound._core import wording
from toolbound._core.blocks import SERVER_CALLS, blocks_in
from toolbound._core.conversation import Conversation
from toolbound._core.entries import Doubts, ToolFacts
from toolbound._core.state import State
from toolbound._core.sub_agents import while_unfinished
from toolbound._core.values import Call, Json
from toolbound.history._models import is_foreign, judged_as
from toolbound.history._repairs.doubts import note_of_lost, reads_as_answer, seen_in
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


def _closed_off(state: State, messages: list[Json], has_open_server_calls: bool) -> list[Json]:
    calls = state.calls

    def closed(call: Call) -> Call:
        if call.outcome != "pending":
            return call
        if child := state.children.get(call.id):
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


def conversation_up_to(whole: State, next_tools: Mapping[str, ToolFacts] | None = None) -> Conversation:
    """The conversation as far as a run and those before it show it, for going on where their journal is not at hand.

    `next_tools` are those of the agent that goes on, which may have a tool that the run's own agent lacked.
    """
    conversation, tools = Conversation.leading_to(whole), {**(next_tools or {}), **whole.settings.known_tools}
    # A waiting run that was passed is no ancestor. Its doubts are read from the copy of its messages.
    if copies := [message for run in whole.ancestry() if _holds_copies(run) for message in run.transcript.said]:
        copied, still = seen_in(copies).doubts(tools), seen_in(_without_seeming_answers(whole)).doubts(tools)
        unknown = tuple(name for name in copied.unknown if name in still.unknown)
        conversation.inherit(whole.position.number, Doubts(unknown, copied.untrusted, still.writes))
    return conversation


def note_of_hidden(whole: State, history: list[Json]) -> list[Json]:
    """A note of the doubts that `history` does not show, so that they survive its use as `history=`.

    `whole` is the run with all the runs before it.
    """
    doubts = conversation_up_to(whole).doubts_after(whole.position.number)
    return note_of_lost(doubts, seen_in(history).doubts(whole.settings.known_tools))


def may_hide_doubts(state: State, history: list[Json]) -> bool:
    """Whether `history` may need a note. Most do not, and then no earlier run has to be read or replayed."""
    # A compaction keeps a note of each doubt, except for the writes, which matter only until the next answer.
    was_compacted = any(run.was_compacted or run.inherited.base for run in state.ancestry())
    lacks_writes = was_compacted and state.ended.status != "answered"
    return has_unseen(state) or lacks_writes or hides_untold_write(state, history)


def has_unseen(state: State) -> bool:
    """Whether this run or one before it may have left a doubt that no message has ever shown."""
    return any(run.has_unseen_calls or _inherits_unseen(run) for run in state.ancestry())


def _inherits_unseen(run: State) -> bool:
    # A run that continues one from outside its journal starts with a copy of that run's doubts.
    copied = run.started.doubts if run.started.after else Doubts()
    return run.unseen | copied != Doubts() or bool(run.inherited.base and run.inherited.base.has_unseen)


def hides_untold_write(state: State, history: list[Json]) -> bool:
    """Whether `history` fails to show a write as one that the user has not been told of.

    The usual cause is later text that reads like an answer and was none, such as a reply that was cut off.
    """
    tools, runs = state.settings.known_tools, _since_last_answer(state)
    untold = [prints for run in runs for id, prints in run.calls.writes.items() if _may_be_made(run, run.calls[id])]
    inherited = [each for run in runs for each in run.started.doubts.writes]
    if any(map(_holds_copies, runs)):
        inherited += seen_in(_without_seeming_answers(state)).doubts(tools).writes
    untold += [(each,) for each in inherited]
    shown = set(seen_in(history).doubts(tools).writes if untold else ())
    return any(shown.isdisjoint(prints) for prints in untold)


def _may_be_made(run: State, write: Call) -> bool:
    return write.outcome != "failed" or run.settings.facts(write).can_fail_partway


def _holds_copies(run: State) -> bool:
    """Whether the run's messages include calls of another run: those of one that was passed, or late results."""
    return bool(run.inherited.inserted or run.shown)


def _without_seeming_answers(state: State) -> list[Json]:
    """The transcript, without the replies since the last answer that only read like an answer."""
    # By identity, because a real answer in an earlier turn may have the same words.
    left_out = {id(each) for run in _since_last_answer(state) for each in run.transcript.own if reads_as_answer(each)}
    kept = [message for message in state.whole_transcript() if id(message) not in left_out]
    return _closed_off(state, kept, has_open_server_calls=False)


def _since_last_answer(state: State) -> list[State]:
    return list(takewhile(lambda run: not _has_told_user(run), reversed(state.ancestry())))


def _has_told_user(run: State) -> bool:
    """Whether the run ended with an answer, or with the closing message that a run out of rounds is asked for."""
    return run.ended.status == "answered" or (run.ended.reason == "max_rounds" and run.replies.verdict == "answer")
