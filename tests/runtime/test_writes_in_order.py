"""No write runs on the strength of an earlier one that did not succeed, or of a prompt sent too early to know."""

import threading

import pytest
from shopping import in_thread, until
from support import outcomes, sql

from toolbound import ToolError, tool
from toolbound.testing import call

OK, SKIPPED, DENIED = ("ok", None), ("not_run", "earlier_failed"), ("denied", "not_approved")
AFTER_DENIAL = ("not_run", "earlier_denied")
CHARGE, WIRE, ORDER, LOOKUP = call("charge", amount=5), call("wire"), call("order"), call("lookup")


@tool
def charge(amount: int) -> str:
    """Charge the card."""
    if amount == 5:
        raise ToolError("Card declined.")
    return "charged"


def asking(name):
    return tool(lambda: "done", name=name, description="Needs approval.", approval=True)


@pytest.mark.parametrize(
    ("first", "outcome"),
    [
        (CHARGE, "failed"),
        (call("charge", amount="much"), "invalid"),
        (call("chrage", amount=1), "invalid"),
        (call("staff_only"), "denied"),
    ],
)
def test_the_writes_after_one_that_is_not_ok_are_not_run_and_the_model_decides_again(both, first, outcome):
    staff_only = tool(lambda: "done", name="staff_only", description="For staff.", scopes={"staff"})
    tools = [charge, staff_only, *both.shop.tools]
    run = both.play([first, ORDER, LOOKUP, call("order", qty=2)], call("order", qty=3), "Done.", tools=tools)
    assert (run.calls[0].outcome, outcomes(run)[1:]) == (outcome, [SKIPPED, OK, SKIPPED, OK])
    assert both.shop.orders == [("A", 3)]


def test_a_read_that_fails_stops_no_write(one):
    assert outcomes(one.play([call("lookup", sku=1), ORDER], "Done."))[1] == OK


@pytest.mark.parametrize(
    ("inside", "outcome"),
    [
        ([CHARGE], SKIPPED),
        ([CHARGE, call("charge", amount=1)], OK),
        ([[CHARGE, ORDER], call("charge", amount=1)], SKIPPED),
    ],
)
def test_a_sub_agents_failed_write_counts_unless_it_was_made_after_all(one, inside, outcome):
    clerk = one.agent([charge, one.shop.order]).as_tool("clerk", "Charges.")
    run = one.play([call("clerk", prompt="Charge."), ORDER], *inside, "Over.", "Done.", tools=[clerk, one.shop.order])
    assert outcomes(run) == [OK, outcome]


@pytest.mark.parametrize("resumes_between", [False, True])
def test_after_a_denial_only_what_a_person_approved_runs(one, journal, resumes_between):
    agent = one.agent([asking("wire"), asking("sign"), one.shop.order], journal=journal)
    one.fake.add([WIRE, ORDER, call("sign"), call("order", qty=2)], "Done.")
    run = agent.run("Go.")
    wire, sign = run.pending
    agent.deny(run.id, wire.id, by="ops")
    if resumes_between:
        assert agent.resume(run.id).pending == [sign]
    agent.approve(run.id, sign.id, by="ops")
    assert (outcomes(agent.resume(run.id)), one.shop.orders) == ([DENIED, AFTER_DENIAL, OK, AFTER_DENIAL], [])


def test_an_approver_function_is_asked_about_a_later_write_too(one):
    tools = [asking("wire"), asking("sign"), one.shop.order]
    run = one.play([WIRE, call("sign"), ORDER], "Done.", tools=tools, approver=lambda ctx, call: call.name == "sign")
    assert outcomes(run) == [DENIED, OK, AFTER_DENIAL]


def test_an_approval_does_not_carry_a_write_past_a_failure(one, journal):
    agent = one.agent([asking("wire"), charge, asking("sign")], journal=journal)
    one.fake.add([WIRE, CHARGE, call("sign")], "Done.")
    run = agent.run("Go.")
    for waiting in run.pending:
        agent.approve(run.id, waiting.id, by="ops")
    assert outcomes(agent.resume(run.id)) == [OK, ("failed", "tool_error"), SKIPPED]


def test_a_prompt_that_was_queued_behind_a_write_does_not_know_of_it(one, journal):
    made, started, go = [], threading.Event(), threading.Event()

    @tool
    def refund() -> str:
        """Refund."""
        made.append(started.set() or go.wait(60))
        return "refunded"

    agent = one.agent([refund], journal=journal)
    one.fake.add(call("refund"), "Refunded.", "Hello.", call("refund"))
    runs = [in_thread(agent.run, "Refund.", conversation="c")]
    assert started.wait(60)
    for prompt in ("Hi.", "Refund."):
        runs.append(in_thread(agent.run, prompt, conversation="c"))
        until(lambda: len(sql(agent, "SELECT 1 FROM queue")) == len(runs) - 1)
    go.set()
    double = runs[-1].result()
    assert (outcomes(double), made) == ([("pending", "repeated_write")], [True])
    agent.cancel(double.id)
    one.fake.add(call("refund"), "Refunded again.")
    assert outcomes(agent.run("Refund once more.", conversation="c")) == [OK]


def test_a_denial_counts_though_a_deploy_has_removed_its_tool(one, journal):
    one.fake.add([WIRE, ORDER], "Done.")
    run = one.agent([asking("wire"), one.shop.order], journal=journal).run("Go.")
    new = one.agent(journal=journal)
    new.deny(run.id, run.pending[0].id, by="ops")
    assert outcomes(new.resume(run.id)) == [DENIED, AFTER_DENIAL]


def test_a_skipped_write_is_told_of_its_own_mistake(one):
    run = one.play([call("order", qty="x"), call("order", qty="y"), call("order", qty=1)], "No.")
    assert outcomes(run) == [("invalid", "invalid_input")] * 2 + [("not_run", "earlier_failed")]
