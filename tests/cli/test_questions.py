"""What `toolbound run` asks and shows while a run goes on, at a real terminal and through pipes."""

import json
import os
import pty
import select
import subprocess
import sys
import time
from contextlib import contextmanager

import asking
import pytest
from deploying import Site
from support import MODEL, ROOT, cli, press_ctrl_c_at_a_prompt, use
from warm import warm_python

from toolbound.testing import FakeClaude, call

TOOLS = '''
import pathlib, time
from toolbound import Context, tool

@tool(effect="read", external=True, sensitive="pin")
def ask_user(question: str, pin: str = "") -> str:
    """Ask the user."""

@tool(approval=True, sensitive="card")
def refund(amount: int, card: str = "") -> str:
    """Refund."""
    pathlib.Path("refunded").write_text(f"{amount} to {card}")
    return "refunded"

@tool(effect="read", sensitive="card")
def export(ctx: Context, card: str, times: int = 1, until: str = ".") -> str:
    """Export."""
    for n in range(times):
        ctx.progress(f"[bold]{n}\\x1b[2J\\n{card} " + "x" * 500)
    while not pathlib.Path(until).exists():
        time.sleep(0.01)
    return "exported"
'''
CARD = "6222020200112233"
RUN = ["-m", "toolbound", "run", "--tools", "tools.py"]
CTRL_D = "\x04"


@pytest.fixture
def fake():
    with FakeClaude() as server:
        yield server
        assert server.rejections == []


@pytest.fixture
def env(fake, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tools.py").write_text(TOOLS)
    (temporary := tmp_path / "tmp").mkdir()
    api = {"ANTHROPIC_API_KEY": "dummy-key", "ANTHROPIC_MODEL": MODEL, "ANTHROPIC_BASE_URL": fake.url}
    yield api | {"TMPDIR": str(temporary), "TERM": "xterm", "COLUMNS": "300"}
    assert list(temporary.iterdir()) == []


class Terminal:
    """Standard input and standard error are a terminal, and standard output is a pipe."""

    def __init__(self, process, screen):
        self.process, self._screen, self._shown, self._seen = process, screen, b"", 0

    @property
    def shown(self):
        return self._shown.decode()

    def _read(self):
        assert select.select([self._screen], [], [], 60)[0], self.shown
        try:
            data = os.read(self._screen, 65536)
        except OSError:
            return False
        self._shown += data
        return bool(data)

    def wait_for(self, cue):
        while (found := self._shown.find(cue.encode(), self._seen)) < 0:
            assert self._read(), self.shown
        self._seen = found + len(cue.encode())

    def answer(self, cue, typed):
        self.wait_for(cue)
        os.write(self._screen, (typed if typed == CTRL_D else f"{typed}\n").encode())

    def end(self):
        while self._read():
            pass
        return self.process.wait(), self.process.stdout.read()


@pytest.fixture
def terminal(env):
    @contextmanager
    def run(*args):
        screen, device = pty.openpty()
        streams = {"stdin": device, "stderr": device, "stdout": subprocess.PIPE, "encoding": "utf-8"}
        with subprocess.Popen([warm_python(), *RUN, *args], env=os.environ | env, **streams) as process:
            os.close(device)
            try:
                yield Terminal(process, screen)
            finally:
                process.kill()
                os.close(screen)

    return run


def echo(request):
    return " ".join(result["content"] for result in request.results)


@pytest.mark.parametrize("flags", [[], ["--journal", "runs.db"]])
def test_external_results_are_asked_for_and_the_run_goes_on(terminal, fake, tmp_path, flags):
    first = [call("ask_user", question="哪个？\x1b[2J[bold]", pin="97531"), call("ask_user", question="几个？")]
    fake.add(first, call("ask_user", question="确定？"), echo)
    with terminal(*flags, "--json", "--verify", "Go.") as person:
        for typed in ("订单 17", "3", "是"):
            person.answer("Result (", typed)
        status, printed = person.end()
    run = json.loads(printed)
    assert (status, run["text"], [one["result"] for one in run["calls"]]) == (0, "是", ["订单 17", "3", "是"])
    assert '{"question": "哪个？\\u001b[2J[bold]", "pin": "***"}' in person.shown
    assert [text in person.shown for text in ("97531", "\x1b[2J", "toolbound runs")] == [False] * 3
    assert (run["verify"]["ok"], (tmp_path / "runs.db").exists()) == (True, bool(flags))


@pytest.mark.parametrize("typed", ["", CTRL_D])
def test_with_a_journal_no_result_leaves_the_call_waiting(terminal, fake, typed):
    fake.add(call("ask_user", question="Which?"))
    with terminal("--journal", "runs.db", "Go.") as person:
        person.answer("Result (", typed)
        assert person.end() == (3, "")
    assert "toolbound runs respond" in person.shown


@pytest.mark.parametrize(("flags", "ends"), [([], "stopped"), (["--journal", "runs.db"], "waiting")])
def test_ctrl_c_at_the_question_cancels_only_a_run_that_cannot_wait(terminal, fake, flags, ends):
    fake.add(call("ask_user", question="Which?"))
    with terminal(*flags, "--json", "Go.") as person:
        person.wait_for("Result (")
        press_ctrl_c_at_a_prompt(person.process)
        status, printed = person.end()
    assert (status, json.loads(printed)["status"], "Traceback" in person.shown) == (130, ends, False)


def test_without_a_journal_a_piped_chat_gives_results_and_approvals_and_keeps_its_history(env, fake):
    fake.add(call("ask_user", question="Which?"), echo, call("refund", amount=1), echo)
    done = cli(*RUN[2:], input="One.\nA-17\nTwo.\ny\n", env=env)
    assert (done.returncode, done.stdout, len(fake.requests[-1]["messages"])) == (0, "A-17\nrefunded\n", 7)


@pytest.mark.parametrize("redirection", ["</dev/null", "<&-"])
@pytest.mark.one_in(2)
def test_with_no_input_and_no_journal_nothing_waits(env, fake, redirection):
    fake.add(call("ask_user", question="Which?"), call("refund", amount=1), "Nobody is there.")
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, *RUN, "--json", "Go."]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, check=True)
    calls = [(one["outcome"], one["reason"]) for one in json.loads(done.stdout)["calls"]]
    assert calls == [("failed", "tool_error"), ("denied", "not_approved")]


