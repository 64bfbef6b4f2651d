"""Holds the responses of an SDK client to the limit on bytes.

The SDK, its middleware and httpx2 each read some bodies whole before we are given them: errors, redirects and replies
that are not streamed. Only a hook of the HTTP client comes ahead of them all. It leaves alone the requests that the
application makes through the same client.
"""

from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import httpx2

from toolbound._model.errors import MOST_REPLY_BYTES, ReplyTooLarge

OnHeaders = Callable[[Mapping[str, str]], None]
# It is set only while one of our requests is made.
_on_headers: ContextVar[OnHeaders | None] = ContextVar("on_headers", default=None)


@contextmanager
def limited(sdk: Any, on_headers: OnHeaders = lambda _: None) -> Iterator[None]:
    """Limits the responses to the requests that are made inside it, and passes on a reply's headers early."""
    http = sdk._client  # noqa: SLF001 (the SDK does not expose it)
    hook = _limit_async if isinstance(http, httpx2.AsyncClient) else _limit
    if hook not in http.event_hooks["response"]:
        # It goes first, because the application's hooks may read the body. Another thread may be using the old list.
        http.event_hooks["response"] = [hook, *http.event_hooks["response"]]
    token = _on_headers.set(on_headers)
    try:
        yield
    finally:
        _on_headers.reset(token)


def _limit(response: httpx2.Response) -> None:
    on_headers = _on_headers.get()
    if on_headers is None:
        return
    # If the body breaks off while the SDK reads it, the SDK's error has none of these.
    if 200 <= response.status_code < 300:
        on_headers(response.headers)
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
