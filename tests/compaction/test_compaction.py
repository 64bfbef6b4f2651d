import json
import random

import pytest
from pydantic import BaseModel
from support import (
    BINDING_MODEL,
    FOUND,
    SEARCH,
    SEARCHING,
    THOUGHT,
    assistant,
    result,
    text,
    use,
    user,
)
from windowed import REFUSALS, is_summary_request, said, serve, talk

from toolbound import Compacted, DefinitionError, Limits, Usage, tool
from toolbound.testing import HttpError, Reply, call

SMALL = Limits(context=3000)
NO_WINDOW = 10**9


class Total(BaseModel):
    total: int


def counted(tokens, *content, **fields):
    return Reply(*content, usage={"input_tokens": tokens, "output_tokens": 5} | fields)


@tool(effect="read")
def page(number: int, length: int = 1500) -> str:
    """Read a page."""
    return f"Page {number}: " + "text " * (length // 5)


def reading(pages, **input):
    """Calls `page` that often, however much of it the history still shows, and then answers."""
    numbers = iter(range(pages))
    return lambda request: "Read." if (n := next(numbers, None)) is None else call("page", number=n, **input)


def test_a_summary_replaces_old_turns_and_recent_ones_stay_as_they_were(every):
    model = serve(every, NO_WINDOW, summary="用户姓王。")
    agent, run = every.agent(limits=SMALL, system="Be brief."), None
    for n in range(20):
        before, run = run, talk(every, agent, 1, length=600, run=run, first=n)
        if model.summaries:
            break
    last_turn, asked, sent = every.requests[-3:]
    assert is_summary_request(asked)
    # Its cache is that of the request before it.
    assert asked["messages"][:-2] == last_turn["messages"]
    assert all(asked.get(field) == last_turn.get(field) for field in ("system", "tools", "tool_choice", "thinking"))
    lead, *kept, prompt = sent["messages"]
    assert lead["content"][0]["text"].startswith("[Automatic note] Summary")
    assert lead["content"][0]["text"].endswith("用户姓王。")
    assert kept and kept == before.messages[-len(kept) :]
    assert prompt["content"].startswith(f"Turn {n}.")
    assert run.messages[:-1] == sent["messages"]
    assert run.rounds == 1
    assert run.usage.input_tokens == sum(model.taken[-2:])
    if every.streamed:
        (event,) = [event for event in every.events if isinstance(event, Compacted)]
        assert event.summary == "用户姓王。" and event.before > 3000 > 2 * event.after
        assert event.usage.input_tokens == model.taken[-2]
        assert "用户" not in "".join(getattr(event, "text", "") for event in every.events)


@pytest.mark.parametrize(
    ("model", "tokens", "compacts"),
    [
        ("claude-haiku-4-5", 179_000, False),
        ("claude-haiku-4-5", 181_000, True),
        ("us.anthropic.claude-opus-4-5-20251101-v1:0", 181_000, True),
        ("claude-sonnet-4-6", 890_000, False),
        ("claude-opus-5-6", 910_000, True),
        ("some-other-model", 5_000_000, False),
    ],
)
def test_it_starts_near_the_window_of_the_model(one, model, tokens, compacts):
    one.fake.add(counted(10, "One.", cache_read_input_tokens=tokens), "Summary or answer.", "Two.")
    agent = one.agent(model=model)
    one.ask(agent, "And?", after=one.ask(agent, "Start. " * 100))
    assert is_summary_request(one.requests[1]) == compacts


@pytest.mark.parametrize("refusal", REFUSALS)
@pytest.mark.one_in(5)
def test_the_window_is_learned_from_any_refusal(one, refusal):
    model = serve(one, 6000, refusal=refusal)
    talk(one, one.agent(model="local", max_tokens=1000), 60)
    assert len(model.refused) <= (1 if "{M}" in REFUSALS[refusal][1] else 3)
    assert 3 <= len(model.summaries) <= 9


def test_a_stated_window_serves_other_conversations_and_other_agents(one):
    model, agent = serve(one, 5000), one.agent(model="local")
    run = talk(one, agent, 20)
    talk(one, agent, 20)
    talk(one, one.agent(model="local"), 20, run=run)
    assert len(model.refused) == 1


def test_an_error_that_quotes_a_caller_does_not_shrink_the_window_of_others(one):
    model, agent = serve(one, NO_WINDOW), one.agent(model="local")
    theirs = talk(one, agent, 8)
    one.fake.add(HttpError(400, "Bad value 'prompt is too long: 900 tokens > 800 maximum'"))
    one.ask(agent, "Hello.", history=[user("word " * 300), assistant("Yes.")])
    model.summaries.clear()
    talk(one, agent, 2, run=theirs)
    assert not model.summaries


def test_throttling_that_speaks_of_tokens_is_no_refusal(one):
    one.fake.add("One.", *[HttpError(429, "Too many tokens, please wait. Prompt is too long?")] * 3)
    agent = one.agent()
    run = one.ask(agent, after=one.ask(agent, "word " * 500))
    assert run.error.status == 429 and not any(map(is_summary_request, one.requests))


@pytest.mark.parametrize("refusal", ["api", "vertex"])
@pytest.mark.one_in(3)
def test_one_long_run_is_compacted_around_its_prompt(both, refusal):
    model = serve(both, 5000, answer=reading(40), refusal=refusal)
    run = both.ask(both.agent([page], model="local", limits=Limits(rounds=50)), "Read it all.")
    assert (run.text, len(run.calls), run.rounds) == ("Read.", 40, 41)
    assert run.messages[1] == user("Read it all.")
    assert run.messages[-2]["content"][0]["content"] == run.calls[-1].result
    assert 3 <= len(model.summaries) <= 12 and run.verify().ok
    assert run.usage.total_tokens == model.spent


def test_an_id_is_not_used_again_once_its_call_is_compacted_away(one, tmp_path):
    steps = reading(12)
    serve(one, 4000, answer=lambda request: s if isinstance(s := steps(request), str) else s | {"id": "call_1"})
    assert len(one.ask(one.agent([page], model="local")).calls) == 12


@pytest.mark.parametrize("refusal", ["api", "minimax"])
def test_a_history_too_large_for_one_request_is_summarized_in_pieces(one, refusal):
    model = serve(one, 5000, refusal=refusal, summary=lambda request: f"Summary {len(model.summaries)}.")
    history = [m for n in range(100) for m in (user(f"<{n}> " + "汉字 " * 100), assistant("Yes."))]
    assert one.ask(one.agent(model="local"), history=history).status == "answered"
    read = "".join(said(request["messages"]) for request in [*model.summaries, one.requests[-1]])
    assert sum(f"<{n}>" in read for n in range(100)) >= 97
    assert "Summary 1." in said(model.summaries[1]) and len(model.summaries) < 40


@pytest.mark.parametrize("refusal", ["api", "vertex"])
@pytest.mark.parametrize("calls", [1, 12])
def test_results_that_do_not_fit_by_themselves_are_cut_further(one, refusal, calls):
    serve(one, 4000, refusal=refusal, answer="Read.")
    one.fake.add([call("page", number=n, length=30_000) for n in range(calls)])
    run = one.ask(one.agent([page], model="local"))
    assert run.text == "Read." and all(len(call.result) > 19_000 for call in run.calls)
    assert [block["content"][:6] for block in one.requests[-1].results] == [
        f"Page {n}"[:6].ljust(6) for n in range(calls)
    ]
    assert all("[Cut:" in block["content"] for block in one.requests[-1].results)


def test_a_result_that_is_cut_further_is_still_json(one):
    @tool(effect="read")
    def rows() -> list:
        """All rows."""
        return [{"id": n, "name": "货物"} for n in range(800)]

    serve(one, 3000)
    one.fake.add(call("rows"))
    one.ask(one.agent([rows], model="local"))
    assert 20 < len(json.loads(one.requests[-1].results[0]["content"])) < 400


def test_a_server_result_that_cannot_be_cut_gives_way_to_the_summary(one):
    hit = {"type": "web_search_result", "url": "https://example.com", "title": "T", "encrypted_content": "A" * 30_000}
    serve(one, 4000)
    one.fake.add([SEARCHING, FOUND | {"content": [hit]}, call("page", number=1)])
    assert one.ask(one.agent([page, SEARCH], model="local")).status == "answered"


@pytest.mark.parametrize(
    "failure",
    [
        HttpError(500, "An error text."),
        HttpError(400, "An error text."),
        Reply(),
        " ",
        Reply("An error text.", stop_reason="refusal"),
        ["An error text.", call("order")],
        '<function_calls><invoke name="order">An error text.</invoke></function_calls>',
    ],
)
@pytest.mark.one_in(3)
def test_without_a_summary_the_history_is_trimmed_and_the_earlier_summary_stays(one, failure):
    model, agent = serve(one, 4000, summary="The first summary."), one.agent(model="local")
    run = talk(one, agent, 14)
    model.summary, asked = failure, len(model.summaries)
    run = talk(one, agent, 14, run=run)
    assert len(model.summaries) > asked > 0 and not one.shop.orders
    assert "An error text" not in said(run.messages)
    assert "The first summary." in said(run.messages[0]) and "messages were dropped" in said(run.messages[0])


def test_a_model_that_calls_a_tool_for_a_summary_is_asked_again_without_tools(one):
    model = serve(one, NO_WINDOW, summary=lambda request: "At last." if "tool_choice" in request else call("order"))
    run = talk(one, one.agent(limits=SMALL), 12)
    assert model.summaries[1]["tool_choice"] == {"type": "none"}
    assert "At last." in said(run.messages[0]) and not one.shop.orders


def test_the_server_can_run_no_tool_for_a_summary_and_no_format_applies(one):
    model = serve(one, NO_WINDOW, answer='{"total": 1}')
    talk(one, one.agent([SEARCH], limits=SMALL, output=Total, params={"stop_sequences": ["\n\nEnd"]}), 12)
    (asked,) = model.summaries
    assert asked["tool_choice"] == {"type": "none"} and not {"output_config", "stop_sequences"} & asked.keys()


@pytest.mark.slow
def test_an_outage_or_a_slow_summary_does_not_cost_the_conversation(one):
    model, agent = serve(one, NO_WINDOW), one.agent(limits=SMALL)
    run = talk(one, one.agent(), 12)
    for outage in [HttpError(401), HttpError(529), HttpError(400, "Your credit balance is too low.")]:
        model.summary = model.answer = outage
        refused = one.ask(agent, after=run)
        assert refused.error.status == outage.status and refused.messages[:-1] == run.messages
    model.answer = "Yes."
    one.fake.add(Reply("Late.", delay=60))
    assert one.ask(agent, after=run, limits=Limits(context=3000, seconds=6)).status == "answered"


@pytest.mark.parametrize("refusal", ["api", "vertex"])
def test_a_prompt_that_can_never_fit_stops_its_run_and_the_next_is_answered(one, refusal):
    serve(one, 4000, refusal=refusal)
    agent = one.agent(model="local")
    run = one.ask(agent, "word " * 50_000, after=one.ask(agent, "I am Wang."))
    assert run.reason == "api_error" and "too long" in run.error.message and "shorten the prompt" in run.error.message
    assert len(one.requests) <= 8 and run.messages[0] == user("I am Wang.")
    run = talk(one, agent, 2, length=50, run=run)
    assert refusal != "api" or run.messages[0] == user("I am Wang.")


def test_a_learned_window_does_not_hold_a_conversation_down_for_ever(one):
    model = serve(one, 4000)
    run = talk(one, one.agent(model="local"), 14)
    model.window, asked = NO_WINDOW, len(model.summaries)
    talk(one, one.agent(model="local", limits=Limits(context=100_000)), 20, run=run)
    assert len(model.summaries) == asked
    talk(one, one.agent(model="local"), 80, run=run)
    assert model.taken[-1] > 4000 or max(model.taken[-20:]) > 4000


def test_a_stray_refusal_without_figures_does_not_outweigh_the_model_table(one):
    model, agent = serve(one, NO_WINDOW), one.agent()
    run = talk(one, agent, 3)
    one.fake.add(HttpError(400, "Input is too long for requested model."))
    talk(one, agent, 20, run=run)
    assert len(model.summaries) == 1


def test_an_overflow_that_comes_as_an_empty_200_is_a_refusal(one):
    model, agent = serve(one, NO_WINDOW), one.agent(model="local", max_tokens=300)
    run = talk(one, agent, 10)
    one.fake.add(Reply(stop_reason="model_context_window_exceeded", usage={"input_tokens": 0, "output_tokens": 0}))
    talk(one, agent, 1, run=run)
    assert {asked["max_tokens"] for asked in model.summaries} == {300}


def test_results_that_go_to_code_are_not_cut(one):
    code = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "code_execution", "input": {"code": "page()"}}
    from_code = {"caller": {"type": "code_execution_20260120", "tool_id": "srvtoolu_1"}}
    ran = {"type": "code_execution_tool_result", "tool_use_id": "srvtoolu_1", "content": {"type": "x", "stdout": "1"}}
    one.fake.add(Reply(code, call("page", number=1, length=40_000) | from_code, container={"id": "c"}), [ran, "Read."])
    run = one.ask(one.agent([page, {"type": "code_execution_20260120", "name": "code_execution"}], limits=SMALL))
    assert run.text == "Read." and one.requests[-1].results[0]["content"] == run.calls[0].result


