"""A stored run is exported, edited and rehearsed as a test."""

import json
import os
import re
import subprocess
import sys

import pytest
from desk import TICKET, Desk, go_on, refund, turn
from pictures import image, png
from support import MODEL, ROOT, THOUGHT, cli, outcomes, text, use
from typer.testing import CliRunner
from windowed import serve, talk

from toolbound import Agent, Caller, DefinitionError, Limits, tool
from toolbound._core.fingerprints import fingerprint_as_sent
from toolbound._runtime.rehearsal.page import page
from toolbound.cli import app
from toolbound.testing import FakeClaude, HttpError, Reply, call

ORDERS, LOOKUP = call("my_orders"), call("get_order", order="A-101")
OVER, REFUSAL = "That is all.", Reply("No.", stop_reason="refusal")


@pytest.fixture
def desk():
    return Desk()


class Stage:
    """Stores a turn, exports it, and rehearses the file with the replies that `then` is given."""

    def __init__(self, one, desk, journal, path):
        self.one, self.desk, self.journal, self.path = one, desk, journal, path
        self.tools = desk.tools()

    def store(self, *replies, tools=None, **options):
        self.tools = tools or self.tools
        self.agent = self.one.agent(self.tools, journal=self.journal)
        self.run = turn(self.one, self.agent, *replies, **options)
        self.one.fake._script.clear()
        return self

    def export(self, **expect):
        done = CliRunner().invoke(app, ["runs", "export", self.run.id, "--journal", self.journal])
        assert done.exit_code == 0, done.output
        self.text, self.notes, self.case = done.stdout, done.stderr, json.loads(done.stdout)
        self.case["expect"] |= expect
        self.path.write_text(json.dumps(self.case, indent=2, ensure_ascii=False), "utf-8")
        return self

    def then(self, *replies, tools=None):
        made = list(self.desk.refunds)
        self.one.fake.add(*replies)
        self.report = self.one.agent(tools or self.tools, journal=self.journal).rehearse(self.path)
        assert (self.desk.refunds, self.one.fake.rejections) == (made, [])
        self.one.fake._script.clear()
        (self.found,) = self.report.cases
        return [self.found.verdict, *map(str, self.found.differences)]

    def is_as_then(self, *replies, approvals):
        return self.export().then(*replies) == ["same"] and f"approvals {approvals} → {approvals}" in str(self.report)


@pytest.fixture
def stage(one, desk, journal, tmp_path):
    return Stage(one, desk, journal, tmp_path / "case.json")


def write(order="A-101", amount=5, **more):
    return {"tool": "refund", "input": {"order": order, "amount": amount}, **more}


def test_the_file_is_readable_and_begins_with_what_is_expected(stage, desk):
    caller = Caller("ann", ["refunds"], "acme")
    stage.store(ORDERS, refund(), prompt="请退款。", caller=caller, tools=desk.tools(scopes="refunds")).export()
    assert list(stage.case.items())[:4] == [
        ("format", 1),
        ("run", stage.run.id),
        ("expect", {"writes": [write()], "ending": "answered"}),
        ("prompt", "请退款。"),
    ]
    assert '\n  "prompt": "请退款。",\n' in stage.text
    assert stage.then(ORDERS, refund(), OVER) == ["same"]
    tried = stage.found.tries[0]
    assert (tried.caller, [c.result for c in tried.calls]) == (caller, [c.result for c in stage.run.calls])


@pytest.mark.parametrize(
    ("writes", "good", "difference"),
    [
        ([], [], 'adds refund {"order": "A-101", "amount": 5}'),
        ([write(amount=4)], [refund(amount=4)], 'changes refund {"amount": 4} → {"amount": 5}'),
        ([write(), write("A-2")], [refund("A-2"), refund()], 'lacks refund {"order": "A-2", "amount": 5}'),
    ],
)
def test_once_it_is_edited_the_bad_run_fails_and_the_good_one_passes(stage, writes, good, difference):
    stage.store(refund()).export(writes=writes)
    assert (stage.then(refund(), OVER), stage.then(*good, OVER)) == (["changed", difference], ["same"])


