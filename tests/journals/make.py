"""Writes a sample journal, and what it reads back, with whichever toolbound is on the path.

Usage: python tests/journals/make.py NAME [--postgres]. The README beside this file has the commands.
"""

import gzip
import json
import logging
import os
import re
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from itertools import count
from pathlib import Path

import anthropic

sys.path.insert(0, str(Path(__file__).parent.parent))
from samples import ANN, FOLDER, HISTORY, command, make_tools, read_back

from toolbound import Agent, Caller, Limits
from toolbound.testing import FakeClaude, HttpError, Reply

HAS_CONVERSATIONS = hasattr(Agent, "conversation")
THOUGHT = {"type": "thinking", "thinking": "Let me see.", "signature": "c2lnbmVk"}
STALE = HttpError(400, "messages.1.content.0: Invalid `signature` in `thinking` block.")
SEARCHING = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "q"}}
_numbers = count(1)


def use(name, **input):
    return {"type": "tool_use", "id": f"call_{next(_numbers)}", "name": name, "input": input}


def pay():
    return use("pay", amount=500, card="4111111111111111")


def make_agent(url, journal, during=lambda: None, **options):
    client = anthropic.Anthropic(base_url=url, api_key="dummy-key")
    return Agent("claude-sonnet-4-6", make_tools([], during), client=client, journal=journal, **options)


class Writer:
    def __init__(self, fake, journal):
        self.fake, self.journal, self.agent = fake, journal, make_agent(fake.url, journal, system="Be brief.")

    def run(self, run_id, *replies, prompt=None, **options):
        self.fake.add(*replies)
        return self.agent.run(prompt or f"This is {run_id}.", run_id=run_id, **options)

    def approve(self, run_id):
        self.agent.approve(run_id, self.agent.get(run_id).pending[0].id, by="ops")

    def resume(self, run_id, *replies):
        self.fake.add(*replies)
        self.agent.resume(run_id)

    def crash(self, run_id, reply, after=""):
        self.fake.add(reply)
        done = subprocess.run([sys.executable, __file__, "--crash", self.fake.url, self.journal, run_id, after])
        assert done.returncode == -signal.SIGKILL

    def prune(self, *run_ids):
        """Only their age is made up."""
        for run_id in run_ids:
            if "://" in self.journal:
                import psycopg

                with psycopg.connect(self.journal) as connection:
                    connection.execute("UPDATE toolbound_runs SET updated = 1 WHERE id = %s", [run_id])
            else:
                with closing(sqlite3.connect(self.journal, isolation_level=None)) as connection:
                    connection.execute("UPDATE runs SET updated = 1 WHERE id = ?", [run_id])
        command(self.journal, "prune", "--older-than", "30d")

    def set_aside(self, run_id):
        if HAS_CONVERSATIONS:
            from toolbound._runtime import blocking, open_store

            with closing(open_store(self.journal)) as store:
                blocking(store.set_aside(run_id))
        else:
            from toolbound._runtime.stored import set_aside

            set_aside(self.agent._engine.journal, run_id)


def histories(w):
    w.run("chain-1", use("lookup", sku="A"), "库存 7。", caller=ANN)
    w.run("chain-2", use("order", sku="A"), "Ordered 12.", after="chain-1")
    w.run("chain-3", "", "Yes.", after="chain-2", system="Be kind.")
    w.run("chain-branch", "No.", after="chain-1", caller=Caller("ann"))

    w.run("thinking-1", [THOUGHT, "One."])
    w.run("thinking-2", [THOUGHT, use("lookup", sku="A")], STALE, [THOUGHT, "Two."], after="thinking-1")
    w.run("thinking-3", "Three.", after="thinking-2")

    w.run("history-1", "Hello again.", history=HISTORY)
    w.run("history-2", "Still here.", after="history-1")
    w.run("repaired-1", "Mended.", history=[HISTORY[0], {"role": "assistant", "content": [use("lookup", sku="A")]}])
    w.run("repaired-2", Reply("Looking.", SEARCHING, stop_reason="pause_turn"), HttpError(401), after="repaired-1")
    w.run("repaired-3", "Found.", after="repaired-2")

    w.run("limited-1", use("order", sku="A"), limits=Limits(rounds=1, wrap_up=False))
    w.run("limited-2", Reply("No.", stop_reason="refusal"), after="limited-1")
    w.run("forced", use("lookup", sku="A"), "7.", tool_choice="lookup")


