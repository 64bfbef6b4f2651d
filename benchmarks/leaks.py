"""Whether an agent that makes 10,000 runs, one after another, keeps anything of them."""

import asyncio
import gc
import threading
import time
from pathlib import Path

from benchmarks import contenders as c
from benchmarks.measure import in_new_process, resident_kb, table
from benchmarks.server import serving
from benchmarks.work import Plan

MARKS = [1000, 5000, 10_000]


def census(when: str) -> list[object]:
    gc.collect()
    objects = gc.get_objects()
    # `asyncio.all_tasks` would miss those of the sync agent's own event loop.
    tasks = sum(issubclass(type(thing), asyncio.Task) and not thing.done() for thing in objects)
    sockets = sum(file.is_socket() for file in Path("/proc/self/fd").iterdir())
    return [when, resident_kb() / 1024, f"{len(objects):,}", threading.active_count(), sockets, tasks]


async def watch(name: str, url: str) -> list[list[object]]:
    rows = [census("Before")]
    async with c.entered([name], url) as contenders:
        for done in range(1, MARKS[-1] + 1):
            await contenders[name].run(Plan(2))
            if done in MARKS:
                rows.append(census(f"{done:,} runs"))
    # A thread that has been told to end needs a moment to do so.
    time.sleep(0.2)
    return [*rows, census("Closed")]


def alone(name: str, url: str) -> list[list[object]]:
    return asyncio.run(watch(name, url))


def main() -> None:
    with serving() as url:
        rows = [[name, *row] for name in (c.OURS, c.OURS_SYNC) for row in in_new_process(alone, name, url)]
    table(["Agent", "When", "Resident MB", "Objects", "Threads", "Sockets", "Tasks"], rows)
