"""Conversations by id: going on, taking turns, reading, pruning and forgetting."""

import asyncio
import json
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from crashing import once_free, patience_for, start, take_turns
from serving import until
from support import BINDING_MODEL, MODEL, THOUGHT, outcomes, sql, store_of, use, user

from toolbound import AsyncAgent, Caller, DefinitionError, RunConflict, RunNotFound, Usage, tool
from toolbound._core.state import fold
from toolbound._journal import reading
from toolbound._runtime import blocking
from toolbound.testing import HttpError, Reply, call

ANN, BOB = Caller("ann"), Caller("bob")


def prompts(messages):
    return [m["content"] for m in messages if m["role"] == "user" and isinstance(m["content"], str)]


def listed(harness, agent, **selection):
    async def collect():
        return [run.id async for run in agent.runs(**selection)]

    return harness.wait(collect()) if harness.asynchronous else [run.id for run in agent.runs(**selection)]


def queued(agent):
    return sql(agent, "SELECT count(*) FROM queue")[0][0]


class Gate:
    """A reply that the model gives only once the test lets it."""

    def __init__(self, reply="Done."):
        self.reached, self.open, self._reply = threading.Event(), threading.Event(), reply

    def __call__(self, request):
        self.reached.set()
        assert self.open.wait(100)
        return self._reply


def test_a_conversation_goes_on_from_its_end_in_any_agent(every, journal):
    every.fake.add(call("lookup"), "七件。", "Still seven.")
    first = every.ask(every.agent(journal=journal, system="Be brief."), "几件？", conversation="聊天-42", caller=ANN)
    agent = every.agent(journal=journal)
    second = every.ask(agent, "Sure?", conversation="聊天-42", caller=Caller("ann", "new"))
    assert (every.requests[-1]["messages"], every.requests[-1]["system"]) == (
        [*first.messages, user("Sure?")],
        "Be brief.",
    )
    assert (second.conversation, second.caller.scopes, second.model) == ("聊天-42", {"new"}, MODEL)

    whole = every.wait(agent.conversation("聊天-42"))
    assert (whole.id, whole.caller.id, whole.messages) == ("聊天-42", "ann", second.messages)
    assert [(run.id, run.messages) for run in whole.runs] == [(run.id, run.messages) for run in (first, second)]
    assert whole.usage == first.usage + second.usage != Usage()


@pytest.mark.parametrize("stored", [True, False])
def test_every_run_has_a_conversation_and_after_stays_in_it(one, journal, stored):
    agent = one.agent(journal=journal if stored else None)
    one.fake.add(*["Done."] * 3)
    first, other = agent.run("a"), agent.run("b")
    assert agent.run("c", after=first).conversation == first.conversation != other.conversation


def test_a_branch_becomes_the_end(both, journal):
    agent = both.agent(journal=journal)
    both.fake.add(*["Done."] * 4)
    first = both.ask(agent, "a", conversation="c")
    both.ask(agent, "b", conversation="c")
    both.ask(agent, "branch", after=first.id)
    assert prompts(both.ask(agent, "d", conversation="c").messages) == ["a", "branch", "d"]
    assert len(both.wait(agent.conversation("c")).runs) == 4


@pytest.mark.parametrize(("owner", "intruder"), [(ANN, BOB), (ANN, None), (None, BOB)])
def test_another_callers_conversation_is_refused(one, journal, owner, intruder):
    agent = one.agent(journal=journal)
    one.fake.add(HttpError(400))
    failed = agent.run("a", conversation="c", caller=owner)
    with pytest.raises(RunConflict, match="belongs to another caller"):
        agent.run("b", conversation="c", caller=intruder)
    assert (agent.get(failed.id).reason, len(list(agent.runs())), queued(agent)) == ("api_error", 1, 0)


