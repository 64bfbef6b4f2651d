"""The gate sees the whole conversation: earlier runs, other branches, and what a trim has dropped."""

import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from crashing import die_in_a_write, start
from serving import until
from shopping import Pause
from support import FOUND, SEARCH, SEARCHING, assistant, outcomes, result, store_of, use, user

from toolbound import TransientError, history, tool
from toolbound._runtime import blocking
from toolbound.testing import HttpError, Reply, call

OK, REPEAT = ("ok", None), "repeated_write"


@pytest.fixture(params=["journal", "memory"])
def where(request, journal):
    return journal if request.param == "journal" else None


def reasons(run):
    return [call.reason for call in run.calls]


@pytest.mark.parametrize("how", ["conversation", "after it was set aside", "on another branch"])
def test_a_write_that_died_with_its_process_holds_the_next(one, journal, how):
    agent = one.agent(journal=journal)
    one.fake.add("Hello.", call("order", qty=1), call("order", qty=2))
    first = agent.run("Hi.", conversation="c")
    start(die_in_a_write, one.fake.url, journal).join()
    store = store_of(agent)
    until(lambda: blocking(store.due(before=math.inf)))
    if how == "after it was set aside":
        blocking(store.set_aside("dead"))
    place = {"conversation": "c"} if how == "conversation" else {"after": "dead" if "aside" in how else first}
    assert (outcomes(agent.run("Go on.", **place)), one.shop.orders) == ([("pending", "earlier_unknown")], [])


@pytest.mark.parametrize("how", ["after", "history"])
def test_a_write_that_an_outage_kept_from_the_user_is_not_repeated(both, where, how):
    agent = both.agent(journal=where)
    both.fake.add(call("order"), *[HttpError(529)] * 6, [call("order", qty=2), call("order")], "Done.")
    run = both.ask(agent)
    for _ in range(2):
        run = both.ask(agent, **{how: run if how == "after" else run.messages})
    assert (reasons(run), both.shop.orders) == ([None, REPEAT], [("A", 1), ("A", 2)])


@pytest.mark.parametrize("how", ["after", "history"])
def test_the_same_write_after_an_answer_is_a_new_one(both, where, how):
    agent = both.agent(journal=where)
    both.fake.add(*[call("order"), "Done."] * 2)
    first = both.ask(agent)
    assert outcomes(both.ask(agent, **{how: first if how == "after" else first.messages})) == [OK]


def test_a_second_branch_makes_its_own_writes_and_not_the_firsts(both, where):
    agent = both.agent(journal=where)
    both.fake.add("Hello.", call("order"), "Done.", [call("order", qty=2), call("order")], "Done.")
    root = both.ask(agent)
    both.ask(agent, after=root)
    assert (reasons(both.ask(both.agent(journal=where), after=root)), len(both.shop.orders)) == ([None, REPEAT], 2)


def test_of_branches_that_reach_the_same_write_at_once_one_makes_it(one, where, monkeypatch):
    made, together = [], threading.Barrier(4, timeout=100)
    refund = tool(lambda: made.append(1), name="refund", description="Refund.")

    async def meet(*_, spend):
        if spend:
            together.wait()

    # The rate is spent between the first look at the conversation and the record of the start.
    monkeypatch.setattr("toolbound._tools.guard.Guard.require_rate", meet)
    one.fake.add("Hello.")
    one.fake._then = lambda request: "Done." if request.results else call("refund")
    root, agents = one.agent(journal=where).run("Hi."), [one.agent([refund], journal=where) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda agent: agent.run("Refund.", after=root), agents))
    assert (made, sorted(str(reasons(run)[0]) for run in runs)) == ([1], ["None", REPEAT, REPEAT, REPEAT])


def side_by_side(one, agent, root, first, *second):
    """Two branches. The second starts while the first is at work, so it does not pass a run that waits."""
    one.fake.add(pause := Pause(first), *second)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(agent.run, "Go on.", after=root)
        assert pause.reached.wait(60)
        quick = agent.run("Go on.", after=root)
        pause.go.set()
        return slow.result(), quick


def test_a_call_that_was_approved_before_another_branch_made_it_waits_again(one, journal):
    made = []
    agent = one.agent(
        [tool(lambda: made.append(1), name="refund", description="Refund.", approval=True)], journal=journal
    )
    one.fake.add("Hello.")
    branches = side_by_side(one, agent, agent.run("Hi."), use("p", "refund"), use("p", "refund"))
    first, second = [agent.approve(run.id, "p", by="ops") for run in branches]
    one.fake.add("Done.", "Done.")
    agent.resume(first.id)
    assert ([call.reason for call in agent.resume(second.id).pending], made) == ([REPEAT], [1])
    agent.approve(second.id, "p", by="ops")
    assert (agent.resume(second.id).text, made) == ("Done.", [1, 1])


