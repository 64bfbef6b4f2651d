"""Takes a reply's calls through the guard and the gate, and runs those that pass."""

import asyncio
import math
import time
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal

from toolbound._clock import Expired
from toolbound._core import gate, wording
from toolbound._core.blocks import is_programmatic
from toolbound._core.conversation import Conversation
from toolbound._core.entries import CallFinished, HandedOut, Held, WriteStarted
from toolbound._core.events import ToolProgress, ToolStarted
from toolbound._core.gate import AskApprover, Candidate, Decider
from toolbound._core.steps import giving_up, reason_to_skip, takes_messages
from toolbound._core.values import Call
from toolbound._runtime.decisions import as_input
from toolbound._runtime.work import Work
from toolbound._tools.executor import execute
from toolbound._tools.guard import Cleared, Guard, Refused, denied, interrupted

_INBOX_POLL_SECONDS = 0.5


class CallRunner:
    def __init__(self, work: Work) -> None:
        shared = work.shared
        self._work, self._state, self._record, self._observers = work, work.state, work.record, work.observers
        self._approver, self._recorder = work.agent.approver, shared.recorder
        report = partial(_report, work, asyncio.get_running_loop())
        self._guard = Guard(
            work.agent.toolbox, work.state, shared.deps, work.clock, shared.threads, report, shared.recorder
        )
        self._decider: Decider = "approver" if self._approver else "journal" if shared.recorder.is_durable else None

    async def run(self, calls: list[Call]) -> Literal["held"] | None:
        """Run the calls. Returns "held" if one of them has to wait for a decision or an external result."""
        queue = iter(calls)

        async def work() -> None:
            for call in queue:
                with self._observers.during(call):
                    await self._call(call)

        if len(calls) == 1:
            await work()
        else:
            workers = (work() for _ in range(min(len(calls), self._state.started.limits.parallel)))
            for error in filter(None, await asyncio.gather(*workers, return_exceptions=True)):
                raise error
        # A call may also be left open by a new message or a cancellation. The run does not wait for such a call.
        if not any(map(self._state.waits_for_someone, calls)):
            return None
        await self._hold_the_rest()
        return "held"

    async def _call(self, call: Call) -> None:
        state = self._state
        earlier = state.calls.starts[call.id]
        try:
            self._require_running(call)
            if not (cleared := await self._admit(call)):
                return
        except Refused as refused:
            while state.calls[call.id].outcome == "pending":
                await self._record(giving_up(state, refused.entry), refused.__cause__)
            return
        self._observers.happened(state, ToolStarted(state.calls[call.id]))
        if cleared.tool.facts.delegates:
            entry, error = await self._work.shared.delegate(self._work, cleared), None
        else:
            entry, error = await execute(
                cleared,
                self._guard.clock,
                self._guard.threads,
                text_only=is_programmatic(state.calls.asked[call.id]),
                earlier=earlier,
                start_again=lambda: self._record(WriteStarted(call.id, cleared.candidate.fingerprints)),
                settle=self._work.shared.late_writes.arrive,
            )
        if entry:
            is_new_schema = state.settings.schemas.get(call.name) != cleared.tool.held_to
            await self._record(replace(entry, schema=cleared.tool.held_to) if is_new_schema else entry, error)

    async def _admit(self, call: Call) -> Cleared | None:
        """Take a call through the guard and the gate, and record a write's start.

        Returns None if the call stays open, and raises `Refused` if it is denied.
        """
        state, cleared = self._state, await self._guard.check(call)
        # A sub-agent that has started has already passed the gate and been charged to the rate limit.
        if call.id in state.children:
            return cleared
        while True:
            candidate = cleared.candidate
            match step := gate.at_gate(state, candidate, await self._conversation(candidate), self._decider):
                case AskApprover():
                    await self._ask(replace(state.calls[call.id], reason=step.about.doubt), cleared, step.about)
                    if state.calls.decisions[call.id].edit is not None:
                        cleared = await self._guard.check(state.calls[call.id])
                case Held():
                    if step.doubt != call.reason or call.id in state.calls.decisions:
                        await self._record(replace(step, until=self._until()))
                    return None
                case CallFinished():
                    raise Refused(step)
                case None:
                    return cleared if await self._start(call, cleared) else None

    async def _start(self, call: Call, cleared: Cleared) -> bool:
        """Charge the rate limit and record a write's start. Returns False if the call is external or may not start."""
        candidate, is_first = cleared.candidate, call.id not in self._state.calls.writes
        self._require_running(call)
        await self._guard.require_rate(call, cleared.tool, spend=True)
        is_handed_out = bool(cleared.tool.facts.external) and is_first
        prints = candidate.fingerprints
        start = HandedOut(call.id, prints, self._until()) if is_handed_out else WriteStarted(call.id, prints)
        # The start is refused after a cancellation, a new message, or a write on another branch that raises a doubt.
        may_start = not self._guard.clock.interruption
        if may_start and (not (prints or is_handed_out) or await self._record(start, candidate=candidate)):
            return not is_handed_out
        if is_first and (charge := self._guard.charge_for(call, cleared.tool)):
            await self._recorder.give_back(charge)
        return False

    def _until(self) -> float | None:
        wait = self._state.started.limits.wait
        return wait and time.time() + wait

    async def _conversation(self, candidate: Candidate) -> Conversation:
        return await self._recorder.conversation(candidate) if candidate.identity else Conversation()

    def _require_running(self, call: Call) -> None:
        if interruption := self._guard.clock.interruption:
            raise interrupted(call, interruption)

    async def _ask(self, call: Call, cleared: Cleared, about: Held) -> None:
        assert self._approver
        clock = self._guard.clock
        async with self._work.shared.one_question:
            self._require_running(call)
            try:
                with clock.paused():
                    asking = self._unless_joined(call, self._guard.threads.call(self._approver, cleared.context, call))
                    answer = await clock.within(asking, self._state.started.limits.wait or math.inf)
                edit = as_input(answer) if _is_edit(answer, call, cleared) else None
            except Refused:
                raise
            except Exception as error:
                self._require_running(call)
                if isinstance(error, Expired):
                    raise Refused(CallFinished(call.id, "denied", "expired", wording.EXPIRED)) from None
                raise denied(call, "guard_error", "its approval could not be completed") from error
        await self._record(gate.approvers_decision(self._state, about, answer, edit))

    async def _unless_joined(self, call: Call, asking: Awaitable[object]) -> object:
        """Wait for the approver's answer, but stop waiting if the user sends a new message."""
        task, top = asyncio.ensure_future(asking), self._state.top
        try:
            while not (await asyncio.wait([task], timeout=_INBOX_POLL_SECONDS))[0]:
                has_message = top.has_unread_message or any(each.message for each in await self._recorder.letters())
                if has_message and takes_messages(top) and call.id not in self._state.calls.writes:
                    raise interrupted(call, "superseded")
            return task.result()
        finally:
            task.cancel()

    async def _hold_the_rest(self) -> None:
        ahead: list[Candidate] = []
        for call in self._state.calls.unanswered:
            with suppress(Refused):
                has_begun = call.id in self._state.calls.handed_out or call.id in self._state.children
                if not has_begun and not reason_to_skip(self._state, call):
                    candidate = (await self._guard.check(call)).candidate
                    match step := gate.hold_ahead(self._state, candidate, await self._conversation(candidate), ahead):
                        case Held():
                            await self._record(replace(step, until=self._until()))
                        case CallFinished():
                            await self._record(step)
                            continue
                    ahead.append(candidate)


def _report(work: Work, event_loop: asyncio.AbstractEventLoop, call: Call, text: str) -> None:
    """Pass on a tool's progress, from any thread.

    It is not a method, because that would make a reference cycle, and a finished run would stay until a collection.
    """

    def tell() -> None:
        if work.state.calls[call.id].outcome == "pending":
            work.observers.happened(work.state, ToolProgress(call, text))

    # A tool that timed out may still report progress after the event loop has closed.
    with suppress(RuntimeError):
        event_loop.call_soon_threadsafe(tell)


def _is_edit(answer: object, call: Call, cleared: Cleared) -> bool:
    """Whether the approver returned an edited input.

    Every key must be known. Otherwise `{"approved": False}` would pass as the input of a tool with an open schema.
    """
    known = {*call.input, *(cleared.tool.held_to.schema.get("properties") or ())}
    return isinstance(answer, Mapping) and bool(answer) and known.issuperset(answer)
