"""A real process is killed after each of its commits and effects. The application then does the same again."""

import itertools
import time
from contextlib import ExitStack

import killing
import pytest
from crashing import once_free, patience_for
from killing import Till, was_killed
from shopping import in_thread, late_results, until
from support import assert_continuable, outcomes, sql
from windowed import said

from toolbound import Limits
from toolbound.testing import FakeClaude, call


def model(request):
    """Calls the tool that a prompt such as "pay 5" names, and answers anything else."""
    last = request["messages"][-1]["content"]
    match (last if isinstance(last, str) else last[-1].get("text", "")).split():
        case ["pay" | "refund" | "ship" as name, amount]:
            return call(name, amount=int(amount))
    return "Done."


@pytest.fixture
def tills(journal, tmp_path):
    """An endless supply, each with a conversation and a model of its own."""

    def supply():
        for number in itertools.count():
            fakes[f"c{number}"] = fake = stack.enter_context(FakeClaude(then=model))
            till = Till(fake.url, journal, tmp_path, f"c{number}")
            stack.enter_context(till.open())
            yield till, fake

    fakes = {}
    with ExitStack() as stack:
        yield supply()
    assert [fake.rejections for fake in fakes.values() if fake.rejections] == []


def again(till, action):
    return once_free(lambda: action(till), patience_for(till.journal))


def killed_at_each_step(tills, action, prepare=lambda till: None):
    """All are killed before any is recovered, so that on PostgreSQL their leases run out together."""
    crashed = []
    for step, (till, _) in enumerate(tills):
        prepare(till)
        crashed.append(till)
        if not was_killed(till.start(action, step)):
            break
    assert len(crashed) > 4
    return [(till, again(till, action)) for till in crashed]


def transcript_of(till):
    """The conversation must take another turn, with no run unfinished and no letter unread."""
    last = till.say("last", "Bye.")
    assert last.text == "Done."
    assert_continuable(last)
    stored = till.agent.conversation(till.name)
    assert {run.status for run in stored.runs} <= {"answered", "stopped"}
    unread = "SELECT 1 FROM inbox i JOIN conversations c ON c.number = i.conversation WHERE reader IS NULL AND c.id = ?"
    assert not sql(till.agent, unread, till.name)
    return {"messages": stored.messages}


def assert_paid_as_recorded(till, amount):
    calls = [call for run in till.agent.conversation(till.name).runs for call in run.calls]
    (outcome,) = [call.outcome for call in calls if call.input == {"amount": amount} and call.outcome != "not_run"]
    assert till.paid.count(amount) in {"ok": [1], "unknown": [0, 1]}[outcome]
    return outcome


@pytest.mark.parametrize("is_passed", [False, True])
@pytest.mark.slow
def test_an_edited_approval_and_its_late_result(tills, is_passed):
    def prepare(till):
        till.say("first", "refund 500")
        if is_passed:
            till.say("second", "Hello?")

    seen = set()
    for till, run in killed_at_each_step(tills, killing.approve_300, prepare):
        assert (run.status, run.calls[0].asked, 500 in till.paid) == ("answered", {"amount": 500}, False)
        seen.add((outcome := assert_paid_as_recorded(till, 300), len(till.paid)))
        transcript = transcript_of(till)
        assert len(late_results(transcript)) == is_passed
        assert said(transcript).count("receipt for 300") == (outcome == "ok")
    assert seen == {("ok", 1), ("unknown", 0), ("unknown", 1)}


@pytest.mark.slow
def test_an_external_write_is_handed_out_once_and_answered_once(tills):
    for till, run in killed_at_each_step(tills, killing.ship):
        assert (run.status, outcomes(run), till.paid) == ("answered", [("ok", None)], [])
        query = "SELECT 1 FROM entries e JOIN runs r ON r.number = e.run WHERE r.id = ? AND e.body LIKE ?"
        assert len(sql(till.agent, query, run.id, '%"kind":"handed_out"%')) == 1
        assert said(transcript_of(till)).count("SF-1") == 1


@pytest.mark.slow
def test_a_settlement_lifts_the_doubt_and_is_told_once(tills):
    for till, run in killed_at_each_step(tills, killing.settle_and_pay, lambda till: till.say("first", "pay 13")):
        assert (run.status, outcomes(till.agent.get(till.first))) == ("answered", [("ok", "settled")])
        assert_paid_as_recorded(till, 2)
        assert (till.paid.count(13), said(transcript_of(till)).count("bank says 4711")) == (1, 1)


@pytest.mark.parametrize(("name", "outcome"), [("refund", "denied"), ("ship", "unknown")])
@pytest.mark.slow
def test_an_expiry_is_told_once(tills, name, outcome):
    def prepare(till):
        till.say("first", f"{name} 500", limits=Limits(wait=0.001))
        time.sleep(0.002)

    for till, run in killed_at_each_step(tills, killing.chat_and_resume, prepare):
        assert (run.status, outcomes(run), till.paid) == ("answered", [(outcome, "expired")], [])
        transcript = said(transcript_of(till))
        assert (transcript.count(said(run.calls[0].result)), transcript.count("Hello?")) == (1, 1)


def has_posted(till):
    return sql(till.agent, "SELECT 1 FROM inbox WHERE name = ?", f"{till.name}-second")


def test_the_run_that_another_process_has_joined_is_killed(tills):
    def join_before_the_reply(till):
        def reply(request):
            joins[till] = in_thread(killing.change_to_300, till)
            until(lambda: has_posted(till))
            return model(request)

        return reply

    joins, crashed = {}, []
    for step, (till, fake) in enumerate(tills):
        fake.add(join_before_the_reply(till))
        crashed.append(till)
        if not was_killed(till.start(killing.ask_for_500, step)):
            break
    assert len(joins) > 4
    for till in crashed:
        # Once a message has joined, its sender gets an answer with no help from the process that died.
        if till not in joins:
            again(till, killing.ask_for_500)
        assert joins[till].result(90).text == "Done."
        again(till, killing.ask_for_500)
        assert_paid_as_recorded(till, 300)
        transcript = said(transcript_of(till))
        assert (transcript.count("pay 500"), transcript.count("pay 300"), 500 in till.paid) == (1, 1, False)


def test_the_process_that_joins_is_killed(tills):
    def join_before_the_reply(till, step):
        def reply(request):
            joins[till] = process = till.start(killing.change_to_300, step)
            until(lambda: has_posted(till) or not process.is_alive())
            return model(request)

        return reply

    joins, seen = {}, set()
    for step, (till, fake) in enumerate(tills):
        fake.add(join_before_the_reply(till, step))
        killing.ask_for_500(till)
        if not was_killed(joins[till]):
            break
    for till in joins:
        # A message that was stored is read although its sender is gone. One that was not is sent again.
        seen.add(was_stored := bool(has_posted(till)))
        assert till.paid == [300 if was_stored else 500]
        assert (again(till, killing.change_to_300).id == till.first) == was_stored
        assert (till.paid.count(300), said(transcript_of(till)).count("pay 300")) == (1, 1)
    assert seen == {False, True}
