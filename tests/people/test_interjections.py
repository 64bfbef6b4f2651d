"""A waiting call is decided while a process holds its run."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import crashing
import pytest
from asking import VISIT, shipping
from deploying import CARD, Site, noting
from killing import was_killed
from support import MODEL, make_client, outcomes, use

from toolbound import Agent, Cap, Limits, RunConflict, tool
from toolbound._journal.recorder import JournalRecorder


@pytest.fixture
def site(journal):
    with Site(journal) as site:
        site.other, site.paid = site.library(), []
        yield site
        assert site.fake.rejections == []


def paying(site, **options):
    @tool(approval=True, **options)
    def pay(amount: int) -> str:
        """Pay."""
        site.paid.append(amount)
        return "paid"

    return pay


def meanwhile(site, act, **options):
    """Resume a run whose first call does `act`, while a second call waits. Returns the run and what `act` gave."""
    got = []

    def slow():
        try:
            got.append(act())
        except RunConflict as conflict:
            got.append(str(conflict))
        return "done"

    first = tool(slow, description="Work.", approval=True)
    agent = site.library(first, paying(site), **options)
    site.fake.add([use("s", "slow"), use("p", "pay", amount=5)])
    agent.run("Go.", run_id="r")
    agent.approve("r", "s", by="ops")
    return agent.resume("r"), got[0]


@pytest.mark.parametrize(("edit", "paid"), [(None, [5]), ({"amount": 3}, [3])])
def test_an_approval_is_kept_and_shown_at_once(site, edit, paid):
    def approve():
        return site.other.approve("r", "p", by="ops", input=edit), site.other.get("r")

    run, views = meanwhile(site, approve)
    assert [(view.status, list(view.pending)) for view in views] == [("running", [])] * 2
    assert (run.status, site.paid, site.other.get("r").messages) == ("answered", paid, run.messages)


def test_a_sensitive_value_in_an_edit_is_masked_by_the_process_that_holds_the_run(site, caplog):
    @tool(approval=True, sensitive="card")
    def pay(card: str) -> str:
        """Pay."""
        raise ValueError(f"{card} was refused")

    def slow():
        return site.other.approve("r", "p", by="ops", input={"card": CARD}).status

    agent = site.library(tool(slow, description="Work.", approval=True), pay)
    site.fake.add([use("s", "slow"), use("p", "pay", card="mistyped")])
    agent.run("Go.", run_id="r")
    agent.approve("r", "s", by="ops")
    agent.resume("r")
    assert ("*** was refused" in caplog.text, CARD in caplog.text) == (True, False)


def test_of_conflicting_decisions_one_wins_and_the_others_are_told(site):
    def decide(number):
        try:
            return (site.other.approve if number % 2 else site.other.deny)("r", "p", by=f"op{number}") and number
        except RunConflict as conflict:
            return str(conflict)

    with ThreadPoolExecutor(6) as pool:
        run, said = meanwhile(site, lambda: list(pool.map(decide, range(6))))
    (winner,) = (each for each in said if isinstance(each, int))
    verb = "approved" if winner % 2 else "denied"
    assert said.count(f"Call p was {verb} already, by op{winner}.") == 5
    assert (run.status, site.paid) == ("answered", [5] * (winner % 2))


@pytest.mark.parametrize("is_cancelled_first", [False, True])
def test_a_cancel_is_not_bypassed(site, is_cancelled_first):
    def act():
        if is_cancelled_first:
            site.other.cancel("r")
        site.other.approve("r", "p", by="ops")
        return site.other.cancel("r").status

    run, said = meanwhile(site, act)
    assert said == ("Run r is being cancelled, so call p will not run." if is_cancelled_first else "running")
    assert (run.reason, outcomes(run)[1], site.paid) == ("cancelled", ("not_run", "cancelled"), [])


def test_an_expiry_is_not_bypassed(site, monkeypatch):
    def late():
        with monkeypatch.context() as patch:
            patch.setattr("toolbound._journal.interjections.time", type("Later", (), {"time": lambda: 2**40}))
            site.other.approve("r", "p", by="ops")

    _, said = meanwhile(site, late, limits=Limits(wait=600))
    assert ("has expired" in said, site.paid) == (True, [])


def test_a_reason_that_arises_after_the_approval_holds_the_call_again(site):
    @tool(approval=True, caps=[Cap(1)])
    def pay(amount: int) -> str:
        """Pay."""
        site.paid.append(amount)
        return site.other.approve("r", "b", by="ops") and "paid"

    site.fake.add([use("a", "pay", amount=1), use("b", "pay", amount=2)])
    (agent := site.library(pay)).run("Go.", run_id="r")
    agent.approve("r", "a", by="ops")
    run = agent.resume("r")
    assert (outcomes(run), site.paid) == ([("ok", None), ("pending", "over_cap")], [1])


DECISIONS = {
    "edit": (lambda other: other.approve("r", "p", by="ops", input={"amount": 3}), [3], "ok"),
    "deny": (lambda other: other.deny("r", "p", by="ops"), [], "denied"),
    "respond": (lambda other: other.respond("r", "p", "ok", by="ops"), [], "ok"),
    "answer": (lambda other: other.respond("r", "p", {}, by="ops"), [None], "ok"),
}


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("how", DECISIONS)
@pytest.mark.one_in(3)
def test_a_decision_takes_effect_before_whichever_step_it_comes(site, monkeypatch, how, is_inside):
    decide, paid, outcome = DECISIONS[how]
    asking = {
        "respond": noting("pay", effect="read", external=True),
        "answer": shipping(site.paid, VISIT, effect="read"),
    }
    waiter = asking.get(how) or paying(site, effect="read")
    asked = use("p", waiter.name, **{} if how in asking else {"amount": 5})
    desk = Agent(MODEL, [waiter]).as_tool("desk", "Ask the desk.")
    agent = site.library(desk if is_inside else waiter, noting("look", effect="read"), noting("note", effect="write"))
    real, steps = JournalRecorder.append, []

    async def append(self, *args, **options):
        if self.state.pending:
            steps.append(args[0])
            if len(steps) == turn:
                await asyncio.to_thread(decide, site.other)
        return await real(self, *args, **options)

    monkeypatch.setattr(JournalRecorder, "append", append)
    for turn in count(1):
        first = use("d", "desk", prompt="Pay.") if is_inside else asked
        site.fake.add([first, use("l", "look"), use("n", "note")], *[asked] * is_inside)
        run = agent.run("Go.", run_id="r")
        if len(steps) < turn:
            break
        stored = site.other.get("r")
        assert (run.status, site.paid, stored.messages) == ("answered", paid, run.messages)
        assert outcomes(run)[0][0] == ("ok" if is_inside else outcome)
        agent.forget(conversation=run.conversation)
        del steps[:], site.paid[:]
    assert (turn > 2, run.status) == (True, "waiting")


def test_an_edit_that_comes_while_the_guard_checks_the_old_input_is_what_runs(site):
    checking, looked = threading.Event(), threading.Event()

    def authorize(ctx, args):
        if not checking.is_set():
            checking.set()
            looked.wait()
        return True

    @tool(effect="read", approval=True)
    def look() -> str:
        """Look."""
        checking.wait()
        site.other.approve("r", "p", by="ops", input={"amount": 3})
        return "seen"

    def on_event(ctx, event):
        if type(event).__name__ == "ToolFinished" and event.call.id == "l":
            looked.set()

    agent = site.library(paying(site, effect="read", authorize=authorize), look, on_event=on_event)
    site.fake.add([use("l", "look"), use("p", "pay", amount=5)])
    checking.set()
    agent.run("Go.", run_id="r")
    checking.clear()
    agent.approve("r", "l", by="ops")
    assert (agent.resume("r").status, site.paid) == ("answered", [3])


@pytest.mark.parametrize("answers", [False, True])
def test_a_decision_that_comes_before_the_approvers_stands(site, caplog, answers):
    async def approver(ctx, call):
        await asyncio.to_thread(site.other.deny, "r", "p", by="ops")
        return answers or await asyncio.Event().wait()

    site.fake.add(use("p", "pay", amount=5))
    site.library(paying(site)).run("Go.", run_id="r")
    run = site.library(paying(site), approver=approver).resume("r")
    assert (outcomes(run), site.paid, "does not count" in caplog.text) == ([("denied", "not_approved")], [], True)


def _die_after_approving(url, journal):
    def slow():
        Agent(MODEL, journal=journal).approve("r", "p", by="ops")
        os.kill(os.getpid(), signal.SIGKILL)

    tools = [tool(slow, description="Work.", effect="read"), noting("pay", effect="read", approval=True)]
    Agent(MODEL, tools, client=make_client(url, False), journal=journal).run(
        "Go.", run_id="r", limits=Limits(parallel=1)
    )


@pytest.mark.slow
def test_a_decision_survives_the_death_of_the_process_that_held_the_run(site):
    site.fake.add([use("p", "pay"), use("s", "slow")])
    assert was_killed(crashing.start(_die_after_approving, site.fake.url, site.journal))
    agent = site.library(noting("slow", effect="read"), noting("pay", site.paid, effect="read", approval=True))
    run = crashing.once_free(lambda: agent.resume("r"), crashing.patience_for(site.journal))
    assert (run.status, site.paid) == ("answered", ["pay"])


def test_the_service_answers_a_decision_while_a_write_is_running(site):
    started, go = threading.Event(), threading.Event()
    slow = tool(lambda: started.set() or go.wait(), name="slow", description="Write.", approval=True)
    client = site.serve(slow, paying(site))
    site.callback(go.set)
    ann, ops = client("ann"), client("ops")
    site.fake.add([use("s", "slow"), use("p", "pay", amount=5)])
    ann.rest(run_id := ann.start())
    ops.decide(run_id, "s")
    started.wait()
    events = ann.events(run_id)
    next(data for kind, data, _ in events if kind == "started")
    kept, lost = ops.decide(run_id, "p"), ops.decide(run_id, "p", False)
    assert (kept.status_code, kept.json()["status"], kept.json()["pending"]) == (200, "running", [])
    assert (lost.status_code, lost.json()["detail"]) == (409, "Call p was approved already, by ops.")
    assert next(data for kind, data, _ in events if kind == "decision")["id"] == "p"
    go.set()
    assert (list(events)[-1][1]["status"], site.paid) == ("answered", [5])
