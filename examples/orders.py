"""Place orders. A large one waits in the journal until someone decides, in another process, on any later day.

python examples/orders.py ask "Order 50 of DEMO-001."
python examples/orders.py approve RUN CALL    # or deny
"""

import sqlite3
import sys
from contextlib import closing
from typing import Annotated

from pydantic import Field

from toolbound import Agent, Caller, Context, ToolboundError, tool


@tool(effect="idempotent", scopes={"orders"}, approval=lambda ctx, args: args["quantity"] > 10)
def place_order(ctx: Context, sku: str, quantity: Annotated[int, Field(gt=0)]) -> str:
    """Order units of one SKU."""
    with closing(sqlite3.connect("orders.db")) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS orders (key TEXT UNIQUE, customer TEXT, sku TEXT, quantity INTEGER)")
        # The unique key is what makes this safe to repeat after a crash.
        order = (ctx.idempotency_key, ctx.caller.id, sku, quantity)
        db.execute("INSERT OR IGNORE INTO orders VALUES (?, ?, ?, ?)", order)
        (number,) = db.execute("SELECT rowid FROM orders WHERE key = ?", (ctx.idempotency_key,)).fetchone()
    return f"Order {number} is placed."


def main(arguments: list[str]) -> None:
    agent = Agent("claude-opus-5-5", [place_order], journal="runs.db")
    match arguments:
        case ["ask", prompt]:
            run = agent.run(prompt, caller=Caller("u17", scopes={"orders"}))
        case ["approve" | "deny" as decision, run_id, call_id]:
            (agent.approve if decision == "approve" else agent.deny)(run_id, call_id, by="ops")
            run = agent.resume(run_id)
        case _:
            sys.exit("usage: orders.py ask PROMPT | approve RUN CALL | deny RUN CALL")
    for call in run.pending:
        print(f"{call.name} {call.arguments} waits. Approve or deny: {run.id} {call.id}")
    if run.status != "waiting":
        print(run.text)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except ToolboundError as error:
        sys.exit(str(error))
