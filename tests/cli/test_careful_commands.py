"""Commands that must not change a journal, misdirect a run, hide a write, or pass off a draft as the answer."""

import json
import shutil

import pytest
from support import MODEL, ROOT, cli
from upgrading import raw

from toolbound import Agent
from toolbound.testing import FakeClaude, call

TOOLS = '''
import os, signal, subprocess, sys
from toolbound import tool

@tool(approval=True)
def refund(amount: int) -> str:
    """Refund an order."""
    return "refunded"

@tool
def ship() -> str:
    """Ship, and die."""
    listing = [sys.executable, "-m", "toolbound", "runs", "list", "--unsettled", "--json"]
    with open("while_alive.json", "w") as file:
        subprocess.run(listing, stdout=file)
    os.kill(os.getpid(), signal.SIGKILL)
'''


@pytest.fixture
def fake():
    with FakeClaude() as server:
        yield server


@pytest.fixture
def command(tmp_path, fake):
    (tmp_path / "tools.py").write_text(TOOLS)
    env = {"ANTHROPIC_API_KEY": "dummy-key", "ANTHROPIC_MODEL": MODEL, "ANTHROPIC_BASE_URL": fake.url}
    return lambda *args: cli(*args, env=env | {"TOOLBOUND_JOURNAL": "runs.db"}, cwd=tmp_path)


def test_an_old_journal_and_its_backup_keep_their_format(command, tmp_path):
    journal, copy = str(shutil.copy(ROOT / "tests/journals/format-2-varied.db", tmp_path / "runs.db")), tmp_path / "b"
    for args in (["stats"], ["prune", "--older-than", "1s", "--dry-run"], ["backup", copy, "--json"]):
        done = command("runs", *args)
        assert (done.returncode, raw(journal, "PRAGMA user_version")) == (0, [(2,)]), done.stderr
    assert raw(str(copy), "PRAGMA user_version") == [(2,)]
    unfinished = "SELECT number FROM runs WHERE status NOT IN ('answered', 'stopped') OR reason = 'api_error'"
    marked = raw(str(copy), "SELECT DISTINCT run FROM entries WHERE body LIKE '%backed_up%'")
    assert sorted(marked) == sorted(raw(journal, unfinished))
    assert len(marked) == json.loads(done.stdout)["unfinished"] > 0
    assert len(list(Agent(MODEL, journal=copy).runs())) == len(raw(journal, "SELECT id FROM runs"))


def test_a_run_that_was_sent_to_another_host_is_not_resumed_at_the_default_one(command, fake):
    with FakeClaude(call("refund", amount=5), "Refunded.") as vendor:
        waiting = command("run", "--tools", "tools.py", "--base-url", vendor.url, "--json", "Refund 5.")
        run_id = json.loads(waiting.stdout)["id"]
        command("runs", "approve", run_id)
        refused = command("runs", "resume", run_id, "--tools", "tools.py")
        assert (refused.returncode, fake.requests) == (2, [])
        assert f"{vendor.url.removeprefix('http://')} with --base-url" in refused.stderr
        assert (
            command("runs", "resume", run_id, "--tools", "tools.py", "--base-url", vendor.url).stdout == "Refunded.\n"
        )


@pytest.mark.parametrize(
    ("second", "expected"), [("I could not.", (0, "I could not.\n")), ("I have refunded your order.", (1, ""))]
)
def test_a_file_gets_no_draft_that_failed_its_checks(command, fake, second, expected):
    fake.add("I have refunded your order.", second)
    done = command("run", "--tools", "tools.py", "Refund my order.")
    assert (done.returncode, done.stdout) == expected


def test_a_write_is_listed_as_unsettled_once_its_process_is_dead(command, fake, tmp_path):
    fake.add(call("ship"))
    command("run", "--tools", "tools.py", "Ship.")
    assert json.loads((tmp_path / "while_alive.json").read_text()) == []
    (listed,) = json.loads(command("runs", "list", "--unsettled", "--json").stdout)
    agent = Agent(MODEL, journal=tmp_path / "runs.db")
    (run,) = agent.runs(unsettled=True)
    assert (listed["id"], listed["unsettled"]) == (run.id, 1)
    agent.settle(run.id, run.calls[0].id, happened=True, by="ops")
    assert list(agent.runs(unsettled=True)) == []
