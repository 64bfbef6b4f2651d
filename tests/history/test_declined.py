"""A framework's own form of a history is named and left alone, and the advice that comes with it works."""

import dataclasses
import json
import logging

import anthropic
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core import messages as lc
from langchain_core.load import dumpd, dumps
from langchain_core.prompt_values import ChatPromptValue
from pydantic_ai import messages as pai
from pydantic_ai.direct import model_request_sync
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from support import MODEL, assistant, make_client, result, text, use, user
from typer.testing import CliRunner

from toolbound import InvalidHistory
from toolbound.cli import app
from toolbound.history import check, repair
from toolbound.testing import FakeClaude

pytestmark = pytest.mark.slow

LANGCHAIN = [
    lc.HumanMessage("浇水。"),
    lc.AIMessage("", tool_calls=[{"id": "toolu_1", "name": "water", "args": {"bed": 2}}]),
    lc.HumanMessage("Well?"),
]
PYDANTIC_AI = [
    pai.ModelRequest([pai.UserPromptPart("浇水。")]),
    pai.ModelResponse([pai.ToolCallPart("water", {"bed": 2}, "toolu_1")]),
    pai.ModelRequest([pai.UserPromptPart("Well?")]),
]
CALLED = assistant(use("toolu_1", "water", bed=2))
DUMPED = pai.ModelMessagesTypeAdapter.dump_json(PYDANTIC_AI)


def after_a_prompt(**message):
    return [user("Hi."), message]


FORMS = [
    ("pydantic-ai", PYDANTIC_AI),
    ("pydantic-ai", json.loads(DUMPED)),
    ("pydantic-ai", pai.ModelMessagesTypeAdapter.dump_python(PYDANTIC_AI)),
    ("pydantic-ai", [dataclasses.asdict(message) for message in PYDANTIC_AI]),
    ("pydantic-ai", [user("Hi."), *json.loads(DUMPED)[1:]]),
    ("LangChain", LANGCHAIN),
    ("LangChain", [user("Hi."), *dumpd(LANGCHAIN[1:])]),
    ("LangChain", lc.messages_to_dict(LANGCHAIN)),
    ("LangChain", dumpd(LANGCHAIN)),
    ("LangChain", dumpd([LANGCHAIN])),
    ("LangChain", [message.model_dump() for message in LANGCHAIN]),
    ("LangChain", [message.model_dump(exclude_unset=True) for message in LANGCHAIN]),
    ("LangChain", [lc.AIMessageChunk("Hi").model_dump()]),
    ("LangChain", [{"type": "human", "content": "Hi."}]),
    ("LangChain", [("human", "Hi."), ("ai", "Hello.")]),
    ("the Vercel AI SDK's UI", after_a_prompt(role="assistant", parts=[{"type": "tool-water", "toolCallId": "t"}])),
    ("the Vercel AI SDK's UI", after_a_prompt(role="assistant", content="", toolInvocations=[{"toolCallId": "t"}])),
    ("OpenAI Responses", after_a_prompt(type="web_search_call", id="ws_1")),
    ("LlamaIndex", after_a_prompt(role="assistant", blocks=[{"block_type": "text", "text": "Hello."}])),
    ("Haystack", after_a_prompt(role="assistant", meta={}, content=[{"tool_call": {"tool_name": "water"}}])),
    ("AutoGen", after_a_prompt(type="TextMessage", source="gardener", content="Hello.")),
    ("Google's ADK", after_a_prompt(author="gardener", content={"role": "model", "parts": [{"text": "Hello."}]})),
    ("Mastra", after_a_prompt(role="assistant", content={"format": 2, "parts": [text("Hello.")]})),
    ("Semantic Kernel", after_a_prompt(role="assistant", items=[{"content_type": "text", "text": "Hello."}])),
    ("OpenTelemetry", after_a_prompt(role="assistant", parts=[{"type": "text", "content": "Hello."}])),
    ("A2A", after_a_prompt(role="agent", parts=[{"kind": "text", "text": "Hello."}])),
    ("an SDK that writes `toolCalls`", after_a_prompt(role="assistant", content="", toolCalls=[{"id": "t"}])),
]
each_form = pytest.mark.parametrize(("owner", "messages"), FORMS, ids=[owner for owner, _ in FORMS])


def toolbound(*args, input=None):
    return CliRunner().invoke(app, args, input=input, catch_exceptions=False)


@each_form
def test_check_names_the_form_and_repair_leaves_it_alone(owner, messages):
    for given in (messages, {"model": MODEL, "max_tokens": 9, "messages": messages}):
        [finding] = check(given)
        assert (finding.code, finding.severity) == ("foreign_format", "error")
        assert f"form of {owner}" in finding.message
        repaired = repair(given)
        assert (repaired.value, repaired.changes, repaired.remaining) == (given, [], [finding])


