"""What reaches an API, and what comes of each way in which it answers."""

import asyncio
import base64
import gzip
import json
import logging
import multiprocessing
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl

import pytest
import trustme
from serving import Api, Deployment
from support import MODEL, cli, outcomes, records_of
from warm import warm_python

from toolbound import Caller, Cap, ToolError
from toolbound.openapi import OpenAPI
from toolbound.testing import FakeClaude, call

TEXT, SECRET = {"type": "string"}, "opaque/value+0123456789"
ID = {"name": "id", "in": "path", "required": True, "schema": TEXT}
SHOP = {
    "openapi": "3.0.3",
    "servers": [{"url": "http://127.0.0.1:9"}],
    "paths": {
        "/orders/{id}": {
            "parameters": [ID],
            "get": {"operationId": "read"},
            "put": {"operationId": "put"},
            "delete": {"operationId": "delete"},
            "post": {"operationId": "post", "parameters": [{"name": "Idempotency-Key", "in": "header"}]},
        },
        "/orders/export": {"get": {"operationId": "export"}},
        "/orders/{id}:purge": {"get": {"operationId": "purge"}},
        "/users/{id}/invoices": {"get": {"operationId": "invoices", "parameters": [ID]}},
        "/users/me/{id}": {"get": {"operationId": "mine", "parameters": [ID]}},
        "/files/{id}": {"get": {"operationId": "file", "parameters": [ID | {"x-multi-segment": True}]}},
    },
}


@contextmanager
def listening(tls=None):
    """A server that notes each request, and gives its `answers` in turn. The last is repeated."""
    api = SimpleNamespace(seen=[], answers=[(200, {}, b"{}")], done=threading.Event())

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            api.seen.append(SimpleNamespace(method=self.command, path=self.path, headers=self.headers, body=body))
            answer, self.close_connection = api.answers[min(len(api.seen), len(api.answers)) - 1], True
            if answer == "hang":
                api.done.wait()
            elif answer != "drop":
                self.send_response(answer[0])
                for name, value in {"content-length": len(answer[2]), **answer[1]}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(answer[2])

        do_GET = do_PUT = do_POST = do_DELETE = answer

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        api.url = f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield api
        finally:
            api.done.set()
            server.shutdown()


@pytest.fixture
def api():
    with listening() as api:
        yield api


def tools(api, spec=SHOP, **more):
    return OpenAPI(spec, base_url=api.url, allow="*", **more).tools


def play(harness, api, name, input=None, spec=SHOP, **more):
    asked = {"type": "tool_use", "name": name, "input": {"id": "7"} if input is None else input}
    return harness.play(asked, "Well.", tools=tools(api, spec, **more))


@pytest.mark.parametrize(
    ("answer", "read", "reads", "write"),
    [
        ((204, {}, b""), "ok", 1, "ok"),
        ((401, {}, b""), "denied", 1, "denied"),
        ((403, {}, b""), "denied", 1, "denied"),
        ((409, {}, b""), "failed", 1, "failed"),
        ((429, {}, b""), "failed", 3, "failed"),
        ((503, {}, b"inner workings"), "failed", 3, "unknown"),
        ("drop", "failed", 3, "unknown"),
        ((200, {"content-length": 99}, b"half"), "failed", 3, "ok"),
        ((200, {"content-encoding": "gzip"}, b"not gzip"), "failed", 3, "ok"),
        ((303, {"location": "/v1/orders/7"}, b""), "failed", 6, "unknown"),
        ((307, {"location": "/v1/orders/7"}, b""), "failed", 6, "unknown"),
    ],
)
@pytest.mark.parametrize("name", ["read", "post", "put", "delete"])
def test_the_outcome_is_what_can_be_known(one, api, name, answer, read, reads, write):
    api.answers = [answer]
    run = play(one, api, name)
    assert (run.calls[0].outcome, len(api.seen)) == ((read, reads) if name == "read" else (write, 1))
    assert "inner workings" not in one.told()