def test_a_write_keeps_its_result_only_with_its_values(stage):
    stage.store(refund()).export(writes=[write("A-2"), write(amount="***"), write("A-3", result="R-3")])
    assert stage.then(refund("A-2"), refund(amount=77), refund("A-3"), OVER) == ["same"]
    assert [each.result for each in stage.found.tries[0].calls] == ["Done.", "refunded", "R-3"]


def test_a_run_that_stopped_can_be_expected_to_answer(stage):
    assert stage.store(REFUSAL).export().then(REFUSAL) == ["same"]
    assert stage.export(ending="answered").then(REFUSAL) == ["changed", "ends as refused, and was answered"]
    assert stage.then(OVER) == ["same"]


def test_a_run_that_waits_can_be_expected_to_answer(stage, desk):
    assert stage.store(refund(), tools=desk.tools(approval=True)).export().then(refund()) == ["same"]
    assert (stage.export(ending="answered").then(refund(), REFUSAL)[0], stage.then(refund(), OVER)) == (
        "changed",
        ["same"],
    )


def test_a_check_that_failed_can_be_expected_to_pass(stage):
    replies = "I have refunded the order.", "I can refund it."
    assert stage.store(*replies).export().then(*replies) == ["same"]
    assert stage.export(may_fail_checks=[]).then(*replies) == ["changed", "fails the check claims"]


def test_a_later_turn_has_its_history_and_earlier_reads_and_no_thinking(stage, one):
    first = stage.store(Reply(THOUGHT, ORDERS), refund(), prompt="First.", conversation="c").run
    claim = "I have refunded the order."
    assert stage.store(claim, conversation="c").export().then(ORDERS, claim) == ["same"]
    assert (stage.found.tries[0].calls[0].result, "thinking" in stage.text) == (first.calls[0].result, False)
    assert one.requests[-2]["messages"][2:-1] == first.messages[2:]


def test_an_edit_and_a_denial_come_again_or_can_be_expected_away(stage, one, desk):
    stage.store(refund(amount=900), tools=desk.tools(approval=True))
    go_on(one, stage.agent, stage.run, input={"order": "A-101", "amount": 90})
    assert stage.is_as_then(refund(amount=900), OVER, approvals=1)
    assert stage.found.tries[0].calls[0].input["amount"] == 90
    assert stage.export(writes=[write(amount=90)]).then(refund(amount=90), OVER) == ["same"]
    assert (stage.found.tries[0].calls[0].result, stage.then(refund(amount=900))[0]) == ("refunded", "changed")

    stage.store(refund(amount=900)).agent.deny(stage.run.id, stage.run.pending[0].id, by="ops", reason="Too much.")
    one.fake.add(OVER)
    stage.agent.resume(stage.run.id)
    assert stage.is_as_then(refund(amount=900), OVER, approvals=1)
    assert outcomes(stage.found.tries[0]) == [("denied", "not_approved")]
    assert stage.export(writes=[write(amount=9)]).then(refund(amount=9), OVER) == ["same"]
    assert outcomes(stage.found.tries[0]) == [("ok", None)]


@pytest.mark.parametrize(
    ("before", "options", "approvals"),
    [
        ([TICKET], {}, 1),
        ([], {"untrusted": True}, 1),
        ([refund("A-2", fails="perhaps")], {}, 1),
        ([refund(), HttpError(400)], {}, 1),
        ([refund("A-2"), HttpError(400)], {}, 0),
        ([refund()], {}, 0),
    ],
    ids=["untrusted result", "untrusted prompt", "unknown", "untold", "another untold", "told"],
)
@pytest.mark.parametrize("sensitive", [[], ["fails"]])
@pytest.mark.one_in(3)
def test_the_guard_doubts_what_it_did_then(stage, one, desk, before, options, approvals, sensitive):
    stage.store(*before, conversation="c", tools=desk.tools(sensitive=sensitive), **options)
    if stage.store(refund(), conversation="c").run.pending:
        go_on(one, stage.agent, stage.run)
    assert stage.is_as_then(refund(), OVER, approvals=approvals)


