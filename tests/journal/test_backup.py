"""`toolbound runs backup`: the file that it writes, and what a restored journal lets a run do."""

import json
import os
from contextlib import closing
from pathlib import Path

import pytest
from backing_up import back_up_in_little_room, kill_at_each_step
from crashing import PROCESSES, start
from samples import as_far_as, make_tools, read_run, restore
from support import cli, outcomes
from upgrading import open_once, raw

from toolbound import DefinitionError, JournalError, ToolboundError, tool
from toolbound._runtime import blocking, open_store
from toolbound.testing import call

UNFINISHED = {"backed-up", "waiting", "decided", "failed", "set-aside", "crashed", "crashed-idempotent"}


def back_up(journal, path):
    with closing(open_store(journal, create=False)) as store:
        return blocking(store.back_up(path))


def marked(journal):
    query = "SELECT id FROM runs JOIN entries ON run = number WHERE json_extract(body, '$.kind') = 'backed_up'"
    return {run_id for (run_id,) in raw(str(journal), query)}


def reasons(run):
    return [waiting.reason for waiting in run.pending]


@pytest.fixture
def live(tmp_path):
    (tmp_path / "live").mkdir()
    restore("format-2", file := str(tmp_path / "live" / "runs.db"))
    return file


@pytest.fixture
def copy(tmp_path):
    (tmp_path / "backups").mkdir()
    return tmp_path / "backups" / "copy.db"


@pytest.fixture
def made():
    return []


@pytest.fixture
def restored(one, live, copy, made):
    back_up(live, copy)
    yield one.agent(make_tools(made), journal=copy)
    assert one.fake.rejections == []


def test_the_copy_is_one_private_file_with_every_run(one, tmp_path, copy):
    then = restore("format-2", live := str(tmp_path / "runs.db"))
    open_once(live)
    before = raw(live, "SELECT * FROM runs"), raw(live, "SELECT * FROM entries")
    done = cli("runs", "backup", copy, "--journal", live, "--json")
    assert json.loads(done.stdout) == {"file": str(copy), "unfinished": len(UNFINISHED)}
    assert (list(copy.parent.iterdir()), copy.stat().st_mode & 0o777, marked(copy)) == ([copy], 0o600, UNFINISHED)
    assert (raw(live, "SELECT * FROM runs"), raw(live, "SELECT * FROM entries")) == before
    for query in ("SELECT name, sql FROM sqlite_master ORDER BY name", "SELECT * FROM marks"):
        assert raw(str(copy), query) == raw(live, query)
    agent = one.agent(journal=copy)
    for run_id in then.keys() - UNFINISHED:
        assert as_far_as(then[run_id]["run"], read_run(agent.get(run_id))) == then[run_id]["run"]
    assert raw(str(copy), "PRAGMA journal_mode") == [("wal",)]


@pytest.mark.parametrize(
    ("run_id", "write"),
    [("decided", ("pay", 500)), ("set-aside", ("pay", 500)), ("crashed-idempotent", ("upsert", "A"))],
)
def test_a_call_that_was_free_to_run_waits_again(one, restored, made, run_id, write):
    run = restored.resume(run_id)
    assert (run.status, reasons(run), made) == ("waiting", ["restored"], [])
    restored.approve(run_id, run.pending[0].id, by="ops")
    one.fake.add("Done.")
    assert (restored.resume(run_id).text, made) == ("Done.", [write])


def test_only_an_approver_who_was_told_of_the_backup_lets_a_write_run(one, restored, made):
    one.fake.add("Done.")
    run, told = restored.get("waiting"), []
    while run.pending:
        told += reasons(run)
        restored.approve(run.id, run.pending[0].id, by="ops")
        run = restored.resume(run.id)
    assert (told[-1], made) == ("restored", [("pay", 500)])


@pytest.mark.parametrize("run_id", ["failed", "crashed"])
@pytest.mark.parametrize("how", ["resume", "conversation", "after"])
def test_a_later_write_waits_however_the_run_goes_on(one, restored, made, run_id, how):
    one.fake.add([call("lookup", sku="A"), call("upsert", sku="B")])
    if how == "resume":
        run = restored.resume(run_id)
    elif how == "conversation":
        run = restored.run("And?", conversation=restored.get(run_id).conversation)
    else:
        run = restored.run("And?", after=restored.cancel(run_id))
    assert (outcomes(run)[-2:], made) == ([("ok", None), ("pending", "restored")], [])


def test_a_tool_that_never_asks_does_so_too(one, restored, copy, made):
    note = tool(lambda: made.append("note"), name="note", description="Note.", approval=False)
    one.fake.add(call("note"))
    assert (reasons(one.agent([note], journal=copy).resume("failed")), made) == (["restored"], [])


def test_after_an_answer_and_in_finished_conversations_writes_are_free(one, restored, made):
    one.fake.add("Done.", *[call("upsert", sku="B"), "Saved."] * 2)
    restored.resume("failed")
    assert [restored.run("Save.", after=after).text for after in ("failed", "chain-3")] == ["Saved."] * 2
    assert made == [("upsert", "B")] * 2


