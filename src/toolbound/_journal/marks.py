"""Reads a conversation's ledger from the table `marks`: only the rows and the runs that a question needs."""

from collections.abc import Callable, Collection, Sequence

from toolbound._core.commit import Snapshot
from toolbound._core.entries import Doubts
from toolbound._core.ledger import BY_FINGERPRINT, FEW, Kind, Ledger, Link, Lookup, Row
from toolbound._journal import inbox
from toolbound._journal.database import Execute, slots

# Whether a run, given by its number and its owner, is held by a live process.
IsHeld = Callable[[Execute, int, str | None], bool]


def bearing_on(execute: Execute, conversation: int, is_held: IsHeld, call: Lookup) -> Ledger:
    """As much of the ledger as the gate needs for one call."""
    ledger = Ledger()
    ledger.add(rows := _rows(execute, conversation, FEW))
    if prints := ledger.fingerprints_of(call):
        rows += _rows(execute, conversation, BY_FINGERPRINT, f"subject IN ({slots(prints)})", prints)
        ledger.add(rows)
    if runs := [row.run for row in rows if row.run and row.kind in ("writing", "written", "shown")]:
        # Read only the runs from the oldest that made or saw such a write. Compare positions, because a run that waited
        # may have moved to the end.
        query = "SELECT min(position) FROM runs WHERE conversation = ? AND number >= ?"
        (first,) = execute(query, [conversation, min(runs)]).fetchone()
        ledger.runs = _links(execute, conversation, is_held, first or 0)
    return ledger


def snapshot(execute: Execute, conversation: int, is_held: IsHeld, run: int | None) -> Snapshot:
    """What it takes to go on from this run, or with None from any, away from the journal."""
    ledger = Ledger()
    ledger.add(_rows(execute, conversation, (*FEW, "open", "waiting", "settled")))
    query = "SELECT 1 FROM marks WHERE conversation = ? AND kind = 'written' LIMIT 1"
    if ledger.rows or execute(query, [conversation]).fetchone():
        first = 0 if run is None or "settled" in ledger.rows else _told_before(execute, conversation, run)
        recent = "(run = 0 OR run IN (SELECT number FROM runs WHERE conversation = ? AND position >= ?))"
        ledger.add(_rows(execute, conversation, ("written", "shown"), recent, [conversation, first]))
        ledger.runs = _links(execute, conversation, is_held, first)
    return Snapshot(ledger, [item for item in inbox.unread(execute, conversation) if item.late])


def _told_before(execute: Execute, conversation: int, run: int) -> int:
    """A position before which every write was told to whoever goes on from this run.

    Without branches that is the last answer, and so a long conversation costs no more than a short one.
    """
    query = "SELECT count(*) - count(DISTINCT coalesce(parent, 0)) FROM runs WHERE conversation = ? AND position > 0"
    if execute(query, [conversation]).fetchone()[0]:
        return 0
    query = (
        "SELECT position FROM runs WHERE conversation = ? AND status || '' = 'answered' "
        "AND position <= (SELECT position FROM runs WHERE number = ?) ORDER BY position DESC LIMIT 1"
    )
    return int((execute(query, [conversation, run]).fetchone() or [0])[0])


def writers(execute: Execute, conversation: int, is_held: IsHeld, run: int, most: int) -> tuple[set[int], int, Doubts]:
    """The runs to read for a list of `most` writes, how many writes the others made, and the standing doubts."""
    ledger = Ledger(_links(execute, conversation, is_held, 0))
    ledger.add(_rows(execute, conversation, (*FEW, "written", "shown", "waiting")))
    counts = ledger.writers_behind(run)
    query = "SELECT number FROM runs WHERE conversation = ? AND (unsettled > 0 OR status IN ('waiting', 'decided'))"
    open_ones = {number for (number,) in execute(query, [conversation]).fetchall()}
    ranked = sorted(+counts, key=lambda number: (number in open_ones, number), reverse=True)
    # The oldest run has the history that came from outside.
    wanted = {min(counts, default=run), run, *ranked[:most]}
    return wanted, sum(count for number, count in counts.items() if number not in wanted), ledger.standing_doubts()


def _rows(
    execute: Execute, conversation: int, kinds: Collection[Kind], test: str = "TRUE", values: Sequence[object] = ()
) -> list[Row]:
    query = f"SELECT kind, subject, run, call_id FROM marks WHERE conversation = ? AND kind IN ({slots(kinds)})"
    return [Row(*row) for row in execute(f"{query} AND {test}", [conversation, *kinds, *values]).fetchall()]


def _links(execute: Execute, conversation: int, is_held: IsHeld, first: int) -> dict[int, Link]:
    query = "SELECT number, parent, heard, status, owner FROM runs WHERE conversation = ? AND position >= ?"
    return {
        number: Link(parent, heard, status == "answered", not is_held(execute, number, owner))
        for number, parent, heard, status, owner in execute(query, [conversation, first]).fetchall()
    }
