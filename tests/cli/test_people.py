"""Edits, external results, settlements and expiry, through `toolbound runs`."""

import json
import re
import shlex
import threading
import time

import pytest
from crashing import once_free, patience_for
from support import MODEL, cli, outcomes, sql, use
from typer.testing import CliRunner

from toolbound import Caller, DefinitionError, Limits, RunConflict, TransientError, tool
from toolbound.cli import app
from toolbound.testing import call

TOOLS = '''
from toolbound import Agent, TransientError, tool

print("noise at import")

@tool(approval=True, sensitive="card")
def refund(amount: int, card: str = "") -> str:
    """Refund."""
    return f"refunded {amount}"

@tool(effect="read", external=True)
def ask_user(question: str) -> str:
    """Ask the user."""

@tool
def pay() -> str:
    """Pay."""
    raise TransientError("The line went dead.")
'''
CARD = "6222020200112233"


@pytest.fixture
def runs(journal):
    def invoke(command, *args, input=None):
        words = ["runs", command, "--journal", journal, *args]
        return CliRunner().invoke(app, words, input=input, catch_exceptions=False).stdout

    return invoke


@pytest.fixture
def shell(one, journal, tmp_path):
    """Runs a command line in a process of its own."""
    (tmp_path / "tools.py").write_text(TOOLS)
    env = {"ANTHROPIC_API_KEY": "dummy-key", "ANTHROPIC_BASE_URL": one.fake.url, "ANTHROPIC_MODEL": MODEL}
    return lambda line, input=None, journal=journal: cli(
        *shlex.split(line.removeprefix("toolbound ")),
        input=input,
        env=env | {"TOOLBOUND_JOURNAL": journal},
        cwd=tmp_path,
    )


@pytest.fixture
def agent(one, journal):
    @tool(approval=True, sensitive="card")
    def refund(amount: int, card: str = "", to: dict | list | None = None) -> str:
        """Refund."""
        return f"refunded {amount}"

    @tool
    def pay() -> str:
        """Pay."""
        raise TransientError("The line went dead.")

    ask = tool(lambda: None, name="ask_user", description="Ask.", effect="read", external=True)
    ship = tool(lambda: None, name="ship", description="Ship.", external=True)
    return one.agent([refund, pay, ask, ship], journal=journal)


@pytest.fixture
def start(one, agent):
    def run(*script, run_id="r", **options):
        one.fake.add(*script)
        return agent.run("Go.", run_id=run_id, **options)

    return run


def hint(output, command):
    """The command as it was printed, without the choices in brackets."""
    return re.search(rf"toolbound runs {command} [^(\n]*", output)[0]


def echo(request):
    return request.results[0]["content"]


def test_an_edit_is_checked_at_once_and_both_inputs_are_shown(one, shell, runs):
    one.fake.add(call("refund", amount=500), echo)
    waiting = shell("run --tools tools.py Refund.").stderr
    approve = hint(waiting, "approve")
    refused = shell(f"""{approve} --tools tools.py --input '{{"amount": "many"}}'""")
    assert (refused.returncode, "still waits" in refused.stderr, "amount" in refused.stderr) == (2, True, True)
    approved = shell(f"{approve} --tools tools.py --json --input -", input='{"amount": 300}\r\n'.encode("utf-16"))
    assert [(c["asked"], c["input"]) for c in json.loads(approved.stdout)["calls"]] == [
        ({"amount": 500}, {"amount": 300})
    ]
    done = shell(f"{hint(waiting, 'resume')} --tools tools.py")
    assert (done.returncode, done.stdout) == (0, "refunded 300\n")
    assert '→ refund {"amount": 300} (edited from {"amount": 500})' in done.stderr
    assert re.search(r'asked +{"amount": 500}\n +input +{"amount": 300}', runs("show", approve.split()[3]))


def test_approve_takes_the_tools_and_the_journal_of_an_agent(shell, start, agent, journal, tmp_path):
    (tmp_path / "app.py").write_text(f"{TOOLS}\nbot = Agent('m', [refund], journal={journal!r})\nbare = Agent('m')")
    start(call("refund", amount=500))
    lacking = shell("""runs approve r --agent app:bare --input '{"amount": 3}'""")
    assert (lacking.returncode, "`refund` is not among these tools" in lacking.stderr) == (2, True)
    assert shell("""runs approve r --agent app:bot --input '{"amount": 3}'""", journal="").returncode == 0
    assert agent.get("r").calls[0].input == {"amount": 3}


