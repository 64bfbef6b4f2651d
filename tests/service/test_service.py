import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from fastapi import FastAPI
from serving import CALLERS, Api, in_thread, until
from support import MODEL, use

from toolbound import Agent, AsyncAgent, Context, DefinitionError, tool
from toolbound.service import create_app
from toolbound.testing import FakeClaude, HttpError, Reply, call

CARD = "6222020200112233"


@pytest.fixture
def fake():
    with FakeClaude(then="Done.") as server:
        yield server


@pytest.fixture
def paid():
    return []


@pytest.fixture
def serve(fake, journal, paid, monkeypatch):
    monkeypatch.setattr("toolbound._runtime.workers.SWEEP_SECONDS", 0.1)

    @tool(approval=True, sensitive="card")
    def pay(ctx: Context, amount: int, card: str = "", note: str = "") -> str:
        """Pay."""
        paid.append((amount, ctx.caller.id, ctx.deps))
        return "paid"

    def start(kind=AsyncAgent, mount=None, **options):
        client = fake.async_client() if kind is AsyncAgent else fake.client()
        start.agent = kind(MODEL, [pay], client=client, journal=journal)
        app = create_app(start.agent, **{"authenticate": CALLERS.get, "drain_seconds": 0} | options)
        if mount:
            outer = FastAPI()
            outer.mount(mount, app)
        url = stack.enter_context(in_thread(outer if mount else app)) + (mount or "")
        return [stack.enter_context(Api(url, token)) for token in ("ann", "bob", "ops", "wrong")]

    start.tools = [pay]
    with ExitStack() as stack:
        yield start
    assert fake.rejections == []


@pytest.mark.parametrize(("kind", "mount"), [(AsyncAgent, None), (Agent, "/assistant")])
def test_a_run_waits_is_approved_and_is_continued(serve, fake, paid, kind, mount):
    ann, _, ops, stranger = serve(kind, mount, deps=lambda caller: f"deps of {caller.id}")
    fake.add(use("p", "pay", amount=5), "已付款。")
    run_id = ann.start("付款")
    waiting = ann.rest(run_id)
    assert (waiting["status"], [(c["id"], c["input"]) for c in waiting["pending"]]) == (
        "waiting",
        [("p", {"amount": 5})],
    )
    assert ann.post("/v1/runs", json={"prompt": "And?", "after": run_id}).status_code == 409
    assert ops.decide(run_id, "p").json()["status"] == "running"
    assert (ann.rest(run_id)["text"], paid) == ("已付款。", [(5, "ann", "deps of ann")])
    assert (ops.decide(run_id, "p").status_code, stranger.get("/v1/runs").status_code) == (409, 401)
    assert ann.rest(ann.start("And?", after=run_id))["text"] == "Done."
    assert (len(fake.requests[-1]["messages"]), ann.get(f"/v1/runs/{run_id}").json()["text"]) == (5, "已付款。")


def routes(run_id):
    return [
        ("GET", f"/v1/runs/{run_id}", None),
        ("GET", f"/v1/runs/{run_id}/events", None),
        ("GET", f"/v1/runs/{run_id}/timeline", None),
        ("POST", f"/v1/runs/{run_id}/approvals", {"call_id": "p", "approve": True}),
        ("POST", f"/v1/runs/{run_id}/cancel", None),
        ("POST", "/v1/runs", {"prompt": "And?", "after": run_id}),
    ]


def test_without_a_good_token_every_route_is_401(serve):
    def authenticate(token):
        return {"truthy": True}[token]

    ann, *_ = serve(authenticate=authenticate)
    for header in ("", "Bearer", "Bearer raises", "Bearer truthy", "Basic ann"):
        for method, path, _ in [*routes("r"), ("GET", "/v1/runs", None), ("GET", "/metrics", None)]:
            response = ann.request(method, path, content=b"{", headers={"Authorization": header})
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")


def test_another_callers_run_looks_like_none(serve, fake, paid):
    ann, bob, ops, _ = serve()
    fake.add(use("p", "pay", amount=5))
    run_id = ann.rest(ann.start())["id"]
    answers = {
        (response.status_code, response.text)
        for some_id in (run_id, "nope", "%00")
        for method, path, body in routes(some_id)
        for response in [bob.request(method, path, json=body)]
    }
    assert answers == {(404, '{"detail":"There is no such run."}')}
    assert ops.post("/v1/runs", json={"prompt": "And?", "after": run_id}).status_code == 404
    assert [len(api.get("/v1/runs").json()["runs"]) for api in (ann, bob, ops)] == [1, 0, 1]
    assert (ann.get(f"/v1/runs/{run_id}").json()["status"], paid) == ("waiting", [])


def test_only_confirm_lets_a_caller_decide_on_their_own_run(serve, fake):
    statuses = []
    for api in serve()[:3]:
        fake.add(use("p", "pay", amount=5))
        run_id = api.rest(api.start())["id"]
        statuses.append(api.decide(run_id, "p", False, reason="no").status_code)
        api.rest(run_id)
    assert statuses == [403, 200, 403]


