"""The one gate for doubtful calls: which of them need approval, and what a decision allows."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from toolbound._core import wording
from toolbound._core.charges import Charge
from toolbound._core.entries import CallFinished, Decided, Deferred, Held, Preview, Why, WriteId
from toolbound._core.fingerprints import Spelling
from toolbound._core.ledger import Ledger, Lookup
from toolbound._core.state import State
from toolbound._core.steps import earlier_trouble
from toolbound._core.text import canonical, digest, parse_container, text_of
from toolbound._core.values import Json

# The reasons why a call needs approval. The most serious comes first.
DOUBTS = {
    "restored": "the journal was restored from a backup, and this write may have been made since",
    "earlier_unknown": "an earlier call of this tool has an unknown outcome",
    "repeated_write": "it exactly repeats a write that the user has not been told of",
    "over_cap": "it would go over a cap of its tool",
    "untrusted_content": "the conversation holds untrusted content",
    "approval_required": "the tool asks for approval",
}

# Who can decide on a doubtful call: the approver function now, a person later through the journal, or nobody.
Decider = Literal["approver", "journal"] | None

_CHANGED = "the values that its function would get are not those that were approved"
_ABSENT = object()
_MOST_EDITS = 5


class Candidate(NamedTuple):
    """A call that has passed the rest of the guard.

    Attributes:
        fingerprints: Empty for a read. They are made from its tool's name and its `spellings`.
        approval: What its tool says: always ask, never ask, or with None, ask when in doubt.
        question: The fingerprint of a read that waits for a person or an external result.
        preview: What its function would get, if the call may need approval.
        has_validators: Its tool has code that may change a value that was given.
        caps: What a new write would charge to each cap of its tool, and how that cap is described.
        is_trusted: Its tool's `trust` lets it run despite untrusted content. `sources` is as in `Call`.
    """

    call_id: str
    tool: str
    fingerprints: tuple[str, ...]
    approval: bool | None
    question: tuple[str, ...] = ()
    spellings: tuple[Spelling, ...] = ()
    preview: Preview | None = None
    has_validators: bool = False
    caps: tuple[tuple[Charge, Json], ...] = ()
    is_trusted: bool = False
    sources: tuple[Json, ...] = ()

    @property
    def charges(self) -> tuple[Charge, ...]:
        return tuple(charge for charge, _ in self.caps)

    @property
    def needs_ledger(self) -> bool:
        """Whether the ledger can affect the call."""
        return bool(self.fingerprints or self.question)

    def lookup(self, state: State) -> Lookup:
        prints = self.fingerprints or self.question
        return Lookup(state.position.number, self.tool, state.top.settings.policy, prints, self.spellings, self.charges)


@dataclass(frozen=True, slots=True)
class AskApprover:
    about: Held


def at_gate(
    state: State, candidate: Candidate, ledger: Ledger, decider: Decider
) -> AskApprover | Held | CallFinished | None:
    """Decide whether to ask the approver, hold the call, or refuse it. None means that the call may run."""
    call = state.calls[candidate.call_id]
    if refusal := refusal_by_decision(state, call.id) or _refusal_of_twin(state, candidate, ledger):
        return refusal
    doubts = open_doubts(state, candidate, ledger)
    if doubts and decider:
        held = _held(state, candidate, ledger, doubts)
        return AskApprover(held) if decider == "approver" else held
    if doubts:
        because = " and ".join(DOUBTS[doubt] for doubt in doubts)
        return _denied(call.id, doubts[0], f"it needs approval because {because}, and there is nobody to ask")
    # After a person has denied a write of this reply, only what a person has approved may run.
    if call.id not in state.calls.decisions and (trouble := earlier_trouble(state, call)):
        return CallFinished(call.id, "not_run", trouble, wording.not_run(trouble))
    return None


def refusal_by_decision(state: State, call_id: str) -> CallFinished | None:
    decision = state.calls.decisions.get(call_id)
    if decision and decision.edit is None and decision.input != digest(state.calls.inputs[call_id]):
        return _denied(call_id, "not_approved", "the decision was about another input")
    if decision and not decision.approved:
        return CallFinished(call_id, "denied", "not_approved", wording.not_approved(decision.reason))
    return None


def _refusal_of_twin(state: State, candidate: Candidate, ledger: Ledger) -> CallFinished | None:
    """Deny a new call if an identical call from an earlier turn is still waiting."""
    if not candidate.needs_ledger:
        return None
    calls, call_id = state.calls, candidate.call_id
    is_new = not calls[call_id].reason and call_id not in (*calls.decisions, *calls.late, *calls.writes)
    # A sub-agent's open calls got their rows together with its parent call. They must not match their own.
    own = state.position.number if state.is_sub_agent else None
    if is_new and ledger.is_waiting(candidate.lookup(state), but_in=own):
        return _denied(call_id, "already_waiting", wording.ALREADY_WAITING)
    return None


def open_doubts(state: State, candidate: Candidate, ledger: Ledger) -> tuple[str, ...]:
    """Every reason why the call needs approval, or none if it may run."""
    doubts = _doubts(state, candidate, ledger)
    decision = state.calls.decisions.get(candidate.call_id)
    if decision is None:
        # A held call stays held, even if the approval of another call has cleared its doubt.
        return doubts or state.calls[candidate.call_id].reasons
    # A repeat is judged by the writes that it repeats, and a cap by its subject.
    is_new = bool(set(doubts) - _covered_by(decision) - {"repeated_write"})
    is_new |= bool(decision.why and set(_passed(candidate, ledger)) - set(decision.why.passed))
    repeats = set() if decision.repeats is None else _repeats(state, candidate, ledger) - set(decision.repeats)
    if repeats and decision.edit is not None:
        # The approver typed this input, so a repeat on this branch is intended. But they may not know about writes on
        # other branches.
        known = ledger.known_to(state.position.number)
        repeats = {write for write in repeats if write[0] not in known}
    if is_new or repeats or _has_changed(state, candidate):
        return doubts or state.calls.reasons_shown(decision)
    return ()


def _covered_by(decision: Decided) -> set[str]:
    if decision.why:
        return set(decision.why.reasons)
    # The formats that showed only the most serious reason let it stand for these.
    lesser = {"untrusted_content", "approval_required"} | (
        {"earlier_unknown"} if decision.doubt == "restored" else set()
    )
    return {str(decision.doubt), *lesser}


def _has_changed(state: State, candidate: Candidate) -> bool:
    """Whether the function would get a value that its approver neither saw nor typed."""
    shown, decision = state.calls.preview_of(candidate.call_id), state.calls.decisions.get(candidate.call_id)
    if not (shown and decision and candidate.preview):
        return False
    if decision.edit is None:
        return canonical(candidate.preview.values) != canonical(shown.values)
    return not _is_known(candidate.preview.values, shown.values, decision.edit, may_differ=candidate.has_validators)


def _is_known(value: Any, shown: Any, typed: Any, *, may_differ: bool) -> bool:
    if canonical(value) == canonical(shown):
        return True
    if isinstance(value, dict | list) and isinstance(typed, str):
        typed = parse_container(typed) or typed
    if isinstance(value, dict | list) and type(typed) is type(value):
        keys = value if isinstance(value, dict) else range(len(value))
        parts = ((value[key], _part(shown, key), _part(typed, key)) for key in keys)
        is_whole = not may_differ or len(value) >= len(typed)
        return is_whole and all(_is_known(*part, may_differ=may_differ) for part in parts)
    # Without validators a typed value is only converted, as when a date is read from its text.
    # A typed null gives no value: it stands for a default.
    return (typed is not _ABSENT and (typed is not None or value is None)) and (
        not may_differ or typed == value or str(typed) == str(value)
    )


def _part(whole: Any, key: Any) -> Any:
    try:
        return whole[key] if isinstance(whole, dict | list) else _ABSENT
    except (LookupError, TypeError):
        return _ABSENT


def _is_watched(state: State, candidate: Candidate) -> bool:
    """Whether the ledger can make the call doubtful. A retry of a write that has started is not a new write."""
    is_new_write = bool(candidate.fingerprints) and candidate.call_id not in state.calls.writes
    return is_new_write and candidate.approval is not False


def _repeats(state: State, candidate: Candidate, ledger: Ledger) -> set[WriteId]:
    return ledger.repeated_by(candidate.lookup(state)) if _is_watched(state, candidate) else set()


def _passed(candidate: Candidate, ledger: Ledger) -> tuple[str, ...]:
    return tuple(each.subject for each in candidate.charges if each.passes_limit(ledger.used[each.subject].total))


def _held(
    state: State, candidate: Candidate, ledger: Ledger, doubts: tuple[str, ...], twins: Iterable[WriteId] = ()
) -> Held:
    repeats = tuple(sorted({*_repeats(state, candidate, ledger), *twins}))
    cause = _CHANGED if _has_changed(state, candidate) else None
    caps = tuple(cap | charge.beside(ledger.used[charge.subject]) for charge, cap in candidate.caps)
    why = Why(doubts, caps, candidate.sources, _passed(candidate, ledger))
    prints, preview = candidate.fingerprints, candidate.preview
    return Held(candidate.call_id, doubts[0], repeats, prints, preview=preview, cause=cause, why=why)


def _doubts(state: State, candidate: Candidate, ledger: Ledger, *, has_twin: bool = False) -> tuple[str, ...]:
    if not (candidate.fingerprints or candidate.approval or candidate.caps or has_twin):
        return ()
    call, is_watched = candidate.lookup(state), _is_watched(state, candidate)
    holds = {
        "restored": candidate.fingerprints and state.top.restored,
        "earlier_unknown": is_watched and ledger.unknown_for(call),
        "repeated_write": has_twin or (is_watched and ledger.repeated_by(call)),
        "over_cap": _passed(candidate, ledger),
        "untrusted_content": is_watched and not candidate.is_trusted and ledger.distrusts(candidate.tool),
        "approval_required": candidate.approval,
    }
    return tuple(doubt for doubt in DOUBTS if holds[doubt])


def hold_ahead(
    state: State, candidate: Candidate, ledger: Ledger, ahead: list[Candidate]
) -> Held | Deferred | CallFinished | None:
    """Hold a later call of a reply that is already waiting, so that the approver sees all its calls at once."""
    if state.calls[candidate.call_id].reason or candidate.call_id in state.calls.decisions:
        return None
    if refusal := _refusal_of_twin(state, candidate, ledger):
        return refusal
    same = (other for other in ahead if set(other.fingerprints).intersection(candidate.fingerprints))
    twins = [(state.position.number, other.call_id) for other in same] if _is_watched(state, candidate) else []
    if doubts := _doubts(state, candidate, ledger, has_twin=bool(twins)):
        return _held(state, candidate, ledger, doubts, twins)
    is_news = not set(candidate.fingerprints) <= set(state.calls.prints(candidate.call_id))
    return Deferred(candidate.call_id, candidate.fingerprints) if is_news else None


def hold_again(state: State, refusal: CallFinished, decider: Decider) -> Held | None:
    """Keep a call waiting whose input was refused, since a person can still edit or deny it. An edit is taken back."""
    calls, call_id = state.calls, refusal.call_id
    decision, held = calls.decisions.get(call_id), calls.holds.get(call_id)
    is_edited = decision is not None and decision.edit is not None
    can_be_mended = refusal.reason == "invalid_input" or (refusal.reason == "not_authorized" and is_edited)
    if not (decider and can_be_mended) or call_id in calls.writes or state.sub_agent_of(call_id):
        return None
    if decider == "approver":
        # A function may give the same edit for ever.
        edits = calls.edits.get(call_id, [])
        if not (decision and is_edited) or edits.count(edits[-1]) > 1 or len(edits) >= _MOST_EDITS:
            return None
        held = Held(call_id, str(decision.doubt), decision.repeats, preview=calls.preview_of(call_id), why=decision.why)
    cause = f"{'the edit' if is_edited else 'its input'} was refused as {refusal.reason}. {text_of(refusal.result)}"
    return held and replace(held, cause=cause, voids_edit=is_edited)


def approvers_decision(state: State, about: Held, answer: object, edit: Json | None = None) -> Decided:
    """Turn the approver's answer into an entry. `edit` is the new input, if the approver returned one."""
    seen = state.calls.inputs[about.call_id]
    # An approver may return what a person typed, and the string "no" is truthy.
    remember = isinstance(answer, str) and answer == "remember"
    decision = Decided(about.call_id, digest(seen), answer is True or remember or edit is not None, "approver")
    shown: Json = {"doubt": about.doubt, "repeats": about.repeats, "preview": about.preview, "why": about.why}
    return replace(decision, edit=None if edit == seen else edit, remember=remember, **shown)


def _denied(call_id: str, reason: str, why: str) -> CallFinished:
    return CallFinished(call_id, "denied", reason, wording.denied(why))
