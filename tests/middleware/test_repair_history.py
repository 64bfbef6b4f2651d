"""`RepairHistory` under a loop of the caller's own, and under the loops of three libraries."""

import asyncio
import copy
import gc
import json
import logging
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anthropic
import pytest
from pictures import blocks_in, hide_pillow, image, pdf, png
from strict_endpoint import StrictEndpoint
from support import BINDING_MODEL, IMAGE, THOUGHT, assistant, make_client, result, text, use, user

from toolbound.middleware import RepairHistory

SETTINGS = {"model": BINDING_MODEL, "max_tokens": 100}
UNANSWERED = [user("Hi."), assistant(use("a")), user("Well?")]
# The endpoint cannot read an image of this height, and nothing on our side can tell.
UNREADABLE = image(png(1, 13))
FOREIGN_ID = "functions.lookup:0"


@pytest.fixture
def api():
    with closing(StrictEndpoint()) as endpoint:
        yield endpoint


def client_for(api, asynchronous=False, middleware=None, **options):
    return make_client(api.url, asynchronous, middleware=[middleware or RepairHistory()], **options)


@pytest.fixture
def client(api):
    with client_for(api) as client:
        yield client


@pytest.fixture(params=["sync-json", "sync-stream", "async-json", "async-stream"])
def send(request, api):
    """Sends messages in one of four ways, and returns the reply's content."""
    streamed = request.param.endswith("stream")

    async def ask_async(messages):
        if not streamed:
            return await client.messages.create(messages=messages, **SETTINGS)
        async with client.messages.stream(messages=messages, **SETTINGS) as stream:
            return await stream.get_final_message()

    def ask_sync(messages):
        if not streamed:
            return client.messages.create(messages=messages, **SETTINGS)
        with client.messages.stream(messages=messages, **SETTINGS) as stream:
            return stream.get_final_message()

    if request.param.startswith("async"):
        with asyncio.Runner() as runner:
            client = client_for(api, True)
            yield lambda messages: runner.run(ask_async(messages)).content
            runner.run(client.close())
    else:
        with client_for(api) as client:
            yield lambda messages: ask_sync(messages).content


def turn(client, messages, *prompt):
    reply = client.messages.create(messages=messages, **SETTINGS)
    return [*messages, {"role": "assistant", "content": reply.content}, user(*prompt or ["And?"])]


def thoughts(api):
    return [len(blocks_in(body["messages"], "thinking")) for body in api.accepted]


def test_importing_toolbound_does_not_import_the_sdk():
    code = "import sys, toolbound, toolbound.history; print('anthropic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


def test_a_request_that_the_api_takes_is_not_touched_however_wrong_it_looks(api, client):
    api.rules = []
    turn(client, UNANSWERED)
    with make_client(api.url, False) as bare:
        turn(bare, UNANSWERED)
    assert api.raw == [api.raw[1]] * 2


@pytest.mark.parametrize(
    "messages",
    [
        UNANSWERED,
        UNANSWERED[:2],
        [user("Hi."), assistant(THOUGHT, "Hm."), user("Well?")],
        [user("Hi."), assistant(use("a")), user("Well?"), assistant(THOUGHT, "Hm."), user("Well?")],
        [{"role": "system", "content": "Be brief."}, user("Hi.")],
        [user(image(png(10, 8001)), "What is it?")],
        [user(UNREADABLE, "What is it?")],
    ],
    ids=["unanswered", "unanswered at the end", "signature", "thinking after a fault", "system", "tall", "unreadable"],
)
@pytest.mark.one_in(3)
def test_the_repair_recurs_unchanged_and_later_thinking_is_kept(api, send, messages):
    for _ in range(4):
        before = copy.deepcopy(messages)
        content = send(messages)
        assert messages == before
        messages = [*messages, {"role": "assistant", "content": content}, user(IMAGE, "And this?")]
    assert (thoughts(api), len(api.raw)) == ([0, 1, 2, 3], 8)
    *earlier, last = (body["messages"] for body in api.accepted)
    assert ([last[: len(sent)] for sent in earlier], blocks_in(last, "image").count(IMAGE)) == (earlier, 3)


def test_thinking_is_kept_when_the_api_names_it_ahead_of_the_real_fault(api, client):
    api.rules.reverse()
    messages = UNANSWERED
    for _ in range(3):
        messages = turn(client, messages)
    assert (thoughts(api), "signature" in api.refusals[-1]) == ([0, 1, 2], True)


