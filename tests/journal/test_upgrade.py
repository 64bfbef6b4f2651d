"""Journals that earlier releases wrote: they open, read back the same, and their runs go on."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from collections import defaultdict
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest
from crashing import PROCESSES, once_free, patience_for, start
from journals import varied_2
from samples import ANN, FOLDER, HISTORY, as_far_as, make_tools, read_back, read_run, restore
from support import ROOT, outcomes
from upgrading import kill_on_request, open_once, open_slowly, raw, write_impatiently

from toolbound import Caller, JournalError, RunConflict
from toolbound.testing import call

OLD = "format-1-varied"
TABLES_OF_2 = ("conversations", "runs", "entries", "marks", "tallies", "queue", "inbox")


@pytest.fixture
def made():
    return []


@pytest.fixture
def then(journal):
    return restore(OLD, journal)


@pytest.fixture
def agent(one, journal, then, made):
    """It has not opened the journal yet."""
    yield one.agent(make_tools(made), journal=journal)
    assert one.fake.rejections == []


def assert_same(agent, then, run_ids):
    for run_id in run_ids:
        assert as_far_as(then[run_id]["run"], read_run(agent.get(run_id))) == then[run_id]["run"]


def without_old_words(then):
    """A run that only had to be resumed was explained as one that waits."""
    del then["decided"]["listed"]["reason"], then["decided"]["timeline"]["ending"]
    return then


def test_every_run_reads_back_the_same(agent, journal, then):
    then, now = without_old_words(then), read_back(agent, journal)
    # This ending was explained as a request that failed.
    for timeline in (then["set-aside"]["timeline"], now["set-aside"]["timeline"]):
        del timeline["ending"], timeline["steps"][-1]["text"]
    assert (len(then), list(now)) == (44, list(then))
    for run_id in then:
        assert as_far_as(then[run_id], now[run_id]) == then[run_id]


def test_chains_become_conversations(agent):
    conversations = defaultdict(list)
    for run in agent.runs():
        conversations[run.conversation].insert(0, run.id)
    assert sorted(" ".join(ids) for ids in conversations.values() if len(ids) > 1) == [
        "after-second after-second-again",
        "before waiting",
        "before-crash crashed",
        "chain-1 chain-2 chain-3 chain-branch",
        "gap-3 gap-4",
        "history-1 history-2",
        "lifted-1 lifted-2",
        "limited-1 limited-2",
        "pruned-2 pruned-3 pruned-branch",
        "repaired-1 repaired-2 repaired-3",
        "reused after-third",
        "sensitive-1 sensitive-2",
        "thinking-1 thinking-2 thinking-3",
        "unknown-1 unknown-2",
        "untrusted-1 untrusted-2",
    ]


def test_its_callers_have_no_tenant(one, agent):
    namesake, own = Caller(ANN.id, tenant="shop-a"), [run.id for run in agent.runs(caller=ANN)]
    with pytest.raises(RunConflict, match="another caller"):
        agent.run("And?", conversation=agent.get("chain-1").conversation, caller=namesake)
    assert (len(own), agent.forget(caller=namesake), agent.forget(caller=ANN.id)) == (8, 0, 8)


def test_a_message_is_no_longer_stored_for_each_later_run(agent, journal):
    def copies():
        query = "SELECT count(*) FROM {{}}entries WHERE body LIKE '%This is {}.%'"
        return [raw(journal, query.format(first))[0][0] for first in ("chain-1", "thinking-1", "repaired-1")]

    assert copies() == [4, 4, 3]
    agent.get("chain-1")
    assert copies() == [1, 1, 1]


@pytest.mark.parametrize(("last", "caller"), [("chain-branch", ANN), ("pruned-branch", None), ("thinking-3", None)])
def test_a_conversation_goes_on_from_its_end(one, agent, then, last, caller):
    one.fake.add("Done.")
    run = agent.run("And?", conversation=agent.get(last).conversation, caller=caller)
    assert (run.text, one.requests[-1]["messages"][:-1]) == ("Done.", then[last]["run"]["messages"])


@pytest.mark.parametrize(
    ("run_id", "ending", "writes"),
    [
        ("waiting", [("ok", None), ("ok", None)], [("pay", 500)]),
        ("decided", [("ok", None)], [("pay", 500)]),
        ("set-aside", [("ok", None)], [("pay", 500)]),
        ("failed", [("ok", None)], []),
        ("crashed", [("unknown", "interrupted")], []),
        ("crashed-idempotent", [("ok", None)], [("upsert", "A")]),
    ],
)
def test_an_unfinished_run_goes_on(one, agent, made, run_id, ending, writes):
    for waiting in agent.get(run_id).pending:
        agent.approve(run_id, waiting.id, by="ops")
    one.fake.add("Done.")
    run = one.resume(agent, agent.get(run_id))
    assert (run.text, outcomes(run), made) == ("Done.", ending, writes)


@pytest.mark.parametrize(
    ("after", "doubts"),
    [
        ("unknown-2", ["earlier_unknown"]),
        ("pruned-3", ["earlier_unknown"]),
        ("untrusted-2", ["untrusted_content"]),
        ("failed", ["repeated_write"]),
        ("chain-branch", ["repeated_write"]),
        ("chain-3", []),
        ("lifted-2", []),
    ],
)
def test_the_gate_knows_what_came_before(one, agent, after, doubts):
    one.fake.add(call("order", sku="A"), "Done.")
    assert [waiting.reason for waiting in agent.run("Order.", after=after).pending] == doubts


def test_a_clock_that_was_wrong_does_not_lift_a_later_doubt(one, agent, journal):
    run = "run = (SELECT n FROM {}runs WHERE id = 'lifted-2')"
    edit = "UPDATE {}entries SET body = replace(body, '%s', '%s') WHERE " + run
    raw(journal, edit % ('"kind":"decided","at":', '"kind":"decided","at":9'))
    raw(journal, edit % ('"outcome":"ok"', '"outcome":"unknown"'))
    one.fake.add(call("order", sku="C"), "Done.")
    assert [waiting.reason for waiting in agent.run("Order.", after="lifted-2").pending] == ["earlier_unknown"]


@pytest.mark.parametrize(
    ("run_id", "options"),
    [("chain-1", {"caller": ANN}), ("chain-2", {"after": "chain-1"}), ("history-1", {"history": HISTORY})],
)
def test_a_repeated_request_is_still_known(one, agent, then, run_id, options):
    run = agent.run(f"This is {run_id}.", run_id=run_id, **options)
    assert (run.messages, one.requests) == (then[run_id]["run"]["messages"], [])
    with pytest.raises(RunConflict):
        agent.run("Another prompt.", run_id=run_id, **options)


@pytest.mark.parametrize("seq", [0, 2])
def test_a_damaged_run_harms_no_other(agent, journal, then, seq):
    run = "run = (SELECT n FROM {}runs WHERE id = 'chain-2')"
    raw(journal, f"UPDATE {{}}entries SET body = 'torn' WHERE seq = {seq} AND {run}")
    assert_same(agent, then, then.keys() - {"chain-2"})
    with pytest.raises(JournalError, match=f"corrupt at entry {seq} of run chain-2"):
        agent.get("chain-2")


def rows_of(journal, tables):
    return [sorted(raw(journal, f"SELECT * FROM {{}}{table}"), key=repr) for table in tables]


def kill_at_each_statement(journal, tables, tmp_path, assert_whole):
    """Each kill must leave the tables untouched, or wholly migrated. Returns how many left them untouched."""
    file = "://" not in journal and Path(journal).read_bytes()
    old, (pipe, far_end), untouched = rows_of(journal, tables), PROCESSES.Pipe(), 0
    killer = start(kill_on_request, journal, shutil.copy(FOLDER / f"{OLD}.db", str(tmp_path / "scratch.db")), far_end)
    try:
        for number in count():
            pipe.send(number)
            status = pipe.recv()
            if status != -signal.SIGKILL or rows_of(journal, tables) != old:
                assert_whole()
                # In PostgreSQL nothing follows the commit.
                if status != -signal.SIGKILL or not file:
                    break
                Path(journal).write_bytes(file)
            else:
                untouched += 1
    finally:
        killer.kill()
    assert status in (0, -signal.SIGKILL)
    return untouched


@pytest.mark.slow
def test_a_kill_at_any_statement_loses_nothing(agent, journal, then, tmp_path):
    kept = ("thinking-1", "thinking-2", "pruned-2", "crashed")
    raw(journal, f"DELETE FROM {{}}runs WHERE id NOT IN {kept}")
    raw(journal, "DELETE FROM {}entries WHERE run NOT IN (SELECT n FROM {}runs)")

    def assert_whole():
        assert_same(agent, then, kept)
        agent.close()

    assert kill_at_each_statement(journal, ("runs", "entries"), tmp_path, assert_whole) > 40


@pytest.mark.slow
def test_a_kill_at_any_statement_loses_nothing_of_format_2(request, journal, tmp_path):
    spared = request.getfixturevalue("postgres").new_journal() if "://" in journal else str(tmp_path / "spared.db")
    for each in (journal, spared):
        restore("format-2-varied", each)
    open_once(spared)

    def migrated(each):
        # A sequence is not rolled back, so the queue's numbers differ after a kill. Only their order matters.
        queue = raw(each, "SELECT conversation, run FROM {}queue ORDER BY number")
        join = "SELECT i.number, body, i.heard, q.run FROM {}inbox i LEFT JOIN {}queue q ON q.number = i.arrived"
        return rows_of(each, set(TABLES_OF_2) - {"queue", "inbox"}), queue, raw(each, f"{join} ORDER BY 1")

    def assert_whole():
        open_once(journal)
        assert migrated(journal) == migrated(spared)

    assert kill_at_each_statement(journal, TABLES_OF_2, tmp_path, assert_whole) > 40


def test_a_second_process_waits_for_as_long_as_it_takes(agent, journal, then):
    begun, go_on, looks = PROCESSES.Event(), PROCESSES.Event(), PROCESSES.Semaphore(0)
    first = start(open_slowly, journal, begun, go_on)
    assert begun.wait(90)
    second = start(write_impatiently, journal, said := PROCESSES.Queue(), looks)
    # Ten looks would use up its patience with any other lock.
    assert all(looks.acquire(timeout=30) for _ in range(15))
    go_on.set()
    first.join()
    second.join()
    assert (first.exitcode, said.get()) == (0, "written")
    assert_same(agent, then, then)


OLD_PROCESS = """
import sys, anthropic
from samples import make_tools
from toolbound import Agent, JournalError
from toolbound._runtime.stored import set_aside

