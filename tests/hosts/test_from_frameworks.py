"""What docs/guides/migrating.md says of its code."""

import base64
import io
import re
from types import SimpleNamespace

import pydantic_ai as ai
import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from PIL import Image
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from support import ROOT

from toolbound import Agent
from toolbound.testing import FakeClaude, call

pytestmark = pytest.mark.slow

Image.new("RGB", (8, 8)).save(_file := io.BytesIO(), "PNG")
PNG = _file.getvalue()


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    text, names = (ROOT / "docs/guides/migrating.md").read_text("utf-8"), {"__name__": __name__}
    with FakeClaude(call("lookup_stock", sku="DEMO-001"), then="7.") as fake, pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("page"))
        patch.setenv("ANTHROPIC_BASE_URL", fake.url)
        patch.setenv("ANTHROPIC_API_KEY", "dummy-key")
        exec("\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)), names)
    assert fake.rejections == []
    with names["agent"]:
        yield SimpleNamespace(**names)


def from_pydantic_ai(page):
    prompt = ai.UserPromptPart(["Order this.", ai.BinaryContent(PNG, media_type="image/png")])
    messages = [
        ai.ModelRequest([ai.SystemPromptPart("The old prompt."), prompt]),
        ai.ModelResponse([ai.ToolCallPart("order", {"sku": "A"}, "t1")]),
        ai.ModelRequest([ai.ToolReturnPart("order", "No such SKU.", "t1", outcome="retried")]),
        ai.ModelResponse([ai.ToolCallPart("order", {"sku": "B"}, "t2")]),
    ]
    return page.from_pydantic_ai(ai.ModelMessagesTypeAdapter.dump_json(messages))


def from_langchain(page):
    image = {"type": "image", "base64": base64.b64encode(PNG).decode(), "mime_type": "image/png"}
    messages = [
        SystemMessage("The old prompt."),
        HumanMessage([{"type": "text", "text": "Order this."}, image]),
        AIMessage("", tool_calls=[{"name": "order", "args": {"sku": "A"}, "id": "t1"}]),
        ToolMessage("No such SKU.", tool_call_id="t1", status="error"),
        AIMessage("", tool_calls=[{"name": "order", "args": {"sku": "B"}, "id": "t2"}]),
    ]
    return page.from_langchain(messages)


@pytest.mark.parametrize("convert", [from_pydantic_ai, from_langchain])
def test_a_history_keeps_its_image_its_failure_and_its_doubt(page, convert, journal):
    def order(sku: str):
        """Order."""

    with (
        FakeClaude(call("order", sku="B")) as fake,
        Agent("claude-opus-5-5", [order], client=fake.client(), journal=journal) as agent,
    ):
        run = agent.run("Did it work?", conversation="chat", history=convert(page))
    [sent] = fake.requests
    prompt, asked, failed, _, unknown = (message["content"] for message in sent["messages"][:5])
    assert (prompt[0]["text"], base64.b64decode(prompt[1]["source"]["data"])) == ("Order this.", PNG)
    assert (asked[0]["input"], failed[0]["is_error"], "No such SKU." in str(failed)) == ({"sku": "A"}, True, True)
    assert ("unknown" in str(unknown[0]), "The old prompt." in str(sent)) == (True, False)
    assert [waiting.reason for waiting in run.pending] == ["earlier_unknown"]


def test_the_conversation_goes_on_from_what_pydantic_ai_stored(page, journal):
    def lookup_stock(sku: str) -> int:
        """Read the stock level of one SKU."""
        return 7

    with FakeClaude(call("lookup_stock", sku="DEMO-001"), then="7.") as fake:
        model = AnthropicModel("claude-opus-5-5", provider=AnthropicProvider(anthropic_client=fake.async_client()))
        stored = ai.Agent(model, tools=[lookup_stock]).run_sync("How many DEMO-001 are left?").all_messages_json()
        history = page.from_pydantic_ai(stored)
        with Agent("claude-opus-5-5", [lookup_stock], client=fake.client(), journal=journal) as agent:
            agent.run("And DEMO-002?", conversation="chat-42", history=history)
            run = agent.run("Thanks.", conversation="chat-42")
    assert fake.rejections == []
    assert [message["role"] for message in history] == ["user", "assistant"] * 2
    assert (run.messages[:4], len(run.messages)) == (history, 8)


def test_a_langchain_tool_runs(page):
    with (
        FakeClaude(call("lookup_price", sku="A"), "Done.") as fake,
        Agent("m", [page.price], client=fake.client()) as agent,
    ):
        assert agent.run("How much?").calls[0].result == "A costs 12.50"
