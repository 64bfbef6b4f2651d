"""Which tools a document gives, and what is said of one that gives none."""

import json
from datetime import date

import pytest

from toolbound import DefinitionError
from toolbound._tools.tool import spec_of
from toolbound._tools.validation import InvalidInput
from toolbound.openapi import OpenAPI

TEXT = {"type": "string"}
YAML = """\
openapi: 3.0.3
x-shared: &shared {in: query, required: true}
paths:
  /订单:
    get:
      summary: 查询
      parameters:
        - {<<: *shared, name: on, schema: {type: string, enum: [no, yes, 12:30, 007]}}
        - {name: since, in: query, schema: {type: string, default: 2026-01-31}}
        - {name: n, in: query, schema: {$ref: '#/paths/~1%E8%AE%A2%E5%8D%95/get/responses/200/x-n'}}
      responses:
        200: {x-n: {type: number, maximum: 1e3}}
"""


def made(spec, allow="*", **more):
    return OpenAPI(spec, base_url="http://127.0.0.1:9", allow=allow, **more).tools


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def posting(schema, kind="application/json", required=True, **schemas):
    post = {"operationId": "op", "requestBody": {"required": required, "content": {kind: {"schema": schema}}}}
    return {"openapi": "3.0.1", "paths": {"/x": {"post": post}}, "components": {"schemas": schemas}}


def accepts(tool, **input):
    try:
        return spec_of(tool).validate(input).sent == input
    except InvalidInput:
        return False


def test_a_tool_carries_only_the_definitions_that_it_uses():
    node = {"type": "object", "properties": {"kids": {"type": "array", "items": ref("Node")}, "tag": ref("Tag")}}
    (tool,) = made(posting(ref("Node"), Node=node, Tag={"type": "string", "maxLength": 2}, Unused=ref("Lost")))
    assert tool.definition["input_schema"]["$defs"].keys() == {"Node", "Tag"}
    assert accepts(tool, kids=[{"kids": [{"tag": "ab"}]}]) and not accepts(tool, kids=[{"kids": [{"tag": "abc"}]}])


def test_nullable_and_the_old_exclusive_bounds():
    fields = {
        "a": {"type": "string", "enum": ["x"], "nullable": True},
        "b": {"allOf": [ref("N")], "nullable": True},
        "c": ref("N"),
    }
    (tool,) = made(posting({"properties": fields}, N={"type": "integer", "minimum": 0, "exclusiveMinimum": True}))
    assert accepts(tool, a=None, b=None, c=1) and not accepts(tool, b=0) and not accepts(tool, c=None)


def test_a_quoted_bound_holds_and_half_a_character_is_replaced():
    (tool,) = made(posting({"type": "integer", "maximum": "5", "description": "cut \ud83d"}))
    assert accepts(tool, body=5) and not accepts(tool, body=6)
    assert tool.definition["input_schema"]["properties"]["body"]["description"] == "cut \ufffd"


def test_all_of_is_merged_without_read_only_fields():
    base = {"properties": {"id": ref("Id"), "n": {"type": "integer"}}, "required": ["id"]}
    more = {"properties": {"n": {"maximum": 5}, "inner": ref("Base")}, "required": ["id", "n"]}
    (tool,) = made(posting({"allOf": [ref("Base"), more]}, Base=base, Id={"type": "integer", "readOnly": True}))
    assert tool.definition["input_schema"]["required"] == ["n"]
    assert accepts(tool, n=5, inner={}) and not accepts(tool, n=6) and not accepts(tool, n=1, id=1)


def test_a_parent_that_lists_its_own_children():
    """Spring writes inheritance so."""
    kids = {name: {"allOf": [ref("Pet"), {"properties": {name: TEXT}, "required": [name]}]} for name in ("cat", "dog")}
    pet = {"properties": {"kind": TEXT}, "required": ["kind"], "oneOf": [ref("cat"), ref("dog")]}
    (tool,) = made(posting(ref("Pet"), Pet=pet, **kids))
    assert accepts(tool, kind="c", cat="x") and not accepts(tool, kind="c") and not accepts(tool, cat="x")


def test_an_optional_body_is_left_out_or_whole():
    body = {"properties": {"a": TEXT, "b": TEXT}, "required": ["a"]}
    (tool,) = made(posting({"anyOf": [ref("B"), {"type": "null"}]}, required=False, B=body))
    assert accepts(tool) and accepts(tool, a="x") and not accepts(tool, b="x")


