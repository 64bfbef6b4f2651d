"""Sends a request through a client of the SDK, without its retries, types or accumulator."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import takewhile
from typing import Any

import anthropic
import httpx2

from toolbound._core.values import Json
from toolbound._model.assembly import BrokenReply
from toolbound._model.client import PATH, STALL_SECONDS, USER_AGENT, Endpoint, Telemetry
from toolbound._model.errors import ClientFailed, Disconnected, ErrorReply, ReplyTooLarge
from toolbound._model.reading import Reader
from toolbound._model.request import ModelRequest
from toolbound._model.sdk_limit import limited
from toolbound._model.sdk_resend import Resender, is_broken_off, is_logged, lost
from toolbound._threads import Threads

# Bedrock and Vertex build the URL from the body, so they need it as a dict.
_TAKE_BYTES = (anthropic.Anthropic, anthropic.AsyncAnthropic)
# The last two are the SDK's defaults, of which it would otherwise make deep copies for every request.
_OPTIONS: Json = {"max_retries": 0, "timeout": anthropic.not_given, "post_parser": anthropic.not_given}


class SdkClient:
    def __init__(self, sdk: Any, kept: dict[str, Any]) -> None:
        self._sdk, self._is_async = sdk, hasattr(sdk, "__aenter__")
        self.endpoint = _endpoint(sdk)
        # Keep a User-Agent that the application has set, because a relay may accept only that one.
        defaults = sdk.default_headers
        is_default = defaults.get("User-Agent") == sdk.user_agent
        is_set = any(name.lower() == "user-agent" and name != "User-Agent" for name in defaults)
        self._headers = {"User-Agent": f"{sdk.user_agent} {USER_AGENT}"} if is_default and not is_set else {}
        # Given middleware, the SDK turns Bedrock's frames into server-sent events.
        self._has_frames = _is_a(sdk, "AnthropicBedrock") and not sdk.middleware
        self._is_plain = type(sdk) in _TAKE_BYTES and not sdk.middleware
        self._resender = Resender(sdk, kept, is_plain=self._is_plain)

    @property
    def secrets(self) -> list[str]:
        return [getattr(self._sdk, name, None) or "" for name in ("api_key", "auth_token")]

    async def post(self, request: ModelRequest, headers: Mapping[str, str], reader: Reader, threads: Threads) -> None:
        sent = request, {**self._headers, **headers}, reader
        with translating(), limited(self._sdk, reader.note_headers):
            await (self._post_async(*sent) if self._is_async else threads.run(self._post, *sent))

    def _arguments(self, request: ModelRequest, headers: dict[str, str]) -> Json:
        sdk, options = self._sdk, _OPTIONS | {"headers": headers}
        arguments: Json = {"path": PATH, "options": options, "cast_to": httpx2.Response, "stream": request.stream}
        if self._is_plain:
            # In logging a request, the SDK warns of a path that is not text.
            path = PATH if is_logged() else _whole_url(sdk.base_url)
            return arguments | {"path": path, "content": request.as_bytes()}
        if sdk.middleware:
            # Middleware expects what `beta.messages.with_raw_response.create` would give it.
            from anthropic.types.beta import BetaMessage, BetaRawMessageStreamEvent

            stream: Any = anthropic.AsyncStream if self._is_async else anthropic.Stream
            headers["X-Stainless-Raw-Response"] = "raw"
            options["qualifiers"] = {"beta": "true"}
            arguments |= {"cast_to": BetaMessage, "stream_cls": stream[BetaRawMessageStreamEvent]}
        return arguments | {"body": request.as_dict()}

    async def _post_async(self, request: ModelRequest, headers: dict[str, str], reader: Reader) -> None:
        if again := self._resender.again(request, headers):
            response = _begun(await self._resender.send_async(again), reader)
        else:
            with self._resender.learning(headers):
                response = _begun(await self._sdk.post(**self._arguments(request, headers)), reader)
        if _is_read(response) and not reader.is_streaming:
            reader.feed(response.content)
            return
        try:
            if self._has_frames and reader.is_streaming:
                async for event in anthropic.AsyncStream[Any](cast_to=object, response=response, client=self._sdk):
                    reader.add(event)
            else:
                async for chunk in response.aiter_bytes():
                    reader.feed(chunk)
        except Exception as error:
            if again and is_broken_off(error, request):
                raise lost(again, error) from error
            raise
        finally:
            await response.aclose()

    def _post(self, request: ModelRequest, headers: dict[str, str], reader: Reader) -> None:
        if again := self._resender.again(request, headers):
            response = _begun(self._resender.send(again), reader)
        else:
            with self._resender.learning(headers):
                response = _begun(self._sdk.post(**self._arguments(request, headers)), reader)
        try:
            if self._has_frames and reader.is_streaming:
                events = anthropic.Stream[Any](cast_to=object, response=response, client=self._sdk)
                for event in takewhile(lambda _: not reader.is_abandoned, events):
                    reader.add(event)
            else:
                for chunk in takewhile(lambda _: not reader.is_abandoned, response.iter_bytes()):
                    reader.feed(chunk)
        except Exception as error:
            if again and is_broken_off(error, request):
                raise lost(again, error) from error
            raise
        finally:
            response.close()

    async def close(self) -> None:
        await self._sdk.close()


def _begun(result: Any, reader: Reader) -> httpx2.Response:
    response: httpx2.Response = getattr(result, "http_response", result)
    reader.begin(response.status_code, response.headers)
    return response


def _is_read(response: httpx2.Response) -> bool:
    """The SDK reads a reply that is not streamed, unless middleware has put another in its place."""
    with suppress(httpx2.ResponseNotRead):
        return response.is_closed and bool(response.content)
    return False


@lru_cache(maxsize=64)
def _whole_url(base: httpx2.URL) -> httpx2.URL | str:
    """The full URL, cached. Given only a path, the SDK would parse and merge URLs for every request."""
    return PATH if base.query else httpx2.URL(str(base).rstrip("/") + PATH)


def _is_a(sdk: Any, *names: str) -> bool:
    """Like `isinstance`, but by class name, to avoid importing each platform's client."""
    return any(kind.__name__.removeprefix("Async") in names for kind in type(sdk).__mro__)


