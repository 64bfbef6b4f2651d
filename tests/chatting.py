"""A service for tests of the AI SDK's endpoint."""

import asyncio
import threading
from contextlib import ExitStack

from serving import Api, in_thread
from support import MODEL

from toolbound import AsyncAgent, Caller, Context, TextDelta, tool
from toolbound._model.transport import HttpTransport
from toolbound.service import create_app
from toolbound.testing import FakeClaude

CARD = "6222020200112233"
CALLERS = {
    "ann": Caller("ann", tenant="a"),
    "bob": Caller("bob", ["runs:confirm"], tenant="a"),
    "namesake": Caller("bob", ["runs:confirm"], tenant="b"),
    "ops": Caller("ops", ["runs:approve"], tenant="a"),
}


class Shop(ExitStack):
    """Its `wait` tool stays at work until `go` is set. `writes` has the amounts that were paid or refunded."""

    def __init__(self, journal, **options):
        super().__init__()
        self.fake, self.go, self.writes = self.enter_context(FakeClaude(then="Fine.")), threading.Event(), []
        tools = self._tools()
        clerk = AsyncAgent(MODEL, tools, client=self.fake.async_client(), journal=journal)
        tools = [*tools, clerk.as_tool("clerk", "Ask the clerk.")]
        self.agent = AsyncAgent(MODEL, tools, client=self.fake.async_client(max_retries=1), journal=journal)
        self.url = self.enter_context(in_thread(create_app(self.agent, authenticate=CALLERS.get, **options)))
        self.callback(self.go.set)
        for name in CALLERS:
            setattr(self, name, self.enter_context(Api(self.url, name)))

    def _tools(self):
        @tool(effect="read")
        def wait(ctx: Context) -> str:
            """Wait."""
            ctx.progress("half way")
            return self.go.wait() and "waited"

        def write(amount: int, card: str = "") -> dict:
            self.writes.append(amount)
            return {"amount": amount}

        return [
            wait,
            tool(lambda value: value, name="echo", description="Echo.", effect="read"),
            tool(lambda: 1 / 0, name="crash", description="Crash.", effect="read"),
            tool(write, name="pay", description="Pay.", sensitive=["card"]),
            tool(write, name="refund", description="Refund.", sensitive=["card"], approval=True),
            tool(lambda: None, name="locate", description="Locate.", effect="read", external="caller"),
            tool(lambda: None, name="print", description="Print.", external="caller"),
            tool(lambda: None, name="sign", description="Sign.", external="caller", approval=True),
        ]

    def drafts(self, monkeypatch, text):
        """The model's next attempt sends this text and then waits for `go`, before it does what its script says."""

        async def send(transport, request, emit, real=HttpTransport.send):
            if not self.go.is_set():
                emit(TextDelta(text))
                await asyncio.to_thread(self.go.wait)
            return await real(transport, request, emit)

        monkeypatch.setattr(HttpTransport, "send", send)

    def runs(self):
        """Oldest first."""
        return self.ops.get("/v1/runs").json()["runs"][::-1]


def outline(message):
    """Each text, and each call's name and state."""
    parts = (part for part in message["parts"] if "state" in part or "text" in part)
    return [part["text"] if part["type"] == "text" else f"{part['type'][5:]} {part['state']}" for part in parts]


def part_for(message, call_id):
    (part,) = (part for part in message["parts"] if part.get("toolCallId") == call_id)
    return part
