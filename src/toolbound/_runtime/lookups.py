"""In the service and the workers, keeps asking `reconcile` what became of the writes that are still unknown."""

import asyncio
import time
from asyncio import sleep as _sleep
from collections.abc import Awaitable, Callable
from contextlib import suppress

from toolbound._clock import Clock
from toolbound._core.errors import JournalError, RunNotFound
from toolbound._core.state import State
from toolbound._journal.reading import Selection, Summary
from toolbound._runtime import log
from toolbound._runtime.reconciling import Reconciler
from toolbound._runtime.runner import Runner

# A run's pause doubles after each lookup, from the first to the longest.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 3, 3600
_AT_ONCE, _MOST_RUNS = 8, 5000


class Lookups:
    def __init__(self, runner: Runner, deps_for: Callable[[State], Awaitable[object]]) -> None:
        self._runner, self._deps_for = runner, deps_for
        # When each run is due, and its last pause.
        self._pauses: dict[str, tuple[float, float]] = {}
        self._begun: set[str] = set()
        self._places = asyncio.Semaphore(_AT_ONCE)

    async def keep_going(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while self._runner.settings.toolbox.reconciles:
                await _sleep(_FIRST_PAUSE_SECONDS)
                # The sweep reports a journal that fails.
                with suppress(JournalError):
                    for run_id in self._due(await self._runner.store.summaries(_MOST_RUNS, Selection(unsettled=True))):
                        self._begun.add(run_id)
                        tasks.create_task(self._look_up(run_id), name="toolbound reconcile")

    def _due(self, unsettled: list[Summary]) -> list[str]:
        ours = [run for run in unsettled if run.agent in (None, self._runner.settings.name)]
        self._pauses = {run.id: self._pauses.get(run.id, (0, _FIRST_PAUSE_SECONDS)) for run in ours}
        # Nothing can be added to a run that is at work.
        free = (run.id for run in ours if run.status != "running" and run.id not in self._begun)
        return [run_id for run_id in free if self._pauses[run_id][0] <= time.monotonic()]

    async def _look_up(self, run_id: str) -> None:
        runner, agent = self._runner, self._runner.settings
        try:
            async with self._places:
                state = await runner.store.get(run_id)
                tools = (agent.toolbox.tool_for(state, call.id) for call in state.unsettled)
                if agent.owns(state) and any(tool and tool.rules.reconcile for tool in tools):
                    deps = await self._deps_for(state)
                    await Reconciler(agent, runner.store, runner.threads, Clock(), deps).settle(state)
        except RunNotFound:
            pass
        except Exception as error:
            log.log_dispatch("an unknown write could not be looked up", run_id, error)
        self._begun.discard(run_id)
        if run_id in self._pauses:
            pause = min(2 * self._pauses[run_id][1], _LONGEST_PAUSE_SECONDS)
            self._pauses[run_id] = time.monotonic() + pause, pause
