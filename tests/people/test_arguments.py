"""What was approved is what runs."""

import uuid
from datetime import date
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field
from support import outcomes

from toolbound import tool
from toolbound.testing import call

OK = ("ok", None)
Rounded = Annotated[int, AfterValidator(lambda amount: -(-amount // 500) * 500)]


@pytest.fixture
def paid():
    return []


@pytest.fixture
def deploy(one, journal, paid):
    def agent(default="JPY", **options):
        @tool(approval=True)
        def pay(amount: Rounded, currency: str = default) -> str:
            """Pay the supplier."""
            paid.append((amount, currency))
            return "paid"

        return one.agent([pay], **{"journal": journal} | options)

    return agent


def approved(agent, run, **options):
    agent.approve(run.id, run.pending[0].id, by="ops", **options)
    return agent.resume(run.id)


def test_the_approver_sees_what_validators_and_defaults_make_of_the_input(one, deploy, paid):
    one.fake.add(call("pay", amount=7120), "Paid.")
    run = deploy().run("Pay.")
    (waiting,) = deploy().get(run.id).pending
    assert (waiting.input, waiting.arguments) == ({"amount": 7120}, {"amount": 7500, "currency": "JPY"})
    assert (outcomes(approved(deploy(), run)), paid) == ([OK], [(7500, "JPY")])


@pytest.mark.parametrize("approves_after_the_deploy", [False, True])
def test_the_call_waits_again_if_a_deploy_changes_them(one, deploy, paid, approves_after_the_deploy):
    one.fake.add(call("pay", amount=7120), "Paid.")
    run = deploy().run("Pay.")
    deploy("USD" if approves_after_the_deploy else "JPY").approve(run.id, run.pending[0].id, by="ops")
    run = deploy("USD").resume(run.id)
    (again,) = run.pending
    assert (again.arguments["currency"], "not those that were approved" in again.cause, paid) == ("USD", True, [])
    assert (outcomes(approved(deploy("USD"), run)), paid) == ([OK], [(7500, "USD")])


@pytest.mark.parametrize(
    ("edit", "shown_again"),
    [
        ({"amount": 1000, "currency": "EUR"}, None),
        ({"amount": 7400, "currency": "CNY"}, None),
        ({"amount": 1001, "currency": "CNY"}, {"amount": 1500, "currency": "CNY"}),
        ({"amount": 1000}, {"amount": 1000, "currency": "JPY"}),
    ],
)
def test_an_edit_waits_again_only_for_a_value_that_was_neither_typed_nor_shown(one, deploy, paid, edit, shown_again):
    one.fake.add(call("pay", amount=7120, currency="CNY"), "Paid.")
    run = approved(agent := deploy(), agent.run("Pay."), input=edit)
    assert [each.arguments for each in run.pending] == ([shown_again] if shown_again else [])
    if shown_again:
        assert (outcomes(approved(agent, run)), paid) == ([OK], [tuple(shown_again.values())])


def test_an_approver_function_sees_them_and_is_asked_again_after_an_edit_that_was_changed(one, deploy, paid):
    seen = []

    def approver(ctx, call):
        seen.append(call.arguments["amount"])
        return {"amount": 1001}

    one.fake.add(call("pay", amount=7120), "Paid.")
    deploy(journal=None, approver=approver).run("Pay.")
    assert (seen, paid) == ([7500, 1500], [(1500, "JPY")])


class Line(BaseModel):
    sku: str = Field(alias="SKU")
    key: uuid.UUID = Field(default_factory=uuid.uuid4)
    margin: float = Field(0.3, exclude=True)
    tags: set[str] = {"b", "a", "c"}


@pytest.mark.parametrize("edit", [None, {"lines": [{"SKU": "B"}], "day": "2027-01-02"}])
def test_a_default_that_differs_each_time_runs_as_it_was_shown(one, journal, edit):
    got = []

    @tool(approval=True)
    def book(lines: list[Line], day: date) -> str:
        """Book."""
        got.extend(lines)
        return "booked"

    agent = one.agent([book], journal=journal)
    one.fake.add(call("book", lines=[{"SKU": "A"}], day="2027-01-01"), "Booked.")
    run = agent.run("Book.")
    (shown,) = run.pending[0].arguments["lines"]
    assert outcomes(approved(agent, run, input=edit)) == [OK]
    assert shown == {"SKU": "A", "key": str(got[0].key), "margin": 0.3, "tags": ["a", "b", "c"]}
