"""The log: one record for each round, each call and each ending, with its facts as attributes."""

import logging
import traceback
from collections.abc import Callable, Collection, Sequence

from toolbound._audit.changes import ADJUSTMENTS, REWRITES, UNDONE
from toolbound._audit.masking import Masker
from toolbound._core import money
from toolbound._core.decisions import RECONCILE
from toolbound._core.entries import Adjusted, CallFinished, Ended, Entry, FellBack, Replied, Rewritten, Settled, Undone
from toolbound._core.errors import ToolboundError, message_of
from toolbound._core.events import Progress, Retrying
from toolbound._core.state import State
from toolbound._core.text import printable, shorten, to_json
from toolbound._core.values import Call, Json
from toolbound._runtime.observers import Observer
from toolbound._tools.executor import reference
from toolbound._tools.redaction import scrub
from toolbound._tools.toolbox import Toolbox
from toolbound.history import Change

logger = logging.getLogger("toolbound")
_ALERTS = ("permission_denied", "quota_exceeded")


class Log(Observer):
    """Logs the runs of one agent. They share it, so that a hint about a tool is logged only once."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._hinted: set[tuple[str, bool]] = set()

    def recorded(self, state: State, entry: Entry, error: BaseException | None) -> None:
        match entry:
            case Replied():
                _log_round(state, entry)
                _log_objection(state, entry)
            case CallFinished():
                _log_call(state, state.calls[entry.call_id], error)
                _log_repeats(state)
                self._hint_if_undeclared(state, state.calls[entry.call_id])
            case Adjusted():
                _log_adjusted(state, entry)
            case FellBack():
                facts = {"round": state.replies.rounds + 1, "model": entry.model, "cause": _masked(state, entry.cause)}
                _log(logging.WARNING, "fallback", "the run goes on with another model", None, run_id=state.id, **facts)
            case Rewritten():
                _log_rewritten(state, entry)
            case Settled():
                log_settled(state.id, entry)
            case Undone():
                _log(logging.INFO, "rewritten", UNDONE, run_id=state.id, round=state.replies.rounds + 1)
            case Ended():
                _log_ending(state)

    def unrecorded(self, state: State, entry: Entry, error: Exception) -> None:
        _log_unrecorded(state, entry, error)

    def happened(self, state: State, event: Progress) -> None:
        if isinstance(event, Retrying):
            _log_retry(state, event.cause)

    def _hint_if_undeclared(self, state: State, call: Call) -> None:
        tool = self._toolbox.tools.get(call.name)
        # A tool that asks for approval is a write on purpose.
        if tool and tool.rules.effect is None and tool.rules.approval is None:
            held_back = call.outcome in ("denied", "unknown") or call.id in state.calls.decisions
            if (call.name, held_back) not in self._hinted:
                self._hinted.add((call.name, held_back))
                _log_undeclared(state, call.name, held_back=held_back)


def _log(level: int, event: str, summary: str, trace: str | None = None, **facts: object) -> None:
    if not logger.isEnabledFor(level):
        return
    facts = {key: printable(value) if isinstance(value, str) else value for key, value in facts.items()}
    pairs = " ".join(f"{key}={value}" for key, value in facts.items() if value is not None)
    text = f"{printable(summary)}: {pairs}"
    record = logger.makeRecord(logger.name, level, __file__, 0, "%s", (text,), None)
    # We avoid `extra=`, which raises if the application's record factory has already set a name such as `tenant`.
    vars(record).update(facts, event=event)
    # We avoid `exc_info`, because a handler would format the traceback without scrubbing secrets.
    record.exc_text = trace
    logger.handle(record)


def _whose(state: State) -> Json:
    """The facts that only some runs have: a tenant, and for a sub-agent the call that it works for."""
    facts = {"tenant": state.settings.caller and state.settings.caller.tenant, "inside": state.call_id}
    return {name: value for name, value in facts.items() if value}


def _log_round(state: State, reply: Replied) -> None:
    if not logger.isEnabledFor(logging.INFO):
        return
    _log(
        logging.INFO,
        "round",
        "round",
        run_id=state.id,
        **_whose(state),
        round=state.replies.rounds,
        model=state.settings.policy.model,
        stop_reason=reply.stop_reason,
        attempts=reply.attempts,
        duration=round(reply.seconds, 3),
        tokens=reply.usage.total_tokens,
        cost=money.for_metrics(reply.cost),
        request_id=reply.request_id,
    )


def _log_objection(state: State, reply: Replied) -> None:
    if objection := reply.objection:
        facts = {"checks": ",".join(objection.checks), "cause": _masked(state, objection.reason)}
        _log(logging.WARNING, "sent_back", "an answer did not pass", None, run_id=state.id, **_whose(state), **facts)


def _log_call(state: State, call: Call, error: BaseException | None) -> None:
    """Log a finished call. `error` is an exception that the model was not told of."""
    alert = bool(call.attempts) and call.reason in _ALERTS
    level = logging.WARNING if call.outcome in ("unknown", "denied") else logging.INFO
    level = logging.ERROR if error or alert else level
    if not logger.isEnabledFor(level):
        return
    masker = Masker(state)
    _log(
        level,
        "call",
        "ALERT, call" if alert else "call",
        _trace(error, masker.text) if error else None,
        run_id=state.id,
        **_whose(state),
        round=state.replies.rounds,
        tool=call.name,
        call_id=call.id,
        outcome=call.outcome,
        reason=call.reason,
        attempts=call.attempts,
        duration=round(call.seconds, 3),
        reference=reference(state.id, call.id) if error else None,
        alert=alert or None,
        input=shorten(to_json(masker.input(state, call, call.input)), 2000),
    )


def _masked(state: State, text: str) -> str:
    shown: str = Masker(state).text(text)
    return shown


def _trace(error: BaseException, mask: Callable[[str], str]) -> str:
    return _prefixed(mask("".join(traceback.format_exception(error))))


def _prefixed(text: str) -> str:
    """Each line of a traceback is prefixed, so that the model's text in it cannot pass for a log record."""
    return "\n".join(f"  | {printable(line)}" for line in text.rstrip().split("\n"))


