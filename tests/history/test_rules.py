"""Each rule, and what its repair does."""
# ruff: noqa: E501 (a table reads best with one case a line)

import copy
import datetime
import re
from collections import OrderedDict
from string import Template

import pytest
from sources import PAGE, SUMMARY, cited, document, encoded, hit, quoting, reference
from support import (
    BINDING_MODEL,
    FOUND,
    IMAGE,
    MODEL,
    PNG,
    ROOT,
    SEARCH,
    SEARCHING,
    THOUGHT,
    assistant,
    errors,
    result,
    text,
    use,
    user,
)

from toolbound.history import check, repair
from toolbound.history._codes import CODES
from toolbound.history._repairs.pairing import NO_RESULT

HI = user("Hi.")
PAIR = [HI, assistant(use("a")), user(result("a"))]
MARK, HOUR = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}
CODE = "code_execution_20260120"
RUNNING = {"type": "server_tool_use", "id": "srvtoolu_s", "name": "code_execution", "input": {}}
FROM_CODE = use("a") | {"caller": {"type": CODE, "tool_id": "srvtoolu_s"}}
WAIT = {"type": "wait_20261101", "name": "wait"}
MANUAL = {"type": "enabled", "budget_tokens": 1024}
OTHER_THOUGHT = THOUGHT | {"signature": "b3RoZXI="}
TALL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAB9BCAAAAACksH0e" + "A" * 24


def body(*messages, **fields):
    return {"model": MODEL, "max_tokens": 2048, "messages": list(messages or [HI])} | fields


def system(*content, **fields):
    return user(*content) | {"role": "system"} | fields


def image(**source):
    return IMAGE | {"source": IMAGE["source"] | source}


def tool(name="lookup", schema=None, **fields):
    return {"name": name, "input_schema": {"type": "object"} | (schema or {})} | fields


def strict(properties, name="lookup", **schema):
    return tool(name, {"properties": properties, "additionalProperties": False} | schema, strict=True)


def unknown(call_id):
    return result(call_id, NO_RESULT, is_error=True)


def output(call_id, content):
    return text(f"[Tool output from call `{call_id}`:]\n{content}")


