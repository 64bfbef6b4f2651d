"""`reconcile` settles the writes whose outcome is unknown."""

import asyncio
import threading
from itertools import pairwise
from types import SimpleNamespace

import anyio
import pytest
from crashing import PROCESSES, once_free, patience_for
from deploying import Site
from desk import Desk, die_in_refund, refund, turn, waits_for
from manual_clock import PATIENCE
from serving import until
from support import outcomes, records_of, sql

from toolbound import Cap, PermissionDenied, QuotaExceeded, RunConflict, ToolError, TransientError, tool
from toolbound._runtime import lookups
from toolbound.testing import call

LOST = refund(fails="perhaps")
MADE, NOT_MADE, UNKNOWN = ("ok", "settled"), ("failed", "settled"), ("unknown", "exception")


def in_executor(function):
    return asyncio.get_running_loop().run_in_executor(None, function)


class Bank:
    """Gives or raises its answers in turn, and then the last for ever."""

    def __init__(self, *answers):
        self.answers, self.asked = list(answers), []

    def __call__(self, ctx, args):
        self.asked.append((ctx.idempotency_key, args))
        answer = self.answers.pop(0) if self.answers[1:] else self.answers[0]
        if isinstance(answer, Exception):
            raise answer
        return answer() if callable(answer) else answer


def test_the_model_gets_the_result_and_never_hears_of_a_doubt(both, journal):
    desk, bank = Desk(), Bank({"refund": "R-9"})
    agent = both.agent(desk.tools(reconcile=bank), journal=journal, screen=lambda ctx, text: text.replace("9", "*"))
    run = turn(both, agent, [LOST, refund("A-2")])
    assert outcomes(run) == [MADE, ("ok", None)]
    assert ("R-*" in both.told(), "unknown" in str(both.requests)) == (True, False)
    assert [args for _, args in bank.asked] == [{"order": "A-101", "amount": 5, "fails": "perhaps"}]
    assert [record.entry.by for record in records_of(agent, run.id) if getattr(record.entry, "by", None)] == [
        "reconcile"
    ]


def test_a_write_that_was_surely_not_made_may_be_made_again(one):
    bank = Bank(ToolError("The bank has no such refund."))
    run = turn(one, one.agent(Desk().tools(reconcile=bank, caps=[Cap(1)])), LOST, refund())
    assert (outcomes(run), run.calls[0].result) == ([NOT_MADE, ("ok", None)], "The bank has no such refund.")


def test_a_write_that_was_made_is_not_made_again(one):
    run = turn(one, one.agent(Desk().tools(reconcile=Bank("made"))), LOST, LOST)
    assert outcomes(run) == [MADE, ("denied", "repeated_write")]


@pytest.mark.parametrize(
    "answer",
    [None, False, 0, [], "", iter([]), OSError("secret"), TransientError(), PermissionDenied(), QuotaExceeded()],
)
def test_any_other_answer_leaves_it_unknown(one, answer):
    run = turn(one, one.agent(Desk().tools(reconcile=Bank(answer))), LOST)
    assert (outcomes(run), "secret" in one.told()) == ([UNKNOWN], False)


def test_a_lookup_that_hangs_leaves_it_unknown(one):
    async def hang(ctx, args):
        await asyncio.Event().wait()

    assert outcomes(turn(one, one.agent(Desk().tools(reconcile=hang, timeout=0.5)), LOST))[0][0] == "unknown"


def test_a_write_with_a_known_outcome_is_not_looked_up(one):
    bank = Bank("made")
    run = turn(one, one.agent(Desk().tools(reconcile=bank)), refund(), refund(fails="surely"))
    assert (outcomes(run), bank.asked) == ([("ok", None), ("failed", "tool_error")], [])


def test_an_async_write_that_timed_out_has_stopped_and_is_looked_up_at_once(one):
    @tool(timeout=0.5, reconcile=Bank("made"))
    async def pay() -> str:
        """Pay."""
        await asyncio.Event().wait()

    assert outcomes(turn(one, one.agent([pay]), call("pay"))) == [MADE]


@pytest.mark.parametrize("run_in_thread", [asyncio.to_thread, anyio.to_thread.run_sync, in_executor])
def test_an_async_write_that_waits_for_a_thread_is_still_being_made(one, run_in_thread):
    may_end, bank = threading.Event(), Bank(ToolError("Not there."))

    @tool(timeout=0.5, reconcile=bank)
    async def pay() -> str:
        """Pay."""
        return await run_in_thread(lambda: may_end.wait(PATIENCE) and "paid")

    agent = one.agent([pay])
    first = turn(one, agent, call("pay"))
    assert outcomes(turn(one, agent, call("pay"), after=first)) == [("denied", "earlier_unknown")]
    may_end.set()
    until(lambda: "it took effect" in str(turn(one, agent, after=first).messages))
    assert bank.asked == []


