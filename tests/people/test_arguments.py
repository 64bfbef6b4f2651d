"""What was approved is what runs."""

import dataclasses
import uuid
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator
from pydantic.json_schema import SkipJsonSchema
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


def paying(kind, paid, **options):
    def pay(order):
        paid.append(order)

    pay.__annotations__ = {"order": kind}
    return tool(pay, description="Pay.", approval=True, **options)


class Transfer(BaseModel):
    payee: str
    key: uuid.UUID = Field(default_factory=uuid.uuid4)
    label: str = Field(default_factory=lambda data: f"to {data['payee']}")
    iban: str | None = None

    @model_validator(mode="after")
    def look_up(self):
        self.iban = f"IBAN of {self.payee}"
        return self


def test_what_is_derived_from_an_edit_is_derived_again_and_shown(one, journal, paid):
    agent = one.agent([paying(Transfer, paid)], journal=journal)
    one.fake.add(call("pay", order={"payee": "alice"}), "Paid.")
    run = approved(agent, agent.run("Pay."), input={"order": {"payee": "bob"}})
    shown = run.pending[0].arguments["order"]
    assert (shown["iban"], shown["label"], paid) == ("IBAN of bob", "to bob", [])
    approved(agent, run)
    assert [order.model_dump(mode="json") for order in paid] == [shown]


class Hidden(BaseModel, frozen=True):
    made: SkipJsonSchema[uuid.UUID] = Field(default_factory=uuid.uuid4)


class Aliased(BaseModel):
    made: uuid.UUID = Field(default_factory=uuid.uuid4, validation_alias="requestId")


class Stamped(BaseModel):
    made: datetime | None = None

    @model_validator(mode="after")
    def stamp(self):
        self.made = datetime.now()
        return self


class Resolved(BaseModel):
    made: Annotated[str, BeforeValidator(lambda given: uuid.uuid4().hex)]


@dataclasses.dataclass
class Plain:
    made: str = dataclasses.field(init=False, default_factory=lambda: uuid.uuid4().hex)


@pytest.mark.parametrize("kind", [Hidden, Aliased, Stamped, Resolved, Plain])
def test_a_value_that_is_made_anew_each_time_runs_as_it_was_shown(one, journal, paid, kind):
    agent = one.agent([paying(list[kind], paid)], journal=journal)
    one.fake.add(call("pay", order=[{"made": "new"} if kind is Resolved else {}]), "Paid.")
    run = agent.run("Pay.")
    (shown,) = run.pending[0].arguments["order"][0].values()
    assert outcomes(approved(agent, run)) == [OK]
    assert (type(paid[0][0]), str(paid[0][0].made).replace(" ", "T")) == (kind, shown)


def test_a_typed_number_is_known_in_any_spelling(one, journal):
    @tool(approval=True)
    def pay(amount: Decimal, memo: Annotated[str, AfterValidator(str.strip)] = "") -> None:
        """Pay."""

    agent = one.agent([pay], journal=journal)
    one.fake.add(call("pay", amount=20), "Paid.")
    assert outcomes(approved(agent, agent.run("Pay."), input={"amount": 12})) == [OK]


@pytest.mark.parametrize(("second", "outcome"), [(True, OK), ({"order": 500}, ("denied", "not_authorized"))])
@pytest.mark.parametrize("is_stored", [False, True])
def test_an_approver_function_is_asked_again_after_a_refused_edit(one, journal, paid, is_stored, second, outcome):
    pay, answers, asked = (
        paying(int, paid, authorize=lambda ctx, args: args["order"] < 100),
        [{"order": 500}, second],
        [],
    )

    def approver(ctx, call):
        asked.append((call.input, "not_authorized" in str(call.cause)))
        return answers.pop(0)

    run = one.play(
        call("pay", order=50), "Done.", tools=[pay], approver=approver, journal=journal if is_stored else None
    )
    assert asked == [({"order": 50}, False), ({"order": 50}, True)]
    assert (outcomes(run), paid) == ([outcome], [50] if outcome == OK else [])


def test_an_edit_may_give_an_object_as_a_json_string(one, journal, paid):
    agent = one.agent([paying(dict[str, Rounded], paid)], journal=journal)
    one.fake.add(call("pay", order={"amount": 500}), "Paid.")
    approved(agent, agent.run("Pay."), input={"order": '{"amount": 1000}'})
    assert paid == [{"amount": 1000}]
