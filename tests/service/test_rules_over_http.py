"""Reasons, caps, sources, `remember`, `untrusted` and `reconcile` over HTTP, and who is shown what."""

import pytest
from helpdesk import TOOLS, wiring
from serving import until
from support import use

from toolbound import Caller
from toolbound.service._models import PendingCall

OTHERS = "777"


def others_refund(site):
    site.fake.add(use("o", "refund", order="A-101", amount=int(OTHERS)), "Done.")
    return site.library(*TOOLS).run("Refund A-101.", caller=Caller("zoe"), run_id="zoes-run").id


def test_an_operator_sees_every_reason_the_sources_and_who_used_a_cap(site):
    other, api = others_refund(site), site.serve(*TOOLS)
    site.fake.add(use("r", "refund", order="A-101", amount=9000))
    run = api("ops").rest(api("ann").start("Refund A-101.", untrusted=True))
    [call] = run["pending"]
    assert (run["untrusted"], call["reason"], call["reasons"]) == (True, "over_cap", ["over_cap", "untrusted_content"])
    assert call["sources"] == [{"argument": "order", "origin": "untrusted", "tool": None}]
    assert [(cap["limit"], cap["used"], cap["amount"], cap["is_passed"], cap["runs"]) for cap in call["caps"]] == [
        ("1000", "0", "9000", True, []),
        ("1", "1", "1", True, [{"id": other, "amount": "1"}]),
    ]
    assert PendingCall.model_validate(call).model_dump(exclude_unset=True) == call
    [held] = [s for s in api("ops").get(f"/v1/runs/{run['id']}/steps").json()["steps"] if s["kind"] == "held"]
    assert [held[name] for name in ("reasons", "caps", "sources")] == [call[n] for n in ("reasons", "caps", "sources")]
    page = api("ops").get(f"/v1/runs/{run['id']}/timeline").text
    assert (other in page, "OVER CAP" in page, "untrusted prompt" in page) == (True, True, True)
    api("ops").decide(run["id"], "r")
    [done] = api("ops").rest(run["id"])["calls"]
    assert [*done] == ["id", "name", "input", "outcome", "reason", "result", "attempts", "seconds"]


@pytest.mark.parametrize("hide_calls", [False, True])
@pytest.mark.parametrize("token", ["ann", "bob"])
@pytest.mark.one_in(3)
def test_no_route_tells_a_caller_of_anothers_use(site, token, hide_calls):
    other, api = others_refund(site), site.serve(*TOOLS, hide_calls=hide_calls)
    own = api(token)
    site.fake.add(use("r", "refund", order="A-101", amount=5))
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Refund A-101."}]}
    chat = own.post("/v1/chat", json={"id": "c", "messages": [message]}).text
    run = own.rest(own.get("/v1/runs").json()["runs"][0]["id"])
    assert other in api("ops").get(f"/v1/runs/{run['id']}").text

    def everything():
        paths = [f"/v1/runs/{run['id']}{rest}" for rest in ("", "/steps", "/events", "/timeline")]
        paths += ["/v1/runs", "/v1/conversations", "/v1/conversations/c", "/v1/chat/c/messages", "/v1/chat/c/stream"]
        return "".join(own.get(path).text for path in paths)

    seen = chat + everything()
    [call] = run["pending"]
    assert call["reasons"] == ["over_cap"]
    if token == "bob":
        assert [(cap["per"], cap["used"], cap["runs"]) for cap in call["caps"]] == [
            (None, "0", None),
            ("order", None, None),
        ]
        assert '"is_passed"' in chat
        seen += own.decide(run["id"], "r").text
    else:
        assert ("is_passed" in seen, "OVER CAP" in seen) == (False, False)
        seen += own.post(f"/v1/runs/{run['id']}/cancel").text
    own.rest(run["id"])
    seen += everything()
    assert (other in seen, '"used":"1"' in seen.replace(" ", ""), "1 used" in seen) == (False, False, False)


def test_a_sub_agents_caps_are_for_operators_too(site):
    other = others_refund(site)
    api = site.serve(site._served(TOOLS, {}).as_tool("clerk", "Have a clerk do it."))
    site.fake.add(use("c", "clerk", prompt="Refund A-101."), use("r", "refund", order="A-101", amount=5))
    run_id = api("ann").rest(api("ann").start("Refund A-101."))["id"]
    for rest in ("", "/steps", "/events", "/timeline"):
        assert [other in api(who).get(f"/v1/runs/{run_id}{rest}").text for who in ("ops", "ann")] == [True, False]


def test_whoever_may_approve_may_remember_but_not_with_a_denial(site):
    api = site.serve(*TOOLS)
    ann, ops = api("ann"), api("ops")
    site.fake.add(use("t", "ticket"), use("a", "tag", label="a"), use("b", "tag", label="b"))
    run_id = ann.rest(ann.start())["id"]
    assert ann.decide(run_id, "a", remember=True).status_code == 403
    refused = ops.decide(run_id, "a", approve=False, remember=True)
    assert (refused.status_code, "`remember` goes with an approval" in refused.text) == (422, True)
    assert ops.decide(run_id, "a", remember=True).status_code == 200
    run = ops.rest(run_id)
    assert (run["status"], run["untrusted"], [call["outcome"] for call in run["calls"]]) == (
        "answered",
        False,
        ["ok"] * 3,
    )
    [decision] = [step for step in ops.get(f"/v1/runs/{run_id}/steps").json()["steps"] if step["kind"] == "decision"]
    assert (decision["by"], decision["remember"]) == ("ops", True)


def test_the_openapi_document_has_the_new_fields(site):
    schemas = site.serve(*TOOLS)("ann").get("/openapi.json").json()["components"]["schemas"]
    wanted = {"NewRun": {"untrusted"}, "Decision": {"remember"}, "PendingCall": {"reasons", "caps", "sources"}}
    assert {name: fields & schemas[name]["properties"].keys() for name, fields in wanted.items()} == wanted


@pytest.mark.parametrize(("says", "outcome"), [("made", "ok"), ("not made", "failed")])
def test_a_write_that_reconcile_settles_at_once_has_started_and_was_never_unknown(site, says, outcome):
    ann = site.serve(wiring({"says": says}))("ann")
    site.fake.add(use("w", "wire", amount=5))
    run = ann.rest(ann.start())
    events = [(kind, data) for kind, data, _ in ann.events(run["id"]) if data.get("id") == "w"]
    assert ([kind for kind, _ in events], run["unsettled"]) == (["started", "call"], [])
    step = events[-1][1]
    assert (step["outcome"], step["reason"], step["by"], "settled_later" in step) == (
        outcome,
        "settled",
        "reconcile",
        False,
    )


def test_a_write_that_reconcile_settles_later_says_so_where_it_was_unknown(site):
    ann = site.serve(wiring(bank := {"says": None}))("ann")
    site.fake.add(use("w", "wire", amount=5))
    run = ann.rest(ann.start(conversation="c"))
    assert len(run["unsettled"]) == 1
    bank["says"] = "made"
    ann.rest(ann.start(conversation="c"))
    until(lambda: not ann.get(f"/v1/runs/{run['id']}").json()["unsettled"])
    first, settled = [s for s in ann.get(f"/v1/runs/{run['id']}/steps").json()["steps"] if s.get("id") == "w"]
    assert (first["outcome"], first["settled_later"]) == ("unknown", True)
    assert (settled["kind"], settled["by"], settled["happened"]) == ("settled", "reconcile", True)
