"""A call waits for all its reasons, and an approval covers those and no later one."""

import pytest
from desk import TICKET, Desk, go_on, refund, turn, waits_for
from support import outcomes

from toolbound import Cap, PermissionDenied


def test_a_call_has_every_reason_and_one_approval_covers_them(both, journal):
    desk = Desk()
    agent = both.agent(desk.tools(caps=[Cap(1)], approval=lambda ctx, args: len(args["order"]) > 5), journal=journal)
    run = turn(both, agent, refund(fails="perhaps"), TICKET, refund(fails="perhaps"))
    assert waits_for(run) == [("earlier_unknown", "repeated_write", "over_cap", "untrusted_content")]
    run = turn(both, agent, TICKET, refund("A-1000"))
    assert (run.pending[0].reason, *waits_for(run)) == (
        "over_cap",
        ("over_cap", "untrusted_content", "approval_required"),
    )
    run = go_on(both, agent, run)
    assert (run.status, run.calls[-1].reasons, desk.refunds) == ("answered", (), [("A-1000", 5)])


@pytest.mark.parametrize("later", ["untrusted_content", "over_cap"])
def test_a_later_reason_needs_another_approval(one, journal, later):
    desk = Desk()
    agent = one.agent(desk.tools(caps=[Cap(1)], approval=lambda ctx, args: args["amount"] > 100), journal=journal)
    run = turn(one, agent, refund(amount=500), conversation="c")
    turn(one, agent, TICKET if later == "untrusted_content" else refund("A-2"), conversation="c")
    run = go_on(one, agent, run)
    assert (waits_for(run), ("A-101", 500) in desk.refunds) == ([(later, "approval_required")], False)
    assert (go_on(one, agent, run).status, desk.refunds[-1]) == ("answered", ("A-101", 500))


def test_with_nobody_to_ask_the_model_is_told_every_reason(one):
    run = turn(one, one.agent(Desk().tools(caps=[Cap(0)])), TICKET, refund())
    assert outcomes(run)[-1] == ("denied", "over_cap")
    assert "go over a cap of its tool and the conversation holds untrusted content" in run.calls[-1].result


def test_authorize_can_say_why_it_refuses(both):
    def authorize(ctx, args):
        raise PermissionDenied("Only a manager may refund this. password=hunter2hunter2")

    desk = Desk()
    run = turn(both, both.agent(desk.tools(authorize=authorize)), refund())
    assert (outcomes(run), desk.refunds) == ([("denied", "not_authorized")], [])
    assert ("Only a manager" in both.told(), "hunter2" in both.told()) == (True, False)
