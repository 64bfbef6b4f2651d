"""FakeClaude's bill. The requests are written by hand, so that the loop's own markers play no part."""

import copy
import json
from types import SimpleNamespace

import pytest
from support import IMAGE, MODEL, assistant, result, text, use, user

from toolbound import history
from toolbound.testing import FakeClaude, Reply

MARK, HOUR = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}


def tokens(count, letter="x", **fields):
    """A text block of exactly this many tokens."""
    return text(letter * (count * 4 - len('{"type":"text","text":""}')), **fields)


@pytest.fixture
def api(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("toolbound.testing._meter.time", clock)
    with FakeClaude(then="Yes.") as fake:
        client = fake.client()

        def usage(*messages, after=0, model=MODEL, **body):
            clock.now += after
            messages = list(messages or [user(tokens(10))])
            return client.messages.create(model=model, max_tokens=9, messages=messages, extra_body=body).usage

        def bill(*messages, **body):
            used = usage(*messages, **body)
            return used.input_tokens, used.cache_creation_input_tokens, used.cache_read_input_tokens

        yield SimpleNamespace(fake=fake, usage=usage, bill=bill)


def test_only_what_was_written_at_a_marker_is_read(api):
    system = [tokens(2000)]
    assert api.bill(system=system) == (2010, 0, 0)
    assert api.bill(system=system, cache_control=MARK) == (0, 2010, 0)
    assert api.bill(user(tokens(10, "y")), system=system, cache_control=MARK) == (0, 2010, 0)
    assert api.bill(system=system, cache_control=MARK) == (0, 0, 2010)
    assert api.bill(system=system) == (2010, 0, 0)
    assert [api.bill(system=[tokens(2000, cache_control=MARK)]) for _ in "12"] == [(10, 2000, 0), (10, 0, 2000)]


@pytest.mark.parametrize(
    ("model", "fewest"), [("claude-opus-5", 512), (MODEL, 1024), ("claude-opus-4-7", 2048), ("claude-haiku-4-5", 4096)]
)
def test_a_short_prefix_is_not_cached(api, model, fewest):
    bills = [api.bill(user(tokens(size)), model=model, cache_control=MARK) for size in (fewest - 1, fewest)]
    assert bills == [(fewest - 1, 0, 0), (0, fewest, 0)]


@pytest.mark.parametrize(("marker", "seconds"), [(MARK, 300), (HOUR, 3600)])
def test_an_entry_lives_on_from_its_last_use(api, marker, seconds):
    system = [tokens(2000, cache_control=marker)]
    waits = (0, seconds - 1, seconds - 1, seconds)
    assert [api.bill(system=system, after=wait)[2] for wait in waits] == [0, 2000, 2000, 0]


def test_writes_are_split_by_lifetime(api):
    split = api.usage(system=[tokens(2000, cache_control=HOUR)], cache_control=MARK).cache_creation
    assert (split.ephemeral_1h_input_tokens, split.ephemeral_5m_input_tokens) == (2000, 10)


def test_an_entry_is_there_only_once_its_response_has_begun(api):
    api.bill(user(tokens(2000)), cache_control=MARK)
    api.fake.add(Reply("Yes.", delay=0.01))
    assert api.bill(user(tokens(2000)), cache_control=MARK, after=0.005) == (0, 2000, 0)


@pytest.mark.parametrize(("blocks", "read"), [(18, 2000), (19, 0)])
def test_a_read_looks_back_twenty_positions(api, blocks, read):
    api.bill(first := user(tokens(2000)), cache_control=MARK)
    assert api.bill(first, assistant(*[text("A")] * blocks), user("So?"), cache_control=MARK)[2] == read


def test_a_run_of_calls_or_results_is_one_position(api):
    api.bill(first := user(tokens(2000)), cache_control=MARK)
    ids = [f"t{n}" for n in range(30)]
    assert api.bill(first, assistant(*map(use, ids)), user(*map(result, ids)), cache_control=MARK)[2] == 2000


@pytest.mark.parametrize(
    ("change", "keeps_system"),
    [
        ({"tool_choice": {"type": "none"}}, True),
        ({"thinking": {"type": "adaptive"}}, True),
        ({"model": "claude-sonnet-4-5"}, False),
        ({"tools": [{"name": "b", "input_schema": {"type": "object"}}]}, False),
    ],
)
def test_a_change_loses_what_comes_after_it(api, change, keeps_system):
    tools = [{"name": "a", "input_schema": {"type": "object"}}]
    body = {"tools": tools, "system": [tokens(2000, cache_control=MARK)], "cache_control": MARK}
    written = api.bill(**body)[1]
    assert api.bill(**body | change)[2] == (written - 10) * keeps_system


def test_a_deferred_tool_is_free_until_it_is_referred_to_and_keeps_the_cache(api):
    search = {"name": "lookup", "input_schema": {"type": "object"}}
    big = {"name": "big", "description": "x" * 20_000, "input_schema": {"type": "object"}, "defer_loading": True}
    first = user(tokens(2000))
    written = api.bill(first, tools=[search], cache_control=MARK)[1]
    assert api.bill(first, tools=[search, big], cache_control=MARK) == (0, 0, written)
    found = user(result("a", [{"type": "tool_reference", "tool_name": "big"}]))
    _, more, read = api.bill(first, assistant(use("a")), found, tools=[search, big], cache_control=MARK)
    assert read == written and 5000 < more < 5100


def test_a_result_for_the_models_code_is_free(api):
    code = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "code_execution", "input": {"code": "x"}}
    asked = use("a") | {"caller": {"type": "code_execution_20250825", "tool_id": "srvtoolu_1"}}
    tools = [
        {"type": "code_execution_20250825", "name": "code_execution"},
        {"name": "lookup", "input_schema": {"type": "object"}, "allowed_callers": ["code_execution_20250825"]},
    ]
    messages = [user("Go."), assistant(code, asked), user(result("a", "x" * 40_000))]
    assert api.bill(*messages, tools=tools, container="c")[0] < 200


def test_a_picture_is_not_billed_as_text(api):
    assert 1500 <= api.bill(user(IMAGE))[0] < 1600


def test_a_marked_system_prompt_is_still_its_text_to_a_test(api):
    api.bill(system=[block := text("Be brief.", cache_control=MARK)])
    [request] = api.fake.requests
    system = request["system"]
    assert system == "Be brief." == request.get("system") and system != "Be kind."
    assert "brief" in system and "kind" not in system and system.startswith("Be")
    assert system == [block] == copy.deepcopy(system) == json.loads(json.dumps(request))["system"]
    assert history.check(request) == []
