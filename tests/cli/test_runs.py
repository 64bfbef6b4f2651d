import json
import re
from html.parser import HTMLParser

import pytest
from support import MODEL, THOUGHT, cli, use
from typer.testing import CliRunner

from toolbound import Caller, RunNotFound, ToolError, tool
from toolbound.cli import app
from toolbound.testing import HttpError, Reply, call

TOOLS = '''
from toolbound import tool

@tool(approval=True)
def order(qty: int) -> str:
    """Order."""
    return f"ordered {qty}"
'''
EVIL = '<script>alert(1)</script>\x1b[2J[bold]"><img src=x>'
SECRETS = ["6222020200112233", "110101199001011234", "hunter22", THOUGHT["signature"]]


@pytest.fixture
def runs(journal):
    return lambda *args: CliRunner().invoke(
        app, ["runs", *map(str, args), "--journal", journal], catch_exceptions=False
    )


@pytest.fixture
def eventful(one, journal):
    """A run in which secrets and markup turn up wherever they can."""

    @tool(effect="read", sensitive=["card", "id_number"])
    def customer(query: dict) -> dict:
        """Look a customer up."""
        return {"people": [{"id_number": SECRETS[1], "db_password": SECRETS[2], "name": EVIL}]}

    @tool(approval=True)
    def refund(note: str) -> str:
        """Refund."""
        raise ToolError(f"{EVIL} refused {note}")

    usage = {"input_tokens": 100, "cache_read_input_tokens": 900, "output_tokens": 20}
    one.fake.add(
        HttpError(529),
        Reply(
            THOUGHT, EVIL, use("c", "customer", query={"payment": {"card": SECRETS[0]}}), use("x", EVIL), usage=usage
        ),
        use("r", "refund", note=f"to {SECRETS[0]}"),
        f"{EVIL} Could not refund {SECRETS[1]}.",
    )
    agent = one.agent([customer, refund], journal=journal)
    agent.run(f"{EVIL} Refund card {SECRETS[0]}.", run_id="r", caller=Caller("<b>u</b>"))
    agent.approve("r", "r", by=EVIL)
    return agent.resume("r")


