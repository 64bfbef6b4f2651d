"""What conversations pay for the text that they share, and what the log says when one pays for it again."""

import asyncio
import json
import logging
import time
from types import SimpleNamespace

import pytest
from support import ROOT, text, user

from toolbound import Caller, Limits, Tool
from toolbound.testing import HttpError, call

RULES = "Follow the returns policy. " * 400
MARK, HOUR = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}


def big(name, **options):
    """A tool of some 1,250 tokens."""
    definition = {"name": name, "description": "Read it. " * 550, "input_schema": {"type": "object"}}
    return Tool.from_schema(definition, lambda input: "ok", effect="read", **options)


def marks(request):
    """Where a request has markers, and their lifetimes."""
    body = json.loads(json.dumps(request))
    parts = {"tools": body.get("tools"), "system": body.get("system")}
    parts |= {f"messages.{n}": message["content"] for n, message in enumerate(body["messages"])}
    holders = {f"{at}.{n}": each for at, part in parts.items() if isinstance(part, list) for n, each in enumerate(part)}
    found = {at: each.get("cache_control") for at, each in (holders | {"top": body}).items()}
    return {at: marker.get("ttl", "5m") for at, marker in found.items() if marker}


def read(run):
    return run.usage.cache_read_input_tokens


def unread(run):
    return run.usage.input_tokens + run.usage.cache_creation_input_tokens


def chat(harness, tools=(), **options):
    harness.fake._then = "Yes."
    return harness.agent(list(tools), **options)


@pytest.mark.parametrize(("tools", "system"), [("ab", RULES), ("", RULES), ("ab", None), ("a", "Be brief.")])
def test_a_new_conversation_pays_only_for_its_question(both, tools, system):
    agent = chat(both, map(big, tools), system=system)
    first, second = both.ask(agent, "One?"), both.ask(agent, "Two?")
    assert unread(second) < 10 and read(second) > unread(first) - 10
    assert second.messages[0] == user("Two?")


def test_a_head_too_short_to_cache_is_sent_as_it_was_given(one):
    one.play("Yes.", system="Be brief.")
    assert marks(one.requests[0]) == {"top": "5m"}


def test_without_cache_there_is_no_marker(one):
    one.ask(chat(one, [big("a")], system=RULES, cache=False))
    assert marks(one.requests[0]) == {}


@pytest.mark.parametrize(
    ("system", "shared"),
    [
        (lambda ctx: f"You serve {ctx.caller.id}.", 1250),
        (lambda ctx: [text(RULES), text(f"You serve {ctx.caller.id}.")], 3900),
    ],
)
def test_callers_share_what_comes_before_their_own_text(one, system, shared):
    agent = chat(one, [big("a")], system=system)
    _, run = (one.ask(agent, caller=Caller(name)) for name in ("ann", "bob"))
    assert read(run) > shared and unread(run) < 25


def test_callers_share_the_tools_ahead_of_the_first_that_one_cannot_see(one):
    tools = [big("a"), big("b"), big("admin", visible=lambda ctx: ctx.caller.id == "ann"), big("c")]
    agent = chat(one, tools, system=RULES)
    runs = [one.ask(agent, f"{n}?", caller=Caller(name)) for n, name in enumerate(["ann", "bob", "cy"])]
    assert 2500 < read(runs[1]) < 2600 and unread(runs[2]) < 10


def test_a_deferred_tool_gets_no_marker(one):
    search = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    one.ask(chat(one, [search, big("a"), big("b", defer_loading=True)]))
    assert marks(one.requests[0]) == {"tools.1": "5m", "top": "5m"}


def test_a_conversation_that_loads_a_tool_still_reads_the_lasting_ones(one, lost):
    agent = chat(one, [big("a", defer_loading=False), big("refund")], search=True, system=RULES)
    one.fake.add(call("search_tools", query="refund"))
    run = one.ask(agent)
    assert one.requests[1]["tools"][-1]["name"] == "refund" and read(run) > 1250
    assert lost() == [("INFO", "tools were loaded")]


