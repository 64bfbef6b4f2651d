"""Asks a tool's `trust` whether a write may run despite untrusted content."""

from dataclasses import replace

from toolbound._clock import Expired
from toolbound._core.state import State
from toolbound._core.values import Json
from toolbound._runtime import log
from toolbound._runtime.execution import Execution
from toolbound._tools.guard import Cleared, Guard, interrupted
from toolbound._tools.sources import SOURCES, sources_of


async def with_trust(execution: Execution, guard: Guard, cleared: Cleared) -> Cleared:
    """The call with the verdict. If there is none, the call is not trusted, and a person decides."""
    rule, sources = cleared.tool.rules.trust, tuple[Json, ...]()
    try:
        if cleared.tool.sourced:
            is_trusted = _all_count(sources := await _sources(execution, cleared))
        else:
            is_trusted = not callable(rule) or await guard.ask(rule, cleared.tool, cleared.context, cleared.arguments)
        return replace(cleared, candidate=replace(cleared.candidate, is_trusted=bool(is_trusted), sources=sources))
    except Exception as error:
        if isinstance(error, Expired) and error.reason != "timeout":
            raise interrupted(execution.state.calls[cleared.context.call_id], error.reason) from None
        log.log_hook_failure(execution.state, f"trust of {cleared.tool.name}", error)
        return cleared


async def _sources(execution: Execution, cleared: Cleared) -> tuple[Json, ...]:
    tool, top, journal = cleared.tool, execution.state.top, execution.agent.journal

    async def within(run: State) -> tuple[Json, ...]:
        search = execution.threads.run(sources_of, run, tool.sourced, cleared.arguments, tool.held_to.schema)
        return await execution.clock.within(search)

    # The runs before a compaction are read only if they are needed.
    if _all_count(found := await within(top)) or not journal or (whole := await journal.completed(top)) is top:
        return found
    return await within(whole)


def _all_count(sources: tuple[Json, ...]) -> bool:
    return all(each["origin"] in SOURCES for each in sources)
