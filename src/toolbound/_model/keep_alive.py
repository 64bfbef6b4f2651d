"""Streams the requests that go through a proxy which cuts silent ones.

A reply that is not streamed is silent until it is whole, so it would be cut at every attempt, and billed each time.
"""

import re
import time
from dataclasses import dataclass, replace

from toolbound._core.values import Failure
from toolbound._model.assembly import Emit
from toolbound._model.failures import RequestFailure
from toolbound._model.request import ModelRequest
from toolbound._model.transport import Response, Transport

_GATEWAY_TIMEOUTS = (504, 524)
# Other proxies drop the connection, or give a status that has other causes too. Only the long wait gives them away.
_AFTER_A_WAIT = (408, 502, 503)
_LONG_WAIT_SECONDS = 10.0
_NAMES_STREAMING = re.compile(r"(?<!up)(?<!down)stream", re.IGNORECASE)


@dataclass
class Route:
    """What an agent's runs have found out about the way to its endpoint."""

    cuts_silence: bool = False


class KeepAliveTransport:
    """Wraps a `Transport`, and decides whether each attempt is streamed."""

    def __init__(self, transport: Transport, route: Route) -> None:
        self._transport = transport
        self._route = route
        self.max_retries = transport.max_retries

    async def send(self, request: ModelRequest, emit: Emit | None) -> Response | RequestFailure:
        request.stream = request.needs_stream or self._route.cuts_silence
        began = time.monotonic()
        outcome = await self._transport.send(request, emit)
        if isinstance(outcome, Response) or request.needs_stream:
            return outcome
        if not request.stream:
            self._route.cuts_silence |= _was_cut(outcome.failure, time.monotonic() - began)
        elif _refuses_streams(outcome.failure):
            self._route.cuts_silence = False
            return replace(outcome, retry=True)
        return outcome


def _was_cut(failure: Failure, seconds: float) -> bool:
    may_be_cut = failure.status in _AFTER_A_WAIT or failure.type in ("connection_error", "timeout_error")
    return failure.status in _GATEWAY_TIMEOUTS or (may_be_cut and seconds >= _LONG_WAIT_SECONDS)


def _refuses_streams(failure: Failure) -> bool:
    """Some relays cannot stream, and on Bedrock it takes a permission of its own."""
    return failure.status in (400, 403, 404, 422, 501) and bool(_NAMES_STREAMING.search(failure.message))
