import asyncio
import threading

import pytest
from shopping import (
    Desk,
    chat,
    late_results,
    until,
)
from support import outcomes, sql
from windowed import said

from toolbound import DefinitionError, Limits, RunConflict, ToolError, tool
from toolbound.testing import HttpError, call

PAY = call("pay", amount=1)


class Bank:
    """Its first payment hangs until `go` is set, and then ends as `ending` says."""

    def __init__(self, ending="receipt 4711"):
        self.go, self.ending, self.asked, self.paid = threading.Event(), ending, 0, []

    @tool(timeout=0.05)
    def pay(self, amount: int) -> str:
        """Pay."""
        self.asked += 1
        if self.asked == 1:
            assert self.go.wait(60)
            if isinstance(self.ending, Exception):
                raise self.ending
        self.paid.append(amount)
        return self.ending if self.asked == 1 else "paid"


def unknown(harness, journal, *steps):
    harness.fake.add(PAY, *steps)
    agent = harness.agent([Bank(TimeoutError()).pay], journal=journal)
    run = harness.ask(agent, conversation="c")
    assert outcomes(run) == [("unknown", "timeout")]
    return agent, run


@pytest.mark.parametrize(("happened", "outcome"), [(True, "ok"), (False, "failed")])
def test_a_settlement_lifts_the_doubt_and_the_model_is_told_once(both, journal, happened, outcome):
    agent, run = unknown(both, journal, "Unsure.", "Wait.", call("pay", amount=2), "Paid 4711.", "Bye.")
    both.ask(agent, conversation="c")
    other = both.agent([], journal=journal)
    settled = both.wait(other.settle(run.id, run.calls[0].id, happened=happened, by="ann", result="receipt 4711"))
    assert outcomes(settled) == outcomes(both.wait(agent.get(run.id))) == [(outcome, "settled")]
    assert settled.text == "Unsure." and settled.verify().ok
    later = both.ask(agent, "Pay 2.", conversation="c")
    assert outcomes(later) == [("ok", None)] and "unknown" not in str(later.verify())
    assert both.requests[-2]["messages"][-1]["content"] == "Pay 2."
    both.ask(agent, conversation="c")
    (told,) = late_results(both.requests[-1])
    assert (told["content"], told.get("is_error", False)) == ("receipt 4711", not happened)


@pytest.mark.parametrize(("happened", "again"), [(True, ("pending", "repeated_write")), (False, ("ok", None))])
def test_only_a_write_that_did_not_happen_may_be_repeated_unasked(one, journal, happened, again):
    agent, run = unknown(one, journal, HttpError(404), PAY, "Paid.")
    agent.settle(run.id, run.calls[0].id, happened=happened, by="ann")
    assert outcomes(one.resume(agent, run))[1] == again and late_results(one.requests[-1])


def test_it_is_settled_once_and_only_if_it_is_unknown_and_can_be_found_until_then(one, journal):
    agent, run = unknown(one, journal, "Unsure.", "Fine.")
    agent.run("Another.")
    assert [found.id for found in agent.runs(unsettled=True)] == [run.id]
    for wrong in ({"happened": "no", "by": "ann"}, {"happened": True, "by": ""}):
        with pytest.raises(DefinitionError):
            agent.settle(run.id, run.calls[0].id, **wrong)
    agent.settle(run.id, run.calls[0].id, happened=True, by="ann")
    for call_id in (run.calls[0].id, "none"):
        with pytest.raises(RunConflict, match="not a write of unknown outcome"):
            agent.settle(run.id, call_id, happened=False, by="ann")
    assert not list(agent.runs(unsettled=True))


def test_a_write_whose_process_died_can_be_settled_before_the_run_is_resumed(one, journal):
    agent, run = unknown(one, journal, "Unsure.", "Paid.")
    sql(agent, "DELETE FROM entries WHERE seq > 2")
    sql(agent, "UPDATE runs SET status = 'running', unsettled = 0")
    agent.settle(run.id, run.calls[0].id, happened=True, by="ann", result="receipt 4711")
    assert one.resume(agent, run).text == "Paid."
    assert [block["content"] for block in one.requests[-1].results] == ["receipt 4711"]


@pytest.mark.parametrize("journalled", [True, False])
@pytest.mark.parametrize(("ending", "outcome"), [("receipt 4711", "ok"), (ToolError("receipt 4711 void"), "failed")])
def test_a_write_that_finishes_after_its_run_settles_itself(both, journal, journalled, ending, outcome, caplog):
    both.fake.add(PAY, "Unsure.", call("pay", amount=2), "Paid.")
    bank = Bank(ending)
    agent = both.agent([bank.pay], journal=journal if journalled else None)
    run = both.ask(agent)
    bank.go.set()
    until(lambda: "is settled" in caplog.text)
    assert not journalled or outcomes(both.wait(agent.get(run.id))) == [(outcome, "settled")]
    assert outcomes(both.ask(agent, after=run)) == [("ok", None)]
    assert "4711" in late_results(both.requests[-1])[0]["content"]


