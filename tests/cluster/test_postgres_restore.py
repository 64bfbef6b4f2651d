"""A journal that was restored with PostgreSQL's own tools is noticed, and one that was only looked after is not."""

import re
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import psycopg
import pytest
from samples import make_tools
from servers import PgBouncer, Postgres, client
from serving import until
from support import outcomes
from upgrading import open_once, raw

from toolbound import JournalError, RunConflict, tool
from toolbound._journal import postgres as module
from toolbound._journal import postgres_restore, schema
from toolbound.testing import call

PAY = call("pay", amount=500, card="4242")


@pytest.fixture
def made():
    return []


@pytest.fixture
def url(postgres):
    postgres.drop_idle_connections()
    return postgres.new_database()


@pytest.fixture
def agent_at(one, made):
    return lambda url, *more: one.agent([*make_tools(made), *more], journal=url)


@pytest.fixture
def prepare(one, agent_at):
    """Stores a run that has answered, and one whose payment is approved and not yet made."""

    def prepare(url):
        agent = agent_at(url)
        one.fake.add("Hello.", PAY)
        agent.run("Hello.", run_id="done")
        agent.approve("due", agent.run("Pay.", run_id="due", conversation="c").pending[0].id, by="ops")
        return agent

    return prepare


def alter(url, *statements):
    with psycopg.connect(url, autocommit=True) as connection:
        for statement in statements:
            connection.execute(statement)


def marked(url):
    query = """SELECT id FROM {}runs JOIN {}entries ON run = number WHERE body LIKE '%"backed_up"%' ORDER BY 1"""
    return [run_id for (run_id,) in raw(url, query)]


def dump(url, *words):
    return client("pg_dump", "--dbname", url, *words)


def load(url, dumped, *words):
    if dumped.startswith(b"PGDMP"):
        client("pg_restore", "--dbname", url, "--exit-on-error", *words, stdin=dumped)
    else:
        client("psql", "--dbname", url, "--set=ON_ERROR_STOP=1", *words, stdin=dumped)


def as_role(url, *grants):
    name = f"r{uuid.uuid4().hex}"
    alter(url, f"CREATE ROLE {name} LOGIN", *(f"GRANT {grant} TO {name}" for grant in grants))
    return url.replace("//toolbound@", f"//{name}@")


@pytest.fixture
def pay(one, made):
    def pay(agent):
        one.fake.add("Paid.")
        assert (agent.resume("due").text, made.pop()) == ("Paid.", ("pay", 500))

    return pay


@pytest.fixture
def assert_noticed(made, pay):
    def assert_noticed(agent, url):
        run = agent.resume("due")
        assert ([each.reason for each in run.pending], made) == (["restored"], [])
        agent.approve("due", run.pending[0].id, by="ops")
        pay(agent)
        assert marked(url) == ["due"]

    return assert_noticed


@pytest.mark.parametrize("form", ["plain", "custom"])
@pytest.mark.parametrize("place", ["database", "cluster"])
def test_a_dump_is_noticed_in_a_new_place(postgres, url, prepare, pay, agent_at, assert_noticed, form, place):
    agent = prepare(url)
    dumped = dump(url, f"--format={form}")
    pay(agent)
    with Postgres() if place == "cluster" else nullcontext(postgres) as server:
        load(new := server.new_database(), dumped)
        assert_noticed(agent_at(new), new)
    assert marked(url) == []


@pytest.mark.parametrize("way", ["plain", "custom", "data", "pooled"])
def test_a_process_that_stayed_connected_notices_a_dump(postgres, url, prepare, pay, assert_noticed, way):
    with PgBouncer(postgres) as pooler:
        agent = prepare(pooler.to(url) if way == "pooled" else url)
        dumped = dump(url, {"custom": "--format=custom", "data": "--data-only"}.get(way, "--clean"))
        # Having noticed one restore must not hide the next of the same dump.
        for _ in range(2):
            if way == "data":
                alter(url, "TRUNCATE toolbound_format, " + ", ".join(f"toolbound_{name}" for name in module._TABLES))
            load(url, dumped, *["--clean"] * (way == "custom"))
            assert_noticed(agent, url)


def test_a_copy_of_the_database_is_noticed(postgres, url, prepare, agent_at, assert_noticed):
    prepare(url).close()
    alter(postgres.url, f"CREATE DATABASE {(name := url.rpartition('/')[2])}_copy TEMPLATE {name}")
    assert_noticed(agent_at(f"{url}_copy"), f"{url}_copy")


