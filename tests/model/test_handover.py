"""One model refuses partway through a reply, and another takes over."""

import anthropic
import pytest
from support import FOUND, MODEL, SEARCH, SEARCHING, THOUGHT, outcomes, text, use

from toolbound import history
from toolbound.testing import Reply

SECOND, THIRD = "claude-opus-4-8", "claude-opus-4-7"
SERVER_SIDE = {"betas": ["server-side-fallback-2026-07-01"], "fallbacks": "default"}
LATER_THOUGHT = THOUGHT | {"signature": "bGF0ZXI="}
REDACTED = {"type": "redacted_thinking", "data": "c2VhbGVk"}
CONNECTOR = {"type": "connector_text", "connector_text": "Next.", "signature": "c2lnbmVk"}
REMOTE = {"type": "mcp_tool_use", "id": "mcptoolu_1", "name": "find", "server_name": "shop", "input": {}}
REMOTE_RESULT = {"type": "mcp_tool_result", "tool_use_id": "mcptoolu_1", "content": [text("None.")]}
# The inputs differ, so the guard against a repeated write would let both through.
REFUSED, SERVED = use("t1", "order", qty=1), use("t2", "order", qty=2)


def handover(source=MODEL, target=SECOND):
    trigger = {"type": "refusal", "category": "cyber"}
    return {"type": "fallback", "from": {"model": source}, "to": {"model": target}, "trigger": trigger}


def refusal(*content, continued=False):
    details = {"type": "refusal", "category": "cyber", "fallback_credit_token": "credit"}
    return Reply(*content, stop_reason="refusal", stop_details=details | {"fallback_has_prefill_claim": continued})


def with_middleware(harness, *models):
    chain = [{"model": model} for model in models or [SECOND]]
    return harness.client(middleware=[anthropic.BetaRefusalFallbackMiddleware(chain)])


def assert_one_order(harness, run):
    assert (run.text, harness.shop.orders, outcomes(run)) == ("Done.", [("A", 2)], [("ok", None)])
    assert [block["tool_use_id"] for block in harness.requests[-1].results] == ["t2"]
    assert history.check(run.messages) == []


@pytest.mark.parametrize(
    ("ahead", "kept"),
    [
        pytest.param([REFUSED], [], id="call"),
        pytest.param([SERVED], [], id="identical call"),
        pytest.param([REFUSED | {"id": "t2"}], [], id="call with the same id"),
        pytest.param([REFUSED | {"input": '{"qty": '}], [], id="cut call"),
        pytest.param([THOUGHT, REDACTED, CONNECTOR, text("Well, "), REFUSED], [text("Well, ")], id="thinking and text"),
        pytest.param([SEARCHING, REMOTE], [], id="unanswered server calls"),
        pytest.param([REMOTE, REMOTE_RESULT, REFUSED], [REMOTE, REMOTE_RESULT], id="answered server call"),
        pytest.param([REFUSED, handover(), THOUGHT, use("t3", "order", qty=3)], [handover()], id="two handovers"),
    ],
)
def test_only_the_last_models_calls_are_run_and_sent_back(every, ahead, kept):
    served = [handover(), LATER_THOUGHT, text("Ordering."), SERVED]
    run = every.play([*ahead, *served], "Done.", tools=[every.shop.order, SEARCH], params=SERVER_SIDE)
    assert_one_order(every, run)
    assert every.requests[1]["messages"][1]["content"] == [*kept, *served]


@pytest.mark.parametrize(
    ("reply", "stored"),
    [
        pytest.param([SEARCHING, handover(), FOUND], [SEARCHING, handover(), FOUND], id="the refused model's"),
        pytest.param([SEARCHING, handover(), SEARCHING, FOUND], [handover(), SEARCHING, FOUND], id="its own"),
    ],
)
def test_a_server_result_past_the_handover_keeps_one_call(every, reply, stored):
    run = every.play([*reply, "Done."], tools=[SEARCH], params=SERVER_SIDE)
    assert run.messages[1]["content"] == [*stored, text("Done.")]


def test_the_next_model_may_answer_without_the_call(every):
    run = every.play(Reply(REFUSED, handover(), "No need.", stop_reason="end_turn"), params=SERVER_SIDE)
    assert (run.text, run.calls, every.shop.orders) == ("No need.", [], [])


def test_a_reply_with_nothing_left_but_the_handover_is_not_stored(every):
    run = every.play(Reply(THOUGHT, REFUSED, handover(), stop_reason="end_turn"), "Done.", params=SERVER_SIDE)
    replies = [message["content"] for message in run.messages if message["role"] == "assistant"]
    assert (replies, every.shop.orders) == ([[text("Done.")]], [])


@pytest.mark.parametrize(
    "refused",
    [REFUSED, REFUSED | {"id": "t2"}, REFUSED | {"input": '{"qty": '}],
    ids=["call", "call with the same id", "cut call"],
)
def test_through_the_middleware_a_write_is_made_once(every, refused):
    script = refusal(THOUGHT, "Well, ", refused), [LATER_THOUGHT, SERVED], "Done."
    run = every.play(*script, client=with_middleware(every))
    assert_one_order(every, run)
    assert [request["model"] for request in every.requests] == [MODEL, SECOND, MODEL]
    # The middleware passes a refused reply on only if it is streamed.
    assert run.messages[1]["content"] == [*[text("Well, ")] * every.streamed, handover(), LATER_THOUGHT, SERVED]


def test_through_a_chain_of_models_a_write_is_made_once(every):
    script = refusal(REFUSED), refusal(use("t3", "order", qty=3)), SERVED, "Done."
    run = every.play(*script, client=with_middleware(every, SECOND, THIRD))
    assert_one_order(every, run)
    assert run.messages[1]["content"] == [handover(), handover(SECOND, THIRD), SERVED]


def test_nothing_runs_if_every_model_refuses(every):
    run = every.play(refusal(REFUSED), refusal(SERVED), client=with_middleware(every))
    assert (run.reason, every.shop.orders) == ("refused", [])


def test_nothing_runs_from_either_model_if_the_second_breaks_off(every):
    script = refusal(REFUSED), Reply(use("t3", "order", qty=3), cut="drop"), SERVED, "Done."
    assert_one_order(every, every.play(*script, client=with_middleware(every)))


def test_an_answer_that_the_next_model_continues_is_whole(every):
    run = every.play(["[1, ", handover(), "2]"], output=list[int], params=SERVER_SIDE)
    assert (run.text, run.output) == ("[1, 2]", [1, 2])
