"""The scripted model and the tools. They act for the operation in whose task they find themselves."""

import json
from contextvars import ContextVar
from typing import NamedTuple

import anthropic
import httpx2
from machine.facts import HELPER, WAIT
from support import MODEL

from toolbound import AsyncAgent, Context, Limits, ToolError, tool

operation = ContextVar("operation", default=None)
# In seconds of the simulated clock, which must never cut anything short.
FOR_EVER = 1e7


class Ask(NamedTuple):
    """A call in a script. Its function is "ok", "refuses" before its effect, or "breaks" after it.

    The helper has a `script` of its own.
    """

    tool: str
    order: int = 1
    ending: str = "ok"
    script: tuple = ()


async def _authorize(ctx, args):
    await operation.get().reach("authorize")
    return True


def _tool(name, **options):
    async def function(order: int, ctx: Context) -> str:
        """Act on an order."""
        at_work = operation.get()
        ledger, ending = at_work.world.ledger, at_work.world.asked[ctx.call_id].ending
        at_work.process.require_alive()
        ledger.entered(ctx.call_id, order, ctx.idempotency_key)
        await at_work.reach("before_effect")
        if ending != "refuses":
            ledger.took_effect(ctx.call_id)
        await at_work.reach("after_effect")
        ledger.left(ctx.call_id, ending)
        if ending != "ok":
            raise ToolError("Not possible.") if ending == "refuses" else ConnectionResetError()
        return f"Done: {ctx.call_id}."

    function.__name__ = name
    return tool(function, timeout=FOR_EVER, **options)


TOOLS = [
    _tool("lookup", effect="read"),
    _tool("browse", effect="read", untrusted=True),
    _tool("refund", effect="write", authorize=_authorize),
    _tool("email", effect="write"),
    _tool("charge", effect="idempotent"),
    _tool("wire", effect="write", approval=True),
    _tool("note", effect="write", approval=False),
    _tool("inspect", effect="read", external=True, untrusted=True),
    _tool("ship", effect="write", external=True),
]
LIMITS = Limits(seconds=FOR_EVER, repeats=100, wait=WAIT)
HELPER_TOOL = AsyncAgent(MODEL, TOOLS, limits=LIMITS).as_tool(HELPER, "Acts on an order.")


def _input(name, order):
    return {"prompt": str(order)} if name == HELPER else {"order": order}


async def _reply(request):
    at_work = operation.get()
    world, intent = at_work.world, at_work.intent
    at_work.process.require_alive()
    world.ledger.requested(intent, json.loads(request.content)["messages"])
    if await at_work.reach("request") == "overload":
        intent.met_outage = True
        return httpx2.Response(529, json={"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}})
    run = world.ledger.run_of(intent).at_work
    script, done = world.asked[run.above.id].script if run.above else world.scripts[run.id], len(run.replies)
    if not world.has_helper:
        script = [[ask._replace(tool="refund") if ask.tool == HELPER else ask for ask in reply] for reply in script]
    # As with a real model, a reply that is asked for again has new ids.
    asks = {f"toolu_{n}": ask for n, ask in enumerate(script[done] if done < len(script) else (), len(world.asked))}
    world.asked |= asks
    intent.reply = [(call_id, ask.tool, ask.order) for call_id, ask in asks.items()]
    calls = [{"type": "tool_use", "id": i, "name": name, "input": _input(name, n)} for i, name, n in intent.reply]
    message = {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": MODEL,
        "content": calls or [{"type": "text", "text": "Done."}],
        "stop_reason": "tool_use" if calls else "end_turn",
        "usage": {"input_tokens": 1, "output_tokens": 1},
    }
    return httpx2.Response(200, json=message)


def make_client():
    http = httpx2.AsyncClient(transport=httpx2.MockTransport(_reply), trust_env=False)
    client = anthropic.AsyncAnthropic(
        base_url="http://127.0.0.1:9", api_key="dummy-key", http_client=http, max_retries=0
    )
    # Or the SDK would look it up in a thread, which the simulated loop does not wait for.
    client._platform = "Linux"
    return client
