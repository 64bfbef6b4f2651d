"""Stories like those in `stories.py`, of people who keep typing, decide late, edit, or are away."""

from hypothesis import strategies as st
from machine import strategies
from machine.stage import Ask
from machine.strategies import (
    BAD_REPLIES,
    EARLY_DEATHS,
    OUTAGES,
    OVERFLOWS,
    PAUSES,
    REFUND,
    SHIP,
    WIRE,
    approved,
    edit,
    fault,
    faults,
)
from machine.world import Fault

_waits = st.sampled_from([WIRE, WIRE, SHIP, SHIP, Ask("wire", 2), Ask("inspect")])
_among_few = _waits | st.just(REFUND)
_waiting_reply = st.tuples(_waits) | st.tuples(_among_few, _among_few) | st.tuples(_waits, strategies.asks)
_next_turn = st.just(()) | st.tuples(_waiting_reply)
_seldom = st.one_of(st.none(), st.none(), fault)


def join_a_run(world, clients, on, draw):
    """The run may be about to write, to wait, or to answer. Either side may die."""
    script = draw(
        st.sampled_from([[], [[REFUND]], [[REFUND, REFUND]], [[REFUND], [WIRE]], [[SHIP]], [[Ask("inspect")]]])
    )
    pauses = PAUSES if script and REFUND in script[0] else [Fault("pause", "request")]
    first = clients.ask(on, script, draw(st.sampled_from(pauses)))
    for _ in range(draw(st.integers(1, 2))):
        place = {"conversation": first.intent.conversation, "if_busy": "join"}
        clients.ask(draw(strategies.on), [[REFUND]], *draw(st.just(()) | faults), **place)
    if first.pause:
        world.proceed(first, draw(st.sampled_from([None] * 4 + EARLY_DEATHS + [Fault("overload", "request")])))


def chat_while_calls_wait(world, clients, on, draw):
    """Turns go by, which may wait too. Then each run gets what it waits for, in any order, and most are resumed."""
    first = clients.ask(on, [draw(_waiting_reply), *draw(_next_turn)]).intent
    conversation = world.ledger.conversations[first.conversation]

    def chat():
        clients.ask(draw(strategies.on), draw(_next_turn), draw(_seldom), conversation=conversation.id)

    for _ in range(draw(st.integers(1, 2))):
        chat()
    for run in draw(st.permutations([run for run in conversation.runs if run.status == "waiting"])):
        clients.decide_all(on, run.id, draw(approved), edit=draw(edit))
        if draw(st.booleans()):
            chat()
        if draw(approved):
            clients.resume(draw(strategies.on), run.id, *draw(st.just(()) | faults))
    ask_again(clients, on, draw, conversation)


def edit_into_a_twin(world, clients, on, draw):
    """Two runs wait, and an edit makes their calls the same. Only one of them may run under its first approval."""
    first = clients.ask(on, [[WIRE]]).intent
    second = clients.ask(on, [[Ask("wire", 2)]], conversation=first.conversation).intent
    order = draw(st.sampled_from([1, 2]))
    for each in (first, second):
        clients.decide_all(on, each.run_id, edit=order)
    for each in draw(st.permutations([first, second])):
        last = clients.resume(draw(strategies.on), each.run_id)
    world.counts["held after an edit made it a twin"] += last.result.status == "waiting"


def be_away(world, clients, on, draw):
    """The call may have expired by the time that something touches its run."""
    first = clients.ask(on, [draw(_waiting_reply)]).intent
    conversation = world.ledger.conversations[first.conversation]
    if draw(st.booleans()):
        clients.ask(on, [], conversation=conversation.id)
    world.skip(draw(strategies.stretches))
    if draw(st.booleans()):
        clients.decide_all(on, first.run_id)
    clients.resume(draw(strategies.on), first.run_id, *draw(faults))
    ask_again(clients, on, draw, conversation)


def settle_a_write(world, clients, on, draw):
    """Its run may have ended, or lost its process, and the conversation may have gone on."""
    write = draw(st.sampled_from([Ask("refund", 1, "breaks"), REFUND, Ask("charge")]))
    death = Fault("die", draw(st.sampled_from(["before_effect", "after_effect"]))) if write.ending == "ok" else None
    run = world.ledger.runs[clients.ask(on, [[write], [write]], death).intent.run_id]
    if draw(st.booleans()):
        clients.ask(on, [], draw(_seldom), conversation=run.conversation.id)
    clients.settle(draw(strategies.on), run.calls[0], draw(st.booleans()), draw(strategies.brief_fault))
    ask_again(clients, on, draw, run.conversation)


