"""Why a run has no answer, and what to do about it."""

from toolbound._core.entries import Ended
from toolbound._core.state import State
from toolbound._core.steps import CODE_CALLS, SETUP_ERROR, UNKNOWN_COST, WORKER_ERROR
from toolbound._core.text import printable

_ENDINGS: dict[str, tuple[str, str]] = {
    "answered": ("The model gave its answer.", ""),
    "max_rounds": ("It used all of its rounds.", "Raise Limits.rounds, or set Limits.wrap_up for a closing message."),
    CODE_CALLS: ("The model's code made too many calls.", "Raise Limits.rounds."),
    "deadline": ("It ran out of time.", "Raise Limits.seconds."),
    "budget": ("It used up its tokens or its money.", "Raise Limits.tokens or Limits.cost."),
    UNKNOWN_COST: (
        "Its cost is unknown, so its cost limit could not be enforced.",
        "Give the agent prices=, or use Limits.tokens.",
    ),
    "repeating": ("The model kept making the same call and getting the same result.", "Look at run.calls."),
    "truncated": ("The reply was cut off.", "Raise max_tokens, or trim the history."),
    "refused": ("The model declined.", "Reword the request, or try another model."),
    "empty": ("The model kept replying with nothing.", "Reword the request."),
    "tool_required": ("The model would not call the required tool.", "Say in the prompt why it is needed."),
    "unverified": ("Its answer did not pass the checks.", "Look at run.error and run.calls."),
    "tool_failed": ("A tool failed.", "Look at run.calls."),
    "api_error": ("The request failed.", "Once the cause is gone, resume it, or go on with after=run."),
    WORKER_ERROR: ("No process could continue it.", "Once the cause is gone, resume it, or go on with after=run."),
    SETUP_ERROR: ("It could not be set up for its caller.", "Once the cause is gone, resume it."),
    "protocol": ("The reply did not have the required form.", "Check the model and the gateway."),
    "cancelled": ("It was cancelled.", "Go on with after=run."),
    "waiting": ("A call needs approval.", "Decide on run.pending, then resume the run."),
    "running": ("It has not ended.", "Get it again later, or resume it if its process has died."),
}
_DECIDED = ("running. What it waited for has come, and it needs only to be resumed.", "Resume it.")


def _words(ended: Ended) -> tuple[str, str]:
    if ended.error and ended.error.type in (WORKER_ERROR, SETUP_ERROR, UNKNOWN_COST, CODE_CALLS):
        return _ENDINGS[ended.error.type]
    return _ENDINGS[ended.reason or ended.status]


def explain(state: State) -> str:
    """How the run stands now."""
    return _DECIDED[0] if state.phase.name == "decided" else explain_ending(state, state.ended)


def explain_ending(state: State, ended: Ended) -> str:
    """How the run stood when it reached this ending."""
    if ended.status == "waiting" and any(run.calls.questions for run in state.family):
        return "waiting. A call needs approval, an answer, or its result from outside."
    if ended.status == "waiting" and any(run.calls.handed_out for run in state.family):
        return "waiting. A call needs approval, or its result from outside."
    # An objection may quote the answer that it held back.
    cause = f" {printable(str(ended.error)).rstrip('.')}." if ended.error and ended.reason != "unverified" else ""
    return f"{ended.reason or ended.status}. {_words(ended)[0]}{cause}"


def advise(state: State) -> str:
    return _DECIDED[1] if state.phase.name == "decided" else _words(state.ended)[1]
