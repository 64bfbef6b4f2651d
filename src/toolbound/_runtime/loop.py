"""The loop: ask the core what comes next, do it, and record what happened."""

from contextlib import suppress

from toolbound._clock import Expired
from toolbound._core.entries import CallFinished, Joined, LateResultsRead, Noted
from toolbound._core.inbox import telling
from toolbound._core.steps import Ask, Execute, Obstacle, Step, next_step, takes_messages
from toolbound._runtime.caller_settings import apply_caller_settings
from toolbound._runtime.calls import CallRunner
from toolbound._runtime.rounds import Rounds
from toolbound._runtime.scribe import Suspended
from toolbound._runtime.work import Work


async def drive(work: Work) -> list[object]:
    """Run until the run ends, waits or is suspended. The returned list holds the typed answer, if there is one."""
    with work.observers.during(work.state), suppress(Suspended):
        work, obstacle = await apply_caller_settings(work)
        return await Loop(work).run(obstacle)
    return []


class Loop:
    def __init__(self, work: Work) -> None:
        self._work, self._state, self._recorder = work, work.state, work.shared.recorder
        self._rounds, self._calls = Rounds(work), CallRunner(work)

    async def run(self, lasting: Obstacle | None) -> list[object]:
        """Take steps until the run ends or waits. With a `lasting` obstacle, it takes only the steps that end it."""
        state, clock = self._state, self._work.clock
        obstacle: Obstacle | None = None
        while state.ended.status == "running":
            await self._let_reader_catch_up()
            await self._settle_late_writes()
            step = next_step(state, obstacle := clock.interruption or lasting or obstacle)
            may_read = self._recorder.has_unread and obstacle in (None, "held")
            obstacle = await self._take((await self._read_letters(step) if may_read else None) or step)
        return self._rounds.outputs

    async def _take(self, step: Step | Joined | LateResultsRead) -> Obstacle | None:
        match step:
            case Ask():
                return await self._rounds.ask(step)
            case Execute():
                return await self._calls.run(step.calls)
            case CallFinished():
                with self._work.observers.during(self._state.calls[step.call_id]):
                    await self._work.record(step)
            case _:
                await self._work.record(step)
        return None

    async def _settle_late_writes(self) -> None:
        """Record the writes that finished late.

        The top-level run does this for its sub-agents, since it tells the user.
        """
        late_writes = self._work.shared.late_writes
        while not self._state.above and (entry := late_writes.first):
            owner = self._state.owner_of(entry.call_id)
            if owner.calls[entry.call_id].outcome == "unknown":
                await self._work.record(owner.wrapped(entry))
            late_writes.done_with_first()

    async def _read_letters(self, step: Step) -> Joined | LateResultsRead | None:
        """The entry that reads the next letters, if any.

        A user's message is read at once, because it stops the writes still to come. Late results wait for the next
        request.
        """
        state, letters = self._state, await self._recorder.letters()
        late = [] if state.above else [letter for letter in letters if letter.late]
        if late and isinstance(step, Ask | Noted) and not state.replies.open_server_calls:
            return telling(late, thinks_manually=self._rounds.thinks_manually)
        messages = (Joined(letter.number, letter.message) for letter in letters if letter.message)
        return next(messages, None) if takes_messages(state.top) else None

    async def _let_reader_catch_up(self) -> None:
        events, clock = self._work.events, self._work.clock
        if events and not clock.interruption:
            with suppress(Expired):
                await clock.within(events.caught_up())