# A code, where it is found, the request, and whether repair can mend it.
FAULTS = [
    ("no_messages", "messages", body() | {"messages": []}, False),
    ("too_many_messages", "messages", body(*[HI] * 100_001), False),
    ("wrong_type", "messages", body() | {"messages": "Hi."}, False),
    ("wrong_type", "messages.0", body([HI]), True),
    ("wrong_type", "messages.0.content", body({"role": "user", "content": 7}), True),
    ("wrong_type", "messages.0.content.0", body({"role": "user", "content": ["Hi."]}), True),
    ("wrong_type", "messages.2.content.0.content", body(*PAIR[:2], user(result("a", {"n": 7}))), True),
    ("wrong_type", "messages.2.content.0.is_error", body(*PAIR[:2], user(result("a", is_error="false"))), True),
    ("wrong_type", "max_tokens", body(max_tokens="9"), False),
    ("missing_field", "messages.0.role", body({"content": "Hi."}), False),
    ("missing_field", "messages.2.content.0.content.0.type", body(*PAIR[:2], user(result("a", [{"n": 7}]))), True),
    ("extra_field", "messages.1.id", body(HI, assistant("Hm.") | {"id": "msg_1", "usage": {}}, HI), True),
    ("extra_field", "messages.0.content.0.parsed_output", body(user(text("Hi.", parsed_output=None))), True),
    ("extra_field", "tool_choice.disable_parallel_tool_use", body(tool_choice={"type": "none", "disable_parallel_tool_use": True}), True),
    ("unknown_role", "messages.0.role", body({"role": "robot", "content": "Hi."}), False),
    ("foreign_format", "tools.0", body(tools=[{"type": "function", "function": {"name": "f"}}]), True),
    ("foreign_format", "tool_choice", body(tools=[tool()], tool_choice="required"), True),
    ("not_json", "messages.1.content.0.input.n", body(HI, assistant(use("a", n=float("nan"))), PAIR[2]), True),
    ("not_json", "messages.1.content.0.input.n", body(HI, assistant(use("a", n=b"x")), PAIR[2]), False),
    ("lone_surrogate", "system", body(system="\ud83c"), True),
    ("lone_surrogate", "messages.1.content.0.input", body(HI, assistant(use("a", **{"\ud83c": 1})), PAIR[2]), True),
    ("missing_result", "messages.1.content.1", body(HI, assistant(use("a"), use("b")), PAIR[2]), True),
    ("result_not_first", "messages.2", body(*PAIR[:2], system("Note."), PAIR[2], model="claude-opus-4-8"), True),
    ("text_after_call", "messages.2", body(*PAIR[:2], assistant("Wait."), PAIR[2]), True),
    ("orphan_result", "messages.4.content.0", body(*PAIR, assistant("Hm."), user(result("a", "again"))), True),
    ("duplicate_result", "messages.3.content.0", body(*PAIR, PAIR[2]), True),
    ("duplicate_call_id", "messages.2.content.0", body(HI, PAIR[1], assistant(use("a", n=1)), PAIR[2]), True),
    ("reused_call_id", "messages.3.content.0", body(*PAIR, *PAIR[1:]), True),
    ("invalid_id", "messages.1.content.0", body(HI, assistant(use(7)), user(result(7))), True),
    ("invalid_id", "messages.1.content.0", body(HI, assistant(use("a\n")), user(result("a\n"))), True),
    ("block_in_wrong_role", "messages.0.content.1", body(user("Hi.", use("a"), result("a"))), True),
    ("block_in_wrong_role", "messages.0.content.0", body(user(THOUGHT)), True),
    ("toolset_mismatch", "messages.2.content.0", body(HI, assistant(use("a") | {"toolset_name": "browser"}), PAIR[2]), True),
    ("empty_message", "messages.1", body(HI, {"role": "assistant", "content": None}, HI), True),
    ("empty_message", "messages.0", body(user(" ")), False),
    ("empty_text", "messages.2.content.0.content.0", body(*PAIR[:2], user(result("a", [text("")]))), True),
    ("empty_text", "system.0", body(system=[text("")]), True),
    ("blank_text", "messages.0.content.1", body(user("Hi.", " ")), True),
    ("empty_error_result", "messages.2.content.0", body(*PAIR[:2], user(result("a", [], status="failed"))), True),
    ("error_result_not_text", "messages.2.content.0.content.0", body(*PAIR[:2], user(result("a", [IMAGE], is_error=True))), True),
    ("result_status", "messages.2.content.0.status", body(*PAIR[:2], user(result("a", status="failed", is_error=True))), True),
    ("result_status", "messages.2.content.0.status", body(*PAIR[:2], user(result("a", status="running"))), False),
    ("call_input", "messages.1.content.0.input", body(HI, assistant(use("a") | {"input": '{"a": "cu'}), PAIR[2]), True),
    ("call_name", "messages.1.content.0.name", body(HI, assistant(use("a", "")), PAIR[2]), True),
    ("prefill", "messages.1", body(HI, assistant("Well"), assistant()), True),
    ("wrong_type", "thinking.budget_tokens", body(thinking=MANUAL | {"budget_tokens": "x"}), False),
    ("wrong_type", "stop_sequences.0", body(stop_sequences=[1]), False),
    ("extra_field", "messages.2.content.0.name", body(*PAIR[:2], user(result("a", name="lookup"))), True),
    ("empty_message", "messages.1", body(HI, {"role": "user", "body": "Hi."}), False),
    ("server_call_unfinished", "messages.1.content.0", body(HI, assistant(SEARCHING, use("a")), PAIR[2], system("Note."), model="claude-opus-4-8"), True),
    ("prefill", "messages.1", body(HI, assistant("Well")), True),
    ("trailing_whitespace", "messages.1.content", body(HI, assistant("Well "), model="claude-haiku-4-5"), True),
    ("system_first", "messages.0", [system("Be brief."), HI], True),
    ("system_unsupported", "messages.1", body(HI, system("Be brief.")), True),
    ("system_misplaced", "messages.2", body(HI, assistant("Hm."), system("Note."), HI, model="claude-opus-4-8"), True),
    ("image_media_type", "messages.0.content.0.source.media_type", body(user(image(media_type="image/bmp", data="Qk0="))), False),
    ("image_data", "messages.0.content.0.source.data", body(user(image(data=f"data:image/png;base64,{PNG}"))), True),
    ("image_too_heavy", "messages.0.content.0", body(user(image(data=PNG[:-4] + "A" * 11 * 2**20))), True),
    ("many_large_images", "messages.0.content.0", body(user(*[image(data=TALL)] * 21)), True),
    ("too_many_images", "messages.0.content.0", body(user(*[IMAGE] * 601)), True),
    ("request_too_large", "messages", body(user(*[image(data=PNG[:-4] + "A" * 2**20)] * 33)), False),
    ("image_too_large", "messages.0.content.0", body(user(image(data=TALL))), True),
    ("version_dependent", "top_k", body(top_k=5), False),
    ("version_dependent", "messages.0.content.0.citations", body(user(text("Hi.", citations=[{}]))), False),
    ("document_media_type", "messages.0.content.0.source.media_type", body(user(encoded(b"PK\x03\x04\0", "application/zip"))), True),
    ("document_data", "messages.0.content.0.source.data", body(user(encoded(b"<html>"))), True),
    ("search_result_mixed", "messages.2.content.0.content.1", body(*PAIR[:2], user(result("a", [hit("A"), text("More.")]))), True),
    ("citations_mixed", "messages.0.content.1", body(user(document("A"), document("B", citations=None))), True),
    ("citations_mixed", "messages.2.content.0.content.0", body(user(hit("A")), PAIR[1], user(result("a", [hit("B", citations={"enabled": False})]))), True),
    ("citation_orphan", "messages.1.content.0.citations.0", body(HI, assistant(cited(quoting(PAGE))), HI), True),
    ("citation_index", "messages.1.content.0.citations.0", body(HI, assistant(cited(quoting(document("A"), 0))), HI), True),
    ("compaction_empty", "messages.1.content.0", body(HI, assistant({"type": "compaction", "content": ""}), HI), True),
    ("compaction_misplaced", "messages.1.content.0", body(HI, assistant(SUMMARY), HI), True),
    ("compaction_doubled", "messages.0.content.0", body(assistant(SUMMARY), HI, assistant(SUMMARY), HI), True),
    ("compaction_conflict", "stop_sequences", body(compaction={"type": "summarize"}, stop_sequences=["."]), False),
    ("compaction_conflict", "output_config.task_budget.remaining", body(compaction={"type": "summarize"}, output_config={"task_budget": {"remaining": 0}}), False),
    ("compaction_conflict", "context_management", body(assistant(SUMMARY), HI, context_management={"edits": [{"type": "compact_20260112"}]}), False),
    ("misplaced_field", "system.0.id", body(system=[text("Be brief.", id="1")]), True),
    ("misplaced_field", "messages.0.content.0.content.0.id", body(user(hit("A", content=[text("A", id="1")]))), True),
    ("misplaced_field", "messages.0.content.0.data", body(user({"type": "document", "data": "All there is."})), False),
    ("server_call_id", "messages.1.content.0.id", body(HI, assistant(SEARCHING | {"id": "ws-1"}, FOUND | {"tool_use_id": "ws-1"}), HI), True),
    ("tool_reference_unknown", "messages.2.content.0.content.0", body(*PAIR[:2], user(result("a", [reference("gone")]))), True),
    ("tool_reference_mixed", "messages.2.content.0.content.0", body(*PAIR[:2], user(result("a", [text("Found:"), reference("lookup")])), tools=[tool()]), True),
    ("thinking_unsigned", "messages.1.content.0", body(HI, assistant({"type": "redacted_thinking"}, "Hm."), HI), True),
    ("thinking_last", "messages.1.content.1", body(HI, assistant("Hm.", THOUGHT), HI), True),
    ("thinking_missing", "messages.1.content.0", body(*PAIR, thinking=MANUAL), False),
    ("thinking_mode", "thinking.type", body(model=BINDING_MODEL, thinking={"type": "disabled"}), False),
    ("thinking_not_adaptive", "thinking.type", body(model="claude-opus-4-5", thinking={"type": "adaptive"}), False),
    ("thinking_budget", "thinking.budget_tokens", body(thinking=MANUAL, max_tokens=1024), False),
    ("server_call_unfinished", "messages.1.content.0", body(HI, assistant(RUNNING, FROM_CODE), user(result("a"), "And?")), True),
    ("server_result_orphan", "messages.1.content.0", body(HI, assistant(FOUND | {"content": [{"url": "u"}]}), HI), True),
    ("container_missing", "container", body(HI, assistant(RUNNING, FROM_CODE), PAIR[2]), False),
    ("container_not_string", "container", body(container={"id": "c"}, tools=[{"type": CODE, "name": "c"}]), True),
    ("container_unused", "container", body(container="c"), False),
    ("programmatic_conflict", "tools.0", body(tools=[strict({}) | {"allowed_callers": [CODE]}]), False),
    ("programmatic_conflict", "tool_choice", body(tools=[tool(allowed_callers=[CODE])], tool_choice={"type": "tool", "name": "lookup"}), False),
    ("programmatic_conflict", "messages.2.content.0", body(HI, assistant(RUNNING, FROM_CODE), user(result("a", [IMAGE])), container="c"), False),
    ("tool_name", "tools.0.name", body(tools=[tool("x" * 129)]), False),
    ("duplicate_tool", "tools.1.name", body(tools=[tool(), tool()]), True),
    ("schema_root", "tools.0.input_schema", body(tools=[{"name": "f", "input_schema": {}}]), True),
    ("schema_root_union", "tools.0.input_schema.oneOf", body(tools=[tool(schema={"oneOf": [{}], "allOf": [{}]})]), True),
    ("schema_property_name", "tools.0.input_schema.properties", body(tools=[tool(schema={"properties": {"城市": {}}})]), False),
    ("schema_invalid", "tools.0.input_schema.properties.a.type", body(tools=[tool(schema={"properties": {"a": {"type": "int"}}})]), False),
    ("strict_schema", "tools.0.input_schema", body(tools=[tool(strict=True)]), False),
    ("strict_recursive", "tools.0.input_schema", body(tools=[strict({"next": {"$ref": "#"}})]), False),
    ("strict_tool_count", "tools", body(tools=[strict({}, f"t{n}") for n in range(21)]), False),
    ("strict_optional_count", "tools", body(tools=[strict({f"p{n}": {"type": "string"} for n in range(25)})]), False),
    ("strict_union_count", "tools", body(tools=[strict({f"p{n}": {"type": ["string", "null"]} for n in range(17)})]), False),
    ("all_tools_deferred", "tools", body(tools=[tool(defer_loading=True)]), False),
    ("tool_choice", "tool_choice", body(tool_choice={"type": "tool"}), False),
    ("forced_tool_unknown", "tool_choice.name", body(tools=[tool()], tool_choice={"type": "tool", "name": "x"}), False),
    ("forcing_with_thinking", "tool_choice", body(tools=[tool()], tool_choice={"type": "any"}, thinking=MANUAL), False),
    ("forcing_unsupported", "tool_choice", body(tools=[tool()], tool_choice={"type": "any"}, model=BINDING_MODEL), False),
    ("unsupported_by_model", "output_config.effort", body(model="claude-opus-4-6", output_config={"effort": "xhigh"}), False),
    ("out_of_range", "temperature", body(temperature=1.5), False),
    ("cache_too_many", "cache_control", body(system=[text("x", cache_control=MARK)] * 4, cache_control=MARK), True),
    ("cache_ttl_order", "system.0.cache_control", body(tools=[tool(cache_control=MARK)], system=[text("x", cache_control=HOUR)]), True),
    ("cache_conflict", "cache_control", body(user(text("Hi.", cache_control=HOUR)), cache_control=MARK), True),
    ("cache_not_allowed", "messages.1.content.0.cache_control", body(HI, assistant(THOUGHT | {"cache_control": MARK}, "Hm."), HI), True),
    ("cache_not_allowed", "tools.1.cache_control", body(tools=[tool(), tool("b", defer_loading=True, cache_control=MARK)]), True),
]  # fmt: skip


