"""Input as models send it, and schemas as JSON Schema means them."""

import uuid
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel, Field
from support import outcomes

from toolbound import Tool, tool
from toolbound.testing import call

INTEGER, NUMBER, BOOLEAN, STRING, NULL = ({"type": name} for name in ("integer", "number", "boolean", "string", "null"))
LONG_ID = 7310958264417730561


def fields(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def raw(schema, **options):
    return Tool.from_schema({"name": "raw", "description": "Raw.", "input_schema": schema}, repr, **options)


def sent(harness, schema, value, **root):
    return harness.play(call("raw", a=value), "Done.", tools=[raw(fields("a", a=schema) | root)]).calls[0]


CAT, DOG = fields(kind={"const": "cat"}, id=INTEGER), fields(kind={"const": "dog"}, id=STRING, age=INTEGER)


@pytest.mark.parametrize(
    ("schema", "given", "meant"),
    [
        (INTEGER, str(LONG_ID), LONG_ID),
        (INTEGER, f"{LONG_ID}.0", LONG_ID),
        (NUMBER, str(LONG_ID), LONG_ID),
        (NUMBER, "-19.90", -19.9),
        (BOOLEAN, "false", False),
        ({"enum": [1, 2]}, "2", 2),
        ({"anyOf": [INTEGER, NULL]}, "null", None),
        ({"anyOf": [{"oneOf": [BOOLEAN, INTEGER]}, False]}, "5", 5),
        ({"type": ["integer", "string"]}, "5", "5"),
        ({}, "5", "5"),
        ({"type": "array", "items": fields(n=INTEGER, m=INTEGER)}, '[{"n": "1", "m": null}]', [{"n": 1}]),
        (
            {"additionalProperties": INTEGER},
            dict.fromkeys(["7", "007", "+7", ""], "1"),
            {"7": 1, "007": 1, "+7": 1, "": 1},
        ),
        ({"oneOf": [CAT, DOG]}, {"kind": "dog", "id": "5", "age": "3"}, {"kind": "dog", "id": "5", "age": 3}),
        (fields(n=INTEGER, m={"enum": ["x"]}, k={"anyOf": [STRING, CAT]}), dict.fromkeys("nmk"), {}),
        (fields(n={"anyOf": [INTEGER, NULL], "default": 5}), {"n": None}, {"n": None}),
        (fields(items=INTEGER, properties=INTEGER), {"items": None, "properties": None}, {}),
        ({"multipleOf": 0.01}, 19.99, 19.99),
        (NUMBER | {"multipleOf": 0.01}, "1234567.07", 1234567.07),
    ],
)
def test_the_handler_gets_what_was_meant(one, schema, given, meant):
    made = sent(one, schema, given)
    assert (made.result, made.input) == (repr({"a": meant}), {"a": given})


@pytest.mark.parametrize(
    ("schema", "given", "says"),
    [
        *(
            (INTEGER, text, "a: expected integer")
            for text in (True, "true", "5.5", "007", " 5", "1_0", "５", "", "null")
        ),
        *((NUMBER, text, "a: expected number") for text in ("NaN", "1e-999", "1e99999", "0.12345678901234567891")),
        *((BOOLEAN, text, "a: expected boolean") for text in (1, "1", "no")),
        (INTEGER | {"maximum": 3}, "4", "a: 4 is greater than the maximum of 3"),
        ({"anyOf": [INTEGER, STRING | {"minLength": 2}]}, "5", 'a: "5" is shorter'),
        ({"anyOf": [fields(x=INTEGER, y=STRING), fields(x=STRING, y=INTEGER)]}, {"x": "1", "y": "2"}, "expected"),
        (INTEGER, None, "a: expected integer, got null"),
        ({"anyOf": [fields("n", n=INTEGER), NULL]}, {"n": None}, "a.n: expected integer, got null"),
        ({"additionalProperties": INTEGER}, {"a": None}, "a.a: expected integer, got null"),
        ({"items": INTEGER}, [None], "a.0: expected integer, got null"),
        ({"multipleOf": 0.01}, 19.995, "a: 19.995 is not a multiple of 0.01"),
        ({"anyOf": [STRING, False]}, 5, "a: expected string, got 5"),
        ({"oneOf": [False, False]}, 5, "a: no value is allowed here"),
        ({"additionalProperties": False}, {"b": None}, ". The fields are: none"),
    ],
)
def test_anything_else_is_refused_by_name(one, schema, given, says):
    made = sent(one, schema, given)
    assert (made.outcome, says in made.result) == ("invalid", True), made.result


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\d{6}$", "123456", "123456\n"),
        (r"^(?!0)\d{2}$", "12", "１２"),
        (r"^\p{L}+$", "张é", "a1"),
        (r"^[\w-.]+$", "a-b._", "é"),
        (r"^[.-\d]$", "-", "/"),
        (r"^[^\W\d]\D$", "a１", "é１"),
        (r"^\s[\S]$", "\ufeff\x85", "\x85a"),
        (r"\bx", "éx", "ax"),
        (r"^a.$", "a😀", "a\r"),
        (r"^[^][$.[]\$\\d$", "\n[$\\d", "\na$\\d"),
        (r"^\u{1F600}\ud83d\ude00\cJ$", "😀😀\n", "😀😀"),
        (r"^(?<a>.)\k<a>{e}$", "xx{e}", "xx"),
        (r"(?is)^(?P<a>a).\Z", "A\n", "A\n\n"),
    ],
)
@pytest.mark.parametrize("root", [{}, {"$schema": "http://json-schema.org/draft-07/schema#"}])
def test_a_pattern_is_read_as_ecma_262(one, pattern, good, bad, root):
    assert [sent(one, {"pattern": pattern}, text, **root).outcome for text in (good, bad)] == ["ok", "invalid"]


