"""The inbox holds what reaches a conversation from outside its runs: a user's message, or a late result.

An item waits there until a run reads it into its history, which happens once.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from toolbound._core import wording
from toolbound._core.blocks import blocks_in, result_block, text_block
from toolbound._core.entries import CallFinished, Entry, LateResultsRead, Settled, Shown, shown_as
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
        shows: The call, if it is a write that was started.
        reports: If the call started a sub-agent, the sub-agent's writes.
    """

    note: str
    call: Json
    result: Json
    shows: Shown | None = None
    reports: tuple[Shown, ...] = ()
    is_cut: bool = False


@dataclass(frozen=True, slots=True)
class InboxItem:
    """One item in the inbox: a user's `message` or a `late` result. `number` is its id there."""

    number: int
    message: Content | None = None
    late: LateResult | None = None


def late_result(run: State, entry: Entry) -> LateResult | None:
    """The late result that an entry adds to the inbox, if any. `run` is the one that it is about, before the entry."""
    calls, top = run.calls, run.top
    if isinstance(entry, CallFinished) and entry.call_id in calls.late:
        note, is_error = wording.LATE_RESULT, entry.outcome != "ok"
    elif isinstance(entry, Settled) and calls.is_in_history(entry.call_id):
        note = wording.SETTLED_HAPPENED if entry.happened else wording.SETTLED_NOT_HAPPENED
        is_error = not entry.happened
    else:
        return None
    call, result = calls[entry.call_id], entry.result
    name = shown_as(top.position.number, call.id, made=isinstance(entry, Settled) and entry.happened)
    shows = (name, calls.writes[call.id]) if call.id in calls.writes else None
    reports = child.finished_writes if (child := run.sub_agent_of(call.id)) else ()
    is_cut = bool(entry.cut)
    if run.is_sub_agent:
        # The history has none of a sub-agent's calls, so report on the call that started the sub-agent.
        fate = wording.TOOK_NO_EFFECT if is_error else wording.TOOK_EFFECT
        result = f"The write: `{call.name}` {to_json(call.input)}. {fate} Its result: {text_of(result)}"
        note, is_error, call = wording.SETTLED_INSIDE, False, run.callers[-1][1]
    again: Json = {"type": "tool_use", "id": wording.LATE_ID + digest(top.id, top.position.number, len(top.entries))}
    again |= {"name": call.name, "input": top.calls.inputs[call.id]}
    note = note.format(name=call.name, id=call.id) + (f" {wording.LATE_EDITED}" if call.asked is not None else "")
    return LateResult(note, again, result_block(again, result, is_error=is_error), shows, reports, is_cut)


def lacking_from(messages: list[Json], state: State) -> list[LateResult]:
    """The latest late result of each of the run's calls, if `messages` does not contain it.

    An item of the inbox is read only once, so it is lost when its turn is discarded or compacted.
    """
    there = {first_id(block) for block in blocks_in(messages) if block["type"] == "tool_use"}
    last: dict[str, LateResult] = {}
    for before, stored in state.replay():
        run, entry = before.opened(stored)
        if isinstance(entry, CallFinished | Settled) and (late := late_result(run, entry)):
            last[entry.call_id] = late
    return [late for late in last.values() if late.call["id"] not in there]


def renewed(late: LateResult, state: State) -> LateResult:
    """The result for posting again. It gets a new id, which begins with its original id."""
    call_id = f"{late.call['id']}{_AGAIN}{len(state.entries)}"
    return replace(late, call=late.call | {"id": call_id}, result=late.result | {"tool_use_id": call_id})


def first_id(call: Json) -> str:
    return str(call["id"]).partition(_AGAIN)[0]


def as_messages(items: Iterable[InboxItem], *, ends_turn: bool) -> list[Json]:
    """Turn the inbox's items into messages.

    With `ends_turn`, a short assistant message follows each result, so that the next message begins a new turn.
    """
    messages: list[Json] = []
    for item in items:
        if late := item.late:
            messages += [_noting(late.note), {"role": "assistant", "content": [late.call]}]
            messages.append({"role": "user", "content": [late.result]})
            messages += [{"role": "assistant", "content": [text_block(wording.LATE_READ)]}] if ends_turn else []
        else:
            messages.append({"role": "user", "content": item.message})
    return messages


def _noting(note: str) -> Json:
    return {"role": "user", "content": [text_block(f"{wording.NOTE} {note}")]}


def shown_by(items: Iterable[InboxItem]) -> tuple[Shown, ...]:
    results = (item.late for item in items if item.late)
    return tuple(write for late in results for write in (late.shows, *late.reports) if write)


def any_is_cut(items: Iterable[InboxItem]) -> bool:
    return any(item.late and item.late.is_cut for item in items)


def telling(items: list[InboxItem], *, thinks_manually: bool) -> LateResultsRead:
    """The entry that shows late results to a run that is about to ask the model.

    With manual thinking, the API requires an unfinished turn to begin with signed thinking. We cannot sign any, so we
    end the turn and begin a new one.
    """
    messages = as_messages(items, ends_turn=thinks_manually) + ([_noting(wording.GO_ON)] if thinks_manually else [])
    numbers = tuple(item.number for item in items)
    return LateResultsRead(numbers, messages, shown_by(items), any_is_cut(items))
