"""Lets sync code call coroutines, on an event loop in a thread of its own.

That loop is what makes `Agent` work inside another running loop and from many threads, and it stays the same
from run to run, so async tools can keep connections open. anyio's portal would not do: on Ctrl-C it does not
wait for the cancelled call, and we must wait for a write that has started.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from queue import SimpleQueue
from typing import Any, TypeVar

from toolbound._core.errors import ToolboundError
from toolbound._threads import unwrapping

T = TypeVar("T")


class Portal:
    """`clean_up` runs on the loop before it ends."""

    def __init__(self, clean_up: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._clean_up = clean_up
        self._by_process: dict[int, _LoopThread] = {}

    def call(self, function: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
        # A fork keeps no threads. `setdefault` needs no lock, which a fork could have left locked.
        pid = os.getpid()
        thread = self._by_process.get(pid) or self._by_process.setdefault(pid, _LoopThread(self._clean_up))
        if thread is threading.current_thread():
            raise ToolboundError("An async tool called its own sync Agent, which would hang. Make the tool sync.")
        loop = thread.loop()
        tasks: list[asyncio.Task[T]] = []
        done: SimpleQueue[asyncio.Task[T]] = SimpleQueue()

        def start() -> None:
            tasks.append(loop.create_task(function(*args)))
            tasks[0].add_done_callback(done.put)

        loop.call_soon_threadsafe(start)
        try:
            task = done.get()
        except BaseException:
            if not (tasks and tasks[0].done()):
                loop.call_soon_threadsafe(lambda: tasks[0].cancel())
                done.get()
            raise
        with unwrapping():
            return task.result()

    def close(self, *, wait: bool) -> None:
        """The next call starts a new loop."""
        if thread := self._by_process.pop(os.getpid(), None):
            thread.stop(wait=wait)


class _LoopThread(threading.Thread):
    def __init__(self, clean_up: Callable[[], Coroutine[Any, Any, None]]) -> None:
        super().__init__(name="toolbound-loop", daemon=True)
        self._clean_up = clean_up
        self._starting = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stopping = asyncio.Event()
        self._cleaned = threading.Event()

    def loop(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self.start()
            return self._loop

    def run(self) -> None:
        with asyncio.Runner(loop_factory=self.loop) as runner:
            try:
                runner.run(self._serve())
            finally:
                self._cleaned.set()

    async def _serve(self) -> None:
        await self._stopping.wait()
        await self._clean_up()
        # Lets the calls whose runs have just been cancelled return them.
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=0.1)

    def stop(self, *, wait: bool) -> None:
        self.loop().call_soon_threadsafe(self._stopping.set)
        if wait and self is not threading.current_thread():
            self._cleaned.wait()
            # An async tool that ignores its cancellation would keep the thread for ever.
            self.join(timeout=1)
