"""Asks a tool's `reconcile` what became of a write whose outcome is unknown."""

import copy
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from toolbound._clock import Clock, Expired
from toolbound._core import wording
from toolbound._core.decisions import RECONCILE
from toolbound._core.entries import CallFinished, Settled
from toolbound._core.errors import (
    DefinitionError,
    PartialFailure,
    PermissionDenied,
    QuotaExceeded,
    RunConflict,
    RunNotFound,
    ToolError,
    TransientError,
    message_of,
)
from toolbound._core.state import Position, State
from toolbound._core.values import Call, Outcome
from toolbound._runtime import log
from toolbound._runtime.results import from_person
from toolbound._runtime.screening import Screen
from toolbound._runtime.settings import Settings
from toolbound._threads import Threads
from toolbound._tools.context import Context, context_of
from toolbound._tools.spec import Arguments, Spec

# These say that the lookup failed, and nothing of the write.
_NO_ANSWER = (TransientError, PermissionDenied, QuotaExceeded, PartialFailure)


class Unknowns(Protocol):
    """Where the unknown writes are on record: in a journal, or in memory."""

    async def unsettled_beside(self, run: State) -> list[State]:
        """The other runs of its conversation that have any."""

    async def is_being_made(self, run: int, call_id: str) -> bool: ...

    async def settle_own(self, run: Position, run_id: str, entry: Settled) -> Settled: ...


@dataclass(frozen=True)
class Reconciler:
    """Looks up the writes of one agent's runs."""

    agent: Settings
    record: Unknowns
    threads: Threads
    clock: Clock
    deps: object

    async def look_up(self, state: State, call_id: str, tool: Spec, arguments: Arguments | None) -> Settled | None:
        """`state` is the run that made the write. `arguments` are those that its function got, if they are at hand."""
        if not tool.rules.reconcile or self.clock.interruption:
            return None
        if await self.record.is_being_made(state.position.number, call_id):
            return None
        context = context_of(state, self.deps, state.calls[call_id])
        try:
            found = await self.clock.within(self._ask(state, context, tool, arguments), tool.rules.timeout)
        except Exception as error:
            if isinstance(error, ToolError) and not isinstance(error, _NO_ANSWER):
                return await self._settled(state, context, tool, message_of(error).strip(), happened=False)
            if not isinstance(error, Expired) or error.reason == "timeout":
                log.log_hook_failure(state, f"reconcile of {tool.name}", error)
            return None
        # A lookup that finds nothing does not prove that nothing will come.
        return None if found is None else await self._settled(state, context, tool, found, happened=True)

    async def _ask(self, state: State, context: Context, tool: Spec, arguments: Arguments | None) -> object:
        assert tool.rules.reconcile
        if not arguments:
            sent, shown = state.calls.inputs[context.call_id], state.calls.shown.get(context.call_id)
            validate = partial(tool.validate_as_shown, sent, *shown) if shown else partial(tool.validate, sent)
            arguments = await self.threads.call(validate)
        found = await self.threads.call(tool.rules.reconcile, context, copy.copy(arguments.for_guards))
        if isinstance(found, Iterator | AsyncIterator):
            raise TypeError("reconcile returned a cursor or an iterator, which may be empty. Return what it holds.")
        return found or None

    async def _settled(self, state: State, context: Context, tool: Spec, said: object, *, happened: bool) -> Settled:
        call_id, screens = context.call_id, self.agent.screens
        screen = Screen(screens, self.threads, context) if screens else None
        if said != "":
            with suppress(DefinitionError):
                limit = tool.rules.max_result_chars
                result = await from_person(state, call_id, said, limit, screen, is_error=not happened)
                return Settled.by_result(result, RECONCILE)
        return Settled(call_id, happened, RECONCILE, wording.TOOK_EFFECT if happened else wording.TOOK_NO_EFFECT)

    async def result(self, state: State, entry: CallFinished, arguments: Arguments | None = None) -> CallFinished:
        """A call's result before it is recorded, with what became of the write if that can be found out."""
        tool = self.agent.toolbox.tools.get(state.calls[entry.call_id].name) if entry.outcome == "unknown" else None
        if not (tool and (found := await self.look_up(state, entry.call_id, tool, arguments))):
            return entry
        outcome: Outcome = "ok" if found.happened else "failed"
        entry = replace(entry, result=found.result, cut=found.cut, secrets=found.secrets)
        return replace(entry, outcome=outcome, reason="settled", partial=False, by=found.by)

    async def settlement(self, top: State, call: Call) -> Settled | None:
        """For a write that is on record as unknown."""
        if not (tool := self.agent.toolbox.tool_for(top, call.id)):
            return None
        inner = replace(self, agent=self.agent.with_changes(screens=self.agent.screens_for(top, call.id)))
        return await inner.look_up(top.owner_of(call.id), call.id, tool, None)

    async def settle(self, top: State) -> None:
        """Settle the writes of a run that we do not hold. Whoever comes first wins."""
        for call in top.unsettled:
            if found := await self.settlement(top, call):
                with suppress(RunConflict, RunNotFound):
                    log.log_settled(top.id, await self.record.settle_own(top.position, top.id, found))
