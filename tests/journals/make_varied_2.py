"""Writes `format-2-varied`, and what it reads back. The toolbound on the path must be that of commit 82778d2.

Usage: python tests/journals/make_varied_2.py [--postgres]. The README beside this file has the commands.
"""

import json
import logging
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

import anthropic

sys.path.insert(0, str(Path(__file__).parent.parent))
from journals.make import dump_of, keep, use
from journals.varied_2 import (
    CALLERS,
    CONTEXT,
    MODEL,
    PADDING,
    SERVED,
    is_summary_request,
    make_tools,
    read_back,
    submit,
)
from samples import FOLDER
from serving import Api, in_thread

from toolbound import Agent, Caller, Limits
from toolbound.service import create_app
from toolbound.testing import FakeClaude, HttpError

NAME = "format-2-varied"
# A lease in PostgreSQL, and the wait of the call that is overdue.
SECONDS = 3


def make_agent(url, journal, during=lambda: None):
    client = anthropic.Anthropic(base_url=url, api_key="dummy-key")
    return Agent(MODEL, make_tools([], during), client=client, journal=journal, system="Be brief.")


def die(*ignored):
    os.kill(os.getpid(), signal.SIGKILL)


class Writer:
    """The run `name` begins the conversation `name`, and `name.2` continues it."""

    def __init__(self, fake, journal):
        self.fake, self.journal, self.agent = fake, journal, make_agent(fake.url, journal)

    def run(self, run_id, *replies, padding="", **options):
        self.fake.add(*replies)
        place = {} if "after" in options else {"conversation": run_id.partition(".")[0]}
        return self.agent.run(f"This is {run_id}.{padding}", run_id=run_id, **place, **options)

    def waiting(self, run_id):
        return run_id, self.agent.get(run_id).pending[0].id

    def approve(self, run_id, **options):
        self.agent.approve(*self.waiting(run_id), by="ops", **options)

    def resume(self, run_id, *replies):
        self.fake.add(*replies)
        self.agent.resume(run_id)

    def crash(self, how, *replies):
        self.fake.add(*replies)
        done = subprocess.run([sys.executable, __file__, "--crash", self.fake.url, self.journal, how])
        assert done.returncode == -signal.SIGKILL


def serve_and_die(url, journal):
    """The first request's write never ends. The service dies when it has stored the last, before it wakes a worker."""
    from toolbound._runtime import LocalDispatcher

    writing, (first, *queued, last) = threading.Event(), SERVED
    agent = make_agent(url, journal, lambda: (writing.set(), time.sleep(60)))
    with in_thread(create_app(agent, authenticate=CALLERS.get)) as address, Api(address, "ann") as api:
        assert submit(api, first).status_code == 202 and writing.wait(30)
        for prompt in queued:
            assert submit(api, prompt).status_code == 202
        LocalDispatcher.wake = die
        submit(api, last)


def crashes(w):
    # The service comes first, because it would take up the other unfinished runs.
    w.crash("service", use("order", sku="served"))
    w.crash("killed-writing", use("order", sku="A"))
    w.crash("killed-reading", use("order", sku="kept"), use("lookup", sku="A"))
    w.run("failed", use("order", sku="A"), HttpError(401))


def people(w):
    w.run("waiting", [use("lookup", sku="A"), use("refund", amount=1)], limits=Limits(wait=90 * 365 * 86_400))
    w.run("approved", use("order", sku="A"), use("refund", amount=2))
    w.approve("approved")
    w.run("edited", use("refund", amount=300))
    w.approve("edited", input={"amount": 3})
    w.run("denied", use("refund", amount=4))
    w.agent.deny(*w.waiting("denied"), by="ops", reason="too much")
    w.run("handed-out", use("ship", sku="A"))
    w.run("responded", use("ship", sku="A"))
    w.agent.respond(*w.waiting("responded"), "shipped", by="depot")


def passed(w):
    w.run("passed", [use("order", sku="A"), use("refund", amount=5)])
    w.run("passed.2", "退款还在等。")
    w.run("passed-approved", use("refund", amount=6))
    w.run("passed-approved.2", "It still waits.")
    w.approve("passed-approved")
    w.run("passed-out", use("ship", sku="A"))
    w.run("passed-out.2", "It is on its way.")
    w.run("passed-responded", use("ship", sku="A"))
    w.run("passed-responded.2", "It is on its way.")
    w.agent.respond(*w.waiting("passed-responded"), "shipped", by="depot")
    w.run("moved", use("refund", amount=7))
    w.run("moved.2", "It still waits.")
    w.approve("moved")
    w.resume("moved", use("refund", amount=8))


