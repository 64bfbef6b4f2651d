"""What an HTTP status proves about a call, against a server on loopback."""

import asyncio
import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import outcomes, text

from toolbound import TransientError
from toolbound.mcp import MCPServer
from toolbound.testing import call

RESULTS = {
    "initialize": {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": {"name": "s", "version": "1"}},
    "tools/list": {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in ("write", "read")]},
}


class Handler(BaseHTTPRequestHandler):
    """A call's arguments say how it is to be answered."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        server, method, session = self.server, request["method"], self.headers["mcp-session-id"]
        if self.path == "/moved":
            return self.reply(307, location="/")
        if method == "initialize":
            server.sessions.add(session := uuid.uuid4().hex)
        if session not in server.sessions:
            return self.reply(*server.forgotten)
        if "id" not in request:
            return self.reply(202)
        asked = request.get("params", {}).get("arguments", {})
        server.calls += method == "tools/call"
        if asked.get("hold"):
            server.held.set()
            server.released.wait(30)
        if asked.get("forget"):
            server.sessions, server.forgotten = set(), (400, error("No valid session ID"))
        if "status" in asked:
            return self.reply(asked["status"], asked.get("body", ""), retry_after="7")
        result = RESULTS.get(method) or {"content": [text("x" * asked.get("size", 1))]}
        answer = json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result})
        events = "id: 1\nretry: 1\ndata: \n\n" if asked.get("breaks") else f"data: {answer}\n\n"
        return self.reply(200, events, content_type="text/event-stream", mcp_session_id=session)

    def do_GET(self):
        self.reply(401 if self.headers["last-event-id"] else 405)

    do_DELETE = do_GET

    def reply(self, status, body="", **headers):
        self.send_response(status)
        for name, value in ({"content_type": "application/json", "content_length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def remote():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.sessions, server.calls, server.forgotten = set(), 0, (404,)
        server.held, server.released = threading.Event(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.fixture
def tools(remote):
    with MCPServer(url=remote.url, options={"read": {"effect": "read", "retries": 2}}) as server:
        yield server.tools


def error(message, code=-32000):
    return json.dumps({"jsonrpc": "2.0", "id": None, "error": {"code": code, "message": message}})


def test_a_large_result_comes_through_a_stream(one, tools):
    assert "3,000,000 characters" in one.play(call("write", size=3_000_000), "Done.", tools=tools).calls[0].result


@pytest.mark.parametrize(
    ("asked", "outcome", "says", "calls"),
    [
        (call("write", status=401), "failed", "credentials (HTTP 401)", 1),
        (call("read", status=401), "failed", "credentials (HTTP 401)", 1),
        (call("write", status=403), "failed", "HTTP 403", 1),
        (call("write", status=429), "failed", "7 seconds", 1),
        (call("read", status=429), "failed", "rate limit (HTTP 429)", 3),
        (call("write", status=404), "failed", "expired (HTTP 404)", 2),
        (call("write", status=400, body=error("No valid session ID")), "failed", "expired (HTTP 400)", 1),
        (call("read", status=400, body=error("No valid session ID")), "failed", "expired (HTTP 400)", 3),
        (call("write", status=404, body=error("No such order")), "unknown", "HTTP 404", 1),
        (call("write", status=404, body=error("Checkout session not found", -32603)), "unknown", "HTTP 404", 1),
        (call("write", status=400, body=error("Crashed"), forget=True), "unknown", "HTTP 400", 1),
        (call("write", status=400, body=error("Checkout session expired", -32603)), "unknown", "HTTP 400", 1),
        (call("write", status=400), "unknown", "HTTP 400", 1),
        (call("write", status=502), "unknown", "HTTP 502", 1),
        (call("write", breaks=True), "unknown", "lost", 1),
    ],
)
def test_only_a_request_that_was_turned_away_did_not_run(one, remote, tools, asked, outcome, says, calls):
    [made] = one.play(asked, "Done.", tools=tools).calls
    assert (made.outcome, remote.calls) == (outcome, calls)
    assert says in made.result


def test_a_status_counts_after_a_redirect(one, remote):
    with MCPServer(url=f"{remote.url}/moved") as server:
        assert one.play(call("write", status=401), "Done.", tools=server.tools).calls[0].outcome == "failed"


def test_a_write_that_only_blames_the_session_is_not_repeated_without_approval(one, remote, tools):
    asked = {"status": 400, "body": error("Invalid session_id for this checkout")}
    run = one.play(call("write", **asked), call("write", **asked), "Done.", tools=tools)
    assert (outcomes(run)[1], remote.calls) == (("denied", "repeated_write"), 1)


@pytest.mark.parametrize(
    "forgotten",
    [(404,), (400,), (404, error("会话已过期")), (400, error("会话已过期")), (400, error("Server not initialized"))],
)
def test_an_expired_session_is_renewed(both, remote, tools, forgotten):
    remote.sessions, remote.forgotten = set(), forgotten
    run = both.play(call("write"), "Done.", tools=tools)
    assert (outcomes(run), remote.calls, len(remote.sessions)) == ([("ok", None)], 1, 1)


def test_the_status_of_a_parallel_call_proves_nothing(one, remote, tools):
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(asyncio.run, tools[1]({"hold": True, "breaks": True}))
        assert remote.held.wait(30)
        assert one.play(call("write", status=401), "Done.", tools=tools).calls[0].outcome == "failed"
        remote.released.set()
        assert isinstance(slow.exception(), TransientError)


def test_a_call_under_way_outlives_its_session(one, remote, tools):
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(asyncio.run, tools[1]({"hold": True}))
        assert remote.held.wait(30)
        remote.sessions.clear()
        run = one.play([call("read", size=n) for n in range(1, 5)], "Done.", tools=tools)
        remote.released.set()
        assert (outcomes(run), slow.result(), remote.calls) == ([("ok", None)] * 4, "x", 5)
