"""The client's CPU for one round, in short runs and in long ones."""

import asyncio
import gc
import statistics
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchmarks import contenders as c
from benchmarks.measure import in_turns, table
from benchmarks.plot import bars
from benchmarks.server import serving
from benchmarks.work import Plan

NAMES = [
    c.FLOOR,
    c.OURS,
    c.OURS_SYNC,
    c.FLOOR_SDK,
    c.OURS_SDK,
    c.SDK_AIOHTTP,
    c.SDK,
    c.SDK_UNTHREADED,
    c.LANGCHAIN,
    c.PYDANTIC,
]
REPEATS = {10: 61, 100: 21}
LONG = Plan(1000)
LONG_REPEATS = 5
# These encode the whole history in every round and would take a minute or more each, so they are cut short.
REENCODING = [c.SDK_UNTHREADED, c.LANGCHAIN, c.PYDANTIC]
PATIENCE_SECONDS = 5
PLOT = Path("build/speed.png")


async def short_runs(contenders: dict[str, c.Contender]) -> None:
    ms = {}
    for rounds, repeats in REPEATS.items():
        took = await in_turns({name: partial(one.run, Plan(rounds)) for name, one in contenders.items()}, repeats)
        ms[f"{rounds} rounds"] = {name: seconds / rounds * 1e3 for name, seconds in took.items()}
    rows = [[name, *(x for at in ms.values() for x in (at[name], at[name] / at[c.SDK]))] for name in contenders]
    table(["Loop", *(x for size in ms for x in (f"{size}, ms a round", "Ratio"))], rows)
    bars(ms, c.SDK, "Client CPU, ms a round (less is better)", PLOT)
    print(f"The plot is in {PLOT}.\n")


async def long_run(name: str, one: c.Contender) -> tuple[float, int]:
    """The ms for a round, and the rounds done."""
    gc.collect()
    reads, began = one.records.reads, time.process_time()
    with suppress(TimeoutError):
        async with asyncio.timeout(PATIENCE_SECONDS if name in REENCODING else None):
            await one.run(LONG)
    done = one.records.reads - reads + 1
    return (time.process_time() - began) / done * 1e3, done


async def long_runs(contenders: dict[str, c.Contender]) -> None:
    turns = [{name: await long_run(name, one) for name, one in contenders.items()} for _ in range(LONG_REPEATS)]
    medians = {name: statistics.median_low(turn[name] for turn in turns) for name in contenders}
    rows = [[name, f"{done:,}", ms, ms / medians[c.SDK][0]] for name, (ms, done) in medians.items()]
    table(["Loop", f"Rounds done, of {LONG.rounds:,}", "ms a round", "Ratio"], rows)


async def measure(url: str) -> None:
    async with c.entered(NAMES, url) as contenders:
        await short_runs(contenders)
        await long_runs(contenders)


def main() -> None:
    with serving() as url:
        asyncio.run(measure(url))