def test_a_dump_is_noticed_in_a_journal_that_was_created_first(postgres, url, prepare, agent_at, assert_noticed):
    prepare(url)
    open_once(new := postgres.new_database())
    load(new, dump(url, "--data-only"))
    assert_noticed(agent_at(new), new)


@pytest.mark.parametrize("way", ["direct", "pooled"])
def test_a_point_in_time_is_noticed_by_a_process_that_stayed_up(prepare, pay, assert_noticed, way):
    with Postgres("wal_keep_size=1GB") as old, Postgres(copy_of=old) as new, PgBouncer(old) as pooler:
        # An ordinary role must be able to read the timeline.
        url = old.url if way == "pooled" else as_role(old.url, "CREATE ON SCHEMA public")
        agent = prepare(pooler.to(url) if way == "pooled" else url)
        alter(old.url, "SELECT pg_create_restore_point('approved')")
        pay(agent)
        old.stop()
        new.port = old.port
        new.start_as(
            "recovery",
            f"restore_command='cp {old.folder}/data/pg_wal/%f %p'",
            "recovery_target_name=approved",
            "recovery_target_action=promote",
        )
        until(lambda: raw(new.url, "SELECT pg_is_in_recovery()") == [(False,)])
        assert_noticed(agent, new.url)


def test_a_standby_can_be_read_and_its_promotion_counts_as_a_restore(prepare, agent_at, assert_noticed):
    with Postgres() as primary:
        prepare(primary.url)
        with Postgres(copy_of=primary) as standby:
            standby.start_as("standby")
            agent = agent_at(standby.url)
            assert (agent.get("done").text, agent.get("due").pending) == ("Hello.", [])
            standby.promote()
            assert_noticed(agent, standby.url)


def test_ordinary_upkeep_is_no_restore(prepare, pay, agent_at):
    with Postgres() as server:
        agent = prepare(url := server.url)
        for mode in ("fast", "immediate"):
            server.stop(mode)
            server.start()
            agent.get("due")
        dump(url)
        for statement in ("VACUUM FREEZE", "VACUUM FULL", "REINDEX DATABASE postgres", "SELECT pg_switch_wal()"):
            alter(url, statement)
            agent.get("due")
        pay(agent_at(url))
        assert marked(url) == []


@pytest.mark.parametrize("is_restored", [False, True])
def test_a_later_migration_neither_fakes_a_restore_nor_hides_one(url, prepare, monkeypatch, is_restored):
    prepare(url)
    if is_restored:
        load(url, dump(url, "--clean"))
    monkeypatch.setattr(module, "FORMAT", schema.FORMAT + 1)
    monkeypatch.setattr(module, "migrate", lambda *_: None)
    open_once(url)
    assert (raw(url, "SELECT version FROM {}format"), marked(url)) == ([(module.FORMAT,)], ["due"] * is_restored)


def test_an_operator_can_say_that_it_was_restored(url, prepare, assert_noticed):
    agent = prepare(url)
    alter(url, "UPDATE toolbound_format SET origin = NULL")
    assert_noticed(agent, url)


def test_processes_that_race_mark_a_run_once(url, prepare, agent_at, monkeypatch):
    prepare(url)
    load(url, dump(url, "--clean"))
    together = threading.Barrier(5)

    def once_all_have_noticed(execute):
        together.wait(30)
        return postgres_restore.may_mark(execute)

    monkeypatch.setattr(module, "may_mark", once_all_have_noticed)
    with ThreadPoolExecutor(5) as threads:
        seen = threads.map(lambda agent: agent.get("due").pending[0].reason, [agent_at(url) for _ in range(5)])
        assert (list(seen), marked(url)) == (["restored"] * 5, ["due"])


def test_nothing_is_marked_until_the_whole_dump_is_in(postgres, url, prepare, agent_at, assert_noticed):
    prepare(url)
    # psql's own commands must come in pairs, within one session.
    agent, dumped = agent_at(new := postgres.new_database()), re.sub(rb"(?m)^\\(un)?restrict .*", b"", dump(url))
    cuts = [dumped.index(b"COPY public.toolbound_%b " % table) for table in (b"format", b"runs")]
    for part in (dumped[: cuts[0]], dumped[cuts[0] : cuts[1]]):
        load(new, part)
        with pytest.raises(JournalError, match="is being restored"):
            agent.get("due")
    load(new, dumped[cuts[1] :])
    assert_noticed(agent, new)


