"""Which tools a server gives, in what order, and how they follow its changes."""

import json
from contextlib import nullcontext

import pytest
from mcp_servers import SERVERS, eventually, http_server, use_sessions
from warm import warm_python

from toolbound import Caller
from toolbound.mcp import MCPServer
from toolbound.testing import call


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def names(server):
    return [tool.name for tool in server.tools]


def raw(*tools, mode=""):
    listed = [{"name": name, "inputSchema": {"type": "object"}} for name in tools]
    return MCPServer(warm_python(), [SERVERS / "raw.py", mode], env={"TOOLS": json.dumps(listed)})


def asking(**options):
    return MCPServer(warm_python(), [SERVERS / "asking.py"], **options)


def test_a_tool_for_an_apps_button_is_left_out_unless_it_is_named():
    with asking() as server:
        assert ("delete" in names(server), "confirm_purchase" in names(server)) == (True, False)
        assert server.instructions == "Ask first."
    with asking(allow=["confirm_purchase"]) as server:
        assert names(server) == ["confirm_purchase"]


def test_the_servers_order_does_not_change_the_request(one):
    for order in ("dacb", "bcad"):
        with raw(*order) as server:
            one.play("Ready.", tools=server.tools)
            assert server.instructions is None
    first, second = (request["tools"] for request in one.requests)
    assert (first, len(first)) == (second, 4)


@pytest.mark.parametrize("mode", ["empty-second", "empty-last", "empty-refused", "repeated"])
def test_every_page_is_listed_whatever_the_cursors_are(mode):
    with raw(*"abcd", mode=mode) as server:
        assert names(server) == list("abcd")


@pytest.mark.parametrize("has_sessions", [False, True])
@pytest.mark.parametrize("how", ["stdio", "http", "http for each caller"])
def test_the_tools_follow_the_servers_changes(one, monkeypatch, how, has_sessions):
    if has_sessions:
        use_sessions(monkeypatch)
    headers = (lambda ctx: {}) if "caller" in how else None
    with (
        nullcontext() if how == "stdio" else http_server(script="asking.py") as port,
        MCPServer(url=f"http://127.0.0.1:{port}/mcp", headers=headers) if port else asking() as server,
    ):
        before = server.tools
        one.play(call("grow"), "Done.", tools=before, caller=Caller("ana"))
        eventually(lambda: "invoices" in names(server))
        assert ("optional" in names(server), server.tools[0] is before[0]) == (False, True)
        assert one.play(call("invoices"), "Done.", tools=server.tools).calls[0].result == "2 invoices"


def test_a_change_keeps_to_allow_and_survives_the_loss_of_a_named_tool(one):
    with asking(allow=["grow", "optional"]) as server:
        one.play(call("grow"), "Done.", tools=server.tools)
        eventually(lambda: "optional" not in names(server))
        assert names(server) == ["grow"]


def test_changes_are_followed_across_a_restart_of_the_server(one):
    with http_server(script="asking.py") as port:
        server = MCPServer(url=f"http://127.0.0.1:{port}/mcp").open()
        one.play(call("grow"), "Done.", tools=server.tools)
        eventually(lambda: "invoices" in names(server))
    with http_server(port, "asking.py"):
        eventually(lambda: "invoices" not in names(server))
        server.close()
