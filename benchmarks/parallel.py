"""Whether five slow reads in one reply take longer than one."""

import asyncio
import time
from functools import partial

from benchmarks import contenders as c
from benchmarks.measure import in_turns, table
from benchmarks.server import serving
from benchmarks.work import Plan

NAMES = [c.FLOOR, c.OURS, c.OURS_SYNC, c.SDK, c.LANGCHAIN, c.PYDANTIC]


async def measure(url: str) -> None:
    async with c.entered(NAMES, url, tool_seconds=0.3) as contenders:
        jobs = {f"{name} {n}": partial(contenders[name].run, Plan(2, calls=n)) for name in NAMES for n in (1, 5)}
        took = await in_turns(jobs, 5, time.perf_counter)
    rows = [[name, one := took[f"{name} 1"] * 1e3, five := took[f"{name} 5"] * 1e3, five / one] for name in NAMES]
    table(["Loop", "A run with one read, ms", "With five, ms", "Ratio"], rows)


def main() -> None:
    with serving() as url:
        asyncio.run(measure(url))
