"""Whether a write's order has a source, from what the world put in each text. It imports nothing of toolbound.

The model's own words, a sub-agent's prompt and answer, and a summary may name any order. They are never looked at.
"""

from machine.facts import HELPER, MAYBE, SURE, UNTRUSTED


def source_of(call):
    """SURE if the gate must find one, MAYBE if it need not, and None if it must not."""
    top = call.run.top
    results = _results_that_vouch(top, call.order)
    heard = {shown.id for shown in top.heard if shown.outcome == "ok"}
    is_near = (each.run.top is top or (each.run.above or each).id in heard for each in results[SURE])
    is_typed = call.order in call.typed and len(call.orders) > 1
    if is_typed or any(is_near) or call.order in map(top.conversation.named_by.get, top.prompts):
        return SURE
    return MAYBE if results[SURE] or results[MAYBE] or call.order in given_by_people(top) else None


def given_by_people(run):
    """The orders that the user named on the way to this run, here or elsewhere, or that any approver typed."""
    conversation = run.conversation
    named = {conversation.named_by.get(name) for name in [*run.prompts, *run.own_prompts]}
    return named.union(conversation.origin.named, *(call.typed for call in conversation.known_calls))


def _results_that_vouch(run, order):
    """The trusted results that name the order, without those that have it from the model."""
    calls = run.conversation.known_calls
    trusted = [call for call in calls if call.found and call.outcome == "ok" and call.tool not in (*UNTRUSTED, HELPER)]
    derived, sourced, results = set(), given_by_people(run), {SURE: [], MAYBE: []}
    for call in sorted(trusted, key=lambda call: call.found_at):
        is_echo = str(call.order) in str(order) or call.order in derived
        if is_echo:
            derived.add(call.found)
        if not is_echo or call.order in sourced:
            sourced.add(call.found)
            results[MAYBE if is_echo else SURE] += [call] * (call.found == order)
    return results