@each_form
def test_a_run_does_not_start_from_it(owner, messages, one):
    with pytest.raises(InvalidHistory, match=f"form of {owner}"):
        one.agent().run("Go on.", history=messages)
    assert one.requests == []


SAVED = [
    (owner, write(messages)) for owner, messages in FORMS for write in (repr, lambda m: json.dumps(m, default=str))
]
SAVED += [
    ("pydantic-ai", repr(DUMPED)),
    ("pydantic-ai", b"\n".join([DUMPED, DUMPED])),
    ("LangChain", "\n".join(map(dumps, LANGCHAIN))),
    ("LangChain", "\n".join(message.pretty_repr() for message in LANGCHAIN)),
    ("LangChain", dumps(LANGCHAIN[0])),
    ("LangChain", repr([user("Hi."), *LANGCHAIN[1:]])),
    ("LangChain", dumps(ChatPromptValue(messages=LANGCHAIN))),
    ("LangChain", dumps({"inputs": {"messages": [LANGCHAIN]}})),
    ("LangChain", repr({"agent": {"messages": LANGCHAIN}})),
]


@pytest.mark.parametrize(("owner", "saved"), SAVED, ids=[owner for owner, _ in SAVED])
def test_the_command_line_names_it_and_writes_nothing(owner, saved, tmp_path):
    checked = toolbound("check", "-", input=saved)
    repaired = toolbound("repair", "-", "-o", str(tmp_path / "out"), input=saved)
    assert (checked.exit_code, repaired.exit_code, list(tmp_path.iterdir())) == (2, 2, [])
    assert f"form of {owner}" in checked.stderr


def send_with_langchain(url):
    ChatAnthropic(model=MODEL, base_url=url, api_key="dummy-key", max_retries=0).invoke(LANGCHAIN)


def send_with_pydantic_ai(url):
    provider = AnthropicProvider(anthropic_client=make_client(url, True))
    model_request_sync(AnthropicModel(MODEL, provider=provider), PYDANTIC_AI)


@pytest.mark.parametrize("send", [send_with_langchain, send_with_pydantic_ai])
def test_the_advice_to_take_the_request_from_the_log_works(send, caplog, one):
    with FakeClaude(then="Done.") as fake, caplog.at_level(logging.DEBUG, "anthropic"):
        try:
            send(fake.url)
        except Exception as error:
            assert isinstance(error.__cause__ or error, anthropic.BadRequestError)
    repaired = toolbound("repair", "-", input=caplog.text)
    messages = json.loads(repaired.stdout)["messages"]
    assert (repaired.exit_code, messages[1], messages[2]["content"][0]["tool_use_id"]) == (0, CALLED, "toolu_1")
    one.fake.add("Done.")
    assert one.agent().run("Go on.", history=messages).status == "answered"


def test_the_advice_to_convert_langchains_objects_works():
    answered = [*LANGCHAIN[:2], lc.ToolMessage("wet", tool_call_id="toolu_1")]
    repaired = repair(lc.convert_to_openai_messages(answered))
    assert (repaired.value, repaired.remaining) == ([user("浇水。"), CALLED, user(result("toolu_1", "wet"))], [])


@pytest.mark.parametrize(
    "message",
    [
        lc.ChatMessage(role="assistant", content=[text("Hello.")]),
        {"role": "model", "parts": [{"text": "Hello."}]},
        {"role": "model", "parts": [{"text": "Hello.", "function_call": None, "thought": None}]},
        {"role": "model", "parts": [{"text": "Hm.", "thought": True}, {"text": "Hello."}]},
        {"id": "m2", "role": "assistant", "parts": [text("Hello.")]},
        {"role": "assistant", "content": [{"type": "reasoning", "text": "Hm."}, text("Hello.")]},
        {"role": "assistant", "content": [{"reasoningContent": {"redactedContent": "AA=="}}, {"text": "Hello."}]},
    ],
)
def test_forms_that_look_alike_are_still_converted(message):
    repaired = repair([user("Hi."), message])
    assert (repaired.value, repaired.remaining) == ([user("Hi."), assistant(text("Hello."))], [])


def test_a_call_in_langchains_blocks_is_converted():
    assert repair([user("Hi."), {"role": "ai", "content": LANGCHAIN[1].content_blocks}]).value[1] == CALLED


@pytest.mark.parametrize(
    "message",
    [
        {"sender": "bot", "text": "Hello."},
        user({"fileData": {"fileUri": "gs://beds/plan.pdf"}}),
        user({"document": {"format": "pdf", "source": {"bytes": "AA=="}}}),
        user({"type": "input_file", "file_id": "file_1"}),
        assistant({"type": "reasoning", "reasoning": "Hm."}),
    ],
)
def test_what_has_no_sure_counterpart_is_kept_and_reported(message):
    repaired = repair([user("Hi."), message])
    assert (repaired.value[1], repaired.remaining[0].severity) == (message, "error")
