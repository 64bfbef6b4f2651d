"""Processes that are killed or held up while they migrate a journal, and one that waits behind them."""

import os
import signal
import sqlite3
import time
from contextlib import closing
from itertools import count
from types import SimpleNamespace

from toolbound import JournalError
from toolbound._journal import sqlite, upgrade
from toolbound._runtime import blocking, open_store


def raw(journal, statement):
    """Runs a statement without opening the journal as one. `{}` goes before the name of a table."""
    if "://" in journal:
        import psycopg

        with psycopg.connect(journal) as connection:
            rows = connection.execute(statement.replace("{}", "toolbound_"))
            return rows.fetchall() if rows.description else None
    with closing(sqlite3.connect(journal, isolation_level=None)) as connection:
        return connection.execute(statement.replace("{}", "")).fetchall()


def open_once(journal):
    with closing(open_store(journal)) as store:
        blocking(store.check())


def _open_until_killed(journal, number):
    statements = count()

    def step(statement=None):
        if next(statements) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    def traced(*args, connect=sqlite3.connect, **options):
        connection = connect(*args, **options)
        connection.set_trace_callback(step)
        return connection

    sqlite3.connect = traced
    if "://" in journal:
        import psycopg

        execute, commit = psycopg.Connection.execute, psycopg.Connection.commit
        psycopg.Connection.execute = lambda *args, **options: step() or execute(*args, **options)
        psycopg.Connection.commit = lambda connection: step() or commit(connection)
    open_once(journal)


def kill_on_request(journal, scratch, pipe):
    """For each number that it gets, a child opens the journal and is killed at that statement. Sends its status."""
    # The children are quick once all that they need is loaded.
    open_once(scratch)
    if "://" in journal:
        open_store(journal)
    while True:
        number = pipe.recv()
        if not (child := os.fork()):
            try:
                _open_until_killed(journal, number)
                os._exit(0)
            finally:
                os._exit(1)
        pipe.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def open_slowly(journal, begun, go_on):
    def held_up(execute, chains=upgrade._chains):
        begun.set()
        go_on.wait()
        return chains(execute)

    upgrade._chains = held_up
    open_once(journal)


def write_impatiently(journal, said, looks=None):
    """Releases `looks` each time that it has looked whether another process is still migrating."""

    def counted(path, is_locked=sqlite.is_locked):
        looks.release()
        return is_locked(path)

    sqlite.BUSY_SECONDS, sqlite.is_locked = 0.3, counted
    if "://" in journal:
        from toolbound._journal import postgres

        postgres.time = SimpleNamespace(sleep=lambda seconds: (looks.release(), time.sleep(seconds)))
    try:
        with closing(open_store(journal)) as store, store.database.transaction(write=True):
            said.put("written")
    except JournalError as error:
        said.put(str(error))
