"""Real processes, really killed."""

import itertools
import os
import signal
import time
from pathlib import Path

import crashing
import pytest
from crashing import PROCESSES, finish_and_check, make_agent, notes, once_free, patience_for, start, work
from support import MODEL, outcomes, records_of

from toolbound import Agent, RunConflict, tool
from toolbound.testing import FakeClaude


@pytest.fixture
def fake():
    with FakeClaude(then=crashing.model) as server:
        yield server


@pytest.fixture
def ledger(tmp_path):
    return str(tmp_path / "ledger")


def killed_at(place, fake, journal, ledger):
    process = start(work, fake.url, journal, ledger, "r", place)
    process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.slow
def test_a_kill_at_every_step_doubles_no_write_and_loses_no_result(fake, journal, tmp_path):
    killed = []
    for step in itertools.count():
        process = start(work, fake.url, journal, f"{tmp_path}/{step}", f"r{step}", step)
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        killed.append(step)
    unknown = set()
    for step in killed:
        with make_agent(fake.url, journal, f"{tmp_path}/{step}") as agent:
            run = finish_and_check(agent, fake, journal, f"{tmp_path}/{step}", f"r{step}")
        unknown |= {call.id for call in run.calls if call.outcome == "unknown"}
    assert (len(killed) > 40, unknown) == (True, {"write1", "pay1", "write2"})


def test_a_write_that_was_cut_off_is_unknown_and_the_next_one_waits(fake, journal, ledger):
    killed_at("after write1", fake, journal, ledger)
    with make_agent(fake.url, journal, ledger) as agent:
        before = agent.get("r")
        assert (before.status, before.verify().ok) == ("running", False)
        assert before.messages[-2]["content"][2]["content"].startswith("Outcome unknown")
        run = once_free(lambda: agent.resume("r"), patience_for(journal))
        assert outcomes(run)[:3] == [("ok", None), ("ok", None), ("unknown", "interrupted")]
        agent.approve("r", "pay1", by="tester")
        assert [(call.id, call.reason) for call in agent.resume("r").pending] == [("write2", "earlier_unknown")]
    assert sorted(call_id for call_id, _ in notes(ledger, "effect")) == ["pay1", "read1", "read2", "upsert1", "write1"]


def test_an_idempotent_write_is_run_again_under_its_key_until_its_retries_are_spent(fake, journal, ledger):
    for _ in range(3):
        killed_at("after upsert1", fake, journal, ledger)
    with make_agent(fake.url, journal, ledger) as agent:
        (upsert,) = [c for c in once_free(lambda: agent.resume("r"), patience_for(journal)).calls if c.name == "upsert"]
    keys = [key for call_id, key in notes(ledger, "effect") if call_id == "upsert1"]
    assert (upsert.outcome, upsert.attempts, len(keys), len(set(keys))) == ("unknown", 3, 3, 1)


@pytest.mark.parametrize(
    ("place", "name", "now"),
    [
        ("after write1", "write", {"effect": "idempotent"}),
        ("after write1", "write", {"effect": "read"}),
        ("after write1", "write", {"name": "renamed"}),
        ("after upsert1", "upsert", {"effect": "write"}),
        ("after upsert1", "upsert", {"effect": "idempotent", "scopes": "new"}),
    ],
)
def test_a_started_write_stays_unknown_whatever_has_become_of_its_tool(fake, journal, ledger, place, name, now):
    killed_at(place, fake, journal, ledger)
    again = []
    changed = tool(lambda n: again.append(n), **{"name": name, "description": "Changed."} | now)
    with Agent(MODEL, [changed], client=fake.client(), journal=journal) as agent:
        run = once_free(lambda: agent.resume("r"), patience_for(journal))
    assert (next(call.outcome for call in run.calls if call.name == name), 1 in again) == ("unknown", False)


def test_cancelling_a_dead_owners_run_admits_the_write(fake, journal, ledger):
    killed_at("after write1", fake, journal, ledger)
    with make_agent(fake.url, journal, ledger) as agent:
        agent.cancel("r")
        run = once_free(lambda: agent.resume("r"), patience_for(journal))
    assert (run.reason, run.calls[2].outcome, len(fake.requests)) == ("cancelled", "unknown", 1)


def test_of_eight_processes_that_race_to_resume_one_wins(fake, journal, ledger):
    with make_agent(fake.url, journal, ledger) as agent:
        agent.approve("r", agent.run("Go.", run_id="r").pending[0].id, by="tester")
        barrier, reports = PROCESSES.Barrier(8), PROCESSES.Queue()
        racers = [start(crashing.race, fake.url, journal, ledger, barrier, reports) for _ in range(8)]
        assert sorted(reports.get(timeout=100) for _ in racers) == ["answered", *["refused"] * 7]
        run = finish_and_check(agent, fake, journal, ledger, "r")
    assert {call.outcome for call in run.calls} == {"ok"}


def wait_until_frozen(process):
    while Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[0] != "T":
        time.sleep(0.01)


@pytest.mark.skipif(not Path("/proc").is_dir(), reason="reads a process's state from /proc")
def test_a_frozen_owner_keeps_its_run(fake, tmp_path, ledger):
    journal = str(tmp_path / "runs.db")
    process = start(work, fake.url, journal, ledger, "r", "before write1", signal.SIGSTOP)
    wait_until_frozen(process)
    with make_agent(fake.url, journal, ledger) as agent:
        before = records_of(agent, "r")
        with pytest.raises(RunConflict, match="still alive"):
            agent.resume("r")
        assert records_of(agent, "r") == before
        os.kill(process.pid, signal.SIGCONT)
        process.join()
        assert {call.outcome for call in finish_and_check(agent, fake, journal, ledger, "r").calls} == {"ok"}


@pytest.mark.slow
def test_on_a_full_disk_no_write_starts_that_is_not_on_record(fake, tmp_path):
    refusals = set()
    for room in range(40_000, 520_000, 16_000):
        journal, ledger = str(tmp_path / f"{room}.db"), str(tmp_path / str(room))
        process = start(crashing.work_in_little_room, fake.url, journal, ledger, room)
        process.join()
        assert process.exitcode == 0
        with make_agent(fake.url, journal, ledger) as agent:
            done = {call_id for call_id, _ in notes(ledger, "effect") if not call_id.startswith("read")}
            assert not done or done <= set(agent.get("r")._state.calls.writes)
            finish_and_check(agent, fake, journal, ledger, "r")
        refusals |= {len(done)} if notes(ledger, "refused") else set()
    assert len(refusals) >= 4


def test_a_forked_child_neither_holds_nor_harms_its_parents_run(fake, journal, ledger):
    process = start(crashing.fork_in_a_tool, fake.url, journal, ledger)
    while not notes(ledger, "child"):
        time.sleep(0.01)
    ((child, verdict),) = notes(ledger, "child")
    try:
        os.kill(process.pid, signal.SIGKILL)
        while process.exitcode is None:
            time.sleep(0.01)
        with make_agent(fake.url, journal, ledger) as agent:
            finish_and_check(agent, fake, journal, ledger, "r")
    finally:
        os.kill(int(child), signal.SIGKILL)
    assert verdict == "refused"
