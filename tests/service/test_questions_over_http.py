"""A call that waits on its tool's question, and one that could not be prepared, over HTTP."""

import json

import pytest
from asking import CARD, FORM, RESUME, VISIT, shipping
from chatting import part_for
from serving import until
from support import use

from toolbound import Limits, tool
from toolbound._tools.tool import spec_of

ANSWER = {"boxes": 2, "insured": True}


def asking(site, api):
    site.fake.add(use("s", "ship", order=7, card=CARD))
    return api.rest(api.start())


def respond(api, run, result, **more):
    return api.post(f"/v1/runs/{run['id']}/results", json={"call_id": "s", "result": result} | more)


def steps(api, run):
    return api.get(f"/v1/runs/{run['id']}/steps").json()["steps"]


def everything(api, run):
    ends = ("", "/events", "/steps", "/timeline")
    return "".join(api.get(f"/v1/runs/{run['id']}{end}").raise_for_status().text for end in ends)


def checks(site, run):
    report = site.library().get(run["id"]).verify()
    return {check.name: (check.status, check.message) for check in report.checks}


def figures(api):
    (row,) = api.get("/v1/stats?by=tool").json()["rows"]
    return row["calls"], row["failed_calls"], row["unsettled"]


def test_a_question_is_shown_masked_and_takes_only_an_answer_that_fits(site):
    api = site.serve(shipping(made := []))
    run = asking(site, ann := api("ann"))
    question = run["pending"][0]["question"]
    assert question["message"] == FORM["message"].replace(CARD, "***")
    assert question["schema"]["properties"] == FORM["schema"]["properties"] | {"card": {"type": "string"}}
    assert checks(site, run)["writes"] == ("ok", "none made")
    for wrong, why in [({"boxes": 0, "insured": True}, "boxes"), ({"boxes": 1}, "insured"), ("yes", "dict")]:
        refusal = respond(ann, run, wrong)
        assert (refusal.status_code, why in refusal.json()["detail"]) == (422, True), refusal.text
    assert (respond(api("bob"), run, ANSWER).status_code, api("ops").decide(run["id"], "s").status_code) == (404, 409)
    assert (ann.rest(run["id"])["pending"], made) == (run["pending"], [])
    assert respond(api("ops"), run, answer := ANSWER | {"card": "5500000000000004"}).status_code == 200
    assert (ann.rest(run["id"])["calls"][0]["outcome"], made) == ("ok", [answer])
    asked, answered, call = (step for step in steps(ann, run) if step.get("id") == "s")
    assert (asked["question"], answered["by"], call["kind"]) == (question, "ops", "call")
    assert json.loads(answered["result"]) == ANSWER | {"card": "***"}
    shown = everything(ann, run) + everything(api("ops"), run)
    assert [text for text in (CARD, RESUME, "5500000000000004", "4111111111111111") if text in shown] == []
    assert "Ship &lt;b&gt;7" in shown
    assert (checks(site, run)["writes"], figures(ann)) == (("ok", "made: ship (s)"), (1, 0, 0))


def test_a_declined_write_is_not_made(site):
    ann = site.serve(shipping(made := []))("ann")
    run = asking(site, ann)
    assert respond(ann, run, None, is_error=True).status_code == 200
    assert (ann.rest(run["id"])["calls"][0]["outcome"], made) == ("failed", [])
    assert [(step["by"], step["declined"]) for step in steps(ann, run) if step["kind"] == "answer"] == [("ann", True)]
    assert (checks(site, run)["writes"], figures(ann)) == (("ok", "none made"), (1, 1, 0))


def test_a_write_whose_question_expired_never_ran(site):
    ann = site.serve(shipping([]), limits=Limits(wait=0.001))("ann")
    run = asking(site, ann)
    until(lambda: ann.rest(run["id"])["status"] == "answered")
    (call,) = ann.rest(run["id"])["calls"]
    assert (call["outcome"], call["reason"], respond(ann, run, ANSWER).status_code) == ("denied", "expired", 409)
    found = checks(site, run)
    assert (found["calls"], found["writes"], figures(ann)) == (("ok", "0 of 1 ran"), ("ok", "none made"), (1, 0, 0))


