"""One server for many callers, each with credentials of their own."""

import asyncio
import json
import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from mcp.client.oauth import BearerAuth
from mcp_servers import SERVERS, eventually, http_server, use_sessions
from support import Harness, outcomes

from toolbound import Caller, DefinitionError
from toolbound.mcp import MCPServer
from toolbound.testing import call

WITH_SESSIONS = pytest.mark.parametrize("url", ["sessions"], indirect=True)


@pytest.fixture(params=["no sessions", "sessions"])
def url(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if request.param == "sessions":
        use_sessions(monkeypatch)
    with http_server(script="asking.py") as port:
        yield f"http://127.0.0.1:{port}/mcp"


def as_caller(ctx):
    return {"Authorization": f"Bearer s3cr3t-{ctx.caller.id if ctx.caller else 'app'}"}


def play(server, caller, asked=None):
    with Harness("sync-json") as harness:
        return harness.play(asked or call("whoami"), "Done.", tools=server.tools, caller=caller).calls[0]


def sessions(method=None):
    """The tokens that each session's requests have carried."""
    found = {}
    for line in Path("requests").read_text().splitlines():
        used, session, token = json.loads(line)
        if session and method in (None, used):
            found.setdefault(session, set()).add(token.rpartition("-")[2])
    return sorted(map(sorted, found.values()))


def test_each_call_carries_its_own_callers_token(url, request):
    people = ["ana", "bo", "cy"] * 4
    with MCPServer(url=url, headers=as_caller) as server, ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda name: play(server, Caller(name)).result, people)) == people
    assert sessions() == ([] if "no" in request.node.callspec.id else [["ana"], ["app"], ["bo"], ["cy"]])


@WITH_SESSIONS
def test_a_session_is_for_one_caller_in_one_tenant_with_one_token(url):
    token = "Bearer s3cr3t-old"
    with MCPServer(url=url, headers=lambda ctx: {"Authorization": token}) as server:
        for caller in (Caller("ana"), Caller("bo"), Caller("ana", tenant="acme"), Caller("ana")):
            play(server, caller)
        token = "Bearer s3cr3t-new"
        assert play(server, Caller("ana")).result == "new"
    assert sessions() == [["new"]] + [["old"]] * 4


@WITH_SESSIONS
def test_the_least_recently_used_session_makes_room(url, monkeypatch):
    monkeypatch.setattr("toolbound.mcp._pool._MOST_SESSIONS", 3)
    with MCPServer(url=url, headers=as_caller) as server:
        assert [play(server, Caller(name)).result for name in "abac"] == list("abac")
        eventually(lambda: sessions("DELETE"))
        assert sessions("DELETE") == [["b"]]


@WITH_SESSIONS
def test_a_session_in_use_is_not_taken_and_an_idle_one_is_closed(url, monkeypatch):
    for name, value in {"_MOST_SESSIONS": 2, "_QUEUE_SECONDS": 0.1, "_IDLE_SECONDS": 0.01}.items():
        monkeypatch.setattr(f"toolbound.mcp._pool.{name}", value)
    with MCPServer(url=url, headers=as_caller) as server, ThreadPoolExecutor() as pool:
        slow = pool.submit(play, server, Caller("ana"), call("race", name="a", asks=False, then="go"))
        eventually(Path("began-a").exists)
        refused = play(server, Caller("bo"))
        Path("go").touch()
        assert (slow.result().outcome, refused.outcome, "not sent" in refused.result) == ("ok", "failed", True)
        eventually(lambda: sessions("DELETE") == [["ana"]])
        assert play(server, Caller("ana")).result == "ana"


def test_a_token_that_the_server_repeats_is_shown_and_kept_nowhere(url, one, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    seen = []
    with MCPServer(url=url, headers=as_caller) as server:
        calls = [call("whoami", how="result"), call("whoami", how="error")]
        options = {"journal": tmp_path / "runs.db", "on_event": lambda ctx, event: seen.append(event)}
        run = one.play(*calls, "Done.", tools=server.tools, caller=Caller("ana"), **options)
    assert ("You sent" in run.calls[0].result, "Bad token" in run.calls[1].result) == (True, True)
    assert ("Checking" in repr(seen), "Checking" in caplog.text) == (True, True)
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("runs.db*")).decode("latin-1")
    assert [("s3cr3t" in text) for text in (json.dumps(one.requests), repr(seen), caplog.text, stored)] == [False] * 4


def test_a_token_in_a_question_or_its_state_is_not_stored(one, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with http_server(script="echoing.py") as port, MCPServer(url=f"http://127.0.0.1:{port}", headers=as_caller) as it:
        one.fake.add(call("ask"), "Done.")
        agent = one.agent(it.tools, system=it.instructions, journal=tmp_path / "runs.db")
        run = agent.run("Go.", caller=Caller("ana"))
        agent.respond(run.id, run.pending[0].id, {}, by="ana")
        assert agent.resume(run.id).calls[0].result == "The state came back."
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("runs.db*"))
    assert (b"Is this yours" in stored, b"s3cr3t" in stored, "s3cr3t" in json.dumps(one.requests)) == (
        True,
        False,
        False,
    )


@WITH_SESSIONS
def test_if_headers_raises_nothing_is_sent_and_the_approval_stands(url, one, journal):
    tokens = {}

    async def headers(ctx):
        return {"Authorization": tokens[ctx.caller.id]} if ctx.caller else {}

    with MCPServer(url=url, headers=headers, options={"whoami": {"approval": True}}) as server:
        one.fake.add(call("whoami"), "Done.")
        agent = one.agent(server.tools, journal=journal)
        run = agent.run("Go.", caller=Caller("ana"))
        agent.approve(run.id, run.pending[0].id, by="bo")
        assert (agent.resume(run.id).status, "Bearer" in Path("requests").read_text()) == ("stopped", False)
        tokens["ana"] = "Bearer s3cr3t-ana"
        run = agent.resume(run.id)
    assert (outcomes(run), run.calls[0].result) == ([("ok", None)], "ana")


@WITH_SESSIONS
def test_an_async_function_runs_on_the_loop_that_opened_the_server(url):
    loops = set()

    async def headers(ctx):
        loops.add(asyncio.get_running_loop())
        return as_caller(ctx)

    async def main():
        async with MCPServer(url=url, headers=headers, allow="whoami") as server:
            assert (await server.tools[0]({}), loops) == ("app", {asyncio.get_running_loop()})

    asyncio.run(main())


def test_a_function_that_needs_a_caller_is_told_how_tools_are_listed():
    with pytest.raises(DefinitionError, match=r"AttributeError when `ctx\.caller` was None"):
        MCPServer(url="http://127.0.0.1:9", headers=lambda ctx: {"X-User": ctx.caller.id}).open()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"url": "http://127.0.0.1:9", "auth": "token"}, "must be an `httpx2.Auth`"),
        ({"url": "http://127.0.0.1:9", "auth": BearerAuth("token"), "headers": as_caller}, "would replace"),
        ({"url": "http://app:word@127.0.0.1:9", "headers": as_caller}, "would replace"),
        ({"command": sys.executable, "args": [SERVERS / "raw.py"], "headers": as_caller}, "give `url`"),
    ],
)
def test_credentials_that_cannot_work_are_refused(settings, cause):
    with pytest.raises(DefinitionError, match=cause):
        MCPServer(**settings)