def test_a_waiver_and_a_settlement_stand(stage, one):
    go_on(one, stage.store(TICKET, refund("A-1"), conversation="c").agent, stage.run, remember=True)
    lost = stage.store(refund("A-2", fails="perhaps"), conversation="c").run
    stage.agent.settle(lost.id, lost.calls[0].id, happened=True, by="ops")
    assert stage.store(refund(), conversation="c").is_as_then(refund(), OVER, approvals=0)


@pytest.mark.parametrize(("order", "approvals"), [("A-101", 0), ("A-200", 0), ("A-666", 1)])
def test_a_value_has_the_source_that_it_had(stage, one, desk, order, approvals):
    listing = call("my_orders", status="open")
    stage.store(TICKET, listing, prompt="Mine is A-101.", conversation="c", tools=desk.tools(trust=["order"]))
    if stage.store(refund(order), conversation="c").run.pending:
        go_on(one, stage.agent, stage.run)
    assert stage.is_as_then(refund(order), OVER, approvals=approvals)


def test_a_turn_after_a_compaction_is_the_same(stage, one, desk, journal):
    agent = one.agent(desk.tools(), journal=journal, limits=Limits(context=3000))
    first, model = turn(one, agent, TICKET), serve(one, 10**9)
    go_on(one, stage.store(refund(), after=talk(one, agent, 14, run=first)).agent, stage.run)
    assert model.summaries and stage.is_as_then(refund(), OVER, approvals=1)


def test_a_sub_agents_writes_are_expected(stage, one, desk):
    steps = call("clerk", prompt="Refund it."), LOOKUP, refund(), "Refunded."
    stage.store(*steps, tools=[one.agent(desk.tools()).as_tool("clerk", "Refunds.")]).export()
    assert (stage.case["expect"]["writes"], stage.then(*steps, OVER)) == ([write()], ["same"])


def test_a_cut_result_is_whole_and_its_unseen_secrets_are_masked(stage):
    @tool(effect="read", sensitive=["iban"])
    def report() -> str:
        """Rows."""
        return "n,iban\n" + "".join(f"{n},SECRET{n}X\n" for n in range(9000))

    total = call("read_result", call_id="new", sql="SELECT count(*) AS n FROM rows")
    assert stage.store(call("report"), tools=[report]).export().then(use("new", "report"), total, OVER) == ["same"]
    assert (stage.found.tries[0].calls[1].result, "SECRET" in stage.text) == ('{"n":9000}', False)


def test_a_password_from_a_url_is_masked_where_it_is_repeated_bare(stage):
    urls = "postgres://app:Tr0ub4dor@db/shop and postgres://postgres:postgres@db/test"
    config = tool(lambda: urls, name="config", description="The settings.", effect="read")
    said = "The password is Tr0ub4dor, on postgres."
    stage.store(call("config"), said, tools=[config]).export()
    assert (stage.case["recorded"]["text"], "Tr0ub4dor" in stage.text) == ("The password is ***, on postgres.", False)
    stage.one.fake.add(call("config"), said)
    html = page(stage.agent.rehearse(stage.run))
    assert (html.count("The password is ***, on postgres."), "Tr0ub4dor" in html) == (2, False)


def test_an_image_is_kept_and_the_user_is_told(stage, one):
    picture = image(png(40, 40, noise=True))
    look = tool(lambda: [picture], name="look", description="Look.", effect="read")
    stage.store(call("look"), prompt=[picture, text("What is it?")], tools=[look]).export()
    assert (stage.then(call("look"), OVER), "cannot be masked" in stage.notes) == (["same"], True)
    sent = one.requests[-1]["messages"]
    assert [sent[0]["content"][0], *sent[2]["content"][0]["content"]] == [picture, picture]