def test_an_endpoint_that_refuses_everything_is_not_asked_for_ever(one):
    agent, model = one.agent(), serve(one, NO_WINDOW)
    run = talk(one, agent, 30)
    model.window, model.refusal = 0, "vertex"
    assert one.ask(agent, after=run).reason == "api_error"
    assert len(model.refused) < 30


def test_tools_that_pass_the_limit_by_themselves_set_off_no_compaction(one):
    model = serve(one, NO_WINDOW)
    talk(one, one.agent(system="rule " * 4000, limits=SMALL), 10, length=50)
    assert not model.summaries


def test_tokens_that_we_cannot_see_set_off_one_compaction_and_not_one_a_turn(one):
    one.fake._then = counted(9000, "Yes.")
    talk(one, one.agent(limits=SMALL), 12)
    assert sum(map(is_summary_request, one.requests)) == 1


def test_the_system_prompt_and_the_tools_count_toward_the_size(one):
    model = serve(one, NO_WINDOW)
    talk(one, one.agent(system="rule " * 700, limits=SMALL), 20, length=300)
    assert model.summaries and max(model.taken) < 3400


@pytest.mark.parametrize("has_iterations", [True, False])
def test_the_passes_of_a_server_tool_are_not_added_up(one, has_iterations):
    passes = [{"type": "message", "input_tokens": 2000, "output_tokens": 5}] * 2
    one.fake.add(counted(4000, SEARCHING, FOUND, "One.", iterations=passes if has_iterations else None), "Two.")
    agent = one.agent([SEARCH], limits=SMALL)
    assert one.ask(agent, after=one.ask(agent, "word " * 900)).text == "Two."


