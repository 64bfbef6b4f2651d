"""What a deploy, a second agent or a night's upkeep does to the runs that are under way."""

import math
import threading
from datetime import UTC, datetime

import pytest
from shopping import in_thread
from support import IMAGE, outcomes, store_of, text

from toolbound import Caller, DefinitionError, RunConflict, TransientError, tool
from toolbound._runtime import blocking
from toolbound.testing import call

OK, ANN = ("ok", None), Caller("ann")


@pytest.fixture
def paid():
    return []


@pytest.fixture
def deploy(one, journal, paid):
    def refund(order: int) -> str:
        """Refund an order. The gateway loses the answer for order 13."""
        paid.append(order)
        if order == 13:
            raise TransientError("The gateway timed out.")
        return "refunded"

    def agent(*names, name=None, **options):
        return one.agent([tool(refund, name=each, **options) for each in names], journal=journal, name=name)

    return agent


def turn(one, agent, *steps):
    one.fake.add(*steps)
    return agent.run("Go.", conversation="c", caller=ANN)


@pytest.mark.parametrize("between", [(), ("email",)], ids=["in one deploy", "in two"])
def test_an_unknown_write_holds_its_tool_under_a_new_name_and_no_other(one, deploy, between):
    turn(one, deploy("refund", "email"), call("refund", order=13), "Unsure.")
    if between:
        turn(one, deploy(*between), "Hello.")
    new = deploy("issue_refund", "email")
    assert outcomes(turn(one, new, call("email", order=1), "Sent.")) == [OK]
    run = turn(one, new, call("issue_refund", order=2))
    assert outcomes(run) == [("pending", "earlier_unknown")]
    new.approve(run.id, run.pending[0].id, by="ops")
    one.fake.add("Done.")
    new.resume(run.id)
    assert outcomes(turn(one, new, call("issue_refund", order=3), "Done.")) == [OK]


def test_an_approval_for_one_new_tool_lifts_no_doubt_of_another(one, deploy):
    turn(one, deploy("refund"), call("refund", order=13), "Unsure.")
    new = deploy("issue_refund", "email")
    run = turn(one, new, call("email", order=1))
    new.approve(run.id, run.pending[0].id, by="ops")
    assert turn(one, new, call("issue_refund", order=13)).calls[0].reason == "earlier_unknown"


def test_a_new_tool_beside_the_old_one_is_not_in_doubt(one, deploy):
    turn(one, deploy("refund"), call("refund", order=13), "Unsure.")
    assert outcomes(turn(one, deploy("refund", "email"), call("email", order=1), "Sent.")) == [OK]


def test_a_sub_agents_tool_can_be_renamed_too(one, journal, deploy):
    def parent(name):
        return one.agent([deploy(name).as_tool("clerk", "Refunds.")], journal=journal)

    turn(one, parent("refund"), call("clerk", prompt="Refund."), call("refund", order=13), "Unsure.", "Unsure.")
    run = turn(one, parent("issue_refund"), call("clerk", prompt="Again."), call("issue_refund", order=13))
    assert [each.reason for each in run.pending] == ["earlier_unknown"]


def test_a_waiting_call_is_not_asked_for_again_under_a_new_name(one, deploy):
    turn(one, deploy("refund", approval=True), call("refund", order=1))
    run = turn(one, deploy("issue_refund", approval=True), call("issue_refund", order=1), "It waits.")
    assert outcomes(run) == [("denied", "already_waiting")]


def test_a_call_whose_tool_is_gone_cannot_be_approved_and_can_be_denied(one, deploy):
    run, new = turn(one, deploy("refund", approval=True), call("refund", order=1)), deploy("issue_refund")
    with pytest.raises(DefinitionError, match="no tool `refund`"):
        new.approve(run.id, run.pending[0].id, by="ops")
    assert new.get(run.id).pending == run.pending
    new.deny(run.id, run.pending[0].id, by="ops")
    one.fake.add("Sorry.")
    assert outcomes(new.resume(run.id)) == [("denied", "not_approved")]


def test_an_approval_that_a_deploy_has_stranded_can_be_withdrawn(one, deploy, paid):
    run, new = turn(one, old := deploy("refund", approval=True), call("refund", order=1)), deploy("issue_refund")
    (waiting,) = run.pending
    old.approve(run.id, waiting.id, by="ops")
    with pytest.raises(RunConflict, match="approved already"):
        old.deny(run.id, waiting.id, by="ops")
    with pytest.raises(RunConflict, match=f"deny call {waiting.id}"):
        new.resume(run.id)
    new.deny(run.id, waiting.id, by="ops")
    one.fake.add("Sorry.")
    assert (outcomes(new.resume(run.id)), paid) == ([("denied", "not_approved")], [])


