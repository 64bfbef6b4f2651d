"""The loop: ask the core what comes next, do it, and record what happened."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import anyio

from toolbound._clock import Clock, Expired
from toolbound._core.blocks import is_programmatic
from toolbound._core.entries import Adjusted, CallFinished, Decided, Ended, Entry, Replied, WriteStarted
from toolbound._core.events import Progress, Retrying, RoundFinished, ToolFinished, ToolStarted
from toolbound._core.state import State
from toolbound._core.steps import Ask, Execute, next_step
from toolbound._core.text import digest
from toolbound._core.values import Call
from toolbound._model.request import Request
from toolbound._runtime import log
from toolbound._runtime.feed import Feed
from toolbound._runtime.run import Finished, Run
from toolbound._threads import Interrupt
from toolbound._tools.executor import execute
from toolbound._tools.guard import DOUBTS, Cleared, Guard, Refused, denied, interrupted
from toolbound._tools.redaction import scrub

if TYPE_CHECKING:
    from toolbound._runtime.engine import Engine


class Loop:
    """Drives one run in a task of its own, which the caller's cancellation stops only between steps."""

    def __init__(self, engine: "Engine", state: State, client: Any, deps: object, feed: Feed | None) -> None:
        # Imports the SDK, which must not count against the run's time.
        from toolbound._model.asking import Model

        settings = engine.settings
        self.state = state
        self._engine = engine
        self._feed = feed
        self._clock = clock = Clock(state.started.limits.seconds)
        self._guard = Guard(settings.toolbox, state, deps, clock, engine.threads)
        self._one_question = asyncio.Lock()
        keys = [key for name in ("api_key", "auth_token") if len(key := getattr(client, name, None) or "") >= 8]
        self._model = Model(
            client,
            Request(settings.fixed, state, cache=settings.cache, stream=feed is not None),
            settings.betas,
            clock,
            engine.threads,
            emit=feed.put if feed else None,
            redact=lambda text: scrub(text, keys),
        )
        self.task = asyncio.create_task(self._drive(), name=f"toolbound {state.started.run_id}")

    async def result(self) -> Run:
        try:
            await asyncio.wait([self.task])
        except asyncio.CancelledError:
            await self.stop()
            raise
        run = self.task.result()
        if self._clock.raised:
            raise Interrupt from self._clock.raised
        return run

    async def stop(self) -> None:
        """Cancel the run and wait for it to end, which a write that has started may hold up."""
        self._clock.cancel()
        # Frameworks built on anyio cancel again at every await.
        with anyio.CancelScope(shield=True):
            await asyncio.wait([self.task])

    async def _drive(self) -> Run:
        run = None
        try:
            while self.state.ended.status == "running":
                await self._let_reader_catch_up()
                match step := next_step(self.state, self._clock.interruption):
                    case Ask():
                        await self._ask(step)
                    case Execute():
                        await self._execute(step.calls)
                    case _:
                        await self._record(step)
            run = Run(self.state)
            return run
        finally:
            if self._feed:
                self._feed.close(Finished(run) if run else None)

    async def _let_reader_catch_up(self) -> None:
        if self._feed and not self._clock.interruption:
            with suppress(Expired):
                await self._clock.within(self._feed.caught_up())

    async def _ask(self, step: Ask) -> None:
        await self._record(await self._model.ask(self.state, step.tool_choice, self._retrying))

    async def _execute(self, calls: list[Call]) -> None:
        queue = iter(calls)

        async def work() -> None:
            for call in queue:
                await self._call(call)

        if len(calls) == 1:
            return await work()
        workers = (work() for _ in range(min(len(calls), self.state.started.limits.parallel)))
        for outcome in await asyncio.gather(*workers, return_exceptions=True):
            if outcome:
                raise outcome
        return None

    async def _call(self, call: Call) -> None:
        try:
            self._require_running(call)
            cleared = await self._guard.check(call)
            if cleared.doubt:
                await self._require_approval(replace(call, reason=cleared.doubt), cleared)
            self._require_running(call)
            self._guard.require_rate(call, cleared.tool, spend=True)
        except Refused as refused:
            return await self._record(refused.entry, refused.__cause__)
        if self.state.facts(call).effect != "read":
            await self._record(WriteStarted(call.id, cleared.fingerprints))
        self._emit(ToolStarted(call))
        from_code = is_programmatic(self.state.asked[call.id])
        return await self._record(*await execute(cleared, self._clock, self._engine.threads, text_only=from_code))

    def _require_running(self, call: Call) -> None:
        if interruption := self._clock.interruption:
            raise interrupted(call, interruption)

    async def _require_approval(self, call: Call, cleared: Cleared) -> None:
        """The one gate for doubtful calls."""
        assert call.reason
        approver = self._engine.settings.approver
        if approver is None:
            raise denied(
                call, call.reason, f"it needs approval because {DOUBTS[call.reason]}, and there is nobody to ask"
            )
        async with self._one_question:
            self._require_running(call)
            try:
                with self._clock.paused():
                    answer = await self._clock.within(self._engine.threads.call(approver, cleared.context, call))
            except Exception as error:
                self._require_running(call)
                raise denied(call, "guard_error", "its approval could not be completed") from error
        # Only a real yes: an approver that returns what someone typed must not approve on "no".
        await self._record(Decided(call.id, digest(call.input), answer is True, by="approver"))
        if answer is not True:
            raise denied(call, "not_approved", "it was not approved")

    async def _record(self, entry: Entry, error: BaseException | None = None) -> None:
        """Every change to the run goes through here. `error` is an exception that only the log may see."""
        state = self.state
        state.apply(entry)
        match entry:
            case Replied():
                log.log_round(state, entry)
                self._emit(RoundFinished(entry.stop_reason, entry.usage))
                if state.verdict == "malformed":
                    self._emit(Retrying("The reply broke a strict schema, and was thrown away."))
            case CallFinished():
                call = state.calls[entry.call_id]
                log.log_call(state, call, error)
                log.log_repeats(state)
                self._engine.hint_if_undeclared(state, call)
                self._emit(ToolFinished(call))
            case Adjusted():
                log.log_adjusted(state, entry)
                self._engine.learn(entry.what)
            case Ended():
                log.log_ending(state)

    def _retrying(self, cause: str) -> None:
        log.log_retry(self.state, cause)
        self._emit(Retrying(cause))

    def _emit(self, event: Progress) -> None:
        if self._feed:
            self._feed.put(event)
