"""A run in figures that can be added to those of other runs: as a whole, for each model, and for each tool."""

from collections import defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal, TypeAlias

from toolbound._core import money
from toolbound._core.entries import Replied, Rewritten
from toolbound._core.state import State
from toolbound._core.text import printable, shorten
from toolbound._core.values import Call, Usage

Kind: TypeAlias = Literal["run", "model", "tool"]
# Calls of tools that do not exist share this name, because the model could make up any number of names.
NO_SUCH_TOOL = "(no such tool)"
# A call that was denied or not run is not a failure: the guard did its job.
_FAILURES = ("invalid", "failed", "unknown")
_LONGEST_NAME = 200


@dataclass
class Tally:
    """Figures for a run, a model or a tool.

    `seconds` holds the run's working time, the time of each of the model's replies, or the time of each call.
    """

    rounds: int = 0
    usage: Usage = field(default_factory=Usage)
    cost: Decimal | None = money.NOTHING
    calls: int = 0
    failures: int = 0
    unsettled: int = 0
    seconds: list[float] = field(default_factory=list)

    def spend(self, entry: Replied | Rewritten) -> None:
        self.rounds += isinstance(entry, Replied)
        self.usage += entry.usage
        self.cost = money.total([self.cost, entry.cost])

    def count(self, call: Call, *, is_write: bool) -> None:
        self.calls += 1
        self.failures += call.outcome in _FAILURES
        self.unsettled += is_write and call.outcome == "unknown"


Tallies: TypeAlias = dict[tuple[Kind, str], Tally]


def tally(state: State, worked: float) -> Tallies:
    """The figures of a run. A run with no reply yet is counted under the model that it asked."""
    tallies: Tallies = defaultdict(Tally, {("run", ""): Tally(seconds=[worked])})
    for run in state.family:
        _add_run(tallies, run)
    if len(tallies) == 1:
        tallies["model", _name(state.settings.policy.model)] = Tally()
    return dict(tallies)


def _add_run(tallies: Tallies, run: State) -> None:
    whole, calls = tallies["run", ""], run.calls
    for entry in run.entries:
        if not (isinstance(entry, Replied) or (isinstance(entry, Rewritten) and (entry.model or entry.cost != 0))):
            continue
        model = tallies["model", _name(entry.model or run.settings.policy.model)]
        whole.spend(entry)
        model.spend(entry)
        if isinstance(entry, Rewritten):
            continue
        model.seconds.append(entry.seconds)
        for call in (calls[block["id"]] for block in entry.content if block["type"] == "tool_use"):
            exists = call.name in run.settings.known_tools and call.id not in run.settings.hidden_calls
            tool = tallies["tool", call.name if exists else NO_SUCH_TOOL]
            for each in (whole, model, tool):
                each.count(call, is_write=call.id in calls.writes)
            # Nobody timed a call whose result came from outside, or whose process died.
            if call.seconds:
                tool.seconds.append(call.seconds)


def _name(model: str) -> str:
    """Make a model's name safe to store. It comes from the endpoint, so it could be any text."""
    return shorten(printable(model), _LONGEST_NAME)
