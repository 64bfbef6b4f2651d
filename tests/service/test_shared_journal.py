"""Two agents on one journal: in two services and, with --cluster, in Temporal workers."""

import asyncio
import threading
import time
import uuid

import pytest
from callers import counted
from deploying import noting
from serving import CALLERS, until
from support import store_of, use

from toolbound import tool
from toolbound._runtime import Store, Worker, blocking, runner_of
from toolbound.testing import call


def pytest_generate_tests(metafunc):
    if "place" in metafunc.fixturenames:
        cluster = metafunc.config.getoption("cluster")
        metafunc.parametrize("place", ["service", "own queues", "one queue"] if cluster else ["service"])


@pytest.fixture(scope="module")
def temporal():
    from servers import Temporal

    with Temporal() as server:
        yield server


@pytest.fixture
def serve(request, site, place):
    address, shared = place != "service" and request.getfixturevalue("temporal").address, uuid.uuid4().hex

    def start(*tools, **options):
        queue = shared if place == "one queue" else uuid.uuid4().hex
        return site.serve(*tools, temporal=address or None, queue=queue, **options)

    return start


@pytest.fixture
def wait_for_sweeps(monkeypatch):
    sweeps = counted(monkeypatch, Store, "due")

    def wait():
        # A sweep leaves a run alone in its first second.
        time.sleep(1.1)
        enough = len(sweeps) + 8
        until(lambda: len(sweeps) > enough)

    return wait


def submit(agent, **options):
    """A run that is stored as running, with no process at work on it, as after a crash. Or a queued one."""
    return asyncio.run(runner_of(agent).submit("Go.", {"caller": CALLERS["ann"], **options}, has_deps=False))[
        0
    ].state.id


@pytest.mark.parametrize("named", [True, False], ids=["named", "unnamed"])
@pytest.mark.one_in(2)
def test_a_service_leaves_another_agents_runs_to_that_agent(site, serve, named, wait_for_sweeps, monkeypatch, caplog):
    ours, theirs = [], []
    shop = {"name": "shop"} if named else {}
    library = site.library(pay := noting("pay", ours, approval=True), **shop)
    site.fake.add(use("a", "pay"), use("b", "pay"), use("c", "pay"))
    decided, posted = (library.run("Pay.", caller=CALLERS["ann"]).id for _ in range(2))
    library.approve(decided, "a", by="ops")
    ahead, queued = (submit(library, conversation="c") for _ in range(2))
    library.cancel(ahead)
    failed = library.run("Pay.", caller=CALLERS["ann"]).id
    library.approve(failed, "c", by="ops")
    blocking(store_of(library).set_aside(failed))
    ids, advanced = [decided, posted, queued, failed, submit(library)], counted(monkeypatch, Worker, "advance")

    # A name keeps the runs apart even if the tools are the same.
    staff = serve(noting("pay" if named else "wipe", theirs, approval=True), **({"name": "staff"} if named else {}))
    ops = staff("ops")
    assert ops.decide(posted, "b").status_code == (200 if named else 422)
    assert named or ops.decide(posted, "b", approve=False).status_code == 200
    assert ops.post(f"/v1/runs/{failed}/resume").status_code == 200
    wait_for_sweeps()
    assert ({library.get(each).status for each in ids}, advanced, len(site.fake.requests)) == ({"running"}, [], 3)

    ann = serve(pay, **shop)("ann")
    ids += [ann.start() for _ in range(4)]
    assert [ann.rest(each)["status"] for each in ids] == ["answered"] * 9
    assert (ours, theirs) == (["pay"] * (3 if named else 2), [])
    assert ("advanced" in caplog.text, "NotOurs" in caplog.text) == (False, False)


def test_another_agents_backlog_takes_no_place(site):
    other, own = site.library(noting("wipe")), site.library(pay := noting("pay"))
    for _ in range(101):
        submit(other)
    run_id = submit(own)
    assert site.serve(pay)("ann").rest(run_id)["status"] == "answered"


def test_a_run_that_no_worker_of_its_queue_owns_is_not_offered_for_ever(request, site, monkeypatch):
    if not request.config.getoption("cluster"):
        pytest.skip("needs Temporal")
    monkeypatch.setattr("toolbound.temporal._MOST_OFFERS", 3)
    server, queue = request.getfixturevalue("temporal"), uuid.uuid4().hex
    run_id, advanced = submit(library := site.library(name="shop")), counted(monkeypatch, Worker, "advance")
    site.serve(name="staff", temporal=server.address, queue=queue)
    start = "--type", "toolbound.run", "--task-queue", queue, "--input", f'"{run_id}"'
    assert "COMPLETED" in server.ask("workflow", "execute", *start).stdout
    assert (len(advanced), library.get(run_id).status) == (3, "running")


@pytest.mark.parametrize("names", [(None, None), ("shop", "store")])
def test_a_run_that_a_deploy_has_disowned_does_not_hold_up_its_conversation(site, monkeypatch, names):
    monkeypatch.setattr("toolbound._runtime.workers._UNCLAIMED_SECONDS", 0.3)
    old, new = (site.library(noting(tool), name=name) for tool, name in zip(("order", "buy"), names, strict=True))
    alone, crashed, queued = submit(old), submit(old, conversation="c"), submit(old, conversation="c")
    ours = submit(new, conversation="c")
    assert site.serve(noting("buy"), name=names[1])("ann").rest(ours)["status"] == "answered"
    assert [old.get(each).status for each in (alone, crashed, queued)] == ["running", "stopped", "stopped"]


def test_a_message_does_not_join_another_agents_run(site):
    inside, go = threading.Event(), threading.Event()
    report = tool(lambda: inside.set() or go.wait(20), name="report", description="Report.", effect="read")
    staff, shop = site.serve(report, name="staff")("ann"), site.serve(noting("order"), name="shop")("ann")
    site.fake.add(call("report"))
    theirs = staff.start(conversation="c")
    assert inside.wait(20)
    ours = shop.post("/v1/runs", json={"prompt": "Wipe it.", "conversation": "c", "if_busy": "join"}).json()["id"]
    go.set()
    assert (staff.rest(theirs)["agent"], shop.rest(ours)["agent"]) == ("staff", "shop")
    assert ["Wipe it." in str(request["messages"]) for request in site.fake.requests] == [False, False, True]


def test_a_repeated_key_does_not_return_another_agents_run(site):
    request = {"json": {"prompt": "Hi."}, "headers": {"Idempotency-Key": "1"}}
    codes = [site.serve(name=name)("ann").post("/v1/runs", **request).status_code for name in ("staff", "shop")]
    assert codes == [202, 409]