def in_the_write():
    print("writing", flush=True)
    input()

url, journal = sys.argv[1:]
made, client = [], anthropic.Anthropic(base_url=url, api_key="dummy-key")
agent = Agent("claude-sonnet-4-6", make_tools(made, in_the_write), client=client, journal=journal)
waiting = agent.get("waiting").pending[0].id
for attempt in [
    lambda: agent.run("Go.", run_id="live"),
    lambda: agent.run("Go.", run_id="new"),
    lambda: agent.resume("decided"),
    lambda: agent.approve("waiting", waiting, by="ops"),
    lambda: agent.cancel("waiting"),
    lambda: agent._engine.journal.request_cancel("crashed"),
    lambda: set_aside(agent._engine.journal, "crashed"),
    lambda: agent._engine.journal.prune(2**40),
    lambda: agent.close() or agent.get("waiting"),
]:
    try:
        attempt()
        sys.exit("It was not refused.")
    except JournalError as error:
        last = error
print(made, last)
"""


def old_process(release, script, tmp_path, *words):
    if sys.version_info >= (3, 15):
        pytest.skip("the old releases open no SQLite journal on this Python")
    archive = shutil.which("git") and subprocess.run(["git", "archive", release, "src"], cwd=ROOT, capture_output=True)
    if not archive or archive.returncode:
        pytest.skip("the old release is not in this checkout's history")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=tmp_path, check=True)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "src"), str(ROOT / "tests")])}
    command = [sys.executable, "-c", script, *words]
    return subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@pytest.mark.skipif(sqlite3.sqlite_version_info < (3, 35), reason="the old release needs RETURNING")
@pytest.mark.slow
def test_a_process_of_the_old_release_can_do_no_damage(one, agent, journal, then, made, tmp_path):
    one.fake.add([call("order", sku="A"), call("order", sku="B")], "Done.")
    with old_process("9e0faf0", OLD_PROCESS, tmp_path, one.fake.url, journal) as old:
        assert old.stdout.readline() == "writing\n"
        assert agent.get("live").status == "running"
        if "://" not in journal:
            with pytest.raises(RunConflict, match="still alive"):
                agent.resume("live")
        before = raw(journal, "SELECT * FROM {}runs ORDER BY 1")
        said = old.communicate("\n")[0]
    assert (old.returncode, said.startswith("[('order', 'A')] "), "newer journal format" in said) == (0, True, True)
    assert raw(journal, "SELECT * FROM {}runs ORDER BY 1") == before
    assert_same(agent, then, then)
    run = once_free(lambda: agent.resume("live"), patience_for(journal))
    assert (outcomes(run), made) == ([("unknown", "interrupted"), ("not_run", "earlier_unknown")], [])


PROCESS_OF_2 = """
import sys, anthropic
from fastapi.testclient import TestClient
from journals.varied_2 import CALLERS, MODEL, make_tools, submit
from toolbound import Agent, JournalError
from toolbound._runtime import blocking
from toolbound.service import create_app

