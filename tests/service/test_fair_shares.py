"""No caller or tenant can hold every place: in the service and, with --cluster, in a Temporal worker."""

import asyncio
import threading
import time
import uuid
from collections import Counter
from contextlib import ExitStack

import pytest
from callers import counted
from hosting import working
from serving import Api, in_thread, until
from support import MODEL, make_client, sql, store_of

from toolbound import Agent, AsyncAgent, Caller, Context, Limits, tool
from toolbound._core.values import Identity
from toolbound._runtime import SharedPlaces, Store, Worker, Workload, blocking, runner_of
from toolbound._runtime.workers import _in_turns
from toolbound.service import _events, create_app
from toolbound.temporal import TemporalDispatcher
from toolbound.testing import FakeClaude, HttpError, call

BATCH, COLLEAGUE, RIVAL = Identity("batch", "a"), Identity("ann", "a"), Identity("bob", "b")


def fill(places, callers):
    """How many places the callers get, if each takes all that it can."""
    before = places.taken
    for caller in callers:
        while places.has_room(caller):
            places.take(caller)
    return places.taken - before


def staff(tenant, count=200):
    return [Identity(f"u{n}", tenant) for n in range(count)]


@pytest.mark.parametrize(
    ("callers", "got"), [([BATCH], 91), ([Identity("backend")], 91), (staff("a"), 94), (staff(None), 100)]
)
def test_nearly_all_places_are_of_use_to_one_caller_or_tenant(callers, got):
    assert fill(SharedPlaces(100), callers) == got


def test_a_colleague_and_further_tenants_have_room_beside_a_busy_caller():
    places = SharedPlaces(100)
    assert [fill(places, [each]) for each in (BATCH, COLLEAGUE, RIVAL, Identity("eve", "c"))] == [91, 3, 5, 1]


@pytest.mark.parametrize("callers", [[BATCH], [Identity("backend")], staff("a", 20)])
def test_from_four_places_on_nobody_gets_the_last(callers):
    assert [fill(SharedPlaces(most), callers) for most in (1, 2, 3)] == [1, 2, 3]
    assert all(most * 0.6 <= fill(SharedPlaces(most), callers) < most for most in range(4, 300))


def test_a_backlog_counts_for_no_more_than_it_can_hold():
    for wanted in ({BATCH: 1000}, dict.fromkeys(staff("a", 1000), 1), {Identity("u", t): 1000 for t in "acde"}):
        places = SharedPlaces.dealt(100, wanted)
        assert (places.has_room(RIVAL), any(map(places.has_room, wanted))) == (True, False)


def test_no_number_of_one_callers_due_runs_keeps_another_tenant_out():
    assert [count for count in range(30) if not SharedPlaces.dealt(10, {BATCH: count}).has_room(RIVAL)] == []
    assert not SharedPlaces.dealt(100, dict.fromkeys(staff(None, 100), 1)).has_room(RIVAL)


def test_the_sweep_takes_tenants_and_their_callers_in_turns():
    due = {"a1": BATCH, "a2": BATCH, "a3": BATCH, "c1": COLLEAGUE, "b1": RIVAL, "b2": RIVAL}
    assert _in_turns(due) == ["a1", "b1", "c1", "b2", "a2", "a3"]


def test_freed_places_even_out_the_shares_and_every_run_is_done_once():
    async def work(run_id, caller):
        begun.append(run_id)
        at_work.append((caller, end := asyncio.Event()))
        await end.wait()

    async def main():
        workload, shares = Workload(100, work), []
        for caller in (BATCH, RIVAL, BATCH):
            for number in range(300):
                workload.start(f"{caller.id}{number}", caller)
            await asyncio.sleep(0)
        while at_work:
            shares.append(Counter(caller for caller, _ in at_work))
            at_work.pop(0)[1].set()
            for _ in range(3):
                await asyncio.sleep(0)
        return shares, workload.places.taken

    begun, at_work = [], []
    shares, taken = asyncio.run(main())
    assert (shares[0], taken) == ({BATCH: 91, RIVAL: 7}, 0)
    assert all(46 <= count <= 48 for count in shares[200].values())
    # Those that were woken again while at work get a second look.
    assert Counter(Counter(begun).values()) == {1: 600 - 91, 2: 91}


def pytest_generate_tests(metafunc):
    if "place" in metafunc.fixturenames:
        metafunc.parametrize("place", ["service", "temporal"] if metafunc.config.getoption("cluster") else ["service"])


@pytest.fixture(scope="module")
def temporal():
    from servers import Temporal

    with Temporal() as server:
        yield server


def caller_for(token):
    name, _, tenant = token.partition("/")
    return Caller(name, ["runs:approve"] if name == "ops" else [], tenant or None)