def _log_repeats(state: State) -> None:
    for name, times in state.repeats.times.items():
        facts = {"run_id": state.id, "round": state.replies.rounds, "tool": name, "times": times}
        _log(logging.WARNING, "repeat", "the model repeated a call and got the same result", None, **facts)


def _log_undeclared(state: State, name: str, *, held_back: bool) -> None:
    summary = f'{name} is treated as a write. If it only reads, declare it with @tool(effect="read")'
    _log(logging.WARNING if held_back else logging.INFO, "undeclared", summary, run_id=state.id, tool=name)


def _log_retry(state: State, cause: str) -> None:
    if logger.isEnabledFor(logging.INFO):
        facts = {"run_id": state.id, "round": state.replies.rounds + 1, "cause": _masked(state, cause)}
        _log(logging.INFO, "retry", "retrying the request", None, **facts)


def _log_adjusted(state: State, entry: Adjusted) -> None:
    _log(logging.WARNING, "adjusted", ADJUSTMENTS[entry.what], run_id=state.id, round=state.replies.rounds + 1)


def log_refused_markers(state: State, fields: Collection[str]) -> None:
    summary = f"the API rejected a cache marker in {' or '.join(sorted(fields))}, so conversations share less cache"
    _log(logging.WARNING, "adjusted", summary, run_id=state.id, round=state.replies.rounds + 1)


def log_lost_cache(state: State, changed: str, tokens: int, *, is_expected: bool) -> None:
    facts = {"round": state.replies.rounds + 1, "tokens": tokens, "changed": changed}
    level = logging.INFO if is_expected else logging.WARNING
    _log(level, "cache_lost", "the conversation lost its cache", None, run_id=state.id, **_whose(state), **facts)


def _log_rewritten(state: State, entry: Rewritten) -> None:
    cost = money.for_metrics(entry.cost)
    sizes = {"before": entry.before, "after": entry.after, "tokens": entry.usage.total_tokens, "cost": cost}
    _log(
        logging.INFO if entry.how in ("summarized", "spent") else logging.WARNING,
        "compacted" if entry.is_compaction else "rewritten",
        REWRITES[entry.how],
        None,
        run_id=state.id,
        round=state.replies.rounds + 1,
        **(sizes if entry.is_compaction else {}),
    )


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


def log_long_timeouts(toolbox: Toolbox, seconds: float) -> None:
    if names := [
        name
        for name, tool in toolbox.tools.items()
        if tool.rules.timeout > seconds and not (tool.rules.external or tool.facts.delegates)
    ]:
        summary = (
            "a tool's timeout is above Limits.seconds, so the run's deadline may cut it off first. "
            "Lower the timeout, raise the limit, or for a long job use @tool(external=True)"
        )
        _log(logging.WARNING, "timeout", summary, tools=shorten(", ".join(names), 500), seconds=seconds)


