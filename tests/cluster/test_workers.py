"""Two workers and a service, on real PostgreSQL and Temporal, while things fail."""

import json
import os
import signal
import threading
import time

import pytest
from receiving import SECRET, Receiver
from servers import Temporal
from serving import APP, Api, Deployment, payer, until

from toolbound._runtime import blocking, open_store
from toolbound.testing import FakeClaude, call


@pytest.fixture(scope="module")
def temporal():
    with Temporal() as server:
        yield server


WITH_A_CASHIER = f'{APP}agent = Agent("m", [agent.as_tool(name="cashier", description="Pays.")])'


def through_the_cashier(request):
    if request["tools"][0]["name"] == "cashier" and not request.results:
        return call("cashier", prompt=request["messages"][0]["content"])
    return payer(request)


@pytest.fixture
def cluster(request, tmp_path, journal, temporal):
    """The application and its model can be given as an indirect parameter."""
    app, model = getattr(request, "param", (APP, payer))
    with FakeClaude(then=model) as fake, Deployment(tmp_path, fake.url, journal, app) as deployment:
        flags = ["--temporal", temporal.address, "--queue", tmp_path.name]
        workers = [deployment.launch("worker", *flags, "--drain-seconds", 0) for _ in range(2)]
        deployment.api, deployment.fake = deployment.serve(*flags)[1], fake
        for worker in workers:
            deployment.ready(worker)
        yield deployment
        assert fake.rejections == []


def test_workers_know_the_tenant_and_share_its_rate_and_temporal_never_sees_it(tmp_path, journal, temporal):
    app = APP.replace("timeout=300", 'rate="3/hour"').replace('return "paid"', "return ctx.caller.tenant")
    with FakeClaude(then=payer) as fake, Deployment(tmp_path, fake.url, journal, app) as deployment:
        tokens = {"bob": {"id": "bob", "tenant": "shop-a"}, "other": {"id": "bob", "tenant": "shop-b"}}
        (tmp_path / "tokens.json").write_text(json.dumps(tokens))
        flags = ["--temporal", temporal.address, "--queue", "tenants"]
        api, runs = deployment.serve(*flags)[1], []
        for _ in range(2):
            worker = deployment.launch("worker", *flags)
            runs += [api.rest(api.start("5")) for _ in range(2)]
            worker.terminate()
            worker.wait()
        deployment.launch("worker", *flags)
        other = Api(api.base_url, "other")
        runs.append(other.rest(other.start("5")))
    fates = [run["calls"][0]["reason"] or run["text"] for run in runs]
    assert fates == ["shop-a"] * 3 + ["rate_limited", "shop-b"]
    history = temporal.ask("workflow", "show", "--detailed", "--workflow-id", f"tenants/{runs[0]['id']}").stdout
    assert (runs[0]["id"] in history, "shop-a" in history) == (True, False)


def in_mid_write(cluster):
    cluster.hold()
    run_id = cluster.api.start("5")
    ((_, pid),) = until(cluster.writes)
    return run_id, pid


def test_a_worker_is_killed_in_a_write_and_the_other_finishes_the_run(cluster):
    run_id, pid = in_mid_write(cluster)
    os.kill(pid, signal.SIGKILL)
    run = cluster.api.rest(run_id)
    assert (run["status"], run["calls"][0]["outcome"], len(cluster.writes())) == ("answered", "unknown", 1)


@pytest.mark.parametrize("cluster", [(WITH_A_CASHIER, through_the_cashier)], indirect=True, ids=["cashier"])
def test_a_sub_agent_waits_for_approval_and_goes_on_in_another_worker_after_a_kill(cluster):
    waiting = cluster.api.rest(cluster.api.start("500"))
    assert ([each["name"] for each in waiting["pending"]], cluster.writes()) == (["pay"], [])
    cluster.hold()
    assert cluster.api.decide(waiting["id"], waiting["pending"][0]["id"]).status_code == 200
    ((_, pid),) = until(cluster.writes)
    os.kill(pid, signal.SIGKILL)
    run = cluster.api.rest(waiting["id"])
    assert (run["status"], len(cluster.writes()), len(cluster.fake.requests)) == ("answered", 1, 4)
    assert [each["id"] for each in cluster.api.get("/v1/runs?unsettled=true").json()["runs"]] == [run["id"]]


