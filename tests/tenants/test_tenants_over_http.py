"""Who reaches which runs in the service."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from serving import Api, Deployment, in_thread, payer
from support import MODEL, records_of, sql, use

from toolbound import Agent, Caller, Context, tool
from toolbound._core.entries import Decided
from toolbound.service import _events, create_app
from toolbound.service._reading import Reading
from toolbound.testing import FakeClaude

CARD = "6222020200112233"
CALLERS = {
    f"{name}-{tenant}": Caller(name, scopes, tenant)
    for name, scopes in {"ann": ["runs:confirm"], "ops": ["runs:approve"]}.items()
    for tenant in ("a", "b", None)
}


@tool(approval=True, sensitive="card")
def pay(ctx: Context, card: str) -> str:
    """Pay."""
    return f"paid for {ctx.deps}"


def model(request):
    return request.results[0]["content"] if request.results else [f"With {CARD}.", use("p", "pay", card=CARD)]


@pytest.fixture
def agent(journal):
    with FakeClaude(then=model) as fake, Agent(MODEL, [pay], client=fake.client(), journal=journal) as agent:
        yield agent


@pytest.fixture
def apis(agent):
    app = create_app(agent, authenticate=CALLERS.get, deps=lambda caller: caller.tenant, drain_seconds=0)
    with in_thread(app) as url, ExitStack() as stack:
        yield {token: stack.enter_context(Api(url, token)) for token in CALLERS}


def waiting(api):
    return api.rest(api.start())["id"]


def listed(api, **query):
    return [run["id"] for run in api.get("/v1/runs", params=query).json()["runs"]]


@pytest.mark.parametrize("tenant", ["a", None])
def test_a_run_exists_only_for_its_owner_its_tenants_approver_and_the_deployments(apis, tenant):
    run_id = waiting(apis[f"ann-{tenant}"])
    path, allowed = f"/v1/runs/{run_id}", {f"ann-{tenant}", f"ops-{tenant}", "ops-None"}
    for token, api in apis.items():
        reads = {api.get(path + end).status_code for end in ("", "/events", "/timeline")}
        lists = [listed(api), listed(api, status="waiting"), listed(api, cursor=99)]
        assert (token, reads, lists) == (token, *(({200}, [[run_id]] * 3) if token in allowed else ({404}, [[]] * 3)))
        if token not in allowed:
            after = api.post("/v1/runs", json={"prompt": "And?", "after": run_id})
            refused = [api.decide(run_id, "p"), api.post(f"{path}/cancel"), after]
            assert {(r.status_code, r.text) for r in refused} == {(404, api.get("/v1/runs/none").text)}
    run = apis["ops-None"].get(path).json()
    assert (run["status"], run["caller"], run["tenant"]) == ("waiting", "ann", tenant)


def test_an_approver_with_the_owners_id_is_not_the_owner(apis):
    owner, namesake = apis["ops-a"], apis["ops-None"]
    run_id = waiting(owner)
    for api, is_owner in ((owner, True), (namesake, False)):
        seen = [api.get(f"/v1/runs/{run_id}{end}").text for end in ("", "/events")]
        assert [CARD in text for text in seen] == [is_owner] * 2
    assert namesake.post("/v1/runs", json={"prompt": "And?", "after": run_id}).status_code == 404
    assert [api.decide(run_id, "p").status_code for api in (owner, namesake)] == [403, 200]


@pytest.mark.parametrize(("approver", "by"), [("ops-a", "ops of a"), ("ops-None", "ops")])
def test_the_record_says_which_approver_decided_and_the_run_keeps_its_tenant(apis, agent, approver, by):
    run_id = waiting(apis["ann-a"])
    apis[approver].decide(run_id, "p")
    assert apis["ann-a"].rest(run_id)["text"] == "paid for a"
    assert [record.entry.by for record in records_of(agent, run_id) if isinstance(record.entry, Decided)] == [by]


def test_an_idempotency_key_is_the_tenants_own_and_is_as_released_without_one(apis):
    def post(token):
        response = apis[token].post("/v1/runs", json={"prompt": "Go."}, headers={"Idempotency-Key": "k"})
        return response.status_code, response.json()["id"]

    first = [post(token) for token in ("ann-None", "ann-a", "ann-b")]
    assert (first[0], [status for status, _ in first]) == ((202, "run_a4accf1c6050aa408182c7ddef68a7b4"), [202] * 3)
    assert post("ann-a") == (200, first[1][1])


def test_one_tenants_streams_do_not_count_against_a_namesake(apis, agent, monkeypatch):
    async def never_ending(stream):
        yield []
        await asyncio.Event().wait()

    paths = {token: f"/v1/runs/{waiting(apis[token])}/events" for token in ("ann-a", "ann-b")}
    monkeypatch.setattr(_events, "MOST_STREAMS_EACH", 1)
    monkeypatch.setattr(_events.EventStream, "__aiter__", never_ending)
    with apis["ann-a"].stream("GET", paths["ann-a"]) as first:
        next(lines := first.iter_lines())
        for token, status in (("ann-a", 429), ("ann-b", 200)):
            with apis[token].stream("GET", paths[token]) as second:
                assert second.status_code == status
        lines.close()


@pytest.mark.parametrize("route", ["approvals", "cancel"])
def test_a_run_that_takes_an_erased_ones_id_after_the_check_is_left_alone(apis, agent, monkeypatch, route):
    def replace_it():
        agent.forget(caller=CALLERS["ann-a"])
        agent.run("Go.", run_id="r", caller=CALLERS["ann-b"])

    async def overtaken(*args, find=Reading.find, **options):
        found = await find(*args, **options)
        await asyncio.to_thread(replace_it)
        return found

    agent.run("Go.", run_id="r", caller=CALLERS["ann-a"])
    monkeypatch.setattr(Reading, "find", overtaken)
    response = apis["ops-a"].post(f"/v1/runs/r/{route}", json={"call_id": "p", "approve": True})
    assert (response.status_code, [call.id for call in agent.get("r").pending]) == (404, ["p"])


@pytest.mark.slow
def test_tenants_come_from_the_token_file_and_two_instances_share_the_rate(tmp_path, journal):
    tokens = {"a": {"id": "ann", "tenant": "商店"}, "b": {"id": "ann", "tenant": None}}
    with FakeClaude(then=payer) as fake, Deployment(tmp_path, fake.url, journal) as deployment:
        (tmp_path / "tokens.json").write_text(json.dumps(tokens, ensure_ascii=False), "utf-8")
        flags = "--port", 0, "--tokens", "tokens.json", "--rate", "3/hour"
        urls = [deployment.ready(process) for process in [deployment.launch("serve", *flags) for _ in range(2)]]

        def post(number, token="a"):
            with Api(urls[number % 2], token) as api:
                return api.post("/v1/runs", json={"prompt": "5"}, headers={"Idempotency-Key": str(number)})

        with ThreadPoolExecutor(10) as pool:
            responses = list(pool.map(post, range(10)))
        accepted = [number for number, response in enumerate(responses) if response.status_code == 202]
        waits = [int(response.headers["retry-after"]) for response in responses if response.status_code == 429]
        assert [responses[number].json()["tenant"] for number in accepted] == ["商店"] * 3
        assert [3000 < wait <= 3601 for wait in waits] == [True] * 7
        assert (post(accepted[0]).status_code, post(0, "b").status_code) == (200, 202)


def test_no_run_starts_if_its_rate_cannot_be_counted(apis, agent):
    sql(agent, "DROP TABLE rates")
    assert (apis["ann-a"].post("/v1/runs", json={"prompt": "Go."}).status_code, list(agent.runs())) == (503, [])
