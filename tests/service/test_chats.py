"""What a chat front end needs: conversations, pictures, and results from the browser."""

import json

import pytest
from callers import CARD, ids, post
from support import IMAGE

from toolbound.testing import HttpError, call

URL_IMAGE = {"type": "image", "source": {"type": "url", "url": "http://127.0.0.1:9/a.png"}}


def test_two_callers_with_one_name_never_meet(chats):
    name = "聊天/42"
    for who in ("ann", "namesake", "bob", "ann"):
        assert chats.ask(who=who, prompt=who, conversation=name)["conversation"] == name
    assert chats.prompts() == ["ann", "ann"]
    (theirs,) = chats.ops.get("/v1/conversations", params={"caller": "ann"}).json()["conversations"]
    assert len(chats.ops.get(f"/v1/conversations/{theirs['id']}").json()["runs"]) == 2
    assert len(chats.ops.get(f"/v1/conversations/{name}", params={"caller": "bob"}).json()["runs"]) == 1
    for api in (chats.bob, chats.rival):
        assert [method(f"/v1/conversations/{theirs['id']}").status_code for method in (api.get, api.delete)] == [
            404
        ] * 2
    chats.ask(who="bob", prompt="intruder", conversation=theirs["id"])
    assert chats.prompts() == ["intruder"]
    assert chats.ops.delete(f"/v1/conversations/{theirs['id']}").status_code == 403
    assert chats.ann.delete(f"/v1/conversations/{name}").status_code == 204
    assert [api.get(f"/v1/conversations/{name}").status_code for api in (chats.ann, chats.namesake)] == [404, 200]


def test_a_conversation_that_has_no_name_goes_on_under_its_id(chats):
    first = chats.ask(prompt="One.")
    assert chats.ask(prompt="Two.", conversation=first["conversation"])["after"] == first["id"]
    assert [each["id"] for each in chats.ann.get("/v1/conversations").json()["conversations"]] == [
        first["conversation"]
    ]


def test_the_transcript_is_paged_and_shows_others_no_secret(chats):
    chats.ask(prompt=[{"type": "text", "text": f"My card is {CARD}."}, IMAGE], conversation="c")
    chats.ask(prompt="Two.", conversation="c")
    chats.ask(["Sure.", call("refund", amount=5, card=CARD)], prompt="Three.", conversation="c")
    last = chats.ann.get("/v1/conversations/c", params={"limit": 2}).json()
    assert [run["prompt"] for run in last["runs"]] == ["Two.", "Three."]
    assert [block["type"] for block in last["runs"][1]["messages"][1]["content"]] == ["text", "call"]
    query = {"limit": 2, "cursor": last["next"], "caller": "ann"}
    own, others = (api.get("/v1/conversations/c", params=query).json() for api in (chats.ann, chats.ops))
    assert own["next"] is None and own["runs"][0]["messages"][0]["content"][1] == IMAGE and CARD in str(own)
    assert others["runs"][0]["messages"][0]["content"] == [
        {"type": "text", "text": "My card is ***."},
        {"type": "image"},
    ]


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [URL_IMAGE]},
        {"prompt": [{"type": "document", "source": {"type": "file", "file_id": "file_1"}}]},
        {"prompt": [{"type": "tool_result", "tool_use_id": "a", "content": "paid"}]},
        {"prompt": [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}]},
        {"prompt": [{"type": "text", "text": " "}]},
        {"prompt": []},
        {"prompt": [{"type": "text", "text": "a"}] * 1001},
        {"prompt": "a", "conversation": "a\nb"},
        {"prompt": "a", "conversation": "c", "after": "r"},
        {"prompt": "a", "if_busy": "join"},
    ],
)
@pytest.mark.one_in(3)
def test_what_a_client_may_not_send_is_422(chats, body):
    assert chats.ann.post("/v1/runs", json=body).status_code == 422 and not chats.fake.requests


