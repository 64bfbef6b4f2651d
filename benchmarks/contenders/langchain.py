"""LangChain's `create_agent`."""

from collections.abc import Callable
from typing import Any

from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic

from benchmarks.contenders import MAX_TOKENS, MODEL


def chat_model(client: Any, **options: Any) -> ChatAnthropic:
    model = ChatAnthropic(model=MODEL, async_client=client, **options)
    # Otherwise it would make a client of its own, for the real API.
    assert model._async_client is client
    return model


class LangChain:
    def __init__(self, client: Any, read: Callable[..., Any]) -> None:
        self._agent = create_agent(chat_model(client, max_tokens=MAX_TOKENS), [read])

    async def run(self, prompt: str) -> str:
        return (await self._agent.ainvoke({"messages": [("user", prompt)]}))["messages"][-1].text

    async def stream(self, prompt: str) -> list[str]:
        chunks = self._agent.astream({"messages": [("user", prompt)]}, stream_mode="messages")
        return [chunk.text async for chunk, _ in chunks]
