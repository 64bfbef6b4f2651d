"""Whatever goes wrong around a run, it ends or stays resumable, and nothing is spent by mistake."""

import signal
import subprocess
import sys
import threading
from unittest.mock import Mock

import pytest
from crashing import read_and_die, start
from support import outcomes, records_of, use

from toolbound import DefinitionError, RunConflict, ToolError, tool
from toolbound.testing import HttpError, Reply, call


def test_a_read_that_kills_its_process_is_given_up(one, journal):
    one.fake.add(call("parse"), "It failed.")
    processes = (start(read_and_die, one.fake.url, journal) for _ in range(4))
    assert [process.join() or process.exitcode for process in processes] == [9, 9, 9, 0]
    run = one.agent(journal=journal).get("r")
    assert (run.text, outcomes(run), run.calls[0].attempts) == ("It failed.", [("failed", "interrupted")], 3)


def test_a_refused_request_leaves_the_run_before_it_resumable(one, journal):
    agent = one.agent(journal=journal)
    one.fake.add("Taken.", HttpError(400), "Done.")
    agent.run("Other.", run_id="taken")
    failed = agent.run("Go.")
    with pytest.raises(RunConflict, match="is taken"):
        agent.run("Again.", after=failed, run_id="taken")
    assert agent.resume(failed.id).text == "Done."


def test_a_loop_that_cannot_be_built_lets_go_of_its_run(both, journal, monkeypatch):
    agent = both.agent(journal=journal)
    with monkeypatch.context() as patched, pytest.raises(MemoryError):
        patched.setattr("toolbound._runtime.loop.Loop", Mock(side_effect=MemoryError))
        both.ask(agent, run_id="r")
    both.fake.add("Done.")
    assert both.wait(both.agent(journal=journal).resume("r")).text == "Done."


def test_a_tool_error_that_has_no_text_is_still_reported(both):
    class NotFound(ToolError):
        def __str__(self):
            return 404

    def find():
        """Find."""
        raise NotFound

    run = both.play(call("find"), "Done.", tools=[find])
    assert (outcomes(run), run.calls[0].result) == ([("failed", "tool_error")], "The tool failed (tool_error).")


@pytest.mark.parametrize(
    ("message", "later"),
    [
        ('tool_choice: type "tool" and "any" are not supported for this model.', "auto"),
        ("Thinking may not be enabled when tool_choice forces tool use.", "auto"),
        ("tool_choice.name: this tool cannot be called directly", "any"),
        ("tool_choice.disable_parallel_tool_use: Extra inputs are not permitted", "any"),
    ],
)
def test_only_a_rejection_that_is_about_the_model_turns_forcing_off_for_later_runs(one, message, later):
    agent = one.agent(tool_choice="any")
    one.fake.add(HttpError(400, message), *[call("lookup"), "Done."] * 2)
    assert [one.ask(agent).status for _ in range(2)] == ["answered"] * 2
    assert [request["tool_choice"]["type"] for request in one.requests[::3]] == ["any", later]


def test_one_runs_bad_cache_marker_does_not_change_later_runs(one):
    agent = one.agent()
    one.fake.add(HttpError(400, "messages.0.content.0.cache_control: ttl is not allowed here"), "Done.", "Done.")
    assert [one.ask(agent).text for _ in range(2)] == ["Done."] * 2
    assert ["cache_control" in request for request in one.requests] == [True, False, True]


class SoftTimeLimitExceeded(Exception):
    pass


@pytest.fixture
def raise_in_main_thread():
    """As Celery does it, from a signal's handler."""
    pending, raised = [], threading.Event()

    def handler(*_):
        raised.set()
        raise pending.pop()

    def interrupt(error):
        pending.append(error)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        raised.wait()

    before = signal.signal(signal.SIGUSR1, handler)
    yield interrupt
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("error", "reason"), [(SoftTimeLimitExceeded, None), (SystemExit, None), (KeyboardInterrupt, "cancelled")]
)
def test_only_ctrl_c_in_the_waiting_thread_ends_a_stored_run(
    one, journal, raise_in_main_thread, streamed, error, reason
):
    one.streamed = streamed
    one.fake.add(call("order"), lambda request: raise_in_main_thread(error) or Reply("Late.", delay=600), "Done.")
    with pytest.raises(error), one.agent(journal=journal) as agent:
        one.ask(agent, run_id="r")
    run = one.agent(journal=journal).resume("r")
    assert (run.reason, outcomes(run), len(one.shop.orders)) == (reason, [("ok", None)], 1)


def test_an_exception_in_the_block_of_a_stream_leaves_the_run_resumable(one, journal):
    agent = one.agent(journal=journal)
    one.fake.add(["Ordering.", call("order")])
    one.fake._then = lambda request: "Done." if request.results else call("order")
    with pytest.raises(SoftTimeLimitExceeded), agent.stream("Go.", run_id="r") as stream:
        next(stream)
        raise SoftTimeLimitExceeded
    assert (stream.run.status, one.shop.orders) == ("running", [])
    assert (agent.resume("r").text, len(one.shop.orders)) == ("Done.", 1)


GEVENT = """
from gevent import monkey; monkey.patch_all()
import gevent, sys
from toolbound import Agent, tool
from toolbound.testing import FakeClaude, call

@tool
def order(n: int) -> str:
    "Order."
    gevent.sleep(0.01)
    return "placed"

fake = FakeClaude(then=lambda request: "Done." if request.results else call("order", n=len(request["messages"])))

def request(n):
    with Agent("m", [order], client=fake.client(), journal=sys.argv[1]) as agent:
        return agent.get(agent.run("Go.", conversation=f"c{n % 2}").id).text

print(request(0), *(each.get() for each in [gevent.spawn(request, n) for n in range(4)]))
"""


@pytest.mark.slow
def test_under_gevent_every_agent_works(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", GEVENT, tmp_path / "runs.db"], capture_output=True, text=True, timeout=100
    )
    assert (done.stdout.split(), done.stderr) == (["Done."] * 5, "")


@pytest.mark.parametrize("way", ["resume", "run"])
def test_resuming_without_the_deps_that_the_run_had_raises_and_changes_nothing(one, journal, way):
    agent = one.agent([tool(lambda: "bought", name="buy", description="Buy.", approval=True)], journal=journal)
    one.fake.add(use("p", "buy"), "Done.")
    run = agent.approve(agent.run("Go.", deps="db", run_id="r").id, "p", by="ops")
    before = records_of(agent, "r")
    with pytest.raises(DefinitionError, match="Pass deps= again"):
        agent.resume("r") if way == "resume" else agent.run("Go.", run_id="r")
    assert records_of(agent, "r") == before
    assert outcomes(agent.resume(run.id, deps="db")) == [("ok", None)]
    assert agent.resume(run.id).text == "Done."
