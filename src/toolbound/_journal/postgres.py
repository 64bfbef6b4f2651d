"""The journal in PostgreSQL, for several machines.

No lock can tell a dead machine from a slow one, so each owner keeps renewing an expiry time. Once that time has passed
on the database's clock, another process may take its runs. The epoch then stops the old owner's appends.
"""

import math
import os
import re
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from toolbound._core.errors import DefinitionError, JournalError
from toolbound._journal.database import Database, Execute, OldFormat, Rows, Stale, Unreachable
from toolbound._journal.leases import RunHeld
from toolbound._journal.postgres_pool import BoundedConnection, Connections
from toolbound._journal.postgres_restore import ADD_STAMP, INCOMPLETE, Found, Stamp, mark_restored, may_mark
from toolbound._journal.schema import FORMAT, migrate
from toolbound._journal.sqlite import write_journal

_NOT_PLAIN = re.compile("[^\x02-\x7f]")
_ESCAPED = re.compile("\x01([0-9a-f]{6})")


def escape(value: Any, codec: str) -> Any:
    """Make any text fit a database whose encoding, such as LATIN1, lacks most characters.

    A missing character is stored as U+0001 and six hex digits. Other characters are stored unchanged, as in format 1,
    whose ids and JSON never held a control character. Each text has one stored form, so the database can compare texts.
    """
    return _NOT_PLAIN.sub(lambda found: _stored(found[0], codec), value) if isinstance(value, str) else value


def unescape(value: Any) -> Any:
    return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), value) if isinstance(value, str) else value


@lru_cache(maxsize=10_000)
def _stored(character: str, codec: str) -> str:
    # Check the round trip, because some codecs encode a character and decode it as a different one.
    with suppress(UnicodeError):
        if character > "\x01" and character.encode(codec).decode(codec) == character:
            return character
    return f"\x01{ord(character):06x}"


# How long a statement may take on a server that is alive. Those of a migration have no limit.
STATEMENT_SECONDS = 30.0
_MIGRATION_PAUSE_SECONDS = 60.0
_POLL_SECONDS = 0.05
_FIRST_STAMPED = 3
_ROWS_AT_ONCE = 100
_SETTING_UP = int.from_bytes(b"tlbd")
_DIALECT = {
    "key": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    "big": "BIGINT",
    "real": "DOUBLE PRECISION",
    "only_key": "",
}
_TABLES = (
    "conversations",
    "runs",
    "entries",
    "marks",
    "wholes",
    "queue",
    "owners",
    "rates",
    "inbox",
    "tallies",
    "news",
    "redactions",
    "notices",
    "erased",
)
_OWN_TABLES = (
    "CREATE TABLE owners (name TEXT PRIMARY KEY, until TIMESTAMPTZ NOT NULL)",
    "CREATE TABLE toolbound_format AS SELECT 0 AS version",
)
_RENEW = (
    "INSERT INTO owners VALUES (?, clock_timestamp() + make_interval(secs => ?)) "
    "ON CONFLICT (name) DO UPDATE SET until = excluded.until"
)
# Without SKIP LOCKED, two owners that return after a day would deadlock, each deleting the row that the other renews.
_SWEEP = (
    "DELETE FROM owners WHERE name IN "
    "(SELECT name FROM owners WHERE until < clock_timestamp() - interval '1 day' FOR UPDATE SKIP LOCKED)"
)
# Turn synchronous commits on if they are off. Otherwise a server crash could lose a commit that we have acted on. Every
# other value already flushes.
_FLUSH = "set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)"


@cache
def _in_dialect(query: str) -> bytes:
    """Translate a query for psycopg, and prefix our tables' names, since the application may share the database."""
    return re.sub(rf"\b(?=({'|'.join(_TABLES)})(\b|_))", "toolbound_", query).replace("?", "%s").encode()


def _execute(connection: BoundedConnection, query: str, values: Sequence[Any]) -> Rows:
    if (codec := connection.info.encoding) == "utf-8":
        return connection.execute(_in_dialect(query), values)
    cursor = connection.cursor(row_factory=lambda _: lambda row: tuple(map(unescape, row)))
    return cursor.execute(_in_dialect(query), [escape(value, codec) for value in values])


def _settings(**timeouts: float) -> str:
    """SQL that sets timeouts for one transaction. They are given in seconds, and 0 means no timeout."""
    calls = [f"set_config('{name}_timeout', '{int(seconds * 1000)}', true)" for name, seconds in timeouts.items()]
    return ", ".join([_FLUSH, *calls])


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        lost = isinstance(error, psycopg.OperationalError | psycopg.errors.IdleInTransactionSessionTimeout)
        kind = Unreachable if lost else JournalError
        raise kind(f"The PostgreSQL journal cannot be used: {' '.join(str(error).split())}") from None


