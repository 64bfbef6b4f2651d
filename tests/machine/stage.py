"""The scripted model and the tools. They act for the operation in whose task they find themselves."""

import json
from contextvars import ContextVar
from datetime import timedelta
from decimal import Decimal
from functools import cache
from typing import Annotated, NamedTuple

import anthropic
import httpx2
from machine.facts import (
    ALWAYS_ASKS,
    CAPS,
    CURRENCIES,
    EXTERNAL,
    HELPER,
    INVALID,
    ORDER,
    OTHER_NAME,
    OTHER_ORDER,
    PART_OF_ORDER,
    READS,
    TENTHS,
    TRUSTS,
    WAIT,
)
from machine.reader import naming
from pydantic import AfterValidator, Field
from support import MODEL

from toolbound import AsyncAgent, Cap, Context, Limits, ToolError, TransientError, tool

operation = ContextVar("operation", default=None)
# In seconds of the simulated clock, which must never cut anything short.
FOR_EVER = 1e7


class Ask(NamedTuple):
    """A call in a script. Its function is "ok", "refuses" or "drops" before its effect, or "breaks" after it.

    The helper has a `script` of its own. A call that `is_respelled` has the same input in other words. Its result,
    or the helper's answer, names the order that it `finds`. When a write is looked up, its destination `looks`
    "truthful" or "silent". If it is "late" it is silent the first time, and if "later" twice.
    `silence` is a key of `SILENCES`.
    """

    tool: str
    order: int = 1
    ending: str = "ok"
    script: tuple = ()
    is_respelled: bool = False
    finds: int | None = None
    looks: str = "truthful"
    silence: str = "none"


async def _authorize(ctx, args):
    await operation.get().reach("authorize")
    return True


# Each of these leaves a write unknown.
SILENCES = {
    "none": lambda: None,
    "false": bool,
    "empty": list,
    "busy": lambda: TransientError("Busy."),
    "bug": KeyError,
}


async def _reconcile(ctx, args):
    at_work = operation.get()
    ledger, ask = at_work.world.ledger, at_work.world.asked[ctx.call_id]
    at_work.process.require_alive()
    ledger.looked_up(ctx.call_id, args["order"], ctx.idempotency_key)
    call = ledger.calls[ctx.call_id]
    is_silent = ask.looks == "silent" or len(call.looked_up) < ("truthful", "late", "later").index(ask.looks)
    truth = "Found." if call.effects else ToolError("No such booking.")
    answer = SILENCES[ask.silence]() if is_silent else truth
    ledger.counts[f"silent: {ask.silence}"] += is_silent
    await at_work.reach("reconcile")
    call.looked_up[at_work.intent] = None if is_silent else "ok" if answer == "Found." else "failed"
    if isinstance(answer, Exception):
        raise answer
    return answer


async def _amount(ctx, args):
    # As floats, 0.1 and 0.2 come to more than 0.3.
    return TENTHS[args["order"]] / 10


def _cap(cap):
    of, per = _amount if cap.is_of_amounts else None, "order" if cap.is_per_order else None
    return Cap(Decimal(cap.limit), of=of, per=per, window=cap.seconds and timedelta(seconds=cap.seconds))


_Order = Annotated[Annotated[int, Field(gt=INVALID)] | str, AfterValidator(int)]


@cache
def _tool(name, default=CURRENCIES[0], **options):
    async def function(order: _Order, ctx: Context, currency: str = default) -> str:
        """Act on an order."""
        at_work = operation.get()
        ledger, ask = at_work.world.ledger, at_work.world.asked[ctx.call_id]
        at_work.process.require_alive()
        ledger.entered(ctx.call_id, order, currency, ctx.idempotency_key)
        await at_work.reach("before_effect")
        if ask.ending in ("ok", "breaks"):
            ledger.took_effect(ctx.call_id)
        await at_work.reach("after_effect")
        ledger.left(ctx.call_id, "breaks" if ask.ending == "drops" else ask.ending, ask.finds)
        if ask.ending != "ok":
            raise ToolError(naming("Not possible.", ask.finds)) if ask.ending == "refuses" else ConnectionResetError()
        return naming(f"Done: {ctx.call_id}.", ask.finds)

    function.__name__ = name
    if name == TRUSTS:
        options["trust"] = ["order"]
    return tool(function, timeout=FOR_EVER, caps=[_cap(cap) for cap in CAPS.get(name, ())], **options)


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
        _tool("pay", effect="write"),
        _tool("grant", effect="write"),
        _tool("book", effect="write", reconcile=_reconcile),
        _tool("tip", effect="idempotent", approval=False),
        _tool("send", effect="write", external=can_wait),
    ]
    helper = AsyncAgent(MODEL, tools, limits=LIMITS).as_tool(HELPER, "Acts on an order.")
    return [*tools, helper] if has_helper else tools


def _named(name, lacks):
    return OTHER_NAME[name] if name in lacks else name


def _input(ask):
    if ask.tool == HELPER:
        return {"prompt": str(ask.order)}
    # Only writes are known by their values. A deploy may change one tool's default, and so make two writes of one.
    # As text, the invalid order would be valid, and so another call.
    if not ask.is_respelled or ask.tool in (ALWAYS_ASKS, *READS) or ask.order == INVALID:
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
        return _message([], "end_turn", ORDER, OTHER_ORDER, PART_OF_ORDER)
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
    above = world.ledger.run_of(intent).at_work.above
    return _message(calls, intent.stop, above and world.asked[above.id].finds)


_STOPS = {"refuse": "refusal", "cut": "max_tokens"}
_ERRORS = {
    "overload": (529, "overloaded_error", "Busy"),
    "overflow": (400, "invalid_request_error", "prompt is too long"),
}
API_FAULTS = (*_STOPS, *_ERRORS)


def _message(calls, stop, *orders):
    message = {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": MODEL,
        "content": calls or [{"type": "text", "text": naming("Done.", *orders)}],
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
