"""Stream a run as server-sent events. Needs fastapi and uvicorn.

python examples/fastapi_stream.py [PORT]
curl -N 127.0.0.1:8000/chat --json '{"prompt": "How many DEMO-001 are left?"}'

A client appends each `text` to a draft, keeps the draft at `round`, and throws it away at `retry`.
"""

import json
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import uvicorn
from fastapi import Body, FastAPI
from fastapi.responses import StreamingResponse

from toolbound import AsyncAgent, Finished, Retrying, RoundFinished, TextDelta, ToolFinished, tool


@tool(effect="read")
async def lookup_stock(sku: str) -> int:
    """Read the stock level of one SKU, such as DEMO-001."""
    return {"DEMO-001": 7}.get(sku, 0)


agent = AsyncAgent("claude-opus-5-5", [lookup_stock])


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with agent:
        yield


app = FastAPI(lifespan=lifespan)


def sse(event: str, **data: object) -> str:
    return f"event: {event}\ndata: {json.dumps(data)}\n\n"


async def events(prompt: str) -> AsyncIterator[str]:
    # When the client hangs up, this block is left, and that cancels the run.
    async with agent.stream(prompt) as stream:
        async for event in stream:
            match event:
                case TextDelta(text):
                    yield sse("text", text=text)
                case Retrying():
                    yield sse("retry")
                case RoundFinished():
                    yield sse("round")
                case ToolFinished(call):
                    yield sse("tool", name=call.name, outcome=call.outcome)
                case Finished(run):
                    yield sse("done", status=run.status, reason=run.reason)


@app.post("/chat")
async def chat(prompt: Annotated[str, Body(embed=True, pattern=r"\S")]) -> StreamingResponse:
    return StreamingResponse(events(prompt), media_type="text/event-stream", headers={"cache-control": "no-cache"})


if __name__ == "__main__":
    uvicorn.run(app, port=int(sys.argv[1]) if sys.argv[1:] else 8000)
