"""Leases decide which process may work on a run.

A run has at most one owner, the process that holds its lease. Each new lease raises the run's epoch, and every append
checks the epoch. So an old owner that was presumed dead cannot add entries. The exception is in `interjections`.
"""

import asyncio
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import anyio

from toolbound._core.errors import JournalError, RunConflict
from toolbound._journal.at_fork import watch_forks
from toolbound._journal.database import Database, Execute
from toolbound._journal.reading import HAS_UNREAD, Summary

T = TypeVar("T")
# How soon an owner learns that its run was cancelled from elsewhere.
PULSE_SECONDS = 0.2


class RunHeld(RunConflict):
    """Another live process holds the run. The operation may succeed later."""


class Arrival(NamedTuple):
    """A request's place in its conversation's queue.

    Attributes:
        number: Later requests have higher numbers.
        heard: The last run whose ending its sender could know of, as in `Link`.
        is_served: No process waits for it. A worker starts it in its turn.
        is_moving: It resumes an overtaken run.
    """

    number: int
    heard: int | None
    is_served: bool = False
    is_moving: bool = False


@dataclass(eq=False)
class Lease:
    """A process's claim on a place in a conversation's queue, and then on a run. It starts with neither.

    Attributes:
        ticket: Its name in the queue.
        arrival: Its place in the queue, once it has one.
        is_enlisted: Its ticket may be in the queue, even if the transaction that put it there has failed.
        run: The number of the run that it holds.
        has_unread: That run's inbox had unread items when it was taken.
        is_unused: It came with a run that was submitted, and no work on that run has begun.
        on_cancel: Called, from any thread, once the run is cancelled elsewhere.
    """

    ticket: str = field(default_factory=partial(secrets.token_hex, 16))
    arrival: Arrival | None = None
    is_enlisted: bool = False
    run: int | None = None
    has_unread: bool = False
    epoch: int = 0
    owner: str = ""
    cancelled: bool = False
    is_unused: bool = False
    on_cancel: Callable[[], object] | None = None


