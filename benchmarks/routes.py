"""Every route of the service at a usual size and at ten times that, and what a large request does to other callers.

The model, the service and this client each have a process, so that the service's CPU is counted by itself.
"""

import itertools
import json
import logging
import multiprocessing
import socket
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
import uvicorn
from anthropic import AsyncAnthropic

from benchmarks.contenders import MAX_TOKENS, MODEL
from benchmarks.measure import table
from benchmarks.server import serving
from benchmarks.stats import fill
from toolbound import AsyncAgent, Caller, Limits, tool
from toolbound._core.text import text_of
from toolbound.service import create_app
from toolbound.testing import FakeClaude, HttpError, Reply, Request, call

# The usual sizes: rows in a result, turns in a conversation, runs on a page, and runs in the journal.
ROWS, TURNS, PAGE, JOURNAL = 50, 10, 20, 10_000
RESULTS, ROUNDS, REPEATS, CROWD = 10, 20, 3, 20
ENDINGS = {"approve": call("refund"), "respond": call("locate"), "settle": call("ship"), "fail": HttpError(401)}
ENDINGS |= {"hand-out": call("book"), "write": call("note")}

Send = Callable[[], object]


def reply(request: Request) -> Any:
    """Compaction goes by the tokens that replies report."""
    if isinstance(step := next_step(request), HttpError):
        return step
    tokens = len(json.dumps(request["messages"])) // 4
    return Reply(*step if isinstance(step, list) else [step], usage={"input_tokens": tokens, "output_tokens": 5})


def next_step(request: Request) -> Any:
    """A prompt says how many rounds read how many pages of how many rows, and how the run ends.

    A fifth word goes into each row, which makes its secrets new.
    """
    messages = request["messages"]
    if "Write that summary now" in text_of(messages[-1]["content"]):
        return "They read some pages."
    start = max(n for n, message in enumerate(messages) if text_of(message["content"])[:1].isdigit())
    rounds, pages, rows, ending, *more = text_of(messages[start]["content"]).split(maxsplit=5)
    label = "".join(more[:1])
    if (done := (len(messages) - start) // 2) < int(rounds):
        return [call("customers", page=f"{len(messages)}.{n}{label}", rows=int(rows)) for n in range(int(pages))]
    return ENDINGS.get(ending, "Done.") if done == int(rounds) else "Done."


@tool(effect="read", sensitive=["email", "phone"], max_result_chars=100_000)
async def customers(page: str, rows: int) -> list[dict[str, str]]:
    """One page of customers."""
    return [
        {"name": f"Customer {page}.{n}", "email": f"u{page}.{n}@example.com", "phone": f"+1555.{page}.{n:04}"}
        for n in range(rows)
    ]


def be_model(_: socket.socket, pipe: Any) -> None:
    with FakeClaude(then=reply) as fake:
        pipe.send(fake.url)
        while True:
            time.sleep(1)
            fake.requests.clear()


def agent_of(model_url: str, journal: Path, context: int | None) -> AsyncAgent:
    tools = [
        customers,
        tool(lambda: "Refunded.", name="refund", description="Refund.", approval=True),
        tool(lambda: None, name="locate", description="Locate.", effect="read", external="caller"),
        tool(lambda: None, name="book", description="Book.", effect="write", external=True),
        tool(lambda: "Noted.", name="note", description="Note.", effect="write"),
        tool(lambda: 1 / 0, name="ship", description="Ship.", effect="write"),
    ]
    client = AsyncAnthropic(base_url=model_url, api_key="dummy-key")
    limits = Limits(rounds=ROUNDS + 1, tokens=10**9, context=context)
    options = {} if context else {"compaction": None}
    return AsyncAgent(MODEL, tools, client=client, max_tokens=MAX_TOKENS, journal=journal, limits=limits, **options)


def be_service(listener: socket.socket, pipe: Any, model_url: str, journal: Path, context: int | None = None) -> None:
    logging.disable()
    agent = agent_of(model_url, journal, context)
    app = create_app(agent, authenticate=lambda name: Caller(name, ["runs:approve"] if name == "ops" else []))
    app.get("/cpu")(lambda: time.process_time())
    pipe.send(f"http://127.0.0.1:{listener.getsockname()[1]}")
    uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_keep_alive=600)).run([listener])


