"""Where a round's CPU goes. Each sample counts for the innermost frame that belongs to one of the parts."""

import asyncio
import signal
from collections import Counter
from types import FrameType

from benchmarks import contenders as c
from benchmarks.measure import table
from benchmarks.server import serving
from benchmarks.work import Plan

SAMPLES = 5000
LOOP = "The event loop itself"
# The first match wins.
PARTS = {
    "/aiohttp/": "aiohttp, with its system calls",
    "/toolbound/_core/text.py": "Encoding and copying JSON",
    "/toolbound/_core/": "The run's record, and choosing its next step",
    "/toolbound/_tools/": "The guard, the call and its result",
    "/toolbound/_pricing/": "Pricing",
    "/toolbound/_compaction/": "Watching the context window",
    "/toolbound/_model/": "Building the request and reading the reply",
    "/toolbound/history/": "Checking the history and the reply",
    "/toolbound/_clock.py": "Deadlines and cancellation",
    "/src/toolbound/": "The loop, its set-up and its observers",
}


def part_of(frame: FrameType | None) -> str:
    if frame is None:
        return LOOP
    return next((part for path, part in PARTS.items() if path in frame.f_code.co_filename), "") or part_of(frame.f_back)


async def measure(url: str) -> None:
    samples: Counter[str] = Counter()
    async with c.entered([c.OURS], url) as contenders:
        signal.signal(signal.SIGPROF, lambda _, frame: samples.update([part_of(frame)]))
        signal.setitimer(signal.ITIMER_PROF, 0.003, 0.003)
        while samples.total() < SAMPLES:
            await contenders[c.OURS].run(Plan(10))
        signal.setitimer(signal.ITIMER_PROF, 0)
    table(["Part of a round", "%"], [[part, round(n / samples.total() * 100)] for part, n in samples.most_common()])


def main() -> None:
    with serving() as url:
        asyncio.run(measure(url))