@pytest.mark.parametrize(("code", "path", "value", "mendable"), FAULTS, ids=[row[0] for row in FAULTS])
def test_a_fault_is_found_and_mended_if_it_can_be(code, path, value, mendable):
    assert (code, path) in [(finding.code, finding.path) for finding in check(value)]
    repaired = repair(value)
    assert repaired.remaining == check(repaired.value)
    assert (repaired.remaining == [], bool(repaired.changes)) == (mendable, mendable)


def test_every_code_has_a_case_and_a_line_in_the_manual():
    assert {row[0] for row in FAULTS} == set(CODES)
    page = (ROOT / "docs" / "reference/errors.md").read_text("utf-8")
    rows = dict(re.findall(r"^\| `(\w+)` \|(.*)", page, re.MULTILINE))
    assert list(rows) == list(CODES)
    for code, entry in CODES.items():
        api_error = Template(entry.api_error).substitute(path="…", message="messages.N", subject="…")
        assert (api_error in rows[code], entry.advice in rows[code], entry.severity in rows[code]) == (True,) * 3, code


ACCEPTED = {
    "user after user": body(HI, HI),
    "results split over messages, in another order": body(HI, assistant(use("a"), use("b")), user(result("b")), PAIR[2]),
    "calls split over messages": body(HI, assistant(THOUGHT), PAIR[1], assistant(use("b")), user(result("a"), result("b"))),
    "assistant first": body(assistant("Hello."), HI),
    "undeclared tool": body(*PAIR, tools=[]),
    "text and an image after the results": body(*PAIR[:2], user(result("a"), "And?", IMAGE)),
    "a space beside other blocks": body(HI, assistant(" ", use("a")), PAIR[2], tools=[tool(description="")]),
    "nulls": body(HI, assistant(text("Hm.", citations=None, cache_control=None), use("a")), user(result("a", None, is_error=None))),
    "thinking late, empty, and unasked": body(HI, assistant("Hm.", THOUGHT | {"thinking": ""}, use("a")), PAIR[2]),
    "callers without code execution": body(tools=[tool(allowed_callers=[CODE])]),
    "no content, no tokens": body(*PAIR[:2], user({"type": "tool_result", "tool_use_id": "a"}), max_tokens=0),
    "an async tool": body(
        *PAIR[:2], user(result("a", status="running")), assistant(use("w", "wait")),
        user(result("w"), result("a", status="completed")), tools=[tool(), WAIT],
    ),
    "a paused turn": body(HI, assistant("Searching.", SEARCHING), tools=[SEARCH]),
    "a compaction": body(HI, assistant({"type": "compaction", "content": "So far."})),
    "a server call that is answered later": body(HI, assistant(SEARCHING, use("a")), PAIR[2], assistant(FOUND, "Hm."), HI),
    "a thread that goes on": body(PAIR[2], thread={"type": "continue", "previous_message_id": "msg_1"}),
    "system messages": body(HI, system("A"), system("B"), assistant("Hm."), HI, system("C"), model="claude-opus-4-8"),
    "an effort-only system message": body(*PAIR[:2], system(output_config={"effort": "low"}), PAIR[2]),
    "the unknown": body(HI, assistant({"type": "x_tool_use", "id": "x"}, text("Hm.", x=1)) | {"x": 1}, user({"type": "x"}), x=1),
    "an unknown model": body(HI, assistant("Well"), model="claude-nova-9", tools=[tool()], tool_choice={"type": "any"}),
    "four markers": body(user(text("Hi.", cache_control=MARK)), system=[text("x", cache_control=HOUR)] * 3),
    "a name of 128": body(tools=[tool("x" * 128)]),
    "a summary first": body(assistant(SUMMARY, "Hm."), HI),
    "summaries from a threshold, and one that failed": body(HI, assistant(*({"type": "compaction", "content": c} for c in ("A", "B", None)), "Hm."), HI),
    "a request for a summary": body(HI, assistant("Bye. "), compaction={"type": "summarize"}),
    "a resumed turn": body(HI, assistant("It is "), resumption={"type": "enabled", "token": "t"}),
    "a resumed turn with a call": body(HI, assistant(use("a"), THOUGHT), resumption={"type": "enabled", "token": "t"}),
    "cited documents beside uncited search results": body(user(document("A"), hit("B", citations=None))),
    "a citation in a thread": body(assistant(cited(quoting(PAGE))), HI, thread={"type": "continue", "previous_message_id": "msg_1"}),
    "a reference in a transcript": [*PAIR[:2], user(result("a", [reference("any")]))],
    "a reference to a toolset's member": body(*PAIR[:2], user(result("a", [reference("any")])), tools=[{"type": "mcp_toolset", "mcp_server_name": "m"}]),
    "a transcript": [HI, assistant("Bye.")],
}  # fmt: skip


