"""From format 1, where each run held a copy of all that came before it, to conversations."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from toolbound._core.blocks import as_blocks
from toolbound._core.conversation import Change, changes_from
from toolbound._core.entries import Adjusted, Entry, Started
from toolbound._core.errors import JournalError
from toolbound._core.state import Position, State
from toolbound._core.tally import tally
from toolbound._core.text import digest, random_id, text_of
from toolbound._core.transcript import as_opening
from toolbound._journal import marks, stats
from toolbound._journal.database import Execute
from toolbound._journal.reading import entry_rows, folded
from toolbound._journal.records import Record, decode, encode, settings_for

# A run's number, its id, and the number of the run that it continues.
_Member = tuple[int, str, int | None]


class _Converted(NamedTuple):
    """A run, what it did to the marks and when, and the time of its last entry."""

    state: State
    changes: list[tuple[float, Change]]
    until: float


def gather_conversations(execute: Execute) -> None:
    for caller, members in _chains(execute):
        name = random_id("conv")
        execute("INSERT INTO conversations (id, caller) VALUES (?, ?)", [name, caller])
        (conversation,) = execute("SELECT number FROM conversations WHERE id = ?", [name]).fetchone()
        runs: dict[int | None, _Converted] = {}
        for number, run_id, after in members:
            before = runs.get(after)
            # A run can be a parent only if it can no longer change, because its child points into its messages.
            parent = before.state if before and not before.state.ended.is_resumable else None
            if converted := _convert(execute, run_id, Position(name, number, parent), before.until if before else 0.0):
                runs[number] = converted
            link = parent.position.number if parent and converted else None
            execute(
                "UPDATE runs SET conversation = ?, parent = ?, position = number, unsettled = ? WHERE number = ?",
                [conversation, link, len(converted.state.calls.unsettled) if converted else 0, number],
            )
        # Apply the changes of all branches in time order, because an approval clears only the doubts that came before
        # it.
        changes = [(at, run.state.position.number, change) for run in runs.values() for at, change in run.changes]
        for _, number, change in sorted(changes, key=lambda each: each[0]):
            marks.apply(execute, conversation, number, [change], is_held=lambda *_: True)


def _chains(execute: Execute) -> list[tuple[str | None, list[_Member]]]:
    """Group the runs by `after`. Two runs that continue the same run belong together, even if it was pruned."""
    chains: dict[int, list[_Member]] = defaultdict(list)
    callers: dict[int, str | None] = {}
    known: dict[tuple[str | None, str, str], tuple[int, int | None]] = {}
    for number, run_id, caller in execute("SELECT number, id, caller FROM runs ORDER BY number", []).fetchall():
        after, opening = _origin(execute, number, run_id)
        first, parent = known.setdefault((caller, after, opening), (number, None)) if after else (number, None)
        known[caller, run_id, opening] = first, number
        callers[first] = caller
        chains[first].append((number, run_id, parent))
    return [(callers[first], members) for first, members in chains.items()]


def _origin(execute: Execute, number: int, run_id: str) -> tuple[str | None, str]:
    """The id of the run that this run continued, and a digest of its history's first words.

    A pruned run's id could be reused. The digest shows which of the two runs with that id was continued.
    """
    rows = execute("SELECT seq, body FROM entries WHERE run = ? AND seq = 0", [number]).fetchall()
    with suppress(JournalError):
        match decode(run_id, rows, None):
            case [Record(Started(after=after, messages=[{"content": str() | list() as content}, *_]))]:
                return after, digest(text_of(as_blocks(content)[:1]))
    return None, ""


def _convert(execute: Execute, run_id: str, position: Position, since: float) -> _Converted | None:
    """Rewrite the entries that hold a copy of the history. `since` is when the run before it ended."""
    rows = entry_rows(execute, position.number)
    try:
        records = decode(run_id, rows, None)
        if records and isinstance(started := records[0].entry, Started) and position.parent:
            whole = [message for message in started.messages if isinstance(message, dict)]
            parts = as_opening(whole, position.parent.messages())
            records[0] = replace(records[0], entry=replace(started, messages=parts))
        state = folded(run_id, records, position)
    except JournalError:
        # Leave a damaged run as it is, so that the other runs can still be upgraded.
        return None
    changes: list[tuple[float, Change]] = []
    for seq, (record, (before, entry)) in enumerate(zip(records, state.replay(), strict=True)):
        # Keep the times in order even if a clock was wrong. Otherwise an approval could clear a doubt that came after
        # it.
        since = max(since, record.at)
        changes += [(since, change) for change in changes_from(before, entry)]
        if _held_history(entry):
            body = encode(record, settings_for(entry, state))
            execute("UPDATE entries SET body = ? WHERE run = ? AND seq = ?", [body, position.number, seq])
    stats.keep(execute, position.number, tally(state, records[-1].worked))
    return _Converted(state, changes, since)


def _held_history(entry: Entry) -> bool:
    return isinstance(entry, Started) or (isinstance(entry, Adjusted) and entry.what == "thinking")
