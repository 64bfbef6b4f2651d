import json

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import ProxyTracerProvider, StatusCode
from support import MODEL, text, use
from wire import Wire, body, message

from toolbound import Caller, tool
from toolbound.testing import HttpError, Reply, call


@pytest.fixture
def spans():
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    exporter.provider = provider
    return exporter


def traced(harness, spans, **traces):
    return harness.client(open_telemetry={"tracer_provider": spans.provider, "traces": traces})


@pytest.mark.parametrize("tenant", ["shop-a", None])
def test_every_span_names_the_tenant(one, spans, tenant):
    one.play(call("lookup"), "Done.", client=traced(one, spans), caller=Caller("u17", tenant=tenant))
    assert [span.attributes.get("toolbound.tenant") for span in spans.get_finished_spans()] == [tenant] * 4


def test_a_run_its_rounds_and_its_calls_have_one_span_each(every, spans):
    tracer = spans.provider.get_tracer("app")

    @tool(effect="read")
    def lookup(sku: str) -> str:
        """Look."""
        with tracer.start_as_current_span("query"):
            return "tool words"

    usage = {"input_tokens": 1, "cache_read_input_tokens": 20, "output_tokens": 3}
    script = (
        HttpError(529),
        Reply("model words", use("a", sku="input words"), use("b", "odd words"), usage=usage),
        "Done.",
    )
    run = every.play(*script, tools=[lookup], client=traced(every, spans))
    finished = spans.get_finished_spans()
    names = {span.context.span_id: span.name for span in finished}
    assert sorted((span.name, span.parent and names[span.parent.span_id]) for span in finished) == [
        *[(f"chat {MODEL}", "invoke_agent")] * 2,
        ("execute_tool lookup", "invoke_agent"),
        ("execute_tool unknown", "invoke_agent"),
        ("invoke_agent", None),
        ("query", "execute_tool lookup"),
    ]
    assert dict(finished[0].attributes).items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.provider.name", "anthropic"),
        ("gen_ai.response.finish_reasons", ("tool_use",)),
        ("gen_ai.usage.input_tokens", 21),
        ("toolbound.attempts", 2),
        ("toolbound.run.id", run.id),
    }
    assert [s.attributes["error.type"] for s in finished if s.status.status_code == StatusCode.ERROR] == [
        "unknown_tool"
    ]
    assert not any("words" in span.to_json() or "Go." in span.to_json() for span in finished)


def test_the_run_nests_in_the_callers_span_and_failures_are_marked(one, spans):
    with spans.provider.get_tracer("app").start_as_current_span("request") as outer:
        one.play(Reply(call("order"), stop_reason="max_tokens"), HttpError(401), client=traced(one, spans))
    *inner, run, _ = spans.get_finished_spans()
    assert (run.parent.span_id, run.attributes["error.type"]) == (outer.get_span_context().span_id, "api_error")
    assert [span.attributes.get("error.type") for span in inner] == [None, "truncated", "authentication_error"]


def test_content_is_recorded_when_asked_and_masked(one, spans):
    pay = tool(lambda card, note: f"charged {card}", name="pay", description="Pay.", sensitive="card")
    one.play(
        call("pay", card="62220202", note="茶"),
        "Paid with 62220202.",
        tools=[pay],
        client=traced(one, spans, content_mode="content"),
    )
    first, called, second, _ = (span.attributes for span in spans.get_finished_spans())
    assert json.loads(first["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "Go."}]}
    ]
    assert (called["gen_ai.tool.call.arguments"], called["gen_ai.tool.call.result"]) == (
        '{"card":"***","note":"茶"}',
        "charged ***",
    )
    assert "Paid with ***." in second["gen_ai.output.messages"]


def test_the_clients_switch_turns_the_spans_off(one, spans):
    one.play("Done.", client=traced(one, spans, enabled=False))
    assert spans.get_finished_spans() == ()


def test_a_sensitive_value_is_masked_in_other_calls_too(one, spans):
    pay = tool(lambda card: "paid", name="pay", description="Pay.", sensitive="card")
    script = call("pay", card="62220202"), call("order", note="62220202"), "Done."
    one.play(*script, tools=[pay, one.shop.order], client=traced(one, spans, content_mode="content"))
    exported = "".join(span.to_json() for span in spans.get_finished_spans())
    assert ("62220202" in exported, "tool_call" in exported) == (False, True)


@pytest.mark.parametrize(("model", "expected"), [(MODEL, [0.045, 0.045]), ("mystery", [])])
def test_spans_have_the_cost_if_it_is_known(one, spans, model, expected):
    one.play(Reply("Done.", model=model, usage={"input_tokens": 15_000}), client=traced(one, spans))
    found = zip(spans.get_finished_spans(), ("toolbound.cost", "toolbound.run.cost"), strict=True)
    assert [span.attributes[name] for span, name in found if name in span.attributes] == expected


def test_a_client_that_was_given_the_proxy_traces_once_a_global_provider_is_set(one, spans, monkeypatch):
    client = one.client(open_telemetry={"tracer_provider": ProxyTracerProvider()})
    one.play("Not yet.", client=client)
    monkeypatch.setattr("opentelemetry.trace._TRACER_PROVIDER", spans.provider)
    one.play("Now.", client=client)
    assert [span.name for span in spans.get_finished_spans()] == [f"chat {MODEL}", "invoke_agent"]


@pytest.mark.parametrize("named", ["chat-42", None])
def test_every_span_names_the_conversation(one, spans, tmp_path, named):
    one.fake.add(call("lookup"), "Done.")
    run = one.agent(client=traced(one, spans), journal=tmp_path / "runs.db").run("Go.", conversation=named)
    found = [span.attributes["gen_ai.conversation.id"] for span in spans.get_finished_spans()]
    assert found == [named or run.conversation] * 4


def test_a_conversation_that_the_client_names_comes_first(one, spans):
    one.play("Done.", client=one.client(open_telemetry={"tracer_provider": spans.provider, "conversation_id": "ours"}))
    assert {span.attributes["gen_ai.conversation.id"] for span in spans.get_finished_spans()} == {"ours"}


def test_a_rounds_span_names_its_response(every, spans):
    with Wire(body(200, message(text("Done.")) | {"id": "msg_7"})) as wire:
        every.play(client=every.client(wire.url, open_telemetry={"tracer_provider": spans.provider}))
    assert [span.attributes.get("gen_ai.response.id") for span in spans.get_finished_spans()] == ["msg_7", None]
