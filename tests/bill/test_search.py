"""An agent with many tools sends few, and loads the rest as the model finds them."""

import hashlib
import json

import pytest
from support import BINDING_MODEL, MODEL, THOUGHT, outcomes
from windowed import said, serve, talk

from toolbound import Caller, DefinitionError, Limits, Tool, tool
from toolbound._core.loading import MOST_FOUND
from toolbound.testing import Reply, call

SERVER_SEARCH = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
FIND = call("search_tools", query="退款")
REFUND = call("refund_order", order="A-1")


def filler(number, **options):
    schema = {"type": "object", "properties": {"key": {"type": "string", "description": "Some words. " * 100}}}
    definition = {"name": f"ledger{number}_entry", "description": f"Read ledger{number}.", "input_schema": schema}
    return Tool.from_schema(definition, lambda given: "an entry", effect="read", **options)


FILLERS = [filler(number) for number in range(80)]


def office(made=None, **options):
    @tool(**options)
    def refund_order(order: str) -> str:
        """为指定订单办理退款。"""
        (made if made is not None else []).append(order)
        return "refunded"

    @tool(effect="read", defer_loading=False)
    def clock() -> str:
        """Tell the time."""

    return [*FILLERS, refund_order, clock]


def loaded(request):
    return [each["name"] for each in request["tools"] if not each.get("defer_loading")]


@pytest.fixture
def own_api(monkeypatch):
    """Call it to have the fake on loopback taken for Anthropic's own API."""
    return lambda: monkeypatch.setattr("toolbound._runtime.builtins._OWN_HOST", "127.0.0.1")


def test_the_first_request_is_a_tenth_and_a_found_tool_is_called_as_itself(both, journal):
    made = []
    both.play("Hello.", tools=office(), search=False)
    both.fake.add(FIND, REFUND, "Refunded.")
    agent = both.agent(office(made, approval=True), journal=journal)
    run = both.ask(agent)
    whole, first, second = both.requests
    assert len(said(first)) < len(said(whole)) / 10
    assert (loaded(first), "defer_loading" in said(first)) == (["clock", "search_tools"], False)
    assert (loaded(second), [each.name for each in run.pending]) == ([*loaded(first), "refund_order"], ["refund_order"])
    both.wait(agent.approve(run.id, run.pending[0].id, by="ops"))
    run = both.resume(both.agent(office(made, approval=True), journal=journal), run)
    assert (made, loaded(both.requests[-1]), run.verify().ok) == (["A-1"], loaded(second), True)


@pytest.mark.parametrize(
    ("tools", "search", "searches"),
    [(FILLERS[:5], None, False), (FILLERS[:5], True, True), ([*FILLERS, SERVER_SEARCH], None, False)],
)
def test_when_it_is_on(one, tools, search, searches):
    one.play("Hello.", tools=tools, search=search)
    assert ("search_tools" in loaded(one.requests[0])) == searches


def test_a_tool_that_was_never_found_still_runs_and_a_wrong_input_loads_it(one):
    run = one.play(REFUND, call("ledger7_entry", key=[]), call("nothing"), "Over.", tools=office())
    assert outcomes(run) == [("ok", None), ("invalid", "invalid_input"), ("invalid", "unknown_tool")]
    assert (loaded(one.requests[-1])[2:], "search_tools" in run.calls[-1].result) == (["ledger7_entry"], True)


def test_a_forced_tool_is_loaded(one):
    one.play(REFUND, "Refunded.", tools=office(), tool_choice="refund_order")
    assert "refund_order" in loaded(one.requests[0])


def test_a_hidden_tool_is_never_found_nor_hinted_at_nor_kept(one):
    agent = one.agent(office(visible=lambda ctx: "money" in ctx.caller.scopes))
    one.fake.add(FIND, "Over.", FIND, "Over.")
    run = one.ask(agent, caller=Caller("ann", ["money"]))
    assert "refund_order" in loaded(one.requests[-1])
    run = one.ask(agent, after=run, caller=Caller("ann"))
    assert not any(word in said([one.requests[-1]["tools"], run.calls[0].result]) for word in ("refund", "退款"))


@pytest.mark.parametrize("way", ["after", "conversation", "history"])
def test_what_was_found_stays_loaded_in_later_turns(one, journal, way):
    def agent():
        return one.agent(office(), journal=journal if way == "conversation" else None)

    one.fake.add(FIND, "Found.", "Still there.")
    run = one.ask(agent())
    one.ask(agent(), **{way: {"after": run, "conversation": run.conversation, "history": [*run.messages]}[way]})
    assert one.requests[-1]["tools"] == one.requests[-2]["tools"]


