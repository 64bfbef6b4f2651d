"""With a journal, a rate holds for all its agents and processes."""

import signal
from collections import Counter

import pytest
from crashing import PROCESSES, once_free, patience_for
from rating import CALLERS, die_in_upsert, race, upsert_tool
from support import outcomes, sql, store_of, use

from toolbound import Caller, tool
from toolbound._core.charges import Charge
from toolbound._core.values import Identity
from toolbound._journal import rates
from toolbound._journal.database import Unreachable
from toolbound._runtime import blocking
from toolbound.testing import call

A, B = CALLERS
OK, LIMITED = ("ok", None), ("denied", "rate_limited")


def pay_tool(rate, during=lambda: None, **options):
    @tool(rate=rate, **options)
    def pay(amount: int = 1) -> str:
        """Pay."""
        during()
        return "paid"

    return pay


def pays(one, agent, caller=A, name="pay", **options):
    one.fake.add(call(name), "Done.")
    (outcome,) = outcomes(one.ask(agent, caller=caller, **options))
    return outcome


@pytest.fixture
def now(one, journal, monkeypatch):
    """The journal's clock, as a list of one time."""
    time = [1000.0]
    monkeypatch.setattr(type(store_of(one.agent(journal=journal)).database), "now", lambda *_: time[0])
    return time


def rows(agent):
    return sql(agent, "SELECT count(*) FROM rates")[0][0]


def test_processes_that_race_get_exactly_the_rate(journal):
    expected = {(tenant, fate): count for tenant in "ab" for fate, count in (("ok", 25), ("rate_limited", 35))}
    assert Counter(race(journal)) == expected


def test_an_agent_built_for_each_request_has_the_limit_too(both, journal):
    assert [pays(both, both.agent([pay_tool("2/hour")], journal=journal)) for _ in range(3)] == [OK, OK, LIMITED]


def test_without_a_journal_each_agent_counts_for_itself(one):
    assert [pays(one, one.agent([pay_tool("1/hour")])) for _ in range(2)] == [OK, OK]


@pytest.mark.parametrize("is_stored", [True, False])
def test_each_caller_and_tool_has_its_own_count(one, journal, is_stored):
    agent = one.agent([pay_tool("1/hour"), pay_tool("1/hour", name="runs")], journal=journal if is_stored else None)
    callers = [A, B, Caller("ann"), Caller("bob", tenant="a"), Caller("ann of a"), Caller("a", tenant="ann"), None]
    assert [pays(one, agent, caller) for caller in callers * 2] == [OK] * 7 + [LIMITED] * 7
    assert (pays(one, agent, Caller("ann", ["more"], "a")), pays(one, agent, name="runs")) == (LIMITED, OK)


def test_of_calls_that_run_side_by_side_the_first_get_the_rate(one, journal):
    calls = [call("pay", amount=number) for number in range(8)]
    run = one.play(calls, "Done.", tools=[pay_tool("3/hour", effect="read")], journal=journal)
    assert outcomes(run) == [OK] * 3 + [LIMITED] * 5


@pytest.mark.parametrize(("rate", "outcome"), [("0/minute", LIMITED), (f"{10**30}/year", OK)])
def test_a_rate_may_be_none_or_vast(one, journal, rate, outcome):
    assert pays(one, one.agent([pay_tool(rate)], journal=journal)) == outcome


def test_the_window_moves_and_a_refusal_costs_nothing(one, journal, now):
    store, waits = store_of(one.agent(journal=journal)), []
    for number, now[0] in enumerate([0, 20, 30, 59, 60, 61, 80, 500, 500, 500]):
        waits.append(blocking(store.charge(Charge.of_rate(Identity("ann"), "runs", 2, 60, str(number)))))
    assert waits == [0, 0, 30, 1, 0, 19, 0, 0, 0, 60]


