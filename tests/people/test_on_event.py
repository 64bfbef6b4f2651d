import asyncio
import pickle
import threading

import pytest
from shopping import Desk, until
from support import outcomes

from toolbound import Caller, Context, Finished, Limits, TextDelta, ToolProgress, ToolStarted, tool
from toolbound.testing import call


@tool(effect="read")
def export(ctx: Context) -> str:
    """Export."""
    for done in (1, 2):
        ctx.progress(f"{done} of 2")
    return "exported"


@tool(effect="read", name="export")
async def export_async(ctx: Context) -> str:
    """Export."""
    return export(ctx)


@pytest.mark.parametrize("is_async", [False, True])
def test_it_sees_the_streams_events_in_order_text_aside(every, is_async):
    seen = []

    async def observe(ctx, event):
        await asyncio.sleep(0)
        seen.append((ctx, event))

    observer = observe if is_async else lambda *args: seen.append(args)
    every.fake.add(["Starting.", call("export")], "Done.")
    agent = every.agent([export_async if is_async else export], on_event=observer)
    run = every.ask(agent, caller=Caller("ann"), deps="services")
    names = [
        "RoundFinished",
        "ToolStarted",
        "ToolProgress",
        "ToolProgress",
        "ToolFinished",
        "RoundFinished",
        "Finished",
    ]
    assert [type(event).__name__ for _, event in seen] == names
    assert {(ctx.run_id, ctx.caller.id, ctx.deps) for ctx, _ in seen} == {(run.id, "ann", "services")}
    assert [event.text for _, event in seen if isinstance(event, ToolProgress)] == ["1 of 2", "2 of 2"]
    assert not every.streamed or [e for e in every.events if not isinstance(e, TextDelta)] == [e for _, e in seen]
    assert "1 of 2" not in every.told()


def test_progress_does_nothing_outside_a_run():
    assert export(Context()) == "exported"


def test_a_context_can_be_pickled_for_another_process(one):
    @tool(effect="read")
    def hand_on(ctx: Context) -> str:
        """Export elsewhere."""
        return export(pickle.loads(pickle.dumps(ctx)))

    one.fake.add(call("hand_on"), "Done.")
    assert one.ask(one.agent([hand_on])).calls[0].result == "exported"


@pytest.mark.parametrize("error", [ValueError("sk-ant-api03-" + "a" * 40), SystemExit(), KeyboardInterrupt()])
def test_its_failures_are_logged_and_change_nothing(one, caplog, error):
    def observe(ctx, event):
        if isinstance(event, ToolStarted):
            event.call.input["qty"] = 99
        raise error

    run = one.play(call("order", qty=1), "Done.", on_event=observe)
    assert (run.text, one.shop.orders, run.calls[0].input) == ("Done.", [("A", 1)], {"qty": 1})
    assert caplog.text.count("on_event raised") == 5 and "a" * 40 not in caplog.text


def test_a_waiting_run_is_free_to_be_decided_when_it_is_reported(one, journal):
    desk = Desk()

    def observe(ctx, event):
        if isinstance(event, Finished) and event.run.pending:
            agent.approve(event.run.id, event.run.pending[0].id, by="observer")

    one.fake.add(call("refund", order=7), "Done.")
    agent = one.agent(desk.tools, journal=journal, on_event=observe)
    assert outcomes(one.resume(agent, one.ask(agent))) == [("ok", None)]


@pytest.mark.slow
def test_a_slow_observer_holds_up_neither_the_steps_nor_the_return_past_the_deadline(one):
    go, seen = threading.Event(), []
    run = one.play(
        call("order"), "Done.", limits=Limits(seconds=3), on_event=lambda _, e: go.wait(90) and seen.append(e)
    )
    assert run.text == "Done." and not seen
    go.set()
    assert until(lambda: seen and isinstance(seen[-1], Finished))


def test_a_timeout_above_the_runs_seconds_gets_a_warning(one, caplog):
    @tool(timeout=3600)
    def long_job() -> str:
        """Work."""

    one.agent()
    assert not caplog.records
    one.agent([long_job, export])
    assert [(record.levelname, record.tools) for record in caplog.records] == [("WARNING", "long_job")]
