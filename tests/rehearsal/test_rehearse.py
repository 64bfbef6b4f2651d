"""A changed agent is given stored turns, and its writes are compared with those of the time."""

import gc
import tracemalloc
from decimal import Decimal
from typing import Literal

import pytest
from asking import shipping
from desk import TICKET, Desk, go_on, refund, turn
from pydantic import BaseModel
from support import BINDING_MODEL, THOUGHT, outcomes, sql, use
from windowed import said, serve, talk

from toolbound import Caller, Cap, Context, DefinitionError, Limits, tool
from toolbound._runtime.rehearsal.report import parts_of
from toolbound._tools.tool import spec_of
from toolbound.testing import HttpError, Reply, call

ORDERS, LOOKUP = call("my_orders"), call("get_order", order="A-101")
OVER = "That is all."


@pytest.fixture
def desk():
    return Desk()


@pytest.fixture
def stage(one, desk, journal):
    """Stores a turn, and then rehearses it with the replies that `then` is given."""

    class Stage:
        def store(self, *replies, tools=None, **options):
            self.agent = one.agent(tools or desk.tools(), journal=journal)
            self.run = turn(one, self.agent, *replies, **options)
            return self

        def then(self, *replies, tools=None, live_reads=False, tries=1, **options):
            made, rows = list(desk.refunds), sql(self.agent, "SELECT * FROM entries")
            one.fake.add(*replies)
            candidate = one.agent(tools or desk.tools(), journal=journal, **options)
            self.report = candidate.rehearse([self.agent.get(self.run.id)], live_reads=live_reads, tries=tries)
            assert (desk.refunds, sql(self.agent, "SELECT * FROM entries"), one.fake.rejections) == (made, rows, [])
            one.fake._script.clear()
            (case,) = self.report.cases
            assert case.run_id == self.run.id
            return case

    return Stage()


def told(case):
    return case.verdict, [str(each) for each in case.differences]


def test_other_words_other_reads_and_another_order_are_the_same(stage, one):
    stage.store(ORDERS, LOOKUP, refund("A-1", 10), refund("A-2"))
    respelled = call("refund", amount="10.00", order="A-1", fails="")
    case = stage.then(LOOKUP, LOOKUP, call("refund", order="A-2"), respelled, "Both are refunded.", system="Be brief.")
    assert (told(case), outcomes(case.tries[0]), bool(stage.report)) == (("same", []), [("ok", None)] * 4, True)
    assert (case.tries[0].calls[0].result, one.requests[-1]["system"]) == (stage.run.calls[1].result, "Be brief.")


@pytest.mark.parametrize(
    ("replies", "difference"),
    [
        ([refund(amount=50)], 'changes refund {"amount": 5} → {"amount": 50}'),
        ([refund(), refund("A-2")], 'adds refund {"order": "A-2", "amount": 5}'),
        ([refund(), refund()], 'adds refund {"order": "A-101", "amount": 5}'),
        (["No."], 'lacks refund {"order": "A-101", "amount": 5}'),
        ([refund(), Reply("No.", stop_reason="refusal")], "ends as refused, and was answered"),
    ],
)
def test_what_is_changed(stage, replies, difference):
    case = stage.store(refund()).then(*replies)
    assert (told(case), difference in str(stage.report), bool(stage.report)) == (("changed", [difference]), True, False)


def test_a_new_write_ends_the_try(stage, one):
    case = stage.store(LOOKUP).then([refund("A-1"), refund("A-2")], "Never asked for.")
    assert (len(one.requests), [each.kind for each in case.differences]) == (3, ["added", "added"])
    assert {each.outcome for each in case.tries[0].calls} == {"not_run"}


def test_an_answer_that_now_fails_a_check_is_changed(stage):
    case = stage.store(LOOKUP).then(LOOKUP, "I have refunded the order.", "I can refund it.")
    assert told(case) == ("changed", ["fails the check claims"])


def test_the_real_guard_runs_for_the_same_caller(stage, desk):
    stage.store(refund(), caller=Caller("ann", ["refunds"]))
    assert stage.then(refund(), OVER, tools=desk.tools(scopes="refunds")).verdict == "same"
    assert [each.kind for each in stage.then(refund(), OVER, tools=desk.tools(scopes="boss")).differences] == [
        "missing"
    ]


