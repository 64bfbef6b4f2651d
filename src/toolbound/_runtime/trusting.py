"""Asks a tool's `trust` whether a write may run despite untrusted content."""

import json

from toolbound._clock import Expired
from toolbound._core.loading import READERS
from toolbound._core.state import State
from toolbound._core.values import Json
from toolbound._runtime import log
from toolbound._runtime.execution import Execution
from toolbound._runtime.wholes import find_whole
from toolbound._tools.guard import Cleared, Guard, interrupted
from toolbound._tools.sources import SOURCES, sources_of

_MOST_WHOLES = 5


async def with_trust(execution: Execution, guard: Guard, cleared: Cleared) -> Cleared:
    """The call with the verdict. If there is none, the call is not trusted, and a person decides."""
    rule, sources = cleared.tool.rules.trust, tuple[Json, ...]()
    try:
        if cleared.tool.sourced:
            is_trusted = _all_count(sources := await _sources(execution, cleared))
        else:
            is_trusted = not callable(rule) or await guard.ask(rule, cleared.tool, cleared.context, cleared.arguments)
        return cleared._replace(candidate=cleared.candidate._replace(is_trusted=bool(is_trusted), sources=sources))
    except Exception as error:
        if isinstance(error, Expired) and error.reason != "timeout":
            raise interrupted(execution.state.calls[cleared.context.call_id], error.reason) from None
        log.log_hook_failure(execution.state, f"trust of {cleared.tool.name}", error)
        return cleared


async def _sources(execution: Execution, cleared: Cleared) -> tuple[Json, ...]:
    tool, top, journal, threads = cleared.tool, execution.state.top, execution.agent.journal, execution.threads

    async def within(run: State, wholes: dict[str, object]) -> tuple[Json, ...]:
        search = threads.run(sources_of, run, tool.sourced, cleared.arguments, tool.held_to.schema, wholes)
        return await execution.clock.within(search)

    if _all_count(found := await within(top, {})):
        return found
    # The runs before a compaction, and the cut results that the model went on to read, are loaded only if needed.
    whole = await journal.completed(top) if journal else top
    calls = (call for run in whole.ancestry() for _, call in run.every_call())
    read = dict.fromkeys(str(call.input.get("call_id")) for call in calls if call.name in READERS and call.attempts)
    cuts = {call_id: await find_whole(whole, call_id, journal) for call_id in list(read)[-_MOST_WHOLES:]}
    wholes = {call_id: await threads.run(json.loads, cut.whole) for call_id, cut in cuts.items() if cut}
    return found if whole is top and not wholes else await within(whole, wholes)


def _all_count(sources: tuple[Json, ...]) -> bool:
    return all(each["origin"] in SOURCES for each in sources)
