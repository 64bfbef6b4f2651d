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
from toolbound._threads import Pool, unwrapping

T = TypeVar("T")


class Closed(ToolboundError):
    """The loop has ended, and has cleaned up."""


class Portal:
    """`clean_up` runs on the loop before it ends."""

    def __init__(self, clean_up: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._clean_up = clean_up
        self._by_process: dict[int, LoopThread] = {}

    @property
    def thread(self) -> "LoopThread":
        # A fork keeps no threads. `setdefault` needs no lock, which a fork could have left locked.
        pid = os.getpid()
        return self._by_process.get(pid) or self._by_process.setdefault(pid, LoopThread(self._clean_up))

    def close(self, *, wait: bool) -> None:
        """The next call starts a new loop."""
        if thread := self._by_process.pop(os.getpid(), None):
            thread.stop(wait=wait)


class LoopThread(threading.Thread):
    def __init__(self, clean_up: Callable[[], Coroutine[Any, Any, None]]) -> None:
        super().__init__(name="toolbound-loop", daemon=True)
        self._clean_up = clean_up
        self._lock = threading.RLock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._open = True
        self._stopping = asyncio.Event()
        self._cleaned = threading.Event()

    def call(self, function: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
        if self is threading.current_thread():
            raise ToolboundError("An async tool called its own sync Agent, which would hang. Make the tool sync.")
        tasks: list[asyncio.Task[T]] = []
        done: SimpleQueue[asyncio.Task[T]] = SimpleQueue()

        def start() -> None:
            tasks.append(asyncio.create_task(function(*args)))
            tasks[0].add_done_callback(done.put)

        if not self._submit(start):
            self._cleaned.wait()
            raise Closed("The agent was closed.")
        try:
            task = done.get()
        except BaseException:
            if not (tasks and tasks[0].done()) and self._submit(lambda: tasks[0].cancel()):
                done.get()
            raise
        with unwrapping():
            return task.result()

    def stop(self, *, wait: bool) -> None:
        with self._lock:
            self._submit(self._stopping.set)
            self._open = False
        if wait and self is not threading.current_thread():
            self._cleaned.wait()
            # An async tool that ignores its cancellation would keep the thread for ever.
            self.join(timeout=1)

    def _submit(self, callback: Callable[[], object]) -> bool:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._loop.set_default_executor(Pool(thread_name_prefix="toolbound-pool"))
                self.start()
            if self._open:
                self._loop.call_soon_threadsafe(callback)
            return self._open

    def run(self) -> None:
        loop = self._loop
        assert loop
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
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
