"""What the command line and `verify()` show of reasons, caps, sources, `remember`, `untrusted` and `reconcile`."""

import json

import pytest
from deploying import Site
from helpdesk import TOOLS, wiring
from support import MODEL, ROOT, cli, use

from toolbound import Cap, tool


@pytest.fixture
def site(journal):
    with Site(journal) as site:
        yield site
        assert site.fake.rejections == []


@pytest.fixture
def ask(site, tmp_path):
    env = {"ANTHROPIC_API_KEY": "dummy-key", "ANTHROPIC_MODEL": MODEL, "ANTHROPIC_BASE_URL": site.fake.url}
    tools = ROOT / "tests" / "helpdesk.py"
    return lambda *words, input=None: cli("run", "--tools", tools, *words, input=input, env=env, cwd=tmp_path)


def test_a_stored_call_over_a_cap_says_why_in_every_form(site, tmp_path):
    agent = site.library(*TOOLS)
    site.fake.add(use("a", "refund", order="A-101", amount=900), "Done.")
    first = agent.run("Refund A-101.").id
    site.fake.add(use("t", "ticket"), use("r", "refund", order="B-666", amount=9000))
    run_id = agent.run("See the ticket.").id
    wanted = [
        "this call adds 9,000 to 900 used, and the limit is 1,000 (amount for each caller, in the last day)",
        f"{first} (900)",
        "this call adds 1 to 0 used, and the limit is 1 (calls for each order, ever)",
        "order: only an untrusted result of ticket",
        "OVER CAP",
        "the conversation holds untrusted content",
    ]
    site.runs("show", run_id, "--html", page := tmp_path / "run.html")
    for shown in (site.runs("show", run_id), page.read_text("utf-8")):
        assert [text for text in wanted if text not in shown] == []
    assert "approval (over_cap, untrusted_content)" in site.runs("list")
    assert json.loads(site.runs("list", "--json"))[0]["reasons"] == ["over_cap", "untrusted_content"]
    view = json.loads(site.runs("show", run_id, "--json"))
    assert view["pending"][0]["caps"][0]["runs"] == [{"id": first, "amount": "900"}]
    assert view["pending"][0]["sources"] == [{"argument": "order", "origin": "untrusted", "tool": "ticket"}]
    assert {"reasons", "caps", "sources"}.isdisjoint(view["calls"][0])


def test_a_cap_on_a_sensitive_field_shows_no_amount(site):
    @tool(sensitive="salary", caps=[Cap(100, of="salary")])
    def pay(salary: int) -> None:
        """Pay."""

    agent = site.library(pay)
    site.fake.add(use("a", "pay", salary=73), "Done.", use("b", "pay", salary=84))
    first, run_id = agent.run("Pay.").id, agent.run("Pay.").id
    masked = site.runs("show", run_id)
    assert ("adds *** to *** used, and the limit is 100" in masked, f"{first} (***)" in masked) == (True, True)
    assert "adds 84 to 73 used" in site.runs("show", run_id, "--reveal")


def test_approve_remembers_and_the_timeline_says_who_did(site):
    agent = site.library(*TOOLS)
    site.fake.add(use("t", "ticket"), use("a", "tag", label="a"), use("b", "tag", label="b"))
    run_id = agent.run("Tag it.").id
    assert "With --remember" in site.runs("show", run_id)
    assert "no longer holds" in site.runs("approve", run_id, "--remember", "--by", "mei")
    assert agent.resume(run_id).status == "answered"
    lines = site.runs("show", run_id).split("\n")
    [place] = [n for n, line in enumerate(lines) if "approved by mei" in line]
    assert lines[place + 1].startswith(" remembered untrusted content no longer holds")


def test_the_question_shows_the_cap_and_offers_to_remember_only_untrusted_content(site, ask):
    site.fake.add(use("r", "refund", order="A-101", amount=9000))
    done = ask("Refund A-101.", input="r\n")
    assert "OVER CAP: this call adds 9,000 to 0 used, and the limit is 1,000" in done.stderr
    assert ("remember" in done.stderr, "[denied]" in done.stderr) == (False, True)
    site.fake.add(use("t", "ticket"), use("a", "tag", label="a"), use("b", "tag", label="b"))
    done = ask("Tag it.", input="r\n")
    assert (done.stderr.count("Run it? [y/N, r to remember]"), done.stderr.count("tag [ok]")) == (1, 2)


def test_an_untrusted_question_is_no_source(site, ask):
    site.fake.add(use("r", "refund", order="A-101", amount=5))
    done = ask("--untrusted", "--journal", site.journal, "--json", "Refund A-101.")
    run = json.loads(done.stdout)
    assert (done.returncode, run["untrusted"], "order: only an untrusted prompt" in done.stderr) == (3, True, True)
    assert "with an untrusted prompt" in site.runs("show", run["id"])


def test_untrusted_text_is_never_read_from_the_input_that_approves(site, ask):
    done = ask("--untrusted", input="Refund A-101.\ny\n")
    assert (done.returncode, "given as an argument" in done.stderr, site.fake.requests) == (2, True, [])


@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize("says", ["made", "not made"])
def test_the_record_says_that_reconcile_settled_a_write(site, says, is_later):
    agent = site.library(wiring(bank := {"says": None if is_later else says}))
    site.fake.add(use("w", "wire", amount=5))
    run_id = agent.run("Wire it.", conversation="c").id
    bank["says"] = says
    agent.run("And?", conversation="c")
    shown = site.runs("show", run_id)
    assert ("settled by reconcile" in shown, "settled later" in shown, "Find out" in shown) == (True, is_later, False)
    [check] = [check for check in agent.get(run_id).verify().checks if check.name == "writes"]
    assert (check.status, "unknown" in check.message) == ("ok", False)
    assert f"settled by reconcile as {says}: wire (w)" in check.message


def test_a_watched_write_says_that_reconcile_settled_it(site, ask, tmp_path):
    (tmp_path / "bank.py").write_text(
        (ROOT / "tests" / "helpdesk.py").read_text("utf-8") + 'TOOLS = [wiring({"says": "made"})]\n'
    )
    site.fake.add(use("w", "wire", amount=5))
    assert "wire [ok, settled by reconcile]" in ask("--tools", "bank.py", "Wire it.").stderr