def in_the_write():
    print("writing", flush=True)
    input()

def served(method, path, **options):
    if api.request(method, path, headers={"Authorization": "Bearer ann"}, **options).status_code >= 500:
        raise JournalError("It failed.")

url, journal = sys.argv[1:]
made, client = [], anthropic.Anthropic(base_url=url, api_key="dummy-key")
agent = Agent(MODEL, make_tools(made, in_the_write), client=client, journal=journal)
api = TestClient(create_app(agent, authenticate=CALLERS.get), raise_server_exceptions=False)
store = agent._runner.store
waiting, out = (agent.get(run_id).pending[0].id for run_id in ("waiting", "handed-out"))
unknown = agent.get("unknown").calls[-1].id
for number, attempt in enumerate([
    lambda: agent.run("Go.", run_id="live"),
    lambda: agent.run("Go."),
    lambda: agent.run("Go.", conversation="told"),
    lambda: agent.run("Go.", conversation="new"),
    lambda: agent.resume("approved"),
    lambda: agent.approve("waiting", waiting, by="ops"),
    lambda: agent.respond("handed-out", out, "shipped", by="depot"),
    lambda: agent.settle("unknown", unknown, happened=False, by="ops"),
    lambda: agent.cancel("waiting"),
    lambda: served("POST", "/v1/runs", json={"prompt": "Go."}),
    lambda: served("POST", "/v1/runs", json={"prompt": "Go.", "conversation": "queue"}),
    lambda: served("POST", "/v1/runs", json={"prompt": "Go.", "conversation": "queue", "if_busy": "join"}),
    lambda: blocking(store.prune(2**40)),
    lambda: agent.forget(conversation="unknown"),
    lambda: agent.close() or agent.get("waiting"),
]):
    try:
        attempt()
        sys.exit(f"Attempt {number} was not refused.")
    except JournalError as error:
        last = error
