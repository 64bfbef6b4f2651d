"""Stories like those in `stories.py`, of the business's own rules: `trust`, `remember`, caps and `reconcile`."""

from hypothesis import strategies as st
from machine import strategies
from machine.facts import HELPER, ORDER, OTHER_ORDER, PART_OF_ORDER, WAIT
from machine.people import go_away
from machine.stage import SILENCES, Ask
from machine.strategies import DEATHS, FAILURES, OVERFLOWS, PAUSES, REFUND, WIRE, approved, at, faults
from machine.world import Fault

BROWSE, PAY = Ask("browse"), Ask("pay", ORDER)
TICKET, FOUND, ECHO = (Ask(*call, finds=ORDER) for call in [("browse",), ("lookup",), ("lookup", ORDER)])
_IN_A_WRITE = at("die", before_effect=1, after_effect=1)
_seldom = st.just(()) | st.just(()) | faults


def _helper(*replies, order=1, finds=None):
    return Ask(HELPER, order, script=replies, finds=finds)


def _one_of(draw, *choices):
    return draw(st.sampled_from(choices))


def _new_order(world):
    """No cap has counted it yet."""
    return 1000 + len(world.scripts)


def _approve_and_resume(clients, on, draw, run_id, **how):
    clients.decide_all(on, run_id, **how)
    return clients.resume(draw(strategies.on), run_id, *draw(_seldom))


# The ways in which the order gets into a conversation: a script, and what its prompt is like.
WAYS = {
    "the user": ([[BROWSE]], {"names": ORDER}),
    "a lookup": ([[BROWSE], [FOUND]], {}),
    "a sub-agent's lookup": ([[_helper([TICKET], [FOUND])]], {}),
    "a ticket": ([[TICKET]], {}),
    "an untrusted prompt": ([], {"names": ORDER, "is_untrusted": True}),
    "a failed lookup": ([[BROWSE], [FOUND._replace(ending="refuses")]], {}),
    "an echo": ([[TICKET], [ECHO]], {}),
    "an echo of a part": ([[TICKET], [ECHO._replace(order=PART_OF_ORDER)]], {}),
    "an echo by a detour": ([[TICKET], [ECHO._replace(finds=OTHER_ORDER)], [ECHO._replace(order=OTHER_ORDER)]], {}),
    "a sub-agent's answer": ([[_helper([TICKET], finds=ORDER)]], {}),
}
SOURCES = ("the user", "a lookup", "a sub-agent's lookup")


def pay_an_order(world, clients, on, draw):
    """Each way is tried, since a wrong source shows in no other story. The order is asked for nearby or far off."""
    for way in draw(st.lists(st.sampled_from(list(WAYS)), min_size=3, max_size=3, unique=True)):
        script, prompt = WAYS[way]
        pay = _one_of(draw, PAY, PAY, _helper([PAY], order=ORDER) if world.has_helper else PAY)
        where = _one_of(draw, "at once", "next", "compacted", "elsewhere", "passed")
        more = {"at once": [[pay]], "passed": [[WIRE], [pay]]}.get(where, [])
        first = last = clients.ask(on, [*script, *more], **prompt)
        conversation = world.ledger.conversations[first.intent.conversation]
        if where == "compacted":
            clients.ask(on, [[Ask("lookup")], [Ask("lookup", 2)]], OVERFLOWS[1], conversation=conversation.id)
            # The runs before a compaction may no longer be loaded with a later one.
            clients.ask(draw(strategies.on), [], conversation=conversation.id)
        if where == "elsewhere" or (where == "compacted" and not draw(approved)):
            go_away(clients, on, draw, conversation.end, [[pay]])
            continue
        if where == "passed":
            clients.ask(on, [], _one_of(draw, None, OVERFLOWS[0]), conversation=conversation.id)
            last = _approve_and_resume(clients, on, draw, first.intent.run_id)
        elif where != "at once":
            last = clients.ask(draw(strategies.on), [[pay]], *draw(_seldom), conversation=conversation.id)
        if last.result:
            world.counts[f"named by {way}: {last.result.status}"] += 1
            is_allowed = where == "compacted" and way in SOURCES[1:] and last.result.status == "answered"
            world.counts["allowed: a source, some turns after a compaction"] += is_allowed
    # An approver may type another order, and the next one may be only a part of what has a source.
    if conversation.end.status == "waiting":
        _approve_and_resume(clients, on, draw, conversation.end.id, edit=_one_of(draw, None, OTHER_ORDER))
    clients.ask(on, [[PAY._replace(order=PART_OF_ORDER)]], conversation=conversation.id)


def name_an_order_meanwhile(world, clients, on, draw):
    """It is named in another branch, or by a message that would join the run, which may be an outsider's."""
    root = clients.ask(on, [[BROWSE]]).intent
    prompt = {"names": ORDER, "is_untrusted": draw(st.booleans())}
    if not draw(approved):
        clients.ask(on, [], after=root.run_id, **prompt)
        clients.ask(draw(strategies.on), [[PAY]], after=root.run_id)
        return
    first = clients.ask(on, [[Ask("lookup")], [PAY]], PAUSES[0], conversation=root.conversation)
    clients.ask(draw(strategies.on), [[PAY]], conversation=root.conversation, if_busy="join", **prompt)
    world.counts["an untrusted message would join"] += prompt["is_untrusted"]
    world.proceed(first)