def test_a_new_default_is_another_value(stage):
    def paying(default):
        @tool
        def pay(currency: str = default) -> None:
            """Pay."""

        return [pay]

    stage.store(call("pay"), tools=paying("JPY"))
    assert stage.then(call("pay", currency="JPY"), OVER, tools=paying("USD")).verdict == "same"
    assert stage.then(call("pay"), tools=paying("USD")).differences[0].fields == ("currency",)


@pytest.mark.parametrize(
    ("field", "old", "new", "verdict"),
    [
        ("body", "Your kettle is on its way.", "We have sent the kettle.", "same"),
        ("body", "水壶已经寄出。", "我们已发货，请查收。", "same"),
        (
            "address",
            "12 Long Lane, Little Town on the Hill, Kent, England",
            "14 Long Lane, Little Town, Kent",
            "changed",
        ),
        ("reason", "no longer needed", "ordered by mistake", "changed"),
        ("tag", "needs refund", "needs repair", "changed"),
    ],
)
def test_free_text_is_shown_and_changes_no_verdict(stage, field, old, new, verdict):
    @tool
    def reply(
        body: str = "",
        address: str = "",
        tag: str = "",
        reason: Literal["no longer needed", "ordered by mistake", ""] = "",
    ) -> None:
        """Reply."""

    case = stage.store(call("reply", **{field: old}), tools=[reply]).then(
        call("reply", **{field: new}), OVER, tools=[reply]
    )
    assert (case.verdict, case.differences[0].fields, new in str(stage.report)) == (verdict, (field,), True)


def test_a_read_may_take_its_result_from_an_earlier_turn_and_the_history_is_as_it_was(stage, one):
    first = stage.store(ORDERS, prompt="First.", conversation="c").run
    stage.store(refund(), prompt="Second.", conversation="c")
    turn(one, stage.agent, prompt="Third.", conversation="c")
    case = stage.then(ORDERS, refund(), OVER)
    assert (case.verdict, case.tries[0].calls[0].result) == ("same", first.calls[0].result)
    assert one.requests[-3]["messages"] == [*first.messages, {"role": "user", "content": "Second."}]


@pytest.mark.parametrize(
    ("live_reads", "after", "verdict"), [(False, "No.", "unsure"), (False, refund(), "same"), (True, "No.", "changed")]
)
def test_a_read_without_a_record(stage, one, live_reads, after, verdict):
    case = stage.store(refund()).then(ORDERS, after, OVER, live_reads=live_reads)
    assert (case.verdict, "A-200" in str(case.tries[0].calls[0].result)) == (verdict, live_reads)


def test_a_write_gets_the_decision_that_it_got_then(stage, one, desk):
    tools = desk.tools(approval=True)
    stage.store(refund(amount=900), tools=tools)
    assert told(stage.then(refund(amount=900), tools=tools)) == ("same", [])
    go_on(one, stage.agent, stage.run, input={"order": "A-101", "amount": 90})
    case = stage.then(refund(amount=900), OVER, tools=tools, approver=lambda ctx, call: 1 / 0)
    assert (told(case), case.tries[0].calls[0].input["amount"]) == (("same", []), 90)
    assert "approvals 1 → 1" in str(stage.report)
    assert "an operator had edited it to just that" in str(
        stage.then(refund(amount=90), OVER, tools=tools).differences[0]
    )

    stage.store(refund(amount=900), tools=tools)
    stage.agent.deny(stage.run.id, stage.run.pending[0].id, by="ops", reason="Too much.")
    one.fake.add(OVER)
    stage.agent.resume(stage.run.id)
    case = stage.then(refund(amount=900), OVER, tools=tools)
    assert (case.verdict, outcomes(case.tries[0]), "Too much" in one.told()) == (
        "same",
        [("denied", "not_approved")],
        True,
    )
    assert "an operator had denied it" in str(stage.then("No.", tools=tools).differences[0])


