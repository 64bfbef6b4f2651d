"""Sends a request straight over aiohttp, as the SDK would send it, at a fraction of the CPU."""

import asyncio
import io
import os
import socket
import ssl
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import aiohttp
from yarl import URL

from toolbound._core.errors import DefinitionError
from toolbound._model.client import PATH, USER_AGENT, Endpoint
from toolbound._model.environment import DirectSettings
from toolbound._model.errors import Disconnected
from toolbound._model.reading import Reader
from toolbound._model.request import ModelRequest
from toolbound._threads import Threads

# These are the SDK's values.
_API_VERSION = "2026-10-21"
_CONNECT_SECONDS, _READ_SECONDS, _IDLE_SECONDS = 5.0, 600.0, 5.0
_MOST_REDIRECTS, _LEAST_CONNECTIONS = 20, 1000
_PROBES = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}
# aiohttp wants a larger body as a file, which it sends in pieces.
_LARGEST_AT_ONCE = 2**20


class DirectClient:
    """A client that uses aiohttp. It may be used only on the event loop where it was made."""

    def __init__(self, settings: DirectSettings) -> None:
        base = URL(settings.base_url)
        self._url, self._proxies = URL(settings.base_url.rstrip("/") + PATH), settings.proxies
        self.endpoint = Endpoint(host=base.host or "", port=base.port or 0, base_path=base.path)
        self.secrets = [settings.key]
        self._headers = {
            "Accept": "application/json",
            "Content-Type": "application/json",
            "User-Agent": USER_AGENT,
            "Authorization": f"Bearer {settings.key}",
            "anthropic-version": _API_VERSION,
        }
        if base.scheme == "https":
            try:
                _ = self._tls
            except OSError as error:
                raise DefinitionError(f"The certificates cannot be read, so check SSL_CERT_FILE: {error}") from None
        connector = _Connector(
            limit=_most_connections(),
            keepalive_timeout=_IDLE_SECONDS,
            socket_factory=_socket,
            # If aiodns is installed, aiohttp would use it and bypass the system's name resolution.
            resolver=aiohttp.ThreadedResolver(),
        )
        self._session = _Session(
            connector=connector,
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_READ_SECONDS),
            # A gateway may use a cookie for sticky sessions. `unsafe` accepts cookies from IP addresses too.
            cookie_jar=aiohttp.CookieJar(unsafe=True, quote_cookie=False),
            max_field_size=2**16,
        )
        # The application's own exit handlers may still use the agent.
        weakref.finalize(self, _abandon, connector, asyncio.get_running_loop(), os.getpid()).atexit = False

    async def post(self, request: ModelRequest, headers: Mapping[str, str], reader: Reader, threads: Threads) -> None:
        try:
            async with await self._follow(request.as_bytes(), {**self._headers, **headers}) as response:
                reader.begin(response.status, response.headers)
                while chunk := await response.content.readany():
                    reader.feed(chunk)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise self._disconnected(error) from None

    async def _follow(self, body: bytes | None, headers: dict[str, str]) -> aiohttp.ClientResponse:
        """Post, and follow redirects. aiohttp's own would keep the first host's proxy, and drop the key for HTTPS."""
        url = self._url
        for _ in range(_MOST_REDIRECTS + 1):
            response = await self._session.request(
                "GET" if body is None else "POST",
                url,
                data=io.BytesIO(body) if body and len(body) > _LARGEST_AT_ONCE else body,
                headers=headers,
                allow_redirects=False,
                proxy=self._proxies.for_host(url.scheme, url.host or ""),
                ssl=self._tls if url.scheme == "https" else True,
            )
            if response.status not in (301, 302, 303, 307, 308) or "location" not in response.headers:
                return response
            response.release()
            before, url = url, _target(url, response.headers["location"])
            body = body if response.status in (307, 308) else None
            if not _may_have_key(url, before):
                headers.pop("Authorization", None)
        raise Disconnected(f"Connection to {self._url.authority} failed: it redirects without end.")

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        """The SDK's TLS context, so that both clients trust the same certificates."""
        from httpx2 import create_ssl_context

        return create_ssl_context()

    def _disconnected(self, error: Exception) -> Disconnected:
        if isinstance(error, TimeoutError):
            return Disconnected(f"Request to {self._url.authority} timed out.", timed_out=True)
        # The text of such an error has the whole URL of a proxy, with its password.
        said = f"{error.status} {error.message}" if isinstance(error, aiohttp.ClientResponseError) else str(error)
        return Disconnected(f"Connection to {self._url.authority} failed: {said or type(error).__name__}")

    async def close(self) -> None:
        await self._session.close()


def _target(url: URL, location: str) -> URL:
    with suppress(ValueError):
        target = url.join(URL(location, encoded=location.isascii() and " " not in location))
        if target.scheme in ("http", "https") and target.host:
            return target
    raise Disconnected(f"Connection to {url.authority} failed: it redirects to something that is not a web address.")


def _may_have_key(url: URL, before: URL) -> bool:
    """Whether a redirect may carry the API key: only to the same origin, or from HTTP to HTTPS on the same host."""
    ends = (before.scheme, before.port), (url.scheme, url.port)
    return url.host == before.host and (ends[0] == ends[1] or ends == (("http", 80), ("https", 443)))


def _most_connections() -> int:
    """Half of the files that the process may open. Requests beyond that wait for a free connection."""
    return _LEAST_CONNECTIONS if sys.platform == "win32" else max(_LEAST_CONNECTIONS, os.sysconf("SC_OPEN_MAX") // 2)


def _socket(address: Any) -> socket.socket:
    """A socket with keepalive probes, so that a firewall does not drop the connection while the model thinks."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for name, value in _PROBES.items():
        if hasattr(socket, name):
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made


class _Quiet:
    def __init_subclass__(cls) -> None:
        """aiohttp warns of any subclass of its session. Ours changes nothing that it relies on."""

    def __del__(self, _warnings: Any = None) -> None:
        """Suppress aiohttp's warning about an unclosed connector, because closing an agent is optional."""


class _Connector(_Quiet, aiohttp.TCPConnector):
    pass


class _Session(_Quiet, aiohttp.ClientSession):
    pass


def _abandon(connector: _Connector, loop: asyncio.AbstractEventLoop, pid: int) -> None:
    """Closes the connections of an agent that was dropped. In a forked child they are still the parent's."""
    if not connector.closed and pid == os.getpid() and loop.is_running():
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(lambda: asyncio.ensure_future(connector.close()))
