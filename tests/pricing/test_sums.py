"""What one reply costs. Each sum is written out from the published prices, in millionths of a dollar."""

import decimal
import json
from decimal import Decimal

import pytest
from support import exchanges, needs_recordings

from toolbound._model.assembly import Assembly
from toolbound._pricing import catalog
from toolbound._pricing.bill import read_bill
from toolbound._pricing.prices import Prices
from toolbound.testing import Reply

MILLION = 1_000_000
OPUS, OLDER, HAIKU = "claude-opus-5-5", "claude-opus-4-8", "claude-haiku-5-5"


def used(given=0, said=0, *, read=0, write=0, hour=0, **more):
    lifetimes = {"ephemeral_5m_input_tokens": write, "ephemeral_1h_input_tokens": hour}
    cache = {"cache_read_input_tokens": read, "cache_creation_input_tokens": write + hour, "cache_creation": lifetimes}
    return {"input_tokens": given, "output_tokens": said} | cache | more


def dollars(millionths):
    return None if millionths is None else Decimal(str(round(millionths, 6))) / MILLION


def cost(model, usage, *, request=(), prices=None, is_regional=False, **reply):
    bill = read_bill({"model": model} | dict(request), {"model": model, "usage": usage} | reply)
    return bill and Prices(prices).cost(bill, is_regional=is_regional)


def refused(category):
    return {"stop_reason": "refusal", "stop_details": {"type": "refusal", "category": category}}


def handover(category, refuser=OPUS, to=OLDER):
    trigger = {"type": "refusal", "category": category}
    return {"type": "fallback", "from": {"model": refuser}, "to": {"model": to}, "trigger": trigger}


# The counts in this table are those of replies from the real API.
RECORDED = {
    "a search": (
        "claude-haiku-4-5-20251001",
        {"usage": used(32_756, 593, server_tool_use={"web_search_requests": 1, "web_fetch_requests": 0})},
        32_756 * 1 + 593 * 5 + 10_000,
    ),
    "a cache read and a write": (
        "claude-sonnet-5",
        {"usage": used(6, 489, read=20_443, write=574, inference_geo="global", service_tier="standard")},
        6 * 2 + 489 * 10 + 20_443 * 0.2 + 574 * 2.5,
    ),
    "writes of both lifetimes": (
        "claude-sonnet-4-6",
        {"usage": used(3, 6, write=336, hour=9441)},
        3 * 3 + 6 * 15 + 336 * 3.75 + 9441 * 6,
    ),
    "only a compaction": (
        "claude-opus-4-6",
        {"usage": {"input_tokens": 0, "output_tokens": 0, "iterations": [used(83_555, 139, type="compaction")]}},
        83_555 * 5 + 139 * 25,
    ),
    "a compaction and then the answer": (
        "claude-opus-4-6",
        {"usage": used(224, 22, iterations=[used(83_555, 154, type="compaction"), used(224, 22, type="message")])},
        (83_555 + 224) * 5 + (154 + 22) * 25,
    ),
    "an advisor": (
        "claude-sonnet-5",
        {
            "usage": used(
                2417,
                133,
                iterations=[
                    used(1128, 121, type="message"),
                    used(2529, 38, type="advisor_message", model=OLDER),
                    used(1289, 12, type="message"),
                ],
            )
        },
        2417 * 2 + 133 * 10 + 2529 * 5 + 38 * 25,
    ),
    "a call from code, with no pass of the model": (
        "claude-opus-4-5-20251101",
        {"usage": used(), "content": [{"type": "tool_use", "caller": {"type": "code_execution_20260120"}}]},
        0,
    ),
    "a refusal that is billed": ("claude-fable-5-1", {"usage": used(97)} | refused("reasoning_extraction"), 97 * 10),
}


@pytest.mark.parametrize(("model", "fields", "expected"), RECORDED.values(), ids=RECORDED)
def test_recorded_counts_cost_what_the_price_list_says(both, model, fields, expected):
    assert cost(model, **fields) == dollars(expected)
    if "content" not in fields:
        assert both.play(Reply("Done.", **fields), model=model).cost == dollars(expected)


