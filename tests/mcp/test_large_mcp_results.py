import asyncio
import sys
import threading

import pytest
from mcp_servers import SERVERS
from support import text

from toolbound.mcp import MCPServer, _exchange

ROWS = {"rows": list(range(20_000))}


@pytest.mark.parametrize("result", [{"content": [], "structuredContent": ROWS}, {"content": [text(str(ROWS) * 5)]}])
def test_a_large_result_is_converted_off_the_event_loops(result, monkeypatch, tmp_path):
    def convert(result, real=_exchange.convert):
        threads.append(threading.current_thread())
        return real(result)

    threads = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_exchange, "convert", convert)
    with MCPServer(sys.executable, [SERVERS / "raw.py"], allow="reply") as server:
        assert "19999" in asyncio.run(server.tools[0]({"result": result}))
        [thread] = threads
        assert thread not in (threading.current_thread(), server._link()._thread)
