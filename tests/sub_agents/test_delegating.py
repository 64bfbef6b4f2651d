"""An agent as another's tool: what it is given, what it may spend, and what comes back."""

import json
import threading
from typing import Literal

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import BaseModel
from support import FOUND, MODEL, SEARCH, SEARCHING, Harness, outcomes

from toolbound import Caller, Context, DefinitionError, Finished, Limits, ToolFinished, ToolProgress, tool
from toolbound.testing import HttpError, Reply, call

ASK = call("helper", prompt="Do it.")


def helper(harness, tools=None, options=None, **settings):
    return harness.agent(tools, system="child", **settings).as_tool("helper", "Helps.", **options or {})


def spending(tokens, *content):
    return Reply(*content, usage={"input_tokens": tokens, "output_tokens": 0})


def child_of(run):
    (child,) = run.children.values()
    return child


def test_the_child_works_for_the_parents_caller_and_only_its_answer_comes_back(every):
    seen = []

    @tool(effect="read")
    def look(ctx: Context) -> str:
        """Look."""
        seen.append((ctx.caller, ctx.deps, ctx.run_id))
        ctx.progress("half")
        return "库存 7"

    agent = every.agent([helper(every, [look])])
    every.fake.add(spending(10, ASK), spending(20, call("look")), spending(30, "有 7 件。"), spending(40, "7 件。"))
    run = every.ask(agent, caller=Caller("u", tenant="t"), deps="db")
    assert (run.text, run.calls[0].result, run.rounds, run.usage.total_tokens) == ("7 件。", "有 7 件。", 2, 100)
    assert seen == [(run.caller, "db", run.id)] and outcomes(child_of(run)) == [("ok", None)]
    assert every.requests[1]["messages"] == [{"role": "user", "content": "Do it."}]
    assert [request.get("system") for request in every.requests] == [None, "child", "child", None]
    assert run.verify().ok and "库存" not in json.dumps(run.messages, ensure_ascii=False)
    if every.streamed:
        assert [e.text for e in every.events if isinstance(e, ToolProgress)] == ["look", "look: half"]
        assert [e.call.name for e in every.events if isinstance(e, ToolFinished)] == ["helper"]


def test_a_figure_that_the_child_made_up_is_no_evidence(one):
    run = one.play(ASK, call("lookup"), "It is 9731.", "It is 9731.", tools=[helper(one)])
    assert run.verify().unsupported == ["9731"]


def test_either_class_can_work_for_the_other_and_a_child_without_a_client_takes_its_parents(both):
    with Harness("sync-json" if both.asynchronous else "async-json") as other:
        other.fake.add("From the other.")
        bare = type(other.agent())(MODEL).as_tool("bare", "Has no client.")
        run = both.play(ASK, call("bare", prompt="Go."), "From ours.", "Done.", tools=[helper(other), bare])
        assert [call.result for call in run.calls] == ["From the other.", "From ours."]
        # Its client was used on the parent's event loop, so it cannot be closed on its own.
        other._opened.clear()


def test_the_child_spends_the_parents_tokens(both):
    run = both.play(ASK, spending(90_000, call("order")), tools=[helper(both)], limits=Limits(tokens=5000))
    assert (run.reason, outcomes(run), both.shop.orders) == ("budget", [("failed", "budget")], [])
    assert run.usage.total_tokens > 90_000 and len(both.requests) == 2


def test_each_model_costs_its_own_price_and_the_child_spends_the_parents_money(both):
    prices = {name: {"input": price, "output": 0} for name, price in {"big": 10, "spare": 5, "small": 1}.items()}
    tools = [helper(both, model="small")]
    options = {"model": "big", "fallback": ["spare"], "prices": prices, "client": both.client(max_retries=0)}
    script = spending(1000, ASK), spending(1000, "Done."), HttpError(529), spending(1000, "Done.")
    run = both.play(*script, tools=tools, **options)
    assert (str(run.cost), str(child_of(run).cost)) == ("0.016", "0.001")
    script = spending(1000, ASK), spending(90_000, call("order"))
    run = both.play(*script, tools=tools, limits=Limits(cost=0.1), **options)
    assert (run.reason, child_of(run).reason, both.shop.orders) == ("budget", "budget", [])


def test_a_limit_on_cost_needs_the_price_of_every_model_that_may_be_asked(one):
    deep = [helper(one, [helper(one, model="unlisted")])]
    for settings, options in [({"tools": deep}, {}), ({"fallback": ["unlisted"]}, {}), ({}, {"model": "unlisted"})]:
        with pytest.raises(DefinitionError, match="price of 'unlisted'"):
            one.agent(**settings).run("Go.", limits=Limits(cost=1), **options)


def test_the_childs_own_limits_hold_too_and_the_parent_goes_on(both):
    tools = [helper(both, limits=Limits(rounds=2))]
    run = both.play(ASK, call("order"), call("lookup"), "Sorry.", tools=tools)
    assert (run.text, outcomes(run)) == ("Sorry.", [("failed", "max_rounds")])
    told = both.requests[-1].results[0]
    assert told["is_error"] and "max_rounds" in told["content"] and "`order` {} was made" in told["content"]


