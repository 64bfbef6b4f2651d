"""The journal in a file, for the processes of one machine."""

import os
import sqlite3
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from toolbound._core.errors import JournalError
from toolbound._journal import sqlite_locks
from toolbound._journal.database import Database, Execute, OldFormat, slots
from toolbound._journal.schema import APPLICATION_ID, FORMAT, create_tables, label_file, migrate
from toolbound._journal.sqlite_locks import OwnerLock, is_locked

T = TypeVar("T")
BUSY_SECONDS = 10.0
# An upgrade or a rewrite of a large file holds the lock for a long time. Others wait up to this long, if its process is
# alive.
_UPKEEP_SECONDS = 3600.0
# The first version of SQLite that can rename a column.
_OLDEST_SQLITE = (3, 25)
# A larger file would take too long to check when it is opened. Its damage is found when that part is read.
_MOST_BYTES_CHECKED = 4 * 2**20
# The log's size at a checkpoint. What it grew by behind a long read is never overwritten, and may hold deleted rows.
_LOG = 32 + 1000 * (24 + 4096)
_DIALECT = {"key": "INTEGER PRIMARY KEY AUTOINCREMENT", "big": "INTEGER", "real": "REAL", "only_key": "WITHOUT ROWID"}


def _code(error: Exception) -> str:
    return getattr(error, "sqlite_errorname", "")


def _is_busy(error: Exception) -> bool:
    return isinstance(error, BlockingIOError) or _code(error).startswith("SQLITE_BUSY")


