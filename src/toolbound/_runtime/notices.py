"""Delivers the stored notices to the agent's `notify`, in a task of its own so that no run waits for it."""

import asyncio
import contextvars
import threading
import time
from contextlib import suppress
from functools import partial
from urllib.parse import quote

from toolbound._audit import Masker, behind_reasons, call_view, moment
from toolbound._core.errors import JournalError, RunNotFound
from toolbound._core.state import State
from toolbound._core.text import copied, shorten, text_of
from toolbound._core.values import Identity, Json
from toolbound._journal.notices import FIRST_PAUSE_SECONDS, NoticeRow
from toolbound._journal.store import Store
from toolbound._runtime import log
from toolbound._runtime.settings import HOOK_SECONDS, Settings
from toolbound._threads import Hung, Interrupt, Threads

_AT_ONCE = 16
_LONGEST_REQUEST = 2000
# How long a process that is ending goes on with first attempts. The rest is left for the next one.
_LAST_SECONDS = 5.0
_LONGEST_SLEEP_SECONDS = 3.0
# Only its entries say whose an unnamed run is. Another agent's notice is looked at this rarely.
_FOREIGN_SECONDS = 600.0


class Notifier:
    """Has a `Delivery` for each event loop, for as long as any notice is left."""

    def __init__(self, agent: Settings, threads: Threads) -> None:
        self._agent, self._threads = agent, threads
        self._deliveries: dict[asyncio.AbstractEventLoop, Delivery] = {}
        self._foreign: dict[str, float] = {}

    def wake(self, after: State | None = None) -> None:
        """Deliver what is due. `after` is a run that has just ended or begun to wait."""
        if self._agent.notify is None or self._agent.journal is None:
            return
        loop = asyncio.get_running_loop()
        if not (delivery := self._deliveries.get(loop)) or delivery.task.done():
            delivery = self._deliveries[loop] = Delivery(self._agent, self._agent.journal, self._threads, self._foreign)
            delivery.task.add_done_callback(lambda _: self._forget(loop))
        delivery.wake(holds_exit=bool(after and (after.ended.is_resumable or after.unsettled)))

    def _forget(self, loop: asyncio.AbstractEventLoop) -> None:
        if (delivery := self._deliveries.get(loop)) and delivery.task.done():
            del self._deliveries[loop]

    async def close(self) -> None:
        if delivery := self._deliveries.get(asyncio.get_running_loop()):
            # A task that is cancelled before its first step would not make its last attempts.
            await asyncio.sleep(0)
            delivery.task.cancel()
            await asyncio.wait([delivery.task])


