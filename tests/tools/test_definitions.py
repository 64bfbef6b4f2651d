from __future__ import annotations

import asyncio
import dataclasses
import datetime
import decimal
import enum
import functools
import inspect
import socket
from typing import TYPE_CHECKING, Annotated, Any, Literal

import pydantic
import pytest
from pydantic import Field
from support import MODEL, errors, user

from toolbound import Agent, Context, DefinitionError, Tool, tool
from toolbound.testing import call

if TYPE_CHECKING:
    from numbers import Number


class Size(enum.IntEnum):
    SMALL = 1
    LARGE = 2


class Line(pydantic.BaseModel):
    sku: Annotated[str, Field(pattern=r"^\p{Lu}+$")]
    qty: Annotated[int, Field(ge=1)] = 1


@dataclasses.dataclass
class Address:
    city: str


class Node(pydantic.BaseModel):
    children: list[Node]


def ship(
    lines: list[Line],
    to: Address | None,
    day: datetime.date,
    size: Size = Size.SMALL,
    speed: Literal["slow", "fast"] = "slow",
    price: decimal.Decimal = decimal.Decimal(0),
    json: str | list[str] = "",
    copies: Annotated[int, "How many."] = Field(1, le=3),
) -> Number:
    """Ship some lines.

    Args:
        lines: What to ship,
            in order.
        day: When.

    Never ships abroad.
    """
    return repr((lines, to, day, size, speed, price, json, copies))


GOOD = {"lines": [{"sku": "A"}], "to": {"city": "北京"}, "day": "2026-12-25"}


def outcome_of(harness, function, **input):
    return harness.play(call(getattr(function, "name", "ship"), **input), "Done.", tools=[function]).calls[0]


def raw(schema, handler=repr, **options):
    definition = {"name": "raw", "description": "Raw.", "input_schema": {"type": "object"} | schema}
    return Tool.from_schema(definition, handler, **options)


def test_the_definition_comes_from_hints_and_the_docstring():
    definition = tool(ship).definition
    schema = definition["input_schema"]
    assert (definition["name"], definition["description"]) == ("ship", "Ship some lines.\n\nNever ships abroad.")
    assert (schema["required"], schema["additionalProperties"]) == (["lines", "to", "day"], False)
    assert schema["properties"]["day"] == {"type": "string", "format": "date", "description": "When."}
    assert schema["properties"]["lines"]["description"] == "What to ship,\nin order."
    assert schema["properties"]["copies"] == {"type": "integer", "default": 1, "maximum": 3, "description": "How many."}
    assert schema["$defs"]["Size"]["enum"] == [1, 2]


def test_a_chinese_docstring_is_read():
    @tool
    def weather(city: str):
        """查询天气。

        参数：
            city：城市名，例如：北京。
        """

    assert weather.definition["description"] == "查询天气。"
    assert weather.definition["input_schema"]["properties"]["city"]["description"] == "城市名，例如：北京。"


def test_the_function_gets_its_own_types(one):
    record = outcome_of(one, ship, **GOOD, size=2, price="19.90", copies=2.0)
    expected = [Line(sku="A")], Address("北京"), datetime.date(2026, 12, 25), Size.LARGE, "slow"
    assert record.result == repr((*expected, decimal.Decimal("19.90"), "", 2))


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"lines": [{"sku": "A", "qty": 0}]}, "lines.0.qty: 0 is less than the minimum of 1"),
        ({"lines": [{"sku": "A", "qty": True}]}, "lines.0.qty: expected integer, got true"),
        ({"lines": [{"sku": "a"}]}, "lines.0.sku: String should match pattern"),
        ({"lines": [{"sku": "A", "colour": 1}]}, "The fields are: sku, qty"),
        ({"lines": [{}]}, "lines.0: 'sku' is a required property"),
        ({"lines": "[{"}, 'lines: expected array, got "[{"'),
        ({"lines": '{"sku": "A"}'}, "lines: expected array"),
        ({"to": 5}, "to: expected object or null, got 5"),
        ({"to": {"city": 5}}, "to.city: expected string, got 5"),
        ({"day": "tomorrow"}, 'day: "tomorrow" is not an ISO date'),
        ({"day": "0"}, "is not an ISO date"),
        ({"day": "2026-13-01"}, "day: Input should be a valid date"),
        ({"size": True}, "size: expected integer, got true"),
        ({"speed": "now"}, "speed: \"now\" is not one of ['slow', 'fast']"),
        ({"copies": "two"}, 'copies: expected integer, got "two"'),
        ({"copies": 4}, "copies: 4 is greater than the maximum of 3"),
    ],
)
def test_the_model_is_told_which_field_is_wrong_and_how(one, change, says):
    record = outcome_of(one, ship, **GOOD | change)
    assert record.outcome == "invalid"
    assert says in record.result