def test_a_run_waits_is_approved_and_resumes_from_the_command_line(one, journal, tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    env = {"ANTHROPIC_API_KEY": "dummy-key", "ANTHROPIC_BASE_URL": one.fake.url, "TOOLBOUND_JOURNAL": journal}
    one.fake.add(call("order", qty=3), "Ordered 3, and 9 are left.")
    waiting = cli("run", "--tools", "tools.py", "--model", MODEL, "--journal", journal, "Order.", env=env, cwd=tmp_path)
    assert (waiting.returncode, '? order {"qty": 3} waits as' in waiting.stderr) == (3, True)
    run_id = re.search(r"runs approve (\w+)", waiting.stderr)[1]
    resume = ["runs", "resume", run_id, "--tools", tmp_path / "tools.py"]
    assert cli(*resume, env=env).returncode == 3
    assert cli("runs", "approve", run_id, "--by", "ops", env=env).stdout.startswith("Approved order")
    again = cli("runs", "deny", run_id, "toolu_0002", env=env)
    assert (again.returncode, again.stderr.startswith("error: Call toolu_0002 was approved already, by ops.")) == (
        2,
        True,
    )
    for _ in range(2):
        done = cli(*resume, "--verify", env=env)
        assert (done.returncode, done.stdout, len(one.requests)) == (0, "Ordered 3, and 9 are left.\n", 2)
        assert "failed figures: no tool result or prompt holds 9" in done.stderr


def test_show_explains_the_run(runs, eventful):
    shown = runs("show", "r").stdout
    rows = [line.split(None, 1)[1] for line in shown.splitlines() if re.match(r" +\d+\.\d\d  ", line)]
    assert [" ".join(row.split()[:3]) for row in rows if row.startswith(("round", "run"))] == [
        "round 1 tool_use",
        "round 2 tool_use",
        "run waiting A",
        "run resumed with",
        "round 3 end_turn",
        "run answered The",
    ]
    for expected in (
        "1,000 in (90% from cache), 20 out · 2 attempts · claude-sonnet-4-6 · $0.0009",
        "held",
        "approved",
        "tool_error",
        "unknown_tool",
    ):
        assert expected in shown
    (decision,) = [
        step for step in json.loads(runs("show", "r", "--json").stdout)["steps"] if step["kind"] == "decision"
    ]
    assert (decision["by"], decision["at"].endswith("+00:00")) == (EVIL, True)


@pytest.mark.parametrize("form", ["text", "json", "html"])
def test_everything_shown_is_masked_unless_revealed(runs, eventful, tmp_path, form):
    def output(*more):
        flags = {"text": [], "json": ["--json"], "html": ["--html", tmp_path / "run.html"]}[form]
        printed = runs("show", "r", *flags, *more).stdout
        return (tmp_path / "run.html").read_text("utf-8") if form == "html" else printed

    assert [secret in output() for secret in SECRETS] == [False] * 4
    assert [secret in output("--reveal") for secret in SECRETS] == [True, True, True, False]
    assert "\x1b" not in output()


def test_the_page_is_self_contained_and_text_stays_text(runs, eventful, tmp_path):
    runs("show", "r", "--html", tmp_path / "run.html")
    tags, words, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = words.append
    parser.feed((tmp_path / "run.html").read_text("utf-8"))
    assert not any(
        tag in ("script", "img", "b", "link") or attributes.keys() & {"src", "href"} for tag, attributes in tags
    )
    assert "<script>alert(1)</script>" in "".join(words)
    bars = [re.findall(r"[\d.]+", attributes["style"]) for tag, attributes in tags if tag == "i"]
    assert all(float(left) + float(width) < 100.1 for left, width in bars)
    assert sum(float(width) > 0 for _, width in bars) >= 5


def test_list_cancel_and_prune(runs, one, journal):
    buy = tool(lambda: "bought", name="buy", description="Buy.", approval=True)
    agent = one.agent([buy], journal=journal)
    one.fake.add("Done.", call("buy"), call("buy"))
    for run_id in "abc":
        agent.run("Go.", run_id=run_id)
    assert json.loads(runs("cancel", "b", "--json").stdout)["reason"] == "cancelled"
    listed = json.loads(runs("list", "--json").stdout)
    assert [(run["id"], run["status"], run["rounds"]) for run in listed] == [
        ("c", "waiting", 1),
        ("b", "stopped", 1),
        ("a", "answered", 1),
    ]
    assert [line[0] for line in runs("list", "--status", "stopped").stdout.splitlines()] == ["R", "b"]
    assert len(runs("list", "--limit", 2).stdout.splitlines()) == 3

    assert runs("prune", "--older-than", "1d").stdout == "Deleted 0 runs.\n"
    assert runs("prune", "--older-than", "0s", "--dry-run").stdout == "Would delete 2 runs.\n"
    pruned = json.loads(runs("prune", "--older-than", "0s", "--json").stdout)
    assert pruned == {"runs": 2, "deleted": True, "kept_conversations": 0}
    assert agent.get("c").status == "waiting"
    with pytest.raises(RunNotFound):
        agent.get("a")


def test_a_missing_journal_is_not_created(tmp_path):
    done = cli("runs", "list", cwd=tmp_path)
    assert (done.returncode, "There is no journal" in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize(
    "spell", [str, lambda row: f"Found: {json.dumps(row)}", lambda row: f"{json.dumps(row)}\n" * 2]
)
def test_a_sensitive_field_is_masked_in_any_text_and_in_later_runs(runs, one, journal, spell):
    find = tool(
        lambda: spell({"id_card": SECRETS[1]}), name="find", description="Find.", effect="read", sensitive="id_card"
    )
    first = one.play(call("find"), f"It is {SECRETS[1]}.", tools=[find], journal=journal)
    one.fake.add(f"Still {SECRETS[1]}.")
    second = one.agent([], journal=journal).run("Again?", after=first.id)
    shown = runs("show", first.id).stdout + runs("show", second.id).stdout + str(first.verify())
    assert (SECRETS[1] in shown, "Still ***." in shown) == (False, True)


def test_resume_will_not_go_without_the_deps_that_a_run_had(one, journal, tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS + "\ndef deps(caller): return 1\n")
    one.fake.add(HttpError(400), "Done.")
    one.agent(journal=journal).run("Go.", run_id="r", deps=1)
    env = {"ANTHROPIC_API_KEY": "dummy-key", "ANTHROPIC_BASE_URL": one.fake.url, "TOOLBOUND_JOURNAL": journal}
    resume = ["runs", "resume", "r", "--tools", "tools.py"]
    assert "Give --deps" in cli(*resume, env=env, cwd=tmp_path).stderr
    assert cli(*resume, "--deps", "tools.py:deps", env=env, cwd=tmp_path).stdout == "Done.\n"


def test_a_conversation_is_held_listed_shown_and_forgotten(one, journal, runs, tmp_path):
    env = {"ANTHROPIC_BASE_URL": one.fake.url, "ANTHROPIC_API_KEY": "dummy-key"}
    words = ["run", "--model", MODEL, "--journal", journal, "--conversation", "聊天"]
    one.fake.add("One.", "Two.", "Three.", "Other.")
    assert (
        cli(*words, "first", env=env).stdout + cli(*words, input="second\nthird\n", env=env).stdout
        == "One.\nTwo.\nThree.\n"
    )
    assert len(one.requests[-1]["messages"]) == 5
    one.agent(journal=journal).run("other", caller=Caller("ann"), run_id="other")

    def listed(*flags):
        return [(run["caller"], run["conversation"][:4]) for run in json.loads(runs("list", "--json", *flags).stdout)]

    assert (listed("--caller", "ann"), listed("--conversation", "聊天")) == ([("ann", "conv")], [("cli", "聊天")] * 3)
    assert re.findall(r"prompt +(\w+)", runs("show", "--conversation", "聊天").stdout) == ["first", "second", "third"]
    shown = json.loads(runs("show", "--conversation", "聊天", "--json", "--html", tmp_path / "c.html").stdout)
    assert ([run["text"] for run in shown["runs"]], (tmp_path / "c.html").read_text().count("<h1>")) == (
        ["One.", "Two.", "Three."],
        3,
    )
    assert (runs("forget", "--conversation", "聊天").stdout, len(listed())) == ("Erased 3 runs.\n", 1)
    assert (json.loads(runs("forget", "--caller", "ann", "--json").stdout), listed()) == ({"runs": 1}, [])


def test_a_conversations_timeline_masks_what_only_a_later_run_shows_to_be_sensitive(one, journal, runs):
    agent = one.agent([tool(lambda card: "paid", name="pay", description="Pay.", sensitive="card")], journal=journal)
    one.fake.add("Noted.", call("pay", card=SECRETS[0]), "Paid.")
    for prompt in (f"My card is {SECRETS[0]}.", "Pay."):
        agent.run(prompt, conversation="c")
    assert [SECRETS[0] in runs("show", "--conversation", "c", *flags).stdout for flags in ([], ["--reveal"])] == [
        False,
        True,
    ]
