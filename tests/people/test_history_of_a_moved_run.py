"""A run that was passed may make a write, and wait again before the model has heard of it."""

import pytest
from support import outcomes

from toolbound import tool
from toolbound.testing import HttpError, call


@pytest.fixture
def made():
    return []


@pytest.fixture
def agent(one, journal, made):
    tools = [
        tool(lambda order: "sent", name="wire", description="Wire.", effect="write", approval=True),
        tool(lambda order: made.append(order), name="refund", description="Refund.", effect="write"),
        tool(lambda order: None, name="ship", description="Ship.", effect="write", external=True),
    ]
    return one.agent(tools, journal=journal)


@pytest.fixture
def moved(one, agent, made):
    """Its refund is made and its shipment is handed out, while its messages still say that both wait their turn."""
    one.fake.add([call(name, order=1) for name in ("wire", "refund", "ship")], "It waits.")
    run = agent.run("Go.", conversation="c")
    agent.run("And?", conversation="c")
    agent.approve(run.id, run.pending[0].id, by="ops")
    run = agent.resume(run.id)
    assert (run.status, made) == ("waiting", [1])
    return run


@pytest.mark.parametrize("repeated", ["refund", "ship"])
def test_its_messages_carry_the_writes_that_they_do_not_show(one, agent, moved, made, repeated):
    one.fake.add(call(repeated, order=1))
    assert (outcomes(agent.run("Again.", history=moved.messages)), made) == ([("pending", "repeated_write")], [1])


@pytest.mark.parametrize("turns", [1, 2])
@pytest.mark.parametrize("step", [HttpError(404), "On its way."])
def test_later_turns_carry_a_write_for_as_long_as_it_is_out(one, agent, moved, step, turns):
    one.fake.add(*[step] * turns, call("ship", order=1))
    *_, last = (agent.run("And now?", conversation="c") for _ in range(turns))
    assert outcomes(agent.run("Again.", history=last.messages)) == [("pending", "repeated_write")]


@pytest.mark.parametrize("is_passed_again", [False, True])
def test_its_messages_carry_the_writes_that_it_made_on_another_branch(one, agent, made, is_passed_again):
    one.fake.add("Hello.", call("refund", order=1), call("wire", order=1), "Hello again.", call("wire", order=2))
    first = agent.run("Hello.", conversation="c")
    run = agent.run("Go.", conversation="c")
    agent.run("Hello, I said.", after=first)
    agent.approve(run.id, run.pending[0].id, by="ops")
    run = agent.resume(run.id)
    assert (run.status, made) == ("waiting", [1])
    if is_passed_again:
        one.fake.add(HttpError(404))
        run = agent.run("And?", conversation="c")
    one.fake.add(call("refund", order=1))
    assert (outcomes(agent.run("Again.", history=run.messages)), made) == ([("pending", "repeated_write")], [1])
