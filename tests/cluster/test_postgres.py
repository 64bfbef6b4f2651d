"""What is particular to PostgreSQL. The journal's own tests run on it too."""

import gc

import psycopg
import pytest
from serving import until
from support import sql, store_of

from toolbound import Agent, DefinitionError, JournalError
from toolbound._journal.schema import FORMAT
from toolbound._runtime import Selection, blocking, open_store


def test_a_journal_that_was_never_closed_gives_its_connections_back(postgres, recwarn):
    url = postgres.new_database()
    assert blocking(open_store(url).summaries(1, Selection())) == []
    gc.collect()
    with psycopg.connect(url, autocommit=True) as connection:
        others = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        until(lambda: not connection.execute(others).fetchall())
    assert not [warning for warning in recwarn if url.rpartition("/")[2] in str(warning.message)]


def test_an_owner_does_not_wait_to_sweep_away_another_who_is_coming_back(one, journal):
    agent = one.agent(journal=journal)
    sql(agent, "INSERT INTO owners VALUES ('back', '2020-01-01'), ('gone', '2020-01-01')")
    with psycopg.connect(journal) as other:
        other.execute("UPDATE toolbound_owners SET until = now() WHERE name = 'back'")
        store_of(agent).database.on_pulse()
        assert other.execute("SELECT name FROM toolbound_owners WHERE length(name) = 4").fetchall() == [("back",)]


def test_a_refusal_comes_with_its_cause(one, postgres):
    with pytest.raises(JournalError, match='database "nowhere" does not exist'):
        one.agent(journal=f"postgresql://toolbound@127.0.0.1:{postgres.port}/nowhere").get("r")


def test_a_newer_format_is_refused(one, journal):
    one.play("Done.", journal=journal)
    with psycopg.connect(journal) as connection:
        connection.execute("UPDATE toolbound_format SET version = version + 1")
    with pytest.raises(JournalError, match=f"newer journal format {FORMAT + 1}"):
        one.agent(journal=journal).get("r")


@pytest.mark.parametrize("url", ["postgresql://u:hunter22@127.0.0.1:9/db", "postgresql://u:hunter22@127.0.0.1:9/db?x"])
def test_an_error_does_not_repeat_the_password(url):
    with pytest.raises((JournalError, DefinitionError)) as caught:
        Agent("m", journal=url).get("r")
    assert "hunter22" not in str(caught.value)