@pytest.mark.parametrize(
    ("model", "given", "said", "read"),
    [
        ("claude-fable-5-2", 8, 40, 0.2),
        ("claude-mythos-5-2", 8, 40, 0.2),
        ("claude-mythos-5-1", 10, 50, 0.25),
        ("claude-mythos-5", 10, 50, 1),
        ("claude-opus-5-6", 4, 20, 0.2),
        ("claude-opus-5-5", 4, 20, 0.2),
        ("claude-opus-4-5-20251101", 5, 25, 0.5),
        ("claude-sonnet-5-6-20261201", 2, 10, 0.1),
        ("claude-sonnet-4-5@20250929", 3, 15, 0.3),
        ("anthropic/claude-haiku-4.5", 1, 5, 0.1),
        ("claude-3-5-haiku-latest", 0.8, 4, 0.08),
        ("claude-haiku-5-5", 0.1, 0.5, 0.01),
    ],
)
def test_each_kind_of_token_has_its_price(model, given, said, read):
    kinds = [used(1000), used(0, 1000), used(read=1000), used(write=1000), used(hour=1000)]
    assert [cost(model, usage) for usage in kinds] == [
        dollars(1000 * price) for price in (given, said, read, given * 1.25, given * 2)
    ]


@pytest.mark.parametrize(
    ("model", "usage", "asked", "expected"),
    [
        (OPUS, used(100, 10, inference_geo="us"), {}, 600 * 1.1),
        (OPUS, used(100, 10), {"inference_geo": "us"}, 600 * 1.1),
        (OPUS, used(100, 10, inference_geo="not_available"), {"inference_geo": "us"}, 600),
        (OPUS, used(100, 10, service_tier="batch"), {}, 300),
        (OPUS, used(100, 10, speed="fast", inference_geo="us"), {}, 600 * 2 * 1.1),
        (OPUS, used(100, 10, speed="standard"), {"speed": "fast"}, 600),
        (OPUS, used(100, 10, service_tier="batch", server_tool_use={"web_search_requests": 2}), {}, 300 + 20_000),
        ("claude-sonnet-5", used(100, 10, speed="fast"), {}, None),
        (HAIKU, used(10_000, 10, read=90_000), {}, 1000 + 5 + 900),
        (HAIKU, used(10_001, 10, read=90_000), {}, (1000.1 + 5 + 900) * 5),
        (HAIKU, used(120_000, 2, iterations=[used(60_000, 1, type="message")] * 2), {}, 12_000 + 1),
        (OPUS, {"cache_creation_input_tokens": 100, "input_tokens": None}, {}, 500),
        (OPUS, used(write=10, hour=20) | {"cache_creation_input_tokens": 100}, {}, 80 * 5 + 20 * 8),
        (OPUS, used(100, 10, iterations=[used(1000, type="compaction")]), {}, 600 + 4000),
        (OPUS, used(100, 10, iterations=[used(5, type="advisor_message", model="claude-new-9")]), {}, None),
    ],
)
def test_what_changes_a_price(model, usage, asked, expected):
    assert cost(model, usage, request=asked) == dollars(expected)


@pytest.mark.parametrize(
    "usage",
    [
        None,
        "many",
        {},
        used(),
        used(-5, 10),
        used("5", 1),
        used(1.5, 1),
        used(True, 1),
        used(10**30),
        {"iterations": 3},
    ],
)
def test_counts_that_are_missing_or_cannot_be_true_give_no_cost(usage):
    assert cost(OPUS, usage) is None


@pytest.mark.parametrize("model", ["claude-opus-9", "claude-opus-5-7", "deepseek-chat", "gpt-5", "claude-" * 100_000])
def test_a_model_that_is_not_listed_has_no_cost(model):
    assert cost(model, used(100, 10)) is None


@pytest.mark.parametrize(
    ("category", "said", "expected"),
    [("cyber", 0, 0), (None, 0, 0), ("cyber", 10, 600), ("bio", 0, 400), ("a_new_one", 0, 400), (["odd"], 0, 400)],
)
def test_a_refusal_before_any_output_is_free_in_some_categories(category, said, expected):
    assert cost(OPUS, used(100, said), **refused(category)) == dollars(expected)


@pytest.mark.parametrize(
    ("category", "said", "first"), [("cyber", 0, 0), ("bio", 0, 535 * 4), ("cyber", 7, 2140 + 140)]
)
def test_each_model_of_a_server_side_fallback_has_its_own_price(both, category, said, first):
    passes = [used(535, said, type="message", model=OPUS), used(412, 264, type="fallback_message", model=OLDER)]
    # A stream begins under the name of the model that then refuses.
    named = OPUS if both.streamed else OLDER
    run = both.play(
        Reply(handover(category), "Done.", model=named, usage=used(412, 264, iterations=passes)), model=OPUS
    )
    assert (run.cost, run._state.replies.last.model) == (dollars(first + 412 * 5 + 264 * 25), OLDER)