def test_a_chat_of_the_ai_sdk_approves_a_call_that_a_worker_makes(cluster):
    def send(message):
        sent = cluster.api.post("/v1/chat", json={"id": "c", "messages": [message], "trigger": "submit-message"})
        return [json.loads(line[6:]) for line in sent.text.split("\n") if line.startswith("data: {")]

    asked = send({"id": "m1", "role": "user", "parts": [{"type": "text", "text": "500"}]})
    assert ("tool-approval-request" in [chunk["type"] for chunk in asked], cluster.writes()) == (True, [])
    message = cluster.api.get("/v1/chat/c/messages").json()["messages"][-1]
    (part,) = [part for part in message["parts"] if "approval" in part]
    part |= {"state": "approval-responded", "approval": part["approval"] | {"approved": True}}
    said = "".join(chunk["delta"] for chunk in send(message) if chunk["type"] == "text-delta")
    assert (said, len(cluster.writes())) == ("paid", 1)


def test_a_frozen_worker_wakes_after_the_takeover_and_can_append_nothing(cluster, journal):
    run_id, pid = in_mid_write(cluster)
    os.kill(pid, signal.SIGSTOP)
    assert cluster.api.rest(run_id)["calls"][0]["outcome"] == "unknown"
    reader = open_store(journal)
    records = blocking(reader.read(run_id)).records
    cluster.hold(False)
    os.kill(pid, signal.SIGCONT)
    until(lambda: "taken over by another process" in (cluster.folder / "log").read_text())
    assert (blocking(reader.read(run_id)).records, len(cluster.writes()), len(cluster.fake.requests)) == (records, 1, 2)
    reader.close()


def test_postgresql_crashes_in_a_write_and_its_result_is_still_kept(cluster, postgres):
    run_id, _ = in_mid_write(cluster)
    postgres.stop()
    try:
        cluster.hold(False)
        assert cluster.api.get("/health").status_code == 503
    finally:
        postgres.start()
    until(lambda: cluster.api.get("/health").status_code == 200)
    run = cluster.api.rest(run_id)
    assert (run["status"], len(cluster.writes()), run["calls"][0]["outcome"]) == ("answered", 1, "ok")


def test_temporal_is_down_when_an_approval_and_a_run_arrive(cluster, temporal):
    waiting = cluster.api.rest(cluster.api.start("500"))
    # A waiting run occupies no worker: its workflow is over.
    query = f"WorkflowId = '{cluster.folder.name}/{waiting['id']}'"
    until(lambda: "Completed" in temporal.ask("workflow", "list", "--query", query).stdout)
    temporal.stop()
    try:
        assert cluster.api.decide(waiting["id"], waiting["pending"][0]["id"]).status_code == 200
        ids = [waiting["id"], cluster.api.start("5")]
        assert cluster.writes() == []
    finally:
        temporal.start()
    assert [cluster.api.rest(run_id)["text"] for run_id in ids] == ["paid", "paid"]
    assert sorted(run_id for run_id, _ in cluster.writes()) == sorted(ids)


def test_a_pause_of_temporal_does_not_abort_a_request(cluster, temporal):
    def is_given_up():
        workflow = "--workflow-id", f"{cluster.folder.name}/{run_id}"
        (activity,) = json.loads(temporal.ask("workflow", "describe", *workflow, "-o", "json").stdout)[
            "pendingActivities"
        ]
        if activity["attempt"] > 1:
            return True
        # A heartbeat that waited through the pause may come before the timer. Then end the activity as that would have.
        return temporal.ask("activity", "fail", *workflow, "--activity-id", activity["activityId"]).returncode == 0

    go_on = threading.Event()
    cluster.fake.add(lambda request: go_on.wait() and "Seven.")
    run_id = cluster.api.start("5")
    until(lambda: cluster.fake.requests)
    try:
        with temporal.paused():
            # This is longer than the timeout for heartbeats.
            time.sleep(14)
        until(is_given_up)
        # Give the worker time to hear that its activity is over.
        time.sleep(10)
    finally:
        go_on.set()
    assert (cluster.api.rest(run_id)["text"], len(cluster.fake.requests)) == ("Seven.", 1)


