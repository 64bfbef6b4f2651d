"""A cut result is kept whole, and the model can read it."""

import json
import pickle
import re

import pytest
from desk import TICKET, Desk, refund, turn
from support import cli, outcomes, sql, store_of, use
from windowed import said, serve, talk

from toolbound import Caller, Limits, RunNotFound, tool
from toolbound._runtime import blocking
from toolbound.testing import call

ROWS = [{"order": f"SO-{n:05}", "金额": 0.1, "card": f"62220202{n:08}"} for n in range(5000)]
REPORT = use("r", "report")
TOTAL = call("read_result", call_id="r", sql='SELECT sum("金额") AS total FROM rows')
OK, REFUSED = ("ok", None), ("invalid", "invalid_input")


def reporting(rows=ROWS, **options):
    return tool(lambda: rows, name="report", description="Every sale.", **{"effect": "read"} | options)


def names(request):
    return [each["name"] for each in request["tools"]]


@pytest.fixture(params=["memory", "journal"])
def kept(request, journal):
    return {"journal": journal} if request.param == "journal" else {}


@pytest.mark.one_in(3)
def test_the_model_gets_a_sample_and_then_the_total(both, kept):
    run = both.play(REPORT, TOTAL, "The total is 500.", tools=[reporting()], **kept)
    assert ([each.cut for each in run.calls], len(run.calls[0].result) < 4500) == ([True, False], True)
    assert ("500" in run.calls[1].result, json.loads(run.full_result("r"))) == (True, ROWS)
    assert run.full_result(run.calls[1].id) == run.calls[1].result
    assert [names(each) for each in both.requests] == [["report"], *[["report", "read_result"]] * 2]
    assert {check.status for check in run.verify().checks} == {"ok"}


def test_an_agent_whose_results_fit_has_no_reader(one):
    run = one.play(REPORT, TOTAL, "Over.", tools=[reporting(ROWS[:3])])
    assert (names(one.requests[-1]), outcomes(run)[1], run.calls[0].cut) == (
        ["report"],
        ("invalid", "unknown_tool"),
        False,
    )


def test_verify_notes_a_cut_result_that_was_not_read(one):
    (check,) = [
        each
        for each in one.play(REPORT, "It is not there.", tools=[reporting()]).verify().checks
        if each.status != "ok"
    ]
    assert (check.name, check.status, "report (r)" in check.message) == ("grounding", "note", True)


def test_it_is_read_in_a_later_turn_by_another_agent_even_after_a_compaction(one, kept):
    def agent():
        return one.agent([reporting()], limits=Limits(context=4000), **kept)

    run, model = turn(one, agent(), REPORT), serve(one, 10**9)
    run = talk(one, agent(), 12, length=3000, run=run)
    assert model.summaries and "500" in turn(one, agent(), TOTAL, after=run).calls[0].result


def test_a_bad_query_is_the_models_to_mend_and_stops_no_run(one):
    bad = call("read_result", call_id="r", sql="SELECT price FROM rows")
    run = one.play(REPORT, bad, TOTAL, "Over.", tools=[reporting()], on_tool_error="stop")
    assert (outcomes(run), "金额" in run.calls[1].result) == ([OK, REFUSED, OK], True)


def test_it_belongs_to_its_conversation(one, kept):
    agent = one.agent([reporting()], **kept)
    turn(one, agent, REPORT, caller=Caller("ann"))
    assert outcomes(turn(one, agent, call("report"), TOTAL, caller=Caller("ann"))) == [OK, REFUSED]


def test_a_sub_agent_reads_its_own_and_not_its_parents(one, kept):
    clerk = one.agent([reporting()]).as_tool("clerk", "Reads.")
    inside = use("own", "report"), TOTAL, TOTAL | {"input": TOTAL["input"] | {"call_id": "own"}}, "Over."
    run = turn(one, one.agent([reporting(), clerk], **kept), REPORT, call("clerk", prompt="Go."), *inside)
    (child,) = run.children.values()
    assert (outcomes(child), run.full_result("own")) == ([OK, REFUSED, OK], child.full_result("own"))


def test_it_is_stored_once_is_not_loaded_with_its_run_and_is_erased_with_it(one, journal):
    agent = one.agent([reporting()], journal=journal)
    first, second = (turn(one, agent, REPORT, TOTAL) for _ in range(2))
    assert "SO-02500" not in str(sql(agent, "SELECT body FROM entries"))
    assert all(len(pickle.dumps(run)) < 50_000 for run in (first, agent.get(first.id)))
    assert json.loads(agent.get(first.id).full_result("r")) == ROWS
    agent.forget(conversation=first.conversation)
    assert len(sql(agent, "SELECT run FROM wholes")) == 1
    blocking(store_of(agent).prune(before=2**40))
    assert sql(agent, "SELECT run FROM wholes") == []
    with pytest.raises(RunNotFound):
        second.full_result("r")