def test_without_the_tool_an_edit_is_checked_on_resuming(runs, start, agent):
    start(call("refund", amount=500), "No.")
    assert "checked when the run is resumed" in runs("approve", "r", "--input", '{"amount": "many"}')
    (waiting,) = agent.resume("r").pending
    assert (waiting.input, waiting.cause.startswith("the edit was refused as invalid_input")) == ({"amount": 500}, True)


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ("{amount: 3}", "not JSON"),
        ("{“amount”：3}", "full-width"),
        ('{"amount": NaN}', "not JSON"),
        ('{"amount": 1e999}', "not JSON"),
        ("null", "JSON object"),
        ("", "is empty"),
        ('{"amount": 3, "to": [{"card": "***"}]}', "`to` is changed, and still has a masked part"),
    ],
)
def test_a_bad_edit_leaves_the_call_waiting(runs, start, agent, given, says):
    start(call("refund", amount=500, to=[{"card": CARD}, {"card": CARD[::-1]}]))
    with pytest.raises(DefinitionError, match=says):
        runs("approve", "r", "--input", given)
    assert len(agent.get("r").pending) == 1


def test_a_masked_field_that_is_left_alone_keeps_its_value(runs, start, agent):
    start(call("refund", amount=500, card=CARD, to={"card": CARD, "bank": "A"}))
    shown = json.loads(runs("show", "r", "--json"))["pending"][0]["input"]
    edit = shown | {"amount": 300, "to": shown["to"] | {"bank": "B"}}
    assert (shown["card"], CARD in runs("approve", "r", "--json", "--input", json.dumps(edit))) == ("***", False)
    assert agent.get("r").calls[0].input == {"amount": 300, "card": CARD, "to": {"card": CARD, "bank": "B"}}


def test_an_external_call_waits_and_its_hint_works(one, shell, runs):
    one.fake.add(use("id; $(x)", "ask_user", question="哪个订单？"), echo)
    waiting = shell("run --tools tools.py Go.", input="not read\n")
    assert (waiting.returncode, "runs approve" in waiting.stderr) == (3, False)
    responded = shell(hint(waiting.stderr, "respond").replace("RESULT", "订单17 --by ops"))
    done = shell(f"{hint(responded.stdout, 'resume')} --tools tools.py")
    assert (done.returncode, done.stdout) == (0, "订单17\n")
    assert "by ops" in runs("show", hint(responded.stdout, "resume").split()[3])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_result_may_come_from_a_file(runs, start, agent, encoding):
    start(use("c", "ask_user"))
    runs("respond", "r", "c", "-", input="第一行\r\n第二行\r\n".encode(encoding))
    assert agent.get("r").calls[0].result == "第一行\n第二行"


@pytest.mark.parametrize(("data", "says"), [("订单".encode("gbk"), "not UTF-8"), (b"\n", "is empty")])
def test_an_unreadable_result_leaves_the_call_waiting(runs, start, agent, data, says):
    start(use("c", "ask_user"))
    with pytest.raises(DefinitionError, match=says):
        runs("respond", "r", "c", "-", input=data)
    assert len(agent.get("r").pending) == 1


def test_each_kind_of_wait_takes_its_own_command_and_only_once(runs, start, agent):
    start([use("c", "ask_user"), use("d", "refund", amount=1)])
    assert re.findall(r"toolbound runs (\w+ r\b.{0,2})", runs("show", "r")) == [
        "respond r c",
        "approve r d",
        "resume r",
    ]
    assert "result from outside" in runs("show", "r")
    assert json.loads(runs("list", "--json"))[0]["waits_for"] == ["approval", "result"]
    with pytest.raises(RunConflict, match="does not wait for a result"):
        runs("respond", "r", "d", "yes")
    assert runs("approve", "r").startswith("Approved refund (d).")
    with pytest.raises(RunConflict, match="Respond to it"):
        runs("approve", "r")
    runs("respond", "r", "c", "The user left.", "--error")
    with pytest.raises(RunConflict):
        runs("respond", "r", "c", "again")
    assert outcomes(agent.get("r"))[0] == ("failed", "tool_error")
    assert runs("list").splitlines()[1].endswith("resuming")


@pytest.mark.parametrize(("flag", "outcome"), [("--happened", "ok"), ("--not-happened", "failed")])
def test_an_unknown_write_is_found_and_settled(one, runs, start, agent, flag, outcome):
    start(use("p", "pay"), "Unsure.", conversation="c")
    start("Hello.", run_id="other")
    assert [(run["id"], run["unsettled"]) for run in json.loads(runs("list", "--unsettled", "--json"))] == [("r", 1)]
    assert runs("list", "--unsettled").splitlines()[1].endswith("settling of 1 write")
    assert "toolbound runs settle r p --happened" in runs("show", "r")
    assert json.loads(runs("show", "r", "--json"))["unsettled"] == ["p"]
    for flags in ([], ["--happened", "--not-happened"]):
        with pytest.raises(DefinitionError, match="either --happened or --not-happened"):
            runs("settle", "r", *flags)
    assert runs("settle", "r", flag, "--result", "银行已核对", "--by", "ops").startswith("Settled pay (p)")
    assert (outcomes(agent.get("r")), runs("list", "--unsettled", "--json")) == ([(outcome, "settled")], "[]\n")
    assert ("settled by ops" in runs("show", "r"), "runs settle" in runs("show", "r")) == (True, False)
    with pytest.raises(DefinitionError, match="no write of unknown outcome"):
        runs("settle", "r", flag)
    start("Noted.", run_id="next", conversation="c")
    assert "银行已核对" in json.dumps(one.requests[-1], ensure_ascii=False)


