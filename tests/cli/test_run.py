import json
import os
import signal
import subprocess
import sys

import pytest
from support import MODEL, ROOT, cli, press_ctrl_c_at_a_prompt
from warm import warm_python

from toolbound.testing import FakeClaude, HttpError, Reply, call

TOOLS = '''
import pathlib, subprocess, sys, time
from toolbound import tool

print("noise at import")

@tool(effect="read", sensitive=["pin"])
def lookup(sku: str, pin: str = "") -> dict:
    """查询库存。"""
    subprocess.run([sys.executable, "-c", "print('noise from a tool')"])
    return {"sku": sku, "stock": 7, "pin": pin}

@tool(approval=True)
def order(qty: int, note: str = "") -> str:
    """Order."""
    return f"ordered {qty}"

@tool(effect="write", scopes={"ops"})
def slow() -> str:
    """Write slowly."""
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
    return "written"

def helper():
    """Not a tool."""
'''


@pytest.fixture
def fake():
    with FakeClaude() as server:
        yield server


@pytest.fixture
def env(fake):
    return {"ANTHROPIC_API_KEY": "dummy-key", "ANTHROPIC_MODEL": MODEL, "ANTHROPIC_BASE_URL": fake.url}


@pytest.fixture
def run(tmp_path, env):
    (tmp_path / "tools.py").write_text(TOOLS, "utf-8-sig", newline="\r\n")
    return lambda *args, input=None, **changes: cli("run", *args, input=input, env=env | changes, cwd=tmp_path)


def test_the_answer_goes_to_stdout_and_all_else_to_stderr(run, fake):
    fake.add(call("lookup", sku="A\x1b[2J[bold]", pin="97531"), "库存 7\x1b[31m\n[red]件")
    done = run("--tools", "tools.py", "库存？")
    assert (done.returncode, done.stdout) == (0, "库存 7\\x1b[31m\n[red]件\n")
    assert '→ lookup {"sku": "A\\u001b[2J[bold]", "pin": "***"}' in done.stderr
    assert ("noise from a tool" in done.stderr, "97531" in done.stderr, "\x1b" in done.stderr) == (True, False, False)
    assert ([t["name"] for t in fake.requests[0]["tools"]], fake.requests[0]["stream"]) == (
        ["lookup", "order", "slow"],
        True,
    )


def test_flags_override_the_environment_and_a_stop_exits_1(run, fake):
    fake.add(call("order", qty=1), call("lookup", sku="A", pin="97531"))
    flags = ["--json", "--read-only", "--max-rounds", 2, "--model", "other", "--base-url", fake.url]
    done = run("--tools", "tools.py", *flags, "Go.", ANTHROPIC_BASE_URL="http://127.0.0.1:9")
    report = json.loads(done.stdout)
    assert (done.returncode, report["reason"], report["text"], fake.requests[0]["model"]) == (
        1,
        "max_rounds",
        None,
        "other",
    )
    assert [(c["reason"], c["input"].get("pin")) for c in report["calls"]] == [
        ("read_only", None),
        ("max_rounds", "***"),
    ]


def test_a_chat_keeps_its_history_and_asks_for_approval(run, fake):
    fake.add(*[step for qty in (1, 2, 3) for step in (call("order", qty=qty), lambda r: r.results[0]["content"])])
    done = run("--tools", "tools.py", input="One.\ny\n\nTwo.\nThree.\n")
    assert [line[:9] for line in done.stdout.splitlines()] == ["ordered 1", "Denied, s", "Denied, s"]
    assert (done.returncode, done.stderr.count("Run it?"), len(fake.requests[-1]["messages"])) == (0, 3, 11)


@pytest.mark.parametrize("agent", ["Agent(client=anthropic.Anthropic(), **own)", "AsyncAgent(**own)"])
def test_an_agent_of_the_users_own_is_run(run, fake, tmp_path, agent):
    own = "own = dict(model='mine', tools=[lookup], system='Be brief.')"
    (tmp_path / "app.py").write_text(
        f"import anthropic\nfrom toolbound import *\nfrom tools import *\n{own}\nbot = {agent}"
    )
    fake.add(call("lookup", sku="A"), "Seven.")
    assert run("--agent", "app:bot", "Stock?").stdout == "Seven.\n"
    assert (fake.requests[0]["model"], fake.requests[0]["system"]) == ("mine", "Be brief.")


