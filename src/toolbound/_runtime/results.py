"""Makes a call's result: from a tool, a sub-agent or a person, in time or late. Every result is made here."""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from toolbound._core import wording
from toolbound._core.blocks import is_programmatic
from toolbound._core.decisions import ITSELF
from toolbound._core.entries import CallFinished, Settled
from toolbound._core.errors import DefinitionError
from toolbound._core.state import State
from toolbound._core.text import text_of
from toolbound._core.values import Content
from toolbound._journal.database import blocking, off_loop
from toolbound._runtime.screening import Screen
from toolbound._tools.executor import Returned, not_shown
from toolbound._tools.guard import Cleared
from toolbound._tools.redaction import scrub
from toolbound._tools.results import Rendering, fit, is_slow_to_fit


class CallResult(NamedTuple):
    """`error` is an exception behind the entry that only the log may hold."""

    entry: CallFinished
    error: Exception | None = None


async def finish_call(
    state: State, call_id: str, returned: Returned, limit: int, screen: Screen | None
) -> CallFinished:
    """Screen the value, cut it to `limit` characters, and make the entry. A failure is text without credentials."""
    calls, value = state.calls_with(call_id), returned.value
    if returned.is_output:
        value = await screen.result(value) if screen else value
        # A late result always goes to the model itself.
        is_for_code = not calls.is_in_history(call_id) and is_programmatic(calls.asked[call_id])
        cut = partial(fit, value, limit, text_only=is_for_code)
        value = await off_loop(None, cut) if is_slow_to_fit(value, limit) else cut()
        if returned.outcome != "ok":
            value = scrub(text_of(value)) or "The tool failed."
    if returned.outcome == "unknown":
        value = wording.unknown(text_of(value))
    return CallFinished(
        call_id, returned.outcome, returned.reason, value, returned.attempts, returned.seconds, partial=returned.partial
    )


async def from_tool(state: State, cleared: Cleared, returned: Returned, screen: Screen | None) -> CallResult:
    call_id, limit = cleared.context.call_id, cleared.tool.rules.max_result_chars
    try:
        return CallResult(await finish_call(state, call_id, returned, limit, screen), returned.error)
    except Exception as error:
        unshown = replace(not_shown(cleared, error), attempts=returned.attempts, seconds=returned.seconds)
        return CallResult(await finish_call(state, call_id, unshown, limit, screen), error)


def from_late_write(
    state: State, cleared: Cleared, screen: Screen | None, keep: Callable[[Settled], None], returned: Returned
) -> None:
    """Make the entry for a write that finished after we stopped waiting, and `keep` it. Call it from any thread."""

    async def settle() -> None:
        entry = (await from_tool(state, cleared, returned, screen)).entry
        keep(Settled(entry.call_id, entry.outcome == "ok", ITSELF, entry.result))

    if screen:
        # A screen needs an event loop, and the run's own may be gone by now.
        threading.Thread(target=asyncio.run, args=(settle(),), name="toolbound-late-write", daemon=True).start()
    else:
        blocking(settle())


async def from_person(
    state: State, call_id: str, value: object, limit: int, screen: Screen | None, *, is_error: bool
) -> Content:
    """The result that someone gives for an external call or an unknown write."""
    try:
        whole = await off_loop(None, lambda: Rendering(value, limit).whole())
        returned = Returned("failed" if is_error else "ok", None, whole, is_output=True)
        return (await finish_call(state, call_id, returned, limit, screen)).result
    except (ValueError, TypeError, RecursionError) as error:
        raise DefinitionError(f"This result cannot be shown to the model: {error}") from None