@contextmanager
def in_process(serve: Callable[..., None], *arguments: object) -> Iterator[str]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        (process := context.Process(target=serve, args=(listener, theirs, *arguments))).start()
        theirs.close()
        try:
            yield ours.recv()
        finally:
            process.kill()
            process.join()


class Service:
    """A client of a service whose data is `times` the usual size. The runs are Ann's."""

    def __init__(self, url: str, journal: Path, times: int) -> None:
        self.journal = journal
        self.http, self.times = httpx2.Client(base_url=url, trust_env=False, timeout=600), times
        self.names = (f"chat-{n}" for n in itertools.count())

    def ask(self, who: str, method: str, path: str, **body: object) -> httpx2.Response:
        headers = {"Authorization": f"Bearer {who}"}
        return self.http.request(method, path, json=body or None, headers=headers).raise_for_status()

    def get(self, who: str, path: str) -> Send:
        return partial(self.ask, who, "GET", path)

    def start(self, prompt: str, who: str = "ann", **more: object) -> str:
        return "/v1/runs/" + self.ask(who, "POST", "/v1/runs", prompt=prompt, **more).json()["id"]

    def chat(self, who: str, name: str, prompt: str) -> None:
        message = {"id": next(self.names), "role": "user", "parts": [{"type": "text", "text": prompt}]}
        assert '"answered"' in self.ask(who, "POST", "/v1/chat", id=name, messages=[message]).text

    def rest(self) -> None:
        """Wait until no run is at work. It looks into the file, so that waiting costs the service nothing."""
        with closing(sqlite3.connect(self.journal)) as file:
            while file.execute("SELECT 1 FROM runs WHERE status IN ('queued', 'running', 'decided')").fetchall():
                time.sleep(0.02)

    def run(self, ending: str, **more: object) -> str:
        path = self.start(f"1 {RESULTS} {ROWS * self.times} {ending}", **more)
        self.rest()
        return path

    def cpu(self, send: Send) -> float:
        began = self.http.get("/cpu").json()
        send()
        return self.http.get("/cpu").json() - began


def reads(service: Service) -> dict[str, Send]:
    run, page, get = service.run("answer"), PAGE * service.times, service.get
    for _ in range(TURNS * service.times):
        service.start("1 1 10 answer", "cat", conversation="long")
        service.rest()
    for _ in range(page):
        service.start("0 0 0 answer", "dan")
    service.rest()
    of_run = ("", "/events", "/steps", "/timeline")
    lists = ["", "&prompts=true", "&q=answer", "&q=nowhere", "&tool=refund", "&reason=api_error", "&unsettled=true"]
    return {
        **{f"GET /v1/runs/{{id}}{tail}": get("ops", run + tail) for tail in of_run},
        **{f"GET /v1/runs?{query[1:]}".rstrip("?"): get("ops", f"/v1/runs?limit={page}{query}") for query in lists},
        "GET /v1/conversations": get("dan", f"/v1/conversations?limit={page}"),
        "GET /v1/conversations/{name}": get("cat", f"/v1/conversations/long?limit={page}"),
        "GET /v1/chat/{id}/messages": get("cat", f"/v1/chat/long/messages?limit={page}"),
        **{f"GET {path}": get("ops", path) for path in ("/v1/stats", "/v1/me", "/metrics", "/health")},
    }


def changes(service: Service) -> dict[str, Callable[[], Send]]:
    """Each makes a run for its request, and gives the request."""
    rows = ROWS * service.times

    def post(what: str, ending: str, among: str | None = None, **body: object) -> Send:
        run = service.run(ending)
        about = {"call_id": service.ask("ann", "GET", run).json()[among][0]["id"]} if among else {}
        return partial(service.ask, "ops", "POST", f"{run}/{what}", **about, **body)

    def delete() -> Send:
        service.run("answer", conversation=(name := next(service.names)))
        return partial(service.ask, "ann", "DELETE", f"/v1/conversations/{name}")

    def turn() -> None:
        service.ask("cat", "GET", service.start("1 1 10 answer", "cat", conversation="long") + "/events")

    def resume_chat() -> Send:
        service.run("hand-out", conversation=(name := next(service.names)))
        return service.get("ann", f"/v1/chat/{name}/stream")

    return {
        "POST /v1/chat": lambda: partial(service.chat, "ann", next(service.names), f"1 {RESULTS} {rows} answer"),
        "GET /v1/chat/{id}/stream": resume_chat,
        "POST /v1/runs": lambda: partial(service.start, "0 0 0 answer " + "退款 card=[ " * 6000 * service.times),
        "POST /v1/runs, a next turn with its events": lambda: turn,
        "POST /v1/runs/{id}/approvals": partial(post, "approvals", "approve", "pending", approve=True),
        "POST /v1/runs/{id}/results": partial(post, "results", "respond", "pending", result="Wuhan"),
        "POST /v1/runs/{id}/settlements": partial(post, "settlements", "settle", "unsettled", happened=True),
        "POST /v1/runs/{id}/resume": partial(post, "resume", "fail"),
        "POST /v1/runs/{id}/cancel": partial(post, "cancel", "approve"),
        "DELETE /v1/conversations/{name}": delete,
    }


