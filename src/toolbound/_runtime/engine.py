"""What an agent's runs share. Both agent classes only forward to this."""

import asyncio

from toolbound._core.entries import Adjustment
from toolbound._core.state import State
from toolbound._core.values import Call
from toolbound._model.clients import Clients
from toolbound._runtime.feed import Feed
from toolbound._runtime.log import log_undeclared
from toolbound._runtime.loop import Loop
from toolbound._runtime.opening import Prompt, RunOptions, open_run
from toolbound._runtime.run import Run
from toolbound._runtime.settings import Settings
from toolbound._threads import Threads


class Engine:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.threads = Threads()
        self._clients = Clients(settings.client)
        self._learned: frozenset[Adjustment] = frozenset()
        self._hinted: set[tuple[str, bool]] = set()
        # The event loop holds its tasks weakly, and a caller that was cancelled twice no longer waits.
        self._loops: set[Loop] = set()

    async def start(self, prompt: Prompt, options: RunOptions, feed: Feed | None = None) -> Loop:
        state = State(open_run(self.settings, prompt, options, self._learned))
        loop = Loop(self, state, self._clients.get(), options.get("deps"), feed)
        self._loops.add(loop)
        loop.task.add_done_callback(lambda _: self._loops.discard(loop))
        return loop

    async def run(self, prompt: Prompt, options: RunOptions) -> Run:
        return await (await self.start(prompt, options)).result()

    async def close(self) -> None:
        """Cancel the runs on this event loop, and let go of connections and threads."""
        here = asyncio.get_running_loop()
        await asyncio.gather(*(loop.stop() for loop in list(self._loops) if loop.task.get_loop() is here))
        await self._clients.close()
        self.threads.close()

    def learn(self, what: Adjustment) -> None:
        """These two rejections are facts about the model, so later runs need not find them out again."""
        if what in ("forcing", "cache"):
            self._learned |= {what}

    def hint_if_undeclared(self, state: State, call: Call) -> None:
        tool = self.settings.toolbox.tools.get(call.name)
        # A tool that asks for approval is a write on purpose.
        if tool and tool._rules.effect is None and tool._rules.approval is None:
            held_back = call.outcome in ("denied", "unknown") or call.id in state.decisions
            if (call.name, held_back) not in self._hinted:
                self._hinted.add((call.name, held_back))
                log_undeclared(state, call.name, held_back=held_back)
