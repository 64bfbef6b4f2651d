"""Entries as they are stored: one JSON object each, with its format, its kind and its times.

A field that has its default value is left out, so a default must never change. The settings that a run shares with
the one before it are left out too, and named in `same`. A sub-agent's entry names its call in `inside`.
"""

import json
import time
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from decimal import Decimal
from functools import cache
from itertools import compress
from operator import attrgetter, ne
from typing import Any

from toolbound._core import entries
from toolbound._core.entries import Entry, Inside, Started
from toolbound._core.errors import JournalError
from toolbound._core.state import State
from toolbound._core.text import text_of
from toolbound._core.values import Limits

# The format version of entries. The tables have their own, in `schema`. An older entry is valid in a newer format.
ENTRY_FORMAT = 3
# These names, and those of the entries' fields, are stored. A field may be added if it has a default.
_KINDS: dict[str, type] = {
    "started": entries.Started,
    "instructed": entries.Instructed,
    "resumed": entries.Resumed,
    "fell_back": entries.FellBack,
    "backed_up": entries.BackedUp,
    "replied": entries.Replied,
    "noted": entries.Noted,
    "context": entries.ContextGiven,
    "adjusted": entries.Adjusted,
    "rewritten": entries.Rewritten,
    "joined": entries.Joined,
    "told": entries.LateResultsRead,
    "passed": entries.Overtaken,
    "moved": entries.MovedToEnd,
    "handed_out": entries.HandedOut,
    "asked": entries.Asked,
    "answered": entries.Answered,
    "settled": entries.Settled,
    "retooled": entries.Retooled,
    "undone": entries.Undone,
    "held": entries.Held,
    "deferred": entries.Deferred,
    "decided": entries.Decided,
    "write_started": entries.WriteStarted,
    "call_finished": entries.CallFinished,
    "ended": entries.Ended,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}
_SETTINGS = ("system", "limits", "caller", "policy", "inherited_sensitive", "agent", "version")
_WITH_SETTINGS = tuple(kind for kind in _NAMES if any(each.name in _SETTINGS for each in fields(kind)))
# Format 1 did not record which writes an approval covered, and had no branches that could add new ones.
_COVERED_ALL_REPEATS = ("earlier_unknown", "repeated_write")


@dataclass(frozen=True, slots=True)
class Record:
    """`worked` is the run's working time so far, and `at` the time of day, in seconds. `size` is that of its row."""

    entry: Entry
    worked: float
    at: float = field(default_factory=time.time)
    size: int = field(default=0, compare=False)


@cache
def _defaults(kind: type) -> dict[str, object]:
    stored = (each for each in fields(kind) if not each.metadata.get("is_apart"))
    return {f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in stored}


@cache
def _layout(kind: type) -> tuple[tuple[str, ...], tuple[object, ...], Callable[[object], tuple[object, ...]]]:
    """The names of the stored fields, their defaults, and a function that reads them all at once."""
    names, defaults = tuple(_defaults(kind)), tuple(_defaults(kind).values())
    # Given fewer than two names, `attrgetter` would not return a tuple.
    return names, defaults, attrgetter(*names, "__class__", "__class__")


def _as_json(value: object) -> Any:
    if isinstance(value, frozenset):
        return sorted(value)
    if isinstance(value, Decimal):
        return str(value)
    names, defaults, read = _layout(type(value))  # type: ignore[arg-type]
    held = read(value)
    pairs = zip(names, held, strict=False)
    # Store every field of `Limits`, because its defaults may change between releases.
    return dict(pairs if isinstance(value, Limits) else compress(pairs, map(ne, held, defaults)))


# An entry holds only what has been JSON before, so it has no cycle to look for.
_encode = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, check_circular=False, separators=(",", ":"), default=_as_json
).encode


def settings_for(entry: Entry, state: State) -> Started | None:
    """The `Started` entry whose settings this entry may omit: the parent's for a start, otherwise the run's own."""
    if not isinstance(entry, Started):
        return state.started
    return state.position.parent.started if state.position.parent else None


def left_out(entry: Entry, settings: Started | None) -> list[str]:
    """The names of the settings that an entry need not store, because `settings` has them."""
    # A run with a checkpoint is loaded without its parent, so it must store all its settings.
    if not settings or not isinstance(entry, _WITH_SETTINGS) or (isinstance(entry, Started) and entry.footing.base):
        return []
    defaults = _defaults(type(entry))  # type: ignore[arg-type]
    given = (name for name in _SETTINGS if name in defaults and getattr(entry, name) != defaults[name])
    return [name for name in given if getattr(entry, name) == getattr(settings, name)]


def encode(record: Record, settings: Started | None) -> str:
    entry = record.entry.entry if isinstance(record.entry, Inside) else record.entry
    row = {"format": ENTRY_FORMAT, "kind": _NAMES[type(entry)], "at": record.at, "worked": round(record.worked, 6)}
    given = _as_json(entry)
    if same := left_out(entry, settings):
        row["same"] = same
        given = {name: value for name, value in given.items() if name not in same}
    row |= given
    if isinstance(record.entry, Inside) and record.entry.call_id:
        row["inside"] = record.entry.call_id
    return _encode(row)


def prompt_in(start: str) -> str:
    """The text of the prompt in a run's first entry. Unlike `decode`, this needs nothing of the run before."""
    try:
        return text_of(json.loads(start)["messages"][-1]["content"])
    except (ValueError, LookupError, TypeError):
        raise JournalError("The journal is corrupt at the first entry of a run.") from None


@cache
def builder(kind: type) -> Any:
    """The function that builds a dataclass of this kind from its JSON."""
    from pydantic import TypeAdapter

    return TypeAdapter(kind).validate_python


def decode(run_id: str, rows: list[tuple[int, str]], settings: object, first: int = 0) -> list[Record]:
    """Decode rows that begin at entry number `first`. `settings` has, as attributes, what that entry leaves out."""
    records: list[Record] = []
    for expected, (seq, body) in enumerate(rows, first):
        try:
            data = json.loads(body)
            if data["format"] > ENTRY_FORMAT or data["kind"] + "" not in _KINDS:
                raise JournalError(f"Run {run_id} was written by a newer toolbound. Upgrade to read it.")
            if seq != expected:
                raise LookupError
            for name in data.get("same", ()):
                data[name] = getattr(records[0].entry if records and not first else settings, name)
            if data["format"] == 1 and data["kind"] in ("held", "decided"):
                data["repeats"] = None if data.get("doubt") in _COVERED_ALL_REPEATS else ()
            entry = builder(_KINDS[data["kind"]])(data)
            entry = Inside(data["inside"], entry) if "inside" in data else entry
            records.append(Record(entry, float(data["worked"]), float(data["at"]), len(body)))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise JournalError(f"The journal is corrupt at entry {expected} of run {run_id}.") from None
    return records
