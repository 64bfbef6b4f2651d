"""A shop's assistant, and its chat page. In this folder:

    npm install && npm run build
    python server.py             # a scripted model, so it needs no key
    python server.py --claude    # the real one

It prints the address of the customer's page, and that of the console in which the staff handle large refunds.

To read the page, start with turn.js and conversation.js. words.js has all its text, and page.css its colours.
"""

import argparse
import secrets
import socket
import sys
from pathlib import Path
from typing import Annotated

import scripted
import uvicorn
from fastapi import FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from pydantic import Field

from toolbound import AsyncAgent, Caller, Context, ToolError, tool
from toolbound.service import create_app

HERE = Path(__file__).parent
SYSTEM = "You help the customers of Little Kettle, a shop. Answer briefly, in their language, and without Markdown."
# Stands in for your database: what each customer has paid for their orders, less any refunds.
PAID: dict[str, dict[int, float]] = {}


def orders_of(ctx: Context, order: int) -> dict[int, float]:
    """The orders of whoever is signed in. The model is never asked who that is."""
    orders = PAID.setdefault(ctx.caller.id, {7: 189, 8: 1280, 9: 59})
    if order not in orders:
        raise ToolError(f"This customer has no order {order}.")
    return orders


@tool(effect="read")
async def track_order(ctx: Context, order: int) -> dict:
    """Say where an order is."""
    orders_of(ctx, order)
    return {"order": order, "city": "Wuhan"}


@tool(approval=True)
async def cancel_order(ctx: Context, order: int) -> dict:
    """Cancel an order. The customer is asked to confirm."""
    del orders_of(ctx, order)[order]
    return {"cancelled": order}


@tool(approval=True)
async def refund(ctx: Context, order: int, amount: Annotated[float, Field(gt=0, le=200)]) -> dict:
    """Refund up to 200 yuan. The customer is asked to confirm."""
    orders = orders_of(ctx, order)
    # Customers approve their own calls, so the tool itself must refuse what they are not owed.
    if amount > orders[order] or orders[order] > 200:
        raise ToolError("That is more than was paid, or the order is so large that it needs `refund_by_staff`.")
    orders[order] -= amount
    return {"refunded": amount}


# Only an operator can give the result of an external tool, so the customer's word alone pays nothing.
@tool(approval=True, external=True)
def refund_by_staff(order: int, amount: Annotated[float, Field(gt=0)]) -> str:
    """Ask the staff to refund an order of more than 200 yuan. The customer is asked to confirm first."""


@tool(effect="read", external="caller")
def time_zone() -> str:
    """The customer's time zone. Their browser answers."""


def make_app(client, journal, authenticate) -> FastAPI:
    tools = [track_order, cancel_order, refund, refund_by_staff, time_zone]
    agent = AsyncAgent("claude-opus-5-5", tools, system=SYSTEM, client=client, journal=journal)
    service = create_app(agent, authenticate=authenticate)
    app = FastAPI(lifespan=service.router.lifespan_context)
    app.mount("/assistant", service)
    app.mount("/dist", StaticFiles(directory=HERE / "dist"))
    app.get("/")(lambda: FileResponse(HERE / "index.html"))
    return app


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--claude", action="store_true")
    args = parser.parse_args()
    if not (HERE / "dist").exists():
        sys.exit(f"Build the page first: run `npm install && npm run build` in {HERE}.")

    # Stands in for your login. `runs:confirm` lets customers approve their own calls.
    customer, staff = secrets.token_urlsafe(), secrets.token_urlsafe()
    callers = {customer: Caller("customer", {"runs:confirm"}), staff: Caller("staff", {"runs:approve"})}
    app = make_app(None if args.claude else scripted.client(), "chat.db", callers.get)

    listener = socket.create_server(("127.0.0.1", args.port))
    site = f"http://127.0.0.1:{listener.getsockname()[1]}"
    print(f"Customer: {site}/#token={customer}")
    print(f"Staff:    {site}/assistant/ with the token {staff}", flush=True)
    # An open page follows its chat for ever, so do not wait for it at shutdown.
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1)).run([listener])


if __name__ == "__main__":
    main()
