"""Delivers the stored notices to the agent's `notify`.

Delivery has a thread and an event loop of its own. So no run waits for it, and it goes on when the application's loop
ends or pauses.
"""

import asyncio
import inspect
import math
import os
import threading
import time
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial

from toolbound._core.errors import JournalError, RunNotFound
from toolbound._core.state import State
from toolbound._core.values import Json
from toolbound._journal.notices import FIRST_PAUSE_SECONDS, NoticeRow
from toolbound._journal.store import Store
from toolbound._runtime import log
from toolbound._runtime.notice_view import notice_view
from toolbound._runtime.settings import HOOK_SECONDS, Settings
from toolbound._threads import Hung, Interrupt, Pool, Threads

# An attempt that takes longer than `_QUICK_SECONDS` gives up its place, so that hung ones hold up no other notice.
_QUICK_AT_ONCE, _MOST_AT_ONCE, _QUICK_SECONDS = 16, 256, 1.0
# While the receiver fails, retries are this far apart. A backlog would otherwise take the CPU from the runs.
_FAILING_SECONDS = 0.1
# How long an ending process waits for attempts: after a run that has something to tell, and after any other.
_OWN_SECONDS, _OTHERS_SECONDS = 5.0, 1.0
_LOOK_SECONDS = 3.0
# Only its entries say whose an unnamed run is. Another agent's notice is looked at this rarely.
_FOREIGN_SECONDS = 600.0


class Notifier:
    """Keeps a `Delivery` going for as long as any notice is left. It may be used from any thread."""

    def __init__(self, agent: Settings, threads: Threads) -> None:
        self._agent, self._threads = agent, threads
        self._foreign: dict[str, float] = {}
        self._deliveries: dict[int, Delivery] = {}
        self._looked_at = -math.inf

    def wake(self, after: State | None = None) -> None:
        """Deliver what is due. `after` is a run that has just changed."""
        agent, tells = self._agent, bool(after and (after.ended.is_resumable or after.unsettled))
        if agent.notify is None or agent.journal is None:
            return
        if not tells and time.monotonic() - self._looked_at < FIRST_PAUSE_SECONDS:
            return
        self._looked_at, patience = time.monotonic(), _OWN_SECONDS if tells else _OTHERS_SECONDS
        # A forked child has none of its parent's threads. If two threads race here, two deliveries are safe too.
        if not ((delivery := self._deliveries.get(os.getpid())) and delivery.wake(patience)):
            self._deliveries[os.getpid()] = delivery = Delivery(agent, agent.journal, self._threads, self._foreign)
            delivery.wake(patience)
            delivery.start()

    def close(self, *, wait: bool = True) -> None:
        """Stop once the attempts that are due have been made, or have had their time."""
        self._looked_at = -math.inf
        if delivery := self._deliveries.pop(os.getpid(), None):
            delivery.close(wait=wait)