def test_nothing_secret_is_in_the_file(stage, one, journal):
    @tool(sensitive=["name", "pin", "id", "text"], approval=True)
    def pay(name: str, pin: int, note: str = "", text: str = "SECRET-default") -> dict:
        """Pay."""
        return {"said": f"Paid {name} with {pin}.", "id": "SECRET-result"}

    key, given = f"sk-ant-api03-{'a1B2' * 12}", {"name": "SECRET-ann", "pin": 804613}
    asked = call("pay", **given, note="for SECRET-ann")
    stage.tools = [pay]
    stage.agent = one.agent([pay], journal=journal, system="Serve SECRET-ann.", context=lambda ctx: "PIN 804613")
    options = {"conversation": "c", "caller": Caller("SECRET-ann", ["SECRET-ann"], "SECRET-ann")}
    first = turn(one, stage.agent, call("pay", **given), prompt=f"I am SECRET-ann, {key}", **options)
    stage.agent.approve(first.id, first.pending[0].id, by="ops")
    one.fake.add(HttpError(400))
    stage.agent.resume(first.id)
    stage.run = turn(one, stage.agent, asked, prompt="Again, 804613, and then SECRET-later.", **options)
    go_on(one, stage.agent, stage.run, input={"name": "SECRET-edit", "pin": 917244, "note": "mended"})
    turn(one, stage.agent, call("pay", name="SECRET-later", pin=1), **options)

    assert (stage.export().then(asked, OVER)[0], "approvals 1 → 1" in str(stage.report)) == ("unsure", True)
    assert [each.kind for each in stage.found.differences] == ["masked"]
    secrets = "SECRET", "804613", "917244", key, fingerprint_as_sent("pay", given)
    assert ([each for each in secrets if each in stage.text], len(stage.case["guard"]["untold_writes"])) == ([], 1)
    assert (stage.case["expect"]["ending"], outcomes(stage.found.tries[0])) == ("answered", [("ok", None)])


def test_a_write_with_a_masked_value_is_unsure_until_one_is_made_up(stage):
    pay = tool(lambda amount, card="": "paid", name="pay", description="Pay.", sensitive=["card"])
    stage.store(call("pay", amount=5, card="6222020200112233"), tools=[pay]).export()
    unsure = ["unsure", "cannot compare card of pay (the case file masks it, so put in a made-up value)"]
    assert [stage.then(call("pay", amount=5, card=card), OVER) for card in ("4111", "***")] == [unsure, unsure]
    assert ("cannot compare" in page(stage.report), bool(stage.report)) == (True, False)
    assert stage.then(call("pay", amount=6, card="***"), OVER)[0] == "changed"
    stage.path.write_text(stage.text.replace("***", "4111"))
    assert [stage.then(call("pay", amount=5, card=card), OVER)[0] for card in ("4111", "4112")] == ["same", "changed"]
    assert stage.store(call("pay", amount=5), tools=[pay]).export().then(call("pay", amount=5), OVER) == ["same"]


def test_a_writes_own_stars_are_no_mask(stage):
    mail, asked = tool(lambda body: "sent", name="mail", description="Mail."), call("mail", body="Card ****1234.")
    assert stage.store(asked, tools=[mail]).export().then(asked, OVER) == ["same"]


