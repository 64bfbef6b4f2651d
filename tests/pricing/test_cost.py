"""A run's cost: how it adds up, is kept, is limited and is shown."""

import logging
import subprocess
import sys
from decimal import Decimal

import pytest
from samples import command, restore
from support import MODEL, outcomes, use
from windowed import is_summary_request

from toolbound import Agent, DefinitionError, Limits, NoAnswer, tool
from toolbound.testing import HttpError, Reply, call

# At $3 and $15 for a million, this is $0.045.
USAGE = {"input_tokens": 10_000, "output_tokens": 1000}
OWN = {"input": 1, "output": 2}


def paid(*content, **fields):
    return Reply(*content, **{"usage": USAGE} | fields)


@tool(approval=True)
def pay() -> str:
    """Pay."""
    return "paid"


def test_a_run_costs_its_replies_and_a_failed_request_nothing(every):
    run = every.play(HttpError(529), paid(call("lookup")), paid("Done."))
    assert repr(run.cost) == "Decimal('0.09')"


def test_one_reply_without_a_price_makes_the_run_and_its_conversation_unknown(one, journal):
    agent = one.agent(journal=journal)
    one.fake.add(paid("One."), paid("Two."), paid(call("lookup"), model="mystery"), paid("Three."))
    costs = [(one.ask(agent, conversation="c").cost, agent.conversation("c").cost) for _ in range(3)]
    assert costs == [(Decimal("0.045"), Decimal("0.045")), (Decimal("0.045"), Decimal("0.09")), (None, None)]


def test_a_later_price_changes_no_reply_that_is_recorded(one, journal):
    one.fake.add(paid(use("p", "pay")), paid("Done."))
    waiting = one.ask(one.agent([pay], journal=journal))
    later = one.agent([pay], journal=journal, prices={MODEL: OWN})
    assert later.approve(waiting.id, "p", by="ops").cost == Decimal("0.045")
    assert later.resume(waiting.id).cost == one.agent(journal=journal).get(waiting.id).cost == Decimal("0.057")


def test_a_run_from_before_costs_were_stored_has_none(one, journal):
    restore("format-1-varied", journal)
    assert {run.cost for run in one.agent(journal=journal).runs() if run.rounds} == {None}


@pytest.mark.parametrize(("summarizer", "expected"), [(MODEL, Decimal("0.12")), ("mystery", None)])
def test_a_summary_is_paid_for(one, journal, summarizer, expected):
    def model(request):
        if is_summary_request(request):
            return Reply("They talked.", model=summarizer, usage={"input_tokens": 20_000, "output_tokens": 1000})
        return paid("Noted. " * 2000)

    one.fake.add(*[model] * 3)
    agent = one.agent(journal=journal, limits=Limits(context=8000))
    run = one.ask(agent, after=one.ask(agent))
    assert (len(one.requests), run.rounds, run.cost, agent.get(run.id).cost) == (3, 1, expected, expected)
    (step,) = (step for step in command(journal, "show", run.id)["steps"] if step["kind"] == "compacted")
    assert step["cost"] == (expected and "0.075")


@pytest.mark.parametrize(("limit", "rounds"), [(0.045, 1), (0.09, 2), (Decimal("0.0901"), 3)])
def test_at_the_limit_the_run_stops_and_its_last_calls_are_not_run(both, limit, rounds):
    run = both.play(*(paid(call("order", qty=n)) for n in range(5)), limits=Limits(cost=limit))
    assert (run.reason, run.error, run.rounds, len(both.shop.orders)) == ("budget", None, rounds, rounds - 1)
    assert outcomes(run)[-1] == ("not_run", "budget")


def test_an_answer_that_passes_the_limit_is_kept(one):
    assert one.play(paid("Done."), limits=Limits(cost=0.01)).text == "Done."


@pytest.mark.parametrize("odd", [{"model": "mystery"}, {"usage": {}}, {"usage": USAGE | {"input_tokens": -(10**6)}}])
def test_under_a_limit_a_reply_of_unknown_cost_stops_the_run(one, odd):
    run = one.play(paid(call("order"), **odd), "Done.", limits=Limits(cost=100))
    assert (run.reason, run.error.type, run.cost, one.shop.orders) == ("budget", "unknown_cost", None, [])
    with pytest.raises(NoAnswer, match="prices="):
        _ = run.text


