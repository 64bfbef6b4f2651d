"""Through an SDK client, a later request reuses the head of an earlier one. No server or hook can tell."""

import asyncio
import json
import logging
import time
from functools import wraps
from itertools import count

import anthropic
import httpx2
import pytest
from hops import Answer, Hop
from support import MODEL, make_client, use
from wire import DONE, body, error, message

from toolbound import Agent, AsyncAgent, tool
from toolbound._model.errors import MOST_REPLY_BYTES


def asking(number, **options):
    return Answer(*body(200, message(use(f"toolu_{number}", "look", n=number), stop="tool_use")), **options)


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def is_async(request):
    return request.param


@pytest.fixture
def play(is_async):
    """Makes runs on one agent. `prepare` gets the client before each run, and `between` at each call."""

    def play(*answers, prepare=None, between=None, runs=1, **options):
        @tool(effect="read")
        def look(n: int) -> int:
            """Look."""
            return between(client) if between else n

        def prompts():
            for number in range(runs):
                if prepare:
                    prepare(client, number)
                yield "Go."

        async def asynchronously():
            async with client, AsyncAgent(MODEL, [look], client=client) as agent:
                return [await agent.run(prompt) for prompt in prompts()]

        def synchronously():
            with client, Agent(MODEL, [look], client=client) as agent:
                return [agent.run(prompt) for prompt in prompts()]

        with Hop(*answers) as hop:
            client = make_client(hop.url, is_async, **{"max_retries": 0} | options)
            return (asyncio.run(asynchronously()) if is_async else synchronously())[-1], hop.seen

    return play


def header(seen, name):
    return [request["headers"].get(name) for request in seen]


def test_the_sdk_builds_one_request_and_the_others_are_the_same(play, monkeypatch):
    built, real = [], anthropic._base_client.BaseClient._build_request
    monkeypatch.setattr(
        anthropic._base_client.BaseClient, "_build_request", lambda *a, **k: built.append(1) or real(*a, **k)
    )
    options = {"default_headers": {"X-Team": "blue"}, "default_query": {"region": "east 1"}}
    run, seen = play(asking(1), Answer(), asking(2), Answer(), runs=2, **options)
    assert (run.text, len(built)) == ("Done.", 1)
    assert [len(json.loads(request["body"])["messages"]) for request in seen] == [1, 3, 1, 3]
    heads = [(request["path"], request["headers"] | {"content-length": ""}) for request in seen]
    assert heads == [("/v1/messages?region=east%201", heads[0][1] | {"x-team": "blue"})] * 4


def test_a_key_that_is_rotated_during_a_run_is_used_at_once(play):
    _, seen = play(asking(1), Answer(), between=lambda client: setattr(client, "api_key", "dummy-two"))
    assert header(seen, "authorization") == ["Bearer dummy-key", "Bearer dummy-two"]


def test_headers_that_change_between_runs_are_sent(play):
    _, seen = play(Answer(), runs=2, prepare=lambda client, n: client._client.headers.update({"X-Run": str(n)}))
    assert header(seen, "x-run") == ["0", "1"]


@pytest.mark.parametrize("whose", ["http", "sdk"])
def test_a_header_that_is_rotated_during_a_run_is_used_at_once(play, whose):
    given = {"X-Team": "blue"}

    def rotate(client):
        (client._client.headers if whose == "http" else given).update({"X-Token": "two"})

    assert header(play(asking(1), Answer(), between=rotate, default_headers=given)[1], "x-token") == [None, "two"]


@pytest.mark.parametrize("where", ["send", "build_request", "first hook"])
def test_what_is_added_for_one_caller_does_not_go_out_for_the_next(play, is_async, where):
    def stamp(request):
        if tenants[-1]:
            request.headers["X-Tenant-Key"] = tenants[-1]
        return request

    async def stamp_async(request):
        stamp(request)

    def prepare(client, number):
        tenants.append("ann's" if number == 1 else None)
        http, real = client._client, getattr(client._client, where, None)
        if number == 1 and where == "first hook":
            http.event_hooks["request"].insert(0, stamp_async if is_async else stamp)
        elif number == 1 and where == "send":
            http.send = lambda request, **options: real(stamp(request), **options)
        elif number == 1:
            http.build_request = lambda *args, **options: stamp(real(*args, **options))
        # So that the SDK builds Ann's request.
        client.api_key = f"dummy-{min(number, 1)}"

    tenants = []
    assert header(play(Answer(), runs=3, prepare=prepare)[1], "x-tenant-key") == [None, "ann's", None]


def test_a_timeout_that_a_hook_sets_holds_for_that_request_alone(play, is_async):
    def shorten(request):
        found.append(request.extensions["timeout"]["read"])
        request.extensions["timeout"]["read"] -= 1

    async def shorten_async(request):
        shorten(request)

    def prepare(client, _):
        client._client.event_hooks["request"].append(shorten_async if is_async else shorten)

    found = []
    play(asking(1), asking(2), Answer(), prepare=prepare, timeout=60)
    assert found == [60, 60, 60]