def test_a_history_can_only_start_a_conversation(one, journal):
    agent, history = one.agent(journal=journal), [user("old"), {"role": "assistant", "content": "Yes."}]
    one.fake.add("Done.", "Done.")
    agent.run("a", conversation="c", history=history)
    with pytest.raises(RunConflict, match="history= is only for a new one"):
        agent.run("b", conversation="c", history=history)
    assert prompts(agent.run("b", conversation="c").messages) == ["old", "a", "b"]


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"conversation": "c", "after": "r"}, "not both"),
        ({"conversation": ""}, "1 to 200 printable"),
        ({"conversation": "a\nb"}, "1 to 200 printable"),
        ({"conversation": 42}, "1 to 200 printable"),
        ({"conversation": "c", "if_busy": "wait"}, "if_busy must be"),
        ({"if_busy": "refuse"}, "goes with conversation="),
    ],
)
def test_misuse_is_refused(one, journal, options, says):
    with pytest.raises(DefinitionError, match=says):
        one.agent(journal=journal).run("Go.", **options)


def test_without_a_journal_there_is_no_conversation_by_id(one):
    agent = one.agent()
    for attempt in (
        lambda: agent.run("Go.", conversation="c"),
        lambda: agent.conversation("c"),
        lambda: [*agent.runs()],
    ):
        with pytest.raises(DefinitionError, match="needs a journal"):
            attempt()


@pytest.mark.parametrize("name", ["nope", "' OR 1=1 --", "a\x00\ud83c"])
def test_an_unknown_conversation_is_not_found(one, journal, name):
    agent = one.agent(journal=journal)
    with pytest.raises(RunNotFound, match="no conversation"):
        agent.conversation(name)
    assert ([*agent.runs(conversation=name)], agent.forget(conversation=name), agent.forget(caller=name)) == ([], 0, 0)


def test_a_repeated_request_adds_no_turn(one, journal):
    agent = one.agent(journal=journal)
    one.fake.add("One.", "Two.")
    agent.run("a", conversation="c", run_id="r")
    agent.run("b", conversation="c")
    assert (agent.run("a", conversation="c", run_id="r").text, len(agent.conversation("c").runs)) == ("One.", 2)
    with pytest.raises(RunConflict, match="is taken"):
        agent.run("a", conversation="other", run_id="r")


def test_runs_queue_in_order_of_arrival_and_others_do_not_wait(one, journal):
    agents, gate = [one.agent(journal=journal) for _ in range(2)], Gate()
    one.fake.add(gate, *["Done."] * 6)
    with ThreadPoolExecutor(6) as pool:
        pool.submit(agents[0].run, "0", conversation="c")
        gate.reached.wait()
        for n in range(1, 6):
            last = pool.submit(agents[n % 2].run, str(n), conversation="c")
            until(lambda n=n: queued(agents[0]) == n)
        with pytest.raises(RunConflict, match="is busy"):
            agents[1].run("no", conversation="c", if_busy="refuse")
        assert agents[1].run("x", conversation="other", if_busy="refuse").text == "Done."
        gate.open.set()
    assert (prompts(last.result().messages), queued(agents[0])) == (list("012345"), 0)


def test_tasks_that_are_started_together_keep_their_order(one, journal):
    async def main():
        async with AsyncAgent(MODEL, client=one.fake.async_client(), journal=journal) as agent:
            return await asyncio.gather(*(agent.run(str(n), conversation="c") for n in range(10)))

    one.fake.add(*["Done."] * 10)
    assert prompts(asyncio.run(main())[-1].messages) == list("0123456789")


def test_the_same_request_queued_twice_runs_once(one, journal):
    agent, gate = one.agent(journal=journal), Gate()
    one.fake.add(gate, "Once.")
    with ThreadPoolExecutor(3) as pool:
        pool.submit(agent.run, "0", conversation="c")
        gate.reached.wait()
        twins = [pool.submit(agent.run, "1", conversation="c", run_id="r") for _ in range(2)]
        until(lambda: queued(agent) == 2)
        gate.open.set()
    assert ([twin.result().text for twin in twins], len(one.requests), queued(agent)) == (["Once."] * 2, 2, 0)


