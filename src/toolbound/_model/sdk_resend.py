"""Lets an agent's later requests reuse the URL and the headers that the SDK built for an earlier one.

Building them is a sixth of a round's CPU. Every request still goes through the application's HTTP client, with its
hooks, proxy and transport.
"""

import logging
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
_sdk_log = logging.getLogger("anthropic._base_client")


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
        self._is_on = is_plain and not (sdk.custom_auth or http.auth or _is_patched(sdk, http) or is_logged())

    def _basis(self, headers: Mapping[str, str]) -> object:
        """All that a head is built from. What may change during a run, as a key that is rotated does, is read anew."""
        sdk, http = self._sdk, self._http
        cookies = [(cookie.name, cookie.value, cookie.is_expired()) for cookie in http.cookies.jar]
        of_http = http.headers.raw, http.params, http.auth, cookies
        return headers, of_http, sdk.default_headers, repr(sdk.default_query), sdk.base_url, sdk.timeout

    @contextmanager
    def learning(self, headers: Mapping[str, str]) -> Iterator[None]:
        """Keep the head of the request that the SDK sends inside this, if that succeeds."""
        if not self._is_on:
            yield
            return
        hooks = self._http.event_hooks
        hook = _note_async if isinstance(self._http, httpx2.AsyncClient) else _note
        if hooks["request"][:1] != [hook]:
            # It goes first, because the application's hooks may change the request, and will again.
            hooks["request"] = [hook, *(other for other in hooks["request"] if other is not hook)]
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
        # A hook may change this request's timeouts in place.
        made.extensions["timeout"] = dict(head.extensions["timeout"])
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


def _is_patched(sdk: Any, http: Any) -> bool:
    """Whether a mock, a tracer or a subclass has replaced a method that comes before `_note`.

    It must see every request, and what it adds for one caller must not be kept for the next.
    """
    methods = sdk.post, sdk.request, sdk._prepare_request, http.build_request, http.send  # noqa: SLF001 (its own hook)
    return any(
        hasattr(method, "__wrapped__") or not getattr(method, "__module__", "").startswith(("anthropic.", "httpx2."))
        for method in methods
    )


def is_logged() -> bool:
    """Whether the SDK logs each request that it sends."""
    return _sdk_log.isEnabledFor(logging.DEBUG)


def _note(request: httpx2.Request) -> None:
    if (heads := _heads.get()) is not None:
        heads.append(_Head(request.url, request.headers.copy(), deepcopy(request.extensions)))


async def _note_async(request: httpx2.Request) -> None:
    _note(request)


def is_broken_off(error: Exception, request: ModelRequest) -> bool:
    """Whether the SDK would blame the connection for a body that cannot be read. Unless it streams, it always does."""
    if not request.stream:
        return not isinstance(error, anthropic.AnthropicError)
    library = type(error).__module__.partition(".")[0]
    return isinstance(error, httpx2.TransportError | ConnectionError) or library in _UNDER_HTTPX


def lost(request: httpx2.Request, error: Exception) -> anthropic.APIConnectionError:
    """What the SDK raises in place of its HTTP client's error."""
    host = request.url.netloc.decode()
    if isinstance(error, httpx2.TimeoutException):
        return anthropic.APITimeoutError(request, message=f"Request to {host} timed out.")
    return anthropic.APIConnectionError(message=f"Connection to {host} failed.", request=request)
