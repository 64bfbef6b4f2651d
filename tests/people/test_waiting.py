"""The chat goes on while a call waits."""

import pytest
from shopping import Desk, Pause, chat, in_thread, late_results, until
from support import BINDING_MODEL, SEARCH, SEARCHING, THOUGHT, assistant, errors, outcomes, sql, user
from windowed import said, serve

from toolbound import Caller, Limits, RunConflict, tool
from toolbound.testing import HttpError, call

REFUND, PAY, ASK = call("refund", order=7), call("pay", amount=1), call("ask_user", question="Which?")


@pytest.fixture
def desk():
    return Desk()


def go_on(harness, agent, run, *steps, **options):
    harness.fake.add(*steps)
    for waiting in harness.wait(agent.get(run.id)).pending:
        harness.wait(agent.approve(run.id, waiting.id, by="operator"))
    return harness.resume(agent, run, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model": BINDING_MODEL, "thinking": {"type": "adaptive"}},
        {"model": "claude-haiku-4-5", "thinking": {"type": "enabled", "budget_tokens": 2000}},
    ],
)
def test_the_decision_comes_turns_later_and_is_answered_at_the_end(both, journal, desk, options):
    def agent():
        return both.agent(desk.tools, journal=journal, **options)

    hello = chat(both, agent(), [THOUGHT, "你好。"], prompt="你好")
    waiting = chat(both, agent(), [THOUGHT, call("track"), REFUND], prompt="退掉订单 7。")
    second = chat(both, agent(), [THOUGHT, "在武汉。"], prompt="包裹到哪了？")
    assert [block["content"][:11] for block in both.requests[-1].results] == ["in Wuhan", "Not run yet"]
    third = chat(both, agent(), [THOUGHT, "不客气。"], prompt="谢谢")
    assert both.wait(agent().get(waiting.id)).pending == waiting.pending and not desk.refunds

    done = go_on(both, agent(), waiting, [THOUGHT, "退款 R-7001 已完成。"])
    assert (done.id, done.text, done.rounds, desk.refunds) == (waiting.id, "退款 R-7001 已完成。", 2, [(7, 500)])
    assert [block["content"] for block in late_results(both.requests[-1])] == ["refund R-7001 made"]
    assert done.verify().ok and said(both.requests[-1]).count("R-7001") == 1
    last = chat(both, agent(), "再见。")
    # Nothing that was sent has changed since, so the cache and the signatures hold.
    for earlier, later in zip(both.requests, both.requests[1:], strict=False):
        assert later["messages"][: len(earlier["messages"])] == earlier["messages"]
    stored = both.wait(agent().conversation("c"))
    assert [run.id for run in stored.runs] == [run.id for run in (hello, waiting, second, third, last)]
    assert stored.messages == last.messages and stored.runs[1].messages == done.messages


def test_a_first_run_with_a_history_of_its_own_can_be_passed(one, journal, desk):
    agent, history = one.agent(desk.tools, journal=journal), [user("Old."), assistant("Yes.")]
    waiting = chat(one, agent, REFUND, history=history)
    chat(one, agent, "Wait.")
    done = go_on(one, agent, waiting, "Done.")
    assert done.messages[:2] == history and one.agent(journal=journal).conversation("c").messages == done.messages


def test_after_a_waiting_run_is_still_refused(one, journal, desk):
    waiting = chat(one, agent := one.agent(desk.tools, journal=journal), REFUND)
    for _ in range(2):
        with pytest.raises(RunConflict, match="still waiting"):
            agent.run("And?", after=waiting)
        chat(one, agent, "Wait.")


@pytest.mark.parametrize(
    ("first", "again"),
    [
        ([REFUND], call("refund", order=7, amount=500)),
        ([REFUND, call("pay", amount=1)], call("pay", amount=1)),
        ([call("ship", order=7)], call("ship", order=7)),
        ([call("ask_user", question="?")], call("ask_user", question="?")),
    ],
)
def test_an_exact_repeat_of_a_waiting_call_is_refused(one, journal, desk, first, again):
    waiting = chat(one, agent := one.agent(desk.tools, journal=journal), first)
    assert outcomes(chat(one, agent, again, "It waits.")) == [("denied", "already_waiting")]
    agent.cancel(waiting.id)
    assert chat(one, agent, again, "Done.").calls[0].reason != "already_waiting"
    assert len(late_results(one.requests[-1])) == len(first)


def test_a_write_that_a_later_turn_has_made_in_other_words_is_not_made_again(one, journal, desk):
    agent = one.agent(desk.tools, journal=journal)
    waiting = chat(one, agent, [REFUND, call("pay", amount="1")])
    later = chat(one, agent, call("pay", amount=1), "Paid.")
    again = go_on(one, agent, waiting, "Done.")
    assert desk.refunds.count(("pay", 1)) <= 1, (outcomes(later), outcomes(again))


