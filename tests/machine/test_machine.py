"""A state machine drives several agents on one journal through faults, and a ledger of its own judges every step.

| Part       | Files                                                                                               |
|------------|-----------------------------------------------------------------------------------------------------|
| The oracle | `ledger.py` and `claims.py`, with `facts.py`, `doubts.py`, `elsewhere.py`, `pairing.py`, `reader.py` |
| The world  | `world.py`, with `process.py` (death) and `stage.py` (the model and tools)                          |
| The rules  | `rules.py`, with `clients.py`, `strategies.py` and the stories                                      |
| Stories    | `stories.py`, `people.py`, `upkeep.py`, and `helpers.py` for sub-agents                             |
"""

import re
from collections import Counter
from pathlib import Path

import pytest
from machine import pairing
from machine.rules import explore
from support import assistant, result, use, user

ORACLE = ("ledger", "claims", "facts", "doubts", "elsewhere", "pairing", "reader")
DOUBTS = ("earlier_unknown", "repeated_write", "untrusted_content", "approval_required")
EVENTS = {
    *(f"die: {when}_{what}" for when in ("before", "after") for what in ("commit", "effect")),
    "die: request",
    "fail: before_commit",
    "fail: after_commit",
    "fill: before_commit",
    *(f"{verdict}: {doubt}" for verdict in ("held", "approved") for doubt in DOUBTS),
    *(
        f"held after {what}, by {way}="
        for what in ("a death in a write", "an outage")
        for way in ("after", "conversation")
    ),
    "held in two branches, in turn",
    "held in two branches, one paused at before_start",
    "held in two branches, one paused at before_effect",
    "held after a trim",
    "held after a trim and JSON",
    "held again after an approval",
    "allowed: repeat after an answer",
    "allowed: repeat of a failure",
    "allowed: unknown was approved past",
    "allowed: again under its key",
    *(f"call: {outcome}" for outcome in ("ok", "failed", "unknown", "denied", "not_run")),
    *(f"run: {ending}" for ending in ("answered", "waiting", "cancelled", "overloaded_error", "worker_error")),
    "given up after three deaths",
    "stopped after three deaths",
    "branches",
    "conflict: start",
    "queued",
    "tasks cancelled",
    "conversations answered at the end",
    # People
    "joined",
    "joined during the answer",
    "join starts a run, as the other has ended",
    "join takes up a run that has lost its process",
    "superseded: not_run",
    "passed",
    "moved",
    "already_waiting: denied",
    "writes after a move",
    "writes with an edit",
    "held after an edit made it a twin",
    *(f"handed out: a {effect}" for effect in ("read", "write")),
    *(f"{verb}: {outcome}" for verb in ("responded", "settled") for outcome in ("ok", "failed")),
    *(f"expired: {outcome}" for outcome in ("denied", "unknown")),
    *(f"told late: {what}" for what in ("result", "settlement")),
    # Sub-agents
    *(f"inside: {doubt}" for doubt in DOUBTS),
    *(f"inside: {entry}" for entry in ("write_started", "handed_out", "decided", "settled")),
    *(f"inside: {reason}" for reason in ("interrupted", "cancelled", "superseded", "expired", "api_error")),
    "inside: already_waiting",
    "inside: resumed where it was cut off",
    "held across a sub-agent's call",
    "repeat held across a sub-agent's call",
    # Other routes, deploys and upkeep
    *(f"begun by {way}=, in {where} journal" for way in ("history", "after") for where in ("a", "no")),
    *(f"run: {ending}" for ending in ("refused", "truncated")),
    *(f"{reason}: not_run" for reason in ("earlier_failed", "earlier_denied", "earlier_unknown")),
    "after history=, must hold",
    "after a rename: earlier_unknown",
    "approved after a denial",
    "held after a compaction",
    "held after a double submit, by queue",
    "held again for a new default",
    "held in another spelling",
    "prune: deleted",
    "prune: kept for an open write",
}


@pytest.mark.timeout(900)
def test_the_promises_hold_through_crashes_failures_and_branches():
    counts = Counter()
    # A few seeds are nearly always enough. What a seed draws changes with the rules, and with Hypothesis.
    for seed in range(1, 17):
        counts.update(explore(seed))
        missing = {event for event in EVENTS if not counts[event]}
        if counts["crashes"] >= 1000 and not missing:
            break
    assert not missing
    assert counts["crashes"] >= 1000


@pytest.mark.parametrize("name", ORACLE)
def test_the_oracle_shares_no_code_with_the_product(name):
    source = Path(__file__).with_name(f"{name}.py").read_text()
    imported = set(re.findall(r"^\s*(?:from|import) ([\w.]+)", source, re.MULTILINE))
    assert imported <= {"collections", "dataclasses", "itertools", "re", "machine", *(f"machine.{n}" for n in ORACLE)}


@pytest.mark.parametrize(
    "messages",
    [
        [user("Go."), assistant("Done.")],
        [user("Go."), assistant(use("a")), user("And?")],
        [user("Go."), assistant("Done."), user(result("a"))],
        [user("Go."), assistant(use("a")), user("And?", result("a"))],
        [user("Go."), assistant(use("a")), user(result("a"), result("a"))],
        [user("Go."), *[assistant(use("a")), user(result("a"))] * 2],
        [user("Go."), assistant(" "), user("And?")],
    ],
)
def test_the_pairing_check_objects_to_a_broken_history(messages):
    assert list(pairing.objections(messages))
