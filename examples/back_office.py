"""An existing FastAPI back office gets an assistant, which acts with each user's own permissions.

python examples/back_office.py [PORT]    # needs the `service` extra

Open http://127.0.0.1:8000/assistant/ and sign in with one of the tokens that it prints. Ann may refund, Bob may
only look, and Meg approves.
"""

import secrets
import sys
from typing import Annotated

import uvicorn
from fastapi import Depends, FastAPI, HTTPException
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, Field

from toolbound import AsyncAgent, Caller, Cap
from toolbound.openapi import OpenAPI
from toolbound.service import create_app

# The back office as it was.

PORT = int(sys.argv[1]) if sys.argv[1:] else 8000
ROLES = {"ann": "clerk", "bob": "viewer", "meg": "manager"}
TOKENS = {user: secrets.token_urlsafe() for user in ROLES}
ORDERS = {7: {"paid": 900, "refunded": 0}, 8: {"paid": 60, "refunded": 0}}
app = FastAPI(generate_unique_id_function=lambda route: route.name)


class Refund(BaseModel):
    amount: int = Field(gt=0)


def user_with(token: str) -> str | None:
    return next((user for user, own in TOKENS.items() if secrets.compare_digest(own.encode(), token.encode())), None)


def signed_in(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> str:
    if not (user := user_with(bearer.credentials)):
        raise HTTPException(401, "Sign in first.")
    return user


@app.get("/orders/{order}", dependencies=[Depends(signed_in)])
async def get_order(order: int) -> dict[str, int]:
    """Read what was paid and refunded for an order."""
    if order not in ORDERS:
        raise HTTPException(404, "There is no such order.")
    return ORDERS[order]


@app.post("/orders/{order}/refunds")
async def refund(order: int, body: Refund, user: Annotated[str, Depends(signed_in)]) -> dict[str, int]:
    """Refund part of an order."""
    if ROLES[user] == "viewer":
        raise HTTPException(403, "Viewers cannot refund.")
    found = await get_order(order)
    if found["refunded"] + body.amount > found["paid"]:
        raise HTTPException(409, "That is more than was paid.")
    found["refunded"] += body.amount
    return found


# The assistant. A refund above 100 waits for a manager, and so does a second refund of one order.

api = OpenAPI(
    app.openapi(),
    base_url=f"http://127.0.0.1:{PORT}",
    allow=["get_order", "refund"],
    options={"refund": {"approval": lambda ctx, args: args["amount"] > 100, "caps": [Cap(1, per="order")]}},
    headers=lambda ctx: {"Authorization": f"Bearer {TOKENS[ctx.caller.id]}"},
)


def authenticate(token: str) -> Caller | None:
    user = user_with(token)
    return Caller(user, {"runs:approve"} if ROLES[user] == "manager" else ()) if user else None


agent = AsyncAgent("claude-opus-5-5", api.tools, journal="runs.db")
app.mount("/assistant", create_app(agent, authenticate=authenticate))

if __name__ == "__main__":
    print(*(f"{user}: {token}" for user, token in TOKENS.items()), sep="\n", flush=True)
    uvicorn.run(app, port=PORT)
