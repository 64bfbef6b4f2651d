"""Connections to PostgreSQL on which no wait lasts for ever.

TCP's own timeouts do not notice a stuck proxy or a hung server, whose kernels go on acknowledging. Nothing here is
kept in the session, since behind a pooler each transaction may get another.
"""

import os
import selectors
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, cast

import psycopg
from psycopg import OperationalError
from psycopg_pool import ConnectionPool, PoolTimeout

# How long the server may say nothing before we ask whether it is still there.
QUIET_SECONDS = 5.0
# After a timeout, transactions fail at once for this long, so that those queued behind it do not each wait again.
_SHUN_SECONDS = 0.5
_RETRY_SECONDS = 1.0
_QUICK_SECONDS = 0.05
_IS_BUSY = "SELECT 1 FROM pg_stat_activity WHERE pid = %s AND wait_event_type IS DISTINCT FROM 'Client'"
# Databases in these encodings can store any text, and pass UTF-8 through unconverted.
_HOLD_EVERYTHING = ("UTF8", "SQL_ASCII")


class Silence(OperationalError):
    """The server did not answer in time."""


class BoundedConnection(psycopg.Connection[Any]):
    """A connection that stops waiting for a silent server.

    After each `QUIET_SECONDS` of silence it calls `keeps_waiting` with the total seconds, to ask whether to go on.
    """

    keeps_waiting: Callable[[float], bool] | None = None

    def wait(self, gen: Any, *args: Any, **options: Any) -> Any:
        """Every exchange with the server comes through here."""
        try:
            return super().wait(self._bounded(gen), *args, **options)
        except Silence:
            self.close()
            raise

    def _bounded(self, exchange: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        heard = asked = time.monotonic()
        is_given_up = False
        try:
            wanted = next(exchange)
            while True:
                began = time.monotonic()
                ready = yield wanted
                # psycopg also wakes us ten times a second when nothing is ready, and version 3.2 then wrongly reports
                # "ready". So we check the socket ourselves, unless the wake-up came quickly.
                if ready and (time.monotonic() - began < _QUICK_SECONDS or self._is_ready(wanted)):
                    heard = asked = time.monotonic()
                    is_given_up = False
                elif is_given_up:
                    raise Silence(f"the server has not answered for {time.monotonic() - heard:.0f} s")
                elif time.monotonic() - asked > QUIET_SECONDS:
                    # Do not raise yet. The answer may arrive during this check, so the loop looks once more.
                    is_given_up = not (self.keeps_waiting and self.keeps_waiting(time.monotonic() - heard))
                    asked = time.monotonic()
                wanted = exchange.send(ready)
        except StopIteration as done:
            return done.value

    def _is_ready(self, events: int) -> bool:
        with selectors.DefaultSelector() as selector:
            selector.register(self.fileno(), events)
            return bool(selector.select(0))


class _PoolConnector:
    """What the pool connects with. It keeps the cause of a failure, which the pool would only log."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = {"connect_timeout": int(QUIET_SECONDS)} | settings
        self._encoding = "UTF8"
        self.ready: list[BoundedConnection] = []
        self.failure = ""

    def connect(self, conninfo: str) -> BoundedConnection:
        try:
            connection = self.ready.pop() if self.ready else self.new()
        except psycopg.Error as error:
            self.failure = str(error)
            raise
        self.failure = ""
        return connection

    def new(self) -> BoundedConnection:
        """Connect in the database's own encoding, because PostgreSQL and Python do not always convert text alike."""
        encoding = self._encoding
        settings: dict[str, Any] = self._settings | {"client_encoding": encoding}
        connection = BoundedConnection.connect(**settings, autocommit=True, prepare_threshold=None)
        own = connection.pgconn.parameter_status(b"server_encoding") or b"UTF8"
        self._encoding = "UTF8" if own.decode() in _HOLD_EVERYTHING else own.decode()
        if self._encoding != encoding:
            connection.close()
            return self.new()
        return connection


def _close(pool: ConnectionPool[BoundedConnection], pid: int) -> None:
    # In a forked child, leave the connections open. Closing them would end the parent's sessions.
    if pid == os.getpid():
        pool.close(timeout=_RETRY_SECONDS)


class Connections:
    """Transactions on a pool of connections."""

    def __init__(self, settings: dict[str, Any], size: int) -> None:
        self._connector = _PoolConnector(settings)
        self._pool = ConnectionPool(
            connection_class=cast(type[BoundedConnection], self._connector),
            min_size=0,
            max_size=size,
            open=False,
            num_workers=1,
            reconnect_timeout=_RETRY_SECONDS,
        )
        self._shunned = (0.0, "")
        self.close = weakref.finalize(self, _close, self._pool, os.getpid())

    @contextmanager
    def transaction(
        self, begin: str, settings: str, patience: float, query: str = "SELECT"
    ) -> Iterator[tuple[BoundedConnection, list[Any]]]:
        """A transaction that commits on success. `settings` is a list of `set_config` calls.

        It comes with the rows of `query`, which costs no round trip of its own. A later statement may take up to
        `patience` seconds, as long as the server is seen to be working on it.
        """
        with self._unless_shunned():
            connection, backend, rows = self._begin(f"{begin}; SELECT pg_backend_pid(), {settings}; {query}".encode())
            connection.keeps_waiting = lambda quiet: quiet < patience and self._is_busy(backend)
            try:
                yield connection, rows
                connection.commit()
            finally:
                connection.keeps_waiting = None
                self._put_back(connection)

    @contextmanager
    def _unless_shunned(self) -> Iterator[None]:
        until, cause = self._shunned
        if time.monotonic() < until:
            raise OperationalError(cause)
        try:
            yield
        except Silence as silence:
            self._shunned = time.monotonic() + _SHUN_SECONDS, str(silence)
            self._pool.drain()
            raise

    def _begin(self, statements: bytes) -> tuple[BoundedConnection, int, list[Any]]:
        if self._pool.closed:
            # Make the first connection here, so that a wrong address or password is reported at once.
            self._connector.ready.append(self._connector.new())
            self._pool.open()
            return self._begin_on(self._take(), statements)
        connection = self._take()
        try:
            return self._begin_on(connection, statements)
        except OperationalError:
            # If a restart or a firewall has ended one idle connection, it has ended them all.
            self._pool.drain()
        return self._begin_on(self._take(), statements)

    def _take(self) -> BoundedConnection:
        give_up = time.monotonic() + 2 * QUIET_SECONDS
        while time.monotonic() < give_up:
            # Asking again makes the pool try again. Its own backoff would prolong an outage, while our leases run out.
            with suppress(PoolTimeout):
                return self._pool.getconn(timeout=_RETRY_SECONDS)
        if failure := self._connector.failure:
            raise Silence(failure)
        raise OperationalError("all of this process's connections are waiting for the server")

    def _begin_on(self, connection: BoundedConnection, statements: bytes) -> tuple[BoundedConnection, int, list[Any]]:
        try:
            cursor = connection.execute(statements)
            cursor.nextset()
            backend = cursor.fetchall()[0][0]
            cursor.nextset()
            return connection, backend, cursor.fetchall()
        except BaseException:
            self._put_back(connection)
            raise

    def _put_back(self, connection: BoundedConnection) -> None:
        try:
            with suppress(psycopg.Error):
                connection.rollback()
        finally:
            self._pool.putconn(connection)

    def _is_busy(self, backend: int) -> bool:
        """Ask on a new connection whether a backend is still working.

        If it waits for its client, a message was lost.
        """
        with suppress(psycopg.Error), closing(self._connector.new()) as connection:
            return bool(connection.execute(_IS_BUSY, [backend]).fetchone())
        return False