def test_an_answer_to_an_earlier_question_is_refused(site):
    ann = site.serve(shipping(made := [], VISIT, VISIT))("ann")
    run = asking(site, ann)
    seen = run["pending"][0]["hold"]
    assert respond(ann, run, {}, hold=seen).status_code == 200
    (again,) = ann.rest(run["id"])["pending"]
    assert (respond(ann, run, {}, hold=seen).status_code, made) == (409, [])
    assert respond(ann, run, {}, hold=again["hold"]).status_code == 200
    assert (ann.rest(run["id"])["status"], len(made)) == ("answered", 1)


def test_with_hidden_calls_the_owner_sees_the_question_and_not_the_input(site):
    ann = site.serve(shipping([], VISIT), hide_calls=True)("ann")
    run = asking(site, ann)
    assert (run["pending"][0]["question"], run["pending"][0]["input"]) == (VISIT | {"schema": None}, None)
    assert "order" not in json.dumps([run, steps(ann, run)])


def test_the_openapi_document_describes_a_question(site):
    schemas = site.serve()("ann").get("/openapi.json").json()["components"]["schemas"]
    assert [*schemas["QuestionView"]["properties"]] == ["message", "schema", "url"]
    assert "question" in schemas["PendingCall"]["properties"]


def chat(api, message):
    response = api.post("/v1/chat", json={"id": "c", "messages": [message]})
    chunks = [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]
    return response.status_code, [chunk for chunk in chunks if "toolCallId" in chunk]


def test_a_chat_answers_only_the_question_that_it_has_seen(site):
    ann = site.serve(shipping(made := [], VISIT, VISIT))("ann")
    site.fake.add(use("s", "ship"))
    _, sent = chat(ann, {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Go."}]})
    assert {chunk["providerExecuted"] for chunk in sent} == {True}
    reply = ann.get("/v1/chat/c/messages").json()["messages"][-1]
    part_for(reply, "s").update(state="output-available", output={})
    for _ in range(2):
        status, sent = chat(ann, reply)
        assert (status, sent[-1]["type"], sent[-1]["providerExecuted"], made) == (200, "tool-input-available", True, [])
    assert respond(ann, reply, {}).status_code == 200
    assert ann.rest(reply["id"])["status"] == "answered"
    assert chat(ann, reply)[1][-1]["output"] == "shipped"


@pytest.mark.parametrize("hide_calls", [False, True])
def test_an_approved_call_that_could_not_be_prepared_is_resumed(site, hide_calls):
    made, faults = [], [RuntimeError("the vault said hunter2")]

    def prepare(ctx):
        if faults:
            raise faults.pop()

    pay = tool(lambda: made.append(1) or "paid", name="pay", description="Pay.", approval=True)
    spec_of(pay).prepare = prepare
    api = site.serve(pay, hide_calls=hide_calls)
    site.fake.add(use("p", "pay"))
    run = (ann := api("ann")).rest(ann.start())
    api("ops").decide(run["id"], "p").raise_for_status()
    run = ann.get(f"/v1/runs/{ann.rest(run['id'])['id']}").json()
    assert (run["reason"], run["error"]["type"], made) == ("api_error", "setup_error", [])
    assert (run["pending"], run["unsettled"], run["stranded"]) == ([], [], [])
    (call,) = run["calls"]
    assert (call["outcome"], call["reason"]) == ("pending", "approval_required")
    assert "hunter2" not in everything(api("ops"), run)
    assert ann.post(f"/v1/runs/{run['id']}/resume").status_code == 200
    assert (ann.rest(run["id"])["status"], made) == ("answered", [1])
    assert [step["kind"] for step in steps(ann, run) if step.get("id") == "p"] == ["held", "decision", "call"]
