"""Sequences that chance alone would seldom put together. The rules go on from where they end."""

from hypothesis import strategies as st
from machine import strategies
from machine.people import ask_again
from machine.stage import Ask
from machine.strategies import BAD_REPLIES, PAUSES, REFUND, at
from machine.world import Fault

_ways = st.sampled_from(["after", "conversation"])
_mostly = st.sampled_from([True, True, False])


def die_in_a_write_and_go_on(world, clients, on, draw):
    death, way = draw(st.sampled_from(at("die", before_effect=1, after_effect=1))), draw(_ways)
    first = clients.ask(on, [[REFUND]], death).intent
    if way == "after":
        clients.set_aside(on, first.run_id)
    second = clients.ask(on, [[Ask("refund", 2)]], **_place(way, first))
    _count_hold(world, second, f"after a death in a write, by {way}=")


def write_and_ask_again_after_an_outage(world, clients, on, draw):
    first, way = clients.ask(on, [[REFUND]], Fault("overload", "request", 1)).intent, draw(_ways)
    second = clients.ask(draw(strategies.on), [[REFUND]], **_place(way, first))
    _count_hold(world, second, f"after an outage, by {way}=")


def write_in_two_branches(world, clients, on, draw):
    point = draw(st.sampled_from([None, "before_start", "before_effect"]))
    root = clients.ask(on, []).intent.run_id
    one = clients.ask(on, [[REFUND]], point and Fault("pause", point), after=root)
    two = clients.ask(draw(strategies.on), [[REFUND]], after=root)
    if one.pause:
        world.proceed(one)
    for each in (one, two):
        _count_hold(world, each, f"in two branches, one paused at {point}" if point else "in two branches, in turn")


def trim_away_an_unknown_write(world, clients, on, draw):
    through_json = draw(st.booleans())
    first = clients.ask(on, [[Ask("refund", 1, "breaks")]]).intent.run_id
    second = clients.ask(on, [], after=first).intent.run_id
    third = clients.ask_with_history(on, second, [[REFUND]], max_tokens=0, through_json=through_json)
    _count_hold(world, third, "after a trim and JSON" if through_json else "after a trim")


def die_again_and_again(world, clients, on, draw):
    death = draw(st.sampled_from(at("die", request=1, before_effect=1, authorize=1)))
    clients.ask(on, [[draw(strategies.asks)]], death, death, death, None)


def approve_in_two_branches(world, clients, on, draw):
    """Each approval is given while the other branch may be at work, and may be out of date when it is used."""
    cause = draw(st.sampled_from([Ask("refund", 2, "breaks"), Ask("browse")]))
    root = clients.ask(on, [[cause]]).intent.run_id
    one, two = (clients.ask(on, [[REFUND]], after=root).intent.run_id for _ in range(2))
    clients.decide_all(on, one)
    first = clients.resume(on, one, draw(st.sampled_from(PAUSES)))
    clients.decide_all(on, two)
    if first.pause:
        world.proceed(first, draw(st.sampled_from([None, Fault("die", "before_commit")])))
    clients.resume(draw(strategies.on), two)
    clients.ask(on, [[Ask("refund", 3)]], *draw(strategies.faults), after=root)


def approve_past_a_dead_branch(world, clients, on, draw):
    root = clients.ask(on, []).intent.run_id
    write = draw(st.sampled_from([REFUND, Ask("charge")]))
    dead = clients.ask(on, [[write]], Fault("die", "after_effect"), after=root).intent.run_id
    other = clients.ask(on, [[write._replace(order=2)], [write._replace(order=3)]], after=root).intent.run_id
    clients.decide_all(on, other)
    for run_id in draw(st.permutations([dead, other])):
        clients.resume(on, run_id, *draw(strategies.faults))


def interfere_with_a_run(world, clients, on, draw):
    """A run pauses, and then most of these things happen to it."""
    first = clients.ask(on, [[REFUND], [draw(strategies.asks)]], draw(st.sampled_from(PAUSES)))
    run_id, conversation = first.intent.run_id, first.intent.conversation
    if draw(st.booleans()):
        clients.ask(draw(strategies.on), [[REFUND]], draw(strategies.fault), conversation=conversation)
    if draw(_mostly):
        clients.cancel(draw(strategies.on), run_id)
    elif first in world.cancellable and draw(st.booleans()):
        world.cancel_task(first)
    if first.pause:
        world.proceed(first, Fault("die", "before_commit") if draw(_mostly) else None)
    if draw(_mostly):
        clients.set_aside(on, run_id)
    clients.resume(on, run_id, *draw(strategies.faults))


def end_without_an_answer(world, clients, on, draw):
    """The last text may look like an answer, and has told the user nothing."""
    bad_reply = draw(st.sampled_from([None, None, *BAD_REPLIES]))
    first = clients.ask(
        on, [[REFUND], [draw(strategies.asks)]][: draw(st.integers(1, 2))], bad_reply, rounds=None if bad_reply else 2
    )
    ask_again(clients, on, draw, world.ledger.conversations[first.intent.conversation], REFUND)


STORIES = (
    end_without_an_answer,
    die_in_a_write_and_go_on,
    write_and_ask_again_after_an_outage,
    write_in_two_branches,
    trim_away_an_unknown_write,
    die_again_and_again,
    approve_in_two_branches,
    approve_past_a_dead_branch,
    interfere_with_a_run,
)


def _place(way, earlier):
    return {way: earlier.run_id if way == "after" else earlier.conversation}


def _count_hold(world, operation, situation):
    world.counts[f"held {situation}"] += operation.result.status == "waiting"