@pytest.mark.parametrize("value", ACCEPTED.values(), ids=ACCEPTED)
def test_what_the_api_accepts_has_no_finding(value):
    assert (check(value), repair(value).value) == ([], value)


@pytest.mark.parametrize(
    ("model", "codes"),
    [
        ("claude-opus-5-5", {"prefill", "forcing_unsupported"}),
        ("claude-sonnet-5-6-20261201", {"prefill", "forcing_unsupported"}),
        ("us.anthropic.claude-fable-5-1-v1:0", {"prefill", "forcing_unsupported"}),
        ("claude-opus-5-5@20261001", {"prefill", "forcing_unsupported"}),
        ("anthropic/claude-opus-5.5", {"prefill", "forcing_unsupported"}),
        ("claude-opus-5-20260601", {"prefill"}),
        ("claude-haiku-5-5", {"prefill"}),
        ("claude-sonnet-4-20250514", set()),
        ("anthropic.claude-3-5-haiku-20241022-v1:0", set()),
        ("claude-opus-5-50", set()),
    ],
)
def test_model_ids_are_recognised(model, codes):
    request = body(HI, assistant("Well"), tools=[tool()], tool_choice={"type": "any"})
    assert {finding.code for finding in check(request, model=model)} == codes


def test_a_finding_names_the_call_the_cause_and_the_cure():
    (finding,) = check([HI, HI, assistant(use("t1", "下单\x1b")), HI])
    assert str(finding) == (
        "messages.2.content.0: error[missing_result]: Call `t1` of `下单\\x1b` has no result directly after it. "
        "Answer it at the start of the next user message."
    )