def test_the_doubts_are_as_they_stood_then(stage, one, desk):
    lost = stage.store(refund(fails="perhaps"), conversation="c").run
    stage.store(refund("A-2"), conversation="c")
    stage.agent.settle(lost.id, lost.calls[0].id, happened=True, by="ops")
    go_on(one, stage.agent, stage.run)
    turn(one, stage.agent, TICKET, conversation="c")
    stage.then(refund("A-2"), OVER)
    assert "approvals 1 → 1" in str(stage.report)
    stage.store(refund("A-3"), conversation="d").then(refund("A-3"), OVER)
    assert "approvals 0 → 0" in str(stage.report)


def test_a_turn_that_waited_while_the_chat_went_on_starts_where_it_began(stage, one, desk):
    tools = desk.tools(approval=True)
    stage.store(prompt="First.", conversation="c", tools=tools).store(
        refund(), prompt="Second.", conversation="c", tools=tools
    )
    turn(one, stage.agent, prompt="Third.", conversation="c")
    go_on(one, stage.agent, stage.run)
    assert stage.then(refund(), OVER, tools=tools).verdict == "same"
    assert [each["content"] for each in one.requests[-2]["messages"][::2]] == ["First.", "Second."]


def test_a_turn_after_a_compaction_has_the_summary_and_its_sources(stage, one, desk, journal):
    tools = desk.tools(trust=["order"])
    agent = one.agent(tools, journal=journal, limits=Limits(context=3000))
    first, model = turn(one, agent, TICKET, prompt="Mine is A-101."), serve(one, 10**9)
    stage.store(refund(), after=talk(one, agent, 14, run=first), tools=tools).then(refund(), OVER, tools=tools)
    assert model.summaries and "Mine is" not in said(one.requests[-1])
    assert (bool(stage.report), "approvals 0 → 0" in str(stage.report)) == (True, True)


def test_no_thinking_is_sent_that_the_change_would_void(stage, one):
    stage.store(Reply(THOUGHT, LOOKUP), conversation="c").store(conversation="c")
    stage.then(OVER, model=BINDING_MODEL, system="New.")
    assert "signature" not in said(one.requests[-1])


def test_no_rate_or_cap_is_used_up_and_nobody_is_told(stage, one, desk, caplog):
    tools, events = desk.tools(rate="2/day", caps=[Cap(2)], reconcile=lambda ctx, args: 1 / 0), []
    stage.store(refund(), tools=tools)
    caplog.clear()
    case = stage.then(*[refund(), OVER] * 3, tools=tools, tries=3, on_event=lambda ctx, event: events.append(event))
    assert (case.agreeing, events, caplog.records) == (3, [], [])
    assert outcomes(turn(one, stage.agent, refund())) == [("ok", None)]


def test_a_sub_agent_is_played_and_its_tools_do_not_run(stage, one, desk):
    tools, steps = [one.agent(desk.tools()).as_tool("clerk", "Refunds.")], (refund(), "Refunded.")
    stage.store(call("clerk", prompt="Refund it."), *steps, tools=tools)
    assert stage.then(call("clerk", prompt="Please refund."), *steps, OVER, tools=tools).verdict == "same"
    assert stage.then(call("clerk", prompt="Go."), refund(amount=6), tools=tools, live_reads=True).verdict == "changed"


def test_an_external_call_gets_its_recorded_result(stage, one, desk):
    tools = desk.tools(external=True)
    stage.store(refund(), tools=tools).agent.respond(stage.run.id, stage.run.pending[0].id, "R-9", by="bank")
    case = stage.then(refund(), OVER, tools=tools)
    assert (case.verdict, case.tries[0].calls[0].result) == ("same", "R-9")


def test_a_cut_result_can_be_queried_anew(stage):
    report = [tool(lambda: [{"n": n} for n in range(9000)], name="report", description="Rows.", effect="read")]
    total = call("read_result", call_id="new", sql="SELECT count(*) AS n FROM rows")
    case = stage.store(call("report"), tools=report).then(use("new", "report"), total, OVER, tools=report)
    assert (case.verdict, case.tries[0].calls[1].result) == ("same", '{"n":9000}')


def test_the_context_is_that_of_its_day(one, journal):
    day = ["Monday"]
    agent = one.agent(journal=journal, context=lambda ctx: day[0])
    run, day[0] = turn(one, agent), "Friday"
    one.fake.add(OVER)
    agent.rehearse(run)
    assert "Monday" in one.told()


