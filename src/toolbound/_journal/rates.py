"""Counts rates and caps across all the processes of a journal.

Each use is a row until it leaves its window. The uses of one limit are numbered in order, and each has the total up to
itself. So the first and the last row in a window give its sum, however many lie between them.
"""

from collections.abc import Collection, Iterable
from decimal import Decimal

from toolbound._core.charges import EXACT, MOST_SHOWN, Charge, Used
from toolbound._core.text import digest
from toolbound._core.values import Identity
from toolbound._journal.database import Database, Execute

# Each new row takes up to this many expired ones away, so that they cannot pile up.
_SWEPT_BY_A_CHARGE = 16
_SWEPT_AT_ONCE = 1000
_OWN = "FROM rates WHERE caller = ? AND subject = ?"


def seconds_until_room(database: Database, charge: Charge, spend: bool) -> float:
    """The seconds until a rate allows the charge. If that is 0, `spend` also counts the charge."""
    # No flush is needed here: the start of a write is flushed, and that flushes this commit too.
    with database.transaction(write=spend, flush=False) as execute:
        if spend:
            lock(execute, database, [charge])
        now = database.now(execute)
        if _is_counted(execute, charge, now):
            return 0
        total, oldest_until = _window(execute, charge, now)
        if charge.passes_limit(total):
            return oldest_until - now
        if spend:
            _add(execute, database, charge, None, now)
    return 0


def lock(execute: Execute, database: Database, charges: Iterable[Charge]) -> None:
    """Keep these limits to ourselves until the transaction ends. All that changes their rows needs this."""
    # Every process takes the locks in one order, so that none waits for another that waits for it.
    for name in sorted({charge.owner + charge.subject for charge in charges}):
        database.lock_name(execute, name)


def used(execute: Execute, database: Database, charges: Collection[Charge]) -> dict[str, Used]:
    """What is used of each charge's limit, by its subject."""
    now, found = database.now(execute) if charges else 0, {}
    for charge in charges:
        run_id = "(SELECT id FROM runs WHERE number = run)"
        query = f"SELECT {run_id}, amount {_OWN} AND until > ? ORDER BY turn DESC LIMIT ?"
        rows = execute(query, [charge.owner, charge.subject, now, MOST_SHOWN]).fetchall()
        newest = tuple((run, Decimal(amount)) for run, amount in rows)
        found[charge.subject] = Used(_window(execute, charge, now)[0], newest)
    return found


def count(execute: Execute, database: Database, charges: Collection[Charge], run: int | None) -> None:
    now = database.now(execute) if charges else 0
    for charge in charges:
        if not _is_counted(execute, charge, now):
            _add(execute, database, charge, run, now)


def _add(execute: Execute, database: Database, charge: Charge, run: int | None, now: float) -> None:
    turn, total = _last(execute, charge)
    amounts = str(charge.amount), str(EXACT.add(total, charge.amount))
    execute(
        "INSERT INTO rates (caller, subject, turn, ticket, until, run, amount, total) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        [charge.owner, charge.subject, turn + 1, charge.ticket, now + charge.seconds, run, *amounts],
    )
    _sweep(execute, database, now, _SWEPT_BY_A_CHARGE)


def uncount(execute: Execute, charges: Iterable[Charge]) -> None:
    for charge in charges:
        own = [charge.owner, charge.subject]
        for (turn,) in execute("SELECT turn FROM rates WHERE ticket = ?", [charge.ticket]).fetchall():
            execute(f"DELETE {_OWN} AND turn = ?", [*own, turn])
            for later, total in execute(f"SELECT turn, total {_OWN} AND turn > ?", [*own, turn]).fetchall():
                less = str(EXACT.subtract(Decimal(total), charge.amount))
                execute("UPDATE rates SET total = ? WHERE caller = ? AND subject = ? AND turn = ?", [less, *own, later])


def give_back(database: Database, charge: Charge) -> None:
    with database.transaction(write=True, flush=False) as execute:
        lock(execute, database, [charge])
        uncount(execute, [charge])


def _is_counted(execute: Execute, charge: Charge, now: float) -> bool:
    rows = execute("SELECT until FROM rates WHERE ticket = ?", [charge.ticket]).fetchall()
    return any(until > now for (until,) in rows)


def _last(execute: Execute, charge: Charge) -> tuple[int, Decimal]:
    row = execute(f"SELECT turn, total {_OWN} ORDER BY turn DESC LIMIT 1", [charge.owner, charge.subject]).fetchone()
    return (row[0], Decimal(row[1])) if row else (0, Decimal(0))


def _window(execute: Execute, charge: Charge, now: float) -> tuple[Decimal, float]:
    """The sum of the uses in the window, and when the oldest leaves it."""
    query = f"SELECT total, amount, until {_OWN} AND until > ? ORDER BY turn LIMIT 1"
    if not (oldest := execute(query, [charge.owner, charge.subject, now]).fetchone()):
        return Decimal(0), now + charge.seconds
    before = EXACT.subtract(Decimal(oldest[0]), Decimal(oldest[1]))
    return EXACT.subtract(_last(execute, charge)[1], before), oldest[2]


def _sweep(execute: Execute, database: Database, now: float, most: int) -> int:
    # Skip the rows that another transaction is deleting. Waiting for them could deadlock.
    query = f"SELECT caller, subject, turn FROM rates WHERE until <= ? ORDER BY until LIMIT ?{database.lock_free_rows}"
    expired = execute(query, [now, most]).fetchall()
    for key in expired:
        execute(f"DELETE {_OWN} AND turn = ?", key)
    return len(expired)


def prune(database: Database) -> None:
    """Delete the expired uses. The others must stay, or their limits could be passed."""
    swept = _SWEPT_AT_ONCE
    while swept == _SWEPT_AT_ONCE:
        with database.transaction(write=True) as execute:
            swept = _sweep(execute, database, database.now(execute), _SWEPT_AT_ONCE)


def forget(database: Database, caller: Identity) -> None:
    """Delete a caller's uses of rates. A cap's rows are its tenant's, and stay."""
    with database.transaction(write=True) as execute:
        execute("DELETE FROM rates WHERE caller = ?", [digest(*caller)])