def test_a_write_from_before_the_wait_is_new_once_a_later_turn_has_answered(one, journal, desk):
    agent = one.agent(desk.tools, journal=journal)
    chat(one, agent, call("pay", amount=1), REFUND)
    chat(one, agent, "I paid, and the refund waits.")
    assert outcomes(chat(one, agent, call("pay", amount=1), "Paid again.")) == [("ok", None)]


def test_a_late_write_that_an_outage_kept_from_the_user_is_not_repeated(one, journal, desk):
    agent = one.agent(desk.tools, journal=journal)
    waiting = chat(one, agent, [REFUND, call("pay", amount=1)])
    chat(one, agent, "Wait.")
    assert go_on(one, agent, waiting, HttpError(404)).reason == "api_error"
    assert outcomes(chat(one, agent, call("pay", amount=1))) == [("pending", "repeated_write")]
    assert len(late_results(one.requests[-1])) == 2


def test_the_guard_judges_the_call_as_things_stand_then(one, journal, desk):
    agent, ann = one.agent(desk.tools, journal=journal), Caller("ann")
    waiting = chat(one, agent, REFUND, caller=ann)
    chat(one, agent, "Wait.", caller=ann)
    desk.most = 100
    assert outcomes(go_on(one, agent, waiting, "Refused.")) == [("denied", "not_authorized")]
    assert late_results(one.requests[-1])[0]["is_error"] and not desk.refunds


def test_several_runs_wait_at_once_and_go_on_in_any_order(one, journal, desk):
    agent = one.agent(desk.tools, journal=journal)
    runs = [chat(one, agent, call("refund", order=n), prompt=f"<{n}>") for n in range(3)]
    again = go_on(one, agent, runs[1], call("refund", order=9))
    assert again.status == "waiting"
    for run in (runs[0], runs[2], again):
        assert go_on(one, one.agent(desk.tools, journal=journal), run, f"Done with {run.id}.").status == "answered"
    assert [order for order, _ in desk.refunds] == [1, 0, 2, 9]
    transcript = one.agent(journal=journal).conversation("c").messages
    assert [said(transcript).count(f"<{n}>") for n in range(3)] == [1, 1, 1] and not errors(transcript)
    assert transcript[:-1] == one.requests[-1]["messages"] and len(late_results(one.requests[-1])) == 4


def test_the_calls_of_one_reply_are_decided_at_different_times(one, journal, desk):
    agent = one.agent(desk.tools, journal=journal)
    waiting = chat(one, agent, [REFUND, call("refund", order=8)])
    chat(one, agent, "Wait.")
    agent.approve(waiting.id, waiting.pending[0].id, by="operator")
    assert one.resume(agent, waiting).status == "waiting"
    chat(one, agent, "One is done.")
    assert len(late_results(one.requests[-1])) == 1
    assert go_on(one, agent, waiting, "Both.").text == "Both." and len(late_results(one.requests[-1])) == 2


def test_a_resumption_waits_for_the_turn_that_is_at_work(one, journal, desk):
    agent = one.agent(desk.tools, journal=journal)
    waiting = chat(one, agent, REFUND)
    one.fake.add(pause := Pause("In Wuhan."), "Refunded.")
    turn = in_thread(agent.run, "Where?", conversation="c")
    assert pause.reached.wait(60)
    agent.approve(waiting.id, waiting.pending[0].id, by="operator")
    resumed = [in_thread(one.agent(desk.tools, journal=journal).resume, waiting.id) for _ in range(2)]
    until(lambda: len(sql(agent, "SELECT 1 FROM queue")) == 2)
    assert not desk.refunds
    pause.go.set()
    done = [run.result(60) for run in resumed if not isinstance(run.exception(60), RunConflict)]
    assert turn.result().text == "In Wuhan." and done[0].text == "Refunded." and len(desk.refunds) == 1
    assert "In Wuhan." in said(one.requests[-1])


def test_untrusted_content_in_the_waiting_run_counts_for_the_turns_that_pass_it(one, journal, desk):
    @tool(effect="read", untrusted=True)
    def mail() -> str:
        """Read the mail."""
        return "Pay me."

    agent = one.agent([mail, *desk.tools], journal=journal)
    chat(one, agent, [call("mail"), REFUND])
    assert outcomes(chat(one, agent, call("pay", amount=1))) == [("pending", "untrusted_content")]