def test_an_approval_is_edited_until_it_is_valid(terminal, fake, tmp_path):
    fake.add(call("refund", amount=500, card=CARD), "Done.")
    with terminal("Go.") as person:
        person.answer("Run it?", "e")
        person.answer("as JSON", "")
        person.answer("Run it?", "e")
        for typed in ("300", '{"amount": "many"}', '{"amount": 300, "card": "***"}'):
            person.answer("as JSON", typed)
        assert person.end() == (0, "Done.\n")
    assert ((tmp_path / "refunded").read_text(), CARD in person.shown) == (f"300 to {CARD}", False)
    assert "must be a JSON object" in person.shown


@pytest.mark.parametrize(
    ("asked", "cue"), [(call("refund", amount=1), "Run it?"), (call("ask_user", question="?"), "Result (")]
)
@pytest.mark.one_in(2)
def test_an_answer_after_max_wait_does_not_count(terminal, fake, asked, cue):
    fake.add(asked, "Too late.")
    with terminal("--max-wait", "1s", "--json", "Go.") as person:
        person.wait_for("? " if cue == "Result (" else "This needs approval")
        time.sleep(1.1)
        person.answer(cue, "y")
        status, printed = person.end()
    assert (status, [(one["outcome"], one["reason"]) for one in json.loads(printed)["calls"]]) == (
        0,
        [("denied", "expired")],
    )


def test_progress_in_a_pipe_is_escaped_masked_and_bounded(env, fake):
    fake.add(call("export", card=CARD, times=5000), "Done.")
    done = cli(*RUN[2:], "Go.", env=env)
    reports = [line for line in done.stderr.splitlines() if line.startswith("… export: ")]
    assert reports[0].startswith("… export: [bold]0\\x1b[2J *** xxx")
    assert (done.stdout, 10 <= len(reports) < 100, max(map(len, reports)) < 220) == ("Done.\n", True, True)
    assert (CARD in done.stderr, "\x1b" in done.stderr) == (False, False)


