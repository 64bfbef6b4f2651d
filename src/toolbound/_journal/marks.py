"""Reads a conversation's ledger from the table `marks`: only the rows and the runs that a question needs."""

from collections.abc import Callable, Collection, Sequence

from toolbound._core.commit import Snapshot
from toolbound._core.entries import Doubts
from toolbound._core.ledger import FEW, Kind, Ledger, Link, Lookup, Row
from toolbound._journal import inbox
from toolbound._journal.database import Execute, slots

# Whether a run, given by its number and its owner, is held by a live process.
IsHeld = Callable[[Execute, int, str | None], bool]


# A conversation has an "untrusted" row for each run that read such content, and any one of them says enough.
_STANDING = tuple(kind for kind in FEW if kind != "untrusted")
_SUBJECTS_AT_ONCE = 500


def bearing_on(execute: Execute, conversation: int, is_held: IsHeld, call: Lookup) -> Ledger:
    """As much of the ledger as the gate needs for one call."""
    ledger = Ledger()
    ledger.add(_rows(execute, conversation, _STANDING))
    ledger.add(_rows(execute, conversation, ["untrusted"], "subject = '' ORDER BY run LIMIT 1"))
    prints = ledger.fingerprints_of(call)
    is_same = f"subject IN ({slots(prints)})"
    if prints:
        ledger.add(_rows(execute, conversation, ("waiting", "settled"), is_same, prints))
    if prints and _rows(execute, conversation, ["written"], f"{is_same} LIMIT 1", prints):
        (heard,) = execute("SELECT heard FROM runs WHERE number = ?", [call.run]).fetchone() or [None]
        _add_untold(execute, conversation, is_held, ledger, _last_told(execute, heard), is_same, prints)
    _add_links(execute, is_held, ledger, _runs_in(ledger, "writing") | ({call.run} if ledger.runs else set()))
    return ledger


def snapshot(execute: Execute, conversation: int, is_held: IsHeld, run: int | None) -> Snapshot:
    """What it takes to go on from this run, or with None from any, away from the journal."""
    ledger = Ledger()
    exists = "SELECT 1 FROM marks WHERE conversation = ? UNION ALL SELECT 1 FROM inbox WHERE conversation = ? LIMIT 1"
    if not execute(exists, [conversation, conversation]).fetchone():
        return Snapshot(ledger, [])
    ledger.add(_rows(execute, conversation, (*_STANDING, "unread", "open", "waiting", "settled")))
    if ledger.rows or _rows(execute, conversation, ("written", "untrusted"), "TRUE LIMIT 1"):
        told = _last_told(execute, run)
        _add_untold(execute, conversation, is_held, ledger, told)
        _add_links(execute, is_held, ledger, _runs_in(ledger, "writing"))
        since = "(SELECT number FROM runs WHERE conversation = ? AND position >= ?)"
        for test in (f"run IN {since}", f"run NOT IN {since} ORDER BY run LIMIT 1"):
            ledger.add(_rows(execute, conversation, ["untrusted"], f"subject = '' AND {test}", [conversation, told[1]]))
    return Snapshot(ledger, [item for item in inbox.unread(execute, conversation) if item.late])


def _last_told(execute: Execute, run: int | None) -> tuple[int, int]:
    """The number and the position of the last answer on the main branch that this run is, or descends from. Or zeros.

    Whoever goes on from the run was told of all the runs on that branch up to there.
    """
    query = (
        "WITH RECURSIVE line AS (SELECT number, parent, position, status, is_aside FROM runs WHERE number = ? "
        "UNION ALL SELECT p.number, p.parent, p.position, p.status, p.is_aside FROM runs p "
        "JOIN line ON p.number = line.parent "
        "WHERE p.position < line.position AND NOT (line.status = 'answered' AND line.is_aside = 0)) "
        "SELECT number, position FROM line WHERE status = 'answered' AND is_aside = 0"
    )
    number, position = execute(query, [run]).fetchone() or (0, 0)
    return number, position