@pytest.mark.one_in(2)
def test_a_write_that_times_out_is_unknown(both, api):
    api.answers = ["hang"]
    run = play(both, api, "put", options={"put": {"timeout": 1.5}})
    assert (outcomes(run), len(api.seen)) == ([("unknown", "timeout")], 1)


def test_a_write_that_never_left_has_failed(both):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        run = play(both, SimpleNamespace(url=f"http://127.0.0.1:{unheard.getsockname()[1]}"), "post")
    assert outcomes(run) == [("failed", "tool_error")] and "nothing was sent" in both.told()


@pytest.mark.slow
def test_a_write_whose_handshake_stalls_has_failed(one):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        api = SimpleNamespace(url=f"https://127.0.0.1:{silent.getsockname()[1]}")
        assert outcomes(play(one, api, "post", options={"*": {"timeout": 3}})) == [("failed", "tool_error")]


def test_certificates_are_checked(one, monkeypatch, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with listening(tls) as api:
        assert (play(one, api, "post").calls[0].outcome, api.seen) == ("failed", [])
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert play(one, api, "post").calls[0].outcome == "ok"


def test_an_idempotent_write_is_retried_under_one_key(one, api):
    api.answers, keys = [(502, {}, b""), (201, {}, b"")], []
    headers = lambda ctx: keys.append(ctx.idempotency_key) or {"idempotency-key": "fixed"}  # noqa: E731
    run = play(one, api, "post", options={"post": {"effect": "idempotent"}}, headers=headers)
    assert run.calls[0].outcome == "ok"
    assert [each.headers.get_all("Idempotency-Key") for each in api.seen] == [keys, keys]


@pytest.mark.parametrize(
    "value",
    [
        "../admin",
        "..",
        ".",
        "",
        "7/refund",
        "7\\x",
        "%2e%2e",
        "a%2Fb",
        "..;x",
        "export",
        "Export",
        "export\n",
        "7:purge",
    ],
)
def test_a_path_argument_reaches_no_other_route(one, api, value):
    asked, guarded = [], tools(api, options={"*": {"approval": True}})
    run = one.play(call("read", id=value), "Well.", tools=guarded, approver=lambda *args: asked.append(args))
    assert (run.calls[0].outcome, asked, api.seen) == ("invalid", [], [])


@pytest.mark.parametrize(
    ("name", "value", "path"),
    [
        ("read", "7?x=1#y", "/v1/orders/7%3Fx%3D1%23y"),
        ("read", "订 a..b", "/v1/orders/%E8%AE%A2%20a..b"),
        ("put", "export", "/v1/orders/export"),
        ("invoices", "me", None),
        ("invoices", "meg", "/v1/users/meg/invoices"),
        ("file", "a/b.txt", "/v1/files/a/b.txt"),
        ("file", "a/../../admin", None),
    ],
)
def test_a_path_argument_is_encoded(one, api, name, value, path):
    play(one, api, name, {"id": value})
    assert [each.path for each in api.seen] == [path] * bool(path)


def test_a_read_follows_a_redirect_only_within_the_base_url(one, api):
    with listening() as other:
        for location in (other.url + "/orders/8", "/admin", "/v1/../admin", "/v1/%2e%2e/admin", "/v10", "http://["):
            api.answers, api.seen = [(302, {"location": location}, b"")], []
            assert (play(one, api, "read").calls[0].outcome, len(api.seen), other.seen) == ("failed", 1, [])
    api.answers, api.seen = [(307, {"location": "7/"}, b""), (200, {}, b"here")], []
    assert play(one, api, "read", headers={"X-Key": SECRET}).calls[0].result == "here"
    assert (api.seen[1].path, api.seen[1].headers["x-key"]) == ("/v1/orders/7/", SECRET)


def test_callers_share_nothing_and_the_environment_adds_nothing(both, api, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password mine\n")
    api.answers = [(200, {"set-cookie": "session=ann"}, b"{}")]

    async def headers(ctx):
        return {"X-User": ctx.caller.id}

    agent = both.agent(tools(api, headers=headers))
    with listening() as proxy:
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", "")
        asyncio.run(tools(api, headers={"X-User": "nobody"})[0]({"id": "7"}))
        monkeypatch.delenv("HTTP_PROXY")
    for user in ("ann", "bob"):
        both.fake.add(call("read", id="7"), "Well.")
        both.ask(agent, caller=Caller(user))
    sent = [[each.headers[name] for name in ("x-user", "cookie", "authorization")] for each in api.seen]
    assert (sent, proxy.seen) == ([[user, None, None] for user in ("nobody", "ann", "bob")], [])


@pytest.mark.parametrize("status", [200, 400, 401, 500])
def test_an_echoed_credential_is_shown_nowhere(one, api, journal, caplog, status):
    caplog.set_level(logging.DEBUG)
    echo = json.dumps({"a": f"Bearer {SECRET}", "b": f"bad {SECRET}"}).replace("+", "\\u002b").replace("/", "\\/")
    api.answers = [(status, {"x-echo": SECRET}, echo.encode())]
    agent = one.agent(tools(api, headers=lambda ctx: {"Authorization": f"Bearer {SECRET}"}), journal=journal)
    one.fake.add(call("post", id="7"), "Well.")
    run = one.ask(agent)
    assert api.seen[0].headers["authorization"] == f"Bearer {SECRET}"
    assert ("bad ***" in one.told()) == (status != 500)
    assert "0123456789" not in f"{one.told()} {caplog.text} {records_of(agent, run.id)} {run.calls}"


@pytest.mark.parametrize(
    ("header", "echo", "shown"),
    [
        ("Bearer opaque/value+01==", r"log: opaque\/value\u002B01\u003d\u003d.", "log: ***."),
        ("Bearer opaque/value+01==", "?t=opaque/value%2b01%3D%3D&", "?t=***&"),
        ("Bearer opaque/value+01==", "<b>opaque&#x2F;value&#43;01==</b>", "<b>***</b>"),
        ("Basic " + base64.b64encode(b"ann:open-sesame").decode(), "ann gave open-sesame", "ann gave ***"),
        ("Basic " + base64.b64encode(b"our-own-key:").decode(), "bad our-own-key", "bad ***"),
        ('OAuth oauth_token="opaque-value"', "bad opaque-value", "bad ***"),
        ("sid=s%3Aopaque-value", "bad s:opaque-value", "bad ***"),
        ("1001", r"total 210015, for 1001, a\n1001", r"total 210015, for ***, a\n***"),
    ],
)
def test_a_credential_is_masked_however_it_is_spelt_and_nothing_else_is(one, api, header, echo, shown):
    api.answers = [(200, {}, echo.encode())]
    assert play(one, api, "read", headers={"Authorization": header}).calls[0].result == shown


def test_headers_passed_on_from_another_request_leave_the_body_whole(one, api):
    passed_on = {"Content-Length": "3", "Content-Encoding": "gzip", "Transfer-Encoding": "chunked", "X-Key": SECRET}
    play(one, api, "op", {"body": [100000]}, operation([], {"type": "array"}), headers=lambda ctx: passed_on)
    (sent,) = api.seen
    assert (sent.body, sent.headers["content-encoding"], sent.headers["x-key"]) == (b"[100000]", None, SECRET)


def test_a_sub_agents_approval_outlasts_headers_that_raise(one, api, journal):
    vault, options = {}, {"post": {"approval": True}}
    clerk = one.agent(tools(api, options=options, headers=lambda ctx: {"X-Key": vault[ctx.caller.tenant]}))
    agent = one.agent([clerk.as_tool(name="clerk", description="Does it.")], journal=journal)
    one.fake.add(call("clerk", prompt="Go."), call("post", id="7"), "Made.", "Well.")
    run = one.ask(agent, caller=Caller("ann", tenant="acme"), continuable=False)
    agent.approve(run.id, run.pending[0].id, by="ops")
    assert (agent.resume(run.id).status, api.seen) == ("stopped", [])
    vault["acme"] = SECRET
    assert (agent.resume(run.id).status, [each.headers["x-key"] for each in api.seen]) == ("answered", [SECRET])


def test_a_refusal_reaches_the_model_without_secrets(one, api):
    api.answers = [(422, {}, b'{"detail": "too much", "password": "hunter22"}')]
    play(one, api, "post")
    assert "too much" in one.told() and "hunter22" not in one.told()


def test_an_approval_outlasts_headers_that_raise(one, api, journal):
    vault = {}
    options = {"post": {"approval": True}}
    agent = one.agent(tools(api, options=options, headers=lambda ctx: {"X-Key": vault["key"]}), journal=journal)
    one.fake.add(call("post", id="7"), "Well.")
    run = one.ask(agent, continuable=False)
    agent.approve(run.id, run.pending[0].id, by="ops")
    assert (agent.resume(run.id).status, api.seen) == ("stopped", [])
    vault["key"] = SECRET
    assert (agent.resume(run.id).calls[0].outcome, len(api.seen)) == ("ok", 1)


def test_a_compressed_response_counts_as_it_unpacks(one, api):
    api.answers = [(200, {"content-encoding": "gzip"}, gzip.compress(b"0" * 21_000_000, 1))]
    for name, outcome in (("read", "failed"), ("post", "ok")):
        assert play(one, api, name).calls[0].outcome == outcome and "over 20 MB" in one.told()
    assert len(api.seen) == 2


def test_a_large_response_is_kept_for_read_result(one, api):
    rows = [{"n": n, "名": "订单"} for n in range(9000)]
    api.answers = [(200, {}, json.dumps(rows, indent=2).encode())]
    run = play(one, api, "read")
    assert run.calls[0].cut and json.loads(run.full_result(run.calls[0].id)) == rows


@pytest.mark.parametrize(
    ("answer", "result"),
    [
        ((200, {}, b'{\n "a": 1.10, "b": "\\u8ba2 x"}'), '{"a":1.10,"b":"订 x"}'),
        ((200, {"content-type": "text/csv; charset=gbk"}, "订,单".encode("gbk")), "订,单"),
        ((200, {"content-type": "text/plain; charset=lost"}, b"hi"), "hi"),
        ((200, {}, b"PK\x03\x04\0\xff"), "HTTP 200 OK. The response is 6 bytes of binary data, which cannot be shown."),
        ((201, {"location": "/orders/8"}, b""), "HTTP 201 Created. Location: /orders/8"),
        ((202, {}, b"{}"), "HTTP 202 Accepted\n{}"),
    ],
)
def test_what_the_model_gets(one, api, answer, result):
    api.answers = [answer]
    assert play(one, api, "read").calls[0].result == result


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_tool_works_in_any_thread_and_after_a_fork(api):
    read = tools(api)[0]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: asyncio.run(read({"id": n})), range(8))) == ["{}"] * 8
    child = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(read({"id": "child"})))
    child.start()
    child.join()
    assert (child.exitcode, api.seen[-1].path) == (0, "/v1/orders/child")
    with pytest.raises(ToolError):
        asyncio.run(read({"id": ".."}))


