"""People in the loop, where nobody waits for the run: in the service and, with --cluster, in a Temporal worker."""

import threading
import time

import pytest
from hosting import Host
from killing import elsewhere
from serving import until
from shopping import Pause, in_thread, late_results, unread
from support import outcomes, sql
from windowed import said

from toolbound import Context, Finished, Limits, ToolProgress, tool
from toolbound.testing import call

ASK, SHIP, REFUND = call("ask_user", question="哪一个？"), call("ship", order=7), call("refund", order=7)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("place", ["service", "temporal"] if metafunc.config.getoption("cluster") else ["service"])


@pytest.fixture(scope="module")
def temporal():
    from servers import Temporal

    with Temporal() as server:
        yield server


@pytest.fixture
def host(request, place, journal, monkeypatch):
    monkeypatch.setattr("toolbound._runtime.workers.SWEEP_SECONDS", 0.1)
    with Host(journal, request.getfixturevalue("temporal") if place == "temporal" else None) as host:
        yield host


@pytest.fixture
def no_sweep(monkeypatch):
    async def nothing(*_):
        return []

    monkeypatch.setattr("toolbound._runtime.Store.due", nothing)


def queued(host):
    return len(sql(host.library, "SELECT 1 FROM queue"))


@pytest.mark.parametrize(("step", "outcome"), [(REFUND, "denied"), (ASK, "denied"), (SHIP, "unknown")])
@pytest.mark.slow
def test_a_timer_expires_the_call_and_the_run_answers(host, no_sweep, step, outcome):
    host.start(limits=Limits(wait=0.3))
    done = host.reported(host.waiting(step, "Too late.").id, "answered")
    assert (done.text, outcomes(done), host.desk.refunds) == ("Too late.", [(outcome, "expired")], [])


@pytest.mark.slow
def test_a_call_expires_after_a_restart(host):
    host.start(limits=Limits(wait=2))
    run = host.waiting(REFUND, "Too late.")
    host.stop()
    host.start()
    assert outcomes(host.reported(run.id, "answered")) == [("denied", "expired")]
    assert len(host.fake.requests) == 2


@pytest.mark.slow
def test_a_call_that_the_library_left_waiting_and_passed_expires(host):
    host.fake.add(REFUND, "It waits.")
    run = host.library.run("Refund.", conversation="c", limits=Limits(wait=2))
    host.say(run, "And?")
    host.start()
    done = host.reported(run.id, "answered")
    assert outcomes(done) == [("denied", "expired")] and host.library.conversation("c").messages == done.messages
    assert said(done.messages).count(done.calls[0].result) == 1


@pytest.mark.slow
def test_a_decision_that_races_the_expiry_has_one_winner(host):
    host.start(limits=Limits(wait=0.2))
    for order in range(8):
        run = host.waiting(call("refund", order=order))
        found = sql(host.library, "SELECT expires FROM runs WHERE id = ?", run.id)[0][0]
        time.sleep(max((found or 0) - time.time() - order * 0.008, 0))
        status = host.ops.decide(run.id, run.pending[0].id).status_code
        done = host.reported(run.id, "answered")
        assert (status, outcomes(done), host.desk.refunds.count((order, 500))) in [
            (200, [("ok", None)], 1),
            (409, [("denied", "expired")], 0),
        ]
    assert len(host.fake.requests) == 16


def test_on_event_sees_each_run_and_may_decide_on_it(host):
    @tool(effect="read")
    def export(ctx: Context) -> str:
        """Export."""
        ctx.progress("half")
        return "exported"

    def observe(ctx, event):
        host.events.append((ctx, event))
        if isinstance(event, Finished) and event.run.pending:
            host.library.approve(event.run.id, event.run.pending[0].id, by="observer")

    host.desk.tools.append(export)
    host.start(on_event=observe, deps=lambda caller: f"deps of {caller.id}")
    run = host.reported(host.waiting([call("export"), REFUND]).id, "answered")
    assert [type(event).__name__ for _, event in host.events] == [
        *("RoundFinished", "ToolStarted", "ToolProgress", "ToolFinished", "Finished"),
        *("ToolStarted", "ToolFinished", "RoundFinished", "Finished"),
    ]
    assert {(ctx.run_id, ctx.caller.id, ctx.deps) for ctx, _ in host.events} == {(run.id, "ann", "deps of ann")}
    assert [event.text for _, event in host.events if isinstance(event, ToolProgress)] == ["half"]


@pytest.mark.parametrize("wait", [None, 0.3])
def test_an_observer_that_hangs_holds_up_neither_a_decision_nor_an_expiry(host, wait):
    go = threading.Event()

    def observe(ctx, event):
        host.events.append((ctx, event))
        if isinstance(event, Finished) and event.run.pending:
            go.wait(150)

    host.start(on_event=observe, limits=Limits(wait=wait))
    try:
        run = host.waiting(REFUND)
        assert wait or host.ops.decide(run.id, run.pending[0].id).status_code == 200
        assert outcomes(host.reported(run.id, "answered")) == [("denied", "expired") if wait else ("ok", None)]
    finally:
        go.set()


