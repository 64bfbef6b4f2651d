"""Takes a reply's calls through the guard and the gate, and runs those that pass."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal, TypeVar

from toolbound._clock import Expired
from toolbound._core import gate, wording
from toolbound._core.calls import waiting_for
from toolbound._core.decisions import ITSELF
from toolbound._core.entries import CallFinished, Entry, HandedOut, Held, Settled, Why, WriteStarted
from toolbound._core.errors import PermissionDenied, RunConflict
from toolbound._core.events import ToolProgress, ToolStarted
from toolbound._core.gate import AskApprover, Candidate, Decider
from toolbound._core.ledger import Ledger
from toolbound._core.state import State
from toolbound._core.steps import giving_up, reason_to_skip, skipping, takes_messages
from toolbound._core.text import copied
from toolbound._core.values import Call
from toolbound._runtime import log
from toolbound._runtime.decisions import as_input
from toolbound._runtime.execution import Execution, Unprepared
from toolbound._runtime.trusting import with_trust
from toolbound._tools.context import note_prepared, note_untrusted
from toolbound._tools.guard import Cleared, Guard, Refused, denied, interrupted, not_authorized

T = TypeVar("T")
_INBOX_POLL_SECONDS = 0.5
_MOST_CRASHES = 5


class CallRunner:
    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._state, self._record, self._observers = execution.state, execution.record, execution.observers
        self._approver, self._recorder = execution.agent.approver, execution.recorder
        report = partial(_report, execution, asyncio.get_running_loop())
        self._guard = Guard(
            execution.agent.toolbox,
            self._state,
            execution.deps,
            execution.clock,
            execution.threads,
            report,
            self._recorder,
        )
        self._has_reconciled = False
        self._decider: Decider = "approver" if self._approver else "journal" if self._recorder.is_durable else None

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
        if calls and not any(map(self._state.waits_for_someone, calls)):
            return None
        await self._hold_the_rest()
        return "held"

    async def give_up(self, entry: Entry, error: BaseException | None = None) -> bool:
        """Record a step of `giving_up`. Returns False if someone has decided on its call meanwhile."""
        state = self._state
        if isinstance(entry, CallFinished) and entry.reason == "earlier_failed":
            # If a write that is skipped behind a failed one is invalid too, say that. It saves the model a round.
            entry = await self._guard.fault_in(state.calls[entry.call_id]) or entry
        # The lookup itself may be what kills the process.
        elif isinstance(entry, CallFinished) and state.crashes[entry.call_id] <= _MOST_CRASHES:
            entry = await self._execution.reconciler.result(state, entry)
        return await self._record(entry, error)

    async def _call(self, call: Call) -> None:
        state = self._state
        try:
            self._require_running(call)
            if not (cleared := await self._admit(call)):
                return
        except Refused as refused:
            await self._refuse(call, refused)
            return
        if cleared.tool.facts.can_view and await self._at_gate(cleared.candidate, _has_untrusted):
            note_untrusted(cleared.context)
        self._observers.happened(state, ToolStarted(state.calls[call.id]))
        if result := await self._execution.run_tool(self._execution, cleared):
            await self._finish(cleared, *result)

    async def _finish(self, cleared: Cleared, entry: CallFinished, error: Exception | None) -> None:
        if self._state.settings.schemas.get(cleared.tool.name) != cleared.tool.held_to:
            entry = replace(entry, schema=cleared.tool.held_to)
        try:
            await self._record(entry, error)
        except RunConflict:
            # We were taken for dead, and our successor may have been told that this write was not made.
            if entry.outcome == "ok" and entry.call_id in self._state.calls.writes and not entry.by:
                self._execution.late_writes.arrive(Settled.by_result(entry, ITSELF))
            raise

    async def _check(self, call: Call) -> Cleared:
        cleared = await self._guard.check(call)
        if cleared.tool.reconciles and await self._at_gate(cleared.candidate, _follows_unknown):
            await self._reconcile_older()
        if not (cleared.tool.rules.trust and cleared.tool.facts.is_write):
            return cleared
        if cleared.tool.rules.trust is not True and not await self._at_gate(cleared.candidate, _distrusts):
            return cleared
        return await with_trust(self._execution, self._guard, cleared)

    async def _reconcile_older(self) -> None:
        """Look up the unknown writes that the run has not yet asked about, before one makes a call wait."""
        top, reconciler = self._state.top, self._execution.reconciler
        has_crashed = max(self._state.crashes.values(), default=0) > 1
        for run in [] if self._has_reconciled or has_crashed else await reconciler.record.unsettled_beside(top):
            if run.id != top.started.after:
                await reconciler.settle(run)
        self._has_reconciled = True

    async def _refuse(self, call: Call, refused: Refused) -> None:
        state = self._state
        if call.id in self._recorder.interjected:
            return
        if held := gate.hold_again(state, refused.entry, self._decider):
            if call.id in state.calls.decisions or held.cause != state.calls[call.id].cause:
                await self._record(replace(held, until=self._until()))
            if self._approver:
                await self._call(state.calls[call.id])
            return
        while state.calls[call.id].outcome == "pending":
            if not await self.give_up(giving_up(state, refused.entry), refused.__cause__):
                return

    async def _admit(self, call: Call) -> Cleared | None:
        """Take a call through the guard and the gate, and record a write's start.

        Returns None if the call stays open, and raises `Refused` if it is denied.
        """
        state = self._state
        if denial := gate.refusal_by_decision(state, call.id):
            raise Refused(denial)
        cleared = await self._check(call)
        # A sub-agent that has started has already passed the gate and been charged to the rate limit.
        if state.sub_agent_of(call.id):
            return cleared
        while True:
            step = await self._at_gate(cleared.candidate, partial(gate.at_gate, decider=self._decider))
            # The decision may have changed the input since it was checked. The next step starts afresh.
            if call.id in self._recorder.interjected:
                return None
            match step:
                case AskApprover():
                    await self._ask(cleared, step.about)
                    if state.calls.decisions[call.id].edit is not None:
                        cleared = await self._check(state.calls[call.id])
                case Held():
                    is_new = step.reasons != call.reasons or step.preview != state.calls.preview_of(call.id)
                    if is_new or call.id in state.calls.decisions:
                        await self._record(replace(step, until=self._until()))
                    return None
                case CallFinished():
                    raise Refused(step)
                case None:
                    return cleared if await self._start(call, cleared) else None

    async def _start(self, call: Call, cleared: Cleared) -> bool:
        """Charge the rate limit and record a write's start. Returns False if the call is external or may not start."""
        candidate, is_first = cleared.candidate, call.id not in self._state.calls.writes
        await self._prepare(call, cleared)
        self._require_running(call)
        await self._guard.require_rate(call, cleared.tool, spend=True)
        is_handed_out = bool(cleared.tool.facts.external) and is_first
        start: HandedOut | WriteStarted | None = None
        if is_handed_out:
            start = HandedOut(call.id, candidate.fingerprints, self._until(), candidate.preview, candidate.charges)
        elif candidate.fingerprints:
            start = WriteStarted(call.id, candidate.fingerprints, candidate.charges)
        # The start is refused after a cancellation, a new message, or a write on another branch that raises a doubt.
        may_start = not self._guard.clock.interruption
        if may_start and (not start or await self._record(start, candidate=candidate)):
            return not is_handed_out
        if is_first and (charge := self._guard.charge_for(call, cleared.tool)):
            await self._recorder.give_back(charge)
        return False

    async def _prepare(self, call: Call, cleared: Cleared) -> None:
        if not (prepare := cleared.tool.prepare):
            return
        guard, calls = self._guard, self._state.calls
        try:
            getting = guard.threads.call(prepare, cleared.context)
            note_prepared(cleared.context, await guard.clock.within(getting, cleared.tool.rules.timeout))
        except Exception as error:
            self._require_running(call)
            if self._recorder.is_durable and call.id in (*calls.decisions, *calls.answers):
                log.log_setup_failure(self._state, f"the headers for {call.name} could not be made", error)
                raise Unprepared from None
            if isinstance(error, PermissionDenied):
                raise not_authorized(call, error) from None
            raise denied(call, "guard_error", "its credentials could not be got") from error

    def _until(self) -> float | None:
        wait = self._state.started.limits.wait
        return wait and time.time() + wait

    async def _at_gate(self, candidate: Candidate, rule: Callable[[State, Candidate, Ledger], T]) -> T:
        if not candidate.needs_ledger:
            return rule(self._state, candidate, Ledger())
        return await self._recorder.consult(candidate.lookup(self._state), partial(rule, self._state, candidate))

    def _require_running(self, call: Call) -> None:
        if interruption := self._guard.clock.interruption:
            raise interrupted(call, interruption)

    async def _ask(self, cleared: Cleared, about: Held) -> None:
        assert self._approver
        values = copied(about.preview.values) if about.preview else None
        call = self._state.calls[about.call_id]
        call = waiting_for(call, about.why or Why(about.reasons))
        call = replace(call, arguments=values, cause=about.cause or call.cause)
        clock = self._guard.clock
        async with self._execution.one_question:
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
        if not await self._record(gate.approvers_decision(self._state, about, answer, edit)):
            log.log_overruled(self._state, call)

    async def _unless_joined(self, call: Call, asking: Awaitable[object]) -> object:
        """Wait for the approver's answer, but stop waiting if the user sends a new message or someone else decides."""
        task, top = asyncio.ensure_future(asking), self._state.top
        try:
            while not (await asyncio.wait([task], timeout=_INBOX_POLL_SECONDS))[0]:
                await self._execution.catch_up()
                if call.id in self._recorder.interjected:
                    return None
                has_message = top.has_unread_message or any(each.message for each in await self._recorder.unread())
                if has_message and takes_messages(top) and call.id not in self._state.calls.writes:
                    raise interrupted(call, "superseded")
            return task.result()
        finally:
            task.cancel()

    async def _hold_the_rest(self) -> None:
        state = self._state
        ahead: list[Candidate] = []
        for call in state.calls.unanswered:
            if call.id in state.calls.handed_out or state.sub_agent_of(call.id) or reason_to_skip(state, call):
                continue
            with suppress(Refused):
                candidate = (await self._check(call)).candidate
                step = await self._at_gate(candidate, partial(gate.hold_ahead, ahead=ahead))
                if isinstance(step, CallFinished):
                    await self._record(giving_up(state, step))
                elif step:
                    await self._record(replace(step, until=self._until()) if isinstance(step, Held) else step)
                if not isinstance(step, CallFinished):
                    ahead.append(candidate)
        for entry in skipping(state):
            await self._record(entry)