def operation(parameters=(), schema=None, kind="application/json", **media):
    body = {"requestBody": {"required": True, "content": {kind: {"schema": schema, **media}}}} if schema else {}
    return {"openapi": "3.1.0", "paths": {"/x": {"post": {"operationId": "op", "parameters": parameters, **body}}}}


@pytest.mark.parametrize(
    ("how", "value", "pairs"),
    [
        ({}, ["a&b=c", 2], [("q", "a&b=c"), ("q", "2")]),
        ({"explode": False}, [1, 2], [("q", "1,2")]),
        ({"style": "pipeDelimited"}, [1, 2], [("q", "1|2")]),
        ({"style": "deepObject"}, {"a": {"b": [True]}}, [("q[a][b][0]", "true")]),
        ({"content": {"application/json": {}}}, {"a": 1}, [("q", '{"a":1}')]),
        (
            {"schema": {"properties": {"page": {}, "sort": {}}}},
            {"page": 7.0, "sort": ["a"]},
            [("page", "7"), ("sort", "a")],
        ),
        ({"schema": {"properties": {"page": {}}}}, {"admin": True}, None),
        ({}, {"other": 1}, None),
        ({}, None, []),
    ],
)
def test_query_styles(one, api, how, value, pairs):
    spec = operation([{"name": "q", "in": "query", "schema": {}, **how}, {"name": "other", "in": "query"}])
    play(one, api, "op", {"q": value}, spec)
    assert [parse_qsl(each.path.partition("?")[2]) for each in api.seen] == ([] if pairs is None else [pairs])