def test_a_worker_and_a_service_start_and_stop_without_add_signal_handler(tmp_path, journal, temporal):
    app = f"{APP}import asyncio\ndel asyncio.SelectorEventLoop.add_signal_handler\n"
    with FakeClaude(then=payer) as fake, Deployment(tmp_path, fake.url, journal, app) as deployment:
        flags = ["--temporal", temporal.address, "--queue", "signals"]
        worker, (service, api) = deployment.launch("worker", *flags), deployment.serve(*flags)
        deployment.ready(worker)
        assert api.rest(api.start("5"))["text"] == "paid"
        for process in (worker, service):
            process.terminate()
            assert process.wait() == 0


def test_a_worker_that_is_told_to_stop_finishes_its_write_and_hands_the_run_on(cluster):
    run_id, pid = in_mid_write(cluster)
    (worker,) = [process for process in cluster.processes if process.pid == pid]
    worker.send_signal(signal.SIGTERM)
    with pytest.raises(Exception, match="timed out"):
        worker.wait(2)
    cluster.hold(False)
    events = list(cluster.api.events(run_id))
    assert (worker.wait(), len(cluster.writes())) == (0, 1)
    assert [data["text"] for kind, data, _ in events if kind in ("text", "run")] == ["paid", "paid"]


def test_a_run_whose_dead_owner_was_no_worker_is_taken_up(cluster):
    cluster.hold()
    alone, api = cluster.serve()
    run_id = api.start("5")
    until(cluster.writes)
    alone.kill()
    assert (cluster.api.rest(run_id)["calls"][0]["outcome"], len(cluster.writes())) == ("unknown", 1)


def test_temporals_timer_outlives_the_worker_that_set_it(tmp_path, journal, temporal):
    app = APP.replace("import Agent,", "import Agent, Limits,").replace("[pay]", "[pay], limits=Limits(wait=8)")
    # Without the sweep, nothing but the timer can wake the run.
    app += "\nfrom toolbound._runtime import Store\nasync def nothing(*_): return []\nStore.due = nothing\n"
    with FakeClaude(then=payer) as fake, Deployment(tmp_path, fake.url, journal, app) as deployment:
        flags = ["--temporal", temporal.address, "--queue", tmp_path.name]
        worker, api = deployment.launch("worker", *flags), deployment.serve(*flags)[1]
        deployment.ready(worker)
        run_id = api.start("500")
        show = "workflow", "show", "--workflow-id", f"{tmp_path.name}/{run_id}", "--output", "json"
        until(lambda: "TIMER_STARTED" in temporal.ask(*show).stdout)
        worker.kill()
        deployment.launch("worker", *flags)
        until(lambda: len(fake.requests) == 2)
        assert (api.rest(run_id)["calls"][0]["reason"], deployment.writes()) == ("expired", [])
        assert "TIMER_FIRED" in temporal.ask(*show).stdout


# Its first reply stops after a piece of text, and its tool after a report, each until a file appears.
SLOW_APP = '''
import asyncio, pathlib, time
from toolbound import Agent, Context, TextDelta, tool
from toolbound._model.transport import HttpTransport

def wait_for(name):
    while not pathlib.Path(name).exists():
        time.sleep(0.01)

async def send(transport, request, emit, real=HttpTransport.send):
    if pathlib.Path("reply").exists():
        return await real(transport, request, emit)
    emit(TextDelta("稍"))
    await asyncio.to_thread(wait_for, "reply")
    return await real(transport, request, lambda event: None)

HttpTransport.send = send

@tool(effect="read", timeout=300)
def look(ctx: Context) -> str:
    """Look."""
    ctx.progress("half way")
    wait_for("result")
    return "found"

agent = Agent("m", [look])
'''