def log_settled(run_id: str, entry: Settled) -> None:
    level, summary = logging.WARNING, "a write that was given up has finished, and is settled"
    if entry.by == RECONCILE:
        summary = "reconcile has settled a write whose outcome was unknown"
    elif entry.corrects:
        level, summary = logging.ERROR, "a write has finished after it was settled the other way, and is corrected"
    _log(level, "settled", summary, run_id=run_id, call_id=entry.call_id, happened=entry.happened)


def log_overruled(state: State, call: Call) -> None:
    summary = "someone else decided on a call first, so the approver's answer does not count"
    _log(logging.WARNING, "overruled", summary, run_id=state.id, tool=call.name, call_id=call.id)


def log_unsettled(run_id: str, entry: Settled, error: Exception) -> None:
    summary = "a write that was given up has finished, and that could not be recorded"
    facts = {"run_id": run_id, "call_id": entry.call_id, "happened": entry.happened, "error": str(error)}
    _log(logging.ERROR, "journal", summary, None, **facts)


def log_observer_failure(state: State, event: object, error: BaseException) -> None:
    trace = _trace(error, Masker(state).text)
    _log(logging.ERROR, "on_event", "on_event raised", trace, run_id=state.id, at=type(event).__name__)


def log_setup_failure(state: State, summary: str, error: BaseException) -> None:
    _log(logging.ERROR, "setup", summary, _trace(error, Masker(state).text), run_id=state.id)


def log_hook_failure(state: State, hook: str, error: BaseException) -> None:
    _log(logging.ERROR, "hook", f"{hook} failed", _trace(error, Masker(state).text), run_id=state.id)


def log_screen_failure(run_id: str, error: BaseException) -> None:
    """The error's message is left out, since it may quote the very text that was to be screened."""
    trace = _prefixed(scrub("".join(traceback.format_tb(error.__traceback__))))
    _log(logging.ERROR, "hook", "screen failed", trace, run_id=run_id, error=type(error).__name__)


def log_cleanup_failure(error: BaseException) -> None:
    _log(logging.ERROR, "thread_cleanup", "thread_cleanup raised", _trace(error, scrub), error=type(error).__name__)


def log_validator_failure(state: State, error: Exception) -> None:
    _log(logging.ERROR, "output", "the answer could not be checked", _trace(error, Masker(state).text), run_id=state.id)


def log_dispatch(summary: str, run_id: str | None, error: Exception, secrets: Collection[str] = ()) -> None:
    """Log a failure of a worker or dispatcher. Only unexpected errors get a traceback."""
    trace = (
        None if isinstance(error, ToolboundError | TimeoutError) else _trace(error, lambda text: scrub(text, secrets))
    )
    _log(
        logging.ERROR,
        "dispatch",
        summary,
        trace,
        run_id=run_id,
        error=scrub(f"{type(error).__name__}: {message_of(error)}", secrets),
    )


def _log_unrecorded(state: State, entry: Entry, error: Exception) -> None:
    """Log an entry that could not be stored. The log is then the only record of a call's outcome."""
    call = {"call_id": entry.call_id, "outcome": entry.outcome} if isinstance(entry, CallFinished) else {}
    _log(
        logging.ERROR,
        "journal",
        "a step could not be recorded",
        None,
        run_id=state.id,
        **call,
        error=_masked(state, str(error)),
    )


def _log_ending(state: State) -> None:
    ended = state.ended
    level = logging.WARNING if ended.reason not in (None, "cancelled") else logging.INFO
    if not logger.isEnabledFor(level):
        return
    _log(
        level,
        "sub_agent" if state.is_sub_agent else "run",
        f"{'sub-agent' if state.is_sub_agent else 'run'} {ended.status}",
        run_id=state.id,
        **_whose(state),
        status=ended.status,
        reason=ended.reason,
        rounds=state.replies.rounds,
        tokens=state.usage.total_tokens,
        cost=money.for_metrics(state.cost),
        # A tool's message is a result, which the log never has. Its call has a record of its own.
        error=_masked(state, str(ended.error)) if ended.error and ended.reason != "tool_failed" else None,
    )
