"""Notices that a PostgreSQL journal was restored, since `pg_dump` and a base backup cannot mark unfinished runs.

The row of `toolbound_format` has a stamp that says where it was written. A restore brings the stamp back as it was,
and changes the facts that it describes:

| Restore                                      | What is new                           |
|----------------------------------------------|---------------------------------------|
| Of a dump                                    | The table's oid, and the row's `xmin` |
| Of a dump's data alone                       | The row's `xmin`                      |
| By `CREATE DATABASE` with a `TEMPLATE`       | The database's oid                    |
| To a point in time, or a standby's promotion | The timeline of the write-ahead log   |

Restarts and vacuums change none of these. Freezing a row only sets a flag, and leaves its `xmin` to be read.
"""

from typing import NamedTuple

import psycopg

from toolbound._journal.backup import mark_unfinished
from toolbound._journal.database import Database, Execute, Unreachable

INCOMPLETE = "The PostgreSQL journal is being restored, or its restore is incomplete."
ADD_STAMP = (
    "ALTER TABLE toolbound_format ADD COLUMN IF NOT EXISTS origin TEXT, ADD COLUMN IF NOT EXISTS timeline TEXT, "
    "ADD COLUMN IF NOT EXISTS since TIMESTAMPTZ"
)
_ORIGIN = "concat_ws(' ', (SELECT oid FROM pg_database WHERE datname = current_database()), tableoid, xmin)"
# The control file has the timeline too, but gets a new one only with the first checkpoint after a recovery.
_TIMELINE = "CASE WHEN NOT pg_is_in_recovery() THEN left(pg_walfile_name(pg_current_wal_lsn()), 8) END"


class Found(NamedTuple):
    """A row of `toolbound_format`. There are two if a dump was loaded into a journal that existed."""

    version: int
    is_original: bool
    generation: str


class Stamp:
    """Reads and writes the stamp, as far as this server and this role allow.

    Attributes:
        query: Selects the fields of `Found`. Every transaction begins with it, because a connection can outlive a
            restore, and a pooler hides a new server.
    """

    def __init__(self, execute: Execute) -> None:
        self._timeline = _TIMELINE
        execute("SAVEPOINT probe", [])
        try:
            execute(f"SELECT {_TIMELINE}", [])
        except psycopg.DatabaseError:
            # A server may lack these functions, or forbid them. A restored dump is noticed all the same.
            execute("ROLLBACK TO probe", [])
            self._timeline = "NULL"
        execute("RELEASE probe", [])
        is_original = f"origin = {_ORIGIN} AND timeline = coalesce({self._timeline}, timeline)"
        self.query = f"SELECT version, {is_original}, concat(xmin, extract(epoch FROM since)) FROM toolbound_format"

    def is_original(self, execute: Execute) -> bool:
        return all(Found(*row).is_original for row in execute(self.query, []).fetchall())

    def renew(self, execute: Execute) -> None:
        execute(f"UPDATE toolbound_format SET timeline = coalesce({self._timeline}, ''), since = now()", [])
        # Only now is the row's `xmin` that of this transaction.
        execute(f"UPDATE toolbound_format SET origin = {_ORIGIN}", [])


def may_mark(execute: Execute) -> bool:
    query = "SELECT current_setting('transaction_read_only') = 'off' AND has_table_privilege(?, 'UPDATE')"
    return bool(execute(query, ["toolbound_format"]).fetchone()[0])


def mark_restored(execute: Execute, database: Database, stamp: Stamp, tables: list[str]) -> None:
    """Mark the unfinished runs, unless another process just has. The caller holds a lock that the others take too."""
    # A dump adds a table's primary key after its rows. Marking before that could miss runs that are yet to come.
    keyed = "SELECT count(*) FROM pg_index WHERE indisprimary AND indrelid IN (SELECT to_regclass(unnest(?::text[])))"
    if execute(keyed, [tables]).fetchone()[0] < len(tables) or not execute(stamp.query, []).fetchall():
        raise Unreachable(INCOMPLETE)
    if not stamp.is_original(execute):
        mark_unfinished(execute, database, skip_damaged=True)
        stamp.renew(execute)
