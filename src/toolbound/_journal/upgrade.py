"""Converts the rows of an older journal. In format 1, each run held a copy of all that came before it."""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from toolbound._core.blocks import as_blocks
from toolbound._core.commit import Commit, commit_of
from toolbound._core.entries import Adjusted, Entry, Started
from toolbound._core.errors import JournalError
from toolbound._core.ledger import Row
from toolbound._core.searching import indexed
from toolbound._core.state import Position, State
from toolbound._core.text import digest, random_id, text_of
from toolbound._core.transcript import as_opening
from toolbound._journal import append, queue, redactions, stats
from toolbound._journal.database import Execute
from toolbound._journal.reading import (
    IS_UNFINISHED,
    Summary,
    end_of,
    entry_rows,
    first_entries,
    folded,
    summaries,
    whole_conversation,
)
from toolbound._journal.records import Record, decode, encode, settings_for
from toolbound._journal.stats import NO_SUCH_TOOL
from toolbound._tools.sensitive import Secrets

# A run's number, its id, and the number of the run that it continues.
_Member = tuple[int, str, int | None]


class _Converted(NamedTuple):
    """A run, what it did to the ledger and when, and the time of its last entry."""

    state: State
    commits: list[tuple[float, Commit]]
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
        commits = [each for run in runs.values() for each in run.commits]
        for _, commit in sorted(commits, key=lambda each: each[0]):
            append.store_rows(execute, conversation, commit, is_held=lambda *_: True)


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
    commits: list[tuple[float, Commit]] = []
    for seq, (record, (before, entry)) in enumerate(zip(records, state.replay(), strict=True)):
        # Keep the times in order even if a clock was wrong. Otherwise an approval could clear a doubt that came after
        # it.
        since = max(since, record.at)
        commits.append((since, commit_of(before, entry)))
        if _held_history(entry):
            append.restate(execute, position.number, seq, encode(record, settings_for(entry, state)))
    stats.keep(execute, position.number, stats.tally(state, records[-1].worked))
    return _Converted(state, commits, since)


def _held_history(entry: Entry) -> bool:
    return isinstance(entry, Started) or (isinstance(entry, Adjusted) and entry.what == "thinking")


def complete_ledgers(execute: Execute) -> None:
    """Add what format 2 did not keep: when each prompt arrived, which tools wrote, and the queued runs' places."""
    execute("UPDATE runs SET heard = parent", [])
    execute(
        "INSERT INTO marks SELECT DISTINCT r.conversation, 'tool', t.name, 0, '' FROM tallies t "
        "JOIN runs r ON r.number = t.run WHERE t.kind = 'tool' AND t.name != ? AND EXISTS "
        "(SELECT 1 FROM marks m WHERE m.conversation = r.conversation AND m.kind IN ('written', 'waiting')) "
        "ON CONFLICT DO NOTHING",
        [NO_SUCH_TOOL],
    )
    execute(
        "INSERT INTO marks SELECT DISTINCT conversation, 'tool', subject, 0, '' FROM marks "
        "WHERE kind IN ('unknown', 'writing') ON CONFLICT DO NOTHING",
        [],
    )
    # The processes that wait are the old release's, and can no longer start a run.
    execute("DELETE FROM queue", [])
    for run in summaries(execute, f"{IS_UNFINISHED} ORDER BY r.number", []):
        # Leave a damaged run as it is, so that the other runs can still be upgraded.
        with suppress(ValueError, LookupError, TypeError):
            _enqueue(execute, run) if run.status == "queued" else _complete_unfinished(execute, run)


def index_conversations(execute: Execute) -> None:
    """Add what lets a run be read alone: where its settings are, its branch, and its conversation's secrets.

    Also add what the lists of runs show and search.
    """
    execute("UPDATE runs SET nanodollars = (SELECT nanodollars FROM tallies WHERE run = number AND kind = 'run')", [])
    for (conversation,) in execute("SELECT number FROM conversations ORDER BY number", []).fetchall():
        query = "SELECT number, parent FROM runs WHERE conversation = ? AND position > 0 ORDER BY position"
        parents = dict(execute(query, [conversation]).fetchall())
        for number, parent in parents.items():
            if parent:
                _locate_settings(execute, number, parent)
        run = next(reversed(parents), None)
        while run in parents:
            run = parents.pop(run)
        for number in parents:
            execute("UPDATE runs SET is_aside = 1 WHERE number = ?", [number])
        runs = whole_conversation(execute, conversation).readable()
        redactions.add(execute, conversation, redactions.as_row(Secrets(is_stored=True).search_whole(runs)))
        for state in runs:
            _index_run(execute, state)


def _index_run(execute: Execute, state: State) -> None:
    run, words = state.position.number, indexed(state.started, state.position.conversation)
    execute("UPDATE runs SET words = ?, unindexed = ?, caption = ? WHERE number = ?", [*words, run])
    for key, tally in stats.tally(state, 0.0).items():
        if tally.outcomes:
            query = "UPDATE tallies SET outcomes = ? WHERE run = ? AND kind = ? AND name = ?"
            execute(query, [tally.outcomes, run, *key])


def _locate_settings(execute: Execute, run: int, parent: int) -> None:
    for _, body in first_entries(execute, [run]):
        with suppress(ValueError, AttributeError, TypeError):
            sources = append.settings_from(execute, parent, json.loads(body).get("same", ()))
            execute("UPDATE runs SET settings_from = ? WHERE number = ?", [sources, run])


def _enqueue(execute: Execute, run: Summary) -> None:
    # It has waited for the conversation's last run at least. Of those before, we take it that the user had heard.
    heard = next((end.parent for end in end_of(execute, run.conversation)), None)
    execute("UPDATE runs SET heard = ? WHERE number = ?", [heard, run.number])
    arrived = queue.add_run(execute, run.conversation, run.number)
    query = "UPDATE inbox SET arrived = ?, heard = ? WHERE conversation = ? AND name = ?"
    execute(query, [arrived, heard, run.conversation_number, run.id])


def _complete_unfinished(execute: Execute, run: Summary) -> None:
    """Follow the run's writes in its entries as they are stored, so that the runs before it need not be read."""
    tools: dict[str, str] = {}
    rows: set[Row] = set()
    has_moved = False
    for _, body in entry_rows(execute, run.number):
        match json.loads(body):
            case {"kind": "replied", "content": content}:
                tools |= {block["id"]: block["name"] for block in content if block["type"] == "tool_use"}
            case {"kind": "write_started" | "handed_out" as kind, "call_id": call_id, "fingerprints": [_, *_]}:
                rows.add(Row("tool", tools[call_id]))
                rows |= {Row("out", tools[call_id], run.number, call_id)} if kind == "handed_out" else set()
            case {"kind": "call_finished", "call_id": call_id}:
                rows.discard(Row("out", tools[call_id], run.number, call_id))
            case {"kind": "moved", **rest} if not has_moved:
                has_moved = True
                execute("UPDATE runs SET heard = ? WHERE number = ?", [rest.get("left"), run.number])
    # Nothing recorded whether a client was asked to make these writes, so none may be asked now.
    rows |= {Row("taken", "", row.run, row.call_id) for row in rows if row.kind == "out"}
    append.add_rows(execute, run.conversation_number, rows)