@pytest.mark.parametrize(
    ("options", "prompt", "expected"),
    [
        ({"system": [text(RULES, cache_control=HOUR), text("Today.")]}, "Go.", "tools.0=1h system.0=1h top=5m"),
        ({"system": [text(RULES, cache_control=MARK)] * 3}, "Go.", "system.0=5m system.1=5m system.2=5m top=5m"),
        ({"system": RULES, "params": {"cache_control": HOUR}}, "Go.", "tools.0=1h system.0=1h top=1h"),
        ({"system": RULES}, [text("Go.", cache_control=HOUR)], "tools.0=1h system.0=1h messages.0.0=1h"),
        (
            {"system": RULES},
            [*[text("A page.", cache_control=MARK)] * 3, text("Go.")],
            "system.0=5m messages.0.0=5m messages.0.1=5m messages.0.2=5m",
        ),
    ],
)
def test_our_markers_fit_around_the_applications(one, options, prompt, expected):
    one.fake.add(call("a"))
    assert one.ask(chat(one, [big("a")], **options), prompt).text == "Yes."
    assert " ".join(f"{at}={ttl}" for at, ttl in marks(one.requests[0]).items()) == expected


def test_a_marker_after_the_applications_hour_lasts_five_minutes(one):
    one.ask(chat(one, [big("a", cache_control=HOUR)], system=RULES))
    assert marks(one.requests[0]) == {"tools.0": "1h", "system.0": "5m", "top": "5m"}


@pytest.mark.parametrize("blocks", [18, 19, 40])
def test_a_reply_of_many_blocks_does_not_lose_the_conversation(both, blocks):
    tools = [big("a"), big("b", visible=lambda ctx: True)]
    agent = chat(both, tools, system=RULES)
    both.fake.add(["A point. "] * blocks)
    first = both.ask(agent, "Read this. " * 500)
    second = both.ask(agent, after=first)
    assert read(second) == unread(first) and "cache_control" not in str(second.messages)


REFUSALS = {
    "tools": ("tools.0.cache_control: Extra inputs are not permitted", "tools", {"system.0", "top"}),
    "system": ("system.0.cache_control: Extra inputs are not permitted", "system", {"tools.0", "top"}),
    "blocks": ("body.system: Input should be a valid string", "system", {"tools.0", "top"}),
    "go": ("cannot unmarshal array into Go struct field Request.system of type string", "system", {"tools.0", "top"}),
    "top": ("cache_control: Extra inputs are not permitted", "top", {"tools.0", "system.0", "messages.0.0"}),
    "no place given": ("Unsupported field: cache_control", "tools", {"messages.0.0"}),
    "any": ("Unsupported field: cache_control", "", set()),
    "a relay's own": ("A maximum of 4 blocks with cache_control may be provided. Found 5.", "tools", {"top"}),
}


@pytest.mark.parametrize(("message", "refused", "left"), REFUSALS.values(), ids=REFUSALS)
def test_an_agent_learns_once_which_markers_are_refused(both, caplog, message, refused, left):
    agent = chat(both, [big("a")], system=RULES)
    both.fake._then = lambda sent: HttpError(400, message) if any(refused in at for at in marks(sent)) else "Yes."
    assert both.ask(agent).text == "Yes." and "adjusted" in [record.event for record in caplog.records]
    both.requests.clear()
    assert both.ask(agent).text == "Yes."
    [request] = both.requests
    assert set(marks(request)) == left and request["system"] == RULES


def test_a_failure_with_another_cause_teaches_nothing(one):
    agent = chat(one, [big("a")], system=RULES)
    one.fake.add(*[HttpError(400, "system: the string has a forbidden word")] * 2)
    assert [one.ask(agent).status for _ in "12"] == ["stopped", "answered"]
    assert "system.0" in marks(one.requests[-1])


