"""Summaries, the server's and our own, under repair and trim."""

import pytest
from sources import SUMMARY, reference
from support import FOUND, MODEL, SEARCHING, assistant, result, text, use, user

from toolbound import tool
from toolbound.history import check, repair, trim

HI = user("Hi.")
UNSIGNED = {"type": "compaction", "content": "So far: one lamp."}
OWN = "[Automatic note] Summary of the conversation so far: two lamps."
OPENINGS = [assistant(SUMMARY), user(SUMMARY), assistant(UNSIGNED), user(OWN), user(text(OWN), "Order more.")]


def turn(n):
    return [user(f"Question {n}"), *rounds(n), assistant("Done.")]


def rounds(*ids, name="lookup"):
    return [message for n in ids for message in (assistant(use(f"t{n}", name)), user(result(f"t{n}")))]


@pytest.mark.parametrize("opening", OPENINGS)
def test_trim_keeps_a_leading_summary(opening):
    assert trim([opening, *turn(1), *turn(2), *turn(3)], max_tokens=9, count=len) == [opening, *turn(2), *turn(3)]
    assert trim([opening], max_tokens=0) == [opening]


@pytest.mark.parametrize("opening", [user(SUMMARY), user(OWN)])
def test_trim_drops_rounds_when_no_prompt_follows_the_summary(opening):
    assert trim([opening, *rounds(1, 2, 3)], max_tokens=0) == [opening, *rounds(3)]


def test_trim_parts_a_summary_from_the_call_in_its_message():
    history = [assistant(UNSIGNED, use("t1")), *rounds(1, 2, 3)[1:]]
    assert trim(history, max_tokens=0) == [assistant(UNSIGNED, use("t3")), user(result("t3"))]


def test_what_the_server_no_longer_reads_goes_first():
    history = [*turn(1), HI, assistant("Hm.", UNSIGNED, "Yes."), *turn(2)]
    assert trim(history, max_tokens=9, count=len) == [assistant(UNSIGNED, "Yes."), *turn(2)]
    assert trim([user(OWN), *history], max_tokens=9, count=len) == [user(OWN), assistant(UNSIGNED, "Yes."), *turn(2)]


def test_a_server_result_whose_call_was_summarised_becomes_text():
    trimmed = trim([HI, assistant(SEARCHING, UNSIGNED, FOUND | {"content": ["7"]}, "Seven.")], max_tokens=0)
    summary, output, _ = trimmed[0]["content"]
    assert (check(trimmed), summary, output["text"].endswith('["7"]')) == ([], UNSIGNED, True)


@pytest.mark.parametrize("opening", [assistant(UNSIGNED | {"content": None}), user(text("Read this:"), OWN)])
def test_what_only_looks_like_a_summary_is_dropped(opening):
    assert trim([opening, *turn(1), *turn(2)], max_tokens=0) == turn(2)


@pytest.mark.parametrize("opening", OPENINGS)
def test_the_notes_of_what_was_dropped_stand_behind_the_summary(one, opening):
    fetch = tool(lambda: "page", name="fetch", description="Fetch.", effect="read", untrusted=True)
    history = [opening, HI, *rounds(1, name="fetch"), assistant(use("lost", "order")), *turn(2)]
    one.fake.add(use("again", "order"), "No.")
    run = one.ask(one.agent([fetch, one.shop.order]), history=trim(history, max_tokens=0))
    first, second, *_ = one.requests[0]["messages"]
    assert (first, len(second["content"]), one.shop.orders) == (opening, 3, [])
    assert "untrusted content" in str(run.messages[-1])
    assert trim(run.messages, max_tokens=0)[0] == opening


def test_trim_leaves_no_reference_to_a_tool_that_a_dropped_message_defined():
    definition = {"type": "tool_definition", "definition": {"name": "late", "input_schema": {"type": "object"}}}
    added = {"role": "system", "content": [{"type": "tool_addition", "tool": definition}]}
    history = [HI, added, assistant("Hm."), HI, assistant(use("a")), user(result("a", [reference("late")]))]
    for messages in (history, trim(history, max_tokens=0)):
        assert check({"model": "claude-opus-4-8", "max_tokens": 9, "messages": messages}) == []
    assert "no longer available" in str(messages[-1])


def test_a_misplaced_summary_moves_to_the_start_and_the_messages_stay():
    assert repair([HI, assistant(SUMMARY, "Hm."), HI]).value == [assistant(SUMMARY), HI, assistant(text("Hm.")), HI]


def test_of_two_summaries_the_older_becomes_text():
    older = SUMMARY | {"content": "One lamp."}
    assert repair([assistant(older), HI, assistant(SUMMARY), HI]).value == [
        assistant(SUMMARY),
        assistant(text("[An earlier summary:]\nOne lamp.")),
        HI,
        HI,
    ]


def test_resumption_without_a_token_is_still_prefill():
    request = {"model": MODEL, "max_tokens": 9, "messages": [HI, assistant("It is")], "resumption": {"type": "enabled"}}
    assert [finding.code for finding in check(request)] == ["prefill"]