def remember_an_approval(world, clients, on, draw):
    """Another call of the tool may wait already. Later ones are of that tool or another, and may be in doubt."""
    write = _one_of(draw, REFUND, REFUND, PAY, Ask("refund", 1, "breaks"))
    reply = [write, write._replace(order=2)][: draw(st.integers(1, 2))]
    script = [[_helper(reply)]] if world.has_helper and not draw(approved) else [reply]
    run = world.ledger.runs[clients.ask(on, script, is_untrusted=True).intent.run_id]
    clients.decide(on, run.waiting_calls[0], fault=draw(strategies.brief_fault), remember=True)
    clients.resume(draw(strategies.on), run.id, *draw(_seldom))
    later = write._replace(order=3, ending="ok")
    if not draw(approved):
        go_away(clients, on, draw, run, [[later]])
    script = [[_one_of(draw, later, _helper([later]))], [_one_of(draw, later, Ask("email"))]]
    clients.ask(draw(strategies.on), script, conversation=run.conversation.id)


def find_a_reason_after_the_approval(world, clients, on, draw):
    """The approver may also have edited the call."""
    order, cause = _new_order(world), _one_of(draw, "untrusted_content", "over_cap", "another cap")
    if cause == "untrusted_content":
        first = clients.ask(on, [[WIRE]]).intent
    else:
        world.skip(WAIT * 2)
        if cause == "another cap":
            clients.ask(on, [[Ask("grant", 1)], [Ask("grant", 2)]])
        first = clients.ask(on, [[Ask("grant", 1) if cause == "another cap" else Ask("book", 1)]], is_untrusted=True)
        first = first.intent
    clients.decide_all(on, first.run_id, edit=order if cause == "over_cap" else None)
    if cause == "untrusted_content":
        is_untrusted = draw(st.booleans())
        clients.ask(on, [] if is_untrusted else [[BROWSE]], conversation=first.conversation, is_untrusted=is_untrusted)
    elif cause == "over_cap":
        clients.ask(on, [[Ask("book", order)]])
    else:
        _approve_and_resume(clients, on, draw, clients.ask(on, [[Ask("grant", 1)]]).intent.run_id)
    clients.resume(draw(strategies.on), first.run_id)
    _approve_and_resume(clients, on, draw, first.run_id)


def use_up_a_cap(world, clients, on, draw):
    """One conversation takes the only share, and may give it back. Then another asks for it."""
    write = Ask(_one_of(draw, "book", "book", "tip", "send"), _new_order(world), looks="silent")
    ending, fault = _one_of(
        draw, *[(ending, None) for ending in ("ok", "refuses", "breaks")], *[("ok", death) for death in _IN_A_WRITE]
    )
    first = write._replace(ending=ending)
    first = clients.ask(on, [[first if draw(approved) else _helper([first])]], fault).intent
    run = world.ledger.runs[first.run_id]
    if draw(st.booleans()):
        clients.decide_all(on, run.id, draw(st.booleans()))
        clients.resume(draw(strategies.on), run.id, *draw(_seldom))
    for call in [call for call in run.all_calls if call.is_unknown and draw(approved)]:
        clients.settle(on, call, not draw(approved), draw(strategies.brief_fault))
    # What becomes of an operation whose conversation is erased under it is not modelled.
    if draw(st.booleans()) and (run.conversation.has_open_write or not run.conversation.is_busy):
        clients.forget(on, run.conversation)
    if not draw(approved):
        world.skip(draw(strategies.stretches))
    second = clients.ask(draw(strategies.on), [[write]], *draw(_seldom)).intent
    if second.run_id in world.ledger.runs:
        edit = _one_of(draw, None, _new_order(world))
        _approve_and_resume(clients, on, draw, second.run_id, edit=edit)
        clients.ask(on, [[write._replace(order=edit or write.order)]])


def add_up_amounts(world, clients, on, draw):
    """0.1 and 0.2 just fit, and the negative one makes no room. It is the same for an agent that has no journal."""
    world.skip(WAIT * 2)
    root, has_journal = clients.ask(on, []).intent.run_id, draw(st.booleans())
    for order in [*draw(st.permutations([1, 2, 3])), draw(st.integers(1, 2))]:
        grant = Ask("grant", order, _one_of(draw, "ok", "ok", "ok", "ok", "refuses", "breaks"))
        script = [[grant if draw(approved) or not world.has_helper else _helper([grant])]]
        clients.ask_with_history(on, root, script, through_json=False, has_journal=has_journal)


