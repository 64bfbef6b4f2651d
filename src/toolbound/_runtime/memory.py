"""The record of a run that has no journal."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from toolbound._core.conversation import Conversation
from toolbound._core.entries import Doubts, Entry, LateResultsRead, Settled, Started, ToolFacts
from toolbound._core.errors import IllegalEntry
from toolbound._core.gate import Candidate, open_doubt
from toolbound._core.inbox import InboxItem, late_result
from toolbound._core.recorder import Charge, Rates
from toolbound._core.state import Position, State
from toolbound._runtime.histories import conversation_up_to

Opening = Callable[[State | None, list[InboxItem]], tuple[str, Started]]

# Runs in memory are numbered from here. They may continue a journal's runs, whose marks carry that journal's numbers.
_ABOVE_ANY_JOURNAL = 2**62


class SharedConversation:
    """The marks and letters that the runs of one in-memory conversation share, across threads."""

    def __init__(self, value: Conversation | None = None, letters: list[InboxItem] | None = None) -> None:
        self.value, self.letters = value or Conversation(), letters or []
        self.lock = threading.Lock()

    def of(self, run: State, next_tools: Mapping[str, ToolFacts]) -> "SharedConversation":
        """Return this object, filled from `run` if it is still empty, as it is for a run loaded from a journal."""
        with self.lock:
            if not self.value.runs:
                self.value = conversation_up_to(run, next_tools)
        return self

    def doubts_after(self, run: State) -> Doubts:
        with self.lock:
            return self.value.doubts_after(run.position.number)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedConversation, (self.value, self.letters)


class MemoryRecorder:
    """The `Recorder` for a run without a journal."""

    worked = 0.0
    is_durable = False

    def __init__(self, shared: SharedConversation, opening: Opening, parent: State | None, rates: Rates) -> None:
        self._shared, self._rates = shared, rates
        self._charged: set[Charge] = set()
        letters = list(shared.letters)
        conversation, started = opening(parent, letters)
        with shared.lock:
            number = max([_ABOVE_ANY_JOURNAL, *shared.value.runs]) + 1
            self.state = State(started, Position(conversation, number, parent))
            shared.value.apply(self.state, started)
            shared.letters = [letter for letter in shared.letters if letter not in letters]

    @property
    def has_unread(self) -> bool:
        return bool(self._shared.letters)

    async def letters(self) -> list[InboxItem]:
        return list(self._shared.letters)

    def on_cancel(self, cancel: Callable[[], object]) -> None:
        """Nothing to do: no other process can cancel a run that is in memory."""

    async def conversation(self, candidate: Candidate) -> Conversation:
        with self._shared.lock:
            return self._shared.value.bearing_on(candidate.tool, candidate.fingerprints)

    async def within_rate(self, charge: Charge, *, spend: bool) -> bool:
        has_room = charge in self._charged or await self._rates.within_rate(charge, spend=spend)
        if has_room and spend:
            self._charged.add(charge)
        return has_room

    async def give_back(self, charge: Charge) -> None:
        """Do nothing, because the limiter has no refunds. Without a journal, no message can supersede a call anyway."""

    async def append(
        self, entry: Entry, worked: float, candidate: Candidate | None = None, *, unless_joined: bool = False
    ) -> bool:
        return self._append(entry, candidate)

    def settle(self, entry: Settled) -> None:
        """Record the result of a write that finished after its run ended."""
        with suppress(IllegalEntry):
            self._append(self.state.owner_of(entry.call_id).wrapped(entry), None)

    def _append(self, entry: Entry, candidate: Candidate | None) -> bool:
        shared, state = self._shared, self.state
        with shared.lock:
            state.check(entry)
            if candidate and open_doubt(state.owner_of(candidate.call_id), candidate, shared.value):
                return False
            if isinstance(entry, LateResultsRead):
                shared.letters = [letter for letter in shared.letters if letter.number not in entry.letters]
            if late := late_result(state, entry):
                shared.letters = [
                    *shared.letters,
                    InboxItem(hash((state.position.number, len(state.entries))), late=late),
                ]
            shared.value.apply(state, entry)
            state.apply(entry)
        return True


if TYPE_CHECKING:
    from limits.strategies import MovingWindowRateLimiter


class MemoryRates:
    """`Rates` for the runs of one agent, in whichever threads they run."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._limiter: MovingWindowRateLimiter | None = None

    async def within_rate(self, charge: Charge, *, spend: bool) -> bool:
        # An agent whose tools have no rate need not load these.
        from limits import RateLimitItemPerSecond
        from limits.storage import MemoryStorage
        from limits.strategies import MovingWindowRateLimiter

        with self._lock:
            self._limiter = self._limiter or MovingWindowRateLimiter(MemoryStorage())
        ask = self._limiter.hit if spend else self._limiter.test
        return ask(RateLimitItemPerSecond(charge.amount, charge.seconds), charge.subject, repr(charge.caller))
