"""What the benchmarks share."""

import gc
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence


def interleaved(jobs: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """The median seconds of each job. They take turns, so that a busy moment hurts them alike."""
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(repeats):
        for name, job in jobs.items():
            gc.collect()
            began = time.perf_counter()
            kept = job()
            samples[name].append(time.perf_counter() - began)
            del kept
    return {name: statistics.median(values) for name, values in samples.items()}


def command(*words: object) -> Callable[[], object]:
    return lambda: subprocess.run(list(map(str, words)), check=True, capture_output=True)


def table(head: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in [head, ["---"] * len(head), *rows]:
        print("|", " | ".join(f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in row), "|")
    print(flush=True)