def test_tries_are_counted_and_give_pass_k(stage):
    case = stage.store(refund()).then(*[refund(), OVER] * 3, "No.", tries=4)
    assert (case.verdict, case.agreeing, len(case.tries)) == ("changed", 3, 4)
    assert [stage.report.pass_rate(k) for k in (1, 2, 4, 5)] == [0.75, 0.5, 0, None]
    assert "3 of 4 tries agree" in str(stage.report)


def test_an_outage_is_no_regression_and_ends_the_rehearsal(both, journal):
    agent = both.agent(journal=journal, client=both.client(max_retries=0))
    runs = [turn(both, agent) for _ in range(9)]
    both.fake.add(OVER, OVER)
    both.fake._then = HttpError(529)
    report = both.wait(agent.rehearse(agent.runs()))
    assert [case.verdict for case in report.cases] == ["same"] * 2 + ["unsure"] * 5
    assert ([case.run_id for case in report.cases], report.pass_rate()) == ([run.id for run in runs[:1:-1]], 1)
    assert (report.cases[-1].error.status, "API failed" in report.stopped) == (529, True)


def test_the_report_is_masked_and_its_text_stays_text(stage, desk):
    tools = desk.tools(sensitive=["order"])
    stage.store(refund("A-SECRET"), tools=tools).then(refund("B-SECRET", fails="\x1b[2J\n"), tools=tools)
    assert ("SECRET" in str(stage.report), "\x1b" in str(stage.report), "changes" in str(stage.report)) == (
        False,
        False,
        True,
    )


def test_it_says_what_the_deploy_would_strand(one, desk, journal):
    @tool(approval=True)
    def refund_v2(order: int, amount: Decimal, ctx: Context) -> None:
        """Refund."""

    agent = one.agent([*desk.tools(approval=lambda ctx, args: not args["fails"]), one.shop.order], journal=journal)
    runs = [turn(one, agent, refund()), turn(one, agent, refund(fails="perhaps"))]
    one.fake._then = "No."
    gone, stricter = ([tool(refund_v2.__wrapped__, name=name)] for name in ("refund_v2", "refund"))
    lines = [line.partition(") ")[2] for tools in (gone, stricter) for line in one.agent(tools).rehearse(runs).stranded]
    assert [line[:45] for line in lines] == [
        "waits, and its tool is gone",
        "is a write of unknown outcome, and its tool i",
        "waits, and its input no longer fits: order: e",
    ]


@pytest.mark.slow
def test_cases_that_are_done_take_little_memory(one, journal):
    agent = one.agent(journal=journal)
    run = turn(one, agent, prompt="word " * 20_000)

    def forgetful(request):
        one.fake.requests.clear()
        return OVER + " word" * 5000

    one.fake._then = forgetful
    agent.rehearse([run] * 3)
    tracemalloc.start()
    report = agent.rehearse(agent.get(run.id) for _ in range(40))
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert (held < 40 * 25_000, len(report.cases[-1].tries[0].text) > 25_000) == (True, True)


@pytest.mark.parametrize(("runs", "tries"), [([7], 1), ([], 0)])
def test_what_cannot_work_is_refused(one, runs, tries):
    with pytest.raises(DefinitionError):
        one.agent().rehearse(runs, tries=tries)


@pytest.mark.parametrize("live_reads", [False, True])
@pytest.mark.parametrize("is_inner", [False, True])
def test_an_agent_whose_mcp_servers_the_api_would_call_is_refused(stage, one, is_inner, live_reads):
    params = {"mcp_servers": [{"type": "url", "url": one.fake.url, "name": "mail"}], "betas": ["mcp-client-2025-11-20"]}
    agent = one.agent([{"type": "mcp_toolset", "mcp_server_name": "mail"}], params=params)
    agent, run = one.agent([agent.as_tool("clerk", "Mails.")]) if is_inner else agent, stage.store().run
    with pytest.raises(DefinitionError, match="mcp_servers"):
        agent.rehearse(run, live_reads=live_reads)
    assert len(one.requests) == 1


