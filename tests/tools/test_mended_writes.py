"""A mended input is never another write than the one that was meant, and shows no more than the one that was sent."""

from typing import Annotated

import pytest
from pydantic import BaseModel, Field
from support import outcomes

from toolbound import tool
from toolbound.testing import call

INVALID = ("invalid", "invalid_input")
NOTE = "The patient has been HIV positive since March, and takes dolutegravir daily. " * 2


class FullRefund(BaseModel):
    order: str


class PartRefund(FullRefund):
    amount: int


def test_a_null_in_a_required_field_picks_no_other_branch(one):
    @tool
    def refund(what: FullRefund | PartRefund) -> None:
        """Refund."""

    assert outcomes(one.play(call("refund", what={"order": "A", "amount": None}), "No.", tools=[refund])) == [INVALID]


@pytest.mark.parametrize(
    ("amount", "outcome"), [("1e999", INVALID), ("9007199254740993", INVALID), ("7", ("ok", None))]
)
def test_a_quoted_number_is_refused_if_a_float_cannot_hold_it(one, amount, outcome):
    @tool
    def pay(amount: float) -> None:
        """Pay."""

    assert outcomes(one.play(call("pay", amount=amount), "Done.", tools=[pay])) == [outcome]


def test_a_null_in_an_edit_runs_no_default_that_was_not_shown(one, journal):
    @tool(approval=True)
    def refund(amount: int = 500) -> None:
        """Refund."""

    agent = one.agent([refund], journal=journal)
    one.fake.add(call("refund", amount=5))
    run = agent.run("Refund.")
    agent.approve(run.id, run.pending[0].id, by="ops", input={"amount": None})
    assert agent.resume(run.id).pending[0].arguments == {"amount": 500}


def test_an_external_read_is_handed_out_mended(one, journal):
    @tool(effect="read", external=True)
    def locate(precise: bool, times: int = 1) -> None:
        """Locate."""

    run = one.play(call("locate", precise="false", times=None), tools=[locate], journal=journal)
    assert run.pending[0].arguments == {"precise": False, "times": 1}


def test_a_sensitive_value_that_an_error_would_cut_or_respell_is_not_logged(one, caplog):
    class Row(BaseModel):
        note: str = Field(max_length=10)

    @tool(sensitive=["note", "salary"], effect="read")
    def save(note: str = "", salary: float = 0, short: Annotated[str, Field(max_length=10)] = "") -> None:
        """Save."""
        Row(note=note)
        raise RuntimeError(f"{salary} is too high")

    calls = [call("save", note=NOTE), call("save", salary="98765.50"), call("save", short=NOTE)]
    run = one.play(calls, "No.", tools=[save])
    assert "*** is too high" in caplog.text and "The patient" not in caplog.text
    assert "a text of 154 characters" in run.calls[2].result
