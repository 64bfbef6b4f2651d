"""What `toolbound runs` shows an approver, and what it does about deploys, several agents and upkeep."""

import html
import json
from typing import Annotated

import pytest
from deploying import CARD, Site, noting, paying
from pydantic import AfterValidator
from support import MODEL, cli, outcomes, use
from windowed import is_summary_request

from toolbound import NoAnswer, ToolError, tool
from toolbound.testing import Reply

GETS = '{"amount": 7500, "card": "***", "currency": "JPY"}'


@pytest.fixture
def site(journal):
    with Site(journal) as site:
        yield site
        assert site.fake.rejections == []


@pytest.fixture
def tools(tmp_path):
    """Writes a file of tools, and returns the flags that name it."""

    def write(signature):
        path = tmp_path / f"tools_{len(list(tmp_path.glob('tools_*')))}.py"
        path.write_text(f'from toolbound import tool\n@tool(approval=True)\ndef {signature}:\n    """Do it."""\n')
        return "--tools", path

    return write


def waiting(site, agent, **options):
    site.fake.add(use("p", "pay", amount=7120))
    return agent.run("Pay.", run_id="r", **options)


def held(site):
    steps = json.loads(site.runs("show", "r", "--json"))["steps"]
    return [step for step in steps if step["kind"] == "held"]


def test_a_waiting_call_is_shown_with_what_its_function_will_get(site, tmp_path):
    waiting(site, site.library(paying([])))
    shown, (pending,) = site.runs("show", "r"), json.loads(site.runs("show", "r", "--json"))["pending"]
    assert (f"arguments {GETS}" in shown, f"Its function will get {GETS}" in shown) == (True, True)
    assert (pending["input"], pending["arguments"], "cause" in pending) == ({"amount": 7120}, json.loads(GETS), False)
    site.runs("show", "r", "--html", tmp_path / "r.html")
    page = html.unescape((tmp_path / "r.html").read_text("utf-8"))
    assert (GETS in page, CARD in page + shown, "--reveal" in shown) == (True, False, True)


def test_arguments_that_equal_the_input_are_not_shown_twice(site):
    site.fake.add(use("p", "pay", amount=500, card="1234567", currency="EUR"))
    site.library(paying([])).run("Pay.", run_id="r")
    shown = site.runs("show", "r") + site.runs("show", "r", "--json")
    assert ("arguments" in shown, "will get" in shown) == (False, False)


def test_each_hold_is_shown_as_it_was_at_the_time(site):
    old, new = site.library(paying(made := [])), site.library(paying(made, "USD"))
    waiting(site, old)
    for agent, edit in ((old, ["--input", '{"amount": 90000}']), (new, [])):
        site.runs("approve", "r", "--by", "ops", *edit)
        assert f"It waits again: {agent.resume('r').pending[0].cause}" in site.runs("show", "r")
    assert [(step["input"], step["arguments"]["currency"], step.get("cause", "")[:10]) for step in held(site)] == [
        ({"amount": 7120}, "JPY", ""),
        ({"amount": 7120}, "JPY", "the edit w"),
        ({"amount": 7120}, "USD", "the values"),
    ]
    site.runs("approve", "r", "--by", "ops")
    assert (new.resume("r").status, made) == ("answered", [(7500, "USD")])


def test_a_refused_edit_gives_way_to_the_edit_before_it(site):
    agent = site.library(paying([]))
    waiting(site, agent)
    for amount in (120, 90000):
        site.runs("approve", "r", "--by", "ops", "--input", json.dumps({"amount": amount}))
        agent.resume("r")
    shown = [(step["input"]["amount"], step["arguments"]["amount"]) for step in held(site)]
    assert shown == [(7120, 7500), (120, 500), (120, 500)]


def test_a_cause_does_not_show_a_sensitive_value(site):
    def checked(card):
        raise ValueError(f"{card} has expired")

    @tool(name="pay", approval=True, sensitive="card")
    def strict(amount: int, card: Annotated[str, AfterValidator(checked)] = "") -> str:
        """Pay."""

    waiting(site, agent := site.library(strict))
    site.runs("approve", "r", "--by", "ops", "--input", json.dumps({"amount": 1, "card": "5500005555555559"}))
    agent.resume("r")
    shown = site.runs("show", "r") + site.runs("show", "r", "--json")
    assert ("has expired" in shown, "5500005555555559" in shown) == (True, False)