@pytest.mark.parametrize("turns_between", [0, 2])
@pytest.mark.parametrize("is_stored", [True, False])
def test_it_is_asked_again_before_an_unknown_write_makes_a_call_wait(one, journal, is_stored, turns_between):
    bank = Bank(*[None] * (1 + bool(turns_between)), "made")
    agent = one.agent(Desk().tools(reconcile=bank), journal=journal if is_stored else None)
    run = turn(one, agent, LOST)
    for _ in range(turns_between):
        run = turn(one, agent, after=run)
    assert outcomes(turn(one, agent, refund("A-2"), after=run)) == [("ok", None)]
    assert "it took effect" in str(one.requests[-1])


@pytest.mark.parametrize("way", ["resume", "next turn"])
def test_it_is_asked_after_a_crash_before_the_model_is_told(one, journal, way):
    one.fake.add(refund())
    dying = PROCESSES.Process(target=die_in_refund, args=(one.fake.url, journal))
    dying.start()
    dying.join()
    desk, bank = Desk(), Bank("refund R-9")
    agent = one.agent(desk.tools(reconcile=bank), journal=journal)
    one.fake.add("Over.")
    action = (lambda: agent.resume("r")) if way == "resume" else (lambda: agent.run("Well?", conversation="c"))
    assert once_free(action, patience_for(journal)).status == "answered"
    assert (outcomes(agent.get("r")), "R-9" in str(one.requests[1]), desk.refunds) == ([MADE], True, [])
    assert (len(bank.asked), list(agent.runs(unsettled=True))) == (1, [])


@pytest.mark.parametrize(("ending", "result", "questions"), [(None, "paid", 0), (OSError(), "found", 1)])
def test_nobody_asks_while_our_thread_is_still_making_the_write(one, journal, ending, result, questions):
    may_end, bank = threading.Event(), Bank("found")

    @tool(timeout=0.5, reconcile=bank)
    def pay() -> str:
        """Pay."""
        may_end.wait(PATIENCE)
        if ending:
            raise ending
        return "paid"

    agent = one.agent([pay], journal=journal)
    run = turn(one, agent, call("pay"), conversation="c")
    turn(one, one.agent([pay], journal=journal), conversation="c")
    assert (outcomes(agent.get(run.id)), bank.asked) == ([("unknown", "timeout")], [])
    may_end.set()
    until(lambda: agent.get(run.id).calls[0].outcome == "ok" and not sql(agent, "SELECT * FROM queue"))
    assert (agent.get(run.id).calls[0].result, len(bank.asked)) == (result, questions)


def test_an_operator_who_settles_meanwhile_wins(one, journal):
    def overtaken():
        agent.settle(run.id, run.calls[0].id, happened=False, by="ops")
        return "made"

    agent = one.agent(Desk().tools(reconcile=Bank(None, overtaken)), journal=journal)
    run = turn(one, agent, LOST, conversation="c")
    turn(one, agent, conversation="c")
    assert (outcomes(agent.get(run.id)), "did not take effect" in str(one.requests[-1])) == ([NOT_MADE], True)


def test_an_operator_cannot_settle_what_it_has_settled(one, journal):
    agent = one.agent(Desk().tools(reconcile=Bank("made")), journal=journal)
    run = turn(one, agent, LOST)
    with pytest.raises(RunConflict, match="already settled, as ok"):
        agent.settle(run.id, run.calls[0].id, happened=False, by="ops")


def test_a_sub_agents_write_is_looked_up_when_its_run_is_resumed(one, journal):
    clerk = one.agent(Desk().tools(reconcile=Bank(None, "made"))).as_tool("clerk", "Refunds.")
    agent = one.agent([clerk], journal=journal)
    run = turn(one, agent, call("clerk", prompt="Go."), LOST, refund("A-2"))
    assert waits_for(run) == [("earlier_unknown",)]
    agent.deny(run.id, run.pending[0].id, by="ops")
    one.fake.add("Over.", "Over.")
    assert outcomes(*one.resume(agent, run).children.values())[0] == MADE


def test_the_service_asks_again_after_pauses_that_double(journal, monkeypatch):
    now, moments, answers = [0.0], [], Bank(None, None, None, "made")

    def bank(ctx, args):
        moments.append(now[0])
        return answers(ctx, args)

    async def sleep(seconds):
        """Time passes only between lookups, so that none is late however slow the machine is."""
        await asyncio.sleep(0.001)
        await asyncio.gather(*(task for task in asyncio.all_tasks() if task.get_name() == "toolbound reconcile"))
        now[0] += seconds

    monkeypatch.setattr(lookups, "_sleep", sleep)
    monkeypatch.setattr(lookups, "time", SimpleNamespace(monotonic=lambda: now[0]))
    with Site(journal) as site:
        site.fake.add(LOST)
        library = site.library(*Desk().tools())
        run = library.run("Go.")
        site.serve(*Desk().tools(reconcile=bank))
        until(lambda: outcomes(library.get(run.id)) == [MADE])
    assert [later - earlier for earlier, later in pairwise(moments)] == [6, 12, 24]