def test_the_limit_is_stored_and_counts_what_was_spent_before_a_wait(one, journal):
    one.fake.add(paid(use("p", "pay")), paid(call("lookup")), "Done.")
    waiting = one.ask(one.agent([pay], journal=journal), limits=Limits(cost=0.09))
    unpriced, agent = one.agent([pay], model="mystery", journal=journal), one.agent([pay], journal=journal)
    agent.approve(waiting.id, "p", by="ops")
    with pytest.raises(DefinitionError, match="price of 'mystery'"):
        unpriced.resume(waiting.id)
    assert agent.resume(waiting.id).reason == "budget"


def test_a_limit_without_a_price_is_refused_before_any_request(one):
    with pytest.raises(DefinitionError, match="price of 'claude-opus-9' is not known"):
        Agent("claude-opus-9", limits=Limits(cost=1), prices={"another": OWN})
    with pytest.raises(DefinitionError, match="price of 'local' is not known"):
        one.agent(model="local").run("Go.", limits=Limits(cost=1))
    assert one.requests == []
    assert one.play(paid("Done."), model="local", limits=Limits(cost=1), prices={"local": OWN}).cost == Decimal("0.012")


@pytest.mark.parametrize("limit", [0, -1, True, "1", float("nan"), float("inf"), Decimal("sNaN")])
def test_a_limit_must_be_an_amount(limit):
    with pytest.raises(DefinitionError, match=r"Limits\.cost must be a number of US dollars above 0"):
        Limits(cost=limit)


@pytest.mark.parametrize(
    ("prices", "words"),
    [
        ([OWN], "prices must be a dict"),
        (OWN, "The keys of prices are models"),
        ({3: OWN}, "names of models"),
        ({"m": {"input": 3}}, "needs 'output'"),
        ({"m": OWN | {"cached": 1}}, "cannot hold 'cached'"),
        ({"m": OWN | {"input": -1}}, r"\['input'\] must be a number"),
        ({"m": OWN | {"cache_read": "1"}}, r"\['cache_read'\] must be a number"),
        ({"m": OWN | {"output": float("nan")}}, "must be a number"),
        ({"m": OWN | {"output": 1e30}}, "at most 100,000"),
    ],
)
def test_wrong_prices_are_refused(prices, words):
    with pytest.raises(DefinitionError, match=words):
        Agent(MODEL, prices=prices)


def test_the_log_and_the_timeline_show_it(one, journal, caplog):
    with caplog.at_level(logging.INFO, "toolbound"):
        run = one.play(paid(call("lookup")), paid("Done."), journal=journal)
    logged = [(record.event, record.cost) for record in caplog.records if hasattr(record, "cost")]
    assert logged == [("round", 0.045), ("round", 0.045), ("run", 0.09)]
    shown = command(journal, "show", run.id)
    assert (shown["cost"], [step["cost"] for step in shown["steps"] if "cost" in step]) == ("0.09", ["0.045"] * 2)


LOADING = """
import sys, threading, anthropic
from toolbound import Agent
from toolbound.testing import FakeClaude

loaders = []
sys.addaudithook(lambda event, args: event == "import" and args[0].startswith("genai_prices") and loaders.append(
    threading.current_thread().name))
with FakeClaude(then="Done.") as fake:
    client = anthropic.Anthropic(base_url=fake.url, api_key="dummy-key")
    listed = Agent("claude-opus-5-5", client=client)
    Agent("local", client=client).run("Go.")
    Agent("claude-opus-5-5", client=client, prices={"claude-opus-5-5": {"input": 1, "output": 1}}).run("Go.")
    print(loaders)
    listed.run("Go.")
    print(set(loaders))
"""


@pytest.mark.slow
def test_the_list_prices_are_loaded_when_first_needed_and_off_the_event_loop():
    assert subprocess.check_output([sys.executable, "-c", LOADING], text=True).split() == ["[]", "{'toolbound-worker'}"]
