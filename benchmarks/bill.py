"""What each library pays for input on the support conversations, as a share of the price without a cache.

The bill is simulated: each library talks to a `FakeClaude` of its own, which repeats the recorded replies and bills by
the API's rules. The conversations follow one another at once, so nothing expires.
"""

import asyncio
import json
import logging
from collections import Counter, deque
from functools import partial

from benchmarks.contenders import MAX_TOKENS, MODEL
from benchmarks.conversations import FOLDER
from toolbound import AsyncAgent, Limits, Tool
from toolbound.testing import FakeClaude, call

WRITE, READ = 1.25, 0.1
# A turn that ends with a call has no recorded answer.
_AFTERWARDS = "Is there anything else?"


class Script:
    """The model and the tools of one recorded turn at a time."""

    def __init__(self):
        self.replies, self._result = deque(), None

    def reply(self, _):
        reply = self.replies.popleft() if self.replies else {"text": _AFTERWARDS}
        calls = [call(reply["call"]["name"], **reply["call"]["input"])] if "call" in reply else []
        self._result = reply["call"]["result"] if calls else None
        return [*filter(None, [reply.get("text")]), *calls]

    async def result(self, *_, **__):
        return self._result or "done"


# Each makes a function that runs one turn. It takes and returns the conversation so far, and also returns the usage of
# the turn as (plain, written, read) tokens.


def ours(about, script, client, **options):
    async def result(input):
        return await script.result()

    tools = [Tool.from_schema(each, result, effect="read") for each in about["tools"]]
    # The others check no answer, and put no limit on repeats.
    options |= {"limits": Limits(rounds=60, repeats=10), "check": (), "max_tokens": MAX_TOKENS}
    agent = AsyncAgent(MODEL, tools, system=about["system"], client=client, **options)

    async def turn(prompt, before):
        run = await agent.run(prompt, after=before)
        used = run.usage
        return run, (used.input_tokens, used.cache_creation_input_tokens, used.cache_read_input_tokens)

    return turn


def pydantic(about, script, client, **settings):
    import pydantic_ai as ai
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    tools = [
        ai.Tool.from_schema(script.result, each["name"], each["description"], each["input_schema"])
        for each in about["tools"]
    ]
    model = AnthropicModel(MODEL, provider=AnthropicProvider(anthropic_client=client))
    settings |= {"max_tokens": MAX_TOKENS}
    agent = ai.Agent(model, instructions=about["system"], tools=tools, model_settings=settings)

    async def turn(prompt, before):
        run = await agent.run(prompt, message_history=before)
        used = run.usage
        cached = used.cache_write_tokens, used.cache_read_tokens
        return run.all_messages(), (used.input_tokens - sum(cached), *cached)

    return turn


def langchain(about, script, client, *, cache=False):
    from langchain.agents import create_agent
    from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
    from langchain_core.tools import StructuredTool

    from benchmarks.contenders.langchain import chat_model

    tools = [
        StructuredTool(
            name=each["name"],
            description=each["description"],
            args_schema=each["input_schema"],
            coroutine=script.result,
        )
        for each in about["tools"]
    ]
    middleware = [AnthropicPromptCachingMiddleware()] * cache
    model = chat_model(client, max_tokens=MAX_TOKENS)
    agent = create_agent(model, tools, system_prompt=about["system"], middleware=middleware)

    async def turn(prompt, before):
        before = before or []
        messages = (await agent.ainvoke({"messages": [*before, ("user", prompt)]}))["messages"]
        used = [message.response_metadata["usage"] for message in messages[len(before) :] if message.type == "ai"]
        names = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
        return messages, tuple(sum(each[name] for each in used) for name in names)

    return turn


CONTENDERS = {
    "toolbound": ours,
    "toolbound, `cache=False`": partial(ours, cache=False),
    "pydantic-ai": pydantic,
    "pydantic-ai, `cache=True`": partial(pydantic, cache=True),
    "LangChain": langchain,
    "LangChain, `AnthropicPromptCachingMiddleware`": partial(langchain, cache=True),
}


def least(requests):
    """The share that a perfect cache would pay: it reads every block that an earlier request sent after the same ones,
    and writes only what a later request reads. It is worked out from the requests alone, which must have no markers.
    """
    sizes, uses = {}, Counter()
    for request in requests:
        key = 0
        contents = [request["system"], *(message["content"] for message in request["messages"])]
        blocks = [[{"type": "text", "text": each}] if isinstance(each, str) else each for each in contents]
        for block in (*request["tools"], *(block for each in blocks for block in each)):
            text = json.dumps(block, ensure_ascii=False, separators=(",", ":")).encode()
            key = hash((key, text))
            sizes[key] = len(text)
            uses[key] += 1
    paid = sum(sizes[key] * (1 if times == 1 else WRITE + READ * (times - 1)) for key, times in uses.items())
    return paid / sum(sizes[key] * times for key, times in uses.items())


async def measure(make, about, conversations):
    """The share of the plain price that was paid, and the requests."""
    script, totals = Script(), [0, 0, 0]
    with FakeClaude(then=script.reply) as fake:
        async with fake.async_client() as client:
            turn = make(about, script, client)
            for turns in conversations:
                before = None
                for each in turns:
                    script.replies = deque(each["replies"])
                    before, used = await turn(each["prompt"], before)
                    assert not script.replies and not fake.rejections, fake.rejections
                    totals = [total + tokens for total, tokens in zip(totals, used, strict=True)]
    plain, written, read = totals
    return (plain + WRITE * written + READ * read) / sum(totals), fake.requests


def load():
    """The agent, and the two kinds of work: the first question of each conversation alone, and the whole of each."""
    about = json.loads((FOLDER / "airline-agent.json").read_bytes())
    chats = [json.loads(line)["turns"] for line in (FOLDER / "airline.jsonl").read_bytes().splitlines()]
    return about, [[turns[:1] for turns in chats], chats]


def main():
    if not FOLDER.is_dir():
        print(f"There are no conversations in {FOLDER}.")
        return
    logging.disable(logging.WARNING)
    about, kinds = load()
    print(f"Simulated: FakeClaude's bill for input on {MODEL}, as a share of the price without a cache.\n")
    print("| | Single questions | Whole chats | Requests |\n|---|---|---|---|")
    floors = []
    for name, make in CONTENDERS.items():
        (single, few), (whole, many) = (asyncio.run(measure(make, about, each)) for each in kinds)
        print(f"| {name} | {single:.3f} | {whole:.3f} | {len(few)} and {len(many)} |", flush=True)
        if name == "toolbound, `cache=False`":
            floors = [least(few), least(many)]
    print("| The least possible | {:.3f} | {:.3f} | |".format(*floors))