@pytest.mark.parametrize("closed", ["additionalProperties", "unevaluatedProperties"])
def test_so_is_a_pattern_for_keys(one, closed):
    schema = {"patternProperties": {r"^(?!0)\d+$": INTEGER, r"^1": {"minimum": 5}, r"^<\p{L}.": True}, closed: False}
    inputs = {"12": "7", "<张.": 1}, {"12": 1}, {"２": 7}, {"2\n": 7}, {"": 1}
    assert [sent(one, schema, each).outcome for each in inputs] == ["ok", *["invalid"] * 4]


ENDLESS, NEARLY = r"^(a|aa)+$", "a" * 99 + "!"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"not": {"pattern": ENDLESS}}, NEARLY),
        ({"items": {"pattern": ENDLESS}}, [f"{NEARLY}{n}" for n in range(2000)]),
        ({"patternProperties": {ENDLESS: INTEGER}}, {NEARLY: 1}),
        ({"pattern": "(?=.*x)a"}, "a" * 900_000),
    ],
    ids=["under not", "many texts", "a key", "quadratic"],
)
@pytest.mark.one_in(3)
def test_a_pattern_that_would_not_end_refuses_the_call(one, schema, value):
    made = sent(one, schema, value)
    assert (made.outcome, "takes too long" in made.result) == ("invalid", True)


def test_a_reference_need_not_be_a_proper_uri_nor_the_draft_a_known_one(one):
    root = {"$schema": "urn:ours", "$defs": {"订单 <1>": INTEGER}}
    assert sent(one, {"$ref": "#/$defs/订单 <1>"}, "5", **root).result == "{'a': 5}"


class Line(BaseModel):
    qty: int = 1
    gift: bool = False
    size: Literal[1, 2] | None = 1


def test_a_typed_function_gets_its_types_and_defaults(one):
    def ship(id: int, lines: list[Line], label: str, price: Decimal, limit: int = 20, to: str = None):  # noqa: RUF013
        """Ship."""
        return repr((id, lines, label, price, limit, to))

    lines = [{"qty": None, "gift": "true", "size": "2"}, {"size": None}]
    given = call("ship", id=str(LONG_ID), lines=lines, label="2026", price="1.10", limit=None, to=None)
    run = one.play(given, "Done.", tools=[ship])
    meant = LONG_ID, [Line(gift=True, size=2), Line(size=None)], "2026", Decimal("1.10"), 20, None
    assert (run.calls[0].result, run.verify().ok) == (repr(meant), True)


@pytest.mark.parametrize("typed", [True, False])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("by_history", [True, False])
def test_a_write_is_the_same_however_it_is_spelled(one, typed, order, by_history):
    def pay(amount: int, rush: bool = False) -> str:
        """Pay."""
        return "paid"

    own = tool(pay, name="raw") if typed else raw(fields(amount=INTEGER, rush=BOOLEAN))
    first, second = [call("raw", amount="5", rush=None), call("raw", amount=5)][::order]
    if by_history:
        # The user was never told of the first, since the history ends with its result.
        history = one.play(first, "Paid.", tools=[own]).messages[:-1]
        one.fake.add(second, "Done.")
        run = one.agent([own]).run("Go on.", history=history)
    else:
        run = one.play(first, second, "Done.", tools=[own])
    assert (run.calls[-1].outcome, run.calls[-1].reason) == ("denied", "repeated_write")


def test_the_approver_sees_the_real_values_and_those_run(one, journal):
    @tool(approval=True)
    def pay(amount: int, rush: bool, key: uuid.UUID = Field(default_factory=uuid.uuid4)) -> str:  # noqa: B008
        """Pay."""
        return str(key)

    agent = one.agent([pay], journal=journal)
    one.fake.add(call("pay", amount=str(LONG_ID), rush="false", key=None), "Paid.")
    run = agent.run("Pay.")
    (waiting,) = run.pending
    agent.approve(run.id, waiting.id, by="ops")
    run = agent.resume(run.id)
    assert outcomes(run) == [("ok", None)]
    assert waiting.arguments == {"amount": LONG_ID, "rush": False, "key": run.calls[0].result}
