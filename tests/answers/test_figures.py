"""Figures that an answer has worked out, and figures that are no longer fresh."""

import pytest

from toolbound import ToolError, tool
from toolbound.testing import call

FLIGHT = {
    "legs": [{"price": 140}, {"price": 115}],
    "bag": 53,
    "fee": 17.5,
    "at": "20:30:00",
    "card": "gift_card_7091239",
}


def check(run, name):
    return next(each for each in run.verify().checks if each.name == name)


@pytest.mark.parametrize(
    ("answers", "says"),
    [
        (["It is $140 and $53, so $193."], "193 = 53 + 140"),
        (["The total is $193: $140 and $53."], "193 = 140 + 53"),
        (["从 140 元降到 53 元，省了 87 元。"], "87 = 140 - 53"),
        (["A bag is $53.", "That is $106 for both."], "106 = 2 × 53"),
        (["$140, $53 and $17.50 make $210.50."], "210.50 = 17.50 + 53 + 140"),
        (["Both legs cost $255."], "255 = 140 + 115"),
        (["It leaves at 8:30 PM."], "holds 8, 30"),
        (["I used the card ending in 1239."], "holds 1239"),
        (["用了尾号1239的卡，即礼品卡 7091239。"], "holds 1239, 7091239"),
        (["It is $140 and $53, so $194."], None),
        (["It is $193."], None),
        (["It is $141 and $53, so $194."], None),
        (["It costs $1239."], None),
        (["There are 8 seats."], None),
    ],
)
def test_a_figure_may_be_worked_out_from_those_that_are_stated(one, answers, says):
    agent, run = one.agent([tool(lambda: FLIGHT, name="flight", description="Read.", effect="read")]), None
    one.fake.add(call("flight"), *answers)
    for _ in answers:
        run = agent.run("How much?", after=run)
    found = check(run, "figures")
    assert found.status == ("ok" if says else "failed") and (says or "") in found.message


@pytest.mark.parametrize(
    ("sku", "answer", "is_fresh"),
    [
        ("A", "现在的库存为 7", False),
        ("A", "库存还有7件。", False),
        ("A", "The lookup failed. There are 7 in stock.", False),
        ("A", "It was 7 before, and is still 7 now.", False),
        ("A", '{"stock": 7}', False),
        ("A", "The lookup failed; last time it was 7.", True),
        ("A", "查询失败，上次查到的库存是 7。", True),
        ("A", "Here is what I saw earlier:\n- Stock: 7", True),
        ("A", "There are 7, but that may be out of date.", True),
        ("A", "The lookup failed with 503. Please try again in 5 minutes.", True),
        ("A", "The lookup failed. 我们支持 7 天无理由退货。", True),
        ("B", "A has 7 in stock, and I cannot see B now.", True),
    ],
)
def test_an_earlier_figure_is_not_current_after_its_read_has_failed(one, sku, answer, is_fresh):
    results = iter([{"stock": 7}])

    @tool(effect="read")
    def stock(sku: str) -> dict:
        """Read."""
        if result := next(results, None):
            return result
        raise ToolError("HTTP 503")

    agent = one.agent([stock], check=())
    one.fake.add(call("stock", sku="A"), "7.", call("stock", sku=sku), answer)
    run = agent.run("And now?", after=agent.run("Stock?"))
    assert check(run, "freshness").status == ("ok" if is_fresh else "failed")
