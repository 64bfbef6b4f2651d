"""1,000 runs at once in one process, against a server that takes 200 ms a reply."""

import asyncio
import gc
import resource
import statistics
import time

from benchmarks import contenders as c
from benchmarks.measure import in_new_process, resident_kb, table
from benchmarks.server import serving
from benchmarks.work import Plan

RUNS = 1000
PLAN = Plan(2, delay_ms=200)
# Each ratio is to the SDK's runner on the same backend. The default backend's pool slows down as requests queue,
# so the two frameworks, which take longest, run only on aiohttp.
GROUPS = {
    c.SDK: [c.OURS, c.SDK],
    c.SDK_AIOHTTP: [c.OURS_AIOHTTP, c.SDK_AIOHTTP, c.LANGCHAIN_AIOHTTP, c.PYDANTIC_AIOHTTP, c.FLOOR],
}


async def burst(name: str, url: str) -> list[float]:
    """Runs a second, the 99th percentile in seconds, and CPU ms and peak KB for a run."""
    async with c.entered([name], url) as contenders:
        one = contenders[name]

        async def finish() -> float:
            assert await one.agent.run(str(PLAN)) == PLAN.answer
            # From the common start, since waiting for the event loop is part of what a user waits for.
            return time.perf_counter() - began

        gc.collect()
        reads, memory, cpu, began = one.records.reads, resident_kb(), time.process_time(), time.perf_counter()
        waits = await asyncio.gather(*(finish() for _ in range(RUNS)))
        cpu, memory = time.process_time() - cpu, resident_kb(peak=True) - memory
        assert one.records.reads - reads == RUNS * PLAN.reads
    return [RUNS / max(waits), statistics.quantiles(waits, n=100)[-1], cpu / RUNS * 1e3, memory / RUNS]


def alone(name: str, url: str) -> list[float]:
    return asyncio.run(burst(name, url))


def main() -> None:
    # A socket for each run is more than the usual limit of 1,024 files allows.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4 * RUNS)), hard))
    rows = []
    with serving() as url:
        for baseline, names in GROUPS.items():
            found = {name: in_new_process(alone, name, url) for name in names}
            their_rate, _, their_cpu, their_kb = found[baseline]
            for name, (rate, p99, cpu, kb) in found.items():
                rows.append([name, rate, rate / their_rate, p99, cpu, cpu / their_cpu, kb, kb / their_kb])
    table(["Loop", "Runs a second", "Ratio", "p99, s", "CPU, ms a run", "Ratio", "KB a run", "Ratio"], rows)
