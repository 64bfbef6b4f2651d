"""The tools of an MCP server, as ordinary guarded tools. It needs the `mcp` extra."""

from toolbound.mcp._server import MCPServer
from toolbound.mcp._targets import ServerUnavailable

__all__ = ["MCPServer", "ServerUnavailable"]
