"""What has been used of each cap, added up afresh from the writes that started. It imports nothing of toolbound."""

from fractions import Fraction
from typing import NamedTuple

from machine.facts import CAPS, TENTHS


class Standing(NamedTuple):
    """Where a new write stands against one cap."""

    limit: Fraction
    used: Fraction
    amount: Fraction

    @property
    def is_passed(self):
        return self.amount > 0 and self.used + self.amount > self.limit


def standings(call, now):
    """One for each cap of its tool."""
    # A write that may have been made keeps its share. Nothing that happens to its conversation matters.
    holders = [other for other in call.run.conversation.uses if other.outcome != "failed"]
    found = []
    for cap in CAPS.get(call.tool, ()):
        recent = [other for other in holders if cap.seconds is None or now - other.started_at < cap.seconds]
        alike = (other for other in recent if other.tool == call.tool)
        used = sum(_amount(cap, other) for other in alike if not cap.is_per_order or other.order == call.order)
        found.append(Standing(Fraction(cap.limit), used, _amount(cap, call)))
    return found


def passed(call, now):
    """The numbers of the caps that it would pass. A new start under the same key uses nothing more."""
    return {number for number, standing in enumerate(standings(call, now)) if standing.is_passed and not call.starts}


def read(shown):
    """A cap as an approver is shown it."""
    return Standing(*(Fraction(shown[name]) for name in Standing._fields))


def _amount(cap, call):
    return Fraction(max(TENTHS[call.order], 0), 10) if cap.is_of_amounts else 1
