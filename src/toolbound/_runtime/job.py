"""Runs a run in its own task, so that cancelling the caller stops the run only between steps."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import anyio

from toolbound._clock import Clock
from toolbound._core.state import State
from toolbound._runtime.run import Run
from toolbound._threads import Interrupt

# The message of a cancellation that asks for the run to be left resumable.
SUSPEND = "toolbound: suspend"


class Job:
    """A task that works on one run. The run begins once its lease is held, after any wait in a queue.

    Attributes:
        state: The run's state. It is set when the run begins.
        was_running: Whether it then had anything to do.
        has_queue: Whether a queued run may be waiting for it to end.
        stamps: As in its `JournalRecorder`, once it is let go. So is `lacks_secrets`.
    """

    state: State
    was_running = False
    has_queue = True
    stamps: Sequence[tuple[float, float, int]] = ()
    lacks_secrets = False

    def __init__(self, work: Callable[["Job"], Coroutine[Any, Any, Run]]) -> None:
        self.clock = Clock()
        self._begun: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(work(self), name="toolbound run")

    def begin(self, state: State) -> None:
        self.state, self.was_running = state, state.ended.status == "running"
        self.task.set_name(f"toolbound {state.id}")
        self._begun.set_result(None)

    async def begun(self) -> None:
        """Wait until the run has begun, and raise whatever kept it from that."""
        await self._wait_for(self._begun)
        if not self._begun.done():
            self.task.result()

    async def result(self) -> Run:
        await self._wait_for()
        run = self.task.result()
        if raised := self.clock.stop.raised:
            raise Interrupt from raised
        return run

    async def _wait_for(self, *earlier: "asyncio.Future[Any]") -> None:
        try:
            await asyncio.wait([self.task, *earlier], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError as cancellation:
            await self.stop(suspend=SUSPEND in cancellation.args)
            raise

    async def stop(self, *, suspend: bool = False) -> None:
        """Cancel the run and wait until it stops. A write that has started may delay this.

        With `suspend`, a run in a journal stays resumable, as if this process had died between two steps.
        """
        self.clock.suspend() if suspend else self.clock.cancel()
        # Frameworks built on anyio cancel again at every await.
        with anyio.CancelScope(shield=True):
            await asyncio.wait([self.task])
        # Retrieve the exception, so that asyncio does not warn about it. A cancelled caller will never ask for it.
        if not self.task.cancelled():
            self.task.exception()
