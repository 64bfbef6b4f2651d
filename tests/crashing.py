"""A run with reads, writes and an approval, in real processes that get killed.

Run this file to kill them at random moments: `python tests/crashing.py [KILLS [JOURNAL]]`.
"""

import logging
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import time
import uuid
from collections import Counter
from pathlib import Path

from support import MODEL, assert_continuable, make_client, use

from toolbound import Agent, Context, JournalError, RunConflict, tool
from toolbound._core.entries import CallFinished
from toolbound._journal.recorder import JournalRecorder
from toolbound.testing import FakeClaude

PROCESSES = multiprocessing.get_context("forkserver")
# Importing these takes each new process seconds.
PROCESSES.set_forkserver_preload(
    [
        "anyio._backends._asyncio",
        "genai_prices.data",
        "httpcore2",
        "jsonschema_rs",
        "pydantic.main",
        "pytest",
        "toolbound._journal.sqlite",
        "toolbound._model.sdk",
        "toolbound._runtime.tracing",
        "toolbound.testing",
    ]
)

REPLIES = [
    [use("read1", "read", n=1), use("read2", "read", n=2), use("write1", "write", n=1)],
    [use("upsert1", "upsert", n=1), use("pay1", "pay", n=1)],
    [use("write2", "write", n=2), use("read3", "read", n=3)],
    "Done.",
]


def model(request):
    return REPLIES[sum(message["role"] == "assistant" for message in request["messages"])]


def note(ledger, *words):
    with Path(ledger).open("a") as file:
        file.write(" ".join(words) + "\n")


def notes(ledger, kind):
    lines = Path(ledger).read_text().splitlines() if Path(ledger).exists() else []
    return [tuple(line.split()[1:]) for line in lines if line.startswith(kind)]


def make_agent(url, journal, ledger, step=lambda place: None):
    """`step` is called at each place where a crash would differ from one at the place before."""

    def act(ctx: Context, n: int) -> str:
        """Leave a trace in the world."""
        step(f"before {ctx.call_id}")
        note(ledger, "effect", ctx.call_id, ctx.idempotency_key)
        step(f"after {ctx.call_id}")
        return f"{ctx.call_id} by {os.getpid()}"

    tools = [
        tool(act, name="read", effect="read"),
        tool(act, name="write", effect="write"),
        tool(act, name="upsert", effect="idempotent"),
        tool(act, name="pay", approval=True),
    ]
    return Agent(MODEL, tools, client=make_client(url, asynchronous=False), journal=journal)


def finish(agent, run_id):
    """What an application does, as often as it is started: ask, approve, and go on."""
    run = agent.run("Go.", run_id=run_id)
    while run.status == "waiting":
        for call in run.pending:
            agent.approve(run_id, call.id, by="tester")
        run = agent.resume(run_id)
    return run


def work(url, journal, ledger, run_id, stop_at=None, how=signal.SIGKILL, ready=None):
    """The process. It signals itself at the step with this number or name."""
    steps = iter(range(10**6))
    append = JournalRecorder.append

    def step(place):
        if stop_at in (next(steps), place):
            os.kill(os.getpid(), how)

    async def watched_append(self, entry, *args, **options):
        step("before a record")
        stored = await append(self, entry, *args, **options)
        if isinstance(entry, CallFinished):
            note(ledger, "stored", entry.call_id, entry.result.replace(" ", "_"))
        step("after a record")
        return stored

    JournalRecorder.append = watched_append
    agent = make_agent(url, journal, ledger, step)
    if ready:
        ready.wait()
    once_free(lambda: finish(agent, run_id), patience_for(journal))


def race(url, journal, ledger, barrier, reports):
    def step(place):
        # The winner stays in its write until all the others have tried.
        while place == "before pay1" and len(notes(ledger, "refused")) < 7:
            time.sleep(0.01)

    agent = make_agent(url, journal, ledger, step)
    barrier.wait()
    try:
        reports.put(agent.resume("r").status)
    except RunConflict:
        note(ledger, "refused")
        reports.put("refused")


