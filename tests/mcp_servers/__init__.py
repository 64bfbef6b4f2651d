"""MCP servers for tests, and what it takes to run them."""

import signal
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from warm import warm_python

SERVERS = Path(__file__).parent


@contextmanager
def http_server(port=0, script="official.py"):
    with socket.create_server(("127.0.0.1", port)) as listener:
        port = listener.getsockname()[1]
        process = subprocess.Popen([warm_python(), SERVERS / script, "0"], stdin=listener)
    try:
        yield port
    finally:
        # As sudden as a kill. Unlike that it passes through the relay, so the port is free when the wait ends.
        process.send_signal(signal.SIGUSR1)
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
