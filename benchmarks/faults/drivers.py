"""Each library with its defaults, behind one method: `say` sends a prompt and tells how the run ended."""

from typing import Any

import pydantic_ai
from anthropic import beta_async_tool, omit
from langchain.agents import create_agent
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider

from benchmarks.contenders import MAX_TOKENS, MODEL
from benchmarks.contenders.langchain import chat_model
from benchmarks.faults.scenarios import Scenario
from benchmarks.faults.shop import RAW_SCHEMA, Shop
from toolbound import AsyncAgent, Limits, Tool, tool


def _returned(text: str, stop_reason: str | None = "end_turn") -> str:
    return f'Returns "{text}"' + ("" if stop_reason == "end_turn" else f" with `stop_reason={stop_reason}`")


class Toolbound:
    def __init__(self, client: Any, shop: Shop, scenario: Scenario) -> None:
        async def raw_order(input: dict[str, Any]) -> str:
            return await shop.raw_order(**input)

        raw = Tool.from_schema({"name": "raw_order", "description": "Order.", "input_schema": RAW_SCHEMA}, raw_order)
        self._agent = AsyncAgent(
            MODEL,
            [shop.place_order, tool(shop.look_up, effect="read"), raw],
            client=client,
            tool_choice="any" if scenario.force else None,
            limits=Limits(rounds=scenario.rounds) if scenario.rounds else Limits(),
        )
        self._stream, self._run = scenario.stream, None

    async def say(self, prompt: str) -> str:
        if self._stream:
            try:
                async with (stream := self._agent.stream(prompt, after=self._run)):
                    async for _ in stream:
                        pass
            finally:
                self._run = stream.run
        else:
            self._run = await self._agent.run(prompt, after=self._run)
        return _returned(self._run.text) if self._run.status == "answered" else f"Stops as `{self._run.reason}`"


class Sdk:
    def __init__(self, client: Any, shop: Shop, scenario: Scenario) -> None:
        self._client, self._scenario, self._messages = client, scenario, []
        raw = beta_async_tool(shop.raw_order, input_schema=RAW_SCHEMA)
        self._tools = [beta_async_tool(shop.place_order), beta_async_tool(shop.look_up), raw]

    def _keep(self, params: Any) -> Any:
        self._messages = list(params["messages"])
        return params

    async def say(self, prompt: str) -> str:
        runner = self._client.beta.messages.tool_runner(
            model=MODEL,
            max_tokens=MAX_TOKENS,
            messages=[*self._messages, {"role": "user", "content": prompt}],
            tools=self._tools,
            stream=self._scenario.stream,
            max_iterations=self._scenario.rounds or omit,
            tool_choice={"type": "any"} if self._scenario.force else omit,
            # With threads the server would not see the history that the probes look at.
            thread=False,
        )
        try:
            reply = await runner.until_done()
        finally:
            if self._scenario.go_on:
                runner.set_messages_params(self._keep)
        return _returned("".join(block.text for block in reply.content if block.type == "text"), reply.stop_reason)


async def _read_events(context: object, events: Any) -> None:
    async for _ in events:
        pass


class PydanticAI:
    def __init__(self, client: Any, shop: Shop, scenario: Scenario) -> None:
        raw = pydantic_ai.Tool.from_schema(shop.raw_order, "raw_order", "Order.", RAW_SCHEMA)
        self._agent = pydantic_ai.Agent(
            AnthropicModel(MODEL, provider=AnthropicProvider(anthropic_client=client)),
            tools=[shop.place_order, shop.look_up, raw],
            model_settings={"tool_choice": "required"} if scenario.force else None,
        )
        self._messages: list[Any] = []
        self._options = {
            "usage_limits": pydantic_ai.UsageLimits(request_limit=scenario.rounds) if scenario.rounds else None,
            "event_stream_handler": _read_events if scenario.stream else None,
        }

    async def say(self, prompt: str) -> str:
        earlier = list(self._messages)
        with pydantic_ai.capture_run_messages() as self._messages:
            return _returned((await self._agent.run(prompt, message_history=earlier, **self._options)).output)


class LangChain:
    def __init__(self, client: Any, shop: Shop, scenario: Scenario) -> None:
        raw = StructuredTool(name="raw_order", description="Order.", args_schema=RAW_SCHEMA, coroutine=shop.raw_order)
        # Its own client has no timeout. With one, the SDK would refuse its default `max_tokens` unstreamed.
        model = chat_model(client.with_options(timeout=None), streaming=scenario.stream)
        self._agent = create_agent(
            # `create_agent` has no argument for it.
            model.bind(tool_choice={"type": "any"}) if scenario.force else model,
            [shop.place_order, shop.look_up, raw],
            # Without one, a run that raises leaves no history.
            checkpointer=InMemorySaver() if scenario.go_on else None,
        )
        limit = {"recursion_limit": scenario.rounds} if scenario.rounds else {}
        self._config = {"configurable": {"thread_id": "1"}} | limit

    async def say(self, prompt: str) -> str:
        return _returned(
            (await self._agent.ainvoke({"messages": [("user", prompt)]}, self._config))["messages"][-1].text
        )


DRIVERS = {"toolbound": Toolbound, "SDK `tool_runner`": Sdk, "pydantic-ai": PydanticAI, "LangChain": LangChain}
