"""pydantic-ai's `Agent`."""

from collections.abc import Callable
from typing import Any

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider

from benchmarks.contenders import MAX_TOKENS, MODEL, MOST_ROUNDS


class PydanticAI:
    def __init__(self, client: Any, read: Callable[..., Any]) -> None:
        model = AnthropicModel(MODEL, provider=AnthropicProvider(anthropic_client=client))
        self._agent = Agent(model, tools=[read], model_settings={"max_tokens": MAX_TOKENS})

    async def run(self, prompt: str) -> str:
        return (await self._agent.run(prompt, usage_limits=UsageLimits(request_limit=MOST_ROUNDS))).output

    async def stream(self, prompt: str) -> list[str]:
        async with self._agent.run_stream(prompt) as stream:
            # Its default groups the events by time, which the others do not.
            return [text async for text in stream.stream_text(delta=True, debounce_by=None)]
