"""The interfaces through which the loop stores its run and counts its rates: in a journal, or in memory."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, Protocol, TypeVar

from toolbound._core.charges import Charge
from toolbound._core.entries import Doubts, Entry, Started
from toolbound._core.gate import Candidate
from toolbound._core.inbox import InboxItem
from toolbound._core.ledger import Ledger, Lookup
from toolbound._core.state import State

T = TypeVar("T")


class Rates(Protocol):
    async def within_rate(self, charge: Charge, *, spend: bool) -> bool:
        """Whether the rate limit allows the charge. With `spend`, also count the charge, atomically."""


class Writers(NamedTuple):
    """The record of the writes behind a run's history.

    Attributes:
        runs: The newest runs that wrote, and those with a write that is unsettled or waits. The oldest comes first.
        more: How many writes the other runs made.
        first: The start of the oldest run, whose history may come from outside.
        doubts: The ledger's `standing_doubts`.
    """

    runs: list[State]
    more: int
    first: Started
    doubts: Doubts


class Recorder(Rates, Protocol):
    """One run, in a journal or in memory. The rates of its calls are counted in the same place.

    Attributes:
        worked: The run's working time so far, in seconds.
        is_durable: The run outlives this process, so it can wait for a decision, and be resumed.
        interjected: The calls that someone else has decided or answered while we held the run, until the loop takes
            them out before it chooses a step. What was planned for them before no longer holds.
    """

    state: State
    worked: float
    is_durable: bool
    interjected: set[str]

    @property
    def has_unread(self) -> bool:
        """Whether the conversation's inbox had unread items at the last append."""

    def on_cancel(self, cancel: Callable[[], object]) -> None:
        """Have `cancel` called, from any thread, once the run is cancelled elsewhere."""

    async def consult(self, call: Lookup, judge: Callable[[Ledger], T]) -> T:
        """Call `judge` with the ledger as it is now, or as much of it as bears on this call."""

    async def writers(self, most: int) -> Writers:
        """`most` is how many writes are wanted."""

    async def give_back(self, charge: Charge) -> None:
        """Refund the charge of a call that did not start. A call counts once, however often it was charged."""

    async def still_making(self, call_id: str, end: Future[None]) -> Future[None]:
        """Let all know that a write which we have given up on goes on until `end`. The result says when they know."""

    async def unread(self) -> list[InboxItem]:
        """The inbox's unread items for this run. `append` checks again that an item is unread and for this run."""

    async def catch_up(self) -> None:
        """Apply to `state` what others have interjected. `append` does so too, and the two must not overlap."""

    async def append(
        self, entry: Entry, worked: float, candidate: Candidate | None = None, *, unless_joined: bool = False
    ) -> bool:
        """Store an entry's `Commit` and apply it to `state`. Returns False if the run may no longer take that step.

        A run that was cancelled elsewhere may not start a write, or end in a resumable state. With `candidate`, the
        entry starts that write, and is refused if a new doubt has appeared. With `unless_joined`, the entry is refused
        if there is an unread message from the user. An `interjected` call can have no entry, nor be waited for.
        """