def test_the_servers_own_compaction_is_not_doubled(one):
    params = {"betas": ["compact-2026-01-12"], "context_management": {"edits": [{"type": "compact_20260112"}]}}
    model, agent = serve(one, 6000), one.agent(limits=SMALL, params=params)
    one.fake.add([{"type": "compaction", "content": "By the server."}, "Yes."])
    run = talk(one, agent, 15)
    assert not model.summaries and "By the server." in said(run.messages)
    talk(one, agent, 5, run=run)
    assert model.refused and not any("context_management" in asked for asked in model.summaries)


def test_trim_asks_for_no_summary_and_none_leaves_the_history_alone(one):
    model = serve(one, 4000)
    run = talk(one, one.agent(model="local", compaction="trim"), 30)
    assert not model.summaries and run.messages[0] == user(text("[Automatic note] Earlier messages were dropped."))
    history = [user("word " * 3000), assistant("Yes.")]
    run = one.ask(one.agent(compaction=None, limits=SMALL), history=history)
    assert run.error.message.startswith("prompt is too long") and run.messages[:2] == history
    for wrong in [lambda: one.agent(compaction=True), lambda: Limits(context=0)]:
        with pytest.raises(DefinitionError):
            wrong()


def test_a_reply_that_ran_into_the_window_makes_the_next_turn_compact(one):
    usage = {"input_tokens": 4000, "output_tokens": 96}
    one.fake.add(Reply("Half an", stop_reason="model_context_window_exceeded", usage=usage))
    model = serve(one, NO_WINDOW, answer="Whole.")
    agent = one.agent(model="local")
    assert one.ask(agent, after=one.ask(agent, "word " * 3000)).text == "Whole." and model.summaries