def work_in_little_room(url, journal, ledger, room):
    """Past this size no file can grow, as on a disk that is full."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    logging.disable()
    try:
        work(url, journal, ledger, "r")
    except JournalError:
        note(ledger, "refused")


def fork_in_a_tool(url, journal, ledger):
    """Leaves a child that tries to take the run, and then outlives its parent."""

    def step(place):
        if place == "before write1" and os.fork() == 0:
            try:
                agent.resume("r")
            except RunConflict:
                note(ledger, "child", str(os.getpid()), "refused")
        if place == "before write1":
            time.sleep(150)
            os._exit(1)

    agent = make_agent(url, journal, ledger, step)
    finish(agent, "r")


def take_turns(url, journal, name, turns):
    with Agent(MODEL, client=make_client(url, asynchronous=False), journal=journal) as agent:
        for turn in range(turns):
            agent.run(f"{name}{turn}", conversation="c")


def die_in_a_write(url, journal):
    order = tool(lambda qty: os._exit(9), name="order", description="Order.")
    Agent(MODEL, [order], client=make_client(url, asynchronous=False), journal=journal).run(
        "Order.", conversation="c", run_id="dead"
    )


def read_and_die(url, journal):
    parse = tool(lambda: os._exit(9), name="parse", description="Parse.", effect="read")
    agent = Agent(MODEL, [parse], client=make_client(url, asynchronous=False), journal=journal)
    once_free(lambda: agent.run("Go.", run_id="r"), patience_for(journal))


def start(target, *args, **options):
    process = PROCESSES.Process(target=target, args=args, kwargs=options, daemon=True)
    process.start()
    return process


def once_free(action, patience):
    """On one machine a dead owner's run is free at once. Across machines its lease has to run out."""
    give_up = time.monotonic() + patience
    while True:
        try:
            return action()
        except RunConflict:
            if time.monotonic() > give_up:
                raise
            time.sleep(0.05)


def patience_for(journal):
    return 60 if "://" in journal else 0


def finish_and_check(agent, fake, journal, ledger, run_id):
    """No write twice, no finished result lost, and every history valid."""
    run = once_free(lambda: finish(agent, run_id), patience_for(journal))
    assert (run.status, fake.rejections) == ("answered", [])
    assert_continuable(run)
    assert agent.get(run_id).messages == run.messages
    calls = {call.id: call for call in run.calls}
    effects = Counter(call_id for call_id, _ in notes(ledger, "effect"))
    assert len(set(notes(ledger, "effect"))) == len(effects), "a call was repeated under another key"
    for call in run.calls:
        if call.name in ("write", "pay"):
            assert effects[call.id] in {"ok": [1], "unknown": [0, 1], "not_run": [0]}[call.outcome], call
        else:
            assert (call.outcome, effects[call.id] > 0) == ("ok", True), call
    for call_id, result in notes(ledger, "stored"):
        assert calls[call_id].result.replace(" ", "_") == result
    return run


def kill_at_random(kills, journal, folder):
    chance, outcomes, killed, window = random.Random(1), Counter(), 0, None
    with FakeClaude(then=model) as fake:
        while killed < kills:
            run_id = uuid.uuid4().hex
            ledger, ready = f"{folder}/{run_id}", PROCESSES.Barrier(2)
            process = start(work, fake.url, journal, ledger, run_id, ready=ready)
            ready.wait()
            began = time.monotonic()
            # The first one runs to its end, to show how long that takes.
            process.join(window and chance.uniform(0, window))
            window = window or time.monotonic() - began
            process.kill()
            process.join()
            killed += process.exitcode == -signal.SIGKILL
            with make_agent(fake.url, journal, ledger) as agent:
                run = finish_and_check(agent, fake, journal, ledger, run_id)
            outcomes.update(call.outcome for call in run.calls if call.name != "read")
            fake.requests.clear()
    print(f"{killed} kills: no write twice, no result lost, every history valid. Writes: {dict(outcomes)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        given = sys.argv[1:]
        kill_at_random(int(given[0]) if given else 500, given[1] if given[1:] else f"{scratch}/runs.db", scratch)


def in_processes(count, target, *args):
    """Each process also gets a barrier, and a queue on which it puts one list. Returns the items of all the lists."""
    together, results = PROCESSES.Barrier(count), PROCESSES.Queue()
    racers = [PROCESSES.Process(target=target, args=(*args, together, results), daemon=True) for _ in range(count)]
    for racer in racers:
        racer.start()
    items = [item for _ in racers for item in results.get(timeout=150)]
    for racer in racers:
        racer.join()
    return items
