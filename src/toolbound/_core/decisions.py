"""What can happen to a call that waits, or whose outcome is unknown, while no process works on its run."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import inf

from toolbound._core import reports, wording
from toolbound._core.blocks import result_block
from toolbound._core.entries import Answered, Asked, CallFinished, Decided, Entry, Overtaken, Settled
from toolbound._core.errors import DefinitionError, RunConflict
from toolbound._core.fingerprints import fingerprint_as_sent
from toolbound._core.state import State
from toolbound._core.steps import giving_up, skipping
from toolbound._core.text import digest, printable, whole_characters
from toolbound._core.values import Call, Json

# Who has settled a write, if no person has.
ITSELF, RECONCILE = "the tool itself", "reconcile"


def decision_on(
    state: State,
    call_id: str,
    *,
    approved: bool,
    by: str,
    reason: str | None = None,
    edit: Json | None = None,
    hold: int | None = None,
    remember: bool = False,
    is_stranded: bool = False,
) -> Entry:
    """The entry for a decision on a waiting call. `hold` is the call's `times_held` when the person saw it.

    `is_stranded` says that its tool is gone. Such a call can be denied even after its approval, or it would never end.
    """
    by, owner = _who(by), state.owner_of(call_id)
    calls, why = owner.calls, whole_characters(str(reason)) if reason else None
    if call_id in calls.handed_out and calls[call_id].outcome == "pending":
        raise RunConflict(f"Call {call_id} waits for its result, not for approval. Respond to it.")
    if is_stranded and not approved and state.ended.is_resumable and state.find(call_id) in calls.approved_to_start:
        return owner.wrapped(Decided(call_id, digest(calls.inputs[call_id]), False, by, why))
    if earlier := calls.decisions.get(call_id):
        verb = "approved" if earlier.approved else "denied"
        raise RunConflict(f"Call {call_id} was {verb} already, by {printable(earlier.by)}.")
    _require_waiting(state, call_id, "approval", [call for call in state.pending if call.reason != "external"])
    if approved and hold not in (None, calls.times_held[call_id]):
        raise RunConflict(
            f"Call {call_id} was held again since you saw it, as {', '.join(calls[call_id].reasons)}. Look at it again."
        )
    seen = calls.inputs[call_id]
    edit = None if edit == seen else edit
    return owner.wrapped(Decided(call_id, digest(seen), approved, by, why, edit=edit, remember=remember))


def require_external(state: State, call_id: str) -> Call:
    _require_waiting(state, call_id, "a result", [call for call in state.pending if call.reason == "external"])
    return state.call(call_id)


def response_to(state: State, result: CallFinished, *, by: str) -> Entry:
    by = _who(by)
    require_external(state, result.call_id)
    reason = None if result.outcome == "ok" else "tool_error"
    return state.owner_of(result.call_id).wrapped(replace(result, reason=reason, attempts=1, by=by))


def answer_to(state: State, asked: Asked, content: Json | None, *, by: str, is_declined: bool) -> Entry:
    """`asked` is the question that the person saw."""
    by, owner = _who(by), state.owner_of(asked.call_id)
    if not require_external(state, asked.call_id).question or owner.calls.questions[asked.call_id][-1] != asked:
        raise RunConflict(f"Call {asked.call_id} has another question by now. Look at it again.")
    return owner.wrapped(Answered(asked.call_id, by, content, is_declined))


def _require_waiting(state: State, call_id: str, wanted: str, waiting: list[Call]) -> None:
    if call_id in (ids := [call.id for call in waiting]):
        return
    if (call := state.find(call_id)) and call.reason == "expired":
        raise RunConflict(f"Call {call_id} has expired: it waited longer than Limits.wait.")
    those = f"Waiting: {', '.join(ids)}." if ids else f"The run is {state.ended.status}."
    raise RunConflict(f"Call {printable(str(call_id))} of run {state.id} does not wait for {wanted}. {those}")


def settling(state: State, entry: Settled) -> Iterator[Entry]:
    """The entries that settle an unknown write. Apply each entry before asking for the next."""
    call_id, by, owner = entry.call_id, _who(entry.by), state.owner_of(entry.call_id)
    calls = owner.calls
    if not isinstance(entry.happened, bool):
        raise DefinitionError(f"happened must be True or False, not {entry.happened!r}.")
    # The write's process died, and no other process has yet recorded its outcome as unknown.
    if any(call.id == call_id for call in calls.cut_off):
        yield owner.wrapped(giving_up(owner, CallFinished(call_id, "not_run", "interrupted", "")))
    if call_id not in (unknown := [call.id for call in state.unsettled]):
        those = f"Unknown: {', '.join(unknown)}." if unknown else "The run has none."
        if call_id in calls.all and calls[call_id].reason == "settled":
            those = f"It is already settled, as {calls[call_id].outcome}."
        raise RunConflict(
            f"Call {printable(str(call_id))} of run {state.id} is not a write of unknown outcome. {those}"
        )
    result = entry.result or (wording.TOOK_EFFECT if entry.happened else wording.TOOK_NO_EFFECT)
    yield owner.wrapped(replace(entry, by=by, result=result))


def settling_itself(state: State, entry: Settled) -> Iterable[Entry]:
    """The entries for a write that finished after we stopped waiting.

    Its real result overrides any other settlement.
    """
    owner = state.owner_of(entry.call_id)
    if entry.by == ITSELF and owner.calls.is_contradicted_by(entry):
        return [owner.wrapped(replace(entry, corrects=True))]
    return settling(state, entry)


def _who(by: object) -> str:
    if not isinstance(by, str) or not by.strip():
        raise DefinitionError("by must say who decides.")
    return whole_characters(by)


def expiring(state: State, now: float) -> Iterator[Entry]:
    """The results of the calls that have waited too long, and of the writes behind them."""
    pending = state.pending if state.ended.is_resumable else ()
    overdue = [call for call in pending if (state.calls_with(call.id).until.get(call.id) or inf) <= now]
    for call in overdue:
        owner = state.owner_of(call.id)
        if call.id in owner.calls.writes:
            result = wording.unknown("The call was handed out, and no result came in time.")
            yield owner.wrapped(CallFinished(call.id, "unknown", "expired", result, attempts=1))
        else:
            yield owner.wrapped(giving_up(owner, CallFinished(call.id, "denied", "expired", wording.EXPIRED)))
    for owner in state.family if overdue else ():
        yield from map(owner.wrapped, skipping(owner))


def overtaking(state: State) -> list[Overtaken]:
    """The entry that lets a conversation go on while a run waits. Its open calls get placeholder results."""
    calls = state.calls

    def so_far(call: Call) -> Json:
        if call.outcome != "pending":
            said = call.result or ""
        elif child := state.children.get(call.id):
            said = reports.while_waiting(child)
        elif state.waits_for_someone(call):
            said = wording.WAITS_FOR_RESULT if call.id in calls.handed_out else wording.WAITS_FOR_APPROVAL
        elif calls.is_approved(call.id):
            said = wording.WAITS_FOR_TURN
        else:
            said = wording.not_approved(calls.decisions[call.id].reason)
        return result_block(calls.asked[call.id], said, is_error=call.outcome != "ok")

    waiting = {call.id: prints_of_open(run, call) for run in state.family for call in run.calls.unanswered}
    # If the run was overtaken before for the same calls, their placeholders are already in the history.
    if calls.late:
        return [Overtaken(waiting, [])]
    # A call that is out may take effect at any time, so the note of its edit cannot wait for its result.
    notes = calls.edit_notes(call for call in calls.unanswered if call.id in calls.handed_out)
    return [Overtaken(waiting, [*map(so_far, calls.of_last_reply), *notes])]


def prints_of_open(state: State, call: Call) -> tuple[str, ...]:
    # Keep the fingerprints from an earlier `Overtaken` entry, so that the call's result removes all its rows.
    earlier = state.top.overtaken_calls.get(call.id, ())
    known = state.calls_with(call.id).prints(call.id)
    return tuple(dict.fromkeys([*earlier, fingerprint_as_sent(call.name, call.input), *known]))