def test_the_child_has_no_more_rounds_than_its_parent(both):
    script = ASK, call("lookup", sku="1"), call("lookup", sku="2"), "Sorry."
    assert outcomes(both.play(*script, tools=[helper(both)], limits=Limits(rounds=2))) == [("failed", "max_rounds")]


@pytest.mark.parametrize("whose", ["parent", "tool"])
@pytest.mark.one_in(3)
@pytest.mark.slow
def test_a_deadline_reaches_into_the_child(both, whose):
    never = threading.Event()
    hang = tool(lambda: never.wait(), name="hang", description="Hang.", effect="read")
    tools = [helper(both, [hang], {"timeout": 1} if whose == "tool" else {})]
    run = both.play(ASK, call("hang"), "Sorry.", tools=tools, limits=Limits(seconds=1 if whose == "parent" else 60))
    never.set()
    assert (run.reason, outcomes(run)) == ("deadline" if whose == "parent" else None, [("failed", "deadline")])


def test_the_child_is_cancelled_with_its_parent(one, journal):
    stop = tool(lambda: agent.cancel("r").status, name="stop", description="Stop.", effect="read")
    agent = one.agent([helper(one, [stop, *one.shop.tools])], journal=journal)
    one.fake.add(ASK, [call("stop"), call("order")])
    run = one.ask(agent, run_id="r")
    assert (run.reason, child_of(run).reason, outcomes(run)) == ("cancelled", "cancelled", [("failed", "cancelled")])
    assert not one.shop.orders


def test_an_outage_in_the_child_is_an_honest_error_without_its_text(both):
    tools = [helper(both, client=both.client(max_retries=0))]
    run = both.play(ASK, HttpError(500, "db password is hunter2"), "Sorry.", tools=tools)
    assert outcomes(run) == [("failed", "api_error")] and "hunter2" not in both.told()
    assert child_of(run).error.status == 500


def test_a_typed_answer_is_json(both):
    class Stock(BaseModel):
        left: int

    run = both.play(ASK, '{"left": "many"}', '{"left": 7}', "Done.", tools=[helper(both, output=Stock)])
    assert json.loads(run.calls[0].result) == {"left": 7}


def test_a_typed_answer_is_only_the_json_and_is_spelled_as_its_type_spells_it(one):
    class Paint(BaseModel):
        colour: Literal["red"]

    reply = ["Let me search.", SEARCHING, FOUND, '{"colour": "Red"}']
    run = one.play(ASK, reply, "Done.", tools=[helper(one, [SEARCH], output=Paint)])
    assert json.loads(run.calls[0].result) == {"colour": "red"}


@pytest.mark.parametrize("wrap_up", [True, False])
def test_a_child_that_runs_out_of_rounds_hands_up_its_closing_message_and_no_other_text(one, wrap_up):
    last = "Found 7." if wrap_up else ["Found 7.", call("lookup", sku="B")]
    run = one.play(ASK, call("lookup"), last, "Sorry.", tools=[helper(one, limits=Limits(rounds=2, wrap_up=wrap_up))])
    assert outcomes(run) == [("failed", "max_rounds")] and ("Found 7." in one.told()) is wrap_up


def test_the_history_of_a_run_whose_child_has_not_finished_names_the_childs_writes(one, journal):
    ship = tool(lambda: None, name="ship", description="Ship.", external=True)
    run = one.play(ASK, call("order"), call("ship"), tools=[helper(one, [one.shop.order, ship])], journal=journal)
    said = run.messages[2]["content"][0]["content"]
    assert "Not run" not in said and "`order` {} was made" in said and "`ship` {} was started" in said


def test_its_spans_are_inside_those_of_the_call_that_it_works_for(both):
    spans, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(spans))
    client = both.client(open_telemetry={"tracer_provider": provider})

    def model(request):
        return "Done." if request.results else call("lookup") if "system" in request else [ASK, ASK]

    both.play(model, times=6, tools=[helper(both, [both.shop.lookup], client=client)], client=client)
    by_id = {span.context.span_id: span for span in spans.get_finished_spans()}

    def line(span):
        return [*(line(by_id[span.parent.span_id]) if span.parent else []), span]

    lines = [line(span) for span in by_id.values() if span.name == "execute_tool lookup"]
    names = ["invoke_agent", "execute_tool helper", "invoke_agent helper", "execute_tool lookup"]
    assert [[span.name for span in each] for each in lines] == [names] * 2 and lines[0][1] is not lines[1][1]
    costs = [span.attributes["toolbound.cost"] for span in by_id.values() if span.name.startswith("chat")]
    assert len(costs) == 6 and lines[0][0].attributes["toolbound.run.cost"] == pytest.approx(sum(costs))


