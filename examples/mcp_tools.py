"""An agent whose tools come from an MCP server: `python examples/mcp_tools.py`.

So that nothing else has to be installed, this file is also the server, when it is started with `--serve`.
"""

import sys


def serve() -> None:
    from mcp.server import mcpserver

    server = mcpserver.MCPServer("notes")
    notes = {"deploys": "Deploys happen on Tuesdays.", "on-call": "Mei is on call this week."}

    @server.tool()
    def list_notes() -> list[str]:
        """List the titles of the team's notes."""
        return list(notes)

    @server.tool()
    def read_note(title: str) -> str:
        """Read one note."""
        return notes[title]

    @server.tool()
    def delete_note(title: str) -> str:
        """Delete one note."""
        return notes.pop(title)

    server.run()


def main() -> None:
    from toolbound import Agent
    from toolbound.mcp import MCPServer

    reads = ["list_notes", "read_note"]
    notes = MCPServer(sys.executable, [__file__, "--serve"], allow=reads, options={"*": {"effect": "read"}})
    with notes, Agent("claude-opus-5-5", notes.tools) as agent:
        run = agent.run("When do we deploy?")
    for call in run.calls:
        print(f"{call.name}: {call.outcome}")
    print(run.text)


if __name__ == "__main__":
    if "--serve" in sys.argv:
        serve()
    else:
        main()