def test_a_cookie_that_has_expired_is_not_sent(play):
    def wait(client):
        if next(calls):
            next(iter(client._client.cookies.jar)).expires = int(time.time()) - 1

    calls = count()
    _, seen = play(asking(1, headers={"set-cookie": "node=a; Max-Age=600"}), asking(2), Answer(), between=wait)
    assert header(seen, "cookie") == [None, "node=a", None]


def test_the_sdks_debug_log_has_every_request(play, caplog):
    with caplog.at_level(logging.DEBUG, "anthropic"):
        play(asking(1), Answer())
    assert caplog.text.count("Sending HTTP Request") == 2


@pytest.mark.parametrize("failing", [0, 1], ids=["first", "later"])
def test_any_error_in_reading_a_whole_reply_is_retried(play, is_async, failing, monkeypatch):
    class Broken(httpx2.SyncByteStream, httpx2.AsyncByteStream):
        def __iter__(self):
            raise OSError("The tunnel is gone.")

        __aiter__ = __iter__

    def answer(request):
        if (number := next(numbers)) == failing:
            return httpx2.Response(200, stream=Broken())
        return httpx2.Response(200, content=(asking(1) if number < 2 else Answer()).data)

    def prepare(client, _):
        monkeypatch.setattr(client._client, "_transport", httpx2.MockTransport(answer))

    numbers = count()
    run, _ = play(prepare=prepare, max_retries=1)
    assert (run.text, run.error) == ("Done.", None)


def test_a_gateways_cookie_goes_back_as_it_was_last_set(play):
    sticky = [asking(n, headers={"set-cookie": f"node={node}"}) for n, node in enumerate("aab")]
    assert header(play(*sticky, Answer())[1], "cookie") == [None, "node=a", "node=a", "node=b"]


def test_a_hook_sees_each_request_without_what_it_added_to_the_last(play, is_async):
    numbers = count()

    def stamp(request):
        request.headers.setdefault("X-Request", str(next(numbers)))

    async def stamp_async(request):
        stamp(request)

    def prepare(client, _):
        client._client.event_hooks["request"].append(stamp_async if is_async else stamp)

    assert header(play(asking(1), asking(2), Answer(), prepare=prepare)[1], "x-request") == ["0", "1", "2"]


def test_an_auth_of_the_http_client_signs_each_request_once(play):
    class Signing(httpx2.Auth):
        def auth_flow(self, request):
            request.headers.setdefault("X-Signed", str(len(request.content)))
            yield request

    _, seen = play(asking(1), Answer(), prepare=lambda client, _: setattr(client._client, "auth", Signing()))
    assert header(seen, "x-signed") == header(seen, "content-length")


@pytest.mark.parametrize("method", ["post", "request"])
def test_a_patch_of_the_sdk_sees_every_request_from_its_start(play, monkeypatch, method):
    def prepare(client, number):
        real = getattr(type(client), method)
        if number:
            monkeypatch.setattr(type(client), method, wraps(real)(lambda *a, **k: spied.append(1) or real(*a, **k)))

    spied = []
    _, seen = play(Answer(), asking(1), Answer(), runs=2, prepare=prepare)
    assert (len(seen), len(spied)) == (3, 2)


def test_a_redirect_is_not_remembered(play):
    _, seen = play(Answer(307, headers={"location": "/moved"}), asking(1), Answer())
    assert [request["path"] for request in seen] == ["/v1/messages", "/moved", "/v1/messages"]


FAILURES = {
    "no response": Answer(None, then="close"),
    "half a body": Answer(then="close", length=len(DONE[2]) + 9),
    "silence": Answer(None, then="hang"),
    "silence in the body": Answer(then="hang", length=len(DONE[2]) + 9),
    "overloaded": Answer(*body(529, error("Overloaded", "overloaded_error")), {"request-id": "req_1"}),
    "half an error": Answer(*body(401, error("No.")), then="close", length=999),
    "a page": Answer(502, "text/html", b"<h1>Bad gateway</h1>"),
    "not gzip": Answer(headers={"content-encoding": "gzip"}),
    "endless": Answer(more=lambda: [b" " * 2**20] * (MOST_REPLY_BYTES // 2**20 + 1)),
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * ("silence" in n)) for n in FAILURES])
def test_a_later_request_fails_as_a_first_one_does(play, name):
    # Only the requests that get no answer may time out.
    timeout = anthropic.Timeout(60, read=2 if name.startswith("silence") else 60)
    first, later = (play(*before, FAILURES[name], timeout=timeout)[0] for before in ([], [asking(1)]))
    assert (first.reason, later.reason, later.rounds) == ("api_error", "api_error", 1)
    facts = [(run.error.type, run.error.status, run.error.request_id) for run in (first, later)]
    assert facts[0] == facts[1]
