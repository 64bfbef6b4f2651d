"""An HTTP server made with the `mcp` package, on the listening socket whose descriptor it is given."""

import os
import socket
import sys

import uvicorn
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("official", log_level="ERROR")


@server.tool()
def whoami(ctx: Context) -> str:
    """Say which key was sent."""
    return ctx.request_context.request.headers["x-team"]


@server.tool()
def die() -> str:
    """Exit without an answer."""
    os._exit(1)


config = uvicorn.Config(server.streamable_http_app(), log_level="error")
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
