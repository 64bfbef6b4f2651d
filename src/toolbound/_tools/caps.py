"""A cap as the application declares it, and what one call charges to it."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Any

from toolbound._core.charges import EXACT, FOR_EVER, MOST_DIGITS, Charge
from toolbound._core.errors import DefinitionError
from toolbound._core.text import canonical, counted, digest
from toolbound._core.values import Identity, Json
from toolbound._tools.context import Context
from toolbound._tools.preview import as_shown

Picker = str | Callable[[Context, dict[str, Any]], Any] | None

_DAY = 86_400
_UNITS = {
    "year": 365 * _DAY,
    "month": 30 * _DAY,
    "week": 7 * _DAY,
    "day": _DAY,
    "hour": 3600,
    "minute": 60,
    "second": 1,
}
_WINDOW = re.compile(rf"(\d{{1,9}} ?)?({'|'.join(_UNITS)})s?")


@dataclass(frozen=True)
class Cap:
    """A limit on a tool's writes, such as `Cap(1, per="order")` or `Cap(1000, of="amount", window="day")`.

    It holds across a tenant's conversations, and across the processes of a journal. Without a journal, each agent
    object counts for itself. A write that would pass it needs approval, as `over_cap`. A write that fails does not
    count, and one whose outcome is unknown counts until it is settled as not made. No erasure resets a cap. A new
    `limit` keeps the count, and any other change, such as the tool's name, starts a new one.

    Attributes:
        limit: The most that may be used without approval.
        of: What to add up: an argument's name, or a sync or async function `(ctx, args)`. A negative amount counts as
            0, and one that is no number denies the call. By default, calls are counted.
        per: What has a count of its own: an argument's name, or such a function. Case does not matter, and a list
            counts for each of its items. By default, each caller.
        window: How long a write counts: `"minute"`, `"day"`, `"2 weeks"` and the like, or a `timedelta`. The window
            moves with the time, so a day is the last 24 hours. By default, for ever.
    """

    limit: int | float | Decimal
    _: KW_ONLY
    of: Picker = None
    per: Picker = None
    window: str | timedelta | None = None

    def __post_init__(self) -> None:
        if isinstance(self.limit, str) or (limit := _number(self.limit)) is None or limit < 0:
            raise DefinitionError(f"A cap's limit must be a number from 0, not {self.limit!r}.")
        for name, given in (("of", self.of), ("per", self.per)):
            if not (isinstance(given, str | None) or callable(given)):
                raise DefinitionError(f"A cap's `{name}` must be an argument's name or a function of (ctx, args).")
        if not _seconds(self.window) > 0:
            raise DefinitionError(f'A cap\'s window must be like "day", "2 weeks" or a timedelta, not {self.window!r}.')


def _number(given: object) -> Decimal | None:
    """The amount as written, so that the float 0.1 is exactly a tenth."""
    if isinstance(given, bool) or not isinstance(given, int | float | Decimal | str):
        return None
    number = EXACT.create_decimal(str(given).strip()).normalize(EXACT)
    fits = number.is_finite() and number.adjusted() < MOST_DIGITS and int(number.as_tuple().exponent) >= -MOST_DIGITS
    return Decimal(f"{number:f}") if fits else None


def _seconds(window: object) -> float:
    if window is None:
        return FOR_EVER
    if isinstance(window, timedelta):
        return window.total_seconds()
    found = _WINDOW.fullmatch(str(window).strip().lower())
    return float(int(found[1] or 1) * _UNITS[found[2]]) if found else 0


def _label(picker: Picker) -> str | None:
    return "function" if callable(picker) else picker


def described(cap: Cap) -> Json:
    """What an approver is told of a cap, besides its figures."""
    window = None
    if cap.window is not None:
        seconds = _seconds(cap.window)
        unit = next((unit for unit, size in _UNITS.items() if seconds % size == 0), "second")
        window = unit if seconds == _UNITS[unit] else counted(round(seconds / _UNITS[unit]), unit)
    return {"of": _label(cap.of), "per": _label(cap.per), "window": window}


def identities(tool: str, caps: Sequence[Cap]) -> Iterator[str]:
    """What names each cap's count. Caps whose functions cannot be told apart are numbered."""
    earlier: list[object] = []
    for cap in caps:
        kind = [tool, _name(cap.of), _name(cap.per), _seconds(cap.window)]
        yield digest(*kind, earlier.count(kind) if callable(cap.of) or callable(cap.per) else 0)
        earlier.append(kind)


def _name(picker: Any) -> object:
    """A lambda has no name that outlasts a deploy, so it goes by the arguments and attributes that it reads."""
    if not callable(picker):
        return picker
    if (name := getattr(picker, "__name__", type(picker).__name__)) != "<lambda>":
        return [name]
    return sorted(each for each in (*picker.__code__.co_consts, *picker.__code__.co_names) if isinstance(each, str))


def charges(cap: Cap, identity: str, amount: object, per: object, caller: Identity, use: str) -> Iterator[Charge]:
    """`amount` and `per` are what the cap's `of` and `per` give for this call. `use` names the call."""
    if (number := Decimal(1) if cap.of is None else _number(amount)) is None:
        raise ValueError(f"A cap's `of` must give a finite number, which this {type(amount).__name__} is not.")
    items = per if isinstance(per, list | set | frozenset) else [per]
    limit, owner = Decimal(str(cap.limit)), digest("caps", caller.tenant, identity)
    for key in [caller.id] if cap.per is None else sorted(set(map(_key, items))):
        subject = digest(owner, key)
        yield Charge(owner, subject, digest(subject, use), limit, _seconds(cap.window), max(number, Decimal(0)))


def _key(value: object) -> str:
    """A backend may take "a-7 " for "A-7", or "7" for 7, and then the cap must too."""
    shown = as_shown(value)
    text = unicodedata.normalize("NFKC", shown if isinstance(shown, str) else canonical(shown)).casefold().strip()
    return text if (number := _number(text)) is None else str(number)
