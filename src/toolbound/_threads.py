"""Runs blocking functions off the event loop."""

import asyncio
import contextvars
import inspect
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_IDLE_SECONDS = 2.0
MOST_HUNG = 100
_Job = tuple[Callable[[], Any], "asyncio.Future[tuple[Any, BaseException | None]]"]


class Interrupt(BaseException):
    """Carries an exception such as `KeyboardInterrupt` out of a task.

    Raising that directly would end the event loop.
    """


@contextmanager
def unwrapping() -> Iterator[None]:
    """Raise what an `Interrupt` carries, now that it has reached the caller."""
    try:
        yield
    except Interrupt as interrupt:
        raise interrupt.__cause__ or interrupt from None


async def outlasting_its_thread(work: Awaitable[T]) -> T:
    """Await `work`, and do not pass a cancellation on to it while it waits for a thread.

    The thread would go on, and nobody could tell when it had ended.
    """
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        if not _waits_for_thread(task):
            task.cancel()
        return await task


def _waits_for_thread(task: "asyncio.Future[Any]") -> bool:
    """There is no API for this. An executor's future shows in the task's description, and anyio's in its stack."""
    step = task.get_coro() if isinstance(task, asyncio.Task) else None
    while step and getattr(step, "__name__", "") != "run_sync_in_worker_thread":
        step = getattr(step, "cr_await", None)
    return bool(step) or "_chain_future" in repr(task)


class Pool(ThreadPoolExecutor):
    """A thread pool that still accepts work after the main thread has ended, for other threads and `atexit`."""

    def submit(self, function: Callable[..., T], /, *args: Any, **options: Any) -> Future[T]:
        try:
            return super().submit(function, *args, **options)
        except RuntimeError as error:
            # The other `RuntimeError` is "can't start new thread". The work is already queued then, so it must not run
            # here too.
            if "shutdown" not in str(error):
                raise
        done: Future[T] = Future()
        done.set_running_or_notify_cancel()

        def work() -> None:
            try:
                done.set_result(function(*args, **options))
            except BaseException as error:
                done.set_exception(error)

        threading.Thread(target=work, name="toolbound-worker", daemon=True).start()
        return done


class ThreadQueue:
    """Runs functions in order of arrival, on at most `most` daemon threads, at half the cost of an executor.

    Every step of a run crosses to one of these. A function whose caller is cancelled before it starts is dropped.
    """

    def __init__(self, most: int, name: str) -> None:
        self._most, self._name = most, name
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        # It has an item for each thread that has finished a job, and has not been counted on for another.
        self._free: list[None] = []
        self._lock = threading.Lock()
        self._is_closed = False
        weakref.finalize(self, self._jobs.put, None).atexit = False

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        done: asyncio.Future[tuple[T, BaseException | None]] = asyncio.get_running_loop().create_future()
        with self._lock:
            if not (is_closed := self._is_closed):
                if len(self._threads) < self._most:
                    self._free.pop() if self._free else self._add_thread()
                self._jobs.put((partial(function, *args), done))
        if is_closed:
            return await asyncio.to_thread(function, *args)
        value, error = await done
        if error is not None:
            raise error
        return value

    def _add_thread(self) -> None:
        # The thread must not refer to `self`, or a queue that is dropped would never end.
        work = partial(_work_through, self._jobs, self._free, self._most)
        thread = threading.Thread(target=work, name=self._name, daemon=True)
        thread.start()
        self._threads.append(thread)

    def close(self) -> None:
        """Wait for the work that has been given."""
        with self._lock:
            self._is_closed = True
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()


def _work_through(jobs: SimpleQueue[_Job | None], free: list[None], most: int) -> None:
    def note_free() -> None:
        if len(free) < most:
            free.append(None)

    while job := jobs.get():
        if not job[1].cancelled():
            _do(job, note_free)
        del job
    # For the next thread.
    jobs.put(None)


def _do(job: _Job, when_free: Callable[[], None]) -> None:
    function, done = job
    outcome: tuple[Any, BaseException | None]
    try:
        outcome = function(), None
    except BaseException as error:
        outcome = None, error
    when_free()
    # The loop is closed if the function outlived its run by long enough.
    with suppress(RuntimeError):
        done.get_loop().call_soon_threadsafe(lambda: None if done.done() else done.set_result(outcome))


class Hung:
    """Counts the threads that are still running one tool after their calls were abandoned."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._ends: set[Future[None]] = set()

    def add(self, end: Future[None]) -> None:
        self._own().add(end)
        end.add_done_callback(self._ends.discard)

    @property
    def is_full(self) -> bool:
        return len(self._ends) >= MOST_HUNG and len(self._own()) >= MOST_HUNG

    def _own(self) -> set[Future[None]]:
        # A forked child has none of its parent's threads.
        if self._pid != os.getpid():
            self._pid, self._ends = os.getpid(), set()
        return self._ends


class Threads:
    """Runs functions on any number of daemon threads, so that a hung one blocks neither other work nor the exit.

    The pools of `concurrent.futures` and anyio would not do, because they are joined at exit.
    """

    def __init__(self, cleanup: Callable[[], None] = lambda: None) -> None:
        """`cleanup` is called after each sync function that `call` runs, in the same thread. It must not raise."""
        self._cleanup = cleanup
        self._pid = os.getpid()
        self._idle: list[SimpleQueue[_Job | None]] = []

    async def run(self, function: Callable[..., T], *args: Any, hung: Hung | None = None) -> T:
        """Run a function in a thread.

        A thread cannot be stopped, so cancelling this leaves it running and adds it to `hung`.
        """
        if self._pid != os.getpid():
            self._pid, self._idle = os.getpid(), []
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = SimpleQueue()
            threading.Thread(target=self._work, args=(inbox,), name="toolbound-worker", daemon=True).start()
        context = contextvars.copy_context()
        done: asyncio.Future[tuple[T, BaseException | None]] = asyncio.get_running_loop().create_future()
        end: Future[None] = Future()

        def job() -> T:
            try:
                return context.run(function, *args)
            finally:
                end.set_result(None)

        inbox.put((job, done))
        try:
            value, error = await done
        except asyncio.CancelledError:
            if hung:
                hung.add(end)
            raise
        if error is not None:
            raise error
        return value

    async def call(self, function: Callable[..., Any], *args: Any, hung: Hung | None = None) -> Any:
        """Call the application's function, sync or async. What it raises comes out as an `Exception` or `Interrupt`."""
        try:
            is_async = inspect.iscoroutinefunction(function)
            value = function(*args) if is_async else await self.run(self._with_cleanup, function, *args, hung=hung)
            return await value if inspect.isawaitable(value) else value
        except (Exception, GeneratorExit):
            raise
        except (SystemExit, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            raise RuntimeError(f"The function raised {type(error).__name__}.") from error
        except BaseException as error:
            raise Interrupt from error

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().put(None)

    def _with_cleanup(self, function: Callable[..., T], *args: Any) -> T:
        try:
            return function(*args)
        finally:
            self._cleanup()

    def _work(self, inbox: SimpleQueue[_Job | None]) -> None:
        while self._serve(inbox):
            pass

    def _serve(self, inbox: SimpleQueue[_Job | None]) -> bool:
        try:
            job = inbox.get(timeout=_IDLE_SECONDS)
        except Empty:
            # If the inbox is no longer listed, someone has just taken it, and a job is on its way.
            with suppress(ValueError):
                self._idle.remove(inbox)
                return False
            return True
        if job is None:
            return False
        _do(job, lambda: self._idle.append(inbox))
        return True
