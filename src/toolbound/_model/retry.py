"""Gets one reply from the model. This is the only layer that retries a request."""

import time
from collections.abc import Callable
from dataclasses import replace

from toolbound._clock import Clock, Expired
from toolbound._core.blocks import blocks_in, calls_in, is_thinking, is_unsigned
from toolbound._core.entries import Adjusted, Adjustment, Interruption, Replied
from toolbound._core.markup import is_json_call, writes_call_as_text
from toolbound._core.state import State
from toolbound._core.text import text_of, whole_characters
from toolbound._core.values import COUNTS, Failure, Json, is_count, read_usage
from toolbound._model.assembly import Emit
from toolbound._model.failures import RequestFailure
from toolbound._model.request import ModelRequest
from toolbound._model.transport import Response, Transport
from toolbound.history._repairs.reply import mend_reply

_OVERFLOW = "model_context_window_exceeded"


class Model:
    """Sends one run's requests, with retries.

    `on_retry` is called with the cause before each retry. New calls get ids that are not in `call_ids`.
    """

    def __init__(
        self, transport: Transport, state: State, clock: Clock, on_retry: Callable[[str], None], call_ids: set[str]
    ) -> None:
        self._transport, self._state, self._clock, self._on_retry = transport, state, clock, on_retry
        self._call_ids = call_ids
        call_ids.update(block["id"] for block in blocks_in(state.messages()) if block["type"] == "tool_use")

    async def ask(self, request: ModelRequest, emit: Emit | None = None) -> Replied | Adjusted | Failure | Interruption:
        """Get a reply. Otherwise returns an adjustment that the request needs, or the reason why there is no reply."""
        clock = self._clock
        began, attempts = time.monotonic(), 0
        while True:
            attempts += 1
            try:
                response = await clock.within(self._transport.send(request, emit))
            except Expired as expired:
                return expired.interruption
            outcome = self._read(response, attempts, began) if isinstance(response, Response) else response
            if isinstance(outcome, Replied):
                return self._noting_call_as_text(outcome, request)
            if adjusted := self._adjustment(outcome, request):
                return adjusted
            delay = outcome.delay(attempts)
            may_retry = outcome.retry or (outcome.renews_token and attempts == 1)
            if not may_retry or attempts > self._transport.max_retries or delay >= clock.left:
                return replace(outcome.failure, attempts=attempts)
            self._on_retry(str(outcome.failure))
            await clock.sleep(delay)
            if interruption := clock.interruption:
                return interruption

    def _noting_call_as_text(self, reply: Replied, request: ModelRequest) -> Replied:
        if calls_in(reply.content):
            return reply
        text, tools = text_of(reply.content), self._state.settings.policy.tools
        if writes_call_as_text(text, tools, request.tools) or (not request.has_format and is_json_call(text, tools)):
            return replace(reply, call_as_text=True)
        return reply

    def _adjustment(self, problem: RequestFailure, request: ModelRequest) -> Adjusted | None:
        """An adjustment that avoids this rejection, if any. Each removes its own cause, so none can repeat."""
        state, sent = self._state, request.varying
        helps: dict[Adjustment, Callable[[], object]] = {
            "thinking": lambda: any(map(is_thinking, blocks_in(state.messages()))),
            "forcing": lambda: sent.get("tool_choice", {}).get("type") in ("any", "tool"),
            "cache": lambda: "cache_control" in sent,
            "markers": lambda: request.has_markers,
            "container": lambda: state.replies.container,
        }
        for what, would_help in helps.items():
            if problem.rejects(what) and would_help():
                # If the marker came from one caller's history, do not turn caching off for other callers.
                is_theirs = what == "markers" and request.markers_in_history
                return Adjusted(what, lasting=problem.is_lasting(what) and not is_theirs)
        return None

    def _read(self, response: Response, attempts: int, began: float) -> Replied | RequestFailure:
        message = response.message
        try:
            content, flaws = mend_reply(message, self._call_ids, self._state.replies.open_server_calls)
        except Exception as error:
            problem = "is nested too deeply" if isinstance(error, RecursionError) else f"is malformed ({error!r})"
            failure = Failure("broken_reply", f"The reply {problem}.", request_id=response.request_id)
            return RequestFailure(failure, retry=True)
        counts = _fields(message.get("usage"))
        usage = read_usage(counts)
        # Some endpoints refuse a long prompt in this way.
        if message.get("stop_reason") == _OVERFLOW and not content and not usage.total_tokens:
            return RequestFailure(Failure(_OVERFLOW, "The prompt is too long.", 400, response.request_id), retry=False)
        call_ids = [call["id"] for call in calls_in(content)]
        self._call_ids.update(call_ids)
        unsigned = [] if "unsigned" in self._state.settings.adjustments else list(filter(is_unsigned, content))
        details = _fields(message.get("stop_details"))
        container = _fields(message.get("container")).get("id")
        stop_reason = message.get("stop_reason")
        return Replied(
            stop_reason=None if stop_reason is None else whole_characters(str(stop_reason)),
            content=[block for block in content if block not in unsigned] if unsigned else content,
            unsigned=unsigned,
            usage=usage,
            cost=response.cost,
            size=_size(counts, content),
            flaws=flaws,
            container=whole_characters(container) if isinstance(container, str) else None,
            model=whole_characters(str(message.get("model") or "")) or None,
            detail=_detail(details) if details else None,
            request_id=response.request_id,
            attempts=attempts,
            seconds=time.monotonic() - began,
        )


def _size(usage: Json, content: list[Json]) -> int | None:
    """The tokens in the history after this reply, or None if the top-level counts already give that.

    With server tools, those counts add up several passes over the same history. 0 means that it is not known.
    """
    if not all(map(is_count, filter(None, map(usage.get, COUNTS)))):
        return 0
    iterations = usage.get("iterations")
    for part in reversed(iterations) if isinstance(iterations, list) else ():
        if isinstance(part, dict) and part.get("type") in ("message", "fallback_message"):
            return read_usage(part).total_tokens
    served = sum("tool_use_id" in block for block in content)
    return read_usage(usage).total_tokens // (served + 1) if served else None


def _detail(details: Json) -> str | None:
    said = (str(details[key]) for key in ("category", "explanation") if details.get(key))
    return whole_characters(": ".join(said)) or None


def _fields(value: object) -> Json:
    return value if isinstance(value, dict) else {}
