"""A server that says nothing is given up, and one that is only slow is not. A wait with no bound hangs these tests."""

import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from samples import restore
from servers import PgBouncer, Relay
from serving import until
from support import outcomes, sql, store_of

from toolbound import JournalError, tool
from toolbound._journal import postgres as module
from toolbound._journal import postgres_pool, schema
from toolbound._runtime import blocking, open_store
from toolbound.testing import call


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(postgres_pool, "QUIET_SECONDS", 1.0)


@pytest.fixture
def relay(postgres):
    with Relay(postgres) as relay:
        yield relay


def test_a_run_gives_up_a_server_that_has_gone_silent(one, journal, relay, monkeypatch):
    monkeypatch.setattr("toolbound._journal.recorder.OUTAGE_SECONDS", 1.0)

    @tool(effect="read")
    def look() -> int:
        """Look."""
        relay.is_silent = True
        return 7

    one.fake.add(call("look"))
    agent = one.agent([look], journal=relay.to(journal))
    with pytest.raises(JournalError, match=r"timeout expired|has not answered"):
        agent.run("Go.")
    agent.close()
    until(lambda: store_of(agent)._leases._pulse is None)


@pytest.mark.parametrize("last", [b"BEGIN", b"advisory", b"CREATE TABLE", b"COMMIT"])
def test_set_up_gives_up_a_silent_connection(journal, relay, last):
    relay.on_request = lambda data: last in data
    with pytest.raises(JournalError, match="has not answered"):
        blocking(open_store(relay.to(journal)).check())


def test_a_rollback_is_given_up_and_its_cause_is_raised(one, journal, relay):
    database = store_of(one.agent(journal=relay.to(journal))).database
    with pytest.raises(ZeroDivisionError), database.transaction(write=True):
        relay.mute_open_connections()
        raise ZeroDivisionError


def test_sending_is_given_up(one, journal, relay):
    database = store_of(one.agent(journal=relay.to(journal))).database
    with pytest.raises(JournalError, match="has not answered"), database.transaction(write=True) as execute:
        relay.mute_open_connections()
        execute("SELECT length(?)", ["x" * 30_000_000])


def test_idle_connections_that_a_firewall_has_dropped_are_replaced(one, journal, relay):
    one.fake.add("Done.")
    run = one.ask(agent := one.agent(journal=relay.to(journal)))
    relay.mute_open_connections()
    assert agent.get(run.id).text == "Done."


@pytest.mark.parametrize("kind", [b"write_started", b"call_finished", b"ended"])
def test_a_commit_whose_answer_never_comes_is_not_made_twice(one, journal, relay, kind):
    storing, lost = set(), []

    def on_request(data):
        # The relay has a thread for each connection. Their ids would not do, since a new thread may get an old one's.
        if b'"kind":"%b"' % kind in data:
            storing.add(threading.current_thread())
        if is_lost := b"COMMIT" in data and threading.current_thread() in storing:
            lost.append(data)
        return is_lost

    relay.on_request = on_request
    run = one.play(call("order"), "Done.", journal=relay.to(journal))
    assert (outcomes(run), len(one.shop.orders), len(lost)) == ([("ok", None)], 1, 1)
    assert one.agent(journal=journal).get(run.id).messages == run.messages


def test_what_comes_right_after_a_wait_in_vain_does_not_wait_again(journal, relay, monkeypatch):
    monkeypatch.setattr(postgres_pool, "_SHUN_SECONDS", 1000)
    store, relay.on_request = open_store(relay.to(journal)), lambda data: b"BEGIN" in data
    for _ in range(2):
        with pytest.raises(JournalError, match="has not answered"):
            blocking(store.check())
        relay.on_request = lambda data: False


def test_a_slow_statement_is_waited_for_but_not_for_ever(one, journal, monkeypatch):
    agent = one.agent(journal=journal)
    sql(agent, "SELECT pg_sleep(1.8)")
    monkeypatch.setattr(module, "STATEMENT_SECONDS", 0.5)
    with pytest.raises(JournalError, match="has not answered"):
        sql(agent, "SELECT pg_sleep(10)")


def test_a_long_migration_is_not_cut_off_nor_are_those_who_wait_behind_it(postgres, monkeypatch):
    migrate, migrations = module.migrate, []

    def slowly(execute, *args):
        migrations.append(execute("SELECT pg_sleep(3)", []))
        migrate(execute, *args)

    monkeypatch.setattr(module, "migrate", slowly)
    monkeypatch.setattr(module, "STATEMENT_SECONDS", 0.5)
    url = postgres.new_database(statement_timeout="2s")
    # More of them wait than the pooler has connections.
    with PgBouncer(postgres) as pooler, ThreadPoolExecutor(5) as threads:
        counts = threads.map(lambda _: blocking(open_store(pooler.to(url)).count_due(None)), range(5))
        assert (list(counts), len(migrations)) == ([{}] * 5, 1)


@pytest.mark.parametrize(("first", "then"), [("queue", "runs"), ("inbox", "runs"), ("runs", "queue"), ("runs", "news")])
def test_a_migration_does_not_deadlock_with_a_process_of_format_2(journal, monkeypatch, first, then):
    restore("format-2-varied", journal)
    shut_out, attempts = module._shut_out_old_release, []
    monkeypatch.setattr(module, "_shut_out_old_release", lambda *args: (attempts.append(1), shut_out(*args)))
    with ThreadPoolExecutor(1) as threads, psycopg.connect(journal) as old:
        # In a deadlock, this process would be the first to notice, and so the one to fail.
        old.execute("SET deadlock_timeout = '50ms'")
        old.execute(f"SELECT 1 FROM toolbound_{first}")
        opened = threads.submit(blocking, open_store(journal).check())
        until(lambda: len(attempts) > 1 or old.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall())
        old.execute(f"SELECT 1 FROM toolbound_{then}")
        old.commit()
        opened.result()


def test_a_migration_lets_an_old_process_finish_its_transaction(journal, monkeypatch):
    with monkeypatch.context() as old_release:
        old_release.setattr(schema, "_MIGRATIONS", schema._MIGRATIONS[:1])
        old_release.setattr(module, "FORMAT", 1)
        with open_store(journal).database.transaction(write=True):
            pass
    with ThreadPoolExecutor(1) as threads, psycopg.connect(journal) as old:
        old.execute("SELECT n FROM toolbound_runs FOR UPDATE")
        count = threads.submit(blocking, open_store(journal).count_due(None))
        until(lambda: old.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall())
        old.execute("INSERT INTO toolbound_owners VALUES ('old', now())")
        old.execute("INSERT INTO toolbound_entries VALUES (1, 0, '{}')")
        old.execute("UPDATE toolbound_runs SET owner = NULL WHERE n = 1")
        old.commit()
        assert count.result() == {}