def test_an_approver_edits_a_call_and_what_was_masked_keeps_its_value(chats):
    run = chats.ask(call("refund", amount=500, card=CARD))
    (shown,) = chats.ops.get(f"/v1/runs/{run['id']}").json()["pending"]
    decision = {"call_id": shown["id"], "approve": True}
    refused = [{"input": {"amount": "all"}}, {"input": {"amount": 1}, "approve": False}, {"hold": 2}]
    assert [post(chats.ops, run, "approvals", **decision | more).status_code for more in refused] == [422, 422, 409]
    edit = shown["input"] | {"amount": 1234567890123456789}
    assert post(chats.ops, run, "approvals", **decision, input=edit, hold=shown["hold"]).status_code == 200
    assert chats.ann.rest(run["id"])["status"] == "answered" and chats.refunds == [(1234567890123456789, CARD)]


def test_an_approval_of_what_a_colleague_has_since_edited_is_refused(chats):
    first = chats.ask()

    def branch(amount):
        run = chats.ask(call("refund", amount=amount, card=CARD), after=first["id"])
        return run, run["pending"][0]

    def approve(run, seen, **more):
        response = post(chats.ops, run, "approvals", call_id=seen["id"], approve=True, hold=seen["hold"], **more)
        return response.status_code, chats.ann.rest(run["id"])

    for amount in (300, 500):
        approve(*branch(amount))
    run, stale = branch(500)
    # The edit repeats the other branch's write, so the call is held again, and for the same reason.
    (fresh,) = approve(run, stale, input={"amount": 300, "card": CARD})[1]["pending"]
    assert (stale["reason"], fresh["reason"], fresh["input"]["amount"]) == ("repeated_write", "repeated_write", 300)
    assert approve(run, stale)[0] == 409 and len(chats.refunds) == 2
    assert approve(run, fresh)[0] == 200 and chats.refunds[2:] == [(300, CARD)]


@pytest.mark.parametrize("who", ["ann", "ops"])
def test_an_external_result_comes_once_from_the_owner_or_an_approver(chats, who):
    run = chats.ask(call("locate", precise=True))
    result = {"call_id": run["pending"][0]["id"], "result": {"city": "武汉"}}
    askers = (chats.bob, chats.rival, getattr(chats, who), chats.ann)
    assert [post(api, run, "results", **result).status_code for api in askers] == [404, 404, 200, 409]
    assert json.loads(chats.ann.rest(run["id"])["calls"][0]["result"]) == {"city": "武汉"}


@pytest.mark.parametrize(
    "block",
    [
        {"type": "document", "source": {"type": "file", "file_id": "file_1"}},
        ["Look:", URL_IMAGE],
        [{"type": "document", "source": {"type": "content", "content": [URL_IMAGE]}}],
    ],
)
def test_a_result_cannot_point_to_what_only_the_application_may_read(chats, block):
    run = chats.ask(call("ship"), call("locate", precise=True))
    settled, waiting = ({"call_id": run[among][0]["id"]} for among in ("unsettled", "pending"))
    assert post(chats.ops, run, "settlements", **settled, happened=True, result=block).status_code == 422
    assert post(chats.ann, run, "results", **waiting, result=block).status_code == 422
    assert post(chats.ann, run, "results", **waiting, result=["Look:", IMAGE]).status_code == 200
    chats.ann.rest(run["id"])
    assert chats.fake.requests[-1].results[0]["content"][1] == IMAGE


@pytest.mark.parametrize("body", [{"prompt": [1] * 50_000}, dict.fromkeys(map(str, range(50_000)), 1)])
def test_a_body_full_of_mistakes_is_refused_at_the_first(chats, body):
    response = chats.ann.post("/v1/runs", json=body)
    assert (response.status_code, response.json()["detail"].count("\n")) == (422, 0)