def test_a_fault_that_every_turn_adds_costs_no_thinking(api, client):
    messages = [user(text("Hi.", trace=0))]
    for n in range(4):
        messages = turn(client, messages, text("And?", trace=n))
    assert thoughts(api) == [0, 1, 2, 3]


def test_a_cache_marker_that_moves_costs_no_thinking(api, client):
    messages = UNANSWERED
    for _ in range(3):
        marked = user(text(messages[-1]["content"], cache_control={"type": "ephemeral"}))
        messages = [*messages, *turn(client, [*messages[:-1], marked])[-2:]]
    assert thoughts(api) == [0, 1, 2]


def test_an_id_that_a_relay_adds_does_not_make_an_error_new(api, client):
    messages = [user(UNREADABLE)]
    for n in range(3):
        api.forced = [(400, f"Could not process image (request id: 2026122612000000{n}aBcDeF)")]
        messages = turn(client, messages, IMAGE)
    assert (blocks_in(api.accepted[-1], "image"), thoughts(api)) == ([IMAGE] * 2, [0, 1, 2])


@pytest.mark.parametrize("has_pillow", [True, False])
def test_screenshots_go_on_past_the_twentieth(api, client, has_pillow, monkeypatch):
    if not has_pillow:
        hide_pillow(monkeypatch)
    screenshot = image(png(4, 2400))
    messages = [user(screenshot)]
    for _ in range(25):
        messages = turn(client, messages, screenshot)
    kept = thoughts(api)[20:]
    assert (kept, len(blocks_in(api.accepted[-1], "image"))) == ([0, 1, 2, 3, 4], 25 if has_pillow else 19)


def test_a_result_that_arrives_after_all_is_sent_in_place_of_ours(api, client):
    start = [user(text("Hi.", trace=1)), assistant(use("a"))]
    turn(client, start)
    turn(client, [*start, user(result("a", "7 left"))])
    assert blocks_in(api.accepted[-1], "tool_result") == [result("a", "7 left")]


@pytest.mark.parametrize(
    ("forced", "messages", "requests"),
    [
        ([(400, "prompt is too long: 9 tokens > 8 maximum")], UNANSWERED, 1),
        ([(400, "messages.0: Something new.")], [user("Hi.")], 1),
        ([(404, "messages.1: `tool_use` ids were found without `tool_result` blocks")], UNANSWERED, 1),
        ([None, (400, "messages.0: Something else.")], UNANSWERED, 2),
        ([None, (413, "Request exceeds the maximum size")], UNANSWERED, 2),
    ],
    ids=["not the history", "nothing to mend", "not a 400", "rejected again", "too large after all"],
)
def test_an_error_that_is_not_mended_reaches_the_caller_as_it_was(api, send, forced, messages, requests):
    api.forced = list(forced)
    with pytest.raises(anthropic.APIStatusError) as caught:
        send(messages)
    assert (caught.value.body["error"]["message"], caught.value.request_id) == (api.refusals[0], "req_1")
    assert len(api.raw) == requests


def test_a_failure_of_our_own_does_not_hide_the_error(api, client, monkeypatch, caplog):
    monkeypatch.setattr("toolbound.middleware.cure_further", lambda *args: {}["a secret"])
    with pytest.raises(anthropic.BadRequestError, match="tool_use"):
        turn(client, UNANSWERED)
    assert caplog.messages == ["the rejected request could not be examined: KeyError"]


def test_an_overload_of_the_mended_request_is_retried_by_the_sdk(api, send):
    api.forced = [None, (529, "Overloaded")]
    assert (send(UNANSWERED)[-1].text, len(api.raw)) == ("Done.", 4)


def test_other_endpoints_and_tied_requests_are_left_alone(api, client):
    with pytest.raises(anthropic.BadRequestError):
        client.messages.count_tokens(model=BINDING_MODEL, messages=UNANSWERED)
    with pytest.raises(anthropic.BadRequestError):
        client.messages.create(messages=UNANSWERED, extra_body={"compaction": {"type": "summarize"}}, **SETTINGS)
    assert len(api.raw) == 2


def test_two_faults_that_only_the_api_sees_fail_one_request_and_not_the_conversation(api, client):
    messages = [user(UNREADABLE, pdf(), "Compare them.")]
    with pytest.raises(anthropic.BadRequestError, match="Could not process image"):
        turn(client, messages)
    turn(client, turn(client, [*messages, user("Hello?")]))
    assert thoughts(api) == [0, 1]


