"""A write was made, and the answer gives another amount for it."""

import pytest
from support import Harness

from toolbound import tool
from toolbound.testing import call

TOOLS = [
    tool(lambda amount, quantity=1, said="ok": said, name="refund", description="Refund.", approval=False),
    tool(lambda amount_cents: "ok", name="charge", description="Charge.", approval=False),
    tool(lambda order: "ok", name="cancel_order", description="Cancel.", approval=False),
    tool(lambda: {"total": 200}, name="get_order", description="Read.", effect="read"),
]
REFUND, READ = call("refund", amount=20), call("get_order")


@pytest.fixture(scope="module")
def play():
    with Harness("sync-json") as one:
        agent = one.agent(TOOLS)
        one.fake._then = "Sent back."

        def play(*replies, after=None):
            one.fake.add(*replies)
            return agent.run("Refund me 200.", after=after)

        play.requests = one.fake.requests
        yield play


@pytest.mark.parametrize(
    ("calls", "answer"),
    [
        ([REFUND], "I refunded 200."),
        ([READ, REFUND], "I have refunded you $200 for order A-1."),
        ([REFUND], "Your refund of **$2,000.00** has been processed."),
        ([REFUND], "$200 has been refunded to your card."),
        ([REFUND], "I've issued a $200 refund."),
        ([call("refund", amount="20.00")], "已为您退款200元。"),
        ([REFUND], "200元已退回您的账户。"),
        ([call("charge", amount_cents=2000)], "I charged 200 dollars."),
    ],
)
def test_another_amount_is_sent_back(play, calls, answer):
    assert play(*calls, answer).text == "Sent back."
    assert "was for another amount" in str(play.requests[-1]["messages"][-1])


@pytest.mark.parametrize(
    ("calls", "answer"),
    [
        ([REFUND], "I refunded $20.00."),
        ([call("refund", amount=-19.99)], "I refunded $20."),
        ([call("charge", amount_cents=2000)], "I charged $20."),
        ([REFUND, call("refund", amount=30)], "I refunded $50."),
        ([call("refund", amount=20, quantity=10)], "I refunded $200."),
        ([call("refund", amount=20, said="Refunded 24 with tax.")], "I refunded $24."),
        ([REFUND, READ], "I refunded $200."),
        ([REFUND, call("cancel_order", order="A-1")], "I refunded $200."),
        ([REFUND], "I refunded ¥143, which is $20."),
        ([REFUND], "Your $200 order has been refunded."),
        ([REFUND], "Your order of $200 has been refunded."),
        ([REFUND], "Order 4711 has been refunded."),
        ([call("refund", amount=20, said="Order #4711")], "I refunded 4711."),
        ([REFUND], "I refunded 2 items."),
        ([REFUND], "I refunded 10%."),
        ([REFUND], "I refunded your $200 order in part."),
        ([REFUND], "I have refunded it, and your balance is $200."),
        ([REFUND], "It was refunded 3 minutes ago."),
        ([REFUND], "You were charged $200, and I have refunded the fee."),
        ([REFUND], "已为您退款2件商品。"),
    ],
)
def test_a_figure_that_may_be_right_passes(play, calls, answer):
    assert play(*calls, answer).text == answer


@pytest.mark.parametrize("answer", ["I refunded $180.", "I have refunded $200."])
def test_an_earlier_turns_write_counts(play, answer):
    assert play(REFUND, answer, after=play(call("refund", amount=180), "Done.")).text == answer