def test_no_thinking_is_sent_with_a_signature_that_the_cut_has_voided(one):
    steps = reading(12)
    model = serve(one, NO_WINDOW, answer=lambda request: [THOUGHT, steps(request)])
    one.ask(one.agent([page], model=BINDING_MODEL, limits=SMALL))
    after = one.requests[one.requests.index(model.summaries[0]) + 1]
    assert "signature" in said(model.summaries[0]) and "signature" not in said(after)


def test_a_model_that_does_not_bind_keeps_the_thinking_of_its_open_turn(one):
    steps = reading(12)
    model = serve(one, NO_WINDOW, answer=lambda request: [THOUGHT, steps(request)])
    thinking = {"type": "enabled", "budget_tokens": 2000}
    assert one.ask(one.agent([page], model="claude-haiku-4-5", thinking=thinking, limits=SMALL)).text == "Read."
    assert model.summaries


def test_a_citation_of_a_document_that_is_compacted_away_is_dropped(one):
    source = {"type": "text", "media_type": "text/plain", "data": "word " * 4000}
    document = {"type": "document", "source": source, "citations": {"enabled": True}}
    cited = {"type": "char_location", "document_index": 0, "cited_text": "word", "start_char_index": 0}
    history = [user(document, "Read."), assistant("Yes."), user("And?"), assistant(text("So.", citations=[cited]))]
    serve(one, NO_WINDOW)
    assert one.ask(one.agent(limits=SMALL), history=history).messages[1:3] == [user("And?"), assistant(text("So."))]


