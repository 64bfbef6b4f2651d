"""A field that may be a number or a string is one number to the guard, however the model spells it."""

import json
from decimal import Decimal

import pytest
from mcp.types import Tool as Listed
from pydantic import TypeAdapter
from support import MODEL, cli, outcomes

from toolbound import Tool
from toolbound._core.fingerprints import fingerprints, spellings
from toolbound._tools.toolbox import Toolbox
from toolbound.mcp._tool import ServerSpec
from toolbound.openapi import OpenAPI
from toolbound.testing import FakeClaude, call

MONEY, TEXT = TypeAdapter(Decimal).json_schema(), {"type": "string"}
REF, ID = {"$ref": "#/$defs/money"}, {"type": ["integer", "string"]}


def shape(**properties):
    return {"type": "object", "properties": properties}


TAGGED = {"anyOf": [shape(kind={"const": "fee"}, x=MONEY), shape(kind={"const": "version"}, x=TEXT)]}


def waiver(field, handler=lambda input: "done", **options):
    schema = shape(amount=field, unit=TEXT | {"default": "EUR"}) | {"$defs": {"money": MONEY | {"$anchor": "m"}}}
    return Tool.from_schema({"name": "waive", "description": "Waive.", "input_schema": schema}, handler, **options)


def spec_of(tool):
    return Toolbox([tool]).tools[tool.name]


def is_same(spec, first, second):
    prints = [set(spec.fingerprints_of(each)) for each in (first, second)]
    assert all(prints)
    return bool(prints[0] & prints[1])


@pytest.mark.parametrize(
    ("field", "first", "second", "same"),
    [
        (MONEY, 5, "5.00", True),
        (MONEY, "+.10", 0.1, True),
        (MONEY, "0.1", "0.10000000000000000001", False),
        (MONEY, 7, "007", False),
        (TEXT, "1.1", "1.10", False),
        (ID, 7, "7", True),
        (ID, 7, "007", False),
        (ID, "1.1", "1.10", False),
        ({"anyOf": [REF, {"type": "null"}]}, 5, "5", True),
        ({"$ref": "#m"}, 5, "5", True),
        ({"allOf": [REF, TEXT]}, "1.1", "1.10", False),
        ({"items": shape(x=REF)}, [{"x": 5}], [{"x": "5"}], True),
        ({"additionalProperties": REF}, {"a": 5}, {"a": "5"}, True),
        ({"patternProperties": {"^a": REF}}, {"a": 5}, {"a": "5"}, True),
        ({"prefixItems": [TEXT], "items": REF}, ["1", 5], ["1", "5"], True),
        ({"prefixItems": [TEXT], "items": REF}, ["1", 5], ["1.0", 5], False),
        (shape(x=REF, next={"$ref": "#/properties/amount"}), {"next": {"x": 5}}, {"next": {"x": "5"}}, True),
        (TAGGED, {"kind": "fee", "x": "1.1"}, {"kind": "fee", "x": "1.10"}, True),
        (TAGGED, {"kind": "version", "x": "1.1"}, {"kind": "version", "x": "1.10"}, False),
    ],
)
def test_which_spellings_are_one_write(field, first, second, same):
    assert is_same(spec_of(waiver(field)), {"amount": first}, {"amount": second}) == same


def test_the_duplicate_is_not_made(one):
    made = []
    one.play(call("waive", amount=5), call("waive", amount="5.00"), "Done.", tools=[waiver(MONEY, made.append)])
    assert made == [{"amount": 5}]


def test_the_fingerprints_and_the_preview_of_a_stored_run_still_match():
    spec, sent, filled = spec_of(waiver(MONEY)), {"amount": "5.00"}, {"amount": "5.00", "unit": "EUR"}
    assert set(fingerprints("waive", spellings(sent, sent, filled))) < set(spec.fingerprints_of(sent))
    assert spec.preview(spec.validate({"amount": 5})).values == {"amount": 5, "unit": "EUR"}


@pytest.mark.parametrize("amount", ["50.10", 50.1])
def test_a_rule_gets_an_exact_number_and_the_tool_what_was_sent(one, amount):
    made, seen = [], []
    tool = waiver(REF, made.append, approval=lambda ctx, args: seen.append(args["amount"]) or args["amount"] > 100)
    run = one.play(call("waive", amount=amount), "Done.", tools=[tool], approver=lambda *asked: False)
    assert outcomes(run) == [("ok", None)]
    assert (set(seen), made) == ({Decimal("50.1")}, [{"amount": amount}])


def from_openapi(schema):
    post = {"operationId": "waive", "requestBody": {"content": {"application/json": {"schema": schema}}}}
    document = {"openapi": "3.1.0", "info": {"title": "T", "version": "1"}, "paths": {"/waivers": {"post": post}}}
    return spec_of(OpenAPI(document, base_url="http://127.0.0.1:9", allow="*").tools[0])


def from_mcp(schema):
    return ServerSpec(Listed(name="waive", inputSchema=schema | {"type": "object"}), "waive", None, {})


@pytest.mark.parametrize("made_from", [from_openapi, from_mcp])
def test_schemas_that_others_wrote(made_from):
    spec = made_from(shape(**{"fee[net]": MONEY}))
    (key,) = spec.definition["input_schema"]["properties"]
    assert is_same(spec, {key: 5}, {key: "5.00"})
    arguments = spec.validate({key: "5.00"})
    assert (arguments.for_guards, arguments.sent) == ({"fee[net]": Decimal(5)}, {key: "5.00"})
    for kind in ("fee", "version"):
        assert is_same(made_from(TAGGED), {"kind": kind, "x": "1.1"}, {"kind": kind, "x": "1.10"}) == (kind == "fee")


WHO = '''
from toolbound import Context, tool

@tool(effect="read")
def who(ctx: Context) -> str:
    """Who."""
    return f"{ctx.caller.id} of {ctx.caller.tenant}"
'''


@pytest.mark.parametrize(
    ("flags", "who"), [([], "cli of None"), (["--caller", "ann", "--tenant", "shop"], "ann of shop")]
)
def test_the_command_line_names_the_caller(tmp_path, flags, who):
    (tmp_path / "tools.py").write_text(WHO)
    with FakeClaude(call("who"), "Done.") as fake:
        env = {"ANTHROPIC_API_KEY": "dummy-key", "ANTHROPIC_MODEL": MODEL, "ANTHROPIC_BASE_URL": fake.url}
        done = cli("run", "--tools", "tools.py", "--json", *flags, "Who?", env=env, cwd=tmp_path)
    assert [each["result"] for each in json.loads(done.stdout)["calls"]] == [who]
