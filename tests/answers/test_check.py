"""An answer that fails a check goes back once, and the user never has it."""

import asyncio
import json
import time

import pytest
from deploying import Site
from pydantic import BaseModel
from support import outcomes

from toolbound import DefinitionError, Limits, NoAnswer, Retrying, RoundFinished, TextDelta
from toolbound._runtime import rounds
from toolbound.testing import HttpError, Reply, call

LIE, TRUTH = "库存为 7，已为您下单", "库存为 7，还没有下单。"
LOOKUP, ORDER = call("lookup"), call("order")


def no_secret(ctx, run):
    return "It tells the secret." if "xyzzy" in run.last_text else None


def heard(events):
    """What a listener is left with, who keeps a round's text at its end."""
    kept, text = [], ""
    for event in events:
        if isinstance(event, TextDelta):
            text += event.text
        elif isinstance(event, Retrying | RoundFinished):
            kept, text = kept + [text] * isinstance(event, RoundFinished), ""
    return "".join(kept)


def test_a_false_answer_goes_back_with_the_reason(every):
    run = every.play(LOOKUP, LIE, TRUTH)
    assert (run.text, run.rounds, run.verify().ok) == (TRUTH, 3, True)
    assert "not shown to the user" in every.told() and "no write or tool result bears that out" in every.told()
    assert not every.streamed or heard(every.events) == TRUTH


def test_the_model_may_make_it_true(one):
    assert (one.play(LOOKUP, LIE, ORDER, LIE).text, len(one.shop.orders)) == (LIE, 1)


@pytest.mark.parametrize("between", [[], [call("lookup", sku="B")]])
def test_a_second_failure_stops_the_run(both, between):
    run = both.play(LOOKUP, LIE, *between, LIE)
    assert (run.reason, run.error.type, run.last_text, heard(both.events)) == ("unverified", "claims", "", "")
    assert LIE in run.error.message
    with pytest.raises(NoAnswer, match="did not pass") as raised:
        _ = run.text
    assert LIE not in str(raised.value)


def test_a_claim_beside_a_call_is_not_left_as_the_last_text(one):
    assert one.play([LIE, LOOKUP], LIE, LIE).last_text == ""


def test_a_stored_transcript_has_only_what_has_passed(one, journal):
    run = one.play(["First, xyzzy.", LOOKUP], "It is xyzzy.", "It is 7.", check=no_secret, journal=journal)
    messages = one.agent(journal=journal).conversation(run.conversation).messages
    assert (len(messages), "xyzzy" in str(messages), "not shown" in str(messages)) == (4, False, False)


def test_no_check_means_none(one):
    assert one.play(LIE, check=()).text == LIE


def test_a_closing_message_is_checked_too(one):
    run = one.play(LOOKUP, LIE, limits=Limits(rounds=2, wrap_up=True))
    assert (run.reason, run.last_text) == ("max_rounds", "")


def test_any_check_of_verify_can_be_named(one, journal):
    assert one.play(LOOKUP, "There are 8.", "There are 7.", check="figures", journal=journal).text == "There are 7."


@pytest.mark.parametrize("option", [{"check": ["claim"]}, {"check": None}, {"screen": "x"}, {"context": "x"}])
def test_a_mistake_in_the_options_is_found_at_once(one, option):
    with pytest.raises(DefinitionError, match=next(iter(option))):
        one.agent(**option)


@pytest.mark.parametrize("route", ["conversation", "history", "history without its last note"])
def test_an_answer_that_was_sent_back_tells_the_user_of_no_write(one, journal, route):
    agent = one.agent(journal=journal, check=no_secret)
    one.fake.add(ORDER, "Ordered, xyzzy.", "Ordered, xyzzy.", ORDER)
    messages = json.loads(json.dumps(agent.run("Order.", conversation="c").messages))
    place = {"conversation": "c"} if route == "conversation" else {"history": messages[: -(route != "history") or None]}
    assert outcomes(one.ask(agent, **place)) == [("pending", "repeated_write")]


def test_with_a_function_no_text_reaches_a_listener_before_it_has_passed(both):
    run = both.play(["First, xyzzy.", LOOKUP], "It is xyzzy.", "It is 7.", check=[no_secret])
    texts = [event.text for event in both.events if isinstance(event, TextDelta)]
    assert (run.text, texts) == ("It is 7.", ["It is 7."] * both.streamed)


@pytest.mark.parametrize("verdict", [True, False, "", 0])
def test_only_none_passes(one, verdict):
    assert one.play("Hi.", "Hi.", check=lambda ctx, run: verdict).reason == "unverified"


