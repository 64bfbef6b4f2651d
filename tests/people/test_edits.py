import json

import pytest
from shopping import (
    CODE,
    CONTAINER,
    FROM_CODE,
    RAN_CODE,
    RUNS_CODE,
    Desk,
    chat,
    late_results,
)
from support import FOUND, SEARCH, SEARCHING, cli, outcomes
from windowed import said

from toolbound import DefinitionError, Tool, tool
from toolbound.testing import HttpError, Reply, call

ASKED, EDITED = {"order": 7, "amount": 500, "card": "6222-1111"}, {"order": 7, "amount": 300, "card": "6222-2222"}
REFUND = call("refund", order=7)


@pytest.fixture
def desk():
    return Desk()


def waiting(harness, journal, desk, *then):
    harness.fake.add(call("refund", **ASKED), *then)
    agent = harness.agent(desk.tools, journal=journal)
    run = harness.ask(agent, conversation="c")
    return agent, run, run.pending[0].id


def test_the_edited_input_runs_and_the_record_has_both(both, journal, desk):
    agent, run, call_id = waiting(both, journal, desk, "Refunded.")
    both.wait(agent.approve(run.id, call_id, by="operator", input=EDITED))
    run = both.resume(agent, run)
    assert desk.refunds == [(7, 300)] and (run.calls[0].asked, run.calls[0].input) == (ASKED, EDITED)
    assert both.requests[-1]["messages"][1]["content"][0]["input"] == ASKED and '\\"amount\\":300' in both.told()
    for shown in (
        str(run.verify()),
        *(cli("runs", "show", run.id, "--journal", journal, *f).stdout for f in ([], ["--json"])),
    ):
        assert "500" in shown and "300" in shown and "6222-" not in shown
    assert run.verify().ok


@pytest.mark.parametrize("wrong", [{"order": "seven"}, {}, {"order": 7, "amount": float("nan")}, "300", [1]])
def test_an_invalid_input_is_refused_at_once_and_the_call_still_waits(both, journal, desk, wrong):
    agent, run, call_id = waiting(both, journal, desk)
    with pytest.raises(DefinitionError):
        both.wait(agent.approve(run.id, call_id, by="operator", input=wrong))
    assert both.wait(agent.get(run.id)).pending == run.pending


@pytest.mark.parametrize(
    ("edit", "cause"), [({"order": "seven"}, "invalid_input"), ({"order": 7, "amount": 5000}, "not_authorized")]
)
def test_an_edit_that_the_guard_refuses_is_taken_back_and_the_call_waits_again(one, journal, desk, edit, cause):
    agent, run, call_id = waiting(one, journal, desk, "Done.")
    one.agent([], journal=journal).approve(run.id, call_id, by="operator", input=edit)
    (again,) = one.resume(agent, run).pending
    assert (again.input, again.asked, desk.refunds) == (run.pending[0].input, None, []) and cause in again.cause
    assert agent.get(run.id).pending == [again]
    agent.approve(run.id, call_id, by="operator", input=EDITED)
    (done,) = one.resume(agent, run).calls
    assert (done.outcome, done.input, done.cause, len(desk.refunds)) == ("ok", EDITED, None, 1)


@pytest.mark.parametrize("by_history", [False, True])
@pytest.mark.parametrize(("again", "reason"), [(EDITED, "repeated_write"), (ASKED, "approval_required")])
def test_it_is_the_edited_write_that_was_made(one, journal, desk, by_history, again, reason):
    agent, run, call_id = waiting(one, journal, desk, HttpError(404), call("refund", **again))
    agent.approve(run.id, call_id, by="operator", input=EDITED)
    run = one.resume(agent, run)
    place = {"history": json.loads(said(run.messages))} if by_history else {"conversation": "c"}
    assert outcomes(one.ask(agent, **place)) == [("pending", reason)]


def test_an_edit_reaches_the_model_after_the_chat_has_gone_on(one, journal, desk):
    agent, run, call_id = waiting(one, journal, desk, "Wait.", "Refunded.")
    one.ask(agent, conversation="c")
    agent.approve(run.id, call_id, by="operator", input=EDITED)
    one.resume(agent, run)
    assert late_results(one.requests[-1]) and "changed its input" in said(one.requests[-1])
    assert one.requests[-1]["messages"][-2]["content"][0]["input"] == EDITED


@pytest.mark.parametrize(
    ("answer", "outcome", "made"),
    [
        (EDITED, ("ok", None), [(7, 300)]),
        (ASKED, ("ok", None), [(7, 500)]),
        (EDITED | {"amount": 5000}, ("denied", "not_authorized"), []),
        ({"order": "seven"}, ("invalid", "invalid_input"), []),
        (EDITED | {"approved": False}, ("denied", "not_approved"), []),
        ({}, ("denied", "not_approved"), []),
    ],
)
def test_an_approver_may_edit_too(both, desk, answer, outcome, made):
    asked = []
    run = both.play(
        call("refund", **ASKED), "Done.", tools=[desk.refund], approver=lambda ctx, c: asked.append(c) or answer
    )
    is_refused_edit = outcome[1] in ("not_authorized", "invalid_input")
    assert (outcomes(run), desk.refunds, len(asked)) == ([outcome], made, 1 + is_refused_edit)


def test_the_model_hears_of_an_edit_before_it_answers_although_a_server_call_is_open(one, journal, desk):
    agent = one.agent([*desk.tools, SEARCH], journal=journal)
    run = chat(one, agent, [SEARCHING, REFUND])
    agent.approve(run.id, run.pending[0].id, by="ann", input={"order": 7, "amount": 321})
    one.fake.add([FOUND, "Refunded 321."])
    assert one.resume(agent, run).status == "answered" and desk.refunds == [(7, 321)]
    assert "321" in said(one.requests[-1].results) and not one.fake.rejections


