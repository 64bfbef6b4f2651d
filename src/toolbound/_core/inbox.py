"""A letter is a user's message or a late result that reaches a conversation from outside its runs.

A letter waits in the conversation's inbox until a run reads it into its history, which happens once.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_

from toolbound._core import wording
from toolbound._core.blocks import blocks_in, result_block, text_block
from toolbound._core.conversation import doubts_left_by
from toolbound._core.entries import CallFinished, Doubts, Entry, LateResultsRead, Settled, Shown, WriteId, shown_as
from toolbound._core.state import State
from toolbound._core.text import digest, text_of, to_json
from toolbound._core.values import Content, Json

_AGAIN = "_again"


@dataclass(frozen=True, slots=True)
class LateResult:
    """The outcome of a call that the history has already answered, as waiting or as unknown.

    The API takes a result only right after its call, and an earlier message must not change. So the call is shown
    again, under a new id.

    Attributes:
        settles: The unknown write that this result settles, if any.
        shows: The call, if it is a write that was started.
        reports: If the call started a sub-agent, the sub-agent's writes.
        unseen: The doubts that a sub-agent's calls leave, which the result does not show.
    """

    note: str
    call: Json
    result: Json
    settles: WriteId | None = None
    shows: Shown | None = None
    reports: tuple[Shown, ...] = ()
    unseen: Doubts = field(default_factory=Doubts)


@dataclass(frozen=True, slots=True)
class InboxItem:
    """One item in the inbox: a user's `message` or a `late` result. `number` is its id there."""

    number: int
    message: Content | None = None
    late: LateResult | None = None


def late_result(state: State, entry: Entry) -> LateResult | None:
    """The late result that an entry adds to the inbox, if any. `state` is the state before the entry."""
    run, entry = state.opened(entry)
    calls = run.calls
    if isinstance(entry, CallFinished) and entry.call_id in calls.late:
        note, is_error, settles = wording.LATE_RESULT, entry.outcome != "ok", None
    elif isinstance(entry, Settled) and calls.is_in_history(entry.call_id):
        note = wording.SETTLED_HAPPENED if entry.happened else wording.SETTLED_NOT_HAPPENED
        is_error, settles = not entry.happened, (state.position.number, entry.call_id)
    else:
        return None
    call, result = calls[entry.call_id], entry.result
    made = settles is not None and not is_error
    name = shown_as(state.position.number, call.id, made=made)
    shows = (name, calls.writes[call.id]) if call.id in calls.writes else None
    reports, unseen = _report_of(child) if (child := run.children.get(call.id)) else ((), Doubts())
    if run.above:
        # The history has none of a sub-agent's calls, so report on the call that started the sub-agent.
        fate = wording.TOOK_NO_EFFECT if is_error else wording.TOOK_EFFECT
        result = f"The write: `{call.name}` {to_json(call.input)}. {fate} Its result: {text_of(result)}"
        unseen |= Doubts(writes=calls.writes[call.id] if made else ())
        while run.above:
            call, run = run.above.calls[run.call_id], run.above
        note, is_error = wording.SETTLED_INSIDE, False
    again: Json = {
        "type": "tool_use",
        "id": wording.LATE_ID + digest(state.id, state.position.number, len(state.entries)),
    }
    again |= {"name": call.name, "input": run.calls.inputs[call.id]}
    note = note.format(name=call.name, id=call.id) + (f" {wording.LATE_EDITED}" if call.asked is not None else "")
    return LateResult(note, again, result_block(again, result, is_error=is_error), settles, shows, reports, unseen)


def _report_of(child: State) -> tuple[tuple[Shown, ...], Doubts]:
    writes, doubts = child.finished_writes, doubts_left_by(child.top)
    # The user may have been told of the parent's other writes since.
    reported = {each for _, fingerprints in writes for each in fingerprints}
    return writes, replace(doubts, writes=tuple(each for each in doubts.writes if each in reported))


def lacking_from(messages: list[Json], state: State) -> list[LateResult]:
    """The latest late result of each of the run's calls, if `messages` does not contain it.

    A letter is read only once, so it is lost when its turn is discarded or compacted. Each result returned here gets a
    new id, which begins with its original id.
    """
    there = {first_id(block) for block in blocks_in(messages) if block["type"] == "tool_use"}
    last: dict[str, LateResult] = {}
    for before, entry in state.replay():
        if isinstance(news := before.opened(entry)[1], CallFinished | Settled) and (late := late_result(before, entry)):
            last[news.call_id] = late
    lacking = {
        f"{late.call['id']}{_AGAIN}{len(state.entries)}": late for late in last.values() if late.call["id"] not in there
    }
    return [
        replace(late, call=late.call | {"id": id}, result=late.result | {"tool_use_id": id})
        for id, late in lacking.items()
    ]


def first_id(call: Json) -> str:
    return str(call["id"]).partition(_AGAIN)[0]


def as_messages(letters: Iterable[InboxItem], *, ends_turn: bool) -> list[Json]:
    """Turn letters into messages.

    With `ends_turn`, a short assistant message follows each result, so that the next message begins a new turn.
    """
    messages: list[Json] = []
    for letter in letters:
        if late := letter.late:
            messages += [_noting(late.note), {"role": "assistant", "content": [late.call]}]
            messages.append({"role": "user", "content": [late.result]})
            messages += [{"role": "assistant", "content": [text_block(wording.LATE_READ)]}] if ends_turn else []
        else:
            messages.append({"role": "user", "content": letter.message})
    return messages


def _noting(note: str) -> Json:
    return {"role": "user", "content": [text_block(f"{wording.NOTE} {note}")]}


def settled_by(letters: Iterable[InboxItem]) -> tuple[WriteId, ...]:
    return tuple(letter.late.settles for letter in letters if letter.late and letter.late.settles)


def shown_by(letters: Iterable[InboxItem]) -> tuple[Shown, ...]:
    results = (letter.late for letter in letters if letter.late)
    return tuple(write for late in results for write in (late.shows, *late.reports) if write)


def unseen_behind(letters: Iterable[InboxItem]) -> Doubts:
    return reduce(or_, (letter.late.unseen for letter in letters if letter.late), Doubts())


def telling(letters: list[InboxItem], *, thinks_manually: bool) -> LateResultsRead:
    """The entry that shows late results to a run that is about to ask the model.

    With manual thinking, the API requires an unfinished turn to begin with signed thinking. We cannot sign any, so we
    end the turn and begin a new one.
    """
    messages = as_messages(letters, ends_turn=thinks_manually) + ([_noting(wording.GO_ON)] if thinks_manually else [])
    numbers = tuple(letter.number for letter in letters)
    return LateResultsRead(numbers, messages, settled_by(letters), shown_by(letters), unseen_behind(letters))