def test_a_queued_run_that_is_cancelled_leaves_no_trace(one, journal):
    gate = Gate()

    async def main():
        async with AsyncAgent(MODEL, client=one.fake.async_client(), journal=journal) as agent:
            tasks = [asyncio.create_task(agent.run(prompt, conversation="c")) for prompt in "abc"]
            await asyncio.to_thread(until, lambda: gate.reached.is_set() and queued(agent) == 2)
            tasks[1].cancel()
            await asyncio.wait([tasks[1]])
            gate.open.set()
            return await tasks[2]

    one.fake.add(gate, "Done.")
    assert prompts(asyncio.run(main()).messages) == ["a", "c"]


def test_processes_take_turns(one, journal):
    one.fake.add(*["Done."] * 20)
    processes = [start(take_turns, one.fake.url, journal, name, 5) for name in "abcd"]
    assert [process.join() or process.exitcode for process in processes] == [0] * 4
    assert [len(request["messages"]) for request in one.requests] == list(range(1, 40, 2))


def test_neither_a_dead_owner_nor_a_dead_place_in_the_queue_blocks_it(one, journal):
    agent, gate = one.agent(journal=journal), Gate()
    one.fake.add(gate, "Done.")
    processes = [start(take_turns, one.fake.url, journal, "a", 1)]
    gate.reached.wait()
    processes.append(start(take_turns, one.fake.url, journal, "b", 1))
    until(lambda: queued(agent) == 1)
    for process in reversed(processes):
        os.kill(process.pid, signal.SIGKILL)
        process.join()
    gate.open.set()
    run = once_free(lambda: agent.run("c", conversation="c", if_busy="refuse"), patience_for(journal))
    assert (prompts(run.messages), [run.reason for run in agent.runs()]) == (["a0", "c"], [None, "cancelled"])


def test_runs_are_listed_newest_first(both, journal, monkeypatch):
    monkeypatch.setattr("toolbound._journal.store._PAGE", 2)
    agent = both.agent([tool(lambda: "bought", name="buy", description="Buy.", approval=True)], journal=journal)
    both.fake.add("Done.", "Done.", HttpError(400), use("p", "buy"), use("p", "buy"))
    for run_id, conversation, caller in zip("abcde", "xyxyz", [ANN, BOB, ANN, BOB, None], strict=True):
        both.ask(agent, run_id=run_id, conversation=conversation, caller=caller)
    both.wait(agent.approve("d", "p", by="ops"))
    selections = [{}, {"caller": ANN}, {"caller": "bob"}, {"conversation": "x"}, {"status": "waiting"}]
    selections += [{"status": "running"}, {"status": "answered", "caller": "ann"}]
    assert ["".join(listed(both, agent, **each)) for each in selections] == ["edcba", "ca", "db", "ca", "e", "d", "a"]
    with pytest.raises(DefinitionError, match="status must be"):
        agent.runs(status="done")


def test_forgetting_erases_whole_conversations_and_no_others(both, journal):
    agent = both.agent([tool(lambda: "bought", name="buy", description="Buy.", approval=True)], journal=journal)
    both.fake.add("Done.", "Done.", call("buy"), "Done.", "Done.", "Anew.")
    for run_id, conversation, caller in zip("abcde", "xxyzw", [ANN, ANN, ANN, BOB, BOB], strict=True):
        both.ask(agent, run_id=run_id, conversation=conversation, caller=caller)
    assert (both.wait(agent.forget(caller=ANN)), both.wait(agent.forget(conversation="z"))) == (3, 1)
    assert (listed(both, agent), sql(agent, "SELECT count(DISTINCT run) FROM entries")) == (["e"], [(1,)])
    assert prompts(both.ask(agent, "new", conversation="x", caller=BOB).messages) == ["new"]
    for options in ({}, {"conversation": "w", "caller": BOB}):
        with pytest.raises(DefinitionError, match="either a conversation or a caller"):
            both.wait(agent.forget(**options))