@pytest.mark.parametrize("turns", [0, 1])
def test_the_edited_amount_is_a_source_for_the_answer(one, journal, desk, turns):
    agent = one.agent(desk.tools, journal=journal)
    run = chat(one, agent, REFUND, prompt="退款 500")
    for _ in range(turns):
        chat(one, agent, "Wait.")
    agent.approve(run.id, run.pending[0].id, by="ann", input={"order": 7, "amount": 300})
    one.fake.add("已退 300 元。")
    assert one.resume(agent, run).verify().unsupported == []


def test_a_sensitive_value_from_an_edit_is_masked_in_later_runs(one, journal, desk):
    agent = one.agent(desk.tools, journal=journal)
    run = chat(one, agent, call("refund", order=7, card="6222-1111"))
    agent.approve(run.id, run.pending[0].id, by="ann", input={"order": 7, "card": "6222-2222"})
    one.fake.add("Refunded.")
    one.resume(agent, run)
    later = chat(one, agent, "It went to 6222-2222, not to 6222-1111.")
    shown = cli("runs", "show", later.id, "--journal", journal, "--json").stdout
    assert "It went to" in shown and "6222-" not in shown


def test_the_timeline_shows_each_approver_with_their_own_edit(one, journal, desk):
    agent = one.agent(desk.tools, journal=journal)
    first, second = chat(one, agent, REFUND), chat(one, agent, call("refund", order=8))
    agent.approve(second.id, second.pending[0].id, by="ann", input={"order": 7})
    agent.approve(first.id, first.pending[0].id, by="ann")
    one.fake.add("Done.", "Done.")
    one.resume(agent, first)
    assert outcomes(one.resume(agent, second)) == [("pending", "repeated_write")]
    agent.approve(second.id, second.pending[0].id, by="bob", input={"order": 9})
    shown = json.loads(cli("runs", "show", second.id, "--journal", journal, "--json").stdout)
    edits = [(step["by"], step["input"]) for step in shown["steps"] if step["kind"] == "decision"]
    assert edits == [("ann", {"order": 7}), ("bob", {"order": 9})]


def test_an_approver_that_refuses_with_a_dict_still_refuses(one):
    made = []
    schema = {"type": "object", "properties": {"only": {"type": "string"}}}
    definition = {"name": "wipe", "description": "Wipe the data.", "input_schema": schema}
    wipe = Tool.from_schema(definition, lambda input: made.append(input), approval=True)
    one.play(call("wipe", only="drafts"), "Done.", tools=[wipe], approver=lambda ctx, call: {"approved": False})
    assert not made


def test_a_history_shows_the_edit_that_a_result_has_carried(one, journal, desk):
    agent = one.agent([*desk.tools, SEARCH], journal=journal)
    run = chat(one, agent, [SEARCHING, REFUND])
    agent.approve(run.id, run.pending[0].id, by="ann", input=EDITED)
    one.fake.add(HttpError(404), call("refund", **EDITED))
    history = json.loads(said(one.resume(agent, run).messages))
    assert outcomes(one.ask(agent, history=history)) == [("pending", "repeated_write")]


def test_the_model_answers_again_if_only_its_code_got_the_result_of_an_edited_call(one, journal):
    refund = tool(
        lambda amount: "done", name="refund", description="Refund.", approval=True, allowed_callers=[CODE["type"]]
    )
    agent = one.agent([refund, CODE], journal=journal)
    run = chat(one, agent, Reply(RUNS_CODE, call("refund", amount=500) | FROM_CODE, container=CONTAINER))
    agent.approve(run.id, run.pending[0].id, by="ann", input={"amount": 321})
    one.fake.add([RAN_CODE, "Refunded 500."], "Refunded 321.")
    assert one.resume(agent, run).text == "Refunded 321." and "321" in said(one.requests[-1]["messages"][-1])
    assert one.requests[-2].results[0]["content"] == "done"


@pytest.mark.parametrize(
    ("method", "arguments"),
    [("approve", {}), ("deny", {}), ("respond", {"result": "x"}), ("settle", {"happened": True})],
)
def test_a_call_in_place_of_its_id_gets_a_clear_error(one, journal, desk, method, arguments):
    agent, run, _ = waiting(one, journal, desk)
    with pytest.raises(DefinitionError, match=r"such as call\.id, not a Call"):
        getattr(agent, method)(run.id, run.pending[0], by="ann", **arguments)


@pytest.mark.parametrize("is_passed", [False, True])
@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize(("order", "reason"), [(8, "repeated_write"), (7, "approval_required")])
def test_the_messages_of_a_run_that_waits_again_show_the_edit(one, journal, order, reason, is_external, is_passed):
    ship = tool(lambda order: "shipped", name="ship", description="Ship.", approval=True, external=is_external)
    agent = one.agent([ship, Desk().refund], journal=journal)
    one.fake.add([call("ship", order=7), REFUND])
    run = one.ask(agent, conversation="c")
    agent.approve(run.id, run.pending[0].id, by="operator", input={"order": 8})
    run = agent.resume(run.id)
    if is_passed:
        one.fake.add(HttpError(404))
        run = one.ask(agent, conversation="c")
    assert json.dumps(run.messages).count("The approver changed the input") == 1
    one.fake.add(call("ship", order=order))
    # In its own run's messages, a write that is out has an unknown outcome.
    expected = "earlier_unknown" if is_external and not is_passed else reason
    assert outcomes(one.ask(agent, history=run.messages)) == [("pending", expected)]
