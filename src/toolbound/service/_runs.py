"""Starts runs within the service's limits, and does with them what callers ask."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Protocol

from fastapi import HTTPException
from limits import RateLimitItem
from pydantic import TypeAdapter, ValidationError

from toolbound import DefinitionError, JournalError, RunConflict, RunNotFound
from toolbound._audit import for_approver, unmasked
from toolbound._audit.questions import require_same_question
from toolbound._core.blocks import text_block
from toolbound._core.charges import Charge
from toolbound._core.decisions import require_external
from toolbound._core.state import State
from toolbound._core.steps import WORKER_ERROR
from toolbound._core.text import digest, printable, random_id
from toolbound._core.values import Call, Content, Identity, Json, within_tenant
from toolbound._runtime import (
    Decisions,
    OpenWrite,
    QueueFull,
    RunHeld,
    RunOptions,
    Selection,
    SharedPlaces,
    Stored,
    Summary,
    Worker,
    as_input,
)
from toolbound._tools.results import are_blocks
from toolbound.service._access import APPROVE, Access, Action
from toolbound.service._erasing import Eraser
from toolbound.service._metrics import Metrics
from toolbound.service._models import Blocks, Decision, NewRun, Result, Settlement
from toolbound.service._names import id_of
from toolbound.service._reading import Reading
from toolbound.service._slots import RunSlots

_NOT_THE_CALLERS = f'Giving this result needs the scope {APPROVE}, since its tool does not have external="caller".'
_BLOCKS = TypeAdapter(Blocks)


class Dispatcher(Protocol):
    async def places(self) -> SharedPlaces: ...
    async def submit(self, prompt: Content, options: RunOptions) -> tuple[Stored, bool]: ...
    async def wake(self, run_id: str, caller: Identity) -> None: ...
    async def keep_sweeping(self) -> None: ...
    async def drain(self, seconds: float) -> None: ...


class Runs:
    """Each operation returns the run as its caller may see it."""

    def __init__(self, worker: Worker, dispatcher: Dispatcher, metrics: Metrics, rate: RateLimitItem) -> None:
        self.worker, self.dispatcher, self.metrics = worker, dispatcher, metrics
        self.store = worker.runner.store
        self._eraser = Eraser(worker.runner)
        self.reading = Reading(self.store, worker.runner.settings)
        self._slots, self._rate = RunSlots(dispatcher.places), rate

    async def start(self, new: NewRun, access: Access, key: str | None) -> tuple[Json, bool]:
        """Start a run. Returns its view, and whether the request is new."""
        access.require_changes()
        options: RunOptions = {"caller": access.caller, "after": new.after, "if_busy": new.if_busy}
        options["untrusted"] = new.untrusted
        if new.after is not None:
            await self.reading.find(new.after, access, own=True)
        if new.conversation is not None:
            options["conversation"] = await id_of(self.store, new.conversation, access.identity)
        earlier = None
        if key is not None:
            options["run_id"] = run_id = f"run_{digest(*within_tenant(access.caller, access.caller.id, key))}"
            with suppress(RunNotFound):
                earlier = await self.reading.find(run_id, access, own=True)
        # Shield this, so that a client that hangs up cannot leave a run stored but never woken.
        run, is_new = await asyncio.shield(self._submit(new, options, None if earlier else access))
        must_stop = bool(earlier and earlier.must_stop)
        return await self.reading.view(run.state, access, must_stop=must_stop, is_small=run.is_small), is_new

    async def _submit(self, new: NewRun, options: RunOptions, charged: Access | None) -> tuple[Stored, bool]:
        async with self._admitted(charged, charged.identity) if charged else nullcontext():
            options["deps"] = await self.worker.deps_to_screen(options["caller"])
            try:
                run, is_new = await self.dispatcher.submit(new.content, options)
            except QueueFull as full:
                raise self._refusal("queue", str(full), 0) from None
            if is_new:
                self.metrics.started.inc()
                # A queued run is woken only in its turn, or it would take a place just to wait.
                if "conversation" in options:
                    await self._wake_next_in(run.summary.conversation, run.summary.identity)
        return run, is_new

    async def _wake_next_in(self, conversation: str, caller: Identity) -> None:
        # The change is stored, so the request has succeeded. The sweep finds the run too.
        with suppress(JournalError):
            for queued in await self.store.next_in(conversation):
                await self.dispatcher.wake(queued, caller)

    @asynccontextmanager
    async def _admitted(self, access: Access, owner: Identity) -> AsyncIterator[None]:
        """Reserve a place for a run of `owner`, and charge the rate limit of the caller who asks for it."""
        async with self._slots.reserve(owner) as has_place:
            if not has_place:
                raise self._refusal("runs", "Too many runs are in progress. Try again when some have ended.", 0)
            rate = self._rate.amount, self._rate.get_expiry()
            charge = Charge.of_rate(access.identity, "runs", *rate, random_id("start"))
            if wait := await self.store.charge(charge):
                raise self._refusal("rate", f"Your limit on starting runs is {self._rate}.", wait)
            yield

    def _refusal(self, limit: str, detail: str, wait: float) -> HTTPException:
        self.metrics.refused.labels(limit).inc()
        return HTTPException(429, detail, {"Retry-After": str(int(wait) + 1)})

    async def decide(self, run_id: str, decision: Decision, access: Access) -> Json:
        run, by = await self._allowed(run_id, "approve", access), str(access.identity.label)

        async def decide(decisions: Decisions) -> State:
            if not decision.approve:
                state = await decisions.deny(run_id, decision.call_id, by=by, reason=decision.reason)
                return await self._revived(state)
            edit, state = decision.input, (await self.reading.read(run)).state
            if edit is not None and (call := state.find(decision.call_id)):
                edit = await self.reading.throttle.compute(partial(_with_real_values, edit, state, call))
            return await decisions.approve(
                run_id, decision.call_id, by=by, input=edit, hold=decision.hold, remember=decision.remember
            )

        shown = await self._change(run, access, decide)
        self.metrics.decisions.labels(str(decision.approve).lower()).inc()
        return shown

    async def _revived(self, state: State) -> State:
        """A run whose approved call lost its tool has been set aside. With that call denied, it can go on."""
        if state.ended.error and state.ended.error.type == WORKER_ERROR:
            # Someone may have resumed it meanwhile.
            with suppress(RunConflict):
                return await self.store.revive(state.id, number=state.position.number)
        return state

    async def respond(self, run_id: str, given: Result, access: Access) -> Json:
        run, by = await self._allowed(run_id, "respond", access), str(access.identity.label)

        async def respond(decisions: Decisions) -> State:
            state = (await self.reading.read(run)).state
            call = require_external(state, given.call_id)
            if not access.may_answer(state, call):
                raise HTTPException(403, _NOT_THE_CALLERS)
            if call.question:
                require_same_question(state, call.id, given.hold)
            else:
                await self.reading.throttle.compute(partial(_require_inline, given.result))
            return await decisions.respond_to(state, call, given.result, by=by, is_error=given.is_error)

        return await self._change(run, access, respond)

    async def settle(self, run_id: str, given: Settlement, access: Access) -> Json:
        run, by = await self._allowed(run_id, "settle", access), str(access.identity.label)
        await self.reading.throttle.compute_for(access, partial(_require_inline, given.result))
        settle = partial(Decisions.settle, run_id=run_id, call_id=given.call_id, happened=given.happened, by=by)
        return await self._change(run, access, partial(settle, result=given.result))

    async def resume(self, run_id: str, access: Access) -> Json:
        run = await self._allowed(run_id, "resume", access)
        async with self._admitted(access, run.identity):
            return await self._change(run, access, lambda _: self.store.revive(run_id, number=run.number))

    async def cancel(self, run_id: str, access: Access) -> Json:
        run = await self._allowed(run_id, "cancel", access)
        state = await self.store.cancel(run_id, number=run.number)
        # No worker ends this run, so none counts its calls.
        if run.phase.can_go_on and not run.owner and not state.phase.can_go_on:
            self.metrics.count_calls(state)
        await self._wake_next_in(run.conversation, run.identity)
        return await self.reading.view(state, access, must_stop=True)

    async def forget(self, name: str, access: Access) -> int:
        """Erase a conversation. Only its owner may, even if the caller is an approver."""
        conversation, owner = await self.reading.find_conversation(name, access, Selection())
        access.require_changes()
        if not access.owns(owner):
            raise HTTPException(403, "Only its owner can delete a conversation.")
        try:
            return await self.store.delete(conversation)
        except OpenWrite:
            detail = "A write in this conversation has no outcome yet. It must end, or be settled, first."
            raise HTTPException(409, detail) from None

    async def erase(self, whom: Identity, access: Access, *, force: bool) -> int:
        access.require_erasing(whom)
        return await self._eraser.erase(whom, force=force)

    async def _allowed(self, run_id: str, action: Action, access: Access) -> Summary:
        run = await self.reading.find(run_id, access)
        access.require(action, run.identity)
        return run

    async def _change(self, run: Summary, access: Access, change: Callable[[Decisions], Awaitable[State]]) -> Json:
        agent = self.worker.runner.settings
        # Our tools say nothing about the calls of an agent with another name.
        decisions = Decisions(self.store, number=run.number)
        if run.agent in (None, agent.name):
            owner = (await self.reading.read(run)).state.settings.caller if agent.has_screen else None
            screen_for = partial(self.worker.runner.screen_for, deps=await self.worker.deps_to_screen(owner))
            decisions = Decisions(self.store, agent.toolbox, run.number, screen_for=screen_for)
        try:
            async with self.reading.throttle.of(access):
                state = await change(decisions)
        except DefinitionError as error:
            raise HTTPException(422, printable(str(error), keep="\n")) from None
        except RunHeld:
            raise HTTPException(409, "The run is at work. Try again when it has ended or waits.") from None
        # A run that is at work here tells its followers only of its own steps.
        self.worker.hub.nudge({run.number})
        # Another agent's run is left for that agent's sweep to find.
        if agent.owns(state):
            await self.dispatcher.wake(run.id, run.identity)
        return await self.reading.view(state, access, must_stop=bool(run.must_stop))


def _with_real_values(edit: Json, state: State, call: Call) -> Json:
    return unmasked(as_input(edit), call.input, for_approver(state, call).input)


def _require_inline(result: object) -> None:
    """Reject a result whose content blocks a prompt could not hold, such as an image given by URL."""
    if are_blocks(result):
        items = result if isinstance(result, list) else [result]
        try:
            _BLOCKS.validate_python([text_block(item) if isinstance(item, str) else item for item in items])
        except ValidationError:
            raise HTTPException(422, "A result's blocks must be text, images or documents, with inline data.") from None
