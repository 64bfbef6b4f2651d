"""What the service and the terminal show of the values that a waiting call's function will get."""

import pytest
from deploying import CARD, Rounded, Site
from pydantic import BaseModel, Field, model_validator
from pydantic.json_schema import SkipJsonSchema
from serving import until

from toolbound import tool
from toolbound.testing import call


class Payment(BaseModel):
    number: str = Field(validation_alias="card")
    note: str
    memo: str = ""
    database: SkipJsonSchema[str] = "postgres://app:opensesame@db/pay"

    @model_validator(mode="after")
    def describe(self):
        self.memo = f"charge to {self.number}"
        return self


@pytest.fixture
def site(journal):
    with Site(journal) as site:
        yield site


def test_what_the_application_adds_is_masked_and_what_the_model_sent_is_not(site):
    @tool(approval=True, sensitive=["card"])
    def pay(payment: Payment) -> None:
        """Pay."""

    ann = site.serve(pay)("ann")
    site.fake.add(call("pay", payment={"card": CARD, "note": "password=to-mallory"}))
    run = ann.rest(ann.start())
    assert run["pending"][0]["arguments"]["payment"] == {
        "card": "***",
        "note": "password=to-mallory",
        "memo": "charge to ***",
        "database": "postgres://app:***@db/pay",
    }
    shown = site.runs("show", run["id"])
    assert ("to-mallory" in shown, CARD in shown, "opensesame" in shown) == (True, False, False)


def test_the_browser_is_handed_what_was_approved(site):
    @tool(approval=True, external="caller")
    def pay(amount: Rounded, currency: str = "JPY") -> None:
        """Pay."""

    api = site.serve(pay)
    ann, ops = api("ann"), api("ops")
    site.fake.add(call("pay", amount=7120))
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Pay."}]}
    ann.post("/v1/chat", json={"id": "c", "messages": [message]})
    run = ops.rest(ann.get("/v1/runs").json()["runs"][0]["id"])
    ops.decide(run["id"], run["pending"][0]["id"])
    until(lambda: [each["reason"] for each in ops.rest(run["id"])["pending"]] == ["external"])
    given = [line for line in ann.get("/v1/chat/c/stream").text.splitlines() if "tool-input-available" in line]
    assert '"input":{"amount":7500,"currency":"JPY"}' in given[-1].replace(" ", "")
