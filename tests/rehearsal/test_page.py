"""A rehearsal's page has the changed cases first, old beside new, and nothing that it should not show."""

import re

import pytest

from toolbound import tool
from toolbound._runtime.rehearsal.page import page
from toolbound.testing import HttpError, call

CARD, MARKUP = "6222020200112233445", "<img src=x onerror=alert(1)>"


@tool(effect="read")
def get_order(order: str) -> dict:
    """Look up an order."""
    return {"order": order, "paid": 300, "note": MARKUP}


@tool(effect="write", sensitive=["card"])
def refund(order: str, amount: int, card: str) -> str:
    """Refund an order."""
    return f"{amount} went to {card}"


@pytest.fixture
def report(one, journal):
    agent = one.agent([get_order, refund], journal=journal)
    lookup, runs = call("get_order", order="A-101"), []
    for prompt in ("A-101 到了吗？", f"水壶漏水，请退 A-101 到 {CARD}。{MARKUP}", "再退一次。"):
        one.fake.add(lookup, call("refund", order="A-101", amount=300, card=CARD), "已退款 300 元。")
        runs.append(one.ask(agent, prompt))
    one.fake.add(call("refund", order="A-101", amount=300, card=CARD), "退好了。")
    one.fake.add(lookup, call("refund", order="A-101", amount=30, card=CARD), HttpError(401))
    found = one.agent([get_order, refund]).rehearse(runs)
    found.stranded.append(f"run_1: {MARKUP} waits, and its tool is gone")
    return found


def test_changed_cases_come_first_with_the_value_marked_on_both_sides(report):
    html = page(report)
    assert [case.verdict for case in report.cases] == ["same", "changed", "unsure"]
    assert re.findall(r'class="state \w+">(\w+)', html) == ["changed", "unsure", "same"]
    assert re.findall(r"class=marked>(\w+)", html) == ["300", "30"]
    assert "could not be played" in html and "A deploy would strand" in html


def test_it_is_masked_and_text_stays_text(report):
    html = page(report)
    assert (CARD in html, "<img" in html, "<script" in html, "&lt;img" in html) == (False, False, False, True)


def test_a_field_that_only_the_candidate_calls_sensitive_is_masked(one, journal):
    @tool(approval=True)
    def pay(account: str) -> None:
        """Pay."""

    @tool(name="pay", approval=True, sensitive=["account"])
    def stricter(account: int) -> None:
        """Pay."""

    one.fake.add(call("pay", account=f"DE{CARD}"), "I will not.")
    run = one.ask(one.agent([pay], journal=journal), f"Pay to DE{CARD}.")
    html = page(one.agent([stricter], journal=journal).rehearse(run))
    assert (CARD in html, "no longer fits" in html, "Pay to ***" in html) == (False, True, True)