class Desk:
    """A service of ten places. Each run but a "Hello." stays in the tool `report` until `go` is set."""

    def __init__(self, stack, journal, address):
        self.go, self.reporting, self.is_down = threading.Event(), [], False
        self._stack, self._journal, self._address = stack, journal, address
        self.fake = stack.enter_context(FakeClaude(then=self._reply))
        self.library = stack.enter_context(self._agent(Agent))

    def _reply(self, request):
        prompt = request["messages"][0]["content"]
        if self.is_down:
            return HttpError(401)
        if prompt == "Refund." and len(request["messages"]) == 1:
            return call("refund")
        return "Done." if prompt == "Hello." or self.go.is_set() else call("report")

    def _agent(self, kind):
        @tool(effect="read", timeout=300)
        def report(ctx: Context) -> str:
            """Report."""
            self.reporting.append(ctx.run_id)
            return self.go.wait() and "ready"

        refund = tool(lambda: "refunded", name="refund", description="Refund.", approval=True)
        client = make_client(self.fake.url, kind is AsyncAgent)
        return kind(MODEL, [report, refund], client=client, journal=self._journal)

    def serve(self):
        shared = {"queue": uuid.uuid4().hex, "max_runs": 10, "drain_seconds": 0}
        if self._address:
            self._stack.enter_context(working(self._agent(AsyncAgent), self._address, **shared))
        app = create_app(self._agent(AsyncAgent), authenticate=caller_for, temporal=self._address, **shared)
        self._url = self._stack.enter_context(in_thread(app))
        self._stack.callback(self.go.set)

    def api(self, token):
        return self._stack.enter_context(Api(self._url, token))

    def post(self, token, path="/v1/runs", **body):
        with Api(self._url, token) as api:
            return api.post(path, json=body or None).status_code

    def assert_fair(self, held, total):
        until(lambda: len(self.reporting) >= held)
        rival = self.api("bob/b")
        assert (rival.rest(rival.start("Hello."))["text"], len(self.reporting)) == ("Done.", held)
        self.go.set()
        until(lambda: len(sql(self.library, "SELECT 1 FROM runs WHERE status = 'answered'")) == total + 1)


@pytest.fixture
def desk(request, place, journal, monkeypatch):
    monkeypatch.setattr("toolbound._runtime.workers.SWEEP_SECONDS", 0.2)
    with ExitStack() as stack:
        yield Desk(stack, journal, request.getfixturevalue("temporal").address if place == "temporal" else None)


@pytest.mark.parametrize(("token", "held"), [("batch/a", 8), ("batch", 8), ("u{}/a", 9)])
@pytest.mark.one_in(3)
def test_new_runs_leave_room_for_another_tenant(desk, token, held):
    desk.serve()
    statuses = [desk.post(token.format(number), prompt="Report.") for number in range(12)]
    assert statuses == [202] * held + [429] * (12 - held)
    desk.assert_fair(held, held)


@pytest.mark.parametrize(("token", "held"), [("batch/a", 8), ("u{}/a", 9)])
@pytest.mark.parametrize("how", ["expired", "decided"])
@pytest.mark.one_in(3)
def test_runs_that_come_due_together_leave_room_and_are_all_done(desk, token, held, how):
    limits = Limits(wait=0.5 if how == "expired" else None)
    runs = [desk.library.run("Refund.", caller=caller_for(token.format(n)), limits=limits) for n in range(14)]
    desk.serve()
    for run in runs * (how == "decided"):
        assert desk.post("ops", f"/v1/runs/{run.id}/approvals", call_id=run.pending[0].id, approve=True) == 200
    desk.assert_fair(held, len(runs))


def test_a_backlog_is_kept_out_of_temporal(journal, monkeypatch):
    async def start(dispatcher, run_id, signal=None):
        offered.append(run_id)

    async def main():
        sweeping = asyncio.create_task(
            TemporalDispatcher(Worker(runner_of(desk.library), None), "", "", 10).keep_sweeping()
        )
        await asyncio.to_thread(until, lambda: len(searches) > 2)
        sweeping.cancel()

    monkeypatch.setattr(TemporalDispatcher, "_start", start)
    monkeypatch.setattr("toolbound._runtime.workers.SWEEP_SECONDS", 0.01)
    with ExitStack() as stack:
        desk, offered = Desk(stack, journal, None), []
        callers = [caller_for(token) for token in ["batch/a"] * 14 + ["bob/b"]]
        runs = [desk.library.run("Refund.", caller=caller) for caller in callers]
        for run in runs:
            desk.library.deny(run.id, run.pending[0].id, by="ops")
        # A sweep leaves a run alone in its first second.
        until(lambda: len(blocking(store_of(desk.library).due(time.time() - 1))) == len(runs))
        searches = counted(monkeypatch, Store, "due")
        asyncio.run(main())
    assert offered == [run.id for run in (runs[0], runs[-1], *runs[1:7])]


def test_runs_that_an_operator_resumes_count_against_their_owner(desk):
    desk.is_down = True
    runs = [desk.library.run("Report.", caller=caller_for("batch/a")) for _ in range(10)]
    desk.is_down = False
    desk.serve()
    assert [desk.post("ops", f"/v1/runs/{run.id}/resume") for run in runs] == [200] * 8 + [429] * 2
    desk.assert_fair(8, 8)


def test_the_streams_of_a_tenants_many_callers_leave_room(journal, monkeypatch):
    def status(token):
        api = desk.api(token)
        run_id = desk.library.run("Refund.", caller=caller_for(token)).id
        response = stack.enter_context(api.stream("GET", f"/v1/runs/{run_id}/events"))
        next(lines := response.iter_lines())
        stack.callback(lines.close)
        return response.status_code

    async def never_ending(stream):
        yield []
        await asyncio.Event().wait()

    monkeypatch.setattr(_events, "MOST_STREAMS", 5)
    monkeypatch.setattr(_events.EventStream, "__aiter__", never_ending)
    with ExitStack() as stack:
        desk = Desk(stack, journal, None)
        desk.serve()
        assert [status(f"u{n}/a") for n in range(5)] + [status("bob/b")] == [200] * 4 + [429, 200]