FIELDS = {"type": "object", "properties": {"q": TEXT, "tags": {"type": "array"}, "meta": {"type": "object"}}}


@pytest.mark.parametrize(
    ("spec", "input", "path", "body"),
    [
        (operation([{"name": "q", "in": "query"}], FIELDS), {"q": "a", "body_q": "b"}, "/v1/x?q=a", b'{"q":"b"}'),
        (operation([], FIELDS), {}, "/v1/x", b"{}"),
        (operation([], FIELDS | {"additionalProperties": True}), {"z": 1}, "/v1/x", b'{"z":1}'),
        (operation([], {"properties": {"q": {}, "Q": {}}}), {"q": 1, "Q": 2}, "/v1/x", b'{"q":1,"Q":2}'),
        (operation([], {"type": "array"}), {"body": [1]}, "/v1/x", b"[1]"),
        (operation([], {"type": "object"}, "*/*"), {"body": {"a": None}}, "/v1/x", b'{"a":null}'),
        (operation([], TEXT, "text/plain"), {"body": "订"}, "/v1/x", "订".encode()),
        (
            operation([], FIELDS, "application/x-www-form-urlencoded", encoding={"meta": {"style": "deepObject"}}),
            {"q": "a b&", "tags": [1, 2], "meta": {"k": "v"}},
            "/v1/x",
            b"q=a+b%26&tags=1&tags=2&meta%5Bk%5D=v",
        ),
    ],
)
def test_bodies(one, api, spec, input, path, body):
    play(one, api, "op", input, spec)
    assert [(each.path, each.body) for each in api.seen] == [(path, body)]