def test_a_write_whose_process_died_is_settled_before_its_run_is_resumed(one, shell, runs, journal, tmp_path):
    (tmp_path / "dying.py").write_text("import os\n" + re.sub("raise TransientError.*", "os._exit(9)", TOOLS))
    one.fake.add(call("pay"), "Paid.")
    assert shell("run --tools dying.py Pay.").returncode == 9
    (run,) = json.loads(runs("list", "--json"))
    settled = once_free(lambda: runs("settle", run["id"], "--happened", "--result", "R-88"), patience_for(journal))
    assert (run["status"], settled[:11]) == ("running", "Settled pay")
    done = shell(f"runs resume {run['id']} --tools tools.py --json")
    assert ([one["reason"] for one in json.loads(done.stdout)["calls"]], done.returncode) == (["settled"], 0)
    assert "R-88" in json.dumps(one.requests[-1])


def test_run_names_settle_only_if_the_run_is_kept(one, shell):
    one.fake.add(*[call("pay"), "Unsure."] * 2)
    assert shell(hint(shell("run --tools tools.py Pay.").stderr, "settle")).stdout.startswith("Settled pay")
    unkept = shell("run --tools tools.py Pay.", journal="").stderr
    assert ("[unknown]" in unkept, "toolbound runs" in unkept) == (True, False)


def test_an_expiry_time_is_shown_and_an_expired_call_gets_its_answer(one, shell, runs, monkeypatch):
    one.fake.add(call("refund", amount=1), "Too late.")
    waiting = shell("run --tools tools.py --max-wait 12h --json Go.")
    run = json.loads(waiting.stdout)
    assert all(f"by {run['expires']}" in shown for shown in (waiting.stderr, runs("list"), runs("show", run["id"])))
    now = time.time()
    with monkeypatch.context() as later:
        later.setattr(time, "time", lambda: now + 11 * 3600)
        assert json.loads(runs("list", "--json"))[0]["expires"] == run["expires"]
        later.setattr(time, "time", lambda: now + 13 * 3600)
        with pytest.raises(RunConflict, match="has expired"):
            runs("approve", run["id"])
    done = shell(f"runs resume {run['id']} --tools tools.py")
    assert (done.stdout, '✗ refund {"amount": 1} [denied]' in done.stderr) == ("Too late.\n", True)


def test_an_external_write_that_nobody_has_seen_expire_is_listed_as_unsettled(runs, start, monkeypatch):
    start(call("ship"), limits=Limits(wait=3600))
    later = time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: later)
    assert runs("list", "--unsettled").splitlines()[1].endswith("resuming, settling of 1 write")


def test_a_conversation_goes_on_past_a_waiting_run_which_answers_later(one, shell):
    one.fake.add(call("refund", amount=5), "It waits.", "Still.", "Refunded at last.")
    chat = shell("run --tools tools.py --conversation c", input="Refund.\nAnd?\n")
    assert (chat.returncode, chat.stdout, "note:" in chat.stderr) == (3, "It waits.\n", False)
    later = shell("run --tools tools.py --conversation c Now?")
    assert (later.returncode, later.stdout) == (0, "Still.\n")
    assert "an earlier run of this conversation still waits" in later.stderr
    shell(hint(later.stderr, "approve"))
    done = shell(f"{hint(later.stderr, 'resume')} --tools tools.py")
    assert (done.returncode, done.stdout, one.fake.rejections) == (0, "Refunded at last.\n", [])


def test_if_busy_refuses_or_joins(one, shell, journal):
    working = threading.Event()

    @tool(effect="read", timeout=120)
    def look() -> str:
        """Look, until a message has come."""
        working.set()
        while not stop.is_set() and not sql(agent, "SELECT 1 FROM inbox"):
            time.sleep(0.02)
        return "seen"

    agent, stop = one.agent([look], journal=journal), threading.Event()
    one.fake.add("Hello.", call("look"), "300, then.")
    agent.run("Hi.", conversation="c", caller=Caller("cli"))
    owner = threading.Thread(target=lambda: agent.run("Refund 500.", conversation="c", caller=Caller("cli")))
    owner.start()
    try:
        working.wait()
        refused = shell("run --conversation c --if-busy refuse No.")
        joined = shell("run --conversation c --if-busy join '改成 300'")
    finally:
        stop.set()
        owner.join()
    assert (refused.returncode, "is busy" in refused.stderr) == (2, True)
    assert (joined.returncode, joined.stdout, len(agent.conversation("c").runs)) == (0, "300, then.\n", 2)
    assert "改成 300" in one.told()


@pytest.mark.parametrize(("flags", "says"), [("--if-busy join", "goes with --conversation"), ("--max-wait 5", "90m")])
def test_a_flag_that_cannot_work_is_refused(shell, flags, says):
    done = shell(f"run {flags} Go.")
    assert (done.returncode, says in done.stderr) == (2, True)