@pytest.mark.parametrize("may_see_timeline", [True, False])
def test_a_role_that_owns_nothing_notices(url, prepare, agent_at, assert_noticed, may_see_timeline):
    prepare(url)
    if not may_see_timeline:
        alter(url, "REVOKE EXECUTE ON FUNCTION pg_current_wal_lsn FROM PUBLIC")
    agent = agent_at(as_role(url, "SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public"))
    assert (agent.get("due").pending, marked(url)) == ([], [])
    load(url, dump(url, "--clean"))
    assert_noticed(agent, url)


@pytest.mark.parametrize("how", ["grants", "setting", "all but the stamp"])
def test_a_role_that_cannot_mark_reads_and_starts_no_write(url, prepare, agent_at, made, how):
    prepare(url)
    load(url, dump(url, "--clean"))
    limited = as_role(url, f"{'SELECT' if how == 'grants' else 'ALL'} ON ALL TABLES IN SCHEMA public")
    role = limited.partition("//")[2].partition("@")[0]
    if how == "setting":
        alter(url, f"ALTER ROLE {role} SET default_transaction_read_only = on")
    else:
        alter(url, f"REVOKE UPDATE ON toolbound_format FROM {role}")
    agent = agent_at(limited)
    assert agent.get("done").text == "Hello."
    with pytest.raises(JournalError, match="was restored"):
        agent.resume("due")
    assert (made, marked(url)) == ([], [])


def test_a_damaged_run_is_left_alone(one, url, prepare, agent_at, assert_noticed):
    one.fake.add(PAY)
    agent_at(url).run("Pay.", run_id="torn")
    prepare(url)
    raw(url, "UPDATE {}entries SET body = '{' WHERE run = 1 AND seq = 1")
    load(url, dump(url, "--clean"))
    assert_noticed(agent := agent_at(url), url)
    with pytest.raises(JournalError, match="corrupt"):
        agent.resume("torn")


def test_a_run_at_work_starts_no_write_though_its_epoch_comes_round_again(one, url, agent_at, made):
    dumps, epoch = [], "SELECT epoch FROM {}runs"

    def restore():
        before = raw(url, epoch)
        load(url, dumps[0])
        open_once(url)
        assert raw(url, epoch) == before

    agent = agent_at(url, tool(restore, description="Restore.", effect="read"))
    one.fake.add(PAY, [call("restore"), call("order", sku="A")])
    agent.approve("r", agent.run("Pay.", run_id="r").pending[0].id, by="ops")
    dumps.append(dump(url, "--clean"))
    # Resuming and taking the lease raise it twice, and marking only once.
    raw(url, "UPDATE {}runs SET epoch = epoch - 1")
    with pytest.raises(RunConflict, match="restored"):
        agent.resume("r")
    assert made == [("pay", 500)]


def test_a_run_that_the_dump_lacks_adds_nothing_to_the_run_that_gets_its_number(one, url, agent_at, made):
    began, go_on = [threading.Event(), threading.Event()], [threading.Event(), threading.Event()]

    def linger(n: int):
        began[n].set()
        go_on[n].wait(30)

    agent = agent_at(url, tool(linger, description="Linger.", effect="read"))
    open_once(url)
    dumped = dump(url, "--clean")
    one.fake.add([call("linger", n=0), call("order", sku="A")], call("linger", n=1), "Done.")
    with ThreadPoolExecutor(2) as threads:
        lost = threads.submit(agent.run, "Order.")
        assert began[0].wait(30)
        load(url, dumped)
        new = threads.submit(agent.run, "Wait.", run_id="new")
        assert began[1].wait(30)
        go_on[0].set()
        error = lost.exception(30)
        go_on[1].set()
        assert (type(error), new.result().text) == (RunConflict, "Done.")
    assert (outcomes(agent.get("new")), made) == ([("ok", None)], [])


def test_a_process_that_stayed_up_forgets_the_turns_that_the_dump_lacks(one, url, prepare, pay, agent_at):
    agent = prepare(url)
    dumped = dump(url, "--clean")
    pay(agent)
    one.fake.add("One.", "Two.")
    agent.get(agent.run("And?", conversation="c").id)
    load(url, dumped)
    (other := agent_at(url)).cancel("due")
    run = other.run("And now?", conversation="c")
    assert agent.get(run.id).messages == other.get(run.id).messages