print(made, last)
"""


@pytest.mark.slow
def test_a_process_of_format_2_can_do_no_damage(one, journal, made, tmp_path):
    restore("format-2-varied", journal)
    agent = one.agent(varied_2.make_tools(made), journal=journal)
    one.fake.add([call("order", sku="A"), call("order", sku="B")], "Done.")

    def rows():
        # It still frees the run that it held, and may leave a ticket that counts for nothing once it has gone.
        runs = raw(journal, "SELECT number, status, reason, epoch, must_stop, position FROM {}runs ORDER BY 1")
        queued = raw(journal, "SELECT * FROM {}queue WHERE run IS NOT NULL ORDER BY 1")
        return runs, queued, rows_of(journal, set(TABLES_OF_2) - {"runs", "queue"})

    with old_process("82778d2", PROCESS_OF_2, tmp_path, one.fake.url, journal) as old:
        assert old.stdout.readline() == "writing\n"
        assert agent.get("live").status == "running"
        with pytest.raises(RunConflict, match="still alive"):
            agent.resume("live")
        before = rows()
        said = old.communicate("\n")[0]
    assert (old.returncode, said.startswith("[('order', 'A', 1)] "), "newer journal format" in said) == (0, True, True)
    assert rows() == before
    run = once_free(lambda: agent.resume("live"), patience_for(journal))
    assert ([outcome for outcome, _ in outcomes(run)], made) == (["unknown", "not_run"], [])


def test_the_file_shrinks_and_stands_alone(one, tmp_path):
    restore(OLD, file := str(tmp_path / "runs.db"))
    with closing(sqlite3.connect(file)) as connection:
        # Its conversations are too short to leave room behind, as long ones do.
        connection.executescript("CREATE TABLE room AS SELECT zeroblob(1000000); DROP TABLE room")
    before = Path(file).stat().st_size
    with one.agent(journal=file) as agent:
        agent.get("chain-1")
        assert (Path(file).stat().st_size < before / 2, Path(f"{file}-wal").stat().st_size) == (True, 0)
    assert [path.name for path in tmp_path.iterdir()] == ["runs.db"]


def test_a_journal_of_format_2_opens_whole(one, tmp_path, made):
    then = without_old_words(restore("format-2", file := str(tmp_path / "runs.db")))
    agent = one.agent(make_tools(made), journal=file)
    assert (len(then), as_far_as(then, read_back(agent, file))) == (38, then)
    assert [run.id for run in agent.runs(caller=Caller("ann", tenant="shop-a"))] == ["tenant-2", "tenant-1"]
    assert [run.id for run in agent.conversation("chat").runs] == ["named-1", "named-2"]
    one.fake.add("Done.", call("order", sku="A"))
    assert (agent.resume("decided").text, made) == ("Done.", [("pay", 500)])
    assert agent.run("Order.", after="unknown-2").pending[0].reason == "earlier_unknown"