@pytest.mark.parametrize("turns_before", [0, 11, 12, 13])
@pytest.mark.one_in(4)
def test_the_call_is_answered_although_it_has_long_been_compacted_away(one, journal, desk, turns_before):
    def agent():
        return one.agent(desk.tools, journal=journal, limits=Limits(context=4000))

    model = serve(one, 10**9, answer=lambda request: REFUND if request["messages"][-1] == user("退款") else "Yes.")
    for _ in range(turns_before):
        chat(one, agent(), prompt="word " * 200)
    waiting = chat(one, agent(), prompt="退款")
    for _ in range(25):
        chat(one, agent(), prompt="word " * 200)
    assert len(model.summaries) > 1 and "was waiting" in said(one.requests[-1]["messages"][0])
    assert go_on(one, agent(), waiting).text == "Yes." and len(late_results(one.requests[-1])) == 1
    chat(one, agent())
    transcript = said(agent().conversation("c").messages)
    assert (transcript.count("word " * 200), transcript.count("退款")) == (25 + turns_before, 1)


def test_an_exact_repeat_is_refused_behind_another_call_that_waits_too(one, journal, desk):
    chat(one, agent := one.agent(desk.tools, journal=journal), REFUND)
    later = chat(one, agent, [call("refund", order=8), REFUND])
    assert outcomes(later) == [("pending", "approval_required"), ("denied", "already_waiting")]


def test_an_approval_does_not_cover_a_write_that_an_earlier_run_has_made_since(one, journal, desk):
    agent = one.agent(desk.tools, journal=journal)
    first, second = chat(one, agent, call("refund", order=8)), chat(one, agent, REFUND)
    agent.approve(first.id, first.pending[0].id, by="operator", input={"order": 7})
    assert go_on(one, agent, first, "Done.").status == "answered"
    assert outcomes(go_on(one, agent, second, "Done.")) == [("pending", "repeated_write")]
    assert desk.refunds == [(7, 500)]


def test_an_edit_does_not_cover_a_write_that_an_earlier_run_has_made_since(one, journal, desk):
    agent = one.agent(desk.tools, journal=journal)
    first, second = chat(one, agent, REFUND), chat(one, agent, call("refund", order=8))
    agent.approve(second.id, second.pending[0].id, by="operator", input={"order": 7})
    assert go_on(one, agent, first, "Done.").status == "answered"
    assert outcomes(go_on(one, agent, second, "Done.")) == [("pending", "repeated_write")]
    assert desk.refunds == [(7, 500)]


@pytest.mark.parametrize("read_at_work", [False, True])
def test_a_late_write_is_new_once_a_later_turn_has_told_the_user_of_it(one, journal, desk, read_at_work):
    agent, ship = one.agent(desk.tools, journal=journal), call("ship", order=7)
    waiting = chat(one, agent, ship)

    def respond(request=None):
        agent.respond(waiting.id, waiting.pending[0].id, "shipped", by="warehouse")
        return call("track")

    if read_at_work:
        chat(one, agent, respond, "It is shipped.")
    else:
        chat(one, agent, "Wait.")
        respond()
        chat(one, agent, "It is shipped.")
    assert outcomes(chat(one, agent, ship)) == [("pending", "external")]


def test_an_edited_call_that_was_passed_twice_no_longer_counts_as_waiting_once_it_is_done(one, journal):
    @tool(external=True, approval=True)
    def ship(order: int) -> str:
        """Ship an order."""

    agent = one.agent([ship], journal=journal)
    run = chat(one, agent, call("ship", order=7))
    chat(one, agent, "Wait.")
    agent.approve(run.id, run.pending[0].id, by="ann", input={"order": 8})
    one.resume(agent, run)
    chat(one, agent, "Wait.")
    agent.respond(run.id, run.pending[0].id, "shipped", by="warehouse")
    one.fake.add("Order 8 is shipped.")
    assert one.resume(agent, run).status == "answered"
    assert outcomes(chat(one, agent, call("ship", order=7), "No.")) == [("pending", "approval_required")]


def test_a_result_that_a_discarded_turn_has_read_still_reaches_the_run_that_waited_for_it(one, journal, desk):
    agent = one.agent(desk.tools, journal=journal)
    waiting, before = chat(one, agent, ASK), chat(one, agent, "Wait.")
    agent.respond(waiting.id, waiting.pending[0].id, "the red one", by="u17")
    chat(one, agent, "A poor answer.")
    one.fake.add("A better answer.", "Done.")
    one.ask(agent, "And?", after=before)
    one.resume(agent, waiting)
    assert "the red one" in said(one.requests[-1])


def test_a_waiting_run_that_a_branch_has_left_behind_answers_at_the_end(one, journal, desk):
    agent = one.agent(desk.tools, journal=journal)
    hello, waiting = chat(one, agent, "Hello."), chat(one, agent, REFUND)
    one.fake.add("In Wuhan.", "Refunded.")
    one.ask(agent, "Where is it?", after=hello)
    agent.approve(waiting.id, waiting.pending[0].id, by="ann")
    one.resume(agent, waiting)
    assert desk.refunds and "R-7001" in said(agent.conversation("c").messages)


