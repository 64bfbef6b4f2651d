"""The least that a loop can do: no SDK, no checks, and each message encoded once."""

import asyncio
import io
import json
from collections.abc import Callable
from typing import Any

from benchmarks.contenders import MAX_TOKENS, MODEL

SCHEMA = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}
FIXED = {"model": MODEL, "max_tokens": MAX_TOKENS, "tools": [{"name": "read_record", "input_schema": SCHEMA}]}
HEAD = json.dumps(FIXED)[:-1].encode()
HEADERS = {"x-api-key": "dummy", "content-type": "application/json"}


def _encoded(role: str, content: object) -> bytes:
    return json.dumps({"role": role, "content": content}).encode()


class Floor:
    def __init__(self, session: Any, read: Callable[..., Any]) -> None:
        self._session, self._read = session, read

    def _post(self, messages: list[bytes], extra: bytes = b"") -> Any:
        body = b'%s%s,"messages":[%s]}' % (HEAD, extra, b",".join(messages))
        # aiohttp warns of a body over 1 MB unless it is wrapped.
        return self._session.post("/v1/messages", data=io.BytesIO(body) if len(body) > 2**20 else body, headers=HEADERS)

    async def _result(self, call: dict[str, Any]) -> dict[str, Any]:
        return {"type": "tool_result", "tool_use_id": call["id"], "content": await self._read(**call["input"])}

    async def run(self, prompt: str) -> str:
        messages = [_encoded("user", prompt)]
        while True:
            async with self._post(messages) as response:
                reply = json.loads(await response.read())
            if reply["stop_reason"] != "tool_use":
                return reply["content"][0]["text"]
            results = await asyncio.gather(*map(self._result, reply["content"]))
            messages += [_encoded("assistant", reply["content"]), _encoded("user", results)]

    async def stream(self, prompt: str) -> list[str]:
        async with self._post([_encoded("user", prompt)], b',"stream":true') as response:
            texts, rest = [], b""
            async for data in response.content.iter_any():
                whole, _, rest = (rest + data).rpartition(b"\n")
                events = (json.loads(line[6:]) for line in whole.decode().split("\n") if line.startswith("data: "))
                texts += [event["delta"]["text"] for event in events if event["type"] == "content_block_delta"]
            return texts
