"""What the tests share."""

import asyncio
import json
import os
import signal
import ssl
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from warm import warm_python

from toolbound import Agent, AsyncAgent, history, tool
from toolbound._journal.records import Record, encode
from toolbound._runtime import blocking
from toolbound.testing import FakeClaude

ROOT = Path(__file__).parent.parent
RECORDINGS = ROOT.parent / "shared" / "recordings"
MODEL = "claude-sonnet-4-6"
BINDING_MODEL = "claude-opus-5-5"
THOUGHT = {"type": "thinking", "thinking": "Let me see.", "signature": "c2lnbmVk"}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
SEARCHING = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "q"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAAAAADhZOFXAAAADklEQVR42mNogAIGyhgAgIQgARDoahcAAAAASUVORK5CYII="
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
# Loading the system's certificates for each client would take most of the suite's time.
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

needs_recordings = pytest.mark.skipif(not RECORDINGS.is_dir(), reason="the recordings are not part of the project")


def sized(quick, full):
    """The size of a test that is marked `sweep`. Only `scripts/test` and plain `pytest` take the quick one."""
    return full if os.environ.get("FULL_SWEEPS") else quick


def exchanges():
    for path in sorted(RECORDINGS.glob("*.json")):
        for number, exchange in enumerate(json.loads(path.read_bytes())["exchanges"]):
            yield f"{path.stem}#{number}", exchange


def errors(x, **options):
    return [finding for finding in history.check(x, **options) if finding.severity == "error"]


def assert_continuable(run):
    messages = json.loads(json.dumps(run.messages, ensure_ascii=False, allow_nan=False).encode())
    assert messages == run.messages
    assert not errors({"max_tokens": 1, "messages": [*messages, user("And now?")]}, model=MODEL)


def user(*content):
    return _message("user", content)


def assistant(*content):
    return _message("assistant", content)


def _message(role, content):
    if len(content) == 1 and isinstance(content[0], str):
        return {"role": role, "content": content[0]}
    return {"role": role, "content": [text(block) if isinstance(block, str) else block for block in content]}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def use(call_id, name="lookup", **input):
    return {"type": "tool_use", "id": call_id, "name": name, "input": input}


