"""The log: one record for each round, each call and each ending, with its facts as attributes."""

import logging
import traceback
from collections.abc import Collection, Sequence
from dataclasses import replace

from toolbound._audit.masking import masked, secrets_in
from toolbound._core.entries import Adjusted, CallFinished, Entry, Replied
from toolbound._core.errors import ToolboundError
from toolbound._core.state import State
from toolbound._core.text import printable, shorten, to_json
from toolbound._core.values import Call
from toolbound._tools.executor import reference
from toolbound._tools.redaction import scrub
from toolbound.history import Change

logger = logging.getLogger("toolbound")
_ALERTS = ("permission_denied", "quota_exceeded")
_ADJUSTED = {
    "forcing": "the API rejected a forced tool_choice, so the model is instructed instead",
    "thinking": "the API rejected a thinking signature, so the thinking is dropped from the history",
    "container": "the API rejected the earlier run's container, so the run goes on without it",
    "cache": "the API rejected automatic caching, so the last block is marked instead",
}


def _log(level: int, event: str, summary: str, trace: str | None = None, **facts: object) -> None:
    if not logger.isEnabledFor(level):
        return
    facts = {key: printable(value) if isinstance(value, str) else value for key, value in facts.items()}
    pairs = " ".join(f"{key}={value}" for key, value in facts.items() if value is not None)
    text = f"{printable(summary)}: {pairs}"
    record = logger.makeRecord(logger.name, level, __file__, 0, "%s", (text,), None, extra={"event": event, **facts})
    # Not `exc_info`: a handler would format that itself, secrets and all.
    record.exc_text = trace
    logger.handle(record)


def log_round(state: State, reply: Replied) -> None:
    _log(
        logging.INFO,
        "round",
        "round",
        run_id=state.started.run_id,
        round=state.rounds,
        stop_reason=reply.stop_reason,
        attempts=reply.attempts,
        duration=round(reply.seconds, 3),
        tokens=reply.usage.total_tokens,
        request_id=reply.request_id,
    )


def log_call(state: State, call: Call, error: BaseException | None) -> None:
    """`error` is an exception that the model was not told of."""
    alert = bool(call.attempts) and call.reason in _ALERTS
    level = logging.WARNING if call.outcome in ("unknown", "denied") else logging.INFO
    level = logging.ERROR if error or alert else level
    if not logger.isEnabledFor(level):
        return
    _log(
        level,
        "call",
        "ALERT, call" if alert else "call",
        _trace(error, secrets_in(state, call)) if error else None,
        run_id=state.started.run_id,
        round=state.rounds,
        tool=call.name,
        call_id=call.id,
        outcome=call.outcome,
        reason=call.reason,
        attempts=call.attempts,
        duration=round(call.seconds, 3),
        reference=reference(state.started.run_id, call.id) if error else None,
        alert=alert or None,
        input=shorten(to_json(masked(state, replace(call, result=None)).input), 2000),
    )


def _trace(error: BaseException, secrets: Collection[str]) -> str:
    """Each line is marked, since an exception's message can hold the model's words."""
    text = scrub("".join(traceback.format_exception(error)), secrets)
    return "\n".join(f"  | {printable(line)}" for line in text.rstrip().split("\n"))


def log_repeats(state: State) -> None:
    for name, times in state.repeated.items():
        facts = {"run_id": state.started.run_id, "round": state.rounds, "tool": name, "times": times}
        _log(logging.WARNING, "repeat", "the model repeated a call and got the same result", None, **facts)


def log_undeclared(state: State, name: str, *, held_back: bool) -> None:
    summary = f'{name} is treated as a write. If it only reads, declare it with @tool(effect="read")'
    _log(logging.WARNING if held_back else logging.INFO, "undeclared", summary, run_id=state.started.run_id, tool=name)


def log_retry(state: State, cause: str) -> None:
    _log(
        logging.INFO, "retry", "retrying the request", run_id=state.started.run_id, round=state.rounds + 1, cause=cause
    )


def log_adjusted(state: State, entry: Adjusted) -> None:
    _log(logging.WARNING, "adjusted", _ADJUSTED[entry.what], run_id=state.started.run_id, round=state.rounds + 1)


def log_repair(run_id: str, changes: Sequence[Change]) -> None:
    first = "; ".join(map(str, changes[:5]))
    _log(
        logging.WARNING,
        "repair",
        "the history was repaired before sending",
        run_id=run_id,
        changes=len(changes),
        first=first,
    )


def log_validator_failure(state: State, error: Exception) -> None:
    _log(logging.ERROR, "output", "the answer could not be checked", _trace(error, ()), run_id=state.started.run_id)


def log_dispatch(summary: str, run_id: str | None, error: Exception, secrets: Collection[str] = ()) -> None:
    """Our own errors explain themselves, and any other needs its traceback."""
    trace = None if isinstance(error, ToolboundError | TimeoutError) else _trace(error, secrets)
    _log(
        logging.ERROR,
        "dispatch",
        summary,
        trace,
        run_id=run_id,
        error=scrub(f"{type(error).__name__}: {error}", secrets),
    )


def log_unrecorded(state: State, entry: Entry, error: Exception) -> None:
    """The log is then the only place that knows how a call ended."""
    call = {"call_id": entry.call_id, "outcome": entry.outcome} if isinstance(entry, CallFinished) else {}
    _log(
        logging.ERROR,
        "journal",
        "a step could not be recorded",
        None,
        run_id=state.started.run_id,
        **call,
        error=str(error),
    )


def log_ending(state: State) -> None:
    ended = state.ended
    _log(
        logging.WARNING if ended.reason not in (None, "cancelled") else logging.INFO,
        "run",
        f"run {ended.status}",
        run_id=state.started.run_id,
        status=ended.status,
        reason=ended.reason,
        rounds=state.rounds,
        tokens=state.usage.total_tokens,
        # A tool's message may repeat its sensitive input, and its call has a record of its own.
        error=str(ended.error) if ended.error and ended.reason != "tool_failed" else None,
    )