def test_names_effects_and_what_is_not_the_models():
    hidden = [{"name": "X-Role", "in": "header", "required": True}, {"name": "sid", "in": "cookie"}]
    paths = {
        "/a/{id}": {"get": {"parameters": hidden}, "head": {"operationId": "a/peek"}, "summary": "x"},
        "/b": {"get": {"operationId": "b"}, "delete": {"operationId": "b"}, "post": {"operationId": "find"}},
    }
    spec = {"openapi": "3.1.0", "paths": paths}
    tools = made(spec, prefix="s_", options={"find": {"effect": "read"}})
    effects = {"s_get_a_id": "read", "s_a_peek": "read", "s_b_get": "read", "s_b_delete": "write", "s_find": "read"}
    assert {tool.name: spec_of(tool).facts.effect for tool in tools} == effects
    assert tools[0].definition["description"] == "GET /a/{id}"
    assert list(tools[0].definition["input_schema"]["properties"]) == ["id"]
    assert [tool.name for tool in made(spec, ["find", "b_*"])] == ["b_get", "b_delete", "find"]
    for wrong in ({"allow": ["b"]}, {"allow": ["z*"]}, {"options": {"fnd": {}}}):
        with pytest.raises(DefinitionError, match=r"matches no operation id.*b_get"):
            made(spec, **wrong)


@pytest.mark.parametrize(
    ("spec", "why"),
    [
        (posting({"properties": {"f": {"type": "string", "format": "binary"}}}, "multipart/form-data"), "uploads"),
        (
            posting(ref("U"), "multipart/form-data", U={"properties": {"f": {"contentMediaType": "image/png"}}}),
            "uploads",
        ),
        (posting(TEXT, "application/octet-stream"), "application/octet-stream"),
        (posting({"$ref": "http://127.0.0.1:9/a.json"}), "nothing is fetched"),
        (posting(ref("A"), A={"items": {"$ref": "other.yaml#/B"}}), "nothing is fetched"),
        (posting(ref("Lost")), "`#/components/schemas/Lost` points to nothing"),
    ],
)
def test_an_unsupported_operation_is_an_error_only_if_named(spec, why, caplog):
    spec["paths"]["/y"] = {"get": {}}
    with pytest.raises(DefinitionError, match=f"`op` .POST /x.*{why}"):
        made(spec, ["op", "get_y"])
    assert [tool.name for tool in made(spec)] == ["get_y"]
    assert "`op` (POST /x) is left out" in caplog.text and why in caplog.text


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_yaml_is_read_as_openapi_means_it(tmp_path, encoding, newline):
    (tmp_path / "a.yml").write_text(YAML, encoding, newline=newline)
    (tmp_path / "a.json").write_text(json.dumps(posting({"enum": ["订"]}), ensure_ascii=False), encoding)
    (tool,) = made(tmp_path / "a.yml")
    schema = tool.definition["input_schema"]
    assert schema["properties"]["on"]["enum"] == ["no", "yes", "12:30", "007"] and schema["required"] == ["on"]
    assert (schema["properties"]["since"]["default"], schema["$defs"]["x-n"]["maximum"]) == ("2026-01-31", 1000)
    assert accepts(made(str(tmp_path / "a.json"))[0], body="订")


def test_a_dict_may_hold_dates_and_is_not_changed():
    spec = posting({"properties": {200: {"default": date(2026, 1, 31), "nullable": True, "type": "string"}}})
    before = repr(spec)
    assert made(spec)[0].definition["input_schema"]["properties"]["200"]["default"] == "2026-01-31"
    assert repr(spec) == before


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.yaml", 'swagger: "2.0"', "Swagger 2.*Convert it"),
        ("a.yaml", "", "no OpenAPI 3 document"),
        ("a.yaml", "openapi: 3.1.0", "no operations"),
        ("a.yaml", "openapi: 3.1.0\npaths: [a]", "`paths` must be an object"),
        ("a.yaml", "openapi: 3.1.0\npaths: {/a: {get: 7}}", "`get` of the path `/a` must be an object"),
        ("a.yaml", "openapi: 3.1.0\npaths: {/a: {get: {parameters: [{in: body}]}}}", r"GET /a.*parameters\[0\]"),
        ("a.yaml", "openapi: 3.1.0\npaths: {'@other/a': {get: {}}}", "must start with `/`"),
        ("a.yaml", "openapi: 3.1.0\npaths:\n  /a: {get: {}}\n  /a: {put: {}}", "line 4.*`/a`"),
        ("a.yaml", "a: 1\n\tb: 2", "not valid YAML, at line 2"),
        ("a.yaml", "a: !!python/name:os.getcwd", "not valid YAML, at line 1"),
        ("a.yaml", "a: &a [*a]", "contains itself"),
        ("a.yaml", BOMB, "aliases repeat too much"),
        ("a.yaml", "[" * 50_000, "nested too deeply|nesting depth"),
        ("a.yaml", "a: 订单".encode("gbk"), "Save it as UTF-8"),
        ("a.json", '{\n"openapi": }', "not valid JSON.*line 2"),
        ("a.json", None, "cannot be read"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_document_says_where_and_what(tmp_path, name, content, said):
    if content is not None:
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(DefinitionError, match=f"{name}: .*{said}"):
        made(tmp_path / name)


@pytest.mark.parametrize("url", ["shop.test", "ftp://shop.test", "http://me:hunter2@shop.test", "http://a/?k=hunter2"])
def test_a_wrong_base_url_is_refused_unquoted(url):
    with pytest.raises(DefinitionError, match="base_url") as raised:
        OpenAPI(posting(TEXT), base_url=url, allow="*")
    assert "hunter2" not in str(raised.value)
