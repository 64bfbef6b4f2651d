"""The same requests in a short chat and in a long one. None should cost more for the turns that came before."""

import asyncio
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.measure import table
from benchmarks.routes import Send, Service, agent_of, be_model, be_service, in_process
from toolbound import Caller

LENGTHS = 30, 300, 3000
CONTEXT, PAGE, REPEATS, AT_ONCE = 8000, 20, 7, 5


@contextmanager
def serving(model_url: str, journal: Path) -> Iterator[Service]:
    with in_process(be_service, model_url, journal, CONTEXT) as url, (service := Service(url, journal, 1)).http:
        yield service


def prompt(label: object) -> str:
    """Its turn reads a row with two new sensitive values, and makes the same write as every other turn."""
    return f"1 1 1 write {label}"


def turn(service: Service, chat: str) -> None:
    service.chat("ann", chat, prompt(next(service.names)))


async def fill(model_url: str, journal: Path, lengths: dict[str, int]) -> None:
    async with agent_of(model_url, journal, CONTEXT) as agent:
        for chat, turns in lengths.items():
            for number in range(turns):
                run = await agent.run(prompt(number), conversation=chat, caller=Caller("ann"))
                assert run.text == "Done." and [call.outcome for call in run.calls] == ["ok", "ok"]


def requests(service: Service, chat: str) -> dict[str, Send]:
    runs = service.ask("ann", "GET", f"/v1/runs?conversation={chat}&limit={PAGE}").json()["runs"]
    run, conversation = f"/v1/runs/{runs[-1]['id']}", f"caller=ann&limit={PAGE}"
    return {
        "`GET /v1/chat/{id}/messages`": service.get("ann", f"/v1/chat/{chat}/messages?limit={PAGE}"),
        "`GET /v1/chat/{id}/stream`, with nothing to resume": service.get("ann", f"/v1/chat/{chat}/stream"),
        "`GET /v1/conversations/{name}`": service.get("ops", f"/v1/conversations/{chat}?{conversation}"),
        "`GET /v1/runs?prompts=true`": service.get("ops", f"/v1/runs?prompts=true&conversation={chat}&{conversation}"),
        "`GET /v1/runs/{id}`": service.get("ops", run),
        "`GET /v1/runs/{id}/events`": service.get("ops", f"{run}/events"),
        "`POST /v1/chat`, a turn": partial(turn, service, chat),
    }


def row(name: str, samples: list[list[float]]) -> list[object]:
    medians = [statistics.median(each) * 1e3 for each in samples]
    return [name, *(f"{median:.1f}" for median in medians), medians[-1] / medians[0]]


def main() -> None:
    chats = [f"of-{turns}" for turns in LENGTHS]
    with tempfile.TemporaryDirectory() as folder, in_process(be_model) as model_url:
        journal = Path(folder, "runs.db")
        asyncio.run(fill(model_url, journal, dict(zip(chats, LENGTHS, strict=True))))
        with serving(model_url, journal) as service:
            turn(service, "warm-up")
            prepared, rows = [requests(service, chat) for chat in chats], []
            for name in prepared[0]:
                sends = [lambda send=each[name]: [send() for _ in range(AT_ONCE)] for each in prepared]
                samples = [[service.cpu(send) / AT_ONCE for send in sends] for _ in range(REPEATS)]
                rows.append(row(name, list(map(list, zip(*samples, strict=True)))))
        first = []
        for _ in range(3):
            with serving(model_url, journal) as service:
                pages = [service.get("ann", f"/v1/chat/{chat}/messages?limit={PAGE}") for chat in ["warm-up", *chats]]
                first.append([service.cpu(page) for page in pages][1:])
    rows.append(row("`GET /v1/chat/{id}/messages`, first in a new process", list(map(list, zip(*first, strict=True)))))
    table(["Request", *(f"{turns:,} turns, CPU ms" for turns in LENGTHS), "Ratio"], rows)
