"""The interface that both the direct client and the SDK's clients implement."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from toolbound._model.reading import Reader
from toolbound._model.request import ModelRequest
from toolbound._threads import Threads
from toolbound._version import VERSION

PATH = "/v1/messages"
USER_AGENT = f"toolbound/{VERSION}"
# This is the SDK's value.
STALL_SECONDS = 300.0


@dataclass(frozen=True, kw_only=True)
class Telemetry:
    """The settings of OpenTelemetry. Without a `provider` the global one is used."""

    traces: bool = True
    records_content: bool = False
    propagates: bool = True
    provider: Any = None
    conversation_id: str | None = None


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """What the layers above need to know of a client.

    Attributes:
        base_path: The path of its base URL, unless its platform has paths of its own.
        platform: As OpenTelemetry names it.
        is_regional: Its prices are those of a region.
        renews_token: After a 401 it throws away its access token, and fetches a new one.
        stall_seconds: How long a stream may make no progress. None is for ever.
    """

    host: str
    port: int
    base_path: str | None
    platform: str = "anthropic"
    is_regional: bool = False
    renews_token: bool = False
    max_retries: int = 2
    stall_seconds: float | None = STALL_SECONDS
    telemetry: Telemetry = Telemetry()


class Client(Protocol):
    endpoint: Endpoint

    @property
    def secrets(self) -> list[str]:
        """Its credentials, which a server may quote in an error."""

    async def post(self, request: ModelRequest, headers: Mapping[str, str], reader: Reader, threads: Threads) -> None:
        """Send the request once, and give the response to the reader. Raises the exceptions of `errors.py`."""

    async def close(self) -> None: ...