def test_tuples_mappings_and_dates_are_read_as_the_sdk_sends_them():
    history = (
        OrderedDict(HI),
        assistant(use("a", day=datetime.date(2026, 1, 2))),
        {"role": "user", "content": (result("a"),)},
    )
    assert (check(history), repair(history).value[1]) == ([], assistant(use("a", day="2026-01-02")))


def test_data_that_contains_itself_gives_a_finding():
    history = copy.deepcopy(PAIR)
    history[1]["content"][0]["input"]["self"] = history
    assert [finding.code for finding in check(history)] == [f.code for f in repair(history).remaining] == ["not_json"]


MENDED = {
    "a late result moves back": (
        [HI, PAIR[1], user("Well?"), assistant("Soon."), user(result("a"), "Thanks.")],
        [HI, PAIR[1], user(result("a"), "Well?"), assistant("Soon."), user(text("Thanks."))],
    ),
    "a lost message of results leaves the answer where it was": (
        [HI, PAIR[1], assistant("Seven."), HI],
        [HI, PAIR[1], user(unknown("a")), assistant("Seven."), HI],
    ),
    "real output beats a placeholder": (
        [HI, PAIR[1], user(unknown("a")), assistant("Hm."), user(result("a", "7"), "Go on.")],
        [HI, PAIR[1], user(result("a", "7")), assistant("Hm."), user(text("Go on."))],
    ),
    "real output beats an empty result": ([*PAIR[:2], user(result("a", ""), result("a"))], PAIR),
    "of two real outputs neither is lost": (
        [HI, assistant(use("a"), use("b")), user(result("a", "1"), result("a", "2"), result("b"))],
        [HI, assistant(use("a"), use("b")), user(result("a", "1"), result("b"), output("a", "2"))],
    ),
    "a result under a wrong id is not passed off as the call's": (
        [*PAIR[:2], user(result("z", "7"))],
        [*PAIR[:2], user(unknown("a"), output("z", "7"))],
    ),
    "an old result does not stand in for a new call with its id": (
        [*PAIR, PAIR[2], assistant(use("a", n=2))],
        [*PAIR, assistant(use("a_2", n=2)), user(unknown("a_2"))],
    ),
    "calls without ids are paired in order": (
        [HI, assistant(use("", n=1), use("", n=2)), user(result("", "1"), result("", "2"))],
        [HI, assistant(use("call", n=1), use("call_2", n=2)), user(result("call", "1"), result("call_2", "2"))],
    ),
    "ids that clash once cleaned stay apart": (
        [HI, assistant(use("a.b"), use("a_b")), user(result("a_b", "2"), result("a.b", "1"))],
        [HI, assistant(use("a_b_2"), use("a_b")), user(result("a_b", "2"), result("a_b_2", "1"))],
    ),
    "cut arguments are kept and not completed": (
        [HI, assistant(use("a") | {"input": '{"qty": 1'}), PAIR[2]],
        [HI, assistant(use("a", INVALID_JSON='{"qty": 1')), PAIR[2]],
    ),
    "a client's result for a server call": (
        [HI, assistant("Hm.", SEARCHING), user(result("srvtoolu_1", "7"))],
        [HI, assistant(text("Hm.")), user(output("srvtoolu_1", "7"))],
    ),
    "real output beats another program's placeholder": (
        [HI, assistant(use("a"), use("b")), user(
            result("a", "[Tool result missing due to internal error]"), result("a", "declined", is_error=True),
            result("b", "工具调用已取消"), result("b", "order 42: pending"),
        )],
        [HI, assistant(use("a"), use("b")), user(
            result("a", "declined", is_error=True), result("b", "order 42: pending"),
            output("a", "[Tool result missing due to internal error]"), output("b", "工具调用已取消"),
        )],
    ),
    "a result that could be either call's is given to neither": (
        [HI, assistant(use("a", "refund"), use("a")), user(result("a", "ok"))],
        [HI, assistant(use("a", "refund"), use("a_2")), user(unknown("a"), unknown("a_2"), output("a", "ok"))],
    ),
    "a result in a system message": ([*PAIR[:2], system(result("a"))], PAIR),
    "content under other keys, and roles in other cases": (
        [{"role": "User", "text": "Hi."}, assistant(use("a") | {"arguments": '{"n": 1}'}) | {"role": "Assistant"},
         user({"type": "tool_result", "tool_call_id": "a", "output": "库".encode(), "isError": True})],
        [HI, assistant(use("a", n=1)), user(result("a", "库", is_error=True))],
    ),
    "a tool message that failed": (
        [*PAIR[:2], {"role": "tool", "tool_call_id": "a", "content": "boom", "status": "error"}],
        [*PAIR[:2], user(result("a", "boom", is_error=True))],
    ),
    "an unknown role does not harm its neighbours": ([HI, PAIR[1] | {"role": "bot"}, PAIR[2]],) * 2,
    "OpenAI": (
        [
            user(text("Hi."), {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}),
            {"role": "assistant", "content": "Hm.", "refusal": None, "tool_calls": [
                {"id": i, "type": "function", "function": {"name": "lookup", "arguments": a}}
                for i, a in (("a", '{"n": 1}'), ("b", ""))
            ]},
            {"role": "tool", "tool_call_id": "a", "content": "done"},
            {"role": "tool", "tool_call_id": "b", "name": "lookup", "content": [text("done")]},
        ],
        [user("Hi.", IMAGE), assistant("Hm.", use("a", n=1), use("b")), PAIR[2], user(result("b", [text("done")]))],
    ),
    "Gemini": (
        [
            {"role": "user", "parts": [{"text": "Hi."}]},
            {"role": "model", "parts": [{"functionCall": {"name": "lookup", "args": {}}}]},
            {"role": "function", "parts": [{"functionResponse": {"name": "lookup", "response": {"n": 7}}}]},
        ],
        [user(text("Hi.")), assistant(use("lookup")), user(result("lookup", '{"n": 7}'))],
    ),
    "Bedrock Converse": (
        [HI, assistant({"toolUse": {"toolUseId": "a", "name": "lookup", "input": {}}}),
         user({"toolResult": {"toolUseId": "a", "content": [{"text": "no"}], "status": "error"}})],
        [HI, PAIR[1], user(result("a", [text("no")], is_error=True))],
    ),
    "the Vercel AI SDK": (
        [HI, assistant({"type": "tool-call", "toolCallId": "a", "toolName": "lookup", "input": {}}),
         {"role": "tool", "content": [{"type": "tool-result", "toolCallId": "a", "output": {"type": "text", "value": "done"}}]}],
        PAIR,
    ),
}  # fmt: skip