@pytest.mark.skipif(not (ROOT.parent / "shared" / "conversations").is_dir(), reason="they are not part of the project")
@pytest.mark.parametrize("kind", [0, 1], ids=["single questions", "whole chats"])
def test_the_bill_is_within_five_percent_of_the_least(monkeypatch, kind):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import bill

    about, kinds = bill.load()
    work = kinds[kind][:: (1, 10)[kind]]
    paid, _ = asyncio.run(bill.measure(bill.ours, about, work))
    plain, requests = asyncio.run(bill.measure(bill.CONTENDERS["toolbound, `cache=False`"], about, work))
    assert plain == 1 and 0.99 < paid / bill.least(requests) < 1.05


@pytest.fixture
def lost(caplog):
    caplog.set_level(logging.INFO, "toolbound")
    return lambda: [(record.levelname, record.changed) for record in caplog.records if record.event == "cache_lost"]


def test_a_conversation_that_keeps_its_cache_logs_nothing(one, lost, journal):
    days = iter(range(9))
    agent = chat(one, [big("a")], system=RULES, context=lambda ctx: f"Day {next(days)}.", journal=journal)
    one.fake.add(*[call("a"), "Yes."] * 3)
    runs = [one.ask(agent, conversation=name) for name in "aba"]
    assert all(map(read, runs)) and lost() == []


def test_a_system_prompt_that_keeps_changing_is_named_once(both, lost, caplog, journal):
    minutes = iter(range(9))
    agent = chat(both, system=lambda ctx: f"It is 9:0{next(minutes)}. {RULES}", journal=journal)
    for _ in range(4):
        both.ask(agent, conversation="c")
    assert lost() == [("WARNING", "system")] and "returns policy" not in caplog.text


def test_a_tool_that_comes_and_goes_is_named(one, lost):
    shown = iter([True, False])
    agent = chat(one, [big("a"), big("b", visible=lambda ctx: next(shown))], system=RULES)
    one.ask(agent, after=one.ask(agent))
    assert lost() == [("WARNING", "tools (b)")]


@pytest.mark.parametrize(
    ("change", "named"),
    [({"model": "claude-opus-5-5"}, "model"), ({"params": {"output_config": {"effort": "low"}}}, "output_config")],
)
def test_a_setting_of_one_run_is_named(one, lost, change, named):
    agent = chat(one, system=RULES)
    one.ask(agent, after=one.ask(agent, "Read this. " * 500), **change)
    assert lost() == [("WARNING", named)]


@pytest.mark.parametrize(
    ("tools", "system", "named"),
    [("ab", "New. " + RULES, "system"), ("abc", RULES, "tools (c)"), ("ba", RULES, "the order of the tools")],
)
def test_a_change_between_processes_is_named(one, lost, journal, tools, system, named):
    one.ask(chat(one, map(big, "ab"), system=RULES, journal=journal), conversation="c")
    one.ask(chat(one, map(big, tools), system=system, journal=journal), conversation="c")
    assert lost() == [("WARNING", named)]


@pytest.mark.parametrize(("seconds", "levels"), [(0, ["WARNING"]), (301, [])])
def test_a_cache_that_the_endpoint_dropped_is_logged_unless_it_had_expired(one, lost, monkeypatch, seconds, levels):
    agent = chat(one, system=RULES)
    first = one.ask(agent)
    monkeypatch.setattr("toolbound.testing._meter.time", SimpleNamespace(monotonic=lambda: time.monotonic() + 301))
    monkeypatch.setattr("toolbound._runtime.lost_cache.time", SimpleNamespace(time=lambda: time.time() + seconds))
    assert read(one.ask(agent, after=first)) == 0
    assert lost() == [(level, "nothing, so the endpoint dropped it") for level in levels]


def test_a_compaction_is_no_warning(one, lost):
    agent, run = chat(one, system=RULES, limits=Limits(context=8000)), None
    for n in range(6):
        run = one.ask(agent, f"Page {n}. " * 600, after=run)
    assert lost() == [("INFO", "the history was compacted")]
