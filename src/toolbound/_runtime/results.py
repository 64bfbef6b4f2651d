"""Makes a call's result: from a tool, a sub-agent or a person, in time or late. Every result is made here."""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from toolbound._audit.masking import sensitive_fields
from toolbound._core import wording
from toolbound._core.blocks import is_programmatic
from toolbound._core.decisions import ITSELF
from toolbound._core.entries import CallFinished, Cut, Settled
from toolbound._core.errors import DefinitionError
from toolbound._core.loading import READERS
from toolbound._core.state import State
from toolbound._core.text import text_of, to_json
from toolbound._journal.database import blocking, off_loop
from toolbound._runtime.screening import Screen
from toolbound._tools.executor import Returned, not_shown
from toolbound._tools.guard import Cleared
from toolbound._tools.redaction import scrub
from toolbound._tools.results import Rendering, Whole, fit, for_code, is_slow_to_fit, show
from toolbound._tools.shown_secrets import secrets_in

_TOO_LARGE_FOR_CODE = "The tool ran, but its result is too large to give to code. Ask for less at a time."


class CallResult(NamedTuple):
    """`error` is an exception behind the entry that only the log may hold."""

    entry: CallFinished
    error: Exception | None = None


async def finish_call(
    state: State, call_id: str, returned: Returned, limit: int, screen: Screen | None
) -> CallFinished:
    """Screen the value, cut it to `limit` characters, and make the entry. A failure is text without credentials."""
    value = await screen.result(returned.value) if screen and returned.is_output else returned.value
    entry = CallFinished(call_id, returned.outcome, returned.reason, value, returned.attempts, returned.seconds)
    if returned.is_output:
        shown = partial(_shown, state.owner_of(call_id), entry, value, limit)
        entry = await off_loop(None, shown) if is_slow_to_fit(value, limit) else shown()
    if returned.outcome == "unknown":
        entry = replace(entry, result=wording.unknown(text_of(entry.result)))
    return replace(entry, partial=True) if returned.partial else entry


def _shown(run: State, entry: CallFinished, value: Whole, limit: int) -> CallFinished:
    calls, call_id = run.calls, entry.call_id
    # A late result always goes to the model itself.
    is_for_code = not calls.is_in_history(call_id) and is_programmatic(calls.asked[call_id])
    if entry.outcome != "ok":
        return replace(entry, result=scrub(text_of(fit(value, limit))) or "The tool failed.")
    if is_for_code and (text := for_code(value)) is not None:
        return replace(entry, result=text)
    if is_for_code:
        # Code would take a part for the whole. A write has been made all the same, so it must not look failed.
        entry = replace(entry, result=_TOO_LARGE_FOR_CODE)
        return entry if call_id in calls.writes else replace(entry, outcome="failed", reason="too_large")
    reader = next(name for name in READERS if name not in run.settings.policy.tools or name == READERS[-1])
    content, whole, is_complete = show(value, limit, call_id=call_id, reader=reader)
    if whole is None:
        return entry if content is entry.result else replace(entry, result=content)
    secrets = secrets_in(content, whole, sensitive_fields(run, calls[call_id].name))
    return replace(entry, result=content, cut=Cut(is_complete, to_json(whole)), secrets=secrets)


async def from_tool(state: State, cleared: Cleared, returned: Returned, screen: Screen | None) -> CallResult:
    call_id, limit = cleared.context.call_id, cleared.tool.rules.max_result_chars
    try:
        return CallResult(await finish_call(state, call_id, returned, limit, screen), returned.error)
    except Exception as error:
        unshown = not_shown(cleared, error)._replace(attempts=returned.attempts, seconds=returned.seconds)
        return CallResult(await finish_call(state, call_id, unshown, limit, screen), error)


def from_late_write(
    state: State, cleared: Cleared, screen: Screen | None, keep: Callable[[Settled], None], returned: Returned
) -> None:
    """Make the entry for a write that finished after we stopped waiting, and `keep` it. Call it from any thread."""

    async def settle() -> None:
        entry = (await from_tool(state, cleared, returned, screen)).entry
        keep(Settled.by_result(entry, ITSELF))

    if screen:
        # A screen needs an event loop, and the run's own may be gone by now.
        threading.Thread(target=asyncio.run, args=(settle(),), name="toolbound-late-write", daemon=True).start()
    else:
        blocking(settle())


async def from_person(
    state: State, call_id: str, value: object, limit: int, screen: Screen | None, *, is_error: bool
) -> CallFinished:
    """The result that someone gives for an external call or an unknown write."""
    try:
        whole = await off_loop(None, lambda: Rendering(value, limit).whole())
        returned = Returned("failed" if is_error else "ok", None, whole, is_output=True)
        return await finish_call(state, call_id, returned, limit, screen)
    except (ValueError, TypeError, RecursionError) as error:
        raise DefinitionError(f"This result cannot be shown to the model: {error}") from None
