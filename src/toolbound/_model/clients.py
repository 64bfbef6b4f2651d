"""Which client a run uses: the application's own, or one made from the environment."""

import asyncio
import os
import threading
from typing import Any

from toolbound._core.errors import DefinitionError
from toolbound._model.client import Client
from toolbound._model.environment import DirectSettings, direct_settings, vendor_token


def is_async(client: Any) -> bool:
    return hasattr(client, "__aenter__")


def make_client(*, asynchronous: bool, direct: bool = False, **options: Any) -> Any:
    """Make an SDK client. `direct` ignores the environment's proxies, which a client for loopback needs."""
    import anthropic
    import httpx2

    if "api_key" not in options:
        options["auth_token"] = vendor_token(options.get("base_url"))
    try:
        http = anthropic.DefaultAsyncHttpxClient if asynchronous else anthropic.DefaultHttpxClient
        options.setdefault("http_client", http(trust_env=not direct))
        client = (anthropic.AsyncAnthropic if asynchronous else anthropic.Anthropic)(**options)
    except (anthropic.AnthropicError, httpx2.InvalidURL, ImportError, ValueError) as error:
        raise DefinitionError(f"The client cannot be made, so check the base URL and any proxy: {error}") from None
    if not (client.api_key or client.auth_token or client.credentials):
        raise DefinitionError("There is no API key. Set ANTHROPIC_API_KEY or ANTHROPIC_AUTH_TOKEN.")
    return client


def from_environment(base_url: str | None = None) -> Any:
    """The settings for a direct client if it supports everything in the environment, or else an SDK client."""
    return direct_settings(base_url) or make_client(asynchronous=True, base_url=base_url)


def redirected(client: Any, base_url: str) -> Any:
    """A copy of the application's client for another base URL, with the token that the environment has for it."""
    kind = next(kind for kind in type(client).__mro__ if kind.__module__.startswith("anthropic"))
    # A cloud's client has credentials of its own kind.
    token = vendor_token(base_url) if kind.__name__ in ("Anthropic", "AsyncAnthropic") else None
    return client.with_options(base_url=base_url, **({"auth_token": token} if token else {}))


def as_client(given: Any, kept: dict[str, Any] | None = None) -> Client:
    """Wrap an SDK client or a direct client's settings. Both modules are slow to import, so we import one here.

    `kept` is where the wrappers of one SDK client leave what the next can reuse.
    """
    if isinstance(given, DirectSettings):
        from toolbound._model.direct import DirectClient

        return DirectClient(given)
    from toolbound._model.sdk import SdkClient

    return SdkClient(given, {} if kept is None else kept)


class Clients:
    """The clients of one agent. `given` is as for `as_client`, or None. Each is made on first use."""

    def __init__(self, given: Any) -> None:
        self._given = given
        self._is_theirs = given is not None and not isinstance(given, DirectSettings)
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._kept: dict[str, Any] = {}
        # Connections belong to the event loop that opened them.
        self._made: dict[asyncio.AbstractEventLoop, Client] = {}

    def get(self) -> Client:
        if self._pid != os.getpid():
            self._after_fork()
        # The application may change its client's settings between runs.
        if self._is_theirs:
            return as_client(self._given, self._kept)
        loop = asyncio.get_running_loop()
        with self._lock:
            if loop not in self._made:
                self._made = {other: client for other, client in self._made.items() if not other.is_closed()}
                self._made[loop] = as_client(self._given or from_environment())
            return self._made[loop]

    def _after_fork(self) -> None:
        """Stop using the parent's connections. On a shared connection, one process could read the other's reply."""
        self._pid, self._lock = os.getpid(), threading.Lock()
        # Keep the old clients. Garbage collection would remove the parent's sockets from the poller that we share.
        self._inherited, self._made = self._made, {}
        if self._is_theirs and not is_async(self._given):
            # Closing a transport closes this process's copies of its sockets, and leaves it usable. The SDK has no
            # public way to do so, and a new client would lack the application's settings.
            http = self._given._client  # noqa: SLF001 (the SDK does not expose it)
            transports = (http._transport, *http._mounts.values())  # noqa: SLF001 (nor httpx these)
            for transport in filter(None, transports):
                transport.close()

    async def close(self) -> None:
        """Close the client that we made for this event loop. The application closes a client that it gave us."""
        if client := self._made.pop(asyncio.get_running_loop(), None):
            await client.close()
