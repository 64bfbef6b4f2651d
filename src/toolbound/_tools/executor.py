"""Runs a cleared call: attempts, timeouts, and what each way of failing means."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from toolbound._clock import Clock, Expired, backoff
from toolbound._core.errors import (
    PartialFailure,
    PermissionDenied,
    Question,
    QuotaExceeded,
    ToolError,
    TransientError,
    message_of,
)
from toolbound._core.values import Outcome
from toolbound._threads import Hung, Threads, outlasting_its_thread
from toolbound._tools.guard import Cleared
from toolbound._tools.jsonable import is_large
from toolbound._tools.results import Rendering, Whole

_FIRST_BACKOFF_SECONDS = 0.2
_REASONS = {QuotaExceeded: "quota_exceeded", PermissionDenied: "permission_denied", TransientError: "transient"}
# After these failures a write may have happened. With any other, the tool itself has said that it did not.
_UNCERTAIN = ("timeout", "deadline", "cancelled", "transient", "exception")
_NO_FIELDS = "The tool returned objects whose fields are not sent. Return a dict of those that the model may see."


class Returned(NamedTuple):
    """What came of a call, before it is made into a result.

    Attributes:
        value: What the model is to be told.
        is_output: The value comes from the tool or a person. Otherwise the words are ours, and are never cut.
        partial: The write failed, and may have taken effect all the same.
        error: An exception that only the log may hold.
        going_on: The tasks and threads that are still making a write whose outcome is unknown.
    """

    outcome: Outcome
    reason: str | None
    value: Whole
    is_output: bool = False
    attempts: int = 0
    seconds: float = 0.0
    partial: bool = False
    error: Exception | None = None
    going_on: tuple[Future[None], ...] = ()
    question: Question | None = None


# Where a write's ending goes, in case it comes after we stopped waiting. A read has none.
_Promise = Future[Returned] | None


class _Try(NamedTuple):
    """One attempt. `ends_at` is when it times out, by `time.monotonic`."""

    cleared: Cleared
    threads: Threads
    ended: _Promise
    ends_at: float


class _Attempts(Hung):
    """The ends of a write's tasks, and of the threads that they have left behind. Those count for the `tool` too."""

    def __init__(self, tool: Hung) -> None:
        self._tool = tool
        self.ends: list[Future[None]] = []

    def add(self, end: Future[None]) -> None:
        self._tool.add(end)
        self.ends.append(end)


async def execute(
    cleared: Cleared,
    clock: Clock,
    threads: Threads,
    *,
    earlier: int,
    start_again: Callable[[], Awaitable[bool]],
    settle: Callable[[Returned], None],
) -> Returned:
    """Run a call, with retries.

    `earlier` is how many times this write was started by processes that have since died. `start_again` records a retry
    of a write, and returns whether it is allowed. `settle` is called, from any thread, if a write finishes after we
    stopped waiting for it.
    """
    tool, began = cleared.tool, time.monotonic()
    rules, is_write = tool.rules, tool.facts.effect != "read"
    most = 1 if tool.facts.effect == "write" else 1 + rules.retries
    attempts, in_doubt = earlier, earlier > 0
    given_up: list[Future[Returned]] = []
    at_work = _Attempts(tool.hung)
    while True:
        attempts += 1
        ended: _Promise = Future() if is_write else None
        try:
            attempt = _attempt(
                _Try(cleared, threads, ended, time.monotonic() + min(rules.timeout, clock.left)), at_work
            )
            returned = await clock.within(attempt, rules.timeout, is_write=is_write)
        except Exception as error:
            returned = _failure(cleared, error)
            given_up += [ended] if ended and isinstance(error, Expired) else []
            in_doubt |= is_write and returned.reason in _UNCERTAIN
            may_help = returned.reason in ("timeout", "transient") and not tool.hung.is_full
            again = attempts < most and may_help and await _back_off(clock, attempts)
            if again and (not is_write or await start_again()):
                continue
            if in_doubt:
                going_on = tuple(end for end in at_work.ends if not end.done())
                returned = returned._replace(outcome="unknown", going_on=going_on)
                for ended in given_up:
                    ended.add_done_callback(partial(_settle_late, cleared, attempts == 1, settle))
        return returned._replace(attempts=attempts, seconds=time.monotonic() - began)


async def _attempt(this: _Try, at_work: _Attempts) -> Returned:
    """Call the tool once, and read its result. `this.ended` gets the outcome even if nobody is waiting any more.

    A sync tool's result is read in the tool's thread, because it may be lazy, or a cursor tied to that thread. For
    the same reason an async tool's is read on the event loop, unless it is large.
    """
    call = this.cleared.tool.bind(this.cleared.arguments, this.cleared.context)
    work = _awaited if inspect.iscoroutinefunction(call) else _called
    end: Future[None] | None = Future() if this.ended else None
    at_work.ends += filter(None, [end])
    try:
        outcome: Returned = await this.threads.call(work, call, this, hung=at_work)
        return outcome
    finally:
        if end:
            end.set_result(None)


async def _awaited(call: Callable[[], Any], this: _Try) -> Returned:
    try:
        value = await (outlasting_its_thread(call()) if this.cleared.tool.rules.reconcile else call())
        read = partial(_read, value, this)
        ending = await this.threads.run(read) if is_large(value) else read()
        return ending if isinstance(ending, Returned) else await ending
    except Exception as error:
        _note_failure(error, this.ended)
        raise