class Delivery:
    """`foreign` has, for each notice of another agent, the time until which to pass it over."""

    def __init__(self, agent: Settings, store: Store, threads: Threads, foreign: dict[str, float]) -> None:
        self._agent, self._store, self._threads, self._foreign = agent, store, threads, foreign
        self._attempts: dict[str, asyncio.Task[None]] = {}
        # Likewise, for those that another process has, or that could not be read.
        self._resting: dict[str, float] = {}
        self._hung = Hung()
        self._woken = asyncio.Event()
        self._caught_up = threading.Event()
        # It outlives the run that woke it, and serves other callers' runs too, so it takes none of that run's context.
        self.task = asyncio.create_task(self._work(), name="toolbound notify", context=contextvars.Context())

    def wake(self, *, holds_exit: bool) -> None:
        self._woken.set()
        if holds_exit:
            # A sync agent's loop is in a daemon thread. This one is not, so a script that ends here is still heard.
            self._caught_up.clear()
            threading.Thread(
                target=self._caught_up.wait, args=[_LAST_SECONDS], name="toolbound-notify", daemon=False
            ).start()

    async def _work(self) -> None:
        try:
            while (seconds := await self._start_due()) is not None:
                if not (self._attempts or self._woken.is_set()):
                    self._caught_up.set()
                timer = asyncio.get_running_loop().call_later(seconds, self._woken.set)
                try:
                    await self._woken.wait()
                finally:
                    timer.cancel()
        except asyncio.CancelledError:
            await self._finish()
            raise
        finally:
            self._caught_up.set()

    async def _start_due(self, *, is_last: bool = False) -> float | None:
        """Start the attempts that are due. Returns the seconds until the next look, or None if nothing is left."""
        self._woken.clear()
        for passed_over in (self._resting, self._foreign):
            for id in [id for id, until in list(passed_over.items()) if until <= time.monotonic()]:
                passed_over.pop(id, None)
        try:
            without = {*self._attempts, *self._resting, *self._foreign}
            upcoming = await self._store.outbox.upcoming(self._agent.name, _AT_ONCE - len(self._attempts), without)
        except JournalError as error:
            log.log_dispatch("the notices could not be read", None, error)
            return _LONGEST_SLEEP_SECONDS
        waits = [until - time.monotonic() for until in self._resting.values()]
        for notice in upcoming:
            # The end of a loop also cancels an attempt that has just begun.
            if notice.wait > 0 and not (is_last and notice.attempts == 1):
                waits.append(notice.wait)
            elif len(self._attempts) < _AT_ONCE:
                self._attempts[notice.id] = asyncio.create_task(self._attempt(notice), name="toolbound notify")
                self._attempts[notice.id].add_done_callback(partial(self._attempted, notice.id))
        is_done = not (waits or self._attempts or self._woken.is_set())
        return None if is_done else min([*waits, _LONGEST_SLEEP_SECONDS])

    async def _finish(self) -> None:
        cancelled = [task for task in self._attempts.values() if task.cancelling()]
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_SECONDS):
                await asyncio.gather(*cancelled, return_exceptions=True)
                await self._start_due(is_last=True)
                await asyncio.gather(*self._attempts.values(), return_exceptions=True)

    async def _attempt(self, notice: NoticeRow) -> None:
        try:
            await self._deliver(notice)
        except RunNotFound:
            pass
        except Exception as error:
            log.log_dispatch("a notice could not be read, and will be tried again", notice.run_id, error)
            self._resting[notice.id] = time.monotonic() + 10 * FIRST_PAUSE_SECONDS

    def _attempted(self, id: str, task: object) -> None:
        del self._attempts[id]
        self._woken.set()

    async def _deliver(self, notice: NoticeRow) -> None:
        outbox = self._store.outbox
        # Reading the run expires its overdue calls, and that drops their notices.
        state = (await self._store.read_alone(notice.run_id)).state
        if not self._agent.owns(state):
            self._foreign[notice.id] = time.monotonic() + _FOREIGN_SECONDS
            return
        shown = await self._threads.run(_shown, notice, state, self._agent.console_url)
        async with outbox.claim(notice) as is_ours:
            if not is_ours:
                self._resting[notice.id] = time.monotonic() + FIRST_PAUSE_SECONDS
            elif shown is None or await self._send(shown):
                await outbox.remove(notice)
            else:
                await outbox.put_off(notice)

    async def _send(self, shown: Json) -> bool:
        assert self._agent.notify is not None
        run_id = shown["run_id"]
        try:
            if self._hung.is_full:
                raise TimeoutError("Too many of its calls have never returned.")
            async with asyncio.timeout(HOOK_SECONDS):
                await self._threads.call(self._agent.notify, shown, hung=self._hung)
        except (Exception, Interrupt) as error:
            cause = error if isinstance(error, Exception) else RuntimeError(f"It raised {error.__cause__!r}.")
            log.log_dispatch("notify failed, and will be tried again", run_id, cause)
            return False
        return True


def _shown(notice: NoticeRow, state: State, console_url: str | None) -> Json | None:
    """The notice as `notify` gets it, or None if nobody is needed any more."""
    masker, caller = Masker(state), Identity.of(state.settings.caller)
    shown: Json = {
        "id": notice.id,
        "type": notice.type,
        "timestamp": moment(notice.created),
        "run_id": state.id,
        "conversation": state.position.conversation,
        "agent": state.started.agent,
        "caller": caller.id,
        "tenant": caller.tenant,
        "request": shorten(masker.text(text_of(state.transcript.prompt["content"])), _LONGEST_REQUEST),
        "link": f"{(console_url or '').rstrip('/')}/#/runs/{quote(state.id, safe='', errors='replace')}",
        "call_id": None,
        "tool": None,
        "input": None,
    }
    if notice.type == "run.stopped":
        error = state.ended.error
        return shown | {"reasons": ["api_error"], "error": error and masker.text(error.message)}
    calls = state.pending if notice.type == "call.waiting" else state.unsettled
    if not (call := next((call for call in calls if call.id == notice.call_id), None)):
        return None
    call = masker.call(state, call)
    view, until = call_view(call), state.calls_with(call.id).until.get(call.id)
    shown |= {
        "call_id": call.id,
        "tool": call.name,
        "input": call.input,
        "reasons": list(call.reasons or [call.reason]),
    }
    shown |= {name: view[name] for name in ("arguments", "cause", "question") if name in view} | behind_reasons(call)
    if notice.type == "call.waiting":
        shown["expires"] = until and moment(until)
    result: Json = copied(shown)
    return result