def _report(execution: Execution, event_loop: asyncio.AbstractEventLoop, call: Call, text: str) -> None:
    """Pass on a tool's progress, from any thread.

    It is not a method, because that would make a reference cycle, and a finished run would stay until a collection.
    """

    def tell() -> None:
        if execution.state.calls[call.id].outcome == "pending":
            execution.observers.happened(execution.state, ToolProgress(call, text))

    # A tool that timed out may still report progress after the event loop has closed.
    with suppress(RuntimeError):
        event_loop.call_soon_threadsafe(tell)


def _has_untrusted(state: State, candidate: Candidate, ledger: Ledger) -> bool:
    return ledger.has_untrusted


def _follows_unknown(state: State, candidate: Candidate, ledger: Ledger) -> bool:
    # A sub-agent's tools say nothing of the calls of other runs.
    return not state.is_sub_agent and bool(ledger.unknown_for(candidate.lookup(state)))


def _distrusts(state: State, candidate: Candidate, ledger: Ledger) -> bool:
    return ledger.distrusts(candidate.tool)


def _is_edit(answer: object, call: Call, cleared: Cleared) -> bool:
    """Whether the approver returned an edited input.

    Every key must be known. Otherwise `{"approved": False}` would pass as the input of a tool with an open schema.
    """
    known = {*call.input, *(cleared.tool.held_to.schema.get("properties") or ())}
    return isinstance(answer, Mapping) and bool(answer) and known.issuperset(answer)
