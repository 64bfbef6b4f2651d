"""What the journal adds to a round, and whether listing runs slows down as they pile up."""

import asyncio
import sqlite3
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from itertools import product
from pathlib import Path
from unittest.mock import patch

from benchmarks.measure import command, interleaved, table
from toolbound import AsyncAgent, Limits, tool
from toolbound._journal import open_journal
from toolbound._runtime.loop import Loop
from toolbound.testing import FakeClaude, call


async def save(n: int) -> str:
    """Return 2 KB."""
    return "x" * 2000


async def timed_run(rounds: int, effect: str, journal: Path | None, store: Callable[..., Awaitable[bool]]) -> float:
    """The seconds that one real run spends in `store`, which takes the place of the loop's own."""
    spent = 0.0

    async def timed(loop: Loop, entry: object) -> bool:
        nonlocal spent
        began = time.perf_counter()
        stored = await store(loop, entry)
        spent += time.perf_counter() - began
        return stored

    with (
        FakeClaude(*(call("save", n=n) for n in range(rounds - 1)), "Done.") as fake,
        patch.object(Loop, "_store", timed),
    ):
        # Checking a long history is the fake's work, and it would compete for this process.
        fake._problem = lambda request: fake.requests.clear()
        options = {"client": fake.async_client(), "journal": journal, "limits": Limits(rounds=rounds)}
        async with AsyncAgent("m", [tool(save, effect=effect)], **options) as agent:
            assert (await agent.run("Go.")).rounds == rounds
    return spent


def three_ways(path: Path, rounds: int, effect: str) -> list[float]:
    """The journal; its records as bare durable commits at the same places in a run; and those back to back."""
    ours = asyncio.run(timed_run(rounds, effect, path, Loop._store))
    with closing(sqlite3.connect(path)) as connection:
        bodies = connection.execute("SELECT body FROM entries WHERE seq > 0").fetchall()
    with closing(sqlite3.connect(path.with_suffix(".bare"), isolation_level=None)) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE log (body TEXT)")
        remaining = iter(bodies)

        async def commit(loop: Loop, entry: object) -> bool:
            return bool(connection.execute("INSERT INTO log VALUES (?)", next(remaining)))

        in_place = asyncio.run(timed_run(rounds, effect, None, commit))
    with closing(sqlite3.connect(path.with_suffix(".hot"), isolation_level=None)) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE log (body TEXT)")
        began = time.perf_counter()
        for body in bodies:
            connection.execute("INSERT INTO log VALUES (?)", body)
        return [seconds / rounds * 1e3 for seconds in (ours, in_place, time.perf_counter() - began)]


def cost_per_round(folder: Path) -> None:
    rows = []
    for effect, (rounds, repeats) in product(("read", "write"), ((10, 21), (100, 7), (1000, 3))):
        samples = [three_ways(folder / f"{effect}-{rounds}-{n}.db", rounds, effect) for n in range(repeats)]
        ours, in_place, hot = map(statistics.median, zip(*samples, strict=True))
        rows.append([effect, f"{rounds:,}", ours, in_place, ours / in_place, hot, ours / hot])
    table(["Tool", "Rounds", "Journal, ms a round", "Bare, in the run", "Ratio", "Bare, back to back", "Ratio"], rows)


def listing(folder: Path) -> None:
    jobs = {}
    for size in (100, 100_000):
        journal = open_journal(path := folder / f"list-{size}.db")
        with journal._transaction(write=True) as execute:
            for n in range(size):
                status = "waiting" if n < 20 else "answered"
                execute("INSERT INTO runs (id, status, created, updated) VALUES (?, ?, 0, 0)", [f"run_{n:032}", status])
        journal.close()
        words = [Path(sys.executable).with_name("toolbound"), "runs", "list", "--journal", path]
        jobs[f"all {size}"], jobs[f"waiting {size}"] = command(*words), command(*words, "--status", "waiting")
    took = interleaved(jobs, 9)
    rows = [[label, a := took[f"{key} 100"], b := took[f"{key} 100000"], b / a] for key, label in LISTS.items()]
    table(["Command", "100 runs, s", "100,000 runs, s", "Ratio"], rows)


LISTS = {"all": "`runs list`", "waiting": "`runs list --status waiting`"}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        cost_per_round(Path(folder))
        listing(Path(folder))
