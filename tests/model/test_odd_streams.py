"""Streams as gateways and local servers send them."""

import pytest
from support import THOUGHT, Harness, text, use
from wire import DONE, delta, error, order, play, say, sse, start, stop, whole

from toolbound import Retrying, TextDelta


@pytest.fixture(params=["sync-stream", "async-stream"])
def streaming(request):
    with Harness(request.param) as harness:
        yield harness


@pytest.mark.parametrize("head", ["", "event: message\n", "event:\n", "id: 1\n"])
def test_events_without_names_are_read(streaming, head):
    noise = ": hello\n\n", "data: keep-alive\n\n", "data:\n\n", {"type": "ping"}, {"cost": "0"}
    first = [*whole(*order("a", '{"qty": 3}'), *noise, stop(), reason="tool_use"), "data: [DONE]\n\n"]
    run, _ = play(streaming, sse(first, head), sse(whole(*say("Lisbon.")), head))
    assert (run.text, streaming.shop.orders, TextDelta("Lisbon.") in streaming.events) == ("Lisbon.", [("A", 3)], True)


@pytest.mark.parametrize(
    ("event", "requests"),
    [
        (error("No.", "overloaded_error"), 3),
        (error("No."), 1),
        ({"error": {"message": "No."}}, 3),
        ({"error": "No."}, 3),
    ],
)
def test_an_error_without_a_name_is_an_error(streaming, event, requests):
    run, wire = play(streaming, sse(whole(*order("a", "{}"), stop(), event, reason="tool_use"), ""))
    assert (run.error.message, len(wire.bodies), streaming.shop.orders) == ("No.", requests, [])


@pytest.mark.parametrize(
    "events",
    [
        whole(*order("a", "{}"), stop(), reason="tool_use")[:-1],
        whole(*order("a", '{"qty": 1'), 'data: {"type": "cont\n\n', delta("input_json", partial_json="}"), stop()),
        whole(start(use("a", "order")), *order("b", '{"qty": 1}'), stop(), reason="tool_use"),
        whole(*order("a", '{"note": '), *order("a", '{"qty": 1}'), stop(), reason="tool_use"),
    ],
    ids=["no end", "a garbled piece", "input of either call", "one call started twice"],
)
def test_a_stream_that_leaves_doubt_runs_nothing(streaming, events):
    run, _ = play(streaming, sse(events, ""))
    assert (run.error.type, streaming.shop.orders) == ("broken_reply", [])


THINK = [
    start({"type": "thinking", "thinking": ""}),
    delta("thinking", thinking=THOUGHT["thinking"]),
    delta("signature", signature=THOUGHT["signature"]),
    stop(),
]


@pytest.mark.parametrize(
    ("events", "content"),
    [
        ([*say("a")[:-1], *THINK, *say("b", 1)], [text("a"), THOUGHT, text("b")]),
        ([*THINK, *say("a")], [THOUGHT, text("a")]),
        ([*say("a"), *say("b", 1), *say("c")], [text("a"), text("b"), text("c")]),
        ([*say("a")[:-1], *say("b")], [text("a"), text("b")]),
        ([*THINK[:2], *say("a")[:-1], *THINK[2:]], [THOUGHT, text("a")]),
        ([*say("b", 1), *say("a")], [text("a"), text("b")]),
    ],
)
def test_blocks_at_one_index_are_all_kept_in_order(streaming, events, content):
    run, _ = play(streaming, sse(whole(*events)))
    assert run.messages[-1]["content"] == content


ONE, TWO = order("a", '{"qty": 1}'), order("b", '{"qty": 2}')


@pytest.mark.parametrize(
    ("events", "quantities"),
    [
        ([*say("Ordering."), *ONE, stop(), *TWO, stop()], [1, 2]),
        ([*ONE, *TWO, stop()], [1, 2]),
        ([*ONE, stop(), *ONE, stop()], [1]),
        ([*ONE, stop(), *order("a", '{"qty": 2}'), stop()], [1]),
        ([*TWO, *order("a", '{"qty": 1'), stop()], [2]),
        ([*order("a", '{"qty": 1'), *TWO, stop()], []),
        ([start(use("a", "order")), *say("Hm.")], []),
    ],
    ids=[
        "stopped",
        "not stopped",
        "repeated",
        "another write under one id",
        "cut",
        "behind a cut one",
        "another block's stop",
    ],
)
def test_of_the_calls_at_one_index_the_whole_ones_run(streaming, events, quantities):
    run, _ = play(streaming, sse(whole(*events, reason="tool_use")), DONE)
    assert (run.text, [qty for _, qty in streaming.shop.orders]) == ("Done.", quantities)


@pytest.mark.parametrize(
    "unfinished",
    [
        say("It is 1", 1)[:2],
        [start(use("a", "order"), 1), delta("input_json", 1, partial_json='{"qty": 1}')],
        [start(use("a", "order", qty=1), 1)],
    ],
    ids=["text", "call", "call with its input at the start"],
)
def test_a_block_that_is_marked_incomplete_is_dropped(streaming, unfinished):
    events = *say("Well. "), *unfinished, stop(1) | {"incomplete": True}, *say("It is 19.", 1)
    run, _ = play(streaming, sse(whole(*events)))
    assert (run.messages[-1]["content"], run.calls) == ([text("Well. "), text("It is 19.")], [])
    shown = ""
    for event in streaming.events:
        shown = "" if isinstance(event, Retrying) else shown + (event.text if isinstance(event, TextDelta) else "")
    assert shown == run.text