def result(call_id, content="done", **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


def outcomes(run):
    return [(call.outcome, call.reason) for call in run.calls]


def make_client(url, asynchronous, **options):
    import anthropic

    kind, http = (
        (anthropic.AsyncAnthropic, anthropic.DefaultAsyncHttpxClient)
        if asynchronous
        else (anthropic.Anthropic, anthropic.DefaultHttpxClient)
    )
    return kind(base_url=url, api_key="dummy-key", http_client=http(verify=_NO_CERTIFICATES), **options)


def cli(*args, input=None, env=None, cwd=None, python=None):
    command = [python or warm_python(), "-m", "toolbound", *map(str, args)]
    stdin = {"stdin": subprocess.DEVNULL} if input is None else {"input": input}
    encoding = None if isinstance(input, bytes) else "utf-8"
    return subprocess.run(
        command, capture_output=True, encoding=encoding, env=os.environ | (env or {}), cwd=cwd, timeout=150, **stdin
    )


def press_ctrl_c_at_a_prompt(process):
    """Python sleeps through a signal that comes in the microseconds between a prompt and the read of its answer."""
    time.sleep(0.25)
    process.send_signal(signal.SIGINT)


class Shop:
    """A read and a write that keep count."""

    def __init__(self):
        self.lookups, self.orders = [], []
        self.tools = [self.lookup, self.order]

    @tool(effect="read")
    def lookup(self, sku: str = "A") -> dict:
        """Read the stock."""
        self.lookups.append(sku)
        return {"sku": sku, "stock": 7}

    @tool
    def order(self, sku: str = "A", qty: int = 1, note: str = "") -> str:
        """Place an order."""
        self.orders.append((sku, qty))
        return f"order {len(self.orders)} placed"


class Harness:
    """Runs agents in one of four ways against a FakeClaude, and holds every run to the protocol."""

    def __init__(self, mode):
        self.asynchronous, self.streamed = mode.startswith("async"), mode.endswith("stream")
        self.fake = FakeClaude()
        self.shop = Shop()
        self.events = []
        self.runner = asyncio.Runner()
        self._opened = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for opened in reversed(self._opened):
            self.wait(opened.close())
        self.runner.close()
        self.fake.close()

    def wait(self, value):
        return self.runner.run(value) if asyncio.iscoroutine(value) else value

    def client(self, url=None, **options):
        self._opened.append(client := make_client(url or self.fake.url, self.asynchronous, **options))
        return client

    def agent(self, tools=None, *, model=MODEL, client=None, **options):
        kind = AsyncAgent if self.asynchronous else Agent
        agent = kind(model, self.shop.tools if tools is None else tools, client=client or self.client(), **options)
        self._opened.append(agent)
        return agent

    def ask(self, agent, prompt="Go.", *, continuable=True, **options):
        """`continuable` says that Claude would take the history."""
        if not self.streamed:
            run = self.wait(agent.run(prompt, **options))
        elif self.asynchronous:
            run = self.wait(self._read(agent.stream(prompt, **options)))
        else:
            with agent.stream(prompt, **options) as stream:
                self.events = list(stream)
            run = stream.run
        assert self.fake.rejections == []
        if continuable:
            assert_continuable(run)
        return run

    def resume(self, agent, run, **options):
        run = self.wait(agent.resume(run.id, **options))
        assert self.fake.rejections == []
        assert_continuable(run)
        return run

    async def _read(self, stream):
        async with stream:
            self.events = [event async for event in stream]
        return stream.run

    def play(self, *script, times=1, tools=None, caller=None, **options):
        """Run a new agent against these replies, repeated `times` times."""
        self.fake.add(*script * times)
        return self.ask(self.agent(tools, **options), caller=caller)

    @property
    def requests(self):
        return self.fake.requests

    def told(self, request=-1):
        """All that the last message of a request says."""
        return json.dumps(self.requests[request]["messages"][-1], ensure_ascii=False)


def store_of(agent):
    return agent._runner.store


def records_of(agent, run_id):
    return blocking(store_of(agent).read(run_id)).records


def sql(agent, statement, *values):
    """Runs a statement on the agent's journal, in either database."""
    with store_of(agent).database.transaction(write=True) as execute:
        rows = execute(statement, values)
        return rows.fetchall() if statement.startswith("SELECT") else None


def take_apart(agent, watcher, require_alive):
    """Let the state machine watch an agent's steps, and return what it needs beyond the public API.

    `watcher` is told `before_commit()`, `committed(rows)` and `before_start()`, and may raise from any of them. A row
    is a run's id and an entry as JSON. The transactions, the SQLite file and the owner's lock are real. The threads are
    taken away, so that the order of events depends on the seed alone.
    """
    runner = agent._runner

    async def on_the_spot(function, *args, hung=None):
        return function(*args)

    runner.threads.run = on_the_spot

    def in_memory(recorder, *args, execution=runner._execution):
        def tell(entry, state=None):
            watcher.committed([((state or recorder.state).id, json.loads(encode(Record(entry, 0.0), None)))])
            return True

        append = recorder._append
        recorder._append = lambda entry, candidate, *state: append(entry, candidate, *state) and tell(entry, *state)
        tell(recorder.state.started)
        return execution(recorder, *args)

    if not (store := runner.settings.journal):
        runner._execution = in_memory
        return SimpleNamespace(drop_lock=lambda: None, close=lambda: None)
    database = store.database

    def in_journal(recorder, *args, execution=runner._execution):
        async def append(entry, worked, candidate=None, *, real=recorder.append, **options):
            if candidate:
                await watcher.before_start()
            return await real(entry, worked, candidate, **options)

        recorder.append = append
        return execution(recorder, *args)

    runner._execution = in_journal

    @contextmanager
    def transaction(*, write, flush=True, real=database.transaction):
        require_alive()
        rows = []

        def watched(statement, values):
            if statement.startswith("INSERT INTO entries"):
                (run_id,) = execute("SELECT id FROM runs WHERE number = ?", values[:1]).fetchone()
                rows.append((run_id, json.loads(values[2])))
            elif statement.startswith("INSERT INTO inbox") and "message" in json.loads(values[1]):
                rows.append((None, {"kind": "posted"}))
            return execute(statement, values)

        with real(write=write, flush=flush) as execute:
            yield watched if write else execute
            if write:
                watcher.before_commit()
        if write:
            watcher.committed(rows)

    def drop_lock():
        """As after `kill -9`, the lock on the owner's file is gone, and the file and the leases stay."""
        if database._life:
            database._life[1].leave_to_parent()
            database._life = None

    async def in_a_later_turn(function, *args):
        return await asyncio.get_running_loop().run_in_executor(None, function, *args)

    database._new_pools = lambda: None
    database._executor = database._readers = SimpleNamespace(run=in_a_later_turn, close=lambda: None)
    database.transaction, database.run, store._leases._pulse = transaction, on_the_spot, "by hand"
    return SimpleNamespace(
        drop_lock=drop_lock,
        close=store.close,
        pulse=store._leases._release_all,
        set_aside=store.set_aside,
        prune=store.prune,
    )
