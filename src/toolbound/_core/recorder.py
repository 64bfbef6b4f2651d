"""The interfaces through which the loop stores its run and counts its rates: in a journal, or in memory."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from toolbound._core.conversation import Conversation
from toolbound._core.entries import Entry
from toolbound._core.gate import Candidate
from toolbound._core.inbox import InboxItem
from toolbound._core.state import State
from toolbound._core.values import Identity


class Charge(NamedTuple):
    """One use of something that a caller may use `amount` times in any `seconds`.

    Attributes:
        subject: What is used.
        ticket: Names this use. A journal counts it once, however often and from whichever process it is charged.
    """

    caller: Identity
    subject: str
    amount: int
    seconds: int
    ticket: str


class Rates(Protocol):
    async def within_rate(self, charge: Charge, *, spend: bool) -> bool:
        """Whether the rate limit allows the charge. With `spend`, also count the charge, atomically."""


class Recorder(Rates, Protocol):
    """One run, in a journal or in memory. The rates of its calls are counted in the same place.

    Attributes:
        worked: The run's working time so far, in seconds.
        is_durable: The run outlives this process, so it can wait for a decision, and be resumed.
    """

    state: State
    worked: float
    is_durable: bool

    @property
    def has_unread(self) -> bool:
        """Whether the conversation had unread letters at the last append."""

    def on_cancel(self, cancel: Callable[[], object]) -> None:
        """Have `cancel` called, from any thread, once the run is cancelled elsewhere."""

    async def conversation(self, candidate: Candidate) -> Conversation:
        """The current state of the conversation, limited to what can affect this call."""

    async def give_back(self, charge: Charge) -> None:
        """Refund the charge of a call that did not start. A call counts once, however often it was charged."""

    async def letters(self) -> list[InboxItem]:
        """The unread letters for this run. `append` checks again that a letter is unread and for this run."""

    async def append(
        self, entry: Entry, worked: float, candidate: Candidate | None = None, *, unless_joined: bool = False
    ) -> bool:
        """Record an entry and apply it to `state`. Returns False if the run may no longer take that step.

        A run that was cancelled elsewhere may not start a write, or end in a resumable state. With `candidate`, the
        entry starts that write, and is refused if a new doubt has appeared. With `unless_joined`, the entry is refused
        if there is an unread message from the user.
        """
