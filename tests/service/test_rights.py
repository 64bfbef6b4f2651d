"""What each caller may see and do: readers, external results, erasure, and the view of a run that says so."""

import threading
from contextlib import ExitStack

import callers
import pytest
from callers import CARD, Chats, ids, post
from deploying import noting
from support import MODEL

from toolbound import AsyncAgent, Caller, DefinitionError, Tool, tool
from toolbound.testing import call

READERS = {
    "reader": Caller("bi", ["runs:read"], tenant="a"),
    "auditor": Caller("bi", ["runs:read"]),
    "clerk": Caller("cy", ["runs:read", "runs:confirm"], tenant="a"),
}


@pytest.fixture
def chats(journal, monkeypatch):
    monkeypatch.setattr(callers, "CALLERS", callers.CALLERS | READERS)
    with ExitStack() as stack:
        yield Chats(stack, journal)


def get(api, run, what=""):
    return api.get(f"/v1/runs/{run['id']}{what}")


def give(api, run):
    return post(api, run, "results", call_id=run["pending"][0]["id"], result="done").status_code


def test_a_cancelled_run_says_so_until_its_write_has_ended(site):
    started, go = threading.Event(), threading.Event()
    slow = tool(lambda: started.set() or go.wait(), name="slow", description="Write.", effect="write")
    ann = site.serve(slow)("ann")
    site.callback(go.set)
    site.fake.add(call("slow"))
    run = {"id": ann.start(conversation="c")}
    started.wait()
    assert get(ann, run).json()["cancelling"] is False
    views = [post(ann, run, "cancel").json(), get(ann, run).json(), *ann.get("/v1/conversations/c").json()["runs"]]
    assert [(view["status"], view["cancelling"]) for view in views] == [("running", True)] * 3
    go.set()
    ended = ann.rest(run["id"])
    assert (ended["reason"], ended["cancelling"], get(ann, run).json()["cancelling"]) == ("cancelled", False, False)


def test_each_waiting_call_says_whether_this_caller_may_act_on_it(chats):
    run = chats.ask([call("locate", precise=True), call("refund", amount=1)])
    seen = {who: get(getattr(chats, who), run).json()["pending"] for who in ("ann", "ops", "reader")}
    may = {who: [each["may"] for each in pending] for who, pending in seen.items()}
    assert may == {"ann": [True, False], "ops": [True, True], "reader": [False, False]}


def test_a_conversation_is_paged_both_ways_from_any_run(chats):
    runs = [chats.ask(prompt=str(number), conversation="c")["id"] for number in range(7)]

    def page(**query):
        found = chats.ann.get("/v1/conversations/c", params={"limit": 3} | query).json()
        return "".join(run["prompt"] for run in found["runs"]), found["next"], found["later"]

    assert [page(around=run)[0] for run in runs] == ["012", "012", "123", "234", "345", "456", "456"]
    _, earlier, later = page(around=runs[3])
    assert [page(cursor=earlier)[:2], page(after=later)[::2]] == [("01", None), ("56", None)]
    assert [page(after=page(cursor=earlier)[2])[0], page(cursor=page(after=later)[1])[0]] == ["234", "234"]
    assert [page()[::2], page(around=runs[0], limit=1)[:2]] == [("456", None), ("0", None)]
    elsewhere = [chats.ask()["id"], chats.ask(who="bob", conversation="c")["id"], "none"]
    assert {chats.ann.get("/v1/conversations/c", params={"around": run}).status_code for run in elsewhere} == {404}
    assert chats.ann.get("/v1/conversations/c", params={"around": runs[0], "cursor": 1}).status_code == 422


def test_a_reader_sees_its_tenant_masked_on_every_route(chats):
    run = chats.ask(call("refund", amount=1, card=CARD), prompt=f"Refund {CARD}.", conversation="c")
    other = chats.ask(who="namesake")
    routes = [f"/v1/runs/{run['id']}{what}" for what in ("", "/steps", "/events", "/timeline")]
    routes += ["/v1/runs?prompts=true", "/v1/conversations", "/v1/conversations/c?caller=ann"]
    routes.append(f"/v1/conversations/{get(chats.reader, run).json()['conversation']}")
    for route in routes:
        seen = chats.reader.get(route)
        assert (seen.status_code, "efund" in seen.text, CARD in seen.text) == (200, True, False), route
    assert (ids(chats.reader), ids(chats.auditor)) == ([run["id"]], [other["id"], run["id"]])
    assert get(chats.reader, other).status_code == 404
    assert chats.reader.get("/v1/stats?by=caller").json()["rows"] == chats.ops.get("/v1/stats?by=caller").json()["rows"]


