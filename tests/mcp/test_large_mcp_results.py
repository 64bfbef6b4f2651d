import asyncio
import threading

import pytest
from mcp.types import CallToolResult, TextContent, Tool

from toolbound.mcp import _tool

ROWS = {"rows": list(range(20_000))}


@pytest.mark.parametrize(
    "result",
    [
        CallToolResult(content=[], structured_content=ROWS),
        CallToolResult(content=[TextContent(type="text", text=str(ROWS) * 5)]),
    ],
)
def test_a_large_result_is_converted_off_the_event_loop(result, monkeypatch):
    async def send(name, arguments, report):
        return result

    def convert(result, real=_tool.convert):
        threads.append(threading.current_thread())
        return real(result)

    threads = []
    monkeypatch.setattr(_tool, "convert", convert)
    spec = _tool.ServerSpec(Tool(name="rows", input_schema={"type": "object"}), "rows", send, {})
    assert "19999" in asyncio.run(spec.function({}))
    assert threads != [threading.current_thread()]
