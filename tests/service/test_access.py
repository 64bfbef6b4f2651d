"""What end users, and approvers of other tenants, are kept from."""

from itertools import product

import pytest
from callers import CALLERS, CARD, ids, post

from toolbound.testing import call


def test_filters_and_figures_stay_within_what_the_caller_may_see(chats):
    shipped = chats.ask(call("ship"), conversation="c")["id"]
    plain, other = chats.ask(who="bob")["id"], chats.ask(who="namesake", conversation="c")["id"]
    assert ids(chats.ops, tool="ship") == ids(chats.ops, caller="ann") == ids(chats.ann, conversation="c") == [shipped]
    assert ids(chats.root, caller="ann") == [other, shipped] and ids(chats.root, tenant="b") == [other]
    assert ids(chats.ops, tenant="b") == ids(chats.ann, caller="bob") == ids(chats.ops, until="2020-01-01") == []
    assert ids(chats.ops, since="2020-01-01T08:00:00+08:00") == [plain, shipped]
    rows = {who: getattr(chats, who).get("/v1/stats", params={"by": "tenant"}).json()["rows"] for who in CALLERS}
    counted = {who: [(row["tenant"], row["runs"]) for row in rows[who]] for who in ("ann", "ops", "rival", "root")}
    assert counted == {"ann": [("a", 1)], "ops": [("a", 2)], "rival": [("b", 1)], "root": [("a", 2), ("b", 1)]}
    assert chats.ops.get("/v1/me").json() == {"id": "ops", "tenant": "a", "scopes": ["runs:approve"]}


def test_the_application_can_keep_inputs_and_results_from_end_users(chats):
    chats.serve(hide_calls=True)
    chats.go.set()
    run = chats.ask(call("wait", about="shelf 3"), [call("locate", precise=True), call("refund", amount=777)])
    paths = [f"/v1/runs/{run['id']}{tail}" for tail in ("", "/events", "/steps", "/timeline")]
    paths.append(f"/v1/conversations/{run['conversation']}")
    for path in paths:
        own, approvers = (api.get(path).text for api in (chats.ann, chats.ops))
        assert [(said in own, said in approvers) for said in ("shelf 3", "warehouse 9")] == [(False, True)] * 2, path
    assert [waiting["input"] for waiting in run["pending"]] == [{"precise": True}, None]


@pytest.mark.parametrize("who", ["rival", "namesake", "bob"])
@pytest.mark.one_in(3)
def test_no_route_in_the_schema_tells_a_stranger_of_a_run(chats, who):
    chats.ask(call("ship"), conversation="c")
    run = chats.ask([call("locate", precise=True), call("refund", amount=5)], conversation="c")
    stranger, conversation = getattr(chats, who), chats.ops.get(f"/v1/runs/{run['id']}").json()["conversation"]
    about = {"call_id": run["pending"][0]["id"]}
    bodies = {"approvals": about | {"approve": True}, "results": about | {"result": 1}}
    bodies["settlements"] = about | {"happened": True}
    filters = [{}, {"caller": "ann"}, {"tenant": "a"}, {"caller": "ann", "tenant": "a"}]
    filters += [{"conversation": conversation}, {"q": "Go"}, {"tool": "ship"}, {"unsettled": True}, {"by": "tool"}]
    routes = [(method, path) for path, item in stranger.get("/openapi.json").json()["paths"].items() for method in item]
    for (method, path), name, query in product(routes, ("c", conversation), filters):
        url = path.replace("{run_id}", run["id"]).replace("{conversation}", name)
        if "{" not in url and url != path:
            response = stranger.request(method, url, params=query, json=bodies.get(url.rpartition("/")[2]))
            assert response.status_code == 404, (method, url, query)
        elif path in ("/v1/runs", "/v1/conversations", "/v1/stats") and method == "get":
            shown = stranger.get(url, params=query).json()
            assert not any(value for field, value in shown.items() if field != "by"), (url, query)
    assert chats.ann.get(f"/v1/runs/{run['id']}").json()["pending"] == run["pending"]


def test_the_metrics_count_every_tenant_so_no_tenant_gets_them(chats):
    assert [api.get("/metrics").status_code for api in (chats.ann, chats.ops, chats.root)] == [403, 403, 200]


def test_a_search_is_not_spent_on_other_callers_runs_or_on_those_before_its_time(chats, monkeypatch):
    monkeypatch.setattr("toolbound.service._listing._WINDOW", 2)
    monkeypatch.setattr("toolbound.service._listing._MOST_SEARCHED", 2)
    own = chats.ask(prompt='Say "a\\b".')["id"]
    for _ in range(3):
        chats.ask(who="namesake")
    page = chats.ops.get("/v1/runs", params={"q": '"a\\b"'}).json()
    assert ([run["id"] for run in page["runs"]], page["next"]) == ([own], None)
    assert chats.rival.get("/v1/runs", params={"since": "2999-01-01"}).json() == {"runs": [], "next": None}


def test_a_list_masks_a_prompt_with_what_a_later_turn_has_shown(chats):
    chats.ask(prompt=f"My card is {CARD}.", conversation="c")
    chats.ask(call("refund", amount=5, card=CARD), prompt="Refund.", conversation="c")
    chats.ask(prompt="Well?", conversation="c")
    for api, card in ((chats.ann, CARD), (chats.ops, "***")):
        runs = api.get("/v1/runs", params={"prompts": True}).json()["runs"]
        assert [run["prompt"] for run in runs] == ["Well?", "Refund.", f"My card is {card}."]


def test_what_people_hand_in_for_a_call_is_hidden_too(chats):
    chats.serve(hide_calls=True)
    run = chats.ask(call("ship"), call("locate", precise=True), call("refund", amount=5))
    post(chats.ops, run, "settlements", call_id=run["unsettled"][0]["id"], happened=True, result="inner truck")
    post(chats.ops, run, "results", call_id=run["pending"][0]["id"], result="inner city")
    (pending,) = chats.ann.rest(run["id"])["pending"]
    chats.ops.decide(run["id"], pending["id"], input={"amount": 987654321098})
    assert chats.ann.rest(run["id"])["status"] == "answered"
    paths = [f"/v1/runs/{run['id']}{tail}" for tail in ("", "/events", "/steps")]
    for path in [*paths, f"/v1/conversations/{run['conversation']}"]:
        own, approvers = (api.get(path).text for api in (chats.ann, chats.ops))
        found = [(said in own, said in approvers) for said in ("inner truck", "inner city", "987654321098")]
        assert found == [(False, True)] * 3, path