@pytest.mark.parametrize(("broken", "mended"), MENDED.values(), ids=MENDED)
def test_the_repair_is_the_expected_one(broken, mended):
    assert repair(broken).value == mended


def test_changes_point_into_the_callers_own_array():
    changes = repair([user(), None, HI, assistant("", use("a")), HI]).changes
    assert [(change.code, change.path) for change in changes] == [
        ("empty_message", "messages.0"),
        ("wrong_type", "messages.1"),
        ("empty_text", "messages.3.content.0"),
        ("missing_result", "messages.3.content.1"),
    ]


def test_an_old_required_flag_moves_to_the_parent():
    old = {"properties": {"a": {"required": True}, "b": {"required": False}, "c": {"required": True}}}
    (mended,) = repair(body(tools=[tool(schema=old)])).value["tools"]
    assert mended == tool(schema={"properties": {"a": {}, "b": {}, "c": {}}, "required": ["a", "c"]})


def thoughts(value):
    return re.findall(r"'signature': '(\w+)", str(value))


EDITED = [HI, assistant(THOUGHT, use("a")), HI, assistant(OTHER_THOUGHT, "Hm."), HI]


@pytest.mark.parametrize(("model", "kept"), [(BINDING_MODEL, 1), (None, 1), ("claude-nova-9", 1), (MODEL, 2)])
def test_thinking_after_an_edit_is_dropped_where_it_is_bound(model, kept):
    assert thoughts(repair(EDITED, model=model).value) == thoughts(EDITED)[:kept]


