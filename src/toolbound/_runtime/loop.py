"""The loop: ask the core what comes next, do it, and record what happened."""

from contextlib import suppress

from toolbound._clock import Expired
from toolbound._core.entries import CallFinished, Ended, Joined, LateResultsRead, Noted
from toolbound._core.inbox import telling
from toolbound._core.steps import SETUP_ERROR, Ask, Execute, Obstacle, Step, next_step, takes_messages
from toolbound._core.values import Failure
from toolbound._runtime.caller_settings import apply_caller_settings
from toolbound._runtime.calls import CallRunner
from toolbound._runtime.execution import Execution, Suspended, Unprepared
from toolbound._runtime.rounds import Rounds

_UNPREPARED = Failure(SETUP_ERROR, "The headers for a call could not be made, so it was not sent. The log says why.")


async def drive(execution: Execution) -> list[object]:
    """Run until the run ends, waits or is suspended. The returned list holds the typed answer, if there is one."""
    with execution.observers.during(execution.state), suppress(Suspended):
        execution, obstacle = await apply_caller_settings(execution)
        return await Loop(execution).run(obstacle)
    return []


class Loop:
    def __init__(self, execution: Execution) -> None:
        self._execution, self._state, self._recorder = execution, execution.state, execution.recorder
        self._rounds, self._calls = Rounds(execution), CallRunner(execution)

    async def run(self, lasting: Obstacle | None) -> list[object]:
        """Take steps until the run ends or waits. With a `lasting` obstacle, it takes only the steps that end it."""
        state, clock = self._state, self._execution.clock
        obstacle: Obstacle | None = None
        has_news = not lasting and await self._reconcile_earlier()
        while state.ended.status == "running":
            await self._let_reader_catch_up()
            await self._settle_late_writes()
            if self._take_interjected() and obstacle == "held":
                obstacle = None
            step = next_step(state, obstacle := clock.interruption or lasting or obstacle)
            may_read, has_news = (has_news or self._recorder.has_unread) and obstacle in (None, "held"), False
            obstacle = await self._take((await self._read_inbox(step) if may_read else None) or step)
        return self._rounds.outputs

    def _take_interjected(self) -> bool:
        """Whether calls of this run or its sub-agents were decided during the last step. The next can act on them."""
        if not self._recorder.interjected:
            return False
        ours = set(filter(self._state.find, self._recorder.interjected))
        self._recorder.interjected -= ours
        return bool(ours)

    async def _take(self, step: Step | Joined | LateResultsRead) -> Obstacle | None:
        match step:
            case Ask():
                return await self._rounds.ask(step)
            case Execute():
                return await self._execute(step)
            case CallFinished():
                with self._execution.observers.during(self._state.calls[step.call_id]):
                    await self._calls.give_up(step)
            case _:
                await self._execution.record(step)
        return None

    async def _execute(self, step: Execute) -> Obstacle | None:
        try:
            return await self._calls.run(step.calls)
        except Unprepared:
            if self._state.is_sub_agent:
                raise
        # Its calls stay open, as after a crash. A cancellation refuses this, and the next step then ends the run.
        await self._execution.record(Ended("stopped", "api_error", _UNPREPARED))
        return None

    async def _reconcile_earlier(self) -> bool:
        """Look up the unknown writes of a run that is resumed, or of the run before a new one.

        Returns whether it has looked, since it or a person may have put a late result in the inbox meanwhile.
        """
        state, agent, reconciler = self._state, self._execution.agent, self._execution.reconciler
        # If the process keeps dying here, a lookup may be the cause.
        if state.is_sub_agent or not agent.toolbox.reconciles or max(state.crashes.values(), default=0) > 1:
            return False
        for call in (own := state.unsettled):
            if found := await reconciler.settlement(state, call):
                await self._execution.record(state.owner_of(call.id).wrapped(found))
        after = None if state.replies.rounds else state.started.after
        # Older ones wait until they stand in a call's way, or a destination that is down would hold up every turn.
        before = [run for run in await reconciler.record.unsettled_beside(state) if run.id == after] if after else []
        for run in before:
            await reconciler.settle(run)
        return bool(own or before)

    async def _settle_late_writes(self) -> None:
        """Record the writes that finished late.

        The top-level run does this for its sub-agents, since it tells the user.
        """
        late_writes = self._execution.late_writes
        while not self._state.is_sub_agent and (entry := late_writes.first):
            owner = self._state.owner_of(entry.call_id)
            if owner.calls[entry.call_id].outcome == "unknown":
                await self._execution.record(owner.wrapped(entry))
            late_writes.done_with_first()

    async def _read_inbox(self, step: Step) -> Joined | LateResultsRead | None:
        """The entry that reads the inbox's next items, if any.

        A user's message is read at once, because it stops the writes still to come. Late results wait for the next
        request.
        """
        state, items = self._state, await self._recorder.unread()
        late = [] if state.is_sub_agent else [item for item in items if item.late]
        if late and isinstance(step, Ask | Noted) and not state.replies.open_server_calls:
            return telling(late, thinks_manually=self._rounds.thinks_manually)
        messages = (Joined(item.number, item.message) for item in items if item.message)
        return next(messages, None) if takes_messages(state.top) else None

    async def _let_reader_catch_up(self) -> None:
        events, clock = self._execution.events, self._execution.clock
        if events and not events.is_caught_up and not clock.interruption:
            with suppress(Expired):
                await clock.within(events.caught_up())