def saved(messages):
    return json.loads(json.dumps(messages))


def lost():
    raise TransientError


@pytest.mark.parametrize(
    ("reply", "doubt", "between"),
    [
        (call("send"), "earlier_unknown", saved),
        ([SEARCHING, FOUND, call("lookup")], "untrusted_content", saved),
        (call("fetch"), "untrusted_content", saved),
    ],
)
def test_what_a_trim_drops_leaves_its_doubt_behind(one, reply, doubt, between):
    fetch = tool(lambda: "page", name="fetch", description="Fetch.", effect="read", untrusted=True)
    agent = one.agent([tool(lost, name="send", description="Send."), fetch, one.shop.lookup, SEARCH])
    one.fake.add(reply, "Hm.", "Two.", "Three.", "Four.", call("send"), "No.")
    messages = agent.run("Two?", after=agent.run("One?")).messages
    for _ in range(2):
        messages = agent.run("And?", history=between(history.trim(messages, max_tokens=0))).messages
    run = one.ask(agent, history=saved(history.trim(messages, max_tokens=0)))
    assert (outcomes(run), "One?" in json.dumps(run.messages)) == ([("denied", doubt)], False)


def test_a_trim_of_unanswered_turns_does_not_free_their_write(one):
    agent = one.agent()
    one.fake.add(call("order"), call("lookup"), *[HttpError(400)] * 3, call("order"), "No.")
    run = agent.run("Go.")
    for _ in range(3):
        run = agent.run("Again.", history=history.trim(saved(run.messages), max_tokens=0))
    assert (json.dumps(run.messages).count('"order"'), reasons(run)) == (1, [REPEAT])


def test_a_trim_of_a_call_that_a_crash_left_without_a_result_keeps_its_doubt(one):
    trimmed = history.trim([user("a"), assistant(use("w", "order")), user("b"), assistant("Hm.")], max_tokens=0)
    one.fake.add(call("order"), "No.")
    assert reasons(one.ask(one.agent(), history=saved(trimmed))) == ["earlier_unknown"]


def test_a_trimmed_history_can_be_added_to(one):
    fetch = tool(lambda: "page", name="fetch", description="Fetch.", effect="read", untrusted=True)
    rounds = [m for name in ("order", "lookup") for m in (assistant(use(name, name)), user(result(name)))]
    kept = history.trim([user("a"), *rounds], max_tokens=0)
    kept += [assistant("Ordered.")]
    one.fake.add(*[call("order"), "Done."] * 2)
    agent = one.agent([*one.shop.tools, fetch])
    assert reasons(one.ask(agent, history=kept)) == [None]
    kept += [
        user("b"),
        assistant(use("f", "fetch")),
        user(result("f")),
        assistant("Read."),
        user("c"),
        assistant("Yes."),
    ]
    twice = history.trim(history.trim(kept, max_tokens=0), max_tokens=0)
    assert reasons(one.ask(agent, history=twice)) == ["untrusted_content"]


def test_one_approval_past_an_unknown_outcome_does_not_make_two_writes(one, journal):
    made = []
    refund = tool(lambda order: lost() if order == 1 else made.append(order), name="refund", description="Refund.")
    agent = one.agent([refund], journal=journal)
    one.fake.add(call("refund", order=1), "Hm.", use("p", "refund", order=2), call("refund", order=2))
    one.fake.add("Done.", "Done.")
    root = agent.run("Refund.")
    approved = agent.approve(agent.run("Next.", after=root).id, "p", by="ops")
    twin = agent.run("Next.", after=root)
    resumed = agent.resume(approved.id)
    assert (outcomes(twin), outcomes(resumed), made) == ([("denied", "already_waiting")], [OK], [2])


@pytest.mark.parametrize("stop_reason", ["refusal", "max_tokens"])
@pytest.mark.parametrize("turns_before", [0, 1])
def test_text_that_was_refused_or_cut_off_is_no_answer_in_a_history(one, stop_reason, turns_before):
    agent = one.agent()
    one.fake.add(call("order", qty=1), *[HttpError(404)] * turns_before, Reply("I have", stop_reason=stop_reason))
    messages = []
    for _ in range(turns_before + 1):
        messages = one.ask(agent, history=messages).messages
    one.fake.add(call("order", qty=1), "It was ordered before.")
    assert (reasons(one.ask(agent, history=saved(messages))), len(one.shop.orders)) == ([REPEAT], 1)


def test_messages_without_a_doubt_get_no_note(one):
    run = one.play(call("lookup"), call("order", qty=1), "Ordered.")
    assert (type(run.messages), len(run.messages)) == (list, 6) and "Automatic note" not in str(run.messages)