def test_an_api_failure_is_explained(run, fake):
    fake.add(HttpError(401, "invalid x-api-key"))
    done = run("Go.")
    assert (done.returncode, done.stdout) == (1, "")
    assert "401 authentication_error: invalid x-api-key (request req_0001)" in done.stderr


@pytest.mark.parametrize(
    ("args", "source", "changes", "says"),
    [
        ([], None, {"ANTHROPIC_API_KEY": ""}, "Set ANTHROPIC_API_KEY"),
        ([], None, {"ANTHROPIC_MODEL": ""}, "Pass --model"),
        (["--base-url", "localhost:1"], None, {}, "must start with http"),
        (["--base-url", "http://127.0.0.1:80a"], None, {}, "check the base URL"),
        ([], None, {"ALL_PROXY": "socks://127.0.0.1:9"}, "any proxy"),
        (["--tools", "gone.py"], None, {}, "There is no file gone.py"),
        (["--tools", "x.py"], b"def f(): pass", {}, "Decorate functions with @tool"),
        (["--tools", "x.py"], b"def f(:", {}, "SyntaxError"),
        (["--tools", "x.py"], b"\n\nimport gone", {}, "(x.py, line 3): ModuleNotFoundError"),
        (["--tools", "x.py"], "x = '库存'".encode("gbk"), {}, "Save it as UTF-8"),
        (["--tools", "x.py"], "x = 1".encode("utf-16"), {}, "Save it as UTF-8"),
        (["--tools", "x.py"], b"import toolbound\n@toolbound.tool\ndef f(): pass", {}, "`f`: It has no description"),
        (["--agent", "x"], None, {}, "module:name"),
        (["--agent", "x:agent"], b"import toolbound\nbot = toolbound.Agent('m')", {}, "Try x:bot"),
    ],
)
def test_misuse_gets_one_line_and_exits_2(run, tmp_path, args, source, changes, says):
    if source:
        (tmp_path / "x.py").write_bytes(source)
    done = run(*args, "Go.", **changes)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert says in done.stderr


@pytest.mark.parametrize(
    ("reply", "cue", "shows"),
    [
        (call("slow"), "→ slow", "✓ slow [ok]"),
        (call("order", qty=1), "This needs approval", "[not_run]"),
        (call("lookup", sku="A"), "✓ lookup", "stopped: cancelled"),
    ],
)
@pytest.mark.one_in(3)
def test_ctrl_c_ends_it_cleanly(run, fake, env, tmp_path, reply, cue, shows):
    fake.add(reply, Reply("Late.", delay=600))
    command = [sys.executable, "-m", "toolbound", "run", "--tools", "tools.py", "--scope", "ops", "--json", "Go."]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | {"encoding": "utf-8"}
    with subprocess.Popen(command, env=os.environ | env, cwd=tmp_path, **pipes) as process:
        next(line for line in process.stderr if cue in line)
        if "approval" in cue:
            press_ctrl_c_at_a_prompt(process)
        else:
            process.send_signal(signal.SIGINT)
        if "slow" in cue:
            next(line for line in process.stderr if "Waiting for slow to finish" in line)
        (tmp_path / "go").touch()
        rest = process.stderr.read()
        assert json.loads(process.stdout.read())["reason"] == "cancelled"
    assert (process.returncode, shows in rest, "Traceback" in rest) == (130, True, False)


@pytest.mark.parametrize("moment", ["Questions.approve", "for_approver", "Keyboard.confirm"])
def test_ctrl_c_just_ahead_of_an_approval_question_is_not_lost(fake, env, tmp_path, moment):
    interrupting = f"""
import inspect, signal
from toolbound.cli import _questions

original = _questions.{moment}

def interrupted(*args, **options):
    signal.raise_signal(signal.SIGINT)
    return original(*args, **options)

async def awaited(*args):
    return await interrupted(*args)

_questions.{moment} = awaited if inspect.iscoroutinefunction(original) else interrupted
"""
    (tmp_path / "tools.py").write_text(TOOLS + interrupting, "utf-8")
    fake.add(call("order", qty=1))
    command = [warm_python(), "-m", "toolbound", "run", "--tools", "tools.py", "--json", "Go."]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | {"encoding": "utf-8"}
    # Standard input stays open, so a lost Ctrl-C would leave the question waiting.
    with subprocess.Popen(command, env=os.environ | env, cwd=tmp_path, **pipes) as process:
        assert process.wait(timeout=60) == 130
        ended = json.loads(process.stdout.read())
    assert (ended["reason"], [one["outcome"] for one in ended["calls"]]) == ("cancelled", ["not_run"])


