"""Which writes need approval, worked out afresh from the ledger's facts. It imports nothing of toolbound.

In a conversation that began in its journal, there is one right verdict. One that began elsewhere may also hold a write
that the journal would let run, if a call over there gives it a cause.
"""

from dataclasses import dataclass
from itertools import takewhile

from machine import caps, sources
from machine.facts import ALWAYS_ASKS, CAPS, ELSEWHERE, MAYBE, NEVER_ASKS, SURE, TRUSTS, UNTRUSTED

# The gravest first.
REASONS = ("earlier_unknown", "repeated_write", "over_cap", "untrusted_content", "approval_required")


@dataclass(frozen=True)
class Verdict:
    """What the gate may do with a call now. A hold must give every reason in `must`, and none that is not in `may`."""

    may_run: bool
    may_hold: bool
    must: set
    may: set

    def allows_hold(self, reasons):
        is_in_order = list(reasons) == [reason for reason in REASONS if reason in reasons]
        return self.may_hold and bool(reasons) and is_in_order and self.must <= set(reasons) <= self.may

    def allows_first(self, reason):
        return self.allows_hold([reason, *(each for each in REASONS if each in self.must - {reason})])

    def __str__(self):
        hold = f"hold it for {sorted(self.must)}, and perhaps {sorted(self.may - self.must)}"
        return " or ".join(["let it run"] * self.may_run + [hold] * self.may_hold)


def ahead_of(call):
    return list(takewhile(lambda other: other is not call, call.run.open_calls))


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


def has_untrusted(conversation):
    shown = (other for other in conversation.known_calls if other.is_shown)
    has_read = any(other.tool in UNTRUSTED and other.outcome in ("ok", "failed") for other in shown)
    return has_read or conversation.has_untrusted_prompt


def _untrusted(call, may_doubt):
    conversation = call.run.conversation
    is_sure = has_untrusted(conversation)
    is_possible = is_sure or "untrusted_content" in may_doubt or conversation.origin.may_be_untrusted
    if not is_possible or call.tool in conversation.remembered:
        return None
    source = sources.source_of(call) if call.tool == TRUSTS else None
    if source == SURE:
        return None
    return SURE if is_sure and not source else MAYBE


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
    # Away from the journal, a call that was held may look as if it waits, though its run was cut off before it ended.
    held = (other for other in _of_its_tool(call) if other.was_open and (other.held_for or other.is_out))
    return {SURE if each else MAYBE for each in is_sure} | {MAYBE for other in held if call.order in other.orders}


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


def can_be_doubted(call):
    # To start an idempotent write again under its key is no new write.
    return call.is_write and call.tool not in NEVER_ASKS and not call.starts


def _reasons(call, now):
    found = {"over_cap": caps.passed(call, now) and SURE, "approval_required": call.tool == ALWAYS_ASKS and SURE}
    if can_be_doubted(call):
        may_doubt = _may_doubt(call)
        found |= dict.fromkeys(may_doubt, MAYBE) | {"untrusted_content": _untrusted(call, may_doubt)}
        if _unknown_before(call):
            found["earlier_unknown"] = SURE
        if untold_twins(call):
            found["repeated_write"] = SURE
        # Whoever decides sees all of a reply's calls at once, so the twin of a write that waits is a repeat already.
        elif any(other.is_same_as(call) for other in ahead_of(call)) or _waits_elsewhere(call):
            found["repeated_write"] = MAYBE
    return {reason: certainty for reason, certainty in found.items() if certainty}


def _waits_elsewhere(call):
    """The journal would deny the twin of a call that waits. Away from it, a hold for any reason will do."""
    twins = _waiting_twins(call) if can_be_doubted(call) else ()
    return any(other.run is ELSEWHERE and other.order == call.order for other in twins)


def _new_repeat(call):
    if not can_be_doubted(call):
        return None
    twins = untold_twins(call) - call.known_twins
    if twins - call.edit_twins:
        return SURE
    # An edit needs no second approval, but the gate cannot tell what its author knew of other runs.
    is_far = any(twin.run is not call.run for twin in twins)
    return MAYBE if is_far or (call.is_edited and "repeated_write" in _may_doubt(call)) else None


def _not_covered(call, reasons, now):
    """An approval covers the reasons, the twins, the caps and the values that were shown, and no later ones."""
    later = {reason: certainty for reason, certainty in reasons.items() if reason not in call.held_for}
    later["repeated_write"] = _new_repeat(call)
    # A cap for each order is another cap once an edit has changed the order.
    shown = {n for n in call.caps_shown if call.order == call.order_shown or not CAPS[call.tool][n].is_per_order}
    later["over_cap"] = caps.passed(call, now) - shown and SURE
    later["values"] = call.currency_shown != call.currency and SURE
    return {certainty for certainty in later.values() if certainty}


def verdict(call, now):
    reasons = _reasons(call, now)
    must, may = {reason for reason in reasons if reasons[reason] == SURE}, {*reasons, *call.held_for}
    if call.decision:
        later = _not_covered(call, reasons, now)
        return Verdict(SURE not in later, bool(later), must, may)
    return Verdict(not (must or call.held_for or _waits_elsewhere(call)), bool(may), must, may)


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
