"""A compaction lists the writes from the record, and waits for a summary that it can trust."""

import json

import pytest
from windowed import said, serve, talk

from toolbound import Limits, TransientError, tool
from toolbound.testing import HttpError, Reply, call

SMALL, NO_WINDOW = Limits(context=3000), 10**9
ASK = call("clerk", prompt="See to it.")


@tool(sensitive=["card"])
def refund(order: int, card: str = "") -> str:
    """Refund."""
    if order == 13:
        raise TransientError("The gateway timed out.")
    return "refunded"


def script(one, *steps):
    steps = iter(steps)
    return serve(one, NO_WINDOW, answer=lambda request: next(steps, "Done."))


def listed(run):
    texts = [block["text"] for block in run.messages[0]["content"] if "own record of the writes" in block["text"]]
    return [line for text in texts for line in text.split("\n")[1:]]


def chat(one, agent, **place):
    """Talk for long enough that the start is compacted away more than once."""
    run = agent.run("Chat.", **place)
    for _ in range(8):
        run = one.ask(agent, "word " * 600, after=run)
    return run


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize(
    ("inside", "lines"),
    [
        ([call("refund", order=7, card="6222"), HttpError(400)], ['- made: refund {"order": 7, "card": "***"}']),
        ([call("refund", order=13), "Unsure."], ['- outcome unknown: refund {"order": 13}']),
        (["There is nothing to do."], []),
    ],
)
def test_a_sub_agents_writes_are_listed_and_its_call_is_not(one, journal, is_stored, inside, lines):
    clerk = one.agent([refund]).as_tool("clerk", "Refunds.")
    agent = one.agent([clerk], limits=SMALL, journal=journal if is_stored else None)
    model = script(one, ASK, *inside)
    assert listed(chat(one, agent)) == lines and len(model.summaries) > 1


@pytest.mark.parametrize(("happened", "lines"), [(True, ['- made: refund {"order": 13}']), (False, [])])
def test_a_write_that_was_settled_since_the_last_list_is_listed_as_it_is_now(one, journal, happened, lines):
    agent = one.agent([refund], limits=SMALL, journal=journal)
    script(one, call("refund", order=13))
    unsure = agent.run("Refund.", conversation="c")
    assert listed(chat(one, agent, conversation="c")) == ['- outcome unknown: refund {"order": 13}']
    agent.settle(unsure.id, unsure.calls[0].id, happened=happened, by="ops")
    run = chat(one, agent, conversation="c")
    assert listed(run) == lines and "unknown" not in said(run.messages[0])


def test_a_call_that_waited_is_listed_with_its_outcome(one, journal):
    agent = one.agent(
        [tool(lambda: "signed", name="sign", description="Sign.", approval=True)], limits=SMALL, journal=journal
    )
    script(one, call("sign"))
    waiting = agent.run("Sign.", conversation="c")
    (line,) = listed(chat(one, agent, conversation="c"))
    assert line.startswith("- was waiting")
    agent.approve(waiting.id, waiting.pending[0].id, by="ops")
    agent.resume(waiting.id)
    assert listed(chat(one, agent, conversation="c")) == ["- made: sign {}"]


def test_the_writes_of_a_history_from_outside_stay_listed(one, journal):
    script(one, call("refund", order=1))
    compacted = chat(one, one.agent([refund], limits=SMALL))
    script(one, call("refund", order=2))
    history = json.loads(said(one.agent([refund]).run("Again.", after=compacted).messages))
    script(one, call("refund", order=3))
    run = chat(one, one.agent([refund], limits=SMALL, journal=journal), history=history)
    assert listed(run) == [f'- made: refund {{"order": {n}}}' for n in (1, 2, 3)]


@pytest.mark.parametrize("failure", [HttpError(400), Reply("The user's co", stop_reason="max_tokens"), Reply("")])
def test_a_summary_that_fails_loses_no_turn_and_is_tried_again(one, journal, failure):
    summaries = iter([failure] * 2)
    model = serve(
        one, NO_WINDOW, summary=lambda request: next(summaries, f"Has the code: {'QK-4471' in said(request)}.")
    )
    agent = one.agent(limits=SMALL, journal=journal)
    runs = [agent.run("My code is QK-4471.", conversation="c")]
    while len(model.summaries) < 3:
        assert "QK-4471" in said(runs[-1].messages)
        runs.append(one.ask(agent, "word " * 600, conversation="c"))
    assert "Has the code: True." in said(runs[-1].messages) and {run.status for run in runs} == {"answered"}
    assert agent.conversation("c").usage.total_tokens == model.spent


def test_once_the_turns_no_longer_fit_they_go_without_a_summary(one):
    model = serve(one, 6000, summary=HttpError(400))
    run = talk(one, one.agent(limits=SMALL), 40)
    assert run.status == "answered" and "were dropped" in said(run.messages[0]) and max(model.taken) > 5000


@pytest.mark.parametrize(("happened", "lines"), [(False, []), (True, ['- made: refund {"order": 13}'])])
def test_a_listed_write_follows_its_settlement_through_a_history(one, journal, happened, lines):
    script(one, call("refund", order=13), "Unsure.")
    agent = one.agent([refund], limits=SMALL, journal=journal)
    first = agent.run("Refund.")
    last = chat(one, agent, after=first)
    agent.settle(first.id, first.calls[0].id, happened=happened, by="ops")
    messages = json.loads(json.dumps(agent.get(last.id).messages))
    assert listed(chat(one, one.agent([refund], limits=SMALL), history=messages)) == lines


def test_a_run_does_not_pay_for_a_failing_summary_every_round(one):
    read = tool(lambda n: f"{n} " + "word " * 300, name="read", description="Read.", effect="read")
    steps = iter([call("read", n=n) for n in range(14)])
    cut = Reply("So far", stop_reason="max_tokens")
    model = serve(one, NO_WINDOW, answer=lambda request: next(steps, "Done."), summary=cut)
    assert one.agent([read], limits=Limits(context=3000, rounds=30)).run("Go.").text == "Done."
    assert 2 <= len(model.summaries) <= 3
