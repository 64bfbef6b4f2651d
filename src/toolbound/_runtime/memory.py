"""The record of a run that has no journal."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from toolbound._core.charges import Charge
from toolbound._core.commit import Commit, Handover, Snapshot, commit_of, hand_over
from toolbound._core.entries import Ended, Entry, Settled, Started, WriteId
from toolbound._core.errors import IllegalEntry, RunConflict
from toolbound._core.gate import Candidate, open_doubts
from toolbound._core.inbox import InboxItem
from toolbound._core.ledger import Ledger, Link, Lookup
from toolbound._core.recorder import Writers
from toolbound._core.state import Position, State
from toolbound._runtime.memory_rates import MemoryRates
from toolbound._tools.sensitive import Secrets

T = TypeVar("T")
Opening = Callable[[State | None, list[InboxItem]], tuple[str, Started]]

# Runs in memory are numbered from here. They may continue a journal's runs, whose rows carry that journal's numbers.
_ABOVE_ANY_JOURNAL = 2**62


def last_stored(run: State) -> State | None:
    """The run itself if a journal has stored it, or else the last such run before it."""
    return next((each for each in reversed(run.top.ancestry()) if each.position.number < _ABOVE_ANY_JOURNAL), None)


class MemoryStore:
    """The ledger and the inbox that the runs of one conversation share, across threads, where there is no journal."""

    def __init__(self, snapshot: Snapshot | None = None) -> None:
        self.ledger, self.inbox = snapshot or (Ledger(), [])
        self.lock = threading.Lock()
        self.making: dict[WriteId, list[Future[None]]] = {}

    def store(self, state: State, commit: Commit) -> None:
        """Store a step of a run, before it is applied. Hold `lock`."""
        number, entry = state.position.number, commit.entry
        if isinstance(entry, Started | Ended):
            parent = state.position.parent.position.number if state.position.parent else None
            self.ledger.runs[number] = Link(parent, parent, isinstance(entry, Ended) and entry.status == "answered")
        if not commit.is_shared:
            return
        self.ledger.remove(commit.removed)
        self.ledger.add(commit.adds(lambda _: self.ledger))
        if commit.read or commit.late:
            late = [InboxItem(hash((number, len(state.entries))), late=commit.late)] if commit.late else []
            self.inbox = [*(item for item in self.inbox if item.number not in commit.read), *late]

    def handover(self, state: State) -> Handover:
        with self.lock:
            return hand_over(state, Snapshot(self.ledger, self.inbox))

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryStore, (Snapshot(self.ledger, self.inbox),)


class MemoryRecorder:
    """The `Recorder` for a run without a journal."""

    worked = 0.0
    is_durable = False

    def __init__(self, memory: MemoryStore, opening: Opening, parent: State | None, rates: MemoryRates) -> None:
        self.memory, self._rates = memory, rates
        self.interjected: set[str] = set()
        items = memory.inbox
        conversation, started = opening(parent, items)
        secrets = parent.position.secrets.apart() if parent else Secrets()
        with memory.lock:
            memory.ledger.overtake()
            number = max(_ABOVE_ANY_JOURNAL, next(reversed(memory.ledger.runs), 0)) + 1
            self.state = State(started, Position(conversation, number, parent, time.time(), secrets))
            commit = commit_of(self.state, started)
            commit.read = tuple(item.number for item in items)
            memory.store(self.state, commit)

    @property
    def has_unread(self) -> bool:
        return bool(self.memory.inbox)

    async def unread(self) -> list[InboxItem]:
        return self.memory.inbox

    def on_cancel(self, cancel: Callable[[], object]) -> None:
        """Nothing to do: no other process can cancel a run that is in memory."""

    async def catch_up(self) -> None:
        """Nothing to do: nobody else can add to a run that is in memory."""

    async def consult(self, call: Lookup, judge: Callable[[Ledger], T]) -> T:
        with self.memory.lock, self._rates.lock:
            return judge(self._ledger(call.charges))

    def _ledger(self, charges: tuple[Charge, ...]) -> Ledger:
        return Ledger(self.memory.ledger.runs, self.memory.ledger.rows, self._rates.used(charges))

    async def writers(self, most: int) -> Writers:
        runs = self.state.ancestry()
        with self.memory.lock:
            return Writers(runs, 0, runs[0].started, self.memory.ledger.standing_doubts())

    async def within_rate(self, charge: Charge, *, spend: bool) -> bool:
        with self._rates.lock:
            return self._rates.within_rate(charge, spend=spend)

    async def give_back(self, charge: Charge) -> None:
        with self._rates.lock:
            self._rates.uncount([charge])

    async def still_making(self, call_id: str, end: Future[None]) -> Future[None]:
        self.memory.making.setdefault((self.state.position.number, call_id), []).append(end)
        return end

    async def append(
        self, entry: Entry, worked: float, candidate: Candidate | None = None, *, unless_joined: bool = False
    ) -> bool:
        return self._append(entry, candidate)

    async def is_being_made(self, run: int, call_id: str) -> bool:
        return any(not end.done() for end in self.memory.making.get((run, call_id), ()))

    async def unsettled_beside(self, run: State) -> list[State]:
        # A journal's runs are settled there, and never in our copy of them.
        return [each for each in run.ancestry()[:-1] if each.position.number > _ABOVE_ANY_JOURNAL and each.unsettled]

    async def settle_own(self, run: Position, run_id: str, entry: Settled) -> Settled:
        """Record the result of a write of this run, or of one before it, after that run has ended."""
        state = next(each for each in self.state.ancestry() if each.position.number == run.number)
        try:
            self._append(state.owner_of(entry.call_id).wrapped(entry), None, state)
        except IllegalEntry:
            raise RunConflict("The write is settled already.") from None
        return entry

    def _append(self, entry: Entry, candidate: Candidate | None, state: State | None = None) -> bool:
        memory, state = self.memory, state or self.state
        with memory.lock:
            state.check(entry)
            commit = commit_of(state, entry)
            if (candidate or commit.charged or commit.given_back) and not self._charge(state, commit, candidate):
                return False
            memory.store(state, commit)
            state.apply_checked(entry)
        return True

    def _charge(self, state: State, commit: Commit, candidate: Candidate | None) -> bool:
        """Count a step against its caps. Returns False, and counts nothing, if its write has become doubtful."""
        with self._rates.lock:
            if candidate and open_doubts(state.owner_of(candidate.call_id), candidate, self._ledger(commit.charged)):
                return False
            self._rates.uncount(commit.given_back)
            self._rates.count(commit.charged, state.id)
        return True
