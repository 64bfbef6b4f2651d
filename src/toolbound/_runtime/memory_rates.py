"""Counts the rates and caps of an agent that has no journal."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import islice
from typing import NamedTuple

from toolbound._core.charges import EXACT, MOST_SHOWN, Charge, Used


class _Use(NamedTuple):
    until: float
    amount: Decimal
    run_id: str | None


@dataclass
class _Window:
    """The uses of one limit by their tickets, oldest first."""

    uses: OrderedDict[str, _Use] = field(default_factory=OrderedDict)
    total: Decimal = Decimal(0)

    def remove(self, ticket: str) -> None:
        if use := self.uses.pop(ticket, None):
            self.total = EXACT.subtract(self.total, use.amount)

    def moved(self, now: float) -> "_Window":
        while self.uses and self.uses[oldest := next(iter(self.uses))].until <= now:
            self.remove(oldest)
        return self


class MemoryRates:
    """The agent's runs share it, in whichever threads they run. Hold `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._windows: dict[tuple[str, str], _Window] = {}
        self._after_sweep = 0

    def _window(self, charge: Charge) -> _Window:
        return self._windows.get((charge.owner, charge.subject), _Window()).moved(time.time())

    def within_rate(self, charge: Charge, *, spend: bool) -> bool:
        window = self._window(charge)
        has_room = charge.ticket in window.uses or not charge.passes_limit(window.total)
        if has_room and spend:
            self.count([charge], None)
        return has_room

    def used(self, charges: Iterable[Charge]) -> dict[str, Used]:
        found = {}
        for charge in charges:
            window = self._window(charge)
            newest = islice(reversed(window.uses.values()), MOST_SHOWN)
            found[charge.subject] = Used(window.total, tuple((use.run_id, use.amount) for use in newest))
        return found

    def count(self, charges: Iterable[Charge], run_id: str | None) -> None:
        for charge in charges:
            window = self._windows[charge.owner, charge.subject] = self._window(charge)
            if charge.ticket not in window.uses:
                window.uses[charge.ticket] = _Use(time.time() + charge.seconds, charge.amount, run_id)
                window.total = EXACT.add(window.total, charge.amount)
        # Forget the limits that nobody has used again, each time that their number has doubled.
        if len(self._windows) > 2 * self._after_sweep:
            self._windows = {key: each for key, each in self._windows.items() if each.moved(time.time()).uses}
            self._after_sweep = len(self._windows)

    def uncount(self, charges: Iterable[Charge]) -> None:
        for charge in charges:
            self._window(charge).remove(charge.ticket)
