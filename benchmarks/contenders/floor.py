"""The least that a loop can do: no SDK, no checks, and each message encoded once."""

import asyncio
import io
import json
import sqlite3
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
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

    async def _ask(self, messages: list[bytes]) -> bytes:
        async with self._post(messages) as response:
            return await response.read()

    async def _result(self, call: dict[str, Any]) -> dict[str, Any]:
        return {"type": "tool_result", "tool_use_id": call["id"], "content": await self._read(**call["input"])}

    async def _record(self, entry: bytes, *, flush: bool = False) -> None:
        """Without a journal, nothing is recorded."""

    async def run(self, prompt: str) -> str:
        messages = [_encoded("user", prompt)]
        await self._record(messages[0], flush=True)
        while True:
            reply = json.loads(body := await self._ask(messages))
            await self._record(body, flush=reply["stop_reason"] != "tool_use")
            if reply["stop_reason"] != "tool_use":
                return reply["content"][0]["text"]
            results = await asyncio.gather(*map(self._result, reply["content"]))
            messages += [_encoded("assistant", reply["content"]), _encoded("user", results)]
            await self._record(messages[-1])

    async def stream(self, prompt: str) -> list[str]:
        async with self._post([_encoded("user", prompt)], b',"stream":true') as response:
            texts, rest = [], b""
            async for data in response.content.iter_any():
                whole, _, rest = (rest + data).rpartition(b"\n")
                events = (json.loads(line[6:]) for line in whole.decode().split("\n") if line.startswith("data: "))
                texts += [event["delta"]["text"] for event in events if event["type"] == "content_block_delta"]
            return texts


class ThroughSdk(Floor):
    """The same loop on the `post` of an SDK client, which is the least that `client=` can cost."""

    async def _ask(self, messages: list[bytes]) -> bytes:
        import httpx2

        body = b'%s,"messages":[%s]}' % (HEAD, b",".join(messages))
        return (await self._session.post("/v1/messages", content=body, cast_to=httpx2.Response)).content


class Journalled(Floor):
    """Commits and flushes at the same steps as toolbound, off the event loop. A commit is one bare row."""

    def __init__(self, session: Any, read: Callable[..., Any]) -> None:
        super().__init__(session, read)
        self._folder, self._thread, self._flushing = tempfile.TemporaryDirectory(), ThreadPoolExecutor(1), True
        self._file = sqlite3.connect(f"{self._folder.name}/runs.db", isolation_level=None, check_same_thread=False)
        self._file.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE entries (body)")

    async def _record(self, entry: bytes, *, flush: bool = False) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._commit, entry, flush)

    def _commit(self, entry: bytes, flush: bool) -> None:
        if flush != self._flushing:
            self._file.execute(f"PRAGMA synchronous = {'FULL' if flush else 'NORMAL'}")
            self._flushing = flush
        self._file.execute("INSERT INTO entries VALUES (?)", [entry])
