"""A stored conversation, as users see it."""

from decimal import Decimal
from functools import cached_property
from typing import Generic

from toolbound._core import money
from toolbound._core.text import copied
from toolbound._core.values import Caller, Json, Usage
from toolbound._runtime.histories import whole_transcript
from toolbound._runtime.run import OutputT, Run, state_of


class Conversation(Generic[OutputT]):
    """A snapshot of a stored conversation, as `agent.conversation` returns it.

    Attributes:
        id: The conversation's id.
        caller: The `Caller` who owns it, or `None`.
        runs: All its runs, on every branch, oldest first.
        usage: The tokens of all its runs.
        cost: The cost of all its runs in US dollars, or `None` if the cost of any run is not known.
    """

    def __init__(self, runs: list[Run[OutputT]], end: Run[OutputT]) -> None:
        self._end = end
        self.id: str = runs[-1].conversation
        self.caller: Caller | None = runs[-1].caller
        self.runs: list[Run[OutputT]] = runs
        self.usage: Usage = sum((run.usage for run in runs), Usage())
        self.cost: Decimal | None = money.total(run.cost for run in runs)

    @cached_property
    def messages(self) -> list[Json]:
        """The full transcript up to the latest run, never compacted. For another branch, use that run's `messages`."""
        return [copied(message) for message in whole_transcript(state_of(self._end))]

    def __repr__(self) -> str:
        return f"<Conversation {self.id}, {len(self.runs)} runs>"