def test_a_json_string_is_parsed_only_where_the_schema_wants_a_container(one):
    stringly = {"lines": '["{\\"sku\\": \\"A\\"}"]', "to": '{"city": "[1]"}', "json": '["x"]'}
    record = outcome_of(one, ship, **GOOD | stringly)
    assert record.result.startswith("([Line(sku='A', qty=1)], Address(city='[1]')")
    assert record.result.endswith("""'["x"]', 1)""")
    assert record.input["to"] == stringly["to"]


def test_a_hand_written_schema_means_what_json_schema_says(one):
    short = {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "array"}]}
    own = raw({"properties": {"ids": {"$ref": "#/$defs/ids"}, "short": short}, "$defs": {"ids": {"type": "array"}}})
    assert outcome_of(one, own, ids="[1]", extra="[2]").result == "{'ids': [1], 'extra': '[2]'}"
    assert outcome_of(one, own, short="[1, 2]").outcome == "invalid"


def test_a_handler_may_take_the_context_and_cannot_edit_the_history(one):
    def handler(input, ctx: Context):
        input["ids"].clear()
        return ctx.call_id

    record = outcome_of(one, raw({}, handler), ids=[1])
    assert record.result == record.id
    assert one.requests[1]["messages"][1]["content"][0]["input"] == {"ids": [1]}


