"""MCP servers for tests, and what it takes to run them."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

SERVERS = Path(__file__).parent


@contextmanager
def http_server(port=0, script="official.py"):
    with socket.create_server(("127.0.0.1", port)) as listener:
        port, fd = listener.getsockname()[1], listener.fileno()
        process = subprocess.Popen([sys.executable, SERVERS / script, str(fd)], pass_fds=[fd])
    try:
        yield port
    finally:
        process.kill()
        process.wait()


def use_sessions(monkeypatch):
    """Skip the offer of the newest protocol, so that a server of the `mcp` package acts as one of 2025."""
    monkeypatch.setattr("mcp.client.client.negotiate_auto", lambda session: session.initialize())


def eventually(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("It never happened.")
