"""Sends one request to the API, at most once, and to the base URL alone."""

import io
import ssl
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from urllib.parse import unquote

import aiohttp
from yarl import URL

from toolbound._core.errors import DefinitionError
from toolbound._tools.jsonable import MOST_KEPT
from toolbound._version import VERSION
from toolbound.openapi._request import ApiRequest

# After decompression. No more of a result could be kept.
MOST_BYTES = MOST_KEPT
_MOST_ERROR_BYTES = 2**20
_CONNECT_SECONDS, _MOST_REDIRECTS = 10, 5
_DEFAULTS = {"user-agent": f"toolbound/{VERSION}", "accept": "application/json, */*;q=0.8"}
_BROKEN = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


class NoResponse(Exception):
    """The message is our own, because the library's may quote what the server sent."""

    def __init__(self, error: Exception) -> None:
        super().__init__(type(error).__name__)
        self.has_left = not isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)


@dataclass(frozen=True)
class ApiResponse:
    """`body` is None if it broke off, or `is_too_large`. `headers` have names in lower case."""

    status: int
    headers: Mapping[str, str]
    charset: str | None
    body: bytes | None = None
    is_too_large: bool = False


class ApiServer:
    """Each call has a connection of its own.

    So callers share nothing, any event loop or process will do, and no write is left in doubt by a stale connection.
    """

    def __init__(self, base_url: str) -> None:
        self._base = _parsed(base_url)
        self._tls: ssl.SSLContext | bool = True
        if self._base.scheme == "https":
            from httpx2 import create_ssl_context

            try:
                self._tls = create_ssl_context()
            except OSError as error:
                raise DefinitionError(f"The certificates cannot be read, so check SSL_CERT_FILE: {error}") from None

    async def send(
        self, request: ApiRequest, headers: Mapping[str, str], *, seconds: float, is_read: bool
    ) -> ApiResponse:
        """Only a read follows redirects. `seconds` is the tool's timeout, which the caller enforces."""
        url = URL(str(self._base).rstrip("/") + request.target, encoded=True)
        async with aiohttp.ClientSession(
            # If aiodns is installed, aiohttp would use it and bypass the system's name resolution.
            connector=aiohttp.TCPConnector(ssl=self._tls, force_close=True, resolver=aiohttp.ThreadedResolver()),
            # Give up connecting before the tool times out, while it is still known that nothing has left.
            timeout=aiohttp.ClientTimeout(connect=min(_CONNECT_SECONDS, seconds / 2)),
            cookie_jar=aiohttp.DummyCookieJar(),
            middlewares=[_without_resending],
            skip_auto_headers=["Content-Type"],
            max_field_size=2**16,
        ) as session:
            response = await _exchange(session, url, request, headers)
            for _ in range(_MOST_REDIRECTS if is_read else 0):
                if not (target := self._redirect(url, response)):
                    break
                if response.status not in (307, 308) and request.method != "HEAD":
                    request = ApiRequest("GET", "")
                url = target
                response = await _exchange(session, url, request, headers)
            return response

    def _redirect(self, url: URL, response: ApiResponse) -> URL | None:
        """Where the response redirects to, if that is under the base URL."""
        if response.status not in (301, 302, 303, 307, 308) or not (location := response.headers.get("location")):
            return None
        with suppress(ValueError):
            target, base = url.join(URL(location)), self._base
            is_same_server = (target.scheme, target.host, target.port) == (base.scheme, base.host, base.port)
            is_under = f"{target.raw_path}/".startswith(base.raw_path.rstrip("/") + "/")
            if (
                is_same_server
                and is_under
                and "@" not in target.raw_authority
                and ".." not in unquote(target.path).split("/")
            ):
                return target
        return None


def _parsed(base_url: str) -> URL:
    """The messages do not quote it, since it may hold a password."""
    try:
        url = URL(str(base_url).strip())
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise DefinitionError("`base_url` must start with http:// or https:// and name a host.")
    if "@" in url.raw_authority or url.query_string or url.fragment:
        raise DefinitionError("`base_url` cannot have a user, a query or a fragment. Put credentials in `headers`.")
    return url


async def _without_resending(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """aiohttp sends a PUT or a DELETE again if the connection drops. An error that it does not know prevents that."""
    try:
        return await send(request)
    except _BROKEN as error:
        raise NoResponse(error) from None


async def _exchange(
    session: aiohttp.ClientSession, url: URL, request: ApiRequest, given: Mapping[str, str]
) -> ApiResponse:
    headers = _DEFAULTS | {name.lower(): value for name, value in given.items()}
    if request.body is not None:
        headers["content-type"] = request.media_type
    body = None if request.body is None else io.BytesIO(request.body)
    try:
        sent = await session.request(request.method, url, data=body, headers=headers, allow_redirects=False)
    except _BROKEN as error:
        raise NoResponse(error) from None
    async with sent:
        response = ApiResponse(sent.status, {name.lower(): value for name, value in sent.headers.items()}, sent.charset)
        if sent.status // 100 not in (2, 4):
            return response
        content = bytearray()
        try:
            while chunk := await sent.content.read(2**16):
                content += chunk
                if len(content) > (MOST_BYTES if sent.status < 300 else _MOST_ERROR_BYTES):
                    return replace(response, is_too_large=True)
        except _BROKEN:
            return response
        return replace(response, body=bytes(content))