def test_a_summary_counts_toward_the_budget_and_is_kept(one):
    model = serve(one, NO_WINDOW)
    run = one.ask(one.agent(limits=Limits(context=3000, tokens=2000)), after=talk(one, one.agent(), 12))
    assert (run.reason, run.rounds, run.usage.input_tokens) == ("budget", 0, model.taken[-1])
    assert run.usage != Usage() and talk(one, one.agent(limits=SMALL), 1, run=run) and len(model.summaries) == 1


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.one_in(6)
def test_no_mix_of_lengths_kills_a_conversation(one, seed):
    dice = random.Random(seed)

    def answer(request):
        if dice.random() < 0.5:
            return "word " * dice.choice([1, 50, 300])
        lengths = dice.choices([20, 800, 4000, 30_000], k=dice.choice([1, 1, 5]))
        return [call("page", number=dice.randrange(10**6), length=length) for length in lengths]

    def summary(request):
        return dice.choice(["Short.", "long " * 5000, "", HttpError(400, "No.")])

    options = {"refusal": dice.choice(list(REFUSALS)), "bytes_per_token": dice.choice([1.5, 3, 6])}
    serve(one, dice.choice([3000, 8000]), answer=answer, summary=summary, **options)
    agent, run = one.agent([page], model="local", max_tokens=500, compaction=dice.choice(["summarize", "trim"])), None
    for _ in range(25):
        length = dice.choice([1, 1, 100, 200, 40_000])
        run = one.ask(agent, "word " * length, after=run)
        assert run.status == "answered" or length == 40_000, run.error


def test_a_prompt_that_answers_a_call_is_kept_with_that_call(one):
    serve(one, 4000)
    history = [user("word " * 3000), assistant("Yes."), user("Look."), assistant(use("a"))]
    run = one.ask(one.agent(model="local"), [result("a"), text("Thanks.")], history=history)
    assert run.status == "answered" and run.messages[2] == assistant(use("a"))
