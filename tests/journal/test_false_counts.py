"""A gateway reports token counts that cannot be true."""

import json

import pytest
from samples import command
from support import sql, text
from wire import DONE, Wire, body, message

from toolbound import Limits, Usage

FALSE = [2**64 - 1, 2**31, pytest.param(10**400, id="10**400"), -5, pytest.param(-(10**400), id="-10**400")]


def reporting(count, **more):
    return body(200, message(text("Hello.")) | {"usage": {"input_tokens": count, "output_tokens": 4}} | more)


def chat(agent, turns):
    return [agent.run(f"Turn {n}.", conversation="chat") for n in range(turns)]


@pytest.mark.parametrize("count", [*FALSE, "many", True, 1e300, float("nan"), [1]])
def test_a_false_count_is_not_counted(one, journal, count):
    with Wire(DONE, reporting(count), DONE) as wire:
        runs = chat(one.agent(client=one.client(wire.url), journal=journal, limits=Limits(tokens=1000)), 3)
    assert [run.text for run in runs] == ["Done.", "Hello.", "Done."]
    assert (runs[1].usage, runs[1].cost) == (Usage(output_tokens=4), None)
    assert [len(sent["messages"]) for sent in wire.bodies] == [1, 3, 5]


def test_without_a_true_count_a_long_history_is_still_compacted(one):
    with Wire(reporting(-1)) as wire:
        agent, run = one.agent(client=one.client(wire.url), limits=Limits(context=3000), compaction="trim"), None
        for _ in range(6):
            run = agent.run("word " * 1000, after=run)
    assert len(wire.bodies[-1]["messages"]) < 11


def test_the_largest_count_that_is_believed_stops_no_turn(one, journal):
    with Wire(reporting(10**9 - 4)) as wire:
        agent = one.agent(client=one.client(wire.url), journal=journal)
        assert [run.text for run in chat(agent, 4)] == ["Hello."] * 4


@pytest.mark.parametrize("count", FALSE)
@pytest.mark.parametrize("place", ["usage", "size", "inherited"])
@pytest.mark.one_in(4)
def test_a_conversation_goes_on_with_a_false_count_in_its_journal(one, journal, place, count):
    one.fake.add("Hello.", "Hello.", "Done.")
    earlier = one.agent(journal=journal)
    chat(earlier, 2)
    ((last,),) = sql(earlier, "SELECT max(number) FROM runs")
    # The run could not store its end, or failed before it had a reply.
    rows = sql(earlier, f"SELECT seq, body FROM entries WHERE run = {last} ORDER BY seq")
    seq, stored = rows[0 if place == "inherited" else -2]
    entry = json.loads(stored)
    if place == "inherited":
        entry["footing"]["size"] = {"tokens": count, "floor": count, "window": count}
    else:
        entry[place] = {"input_tokens": count} if place == "usage" else count
    sql(earlier, f"UPDATE entries SET body = '{json.dumps(entry)}' WHERE run = {last} AND seq = {seq}")
    sql(earlier, f"DELETE FROM entries WHERE run = {last} AND seq > {seq}")
    sql(earlier, f"UPDATE runs SET status = 'running' WHERE number = {last}")

    agent = one.agent(journal=journal)
    assert agent.run("Anybody?", conversation="chat").status == "answered"
    assert (list(agent.runs(status="running")), len(one.requests)) == ([], 3)
    assert 0 < command(journal, "stats")[0]["tokens"] < 10_000
