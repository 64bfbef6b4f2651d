"""Which writes need approval, worked out afresh from the ledger's facts. It imports nothing of toolbound.

Each doubt yields one value for each piece of evidence: `SURE` if the gate must count it, and `MAYBE` if it may.
"""

from machine.facts import ALWAYS_ASKS, ANSWER, NEVER_ASKS, UNTRUSTED

SURE, MAYBE = "sure", "maybe"


def earlier_unknown(call):
    conversation = call.run.conversation
    for other in conversation.calls:
        if other.tool == call.tool and other.is_unknown and not other.approved_past:
            yield SURE
    if call.tool not in conversation.tools_approved_past:
        yield from _unknown_in([shown for shown in conversation.history if shown and shown.tool == call.tool]).values()
        yield from (
            sure for shown, sure in conversation.unseen if (shown.tool, shown.outcome) == (call.tool, "unknown")
        )


def _unknown_in(history):
    unknown = {}
    for shown in history:
        if shown.outcome == "unknown":
            unknown[shown.id] = SURE
        elif shown.late == "settlement":
            # A trim may have left only a note of the doubt, which does not say what call it is about.
            unknown = {id: sure for id, sure in unknown.items() if id != shown.id}
            unknown |= {shown.id: MAYBE} if any(other.dropped for other in history) else {}
        elif shown.outcome == "ok" and not shown.late:
            # A history shows no approvals, but a success that was asked for after an unknown outcome must have had one.
            unknown = {}
    return unknown


def untold_twins(call):
    made = (other for other in call.run.conversation.calls if other.is_under_way or other.outcome in ("ok", "unknown"))
    return {other for other in made if other.is_same_as(call) and (other.told_as or other.id) not in call.run.top.told}


def repeated_write(call):
    if untold_twins(call):
        yield SURE
    yield from _repeat_of_history(call)


def _repeat_of_history(call):
    if call.run.top.follows_answer:
        return
    yield from (MAYBE for shown, _ in call.run.conversation.unseen if call.is_same_as(shown))
    shown_again = set()
    for shown in reversed(call.run.conversation.history):
        if shown is ANSWER:
            break
        if call.is_same_as(shown) and shown.outcome in ("ok", "unknown", "out"):
            yield MAYBE if shown.dropped or shown.id in shown_again or shown.late == "settlement" else SURE
        if shown.outcome == "failed":
            shown_again.add(shown.id)


def untrusted_content(call):
    conversation = call.run.conversation
    for other in conversation.calls:
        if other.tool in UNTRUSTED and other.is_shown and other.outcome in ("ok", "failed"):
            yield SURE
    for shown in conversation.history:
        if shown and shown.tool in UNTRUSTED:
            yield SURE if shown.outcome in ("ok", "failed") and not shown.dropped else MAYBE
    # No note repeats a doubt that the messages show, and a copy of a trimmed list no longer knows what it has dropped.
    is_lost = any(shown and shown.tool in UNTRUSTED and shown.dropped for shown in conversation.history)
    for shown, sure in conversation.unseen:
        if shown.tool in UNTRUSTED and shown.outcome in ("ok", "failed"):
            yield MAYBE if is_lost else sure


def already_waiting(call):
    """The evidence that a new call repeats one which the conversation has gone on without."""
    if call.held_for or call.was_passed or call.starts or call.is_plain_read:
        return set()
    waiting = [other for other in call.run.conversation.calls if other.was_passed and other.outcome == "pending"]
    waiting = [other for other in waiting if not (call.run.above and other.run.top is call.run.top)]
    twins = [other for other in waiting if other.tool == call.tool and call.order in other.orders]
    return {SURE if other.orders == {call.order} else MAYBE for other in twins}


# The gravest first.
DOUBTS = (earlier_unknown, repeated_write, untrusted_content)


def can_be_doubted(call):
    # To start an idempotent write again under its key is no new write.
    return call.is_write and call.tool != NEVER_ASKS and not call.starts


def _gravest(call):
    if can_be_doubted(call):
        for doubt in DOUBTS:
            if evidence := set(doubt(call)):
                yield doubt.__name__
            if SURE in evidence:
                return
    yield "approval_required" if call.tool == ALWAYS_ASKS else None


def verdicts(call):
    """The reasons that the gate may hold this call for now. None among them means that it may let the call run."""
    if call.decision:
        # An approval covers what was known when it was asked for.
        twins = untold_twins(call) - call.known_twins if can_be_doubted(call) else set()
        lesser = {"repeated_write" if twins else None}
        # An edit needs no second approval, but the gate cannot tell what its author knew of other runs.
        if twins and twins <= call.edit_twins:
            lesser = {None} if all(twin.run is call.run for twin in twins) else {None, "repeated_write"}
        if call.is_edited and can_be_doubted(call) and any(_repeat_of_history(call)):
            lesser.add("repeated_write")
        graver = ({doubt} if doubt == "earlier_unknown" != call.held_for else lesser for doubt in _gravest(call))
        return set().union(*graver)
    return {doubt or call.held_for for doubt in _gravest(call)}


def approve_past(call):
    """Someone has approved this call, having been told of an unknown outcome."""
    conversation = call.run.conversation
    conversation.tools_approved_past.add(call.tool)
    for other in conversation.calls:
        if other.tool == call.tool and other.is_unknown:
            other.approved_past = True