def test_the_terminal_asks_with_the_arguments(site, tools):
    site.fake.add(use("p", "pay", amount=5))
    env = {"ANTHROPIC_API_KEY": "dummy-key", "ANTHROPIC_BASE_URL": site.fake.url}
    done = cli("run", *tools('pay(amount: int, currency: str = "JPY")'), "--model", "m", "Pay.", input="n\n", env=env)
    assert '? pay {"amount": 5}\n  Its function will get {"amount": 5, "currency": "JPY"}\n' in done.stderr


def test_runs_are_listed_and_added_up_by_agent_and_version(site):
    site.library().run("Go.", run_id="plain")
    assert ("AGENT" in site.runs("list"), "VERSION" in site.runs("list")) == (False, False)
    for name, version in (("shop", "1"), ("shop", "2"), ("staff", "1")):
        site.library(name=name, version=version).run("Go.", run_id=name + version)

    def listed(*flags):
        return [run["id"] for run in json.loads(site.runs("list", "--json", *flags))]

    assert (listed("--agent", "shop"), listed("--version", "1")) == (["shop2", "shop1"], ["staff1", "shop1"])
    headings, newest, *_ = site.runs("list").splitlines()
    assert (headings.endswith("AGENT VERSION NEEDS"), newest.endswith("staff 1 -")) == (True, True)
    assert "not MODULE:NAME" in site.runs("list", "--agent", "app:agent")
    assert "by shop version 2" in site.runs("show", "shop2")
    by_agent, by_version = (site.runs("stats", "--by", by).splitlines()[1:] for by in ("agent", "version"))
    assert [row.split()[:2] for row in by_agent] == [["-", "1"], ["shop", "2"], ["staff", "1"]]
    assert [row.split()[:3] for row in by_version[1:]] == [["shop", "1", "1"], ["shop", "2", "1"], ["staff", "1", "1"]]


def test_prune_and_forget_keep_an_unsettled_write(site):
    agent = site.library(tool(lambda: 1 / 0, name="refund", description="Refund."))
    site.fake.add(use("r", "refund"), "I am not sure.")
    agent.run("Refund.", conversation="chat")
    agent.run("Hello.")
    assert "Would delete 1 run.\nWould keep 1 conversation" in site.runs("prune", "--older-than", "0s", "--dry-run")
    assert "Kept 1 conversation with an unsettled write" in site.runs("prune", "--older-than", "0s")
    assert json.loads(site.runs("prune", "--older-than", "0s", "--json"))["kept_conversations"] == 1
    refusal = site.runs("forget", "--conversation", "chat")
    assert (refusal.startswith("error: Conversation chat has a write"), "with --force." in refusal) == (True, True)
    site.fake.add(use("again", "refund"))
    assert [call.reason for call in agent.run("Refund.", conversation="chat").pending] == ["earlier_unknown"]
    assert site.runs("forget", "--conversation", "chat", "--force") == "Erased 2 runs.\n"


def test_a_decided_run_is_running_in_the_library_the_command_line_and_the_service(site):
    agent = site.library(paying([]), name="shop")
    waiting(site, agent, conversation="chat")
    # Another agent's service shows the run, and leaves it as it is.
    ops = site.serve(name="other")("ops")
    approved = json.loads(site.runs("approve", "r", "--by", "ops", "--json"))
    (line,), shown = json.loads(site.runs("list", "--json")), json.loads(site.runs("show", "r", "--json"))
    views = [approved, line, shown, vars(agent.get("r")), ops.get("/v1/runs/r").json()]
    assert {(view["status"], view["reason"]) for view in views} == {("running", None)}
    for status, found in (("running", ["r"]), ("waiting", [])):
        assert [run.id for run in agent.runs(status=status)] == found
        assert [run["id"] for run in json.loads(site.runs("list", "--status", status, "--json"))] == found
        assert [run["id"] for run in ops.get("/v1/runs", params={"status": status}).json()["runs"]] == found
    for (row,) in (json.loads(site.runs("stats", "--json")), ops.get("/v1/stats").json()["rows"]):
        assert row["endings"] == {"running": 1}
    assert (site.runs("list").endswith("resuming\n"), "runs resume r" in site.runs("show", "r")) == (True, True)
    assert "approval" not in shown["ending"]
    with pytest.raises(NoAnswer, match=r"running\. .* only to be resumed\. Resume it\.$"):
        _ = agent.get("r").text


