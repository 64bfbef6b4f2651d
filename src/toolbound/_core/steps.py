"""What a run does next. Every transition of the loop is in this file."""

from dataclasses import dataclass
from itertools import takewhile

from toolbound._core import wording
from toolbound._core.entries import CallFinished, Ended, Noted
from toolbound._core.state import State, Verdict
from toolbound._core.values import Call, Failure, Json, Reason

# For each kind of bad reply: how often the model is asked again, and why the run stops after that.
_PATIENCE: dict[Verdict, tuple[int, Reason]] = {
    "cut": (2, "truncated"),
    "empty": (2, "empty"),
    "malformed": (2, "protocol"),
    "missed": (1, "tool_required"),
    "mistyped": (1, "protocol"),
    "truncated": (0, "truncated"),
    "refused": (0, "refused"),
    "protocol": (0, "protocol"),
}
_SKIPPED: dict[Verdict | None, str] = {"cut": "truncated", "paused": "unfinished", "missed": "tool_required"}


@dataclass(frozen=True, slots=True)
class Ask:
    """Send the history to the model."""

    tool_choice: Json | None


@dataclass(frozen=True, slots=True)
class Execute:
    """Put these calls through the guard and run them: several reads, or one write."""

    calls: list[Call]


def next_step(state: State, interruption: Reason | None) -> Ask | Execute | CallFinished | Noted | Ended:
    """An action to take, or an entry to record. `interruption` is a cancellation or the deadline."""
    ending = _ending(state, interruption)
    if calls := state.unanswered:
        first = calls[0]
        reason = ending.reason if ending else reason_to_skip(state, first)
        if reason or (first.id in state.writes and not _can_run_again(state, first)):
            return unstarted(state, CallFinished(first.id, "not_run", reason, wording.not_run(str(reason))))
        reads = takewhile(lambda c: state.facts(c).effect == "read" and not reason_to_skip(state, c), calls)
        return Execute(list(reads) or [first])
    if ending:
        return ending
    # While a server call is open the API takes nothing but results.
    if not state.noted and not state.open_server_calls and (notes := _notes(state)):
        return Noted(" ".join([wording.NOTE, *notes]))
    return Ask(_tool_choice(state))


def unstarted(state: State, entry: CallFinished) -> CallFinished:
    """The result for a call that will not be started now. If an earlier process started it, nobody knows."""
    if not (attempts := state.starts[entry.call_id]):
        return entry
    result = wording.unknown("The call was started, and its process ended before it had a result.")
    return CallFinished(entry.call_id, "unknown", "interrupted", result, attempts)


def _can_run_again(state: State, call: Call) -> bool:
    """The tool must have been idempotent then, and still be so now."""
    facts = state.facts(call)
    return call.id in state.repeatable and facts.effect == "idempotent" and state.starts[call.id] <= facts.retries


def _ending(state: State, interruption: Reason | None) -> Ended | None:
    limits = state.started.limits
    if state.verdict == "answer":
        was_closing = limits.wrap_up and state.rounds >= limits.rounds
        return Ended("stopped", "max_rounds") if was_closing else Ended("answered")
    if state.verdict in _PATIENCE:
        patience, reason = _PATIENCE[state.verdict]
        if state.strikes[state.verdict] > patience:
            return Ended("stopped", reason, _bad_reply(state, reason))
    if interruption:
        return Ended("stopped", interruption)
    if state.failed and state.policy.stop_on_failure:
        call = state.failed
        return Ended("stopped", "tool_failed", Failure(str(call.reason), f"{call.name}: {call.result}"))
    if any(count > limits.repeats for count in state.repeated.values()):
        return Ended("stopped", "repeating")
    # The calls of the last reply are not run: nobody would read their results, or report their writes.
    if state.rounds >= limits.rounds:
        return Ended("stopped", "max_rounds")
    if limits.tokens is not None and state.usage.total_tokens >= limits.tokens:
        return Ended("stopped", "budget")
    return None


def _bad_reply(state: State, reason: Reason) -> Failure | None:
    if state.reply is None or reason in ("empty", "tool_required"):
        return None
    if state.verdict == "mistyped":
        return Failure("invalid_output", f"The answer does not fit its type:\n{state.reply.mistyped}")
    message = state.reply.detail or f"The reply ended with stop_reason {state.reply.stop_reason!r}."
    return Failure(reason, message, request_id=state.reply.request_id)


def reason_to_skip(state: State, call: Call) -> str | None:
    if state.verdict != "calls":
        return _SKIPPED[state.verdict]
    if state.choice and state.choice["type"] == "none":
        return "tool_choice_none"
    if list(state.asked).index(call.id) >= state.started.limits.calls_per_round:
        return "too_many_calls"
    if state.facts(call).effect != "read" and any(state.calls[c].outcome == "unknown" for c in state.asked):
        return "earlier_unknown"
    return None


def _is_closing(state: State) -> bool:
    return state.started.limits.wrap_up and state.rounds + 1 >= state.started.limits.rounds


def _notes(state: State) -> list[str]:
    if _is_closing(state):
        return [wording.ASK_FOR_CLOSING]
    notes = []
    if state.repeated:
        notes.append(wording.REPEATED.format(names=", ".join(f"`{name}`" for name in state.repeated)))
    must_ask = state.verdict == "missed" or ("forcing" in state.adjustments and state.verdict != "paused")
    if state.choice and state.forcing and must_ask:
        name = state.choice.get("name")
        notes.append(wording.ASK_FOR_CALL.format(name=name) if name else wording.ASK_FOR_ANY_CALL)
    elif state.verdict == "empty":
        notes.append(wording.ASK_FOR_ANSWER)
    elif state.verdict == "mistyped" and state.reply:
        notes.append(wording.ASK_FOR_TYPE.format(problems=state.reply.mistyped))
    return notes


def _tool_choice(state: State) -> Json | None:
    # The tools stay in the request: removing them would void the cache and the thinking signatures.
    if _is_closing(state):
        return {"type": "none"}
    return state.unforced_choice if state.forcing and "forcing" in state.adjustments else state.choice