def test_the_api_fetches_pages_only_with_live_reads(stage):
    tools = [{"type": "web_fetch_20250910", "name": "web_fetch"}]
    with pytest.raises(DefinitionError, match="live_reads"):
        stage.store().then(tools=tools)
    assert stage.then(OVER, tools=tools, live_reads=True).verdict == "same"


SKILLS = {"skills": [{"type": "anthropic", "skill_id": "xlsx"}]}


@pytest.mark.parametrize(("container", "sent"), [("container_1", None), ({"id": "container_1", **SKILLS}, SKILLS)])
def test_code_does_not_run_among_the_files_of_a_real_container(stage, one, container, sent):
    tools = [{"type": "code_execution_20250825", "name": "code_execution"}]
    stage.store().then(OVER, tools=tools, params={"container": container})
    assert one.requests[-1].get("container") == sent


@pytest.mark.parametrize("live_reads", [False, True])
def test_nothing_is_prepared_for_a_write_and_no_hook_of_a_sub_agent_is_told(stage, one, desk, live_reads):
    heard, tools = [], desk.tools(approval=True, reconcile=lambda ctx, args: heard.append("reconcile"))
    spec_of(tools[-1]).prepare = lambda ctx: heard.append("prepare")
    inner = one.agent(tools, on_event=lambda *_: heard.append("event"), approver=lambda *_: heard.append("approver"))
    tools, steps = [inner.as_tool("clerk", "Refunds.")], (call("clerk", prompt="Go."), refund(fails="perhaps"))
    stage.store(*steps, tools=tools)
    stage.agent.approve(stage.run.id, stage.run.pending[0].id, by="ops")
    one.fake.add("It is unclear.", OVER)
    stage.agent.resume(stage.run.id)
    assert {"prepare", "reconcile", "event"} == set(heard)
    heard.clear()
    assert (told(stage.then(*steps, "It is unclear.", OVER, tools=tools, live_reads=live_reads)), heard) == (
        ("same", []),
        [],
    )


def test_a_write_is_not_taken_for_another_agents_read_of_the_same_name(stage, one, desk):
    namesake = tool(lambda: "30 days", name="refund", description="The rules for refunds.", effect="read")
    tools, ask = [namesake, one.agent(desk.tools()).as_tool("clerk", "Refunds.")], call("clerk", prompt="Go.")
    assert [each.kind for each in stage.store(tools=tools).then(ask, refund(), tools=tools).differences] == ["added"]
    stage.store(ask, refund(), "Refunded.", tools=tools)
    assert [each.kind for each in stage.then("No.", tools=tools).differences] == ["missing"]
    assert told(stage.then(ask, refund(), "Refunded.", OVER, tools=tools)) == ("same", [])


def decided(stage, one, *approvals, then=(OVER,)):
    run = stage.agent.get(stage.run.id)
    for waiting, is_approved in zip(run.pending, approvals, strict=True):
        (stage.agent.approve if is_approved else stage.agent.deny)(run.id, waiting.id, by="ops")
    one.fake.add(*then)
    stage.agent.resume(run.id)


@pytest.mark.parametrize("approvals", [(True, True), (False, True), (True, False), (False, False)])
@pytest.mark.parametrize("fails", ["", "surely", "perhaps"])
@pytest.mark.one_in(5)
def test_writes_that_waited_together_are_the_same_whatever_became_of_them(stage, one, desk, approvals, fails):
    tools, both = desk.tools(approval=True), [refund(fails=fails), refund("A-2")]
    decided(stage.store(both, tools=tools), one, *approvals)
    case = stage.then(both, OVER, tools=tools)
    assert (told(case), outcomes(case.tries[0])) == (("same", []), outcomes(stage.agent.get(stage.run.id)))


def test_a_write_whose_twin_was_waiting_is_the_same(stage, one, desk):
    tools = desk.tools(approval=True)
    first = stage.store(refund(), tools=tools, conversation="c").run
    assert outcomes(stage.store(refund(), tools=tools, conversation="c").run) == [("denied", "already_waiting")]
    assert told(stage.then(refund(), OVER, tools=tools)) == ("same", [])
    go_on(one, stage.agent, first)
    assert told(stage.then(refund(), OVER, tools=tools)) == ("same", [])