def test_an_extra_field_cannot_stand_in_for_an_argument(one, api):
    spec = operation([], {"properties": {"amount": {"maximum": 100}}, "additionalProperties": True})
    assert (play(one, api, "op", {"Amount": 5000}, spec).calls[0].outcome, api.seen) == ("invalid", [])


def test_rules_use_the_documents_own_names(one, api):
    spec = operation([], {"properties": {"金额": {"type": "integer"}}, "additionalProperties": True})
    options = {"op": {"caps": [Cap(10, of="金额")], "authorize": lambda ctx, args: args["金额"] > 0}}
    (tool,) = tools(api, spec, options=options)
    (key,) = tool.definition["input_schema"]["properties"]
    calls = [call("op", **input) for input in ({"金额": "unchecked"}, {key: 6}, {key: 7})]
    run = one.play(*calls, "Well.", tools=[tool])
    assert [each.outcome for each in run.calls] == ["invalid", "ok", "denied"]
    assert [json.loads(each.body) for each in api.seen] == [{"金额": 6}]


@pytest.mark.parametrize(("account", "outcome"), [("ACC-1001", "ok"), ("ACC-6666", "denied")])
def test_trust_follows_an_argument_that_the_model_knows_by_another_name(one, api, account, outcome):
    (pay,) = tools(api, operation([], {"properties": {"账号": TEXT}}), options={"op": {"trust": ["账号"]}})
    (key,) = pay.definition["input_schema"]["properties"]
    read = tools(api, options={"read": {"untrusted": True}})[0]
    one.fake.add(call("read", id="7"), call("op", **{key: account}), "Well.")
    assert one.ask(one.agent([read, pay]), "Pay ACC-1001.").calls[1].outcome == outcome


