"""Holds the responses of an SDK client to the limit on bytes.

The SDK, its middleware and httpx2 each read some bodies whole before we are given them: errors, redirects and replies
that are not streamed. Only a hook of the HTTP client comes ahead of them all. It leaves alone the requests that the
application makes through the same client.
"""

from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import httpx2

from toolbound._model.errors import MOST_REPLY_BYTES, ReplyTooLarge
from toolbound._model.reading import Reader

_reader: ContextVar[Reader | None] = ContextVar("reader", default=None)


@contextmanager
def limited(sdk: Any, reader: Reader) -> Iterator[None]:
    """Limits the responses to the requests that are made inside it, and gives the reader their headers early."""
    http = sdk._client  # noqa: SLF001 (the SDK does not expose it)
    hook = _limit_async if isinstance(http, httpx2.AsyncClient) else _limit
    if hook not in http.event_hooks["response"]:
        # It goes first, because the application's hooks may read the body. Another thread may be using the old list.
        http.event_hooks["response"] = [hook, *http.event_hooks["response"]]
    token = _reader.set(reader)
    try:
        yield
    finally:
        _reader.reset(token)


def _limit(response: httpx2.Response) -> None:
    reader = _reader.get()
    if reader is None:
        return
    # If the body breaks off while the SDK reads it, the SDK's error has none of these.
    if response.is_success:
        reader.headers = response.headers
    # A wrapper of its `stream` would see the bytes before they are decompressed.
    if type(response) is httpx2.Response:
        response.__class__ = _LimitedResponse


async def _limit_async(response: httpx2.Response) -> None:
    _limit(response)


class _LimitedResponse(httpx2.Response):
    def iter_bytes(self, chunk_size: int | None = None) -> Iterator[bytes]:
        size = 0
        for chunk in super().iter_bytes(chunk_size):
            size += len(chunk)
            if size > MOST_REPLY_BYTES:
                self.close()
                raise ReplyTooLarge(self.status_code)
            yield chunk

    async def aiter_bytes(self, chunk_size: int | None = None) -> AsyncGenerator[bytes, None]:
        size = 0
        async for chunk in super().aiter_bytes(chunk_size):
            size += len(chunk)
            if size > MOST_REPLY_BYTES:
                await self.aclose()
                raise ReplyTooLarge(self.status_code)
            yield chunk
