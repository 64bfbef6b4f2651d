import pytest
from entries import asks, decides, gets, says, starts, state_after

from toolbound._core.commit import commit_of
from toolbound._core.entries import BackedUp, CallFinished, Ended, Held, Why
from toolbound._core.gate import AskApprover, Candidate, at_gate, open_doubts
from toolbound._runtime.memory import MemoryStore

ANSWERED, STOPPED = [says(), Ended("answered")], [Ended("stopped", "cancelled")]
WROTE = [asks("write"), starts(), gets("write")]
UNKNOWN = [asks("write"), starts(), gets("write", "unknown")]
SAME, OTHER = Candidate("write", "write", ("print",), None), Candidate("write", "write", ("other",), None)


def open_doubt(state, candidate, ledger):
    return next(iter(open_doubts(state, candidate, ledger)), None)


def held(reason):
    return Held("write", reason, (), ("print",), why=Why((reason,)))


def ledger_of(*runs):
    """Each run is the number of its parent, and its entries. Returns the ledger, and the last run."""
    memory, states = MemoryStore(), {}
    for number, (parent, entries) in enumerate(runs, 1):
        states[number] = state_after(*entries, number=number, parent=states.get(parent))
        for before, entry in states[number].replay():
            memory.store(before, commit_of(before, entry))
    return memory.ledger, states[len(runs)]


@pytest.mark.parametrize(
    ("earlier", "parent", "same", "other"),
    [
        ([(0, WROTE + ANSWERED)], 1, None, None),
        ([(0, WROTE + STOPPED)], 1, "repeated_write", None),
        ([(0, WROTE + STOPPED), (1, STOPPED)], 2, "repeated_write", None),
        ([(0, WROTE + STOPPED), (1, ANSWERED), (2, STOPPED)], 3, None, None),
        # An answer on another branch tells this one nothing.
        ([(0, ANSWERED), (1, WROTE + ANSWERED)], 1, "repeated_write", None),
        ([(0, ANSWERED), (1, WROTE + ANSWERED), (1, ANSWERED)], 3, "repeated_write", None),
        ([(0, WROTE + STOPPED), (1, ANSWERED)], 1, "repeated_write", None),
        ([(0, ANSWERED), (1, WROTE[:2])], 1, "repeated_write", None),
        ([(0, [*WROTE[:2], gets("write", "failed"), *STOPPED])], 1, None, None),
        ([(0, [*WROTE[:2], gets("write", "failed", partial=True), *STOPPED])], 1, "repeated_write", None),
        ([(0, UNKNOWN + ANSWERED)], 1, "earlier_unknown", "earlier_unknown"),
        ([(0, ANSWERED), (1, UNKNOWN + ANSWERED)], 1, "earlier_unknown", "earlier_unknown"),
        ([(0, UNKNOWN + ANSWERED), (1, [asks("write"), decides(doubt="earlier_unknown")])], 1, None, None),
        (
            [(0, UNKNOWN + ANSWERED), (1, [asks("write"), decides(doubt="approval_required")])],
            1,
            "earlier_unknown",
            "earlier_unknown",
        ),
        ([(0, [asks("fetch"), gets("fetch"), *ANSWERED])], 1, "untrusted_content", "untrusted_content"),
        ([(0, ANSWERED), (1, [asks("fetch", "read"), gets("fetch")])], 1, None, None),
    ],
)
def test_what_the_conversation_makes_doubtful(earlier, parent, same, other):
    ledger, state = ledger_of(*earlier, (parent, [asks("write")]))
    assert [open_doubt(state, candidate, ledger) for candidate in (SAME, OTHER)] == [same, other]


@pytest.mark.parametrize(
    ("told_of", "repeats", "on_another_branch", "doubt"),
    [
        ("approval_required", (), ANSWERED, None),
        ("approval_required", (), WROTE, "repeated_write"),
        ("approval_required", (), [asks("fetch"), gets("fetch")], None),
        ("repeated_write", ((2, "write"),), WROTE, None),
        ("repeated_write", ((1, "other"),), WROTE, "repeated_write"),
        ("earlier_unknown", (), WROTE, "repeated_write"),
        ("repeated_write", ((2, "write"),), UNKNOWN, "earlier_unknown"),
    ],
)
def test_an_approval_does_not_cover_a_double_that_nobody_was_told_of(told_of, repeats, on_another_branch, doubt):
    ours = [asks("write"), Held("write", told_of, repeats), decides()]
    ledger, state = ledger_of((0, ANSWERED), (1, on_another_branch), (1, ours))
    assert open_doubt(state, SAME, ledger) == doubt


@pytest.mark.parametrize(
    ("approval", "entries", "decider", "step"),
    [
        (None, [], None, None),
        (True, [], "approver", AskApprover(held("approval_required"))),
        (True, [], "journal", held("approval_required")),
        (True, [], None, "approval_required"),
        (True, [decides()], None, None),
        (True, [decides(approved=False)], "journal", "not_approved"),
        (None, [Held("write", "earlier_unknown")], "journal", held("earlier_unknown")),
        (False, [BackedUp()], "journal", held("restored")),
    ],
)
def test_what_happens_at_the_gate(approval, entries, decider, step):
    ledger, state = ledger_of((0, [asks("write"), *entries]))
    found = at_gate(state, Candidate("write", "write", ("print",), approval), ledger, decider)
    assert (found.reason if isinstance(found, CallFinished) else found) == step
