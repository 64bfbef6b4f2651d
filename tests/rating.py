"""Processes that share a tool's rate."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

from crashing import in_processes
from support import MODEL, make_client

from toolbound import Agent, Caller, tool
from toolbound.testing import FakeClaude, call

CALLERS = [Caller("ann", tenant="a"), Caller("ann", tenant="b")]


@tool(effect="read", rate="25/hour")
def search(words: str) -> str:
    """Search."""
    return "found"


def searcher(request):
    return "Done." if request.results else [call("search", words=str(number)) for number in range(5)]


def _search_at_once(url, journal, together, results):
    with Agent(MODEL, [search], client=make_client(url, False), journal=journal) as agent:
        list(agent.runs())
        together.wait(120)
        with ThreadPoolExecutor(8) as pool:
            runs = list(pool.map(lambda caller: agent.run("Go.", caller=caller), CALLERS * 4))
    results.put([(run.caller.tenant, each.reason or each.outcome) for run in runs for each in run.calls])


def race(journal):
    """Three processes each make 20 calls for each of two tenants. Returns the tenant and the fate of every call."""
    with FakeClaude(then=searcher) as fake:
        return in_processes(3, _search_at_once, fake.url, journal)


def upsert_tool(during):
    @tool(effect="idempotent", rate="1/day")
    def upsert() -> str:
        """Store it."""
        during()
        return "stored"

    return upsert


def die_in_upsert(url, journal):
    upsert = upsert_tool(lambda: os.kill(os.getpid(), signal.SIGKILL))
    Agent(MODEL, [upsert], client=make_client(url, False), journal=journal).run("Go.", run_id="r")
