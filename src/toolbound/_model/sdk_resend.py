"""Lets an agent's later requests reuse the URL and the headers that the SDK built for an earlier one.

Building them is a sixth of a round's CPU. Every request still goes through the application's HTTP client, with its
hooks, proxy and transport.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from typing import Any, NamedTuple

import anthropic
import httpx2

from toolbound._model.request import ModelRequest

# httpx2 lets some errors of these libraries through as they are.
_UNDER_HTTPX = ("httpcore2", "h2", "aiohttp", "ssl")


class _Head(NamedTuple):
    url: httpx2.URL
    headers: httpx2.Headers
    extensions: dict[str, Any]


# It is set only while the SDK sends one of our requests.
_heads: ContextVar[list[_Head] | None] = ContextVar("heads", default=None)


class Resender:
    """Makes requests like the last one that the SDK sent. It serves one run.

    `kept` holds the last head for all of an agent's runs. A client that `is_plain` has no subclass or middleware.
    """

    def __init__(self, sdk: Any, kept: dict[str, Any], *, is_plain: bool) -> None:
        self._sdk, self._kept = sdk, kept
        http = self._http = sdk._client  # noqa: SLF001 (the SDK does not expose it)
        # An `auth` may sign each request, or renew a token.
        self._is_on = is_plain and not (sdk.custom_auth or http.auth or any(map(_is_patched, (sdk.post, sdk.request))))
        self._settings = sdk.default_headers, deepcopy(sdk.default_query), http.headers.raw, http.params

    def _basis(self, headers: Mapping[str, str]) -> object:
        """All that a head is built from. What may change during a run, as a key that is rotated does, is read anew."""
        sdk, cookies = self._sdk, [(cookie.name, cookie.value) for cookie in self._http.cookies.jar]
        return self._settings, headers, cookies, sdk.api_key, sdk.auth_token, sdk.base_url, sdk.timeout

    @contextmanager
    def learning(self, headers: Mapping[str, str]) -> Iterator[None]:
        """Keep the head of the request that the SDK sends inside this, if that succeeds."""
        if not self._is_on:
            yield
            return
        hooks = self._http.event_hooks
        hook = _note_async if isinstance(self._http, httpx2.AsyncClient) else _note
        if hook not in hooks["request"]:
            # It goes first, because the application's hooks may change the request, and will again.
            hooks["request"] = [hook, *hooks["request"]]
        basis, heads = self._basis(headers), list[_Head]()
        token = _heads.set(heads)
        try:
            yield
        finally:
            _heads.reset(token)
        if heads:
            self._kept["head"] = basis, heads[0]

    def again(self, request: ModelRequest, headers: Mapping[str, str]) -> httpx2.Request | None:
        """The request to `send`, or None if the SDK must build it."""
        basis, head = self._kept.get("head", (None, None))
        if not (self._is_on and head and basis == self._basis(headers)):
            return None
        body = request.as_bytes()
        # Given a stream, httpx2 adds no headers of its own.
        stream = httpx2.ByteStream(body)
        made = httpx2.Request("POST", head.url, headers=head.headers, stream=stream, extensions=head.extensions)
        made.headers["Content-Length"] = str(len(body))
        made.read()
        return made

    def send(self, request: httpx2.Request) -> Any:
        try:
            return self._http.send(request, stream=True)
        except anthropic.AnthropicError:
            raise
        except Exception as error:
            raise lost(request, error) from error

    async def send_async(self, request: httpx2.Request) -> Any:
        try:
            return await self._http.send(request, stream=True)
        except anthropic.AnthropicError:
            raise
        except Exception as error:
            raise lost(request, error) from error


def _is_patched(method: object) -> bool:
    """A mock or a tracer that has taken the method's place must see every request."""
    return hasattr(method, "__wrapped__") or not getattr(method, "__module__", "").startswith("anthropic.")


def _note(request: httpx2.Request) -> None:
    if (heads := _heads.get()) is not None:
        heads.append(_Head(request.url, request.headers.copy(), deepcopy(request.extensions)))


async def _note_async(request: httpx2.Request) -> None:
    _note(request)


def is_broken_off(error: Exception) -> bool:
    """Whether the connection is why a body could not be read."""
    library = type(error).__module__.partition(".")[0]
    return isinstance(error, httpx2.TransportError | ConnectionError) or library in _UNDER_HTTPX


def lost(request: httpx2.Request, error: Exception) -> anthropic.APIConnectionError:
    """What the SDK raises in place of its HTTP client's error."""
    host = request.url.netloc.decode()
    if isinstance(error, httpx2.TimeoutException):
        return anthropic.APITimeoutError(request, message=f"Request to {host} timed out.")
    return anthropic.APIConnectionError(message=f"Connection to {host} failed.", request=request)