def test_the_demo_needs_no_key():
    done = cli("demo", env={"HTTP_PROXY": "http://127.0.0.1:9", "ALL_PROXY": "socks5://127.0.0.1:9"})
    assert (done.returncode, done.stderr) == (0, "")
    for line in (
        "scripted stand-in",
        "DEMO-001 has 7 in stock (sample data). SKU DEMO-404 not found.",
        "北京晴，-3°C。上海多云，8°C。广州小雨，17°C。东京查不到。",
        "2 attempts",
        "[denied]",
        "stopped: repeating",
    ):
        assert line in done.stdout


def test_the_live_demo_uses_the_configured_model(fake, env):
    fake.add(call("lookup_stock", sku="DEMO-001"), lambda r: f"Live: {r.results[0]['content']}", *["Fine."] * 4)
    done = cli("demo", "--live", env=env)
    assert (done.returncode, {request["model"] for request in fake.requests}) == (0, {MODEL})
    assert ('Live: {"sku":"DEMO-001","stock":7' in done.stdout, "stand-in" in done.stdout) == (True, False)


@pytest.mark.parametrize("args", [["-c", "import toolbound, toolbound.testing"], ["-m", "toolbound", "--help"]])
def test_the_sdk_is_not_imported_until_it_is_needed(args):
    done = subprocess.run([sys.executable, "-X", "importtime", *args], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "toolbound" in imported
    assert not imported & {"anthropic", "httpx2", "pydantic", "jsonschema_rs"}


def test_the_approval_question_hides_nothing_that_the_model_chose(run, fake):
    fake.add(call("order", qty=1, note='token="$(rm 1)"'), "Fine.")
    assert '? order {"qty": 1, "note": "token=\\"$(rm 1)\\""}' in run("--tools", "tools.py", "Go.").stderr


def test_a_question_in_another_encoding_is_refused(run):
    done = run(input="库存？\n".encode("gbk"))
    assert (done.returncode, b"not UTF-8" in done.stderr) == (2, True)


def test_a_tools_file_may_have_the_name_of_a_library(run, fake, env, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "anthropic.py").write_text(TOOLS, "utf-8")
    fake.add("Fine.")
    done = cli("run", "--tools", "lib/anthropic.py", "Go.", env=env, cwd=tmp_path, python=sys.executable)
    assert done.stdout == "Fine.\n"


def test_mcp_tools_stand_beside_the_files(run, fake, tmp_path):
    server = {"command": sys.executable, "args": [str(ROOT / "tests" / "mcp_servers" / "raw.py")], "allow": ["echo"]}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"raw": server}}))
    fake.add(call("echo", word="北京"), "Done.")
    done = run("--tools", "tools.py", "--mcp", "mcp.json", "--json", "Go.")
    (echoed,) = json.loads(done.stdout)["calls"]
    assert (echoed["outcome"], len(fake.requests[0]["tools"])) == ("ok", 4)


def test_the_last_line_has_the_cost_and_max_cost_limits_it(run, fake):
    fake.add(Reply(call("lookup", sku="A"), usage={"input_tokens": 15_000}), "Done.")
    done = run("--tools", "tools.py", "--max-cost", "0.04", "Go.")
    assert (done.returncode, done.stderr.splitlines()[-1]) == (
        1,
        "stopped · 1 round · 1 call · 15,000 tokens · $0.0450",
    )
    assert run("--model", "local", "Go.").stderr.endswith(" · cost unknown\n")
    for wrong, words in (["--model", "local", "--max-cost", "1"], "price of 'local'"), (["--max-cost", "0"], "above 0"):
        done = run(*wrong, "Go.")
        assert (done.returncode, words in done.stderr) == (2, True)