def test_a_run_that_is_forgotten_as_it_runs_makes_no_write(one, journal):
    agent = one.agent(journal=journal)
    one.fake.add(lambda request: agent.forget(conversation="c") and call("order"))
    with pytest.raises(RunNotFound, match="erased"):
        agent.run("Go.", conversation="c")
    assert (one.shop.orders, sql(agent, "SELECT count(*) FROM entries")) == ([], [(0,)])


def test_pruning_leaves_a_conversation_whole_or_not_at_all(one, journal):
    agent = one.agent(journal=journal)
    one.fake.add(*["Done."] * 5)
    for name in ("old", "old", "live", "live"):
        last = agent.run(name, conversation=name)
    sql(agent, "UPDATE runs SET updated = 0 WHERE id <> ?", last.id)
    assert [blocking(store_of(agent).prune(time.time() - 100, dry_run=dry)) for dry in (True, False, False)] == [
        2,
        2,
        0,
    ]
    assert prompts(one.agent(journal=journal).run("on", conversation="live").messages) == ["live", "live", "on"]


def test_a_run_from_elsewhere_is_continued_with_its_history_and_doubts(one, journal):
    one.fake.add(call("order"), Reply("Half", stop_reason="max_tokens"), call("order"))
    first = pickle.loads(pickle.dumps(one.agent().run("a", caller=ANN)))
    agent = one.agent(journal=journal)
    second = agent.get(agent.run("b", after=first).id)
    assert (second.messages[:4], second.caller, second.conversation) == (first.messages[:4], ANN, first.conversation)
    assert outcomes(second) == [("pending", "repeated_write")]


def test_each_run_reads_back_as_it_was_though_a_later_one_dropped_the_thinking(one, journal):
    agent = one.agent(model=BINDING_MODEL, journal=journal)
    rejection = HttpError(400, "Invalid `signature` in `thinking` block")
    one.fake.add([THOUGHT, "One."], rejection, [THOUGHT, "Two."], "Three.")
    runs = [agent.run(prompt, conversation="c") for prompt in "abc"]
    stored = one.agent(journal=journal).conversation("c").runs
    assert [run.messages for run in stored] == [run.messages for run in runs]
    assert [json.dumps(run.messages).count(THOUGHT["signature"]) for run in stored] == [1, 1, 1]
    assert (THOUGHT in runs[0].messages[1]["content"], THOUGHT in runs[2].messages[1]["content"]) == (True, False)


def test_a_turn_stores_its_own_messages_and_nothing_of_the_agent_again(one, journal):
    many = [tool(lambda: 1, name=f"tool_{n}", description="A tool.", sensitive=f"field{n}") for n in range(50)]
    agent = one.agent([*many, one.shop.lookup], system="Be brief. " * 1000, journal=journal)
    sizes = [0]
    for turn in range(30):
        one.fake.add(call("lookup"), f"{turn:01000}")
        run = agent.run(f"{turn:01000}", conversation="c")
        sizes.append(sql(agent, "SELECT sum(length(body)) FROM entries")[0][0])
    turns = [after - before for before, after in pairwise(sizes[2:])]
    assert max(turns) < 1.6 * len(json.dumps(run.messages)) / 30
    assert one.agent(journal=journal).get(run.id).verify() == run.verify()


@pytest.mark.slow
def test_300_turns_take_at_most_three_times_their_transcript(one, tmp_path):
    one.fake.add(*[f"{turn:02000}" for turn in range(300)])
    with one.agent(journal=tmp_path / "runs.db") as agent:
        for turn in range(300):
            run = agent.run(f"{turn:01000}", conversation="c")
            one.requests.clear()
    assert (tmp_path / "runs.db").stat().st_size < 3 * len(json.dumps(run.messages))