def test_an_edit_of_the_tools_drops_all_thinking_and_one_of_a_marker_none():
    history = [HI, assistant(THOUGHT, "Hm."), HI]
    assert thoughts(repair(body(*history, model=BINDING_MODEL, tools=[tool(), tool()])).value) == []
    marked = body(*history, model=BINDING_MODEL, system=[text("x", cache_control=MARK)] * 5)
    assert (errors(repair(marked).value), thoughts(repair(marked).value)) == ([], thoughts(history))


def test_thinking_blocks_are_not_left_as_new_neighbours():
    assert repair([HI, assistant(THOUGHT, "", OTHER_THOUGHT, "Hm.")], model=MODEL).value == [HI, assistant(text("Hm."))]


def test_a_warning_is_not_mended_at_the_price_of_thinking():
    history = [HI, assistant("\n", "Hm."), HI, assistant(THOUGHT, "Hm."), HI]
    assert (repair(history).value, [f.code for f in repair(history).remaining]) == (history, ["blank_text"])
    also_broken = [*history, PAIR[1]]
    assert repair(also_broken).value == [*also_broken, user(unknown("a"))]


def test_a_union_at_the_root_keeps_its_properties():
    schema = {
        "allOf": [{"$ref": "#/$defs/A"}],
        "$defs": {"A": {"properties": {"n": {"type": "integer"}}, "required": ["n"]}},
    }
    mended = repair(body(tools=[tool(schema=schema)])).value["tools"][0]["input_schema"]
    assert (mended["properties"], mended["required"]) == ({"n": {"type": "integer"}}, ["n"])


def test_a_frameworks_own_form_is_named_and_left_alone():
    """test_declined.py tries the frameworks themselves."""
    given = [{"type": "human", "content": "Hi."}]
    [finding] = check(given)
    assert (finding.code, "form of LangChain" in finding.message) == ("foreign_format", True)
    assert repair(given).value == given