@pytest.mark.parametrize("was_approved", [False, True])
def test_a_call_whose_input_no_longer_fits_waits_to_be_edited(one, journal, deploy, was_approved):
    @tool(approval=True)
    def refund(order: int, why: str) -> str:
        """Refund an order."""
        return why

    run, new = (
        turn(one, old := deploy("refund", approval=True), call("refund", order=1)),
        one.agent([refund], journal=journal),
    )
    (waiting,) = run.pending
    if was_approved:
        old.approve(run.id, waiting.id, by="ops")
        assert "'why' is a required property" in new.resume(run.id).pending[0].cause
    with pytest.raises(DefinitionError, match="edit its input or deny it"):
        new.approve(run.id, waiting.id, by="ops")
    new.approve(run.id, waiting.id, by="ops", input={"order": 1, "why": "late"})
    one.fake.add("Done.")
    assert new.resume(run.id).calls[0].result == "late"


def test_another_agent_may_approve_a_run_and_not_resume_it(one, deploy, paid):
    run = turn(one, shop := deploy("refund", name="shop", approval=True), call("refund", order=1))
    staff = deploy("wipe", name="staff")
    assert staff.approve(run.id, run.pending[0].id, by="ops").status == "running"
    with pytest.raises(RunConflict, match="belongs to the agent `shop`"):
        staff.resume(run.id)
    one.fake.add("Done.")
    assert (shop.resume(run.id).text, paid) == ("Done.", [1])


@pytest.mark.parametrize("prompt", ["你好", [text("What is this?"), IMAGE]])
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_run_knows_its_agent_its_prompt_and_its_start(one, journal, prompt, is_stored):
    agent = one.agent(journal=journal if is_stored else None, name="店", version="1.2")
    one.fake.add("Hello.", "Hello.")
    first, before = agent.run("Hi."), datetime.now(UTC)
    run = agent.run(prompt, after=first)
    for each in [run, one.agent(journal=journal).get(run.id)] if is_stored else [run]:
        assert (each.agent, each.version, each.prompt, each.started) == ("店", "1.2", prompt, run.started)
    assert before <= run.started <= datetime.now(UTC)


@pytest.mark.parametrize("options", [{"name": ""}, {"name": "a\nb"}, {"version": 2}])
def test_a_name_and_a_version_are_printable_text(one, options):
    with pytest.raises(DefinitionError, match="1 to 200 printable"):
        one.agent(**options)


def pruned(agent):
    return blocking(store_of(agent).prune(math.inf))


def test_prune_and_forget_keep_an_unsettled_write_until_it_is_settled(one, deploy):
    run = turn(one, agent := deploy("refund"), call("refund", order=13), "Unsure.")
    one.fake.add("Hello.")
    agent.run("Hi.", caller=ANN)
    for what in {"conversation": "c"}, {"caller": ANN}:
        with pytest.raises(RunConflict, match="Conversation c has a write"):
            agent.forget(**what)
    assert (len(list(agent.runs())), pruned(agent), [each.id for each in agent.runs()]) == (2, 1, [run.id])
    agent.settle(run.id, run.calls[0].id, happened=True, by="ops")
    assert pruned(agent) == 1


def test_forget_keeps_a_write_that_is_out_unless_it_is_forced(one, deploy):
    turn(one, agent := deploy("refund", external=True), call("refund", order=1))
    with pytest.raises(RunConflict, match="force"):
        agent.forget(conversation="c")
    assert (agent.forget(conversation="c", force=True), list(agent.runs())) == (1, [])


def test_forget_keeps_a_write_that_is_running(one, journal):
    started, go = threading.Event(), threading.Event()
    agent = one.agent([tool(lambda: started.set() or go.wait(60), name="slow", description="Slow.")], journal=journal)
    running = in_thread(turn, one, agent, call("slow"), "Done.")
    assert started.wait(60)
    with pytest.raises(RunConflict, match="running"):
        agent.forget(caller=ANN)
    go.set()
    assert (running.result().text, agent.forget(caller=ANN)) == ("Done.", 1)
