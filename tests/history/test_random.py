"""Valid histories, damaged at random, and data that is no history at all."""

import copy
import json
import re
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sources import PAGE, SUMMARY, cited, document, encoded, hit, quoting, reference
from support import (
    BINDING_MODEL,
    FOUND,
    IMAGE,
    MODEL,
    SEARCHING,
    THOUGHT,
    assistant,
    errors,
    result,
    sized,
    text,
    use,
    user,
)

from toolbound.history import check, estimate_tokens, repair, trim

models = st.sampled_from([None, MODEL, BINDING_MODEL])


@st.composite
def histories(draw):
    """What users wrote and tools returned carries a mark such as <7>, and each signature is unique."""
    numbers, messages = count(), []

    def thinking():
        return [THOUGHT | {"signature": f"sig{next(numbers)}"}] if draw(st.booleans()) else []

    for _ in range(draw(st.integers(1, 4))):
        prompt = f"问题 <{next(numbers)}>"
        messages.append(draw(st.sampled_from([user(prompt), user(text(prompt)), user(IMAGE, prompt)])))
        for _ in range(draw(st.integers(0, 2))):
            ids = [f"t{next(numbers)}" for _ in range(draw(st.integers(1, 3)))]
            server = {"id": f"srvtoolu_{next(numbers)}"} if draw(st.integers(0, 3)) == 0 else None
            search = (
                [SEARCHING | server, FOUND | {"tool_use_id": server["id"], "content": [f"<{next(numbers)}>"]}]
                if server
                else []
            )
            messages.append(assistant(*thinking(), "Hm.", *search, *(use(i, of=i) for i in ids)))
            results = [result(i, f"{i} gave <{next(numbers)}>", is_error=draw(st.booleans())) for i in ids]
            messages.extend([user(r) for r in results] if draw(st.booleans()) else [user(*results)])
        messages.append(assistant(*thinking(), text("Done.")))
    return copy.deepcopy(messages)


@st.composite
def citing_histories(draw):
    """Sources of every kind, with answers that quote them. A summary may stand first."""
    numbers, messages = count(), [assistant(SUMMARY)] * draw(st.booleans())
    sources, citations = {"document": 0, "search_result": 0}, []

    def some(make):
        blocks = [make(f"<{next(numbers)}>") for _ in range(draw(st.integers(0, 2)))]
        for block in blocks:
            citations.append(quoting(block, sources[block["type"]]))
            sources[block["type"]] += 1
        return blocks

    for n in range(draw(st.integers(1, 4))):
        messages.append(user(*some(document), *some(hit), f"<{next(numbers)}>"))
        if draw(st.booleans()):
            found = some(draw(st.sampled_from([document, hit]))) or [reference("lookup")]
            messages += [assistant(use(f"t{n}")), user(result(f"t{n}", found))]
        search = []
        if draw(st.booleans()):
            page = PAGE | {"url": f"https://example.com/{n}"}
            search = [SEARCHING | {"id": f"srvtoolu_{n}"}, FOUND | {"tool_use_id": f"srvtoolu_{n}", "content": [page]}]
            citations.append(quoting(page))
        quoted = draw(st.lists(st.sampled_from(citations), max_size=3)) if citations else []
        messages.append(assistant(*search, cited(*quoted) if quoted else text("Done.")))
    return json.loads(json.dumps(messages))


def damage(draw, messages):
    lists = [messages, *(m["content"] for m in messages if isinstance(m["content"], list))]
    items = draw(st.sampled_from([messages, *lists]))
    if not items:
        return
    i, j = (draw(st.integers(0, len(items) - 1)) for _ in range(2))
    item = items[i]
    match draw(st.sampled_from(["drop", "duplicate", "swap", "cut", "empty", "move", "id", "role"])):
        case "drop":
            del items[i]
        case "duplicate":
            items.insert(j, copy.deepcopy(item))
        case "swap":
            items[i], items[j] = items[j], item
        case "cut":
            items[:] = items[min(i, j) : max(i, j) + 1]
        case "empty":
            for key in item.keys() & {"content", "text", "signature", "input"}:
                item[key] = draw(st.sampled_from(["", None, []]))
        case "move" if items is not messages:
            other = draw(st.sampled_from(lists[1:]))
            other.insert(draw(st.integers(0, len(other))), items.pop(i))
        case "id":
            for key in item.keys() & {"id", "tool_use_id"}:
                item[key] = draw(st.sampled_from(["", "a.b", "same", None]))
        case "role" if items is messages:
            item["role"] = draw(st.sampled_from(["user", "assistant"]))