@pytest.mark.parametrize("fault", [lambda ctx, run: 1 / 0, lambda ctx, run: time.sleep(1)])
def test_a_check_that_raises_or_hangs_stops_the_run(both, monkeypatch, fault):
    monkeypatch.setattr("toolbound._runtime.checking.HOOK_SECONDS", 0.2)
    run = both.play("Hi.", check=fault)
    assert (run.reason, run.error.type, run.last_text, heard(both.events)) == ("unverified", "check_error", "", "")


def test_a_function_gets_the_run_as_it_would_be(one):
    class Stock(BaseModel):
        left: int
        message: str

    async def positive(ctx, run):
        seen.append((ctx.deps, outcomes(run), run.output.left))

    seen, answers = [], [Stock(left=7, message=text).model_dump_json() for text in (LIE, TRUTH)]
    one.fake.add(LOOKUP, *answers)
    run = one.ask(one.agent(output=Stock, check=["claims", positive]), deps="db")
    assert (run.output.message, seen) == (TRUTH, [("db", [("ok", None)], 7)] * 2)


@pytest.mark.parametrize(("second", "outcome"), [(TRUTH, ("ok", None)), (LIE, ("failed", "unverified"))])
def test_a_sub_agents_answer_is_checked_before_its_parent_has_it(one, second, outcome):
    clerk = one.agent(check=["claims", "figures", no_secret]).as_tool("clerk", "Does it.")
    run = one.play(call("clerk", prompt="Buy."), LOOKUP, LIE, second, "Done.", tools=[clerk])
    assert outcomes(run) == [outcome] and LIE not in one.told()


def test_a_report_that_a_sub_agent_wrote_beside_its_last_call_is_checked_too(one):
    clerk = one.agent().as_tool("clerk", "Does it.")
    run = one.play(call("clerk", prompt="Buy."), [LIE, LOOKUP], Reply(), TRUTH, "Done.", tools=[clerk])
    assert run.calls[0].result == TRUTH


@pytest.mark.parametrize(("second", "reason"), [(TRUTH, None), (LIE, "unverified")])
def test_the_two_tries_outlast_the_process(one, journal, second, reason):
    run = one.play(LOOKUP, LIE, HttpError(404), journal=journal)
    one.fake.add(second)
    agent = one.agent(journal=journal)
    assert (run.last_text, one.resume(agent, run).reason) == ("", reason)
    assert one.told().count("not shown") == 1
    assert LIE not in str(agent.conversation(run.conversation).messages)


@pytest.mark.parametrize("second", ["It is 7.", "It is xyzzy."])
def test_the_service_shows_a_draft_only_in_an_operators_timeline(journal, second):
    def quoting(ctx, run):
        return f"{run.last_text} is forbidden." if "xyzzy" in run.last_text else None

    with Site(journal) as site:
        api = site.serve(check=[quoting])
        ann, ops = api("ann"), api("ops")
        site.fake.add("It is xyzzy.", second)
        message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Tell."}]}
        seen = [ann.post("/v1/chat", json={"id": "c", "messages": [message]}).text]
        run_id = ann.get("/v1/runs").json()["runs"][0]["id"]
        seen += [ann.get(f"/v1/runs/{run_id}{part}").text for part in ("", "/events", "/steps", "/timeline")]
        seen += [ann.get(path).text for path in ("/v1/conversations/c", "/v1/chat/c/messages")]
        seen.append(ops.get(f"/v1/runs/{run_id}/events").text)
        assert [("xyzzy" in text, "It is 7." in text) for text in seen] == [(False, second == "It is 7.")] * 8
        step = ops.get(f"/v1/runs/{run_id}/steps").json()["steps"][0]
        assert (step["draft"], step["sent_back"]) == ("It is xyzzy.", ["quoting"])
        assert "sent back" in (shown := site.runs("show", run_id)) and "It is xyzzy. is forbidden." in shown
        times = 1 + (second != "It is 7.")
        assert f"quoting 1 {times} " in site.runs("stats", "--by", "check") and "SENT BACK" in site.runs("stats")
        assert ops.get("/v1/stats").json()["rows"][0]["sent_back"] == times


def test_the_chat_withdraws_what_it_has_streamed(journal, monkeypatch):
    async def slowly(*args, real=rounds.checked):
        await asyncio.sleep(0.3)
        return await real(*args)

    monkeypatch.setattr(rounds, "checked", slowly)
    with Site(journal) as site:
        site.fake.add("已为您下单。", "还没有下单。")
        message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Buy."}]}
        lines = site.serve()("ann").post("/v1/chat", json={"id": "c", "messages": [message]}).text.splitlines()
    chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    told = "".join(each.get("delta", "|" * (each["type"] == "reset-step")) for each in chunks)
    assert told == "已为您下单。|还没有下单。"
