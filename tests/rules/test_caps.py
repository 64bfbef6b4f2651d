"""Caps hold across conversations and processes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal

import pytest
from desk import OK, Desk, go_on, race_for_cap, refund, turn, waits_for
from serving import until
from support import outcomes, sql, store_of

from toolbound import Caller, Cap, DefinitionError, tool
from toolbound.testing import call

ANN, BOB, OTHER = Caller("ann", tenant="a"), Caller("bob", tenant="a"), Caller("ann", tenant="b")
DAILY, ONCE = Cap(1000, of="amount", window="day"), Cap(1, per="order")


@pytest.fixture(params=["memory", "journal"])
def capped(request, one, journal):
    """Makes a function that asks for a refund in a new conversation, and returns whether it was started."""

    def make(*caps, **options):
        stored = {"journal": journal} if request.param == "journal" else {}
        agent = one.agent(Desk().tools(caps=caps, **options), **stored)

        def starts(*args, caller=ANN, **more):
            (asked,) = turn(one, agent, refund(*args, **more), caller=caller).calls
            assert asked.attempts or asked.reason == "over_cap"
            return bool(asked.attempts)

        return starts

    return make


def test_a_sum_holds_across_conversations_for_each_caller(capped):
    starts = capped(DAILY, approval=False)
    assert [starts("A-1", amount) for amount in (600, 600, 400, 0.01)] == [True, False, True, False]
    assert [starts("A-1", 1000, caller=each) for each in (BOB, OTHER, None, None)] == [True, True, True, False]


def test_a_count_for_each_value_holds_across_a_tenant(capped):
    starts = capped(ONCE)
    assert [starts(order) for order in ("A-1", "A-2", "A-1", " a-1", "Ａ-１")] == [True, True, False, False, False]
    assert (starts("A-1", caller=BOB), starts("A-1", caller=OTHER)) == (False, True)


def test_amounts_are_exact_and_a_negative_one_frees_nothing(capped):
    starts = capped(Cap(0.3, of="amount"))
    assert [starts("A-1", amount) for amount in (0.1, 0.2, -5, 1e-9)] == [True, True, True, False]


def test_a_failed_write_gives_its_share_back_and_an_unknown_one_keeps_it(capped):
    starts = capped(ONCE, DAILY)
    assert [starts("A-1", 900, fails=how) for how in ("surely", "surely", "perhaps", "")] == [True, True, True, False]
    assert (starts("A-2", 101), starts("A-2", 100)) == (False, True)


def test_functions_give_the_amount_and_the_key_and_two_of_them_count_apart(capped):
    async def fee(ctx, args):
        return Decimal("0.5")

    def letter(ctx, args):
        return args["order"][0]

    starts = capped(Cap(10, of=lambda ctx, args: args["amount"], per=letter), Cap(1, of=fee, per=letter))
    assert [starts(order, 1) for order in ("A-1", "A-2", "A-3", "B-1")] == [True, True, False, True]
    assert (starts("B-2", 10), starts("B-2", 9)) == (False, True)


def test_a_list_counts_for_each_item(one):
    @tool(caps=[Cap(1, per="orders")])
    def close(orders: list[int | str]) -> str:
        """Close them."""

    run = turn(one, one.agent([close]), *(call("close", orders=each) for each in ([1, 2], [3, "2"], [3])))
    assert outcomes(run) == [OK, ("denied", "over_cap"), OK]


@pytest.mark.parametrize("amount", [None, "many", float("nan"), True, 1e100])
def test_an_amount_that_cannot_be_counted_denies_the_call(one, amount):
    run = turn(one, one.agent(Desk().tools(caps=[Cap(5, of=lambda ctx, args: amount)])), refund())
    assert outcomes(run) == [("denied", "guard_error")]


def test_the_window_moves(one, journal, capped, monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(type(store_of(one.agent(journal=journal)).database), "now", lambda *_: now[0])
    monkeypatch.setattr("toolbound._runtime.memory_rates.time", type("Time", (), {"time": lambda: now[0]}))
    starts, found = capped(DAILY), []
    for hour, amount in [(0, 600), (12, 400), (23.9, 1), (24, 601), (24, 600), (36, 400), (36, 1)]:
        now[0] = 1000 + hour * 3600
        found.append(starts("A-1", amount))
    assert found == [True, True, False, False, True, True, False]


@pytest.mark.parametrize("happened", [True, False])
def test_a_settlement_decides_an_unknown_writes_share_also_behind_later_uses(one, journal, happened):
    agent = one.agent(Desk().tools(caps=[DAILY]), journal=journal)
    _, lost, _ = [
        turn(one, agent, refund("A-1", *how[:1], fails=how[1])) for how in ((1, ""), (900, "perhaps"), (9, ""))
    ]
    agent.settle(lost.id, lost.calls[0].id, happened=happened, by="ops")
    assert turn(one, agent, refund("A-2", 991)).pending[0].caps[0]["used"] == ("910" if happened else "10")


def test_a_write_that_finishes_after_it_was_settled_as_not_made_counts_again(one, journal):
    may_end = threading.Event()
    slow = tool(lambda: may_end.wait(60), name="slow", description="Slow.", timeout=0.05, caps=[Cap(1)])
    agent = one.agent([slow], journal=journal)
    run = turn(one, agent, call("slow"))
    agent.settle(run.id, run.calls[0].id, happened=False, by="ops")
    may_end.set()
    until(lambda: agent.get(run.id).calls[0].outcome == "ok")
    assert waits_for(turn(one, agent, call("slow"))) == [("over_cap",)]


def test_the_card_says_what_was_used_by_which_run_and_no_erasure_resets_it(one, journal):
    agent = one.agent(Desk().tools(caps=[ONCE, DAILY]), journal=journal)
    first, second = (turn(one, agent, refund(order, 450.5), caller=ANN) for order in ("A-1", "A-2"))
    agent.forget(conversation=first.conversation)
    once, daily = turn(one, agent, refund("A-3", 100), caller=ANN).pending[0].caps
    assert (once["per"], once["used"], once["is_passed"]) == ("order", "0", False)
    assert daily == {"limit": "1000", "of": "amount", "per": None, "window": "day", "used": "901", "amount": "100"} | {
        "is_passed": True,
        "runs": [{"id": second.id, "amount": "450.5"}, {"id": None, "amount": "450.5"}],
    }
    agent.forget(caller=ANN)
    assert [each["is_passed"] for each in turn(one, agent, refund("A-1", 100), caller=ANN).pending[0].caps] == [
        True
    ] * 2
    rows = str(sql(agent, "SELECT * FROM rates")).lower()
    assert "450.5" in rows and not any(private in rows for private in ("ann", "a-1", "run_"))


def test_an_edit_counts_as_edited_and_an_approved_write_counts_too(one, journal):
    desk = Desk()
    agent = one.agent(desk.tools(caps=[DAILY], approval=True), journal=journal)
    go_on(one, agent, turn(one, agent, refund("A-1", 9000)), input={"order": "A-1", "amount": 900})
    raised = go_on(one, agent, turn(one, agent, refund("A-2", 100)), input={"order": "A-2", "amount": 200})
    assert (waits_for(raised), raised.pending[0].caps[0]["used"]) == ([("over_cap", "approval_required")], "900")
    go_on(one, agent, raised)
    assert turn(one, agent, refund("A-3")).pending[0].caps[0]["used"] == "1100"


def test_an_approval_past_one_cap_does_not_cover_another(one, journal):
    desk = Desk()
    agent = one.agent(desk.tools(caps=[DAILY, ONCE]), journal=journal)
    run = turn(one, agent, refund("A-1", 2000))
    turn(one, agent, refund("A-1", 1))
    assert (waits_for(go_on(one, agent, run)), desk.refunds) == ([("over_cap",)], [("A-1", 1)])


def test_an_external_write_counts_from_when_it_is_handed_out(one, journal):
    agent = one.agent(Desk().tools(caps=[ONCE], external=True), journal=journal)
    out = turn(one, agent, refund())
    assert (waits_for(out), waits_for(turn(one, agent, refund()))) == ([("external",)], [("over_cap",)])
    agent.respond(out.id, out.pending[0].id, "No.", by="bank", is_error=True)
    assert waits_for(turn(one, agent, refund())) == [("external",)]


def test_a_new_limit_keeps_the_count_and_a_sub_agent_shares_it(one, journal):
    turn(one, one.agent(Desk().tools(caps=[Cap(1)]), journal=journal), refund())
    clerk = one.agent(Desk().tools(caps=[Cap(2)])).as_tool("clerk", "Refunds.")
    run = turn(one, one.agent([clerk], journal=journal), call("clerk", prompt="Go."), refund("A-1"), refund("A-2"))
    assert [(each.input["order"], each.reason) for each in run.pending] == [("A-2", "over_cap")]


def test_another_cap_resets_none(one, journal):
    once = Cap(1, per=lambda ctx, args: args["order"])
    turn(one, one.agent(Desk().tools(caps=[once]), journal=journal), refund())
    deployed = one.agent(Desk().tools(caps=[Cap(9, per=lambda ctx, args: args["amount"]), once]), journal=journal)
    assert waits_for(turn(one, deployed, refund())) == [("over_cap",)]


def test_eight_processes_that_race_get_exactly_the_cap(journal):
    assert sorted(race_for_cap(journal)) == ["ok"] * 10 + ["over_cap"] * 22


def test_threads_that_race_without_a_journal_get_exactly_the_cap(one):
    desk = Desk()
    one.fake._then = lambda request: "Over." if request.results else refund(amount=100)
    agent = one.agent(desk.tools(caps=[DAILY]))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(agent.run, ["Go."] * 24))
    assert len(desk.refunds) == 10


@pytest.mark.parametrize(
    "make",
    [
        lambda: Cap(-1),
        lambda: Cap("5"),
        lambda: Cap(float("inf")),
        lambda: Cap(1, per=7),
        lambda: Cap(1, window="daily"),
        lambda: Cap(1, window=timedelta(0)),
        lambda: Desk().refund(caps=[Cap(1, per="ordre")]),
        lambda: Desk().refund(caps=[Cap(1, of="sum")]),
        lambda: Desk().refund(caps=[1]),
        lambda: Desk().refund(caps=[ONCE], effect="read"),
    ],
)
def test_a_cap_that_cannot_work_is_refused(make):
    with pytest.raises(DefinitionError, match="cap"):
        make()