@pytest.mark.parametrize("journalled", [True, False])
def test_a_write_that_finishes_during_its_run_is_told_with_the_next_request(one, journal, journalled, monkeypatch):
    from toolbound._runtime.late_writes import LateWrites

    bank, arrived = Bank(), threading.Event()
    monkeypatch.setattr(LateWrites, "arrive", lambda *args, real=LateWrites.arrive: real(*args) or arrived.set())
    one.fake.add(PAY, lambda request: bank.go.set() or (arrived.wait(60) and call("pay", amount=2)), "Paid.")
    run = one.ask(one.agent([bank.pay], journal=journal if journalled else None))
    assert outcomes(run) == [("ok", "settled"), ("ok", None)] and "receipt 4711" in said(late_results(one.requests[-1]))


@pytest.mark.slow
def test_an_async_write_that_outlives_the_deadline_settles_itself(one, journal):
    go = threading.Event()

    @tool
    async def pay(amount: int) -> str:
        """Pay."""
        await asyncio.to_thread(go.wait, 60)
        return "receipt 4711"

    one.fake.add(PAY)
    agent = one.agent([pay], journal=journal)
    run = one.ask(agent, limits=Limits(seconds=3))
    assert outcomes(run) == [("unknown", "deadline")]
    go.set()
    assert until(lambda: agent.get(run.id).calls[0].result == "receipt 4711")


def test_a_late_exception_settles_nothing(one, journal):
    one.fake.add(PAY, "Unsure.")
    bank = Bank(ConnectionError())
    run = one.ask(agent := one.agent([bank.pay], journal=journal))
    bank.go.set()
    until(lambda: agent._runner.threads._idle and len(agent._runner.threads._idle) > 1)
    assert outcomes(agent.get(run.id)) == [("unknown", "timeout")]


@pytest.mark.parametrize("by", ["itself", "an operator"])
def test_a_settlement_that_the_model_has_not_read_does_not_let_its_retry_through(one, journal, by):
    bank = Bank()
    agent = one.agent([bank.pay], journal=journal)
    unsure = chat(one, agent, PAY, "I am not sure that it was paid.")

    def retry(request):
        if by == "an operator":
            agent.settle(unsure.id, unsure.calls[0].id, happened=True, by="ann")
        bank.go.set()
        until(lambda: bank.paid and agent.get(unsure.id).calls[0].outcome == "ok")
        return PAY

    chat(one, agent, retry, "Paid.", prompt="Then try again.")
    assert bank.paid == [1]


def test_a_write_that_was_settled_as_made_does_not_stop_its_run_as_a_failure(one, journal):
    agent = one.agent(Desk().tools, journal=journal, on_tool_error="stop", limits=Limits(wait=0.05))
    run = chat(one, agent, call("ship", order=7))
    until(lambda: agent.get(run.id).calls[0].outcome == "unknown")
    agent.settle(run.id, run.calls[0].id, happened=True, by="ann", result="shipped")
    one.fake.add("Shipped.")
    assert one.resume(agent, run).status == "answered"


@pytest.mark.parametrize(
    ("ending", "outcome", "again"),
    [("receipt 4711", "ok", ("pending", "repeated_write")), (ToolError("receipt 4711 void"), "failed", ("ok", None))],
)
def test_a_write_that_finishes_after_it_was_settled_wrongly_corrects_that(one, journal, caplog, ending, outcome, again):
    bank = Bank(ending)
    agent = one.agent([bank.pay], journal=journal)
    run = chat(one, agent, PAY, "Unsure.")
    agent.settle(run.id, run.calls[0].id, happened=outcome != "ok", by="ann")
    chat(one, agent, "Now I know.")
    bank.go.set()
    until(lambda: any(record.levelname == "ERROR" and run.calls[0].id in record.message for record in caplog.records))
    assert outcomes(agent.get(run.id)) == [(outcome, "settled")]
    assert outcomes(chat(one, agent, PAY, "Paid.")) == [again]
    assert "4711" in late_results(one.requests[-1])[-1]["content"]


def test_a_settled_write_may_be_made_again_once_an_answer_has_told_of_it(one, journal):
    agent, run = unknown(one, journal, "Unsure.")
    agent.settle(run.id, run.calls[0].id, happened=True, by="ann")
    chat(one, agent, "It was paid.")
    assert outcomes(chat(one, agent, PAY, "Paid again.")) == [("ok", None)]


@pytest.mark.parametrize(("is_heard", "outcome"), [(True, ("ok", None)), (False, ("pending", "repeated_write"))])
def test_a_run_that_moves_to_another_branch_cannot_tell_of_the_settlement_that_it_read(one, journal, is_heard, outcome):
    endings = [ConnectionResetError()]

    @tool
    def pay(amount: int) -> str:
        """Pay."""
        if endings:
            raise endings.pop()
        return "paid"

    agent = one.agent([pay, Desk().refund], journal=journal)
    one.fake.add(PAY, "Unsure.", call("refund", order=7), "Hello.", "Refunded.", PAY, "Paid.")
    unsure = one.ask(agent, conversation="c")
    agent.settle(unsure.id, unsure.calls[0].id, happened=True, by="ops")
    waiting = one.ask(agent, conversation="c")
    one.ask(agent, **({"conversation": "c"} if is_heard else {"after": unsure}))
    agent.approve(waiting.id, waiting.pending[0].id, by="ops")
    assert agent.resume(waiting.id).text == "Refunded."
    assert ("has been settled" in str(one.fake.requests[-1])) == is_heard
    assert outcomes(one.ask(agent, conversation="c")) == [outcome]
