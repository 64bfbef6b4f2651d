import dataclasses
import datetime
import enum
import threading
from typing import Annotated, Literal

import pydantic
import pytest
from support import FOUND, SEARCH, SEARCHING

from toolbound import DefinitionError, Limits, NoAnswer, Retrying
from toolbound.testing import Reply, call


class Stock(pydantic.BaseModel):
    left: Annotated[int, pydantic.Field(ge=0)]
    counted: datetime.date


@dataclasses.dataclass
class City:
    name: str


class Tree(pydantic.BaseModel):
    branches: list["Tree"]


GOOD = '{"left": 7, "counted": "2026-12-25"}'
STOCK = Stock(left=7, counted=datetime.date(2026, 12, 25))


def test_a_typed_answer_comes_alongside_tools(every):
    run = every.play(["Checking.", call("lookup")], GOOD, output=Stock, params={"output_config": {"effort": "low"}})
    assert (run.output, run.text) == (STOCK, GOOD)
    for request in every.requests:
        assert (len(request["tools"]), request["output_config"]["effort"]) == (2, "low")
        assert request["output_config"]["format"]["schema"]["required"] == ["left", "counted"]


@pytest.mark.parametrize(("kind", "text", "value"), [(list[City], '[{"name": "北京"}]', [City("北京")]), (int, "0", 0)])
def test_other_types_work(one, kind, text, value):
    assert one.play(text, output=kind).output == value


@pytest.mark.parametrize(
    ("bad", "says"),
    [
        (GOOD.replace("7", "-1"), "left: -1 is less than the minimum"),
        (GOOD.replace("7", "true"), "left: expected integer"),
        ("Seven.", "answer: it is not JSON"),
    ],
)
def test_the_model_gets_a_second_try_and_no_third(both, bad, says):
    assert both.play(bad, GOOD, output=Stock).output == STOCK
    assert (says in both.told(), any(isinstance(event, Retrying) for event in both.events)) == (True, both.streamed)
    run = both.play(bad, times=5, output=Stock)
    assert (run.reason, run.rounds, run.error.type) == ("protocol", 2, "invalid_output")
    with pytest.raises(NoAnswer, match=says):
        _ = run.output


class Level(enum.Enum):
    HIGH = "high"


class Alarm(pydantic.BaseModel):
    kind: Literal["alarm"]
    levels: list[Level | None]


class Remark(pydantic.BaseModel):
    kind: Literal["remark"]
    levels: list[str]


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (Level, '"High"', Level.HIGH),
        (list[Literal["mb", "MB", "kb"]], '["MB", "KB"]', ["MB", "kb"]),
        (Alarm | Remark, '{"kind": "Alarm", "levels": [null, "HIGH"]}', Alarm(kind="alarm", levels=[None, "high"])),
        (Alarm | Remark, '{"kind": "Remark", "levels": ["HIGH"]}', Remark(kind="remark", levels=["HIGH"])),
    ],
)
def test_an_enum_may_differ_in_case(one, kind, text, value):
    assert one.play(text, output=kind).output == value


@pytest.mark.parametrize("kind", [Literal["high", "HIGH"], Level | Literal["HIGH"], Literal["low"]])
def test_an_enum_is_not_guessed(one, kind):
    assert one.play('"High"', times=2, output=kind).error.type == "invalid_output"


def test_a_cut_answer_and_a_broken_validator_give_no_output(one, caplog):
    assert one.play(Reply("7", stop_reason="max_tokens"), output=int).reason == "truncated"
    run = one.play("7", "7", output=Annotated[int, pydantic.AfterValidator(lambda n: {}[n])])
    assert (run.reason, "KeyError" in caplog.text, "KeyError" in one.told()) == ("protocol", True, False)


def test_a_stored_run_gets_the_agents_type(both, journal):
    run = both.play(GOOD, output=Stock, journal=journal)
    assert both.wait(both.agent(output=Stock, journal=journal).get(run.id)).output == STOCK
    assert both.wait(both.agent(journal=journal).get(run.id)).output is None
    with pytest.raises(NoAnswer, match="does not fit"):
        _ = both.wait(both.agent(output=City, journal=journal).get(run.id)).output


@pytest.mark.parametrize("kind", [Tree, dict[str, int], object(), {"type": "object"}, "Stock", STOCK])
def test_a_type_that_the_api_cannot_take_is_refused(one, kind):
    with pytest.raises(DefinitionError, match="output"):
        one.agent(output=kind)


def test_validators_run_once_and_text_ahead_of_a_search_is_no_part_of_the_answer(one):
    seen = []

    class Checked(Stock):
        @pydantic.model_validator(mode="before")
        @classmethod
        def look(cls, data):
            seen.append(data)
            return data

    run = one.play(["Let me search.", SEARCHING, FOUND, GOOD], tools=[SEARCH], output=Checked)
    assert (run.output.counted, len(seen)) == (STOCK.counted, 1)


def test_a_deadline_in_the_check_of_the_last_answer_is_a_deadline(one, clock):
    go_on = threading.Event()

    def slow(number):
        clock.advance(11)
        return go_on.wait() and number

    run = one.play("no", "7", output=Annotated[int, pydantic.AfterValidator(slow)], limits=Limits(seconds=10))
    go_on.set()
    assert (run.reason, run.error, run.last_text) == ("deadline", None, "7")


@pytest.mark.parametrize("second", ["3]", "[1, 3]"])
def test_a_model_that_takes_over_may_finish_the_answer_or_start_it_again(one, second):
    handover = {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}
    assert one.play(["[1, ", handover, second], output=list[int]).output == [1, 3]


@pytest.mark.parametrize(
    "reply",
    [
        pytest.param([SEARCHING, FOUND, "The search found it.", GOOD], id="a remark"),
        pytest.param([GOOD.replace("7", "1"), GOOD], id="a draft"),
        pytest.param([GOOD[:12], GOOD[12:]], id="a split"),
    ],
)
def test_the_answer_ends_with_the_last_text_block(both, reply):
    assert both.play(reply, tools=[SEARCH], output=Stock).output == STOCK


def test_a_draft_does_not_stand_in_for_a_wrong_answer(one):
    run = one.play([GOOD.replace("7", "1"), GOOD.replace("7", "-7")], GOOD, output=Stock)
    assert (run.output, "left" in str(one.requests[1]["messages"][-1])) == (STOCK, True)