def test_a_call_that_waits_is_charged_once_and_only_when_it_starts(one, journal):
    def agent():
        return one.agent([pay_tool("2/day", approval=True)], journal=journal)

    one.fake.add(*[use("p", "pay")] * 4, *["Done."] * 4)
    waiting = [agent().run("Pay.", caller=A) for _ in range(4)]
    agent().deny(waiting[0].id, "p", by="ops")
    for run in waiting[1:]:
        agent().approve(run.id, "p", by="ops")
    ended = [outcomes(agent().resume(run.id)) for run in waiting]
    assert ended == [[("denied", "not_approved")], [OK], [OK], [LIMITED]]


def test_a_call_that_is_made_again_after_a_kill_is_not_refused_by_its_own_charge(one, journal):
    one.fake.add(call("upsert"), "Done.")
    dying = PROCESSES.Process(target=die_in_upsert, args=(one.fake.url, journal))
    dying.start()
    dying.join()
    agent = one.agent([upsert_tool(lambda: None)], journal=journal)
    run = once_free(lambda: agent.resume("r"), patience_for(journal))
    assert (dying.exitcode, outcomes(run)) == (-signal.SIGKILL, [OK])
    assert (rows(agent), pays(one, agent, None, "upsert")) == (1, LIMITED)


def test_a_charge_whose_answer_was_lost_counts_once(one, journal, monkeypatch):
    lost = []

    def losing(database, charge, spend, real=rates.seconds_until_room):
        wait = real(database, charge, spend)
        if spend and not lost:
            lost.append(charge)
            raise Unreachable("The connection broke.")
        return wait

    monkeypatch.setattr(rates, "seconds_until_room", losing)
    agent = one.agent([pay_tool("2/day")], journal=journal)
    assert ([pays(one, agent) for _ in range(3)], len(lost)) == ([OK, OK, LIMITED], 1)


def test_a_run_that_reuses_an_erased_ones_ids_is_charged_anew(one, journal):
    agent = one.agent([pay_tool("1/day")], journal=journal)
    for outcome in (OK, LIMITED):
        one.fake.add(use("p", "pay"), "Done.")
        assert outcomes(agent.run("Pay.", run_id="r", conversation="chat", caller=A)) == [outcome]
        agent.forget(conversation="chat")


@pytest.mark.parametrize("moment", ["checked", "charged"])
def test_a_call_whose_rate_cannot_be_counted_does_not_run(one, journal, moment):
    def damage(*_):
        sql(agent, "DROP TABLE rates")
        return True

    paid = []
    rule = {"authorize": damage} if moment == "checked" else {"approval": True}
    agent = one.agent([pay_tool("9/day", lambda: paid.append(1), **rule)], journal=journal, approver=damage)
    assert (pays(one, agent), paid) == (("denied", "guard_error"), [])


def test_forgetting_a_caller_clears_their_count_and_no_other(one, journal):
    agent, callers = one.agent([pay_tool("1/day")], journal=journal), [A, B, Caller("ann")]
    assert [pays(one, agent, caller) for caller in callers] == [OK] * 3
    agent.forget(caller=A)
    assert (rows(agent), [pays(one, agent, caller) for caller in callers]) == (2, [OK, LIMITED, LIMITED])


def test_uses_that_no_longer_count_go_with_later_ones_or_with_a_prune(one, journal, now, monkeypatch):
    monkeypatch.setattr(rates, "_SWEPT_AT_ONCE", 7)
    agent = one.agent([pay_tool("1/day")], journal=journal)
    store, sizes = store_of(agent), []
    assert pays(one, agent) == OK
    for number in range(200):
        now[0] += 1
        blocking(store.charge(Charge.of_rate(Identity(f"user {number}"), "runs", 5, 60, "once")))
        sizes.append(rows(agent))
    now[0] += 60
    assert (max(sizes), blocking(store.prune(before=2**40)), rows(agent)) == (61, 1, 1)
    assert pays(one, agent) == LIMITED
