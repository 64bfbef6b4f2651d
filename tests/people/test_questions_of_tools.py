"""A tool that has a question waits for its answer, and one whose headers cannot be made spends no approval."""

import pytest
from desk import OK, go_on, turn, waits_for
from support import outcomes

from toolbound import Cap, DefinitionError, Limits, PermissionDenied, RunConflict, tool
from toolbound._core.errors import Question
from toolbound._tools.context import Context, answer_to_question, prepared
from toolbound._tools.headers import preparing, without_values
from toolbound._tools.tool import spec_of
from toolbound.testing import call

SCHEMA = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
DROP = call("drop")


def dropping(made, **options):
    @tool(**options)
    def drop(ctx: Context) -> str:
        """Drop the table."""
        if not (answer := answer_to_question(ctx)):
            raise Question("Nobody could be asked.", question={"message": "Sure?", "schema": SCHEMA}, resume="step 2")
        made.append(answer)
        return "dropped"

    return drop


def finish(one, agent, run):
    one.fake.add("Over.")
    return one.resume(agent, run)


@pytest.mark.parametrize("effect", ["read", "write", "idempotent"])
@pytest.mark.parametrize("chats_on", [False, True])
@pytest.mark.one_in(5)
def test_the_answer_goes_back_to_the_tool_in_another_process(both, journal, effect, chats_on):
    made = []

    def agent():
        return both.agent([dropping(made, effect=effect, approval=True)], journal=journal)

    run = go_on(both, agent(), turn(both, agent(), DROP, conversation="c"))
    assert (waits_for(run), run.pending[0].question) == (
        [("external",)],
        {"message": "Sure?", "schema": SCHEMA, "url": None},
    )
    if chats_on:
        assert outcomes(turn(both, agent(), DROP, conversation="c")) == [("denied", "already_waiting")]
    with pytest.raises(DefinitionError, match=r"still waits(.|\n)*sure"):
        both.wait(agent().respond(run.id, run.pending[0].id, {}, by="ann"))
    both.wait(agent().respond(run.id, run.pending[0].id, {"sure": True}, by="ann"))
    with pytest.raises(RunConflict):
        both.wait(agent().respond(run.id, run.pending[0].id, {"sure": False}, by="bob"))
    run = finish(both, agent(), run)
    assert (outcomes(run), made, run.verify().ok) == ([OK], [("step 2", {"sure": True}, False)], True)


def test_with_nobody_to_ask_it_fails(one):
    run = turn(one, one.agent([dropping([])]), DROP)
    assert (outcomes(run), run.calls[0].result) == ([("failed", "tool_error")], "Nobody could be asked.")


@pytest.mark.parametrize("ending", ["cancel", "expire"])
def test_a_write_that_only_asked_is_not_unknown_and_uses_no_cap(one, journal, ending):
    agent = one.agent([dropping([], caps=[Cap(1)])], journal=journal)
    run = turn(one, agent, DROP, limits=Limits(wait=1e-6 if ending == "expire" else None))
    run = agent.cancel(run.id) if ending == "cancel" else agent.get(run.id)
    assert outcomes(run) == [("not_run", "cancelled") if ending == "cancel" else ("denied", "expired")]
    assert waits_for(turn(one, agent, DROP)) == [("external",)]


@pytest.mark.parametrize("is_inside", [False, True])
def test_headers_that_cannot_be_made_spend_no_approval(one, journal, is_inside):
    sent, tokens = [], [{"Authorization": "Bearer abc"}]

    @tool(approval=True)
    def pay(ctx: Context) -> None:
        """Pay."""
        sent.append(prepared(ctx))

    spec_of(pay).prepare = preparing(lambda ctx: tokens[1])
    agent = one.agent([one.agent([pay]).as_tool("clerk", "Pays.") if is_inside else pay], journal=journal)
    run = turn(one, agent, *[call("clerk", prompt="Pay.")] * is_inside, call("pay"))
    agent.approve(run.id, run.pending[0].id, by="ops")
    run = one.resume(agent, run)
    assert (run.reason, run.error.type, sent, run.pending) == ("api_error", "setup_error", [], [])
    tokens *= 2
    one.fake.add(*["Over."] * is_inside)
    assert (finish(one, agent, run).status, sent) == ("answered", tokens[:1])


@pytest.mark.parametrize(
    ("error", "reason"), [(KeyError("secret"), "guard_error"), (PermissionDenied("Log in."), "not_authorized")]
)
def test_without_an_approval_at_stake_the_call_is_denied(one, error, reason):
    async def headers(ctx):
        raise error

    pay = tool(lambda: 1 / 0, name="pay", description="Pay.")
    spec_of(pay).prepare = preparing(headers)
    assert (outcomes(turn(one, one.agent([pay]), call("pay"))), "secret" in one.told()) == ([("denied", reason)], False)


def test_only_credentials_are_masked_in_what_comes_back():
    headers = {
        "Authorization": "Bearer a/b+c1",
        "Cookie": "sid=0123456789",
        "X-Tenant": "acme",
        "Accept": "application/json",
    }
    said = "a/b+c1 a\\/b+c1 a%2Fb%2Bc1 0123456789 acme application/json"
    assert without_values(said, headers) == "*** *** *** *** acme application/json"
