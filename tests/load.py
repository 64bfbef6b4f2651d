"""Drives runs through the real service while its processes are killed: `python tests/load.py [RUNS]`."""

import os
import resource
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx2
from servers import Postgres, Temporal, free_port
from serving import Api, Deployment, payer, until

from toolbound._runtime import Selection, blocking, open_store
from toolbound.testing import FakeClaude

CLIENTS, KILLS = 32, 4
LIMITS = ["--rate", "1000000/minute", "--max-runs", 200]


def one_run(api, number):
    """As a backend would: post under a key and follow the events, both again if the service is away."""
    began = time.monotonic()
    while time.monotonic() - began < 180:
        with suppress(httpx2.HTTPError, IndexError, AssertionError):
            posted = api.post("/v1/runs", json={"prompt": "5"}, headers={"Idempotency-Key": f"k{number}"})
            if (run := api.rest(posted.raise_for_status().json()["id"])).get("status") == "answered":
                return run, time.monotonic() - began
        time.sleep(0.1)
    return None, time.monotonic() - began


def cpu_seconds(processes):
    """Of those that live, from /proc. The others have been waited for, and count as this process's children."""
    ticks = 0
    for process in (process for process in processes if process.poll() is None):
        ticks += sum(map(int, Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]))
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return ticks / os.sysconf("SC_CLK_TCK") + children.ru_utime + children.ru_stime


def cpu_of_server(pid):
    """With that of its child processes, live or ended. It is 0 for None."""
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = path.read_text().rpartition(")")[2].split()
            ticks += sum(map(int, fields[11:15])) if str(pid) in (path.parent.name, fields[1]) else 0
    return ticks / os.sysconf("SC_CLK_TCK")


def drive(name, runs, kills, journal, temporal=None, postgres=None):
    with (
        tempfile.TemporaryDirectory() as folder,
        FakeClaude(then=payer) as fake,
        Deployment(folder, fake.url, journal) as site,
    ):
        journal = journal if postgres else f"{folder}/{journal}"
        shared = ["--temporal", temporal.address, "--queue", site.folder.name] if temporal else []
        serve = ["serve", "--port", free_port(), "--tokens", "tokens.json", *LIMITS, *shared]
        victim = ["worker", *shared] if temporal else serve
        victims = [site.launch(*victim) for _ in range(2 if temporal else 1)]
        urls = [site.ready(process) for process in [*victims, *([site.launch(*serve)] if temporal else [])]]
        api, done = Api(urls[-1], "bob"), threading.Event()

        def kill():
            for n in range(1, kills + 1):
                until(lambda n=n: done.is_set() or len(site.writes()) >= runs * n / (kills + 1), 900)
                victims[0].kill()
                victims[0].wait()
                victims[:] = [*victims[1:], site.launch(*victim)]
                site.ready(victims[-1])

        servers = [postgres and postgres.pid, temporal and temporal._process.pid]
        servers_cpu = list(map(cpu_of_server, servers))
        began, cpu = time.monotonic(), cpu_seconds(site.processes)
        with ThreadPoolExecutor(1) as pool:
            killing = pool.submit(kill)
            with ThreadPoolExecutor(CLIENTS) as clients:
                results = list(clients.map(lambda number: one_run(api, number), range(runs)))
            seconds, cpu = time.monotonic() - began, cpu_seconds(site.processes) - cpu
            servers_cpu = [cpu_of_server(pid) - before for pid, before in zip(servers, servers_cpu, strict=True)]
            done.set()
            killing.result()

        writes = Counter(run_id for run_id, _ in site.writes())
        answered = [run for run, _ in results if run]
        reader = open_store(journal)
        stored = blocking(reader.summaries(2 * runs, Selection()))
        reader.close()
        lost = runs - len(answered) + sum(run.phase.name != "answered" for run in stored)
        doubled = sum(count > 1 for count in writes.values()) + max(len(stored) - runs, 0)
        unknown = sum(run["calls"][0]["outcome"] == "unknown" for run in answered)
        assert all(writes[run["id"]] for run in answered if run["calls"][0]["outcome"] == "ok")
        p99 = statistics.quantiles([took for _, took in results], n=100)[98]
        each = [f"{used / runs * 1000:.0f}" for used in (cpu, *servers_cpu)]
        cells = [name, kills, f"{runs / seconds:.0f}", f"{p99:.1f}", *each, lost, doubled, unknown]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        return lost + doubled


def main(runs):
    cpu = "toolbound, CPU ms a run | PostgreSQL | Temporal"
    print(f"| Set-up | Kills | Runs a second | p99, s | {cpu} | Lost runs | Doubled writes | Unknown writes |")
    print("|---" * 10 + "|")
    faults = sum(drive("SQLite", runs, kills, "runs.db") for kills in (0, KILLS))
    with ExitStack() as stack:
        postgres, temporal = stack.enter_context(Postgres()), stack.enter_context(Temporal())
        faults += drive("PostgreSQL", runs, 0, postgres.new_journal(), None, postgres)
        for kills in (0, KILLS):
            faults += drive("Cluster", runs, kills, postgres.new_journal(), temporal, postgres)
    sys.exit(bool(faults))


if __name__ == "__main__":
    for variable in [variable for variable in os.environ if variable.startswith("ANTHROPIC_")]:
        del os.environ[variable]
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
