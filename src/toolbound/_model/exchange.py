"""One request and its reply, through the SDK but without its retries, types or accumulator."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import anthropic
import httpx2

from toolbound._core.events import TextDelta
from toolbound._core.text import text_of, whole_characters
from toolbound._core.values import Json
from toolbound._model.assembly import Assembly, BrokenReply, Emit
from toolbound._model.clients import is_async
from toolbound._model.request import Request
from toolbound._threads import Threads

# Bedrock and Vertex build the URL from the body, so they need it as a dict.
_TAKE_BYTES = (anthropic.Anthropic, anthropic.AsyncAnthropic)


class Exchange:
    def __init__(self, client: Any, request: Request, betas: Sequence[str], emit: Emit | None) -> None:
        self._client = client
        self._emit = emit
        self._abandoned = False
        self.request_id: str | None = None
        self._options: Json = {"max_retries": 0}
        if betas:
            self._options |= {"headers": {"anthropic-beta": ",".join(betas)}, "qualifiers": {"beta": "true"}}
        self._arguments: Json = {"options": self._options, "cast_to": httpx2.Response}
        if type(client) in _TAKE_BYTES and not client.middleware:
            self._arguments["content"] = request.as_bytes()
        else:
            self._arguments["body"] = request.as_dict()
        if request.stream:
            stream = anthropic.AsyncStream[object] if is_async(client) else anthropic.Stream[object]
            self._arguments |= {"cast_to": object, "stream": True, "stream_cls": stream}

    async def run(self, threads: Threads) -> Json:
        try:
            if is_async(self._client):
                return await self._run_async()
            return await threads.run(self._run_sync)
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BrokenReply(f"The response is not JSON ({error}). Is the base URL right?") from None
        finally:
            self._abandoned = True

    async def _run_async(self) -> Json:
        response = await self._client.post("/v1/messages", **self._arguments)
        if "stream" not in self._arguments:
            return self._parse(response)
        async with response:
            if self._is_mislabelled(response) and not _is_sse(await response.response.aread()):
                return self._parse(response.response)
            with self._assembling() as assembly:
                async for event in response:
                    assembly.add(event)
        return assembly.message()

    def _run_sync(self) -> Json:
        response = self._client.post("/v1/messages", **self._arguments)
        if "stream" not in self._arguments:
            return self._parse(response)
        with response:
            if self._is_mislabelled(response) and not _is_sse(response.response.read()):
                return self._parse(response.response)
            with self._assembling() as assembly:
                # A thread cannot be cancelled, so it has to notice for itself.
                for event in takewhile(lambda _: not self._abandoned, response):
                    assembly.add(event)
        return assembly.message()

    def _is_mislabelled(self, stream: Any) -> bool:
        """Some gateways answer a request for a stream with a whole message, or with their own error."""
        headers = stream.response.headers
        self.request_id = headers.get("request-id")
        return bool(headers.get("content-type", "").startswith(("application/json", "text/html")))

    @contextmanager
    def _assembling(self) -> Iterator[Assembly]:
        assembly = Assembly(self._emit)
        try:
            yield assembly
        except anthropic.APIConnectionError:
            if not assembly.finished:
                raise

    def _parse(self, response: httpx2.Response) -> Json:
        self.request_id = response.headers.get("request-id")
        message = json.loads(response.content)
        if not isinstance(message, dict) or not isinstance(message.get("content"), list):
            raise BrokenReply(f"The response is not a message: {response.text[:200]}")
        if self._emit and (text := text_of(message["content"])):
            self._emit(TextDelta(whole_characters(text)))
        return message


def _is_sse(body: bytes) -> bool:
    return body.lstrip().startswith((b"event:", b"data:", b":"))