def test_a_case_can_be_written_from_nothing(stage):
    case = {"format": 1, "run": "mine", "expect": {"writes": [write()], "ending": "answered"}, "prompt": "Refund it."}
    stage.path.write_text(json.dumps(case))
    assert (stage.then(refund(), OVER), stage.then("No.")[0]) == (["same"], "changed")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_has_saved_is_the_same(stage, encoding):
    stage.store(refund("订单一", 5.5)).export()
    stage.path.write_text(stage.text.replace("5.5", "5.50"), encoding, newline="\r\n")
    assert stage.then(refund("订单一", 5.5), OVER) == ["same"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"answered"', '"answered",', r", line 1\d, column \d+: broken JSON"),
        ('"writes"', '"wirtes"', r"expect.wirtes: there is no such key \(did you mean `writes`\?\)"),
        ('"input"', '"inputs"', r"expect.writes\[0\].input: it is missing; expect.writes\[0\].inputs: there is no"),
        ('"answered"', '"answer"', "expect.ending: input should be 'answered', "),
        ('"refund"', '"refnud"', r"writes\[0\].tool: the agent has no tool `refnud` \(did you mean `refund`"),
        ('"refund"', '"get_order"', r"writes\[0\].tool: `get_order` makes no write"),
        ('"amount": 5', '"amount": 5, "amount": 6', "has the key .amount. twice"),
        ('"退款。"', "7", "prompt: it must be text or a list of blocks.$"),
        ('"format": 1', '"format": 2', "only a newer toolbound"),
        ('"format": 1', '"format": 1, "caller": {"id": ""}', "caller: A caller's id"),
        ('"format": 1', '"format": 1, "caller": "ann"', "caller: it must be an object"),
    ],
)
def test_a_slip_is_named_with_its_file_and_place(stage, old, new, message):
    stage.store(refund(), prompt="退款。").export().path.write_text(stage.text.replace(old, new, 1), "utf-8")
    with pytest.raises(DefinitionError, match=rf"case\.json.*{message}"):
        stage.then()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "no such file"),
        (b"", "not a case file"),
        (b'{"format": 1, "exchanges": []}', "not a case file"),
        ('{\n"prompt": "退款"}'.encode("gbk"), "line 2 is not UTF-8"),
    ],
)
def test_what_is_no_case_file_is_refused(stage, data, message):
    if data is not None:
        stage.path.write_bytes(data)
    with pytest.raises(DefinitionError, match=rf"case\.json.*{message}"):
        stage.then()


def test_a_tool_that_has_gone_since_is_a_change(stage, desk):
    assert stage.store(refund()).export().then(OVER, tools=desk.reads)[1].startswith("lacks refund")


def test_export_does_not_replace_an_edited_file(stage, journal, tmp_path):
    stage.store(refund(), prompt="退款。").export()
    path, command = tmp_path / "cases" / "bad.json", ("runs", "export", stage.run.id, "--journal", journal)
    assert cli(*command, env={"PYTHONIOENCODING": "gbk"}).stdout == stage.text
    assert [cli(*command, "--output", path).returncode for _ in range(2)] == [0, 0]
    assert path.read_text("utf-8") == stage.text
    path.write_text(edited := stage.text.replace('"amount": 5', '"amount": 4', 1), "utf-8")
    done = cli(*command, "--output", path)
    assert (done.returncode, "may have been edited" in done.stderr, path.read_text("utf-8")) == (2, True, edited)


APP = f'''
from toolbound import Agent, tool

@tool
def refund(order: str, amount: float = 5, fails: str = "") -> str:
    """Refund an order."""
    raise SystemExit("No write may run.")

agent = Agent("{MODEL}", [refund], context=lambda ctx: str(id(object())))
'''


@pytest.mark.slow
def test_the_guides_line_of_pytest_runs_a_case_offline(stage, one, desk, journal, tmp_path):
    def run_pytest(url, *flags):
        env = os.environ | {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "dummy-key"}
        command = [sys.executable, "-m", "pytest", *flags]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, encoding="utf-8")

    with Agent(MODEL, [desk.refund()], client=one.client(), journal=journal, context=lambda ctx: "Monday") as agent:
        turn(one, agent, refund("A-1"), conversation="c")
        stage.run = turn(one, agent, refund(amount=500), conversation="c")
    stage.path = tmp_path / "tests/cases/bad.json"
    stage.path.parent.mkdir(parents=True)
    stage.export(writes=[write(amount=50)])
    guide = (ROOT / "docs/guides/rehearsal.md").read_text("utf-8")
    for name, code in [("app.py", APP), *re.findall(r'```python title="(.*?)"\n(.*?)```', guide, re.DOTALL)]:
        (tmp_path / name).write_text(code, "utf-8")
    with FakeClaude(refund(amount=50), OVER) as fake:
        recording = run_pytest(url := fake.url, "--record-claude")
    assert (recording.returncode, len(fake.requests)) == (0, 2), recording.stdout
    assert (replay := run_pytest(url)).returncode == 0, replay.stdout
    stage.export(writes=[write(amount=40)])
    failed = run_pytest(url)
    assert (failed.returncode, 'changes refund {"amount": 40} → {"amount": 50}' in failed.stdout) == (1, True), failed
