"""Rates and caps are one thing: a limit on the sum of the charges within a window that moves with the time."""

from dataclasses import dataclass
from decimal import Context, Decimal
from typing import NamedTuple

from toolbound._core.text import digest
from toolbound._core.values import Identity, Json

# An amount has at most so many digits on each side of its point, so that no sum is ever rounded.
MOST_DIGITS = 60
EXACT = Context(prec=3 * MOST_DIGITS, traps=[])
FOR_EVER = 1e18
# How many of the newest uses an approver is shown.
MOST_SHOWN = 5


@dataclass(frozen=True, slots=True)
class Charge:
    """One use of something that has a limit. Its names are digests, so that no id is left behind after an erasure.

    Attributes:
        owner: Whose limit it is. `subject` says which of their limits.
        ticket: Names this use. It counts once, however often and from whichever process it is charged.
    """

    owner: str
    subject: str
    ticket: str
    limit: Decimal
    seconds: float
    amount: Decimal = Decimal(1)

    @classmethod
    def of_rate(cls, caller: Identity, what: str, times: int, seconds: int, use: str) -> "Charge":
        owner, subject = digest(*caller), digest(what, times, seconds)
        return cls(owner, subject, digest(owner, subject, use), Decimal(times), seconds)

    def passes_limit(self, used: Decimal) -> bool:
        return self.amount > 0 and EXACT.add(used, self.amount) > self.limit

    def beside(self, used: "Used") -> Json:
        """The figures that an approver is shown."""
        return {
            "limit": _text(self.limit),
            "used": _text(used.total),
            "amount": _text(self.amount),
            "is_passed": self.passes_limit(used.total),
            "runs": [{"id": run, "amount": _text(amount)} for run, amount in used.newest],
        }


def _text(amount: Decimal) -> str:
    return f"{amount.normalize(EXACT):f}"


class Used(NamedTuple):
    """What has been used within a window. `newest` has the id of each use's run, unless that was erased."""

    total: Decimal = Decimal(0)
    newest: tuple[tuple[str | None, Decimal], ...] = ()
