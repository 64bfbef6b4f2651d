"""A service in a thread, which does its runs itself or has a Temporal worker in another thread do them."""

import asyncio
import threading
import uuid
from contextlib import ExitStack, contextmanager, suppress

from serving import CALLERS, Api, in_thread, until
from shopping import Desk
from support import MODEL, make_client

from toolbound import Agent, AsyncAgent, Finished
from toolbound.service import create_app
from toolbound.testing import FakeClaude


class Host:
    """`events` has what `on_event` saw where the runs are done. `library` shares only the journal with that."""

    def __init__(self, journal, temporal=None):
        self.journal, self.temporal, self.queue = journal, temporal, uuid.uuid4().hex
        self.fake, self.desk, self.events = FakeClaude(then="Done."), Desk(), []
        self.library = Agent(MODEL, self.desk.tools, client=make_client(self.fake.url, False), journal=journal)
        self._running = ExitStack()

    def start(self, deps=None, **options):
        """The options are the agent's."""

        def agent():
            given = {"on_event": lambda ctx, event: self.events.append((ctx, event))} | options
            return AsyncAgent(
                MODEL, self.desk.tools, client=make_client(self.fake.url, True), journal=self.journal, **given
            )

        shared = {"deps": deps, "queue": self.queue, "drain_seconds": 0}
        address = self.temporal and self.temporal.address
        if address:
            self._running.enter_context(working(agent(), address, **shared))
        app = create_app(agent(), authenticate=CALLERS.get, temporal=address, **shared)
        self.url = self._running.enter_context(in_thread(app))
        self.ann, self.ops = (self._running.enter_context(Api(self.url, token)) for token in ("ann", "ops"))

    def stop(self):
        self._running.close()

    def reported(self, run_id, status):
        """The run as `on_event` got it. To read it from the journal would expire its calls."""
        runs = lambda: [event.run for _, event in list(self.events) if isinstance(event, Finished)]  # noqa: E731
        return until(lambda: [run for run in runs() if (run.id, run.status) == (run_id, status)])[-1]

    def waiting(self, *steps):
        self.fake.add(*steps)
        return self.reported(self.ann.start(), "waiting")

    def say(self, run, prompt, **options):
        """A further turn, from the library."""
        return self.library.run(prompt, conversation=run.conversation, caller=run.caller, **options)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()
        self.library.close()
        self.fake.close()
        assert self.fake.rejections == []


@contextmanager
def working(agent, address, **options):
    from toolbound.temporal import work

    stopping = threading.Event()

    async def main():
        async with agent:
            task = asyncio.create_task(work(agent, address, **options))
            await asyncio.to_thread(stopping.wait)
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    thread = threading.Thread(target=asyncio.run, args=(main(),), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()