def race_for_a_cap(world, clients, on, draw):
    write = Ask(_one_of(draw, "book", "tip"), _new_order(world))
    pause = _one_of(draw, *at("pause", before_start=1, before_effect=1))
    first = clients.ask(on, [[write._replace(ending=_one_of(draw, "ok", "refuses"))]], pause)
    second = clients.ask(draw(strategies.on), [[write]])
    world.proceed(first, _one_of(draw, None, None, *at("die", before_commit=1, after_commit=1)))
    for each in (first, second):
        is_held = each.result and each.result.status == "waiting"
        world.counts[f"held in a race for a cap, one paused at {pause.point}"] += bool(is_held)


def reconcile_a_write(world, clients, on, draw):
    """The write breaks or loses its process. The destination may be silent, and the lookup may meet a fault."""
    ending, death = _one_of(draw, ("breaks", None), ("drops", None), *[("ok", death) for death in _IN_A_WRITE])
    write = Ask(
        "book", _new_order(world), ending, looks=_one_of(draw, "truthful", "truthful", "silent", "late", "later")
    )
    write = write._replace(silence=_one_of(draw, *SILENCES))
    reply = [write if draw(approved) else _helper([write]), REFUND][: draw(st.integers(1, 2))]
    fault = death or _one_of(draw, None, None, None, Fault("die", "reconcile"), *DEATHS[3:5], *FAILURES[3:5])
    first = clients.ask(on, [reply], fault).intent
    if first.run_id not in world.ledger.runs:
        return
    if draw(st.booleans()):
        clients.resume(draw(strategies.on), first.run_id, *draw(_seldom))
    if not draw(approved):
        clients.ask(on, [], conversation=first.conversation)
    again = write._replace(ending="ok")
    clients.ask(draw(strategies.on), [[again]], *draw(_seldom), conversation=first.conversation)


def reconcile_without_a_journal(world, clients, on, draw):
    write = Ask("book", _new_order(world), _one_of(draw, "breaks", "drops"), looks=_one_of(draw, "truthful", "late"))
    root = clients.ask(on, []).intent.run_id
    last = clients.ask_with_history(on, root, [[write]], through_json=False, has_journal=False)
    for _ in range(draw(st.integers(1, 2))):
        script = _one_of(draw, [], [[write._replace(ending="ok")]], [[Ask("book", _new_order(world))]])
        last = clients.ask_elsewhere(on, last.intent.run_id, script, has_journal=False)


def settle_while_reconcile_looks(world, clients, on, draw):
    """The operator may be wrong. Whoever is first has the last word, unless the write's own run is still at work."""
    is_own, pause = not draw(approved), Fault("pause", "reconcile")
    write = Ask("book", _new_order(world), _one_of(draw, "breaks", "drops"), looks="truthful" if is_own else "late")
    ask = _helper([write]) if world.has_helper and not draw(approved) else write
    looking = clients.ask(on, [[ask]], pause if is_own else None)
    run = world.ledger.runs[looking.intent.run_id]
    if not is_own:
        looking = clients.ask(on, [[write._replace(ending="ok")]], pause, conversation=run.conversation.id)
    clients.settle(draw(strategies.on), run.all_calls[-1], draw(st.booleans()))
    world.counts["settled while reconcile looks"] += run.all_calls[-1].is_settled
    if not draw(approved):
        clients.cancel(draw(strategies.on), looking.intent.run_id)
    world.proceed(looking, _one_of(draw, None, None, *at("die", before_commit=1, after_commit=1)))


def die_in_every_lookup(world, clients, on, draw):
    """The client goes on repeating its request, and both that run and the next come to an end."""
    write, deaths = Ask("book", _new_order(world), "breaks"), [Fault("die", "reconcile")] * 10
    first = clients.ask(on, [[write if draw(approved) else _helper([write])]], *deaths)
    for each in (first, clients.ask(on, [], *deaths, conversation=first.intent.conversation)):
        assert each.result, f"{each.intent.run_id}: a lookup that keeps killing is made again and again"
    world.counts["outlived a lookup that keeps killing"] += 1


def go_on_while_a_write_is_made(world, clients, on, draw):
    """Whatever else starts, resumes or stops, the destination is not asked yet: it would say that nothing was made."""
    root = clients.ask(on, []).intent
    write = Ask("book", _new_order(world), _one_of(draw, "ok", "breaks"))
    first = clients.ask(on, [[write]], Fault("pause", "before_effect"), after=root.run_id)
    clients.ask(draw(strategies.on), [], after=root.run_id)
    clients.resume(draw(strategies.on), first.intent.run_id)
    if draw(st.booleans()):
        clients.cancel(draw(strategies.on), first.intent.run_id)
    world.counts["went on while a write was being made"] += 1
    world.proceed(first)


STORIES = (
    *[pay_an_order, use_up_a_cap, reconcile_a_write, find_a_reason_after_the_approval] * 2,
    name_an_order_meanwhile,
    remember_an_approval,
    add_up_amounts,
    race_for_a_cap,
    reconcile_without_a_journal,
    settle_while_reconcile_looks,
    die_in_every_lookup,
    go_on_while_a_write_is_made,
)
