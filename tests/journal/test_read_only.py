"""A journal that is opened only for reading."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest

from toolbound import JournalError
from toolbound._runtime import Selection, blocking, open_store


@pytest.fixture
def agent(one, journal):
    one.fake.add("Hello.")
    agent = one.agent(journal=journal)
    agent.run("Hi.", run_id="r")
    return agent


def test_the_database_itself_refuses_a_write(agent, journal):
    with closing(open_store(journal, read_only=True)) as store:
        with pytest.raises(JournalError, match="open only for reading"):
            blocking(store.forget(conversation=agent.get("r").conversation))
        with pytest.raises(JournalError, match=r"read-?only"), store.database.transaction(write=False) as execute:
            execute("DELETE FROM runs", [])
        assert blocking(store.get("r")).id == "r"


def test_no_journal_is_created(journal, tmp_path):
    for _ in range(2):
        with closing(open_store(journal, read_only=True)) as store, pytest.raises(JournalError, match="no journal"):
            blocking(store.check())
    assert list(tmp_path.iterdir()) == []


def test_the_log_of_a_dead_process_is_read_and_left_where_it_is(one, tmp_path):
    one.fake.add("Hello.")
    one.agent(journal=tmp_path / "live.db").run("Hi.", run_id="r")
    files = [Path(shutil.copy(tmp_path / f"live.db{end}", tmp_path / f"dead.db{end}")) for end in ("", "-wal")]
    before = [file.read_bytes() for file in files]
    with closing(open_store(files[0], read_only=True)) as store:
        assert [run.id for run in store.every_summary(Selection())] == ["r"]
    assert [file.read_bytes() for file in files] == before