def pruned(w):
    w.run("pruned-1", use("order", sku="lost"), "Unsure.")
    w.run("pruned-2", "Two.", after="pruned-1")
    w.run("pruned-3", "Three.", after="pruned-2")
    w.run("pruned-branch", "Other.", after="pruned-1")
    w.run("gap-1", "One.")
    w.run("gap-2", "Two.", after="gap-1")
    w.run("gap-3", "Three.", after="gap-2")
    w.run("gap-4", "Four.", after="gap-3")
    w.run("reused", "First.", prompt="The first to have the id.")
    w.run("after-first", "Yes.", after="reused")
    w.prune("pruned-1", "gap-2", "reused")
    second = w.run("reused", "Second.", prompt="The second to have the id.")
    w.run("after-second", "Yes.", after="reused")
    w.prune("reused")
    w.run("reused", "Third.", prompt="The third to have the id.")
    w.run("after-third", "Yes.", after="reused")
    w.run("after-second-again", "Yes.", after=second)


def doubts(w):
    w.run("unknown-1", use("order", sku="lost"), "Unsure.")
    w.run("unknown-2", "Still unsure.", after="unknown-1")
    w.run("lifted-1", use("order", sku="lost"), "Unsure.")
    w.run("lifted-2", use("order", sku="B"), after="lifted-1")
    w.approve("lifted-2")
    w.resume("lifted-2", "Ordered.")
    w.run("untrusted-1", use("fetch"), "Read.")
    w.run("untrusted-2", "Yes.", after="untrusted-1")
    w.run("sensitive-1", pay(), caller=ANN)
    w.approve("sensitive-1")
    w.resume("sensitive-1", "Paid.")
    w.run("sensitive-2", "It was 4111111111111111.", after="sensitive-1")
    w.run("denied", pay())
    w.agent.deny("denied", w.agent.get("denied").pending[0].id, by="ops", reason="too much")
    w.resume("denied", "Not paid.")
    w.run("cancelled", pay())
    w.agent.cancel("cancelled")


def unfinished(w):
    w.run("before", "Hello.", caller=ANN)
    w.run("waiting", [use("lookup", sku="A"), pay()], after="before")
    w.run("decided", pay())
    w.approve("decided")
    w.run("failed", use("order", sku="A"), HttpError(401))
    w.run("set-aside", pay())
    w.approve("set-aside")
    w.set_aside("set-aside")
    w.run("before-crash", "Hello.")
    w.crash("crashed", use("order", sku="A"), after="before-crash")
    w.crash("crashed-idempotent", use("upsert", sku="A"))


def conversations(w):
    w.run("named-1", "One.", conversation="chat", caller=ANN)
    w.run("named-2", "Two.", conversation="chat", caller=ANN)
    w.run("tenant-1", "One.", conversation="shop-chat", caller=Caller("ann", tenant="shop-a"))
    w.run("tenant-2", "Two.", after="tenant-1")


def write(journal, parts):
    with FakeClaude() as fake:
        writer = Writer(fake, journal)
        with writer.agent:
            for part in parts:
                part(writer)
        assert not fake.rejections


def keep(name, data):
    (FOLDER / f"{name}.gz").write_bytes(gzip.compress(data.encode(), mtime=0))


def keep_reading(name, journal):
    with make_agent("http://127.0.0.1:9", journal) as agent:
        keep(f"{name}.json", json.dumps(read_back(agent, journal), ensure_ascii=False, indent=1))


def in_sqlite(name, parts):
    with tempfile.TemporaryDirectory() as folder:
        journal = f"{folder}/runs.db"
        if HAS_CONVERSATIONS:
            write(f"{folder}/original.db", [lambda w: w.run("backed-up", pay())])
            command(f"{folder}/original.db", "backup", journal)
        write(journal, parts)
        keep_reading(name, journal)
        with closing(sqlite3.connect(journal)) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        (FOLDER / f"{name}.db").write_bytes(Path(journal).read_bytes())


def dump_of(journal):
    program, schema = Path(os.environ["POSTGRES_BIN"], "pg_dump"), journal.rpartition("%3D")[2]
    dump = subprocess.check_output([program, "--inserts", "--no-owner", journal], encoding="utf-8")
    # So that a plain connection can load it into any schema.
    dump = re.sub(r"(?m)^(--|\\|SET |SELECT pg_catalog.set_config|CREATE SCHEMA).*\n|^\n", "", dump)
    return dump.replace(f"{schema}.", "")


def in_postgres(name, parts):
    from servers import Postgres

    with Postgres() as server:
        write(journal := server.new_journal(), parts)
        keep_reading(f"{name}-postgres", journal)
        keep(f"{name}-postgres.sql", dump_of(journal))


if __name__ == "__main__":
    logging.disable()
    for variable in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
        del os.environ[variable]
    if sys.argv[1] == "--crash":
        url, journal, run_id, after = sys.argv[2:]
        dying = make_agent(url, journal, lambda: os.kill(os.getpid(), signal.SIGKILL))
        dying.run(f"This is {run_id}.", run_id=run_id, after=after or None)
    else:
        everything = [histories, doubts, unfinished, conversations if HAS_CONVERSATIONS else pruned]
        (in_postgres if "--postgres" in sys.argv else in_sqlite)(sys.argv[1], everything)