def test_a_shutdown_lets_the_approver_be_notified(host):
    reached, go, notified = threading.Event(), threading.Event(), []

    def observe(ctx, event):
        reached.set()
        go.wait(60)
        notified.append(type(event))

    host.start(on_event=observe)
    host.fake.add(REFUND)
    assert host.ann.rest(host.ann.start())["status"] == "waiting" and reached.wait(60)
    threading.Timer(1.5, go.set).start()
    host.stop()
    assert notified[-1:] == [Finished]


@pytest.mark.slow
def test_a_result_and_an_edit_from_another_process_are_taken_up(host):
    # With a wait, the workflow is asleep on its timer, and nobody signals it.
    host.start(limits=Limits(wait=3600))
    run = host.waiting(ASK, REFUND, "Refunded.")
    elsewhere(host.journal, "respond", run.id, run.pending[0].id, "红色的", by="ann")
    (refund,) = until(lambda: [call for call in host.reported(run.id, "waiting").pending if call.name == "refund"])
    assert host.fake.requests[-1].results[0]["content"] == "红色的"
    elsewhere(host.journal, "approve", run.id, refund.id, by="operator", input={"order": 7, "amount": 300})
    assert (host.reported(run.id, "answered").text, host.desk.refunds) == ("Refunded.", [(7, 300)])


def test_a_settlement_from_another_process_reaches_the_next_run(host):
    host.start(limits=Limits(wait=0.05))
    run = host.reported(host.waiting(SHIP, "Unsure.").id, "answered")
    elsewhere(host.journal, "settle", run.id, run.calls[0].id, happened=True, by="operator", result="parcel SF-1")
    host.fake.add(call("ship", order=8))
    later = host.reported(host.ann.start(after=run.id), "waiting")
    assert outcomes(later) == [("pending", "external")]
    assert [block["content"] for block in late_results(host.fake.requests[2])] == ["parcel SF-1"]


def test_a_write_that_finishes_after_its_run_settles_itself(host):
    go = threading.Event()

    @tool(timeout=0.05)
    def wire(amount: int) -> str:
        """Wire money."""
        go.wait(60)
        return "receipt 4711"

    host.desk.tools.append(wire)
    host.start()
    host.fake.add(call("wire", amount=1), "Unsure.")
    run = host.reported(host.ann.start(), "answered")
    assert outcomes(run) == [("unknown", "timeout")]
    go.set()
    until(lambda: outcomes(host.library.get(run.id)) == [("ok", "settled")])
    host.reported(host.ann.start(after=run.id), "answered")
    assert [block["content"] for block in late_results(host.fake.requests[-1])] == ["receipt 4711"]


def at_work(host, first, *then):
    host.fake.add(pause := Pause(first), *then)
    run_id = host.ann.start("退款 500")
    assert pause.reached.wait(60)
    return host.library.get(run_id), pause.go


def test_the_library_joins_a_run_that_is_in_a_worker(host):
    host.start()
    run, go = at_work(host, call("pay", amount=500), call("pay", amount=300), "已退 300。")
    joined = in_thread(host.say, run, "等等，改成 300", if_busy="join")
    until(lambda: unread(host.library))
    go.set()
    assert (joined.result(60).id, joined.result().text) == (run.id, "已退 300。")
    assert outcomes(host.reported(run.id, "answered")) == [("not_run", "superseded"), ("ok", None)]
    assert host.desk.refunds == [("pay", 300)]


def test_a_turn_from_the_library_waits_for_the_worker_and_passes_its_waiting_run(host):
    host.start()
    run, go = at_work(host, REFUND, "It waits.", "Refunded.")
    turn = in_thread(host.say, run, "And?")
    until(lambda: queued(host))
    assert len(host.fake.requests) == 1
    go.set()
    assert turn.result(60).text == "It waits."
    host.ops.decide(run.id, host.reported(run.id, "waiting").pending[0].id)
    assert host.reported(run.id, "answered").messages == host.library.conversation(run.conversation).messages


@pytest.mark.parametrize("meanwhile", ["nothing", "restart", "cancel"])
def test_a_passed_run_that_is_approved_waits_for_the_turn_that_is_at_work(host, meanwhile):
    host.start()
    run = host.waiting(REFUND, pause := Pause("In Wuhan."), "Refunded.")
    turn = in_thread(host.say, run, "Where?")
    assert pause.reached.wait(60)
    assert host.ops.decide(run.id, run.pending[0].id).json()["status"] == "running"
    until(lambda: queued(host) == 1)
    if meanwhile == "restart":
        host.stop()
        assert not queued(host)
        host.start()
        until(lambda: queued(host) == 1)
    elif meanwhile == "cancel":
        assert host.ann.post(f"/v1/runs/{run.id}/cancel").json()["reason"] == "cancelled"
    assert not host.desk.refunds
    pause.go.set()
    assert turn.result(60).text == "In Wuhan."
    if meanwhile == "cancel":
        until(lambda: not queued(host))
        assert (host.desk.refunds, len(host.fake.requests)) == ([], 2)
    else:
        assert (host.reported(run.id, "answered").text, host.desk.refunds) == ("Refunded.", [(7, 500)])
        assert "In Wuhan." in said(host.fake.requests[-1])