def submit_twice(world, clients, on, draw):
    """The second prompt arrives while the first is at work, so the first one's answer comes too late to tell of it."""
    pause = draw(st.sampled_from([*PAUSES[:2], Fault("pause", "before_effect")]))
    # A run that is about to close leaves a joined message to a run of its own.
    if_busy, rounds = draw(st.sampled_from([("queue", None), ("queue", None), ("join", 2)]))
    first = clients.ask(on, [[REFUND]], pause, rounds=rounds)
    again = REFUND._replace(is_respelled=draw(st.booleans()))
    second = clients.ask(draw(strategies.on), [[again]], conversation=first.intent.conversation, if_busy=if_busy)
    world.proceed(first)
    is_held = second.result.status == "waiting"
    world.counts[f"held after a double submit, by {if_busy}"] += is_held
    world.counts["held in another spelling"] += is_held and again.is_respelled


def deny_one_of_several(world, clients, on, draw):
    first = clients.ask(on, [[WIRE, *draw(st.lists(_among_few, min_size=1, max_size=2))]]).intent
    denied, *others = world.ledger.runs[first.run_id].calls
    clients.decide(on, denied, approved=False)
    if draw(st.booleans()):
        clients.resume(on, first.run_id)
    for call in [call for call in others if call.awaits_decision]:
        clients.decide(on, call, draw(approved))
    clients.resume(draw(strategies.on), first.run_id, *draw(faults))


def decide_while_a_sibling_runs(world, clients, on, draw):
    """The run may be cancelled before or after the decisions, and its process may die before it has seen them."""
    reply = draw(st.sampled_from([[WIRE, Ask("wire", 2)], [WIRE, SHIP], [WIRE, WIRE], [Ask("inspect"), Ask("lookup")]]))
    first = clients.ask(on, [reply], Fault("pause", "before_effect"))
    run = world.ledger.runs[first.intent.run_id]
    if not first.pause and run.calls[0].held_for:
        clients.decide(on, run.calls[0])
        first = clients.resume(on, run.id, draw(st.sampled_from(PAUSES[3:])))
    for _ in range(2):
        if not draw(approved):
            clients.cancel(draw(strategies.on), run.id)
        clients.decide_all(draw(strategies.on), run.id, draw(approved), edit=draw(edit))
    if first.pause:
        world.proceed(first, draw(st.sampled_from([None] * 4 + EARLY_DEATHS)))
    clients.resume(draw(strategies.on), run.id)


def ask_again(clients, on, draw, conversation, *others):
    """The model repeats a call of the conversation, or makes one of the `others`, there or away from its journal."""
    calls = others or [Ask(call.tool, call.order) for call in conversation.calls] or [REFUND]
    if draw(st.booleans()):
        fault = draw(st.sampled_from([None, None, OUTAGES[0], OUTAGES[0], *BAD_REPLIES[::2], OVERFLOWS[0]]))
        clients.ask(on, [], fault, conversation=conversation.id)
    script = [[draw(st.sampled_from(calls))._replace(is_respelled=not draw(approved))]]
    if draw(st.booleans()):
        clients.ask(on, script, conversation=conversation.id)
    else:
        go_away(clients, on, draw, conversation.end, script)


def go_away(clients, on, draw, run, script, *faults):
    """Continue a run where its journal is not at hand."""
    has_journal = draw(approved)
    if run.is_resumable or draw(approved):
        how = {"max_tokens": draw(strategies.sizes), "through_json": draw(st.booleans()), "has_journal": has_journal}
        return clients.ask_with_history(on, run.id, script, *faults, **how)
    return clients.ask_elsewhere(on, run.id, script, *faults, has_journal=draw(st.booleans()))


STORIES = (
    *[join_a_run] * 3,
    *[chat_while_calls_wait] * 2,
    edit_into_a_twin,
    be_away,
    settle_a_write,
    submit_twice,
    deny_one_of_several,
    decide_while_a_sibling_runs,
)