def test_a_long_answer_is_cut_and_an_empty_prompt_is_invalid(both):
    tools = [helper(both, options={"max_result_chars": 100})]
    run = both.play(call("helper", prompt=" "), ASK, "x" * 5000, "Done.", tools=tools)
    assert outcomes(run) == [("invalid", "invalid_input"), ("ok", None)] and len(run.calls[1].result) < 400


@pytest.mark.parametrize(("options", "parent"), [({}, {"read_only": True}), ({"effect": "read"}, {})])
def test_read_only_mode_carries_down(both, options, parent):
    script = ASK, [call("lookup"), call("order")], "Could not.", "Sorry."
    run = both.play(*script, tools=[helper(both, options=options)], **parent)
    assert outcomes(child_of(run)) == [("ok", None), ("denied", "read_only")] and not both.shop.orders


def test_scopes_and_visibility_are_those_of_the_parents_caller(both):
    guarded = tool(lambda: "", name="guarded", description="G.", scopes=["admin"])
    hidden = tool(lambda: "", name="hidden", description="H.", visible=lambda ctx: ctx.caller.id == "boss")
    script = ASK, [call("guarded"), call("hidden")], "No.", "No."
    run = both.play(*script, tools=[helper(both, [guarded, hidden])], caller=Caller("u"))
    assert outcomes(child_of(run)) == [("denied", "missing_scope"), ("invalid", "unknown_tool")]


def test_depth_is_bounded(one):
    tools = one.shop.tools
    for _ in range(8):
        tools = [helper(one, tools)]
    run = one.play(*[ASK] * 6, *["Done."] * 6, tools=tools)
    for _ in range(5):
        run = child_of(run)
    assert outcomes(run) == [("denied", "too_deep")]


def test_children_that_only_read_work_side_by_side_and_their_call_ids_never_meet(both, journal):
    together = threading.Barrier(3, timeout=30)
    meet = tool(lambda: together.wait(), name="meet", description="Meet.", effect="read")

    def model(request):
        first = [ASK] * 3 if "system" not in request else call("meet") | {"id": "call_0"}
        return "Done." if request.results else first

    run = both.play(model, times=8, tools=[helper(both, [meet])], journal=journal)
    inner = [child.calls[0] for child in run.children.values()]
    assert [call.outcome for call in inner] == ["ok"] * 3 and len({call.id for call in inner}) == 3


def test_each_observer_sees_its_own_agents_events_and_only_the_parents_sees_the_end(both):
    inner, outer = [], []
    tools = [helper(both, on_event=lambda ctx, event: inner.append(event))]
    both.play(ASK, call("order"), "Made.", "Done.", tools=tools, on_event=lambda ctx, event: outer.append(event))
    assert [[e.call.name for e in seen if isinstance(e, ToolFinished)] for seen in (inner, outer)] == [
        ["order"],
        ["helper"],
    ]
    assert [sum(isinstance(event, Finished) for event in seen) for seen in (inner, outer)] == [0, 1]


def test_misuse_is_named(one):
    with pytest.raises(DefinitionError, match="has no `retries`"):
        helper(one, options={"retries": 3})
    with pytest.raises(DefinitionError, match="only inside a run"):
        helper(one)("Go.")
    pay = tool(lambda: "", name="pay", description="Pay.", approval=True)
    with pytest.raises(DefinitionError, match="`pay` asks for approval"):
        one.play(tools=[helper(one, [pay])])


FINDINGS = "The certificate of gw-7 expired at 09:14."


@pytest.mark.parametrize(
    ("later", "told"),
    [
        ([Reply(), Reply(), Reply()], FINDINGS),
        ([Reply(), "See above."], f"{FINDINGS}\n\nSee above."),
        ([Reply(), f"Again: {FINDINGS}"], f"Again: {FINDINGS}"),
        ([Reply(), call("lookup"), "It was DNS."], "It was DNS."),
        (["It was DNS."], "It was DNS."),
    ],
)
def test_a_report_beside_the_last_call_comes_back_if_the_child_had_nothing_to_add(one, journal, later, told):
    run = one.play(ASK, Reply(FINDINGS, call("order")), *later, "Done.", tools=[helper(one)], journal=journal)
    stored = one.agent(journal=journal).get(run.id)
    assert (outcomes(stored), stored.calls[0].result, child_of(stored).status) == ([("ok", None)], told, "answered")


def test_a_report_beside_a_call_that_failed_is_no_answer(one):
    script = Reply("It is ordered.", call("order", qty="many")), Reply(), Reply(), Reply()
    run = one.play(ASK, *script, "Sorry.", tools=[helper(one, check=())])
    assert outcomes(run) == [("failed", "empty")]
    assert "before its last calls had their results:\nIt is ordered." in run.calls[0].result


def test_text_beside_a_call_is_no_answer_to_the_user_and_no_typed_answer(one):
    script = Reply(FINDINGS, call("lookup")), Reply(), Reply(), Reply()
    assert one.play(*script).reason == "empty"
    assert outcomes(one.play(ASK, *script, "Sorry.", tools=[helper(one, output=int)])) == [("failed", "empty")]
