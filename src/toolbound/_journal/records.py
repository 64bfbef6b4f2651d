"""Entries as they are stored: one JSON object each, with its format, its kind and its times."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any

from toolbound._core import entries
from toolbound._core.errors import JournalError
from toolbound._core.state import State

FORMAT = 1
# These names, and those of the entries' fields, are stored. A field may be added if it has a default.
_KINDS: dict[str, type] = {
    "started": entries.Started,
    "resumed": entries.Resumed,
    "replied": entries.Replied,
    "noted": entries.Noted,
    "adjusted": entries.Adjusted,
    "held": entries.Held,
    "decided": entries.Decided,
    "write_started": entries.WriteStarted,
    "call_finished": entries.CallFinished,
    "ended": entries.Ended,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


@dataclass(frozen=True, slots=True)
class Record:
    """`worked` is the run's working time so far, and `at` the time of day, both in seconds."""

    entry: entries.Entry
    worked: float
    at: float = field(default_factory=time.time)


@cache
def _field_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind))


def _as_json(value: object) -> Any:
    if isinstance(value, frozenset):
        return sorted(value)
    return {name: getattr(value, name) for name in _field_names(type(value))}  # type: ignore[arg-type]


_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_as_json).encode


def encode(record: Record) -> str:
    head = {"format": FORMAT, "kind": _NAMES[type(record.entry)], "at": record.at, "worked": record.worked}
    return _encode(head | _as_json(record.entry))


@cache
def _reader(kind: str) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(_KINDS[kind]).validate_python


def decode(run_id: str, rows: Sequence[tuple[int, str]], first: int) -> list[Record]:
    records = []
    for expected, (seq, body) in enumerate(rows, first):
        try:
            data = json.loads(body)
            if data["format"] > FORMAT:
                raise JournalError(f"Run {run_id} was written by a newer toolbound. Upgrade to read it.")
            if seq != expected:
                raise LookupError
            records.append(Record(_reader(data["kind"])(data), float(data["worked"]), float(data["at"])))
        except (ValueError, LookupError, TypeError):
            raise JournalError(f"The journal is corrupt at entry {expected} of run {run_id}.") from None
    return records


def fold(records: Sequence[Record]) -> State:
    """A live run, a resumed one and a displayed one all get their state from `State.apply`."""
    if not records or not isinstance(started := records[0].entry, entries.Started):
        raise JournalError("The journal is corrupt: a run has lost its first entry.")
    state = State(started)
    try:
        for record in records[1:]:
            state.apply(record.entry)
    except (ValueError, LookupError):
        raise JournalError(f"The journal is corrupt: the entries of run {started.run_id} do not add up.") from None
    return state