def test_the_price_and_speed_of_the_model_that_was_asked_do_not_pass_to_its_fallback():
    passes = [used(100, 1, type="message", model=OPUS), used(100, 10, type="fallback_message", model=OLDER)]
    asked, own = {"model": OPUS, "speed": "fast"}, {OPUS: {"input": 1, "output": 1}}
    usage = used(100, 10, speed="standard", iterations=passes)
    assert cost(OLDER, usage, request=asked, prices=own, content=[handover("cyber")]) == dollars(101 * 2 + 750)
    assert cost(OLDER, usage | {"iterations": passes[1:]}, request=asked, prices=own) == dollars(750)


def test_a_region_of_a_cloud_costs_a_tenth_more_as_in_the_librarys_own_table_for_bedrock():
    from genai_prices import Usage, calc_price

    models = ["opus-5-5", "sonnet-4-5-20250929-v1:0", "sonnet-4-20250514-v1:0", "opus-4-1-20250805-v1:0"]
    names = [f"{where}anthropic.claude-{model}" for model in models for where in ("", "us.", "eu.")]
    for name in [*names, "global.anthropic.claude-opus-5-5", "us.anthropic.claude-3-5-haiku-20241022-v1:0"]:
        listed = calc_price(Usage(input_tokens=1000, output_tokens=100), name, provider_id="aws").total_price
        answered = name.partition("anthropic.")[2].removesuffix("-v1:0")
        assert (name, cost(answered, used(1000, 100), request={"model": name})) == (name, listed)
    assert cost(OPUS, used(100, 10), is_regional=True) == dollars(660)


def test_own_prices_come_first_by_any_name_of_the_model():
    own = {"input": 0.1, "output": 0.2}
    usage = used(10, 10, read=100, write=100, hour=100)
    usual = dollars(1 + 2 + 100 * 0.01 + 100 * 0.125 + 100 * 0.2)
    assert cost("claude-haiku-4-5-20251001", usage, prices={"claude-haiku-4-5": own}) == usual
    assert cost("glm-4.6", usage, request={"model": "cheap"}, prices={"cheap": own}) == usual
    assert cost("glm-4.6", usage, request={"model": OPUS}) is None
    assert cost("m", usage, prices={"m": own | {"cache_read": 0, "cache_write": 1}}) == dollars(3 + 100 + 160)
    assert cost("m", usage, prices={"m": {"input": 0, "output": 0}}) == 0


@pytest.mark.parametrize("model", [OPUS, OLDER, "claude-fable-5-1", "claude-haiku-4-5-20251001"])
def test_a_discount_on_input_and_output_is_a_discount_on_the_cache_too(model):
    listed = {"input": cost(model, used(1000)) * 1000, "output": cost(model, used(0, 1000)) * 1000}
    own = {kind: price * Decimal("0.8") for kind, price in listed.items()}
    usage = used(5, 300, read=90_000, write=500, hour=700)
    assert cost(model, usage, prices={model: own}) == cost(model, usage) * Decimal("0.8")
    assert cost(model, used(read=1000), prices={model: own | {"cache_read": 7}}) == dollars(7000)


def test_the_applications_decimal_context_rounds_nothing():
    with decimal.localcontext(prec=2, traps=[decimal.Inexact, decimal.FloatOperation]):
        found = cost("m", used(12_345, write=1, inference_geo="us"), prices={"m": {"input": 1.234, "output": 1}})
    assert found == Decimal("0.01675879975")


def test_the_models_that_are_filled_in_are_still_missing_from_the_library():
    assert [name for name in catalog._PRICED_AS if catalog._look_up(name, is_fast=False)] == []


@needs_recordings
def test_every_recorded_reply_has_a_cost_and_the_library_agrees_where_it_can():
    from genai_prices import extract_usage

    compared = 0
    for name, exchange in exchanges():
        reply, assembly = exchange["response"], Assembly(None)
        for line in (exchange["sse"] or "").splitlines():
            if line.startswith("data:"):
                assembly.add(json.loads(line[5:]))
        reply = assembly.message() if assembly.finished else reply
        if not isinstance(reply, dict) or "usage" not in reply:
            continue
        ours = Prices(None).cost(read_bill(exchange["request"], reply))
        assert ours is not None, name
        if all(part["type"] == "message" for part in reply["usage"].get("iterations") or ()):
            assert ours == extract_usage(reply, provider_id="anthropic").calc_price().total_price, name
            compared += 1
    assert compared > 300
