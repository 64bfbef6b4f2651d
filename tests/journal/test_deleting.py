"""What the service's `DELETE` and `prune` leave in a SQLite file's log. Neither rewrites the file."""

import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from callers import counted
from serving import until
from support import store_of

from toolbound._journal.database import blocking
from toolbound._journal.sqlite import Sqlite


@pytest.fixture
def file(tmp_path):
    return tmp_path / "runs.db"


def all_bytes(file):
    # In another process, so that this one keeps its locks on every system.
    return subprocess.check_output(["cat", file, f"{file}-wal"])


@pytest.mark.parametrize("how", ["DELETE", "prune"])
def test_deleting_outwaits_a_reader_and_holds_up_no_run(one, file, monkeypatch, how):
    one.fake.add("A secret.", "Done.")
    agent, other = one.agent(journal=file), one.agent(journal=file)
    agent.run("Go.", conversation="chat")
    store, tries = store_of(agent), counted(monkeypatch, Sqlite, "_empty_log")
    with closing(sqlite3.connect(file, isolation_level=None)) as reader, ThreadPoolExecutor() as threads:
        reader.executescript("BEGIN; SELECT count(*) FROM entries")
        deleting = threads.submit(blocking, store.delete("chat") if how == "DELETE" else store.prune(2**40))
        until(lambda: tries)
        assert other.run("Go.").text == "Done."
        reader.commit()
        assert (deleting.result(), b"secret" in all_bytes(file)) == (1, False)


def test_one_deletion_outwaits_a_reader_for_all_so_that_they_do_not_take_every_thread(one, file, monkeypatch):
    one.fake.add("A secret.", "Another secret.")
    agent = one.agent(journal=file)
    for name in "ab":
        agent.run("Go.", conversation=name)
    store, tries = store_of(agent), counted(monkeypatch, Sqlite, "_empty_log")
    with closing(sqlite3.connect(file, isolation_level=None)) as reader, ThreadPoolExecutor() as threads:
        reader.executescript("BEGIN; SELECT count(*) FROM entries")
        first = threads.submit(blocking, store.delete("a"))
        until(lambda: tries)
        assert (blocking(store.delete("b")), first.done()) == (1, False)
        reader.commit()
        assert (first.result(), b"secret" in all_bytes(file)) == (1, False)


def test_a_log_that_grew_behind_a_long_reader_does_not_keep_what_was_deleted(one, file, monkeypatch):
    def write(megabytes):
        for _ in range(megabytes):
            with store_of(agent).database.transaction(write=True) as execute:
                execute("INSERT INTO wholes SELECT 0, count(*), 0, 1, zeroblob(1000000) FROM wholes", [])

    one.fake.add("Done.", "A secret.")
    agent = one.agent(journal=file)
    agent.run("Go.")
    with closing(sqlite3.connect(file, isolation_level=None)) as reader:
        reader.executescript("BEGIN; SELECT count(*) FROM entries")
        write(6)
        agent.run("Go.", conversation="chat")
        with monkeypatch.context() as patch:
            patch.setattr("toolbound._journal.sqlite.BUSY_SECONDS", 0)
            assert blocking(store_of(agent).delete("chat")) == 1
    write(2)
    assert b"secret" not in all_bytes(file)