@pytest.mark.parametrize("is_own_api", [False, True])
def test_it_stays_loaded_after_a_compaction(one, journal, own_api, is_own_api):
    if is_own_api:
        own_api()

    def agent():
        return one.agent(office(), journal=journal, limits=Limits(context=40_000 if is_own_api else 4000))

    one.fake.add(FIND, "Found.")
    run = one.ask(agent())
    model = serve(one, 10**9)
    talk(one, agent(), 12, length=3000, run=run)
    assert model.summaries and "refund_order" not in said(one.requests[-1]["messages"])
    assert "refund_order" in loaded(one.requests[-1])


def test_the_tools_longest_out_of_use_make_room(one):
    searches = [call("search_tools", query=f"ledger{number}_entry") for number in range(60)]
    steps = FIND, searches[:3], REFUND, searches[3:6], REFUND | {"input": {"order": "A-2"}}, searches[6:], "Over."
    one.play(*steps, tools=office())
    before, last = (loaded(request)[2:] for request in one.requests[-2:])
    assert ("refund_order" in before, "refund_order" in last) == (True, False)
    assert (len(last), "ledger59_entry" in last) == (MOST_FOUND, True)


def test_on_anthropics_own_api_a_search_changes_no_tool(one, own_api):
    own_api()
    run = one.play(FIND, REFUND, "Refunded.", tools=office())
    first, second, _ = one.requests
    assert (first["tools"], len(first["tools"]), loaded(first)) == (second["tools"], 83, ["clock", "search_tools"])
    assert run.calls[0].result == [{"type": "tool_reference", "tool_name": "refund_order"}]


@pytest.mark.parametrize(("model", "keeps_thinking"), [(BINDING_MODEL, False), (MODEL, True), ("deepseek-chat", True)])
@pytest.mark.parametrize("first", [FIND, call("report")])
def test_loading_a_tool_sends_no_signature_that_it_has_voided(one, model, keeps_thinking, first):
    def signature(request):
        return hashlib.sha256(json.dumps(loaded(request)).encode()).hexdigest()

    def thinking(*content):
        return lambda request: Reply({"type": "thinking", "thinking": "Hm.", "signature": signature(request)}, *content)

    report = tool(lambda: "row\n" * 20_000, name="report", description="Report.", effect="read")
    one.fake.add(thinking(first), thinking(REFUND), thinking("Refunded."), "Hello.")
    agent = one.agent([*office(), report], model=model, thinking={"type": "adaptive"})
    one.ask(agent, after=one.ask(agent))
    last = one.requests[-1]
    signatures = [
        b["signature"]
        for m in last["messages"]
        if m["role"] == "assistant"
        for b in m["content"][:1]
        if "signature" in b
    ]
    assert signatures == [signature(one.requests[0])] * keeps_thinking + [signature(last)] * 2


@pytest.mark.parametrize("change", ["hidden", "gone", "older model"])
def test_a_reference_that_would_be_refused_is_not_sent(one, own_api, change):
    own_api()
    run = one.play(FIND, "Found.", tools=office())
    tools = {"hidden": office(visible=lambda ctx: False), "gone": FILLERS, "older model": office()}[change]
    one.fake.add("Hello.")
    one.ask(one.agent(tools, model="claude-sonnet-4-20250514" if change == "older model" else MODEL), after=run)
    assert "tool_reference" not in said(one.requests[-1])
    assert ("refund_order" in loaded(one.requests[-1])) == (change == "older model")


def test_a_search_is_not_the_call_that_tool_choice_asks_for(one):
    one.play(FIND, REFUND, "Refunded.", tools=office(), tool_choice="any")
    assert [request["tool_choice"]["type"] for request in one.requests] == ["any", "any", "auto"]


def test_a_history_keeps_the_thinking_that_its_tools_still_fit(one):
    agent = one.agent(office(), model=BINDING_MODEL)
    one.fake.add(FIND, Reply(THOUGHT, "Found."), "Hello.")
    one.ask(agent, history=[*one.ask(agent).messages])
    assert THOUGHT["signature"] in said(one.requests[-1])


def test_a_sub_agent_searches_its_own_tools(one):
    made, steps = [], (call("clerk", prompt="Refund."), FIND, REFUND, "Refunded.", "Refunded.")
    one.play(*steps, tools=[one.agent(office(made)).as_tool("clerk", "Does anything.")])
    assert (made, loaded(one.requests[-1])) == (["A-1"], ["clerk"])


def test_deferring_needs_something_to_search_by(one):
    tools = [filler(1, defer_loading=True), filler(2)]
    for search in (None, False):
        with pytest.raises(DefinitionError, match=r"`ledger1_entry` has defer_loading=True.*search=True"):
            one.agent(tools, search=search)
    own = tool(lambda query: [], name="find_tools", description="Find tools.", effect="read")
    catalog = tool(lambda query: [], name="search_catalog", description="Find tools.", effect="read")
    for more, search in (([], True), ([SERVER_SEARCH], None), ([own], None), ([catalog], False)):
        assert one.play("Hello.", tools=[*tools, *more], search=search).status == "answered"