def test_sibling_calls_can_be_decided_in_quick_succession(serve, fake, paid):
    _, bob, *_ = serve()
    fake.add([use(name, "pay", amount=n) for n, name in enumerate("abc")])
    run_id = bob.rest(bob.start())["id"]
    assert [bob.decide(run_id, name, name != "b").status_code for name in "abc"] == [200] * 3
    assert ([c["outcome"] for c in bob.rest(run_id)["calls"]], len(paid)) == (["ok", "denied", "ok"], 2)


@pytest.mark.parametrize(
    "body",
    [
        b'{"prompt": "x", "history": []}',
        b'{"prompt": "x", "scopes": ["a"]}',
        b'{"prompt": " "}',
        b'{"prompt": NaN}',
        b"{",
        b'{"\\ud83c": 1}',
    ],
)
def test_a_client_supplies_nothing_but_a_prompt(serve, fake, body):
    response = serve()[0].post("/v1/runs", content=body, headers={"Content-Type": "application/json"})
    assert (response.status_code, type(response.json()["detail"]), fake.requests) == (422, str, [])


def test_an_idempotency_key_makes_a_retry_safe_and_is_the_callers_own(serve, fake):
    ann, bob, *_ = serve()

    def post(api, prompt="Go."):
        return api.post("/v1/runs", json={"prompt": prompt}, headers={"Idempotency-Key": "k"})

    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(post, [ann] * 8))
    (run_id,) = {response.json()["id"] for response in responses}
    assert sorted(response.status_code for response in responses) == [200] * 7 + [202]
    assert (ann.rest(run_id)["text"], post(ann).json()["text"], len(fake.requests)) == ("Done.", "Done.", 1)
    assert (post(ann, "Other.").status_code, post(bob).json()["id"] != run_id) == (409, True)


def test_runs_are_paged(serve):
    ann, *_ = serve()
    started, listed, cursor = [ann.rest(ann.start())["id"] for _ in range(5)], [], {}
    for _ in range(3):
        page = ann.get("/v1/runs", params={"limit": 2, "status": "answered"} | cursor).json()
        listed += [run["id"] for run in page["runs"]]
        cursor = {"cursor": page["next"]}
    assert (listed, cursor) == (started[::-1], {"cursor": None})


def test_text_is_live_and_a_stream_can_be_resumed(serve, fake, monkeypatch):
    from toolbound.testing import _listener

    go_on, write = threading.Event(), _listener.sse
    _, bob, *_ = serve()
    answer = "库存还有 7 件，" * 4

    class Slow(bytes):
        def __len__(self):
            return go_on.wait() and super().__len__()

    monkeypatch.setattr(
        _listener, "sse", lambda event: Slow(write(event)) if event["type"] == "message_delta" else write(event)
    )
    fake.add(["Hm.", call("nope")], Reply("Wrong start, " * 3, cut="drop"), answer)
    events = bob.events(run_id := bob.start())
    assert next(events) == ("text", {"round": 1, "offset": 0, "text": "Hm."}, None)
    go_on.set()
    rest, said = list(events), ""
    for _, data, _ in [event for event in rest if event[0] == "text" and event[1]["round"] == 2]:
        said = said[: data["offset"]] + data["text"]
    assert said == answer
    stored = [event for event in rest if event[2]]
    assert [kind for kind, _, _ in stored] == ["round", "call", "round", "ended"]
    resumed = list(bob.events(run_id, **{"Last-Event-ID": stored[1][2]}))
    assert resumed == [("text", {"round": 2, "offset": 0, "text": answer}, None), *stored[2:], rest[-1]]


def test_calls_are_masked_for_all_and_the_answer_for_all_but_its_owner(serve, fake):
    ann, _, ops, _ = serve()
    fake.add(use("p", "pay", amount=5, card=CARD, note="token=$(x1)"), f"Charged {CARD}.")
    (pending,) = ops.rest(run_id := ann.start())["pending"]
    assert pending["input"] == {"amount": 5, "card": "***", "note": "token=$(x1)"}
    ops.decide(run_id, "p")
    assert (ann.rest(run_id)["text"], CARD in str(ann.rest(run_id)["calls"])) == (f"Charged {CARD}.", False)
    assert CARD not in str(list(ops.events(run_id))) + ops.get(f"/v1/runs/{run_id}/timeline").text


def test_a_disconnect_does_not_end_a_run_and_cancel_does(serve, fake):
    ann, *_ = serve()
    go_on = threading.Event()
    fake.add(call("nope"), lambda request: go_on.wait() and "Done.", Reply("Late.", delay=600))
    events = ann.events(run_id := ann.start())
    next(events)
    events.close()
    until(lambda: "toolbound_event_streams 0.0" in ann.get("/metrics").text)
    go_on.set()
    assert ann.rest(run_id)["text"] == "Done."
    assert ann.post(f"/v1/runs/{(run_id := ann.start())}/cancel").status_code == 200
    assert ann.rest(run_id)["reason"] == "cancelled"