def test_processes_that_share_a_conversation_never_send_each_others_thinking(api, client):
    messages = UNANSWERED
    with client_for(api) as other:
        for which in (client, other, client, client, other, other, client):
            messages = turn(which, messages)
    assert (len(api.accepted), len(api.raw)) == (7, 14)


def test_conversations_on_many_threads_do_not_meet(api, client):
    def converse(n):
        messages = UNANSWERED
        for _ in range(3):
            messages = turn(client, messages, f"Chat {n}.")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(converse, range(12)))
    assert sorted(thoughts(api)) == [0] * 12 + [1] * 12 + [2] * 12
    assert all(len({m["content"] for m in body["messages"][4::2]}) <= 1 for body in api.accepted)


@pytest.mark.slow
def test_memory_is_bounded_and_a_forgotten_conversation_goes_on(api, client, monkeypatch):
    monkeypatch.setattr("toolbound.middleware._MOST_BYTES_REMEMBERED", 10**6)
    first = turn(client, UNANSWERED)
    tracemalloc.start()
    try:
        for n in range(30):
            turn(client, [user(text(f"{n:03}" * 100_000, trace=1))])
        api.raw, api.accepted = [], []
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    turn(client, turn(client, first))
    assert (held < 3 * 10**6, thoughts(api)) == (True, [0, 1])


def test_each_repair_is_logged_without_content(api, client, caplog):
    messages = [user("My PIN is hunter2."), assistant(use("a", "hunter2", hunter2=1)), user("Well?")]
    with caplog.at_level(logging.DEBUG, "toolbound"):
        turn(client, turn(client, messages))
    facts = [(r.levelname, r.changes, r.status, r.request_id) for r in caplog.records]
    assert facts == [("WARNING", ["missing_result at messages.1.content.0"], 200, f"req_{n}") for n in (1, 3)]
    logged = json.dumps([vars(record) for record in caplog.records], default=str)
    assert ("hunter2" in logged, "dummy-key" in logged) == (False, False)


def lookup() -> str:
    """Read the stock."""
    return "7 left"


def assert_mended_in_every_round(api, streamed, fault="tool_use.id"):
    assert thoughts(api) == [0, 1, 2, 3]
    assert sum(fault in refusal for refusal in api.refusals) == 4
    assert {bool(body.get("stream")) for body in api.accepted} == {streamed}


@pytest.mark.parametrize("streamed", [False, True])
def test_under_the_sdks_runner(api, client, streamed):
    messages = [user("Hi."), assistant(use(FOREIGN_ID)), user(result(FOREIGN_ID))]
    runner = client.beta.messages.tool_runner(
        messages=messages, tools=[anthropic.beta_tool(lookup)], stream=streamed, **SETTINGS
    )
    assert runner.until_done().content[-1].text == "Done."
    assert_mended_in_every_round(api, streamed)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.slow
def test_under_pydantic_ai(api, streamed):
    from pydantic_ai import Agent, ModelRequest, ModelResponse, ToolCallPart, ToolReturnPart, UserPromptPart
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    history = [
        ModelRequest([UserPromptPart("Hi.")]),
        ModelResponse([ToolCallPart("lookup", {}, FOREIGN_ID)]),
        ModelRequest([ToolReturnPart("lookup", "done", FOREIGN_ID)]),
    ]

    async def run():
        async with client_for(api, True) as client:
            model = AnthropicModel(BINDING_MODEL, provider=AnthropicProvider(anthropic_client=client))
            agent = Agent(model, tools=[lookup], model_settings={"max_tokens": 100})
            if not streamed:
                return (await agent.run("Well?", message_history=history)).output
            async with agent.run_stream("Well?", message_history=history) as stream:
                return await stream.get_output()

    assert asyncio.run(run()) == "Done."
    assert_mended_in_every_round(api, streamed)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.slow
def test_under_langchain(api, client, streamed):
    from langchain_anthropic import ChatAnthropic
    from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

    model = ChatAnthropic(client=client, **SETTINGS).bind_tools([lookup])
    old = {"name": "lookup", "args": {}, "id": "a"}
    messages = [HumanMessage("Hi."), AIMessage("", tool_calls=[old]), HumanMessage("Well?")]
    for _ in range(4):
        first, *rest = model.stream(messages) if streamed else [model.invoke(messages)]
        reply = sum(rest, first)
        messages += [reply, *(ToolMessage(lookup(), tool_call_id=call["id"]) for call in reply.tool_calls)]
    assert reply.text == "Done."
    assert_mended_in_every_round(api, streamed, "without `tool_result`")