@pytest.mark.parametrize("depth", [100, 300, 450, 900])
@pytest.mark.one_in(3)
def test_an_edit_that_is_nested_deeply_is_refused_and_the_call_still_waits(chats, depth):
    run = chats.ask(call("refund", amount=5, card=CARD))
    decision = json.dumps({"call_id": run["pending"][0]["id"], "approve": True, "input": {"amount": 5, "card": "?"}})
    body, kind = decision.replace('"?"', '{"a":' * depth + "1" + "}" * depth), {"Content-Type": "application/json"}
    assert chats.ops.post(f"/v1/runs/{run['id']}/approvals", content=body, headers=kind).status_code == 422
    assert chats.ann.rest(run["id"])["status"] == "waiting"


def test_only_an_approver_of_the_tenant_settles(chats):
    run = chats.ask(call("ship"))
    assert ids(chats.ops, unsettled=True) == [run["id"]] and "settle" not in run["may"]
    settlement = {"call_id": run["unsettled"][0]["id"], "happened": False}
    askers = (chats.ann, chats.rival, chats.ops, chats.ops)
    assert [post(api, run, "settlements", **settlement).status_code for api in askers] == [403, 404, 200, 409]
    assert ids(chats.ops, unsettled=True) == []


def test_a_transcript_keeps_the_order_of_the_prompts_when_a_run_ends_later(chats):
    run = chats.ask(call("refund", amount=5), prompt="Refund.", conversation="c")
    chats.ask(prompt="And my parcel?", conversation="c")
    post(chats.ops, run, "approvals", call_id=run["pending"][0]["id"], approve=True)
    assert chats.ann.rest(run["id"])["status"] == "answered"
    for api in (chats.ann, chats.ops):
        turns = api.get("/v1/conversations/c", params={"caller": "ann"}).json()["runs"]
        assert [turn["prompt"] for turn in turns] == ["Refund.", "And my parcel?"]


def test_a_conversation_is_not_deleted_while_a_write_in_it_is_unsettled(chats):
    run = chats.ask(call("ship"), conversation="c")
    assert chats.ann.delete("/v1/conversations/c").status_code == 409
    post(chats.ops, run, "settlements", call_id=run["unsettled"][0]["id"], happened=True)
    assert chats.ann.delete("/v1/conversations/c").status_code == 204


def test_a_run_that_the_api_stopped_is_resumed_until_its_conversation_goes_on(chats):
    run = chats.ask(*[HttpError(529)] * 4, conversation="c")
    assert (run["reason"], run["error"]["attempts"], run["failures"]) == ("api_error", 2, 1)
    assert [post(api, run, "resume").status_code for api in (chats.bob, chats.ops)] == [404, 200]
    assert chats.ann.rest(run["id"])["failures"] == 2 and ids(chats.ops, reason="api_error") == [run["id"]]
    assert post(chats.ann, run, "resume").status_code == 200 and chats.ann.rest(run["id"])["text"] == "Fine."
    passed = chats.ask(*[HttpError(529)] * 2, conversation="c")
    chats.ask(conversation="c")
    assert [post(chats.ann, each, "resume").status_code for each in (run, passed)] == [409, 409]


def test_a_search_pages_through_the_journal_and_matches_nothing_that_is_masked(chats, monkeypatch):
    monkeypatch.setattr("toolbound.service._listing._WINDOW", 2)
    monkeypatch.setattr("toolbound.service._listing._MOST_SEARCHED", 3)
    runs = [chats.ask(prompt=f"退款 {n} 100%" if n % 3 else "Hello.")["id"] for n in range(8)]
    found, query = [], {"q": "退款", "limit": 2}
    while query.get("cursor", 0) is not None:
        page = chats.ops.get("/v1/runs", params=query).json()
        found, query["cursor"] = found + [run["id"] for run in page["runs"]], page["next"]
    assert found == [runs[n] for n in (7, 5, 4, 2, 1)]
    secret = chats.ask(call("refund", amount=1, card=CARD), prompt=f"Card {CARD}.")["id"]
    assert (ids(chats.ann, q=CARD[:6]), ids(chats.ops, q=CARD[:6]), ids(chats.ops, q="card")) == (
        [secret],
        [],
        [secret],
    )