def test_past_a_limit_new_runs_are_refused_and_accepted_ones_go_on(serve, fake):
    ann, bob, *_ = serve(max_runs=3, rate="3/hour", max_body_bytes=100)
    go_on = threading.Event()
    fake.add(*[lambda request: go_on.wait() and "Done."] * 3)
    assert ann.post("/v1/runs", json={"prompt": "x" * 100}).status_code == 413
    assert ann.post("/v1/runs", content=iter([b" " * 60] * 2)).status_code == 413
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda _: ann.post("/v1/runs", json={"prompt": "Go."}), range(8)))
    assert (
        sorted((r.status_code, "retry-after" in r.headers) for r in responses) == [(202, False)] * 3 + [(429, True)] * 5
    )
    go_on.set()
    assert [ann.rest(r.json()["id"])["text"] for r in responses if r.status_code == 202] == ["Done."] * 3
    until(lambda: "toolbound_runs_running 0.0" in ann.get("/metrics").text)
    assert [api.post("/v1/runs", json={"prompt": "Go."}).status_code for api in (ann, bob)] == [429, 202]
    metrics = ann.get("/metrics").text
    assert ('refused_total{limit="runs"} 5.0' in metrics, 'refused_total{limit="rate"} 1.0' in metrics) == (True, True)


def test_a_decision_made_elsewhere_is_found_and_a_failed_run_is_left_alone(serve, fake, journal):
    ann, *_ = serve()
    fake.add(HttpError(401), use("p", "pay", amount=5))
    failed, waiting = ann.rest(ann.start())["id"], ann.rest(ann.start())["id"]
    with Agent(MODEL, journal=journal) as elsewhere:
        elsewhere.approve(waiting, "p", by="cli")
    assert (ann.rest(waiting)["text"], ann.rest(failed)["reason"]) == ("Done.", "api_error")


def test_health_the_schema_and_the_page_need_no_token(serve):
    stranger = serve()[3]
    assert stranger.get("/health").json() == {"status": "ok"}
    paths = stranger.get("/openapi.json").json()["paths"]
    assert paths["/v1/runs"]["post"]["security"] == [{"HTTPBearer": []}]
    assert paths.keys() >= {
        "/health",
        "/v1/runs",
        *(f"/v1/runs/{{run_id}}{end}" for end in ("", "/approvals", "/cancel", "/events")),
    }
    assert stranger.get("/").headers["content-type"].startswith("text/html")


def test_the_service_needs_a_journal():
    with pytest.raises(DefinitionError, match="needs a journal"):
        create_app(Agent(MODEL), authenticate=CALLERS.get)


def test_a_run_that_cannot_be_taken_up_is_stopped_and_stays_resumable(serve, fake, journal):
    ann, bob, *_ = serve(max_runs=1, deps=lambda caller: {"bob": 1}[caller.id])
    stuck = ann.rest(ann.start())
    assert (stuck["reason"], stuck["error"]["type"]) == ("api_error", "worker_error")
    until(lambda: "toolbound_runs_running 0.0" in ann.get("/metrics").text)
    assert bob.rest(bob.start())["text"] == "Done."
    with Agent(MODEL, client=fake.client(), journal=journal) as elsewhere:
        assert elsewhere.resume(stuck["id"], deps=1).text == "Done."


def test_a_run_that_had_deps_does_not_go_on_without_them(serve, fake, journal, paid):
    _, bob, *_ = serve()
    fake.add(use("p", "pay", amount=5))
    with Agent(MODEL, serve.tools, client=fake.client(), journal=journal) as script:
        script.run("Go.", run_id="r", caller=CALLERS["bob"], deps="tenant")
    bob.decide("r", "p")
    assert (bob.rest("r")["error"]["type"], paid) == ("worker_error", [])


def test_a_run_shows_its_cost_and_the_metrics_count_it_once(serve, fake):
    ann, _, ops, _ = serve()
    usage = {"input_tokens": 250_000}
    fake.add(Reply(use("p", "pay", amount=5), usage=usage), Reply("Done.", usage=usage), Reply("Hm.", model="mystery"))
    run_id = ann.start()
    assert ann.rest(run_id)["cost"] == "0.75"
    ops.post(f"/v1/runs/{run_id}/approvals", json={"call_id": "p", "approve": True}).raise_for_status()
    assert (ann.rest(run_id)["cost"], ann.rest(ann.start())["cost"]) == ("1.5", None)
    until(lambda: "toolbound_runs_unpriced_total 1.0" in ann.get("/metrics").text)
    assert "toolbound_cost_dollars_total 1.5\n" in ann.get("/metrics").text