def doubts(w):
    w.run("unknown", use("order", sku="lost"), "Unsure.")
    w.run("unknown.2", "Still unsure.")
    unknown = w.run("settled", use("order", sku="lost"), "Unsure.").calls[0]
    w.agent.settle("settled", unknown.id, happened=True, by="ops", result="order 4402 placed")
    w.run("untrusted", use("fetch"), "Read.")
    w.run("untrusted.2", "Yes.")
    w.run("told", use("order", sku="A"), "Ordered.")
    w.run("branched", "Hello.")
    w.run("branched.2", use("order", sku="A"), "Ordered.")
    w.run("branched.3", "Another branch.", after="branched")


def sub_agents(w):
    w.run("delegated", use("clerk", prompt="Order and refund."), use("order", sku="A"), use("refund", amount=9))
    w.run("passed-inside", use("clerk", prompt="Order and refund."), use("order", sku="A"), use("refund", amount=10))
    w.run("passed-inside.2", "The clerk still waits.")


def compacted(w):
    def summary(request):
        assert is_summary_request(request)
        return "They ordered."

    w.run("compacted", use("order", sku="early", quantity=2), use("order", sku="lost"), "One is unsure.")
    w.run("compacted.2", "Noted that.", padding=PADDING)
    w.run("compacted.3", summary, "Noted that too.", padding=PADDING, limits=Limits(context=CONTEXT))
    w.run("compacted.4", use("refund", amount=11))
    w.approve("compacted.4")
    w.resume("compacted.4", "Refunded.")


def imported(w):
    with tempfile.TemporaryDirectory() as folder, make_agent(w.fake.url, f"{folder}/other.db") as elsewhere:
        w.fake.add(use("order", sku="early"), use("order", sku="lost"), "One is unsure.")
        history = elsewhere.run("Order two things.").messages
    w.run("imported", "Hello again.", history=history)
    w.run("imported.2", "Still here.")


def tenants(w):
    w.run("tenant", use("order", sku="A"), "Ordered.", caller=CALLERS["ann-of-a"])
    w.run("tenant.2", use("refund", amount=12), caller=CALLERS["ann-of-a"])
    w.run("namesake", "Hello.", caller=Caller("ann", tenant="shop-b"))


def overdue(w):
    # This comes last, because reading the run would expire its call.
    w.run("overdue", use("refund", amount=13), limits=Limits(wait=SECONDS))


def write(journal):
    with FakeClaude() as fake:
        writer = Writer(fake, journal)
        with writer.agent:
            for part in (crashes, people, passed, doubts, sub_agents, compacted, imported, tenants, overdue):
                part(writer)
        assert not fake.rejections
    time.sleep(SECONDS)


def keep_reading(name, journal):
    """Reading changes the journal, so keep the journal first."""
    with make_agent("http://127.0.0.1:9", journal) as agent:
        keep(f"{name}.json", json.dumps(read_back(agent), ensure_ascii=False, indent=1))


def in_sqlite():
    with tempfile.TemporaryDirectory() as folder:
        write(journal := f"{folder}/runs.db")
        with closing(sqlite3.connect(journal)) as connection:
            assert connection.execute("PRAGMA user_version").fetchone() == (2,)
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        (FOLDER / f"{NAME}.db").write_bytes(Path(journal).read_bytes())
        keep_reading(NAME, journal)


def in_postgres():
    import psycopg
    from servers import Postgres

    with Postgres() as server:
        write(journal := server.new_journal())
        with psycopg.connect(journal) as connection:
            assert connection.execute("SELECT version FROM toolbound_format").fetchone() == (2,)
        keep(f"{NAME}-postgres.sql", dump_of(journal))
        keep_reading(f"{NAME}-postgres", journal)


if __name__ == "__main__":
    logging.disable()
    for variable in [name for name in os.environ if name.startswith("ANTHROPIC_") or name.upper().endswith("_PROXY")]:
        del os.environ[variable]
    os.environ["TOOLBOUND_LEASE_SECONDS"] = str(SECONDS)
    match sys.argv[1:]:
        case ["--crash", url, journal, "service"]:
            serve_and_die(url, journal)
        case ["--crash", url, journal, run_id]:
            # The run that is killed in a read has made a write before.
            steps = iter([die] if run_id == "killed-writing" else [lambda: None, die])
            make_agent(url, journal, lambda: next(steps)()).run(
                f"This is {run_id}.", run_id=run_id, conversation=run_id
            )
        case ["--postgres"]:
            in_postgres()
        case []:
            in_sqlite()
        case _:
            sys.exit(__doc__)