def _rows_of(execute: Execute, table: str, columns: list[str]) -> Iterator[Sequence[Any]]:
    execute(f"DECLARE copied NO SCROLL CURSOR FOR SELECT {', '.join(columns)} FROM {table}", [])
    while rows := execute(f"FETCH {_ROWS_AT_ONCE} FROM copied", []).fetchall():
        yield from rows
    execute("CLOSE copied", [])


def _require_known(version: int) -> None:
    if version > FORMAT:
        raise JournalError(f"The database has the newer journal format {version}. Upgrade toolbound to use it.")


def _shut_out_old_release(execute: Execute, version: int) -> None:
    """Lock the tables that a migration alters, once the old release's transactions on them have ended."""
    execute("LOCK TABLE runs IN ACCESS EXCLUSIVE MODE", [])
    if version > 1:
        # Its transactions use these both before and after `runs`, so waiting for them could deadlock in either order.
        # Failing lets go of `runs`, and we try again.
        execute("LOCK TABLE inbox, queue, news IN ACCESS EXCLUSIVE MODE NOWAIT", [])


class Postgres(Database):
    threads = 8
    lock_row = " FOR UPDATE"
    round_down = "floor({})"
    join_texts = "string_agg"
    lock_free_rows = " FOR UPDATE SKIP LOCKED"

    def __init__(self, url: str, *, create: bool, read_only: bool = False) -> None:
        try:
            self._address = conninfo_to_dict(url)
            self._term = float(os.environ.get("TOOLBOUND_LEASE_SECONDS", 15))
        except (psycopg.Error, ValueError):
            # Hide psycopg's message, because it would repeat the URL with its password.
            raise DefinitionError("The journal's PostgreSQL URL, or TOOLBOUND_LEASE_SECONDS, is malformed.") from None
        self._create = create and not read_only
        self.is_read_only = read_only
        self._inherited: list[object] = []
        super().__init__()

    def _reset(self) -> None:
        super()._reset()
        # After a fork, keep the inherited connections open. Closing them would end the parent's sessions.
        self._inherited.append(getattr(self, "_connections", None))
        self._new_connections()
        self._process = uuid.uuid4().hex
        self._renewed = "", 0.0

    def _new_connections(self) -> None:
        # One connection for each thread, one for the pulse, and one for a sync caller.
        self._connections = Connections(self._address, self.threads + 2)
        self._is_set_up = False

    @contextmanager
    def transaction(self, *, write: bool, flush: bool = True) -> Iterator[Execute]:
        if write:
            self._require_writable()
        begin = f"BEGIN ISOLATION LEVEL {'READ COMMITTED' if write else 'REPEATABLE READ'}"
        begin += " READ ONLY" * self.is_read_only
        # The idle timeout stops a frozen process from keeping a run's row locked. The lock timeout is needed because a
        # backend that waits for a lock does not notice that we have disconnected.
        settings = _settings(idle_in_transaction_session=self._term, lock=2 * STATEMENT_SECONDS)
        with _explaining():
            if not self._is_set_up:
                self._set_up()
            for _ in range(2):
                query = self._stamp.query
                with self._connections.transaction(begin, settings, STATEMENT_SECONDS, query) as (connection, rows):
                    execute = partial(_execute, connection)
                    if self._may_go_on(execute, [Found(*row) for row in rows], write):
                        yield execute
                        return
                self._alone(self._mark_restored)
            raise Unreachable(INCOMPLETE)

    def _may_go_on(self, execute: Execute, found: list[Found], write: bool) -> bool:
        """False if the journal was restored, and its unfinished runs must be marked first."""
        for each in found:
            _require_known(each.version)
        self.generation = max((each.generation for each in found), default="")
        if found and all(each.is_original for each in found):
            return True
        # A read marks too, so that an approver sees the doubt before deciding.
        if may_mark(execute):
            return False
        if write:
            raise JournalError(
                "The PostgreSQL journal was restored, and its unfinished runs are not marked yet. "
                "Open it once with a role that may update its tables, toolbound_format among them."
            )
        return True

    def _mark_restored(self, execute: Execute) -> None:
        mark_restored(execute, self, self._stamp, [f"toolbound_{table}" for table in _TABLES])

    def _set_up(self) -> None:
        with self.lock:
            if not self._is_set_up:
                self._require_current() if self.is_read_only else self._alone(self._bring_up_to_date)
                self._is_set_up = True

    def _require_current(self) -> None:
        with self._in_any_format() as execute:
            self._stamp = Stamp(execute)
            if (version := self._format(execute)) < FORMAT:
                raise OldFormat(version)

    @contextmanager
    def _in_any_format(self) -> Iterator[Execute]:
        """A transaction that only reads, and asks for no stamp."""
        begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
        settings = _settings(idle_in_transaction_session=_MIGRATION_PAUSE_SECONDS, lock=2 * STATEMENT_SECONDS)
        with _explaining(), self._connections.transaction(begin, settings, STATEMENT_SECONDS) as (connection, _):
            yield partial(_execute, connection)

    def _alone(self, function: Callable[[Execute], None]) -> None:
        """Call a function in a transaction that has no time limit, while no other process is in such a transaction."""
        # At a stricter isolation level, we would miss what the lock's last holder committed just before we took the
        # lock.
        begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
        settings = _settings(idle_in_transaction_session=_MIGRATION_PAUSE_SECONDS, lock=0, statement=0)
        # These mean that a transaction which began before ours got in the way.
        in_the_way = psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected, Stale, RunHeld
        while True:
            with suppress(*in_the_way), self._connections.transaction(begin, settings, math.inf) as (connection, _):
                execute = partial(_execute, connection)
                # Poll for the lock. Waiting for it would tie up one of a pooler's few connections for a whole
                # migration.
                if execute("SELECT pg_try_advisory_xact_lock(?)", [_SETTING_UP]).fetchone()[0]:
                    return function(execute)
            time.sleep(_POLL_SECONDS)

    def _format(self, execute: Execute) -> int:
        """The journal's format, or 0 if it is yet to be created."""
        visible = "SELECT 1 FROM pg_tables WHERE tablename = 'toolbound_format' AND schemaname = current_schema()"
        if execute(visible, []).fetchall():
            if not (row := execute("SELECT version FROM toolbound_format", []).fetchone()):
                raise Unreachable(INCOMPLETE)
            _require_known(row[0])
            return int(row[0])
        if not self._create:
            raise JournalError("There is no journal in that database.")
        return 0

    def _bring_up_to_date(self, execute: Execute) -> None:
        self._stamp = Stamp(execute)
        if not (version := self._format(execute)):
            for statement in _OWN_TABLES:
                execute(statement, [])
        if version < FORMAT:
            self._migrate(execute, version)

    def _migrate(self, execute: Execute, version: int) -> None:
        if version < _FIRST_STAMPED:
            execute(ADD_STAMP, [])
        # A new stamp must not hide that the journal was restored before this migration.
        is_original = version < _FIRST_STAMPED or self._stamp.is_original(execute)
        if version:
            _shut_out_old_release(execute, version)
        migrate(execute, _DIALECT, version)
        if version:
            # Without statistics on the new columns, the planner would scan whole tables to find one conversation.
            execute("ANALYZE conversations, runs, entries, marks, tallies", [])
        execute("UPDATE toolbound_format SET version = ?", [FORMAT])
        if is_original:
            self._stamp.renew(execute)

    def copy_to(self, path: Path) -> Database:
        raise DefinitionError("Only a SQLite journal can be backed up this way. For PostgreSQL, use pg_dump.")

    def copy_unmigrated(self, path: Path) -> None:
        with self._in_any_format() as execute:
            write_journal(path, self._format(execute), partial(_rows_of, execute))

    def _disconnect(self) -> None:
        with self.lock:
            self._connections.close()
            self._new_connections()

    def now(self, execute: Execute) -> float:
        return float(execute("SELECT extract(epoch FROM clock_timestamp())", []).fetchone()[0])

    def lock_name(self, execute: Execute, name: str) -> None:
        # The lock ends with the transaction, so it is safe behind a pooler. A hash collision only makes two names wait
        # for each other.
        execute("SELECT pg_advisory_xact_lock(?)", [_SETTING_UP << 32 | zlib.crc32(name.encode())])

    @property
    def _name(self) -> str:
        """It changes with a restore, which hands out run numbers and epochs again. So no older lease passes for new."""
        return f"{self._process}-{self.generation}"

    def owner(self, execute: Execute) -> str:
        if self._is_due(name := self._name):
            execute(_RENEW, [name, self._term])
        return name

    def _is_due(self, name: str) -> bool:
        renewed_name, renewed_at = self._renewed
        return name != renewed_name or time.monotonic() - renewed_at > self._term / 5

    def is_alive(self, execute: Execute, owner: str) -> bool:
        query = "SELECT 1 FROM owners WHERE name = ? AND until > clock_timestamp()"
        return owner != self._name and bool(execute(query, [owner]).fetchone())

    def on_pulse(self) -> None:
        if self._is_due(self._name):
            began = time.monotonic()
            with self.transaction(write=True) as execute:
                execute(_RENEW, [name := self._name, self._term])
                execute(_SWEEP, [])
            self._renewed = name, began
