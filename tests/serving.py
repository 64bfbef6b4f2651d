"""Helpers for tests of the service: servers in a thread or a process, and a client for them."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

import httpx2
import uvicorn

from toolbound import Caller
from toolbound._core.text import text_of

CALLERS = {
    "ann": Caller("ann"),
    "bob": Caller("bob", ["runs:confirm"]),
    "ops": Caller("ops", ["runs:approve"]),
}
# An application for real processes. Its write leaves a line in a file, and waits while the file `hold` exists.
APP = '''
import os, pathlib, time
from toolbound import Agent, Context, tool

@tool(effect="write", timeout=300, approval=lambda ctx, args: args["amount"] > 100)
def pay(ctx: Context, amount: int) -> str:
    """Pay."""
    with open("ledger", "a") as ledger:
        ledger.write(f"{ctx.run_id} {os.getpid()}\\n")
    while pathlib.Path("hold").exists():
        time.sleep(0.01)
    return "paid"

agent = Agent("m", [pay])
'''


def payer(request):
    """Pays the amount in the prompt, and repeats the result."""
    if request.results:
        return request.results[0]["content"]
    return {"type": "tool_use", "name": "pay", "input": {"amount": int(text_of(request["messages"][0]["content"]))}}


def until(condition, seconds=90):
    give_up, pause = time.monotonic() + seconds, 0.002
    while not (value := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(pause := min(pause * 1.5, 0.02))
    return value


class Api(httpx2.Client):
    def __init__(self, url, token):
        super().__init__(
            base_url=url, headers={"Authorization": f"Bearer {token}"}, trust_env=False, timeout=100, verify=False
        )

    def start(self, prompt="Go.", **more):
        response = self.post("/v1/runs", json={"prompt": prompt, **more})
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def events(self, run_id, **headers):
        with self.stream("GET", f"/v1/runs/{run_id}/events", headers=headers) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            fields = {}
            for line in response.iter_lines():
                if line and not line.startswith(":"):
                    fields.update([line.split(": ", 1)])
                elif fields:
                    yield fields["event"], json.loads(fields["data"]), fields.get("id")
                    fields = {}

    def rest(self, run_id):
        """The run, once it has ended or waits."""
        return list(self.events(run_id))[-1][1]

    def decide(self, run_id, call_id, approve=True, **more):
        return self.post(f"/v1/runs/{run_id}/approvals", json={"call_id": call_id, "approve": approve, **more})


class _Server(uvicorn.Server):
    """Stops at once. Uvicorn's own looks for the wish ten times a second, and then pauses for as long."""

    def __init__(self, config):
        super().__init__(config)
        self.stopping = Future()

    async def main_loop(self):
        await self.on_tick(0)
        await asyncio.wrap_future(self.stopping)

    async def shutdown(self, sockets=None):
        for server in self.servers:
            server.close()
        state, give_up = self.server_state, time.monotonic() + 1
        for connection in list(state.connections):
            connection.shutdown()
        while (state.connections or state.tasks) and time.monotonic() < give_up:
            await asyncio.sleep(0.002)
        for task in state.tasks:
            task.cancel()
        await self.lifespan.shutdown()


@contextmanager
def in_thread(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = _Server(uvicorn.Config(app, log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.stopping.set_result(None)
            thread.join()


class Deployment:
    """Real `toolbound serve` and `toolbound worker` processes in a folder, with `APP` as their agent."""

    def __init__(self, folder, model_url, journal, app=APP):
        self.folder, self.processes = Path(folder), []
        (self.folder / "app.py").write_text(app)
        (self.folder / "tokens.json").write_text(
            json.dumps({"bob": {"id": "bob", "scopes": ["runs:confirm"]}}), "utf-8-sig"
        )
        self._env = os.environ | {
            "ANTHROPIC_BASE_URL": model_url,
            "ANTHROPIC_API_KEY": "dummy-key",
            "TOOLBOUND_JOURNAL": journal,
        }

    def launch(self, command, *flags):
        with (self.folder / "log").open("a") as log:
            words = [sys.executable, "-m", "toolbound", command, "app:agent", *map(str, flags)]
            process = subprocess.Popen(
                words, cwd=self.folder, env=self._env, stdout=subprocess.PIPE, stderr=log, text=True
            )
        self.processes.append(process)
        return process

    def ready(self, process):
        line = process.stdout.readline()
        assert line, (self.folder / "log").read_text()
        return line.split()[-1]

    def serve(self, *flags):
        process = self.launch("serve", "--port", 0, "--tokens", "tokens.json", *flags)
        return process, Api(self.ready(process), "bob")

    def writes(self):
        """The run and the process of each write."""
        ledger = self.folder / "ledger"
        return (
            [(line.split()[0], int(line.split()[1])) for line in ledger.read_text().splitlines()]
            if ledger.exists()
            else []
        )

    def hold(self, on=True):
        return (self.folder / "hold").touch() if on else (self.folder / "hold").unlink()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes:
            process.kill()
            process.communicate()