def _add_untold(
    execute: Execute,
    conversation: int,
    is_held: IsHeld,
    ledger: Ledger,
    told: tuple[int, int],
    test: str = "TRUE",
    values: Sequence[object] = (),
) -> None:
    """Add the writes that pass the test and may be untold, who was shown them, and the runs that it takes to judge.

    That leaves out the main branch before the answer `told`, so a long conversation costs no more than a short one.
    """
    last, position = told
    runs = (
        "SELECT 0 UNION ALL SELECT number FROM runs WHERE conversation = ? AND position >= ? "
        "UNION ALL SELECT number FROM runs WHERE conversation = ? AND is_aside = 1"
    )
    # The kind is spelt out so that its index is used.
    query = (
        f"SELECT kind, subject, run, call_id FROM marks WHERE conversation = ? AND kind = 'written' AND run IN ({runs})"
    )
    rows = execute(f"{query} AND {test}", [conversation, conversation, position, conversation, *values]).fetchall()
    ledger.add(Row(*row) for row in rows)
    # The user may last have heard of a settled write as unknown, however long ago that was.
    for subject, writes in ledger.rows.get("settled", {}).items():
        for write in writes:
            ledger.add(
                _rows(execute, conversation, ["written"], "subject = ? AND run = ? AND call_id = ?", [subject, *write])
            )
    subjects = [*ledger.rows.get("written", ())]
    for start in range(0, len(subjects), _SUBJECTS_AT_ONCE):
        some = subjects[start : start + _SUBJECTS_AT_ONCE]
        ledger.add(_rows(execute, conversation, ["shown"], f"subject IN ({slots(some)})", some))
    ledger.runs = _links(execute, is_held, "conversation = ? AND position >= ?", [conversation, position])
    # Of the runs left out, those that a row names are made the answer's only ancestors. Their order does not matter.
    for number in (_runs_in(ledger, "shown") | _runs_in(ledger, "settled")) - ledger.runs.keys():
        if last and (found := _links(execute, is_held, "number = ? AND is_aside = 0", [number])):
            ledger.runs[last] = ledger.runs[last]._replace(parent=number)
            ledger.runs[number] = found[number]._replace(parent=None)
            last = number


def _runs_in(ledger: Ledger, kind: Kind) -> set[int]:
    return {run for writes in ledger.rows.get(kind, {}).values() for run, _ in writes}


def _add_links(execute: Execute, is_held: IsHeld, ledger: Ledger, runs: set[int]) -> None:
    for number in runs - ledger.runs.keys():
        ledger.runs |= _links(execute, is_held, "number = ?", [number])


def writers(execute: Execute, conversation: int, is_held: IsHeld, run: int, most: int) -> tuple[set[int], int, Doubts]:
    """The runs to read for a list of `most` writes, how many writes the others made, and the standing doubts."""
    ledger = Ledger(_links(execute, is_held, "conversation = ?", [conversation]))
    ledger.add(_rows(execute, conversation, (*FEW, "written", "shown", "waiting")))
    counts = ledger.writers_behind(run)
    query = "SELECT number FROM runs WHERE conversation = ? AND (unsettled > 0 OR status IN ('waiting', 'decided'))"
    open_ones = {number for (number,) in execute(query, [conversation]).fetchall()}
    ranked = sorted(+counts, key=lambda number: (number in open_ones, number), reverse=True)
    # The oldest run has the history that came from outside.
    wanted = {min(counts, default=run), run, *ranked[:most]}
    return wanted, sum(count for number, count in counts.items() if number not in wanted), ledger.standing_doubts()


def cut_off(execute: Execute, is_held: IsHeld) -> tuple[int, ...]:
    """For each write that has started and whose process has died, the number of its run."""
    query = (
        "SELECT DISTINCT r.number, r.owner, m.call_id FROM runs r "
        "JOIN marks m ON m.conversation = r.conversation AND m.kind = 'writing' AND m.run = r.number "
        "WHERE r.status = 'running' AND NOT EXISTS (SELECT 1 FROM marks o "
        "WHERE o.conversation = m.conversation AND o.kind = 'out' AND o.run = m.run AND o.call_id = m.call_id)"
    )
    return tuple(run for run, owner, _ in execute(query, []).fetchall() if not is_held(execute, run, owner))


def _rows(
    execute: Execute, conversation: int, kinds: Collection[Kind], test: str = "TRUE", values: Sequence[object] = ()
) -> list[Row]:
    query = f"SELECT kind, subject, run, call_id FROM marks WHERE conversation = ? AND kind IN ({slots(kinds)})"
    return [Row(*row) for row in execute(f"{query} AND {test}", [conversation, *kinds, *values]).fetchall()]


def _links(execute: Execute, is_held: IsHeld, test: str, values: Sequence[object]) -> dict[int, Link]:
    query = f"SELECT number, parent, heard, status, owner FROM runs WHERE {test}"
    return {
        number: Link(parent, heard, status == "answered", not is_held(execute, number, owner))
        for number, parent, heard, status, owner in execute(query, values).fetchall()
    }
