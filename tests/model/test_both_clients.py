"""The same runs through the direct client and through the SDK, which must come out the same."""

import asyncio
import gzip
import json
import re
import zlib
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import anthropic
import httpx2
import pytest
from hops import Answer, Hop, new_authority, recorded
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support import MODEL, Shop, exchanges, needs_recordings, text, use
from wire import DONE, body, error, message, say, sse, start, stop, whole

from toolbound import AsyncAgent, DefinitionError, Limits, Retrying, TextDelta, ThinkingDelta
from toolbound._model import direct
from toolbound._model.clients import make_client
from toolbound._model.environment import Proxies, direct_settings

KEY = "dummy-key-of-some-length"
CALL = Answer(*body(200, message(use("a", "lookup", sku="茶"), stop="tool_use")))
STREAM = Answer(*sse(whole(*say("还有 7 件。"))))
# Each HTTP library words these in its own way.
OWN_HEADERS = re.compile(r"x-stainless-.*|user-agent|accept-encoding|connection")


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    for name in ("no_proxy", "NO_PROXY", "SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def hop():
    with ExitStack() as stack:
        yield lambda *answers, **options: stack.enter_context(Hop(*answers, **options))


@pytest.fixture
def compare(monkeypatch):
    """Gives what the direct client did, having checked that the SDK does the same."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)

    async def observe(client, hops, streamed, prompt, options):
        exporter.clear()
        for each in hops:
            each.seen, each.peers = [], []
        events = []
        async with AsyncAgent(MODEL, Shop().tools, client=client, **options) as agent:
            is_direct = isinstance(agent._runner._clients.get(), direct.DirectClient)
            if streamed:
                async with agent.stream(prompt, run_id="r") as stream:
                    events = [event async for event in stream]
            run = stream.run if streamed else await agent.run(prompt, run_id="r")
        if client:
            await client.close()
        seen, spans = [each.seen for each in hops], exporter.get_finished_spans()
        return SimpleNamespace(run=run, events=events, seen=seen, spans=spans, is_direct=is_direct)

    def compare(*hops, url=None, is_direct=True, streamed=False, prompt="查一下。", sdk=None, **options):
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url or hops[0].url)
        theirs = asyncio.run(observe(make_client(asynchronous=True, **sdk or {}), hops, streamed, prompt, options))
        ours = asyncio.run(observe(None, hops, streamed, prompt, options))
        assert (ours.is_direct, theirs.is_direct) == (is_direct, False)
        assert comparable(ours) == comparable(theirs)
        ours.theirs = theirs
        return ours

    return compare


def comparable(observed):
    run, failure = observed.run, observed.run.error
    is_network = failure and failure.type in ("connection_error", "timeout_error")
    chats = {f"{span.context.span_id:016x}": span.attributes.get("toolbound.round") for span in observed.spans}

    def attributes(span):
        return dict(span.attributes) | {
            "gen_ai.conversation.id": span.attributes["gen_ai.conversation.id"] == run.conversation
        }

    def request(seen):
        headers = {name: value for name, value in seen["headers"].items() if not OWN_HEADERS.fullmatch(name)}
        if "traceparent" in headers:
            headers["traceparent"] = chats[headers["traceparent"].split("-")[2]]
        if seen["method"] == "CONNECT":
            headers = {"proxy-authorization": headers.get("proxy-authorization")}
        return seen | {"headers": headers}

    return {
        "requests": [list(map(request, seen)) for seen in observed.seen],
        "run": (run.status, run.reason, run.messages, run.usage, run.cost, run.model, run.rounds),
        "calls": [replace(call, seconds=0) for call in run.calls],
        "error": replace(failure, message="") if is_network else failure,
        "said": "".join(event.text for event in observed.events if isinstance(event, TextDelta | ThinkingDelta)),
        "events": [type(event) for event in observed.events],
        "spans": [(span.name, span.kind, span.status.status_code, attributes(span)) for span in observed.spans],
    }


def test_a_run_with_a_call(compare, hop):
    ours = compare(origin := hop(CALL, Answer()))
    assert (ours.run.text, len(set(origin.peers))) == ("Done.", 1)
    for observed in (ours, ours.theirs):
        headers = observed.seen[0][1]["headers"]
        assert re.search(r"\btoolbound/\d", headers["user-agent"])
        assert (headers["authorization"], "traceparent" in headers) == (f"Bearer {KEY}", True)


def test_a_beta_and_a_body_of_megabytes(compare, hop, recwarn):
    ours = compare(hop(), prompt="长" * 500_000, params={"betas": ["some-beta"]}, compaction=None)
    (request,) = ours.seen[0]
    assert (len(request["body"]) > 2**20, request["headers"]["anthropic-beta"]) == (True, "some-beta")
    assert not [warning for warning in recwarn if "large body" in str(warning.message)]


@pytest.mark.parametrize(
    ("tail", "is_direct"),
    [
        *((tail, True) for tail in ("/", "/api/anthropic", "/api/anthropic/", "/v1", "/a.b/~c")),
        *((tail, False) for tail in ("/a?key=1", "?key=1", "/a%2Fb", "/中转", "/a/../b", "//a", "/a#b")),
    ],
)
def test_a_base_url(compare, hop, tail, is_direct):
    origin = hop()
    assert compare(origin, url=origin.url + tail, is_direct=is_direct).run.text == "Done."


def test_a_base_url_that_ends_in_v1_is_explained(compare, hop):
    origin = hop(Answer(*body(404, "404 page not found")))
    assert "Remove /v1 from it" in compare(origin, url=f"{origin.url}/v1").run.error.message


@pytest.mark.parametrize(("host", "is_direct"), [("127.1", False), ("localhost", True)])
def test_a_base_url_with_another_name_for_the_host(compare, hop, host, is_direct):
    origin = hop()
    assert compare(origin, url=origin.url.replace("127.0.0.1", host), is_direct=is_direct).run.text == "Done."


def test_a_base_url_with_a_password(compare, hop):
    origin = hop()
    assert compare(origin, url=origin.url.replace("//", "//u:p@"), is_direct=False).run.text == "Done."


@pytest.mark.parametrize(
    ("variables", "is_direct", "authorization"),
    [
        ({"API_KEY": "", "AUTH_TOKEN": "a-token"}, True, "a-token"),
        ({"API_KEY": "a-key \r\n"}, True, "a-key"),
        ({"MODEL": "m", "DEFAULT_HAIKU_MODEL": "m"}, True, KEY),
        ({"AUTH_TOKEN": "a-token"}, True, "a-token"),
        ({"AUTH_TOKEN": "a-token", "LOG": "off"}, False, "a-token"),
        ({"CUSTOM_HEADERS": "X-Relay: 1\nUser-Agent: only-this"}, False, KEY),
        ({"OPEN_TELEMETRY": "false"}, False, KEY),
        ({"OPEN_TELEMETRY_PROPAGATION": "false"}, False, KEY),
        ({"OPEN_TELEMETRY_TRACES_CONTENT_MODE": "content"}, False, KEY),
    ],
)
def test_the_variables(compare, hop, monkeypatch, variables, is_direct, authorization):
    for name, value in variables.items():
        monkeypatch.setenv(f"ANTHROPIC_{name}", value)
    headers = compare(hop(), is_direct=is_direct).seen[0][0]["headers"]
    assert headers["authorization"].split() == ["Bearer", authorization]
    assert (KEY in str(headers)) == (authorization == KEY)
    assert ("traceparent" in headers) == ("false" not in variables.values())
    assert (headers["user-agent"] == "only-this") == ("CUSTOM_HEADERS" in variables)


def test_any_other_variable_that_the_sdk_reads_leaves_the_work_to_it(monkeypatch):
    source = "".join(path.read_text("utf-8") for path in Path(anthropic.__file__).parent.rglob("*.py"))
    names = set(re.findall(r'"(ANTHROPIC_[A-Z_]+)"', source))
    understood = set()
    for name in names - {"ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_BASE_URL"}:
        with monkeypatch.context() as patch:
            patch.setenv(name, "1")
            understood |= {name} if direct_settings() else set()
    assert (len(names) > 20, understood, KEY in repr(direct_settings())) == (True, set(), False)


@pytest.mark.parametrize(
    ("variables", "is_proxied", "is_direct"),
    [
        ({"HTTP_PROXY": "{url}"}, True, True),
        ({"http_proxy": "{address}"}, True, True),
        ({"ALL_PROXY": "http://ann:p%40ss@{address}"}, True, True),
        ({"HTTP_PROXY": "http://ann:%E5%AF%86%E7%A0%81@{address}"}, True, False),
        ({"HTTP_PROXY": "http://ann:caf%C3%A9@{address}"}, True, False),
        ({"HTTPS_PROXY": "{url}"}, False, True),
        ({"HTTP_PROXY": "{url}", "NO_PROXY": "*"}, False, True),
        ({"HTTP_PROXY": "{url}", "no_proxy": "example.com, 127.0.0.1"}, False, True),
        ({"HTTP_PROXY": "{url}", "NO_PROXY": "127.0.0.0/8"}, False, True),
        ({"HTTP_PROXY": "{url}", "NO_PROXY": "localhost,10.0.0.0/8,::1,.example.com"}, True, True),
        ({"HTTP_PROXY": "{url}", "NO_PROXY": "127.0.0.1:1"}, True, False),
        ({"HTTP_PROXY": "{url}", "NO_PROXY": "http://127.0.0.1"}, False, False),
    ],
)
@pytest.mark.one_in(5)
def test_a_proxy(compare, hop, monkeypatch, variables, is_proxied, is_direct):
    origin, proxy = hop(), hop()
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(url=proxy.url, address=proxy.url.removeprefix("http://")))
    ours = compare(origin, proxy, is_direct=is_direct)
    assert (ours.run.text, list(map(len, ours.seen))) == ("Done.", [0, 1] if is_proxied else [1, 0])


@pytest.mark.parametrize("entry", ["example.com", ".example.com", "*.example.com", "localhost", "com", "0.0.1", "::1"])
def test_no_proxy_covers_the_names_that_it_does_for_the_sdk(monkeypatch, entry):
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:9")
    monkeypatch.setenv("NO_PROXY", entry)
    proxies = direct_settings().proxies
    with httpx2.Client(verify=False) as theirs:
        for host in ("example.com", "api.example.com", "myexample.com", "localhost", "a.localhost", "127.0.0.1"):
            is_exempt = theirs._transport_for_url(httpx2.URL(f"https://{host}")) is theirs._transport
            assert (host, proxies.for_host("https", host) is None) == (host, is_exempt)
    assert Proxies().for_host("https", "example.com") is None


@pytest.mark.parametrize("trouble", [None, "unknown authority", "another name"])
def test_a_private_authority(compare, hop, monkeypatch, tmp_path, trouble):
    authority, file = new_authority(tmp_path)
    if trouble != "unknown authority":
        monkeypatch.setenv("SSL_CERT_FILE", file)
    ours = compare(hop(authority=authority, name="example.com" if trouble == "another name" else "127.0.0.1"))
    if trouble:
        assert (ours.seen, "CERTIFICATE_VERIFY_FAILED" in ours.run.error.message) == ([[]], True)
    else:
        assert ours.run.text == "Done."


def test_a_missing_file_of_certificates_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "none.pem"))
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "https://127.0.0.1:9")
    with pytest.raises(DefinitionError, match="SSL_CERT_FILE"):
        asyncio.run(AsyncAgent(MODEL).run("Go."))


@pytest.mark.parametrize("status", [200, 407])
def test_a_tunnel_shows_the_proxy_no_key_and_the_run_no_password(compare, hop, monkeypatch, tmp_path, status):
    authority, file = new_authority(tmp_path)
    origin, proxy = hop(authority=authority), hop(Answer(status))
    monkeypatch.setenv("SSL_CERT_FILE", file)
    monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", "//ann:hunter22@"))
    ours = compare(origin, proxy)
    assert ours.run.status == ("answered" if status == 200 else "stopped")
    assert (KEY in str(ours.seen[1]), "hunter22" in str(ours.run.error)) == (False, False)


@pytest.mark.parametrize("answer", [Answer(), STREAM], ids=["json", "stream"])
@pytest.mark.parametrize(("encoding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress), ("gzip", bytes)])
def test_a_compressed_reply(compare, hop, answer, encoding, pack):
    packed = replace(answer, data=pack(answer.data), headers={"content-encoding": encoding})
    run = compare(hop(packed), streamed=answer is STREAM).run
    assert run.status == ("stopped" if pack is bytes else "answered")


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_keeps_the_key_at_home(compare, hop, status):
    other = hop()
    moved = Answer(307, headers={"location": "/moved?a=%2F"})
    origin = hop(moved, Answer(status, headers={"location": other.url.replace("127.0.0.1", "localhost")}))
    ours = compare(origin, other)
    keys = [["authorization" in request["headers"] for request in seen] for seen in ours.seen]
    assert (ours.run.text, keys) == ("Done.", [[True, True], [False]])


@pytest.mark.parametrize(
    ("target", "has_key"),
    [
        ("https://a.test/x", True),
        ("https://a.test:8443/", False),
        ("http://a.test:81/", False),
        ("https://b.test", False),
    ],
)
def test_the_key_follows_to_the_same_hosts_https_alone(target, has_key):
    assert direct._may_have_key(direct.URL(target), direct.URL("http://a.test/v1/messages")) == has_key


@pytest.mark.parametrize("location", ["/again", "ftp://127.0.0.1:9/", None])
def test_a_redirect_that_leads_nowhere(compare, hop, location):
    run = compare(hop(Answer(307, data=b"", headers={"location": location} if location else {}))).run
    assert run.error.type == ("connection_error" if location else "http_error")


def test_a_cookie_goes_back(compare, hop):
    ours = compare(hop(replace(CALL, headers={"set-cookie": "route=a/b=; Path=/"}), Answer()))
    assert ours.seen[0][1]["headers"]["cookie"] == "route=a/b="


@pytest.mark.parametrize("hanging", [Answer(None, then="hang"), replace(STREAM, data=STREAM.data[:200], length=9999)])
@pytest.mark.one_in(2)
def test_a_timeout(compare, hop, monkeypatch, hanging):
    monkeypatch.setattr(direct, "_READ_SECONDS", 0.2)
    run = compare(hop(hanging), streamed=True, sdk={"timeout": httpx2.Timeout(60, read=0.2)}).run
    assert (run.error.type, run.error.attempts) == ("timeout_error", 3)


def test_the_sdks_defaults_are_ours():
    limit = anthropic.DEFAULT_TIMEOUT
    assert (limit.connect, limit.read) == (direct._CONNECT_SECONDS, direct._READ_SECONDS)


def test_nobody_listens(compare):
    assert "127.0.0.1:9" in compare(url="http://127.0.0.1:9").run.error.message


def test_a_connection_that_the_server_has_closed_costs_no_attempt(hop, monkeypatch):
    origin = hop(Answer(then="close"))
    monkeypatch.setenv("ANTHROPIC_BASE_URL", origin.url)

    async def twice():
        async with AsyncAgent(MODEL) as agent:
            await agent.run("Go.")
            # This blocks the event loop, which so has had no chance to notice.
            origin.dropped.acquire()
            async with agent.stream("Go.") as stream:
                return [event async for event in stream if isinstance(event, Retrying)], stream.run.status

    assert (asyncio.run(twice()), len(origin.seen)) == (([], "answered"), 2)


ANSWERS = {
    "no answer": Answer(None, then="close"),
    "a cut body": Answer(length=9999, then="close"),
    "a cut stream": replace(STREAM, data=STREAM.data[:400], length=9999, then="close"),
    "a stream that is cut after its end": replace(STREAM, length=9999, then="close"),
    "a stream with CRLF": replace(STREAM, data=STREAM.data.replace(b"\n", b"\r\n")),
    "a stream called JSON": replace(STREAM, kind="application/json"),
    "events without names": Answer(*sse([*whole(*say("Hi.")), "data: [DONE]\n\n"], head="")),
    "an error in a stream": Answer(*sse([*whole(*say("Hi."))[:3], error("Busy", "overloaded_error")])),
    "thinking": Answer(*sse(whole(start({"type": "thinking", "thinking": "Hm.", "signature": "s"}), stop()))),
    "an error with a 200": Answer(*body(200, error("No such model."))),
    "a login page": Answer(200, "text/html", b"<html>Sign in</html>"),
    "a page in GBK": Answer(502, "text/html; charset=gbk", "网关错误".encode("gbk")),
    "an unknown charset": Answer(502, "text/html; charset=none", b"Bad gateway"),
    "an empty 500": Answer(500, data=b""),
    "a cut 400": Answer(400, length=9999, then="close"),
    "a 401 that quotes the key": Answer(*body(401, error(f"Bad key {KEY}", "authentication_error"))),
    "a 429": Answer(*body(429, error("Slow", "rate_limit_error")), {"retry-after-ms": "1", "request-id": "req_1"}),
    "a 500 that is final": Answer(*body(500, error("No", "api_error")), {"x-should-retry": "false"}),
    "a long header": Answer(headers={"content-security-policy": "x" * 20_000}),
    "UTF-16": Answer(data=json.dumps(message(text("好"))).encode("utf-16")),
    "a 204": Answer(204, DONE[1], b""),
}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", ANSWERS)
@pytest.mark.one_in(3)
def test_an_odd_answer(compare, hop, name, streamed):
    run = compare(hop(ANSWERS[name]), streamed=streamed).run
    assert KEY not in str(run.error)
    assert not run.error or run.error.type != "client_error"


@pytest.mark.slow
@needs_recordings
def test_every_recorded_reply_and_error(compare, hop):
    origin, count = hop(), 0
    for _, exchange in exchanges():
        origin.answers = [recorded(exchange), Answer()]
        compare(origin, streamed=bool(exchange["sse"]), limits=Limits(rounds=2))
        count += 1
    assert count > 300