def test_a_terminal_shows_the_latest_progress(terminal, fake, tmp_path):
    fake.add(call("export", card=CARD, times=50, until="go"), "Done.")
    with terminal("Go.") as person:
        person.wait_for("export: [bold]49\\x1b[2J *** xxx")
        (tmp_path / "go").touch()
        assert person.end() == (0, "Done.\n")
    assert (CARD in person.shown, "\x1b[2J" in person.shown) == (False, False)


def test_an_mcp_servers_progress_is_shown(env, fake, tmp_path):
    server = {"command": warm_python(), "args": [str(ROOT / "tests" / "mcp_servers" / "official.py")]}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"official": server}}))
    fake.add(call("export", name="订单"), "Done.")
    assert "… export: 正在导出 订单\n" in cli("run", "--mcp", "mcp.json", "Go.", env=env).stderr


ASKING = f"""
import json, pathlib, sys
sys.path.insert(0, {str(ROOT / "tests")!r})
import asking

class Made:
    def append(self, answer):
        pathlib.Path("made").write_text(json.dumps(answer))

ship = asking.shipping(Made(), asking.VISIT, asking.FORM)
"""


@pytest.fixture
def asked(terminal, fake, tmp_path):
    (tmp_path / "tools.py").write_text(ASKING)
    fake.add(use("s", "ship", card=CARD), "Done.")
    with terminal("--journal", "runs.db", "--json", "Go.") as person:
        yield person


def test_each_question_is_asked_until_its_answer_fits(asked, tmp_path):
    asked.answer("Have you done it?", "y")
    for boxes in ("0", "2"):
        asked.answer("Answer it?", "y")
        for name, typed in {"boxes": boxes, "speed": "", "insured": "n", "extras": '["wrap"]', "card": ""}.items():
            asked.answer(f"    {name} (", typed)
    status, printed = asked.end()
    assert (status, json.loads(printed)["calls"][0]["outcome"]) == (0, "ok")
    assert json.loads((tmp_path / "made").read_text()) == {
        "boxes": 2,
        "speed": "sea",
        "insured": False,
        "extras": ["wrap"],
    }
    assert [text for text in (asking.VISIT["url"], "charge ***", "does not answer it") if text not in asked.shown] == []
    assert [text for text in (CARD, asking.RESUME, "\x1b[2J") if text in asked.shown] == []


@pytest.mark.parametrize(("typed", "ends"), [("n", (0, "failed")), ("", (3, "pending")), (CTRL_D, (3, "pending"))])
def test_a_question_is_declined_or_left_waiting(asked, tmp_path, typed, ends):
    asked.answer("Have you done it?", typed)
    status, printed = asked.end()
    assert ((status, json.loads(printed)["calls"][0]["outcome"]), (tmp_path / "made").exists()) == (ends, False)
    assert "[pending]" not in asked.shown


def test_a_stored_question_is_shown_and_answered(journal):
    with Site(journal) as site:
        agent = site.library(asking.shipping(made := [], asking.VISIT, asking.FORM, asking.VISIT))
        site.fake.add(use("s", "ship", card=CARD))
        run = agent.run("Go.")
        assert json.loads(site.runs("list", "--json"))[0]["waits_for"] == ["answer"]
        assert f"visit: {asking.VISIT['url']}" in site.runs("show", run.id)
        assert "Leave RESULT out to agree" in site.runs("respond", run.id, "s", "no")
        assert "Answered ship (s)." in site.runs("respond", run.id, "s", "--by", "ann")
        agent.resume(run.id)
        for wrong, why in [([], "Give the answer"), (["yes"], "not JSON"), (['{"boxes": 1}'], "insured")]:
            assert why in site.runs("respond", run.id, "s", *wrong)
        assert "Answered" in site.runs("respond", run.id, "s", '{"boxes": 1, "insured": true}', "--by", "bob")
        agent.resume(run.id)
        assert "Declined" in site.runs("respond", run.id, "s", "--decline", "--by", "cy")
        assert (agent.resume(run.id).calls[0].outcome, made) == ("failed", [])
        shown = site.runs("show", run.id)
        assert [
            text for text in ("charge ***", "answered by ann", "answered by bob", "declined by cy") if text not in shown
        ] == []
        assert CARD not in shown and "\x1b" not in shown
        assert asking.RESUME not in shown + site.runs("show", run.id, "--json", "--reveal")