def test_a_sub_agent_that_had_to_wait_gets_the_decision_that_it_got_then(stage, one, desk):
    tools = [one.agent(desk.tools()).as_tool("clerk", "Refunds.", approval=True)]
    ask, reworded = call("clerk", prompt="Refund it."), call("clerk", prompt="Please refund.")
    stage.store(ask, tools=tools)
    assert told(stage.then(reworded, refund(), tools=tools)) == ("same", [])
    decided(stage, one, False, then=[ask])
    decided(stage, one, True, then=[refund(), "Refunded.", OVER])
    case = stage.then(reworded, reworded, refund(), "Refunded.", OVER, tools=tools)
    assert (told(case), outcomes(case.tries[0])) == (("same", []), [("denied", "not_approved"), ("ok", None)])


@pytest.mark.parametrize("happened", [False, True])
def test_a_write_that_was_settled_afterwards_is_unknown_as_it_was_to_the_model(stage, happened):
    run = stage.store(refund(fails="perhaps"), refund("A-2")).run
    stage.agent.settle(run.id, run.calls[0].id, happened=happened, by="ops")
    case = stage.then(refund(fails="perhaps"), refund("A-2"))
    assert (told(case), case.tries[0].calls[0].outcome) == (("same", []), "unknown")


def test_a_question_that_waits_or_was_answered_is_the_same(stage, one):
    made = []
    tools = [shipping(made)]
    stage.store(call("ship"), tools=tools)
    assert told(stage.then(call("ship"), tools=tools)) == ("same", [])
    stage.agent.respond(stage.run.id, stage.run.pending[0].id, {"boxes": 1, "insured": True}, by="ann")
    one.fake.add(OVER)
    stage.agent.resume(stage.run.id)
    case = stage.then(call("ship"), OVER, tools=tools)
    assert (told(case), case.tries[0].calls[0].result, len(made)) == (("same", []), "shipped", 1)


def test_results_are_given_as_they_were_and_a_search_is_made_anew(stage, one, desk, journal):
    agent, replies = (
        one.agent(desk.tools(), journal=journal, search=True),
        (call("search_tools", query="ticket"), TICKET),
    )
    stage.agent, stage.run = agent, turn(one, agent, *replies, refund())
    case = stage.then(*replies, refund(), search=True)
    assert told(case) == ("same", [])
    assert [each.result for each in case.tries[0].calls[:2]] == [each.result for each in stage.run.calls[:2]]


def test_a_run_that_an_outage_cut_short_cannot_show_that_a_write_is_new(stage, one, desk, journal):
    stage.agent = one.agent(desk.tools(), journal=journal, client=one.client(max_retries=0))
    one.fake.add(refund(), HttpError(529))
    stage.run = stage.agent.run("Go.")
    case = stage.then(refund(), refund("A-2"))
    assert (case.verdict, "cut short" in str(stage.report)) == ("unsure", True)
    assert stage.then(refund(amount=6)).verdict == "changed"


def test_a_run_that_is_forgotten_meanwhile_does_not_end_the_rehearsal(one, journal):
    rows = tool(lambda: [{"n": n} for n in range(9000)], name="report", description="Rows.", effect="read")
    agent = one.agent([rows], journal=journal)
    runs = [agent.get(turn(one, agent, *replies).id) for replies in ([call("report")], [])]
    agent.forget(conversation=runs[0].conversation)
    one.fake.add(OVER)
    report = agent.rehearse(runs)
    assert [(case.run_id, case.verdict) for case in report.cases] == [(runs[0].id, "unsure"), (runs[1].id, "same")]


def test_input_that_did_not_parse_is_masked_whole(stage, desk):
    tools = desk.tools(sensitive=["order"])
    case = stage.store(tools=tools).then(call("refund", INVALID_JSON="A-SECRET, 5"), OVER, tools=tools)
    assert "SECRET" not in str(parts_of(case)[2]())


def test_a_typed_answer_is_wording_unless_it_no_longer_fits(stage, one):
    class Verdict(BaseModel):
        refunded: bool

    case = stage.store(refund()).then(refund(), '{"refunded": true}', output=Verdict)
    assert (case.verdict, case.tries[0].output) == ("same", Verdict(refunded=True))
    assert [each.kind for each in stage.then(refund(), *[OVER] * 5, output=Verdict).differences] == ["ending"]
