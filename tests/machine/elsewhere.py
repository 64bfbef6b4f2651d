"""What a run must doubt that continues another away from its journal. It imports nothing of toolbound.

Such a run gets a copy of the conversation's calls, as they would stand had it gone on in that journal at that moment.
`doubts.py` counts them like any others, so whatever the journal would hold must be held.
"""

from dataclasses import replace

from machine.facts import ELSEWHERE, Origin
from machine.sources import given_by_people


def origin_of(run, way, *, is_copy=False):
    """Messages that are a copy, as through JSON, cannot know what the runs that descend from their own have done."""
    conversation = run.conversation
    runs = [other for other in conversation.runs if not (is_copy and other.descends_from(run))]
    calls = [*conversation.origin.calls, *(call for other in runs for call in other.all_calls)]
    return Origin(
        way=way,
        calls=[_left_behind(call, run) for call in calls],
        may_doubt=[(call.tool, {*call.orders}) for call in conversation.calls] + conversation.origin.may_doubt,
        named=given_by_people(run),
        has_untrusted_prompt=conversation.origin.has_untrusted_prompt or any(each.is_untrusted for each in runs),
        may_be_untrusted=conversation.origin.may_be_untrusted or conversation.has_untrusted_prompt,
        knows=run.knows_after(is_closed=run.status != "waiting").union(*(each.tells for each in conversation.late)),
        told=run.told_after,
        lacked={*conversation.lacked},
        remembered={*conversation.remembered},
        story=[*conversation.story, f"A new conversation goes on from {run.id}, by {way}{' a copy' * is_copy}"],
    )


def share_settlement(call, conversations):
    """Without a journal, a run that goes on by `after=` has the earlier runs themselves, and no copy of them."""
    for conversation in conversations:
        for copy in conversation.origin.calls if conversation.origin.way == "after=" else ():
            if copy.id == call.id and conversation.journal is None:
                copy.outcome, copy.told_as = call.outcome, call.told_as


def _left_behind(call, continued):
    """The next run closes the one that it continues. If that waits it is passed, and so is a last run that waits.

    A run that is at work cannot be closed, so its calls stay as they are.
    """
    top = call.run.top
    is_passed = top.status == "waiting" and top in (continued, top.conversation.end)
    is_closed = top is continued and not is_passed and not top.owner
    outcome = "unknown" if call.is_unknown else call.outcome
    if is_closed and outcome == "pending":
        outcome = "unknown" if call.starts else "not_run"
    return replace(
        call,
        run=ELSEWHERE,
        outcome=outcome,
        orders={*call.orders},
        typed={*call.typed},
        approved_past={*call.approved_past},
        was_open=call.was_open or (call.outcome == "pending" and not is_closed),
        was_passed=call.was_passed or is_passed,
        is_shown=call.is_shown or is_closed or (is_passed and call.run is top),
    )