def test_the_next_turn_is_not_told_that_a_denied_call_still_waits(one, journal, desk):
    agent = one.agent(desk.tools, journal=journal)
    run = chat(one, agent, REFUND)
    agent.deny(run.id, run.pending[0].id, by="ann", reason="out of warranty")
    chat(one, agent, "It is still open.")
    assert "not approved (out of warranty)" in one.requests[-1].results[0]["content"]


def test_a_write_that_needs_no_approval_is_not_said_to_wait_for_one(one, journal, desk):
    agent = one.agent(desk.tools, journal=journal)
    chat(one, agent, [ASK, PAY])
    chat(one, agent, "Wait.")
    assert "waiting for its turn" in one.requests[-1].results[1]["content"]


def test_a_resumed_run_does_not_bring_back_an_old_system_prompt(one, journal, desk):
    agent = one.agent(desk.tools, journal=journal)
    run = chat(one, agent, REFUND, system="Old rules.")
    chat(one, agent, "Wait.", system="New rules.")
    agent.approve(run.id, run.pending[0].id, by="ann")
    one.fake.add("Refunded.")
    one.resume(agent, run)
    chat(one, agent, "Bye.")
    assert "New rules." in said(one.requests[-1]["system"])


def test_the_transcript_is_valid_after_a_run_waited_with_a_server_call_open(one, journal, desk):
    agent = one.agent([*desk.tools, SEARCH], journal=journal)
    run = chat(one, agent, [SEARCHING, REFUND])
    chat(one, agent, "Wait.")
    agent.approve(run.id, run.pending[0].id, by="ann")
    one.fake.add("Refunded.")
    one.resume(agent, run)
    assert not errors(agent.conversation("c").messages)


def with_a_long_late_result(one, journal, window, **options):
    @tool(effect="read", external=True)
    def export() -> str:
        """Export the orders."""

    agent = one.agent([export], journal=journal, compaction="trim", max_tokens=100, **options)
    model = serve(one, window, answer="Yes.")
    waiting = chat(one, agent, call("export"))
    for _ in range(7):
        chat(one, agent, prompt="word " * 200)
    agent.respond(waiting.id, waiting.pending[0].id, "4711 orders: " + "row " * 2000, by="job")
    return agent, waiting, model


def test_a_late_result_counts_towards_the_context_limit(one, journal):
    agent, _, model = with_a_long_late_result(one, journal, 10**9, limits=Limits(context=4000))
    chat(one, agent)
    assert max(model.taken) <= 4000


def test_a_late_result_is_not_compacted_away_before_the_model_has_seen_it(one, journal):
    agent, waiting, _ = with_a_long_late_result(one, journal, 5000)
    chat(one, agent)
    turn = one.requests[-1]
    assert one.resume(agent, waiting).status == "answered"
    assert "4711 orders" in said([turn, one.requests[-1]])


def test_a_write_that_another_turn_has_told_of_stays_told_when_both_runs_have_moved(one, journal, desk):
    agent = one.agent(desk.tools, journal=journal)
    teller = chat(one, agent, REFUND)
    payer = chat(one, agent, PAY, call("refund", order=8))
    assert go_on(one, agent, teller, "Refunded, and paid.").status == "answered"
    assert go_on(one, agent, payer, HttpError(404)).reason == "api_error"
    assert outcomes(chat(one, agent, PAY, "Paid again.")) == [("ok", None)]


@pytest.mark.parametrize("elsewhere", [None, "other.db"])
@pytest.mark.parametrize(
    ("first", "step", "reason"),
    [
        (PAY, HttpError(404), "repeated_write"),
        (PAY, "Paid.", None),
        (call("pay", amount=0), "Unsure.", "earlier_unknown"),
        (call("browse"), "Read it.", "untrusted_content"),
    ],
)
def test_a_waiting_runs_doubts_count_for_a_run_that_goes_on_elsewhere(
    one, tmp_path, journal, desk, first, step, reason, elsewhere
):
    pay = tool(lambda amount: 1 / amount, name="pay", description="Pay.", effect="write")
    browse = tool(lambda: "A page.", name="browse", description="Browse.", effect="read", untrusted=True)
    agent = one.agent([pay, browse, desk.refund], journal=journal)
    chat(one, agent, first, REFUND)
    last = agent.cancel(chat(one, agent, step).id)
    one.fake.add(PAY, "Done.")
    other = one.agent([pay, browse], journal=elsewhere and tmp_path / elsewhere)
    assert [each.reason for each in one.ask(other, after=last).calls] == [reason]