class Leases:
    """The leases of one store. They count for as long as the database shows this process as alive."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._was_closed = False
        # This also runs at exit, so that a script that closes nothing leaves no file behind.
        weakref.finalize(self, _close, weakref.ref(self))
        self.after_fork(in_child=True)
        watch_forks(self)

    def before_fork(self) -> None:
        """Nothing to do: the database takes its own lock before a fork."""

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._held: set[Lease] = set()
            self._by_run: dict[int, Lease] = {}
            self._queued: set[str] = set()
            self._unreleased: set[Lease] = set()
            self._pulse: threading.Thread | None = None

    def lend(self, lease: Lease | None = None) -> "_Lent":
        """A context that gives this lease or an empty one, and releases whatever it holds when the block ends."""
        return _Lent(self, lease or Lease())

    async def give_back(self, lease: Lease) -> None:
        if lease in self._held:
            await self._uninterrupted(self.release, lease)

    async def acquire(self, function: Callable[..., T], *args: Any, flush: bool = True) -> T:
        """Call `function(execute, *args)` in a write transaction that gives a lease a run or a place in a queue."""

        def transaction() -> T:
            with self.database.transaction(write=True, flush=flush) as execute:
                return function(execute, *args)

        return await self._uninterrupted(transaction)

    async def _uninterrupted(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function on a database thread, and let it finish even if this task is cancelled.

        Otherwise a lease could be released before it was acquired, and would then stay held.
        """
        lock, left = threading.Lock(), [function]

        def once() -> Any:
            with lock:
                return left.pop()(*args) if left else None

        try:
            result: T = await self.database.run(once)
        except asyncio.CancelledError:
            # The first call may have been dropped, or be under way. This one takes its place, or waits for it.
            rest = asyncio.gather(self.database.run(once), return_exceptions=True)
            # The task may be cancelled again. Frameworks built on anyio do so at every await.
            with anyio.CancelScope(shield=True):
                while not rest.done():
                    with suppress(asyncio.CancelledError):
                        await asyncio.wait([rest])
            raise
        return result

    def enlist(self, execute: Execute, lease: Lease) -> None:
        """Keep the lease's ticket alive. Call this in the transaction that puts it into a queue."""
        self._hold(execute, lease)
        lease.is_enlisted = True
        self._queued.add(lease.ticket)

    def take(self, execute: Execute, lease: Lease, run: int) -> None:
        """Give the run to `lease`. The caller must have checked, in this transaction, that the run is free."""
        self._hold(execute, lease)
        query = f"SELECT epoch, must_stop, {HAS_UNREAD} FROM runs WHERE number = ?"
        epoch, cancel, has_unread = execute(query, [run]).fetchone()
        lease.run, lease.epoch, lease.cancelled, lease.has_unread = run, epoch + 1, bool(cancel), bool(has_unread)
        self._by_run[run] = lease
        # An earlier lease on this run may have the same epoch, if its transaction was rolled back. Detach it from the
        # run, so that its pending release does not release the new lease.
        for earlier in list(self._unreleased):
            earlier.run = None if earlier.run == run else earlier.run
        execute("UPDATE runs SET owner = ?, epoch = ? WHERE number = ?", [lease.owner, lease.epoch, run])

    def _hold(self, execute: Execute, lease: Lease) -> None:
        with self.database.lock:
            self._held.add(lease)
            if self._pulse is None:
                self._pulse = threading.Thread(target=self._beat, name="toolbound-pulse", daemon=True)
                self._pulse.start()
        lease.owner = self.database.owner(execute)

    def holds(self, run: int) -> bool:
        return run in self._by_run

    def is_held(self, execute: Execute, run: int, owner: str | None) -> bool:
        return owner is not None and (self.holds(run) or self.database.is_alive(execute, owner))

    def require_free(self, execute: Execute, run: Summary) -> None:
        if self.is_held(execute, run.number, run.owner):
            raise RunHeld(f"Run {run.id} is held by a process that is still alive. Wait for it, or cancel the run.")

    def is_waiting(self, execute: Execute, ticket: str, owner: str) -> bool:
        return ticket in self._queued or self.database.is_alive(execute, owner)

    def release(self, lease: Lease) -> None:
        self._unreleased.add(lease)
        with suppress(JournalError):
            self._release_all()
        self.drop(lease)

    def _release_all(self) -> None:
        """Release the leases that are pending release.

        A failure is retried at each pulse, because our other leases keep this process looking alive.
        """
        for lease in list(self._unreleased):
            with self.database.transaction(write=True) as execute:
                if lease.is_enlisted:
                    execute("DELETE FROM queue WHERE ticket = ?", [lease.ticket])
                if lease.run is not None:
                    # The epoch 0 tells others that the run waits for a worker, and has not lost one.
                    query = "UPDATE runs SET owner = NULL, epoch = ? WHERE number = ? AND epoch = ? AND owner = ?"
                    execute(query, [0 if lease.is_unused else lease.epoch, lease.run, lease.epoch, lease.owner])
            self._unreleased.discard(lease)

    def drop(self, lease: Lease) -> None:
        """Forget a lease that the database has already released."""
        with self.database.lock:
            self._held.discard(lease)
            self._queued.discard(lease.ticket)
            if lease.run is not None and self._by_run.get(lease.run) is lease:
                del self._by_run[lease.run]
            # A lease that could not be released must not look alive for as long as this process.
            if (self._unreleased or self._was_closed) and not self._held:
                self.database.disown()

    def close(self) -> None:
        """From now on, look alive only while there is a lease."""
        with self.database.lock:
            self._was_closed = True
            if not self._held:
                self.database.disown()

    def _beat(self) -> None:
        """Renew leases and check for cancellations. This has its own thread, so a busy event loop cannot delay it."""
        while True:
            time.sleep(PULSE_SECONDS)
            with self.database.lock:
                if not self._held:
                    self._pulse = None
                    return
            with suppress(JournalError):
                self.database.on_pulse()
                self._release_all()
                with self.database.transaction(write=False) as execute:
                    cancelled = execute("SELECT number FROM runs WHERE must_stop = 1", []).fetchall()
                for (run,) in cancelled:
                    if (lease := self._by_run.get(run)) and lease.on_cancel:
                        lease.on_cancel()


@dataclass
class _Lent:
    leases: Leases
    lease: Lease

    async def __aenter__(self) -> Lease:
        return self.lease

    async def __aexit__(self, *_: object) -> None:
        await self.leases.give_back(self.lease)


def _close(reference: "weakref.ref[Leases]") -> None:
    if leases := reference():
        leases.close()
