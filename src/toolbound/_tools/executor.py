"""Runs a cleared call: attempts, timeouts, and what each way of failing means."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from toolbound._clock import Clock, Expired, backoff
from toolbound._core import wording
from toolbound._core.entries import CallFinished, Settled
from toolbound._core.errors import (
    PartialFailure,
    PermissionDenied,
    QuotaExceeded,
    ToolError,
    TransientError,
    message_of,
)
from toolbound._core.text import whole_characters
from toolbound._core.values import Outcome
from toolbound._threads import Threads
from toolbound._tools.guard import Cleared
from toolbound._tools.redaction import scrub
from toolbound._tools.results import Rendering, cut_text

_FIRST_BACKOFF_SECONDS = 0.2
# After these failures a write may have happened. With any other, the tool itself has said that it did not.
_UNCERTAIN = ("timeout", "deadline", "cancelled", "transient", "exception")
# A result, and the exception behind it that only the log may hold.
_Ending = tuple[CallFinished, Exception | None]
# Where a write's ending goes, in case it comes after we stopped waiting. A read has none.
_Promise = Future[_Ending] | None


async def execute(
    cleared: Cleared,
    clock: Clock,
    threads: Threads,
    *,
    text_only: bool,
    earlier: int,
    start_again: Callable[[], Awaitable[bool]],
    settle: Callable[[Settled], None],
) -> _Ending:
    """Run a call, with retries. Returns its result, and any exception that is for the log but not for the model.

    `earlier` is how many times this write was started by processes that have since died. `start_again` records a retry
    of a write, and returns whether it is allowed. `settle` is called, from any thread, if a write finishes after we
    stopped waiting for it.
    """
    tool, began = cleared.tool, time.monotonic()
    rules, is_write = tool.rules, tool.facts.effect != "read"
    most = 1 if tool.facts.effect == "write" else 1 + rules.retries
    attempts, in_doubt = earlier, earlier > 0
    given_up: list[Future[_Ending]] = []
    while True:
        attempts += 1
        ended: _Promise = Future() if is_write else None
        try:
            attempt = _attempt(cleared, threads, text_only, ended)
            entry, hidden = await clock.within(attempt, rules.timeout, is_write=is_write)
        except Exception as error:
            entry = _failure(cleared, error)
            given_up += [ended] if ended and isinstance(error, Expired) else []
            in_doubt |= is_write and entry.reason in _UNCERTAIN
            may_help = entry.reason in ("timeout", "transient") and not tool.hung.is_full
            again = attempts < most and may_help and await _back_off(clock, attempts)
            if again and (not is_write or await start_again()):
                continue
            if in_doubt:
                entry = replace(entry, outcome="unknown", result=wording.unknown(str(entry.result)))
                for ended in given_up:
                    ended.add_done_callback(partial(_settle_late, cleared, attempts == 1, settle))
            hidden = None if isinstance(error, ToolError | Expired) else error
        return replace(entry, attempts=attempts, seconds=time.monotonic() - began), hidden


async def _attempt(cleared: Cleared, threads: Threads, text_only: bool, ended: _Promise) -> _Ending:
    """Call the tool once, and render its result. `ended` gets the outcome even if nobody is waiting any more.

    A sync tool's result is rendered in the tool's thread, because it may be lazy, or a cursor tied to that thread.
    """
    call = cleared.tool.bind(cleared.arguments, cleared.context)
    work = _awaited if inspect.iscoroutinefunction(call) else _called
    outcome: _Ending = await threads.call(work, call, cleared, text_only, ended, hung=cleared.tool.hung)
    return outcome


async def _awaited(call: Callable[[], Any], cleared: Cleared, text_only: bool, ended: _Promise) -> _Ending:
    with _failure_to(ended):
        ending = _success(cleared, await call(), text_only)
        return _noted(ending, ended) if isinstance(ending, tuple) else await _noted_later(ending, ended)


def _called(call: Callable[[], Any], cleared: Cleared, text_only: bool, ended: _Promise) -> object:
    """Call a sync tool. Returns its ending, or an awaitable if the rest has to be done on the event loop."""
    with _failure_to(ended):
        if inspect.isawaitable(value := call()):
            return _awaited(lambda: value, cleared, text_only, ended)
        ending = _success(cleared, value, text_only)
        return _noted(ending, ended) if isinstance(ending, tuple) else _noted_later(ending, ended)


def _noted(ending: _Ending, ended: _Promise) -> _Ending:
    if ended:
        ended.set_result(ending)
    return ending


async def _noted_later(ending: Awaitable[_Ending], ended: _Promise) -> _Ending:
    return _noted(await ending, ended)


@contextmanager
def _failure_to(ended: _Promise) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if ended and not ended.done():
            ended.set_exception(error)
        raise


def _settle_late(cleared: Cleared, was_only: bool, settle: Callable[[Settled], None], ended: "Future[_Ending]") -> None:
    """Settle a write that finished late, if its outcome is now certain.

    A failure proves that nothing happened only if the tool itself says so and this was the only attempt.
    """
    error = ended.exception()
    entry = _failure(cleared, error) if isinstance(error, Exception) else ended.result()[0]
    if entry.outcome == "ok" or (was_only and entry.reason not in _UNCERTAIN and not entry.partial):
        settle(Settled(entry.call_id, entry.outcome == "ok", "the tool itself", entry.result))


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


def _success(cleared: Cleared, value: Any, text_only: bool) -> _Ending | Awaitable[_Ending]:
    """Render a tool's return value. Returns an awaitable if the value holds images or async iterators."""
    is_generator = inspect.isgenerator(value) or inspect.isasyncgen(value)
    # A generator's code runs only as it is read, and in a write that code may be the write itself.
    must_end = is_generator and cleared.tool.facts.effect != "read"

    def shown(rendering: Rendering) -> _Ending:
        if must_end and rendering.is_partly_read:
            raise ValueError("It gave more than max_result_chars.")
        return CallFinished(cleared.context.call_id, "ok", None, rendering.content(text_only=text_only)), None

    async def shown_later(rendering: Rendering) -> _Ending:
        try:
            await rendering.finish()
            # A large image is scaled down, which would hold up the event loop.
            return await asyncio.to_thread(shown, rendering) if rendering.has_images else shown(rendering)
        except Exception as error:
            return _not_shown(cleared, error, must_end)

    try:
        rendering = Rendering(value, cleared.tool.rules.max_result_chars)
        return shown_later(rendering) if rendering.is_waiting or rendering.has_images else shown(rendering)
    except Exception as error:
        return _not_shown(cleared, error, must_end)