class Sqlite(Database):
    # SQLite takes one writer at a time.
    threads = 1
    # A write may wait for as long as another process takes to rewrite the file, and reads must not wait behind it.
    reading_threads = 1

    def __init__(self, path: str, *, create: bool, read_only: bool = False) -> None:
        self._path = Path(path).expanduser().resolve()
        self._log_path = f"{self._path}-wal"
        self._create = create and not read_only
        self.is_read_only = read_only
        self._flushing = True
        self._connection: sqlite3.Connection | None = None
        self._log: os.stat_result | None = None
        self._life: tuple[str, OwnerLock] | None = None
        self._wal_lock = sqlite_locks.WalLock()
        self._outwaiting = threading.Lock()
        weakref.finalize(self, self._wal_lock.release)
        sqlite_locks.prepare_for_forks()
        super().__init__()

    @contextmanager
    def transaction(self, *, write: bool, flush: bool = True) -> Iterator[Execute]:
        # Every step of a run comes here, so this does without further context managers.
        try:
            if write:
                self._require_writable()
            # Each attempt takes the connection anew, so that reads can use it in between.
            connection = self._patiently(lambda: self._begin(True, flush)) if write else self._begin(False, flush)
            try:
                with connection:
                    yield connection.execute
                # Without our lasting locks, another process may have deleted the log during the transaction.
                if write and not self._wal_lock.is_held:
                    self._require_log()
            finally:
                self._let_go(write)
        except (sqlite3.Error, OSError) as error:
            raise self._explain(error) from error

    def _begin(self, write: bool, flush: bool) -> sqlite3.Connection:
        """Take the connection until `_let_go`, and begin a transaction."""
        self.lock.acquire()
        try:
            connection = self._connection = self._connection or self._connect()
            self._require_log()
            if not write:
                connection.execute("BEGIN")
                return connection
            if flush != self._flushing:
                connection.execute(f"PRAGMA synchronous = {'FULL' if flush else 'NORMAL'}")
                self._flushing = flush
            self._begin_writing(connection)
        except BaseException:
            self.lock.release()
            raise
        return connection

    def _let_go(self, write: bool) -> None:
        try:
            if write:
                self._wal_lock.end_writing()
        finally:
            self.lock.release()

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        with self.lock:
            self._connection = self._connection or self._connect()
            self._require_log()
            yield self._connection

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise self._explain(error) from error

    def _begin_writing(self, connection: sqlite3.Connection) -> None:
        self._wal_lock.begin_writing()
        try:
            connection.execute("BEGIN IMMEDIATE")
        except BaseException:
            self._wal_lock.end_writing()
            raise

    def _writing(self, connection: sqlite3.Connection) -> ExitStack:
        """Begin a write transaction on a connection that is ours already. It ends when the stack is closed."""
        self._begin_writing(connection)
        stack = ExitStack()
        stack.callback(self._wal_lock.end_writing)
        stack.enter_context(connection)
        return stack

    def _require_log(self) -> None:
        """Raise if the write-ahead log was deleted.

        SQLite would keep committing to it, and the commits would be lost.
        """
        try:
            if not self._log or os.path.samestat(self._log, os.stat(self._log_path)):  # noqa: PTH116 (faster)
                return
        except FileNotFoundError:
            pass
        raise JournalError(
            f"{self._path}-wal was deleted while this process was using it. That can follow when a process reads or "
            "copies its own journal's files. Restart it, and make copies with `toolbound runs backup`."
        )

    def _explain(self, error: Exception) -> JournalError:
        if _code(error) == "SQLITE_NOTADB":
            return JournalError(f"{self._path} is not a toolbound journal.")
        if _code(error).startswith("SQLITE_CORRUPT"):
            return JournalError(f"The journal {self._path} is corrupt. Restore it from a backup, or use another file.")
        why = "database is locked" if _is_busy(error) else getattr(error, "strerror", None) or error
        return JournalError(f"The journal {self._path} cannot be used: {why}.")

    # Waiting for others

    def _patiently(self, attempt: Callable[[], T]) -> T:
        began = excused = looked = time.monotonic()
        while True:
            try:
                return attempt()
            except (sqlite3.Error, OSError) as error:
                if not _is_busy(error):
                    raise
                now = time.monotonic()
                if now - looked > BUSY_SECONDS / 10:
                    looked = now
                    excused = now if any(map(is_locked, self._beside("upkeep"))) else excused
                if now - excused > BUSY_SECONDS or now - began > _UPKEEP_SECONDS:
                    raise
                time.sleep(min(0.001 + (now - began) / 10, 0.02))

    def _beside(self, kind: str) -> list[Path]:
        return [path for path in self._path.parent.iterdir() if path.name.startswith(f"{self._path.name}-{kind}-")]

    def _announce_upkeep(self) -> closing[OwnerLock]:
        """Tell waiting processes that slow maintenance is under way.

        Call this only while holding the write lock. Otherwise two waiting processes could each keep waiting for the
        other.
        """
        for path in self._beside("upkeep"):
            if not is_locked(path):
                path.unlink(missing_ok=True)
        return closing(OwnerLock(Path(f"{self._path}-upkeep-{uuid.uuid4().hex}")))

    # Opening

    def _connect(self) -> sqlite3.Connection:
        connection = self._new_connection()
        try:
            if (found := self._patiently(lambda: self._open(connection))) < FORMAT:
                if self.is_read_only:
                    raise OldFormat(found)
                self._upgrade(connection)
        except BaseException:
            self._close(connection)
            raise
        return connection

    def _new_connection(self) -> sqlite3.Connection:
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise JournalError(
                f"A journal needs SQLite {'.'.join(map(str, _OLDEST_SQLITE))} or later, and this Python has "
                f"{sqlite3.sqlite_version}. Use a newer build of Python, or a PostgreSQL journal."
            )
        if self._create:
            with suppress(FileExistsError):
                self._path.touch(0o600, exist_ok=False)
        elif not self._path.exists():
            raise JournalError(f"There is no journal at {self._path}.")
        # SQLite's own timeout is short, so that `_patiently` can check whether maintenance is the cause.
        timeout = BUSY_SECONDS / 10
        if not self.is_read_only:
            return sqlite3.connect(self._path, timeout=timeout, isolation_level=None, check_same_thread=False)
        # Any reader makes the log and its index if they are missing, and only "rw" removes them again. But "rw" would
        # also move a log that a dead process has left into the file.
        mode = "rw" if self._can_write() and not Path(self._log_path).exists() else "ro"
        uri = f"{self._path.as_uri()}?mode={mode}"
        connection = sqlite3.connect(uri, timeout=timeout, isolation_level=None, check_same_thread=False, uri=True)
        connection.execute("PRAGMA query_only = ON")
        return connection

    def _can_write(self) -> bool:
        return os.access(self._path, os.W_OK) and os.access(self._path.parent, os.W_OK)

    def _open(self, connection: sqlite3.Connection) -> int:
        if not (found := self._format(connection)):
            self._path.chmod(0o600)
        self._flushing = True
        for setting in ("synchronous = FULL", "fullfsync = ON", "secure_delete = ON", f"journal_size_limit = {_LOG}"):
            connection.execute(f"PRAGMA {setting}")
        # WAL mode needs write access. A backup has no log yet, so it can still be read from a read-only place.
        can_write = self._can_write() and not self.is_read_only
        if connection.execute(f"PRAGMA journal_mode{' = WAL' * can_write}").fetchone() == ("wal",):
            # Reading is what opens the log.
            connection.execute("PRAGMA user_version").fetchall()
            self._wal_lock.hold(self._path)
            self._log = Path(self._log_path).stat()
        return found

    def _format(self, connection: sqlite3.Connection) -> int:
        """The file's journal format, or 0 if it is blank. This only reads, so a rejected file is left unchanged."""
        application, version, tables = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        size = self._path.stat().st_size
        # SQLite treats a one-byte file as empty, but that file is somebody's data.
        if not (application or version or tables) and size != 1 and self._create:
            return 0
        if application != APPLICATION_ID:
            raise JournalError(f"{self._path} is not a toolbound journal.")
        if version > FORMAT:
            raise JournalError(f"{self._path} has the newer journal format {version}. Upgrade toolbound to use it.")
        if size <= _MOST_BYTES_CHECKED and connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise JournalError(f"The journal {self._path} is corrupt. Restore it from a backup, or use another file.")
        return int(version)

    def _upgrade(self, connection: sqlite3.Connection) -> None:
        with ExitStack() as upkeep, self._patiently(lambda: self._writing(connection)):
            # Another process may have done it while we waited.
            if (found := self._format(connection)) == FORMAT:
                return
            if found:
                upkeep.enter_context(self._announce_upkeep())
            migrate(connection.execute, _DIALECT, found)
            label_file(connection.execute)
        if found:
            # The rewrite only frees the space of the old format. It may fail on a full disk, which does no harm.
            with suppress(sqlite3.Error, OSError):
                self._patiently(lambda: self._rewrite(connection))
                self._patiently(lambda: self._empty_log(connection))

    def _disconnect(self) -> None:
        with self.lock:
            if self._connection:
                self._close(self._connection)
                self._connection = None

    def _close(self, connection: sqlite3.Connection) -> None:
        self._wal_lock.release()
        connection.close()
        self._log = None
        sqlite_locks.close_unused()

    # The file as a whole

    def count_deleted(self, execute: Execute) -> int:
        query = "SELECT coalesce((SELECT seq FROM sqlite_sequence WHERE name = 'runs'), 0) - count(*) FROM runs"
        return int(execute(query, []).fetchone()[0])

    def erase_traces(self, *, thorough: bool) -> None:
        try:
            with self._explaining():
                if thorough:
                    # Use another connection, which leaves this one free for reads.
                    with closing(Sqlite(str(self._path), create=False)) as other:
                        other.rewrite()
                elif self._outwaiting.acquire(blocking=False):
                    try:
                        self._empty_log_in_time()
                    finally:
                        self._outwaiting.release()
                else:
                    # The one that waits empties the log for all. More would use up the threads that runs need.
                    self._patiently(self._try_emptying_log)
        except JournalError as error:
            if thorough:
                raise JournalError(
                    f"The runs are deleted, but {self._path} could not be rewritten without them. {error} Try again."
                ) from error

    def rewrite(self) -> None:
        """Rewrite the file. `secure_delete` misses the copies of rows that moved between pages while they lived."""
        with self._connected() as connection:
            self._patiently(lambda: self._rewrite(connection))
        self._empty_log_in_time()

    def _empty_log_in_time(self) -> None:
        give_up = time.monotonic() + BUSY_SECONDS
        # The log still holds the deleted rows. The file is free between tries, so that runs go on.
        while not self._patiently(self._try_emptying_log):
            if time.monotonic() >= give_up:
                raise JournalError("Another connection is still reading them.")
            time.sleep(BUSY_SECONDS / 100)

    def _try_emptying_log(self) -> bool:
        with self._connected() as connection:
            return self._empty_log(connection)

    def _rewrite(self, connection: sqlite3.Connection) -> None:
        with self._writing(connection), self._announce_upkeep():
            connection.commit()
            connection.execute("VACUUM")

    def _empty_log(self, connection: sqlite3.Connection) -> bool:
        with self._writing(connection), self._announce_upkeep():
            connection.commit()
            # A truncating checkpoint blocks writers while it waits for readers. So first check that no reader is
            # behind.
            _, logged, moved = connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
            return bool(logged == moved and not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0])

    def copy_to(self, path: Path) -> "Sqlite":
        """The copy is refused as a journal until `label_file` is called on it."""
        copy = _Draft(str(path), create=True)
        try:
            with closing(self._dump()) as statements, copy.transaction(write=True) as execute:
                for statement, values in statements:
                    execute(statement, values)
        except BaseException:
            copy.close()
            raise
        return copy

    def copy_unmigrated(self, path: Path) -> None:
        with self._explaining(), closing(self._new_connection()) as source, closing(sqlite3.connect(path)) as copy:
            source.backup(copy)

    def _dump(self) -> Generator[tuple[str, tuple[Any, ...]], None, None]:
        """The statements that copy the journal row by row. A page copy would include the header and deleted data."""
        with self._explaining(), self._connected() as connection, connection:
            connection.execute("BEGIN")
            query = "SELECT type, name, sql FROM sqlite_master WHERE name NOT LIKE 'sqlite%' ORDER BY type != 'table'"
            for kind, name, definition in connection.execute(query).fetchall():
                yield definition, ()
                if kind == "table":
                    with closing(connection.execute(f'SELECT * FROM "{name}"')) as rows:
                        insert = f'INSERT INTO "{name}" VALUES ({", ".join("?" * len(rows.description))})'
                        yield from ((insert, row) for row in rows)

    # Owners

    def _life_path(self, owner: str) -> Path:
        return Path(f"{self._path}-owner-{owner}")

    def owner(self, execute: Execute) -> str:
        """The file is kept from run to run. Making it also clears away those of dead processes."""
        if self._life is None:
            # This is a write transaction, so no other process is between making its file and locking it.
            for path in self._beside("owner"):
                self.is_alive(execute, path.name.rpartition("-")[2])
            owner = uuid.uuid4().hex
            self._life = owner, OwnerLock(self._life_path(owner))
        return self._life[0]

    def is_alive(self, execute: Execute, owner: str) -> bool:
        if not owner.isalnum() or (self._life and self._life[0] == owner):
            return False
        if is_locked(self._life_path(owner)):
            return True
        if not self.is_read_only:
            self._life_path(owner).unlink(missing_ok=True)
        return False

    def disown(self) -> None:
        if self._life:
            (_, sign), self._life = self._life, None
            sign.close()

    def before_fork(self) -> None:
        super().before_fork()
        self._disconnect()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child and self._life:
            self._life[1].leave_to_parent()
            self._life = None
        super().after_fork(in_child=in_child)


def write_journal(path: Path, version: int, rows_of: Callable[[str, list[str]], Iterable[Sequence[Any]]]) -> None:
    """Make a journal of a format in an empty file. `rows_of` is given the name of each table, and its columns."""
    with closing(_Draft(str(path), create=True)) as draft, draft.transaction(write=True) as execute:
        create_tables(execute, _DIALECT, version)
        tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
        for (table,) in execute(tables, []).fetchall():
            columns = [name for (name,) in execute("SELECT name FROM pragma_table_info(?)", [table]).fetchall()]
            for row in rows_of(table, columns):
                execute(f"INSERT INTO {table} VALUES ({slots(columns)})", row)
        label_file(execute, version)


class _Draft(Sqlite):
    """A copy in the making. Nobody else has it open, and if anything fails it is thrown away."""

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        connection.executescript("PRAGMA journal_mode = MEMORY; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
        return connection

    def _explain(self, error: Exception) -> JournalError:
        return JournalError(f"The copy cannot be written: {error}.")