def _called(call: Callable[[], Any], this: _Try) -> object:
    """Call a sync tool. Returns its ending, or an awaitable if the rest has to be done on the event loop."""
    try:
        if inspect.isawaitable(value := call()):
            return _awaited(lambda: value, this)
        return _read(value, this)
    except Exception as error:
        _note_failure(error, this.ended)
        raise


def _read(value: Any, this: _Try) -> Returned | Awaitable[Returned]:
    ending = _success(this, value)
    return _noted(ending, this.ended) if isinstance(ending, Returned) else _noted_later(ending, this.ended)


def _noted(ending: Returned, ended: _Promise) -> Returned:
    if ended:
        ended.set_result(ending)
    return ending


async def _noted_later(ending: Awaitable[Returned], ended: _Promise) -> Returned:
    return _noted(await ending, ended)


def _note_failure(error: Exception, ended: _Promise) -> None:
    if ended and not ended.done():
        ended.set_exception(error)


def _settle_late(
    cleared: Cleared, was_only: bool, settle: Callable[[Returned], None], ended: "Future[Returned]"
) -> None:
    """Settle a write that finished late, if its outcome is now certain.

    A failure proves that nothing happened only if the tool itself says so and this was the only attempt.
    """
    error = ended.exception()
    returned = _failure(cleared, error) if isinstance(error, Exception) else ended.result()
    if returned.outcome == "ok" or (was_only and returned.reason not in _UNCERTAIN and not returned.partial):
        settle(returned)


async def _back_off(clock: Clock, attempts: int) -> bool:
    """Wait before the next attempt, and return whether to make it."""
    delay = backoff(attempts, _FIRST_BACKOFF_SECONDS)
    if delay >= clock.left:
        return False
    await clock.sleep(delay)
    return not clock.interruption


def reference(run_id: str, call_id: str) -> str:
    """The id that links the error shown to the model with its traceback in the log."""
    return f"{run_id}/{call_id}"


def _success(this: _Try, value: Any) -> Returned | Awaitable[Returned]:
    """Read a tool's return value. Returns an awaitable if the value holds iterators for the event loop."""
    if type(value) is str:
        return Returned("ok", None, value, is_output=True)
    cleared = this.cleared
    is_generator = inspect.isgenerator(value) or inspect.isasyncgen(value)
    # A generator's code runs only as it is read, and in a write that code may be the write itself.
    must_end = is_generator and cleared.tool.facts.effect != "read"

    def read(rendering: Rendering) -> Returned:
        if must_end and rendering.is_partly_read:
            raise ValueError("It gave more than can be read.")
        # A model that is told of success would make the fields up. A write has been made, whatever it returned.
        if cleared.tool.facts.effect == "read" and rendering.shows_nothing:
            raise TypeError(_NO_FIELDS)
        return Returned("ok", None, rendering.whole(), is_output=True)

    async def read_later(rendering: Rendering) -> Returned:
        try:
            await rendering.finish()
            return await this.threads.run(read, rendering) if rendering.is_large else read(rendering)
        except Exception as error:
            return _not_read(cleared, error, must_end)

    try:
        rendering = Rendering(value, cleared.tool.rules.max_result_chars, ends_at=this.ends_at, on_loop=_is_on_loop())
        return read_later(rendering) if rendering.is_waiting else read(rendering)
    except Exception as error:
        return _not_read(cleared, error, must_end)


def _is_on_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def _not_read(cleared: Cleared, error: Exception, must_end: bool) -> Returned:
    """Handle an error from reading a result, and raise if it means that the call itself failed."""
    if must_end:
        raise RuntimeError("The tool returned a generator, whose code may not have run to its end.") from error
    if cleared.tool.facts.effect == "read" and isinstance(error, (ToolError, cleared.tool.rules.retry_on)):
        raise error
    return not_shown(cleared, error)


def not_shown(cleared: Cleared, error: Exception) -> Returned:
    """For a result that cannot be shown. A write has run by now, so this must not say that it did not happen."""
    context, is_read = cleared.context, cleared.tool.facts.effect == "read"
    message = f"The tool ran, but its result cannot be shown (reference {reference(context.run_id, context.call_id)})."
    return Returned("failed" if is_read else "ok", "exception", message, error=error)


def _failure(cleared: Cleared, error: Exception) -> Returned:
    rules, context = cleared.tool.rules, cleared.context
    if isinstance(error, Expired):
        late = f"The tool did not finish within {rules.timeout:g} seconds."
        message = late if error.reason == "timeout" else f"The run stopped while the tool was running ({error.reason})."
        return Returned("failed", error.reason, message)
    if isinstance(error, ToolError):
        reason = next((code for kind, code in _REASONS.items() if isinstance(error, kind)), "tool_error")
        outcome: Outcome = "denied" if reason == "permission_denied" else "failed"
        is_partial = isinstance(error, PartialFailure) and cleared.tool.facts.effect != "read"
        message = message_of(error).strip()
        returned = Returned(outcome, reason, message or f"The tool failed ({reason}).", bool(message))
        return returned._replace(partial=is_partial, question=error if isinstance(error, Question) else None)
    if isinstance(error, rules.retry_on):
        return Returned("failed", "transient", "The tool failed with a temporary error.", error=error)
    message = f"The tool failed with an internal error (reference {reference(context.run_id, context.call_id)})."
    return Returned("failed", "exception", message, error=error)