def test_a_sensitive_value_stays_masked_under_any_name(one, journal):
    renamed = call("read_result", call_id="r", sql="SELECT card AS c FROM rows WHERE \"order\" = 'SO-02500'")
    paged = call("read_result", call_id="r", offset=100_000)
    agent = one.agent([reporting(sensitive=["card"])], journal=journal)
    run = one.play(
        REPORT, renamed, paged, f"It is {ROWS[2500]['card']}.", tools=[reporting(sensitive=["card"])], journal=journal
    )
    assert ROWS[2500]["card"] in run.calls[1].result
    shown = cli("runs", "show", run.id, "--json", "--journal", journal).stdout
    assert ('"cut": true' in shown, "SO-00000" in shown, "62220202" in shown) == (True, True, False)
    agent.close()


@pytest.mark.parametrize("form", ["records", "csv", "lists"])
@pytest.mark.one_in(3)
def test_sensitive_values_are_masked_in_any_shape_and_spelling(one, journal, form):
    rows = [[f"p{n}", f"139{n:08}", 50_000.0 + n] for n in range(5000)]
    names = ["name", "phone", "salary"]
    whole = {
        "records": [dict(zip(names, row, strict=True)) for row in rows],
        "csv": "\n".join(",".join(map(str, row)) for row in [names, *rows]),
        "lists": {"columns": names, "data": rows},
    }[form]
    query = "SELECT name, salary AS s FROM rows WHERE phone LIKE '13900002500'"
    steps = REPORT, call("read_result", call_id="r", sql=query), "It is 52500."
    run = one.play(*steps, tools=[reporting(whole, sensitive=["phone", "salary"])], journal=journal)
    shown = cli("runs", "show", run.id, "--json", "--journal", journal).stdout
    assert ("52500" in run.calls[1].result, "p2500" in shown) == (True, True)
    assert not re.search(r"(?<![\w.])(1390000|52500|50000)", shown)


def test_a_page_that_ends_within_a_sensitive_value_shows_none_of_it(one, journal):
    rows = [{"address": f"{n} Secret Road, " + "Far Away, " * 15} for n in range(100, 1000)]
    pages = [call("read_result", call_id="r", offset=offset) for offset in (0, 11_490)]
    run = one.play(REPORT, pages, "Over.", tools=[reporting(rows, sensitive=["address"])], journal=journal)
    shown = cli("runs", "show", run.id, "--json", "--journal", journal).stdout
    assert ("Secret" in run.calls[1].result, "Secret" in shown, "Away" in shown) == (True, False, False)


def test_it_is_screened_once_before_it_is_stored(one, journal):
    seen = []

    def screen(ctx, text):
        seen.append(text)
        return text.replace("SO-025", "XX-025")

    find = call("read_result", call_id="r", find="-02500")
    run = one.play(REPORT, find, "Over.", tools=[reporting()], journal=journal, screen=screen)
    assert ("XX-02500" in run.calls[1].result, "SO-025" in run.full_result("r"), len(seen)) == (True, False, 2)


@pytest.mark.parametrize(
    ("untrusted", "order", "outcome"),
    [(False, "SO-02500", "ok"), (True, "SO-02500", "denied"), (False, "A-666", "denied")],
)
@pytest.mark.one_in(5)
def test_a_value_in_the_whole_is_as_trusted_as_its_tool_and_a_query_makes_up_none(one, kept, untrusted, order, outcome):
    query = 'SELECT "order", char(65, 45, 54, 54, 54) AS made_up FROM rows LIMIT 1 OFFSET 2500'
    agent = one.agent(
        [*Desk().tools(trust=["order"]), reporting(untrusted=untrusted)], approver=lambda *_: False, **kept
    )
    run = turn(one, agent, TICKET, REPORT, call("read_result", call_id="r", sql=query), refund(order))
    assert (order in run.calls[2].result, run.calls[3].outcome) == (True, outcome)


@pytest.mark.parametrize("chats_on", [False, True])
def test_an_external_result_is_kept_too(one, journal, chats_on):
    agent = one.agent([reporting(external=True)], journal=journal)
    run = turn(one, agent, REPORT, conversation="c")
    if chats_on:
        turn(one, agent, conversation="c")
    assert agent.respond(run.id, "r", ROWS, by="batch").calls[0].cut
    assert "500" in turn(one, agent, TOTAL, conversation="c").calls[0].result


def test_an_agent_may_have_a_read_result_of_its_own(one):
    own = tool(lambda: "mine", name="read_result", description="Read a lab result.", effect="read")
    run = one.play(REPORT, call("read_result"), TOTAL | {"name": "read_cut_result"}, "Over.", tools=[reporting(), own])
    assert ("read_cut_result" in run.calls[0].result, run.calls[1].result, outcomes(run)) == (True, "mine", [OK] * 3)


def test_a_history_cannot_bring_the_whole_and_the_model_is_told_what_to_do(one):
    agent = one.agent([reporting()])
    run = turn(one, agent, TOTAL, history=[*turn(one, agent, REPORT).messages])
    assert (outcomes(run), "call the tool again" in said(run.calls[0].result)) == ([REFUSED], True)