def _endpoint(sdk: Any) -> Endpoint:
    url, options = sdk.base_url, sdk.open_telemetry
    is_bedrock = _is_a(sdk, "AnthropicBedrock", "AnthropicBedrockMantle")
    # AWS signs our headers. If a tracer of HTTP requests then replaced `traceparent`, the signature would not match.
    is_signed = is_bedrock or _is_a(sdk, "AnthropicAWS")
    return Endpoint(
        host=url.host,
        port=url.port or (443 if url.scheme == "https" else 80),
        base_path=url.path if isinstance(sdk, _TAKE_BYTES) else None,
        platform="aws.bedrock" if is_bedrock else "gcp.vertex_ai" if _is_a(sdk, "AnthropicVertex") else "anthropic",
        is_regional=getattr(sdk, "region", "global") != "global",
        renews_token=bool(getattr(sdk, "credentials", None)),
        max_retries=sdk.max_retries,
        stall_seconds=STALL_SECONDS if sdk.timeout == anthropic.DEFAULT_TIMEOUT else httpx2.Timeout(sdk.timeout).read,
        telemetry=Telemetry(
            traces=options["traces"]["enabled"],
            records_content=options["traces"]["content_mode"] == "content",
            propagates=options["propagation"] and not is_signed,
            provider=options.get("tracer_provider"),
            conversation_id=options.get("conversation_id"),
        ),
    )


@contextmanager
def translating() -> Iterator[None]:
    """Raises our exceptions in place of the SDK's."""
    try:
        yield
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        # The SDK parses Bedrock's frames itself, and so may middleware a reply.
        raise BrokenReply(f"The response is not JSON ({error}). Is the base URL right?") from None
    except Exception as error:
        cause: BaseException | None = error
        # Middleware may have wrapped the SDK's own error.
        while cause and not isinstance(cause, anthropic.APIError | anthropic.RetryableError):
            cause = cause.__cause__
        if isinstance(cause, anthropic.APIStatusError):
            raise ErrorReply(cause.status_code, cause.response.headers, cause.body) from None
        if cause and isinstance(cause.__cause__, ReplyTooLarge):
            raise cause.__cause__ from None
        if isinstance(cause, anthropic.APIConnectionError):
            detail = f" {cause.__cause__!r}" if cause.__cause__ else ""
            raise Disconnected(f"{cause}{detail}", timed_out=isinstance(cause, anthropic.APITimeoutError)) from None
        if isinstance(error, httpx2.DecodingError):
            raise Disconnected(f"The response cannot be decompressed: {error}") from None
        if isinstance(cause, anthropic.RetryableError):
            raise ClientFailed(error) from None
        raise
