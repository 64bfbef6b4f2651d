"""What is slow or down, now or at the time, is no change of the agent."""

import threading

import pytest
from desk import Desk, refund, turn

from toolbound import Limits, ToolError, tool
from toolbound.testing import call

SOON = Limits(seconds=0.5)


@pytest.fixture
def hang():
    over = threading.Event()
    yield lambda request: str(over.wait(60))
    over.set()


def test_an_api_that_hangs_until_the_deadline_is_no_regression(one, hang):
    tools = Desk().tools()
    run = turn(one, one.agent(tools), refund())
    one.fake.add(hang)
    (case,) = one.agent(tools, limits=SOON).rehearse(run).cases
    assert (case.verdict, case.differences, case.error.type) == ("unsure", [], "timeout")


def test_an_answer_is_no_change_from_a_run_that_ran_out_of_time(one, hang):
    one.fake.add(hang)
    run = one.ask(one.agent(limits=SOON), "Go.")
    one.fake._script.clear()
    one.fake.add("Done.")
    assert (run.reason, one.agent().rehearse(run).cases[0].verdict) == ("deadline", "same")


@pytest.mark.parametrize(("error", "verdict"), [(ConnectionError, "unsure"), (ToolError, "changed")])
def test_a_live_read_that_is_down_is_no_regression(one, error, verdict):
    @tool(effect="read")
    def stock() -> int:
        """Read the stock."""
        raise error("No.")

    tools = Desk().tools()
    run = turn(one, one.agent(tools), refund())
    one.fake.add(call("stock"), "I cannot tell.")
    (case,) = one.agent([*tools, stock]).rehearse(run, live_reads=True).cases
    assert (case.verdict, [each.kind for each in case.differences]) == (verdict, ["missing"])