def test_a_remote_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with pytest.raises(DefinitionError, match=r"`raw`.*Nothing is fetched"):
            raw({"properties": {"a": {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/a.json"}}})
        with pytest.raises(BlockingIOError):
            server.accept()


def test_local_classes_partials_and_positional_parameters_work(one):
    class Local(pydantic.BaseModel):
        n: int

    def add(ctx: Context | None, value: Local, /, *, tenant: str) -> str:
        """Add."""
        return f"{tenant} {value.n} {type(ctx).__name__}"

    own = tool(functools.partial(add, tenant="acme"))
    assert outcome_of(one, own, value={"n": 1}).result == "acme 1 Context"
    assert outcome_of(one, own, value={"n": 1}, tenant="other").outcome == "invalid"


def send(api_key: str, phone: str, *, tenant: str = "none") -> str:
    """Send."""
    return f"{api_key} {phone} {tenant}"


def named(function):
    return functools.update_wrapper(function, send)


def decorated(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def with_retries(function, *args, **kwargs):
    """Run any function."""
    return function(*args, **kwargs)


@pytest.mark.parametrize(
    "bound",
    [
        named(functools.partial(send, "hush", tenant="acme")),
        named(functools.partial(decorated(send), "hush", tenant="acme")),
        decorated(named(functools.partial(send, "hush", tenant="acme"))),
        decorated(functools.partial(send, api_key="hush", tenant="acme")),
        functools.partial(named(functools.partial(send, "hush")), tenant="acme"),
        functools.partial(decorated(functools.partial(send, tenant="acme")), "hush"),
        functools.update_wrapper(
            functools.partial(with_retries, inner := functools.partial(send, "hush"), tenant="acme"), inner
        ),
    ],
)
def test_what_a_partial_binds_is_hidden_however_it_is_wrapped(one, bound):
    own = tool(bound, name="send")
    assert list(own.definition["input_schema"]["properties"]) == ["phone"]
    assert outcome_of(one, own, phone="555").result == "hush 555 acme"


def test_the_function_stays_callable():
    @tool
    async def double(n: int) -> int:
        """Double."""
        return 2 * n

    assert (asyncio.run(double(4)), double.__name__, double.__doc__) == (8, "double", "Double.")
    assert list(inspect.signature(double).parameters) == ["n"]


def test_strict_yields_a_schema_that_the_api_takes_and_still_enforces_the_rest(one):
    strict = tool(ship, strict=True)
    assert strict.definition["input_schema"]["properties"]["copies"] == {
        "type": "integer",
        "description": 'How many. {"default":1,"maximum":3}',
    }
    assert outcome_of(one, strict, **GOOD, copies=4).outcome == "invalid"
    hand_written = raw({"properties": {"a": {"type": "object", "properties": {}}}}, strict=True)
    assert not errors({"messages": [user("Go.")], "tools": [strict.definition, hand_written.definition]})


def documented(function):
    function.__doc__ = "Documented."
    return function


def untyped(a: Any): ...
def free_keys(a: dict[str, int]): ...
def recursive(a: Node): ...
def starred(**options: int): ...
def opaque(a: socket.socket): ...
def unresolved(a: Number): ...
def 查询(a: int): ...
def chinese(城市: str): ...
def bare_context(ctx): ...
def generator():
    yield


@pytest.mark.parametrize(
    ("function", "options", "says"),
    [
        (untyped, {"description": " "}, "no description"),
        (untyped, {"name": "a.b"}, "name that the API refuses"),
        (untyped, {"name": "x" * 129}, "name that the API refuses"),
        (查询, {}, "name that the API refuses"),
        (chinese, {}, "refuses parameter `城市`"),
        (untyped, {"strict": True}, "needs a type for `a`"),
        (free_keys, {"strict": True}, "keys are not fixed"),
        (recursive, {"strict": True}, "refers to itself"),
        (starred, {}, "Name each parameter"),
        (opaque, {}, "JSON cannot express"),
        (unresolved, {}, "cannot be found at run time"),
        (bare_context, {}, "ctx: Context"),
        (generator, {}, "generator"),
        (untyped, {"effect": "reed"}, "effect must be"),
        (untyped, {"efect": "read"}, "no option `efect`"),
        (untyped, {"timeout": 0}, "timeout must be"),
        (untyped, {"rate": "often"}, "rate must look like"),
        (untyped, {"retry_on": "OSError"}, "retry_on must be"),
        (untyped, {"approval": "yes"}, "approval must be"),
    ],
)
def test_a_bad_definition_fails_at_once_and_names_the_tool(function, options, says):
    with pytest.raises(DefinitionError) as caught:
        tool(**options)(documented(function))
    assert says in str(caught.value)
    assert f"`{options.get('name', function.__name__)}`" in str(caught.value)


@pytest.mark.parametrize(
    ("schema", "says"),
    [
        ({"type": "string"}, "does not describe an object"),
        ({"anyOf": [{"required": ["a"]}]}, "at its root"),
        ({"properties": {"a": {"type": "int"}}}, "not valid JSON Schema"),
        ({"properties": {"a": {"pattern": "("}}}, "not valid JSON Schema"),
        ({"patternProperties": {"(": {}}}, "not valid JSON Schema"),
        ({"properties": {"a": {"pattern": "((a{999}){999}){999}"}}}, "repeats too much"),
        ({"properties": {"a": {"pattern": "(" * 40 + "a" + ")+" * 40}}}, "repeats too much"),
        ({"properties": {"a": {"$ref": "#/$defs/gone"}}}, "not inside it"),
    ],
)
def test_a_bad_hand_written_schema_fails_at_once(schema, says):
    with pytest.raises(DefinitionError, match=f"`raw`.*{says}"):
        raw(schema)


def strict_tools(count, properties, required=()):
    schema = {"properties": properties, "required": list(required)}
    return [raw(schema, name=f"t{n}", strict=True) for n in range(count)]


@pytest.mark.parametrize(
    ("tools", "says"),
    [
        (lambda: [ship, ship], "Two tools are named `ship`"),
        (lambda: [raw({}, name="web_search"), {"type": "web_search_20250305", "name": "web_search"}], "Two tools"),
        (lambda: strict_tools(21, {}), "takes 20 tools.*`t20`"),
        (lambda: strict_tools(5, {k: {"type": "string"} for k in "abcde"}), "24 optional parameters.*`t4`"),
        (lambda: strict_tools(17, {"a": {"type": ["string", "null"]}}, "a"), "16 parameters with union"),
        (lambda: [raw({}, defer_loading=True)], "`raw` has defer_loading=True"),
        (lambda: [{"type": "bash_20250124", "name": "bash"}], "`bash`.*needs a handler"),
        (lambda: [raw({}).definition], "`raw`.*needs a handler"),
        (lambda: ship, "must be a list"),
    ],
)
def test_a_bad_set_of_tools_fails_when_the_agent_is_built(tools, says):
    with pytest.raises(DefinitionError, match=says):
        Agent(MODEL, tools())


@pytest.mark.parametrize(
    ("example", "why"),
    [
        ({}, "'lines' is a required property"),
        # A call would be mended, but the API mends no example.
        ({"lines": [{"sku": "A", "qty": "2"}]}, r'lines\.0\.qty: expected integer, got "2"'),
        ({"lines": [{"sku": "a"}]}, r"lines\.0\.sku: .* does not match the pattern"),
        ({"lines": [], "rush": True}, "'rush' was unexpected"),
    ],
)
def test_an_example_that_breaks_its_schema_is_refused(example, why):
    def order(lines: list[Line]):
        """Place an order."""

    good = {"lines": [{"sku": "A"}]}
    definition = tool(order, input_examples=[good]).definition
    assert definition["input_examples"] == [good]
    message = rf"Tool `order`: input_examples\[1\] does not fit its schema:\n.*{why}"
    with pytest.raises(DefinitionError, match=message):
        tool(order, input_examples=[good, example])
    with pytest.raises(DefinitionError, match=message):
        Tool.from_schema(definition | {"input_examples": [good, example]}, lambda args: "")


@pytest.mark.parametrize(
    ("examples", "why"),
    [({"n": 1}, "a list of dicts"), (["n=1"], "a list of dicts"), ([{"n": 0}], "minimum"), ([{"m": 1}], "'m'")],
)
def test_a_strict_tools_examples_fit_both_its_own_schema_and_the_strict_one(examples, why):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}}
    definition = {"name": "count", "description": "Count.", "input_schema": schema}
    with pytest.raises(DefinitionError, match=why):
        Tool.from_schema(definition, lambda args: "", strict=True, input_examples=examples)