def worst_health(service: Service, send: Send) -> float:
    """The longest that `/health` takes while a request is under way, in seconds."""
    waits: list[float] = []
    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(send)
        while not (waits and sent.done()):
            waits.append(wall(partial(service.http.get, "/health")))
            time.sleep(0.005)
        sent.result()
    return max(waits)


def wall(send: Send) -> float:
    began = time.perf_counter()
    send()
    return time.perf_counter() - began


def every_route(usual: Service, large: Service) -> None:
    def requests(service: Service) -> dict[str, Callable[[], Send]]:
        return {route: (lambda send=send: send) for route, send in reads(service).items()} | changes(service)

    prepared, rows = {service: requests(service) for service in (usual, large)}, []
    for route in prepared[usual]:
        samples: dict[Service, list[float]] = {usual: [], large: []}
        for service in [usual, large] * REPEATS:
            samples[service].append(service.cpu(prepared[service][route]()))
            service.rest()
        small, big = (statistics.median(each) * 1e3 for each in samples.values())
        waited = worst_health(large, prepared[large][route]())
        large.rest()
        rows.append([f"`{route}`", f"{small:,.0f}", f"{big:,.0f}", f"{big / small:.1f}", f"{waited * 1e3:,.0f}"])
    table(["Route", "Usual, CPU ms", "Ten times, CPU ms", "Ratio", "Worst `/health`, ms"], rows)


def following(service: Service) -> list[object]:
    prompt = f"{ROUNDS - 1} 1 {ROWS * service.times} answer"

    def alone() -> None:
        service.start(prompt)
        service.rest()

    def followed() -> None:
        events = service.ask("ann", "GET", service.start(prompt) + "/events").text
        assert events.count("event: round\n") == ROUNDS and '"answered"' in events

    pairs = [(service.cpu(alone), service.cpu(followed)) for _ in range(REPEATS)]
    run, both = map(statistics.median, zip(*pairs, strict=True))
    waits = (f"{worst_health(service, send) * 1e3:,.0f}" for send in (alone, followed))
    return [ROWS * service.times, run, both, both / run, *waits]


def crowding(service: Service) -> None:
    """One caller sends many large requests at once, and another goes on with small runs."""

    def bobs_run() -> None:
        assert '"answered"' in service.ask("bob", "GET", service.start("1 1 1 answer", "bob") + "/events").text

    quiet, large = statistics.median(wall(bobs_run) for _ in range(10)), service.get("ann", service.run("answer"))
    times, waits = [], []
    with ThreadPoolExecutor(CROWD) as pool:
        sent = [pool.submit(large) for _ in range(CROWD)]
        while not all(each.done() for each in sent):
            times.append(wall(bobs_run))
            waits.append(wall(partial(service.http.get, "/health")))
    assert all(each.result() for each in sent)
    row = [quiet, statistics.median(times), max(times), max(times) / quiet, f"{max(waits) * 1e3:,.0f}"]
    table(["Another's run alone, s", "Meanwhile, median", "Worst", "Ratio", "Worst `/health`, ms"], [row])


@contextmanager
def service_of(times: int, model_url: str) -> Iterator[Service]:
    with tempfile.TemporaryDirectory() as folder:
        with serving() as url:
            fill(url, journal := Path(folder, "runs.db"), JOURNAL * times)
        with in_process(be_service, model_url, journal) as url, (service := Service(url, journal, times)).http:
            yield service


def main() -> None:
    with in_process(be_model) as model_url, service_of(1, model_url) as usual, service_of(10, model_url) as large:
        every_route(usual, large)
        head = ["Rows a result", "The run, CPU s", "Followed", "Ratio", "Worst `/health`, ms", "Followed"]
        table(head, [following(usual), following(large)])
        crowding(large)
