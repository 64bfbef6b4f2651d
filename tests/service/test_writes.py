"""Over HTTP, no write is doubled, erased, or made with values that its approver did not see."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from deploying import CARD, noting, paying
from serving import until
from support import use

from toolbound import tool

GETS = {"amount": 7500, "card": "***", "currency": "JPY"}


class Slow:
    """A refund that stays at work until `go` is set, and then fails if it is to."""

    def __init__(self, site, *, fails=False):
        self.made, self.go, self._fails = [], threading.Event(), fails
        self.api = site.serve(self.refund)
        site.callback(self.go.set)

    @tool
    def refund(self, order: int) -> str:
        """Refund."""
        self.made.append(order)
        self.go.wait()
        if self._fails:
            raise ConnectionResetError
        return "refunded"


@pytest.mark.parametrize("hide_calls", [False, True])
def test_whoever_may_approve_sees_the_arguments_and_the_cause(site, hide_calls):
    api = site.serve(paying(made := []), hide_calls=hide_calls, name="shop", version="7")
    ann, ops = api("ann"), api("ops")
    site.fake.add(use("p", "pay", amount=7120))
    (first,) = ops.rest(run_id := ann.start())["pending"]
    assert (first["input"], first["arguments"], "cause" in first) == ({"amount": 7120}, GETS, False)
    ops.decide(run_id, "p", input={"amount": 90000}, hold=1).raise_for_status()
    (again,) = (run := ops.rest(run_id))["pending"]
    assert (again["input"], again["arguments"], "not_authorized" in again["cause"]) == (first["input"], GETS, True)
    theirs = ann.get(f"/v1/runs/{run_id}").text + ann.get(f"/v1/runs/{run_id}/steps").text
    assert (CARD in theirs, "JPY" in theirs, "was refused" in theirs) == (False, not hide_calls, not hide_calls)
    assert [ops.decide(run_id, "p", hold=hold).status_code for hold in (1, 2)] == [409, 200]
    assert (ops.rest(run_id)["status"], made) == ("answered", [(7500, "JPY")])
    for shown in (run, ops.get("/v1/runs").json()["runs"][0], ops.get("/v1/stats?by=version").json()["rows"][0]):
        assert (shown["agent"], shown["version"]) == ("shop", "7")
    described = ops.get("/openapi.json").json()["components"]["schemas"]
    assert again.keys() <= described["PendingCall"]["properties"].keys()
    assert ops.get(f"/v1/runs/{run_id}").json().keys() == described["SingleRun"]["properties"].keys()


def test_arguments_are_masked_by_field_and_not_by_pattern(site):
    site.fake.add(use("p", "pay", amount=7120, currency="password=hunter22"))
    bob = site.serve(paying([]))("bob")
    assert bob.rest(bob.start())["pending"][0]["arguments"] == GETS | {"currency": "password=hunter22"}


def test_a_call_that_cannot_run_is_not_approved(site):
    site.fake.add([use("p", "pay", amount=7120), use("s", "ship")])
    run_id = site.library(paying([]), noting("ship", approval=True)).run("Go.").id
    ops = site.serve(tool(lambda cents: "paid", name="pay", description="Pay.", approval=True))("ops")
    for call_id, why in (("p", "edit its input or deny it"), ("s", "no tool `ship` now")):
        refusal = ops.decide(run_id, call_id)
        assert (refusal.status_code, why in refusal.text) == (422, True)
    ops.decide(run_id, "s", approve=False).raise_for_status()
    ops.decide(run_id, "p", input={"cents": 5}).raise_for_status()
    assert [call["outcome"] for call in ops.rest(run_id)["calls"]] == ["ok", "denied"]


def test_denying_an_approved_call_whose_tool_is_gone_lets_its_run_go_on(site):
    site.fake.add(use("p", "pay", amount=7120))
    library = site.library(paying([]), name="shop")
    library.approve(run_id := library.run("Go.").id, "p", by="ops")
    ops = site.serve(noting("other"), name="shop")("ops")
    assert ops.rest(run_id)["error"]["type"] == "worker_error"
    assert [call["id"] for call in ops.get(f"/v1/runs/{run_id}").json()["stranded"]] == ["p"]
    ops.decide(run_id, "p", approve=False).raise_for_status()
    assert (ops.rest(run_id)["status"], ops.get(f"/v1/runs/{run_id}").json()["stranded"]) == ("answered", [])


def test_a_conversation_is_not_deleted_until_its_write_has_an_outcome(site):
    slow = Slow(site, fails=True)
    ann, ops = slow.api("ann"), slow.api("ops")
    site.fake.add(use("r", "refund", order=7))
    run_id = ann.start(conversation="chat")
    until(lambda: slow.made)
    assert ann.delete("/v1/conversations/chat").status_code == 409
    slow.go.set()
    ann.rest(run_id)
    assert ann.delete("/v1/conversations/chat").status_code == 409
    assert [run["id"] for run in ops.get("/v1/runs?unsettled=true").json()["runs"]] == [run_id]
    ops.post(f"/v1/runs/{run_id}/settlements", json={"call_id": "r", "happened": True}).raise_for_status()
    assert ann.delete("/v1/conversations/chat").status_code == 204


def test_a_conversation_is_not_deleted_while_its_write_is_handed_out(site):
    ann = site.serve(noting("print", external="caller"))("ann")
    site.fake.add(use("p", "print"))
    run_id = ann.rest(ann.start(conversation="chat"))["id"]
    assert ann.delete("/v1/conversations/chat").status_code == 409
    ann.post(f"/v1/runs/{run_id}/results", json={"call_id": "p", "result": "printed"}).raise_for_status()
    ann.rest(run_id)
    assert ann.delete("/v1/conversations/chat").status_code == 204


@pytest.mark.parametrize("route", ["chat", "runs"])
def test_a_double_submit_makes_one_refund(site, route):
    slow = Slow(site)
    ann = slow.api("ann")
    site.fake.add(use("a", "refund", order=7), "Refunded.", use("b", "refund", order=7))

    def submit(message_id):
        message = {"id": message_id, "role": "user", "parts": [{"type": "text", "text": "Refund 7."}]}
        bodies = {"chat": {"id": "c", "messages": [message]}, "runs": {"prompt": "Refund 7.", "conversation": "c"}}
        ann.post(f"/v1/{route}", json=bodies[route]).raise_for_status()

    with ThreadPoolExecutor() as pool:
        sent = [pool.submit(submit, "m1")]
        until(lambda: slow.made)
        sent.append(pool.submit(submit, "m2"))
        second, _ = until(lambda: len(runs := ann.get("/v1/runs").json()["runs"]) == 2 and runs)
        slow.go.set()
    assert [each.exception() for each in sent] == [None, None]
    assert ([call["reason"] for call in ann.rest(second["id"])["pending"]], slow.made) == (["repeated_write"], [7])