def _not_shown(cleared: Cleared, error: Exception, must_end: bool) -> _Ending:
    """Handle an error from rendering a result, and raise if it means that the call itself failed.

    A write has already run by now, so no error here may report that it did not happen.
    """
    context, is_read = cleared.context, cleared.tool.facts.effect == "read"
    if must_end:
        raise RuntimeError("The tool returned a generator, whose code may not have run to its end.") from error
    if is_read and isinstance(error, (ToolError, cleared.tool.rules.retry_on)):
        raise error
    message = f"The tool ran, but its result cannot be shown (reference {reference(context.run_id, context.call_id)})."
    return CallFinished(context.call_id, "failed" if is_read else "ok", "exception", message), error


def _failure(cleared: Cleared, error: Exception) -> CallFinished:
    rules, context = cleared.tool.rules, cleared.context
    if isinstance(error, Expired):
        late = f"The tool did not finish within {rules.timeout:g} seconds."
        message = late if error.reason == "timeout" else f"The run stopped while the tool was running ({error.reason})."
        return CallFinished(context.call_id, "failed", error.reason, message)
    if isinstance(error, ToolError):
        reason = "tool_error"
        for kind, code in (
            (TransientError, "transient"),
            (PermissionDenied, "permission_denied"),
            (QuotaExceeded, "quota_exceeded"),
        ):
            reason = code if isinstance(error, kind) else reason
        message = scrub(whole_characters(cut_text(message_of(error), rules.max_result_chars))).strip()
        outcome: Outcome = "denied" if reason == "permission_denied" else "failed"
        partial = isinstance(error, PartialFailure) and cleared.tool.facts.effect != "read"
        return CallFinished(
            context.call_id, outcome, reason, message or f"The tool failed ({reason}).", partial=partial
        )
    if isinstance(error, rules.retry_on):
        return CallFinished(context.call_id, "failed", "transient", "The tool failed with a temporary error.")
    message = f"The tool failed with an internal error (reference {reference(context.run_id, context.call_id)})."
    return CallFinished(context.call_id, "failed", "exception", message)
