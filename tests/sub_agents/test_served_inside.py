"""Sub-agents in the service and its workers."""

import pytest
from serving import Api, in_thread
from shopping import Pause
from support import outcomes

from toolbound import Caller, tool
from toolbound.service import create_app
from toolbound.testing import call

ASK = call("helper", prompt="Do it.")
CALLERS = {
    "ann": Caller("ann", tenant="a"),
    "ops-a": Caller("ops", ["runs:approve"], "a"),
    "ops-b": Caller("ops", ["runs:approve"], "b"),
    "root": Caller("root"),
}


def served(one, journal, tools, **options):
    agent = one.agent([one.agent(tools).as_tool("helper", "Helps.")], journal=journal)
    return in_thread(create_app(agent, authenticate=CALLERS.get, drain_seconds=0, **options))


@pytest.mark.parametrize("hide_calls", [False, True])
def test_its_call_is_decided_by_its_tenants_approver_and_shown_as_any_call_is(one, journal, hide_calls):
    pay = tool(lambda amount: "paid", name="pay", description="Pay.", approval=True)
    one.fake.add(ASK, call("lookup", sku="SKU-9"), call("pay", amount=5), "Paid for SKU-9.", "Done.")
    with served(one, journal, [one.shop.lookup, pay], hide_calls=hide_calls) as url, Api(url, "ann") as ann:
        run = ann.rest(ann.start())
        for token, status in [("ops-b", 404), ("ann", 403), ("ops-a", 200)]:
            with Api(url, token) as api:
                assert api.decide(run["id"], run["pending"][0]["id"]).status_code == status
        run = ann.rest(run["id"])
        for view in ("events", "steps", "timeline"):
            assert ("SKU-9" in ann.get(f"/v1/runs/{run['id']}/{view}").text) is not hide_calls
        (day,) = ann.get("/v1/stats").json()["rows"]
        assert (run["text"], day["rounds"], day["cost"]) == ("Done.", 5, run["cost"])
        with Api(url, "root") as root:
            assert f"toolbound_cost_dollars_total {run['cost'][:6]}" in root.get("/metrics").text


@pytest.mark.slow
def test_an_instance_that_shuts_down_hands_the_run_back_inside_the_child(one, journal):
    slow = Pause("Lost.")
    one.fake.add(ASK, call("order"), slow, "Made.", "Done.")
    with served(one, journal, one.shop.tools) as url, Api(url, "ann") as ann:
        run_id = ann.start()
        assert slow.reached.wait(60)
    slow.go.set()
    with served(one, journal, one.shop.tools) as url, Api(url, "ann") as ann:
        assert ann.rest(run_id)["text"] == "Done."
    run = one.agent(journal=journal).get(run_id)
    assert (run.calls[0].result, len(one.shop.orders)) == ("Made.", 1)
    assert [outcomes(child) for child in run.children.values()] == [[("ok", None)]]
