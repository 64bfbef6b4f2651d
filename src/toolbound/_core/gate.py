"""The one gate for doubtful calls: which of them need approval, and what a decision allows."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from toolbound._core import wording
from toolbound._core.conversation import Conversation
from toolbound._core.entries import CallFinished, Decided, Held, WriteId
from toolbound._core.state import State
from toolbound._core.text import digest
from toolbound._core.values import Json

# The reasons why a call needs approval. The most serious comes first, because the approver is shown only one.
DOUBTS = {
    "restored": "the journal was restored from a backup, and this write may have been made since",
    "earlier_unknown": "an earlier call of this tool has an unknown outcome",
    "repeated_write": "it exactly repeats a write that the user has not been told of",
    "untrusted_content": "the conversation holds untrusted content",
    "approval_required": "the tool asks for approval",
}

# Who can decide on a doubtful call: the approver function now, a person later through the journal, or nobody.
Decider = Literal["approver", "journal"] | None


@dataclass(frozen=True, slots=True)
class Candidate:
    """A call that has passed the rest of the guard.

    Attributes:
        fingerprints: Empty for a read.
        approval: What its tool says: always ask, never ask, or with None, ask when in doubt.
        question: The fingerprint of a read that waits for a person or an external result.
    """

    call_id: str
    tool: str
    fingerprints: tuple[str, ...]
    approval: bool | None
    question: tuple[str, ...] = ()

    @property
    def identity(self) -> tuple[str, ...]:
        """The fingerprints to look up in the conversation. Empty if the conversation cannot affect the call."""
        return self.fingerprints or self.question


@dataclass(frozen=True, slots=True)
class AskApprover:
    about: Held


def at_gate(
    state: State, candidate: Candidate, conversation: Conversation, decider: Decider
) -> AskApprover | Held | CallFinished | None:
    """Decide whether to ask the approver, hold the call, or deny it. None means that the call may run."""
    call_id, decision = candidate.call_id, state.calls.decisions.get(candidate.call_id)
    if decision and decision.edit is None and decision.input != digest(state.calls.inputs[call_id]):
        return _denied(call_id, "not_approved", "the decision was about another input")
    if decision and not decision.approved:
        return CallFinished(call_id, "denied", "not_approved", wording.not_approved(decision.reason))
    if refusal := _refusal_of_twin(state, candidate, conversation):
        return refusal
    if not (doubt := open_doubt(state, candidate, conversation)):
        return None
    if decider:
        held = _held(state, candidate, conversation, doubt)
        return AskApprover(held) if decider == "approver" else held
    return _denied(call_id, doubt, f"it needs approval because {DOUBTS[doubt]}, and there is nobody to ask")


def _refusal_of_twin(state: State, candidate: Candidate, conversation: Conversation) -> CallFinished | None:
    """Deny a new call if an identical call from an earlier turn is still waiting."""
    calls, call_id = state.calls, candidate.call_id
    is_new = not calls[call_id].reason and call_id not in (*calls.decisions, *calls.late, *calls.writes)
    # A sub-agent's open calls were marked as waiting together with its parent call. They must not match their own
    # marks.
    if is_new and conversation.is_waiting(candidate.identity, but_in=state.position.number if state.above else None):
        return _denied(call_id, "already_waiting", wording.ALREADY_WAITING)
    return None


def open_doubt(state: State, candidate: Candidate, conversation: Conversation) -> str | None:
    """The reason why the call still needs approval, or None."""
    doubt = _doubt(state, candidate, conversation)
    decision = state.calls.decisions.get(candidate.call_id)
    if decision is None:
        # A held call stays held, even if the approval of another call has cleared its doubt.
        return doubt or state.calls[candidate.call_id].reason
    # If a sign that the write was already made appears after the approval, the call needs a new approval.
    if doubt in ("restored", "earlier_unknown") and decision.doubt not in ("restored", doubt):
        return doubt
    repeats = _repeats(state, candidate, conversation) - set(decision.repeats or ())
    if decision.edit is not None:
        # The approver typed this input, so a repeat on this branch is intended. But they may not know about writes on
        # other branches.
        line = set(conversation.line_of(state.position.number))
        repeats = {write for write in repeats if write[0] not in line}
    return "repeated_write" if repeats and not _is_from_format_1(decision) else None


def _is_from_format_1(decision: Decided) -> bool:
    """Whether the decision was stored in journal format 1.

    That format did not record which writes an approval covered, and had no branches that could add new ones.
    """
    return decision.repeats is None and decision.doubt in ("earlier_unknown", "repeated_write")


def _is_watched(state: State, candidate: Candidate) -> bool:
    """Whether the conversation can make the call doubtful. A retry of a write that has started is not a new write."""
    return (
        bool(candidate.fingerprints) and candidate.call_id not in state.calls.writes and candidate.approval is not False
    )


def _repeats(state: State, candidate: Candidate, conversation: Conversation) -> set[WriteId]:
    return (
        conversation.repeated_by(state.position.number, candidate.fingerprints)
        if _is_watched(state, candidate)
        else set()
    )


def _held(
    state: State, candidate: Candidate, conversation: Conversation, doubt: str, twins: Iterable[WriteId] = ()
) -> Held:
    repeats = tuple(sorted({*_repeats(state, candidate, conversation), *twins}))
    return Held(candidate.call_id, doubt, repeats, candidate.fingerprints)


def _doubt(state: State, candidate: Candidate, conversation: Conversation) -> str | None:
    if candidate.fingerprints and state.top.restored:
        return "restored"
    if _is_watched(state, candidate) and (
        found := conversation.doubt(state.position.number, candidate.tool, candidate.fingerprints)
    ):
        return found
    return "approval_required" if candidate.approval else None


def hold_ahead(
    state: State, candidate: Candidate, conversation: Conversation, ahead: list[Candidate]
) -> Held | CallFinished | None:
    """Hold a later call of a reply that is already waiting, so that the approver sees all its calls at once."""
    if state.calls[candidate.call_id].reason or candidate.call_id in state.calls.decisions:
        return None
    if refusal := _refusal_of_twin(state, candidate, conversation):
        return refusal
    same = (other for other in ahead if set(other.fingerprints).intersection(candidate.fingerprints))
    twins = [(state.position.number, other.call_id) for other in same] if _is_watched(state, candidate) else []
    doubt = "repeated_write" if twins and not state.top.restored else _doubt(state, candidate, conversation)
    return _held(state, candidate, conversation, doubt, twins) if doubt else None


def approvers_decision(state: State, about: Held, answer: object, edit: Json | None = None) -> Decided:
    """Turn the approver's answer into an entry. `edit` is the new input, if the approver returned one."""
    seen = state.calls.inputs[about.call_id]
    # Only `True` approves. An approver may return what a person typed, and the string "no" is truthy.
    approved, edit = answer is True or edit is not None, None if edit == seen else edit
    return Decided(about.call_id, digest(seen), approved, "approver", None, about.doubt, about.repeats, edit)


def _denied(call_id: str, reason: str, why: str) -> CallFinished:
    return CallFinished(call_id, "denied", reason, wording.denied(why))