def test_text_a_tools_start_and_its_progress_are_live_on_any_instance(tmp_path, journal, temporal):
    def next_of(wanted):
        return next(data for kind, data, _ in events if kind == wanted)

    script = ["稍等。", call("look")], "Done."
    with FakeClaude(*script) as fake, Deployment(tmp_path, fake.url, journal, SLOW_APP) as deployment:
        flags = ["--temporal", temporal.address, "--queue", "live"]
        deployment.launch("worker", *flags)
        one, other = (deployment.serve(*flags)[1] for _ in range(2))
        events = other.events(run_id := one.start())
        assert next_of("text")["text"] == "稍"
        (tmp_path / "reply").touch()
        assert (next_of("started")["name"], next_of("progress")["text"]) == ("look", "half way")
        # This instance has heard nothing so far.
        events = one.events(run_id)
        assert (next_of("started")["name"], next_of("progress")["text"]) == ("look", "half way")
        (tmp_path / "result").touch()
        assert (next_of("call")["result"], next_of("run")["text"]) == ("found", "Done.")


def test_queued_runs_start_in_order_with_no_sweep_and_no_service(tmp_path, journal, temporal):
    app = APP + "\nfrom toolbound._runtime import Store\nasync def nothing(*_): return []\nStore.due = nothing\n"
    with FakeClaude(call("pay", amount=5), then="Fine.") as fake, Deployment(tmp_path, fake.url, journal, app) as it:
        flags = ["--temporal", temporal.address, "--queue", "queued"]
        for _ in range(2):
            it.launch("worker", *flags)
        service, api = it.serve(*flags)
        it.hold()
        ids = [api.start(prompt, conversation="c") for prompt in ("One.", "Two.", "Never.", "Three.")]
        api.post(f"/v1/runs/{ids[2]}/cancel").raise_for_status()
        until(it.writes)
        api.start("Joined.", conversation="c", if_busy="join")
        service.kill()
        it.hold(False)
        until(lambda: len(fake.requests) == 4)
        said = [message["content"] for message in fake.requests[-1]["messages"] if message["role"] == "user"]
        assert [text for text in said if isinstance(text, str)] == ["One.", "Joined.", "Two.", "Three."]
        assert (len(it.writes()), fake.rejections) == (1, [])


def test_a_queued_run_starts_after_the_worker_ahead_of_it_is_killed(cluster):
    cluster.hold()
    first = cluster.api.start("5", conversation="c")
    ((_, pid),) = until(cluster.writes)
    queued = cluster.api.start("Again.", conversation="c")
    os.kill(pid, signal.SIGKILL)
    run = cluster.api.rest(queued)
    assert (run["after"], [waiting["reason"] for waiting in run["pending"]]) == (first, ["earlier_unknown"])
    assert len(cluster.writes()) == 1


def test_workers_deliver_each_notice_once_they_have_a_webhook(tmp_path, journal, temporal, monkeypatch):
    monkeypatch.setenv("TOOLBOUND_WEBHOOK_SECRET", SECRET)
    with FakeClaude(then=payer) as fake, Receiver((503, {})) as hook, Deployment(tmp_path, fake.url, journal) as made:
        flags = ["--temporal", temporal.address, "--queue", "notices"]
        for _ in range(2):
            made.launch("worker", *flags, "--webhook", hook.url, "--console-url", "https://ops.example.com")
        api = made.serve(*flags)[1]
        runs = [api.start("500") for _ in range(4)]
        until(lambda: len(hook.posts) == 5)
        links = [notice["link"] for notice in hook.bodies[1:]]
        assert sorted(links) == sorted(f"https://ops.example.com/#/runs/{run}" for run in runs)
