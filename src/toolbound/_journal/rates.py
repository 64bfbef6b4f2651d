"""Rate limits, counted across all the processes of a journal.

Each use is a row until it leaves its time window. A caller's uses of one subject are numbered in order. A limit of N is
reached if the Nth most recent use is still in the window, so one lookup is enough for any N.
"""

from toolbound._core.recorder import Charge
from toolbound._core.text import digest
from toolbound._core.values import Identity
from toolbound._journal.database import Database, Execute

# Each new row takes up to this many expired ones away, so that they cannot pile up.
_SWEPT_BY_A_CHARGE = 16
_SWEPT_AT_ONCE = 1000


def seconds_until_room(database: Database, charge: Charge, spend: bool) -> float:
    """The seconds until the rate limit allows the charge. If that is 0, `spend` also counts the charge."""
    caller, subject, ticket = _digests(charge)
    # No flush is needed here: the start of a write is flushed, and that flushes this commit too.
    with database.transaction(write=spend, flush=False) as execute:
        if spend:
            database.lock_name(execute, caller + subject)
        now = database.now(execute)
        if any(until > now for (until,) in execute("SELECT until FROM rates WHERE ticket = ?", [ticket]).fetchall()):
            return 0
        last, full_until = _window(execute, caller, subject, charge, now)
        if full_until > now:
            return full_until - now
        if spend:
            row = [caller, subject, last + 1, ticket, now + charge.seconds]
            execute("INSERT INTO rates (caller, subject, turn, ticket, until) VALUES (?, ?, ?, ?, ?)", row)
            _sweep(execute, database, now, _SWEPT_BY_A_CHARGE)
    return 0


def give_back(database: Database, charge: Charge) -> None:
    """Refund a charge. If later uses were counted, the refund helps only once this use is the Nth most recent."""
    with database.transaction(write=True, flush=False) as execute:
        execute("DELETE FROM rates WHERE ticket = ?", [_digests(charge)[2]])


def _digests(charge: Charge) -> tuple[str, str, str]:
    """Digests of the caller, the subject and the ticket. Storing only these leaves no id behind after erasure."""
    caller, subject = digest(*charge.caller), digest(charge.subject, charge.amount, charge.seconds)
    return caller, subject, digest(caller, subject, charge.ticket)


def _window(execute: Execute, caller: str, subject: str, charge: Charge, now: float) -> tuple[int, float]:
    """The number of the latest use, and the time until which the rate limit is reached."""
    if not charge.amount:
        return 0, now + charge.seconds
    own = "FROM rates WHERE caller = ? AND subject = ?"
    (last,) = execute(f"SELECT turn {own} ORDER BY turn DESC LIMIT 1", [caller, subject]).fetchone() or (0,)
    if last < charge.amount:
        return last, now
    oldest = execute(f"SELECT until {own} AND turn = ?", [caller, subject, last + 1 - charge.amount]).fetchone()
    return last, oldest[0] if oldest else now


def _sweep(execute: Execute, database: Database, now: float, most: int) -> int:
    # Skip the rows that another transaction is deleting. Waiting for them could deadlock.
    query = f"SELECT caller, subject, turn FROM rates WHERE until <= ? ORDER BY until LIMIT ?{database.lock_free_rows}"
    expired = execute(query, [now, most]).fetchall()
    for key in expired:
        execute("DELETE FROM rates WHERE caller = ? AND subject = ? AND turn = ?", key)
    return len(expired)


def prune(database: Database) -> None:
    """Delete the expired uses. The others must stay, or their callers could exceed the rate limit."""
    swept = _SWEPT_AT_ONCE
    while swept == _SWEPT_AT_ONCE:
        with database.transaction(write=True) as execute:
            swept = _sweep(execute, database, database.now(execute), _SWEPT_AT_ONCE)


def forget(database: Database, caller: Identity) -> None:
    with database.transaction(write=True) as execute:
        execute("DELETE FROM rates WHERE caller = ?", [digest(*caller)])
