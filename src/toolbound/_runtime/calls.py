"""Takes a reply's calls through the guard and the gate, and runs those that pass."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from typing import Protocol

from toolbound._core.blocks import is_programmatic
from toolbound._core.entries import CallFinished, Decided, Ended, Entry, Held, WriteStarted
from toolbound._core.events import Progress, ToolStarted
from toolbound._core.state import State
from toolbound._core.steps import reason_to_skip, unstarted
from toolbound._core.text import digest
from toolbound._core.values import Call
from toolbound._runtime.settings import Approver
from toolbound._tools.executor import execute
from toolbound._tools.guard import DOUBTS, Cleared, Guard, Refused, denied, interrupted


class Recorder(Protocol):
    def __call__(self, entry: Entry, error: BaseException | None = None) -> Awaitable[bool]: ...


@dataclass
class Calls:
    """`can_wait` says that there is a journal, in which a run can wait for a decision."""

    guard: Guard
    approver: Approver | None
    can_wait: bool
    record: Recorder
    emit: Callable[[Progress], None]
    span: Callable[[str], AbstractContextManager[None]]
    _one_question: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def _state(self) -> State:
        return self.guard.state

    async def run(self, calls: list[Call]) -> None:
        queue = iter(calls)

        async def work() -> None:
            for call in queue:
                with self.span(call.id):
                    await self._call(call)

        if len(calls) == 1:
            await work()
        else:
            workers = (work() for _ in range(min(len(calls), self._state.started.limits.parallel)))
            for error in filter(None, await asyncio.gather(*workers, return_exceptions=True)):
                raise error
        if any(self._state.calls[call.id].outcome == "pending" for call in calls):
            await self._wait()

    async def _call(self, call: Call) -> None:
        state, guard = self._state, self.guard
        earlier = state.starts[call.id]

        def start() -> Awaitable[bool]:
            return self.record(WriteStarted(call.id, cleared.fingerprints))

        try:
            self._require_running(call)
            cleared = await guard.check(call)
            if not await self._gate(call, cleared):
                return
            self._require_running(call)
            guard.require_rate(call, cleared.tool, spend=True)
            if cleared.fingerprints and not await start():
                raise interrupted(call, "cancelled")
        except Refused as refused:
            await self.record(unstarted(state, refused.entry), refused.__cause__)
            return
        self.emit(ToolStarted(call))
        from_code = is_programmatic(state.asked[call.id])
        entry, error = await execute(
            cleared, guard.clock, guard.threads, text_only=from_code, earlier=earlier, start_again=start
        )
        await self.record(self._with_schema(entry, cleared), error)

    def _with_schema(self, entry: CallFinished, cleared: Cleared) -> CallFinished:
        schema = cleared.tool._held_to
        return entry if self._state.schemas.get(cleared.tool.name) == schema else replace(entry, schema=schema)

    def _require_running(self, call: Call) -> None:
        if interruption := self.guard.clock.interruption:
            raise interrupted(call, interruption)

    async def _gate(self, call: Call, cleared: Cleared) -> bool:
        """The one gate for doubtful calls: true lets it run, false makes it wait, and `Refused` denies it."""
        state = self._state
        # A call that was once held stays so, even if the approval of another has cleared its doubt.
        doubt = cleared.doubt or call.reason
        if doubt and call.id not in state.decisions:
            if self.approver:
                await self._ask(self.approver, replace(call, reason=doubt), cleared)
            elif self.can_wait:
                await self._hold(call, doubt)
                return False
            else:
                raise denied(call, doubt, f"it needs approval because {DOUBTS[doubt]}, and there is nobody to ask")
        decision = state.decisions.get(call.id)
        if decision and decision.input != digest(state.asked[call.id]["input"]):
            raise denied(call, "not_approved", "the decision was about another input")
        if decision and not decision.approved:
            raise denied(
                call, "not_approved", f"it was not approved{f' ({decision.reason})' if decision.reason else ''}"
            )
        return True

    async def _ask(self, approver: Approver, call: Call, cleared: Cleared) -> None:
        clock = self.guard.clock
        async with self._one_question:
            self._require_running(call)
            try:
                with clock.paused():
                    answer = await clock.within(self.guard.threads.call(approver, cleared.context, call))
            except Exception as error:
                self._require_running(call)
                raise denied(call, "guard_error", "its approval could not be completed") from error
        # Only a real yes: an approver that returns what someone typed must not approve on "no".
        seen = digest(self._state.asked[call.id]["input"])
        await self.record(Decided(call.id, seen, answer is True, by="approver", doubt=call.reason))

    async def _hold(self, call: Call, doubt: str) -> None:
        if call.reason != doubt:
            await self.record(Held(call.id, doubt))

    async def _wait(self) -> None:
        """Hold the reply's other doubtful calls too, so that whoever decides sees them all at once."""
        state = self._state
        ahead: set[str] = set()
        for call in state.unanswered:
            with suppress(Refused):
                if not reason_to_skip(state, call):
                    cleared = await self.guard.check(call)
                    is_twin = cleared.tool._rules.approval is not False and ahead.intersection(cleared.fingerprints)
                    ahead.update(cleared.fingerprints)
                    if not call.reason and (doubt := "repeated_write" if is_twin else cleared.doubt):
                        await self._hold(call, doubt)
        if not self.guard.clock.interruption:
            await self.record(Ended("waiting"))
