"""PostgreSQL as others have set it up: behind a pooler, with other defaults, in other encodings."""

import asyncio
from collections import Counter

import psycopg
import pytest
from rating import race
from servers import PgBouncer, Postgres
from support import Harness, outcomes, store_of

from toolbound import Caller, JournalError, RunNotFound
from toolbound._journal import postgres as module
from toolbound._runtime import blocking, open_store
from toolbound.testing import FakeClaude, call

LEVELS = ["repeatable read", "serializable"]
# The yen sign is one that EUC_JP's codec takes, and gives back as a backslash.
WORDS = "退款 🙂 é ¥ 〜"


@pytest.fixture(scope="module")
def pgbouncer(postgres):
    with PgBouncer(postgres) as pooler:
        yield pooler


def crowd(url):
    """Four agents open a new journal at once, and make 24 runs in 6 conversations."""

    def model(request):
        prompt = request["messages"][-1]["content"]
        return call("order", sku=prompt) if isinstance(prompt, str) else "Done."

    async def go(agents):
        return await asyncio.gather(*(agents[n % 4].run(f"Go {n}.", conversation=f"c{n % 6}") for n in range(24)))

    with Harness("async-json") as harness, FakeClaude(then=model) as fake:
        agents = [harness.agent(client=harness.client(fake.url), journal=url) for _ in range(4)]
        runs = harness.wait(go(agents))
        assert [outcomes(run) for run in runs] == [[("ok", None)]] * 24
        assert (len(harness.shop.orders), len(harness.wait(agents[0].conversation("c0")).messages)) == (24, 16)


def test_runs_go_side_by_side_behind_pgbouncer_and_leave_nothing_in_its_sessions(postgres, pgbouncer):
    url = pgbouncer.to(postgres.new_database(synchronous_commit="off"))
    crowd(url)
    left = (
        "SELECT name FROM pg_prepared_statements UNION ALL SELECT name FROM pg_settings "
        "WHERE source = 'session' AND name <> 'client_encoding'"
    )
    with psycopg.connect(url, autocommit=True, prepare_threshold=None) as connection:
        assert [connection.execute(left).fetchall() for _ in range(3)] == [[]] * 3


def test_processes_share_a_rate_behind_pgbouncer_and_leave_no_lock(postgres, pgbouncer):
    url = postgres.new_database(default_transaction_isolation="serializable")
    fates = Counter(race(pgbouncer.to(url)))
    assert [fates[tenant, fate] for tenant in "ab" for fate in ("ok", "rate_limited")] == [25, 35] * 2
    with psycopg.connect(url) as connection:
        assert connection.execute("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'").fetchall() == []


@pytest.mark.parametrize("level", LEVELS)
def test_runs_go_side_by_side_whatever_the_default_isolation(postgres, level):
    crowd(postgres.new_database(default_transaction_isolation=level))


@pytest.mark.parametrize("level", LEVELS)
def test_set_up_sees_what_another_made_just_before_it_got_the_lock(postgres, monkeypatch, level):
    url = postgres.new_database(default_transaction_isolation=level)
    late, early, execute = open_store(url), open_store(url), module._execute

    def overtaken(connection, query, values):
        if "advisory" in query:
            monkeypatch.undo()
            blocking(early.check())
        return execute(connection, query, values)

    monkeypatch.setattr(module, "_execute", overtaken)
    assert (blocking(late.count_due(None)), early.database._is_set_up) == ({}, True)


def test_a_crash_loses_no_commit_where_commits_are_not_flushed_by_default(one):
    with Postgres("synchronous_commit=off", "wal_writer_delay=10s") as server:
        url = server.new_journal()
        run = one.play(call("order"), "Done.", journal=url)
        server.stop()
        server.start()
        assert one.agent(journal=url).get(run.id).messages == run.messages


@pytest.mark.parametrize("setting", ["local", "remote_apply"])
def test_a_setting_that_flushes_is_left_alone(one, journal, setting):
    agent = one.agent(journal=f"{journal}%20-csynchronous_commit%3D{setting}")
    with store_of(agent).database.transaction(write=True) as execute:
        assert execute("SHOW synchronous_commit", []).fetchone() == (setting,)


@pytest.mark.parametrize(
    ("encoding", "way"),
    [("SQL_ASCII", ""), ("LATIN1", ""), ("LATIN1", "pooled"), ("EUC_JP", ""), ("UTF8", "?client_encoding=LATIN1")],
)
def test_any_text_is_kept_in_any_encoding(one, postgres, pgbouncer, encoding, way):
    url = postgres.new_database(encoding)
    url = pgbouncer.to(url) if way == "pooled" else url + way
    one.fake.add(call("lookup", sku=WORDS), f"{WORDS} \x01004e2d")
    caller, reader = Caller(f"u {WORDS}", tenant=f"t {WORDS}"), one.agent(journal=url)
    run = one.ask(one.agent(journal=url), WORDS, caller=caller, run_id=f"r {WORDS}", conversation=f"c {WORDS}")
    (found,) = reader.runs(caller=caller, conversation=run.conversation)
    assert (found.id, found.conversation, found.caller) == (f"r {WORDS}", f"c {WORDS}", caller)
    assert reader.get(run.id).messages == run.messages
    with pytest.raises(RunNotFound):
        reader.get(run.id.replace("退", "进"))
    assert reader.forget(caller=caller) == 1


def test_text_that_looks_like_an_escape_is_kept(one, postgres):
    with store_of(one.agent(journal=postgres.new_database("LATIN1"))).database.transaction(write=False) as execute:
        assert execute("SELECT ?", ["\x01004e2d"]).fetchone() == ("\x01004e2d",)


@pytest.mark.parametrize(("encoding", "name"), [("LATIN1", "café"), ("SQL_ASCII", "退款 🙂")])
def test_what_the_database_can_hold_is_stored_as_format_1_stored_it(one, postgres, encoding, name):
    url = postgres.new_database(encoding)
    one.fake.add("Done.")
    one.ask(one.agent(journal=url), run_id=name)
    with psycopg.connect(url) as connection:
        assert connection.execute("SELECT 1 FROM toolbound_runs WHERE id = %s", [name]).fetchall() == [(1,)]


@pytest.mark.parametrize("encoding", ["EUC_TW", "MULE_INTERNAL"])
def test_an_encoding_that_python_lacks_is_refused_by_name(one, postgres, encoding):
    with pytest.raises(JournalError, match=encoding):
        one.agent(journal=postgres.new_database(encoding)).get("r")
