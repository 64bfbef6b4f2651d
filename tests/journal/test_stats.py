"""`toolbound runs stats`, and the tallies behind it."""

import re
from collections import Counter

import pytest
from samples import command, restore
from support import MODEL, sql, store_of, use
from typer.testing import CliRunner
from windowed import is_summary_request

from toolbound import Caller, Limits, PermissionDenied, ToolError, TransientError, tool
from toolbound._journal import stats
from toolbound._journal.stats import Tally
from toolbound._runtime import Scope, blocking
from toolbound.cli import app
from toolbound.testing import HttpError, Reply, call

HAIKU = "claude-haiku-4-5"
ANN, OTHER_ANN, BOB = Caller("ann", tenant="a"), Caller("ann", tenant="店"), Caller("bob")
# $0.0054 with Sonnet 4.6, and a third of that with Haiku 4.5.
USAGE = {"input_tokens": 1000, "cache_read_input_tokens": 3000, "output_tokens": 100}
DAY = 86_400


def paid(*content, **fields):
    return Reply(*content, **{"usage": USAGE} | fields)


@tool(effect="read")
def lookup(sku: str) -> str:
    """Look."""
    if sku == "bad":
        raise ToolError("No such item.")
    return "7"


@tool
def order() -> str:
    """Order."""
    raise TransientError("No answer came.")


@tool(approval=True)
def pay() -> str:
    """Pay."""
    return "paid"


@pytest.fixture
def agent(one, journal):
    return one.agent([lookup, order, pay], journal=journal)


@pytest.fixture
def busy(one, agent):
    def run(run_id, caller, *replies):
        one.fake.add(*replies)
        agent.run("Go.", run_id=run_id, caller=caller)

    run(
        "reads",
        ANN,
        paid(call("lookup", sku="A"), call("lookup", sku="bad"), call("secret_1")),
        paid("7.", model=HAIKU),
    )
    run("unknown", ANN, paid(use("o", "order")), paid("Unsure."))
    run("waits", OTHER_ANN, paid(use("p", "pay")))
    run("unpriced", BOB, paid("Hello.", model="odd\0\x1b[2J"))
    run("fails", None, HttpError(401))
    return agent


def figures(journal, by, *names, flags=()):
    return {row[by]: tuple(row[name] for name in names) for row in command(journal, "stats", "--by", by, *flags)}


def table(journal, *words):
    printed = CliRunner().invoke(app, ["runs", "stats", *words, "--journal", journal], catch_exceptions=False).stdout
    return [re.split(r"  +", line) for line in printed.splitlines()]


@pytest.mark.parametrize("by", ["day", "caller", "model", "tool"])
@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.one_in(3)
def test_runs_that_are_counted_a_few_at_a_time_give_the_same_figures(busy, journal, monkeypatch, by, window):
    at_once = command(journal, "stats", "--by", by)
    monkeypatch.setattr(stats, "_WINDOW", window)
    assert at_once and command(journal, "stats", "--by", by) == at_once


def test_a_day_has_every_figure(busy, journal):
    sql(busy, "UPDATE runs SET created = ?", 20_000 * DAY + 1)
    (day,) = command(journal, "stats")
    times = sorted(command(journal, "show", run_id)["seconds"] for run_id in ("reads", "unknown", "unpriced", "fails"))
    assert day == {
        "day": "2024-10-04",
        "runs": 5,
        "endings": {"answered": 3, "api_error": 1, "waiting": 1},
        "rounds": 6,
        "tokens": 24_600,
        "usage": {"cache_creation_input_tokens": 0} | {name: 6 * count for name, count in USAGE.items()},
        "cache_hit_rate": 0.75,
        "cost": None,
        "known_cost": "0.0234",
        "unpriced_runs": 1,
        "calls": 5,
        "failed_calls": 3,
        "failure_rate": 0.6,
        "p50_seconds": pytest.approx(times[1], abs=2e-6),
        "p95_seconds": pytest.approx(times[3], abs=2e-6),
        "unsettled": 1,
        "sent_back": 0,
    }


