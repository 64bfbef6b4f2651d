"""A state machine drives several agents on one journal through faults, and a ledger of its own judges every step.

| Part       | Files                                                                                               |
|------------|-----------------------------------------------------------------------------------------------------|
| The oracle | `ledger.py` and `claims.py`, with the other files in `ORACLE`                                       |
| The world  | `world.py`, with `process.py` (death) and `stage.py` (the model and tools)                          |
| The rules  | `rules.py`, with `clients.py`, `strategies.py` and the stories                                      |
| Stories    | `stories.py`, `people.py`, `upkeep.py`, `business.py`, and `helpers.py` for sub-agents              |
"""

import re
from collections import Counter
from pathlib import Path

import pytest
from machine import business, helpers, pairing, people, stories
from machine.rules import explore, play_alone
from machine.stage import SILENCES
from support import assistant, result, use, user

ORACLE = ("ledger", "claims", "facts", "doubts", "caps", "sources", "elsewhere", "pairing", "reader")
DOUBTS = ("earlier_unknown", "repeated_write", "untrusted_content", "approval_required")
EVENTS = {
    *(f"die: {when}_{what}" for when in ("before", "after") for what in ("commit", "effect")),
    "die: request",
    "fail: before_commit",
    "fail: after_commit",
    "fill: before_commit",
    "pause: before_start",
    *(f"{verdict}: {doubt}" for verdict in ("held", "approved") for doubt in DOUBTS),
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
    "conversations answered at the end",
    # People
    "joined",
    "join starts a run, as the other has ended",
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
    *(f"inside: {reason}" for reason in ("interrupted", "cancelled", "expired")),
    "inside: already_waiting",
    "inside: resumed where it was cut off",
    "held across a sub-agent's call",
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
WAYS = ("after", "conversation")
# The whole machine plays these stories too, but would need many seeds to come to these events.
RARE_EVENTS = {
    stories.die_in_a_write_and_go_on: {f"held after a death in a write, by {way}=" for way in WAYS},
    stories.write_and_ask_again_after_an_outage: {f"held after an outage, by {way}=" for way in WAYS},
    stories.interfere_with_a_run: {"tasks cancelled"},
    people.join_a_run: {"joined during the answer", "join takes up a run that has lost its process"},
    helpers.interrupt_a_helper: {"inside: superseded"},
    helpers.meet_a_fault_inside: {"inside: api_error"},
    helpers.write_on_either_side: {"repeat held across a sub-agent's call"},
    business.pay_an_order: {
        *(f"named by {way}: {'answered' if way in business.SOURCES else 'waiting'}" for way in business.WAYS),
        "allowed: a source, after a compaction",
        "allowed: a source, some turns after a compaction",
        "held though a summary names its order",
    },
    business.name_an_order_meanwhile: {"an untrusted message would join", "allowed: a source"},
    business.remember_an_approval: {
        "held for an untrusted prompt",
        "allowed: remembered",
        "held though another tool is remembered",
        "held for another reason than the one remembered",
        "held for several reasons",
    },
    business.find_a_reason_after_the_approval: {
        *(f"held again for {what}" for what in ("untrusted_content", "over_cap", "another cap")),
        "over a cap, by an edited write",
    },
    business.use_up_a_cap: {
        *(f"over a cap, by an {kind} write" for kind in ("unknown", "erased")),
        *(f"allowed: a share came back by a {what}" for what in ("failure", "settlement")),
        "allowed: a share came back by time",
        "approved: over_cap",
    },
    people.decide_while_a_sibling_runs: {f"while another holds the run: {kind}" for kind in ("decide", "respond")},
    business.add_up_amounts: {"held: over_cap", "over_cap: denied", "inside: over_cap"},
    business.race_for_a_cap: {f"held in a race for a cap, one paused at before_{at}" for at in ("start", "effect")},
    business.reconcile_a_write: {
        *(f"reconciled {when}: {what}" for when in ("at once", "after a crash", "later") for what in ("ok", "failed")),
        *(f"silent: {silence}" for silence in SILENCES),
        "unknown, as the destination is silent",
    },
    business.reconcile_without_a_journal: {"reconciled at once: ok", "reconciled later: failed"},
    business.settle_while_reconcile_looks: {"settled while reconcile looks", "conflict: settle"},
    business.die_in_every_lookup: {"outlived a lookup that keeps killing"},
    business.go_on_while_a_write_is_made: {"went on while a write was being made"},
}


def test_the_promises_hold_through_a_death_in_a_write():
    assert play_alone(1, stories.die_in_a_write_and_go_on)["crashes"]


@pytest.mark.timeout(900)
@pytest.mark.slow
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


@pytest.mark.parametrize("story", RARE_EVENTS, ids=lambda story: story.__name__)
@pytest.mark.slow
def test_the_promises_hold_in_the_rare_turns_of_a_story(story):
    counts = Counter()
    for seed in range(1, 17):
        counts.update(play_alone(seed, story))
        missing = {event for event in RARE_EVENTS[story] if not counts[event]}
        if not missing:
            break
    assert not missing


@pytest.mark.parametrize("name", ORACLE)
def test_the_oracle_shares_no_code_with_the_product(name):
    source = Path(__file__).with_name(f"{name}.py").read_text()
    imported = set(re.findall(r"^\s*(?:from|import) ([\w.]+)", source, re.MULTILINE))
    standard = {"collections", "dataclasses", "fractions", "itertools", "re", "typing"}
    assert imported <= {*standard, "machine", *(f"machine.{n}" for n in ORACLE)}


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