@st.composite
def damaged(draw):
    messages = draw(histories())
    for _ in range(draw(st.integers(1, 6))):
        damage(draw, messages)
    return [*messages, user("And now?")]


def marks(value):
    return set(re.findall(r"<\d+>", json.dumps(value)))


def flat(messages):
    return [
        (m["role"], block)
        for m in messages
        for block in ([text(m["content"])] if isinstance(m["content"], str) else m["content"] or [])
        if m["content"]
    ]


def of_type(messages, kind):
    return [block for _, block in flat(messages) if block["type"] == kind]


@given(histories(), models)
def test_a_valid_history_is_left_alone(messages, model):
    repaired = repair(messages, model=model)
    assert (repaired.value, repaired.changes, repaired.remaining) == (messages, [], [])


@pytest.mark.sweep
@settings(max_examples=sized(150, 1500))
@given(damaged(), models, st.booleans())
def test_repair_keeps_its_promises(messages, model, as_body):
    value = {"model": model or "new", "max_tokens": 9, "messages": messages} if as_body else messages
    before = copy.deepcopy(value)
    repaired = repair(value, model=model)
    mended = repaired.value["messages"] if as_body else repaired.value

    assert value == before
    assert errors(repaired.value, model=model) == []
    assert repaired.remaining == check(repaired.value, model=model)
    assert bool(repaired.changes) == (repaired.value != value)
    assert check(value, model=model) or not repaired.changes
    assert repair(repaired.value, model=model).changes == []
    assert marks(mended) == marks(messages)

    successes = [block.get("content") for block in of_type(messages, "tool_result") if not block["is_error"]]
    assert all(block.get("content") in successes for block in of_type(mended, "tool_result") if not block["is_error"])
    inputs = [block["input"] for block in of_type(messages, "tool_use")]
    assert all(b["input"] in [*inputs, {}, {"INVALID_JSON": "[]"}] for b in of_type(mended, "tool_use"))
    assert all(block in of_type(messages, "thinking") for block in of_type(mended, "thinking"))
    if model != MODEL:
        kept = [n for n, (_, block) in enumerate(flat(mended)) if block["type"] == "thinking"]
        assert not kept or flat(mended)[: kept[-1]] == flat(messages)[: kept[-1]]


@pytest.mark.sweep
@settings(max_examples=sized(40, 400))
@given(histories() | damaged().map(lambda messages: repair(messages).value), st.integers(0, 12_000), models)
def test_trim_keeps_its_promises(messages, budget, model):
    before = copy.deepcopy(messages)
    trimmed, least = trim(messages, max_tokens=budget, model=model), trim(messages, max_tokens=0, model=model)

    def unthinking(history):
        return [entry for entry in flat(history) if entry[1]["type"] != "thinking"]

    assert (messages, errors(trimmed)) == (before, [])
    assert estimate_tokens(trimmed) <= budget or trimmed == least
    remaining = iter(unthinking(messages))
    notes = "[Automatic note] Earlier messages were dropped", "[Automatic note] Some earlier calls are not shown"
    kept = [entry for entry in unthinking(trimmed) if not entry[1].get("text", "").startswith(notes)]
    assert all(entry in remaining for entry in kept)
    assert unthinking(trimmed)[-1] == unthinking(messages)[-1]
    assert trim(trimmed, max_tokens=budget, model=model) == trimmed
    if estimate_tokens(messages) <= budget:
        assert trimmed == messages
    elif trimmed != messages:
        assert trimmed[0]["role"] == "user"
        assert model == MODEL or not of_type(trimmed, "thinking")


def assert_citations_are_true(messages):
    """Counts the sources anew, and holds each citation to the one that it quoted."""
    seen = {"document": [], "search_result": [], "web_search_result": []}
    for role, outer in flat(messages):
        inner = outer.get("content") if outer["type"].endswith("tool_result") else None
        for block in [outer, *(inner if isinstance(inner, list) else [])]:
            seen.get(block["type"], []).append(block.get("url") or block.get("title"))
        for citation in outer.get("citations", []) if (role, outer["type"]) == ("assistant", "text") else []:
            if "url" in citation:
                assert citation["url"] in seen["web_search_result"]
            else:
                kind = "document" if "document_index" in citation else "search_result"
                assert seen[kind][citation[f"{kind}_index"]] == citation["cited_text"]


