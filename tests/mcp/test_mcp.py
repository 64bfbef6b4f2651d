"""MCP tools, against real server processes."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from mcp import ClientSession
from mcp_servers import SERVERS, http_server
from support import IMAGE, PNG, ROOT, outcomes, text
from warm import warm_python

import toolbound.mcp
from toolbound import Cap, DefinitionError, ToolProgress
from toolbound.mcp import MCPServer, ServerUnavailable
from toolbound.mcp._config import tools_from_config
from toolbound.mcp._schemas import for_api
from toolbound.testing import FakeClaude, HttpError, call

RAW = str(SERVERS / "raw.py")
ENTRY = {"command": sys.executable, "args": [RAW]}
OK = ("ok", None)
INVALID = ("invalid", "invalid_input")


@pytest.fixture(autouse=True)
def nothing_is_left_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0.2)
    yield
    assert all(ends(pid) for pid in lines("pids"))


def lines(file):
    return Path(file).read_text().split() if Path(file).exists() else []


def ends(pid):
    for _ in range(200):
        state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
        if state[:1] in ("", "Z"):
            return True
        time.sleep(0.05)
    return False


def raw(mode="", tools=None, **options):
    return MCPServer(sys.executable, [RAW, mode], env={"TOOLS": json.dumps(tools)}, **options)


def effects(tools):
    return {tool.name: tool._spec.facts.effect for tool in tools}


def python(*args, **env):
    return subprocess.run([sys.executable, *args], capture_output=True, text=True, env=environment(**env))


def environment(**more):
    return os.environ | {"PYTHONPATH": str(ROOT / "src")} | more


def test_the_public_names():
    assert toolbound.mcp.__all__ == ["MCPServer", "ServerUnavailable"]


def test_every_page_is_listed_and_every_tool_is_a_write(both):
    with raw() as server:
        assert effects(server.tools) == dict.fromkeys(["echo", "reply", "die", "hang", "ignore"], "write")
        run = both.play(call("echo", word="你好"), "Done.", tools=server.tools)
    assert json.loads(run.calls[0].result) == ["echo", {"word": "你好"}]


def test_options_win_over_trusted_hints():
    with raw(allow=["echo", "reply", "die"], trust_hints=True, prefix="a_") as server:
        assert effects(server.tools) == {"a_echo": "read", "a_reply": "idempotent", "a_die": "write"}
    with raw(allow="echo", trust_hints=True, options={"echo": {"effect": "write"}}) as server:
        assert effects(server.tools) == {"echo": "write"}


@pytest.mark.parametrize("setting", [{"allow": ["ecko"]}, {"options": {"ecko": {}}}])
def test_a_name_that_the_server_lacks_is_refused(setting):
    with pytest.raises(DefinitionError, match=r"`ecko`.*It has: die, echo, hang"):
        raw(**setting).open()


def test_tools_work_from_any_loop_and_thread(both):
    server = raw(allow="echo")
    echo = both.wait(server.__aenter__()).tools[0]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: json.loads(asyncio.run(echo({"n": n}))), range(8)))
    assert results == [["echo", {"n": n}] for n in range(8)]
    both.wait(server.__aexit__())
    assert outcomes(both.play(call("echo"), "Done.", tools=[echo])) == [("failed", "tool_error")]


@pytest.fixture(scope="module", params=["stdio", "official.py", "stateful.py"])
def exporter(request):
    """A server on each transport: stdio, and HTTP without sessions and with them."""
    tools = {"allow": "export", "options": {"export": {"effect": "read"}}}
    if request.param == "stdio":
        with MCPServer(warm_python(), [SERVERS / "official.py"], **tools) as server:
            yield server
    else:
        with (
            http_server(script=request.param) as port,
            MCPServer(url=f"http://127.0.0.1:{port}/mcp", **tools) as server,
        ):
            yield server


def test_each_calls_progress_reaches_the_stream_and_the_observer(every, exporter):
    seen = []
    calls = [call("export", name=name) for name in ("订单", "库存")]
    run = every.play(calls, "Done.", tools=exporter.tools, on_event=lambda ctx, event: seen.append(event))
    assert outcomes(run) == [OK, OK]
    for events in [seen, every.events] if every.streamed else [seen]:
        for made in run.calls:
            reports = [event.text for event in events if isinstance(event, ToolProgress) and event.call.id == made.id]
            assert reports == [f"正在导出 {made.input['name']}", "2000000/4000000", "3.5"]
    assert "正在导出" not in every.told()


def test_names_and_keys_are_adapted_and_sent_as_they_were(one):
    schema = {"type": "object", "properties": {"a b": {"type": "integer"}, "$top": {}}, "required": ["a b"]}
    names = ["files.read", "files_read", "x" * 200, "查询"]
    seen = []
    options = {"files.read": {"authorize": lambda ctx, args: not seen.append(args)}}
    with raw(tools=[{"name": name, "inputSchema": schema} for name in names], options=options) as server:
        calls = [call(tool.name, a_b=1, _top=2) for tool in server.tools]
        run = one.play([*calls, call("files_read", a_b="one")], "Done.", tools=server.tools)
    assert outcomes(run) == [OK] * 4 + [INVALID]
    assert [json.loads(c.result) for c in run.calls[:4]] == [[name, {"a b": 1, "$top": 2}] for name in names]
    assert seen == [{"a b": 1, "$top": 2}]


def field(**schema):
    return {"properties": {"a": schema}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"a": 1}, {"a": 1, "b": 2}),
        ({"anyOf": [field(const=1), field(const=2)]}, {"a": 2}, {"a": 3}),
        ({"$ref": "#/$defs/x", "$defs": {"x": field(type="string")}}, {"a": "x"}, {"a": 1}),
        ({"properties": {"a b": {"type": "null"}, "c": {"$ref": "#"}}}, {"c": {"a b": None}}, {"c": {"a b": 1}}),
        (field(type="string", pattern=r"^\p{L}+$"), {"a": "é"}, {"a": "1"}),
        (field(type="string", pattern=r"^(a|aa)+$"), {"a": "aa"}, {"a": "a" * 99 + "!"}),
        (field(type="string", pattern=r"((a{999}){999}){999}"), {"a": "left to the server"}, {"a": 1}),
        (field(**{"$ref": "#/odd", "maximum": 1}) | {"odd": {"pattern": "("}}, {"a": 1}, {"a": 2}),
        (field(**{"$id": "%", "$dynamicRef": "#gone", "maximum": 1}), {"a": 1}, {"a": 2}),
        (field(multipleOf=0.01), {"a": 19.99}, {"a": 19.995}),
        (field(items=[{"type": "string"}], additionalItems=False), {"a": ["x"]}, {"a": ["x", "y"]}),
        (field(minimum=0, exclusiveMinimum=True), {"a": 1}, {"a": 0}),
        (field(type="text", required=True), {"a": 1}, {}),
        (field(**{"$ref": "other.json", "maximum": 1}), {"a": 1}, {"a": 2}),
    ],
)
def test_a_schema_is_adapted_and_the_original_enforced(one, schema, good, bad):
    with raw(tools=[{"name": "t", "inputSchema": {"type": "object", **schema}}]) as server:
        run = one.play([call("t", **good), call("t", **bad)], "Done.", tools=server.tools)
    assert (outcomes(run), lines("calls")) == ([OK, INVALID], ["t"])


def test_the_server_and_the_guard_get_mended_input_even_where_only_the_original_schema_tells(one):
    by_id = {"properties": {"by": {"const": "id"}, "the key": {"type": "integer"}, "n": {"type": "integer"}}}
    by_name = {"properties": {"by": {"const": "name"}, "the key": {"type": "string"}, "n": {"type": "null"}}}
    seen, listed = [], [{"name": "t", "inputSchema": {"type": "object", "oneOf": [by_id, by_name]}}]
    with raw(tools=listed, options={"t": {"authorize": lambda ctx, args: not seen.append(args)}}) as server:
        calls = [call("t", by="id", the_key=key, n=None) for key in (str(2**63 + 1), 2**63 + 1)]
        run = one.play(*calls, "Done.", tools=server.tools)
    meant = {"by": "id", "the key": 2**63 + 1}
    assert (json.loads(run.calls[0].result), seen[0]) == (["t", meant], meant)
    assert (run.calls[1].outcome, lines("calls")) == ("denied", ["t"])


def test_one_sloppy_schema_does_not_cost_the_listing(one):
    tools = [
        {"name": "a", "inputSchema": {}},
        {"name": "b", "inputSchema": {"required": True, "properties": {"x": "string"}}},
    ]
    with raw(tools=tools) as server:
        assert outcomes(one.play([call("a"), call("b")], "Done.", tools=server.tools)) == [OK, OK]


def test_results_are_converted(one):
    image = {"type": "image", "data": PNG, "mimeType": "image/jpeg"}
    others = [
        {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
        {"type": "resource", "resource": {"uri": "note://1", "text": "Hi"}},
        {"type": "resource_link", "uri": "note://2", "name": "Two"},
    ]
    told = "[The audio (audio/wav) cannot be shown.]\n[Resource note://1]\nHi\n[Link to note://2: Two]"
    cases = [
        ({"content": [text("See"), image]}, "ok", [text("See"), IMAGE]),
        ({"content": others}, "ok", told),
        ({"content": [], "structuredContent": {"n": 1}}, "ok", '{"n":1}'),
        ({"content": [text("7")], "structuredContent": {"result": 7}}, "ok", "7"),
        ({"content": [text("Found")], "structuredContent": {"n": 1}}, "ok", 'Found\n{"n":1}'),
        ({"content": []}, "ok", "(no output)"),
        ({"content": [text("No such file")], "isError": True}, "failed", "No such file"),
    ]
    with raw() as server:
        run = one.play([call("reply", result=case[0]) for case in cases], "Done.", tools=server.tools)
    assert [(c.outcome, c.result) for c in run.calls] == [case[1:] for case in cases]


@pytest.mark.parametrize(("code", "outcome"), [(-32602, "failed"), (-32603, "unknown")])
def test_only_a_refusal_says_that_a_write_did_not_happen(one, code, outcome):
    with raw() as server:
        run = one.play(call("reply", error={"code": code, "message": "No."}), "Done.", tools=server.tools)
    assert run.calls[0].outcome == outcome


@pytest.mark.parametrize(
    ("name", "reason", "starts"), [("die", "transient", 2), ("hang", "timeout", 2), ("ignore", "timeout", 1)]
)
@pytest.mark.one_in(2)
def test_an_unanswered_write_is_unknown_and_the_next_call_works(both, monkeypatch, name, reason, starts):
    if name == "hang":
        monkeypatch.setattr("toolbound.mcp._session._PROBE_SECONDS", 0.1)
    with raw(options={"hang": {"timeout": 0.5}, "ignore": {"timeout": 0.5}}) as server:
        run = both.play(call(name), call("echo"), "Done.", tools=server.tools)
    assert outcomes(run) == [("unknown", reason), OK]
    assert (lines("calls"), len(lines("pids"))) == ([name, "echo"], starts)


def test_the_next_call_is_not_sent_to_a_hung_server_while_the_last_is_still_being_cancelled(one, monkeypatch):
    async def slow_to_cancel(session, name, *args, real=ClientSession.call_tool, **options):
        try:
            return await real(session, name, *args, **options)
        except asyncio.CancelledError:
            await asyncio.sleep(2)
            raise

    monkeypatch.setattr(ClientSession, "call_tool", slow_to_cancel)
    monkeypatch.setattr("toolbound.mcp._session._PROBE_SECONDS", 0.1)
    with raw(options={"hang": {"timeout": 0.5}}) as server:
        run = one.play(call("hang"), call("echo"), "Done.", tools=server.tools)
    assert outcomes(run) == [("unknown", "timeout"), OK]


def test_a_server_that_died_while_idle_is_restarted_before_a_write(one):
    with raw() as server:
        os.kill(int(lines("pids")[0]), signal.SIGKILL)
        while server._link()._watcher._connection.session.is_open:
            time.sleep(0.01)
        assert outcomes(one.play(call("echo"), "Done.", tools=server.tools)) == [OK]


def test_a_write_that_could_not_be_sent_is_not_in_doubt(one):
    with raw("parent") as server:
        Path("broken").touch()
        run = one.play(call("die"), call("echo"), "Done.", tools=server.tools)
    assert outcomes(run) == [("unknown", "transient"), ("failed", "tool_error")]


@pytest.mark.parametrize(
    ("mode", "seconds", "cause"),
    [("broken", 30, "database is missing"), ("mute", 0.5, "no answer within 0.5"), ("endless", 30, "100 pages")],
)
def test_a_failed_start_names_its_cause(mode, seconds, cause):
    with pytest.raises(ServerUnavailable, match=cause):
        raw(mode, start_timeout=seconds).open()


def test_a_cancelled_start_stops_the_server():
    async def give_up():
        opening = asyncio.create_task(raw("mute").__aenter__())
        while not lines("pids"):
            await asyncio.sleep(0.01)
        opening.cancel()
        await opening

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(give_up())


def test_http_sends_headers_and_outlives_a_restart(both):
    with http_server() as port:
        server = MCPServer(url=f"http://127.0.0.1:{port}/mcp", headers={"X-Team": "blue"}).open()
        run = both.play(call("whoami"), call("die"), "Done.", tools=server.tools)
    assert (outcomes(run), run.calls[0].result) == ([OK, ("unknown", "transient")], "blue")
    assert outcomes(both.play(call("whoami"), "Done.", tools=server.tools)) == [("failed", "tool_error")]
    with http_server(port):
        assert outcomes(both.play(call("whoami"), "Done.", tools=server.tools)) == [OK]
        server.close()
        with pytest.raises(ServerUnavailable, match="HTTP 404"):
            MCPServer(url=f"http://127.0.0.1:{port}/other").open()


def test_the_official_server_gives_a_large_result_and_its_gateway_refuses(one):
    def made(**headers):
        with MCPServer(url=f"http://127.0.0.1:{port}/mcp", headers=headers) as server:
            return one.play(call("large"), "Done.", tools=server.tools).calls[0]

    with http_server() as port:
        assert "3,000,000 characters" in made().result
        for status in ("401", "429"):
            refused = made(**{"X-Refuse": status})
            assert (refused.outcome, f"HTTP {status}" in refused.result) == ("failed", True)


def test_a_lost_session_is_renewed_but_a_lost_stream_leaves_a_write_unknown(one):
    with http_server(script="stateful.py") as port, MCPServer(url=f"http://127.0.0.1:{port}") as server:
        run = one.play(call("forget"), call("forget", again=True), call("die"), "Done.", tools=server.tools)
    assert outcomes(run) == [OK, OK, ("unknown", "transient")]


def test_a_script_need_not_close():
    script = f"import sys, toolbound.mcp as m; m.MCPServer(sys.executable, [{RAW!r}, 'parent']).open()"
    done = python("-c", script)
    assert (done.returncode, done.stderr, len(lines("pids"))) == (0, "", 2)


def test_mcp_is_optional(monkeypatch):
    assert python("-c", "import sys, toolbound.mcp; print('mcp' in sys.modules)").stdout == "False\n"
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(DefinitionError, match=r'pip install "\.\[mcp\]"'):
        raw()


@pytest.mark.slow
def test_the_example_runs():
    with FakeClaude(call("read_note", title="deploys"), lambda request: request.results[0]["content"]) as fake:
        done = python(ROOT / "examples" / "mcp_tools.py", ANTHROPIC_BASE_URL=fake.url, ANTHROPIC_API_KEY="dummy-key")
    assert (done.stdout, fake.rejections) == ("read_note: ok\nDeploys happen on Tuesdays.\n", [])


def test_a_config_file_keeps_names_apart(monkeypatch):
    monkeypatch.setenv("SERVER", RAW)
    entry = ENTRY | {"args": ["${SERVER}"], "allow": ["echo"], "autoApprove": []}
    servers = {
        "a.b": entry | {"trust_hints": True},
        "a b": entry | {"options": {"echo": {"effect": "idempotent"}}},
        "c": entry | {"prefix": ""},
        "off": {"disabled": True},
        "also off": {"enabled": False},
    }
    Path("mcp.json").write_text(json.dumps({"mcpServers": servers}), "utf-16")
    with tools_from_config("mcp.json") as tools:
        assert list(effects(tools).values()) == ["read", "idempotent", "write"]
        assert (tools[0].name, tools[2].name) == ("a_b_echo", "echo")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "no `mcpServers`"),
        ('{"mcpServers": {"a": {}, "a": {}}}', "`a` appears twice"),
        ({}, "server `b`: .*either `command` or `url`"),
        ({"command": "./missing"}, "server `b`: .*No such file"),
        (ENTRY | {"args": "x"}, "`args`: .*list"),
        (ENTRY | {"alow": []}, "Did you mean `allow`"),
        (ENTRY | {"trust_hints": "false"}, "`trust_hints`: .*boolean"),
        (ENTRY | {"options": {"echo": {"efect": "read"}}}, "no option `efect`"),
        (ENTRY | {"env": {"A": "${NOT_SET_ANYWHERE}"}}, "NOT_SET_ANYWHERE is not set"),
        (ENTRY | {"type": "sse"}, "`sse` is not supported"),
    ],
)
def test_a_bad_config_file_gets_one_line(content, cause):
    whole = content if isinstance(content, str) else json.dumps({"mcpServers": {"a": ENTRY, "b": content}})
    Path("mcp.json").write_text(whole)
    with pytest.raises(DefinitionError, match=rf"\Amcp.json: .*{cause}.*\Z"), tools_from_config("mcp.json"):
        pass


def test_a_key_that_had_to_be_renamed_keeps_its_meaning():
    shown, originals = for_api(
        {"type": "object", "properties": {"付款人": {"type": "string"}, "收款人": {"type": "string"}}}
    )
    assert [originals[key] in part["description"] for key, part in shown["properties"].items()] == [True, True]


@pytest.mark.parametrize("how", ["in the run", "history"])
def test_a_write_that_failed_may_have_acted_so_only_a_changed_call_follows_it(one, how):
    failing, corrected = (call("reply", result={"content": [text("Hm")], "isError": error}) for error in (True, False))
    one.fake.add(failing, *[HttpError(400)] * (how == "history"), failing, corrected, "Done.")
    with raw() as server:
        agent = one.agent(server.tools)
        run = agent.run("Go.")
        run = agent.run("Again.", history=run.messages) if how == "history" else run
    assert outcomes(run)[-2:] == [("denied", "repeated_write"), OK]


def test_caps_and_trust_follow_an_argument_that_the_model_knows_by_another_name(one):
    schema = {"type": "object", "properties": {"账号": {"type": "string"}, "金额": {"type": "integer"}}}
    listed = [{"name": "echo", "inputSchema": {"type": "object"}}, {"name": "pay", "inputSchema": schema}]
    rules = {"trust": ["账号"], "caps": [Cap(10, of="金额", per="账号")]}
    with raw(tools=listed, options={"echo": {"effect": "read", "untrusted": True}, "pay": rules}) as server:
        keys = list(server.tools[1].definition["input_schema"]["properties"])
        payments = [(keys, "ACC-1", 6), (keys, "ACC-1", 7), (keys, "ACC-2", 7), (keys, "ACC-6", 1)]
        payments += [(schema["properties"], "ACC-6", 2)]
        calls = [call("pay", **dict(zip(names, values, strict=True))) for names, *values in payments]
        one.fake.add(call("echo"), *calls, "Done.")
        asked = []
        agent = one.agent(server.tools, approver=lambda ctx, call: not asked.append(call.reasons))
        one.ask(agent, "Pay ACC-1 and ACC-2.")
    assert asked == [("over_cap",), ("untrusted_content",), ("untrusted_content",)]
