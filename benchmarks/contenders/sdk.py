"""The SDK's own tool runner, and its `messages.stream`."""

from collections.abc import Callable
from typing import Any

from anthropic import beta_async_tool, omit

from benchmarks.contenders import MAX_TOKENS, MODEL


def _request(prompt: str) -> dict[str, Any]:
    return {"model": MODEL, "max_tokens": MAX_TOKENS, "messages": [{"role": "user", "content": prompt}]}


class Threaded:
    thread: Any = omit

    def __init__(self, client: Any, read: Callable[..., Any]) -> None:
        self._client, self._tools = client, [beta_async_tool(read)]

    async def run(self, prompt: str) -> str:
        runner = self._client.beta.messages.tool_runner(**_request(prompt), tools=self._tools, thread=self.thread)
        return (await runner.until_done()).content[0].text

    async def stream(self, prompt: str) -> list[str]:
        async with self._client.messages.stream(**_request(prompt)) as stream:
            return [text async for text in stream.text_stream]


class Unthreaded(Threaded):
    thread = False
