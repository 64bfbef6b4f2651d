"""A write was made, and the answer gives another amount for it."""

import pytest
from support import Harness

from toolbound import Tool, tool
from toolbound.testing import call

ANY_INPUT = {"description": "Do it.", "input_schema": {"type": "object"}}
TOOLS = [
    tool(lambda amount, quantity=1, said="ok": said, name="refund", description="Refund.", approval=False),
    Tool.from_schema(ANY_INPUT | {"name": "refund_items"}, lambda input: "ok", approval=False),
    Tool.from_schema(ANY_INPUT | {"name": "update_baggages"}, lambda input: "ok", approval=False),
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
        ([call("refund_items", order_id=4711, amount=20, currency="usd", why="2 were late")], "I refunded $50."),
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
        ([READ, REFUND], "I have partially refunded your payment of $200."),
        ([READ, REFUND], "I've refunded part of the $200 charge."),
        ([REFUND], "I refunded $15 to your card and $5 to your gift card."),
        ([REFUND], "I refunded $15 to your card. The rest went to your gift card."),
        ([REFUND], "I refunded $5 for each shirt."),
        ([REFUND], "I refunded $21.60, including tax."),
        ([REFUND, call("refund", amount=30), call("refund", amount=45)], "I refunded $65 for the shirts."),
        ([call("refund", amount=1250)], "I refunded €1.250,00."),
        ([call("refund", amount=19.75)], "已为您退款19元7角5分。"),
        ([call("refund", amount=19.75)], "I refunded 19 dollars and 75 cents."),
        ([call("refund_items", amount=20, currency="USD")], "已为您退款143元。"),
        ([call("refund_items", amount=100, shipping=8)], "I refunded $108."),
        ([call("refund_items", fee_amount=10)], "I refunded $190."),
        ([call("refund_items", amount=50, amount_type="percent")], "I refunded $100."),
        ([call("refund_items", items=[{"amount": 20, "quantity": 3}])], "I refunded $60."),
        ([call("update_baggages", total_baggages=2)], "I've charged $50 to your card for the extra bag."),
        ([READ, call("charge", amount_cents=5000)], "已完成支付。您上个月已支付200元。"),
    ],
)
def test_a_figure_that_may_be_right_passes(play, calls, answer):
    assert play(*calls, answer).text == answer


@pytest.mark.parametrize("answer", ["I refunded $180.", "I have refunded $200."])
def test_an_earlier_turns_write_counts(play, answer):
    assert play(REFUND, answer, after=play(call("refund", amount=180), "Done.")).text == answer
