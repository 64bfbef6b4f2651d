"""What a run does next. Every ending of a run is decided in this file."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from math import inf
from typing import Literal, TypeAlias

from toolbound._core import reports, wording
from toolbound._core.entries import CallFinished, Ended, Entry, Interruption, Noted, Resumed
from toolbound._core.errors import RunConflict
from toolbound._core.replies import Verdict
from toolbound._core.state import NO_CALL, State
from toolbound._core.values import Call, Failure, Json, Reason

# What the last step ran into: an interruption, a call that waits for a decision, or a request that failed for good.
Obstacle: TypeAlias = Interruption | Literal["held"] | Failure

# For each kind of bad reply: how often the model is asked again, and why the run stops after that.
_PATIENCE: dict[Verdict | None, tuple[int, Reason]] = {
    "cut": (2, "truncated"),
    "empty": (2, "empty"),
    "malformed": (2, "protocol"),
    "markup": (2, "protocol"),
    "missed": (1, "tool_required"),
    "mistyped": (1, "protocol"),
    "objected": (1, "unverified"),
    "uncheckable": (0, "unverified"),
    "truncated": (0, "truncated"),
    "refused": (0, "refused"),
    "protocol": (0, "protocol"),
}
_SKIPPED: dict[Verdict | None, str] = {"cut": "truncated", "paused": "unfinished", "missed": "tool_required"}
# How often a step is retried after its process died. There is a limit because the step itself may kill the process.
_RETRIES_AFTER_CRASH = 2
WORKER_ERROR, SETUP_ERROR, UNKNOWN_COST = "worker_error", "setup_error", "unknown_cost"
CODE_CALLS = "code_calls"
# In a run, the model's code may make this many calls, and pause for them this often. Higher `Limits` raise both.
_CODE_CALLS, _CODE_PAUSES = 1_000, 500


@dataclass(frozen=True, slots=True)
class Ask:
    """Send the history to the model."""

    tool_choice: Json | None


@dataclass(frozen=True, slots=True)
class Execute:
    """Put these calls through the guard and run them: several reads, or one write.

    There are none if the next calls are already handed out. Those behind them are then held, and the run waits.
    """

    calls: list[Call]


Step: TypeAlias = Ask | Execute | Entry


def next_step(state: State, obstacle: Obstacle | None = None) -> Step:
    """An action to take, or an entry to record."""
    ending = _ending(state, obstacle)
    if state.calls.open:
        calls = (call for call in state.next_calls() if ending or call.id not in state.calls.handed_out)
        first = next(calls, None)
        if first and (result := _result_without_running(state, first, ending)):
            return giving_up(state, result)
        if obstacle == "held":
            return Ended("waiting")
        if not first:
            return Execute([])
        return Execute([first, *takewhile(lambda call: not _result_without_running(state, call, None), calls)])
    if ending:
        return ending
    # While a server call is open the API takes nothing but results.
    if not state.noted and not state.replies.open_server_calls and (notes := _notes(state)):
        return Noted(" ".join([wording.NOTE, *notes]))
    return Ask(_tool_choice(state))


def takes_messages(state: State) -> bool:
    """Whether the model could still reply to a further message. If not, that message starts a run of its own."""
    is_out = any(call_id in run.calls.open for run in state.family for call_id in run.calls.handed_out)
    if is_out or state.replies.sampled >= state.started.limits.rounds:
        return False
    # The closing reply cannot call tools, so it could not act on the message. But if a call is open, the message may be
    # meant to stop that write.
    if _is_closing(state) and not state.calls.open:
        return False
    ending = _ending_by_reply(state)
    return (ending is None or ending.status == "answered") and not _ending_by_limits(state)


def cancelling(state: State) -> Iterator[Entry]:
    """The entries that end a run for good. Each must be applied before the next is asked for."""
    while state.ended.is_resumable:
        yield _cancelling(state)


def _cancelling(state: State) -> Entry:
    step = next_step(state, "cancelled")
    assert not isinstance(step, Ask | Execute)
    return step


def superseding(state: State) -> Iterator[Entry]:
    """Like `cancelling`, for a run that a new run continues.

    An answer that was never returned is recorded as cancelled, because the user did not see it.
    """
    for entry in cancelling(state):
        yield Ended("stopped", "cancelled") if entry == Ended("answered") else entry


def setting_aside(state: State) -> list[Ended]:
    """Stop a run that no worker can take up."""
    return [_worker_failure("It could not be taken up. The log says why.")] if state.phase.status == "running" else []


def reviving(state: State) -> list[Resumed]:
    """The entry that makes a run due again after an API failure, so that a worker resumes it."""
    if state.ended.reason != "api_error":
        raise RunConflict(f"Run {state.id} was not stopped by a failure, or its conversation has continued without it.")
    settings = state.settings
    return [Resumed(policy=settings.policy, caller=settings.caller, adjustments=tuple(sorted(settings.adjustments)))]


def _worker_failure(message: str) -> Ended:
    # Callers rely on "api_error" as the only resumable stop, so we reuse it. `error.type` shows that a worker failed
    # and not the API.
    return Ended("stopped", "api_error", Failure(WORKER_ERROR, message))


def giving_up(state: State, entry: CallFinished) -> Entry:
    """The next entry for a call that will not run now. If its sub-agent has begun, that is cancelled first."""
    if not (child := state.children.get(entry.call_id)):
        return _unstarted(state, entry)
    if child.ended.status in ("running", "waiting"):
        return child.wrapped(_cancelling(child))
    return reports.outcome_of(child, reason=entry.reason if child.ended.reason == "cancelled" else None)


def _unstarted(state: State, entry: CallFinished) -> CallFinished:
    """The result for a call that will not run now. It becomes "unknown" if an earlier process started the call."""
    if entry.call_id in state.calls.begun:
        return CallFinished(entry.call_id, "unknown", entry.reason, wording.unknown(wording.LEFT_AT_QUESTION), 1)
    if not (attempts := state.calls.starts[entry.call_id]):
        return entry
    if entry.call_id in state.calls.handed_out:
        result = wording.unknown("The call was handed out, and the run stopped before its result came.")
        return CallFinished(entry.call_id, "unknown", entry.reason, result, attempts)
    result = wording.unknown("The call was started, and its process ended before it had a result.")
    return CallFinished(entry.call_id, "unknown", "interrupted", result, attempts)


def _result_without_running(state: State, call: Call, ending: Ended | None) -> CallFinished | None:
    reason = ending.reason if ending else reason_to_skip(state, call)
    if reason or (call.id in state.calls.writes and not _can_run_again(state, call)):
        return CallFinished(call.id, "not_run", reason, wording.not_run(str(reason)))
    facts, crashes = state.settings.facts(call), state.crashes[call.id]
    if crashes > max(_RETRIES_AFTER_CRASH, facts.retries):
        attempts = crashes if facts.effect == "read" else 0
        return CallFinished(call.id, "failed", "interrupted", wording.CRASHED, attempts)
    return None


def _can_run_again(state: State, call: Call) -> bool:
    """Whether a started write may be retried. Its tool must have been idempotent at the start, and still be so."""
    facts, calls = state.settings.facts(call), state.calls
    return call.id in calls.repeatable and facts.effect == "idempotent" and calls.starts[call.id] <= facts.retries


def _ending(state: State, obstacle: Obstacle | None) -> Ended | None:
    if ending := _ending_by_reply(state):
        return ending
    if isinstance(obstacle, Failure):
        return Ended("stopped", "api_error", obstacle)
    if obstacle and obstacle != "held":
        return Ended("stopped", obstacle)
    # A sub-agent cannot read the user's new message, so it stops and lets the top-level run read it.
    if state.above and not state.calls.asked and reports.was_superseded(state):
        return Ended("stopped", "cancelled")
    return _ending_by_limits(state)


def _ending_by_limits(state: State) -> Ended | None:
    limits, replies = state.started.limits, state.replies
    if state.settings.policy.stop_on_failure and (call := state.calls.failed):
        return Ended("stopped", "tool_failed", Failure(str(call.reason), f"{call.name}: {call.result}"))
    if state.repeats.times and any(times > limits.repeats for times in _repeated(state).values()):
        return Ended("stopped", "repeating")
    # The calls of the last reply are not run: nobody would read their results, or report their writes.
    if replies.sampled >= limits.rounds:
        return Ended("stopped", "max_rounds")
    if ending := _ending_by_code(state) or _ending_by_budget(state):
        return ending
    if state.crashes and state.crashes[NO_CALL] > _RETRIES_AFTER_CRASH:
        return _worker_failure(f"Its process died {state.crashes[NO_CALL]} times at the same step.")
    return None


def _repeated(state: State) -> dict[str, int]:
    """Code may poll, or look the same thing up again. Only the model can be stuck, or be told so."""
    return {} if state.repeats.times and state.replies.is_code_calling else state.repeats.times


def _ending_by_code(state: State) -> Ended | None:
    """The run stops, because code that was only refused some of its calls could go on to print a wrong total."""
    limits, replies = state.started.limits, state.replies
    if not replies.code_calls:
        return None
    if len(replies.code_calls) > (most := max(_CODE_CALLS, limits.rounds * limits.calls_per_round)):
        why = f"The model's code made more than {most:,} calls."
    elif replies.rounds - replies.sampled > (most := max(_CODE_PAUSES, limits.rounds)):
        why = f"The model's code paused for its calls more than {most:,} times."
    else:
        return None
    return Ended("stopped", "max_rounds", Failure(CODE_CALLS, why))


def _ending_by_budget(state: State) -> Ended | None:
    """What a sub-agent spends counts for each run above it too."""
    limits = state.started.limits
    if limits.tokens is not None and state.usage.total_tokens >= limits.tokens:
        return Ended("stopped", "budget")
    if limits.cost is not None:
        if (cost := state.cost) is None:
            why = "A reply came from a model without a price, or did not count its tokens."
            return Ended("stopped", "budget", Failure(UNKNOWN_COST, why))
        if cost >= limits.cost:
            return Ended("stopped", "budget")
    return _ending_by_budget(state.above) if state.above else None


def _ending_by_reply(state: State) -> Ended | None:
    limits, replies, reply = state.started.limits, state.replies, state.replies.last
    if reply is None or replies.verdict is None:
        return None
    if replies.verdict == "answer":
        if reply.unchecked:
            return Ended("stopped", reply.unchecked)
        was_closing = limits.wrap_up and replies.sampled >= limits.rounds
        return Ended("stopped", "max_rounds") if was_closing else Ended("answered")
    if replies.verdict not in _PATIENCE:
        return None
    patience, reason = _PATIENCE[replies.verdict]
    if replies.strikes[replies.verdict] <= patience:
        return None
    if reports.has_answered_early(state):
        return Ended("answered")
    if reason in ("empty", "tool_required"):
        return Ended("stopped", reason)
    if objection := reply.objection:
        failure = Failure("check_error" if objection.is_final else ", ".join(objection.checks), objection.reason)
    elif replies.verdict == "mistyped":
        failure = Failure("invalid_output", f"The answer does not fit its type:\n{reply.mistyped}")
    elif replies.verdict == "markup":
        failure = Failure("call_as_text", "The model kept writing its tool call as text, so nothing was run.")
    else:
        message = reply.detail or f"The reply ended with stop_reason {reply.stop_reason!r}."
        failure = Failure(reason, message, request_id=reply.request_id)
    return Ended("stopped", reason, failure)


def reason_to_skip(state: State, call: Call) -> str | None:
    replies, calls = state.replies, state.calls
    if replies.verdict != "calls":
        return _SKIPPED[replies.verdict]
    if replies.choice and replies.choice["type"] == "none":
        return "tool_choice_none"
    if _is_one_too_many(state, call):
        return "too_many_calls"
    # After a person's denial the gate decides, since that person may still approve this call.
    if (trouble := earlier_trouble(state, call)) not in (None, "earlier_denied"):
        return trouble
    if not state.top.has_unread_message or call.id in calls.writes:
        return None
    facts = state.settings.facts(call)
    # A read is harmless, unless it would make the run wait.
    is_harmless = facts.effect == "read" and not (facts.external or call.reason or state.waits_for_someone(call))
    return None if is_harmless else "superseded"


def _is_one_too_many(state: State, call: Call) -> bool:
    """Code may read freely. Its writes and sub-agents count as calls of the reply that wrote the code."""
    replies, most = state.replies, state.started.limits.calls_per_round
    if not replies.code_calls:
        return state.calls.places[call.id] >= most

    def counts(call_id: str) -> bool:
        facts = state.settings.facts(state.calls[call_id])
        return call_id not in replies.code_calls or facts.effect != "read" or bool(facts.delegates)

    ahead = takewhile(lambda call_id: call_id != call.id, replies.calls_since_sampled)
    return counts(call.id) and len(list(islice(filter(counts, ahead), most))) == most


def earlier_trouble(state: State, call: Call) -> str | None:
    """Why a write must not build on the writes ahead of it in its reply, if it must not.

    It is "earlier_denied" if all that went wrong is that a person said no.
    """
    calls = state.calls
    if state.settings.facts(call).effect == "read":
        return None
    ahead = [each for each in (*calls.not_ok, *state.children) if calls.places.get(each, inf) < calls.places[call.id]]
    ahead = [call_id for call_id in ahead if call_id not in calls.open]
    failed = [write for call_id in ahead for write in _writes_behind(state, calls[call_id]) if write.outcome != "ok"]
    if any(write.outcome == "unknown" for write in failed):
        return "earlier_unknown"
    if any(write.reason not in ("not_approved", "earlier_denied") for write in failed):
        return "earlier_failed"
    return "earlier_denied" if failed else None


def skipping(state: State) -> Iterator[CallFinished]:
    """The results of a waiting run's calls that can never run, as behind a write that failed.

    Were they left open, they would seem to wait, and their twins in a later turn would be denied.
    """
    for call in state.calls.unanswered:
        has_begun = call.id in state.calls.writes or call.id in state.calls.handed_out or call.id in state.children
        if not has_begun and (reason := reason_to_skip(state, call)):
            yield _unstarted(state, CallFinished(call.id, "not_run", reason, wording.not_run(reason)))


def _writes_behind(state: State, call: Call) -> list[Call]:
    """The call, if it may have been meant as a write, and the writes of its sub-agent that still count."""
    own = [call] if call.reason == "unknown_tool" or state.settings.known_facts(call).effect != "read" else []
    if not (child := state.children.get(call.id)):
        return own
    # A sub-agent reads its results, so a later call of a tool takes the place of one that failed.
    writes = [each for run, each in child.every_call() if run.settings.known_facts(each).is_write]
    last = {each.name: each for each in writes}
    return [*own, *last.values(), *child.unsettled]


def _is_closing(state: State) -> bool:
    return state.started.limits.wrap_up and state.replies.sampled + 1 >= state.started.limits.rounds


def _notes(state: State) -> list[str]:
    if _is_closing(state):
        return [wording.ASK_FOR_CLOSING]
    notes, replies = [wording.ASK_FOR_OUTCOME] if state.has_moved else [], state.replies
    if repeated := _repeated(state):
        notes.append(wording.REPEATED.format(names=", ".join(f"`{name}`" for name in repeated)))
    must_ask = replies.verdict == "missed" or ("forcing" in state.settings.adjustments and replies.verdict != "paused")
    if replies.choice and replies.forcing and must_ask:
        name = replies.choice.get("name")
        notes.append(wording.ASK_FOR_CALL.format(name=name) if name else wording.ASK_FOR_ANY_CALL)
    elif replies.verdict == "markup":
        notes.append(wording.ASK_FOR_REAL_CALL)
    elif replies.verdict == "empty":
        notes.append(wording.ASK_FOR_ANSWER)
    elif replies.verdict == "mistyped" and replies.last:
        notes.append(wording.ASK_FOR_TYPE.format(problems=replies.last.mistyped))
    return notes


def _tool_choice(state: State) -> Json | None:
    # The tools stay in the request: removing them would void the cache and the thinking signatures.
    if _is_closing(state):
        return {"type": "none"}
    replies = state.replies
    return replies.unforced_choice if replies.forcing and "forcing" in state.settings.adjustments else replies.choice
