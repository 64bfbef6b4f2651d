"""The journal reads only part of a ledger. Whatever the tree of runs, that part must give the answers of the whole."""

import random
from contextlib import closing

import pytest

from toolbound._core.entries import Inherited, Policy, ToolFacts, shown_as
from toolbound._core.ledger import Ledger, Link, Lookup, Row
from toolbound._journal import append, marks
from toolbound._runtime import open_store

PRINTS = ["a", "b", "c"]
POLICY = Policy(model="m", tools={"pay": ToolFacts("write")}, read_only=False, stop_on_failure=False)


def is_held(execute, number, owner):
    return number % 2 == 0


def grow(execute, conversation, chance):
    """Store a random conversation, and return its whole ledger. Some runs branch, and some move to the end."""
    whole, order, writes = Ledger(), [], []
    for number in range(conversation * 100, conversation * 100 + chance.randint(1, 14)):
        parent = order[-1] if order and chance.random() < 0.8 else chance.choice([None, *order])
        heard = parent and (parent if chance.random() < 0.8 else whole.runs[parent].parent)
        is_answered = chance.random() < 0.7
        execute(
            "INSERT INTO runs (id, status, created, updated, conversation, heard, position) "
            "VALUES (?, ?, 0, 0, ?, ?, 0)",
            [str(number), "answered" if is_answered else "stopped", conversation, heard],
        )
        (run,) = execute("SELECT number FROM runs WHERE id = ?", [str(number)]).fetchone()
        append.put_at_end(execute, conversation, run, parent, Inherited())
        whole.runs[run] = Link(parent, heard, is_answered, not is_held(execute, run, None))
        order.append(run)
        writes.append((chance.choice(PRINTS), chance.choice([run, run, run, 0]), "call"))
        subject, by, call_id = chance.choice(writes)
        odds = {
            Row("written", *writes[-1]): 0.7,
            Row("shown", subject, run, shown_as(by, call_id, made=chance.random() < 0.5)): 0.4,
            Row("settled", subject, by, call_id): 0.15 * bool(by),
            Row("waiting", subject, run, "other"): 0.03,
            Row("writing", "pay", run, "call"): 0.05,
            Row("untrusted", run=run): 0.1,
        }
        whole.add(rows := [row for row, likely in odds.items() if chance.random() < likely])
        append.add_rows(execute, conversation, rows)
        parents = {link.parent for link in whole.runs.values()} | {link.heard for link in whole.runs.values()}
        if (left := [each for each in order[:-1] if each not in parents]) and chance.random() < 0.3:
            order.remove(moved := chance.choice(left))
            append.put_at_end(execute, conversation, moved, run, Inherited())
            whole.runs[moved] = whole.runs[moved]._replace(parent=run)
            order.append(moved)
    return whole


def at_the_gate(ledger, call):
    repeats = ledger.repeated_by(call)
    known = {write for write in repeats if write[0] in ledger.known_to(call.run)}
    return repeats, known, ledger.unknown_for(call), ledger.has_untrusted, ledger.is_waiting(call, but_in=None)


def handed_over(ledger, run):
    exports = ledger.export(run), ledger.export(run, is_waiting=not ledger.runs or not ledger.runs[run].answered)
    return [each | each for each in (*exports, (ledger.before_sequel(run) or ledger).export(run))]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.one_in(3)
def test_the_part_that_is_read_answers_as_the_whole_ledger_does(journal, seed):
    chance, abridged = random.Random(seed), 0
    with closing(open_store(journal)) as store, store.database.transaction(write=True) as execute:
        for conversation in range(1, 60):
            whole = grow(execute, conversation, chance)
            for run in whole.runs:
                part = marks.snapshot(execute, conversation, is_held, run).ledger
                assert handed_over(part, run) == handed_over(whole, run)
                abridged += 0 < len(part.runs) < len(whole.runs)
                for call in (Lookup(run, "pay", POLICY, (each,)) for each in PRINTS):
                    part = marks.bearing_on(execute, conversation, is_held, call)
                    assert at_the_gate(part, call) == at_the_gate(whole, call)
    assert abridged > 100