def test_a_later_turn_mentions_a_decided_run(site, tools):
    site.fake.add(use("p", "pay"))
    env = {"ANTHROPIC_API_KEY": "dummy-key", "ANTHROPIC_BASE_URL": site.fake.url, "TOOLBOUND_JOURNAL": site.journal}
    ask = "run", *tools("pay()"), "--model", "m", "--conversation", "chat", "--json", "Go."
    site.runs("approve", json.loads(cli(*ask, env=env).stdout)["id"], "--by", "ops")
    assert "an earlier run of this conversation is ready to be resumed" in cli(*ask, env=env).stderr


def test_a_call_that_cannot_run_is_not_approved(site, tools):
    waiting(site, agent := site.library(paying([])))
    assert "There is no tool `pay` now" in site.runs("approve", "r", "--by", "ops", *tools("other()"))
    changed = tools("pay(cents: int)")
    assert "edit its input or deny it" in site.runs("approve", "r", "--by", "ops", *changed)
    assert agent.get("r").status == "waiting"
    assert site.runs("approve", "r", "--by", "ops", "--input", '{"cents": 5}', *changed).startswith("Approved pay")


def test_an_approved_call_can_be_denied_only_if_its_tool_is_gone(site, tools):
    waiting(site, site.library(paying([])))
    site.runs("approve", "r", "--by", "ops")
    assert "If its tool is gone, give --tools or --agent" in site.runs("deny", "r", "p", "--by", "ops")
    assert site.runs("deny", "r", "p", "--by", "ops", *tools("pay(amount: int)")).endswith("approved already, by ops.")
    assert site.runs("deny", "r", "--by", "ops", *tools("other()")).startswith("Denied pay (p).")
    assert outcomes(site.library(noting("other")).resume("r")) == [("denied", "not_approved")]


def test_a_write_after_a_failed_one_is_shown_as_not_run(site):
    def charge():
        raise ToolError("Declined.")

    site.fake.add([use("c", "charge"), use("s", "ship")])
    site.library(tool(charge, description="Charge."), noting("ship")).run("Go.", run_id="r")
    shown = site.runs("show", "r")
    assert ("ship not_run earlier_failed" in shown, "an earlier write in the same reply did not" in shown) == (
        True,
        True,
    )


def test_a_summary_that_was_put_off_is_shown_with_its_cost(site, tmp_path):
    def model(request):
        usage = {"input_tokens": len(json.dumps(request["messages"])) // 3, "output_tokens": 10}
        return (
            Reply("Cut", stop_reason="max_tokens", usage=usage)
            if is_summary_request(request)
            else Reply("Fine.", usage=usage)
        )

    site.fake.add(*[model] * 40)
    (tmp_path / "summing.py").write_text(
        f"from toolbound import *\nagent = Agent({MODEL!r}, limits=Limits(context=8000))"
    )
    env = {"ANTHROPIC_API_KEY": "dummy-key", "ANTHROPIC_BASE_URL": site.fake.url, "TOOLBOUND_JOURNAL": site.journal}
    chat = cli(
        "run",
        "--agent",
        "summing.py:agent",
        "--conversation",
        "c",
        input=("word " * 700 + "\n") * 8,
        env=env,
        cwd=tmp_path,
    )
    assert "note: no whole summary could be had" in chat.stderr
    runs = json.loads(site.runs("show", "--conversation", "c", "--json"))["runs"]
    step = next(step for run in runs for step in run["steps"] if step["kind"] == "postponed")
    assert (step["usage"]["input_tokens"] > 0, float(step["cost"]) > 0) == (True, True)
    assert "history postponed" in site.runs("show", "--conversation", "c")
