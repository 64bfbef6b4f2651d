"""The loops that are compared. Each library is imported only when it is asked for, so it can be measured alone."""

import importlib
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from benchmarks.work import Plan, Records

MODEL = "claude-sonnet-4-6"
# Small enough that no library turns to streaming by itself.
MAX_TOKENS = 1024
# Each library's limit on rounds is raised to this. Nothing else of theirs is changed.
MOST_ROUNDS = 2000

OURS, OURS_SYNC, OURS_SDK = "toolbound `AsyncAgent`", "toolbound `Agent`", "toolbound `AsyncAgent(client=…)`"
OURS_JOURNAL = "toolbound `AsyncAgent(journal=…)`"
SDK, SDK_UNTHREADED, SDK_AIOHTTP = (
    "SDK `tool_runner`",
    "SDK `tool_runner`, `thread=False`",
    "SDK `tool_runner`, aiohttp",
)
PYDANTIC, PYDANTIC_AIOHTTP = "pydantic-ai", "pydantic-ai, aiohttp"
LANGCHAIN, LANGCHAIN_AIOHTTP = "LangChain", "LangChain, aiohttp"
FLOOR = "Floor: aiohttp, no SDK, no checks"
FLOOR_JOURNAL = "Floor, with four bare commits"
FLOOR_SDK = "Floor: the SDK's client, no checks"

_CLASSES = {
    OURS: ("ours", "Async", "own"),
    OURS_SYNC: ("ours", "Sync", "own"),
    OURS_SDK: ("ours", "Async", "default"),
    OURS_JOURNAL: ("ours", "Journalled", "own"),
    SDK: ("sdk", "Threaded", "default"),
    SDK_UNTHREADED: ("sdk", "Unthreaded", "default"),
    SDK_AIOHTTP: ("sdk", "Threaded", "aiohttp"),
    PYDANTIC: ("pydantic_ai", "PydanticAI", "default"),
    PYDANTIC_AIOHTTP: ("pydantic_ai", "PydanticAI", "aiohttp"),
    LANGCHAIN: ("langchain", "LangChain", "default"),
    LANGCHAIN_AIOHTTP: ("langchain", "LangChain", "aiohttp"),
    FLOOR: ("floor", "Floor", "bare"),
    FLOOR_SDK: ("floor", "ThroughSdk", "default"),
    FLOOR_JOURNAL: ("floor", "Journalled", "bare"),
}


class Contender:
    """A library's agent, with the proof that it did the work."""

    def __init__(self, agent: Any, records: Records) -> None:
        self.agent, self.records = agent, records

    async def run(self, plan: Plan) -> None:
        before = self.records.reads
        assert await self.agent.run(str(plan)) == plan.answer
        assert self.records.reads - before == plan.reads

    async def stream(self, plan: Plan) -> None:
        pieces = [piece for piece in await self.agent.stream(str(plan)) if piece]
        assert len(pieces) == plan.words and "".join(pieces) == plan.answer


def point_at(url: str) -> None:
    """For agents that make their own client, here and in child processes."""
    os.environ.update(ANTHROPIC_BASE_URL=url, ANTHROPIC_API_KEY="dummy")


async def _client(backend: str, url: str, stack: AsyncExitStack) -> Any:
    if backend == "own":
        return point_at(url)
    if backend == "bare":
        import aiohttp

        return await stack.enter_async_context(aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)))
    import anthropic

    http = anthropic.DefaultAioHttpClient() if backend == "aiohttp" else None
    return await stack.enter_async_context(anthropic.AsyncAnthropic(base_url=url, api_key="dummy", http_client=http))


@asynccontextmanager
async def entered(names: list[str], url: str, tool_seconds: float = 0) -> AsyncIterator[dict[str, Contender]]:
    """Each has a client of its own, and has made one run, so that lazy imports and connecting are behind it."""
    async with AsyncExitStack() as stack:
        contenders = {}
        for name in names:
            module, kind, backend = _CLASSES[name]
            make = getattr(importlib.import_module(f"{__name__}.{module}"), kind)
            records = Records(tool_seconds)
            agent = make(await _client(backend, url, stack), records.tool)
            if hasattr(agent, "close"):
                stack.push_async_callback(agent.close)
            contenders[name] = Contender(agent, records)
            await contenders[name].run(Plan(2))
        yield contenders
