"""What the store needs of a database: transactions, and a way to tell which processes are alive."""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Coroutine, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

from toolbound._core.errors import JournalError
from toolbound._journal.at_fork import watch_forks
from toolbound._threads import ThreadQueue

T = TypeVar("T")
_is_blocking: ContextVar[bool] = ContextVar("toolbound_blocking", default=False)


class Rows(Protocol):
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


Execute = Callable[[str, Sequence[Any]], Rows]


def slots(values: Collection[object]) -> str:
    """The placeholders for a list of values in a query."""
    return ", ".join("?" * len(values))


class Stale(Exception):
    """The data that an operation read has changed, so the operation must start again."""


class Unreachable(JournalError):
    """The database cannot be reached now, but may be back soon."""


class OldFormat(JournalError):
    """The journal would have to be migrated, and is open only for reading."""

    def __init__(self, found: int) -> None:
        super().__init__(f"The journal has the older format {found}, and is open only for reading.")


def blocking(operation: Coroutine[Any, Any, T]) -> T:
    """Run a store operation in this thread, without an event loop. The operation must not take a lease.

    This lets sync code read or cancel a run from anywhere, even while a tool blocks the agent's event loop.
    """
    token = _is_blocking.set(True)
    try:
        operation.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    finally:
        _is_blocking.reset(token)
    raise AssertionError("The operation needs an event loop.")


async def off_loop(threads: ThreadQueue | None, function: Callable[..., T], *args: Any) -> T:
    """Call a function in a thread of `threads`, or of the loop's default pool. Under `blocking`, call it directly."""
    if _is_blocking.get():
        return function(*args)
    return await (
        threads.run(function, *args) if threads else asyncio.get_running_loop().run_in_executor(None, function, *args)
    )


class Database(ABC):
    """A database. Its sync methods block and are thread-safe. Queries must work in both SQLite and PostgreSQL.

    Attributes:
        threads: How many transactions may be under way at once.
        reading_threads: Further threads, for reads alone. Without them, reads share the others.
        lock_row: Ends a SELECT whose rows no other transaction may change.
        lock_free_rows: Does the same, but leaves out the rows that another transaction has locked.
        round_down: A template for the SQL that rounds a positive number down.
        join_texts: The aggregate that joins texts with a separator.
        lock: Guards the connections, and the change between holding leases and holding none.
        is_read_only: It refuses every write, and is neither created nor migrated.
        generation: Changes when the database was restored under this process. What was read before may then be wrong.
    """

    threads: ClassVar[int]
    reading_threads: ClassVar[int] = 0
    lock_row: ClassVar[str] = ""
    round_down: ClassVar[str] = "CAST({} AS INTEGER)"
    join_texts: ClassVar[str] = "group_concat"
    lock_free_rows: ClassVar[str] = ""
    is_read_only = False
    generation = ""

    def __init__(self) -> None:
        self._reset()
        watch_forks(self)

    def _reset(self) -> None:
        self.lock = threading.RLock()
        self._new_pools()

    def _new_pools(self) -> None:
        self._executor = ThreadQueue(self.threads, "toolbound-journal")
        self._readers = (
            ThreadQueue(self.reading_threads, "toolbound-journal") if self.reading_threads else self._executor
        )

    @abstractmethod
    def transaction(self, *, write: bool, flush: bool = True) -> AbstractContextManager[Execute]:
        """Open a transaction, which commits on success. Any database error is raised as `JournalError`.

        A read transaction sees one snapshot. A write transaction sees everything committed before it took its locks.
        Every commit survives a crash of the process. With `flush`, this commit and all earlier ones also survive a
        power cut.
        """

    @abstractmethod
    def owner(self, execute: Execute) -> str:
        """The name under which this process holds leases."""

    @abstractmethod
    def is_alive(self, execute: Execute, owner: str) -> bool:
        """Whether `owner` is another process, and is still alive."""

    @abstractmethod
    def copy_to(self, path: Path) -> "Database":
        """Write a consistent copy to a new file.

        It is not a valid journal until `schema.label_file` is called on it.
        """

    @abstractmethod
    def copy_unmigrated(self, path: Path) -> None:
        """Write a consistent copy to an empty file, as a SQLite journal of the format that this one has."""

    @abstractmethod
    def _disconnect(self) -> None:
        """Close the connections. The next use connects again."""

    def _require_writable(self) -> None:
        if self.is_read_only:
            raise JournalError("The journal is open only for reading.")

    def now(self, execute: Execute) -> float:
        """The time of day, by a clock that all the journal's processes share."""
        return time.time()

    def lock_name(self, execute: Execute, name: str) -> None:  # noqa: B027 (optional)
        """Lock a name until the transaction ends. A database that has one writer at a time needs no such lock."""

    def lock_conversation(self, execute: Execute, number: int) -> None:
        """Lock a conversation's ledger, inbox and order of runs. Do this before locking the row of any of its runs."""
        # Without row locks, a transaction that writes has the whole database to itself.
        if self.lock_row:
            execute(f"SELECT 1 FROM conversations WHERE number = ?{self.lock_row}", [number])

    def disown(self) -> None:  # noqa: B027 (optional)
        """Stop looking alive under our present name. Without pulses, a database may do so by itself."""

    def on_pulse(self) -> None:  # noqa: B027 (optional)
        """Called at regular intervals while this process holds leases."""

    def count_deleted(self, execute: Execute) -> int:
        """A number that rises whenever a deleted run gives `erase_traces` more to do."""
        return 0

    def erase_traces(self, *, thorough: bool) -> None:  # noqa: B027 (optional)
        """Overwrite the data that deleted rows leave on disk. With `thorough`, raise `JournalError` if any is left."""

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function that uses the database, on one of the database's threads."""
        return await off_loop(self._executor, function, *args)

    async def read(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function(execute, *args)` in a transaction that only reads."""
        return await off_loop(self._readers, self._within, False, function, args)

    async def write(self, function: Callable[..., T], *args: Any) -> T:
        return await self.run(self._within, True, function, args)

    def _within(self, write: bool, function: Callable[..., T], args: tuple[Any, ...]) -> T:
        with self.transaction(write=write) as execute:
            return function(execute, *args)

    def close(self) -> None:
        pools = self._executor, self._readers
        self._new_pools()
        for pool in pools:
            pool.close()
        self._disconnect()

    def before_fork(self) -> None:
        self.lock.acquire()

    def after_fork(self, *, in_child: bool) -> None:
        self.lock.release()
        if in_child:
            self._reset()
