"""Stories like those in `stories.py`, in which a doubt or an approval meets a deploy, a compaction or a `prune`."""

from hypothesis import strategies as st
from machine import strategies
from machine.facts import HELPER
from machine.people import ask_again
from machine.stage import Ask
from machine.strategies import OUTAGES, OVERFLOWS, REFUND, WIRE, approved, edit, faults
from machine.world import Fault

BROWSE, BROKEN_REFUND = Ask("browse"), Ask("refund", 1, "breaks")
# Each leaves a refund unknown, untold or waiting, or puts the next one in doubt.
_DOUBTFUL = [
    ([[BROKEN_REFUND]], None),
    ([[REFUND]], Fault("die", "after_effect")),
    ([[REFUND]], OUTAGES[1]),
    ([[WIRE, REFUND]], None),
    ([[BROWSE], [REFUND]], None),
    ([[Ask(HELPER, script=[[BROKEN_REFUND]])]], None),
]


def _leave_a_doubt(world, clients, on, draw):
    return world.ledger.runs[clients.ask(on, *draw(st.sampled_from(_DOUBTFUL))).intent.run_id]


def rename_a_doubted_tool(world, clients, on, draw):
    conversation = _leave_a_doubt(world, clients, on, draw).conversation
    world.deploy(renames=True)
    if draw(st.booleans()):
        second = clients.ask(on, [[REFUND], [Ask("email")], [Ask("refund", 2)]], conversation=conversation.id)
        call = second.result.calls[0]
        world.counts[f"after a rename: {call.reason}"] += 1
        clients.decide_all(on, second.intent.run_id)
        clients.resume(draw(strategies.on), second.intent.run_id, *draw(st.just(()) | faults))
    if not draw(approved):
        world.deploy(renames=True)
    ask_again(clients, on, draw, conversation, REFUND, REFUND, Ask("email"))


def deploy_while_a_call_waits(world, clients, on, draw):
    renames = draw(st.booleans())
    script = [[BROWSE], [REFUND, draw(strategies.asks)]] if renames else [[WIRE, draw(strategies.asks)]]
    run_id = clients.ask(on, script if draw(approved) else [[Ask(HELPER, script=script)]]).intent.run_id
    if draw(approved):
        clients.decide_all(on, run_id, edit=draw(edit))
    world.deploy(renames=renames)
    for says_yes in (True, draw(st.booleans()), False):
        clients.decide_all(on, run_id, says_yes)
        clients.resume(draw(strategies.on), run_id)


def compact_a_doubt_away(world, clients, on, draw):
    first = _leave_a_doubt(world, clients, on, draw)
    for _ in range(draw(st.integers(1, 2))):
        clients.ask(on, [[Ask("lookup")], [Ask("lookup", 2)]], OVERFLOWS[1], conversation=first.conversation.id)
    if draw(st.booleans()):
        clients.decide_all(on, first.id)
        clients.resume(draw(strategies.on), first.id, draw(st.sampled_from([None, *OVERFLOWS])))
    ask_again(clients, on, draw, first.conversation, REFUND)


def erase_a_doubt(world, clients, on, draw):
    conversation = _leave_a_doubt(world, clients, on, draw).conversation
    # It leaves the rules a run to go on from.
    clients.ask(on, [[WIRE]])
    if draw(st.booleans()):
        clients.prune(on)
    else:
        clients.forget(on, conversation)
    if conversation.id in world.ledger.conversations:
        ask_again(clients, on, draw, conversation, REFUND)


STORIES = (*[rename_a_doubted_tool, deploy_while_a_call_waits, compact_a_doubt_away] * 2, erase_a_doubt)
