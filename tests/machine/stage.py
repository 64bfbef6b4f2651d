"""The scripted model and the tools. They act for the operation in whose task they find themselves."""

import json
from contextvars import ContextVar
from functools import cache
from typing import Annotated, NamedTuple

import anthropic
import httpx2
from machine.facts import ALWAYS_ASKS, CURRENCIES, EXTERNAL, HELPER, INVALID, OTHER_NAME, READS, WAIT
from pydantic import AfterValidator, Field
from support import MODEL

from toolbound import AsyncAgent, Context, Limits, ToolError, tool

operation = ContextVar("operation", default=None)
# In seconds of the simulated clock, which must never cut anything short.
FOR_EVER = 1e7


class Ask(NamedTuple):
    """A call in a script. Its function is "ok", "refuses" before its effect, or "breaks" after it.

    The helper has a `script` of its own. A call that `is_respelled` has the same input in other words.
    """

    tool: str
    order: int = 1
    ending: str = "ok"
    script: tuple = ()
    is_respelled: bool = False


async def _authorize(ctx, args):
    await operation.get().reach("authorize")
    return True


_Order = Annotated[Annotated[int, Field(gt=INVALID)] | str, AfterValidator(int)]


@cache
def _tool(name, default=CURRENCIES[0], **options):
    async def function(order: _Order, ctx: Context, currency: str = default) -> str:
        """Act on an order."""
        at_work = operation.get()
        ledger, ending = at_work.world.ledger, at_work.world.asked[ctx.call_id].ending
        at_work.process.require_alive()
        ledger.entered(ctx.call_id, order, currency, ctx.idempotency_key)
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


LIMITS = Limits(seconds=FOR_EVER, repeats=100, wait=WAIT)
# Without a journal nothing can wait. The model does not call these then, and the agent has plain tools in their place.
_WAITING = (ALWAYS_ASKS, *EXTERNAL)


@cache
def tools_of(lacks, currency, *, can_wait, has_helper):
    tools = [
        _tool("lookup", effect="read"),
        _tool("browse", effect="read", untrusted=True),
        _tool(_named("refund", lacks), effect="write", authorize=_authorize),
        _tool(_named("email", lacks), effect="write"),
        _tool("charge", effect="idempotent"),
        _tool("wire", currency, effect="write", approval=can_wait or None),
        _tool("note", effect="write", approval=False),
        _tool("inspect", effect="read", external=can_wait, untrusted=True),
        _tool("ship", effect="write", external=can_wait),
    ]
    helper = AsyncAgent(MODEL, tools, limits=LIMITS).as_tool(HELPER, "Acts on an order.")
    return [*tools, helper] if has_helper else tools


def _named(name, lacks):
    return OTHER_NAME[name] if name in lacks else name


def _input(ask):
    if ask.tool == HELPER:
        return {"prompt": str(ask.order)}
    # Only writes are known by their values. A deploy may change one tool's default, and so make two writes of one.
    if not ask.is_respelled or ask.tool in (ALWAYS_ASKS, *READS):
        return {"order": ask.order}
    return {"order": str(ask.order), "currency": CURRENCIES[0]}


def _next_asks(world, intent):
    run = world.ledger.run_of(intent).at_work
    script, done = world.asked[run.above.id].script if run.above else world.scripts[run.id], len(run.replies)
    for ask in script[done] if done < len(script) else ():
        is_lacking = not world.has_helper if ask.tool == HELPER else intent.journal is None and ask.tool in _WAITING
        yield ask._replace(tool=_named("refund" if is_lacking else ask.tool, world.ledger.lacks))


async def _reply(request):
    at_work, body = operation.get(), json.loads(request.content)
    world, intent = at_work.world, at_work.intent
    at_work.process.require_alive()
    if b"Write that summary now" in request.content:
        return _message([], "end_turn")
    world.ledger.requested(intent, body["messages"])
    if (action := await at_work.reach("request")) in _ERRORS:
        intent.met_outage = True
        status, kind, words = _ERRORS[action]
        return httpx2.Response(status, json={"type": "error", "error": {"type": kind, "message": words}})
    asks = () if body.get("tool_choice") == {"type": "none"} else _next_asks(world, intent)
    # As with a real model, a reply that is asked for again has new ids.
    asks = {f"toolu_{n}": ask for n, ask in enumerate(asks, len(world.asked))}
    world.asked |= asks
    intent.reply = [(call_id, ask.tool, ask.order) for call_id, ask in asks.items()]
    intent.stop = _STOPS.get(action, "tool_use" if asks else "end_turn")
    calls = [{"type": "tool_use", "id": id, "name": ask.tool, "input": _input(ask)} for id, ask in asks.items()]
    return _message(calls, intent.stop)


_STOPS = {"refuse": "refusal", "cut": "max_tokens"}
_ERRORS = {
    "overload": (529, "overloaded_error", "Busy"),
    "overflow": (400, "invalid_request_error", "prompt is too long"),
}
API_FAULTS = (*_STOPS, *_ERRORS)


def _message(calls, stop):
    message = {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": MODEL,
        "content": calls or [{"type": "text", "text": "Done."}],
        "stop_reason": stop,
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