class Delivery(threading.Thread):
    """`foreign` has, for each notice of another agent, the time until which to pass it over."""

    def __init__(self, agent: Settings, store: Store, threads: Threads, foreign: dict[str, float]) -> None:
        super().__init__(name="toolbound-notify", daemon=True)
        self._agent, self._store, self._threads, self._foreign = agent, store, threads, foreign
        self._attempts: dict[str, tuple[float, asyncio.Task[None]]] = {}
        # Likewise, for those that another process has, or that could not be read.
        self._resting: dict[str, float] = {}
        self._hung = Hung()
        self._is_failing, self._retried_at = False, -math.inf
        self._loop, self._woken = asyncio.new_event_loop(), asyncio.Event()
        self._loop.set_default_executor(Pool(thread_name_prefix="toolbound-pool"))
        # The lock guards what follows, which other threads set.
        self._lock = threading.RLock()
        self._home: asyncio.AbstractEventLoop | None = None
        self._has_news = self._is_closing = self._has_ended = False
        self._patient_until = 0.0
        self._caught_up = threading.Event()

    def wake(self, patience: float) -> bool:
        """Returns False if it has ended."""
        with self._lock:
            if self._has_ended:
                return False
            with suppress(RuntimeError):
                self._home = asyncio.get_running_loop()
            self._has_news, self._patient_until = True, max(self._patient_until, time.monotonic() + patience)
            self._caught_up.clear()
            self._loop.call_soon_threadsafe(self._woken.set)
        # Unlike ours, this thread keeps the interpreter alive, so a script that ends here is still heard.
        threading.Thread(target=self._caught_up.wait, args=[patience], name="toolbound-notify", daemon=False).start()
        return True

    def close(self, *, wait: bool) -> None:
        with self._lock:
            self._is_closing = True
            if not self._has_ended:
                self._loop.call_soon_threadsafe(self._woken.set)
        if wait and self.is_alive() and self is not threading.current_thread():
            self.join(_OWN_SECONDS + _OTHERS_SECONDS)

    def run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            try:
                runner.run(self._work())
            finally:
                with self._lock:
                    self._has_ended = True
        self._caught_up.set()

    async def _work(self) -> None:
        while True:
            self._has_news = False
            self._woken.clear()
            waits = await self._start_due()
            with self._lock:
                is_idle = not (self._attempts or self._has_news or self._woken.is_set())
                left = self._patient_until - time.monotonic() if self._is_closing else math.inf
                self._has_ended = left <= 0 or (is_idle and (self._is_closing or not waits))
                if self._has_ended:
                    return
                if is_idle:
                    self._caught_up.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), min([*waits, left, _LOOK_SECONDS]))

    async def _start_due(self) -> list[float]:
        """Start the attempts that are due. Returns the seconds after which there may be more to do."""
        now = time.monotonic()
        for passed_over in (self._resting, self._foreign):
            for id in [id for id, until in list(passed_over.items()) if until <= now]:
                passed_over.pop(id, None)
        quick = [began + _QUICK_SECONDS - now for began, _ in self._attempts.values() if began + _QUICK_SECONDS > now]
        room = min(_QUICK_AT_ONCE - len(quick), _MOST_AT_ONCE - len(self._attempts))
        try:
            without = {*self._attempts, *self._resting, *self._foreign}
            upcoming = await self._store.outbox.upcoming(self._agent.name, room, without) if room else []
        except JournalError as error:
            log.log_dispatch("the notices could not be read", None, error)
            return [_LOOK_SECONDS]
        waits = [*quick, *(until - now for until in self._resting.values())]
        for notice in upcoming[:room]:
            is_spaced = notice.attempts and self._is_failing
            if (wait := max(notice.wait, self._retried_at + _FAILING_SECONDS - now if is_spaced else 0)) > 0:
                waits.append(wait)
                continue
            self._retried_at = now if notice.attempts else self._retried_at
            self._attempts[notice.id] = now, (task := asyncio.create_task(self._attempt(notice)))
            task.add_done_callback(partial(self._attempted, notice.id))
            waits.append(_QUICK_SECONDS)
        return waits

    def _attempted(self, id: str, task: object) -> None:
        del self._attempts[id]
        self._woken.set()

    async def _attempt(self, notice: NoticeRow) -> None:
        try:
            await self._deliver(notice)
        except RunNotFound:
            pass
        except Exception as error:
            log.log_dispatch("a notice could not be read, and will be tried again", notice.run_id, error)
            self._resting[notice.id] = time.monotonic() + 10 * FIRST_PAUSE_SECONDS

    async def _deliver(self, notice: NoticeRow) -> None:
        outbox = self._store.outbox
        # Reading the run expires its overdue calls, and that drops their notices.
        state = (await self._store.read_alone(notice.run_id)).state
        if not self._agent.owns(state):
            self._foreign[notice.id] = time.monotonic() + _FOREIGN_SECONDS
            return
        shown = notice_view(notice, state, self._agent.console_url)
        async with outbox.claim(notice) as is_ours:
            if not is_ours:
                self._resting[notice.id] = time.monotonic() + FIRST_PAUSE_SECONDS
            elif shown is None or await self._send(shown):
                await outbox.remove(notice)
            else:
                await outbox.put_off(notice)

    async def _send(self, shown: Json) -> bool:
        run_id = shown["run_id"]
        try:
            if self._hung.is_full:
                raise TimeoutError("Too many of its calls have never returned.")
            async with asyncio.timeout(HOOK_SECONDS):
                await self._threads.call(self._notify, shown, hung=self._hung)
        except (Exception, Interrupt) as error:
            cause = error if isinstance(error, Exception) else RuntimeError(f"It raised {error.__cause__!r}.")
            log.log_dispatch("notify failed, and will be tried again", run_id, cause)
            self._is_failing = True
        else:
            self._is_failing = False
        return not self._is_failing

    def _notify(self, shown: Json) -> object:
        assert self._agent.notify is not None
        result = self._agent.notify(shown)
        return self._at_home(result) if inspect.isawaitable(result) else result

    async def _at_home(self, sending: Awaitable[object]) -> None:
        """An async `notify` may use connections of the loop that the runs are on, so it goes there while that turns."""
        if not (self._home and self._home.is_running()):
            await sending
            return
        # `call` keeps a `SystemExit` or the like from ending that loop.
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._threads.call(_awaited, sending), self._home))


async def _awaited(work: Awaitable[object]) -> object:
    return await work