def test_run_takes_a_document(api, tmp_path):
    (tmp_path / "shop.json").write_text(json.dumps(SHOP))
    flags = ["--openapi", "shop.json", "--openapi-url", api.url, "--openapi-header", "X-Key: k ${SHOP_KEY}"]
    with FakeClaude(call("read", id="7"), "Well.") as fake:
        env = {
            "ANTHROPIC_API_KEY": "dummy-key",
            "ANTHROPIC_MODEL": MODEL,
            "ANTHROPIC_BASE_URL": fake.url,
            "SHOP_KEY": SECRET,
        }
        done = cli("run", *flags, "--openapi-allow", "read", "Go.", env=env, cwd=tmp_path)
        lacking = cli("run", *flags, "Go.", env=env, cwd=tmp_path)
    assert (done.returncode, done.stdout, api.seen[0].headers["x-key"]) == (0, "Well.\n", f"k {SECRET}")
    assert lacking.returncode == 2 and "--openapi-allow" in lacking.stderr


def test_a_write_that_waited_is_approved_and_resumed_with_the_same_flags(api, tmp_path):
    (tmp_path / "shop.json").write_text(json.dumps(SHOP))
    flags = ["--openapi", "shop.json", "--openapi-url", api.url, "--openapi-allow", "put", "--journal", "runs.db"]
    with FakeClaude(call("put", id="7"), "Well.") as fake:
        env = {"ANTHROPIC_API_KEY": "dummy-key", "ANTHROPIC_MODEL": MODEL, "ANTHROPIC_BASE_URL": fake.url}
        waiting = cli("run", *flags, "--untrusted", "--json", "Go.", env=env, cwd=tmp_path)
        (run,) = json.loads(cli("runs", "list", "--json", cwd=tmp_path).stdout)
        unfit = cli("runs", "approve", run["id"], "--input", "{}", *flags, cwd=tmp_path)
        approved = cli("runs", "approve", run["id"], *flags, cwd=tmp_path)
        assert (waiting.returncode, unfit.returncode != 0, approved.returncode, api.seen) == (3, True, 0, [])
        done = cli("runs", "resume", run["id"], *flags, env=env, cwd=tmp_path)
    assert (done.returncode, [(each.method, each.path) for each in api.seen]) == (0, [("PUT", "/v1/orders/7")])


def test_serve_takes_a_document(api, tmp_path, journal):
    (tmp_path / "shop.json").write_text(json.dumps(SHOP))
    flags = ["--openapi", "shop.json", "--openapi-url", api.url, "--openapi-allow", "*", "--openapi-auth", "app:own"]
    app = "def own(ctx): return {'X-User': ctx.caller.id}"
    with FakeClaude(call("read", id="7"), "Well.") as fake, Deployment(tmp_path, fake.url, journal, app) as served:
        words = [
            warm_python(),
            "-m",
            "toolbound",
            "serve",
            *flags,
            "--model",
            MODEL,
            "--port",
            "0",
            "--tokens",
            "tokens.json",
        ]
        served.processes.append(
            subprocess.Popen(words, cwd=tmp_path, env=served._env, stdout=subprocess.PIPE, text=True)
        )
        with Api(served.ready(served.processes[0]), "bob") as client:
            assert client.rest(client.start())["status"] == "answered"
    assert api.seen[0].headers["x-user"] == "bob"