def test_days_end_at_midnight_and_since_selects(busy, journal):
    for run_id, created in ("reads", 20_001 * DAY - 0.1), ("unknown", 20_001 * DAY), ("waits", 20_000 * DAY):
        sql(busy, "UPDATE runs SET created = ? WHERE id = ?", created, run_id)
    assert list(figures(journal, "day", "runs").items())[:2] == [("2024-10-04", (2,)), ("2024-10-05", (1,))]
    assert figures(journal, "tenant", "runs", flags=["--since", "1h"]) == {None: (2,)}


def test_by_caller_and_by_tenant(busy, journal):
    callers = [
        (row["tenant"], row["caller"], row["runs"], row["cost"]) for row in command(journal, "stats", "--by", "caller")
    ]
    assert callers == [
        (None, None, 1, "0"),
        (None, "bob", 1, None),
        ("a", "ann", 2, "0.018"),
        ("店", "ann", 1, "0.0054"),
    ]
    assert figures(journal, "tenant", "runs", "unsettled") == {None: (2, 0), "a": (2, 1), "店": (1, 0)}


def test_each_reply_counts_for_its_own_model_and_each_call_for_its_tool(busy, journal):
    models = figures(journal, "model", "runs", "rounds", "cost", "calls")
    assert (models.pop(MODEL), models.pop(HAIKU)) == ((4, 4, "0.0216", 5), (1, 1, "0.0018", 0))
    assert [(name.isprintable(), found) for name, found in models.items()] == [(True, (1, 1, None, 0))]
    assert figures(journal, "tool", "runs", "calls", "failure_rate", "unsettled") == {
        "(no such tool)": (1, 1, 1, 0),
        "lookup": (1, 2, 0.5, 0),
        "order": (1, 1, 1, 1),
        "pay": (1, 1, 0, 0),
    }
    times, ran = figures(journal, "tool", "p50_seconds", "p95_seconds"), busy.get("reads").calls[:2]
    assert times["lookup"] == pytest.approx(sorted(call.seconds for call in ran), abs=2e-6)
    assert times["pay"] == (None, None)


@pytest.mark.parametrize("by", ["day", "caller", "tenant", "model", "tool"])
@pytest.mark.one_in(3)
def test_one_tenants_figures_are_those_of_a_journal_without_the_others(busy, journal, by):
    alone = command(journal, "stats", "--by", by, "--tenant", "a")
    assert alone and command(journal, "stats", "--by", by, "--tenant", "a", "--caller", "ann") == alone
    for nobody in (["--caller", "ann"], ["--tenant", ""], ["--tenant", "a\0' OR 1 = 1"]):
        assert command(journal, "stats", "--by", by, *nobody) == []
    busy.forget(conversation=busy.get("fails").conversation)
    assert busy.forget(caller=OTHER_ANN) == busy.forget(caller=BOB) == 1
    assert command(journal, "stats", "--by", by) == alone


def test_no_tenant_is_not_every_tenant(busy):
    assert [row["caller"] for row in blocking(store_of(busy).stats("caller", Scope(tenant=None)))] == [None, "bob"]


def test_the_figures_follow_what_happens_to_a_run_later(one, busy, journal):
    busy.settle("unknown", "o", happened=True, by="ops")
    busy.approve("waits", "p", by="ops")
    assert figures(journal, "tenant", "endings")["店"] == ({"running": 1},)
    one.fake.add(paid("Paid."))
    busy.resume("waits")
    found = figures(journal, "tenant", "endings", "cost", "failed_calls", "unsettled")
    assert (found["a"], found["店"]) == (({"answered": 2}, "0.018", 2, 0), ({"answered": 1}, "0.0108", 0, 0))


