"""Shares a limited number of places between callers, so that no caller or tenant can hold them all."""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Mapping
from contextvars import Context, copy_context
from typing import Self

from toolbound._core.values import Identity

# With fewer places, keeping one free would take a third or more from a caller who is alone.
_FEWEST_SHARED = 4


def group_of(caller: Identity) -> Identity:
    """Whom a caller shares with: its tenant. One without a tenant stands alone."""
    return caller if caller.tenant is None else Identity(tenant=caller.tenant)


class SharedPlaces:
    """Counts who holds the places. The more of them a caller holds, the more it must leave free.

    A caller leaves about the square root of what it holds. So one who is alone gets nearly all of them, and a place
    that comes free is open first to those who hold few. A tenant leaves a little less than that, so that its other
    callers have room beside a busy one.
    """

    def __init__(self, most: int) -> None:
        self.most = most
        self.taken = 0
        self._by_caller: Counter[Identity] = Counter()
        self._by_group: Counter[Identity] = Counter()

    @classmethod
    def dealt(cls, most: int, wanted: Mapping[Identity, int]) -> Self:
        """The places that these numbers of runs would hold. If they are too many, their callers take turns."""
        # Runs that come due together may be just enough to fill every place, which one caller can never do.
        if sum(wanted.values()) < most:
            return cls._holding(most, wanted)
        places, turns = cls(most), deque(wanted)
        while turns:
            caller = turns.popleft()
            if places._by_caller[caller] < wanted[caller] and places.has_room(caller):
                places.take(caller)
                turns.append(caller)
        return places

    @classmethod
    def _holding(cls, most: int, held: Mapping[Identity, int]) -> Self:
        places = cls(most)
        for caller, count in held.items():
            places.take(caller, count)
        return places

    def copy(self) -> Self:
        return self._holding(self.most, self._by_caller)

    def held_by(self, caller: Identity) -> tuple[int, int]:
        """How many places the caller's group holds, and how many of those are its own."""
        return self._by_group[group_of(caller)], self._by_caller[caller]

    def has_room(self, caller: Identity, after: int = 0) -> bool:
        """Whether the caller may take a place, `after` it has taken so many others."""
        free = self.most - self.taken - after
        if free <= 0 or self.most < _FEWEST_SHARED:
            return free > 0
        groups, own = self.held_by(caller)
        return free**2 >= own + after and 2 * free**2 >= groups + after

    def take(self, caller: Identity, count: int = 1) -> None:
        self.taken += count
        for holders, holder in ((self._by_caller, caller), (self._by_group, group_of(caller))):
            holders[holder] += count
            if not holders[holder]:
                del holders[holder]

    def give_back(self, caller: Identity) -> None:
        self.take(caller, -1)


class Workload:
    """The runs that this process works on, each in a place and a task of its own, and those that wait for a place.

    Attributes:
        is_open: Whether runs may start. The sweep finds those that were turned away.
    """

    def __init__(self, most: int, work: Callable[[str, Identity], Awaitable[float | None]]) -> None:
        self.places = SharedPlaces(most)
        self.is_open = True
        self._work = work
        self._tasks: dict[str, asyncio.Task[float | None]] = {}
        self._woken_again: set[str] = set()
        # Each caller's runs, oldest first. The caller who has gone longest without a place comes first. A run keeps the
        # context in which it was woken, or it would get the context variables of the run whose place it takes.
        self._waiting: dict[Identity, dict[str, Context]] = {}

    def can_start(self, run_id: str, caller: Identity) -> bool:
        return self.is_open and run_id not in self._tasks and self.places.has_room(caller)

    def start(self, run_id: str, caller: Identity) -> "asyncio.Task[float | None] | None":
        """The task that works on the run. None if its caller has no room, in which case it starts in its turn."""
        if run_id in self._tasks:
            self._woken_again.add(run_id)
        elif self.can_start(run_id, caller):
            self._begin(run_id, caller)
        elif self.is_open:
            self._waiting.setdefault(caller, {})[run_id] = copy_context()
        return self._tasks.get(run_id)

    def _begin(self, run_id: str, caller: Identity) -> None:
        self.places.take(caller)
        task = asyncio.create_task(self._in_place(run_id, caller))
        # Nobody may be waiting for the task, and `work` has logged its failure.
        task.add_done_callback(lambda task: task.cancelled() or task.exception())
        self._tasks[run_id] = task

    async def _in_place(self, run_id: str, caller: Identity) -> float | None:
        try:
            result = await self._work(run_id, caller)
            while run_id in self._woken_again and self.is_open:
                self._woken_again.discard(run_id)
                result = await self._work(run_id, caller)
            return result
        finally:
            del self._tasks[run_id]
            self._woken_again.discard(run_id)
            self.places.give_back(caller)
            self._fill()

    def _fill(self) -> None:
        """Give the free places to waiting runs, first to those whose tenant and caller hold the fewest."""
        while with_room := [caller for caller in self._waiting if self.places.has_room(caller)]:
            caller = min(with_room, key=self.places.held_by)
            runs = self._waiting.pop(caller)
            run_id = next(iter(runs))
            context = runs.pop(run_id)
            if runs:
                self._waiting[caller] = runs
            context.run(self.start, run_id, caller)

    async def drain(self, seconds: float) -> None:
        """Start no more runs, give those at work some time to end, and hand back the rest."""
        self.is_open = False
        self._waiting.clear()
        # Let each task begin. One that is cancelled before that would never give its place back.
        await asyncio.sleep(0)
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=seconds)
        unfinished = list(self._tasks.values())
        for task in unfinished:
            task.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)