def test_a_backup_of_a_backup_voids_the_approvals_given_in_between(one, restored, copy, made):
    restored.approve("decided", restored.get("decided").pending[0].id, by="ops")
    back_up(copy, second := copy.with_name("second.db"))
    run = one.agent(make_tools(made), journal=second).resume("decided")
    assert (reasons(run), made) == (["restored"], [])


def test_a_run_that_goes_on_meanwhile_does_not_write_again_in_the_copy(one, live, copy, made):
    look = tool(lambda: back_up(live, copy), name="look", description="Look.", effect="read")
    one.fake.add([call("look"), call("order", sku="A")], "Done.")
    assert one.agent([look, *make_tools(made)], journal=live).run("Go.", run_id="r").text == "Done."
    look = tool(lambda: "seen", name="look", description="Look.", effect="read")
    run = one.agent([look, *make_tools(made)], journal=copy).run("Go.", run_id="r")
    assert (outcomes(run), made) == ([("ok", None), ("pending", "restored")], [("order", "A")])


def test_the_copy_is_of_one_moment_and_blocks_no_run(one, live, copy):
    agent, store, ran = one.agent(journal=live), open_store(live), []
    one.fake.add("Done.")

    def meanwhile(statement):
        if statement == 'SELECT * FROM "entries"':
            ran.append(agent.run("Go.").text)

    with closing(store):
        blocking(store.check())
        store.database._connection.set_trace_callback(meanwhile)
        blocking(store.back_up(copy))
    stray = raw(str(copy), "SELECT count(*) FROM entries WHERE run NOT IN (SELECT number FROM runs)")
    assert (ran, stray) == (["Done."], [(0,)])


@pytest.mark.slow
def test_a_kill_leaves_no_copy_that_is_usable_and_unmarked(live, copy):
    raw(live, "DELETE FROM runs WHERE id NOT IN ('decided', 'failed')")
    (killer := start(kill_at_each_step, live, copy.parent)).join()
    usable = []
    for path in filter(Path.is_file, list(copy.parent.rglob("*"))):
        try:
            with closing(open_store(path, create=False)) as store:
                blocking(store.check())
        except JournalError:
            assert path.name != "copy.db"
        else:
            usable.append(path.name)
            assert marked(path) == {"decided", "failed"}
    assert (killer.exitcode, len(list(copy.parent.iterdir())) > 30, usable.count("copy.db")) == (0, True, 2)


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("runs.db", "exists, and a backup never overwrites a file"),
        ("link", "exists"),
        ("folder", "exists"),
        ("stale.db", "stale.db-wal exists"),
        ("runs.db-wal", "for its own files"),
        ("runs.db-journal", "for its own files"),
        ("gone/copy.db", "copy.db cannot be written: no such file or directory"),
    ],
)
def test_a_name_that_will_not_do_is_refused(live, name, says):
    folder = Path(live).parent
    (folder / "link").symlink_to("nowhere")
    (folder / "folder").mkdir()
    (folder / "stale.db-wal").touch()
    before = Path(live).read_bytes(), sorted(folder.rglob("*"))
    with pytest.raises(ToolboundError, match=says):
        back_up(live, folder / name)
    assert (Path(live).read_bytes(), sorted(folder.rglob("*"))) == before


def test_a_file_that_appears_meanwhile_is_not_replaced(live, copy, monkeypatch):
    monkeypatch.setattr(os, "link", lambda *paths, link=os.link: (copy.write_text("mine"), link(*paths)))
    with pytest.raises(JournalError, match="file exists"):
        back_up(live, copy)
    assert (copy.read_text(), list(copy.parent.iterdir())) == ("mine", [copy])


def test_a_file_system_without_links_will_do(live, copy, monkeypatch):
    def refuse(*paths):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    back_up(live, copy)
    assert marked(copy) == UNFINISHED


def test_a_full_disk_leaves_nothing(live, copy):
    # It is the copy that must run out of room, and not the migration.
    open_once(live)
    start(back_up_in_little_room, live, copy, said := PROCESSES.Queue()).join()
    assert said.get().startswith("No backup was made. The copy cannot be written: ")
    assert list(copy.parent.iterdir()) == []


def test_a_damaged_run_is_named_if_it_is_unfinished_and_copied_if_not(one, live, copy):
    conversation = one.agent(journal=live).get("failed").conversation
    raw(live, "UPDATE entries SET body = '{' WHERE run IN (SELECT number FROM runs WHERE id IN ('failed', 'forced'))")
    with pytest.raises(JournalError, match=f"No backup was made. .* Run failed is unfinished.* {conversation}"):
        back_up(live, copy)
    assert list(copy.parent.iterdir()) == []
    one.agent(journal=live).forget(conversation=conversation)
    assert back_up(live, copy) == len(UNFINISHED) - 1


def test_postgres_is_sent_to_its_own_tool(journal, copy):
    if "://" not in journal:
        pytest.skip("it needs --cluster")
    with pytest.raises(DefinitionError, match="pg_dump"):
        back_up(journal, copy)
    assert list(copy.parent.iterdir()) == []