def test_a_run_at_work_is_counted_before_it_has_figures(one, agent, journal):
    seen = []
    one.fake.add(lambda request: seen.append(figures(journal, "tenant", "endings", "tokens", "p50_seconds")) or "Done.")
    agent.run("Go.")
    assert seen == [{None: ({"running": 1}, 0, None)}]


def test_a_run_that_could_not_be_tallied_is_not_taken_for_free(busy, journal):
    sql(busy, "DELETE FROM tallies")
    assert figures(journal, "tenant", "runs", "cost")["a"] == (2, None)


def test_a_summary_counts_for_the_model_that_wrote_it_and_is_no_round(one, journal):
    one.fake.add(*[lambda r: paid("Talk.", model=HAIKU) if is_summary_request(r) else paid("Noted. " * 2000)] * 3)
    agent = one.agent(journal=journal, limits=Limits(context=4000))
    agent.run("And?", after=agent.run("Go."))
    assert figures(journal, "model", "rounds", "cost") == {MODEL: (2, "0.0108"), HAIKU: (0, "0.0018")}


def test_no_entry_is_read_and_pruning_leaves_no_tally(busy, journal):
    before = command(journal, "stats", "--by", "tool")
    sql(busy, "DELETE FROM entries")
    assert command(journal, "stats", "--by", "tool") == before
    sql(busy, "UPDATE runs SET updated = 1")
    command(journal, "prune", "--older-than", "1d")
    assert sql(busy, "SELECT DISTINCT run FROM tallies ORDER BY 1") == sql(
        busy, "SELECT number FROM runs WHERE id IN ('unknown', 'waits') ORDER BY 1"
    )


def test_percentiles_are_over_every_call_of_every_run(busy, journal):
    with store_of(busy).database.transaction(write=True) as execute:
        for n, (number,) in enumerate(execute("SELECT number FROM runs", []).fetchall()):
            stats.keep(execute, number, {("tool", "t"): Tally(seconds=list(range(100 - n, 0, -5)))})
    assert figures(journal, "tool", "p50_seconds", "p95_seconds") == {"t": (50, 95)}


def test_an_upgraded_journal_has_the_figures_of_its_runs(agent, journal):
    old = [each["run"] for each in restore("format-1-varied", journal).values()]
    ((runs, endings, tokens, cost, unpriced),) = figures(
        journal, "tenant", "runs", "endings", "tokens", "cost", "unpriced_runs"
    ).values()
    assert (runs, endings) == (len(old), Counter(run["reason"] or run["status"] for run in old))
    assert (tokens, cost, unpriced) == (sum(sum(run["usage"].values()) for run in old), None, len(old))
    called = Counter(call["name"] for run in old for call in run["calls"])
    assert figures(journal, "tool", "calls") == {name: (count,) for name, count in called.items()}


def test_the_table(busy, journal):
    head, nobody, bob, ann, _ = table(journal, "--by", "caller")
    assert " ".join(head) == "CALLER RUNS TOKENS CACHED COST CALLS FAILED P50 P95 UNSETTLED ENDINGS"
    assert ann[:7] + ann[9:] == ["ann of a", "2", "16,400", "75.0%", "$0.0180", "4", "75.0%", "1", "2 answered"]
    assert (nobody[:5], bob[4], table(journal)[1][4]) == (["-", "1", "0", "-", "$0.00"], "unknown", "$0.0234+?")
    assert table(journal, "--by", "tool")[2][:4] == ["lookup", "1", "2", "50.0%"]
    assert table(journal, "--tenant", "nobody")[1:] == []


def test_a_denial_is_a_failure_if_it_comes_from_the_tool_and_not_from_the_guard(one, journal):
    @tool(effect="read")
    def erp() -> str:
        """Read."""
        raise PermissionDenied("401: the token has expired")

    one.play([call("erp"), call("order")], "Sorry.", tools=[erp, order], journal=journal, read_only=True)
    assert figures(journal, "tool", "calls", "failure_rate") == {"erp": (1, 1), "order": (1, 0)}
