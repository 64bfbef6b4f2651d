"""Which writes need approval, worked out afresh from the ledger's facts. It imports nothing of toolbound.

In a conversation that began in its journal, there is one right verdict. One that began elsewhere may also hold a write
that the journal would let run, if a call over there gives it a cause.
"""

from machine.facts import ALWAYS_ASKS, ELSEWHERE, NEVER_ASKS, UNTRUSTED

SURE, MAYBE = "sure", "maybe"


def _of_its_tool(call):
    """A tool that has come during the conversation may be any that has gone, under a new name."""
    top = call.run.top
    names = {call.tool, *(top.lacks if call.tool in top.conversation.lacked else ())}
    return [other for other in top.conversation.known_calls if other.tool in names]


def _unknown_before(call):
    unknown = (other for other in _of_its_tool(call) if other.is_unknown)
    return [other for other in unknown if other.approved_past.isdisjoint([call.tool, other.tool])]


def approve_past(call):
    """Someone has approved this call, having been told of an unknown outcome."""
    for other in _unknown_before(call):
        other.approved_past.add(call.tool)


def untold_twins(call):
    made = (other for other in _of_its_tool(call) if other.is_under_way or other.outcome in ("ok", "unknown"))
    twins = (other for other in made if other.order == call.order)
    return {other for other in twins if (other.told_as or other.id) not in call.run.top.told}


def _has_read_untrusted(call):
    shown = (other for other in call.run.conversation.known_calls if other.is_shown)
    return any(other.tool in UNTRUSTED and other.outcome in ("ok", "failed") for other in shown)


def _waiting_twins(call):
    passed = (other for other in _of_its_tool(call) if other.was_passed)
    waiting = (other for other in passed if other.outcome == "pending" or other.was_open)
    others = (other for other in waiting if not (call.run.above and other.run.top is call.run.top))
    return [other for other in others if call.order in other.orders]


def already_waiting(call):
    """Whether a new call repeats one that the conversation has gone on without: the gate must say so, or it may."""
    if call.held_for or call.was_passed or call.starts or call.is_plain_read:
        return set()
    is_sure = (other.orders == {call.order} and other.run is not ELSEWHERE for other in _waiting_twins(call))
    return {SURE if each else MAYBE for each in is_sure}


def _may_doubt(call):
    """The doubts that the calls from elsewhere can excuse. A history does not say which of our tools are new."""
    top = call.run.top
    if not (calls := top.conversation.origin.may_doubt):
        return set()
    calls = [*calls, *((other.tool, other.orders) for other in top.conversation.calls if other.tool in top.lacks)]
    alike = [orders for tool, orders in calls if tool == call.tool or tool in top.lacks]
    excuses = {
        "earlier_unknown": alike,
        "repeated_write": any(call.order in orders for orders in alike),
        "untrusted_content": any(tool in UNTRUSTED for tool, _ in calls),
    }
    return {doubt for doubt, excuse in excuses.items() if excuse}


# The gravest first.
DOUBTS = {"earlier_unknown": _unknown_before, "repeated_write": untold_twins, "untrusted_content": _has_read_untrusted}


def can_be_doubted(call):
    # To start an idempotent write again under its key is no new write.
    return call.is_write and call.tool != NEVER_ASKS and not call.starts


def _gravest(call):
    last = "approval_required" if call.tool == ALWAYS_ASKS else None
    if not can_be_doubted(call):
        return {last}
    allowed, may_doubt = set(), _may_doubt(call)
    for doubt, evidence in DOUBTS.items():
        if evidence(call):
            return allowed | {doubt}
        allowed |= may_doubt & {doubt}
    # The journal would deny the twin of a call that waits. Away from it, a hold for any reason will do.
    waits_elsewhere = any(other.run is ELSEWHERE and other.order == call.order for other in _waiting_twins(call))
    return allowed | {last or ("repeated_write" if waits_elsewhere else None)}


def verdicts(call):
    """The reasons that the gate may hold this call for now. None among them means that it may let the call run."""
    gravest = _gravest(call)
    if not call.decision:
        return {doubt or call.held_for for doubt in gravest}
    # An approval covers what was known when it was asked for, and the values that were shown.
    twins = untold_twins(call) - call.known_twins if can_be_doubted(call) else set()
    lesser = {"repeated_write" if twins else None}
    # An edit needs no second approval, but the gate cannot tell what its author knew of other runs.
    if twins and twins <= call.edit_twins:
        lesser = {None} if all(twin.run is call.run for twin in twins) else {None, "repeated_write"}
    if call.is_edited and can_be_doubted(call):
        lesser |= _may_doubt(call) & {"repeated_write"}
    if None in lesser and call.currency_shown != call.currency:
        lesser = lesser - {None} | {doubt or call.held_for for doubt in gravest}
    return set().union(*({doubt} if doubt == "earlier_unknown" != call.held_for else lesser for doubt in gravest))


def trouble_ahead(call):
    """Why a write must not build on those ahead of it in its reply. It is "denial" if a person's no is all there is."""
    reply = call.run.last_reply
    ahead = [other for other in reply[: reply.index(call)] if other.outcome != "pending" and not other.is_read]
    failed = [write for other in ahead for write in _writes_behind(other) if write.outcome != "ok"]
    if call.is_read or not failed:
        return None
    if any(write.outcome == "unknown" for write in failed):
        return "earlier_unknown"
    return "denial" if all(write.is_refused_by_a_person for write in failed) else "earlier_failed"


def _writes_behind(call):
    """A sub-agent reads its results, so its later call of a tool takes the place of an earlier one, unless unknown."""
    writes = [each for each in call.family[1:] if each.is_write]
    last = {each.tool: each for each in writes}
    return [call, *last.values(), *(each for each in writes if each.outcome == "unknown")]
