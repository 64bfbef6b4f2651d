"""The tree of a run and its sub-agents. It is stored as one run: one list of entries, one lease, one number."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Self

from toolbound._core.calls import Calls
from toolbound._core.entries import Entry, Inside, Joined, Started
from toolbound._core.values import Call, Limits

# How many sub-agents may work inside one another.
DEEPEST = 5


class Tree:
    """The part of a run's `State` that knows its sub-agents. No call id occurs twice in a tree.

    Attributes:
        above: For a sub-agent's run, the run that has called it. `call_id` is that call's.
        children: The runs of the sub-agents that it has called, by call id.
    """

    def __init__(self, above: Self | None, call_id: str) -> None:
        self.above = above
        self.call_id = call_id
        self.children: dict[str, Self] = {}
        self.calls = Calls()

    @property
    def is_sub_agent(self) -> bool:
        return self.above is not None

    @property
    def top(self) -> Self:
        return self.above.top if self.above else self

    @property
    def callers(self) -> list[tuple[Self, Call]]:
        """The runs above this one, nearest first, each with the call that leads here."""
        return [(self.above, self.above.calls[self.call_id]), *self.above.callers] if self.above else []

    @property
    def family(self) -> list[Self]:
        """This run, and its sub-agents at any depth."""
        return [self, *(run for child in self.children.values() for run in child.family)]

    def every_call(self) -> Iterator[tuple[Self, Call]]:
        """Each call with the run that made it, in order. A sub-agent's calls follow the call that started it."""
        for call in self.calls.all.values():
            yield self, call
            if child := self.children.get(call.id):
                yield from child.every_call()

    def owner_of(self, call_id: str) -> Self:
        """The run that made the call, or this run if the id is unknown."""
        if call_id in self.calls.all:
            return self
        return next((run for run in self.family if call_id in run.calls.all), self)

    def calls_with(self, call_id: str) -> Calls:
        return self.owner_of(call_id).calls

    def call(self, call_id: str) -> Call:
        return self.calls_with(call_id)[call_id]

    def find(self, call_id: str) -> Call | None:
        return self.calls_with(call_id).all.get(call_id)

    def sub_agent_of(self, call_id: str) -> Self | None:
        """The run that a call has started, if it has."""
        return self.owner_of(call_id).children.get(call_id)

    def wrapped(self, entry: Entry) -> Entry:
        """This run's entry as the top-level run stores it. A user's message is never wrapped."""
        return Inside(self.call_id, entry) if self.above and not isinstance(entry, Inside | Joined) else entry

    def opened(self, entry: Entry) -> tuple[Self, Entry]:
        """Undo `wrapped`: the run that an entry is about, and the bare entry.

        A sub-agent's start stays wrapped until it has been applied, since there is no such run before.
        """
        if isinstance(entry, Inside) and (child := self.sub_agent_of(entry.call_id)):
            return child, entry.entry
        return self, entry


def starting(call_id: str, started: Started) -> Entry:
    """The entry with which a call starts its sub-agent."""
    return Inside(call_id, started)


def within(own: Limits, above: Limits) -> Limits:
    """A sub-agent's limits: the lower of its own and its parent's. It keeps its own `wrap_up` and `context`."""
    names = [field.name for field in fields(Limits) if field.name not in ("wrap_up", "context")]
    given = {name: [bound for each in (own, above) if (bound := getattr(each, name)) is not None] for name in names}
    return replace(own, **{name: min(found) for name, found in given.items() if found})
