"""OpenTelemetry spans for a run, its rounds and its calls, under the GenAI conventions.

The SDK makes no span for a request that is posted as ours are, so these are the only ones. They follow the
client's own `open_telemetry` option: its provider, whether to trace, and whether to record content.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from decimal import Decimal
from functools import cached_property

from opentelemetry import baggage, trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from toolbound._audit.masking import Masker
from toolbound._core.entries import Entry, Rewritten
from toolbound._core.state import State
from toolbound._core.steps import Obstacle
from toolbound._core.text import printable, shorten, text_of, to_json
from toolbound._core.values import Call, Failure, Json, Usage
from toolbound._model.client import Endpoint
from toolbound._runtime import observers

_MOST_CHARACTERS = 60_000
_LONGEST_ID = 200


class Tracing(observers.Observer):
    def __init__(self, endpoint: Endpoint, state: State, max_tokens: int) -> None:
        options = endpoint.telemetry
        self._endpoint, self._state, self._max_tokens = endpoint, state, max_tokens
        self._failure: str | None = None
        # A proxy stands for the global provider. Until the application sets that, its spans record nothing.
        is_global = options.provider is None or isinstance(options.provider, trace.ProxyTracerProvider)
        self._provider = trace.get_tracer_provider() if is_global else options.provider
        self._on = options.traces and not isinstance(self._provider, trace.ProxyTracerProvider)
        self._content, self._propagates = options.records_content, options.traces and options.propagates
        self._masker: Masker | None = None

    def headers(self) -> dict[str, str]:
        """The trace context for a request that is sent now, in the form of the application's propagator."""
        carrier: dict[str, str] = {}
        if self._propagates and (trace.get_current_span().get_span_context().is_valid or baggage.get_all()):
            # Importing it loads the propagators that the environment names, and raises if one is not installed.
            with suppress(Exception):
                from opentelemetry.propagate import inject

                inject(carrier)
        return carrier

    def received(self, message: Json) -> None:
        """Name a reply in the span of the round or the summary that asked for it."""
        if self._on and isinstance(message.get("id"), str):
            trace.get_current_span().set_attribute("gen_ai.response.id", shorten(printable(message["id"]), _LONGEST_ID))

    @cached_property
    def _tracer(self) -> trace.Tracer:
        return self._provider.get_tracer("toolbound")

    @property
    def _about(self) -> Json:
        return {
            "gen_ai.provider.name": self._endpoint.platform,
            "gen_ai.request.model": self._state.settings.policy.model,
        }

    def _learnt(self) -> Masker:
        """The run's masker, brought up to date. It is reused, so that each span searches only the new entries."""
        self._masker = self._masker or Masker()
        self._masker.learn(self._state)
        return self._masker

    def during(self, span: observers.Span) -> AbstractContextManager[None] | None:
        if not self._on:
            return None
        match span:
            case State():
                return self._run()
            case Call():
                return self._call(span.id)
        return self._summary() if span == "summary" else self._round()

    def recorded(self, state: State, entry: Entry, error: BaseException | None) -> None:
        if self._on and isinstance(entry, Rewritten):
            facts: Json = {"toolbound.rewrite": entry.how, "toolbound.tokens.before": entry.before}
            facts |= {"toolbound.tokens.after": entry.after}
            trace.get_current_span().add_event("toolbound.rewritten", facts | _tokens(entry.usage) | _cost(entry.cost))

    def obstructed(self, obstacle: Obstacle) -> None:
        self._failure = obstacle.type if isinstance(obstacle, Failure) else obstacle

    @contextmanager
    def _span(self, operation: str, of: str, kind: SpanKind, attributes: Json) -> Iterator[Span]:
        conversation = self._endpoint.telemetry.conversation_id or self._state.position.conversation
        attributes = attributes | {"gen_ai.conversation.id": conversation}
        if (caller := self._state.settings.caller) and caller.tenant:
            attributes = attributes | {"toolbound.tenant": caller.tenant}
        # An exception's text and traceback may hold secrets, so only its class is recorded.
        with self._tracer.start_as_current_span(
            f"{operation} {of}".strip(),
            kind=kind,
            attributes={"gen_ai.operation.name": operation, "toolbound.run.id": self._state.id} | attributes,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except Exception as error:
                _fail(span, type(error).__name__)
                raise

    @contextmanager
    def _run(self) -> Iterator[None]:
        above = self._state.above
        name = above.calls[self._state.call_id].name if above else ""
        about = self._about | ({"gen_ai.agent.name": name} if name else {})
        with self._span("invoke_agent", name, SpanKind.INTERNAL, about) as span:
            # When the run is not sampled, its rounds and calls cost nothing.
            self._on = span.is_recording()
            yield
            ended = self._state.ended
            span.set_attributes(
                {"toolbound.run.status": ended.status, "toolbound.run.rounds": self._state.replies.rounds}
            )
            span.set_attributes(_cost(self._state.cost, "toolbound.run.cost"))
            if ended.reason:
                _fail(span, ended.reason)

    @contextmanager
    def _round(self) -> Iterator[None]:
        state, endpoint = self._state, self._endpoint
        number, sent = state.replies.rounds + 1, (state.transcript.own or [state.transcript.prompt])[-1]
        where = {"server.address": endpoint.host, "server.port": endpoint.port}
        attributes = self._about | where | {"gen_ai.request.max_tokens": self._max_tokens, "toolbound.round": number}
        with self._span("chat", state.settings.policy.model, SpanKind.CLIENT, attributes) as span:
            yield
            reply = state.replies.last
            if reply is None or state.replies.rounds < number:
                _fail(span, self._failure or "invalid_request_error")
                return
            facts: Json = {
                "gen_ai.response.finish_reasons": [str(reply.stop_reason)],
                "toolbound.attempts": reply.attempts,
            }
            facts |= {"gen_ai.response.model": reply.model} if reply.model else {}
            span.set_attributes(facts | _tokens(reply.usage) | _cost(reply.cost))
            if self._content:
                masker = self._learnt()
                said: Json = _message("assistant", masker.text(text_of(reply.content))) | {
                    "finish_reason": reply.stop_reason
                }
                for call in (masker.call(state, call) for call in state.calls.unanswered):
                    said["parts"].append(
                        {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.input}
                    )
                span.set_attribute("gen_ai.output.messages", to_json([said]))
                if asked := text_of(sent["content"]) if sent["role"] == "user" else "":
                    span.set_attribute("gen_ai.input.messages", to_json([_message("user", masker.text(asked))]))

    @contextmanager
    def _summary(self) -> Iterator[None]:
        with self._span("summarize", self._state.settings.policy.model, SpanKind.CLIENT, self._about):
            yield

    @contextmanager
    def _call(self, call_id: str) -> Iterator[None]:
        state = self._state
        # Do not record the name of a tool that does not exist, because the model could have written anything.
        name = name if (name := state.calls[call_id].name) in state.settings.policy.tools else "unknown"
        attributes = {"gen_ai.tool.name": name, "gen_ai.tool.call.id": call_id, "gen_ai.tool.type": "function"}
        with self._span("execute_tool", name, SpanKind.INTERNAL, attributes) as span:
            yield
            call = state.calls[call_id]
            span.set_attributes({"toolbound.call.outcome": call.outcome, "toolbound.attempts": call.attempts})
            if call.outcome not in ("ok", "pending"):
                _fail(span, str(call.reason))
            if self._content:
                shown = self._learnt().call(state, call)
                span.set_attribute("gen_ai.tool.call.arguments", shorten(to_json(shown.input), _MOST_CHARACTERS))
                span.set_attribute("gen_ai.tool.call.result", shorten(text_of(shown.result), _MOST_CHARACTERS))


def _fail(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


def _tokens(usage: Usage) -> dict[str, int]:
    """The conventions count cached tokens as input, which the API does not."""
    return {
        "gen_ai.usage.input_tokens": usage.total_tokens - usage.output_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_creation_input_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_input_tokens,
    }


def _cost(cost: Decimal | None, name: str = "toolbound.cost") -> dict[str, float]:
    """The cost as a span attribute. The name is ours, because the GenAI conventions have none."""
    return {} if cost is None else {name: float(cost)}


def _message(role: str, text: str) -> Json:
    return {"role": role, "parts": [{"type": "text", "content": shorten(text, _MOST_CHARACTERS)}]}