@pytest.mark.sweep
@settings(max_examples=sized(40, 400))
@given(citing_histories(), st.data())
def test_repair_leaves_no_citation_pointing_at_the_wrong_source(messages, data):
    assert check(messages) == []
    strays = [SUMMARY, encoded(b"\0"), reference("gone"), text("<999>", id="x"), hit("<998>", citations=None)]
    for _ in range(data.draw(st.integers(1, 4))):
        damage(data.draw, messages)
    lists = [b["content"] for _, b in flat(messages) if b["type"] == "tool_result" and type(b["content"]) is list]
    if lists := lists + [m["content"] for m in messages if type(m["content"]) is list]:
        data.draw(st.sampled_from(lists)).append(copy.deepcopy(data.draw(st.sampled_from(strays))))
    request = {"model": MODEL, "max_tokens": 9, "messages": [*messages, user("And now?")]}
    repaired = repair(request)
    assert (errors(repaired.value), repair(repaired.value).changes) == ([], [])
    assert_citations_are_true(repaired.value["messages"])
    # A citation repeats its source's mark, and goes when the source does.
    said = [block | {"citations": None} for _, block in flat(messages)]
    assert marks(repaired.value) >= marks(said)


@pytest.mark.sweep
@settings(max_examples=sized(30, 300))
@given(citing_histories(), st.integers(0, 2_000))
def test_trim_keeps_the_summary_and_every_citation_that_still_has_a_source(messages, budget):
    trimmed = trim(messages, max_tokens=budget)
    assert (check(trimmed), trim(trimmed, max_tokens=budget)) == ([], trimmed)
    assert (trimmed[0] == assistant(SUMMARY)) == (messages[0] == assistant(SUMMARY))
    assert_citations_are_true(trimmed)
    left = marks([block for role, block in flat(trimmed) if role == "user"])
    assert marks(trimmed[-1]) == marks(messages[-1]) & left


KEYS = (
    "messages role content type text id name input tool_use_id is_error status caller tool_id source data media_type "
    "signature thinking cache_control ttl tools input_schema properties required strict anyOf $ref system tool_choice "
    "model max_tokens budget_tokens container thread tool_calls function parts toolset_name output_config format "
    "schema allowed_callers defer_loading citations title url document_index document_title cited_text "
    "search_result_index tool_name tool tool_changes definition compaction resumption token context_management edits"
)
WORDS = (
    "user assistant system tool text tool_use tool_result image document thinking server_tool_use base64 running "
    "web_search_tool_result object enabled any none continue code_execution_1 claude-opus-5-5 claude-3-haiku 1h a "
    "compaction search_result tool_reference tool_addition char_location search_result_location application/pdf"
)
leaves = (
    st.none() | st.booleans() | st.integers(-1, 2) | st.floats() | st.sampled_from([*WORDS.split(), "", " ", "\ud83c"])
)
anything = st.recursive(
    leaves | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=5),
    max_leaves=12,
)


@st.composite
def corrupted(draw):
    """A request with arbitrary values in arbitrary places, which gets further than arbitrary JSON does."""
    schema = {"type": "object", "properties": {"a": {"type": "string"}}, "additionalProperties": False}
    request = {
        "model": MODEL,
        "max_tokens": 9,
        "system": [text("Be brief.", cache_control={"type": "ephemeral"})],
        "tools": [{"name": "lookup", "strict": True, "input_schema": schema}],
        "tool_choice": {"type": "tool", "name": "lookup"},
        "thinking": {"type": "adaptive"},
        "messages": draw(histories() | citing_histories()),
    }

    def containers(value):
        if isinstance(value, dict | list):
            yield value
            for item in value.values() if isinstance(value, dict) else value:
                yield from containers(item)

    for _ in range(draw(st.integers(1, 4))):
        holder = draw(st.sampled_from(list(containers(request))))
        if isinstance(holder, dict):
            holder[draw(st.sampled_from(list(holder) or ["type"]) | st.sampled_from(KEYS.split()))] = draw(anything)
        else:
            holder.insert(draw(st.integers(0, len(holder))), draw(anything))
    return request


@pytest.mark.sweep
@settings(max_examples=sized(150, 1500))
@given(anything | corrupted() | corrupted())
def test_arbitrary_json_gives_findings_and_never_an_exception(value):
    before = json.dumps(value)
    assert all(str(finding).encode() for finding in check(value))
    repaired = repair(value)
    assert json.dumps(value) == before
    assert repaired.remaining == check(repaired.value)
    assert repair(repaired.value).changes == []
