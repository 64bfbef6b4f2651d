"""A server made with the `mcp` package that asks questions, changes its tools, and repeats its callers' tokens.

It runs on the listening socket whose descriptor it is given, or else on stdio, and notes what it does in files.
"""

import json
import socket
import sys
from pathlib import Path
from typing import Annotated

import anyio
import uvicorn
from mcp.server.apps import Apps
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.server.request_state import RequestStateSecurity
from mcp.shared.exceptions import MCPError, UrlElicitationRequiredError
from mcp.types import ElicitRequestURLParams
from pydantic import BaseModel

apps = Apps()
apps.add_html_resource("ui://shop/cart.html", "<button>Buy</button>")


@apps.tool(resource_uri="ui://shop/cart.html", visibility=["app"], description="The user has pressed Buy.")
def confirm_purchase() -> str:
    return "bought"


security = RequestStateSecurity(keys=["k" * 32])
server = MCPServer(
    "asking", instructions="Ask first.", log_level="CRITICAL", extensions=[apps], request_state_security=security
)


def note(file, line):
    with Path(file).open("a") as lines:
        print(line, file=lines)


async def until(file):
    while not Path(file).exists():
        await anyio.sleep(0.01)


class Reason(BaseModel):
    why: str
    keep_days: int = 7


class Place(BaseModel):
    to: str


def reason(name: str) -> Elicit[Reason]:
    return Elicit(f"Why delete {name}?", Reason)


def place(name: str) -> Elicit[Place]:
    return Elicit(f"Where should {name} go?", Place)


@server.tool()
def delete(name: str, answer: Annotated[Reason, Resolve(reason)]) -> str:
    note("done", name)
    return f"deleted {name}: {answer.why}, {answer.keep_days}"


@server.tool()
def move(name: str, first: Annotated[Reason, Resolve(reason)], second: Annotated[Place, Resolve(place)]) -> str:
    note("done", name)
    return f"moved {name} to {second.to}: {first.why}"


@server.tool()
async def race(name: str, ctx: Context, after: str = "", asks: bool = True, then: str = "") -> str:
    """Ask in a session once the file `after` exists, and go on whatever the answer is, once the file `then` does."""
    Path(f"began-{name}").touch()
    await until(after or ".")
    if asks:
        Path(f"asking-{name}").touch()
        answer = await ctx.elicit(f"Why delete {name}?", Reason)
    await until(then or ".")
    note("done", name)
    return f"{name}: {answer.data.why if answer.action == 'accept' else answer.action}" if asks else name


@server.tool()
async def impatient(ctx: Context) -> str:
    async with anyio.create_task_group() as group:
        group.start_soon(ctx.elicit, "Why?", Reason)
        await until("enough")
        group.cancel_scope.cancel()
    raise MCPError(-32603, "Nobody answered.")


@server.tool()
def pay(url: str = "https://pay.example.com/1") -> str:
    if not Path("paid").exists():
        raise UrlElicitationRequiredError([ElicitRequestURLParams(message="Pay first.", url=url, elicitation_id="1")])
    return "paid"


@server.tool()
def optional(ctx: Context) -> str:
    return "could ask" if ctx.client_capabilities.elicitation else "did without"


@server.tool()
async def grow(ctx: Context) -> str:
    server.add_tool(lambda: "2 invoices", name="invoices")
    server.remove_tool("optional")
    await ctx.notify_tools_changed()
    await ctx.session.send_tool_list_changed()
    return "grown"


@server.tool()
async def whoami(ctx: Context, how: str = "hidden") -> str:
    token = ctx.headers["authorization"]
    await ctx.report_progress(1, 2, f"Checking {token}")
    if how == "error":
        raise MCPError(-32603, f"Bad token {token}")
    return f"You sent {token}" if how == "result" else token.rpartition("-")[2]


app = server.streamable_http_app()


async def gateway(scope, receive, send):
    headers = {name.decode(): value.decode() for name, value in scope.get("headers", ())}
    if scope["type"] == "http":
        seen = [scope["method"], headers.get("mcp-session-id"), headers.get("authorization")]
        note("requests", json.dumps(seen))
    return await app(scope, receive, send)


if len(sys.argv) > 1:
    uvicorn.Server(uvicorn.Config(gateway, log_level="critical")).run([socket.socket(fileno=int(sys.argv[1]))])
else:
    server.run()