def test_hidden_calls_are_hidden_from_a_reader(chats):
    chats.serve(hide_calls=True)
    run = chats.ask([call("locate", precise="Elm Street"), call("refund", amount=7351)])
    assert [each["input"] for each in get(chats.reader, run).json()["pending"]] == [None, None]
    assert not any("Elm Street" in get(chats.reader, run, what).text for what in ("", "/steps", "/events"))
    assert get(chats.reader, run, "/timeline").status_code == 403


def test_a_reader_changes_nothing(chats):
    run = chats.ask([call("locate", precise=True), call("refund", amount=1)], conversation="c")
    before, (locate, refund) = get(chats.ops, run).json(), (each["id"] for each in run["pending"])
    for api in (chats.reader, chats.auditor, chats.clerk):
        tries = [
            api.decide(run["id"], refund),
            api.decide(run["id"], refund, False),
            post(api, run, "results", call_id=locate, result="x"),
            post(api, run, "settlements", call_id=refund, happened=True),
            post(api, run, "resume"),
            post(api, run, "cancel"),
            api.delete(f"/v1/conversations/{before['conversation']}"),
            api.delete("/v1/callers/ann?tenant=a"),
        ]
        assert ([each.status_code for each in tries], get(api, run).json()["may"]) == ([403] * 8, [])
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Hi."}]}
    assert chats.reader.post("/v1/runs", json={"prompt": "Hi."}).status_code == 403
    assert chats.reader.post("/v1/chat", json={"id": "c", "messages": [message]}).status_code == 403
    assert (get(chats.ops, run).json(), ids(chats.root)) == (before, [run["id"]])
    assert chats.ask(who="clerk")["status"] == "answered"


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize(("then", "now"), [(True, True), (True, "caller"), ("caller", True), ("caller", "caller")])
@pytest.mark.one_in(3)
def test_the_owner_gives_a_result_only_if_todays_tool_is_for_the_caller(site, then, now, is_inside):
    def booking(external):
        book = noting("book", external=external)
        return AsyncAgent(MODEL, [book]).as_tool("desk", "Ask the desk.") if is_inside else book

    site.fake.add(*[call("desk", prompt="Book.")] * is_inside, call("book"))
    waiting = site.library(booking(then)).run("Go.", caller=Caller("bob", ["runs:confirm"]))
    client = site.serve(booking(now), hide_calls=True)
    run = get(bob := client("bob"), {"id": waiting.id}).json()
    is_theirs = now == "caller"
    assert (run["pending"][0]["may"], run["pending"][0]["input"]) == ((True, {}) if is_theirs else (False, None))
    assert (give(bob, run), give(client("ops"), run)) == ((200, 409) if is_theirs else (403, 200))


def test_another_agents_tool_of_the_same_name_gives_the_owner_no_right(site):
    site.fake.add(call("book"))
    waiting = site.library(noting("book", external=True), name="courier").run("Go.", caller=Caller("ann"))
    ann = site.serve(noting("book", external="caller"), name="shop")("ann")
    assert give(ann, get(ann, {"id": waiting.id}).json()) == 403


@pytest.mark.parametrize("given", ["callers", "false", "operator"])
def test_a_misspelt_external_is_refused(given):
    with pytest.raises(DefinitionError, match='external must be True, False or "caller"'):
        Tool.from_schema({"name": "t", "description": "T.", "input_schema": {"type": "object"}}, len, external=given)


def test_an_operator_erases_a_caller_of_their_own_tenant(chats):
    kept = [chats.ask(who=who)["id"] for who in ("namesake", "bob")]
    chats.ask()
    chats.ask(call("refund", amount=1))
    refused = [chats.ann.delete("/v1/callers/ann"), chats.rival.delete("/v1/callers/ann?tenant=a")]
    assert [each.status_code for each in [*refused, chats.ops.delete("/v1/callers/ops")]] == [403] * 3
    assert chats.root.delete("/v1/callers/ann").json() == {"runs": 0}
    assert (chats.ops.delete("/v1/callers/ann").json(), ids(chats.root)) == ({"runs": 2}, kept[::-1])
    assert (chats.root.delete("/v1/callers/ann?tenant=b").json(), ids(chats.root)) == ({"runs": 1}, kept[1:])
    assert chats.ops.delete("/v1/callers/a%00b").json() == {"runs": 0}


def test_a_caller_with_an_unsettled_write_is_erased_only_by_force(chats):
    chats.ask()
    chats.ask(call("ship"))
    refused = chats.ops.delete("/v1/callers/ann")
    assert (refused.status_code, "`force`" in refused.json()["detail"], len(ids(chats.ann))) == (409, True, 2)
    assert (chats.ops.delete("/v1/callers/ann?force=true").json(), ids(chats.ann)) == ({"runs": 2}, [])
