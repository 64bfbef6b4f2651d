"""The SQLite file: who may read it, what is refused, what its locks withstand, and what erasing leaves."""

import asyncio
import os
import random
import re
import shutil
import sqlite3
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from callers import Chats, counted
from crashing import PROCESSES, start
from serving import until
from support import ROOT, outcomes, store_of
from upgrading import write_impatiently

from toolbound import Caller, JournalError, tool
from toolbound._journal import sqlite_locks
from toolbound._journal.sqlite import Sqlite
from toolbound.testing import call


@pytest.fixture
def file(tmp_path):
    return tmp_path / "runs.db"


def sql(file, statement):
    with closing(sqlite3.connect(file, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def fill(harness, file):
    harness.fake.add(call("lookup"), "Done.")
    with harness.agent(journal=file) as agent:
        agent.run("Go.", run_id="r")


@pytest.mark.parametrize("exists", [False, True])
def test_every_file_is_private_and_only_the_journal_stays(one, file, exists):
    if exists:
        file.touch(0o644)
    modes = []
    one.fake.add(lambda request: modes.extend(path.stat().st_mode & 0o777 for path in file.parent.iterdir()) or "Done.")
    with one.agent(journal=file) as agent:
        assert file.exists() == exists
        agent.run("Go.")
    assert (modes, list(file.parent.iterdir())) == ([0o600] * 4, [file])


def overwrite(file, at, data):
    with file.open("r+b") as opened:
        opened.seek(at)
        opened.write(data)


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (lambda file: file.write_text("my notes\n" * 200), "not a toolbound journal"),
        (lambda file: file.write_text("x"), "not a toolbound journal"),
        (lambda file: file.unlink() or sql(file, "CREATE TABLE runs (id)"), "not a toolbound journal"),
        (lambda file: sql(file, "PRAGMA user_version = 4"), "newer journal format 4"),
        (lambda file: file.write_bytes(file.read_bytes()[:9000]), "corrupt"),
        (lambda file: overwrite(file, file.stat().st_size - 4096, b"\xff" * 4096), "corrupt"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused_and_left_alone(one, file, damage, says):
    fill(one, file)
    damage(file)
    before, agent = file.read_bytes(), one.agent(journal=file)
    for attempt in (lambda: agent.run("Go."), lambda: agent.get("r")):
        with pytest.raises(JournalError, match=says):
            attempt()
    assert (file.read_bytes(), list(file.parent.iterdir()), len(one.requests)) == (before, [file], 2)


@pytest.mark.parametrize(
    ("statement", "says"),
    [
        ("UPDATE entries SET body = '{' WHERE seq = 1", "corrupt at entry 1"),
        ("UPDATE entries SET body = json_remove(body, '$.outcome')", "corrupt at entry 2"),
        ("DELETE FROM entries WHERE seq = 2", "corrupt at entry 2"),
        ("DELETE FROM entries", "lost its first entry"),
        ("UPDATE entries SET body = json_replace(body, '$.call_id', 'x')", "are inconsistent"),
        ("UPDATE entries SET body = json_set(body, '$.format', 4)", "newer toolbound"),
        ("UPDATE entries SET body = json_set(body, '$.kind', 'dreamt') WHERE seq = 2", "newer toolbound"),
    ],
)
def test_a_damaged_run_is_refused(one, file, statement, says):
    fill(one, file)
    sql(file, statement)
    with pytest.raises(JournalError, match=says):
        one.agent(journal=file).resume("r")


def test_a_missing_folder_is_explained(one, tmp_path):
    with pytest.raises(JournalError, match="cannot be used: No such file or directory"):
        one.agent(journal=tmp_path / "gone" / "runs.db").run("Go.")


def test_while_the_file_is_locked_no_write_starts(both, file, monkeypatch):
    monkeypatch.setattr("toolbound._journal.sqlite.BUSY_SECONDS", 0.05)
    locks, made = [], []

    def lock_once(ctx, args):
        if not locks:
            locks.append(sqlite3.connect(file, isolation_level=None, check_same_thread=False))
            locks[0].execute("BEGIN IMMEDIATE")
        return True

    agent = both.agent(
        [tool(lambda: made.append(1), name="buy", description="Buy.", authorize=lock_once)], journal=file
    )
    both.fake.add(call("buy"), "Done.")
    with pytest.raises(JournalError, match="locked"):
        both.ask(agent, run_id="r")
    assert made == []
    locks[0].close()
    assert (outcomes(both.ask(agent, run_id="r")), made) == ([("ok", None)], [1])


def test_a_journal_of_format_1_opens_whole(one, file):
    shutil.copy(Path(ROOT, "tests", "journals", "format-1.db"), file)
    paid = []
    agent = one.agent([tool(lambda amount, card: paid.append(amount), name="pay", description="Pay.")], journal=file)

    answered = agent.get("answered")
    assert (answered.text, answered.rounds, answered.usage.cache_read_input_tokens) == ("库存 7，已付 500。", 4, 400)
    assert outcomes(answered) == [("ok", None), ("invalid", "invalid_json"), ("ok", None), ("denied", "not_approved")]
    assert [message["role"] for message in answered.messages] == ["user", "assistant"] * 2 + [
        "user",
        "user",
        "assistant",
    ]
    assert (answered.verify().ok, answered.caller.scopes) == (True, {"pay"})
    assert (agent.get("failed").error.status, agent.get("cancelled").reason) == (401, "cancelled")

    one.fake.add(*["Done."] * 4)
    agent.approve("waiting", agent.get("waiting").pending[0].id, by="ops")
    assert (agent.resume("waiting").text, paid) == ("Done.", [500])
    assert (outcomes(agent.resume("crashed")), paid) == ([("unknown", "interrupted")], [500])
    assert agent.resume("failed").text == agent.run("And?", after="answered").text == "Done."
    assert one.fake.rejections == []


def test_a_writes_start_and_result_and_the_ending_are_flushed_to_the_disk(one, file):
    agent, statements = one.agent(journal=file), []
    list(agent.runs())
    store_of(agent).database._connection.set_trace_callback(statements.append)
    one.fake.add([call("lookup"), call("order")], "Done.")
    agent.run("Go.")
    mode, flushed = "FULL", []
    for statement in statements:
        mode = statement.split()[-1] if "synchronous" in statement else mode
        flushed += re.findall(r'"kind":"(\w+)"', statement) * (mode == "FULL")
    # The answer is stored in the transaction of the ending.
    assert flushed == ["started", "write_started", "call_finished", "replied", "ended"]


def test_a_sqlite_that_is_too_old_is_named(one, file, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 24, 0))
    monkeypatch.setattr(sqlite3, "sqlite_version", "3.24.0")
    with pytest.raises(JournalError, match=r"needs SQLite 3\.25 or later, and this Python has 3\.24\.0"):
        one.agent(journal=file).run("Go.")
    assert not file.exists()


# A process that reads its own journal's files

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="these tests need Linux's locks and /proc")


@pytest.fixture(params=["linux", "darwin"])
def either_system(request, monkeypatch):
    """For macOS, its commands and its `struct flock` are read as its kernel would, and passed on to Linux."""
    if request.param == "linux":
        return
    import fcntl

    commands = {90: fcntl.F_OFD_SETLK, 91: fcntl.F_OFD_SETLKW, 92: fcntl.F_OFD_GETLK}
    kinds, real = [None, fcntl.F_RDLCK, fcntl.F_UNLCK, fcntl.F_WRLCK], fcntl.fcntl

    def darwin(descriptor, command, *given):
        if not (given and isinstance(given[0], bytes)):
            return real(descriptor, command, *given)
        start, length, pid, kind, whence = struct.unpack("qqihh", given[0])
        answer = real(descriptor, commands[command], struct.pack("hhqqi4x", kinds[kind], whence, start, length, pid))
        kind, whence, start, length, pid = struct.unpack("hhqqi4x", answer)
        return struct.pack("qqihh", start, length, pid, kinds.index(kind), whence)

    monkeypatch.setattr(fcntl, "fcntl", darwin)
    monkeypatch.setattr(sqlite_locks, "_SYSTEM", sqlite_locks._SYSTEMS["darwin"])


def read_folder(file):
    for path in file.parent.iterdir():
        path.read_bytes()


def elsewhere(file, statement):
    """What another process gets for a statement."""
    code = (
        "import sqlite3, sys; c = sqlite3.connect(sys.argv[1], timeout=0)\n"
        "print(c.execute(sys.argv[2]).fetchall()); c.close()"
    )
    done = subprocess.run([sys.executable, "-c", code, file, statement], capture_output=True, text=True)
    return (done.stdout or done.stderr).splitlines()[-1]


@on_linux
@pytest.mark.usefixtures("either_system")
@pytest.mark.parametrize("meanwhile", ["nothing", "another agent closes", "a fork"])
def test_a_run_does_not_vanish_after_its_process_copied_the_files(one, file, meanwhile):
    one.fake.add("One.", "Two.")
    agent = one.agent(journal=file)
    agent.run("Go.", run_id="first")
    if meanwhile == "another agent closes":
        with one.agent(journal=file) as other:
            other.get("first")
    if meanwhile == "a fork":
        os.waitpid(os.fork() or os._exit(0), 0)
        agent.get("first")
    read_folder(file)
    # It would reset the log's index on opening, and delete the log on closing.
    index = Path(f"{file}-shm")
    with index.open("ab") as grown:
        grown.write(bytes(32768))
    size = index.stat().st_size
    assert (elsewhere(file, "SELECT id FROM runs"), index.stat().st_size) == ("[('first',)]", size)
    agent.run("Go.", run_id="second")
    assert elsewhere(file, "SELECT id FROM runs ORDER BY id") == "[('first',), ('second',)]"


@on_linux
@pytest.mark.usefixtures("either_system")
def test_an_owner_whose_tool_reads_the_folder_stays_alive(one, file):
    seen = []

    def grep():
        read_folder(file)
        (owner,) = file.parent.glob("*-owner-*")
        seen.append(elsewhere(owner, "SELECT count(*) FROM sqlite_master"))

    one.play(call("grep"), "Done.", tools=[tool(grep, description="Search.")], journal=file)
    assert seen == ["sqlite3.OperationalError: database is locked"]


@on_linux
@pytest.mark.usefixtures("either_system")
def test_a_copy_in_mid_transaction_lets_no_second_writer_in(one, file):
    fill(one, file)
    with store_of(one.agent(journal=file)).database.transaction(write=True):
        read_folder(file)
        (second := start(write_impatiently, str(file), said := PROCESSES.Queue())).join()
    assert (second.exitcode, said.get()) == (0, f"The journal {file} cannot be used: database is locked.")


@on_linux
@pytest.mark.usefixtures("either_system")
def test_closing_an_agent_leaves_the_locks_of_other_connections_and_leaks_nothing(one, file):
    def descriptors():
        return sum(str(file) in os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())

    fill(one, file)
    agent, counts = one.agent(journal=file), []
    with closing(sqlite3.connect(file, isolation_level=None)) as own:
        own.execute("BEGIN IMMEDIATE")
        for _ in range(3):
            agent.get("r")
            agent.close()
            counts.append(descriptors())
        assert elsewhere(file, "BEGIN IMMEDIATE") == "sqlite3.OperationalError: database is locked"
    agent.get("r")
    agent.close()
    assert (len(set(counts)), descriptors(), list(file.parent.iterdir())) == (1, 0, [file])


def test_a_process_that_exits_without_closing_leaves_only_the_journal(one, file):
    fill(one, file)
    code = "import sys; from toolbound._runtime import *; blocking((store := open_store(sys.argv[1])).check())"
    subprocess.run([sys.executable, "-c", code, file], check=True)
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.skipif(sys.platform == "win32", reason="its locks belong to one handle")
def test_without_lasting_locks_a_deleted_log_is_reported(one, file, monkeypatch):
    monkeypatch.setattr(sqlite_locks, "AVAILABLE", False)
    one.fake.add("One.", call("order"), "Two.")
    agent = one.agent(journal=file)
    agent.run("Go.", run_id="first")
    read_folder(file)
    elsewhere(file, "SELECT id FROM runs")
    with pytest.raises(JournalError, match=r"-wal was deleted .*toolbound runs backup"):
        agent.run("Go.")
    agent.close()
    assert (one.shop.orders, agent.get("first").text) == ([], "One.")


# Erasing


def all_bytes(file):
    # In another process, so that this one keeps its locks on every system.
    return subprocess.check_output(["cat", *file.parent.iterdir()])


def test_what_is_forgotten_is_in_no_file(one, file):
    chance, names = random.Random(1), [f"{number * 7919 % 100:02}" for number in range(24)]
    agent, other = one.agent(journal=file), one.agent(journal=file)
    for turn in range(3):
        for name in chance.sample(names, len(names)):
            one.fake.add(f"secret{name}. " * chance.choice([1, 20, 600]))
            options = {"conversation": f"chat-secret{name}", "caller": Caller(f"user-secret{name}")}
            chance.choice([agent, other]).run(f"secret{name}", run_id=f"secret{name}-{turn}-{'x' * 99}", **options)
    code = (
        "import sqlite3, sys; c = sqlite3.connect(sys.argv[1], timeout=60); print(flush=True)\n"
        "import time\nwhile True: c.execute('SELECT sum(length(body)) FROM entries').fetchall(); time.sleep(0.001)"
    )
    with subprocess.Popen([sys.executable, "-c", code, file], stdout=subprocess.PIPE) as reader:
        try:
            reader.stdout.readline()
            for number, name in enumerate(names):
                which = {"caller": f"user-secret{name}"} if number % 2 else {"conversation": f"chat-secret{name}"}
                assert agent.forget(**which) == 3
                left = set(re.findall(r"secret(\d\d)", all_bytes(file).decode("latin-1")))
                assert left == set(names[number + 1 :])
        finally:
            reader.kill()


def test_forgetting_also_erases_what_a_moved_row_left_behind(one, file):
    one.fake.add("A secret. " * 2000)
    agent = one.agent(journal=file)
    agent.run("Go.", conversation="chat")
    # SQLite does this by itself now and then, when it balances its pages.
    with closing(sqlite3.connect(file)) as connection:
        connection.executescript("PRAGMA secure_delete = OFF; CREATE TABLE t AS SELECT * FROM entries; DROP TABLE t")
    assert (agent.forget(conversation="chat"), b"secret" in all_bytes(file)) == (1, False)


def test_a_reader_that_lingers_holds_up_forgetting_and_no_run(one, file, monkeypatch):
    one.fake.add("A secret.", "Done.")
    agent, other = one.agent(journal=file), one.agent(journal=file)
    agent.run("Go.", conversation="chat")
    with closing(sqlite3.connect(file, isolation_level=None)) as reader, ThreadPoolExecutor() as threads:
        reader.executescript("BEGIN; SELECT count(*) FROM entries")
        with monkeypatch.context() as patch:
            patch.setattr("toolbound._journal.sqlite.BUSY_SECONDS", 0.05)
            with pytest.raises(JournalError, match=r"deleted, but .* still reading them\. Try again"):
                agent.forget(conversation="chat")
        monkeypatch.setattr("toolbound._journal.sqlite.BUSY_SECONDS", 30)
        size = Path(f"{file}-wal").stat().st_size
        forgetting = threads.submit(agent.forget, conversation="chat")
        until(lambda: Path(f"{file}-wal").stat().st_size > size)
        assert (other.run("Go.").text, forgetting.done(), b"secret" in all_bytes(file)) == ("Done.", False, True)
        reader.commit()
        assert (forgetting.result(), b"secret" in all_bytes(file)) == (0, False)


def during_the_rewrite(monkeypatch, act):
    def rewrite(database, connection, real=Sqlite._rewrite):
        connection.set_trace_callback(lambda statement: statement == "VACUUM" and not done and done.append(act()))
        real(database, connection)

    done = []
    monkeypatch.setattr(Sqlite, "_rewrite", rewrite)
    return done


@on_linux
@pytest.mark.usefixtures("either_system")
def test_a_writer_waits_for_a_rewrite_however_long(one, file, monkeypatch):
    def linger():
        writers.append(start(write_impatiently, str(file), said, looks))
        # Ten looks would use up its patience with any other lock.
        return all(looks.acquire(timeout=30) for _ in range(15))

    fill(one, file)
    said, looks, writers = PROCESSES.Queue(), PROCESSES.Semaphore(0), []
    waited = during_the_rewrite(monkeypatch, linger)
    one.agent(journal=file).forget(conversation="chat")
    assert (waited, said.get()) == ([True], "written")


@on_linux
@pytest.mark.usefixtures("either_system")
@pytest.mark.parametrize("eraser", ["the service's agent", "another"])
def test_reads_go_on_while_a_write_waits_for_a_rewrite(one, file, monkeypatch, eraser):
    def read():
        attempts = counted(monkeypatch, Sqlite, "_begin_writing")
        writes.append(threads.submit(chats.ann.start))
        until(lambda: attempts)
        paths = "/health", "/v1/runs", f"/v1/runs/{run['id']}"
        return [chats.ann.get(path, timeout=20).status_code for path in paths], writes[0].done()

    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        chats, writes = Chats(stack, file), []
        run, seen = chats.ask(), during_the_rewrite(monkeypatch, read)
        agent = one.agent(journal=file) if eraser == "another" else chats.agent
        asyncio.run(store_of(agent).forget(conversation="chat"))
        assert seen == [([200] * 3, False)]
        assert chats.ann.rest(writes[0].result())["text"] == "Fine."


def test_an_owners_file_is_kept_between_runs_and_a_dead_ones_is_cleared_away(one, file):
    dead = Path(f"{file}-owner-{'0' * 32}")
    dead.touch()
    one.fake.add("One.", "Two.")
    agent, files = one.agent(journal=file), []
    for _ in range(2):
        agent.run("Go.")
        files += file.parent.glob("*-owner-*")
    agent.close()
    assert (len(files), len(set(files)), dead in files, list(file.parent.iterdir())) == (2, 1, False, [file])