def test_a_queued_run_is_forgotten_with_its_conversation(one, journal):
    agent, gate = one.agent(journal=journal), Gate()
    one.fake.add(gate)
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(agent.run, "a", conversation="c")]
        gate.reached.wait()
        runs.append(pool.submit(agent.run, "b", conversation="c"))
        until(lambda: queued(agent) == 1)
        agent.forget(conversation="c")
        gate.open.set()
    assert ([type(run.exception()) for run in runs], [*agent.runs()]) == ([RunNotFound] * 2, [])


def test_an_erased_run_does_not_lead_into_the_run_that_took_its_ids(one, journal):
    agent = one.agent(journal=journal)
    one.fake.add("For Ann.", "For Bob.")
    anns = agent.run("a", conversation="c", run_id="r", caller=ANN)
    agent.forget(caller=ANN)
    agent.run("a", conversation="c", run_id="r", caller=BOB)
    with pytest.raises(RunNotFound, match="erased"):
        agent.run("b", after=anns)


@pytest.mark.parametrize("held", ["as returned", "read back", "pickled", "continued in memory"])
@pytest.mark.parametrize("how", ["forget", "DELETE"])
def test_a_run_that_is_held_does_not_bring_back_what_was_erased(one, journal, held, how):
    agent = one.agent(journal=journal)
    one.fake.add("Noted.", *["Yes."] * (held == "continued in memory"))
    run = agent.run("A secret.", conversation="c")
    run = {
        "as returned": lambda: run,
        "read back": lambda: agent.get(run.id),
        "pickled": lambda: pickle.loads(pickle.dumps(run)),
        "continued in memory": lambda: one.agent().run("And?", after=run),
    }[held]()
    agent.forget(conversation="c") if how == "forget" else blocking(store_of(agent).delete("c"))
    with pytest.raises(RunNotFound, match="erased"):
        one.agent(journal=journal).run("Go on.", after=run)
    assert sql(agent, "SELECT count(*) FROM entries") == [(0,)]


def test_a_run_that_was_pruned_or_is_another_journals_is_still_continued(one, journal, tmp_path):
    agent = one.agent(journal=journal)
    one.fake.add(*["Done."] * 5)
    agent.forget(conversation=agent.run("a", run_id="r").conversation)
    namesake, pruned = one.agent(journal=tmp_path / "other.db").run("b", run_id="r"), agent.run("c")
    assert blocking(store_of(agent).prune(time.time() + 100)) == 1
    assert [prompts(agent.run("on", after=run).messages) for run in (namesake, pruned)] == [["b", "on"], ["c", "on"]]


def test_a_run_that_waits_for_a_worker_keeps_its_conversation_busy_for_a_while(one, journal):
    agent = one.agent(journal=journal)
    accepted, _ = asyncio.run(agent._runner.submit("a", {}, has_deps=False))
    options = {"conversation": accepted.state.position.conversation, "if_busy": "refuse"}
    with pytest.raises(RunConflict, match="is busy"):
        agent.run("b", **options)
    sql(agent, "UPDATE runs SET updated = 0")
    one.fake.add("Done.")
    assert prompts(agent.run("b", **options).messages) == ["a", "b"]


def test_listing_reads_no_run_more_than_twice(one, journal, monkeypatch):
    agent, folds = one.agent(journal=journal), []
    one.fake.add(*["Done."] * 24)
    ids = [agent.run("Go.", conversation=f"c{n % 2}").id for n in range(24)]
    monkeypatch.setattr("toolbound._journal.store._PAGE", 3)
    monkeypatch.setattr(reading, "fold", lambda *given: folds.append(1) or fold(*given))
    runs = list(one.agent(journal=journal).runs())
    assert ([run.id for run in runs], len(runs[10].messages), len(folds) <= 48) == (ids[::-1], 14, True)
