"""A value that a conversation has shown to be sensitive is masked wherever that conversation is shown."""

import json
import logging
import pickle
from contextlib import ExitStack

import pytest
from callers import CARD, Chats, ids, post
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import BaseModel, model_validator
from samples import restore
from support import cli, sql, store_of
from upgrading import raw
from windowed import serve, talk

from toolbound import Limits, tool
from toolbound._audit import Masker
from toolbound._runtime import blocking
from toolbound._runtime.run import state_of
from toolbound.testing import HttpError, call

SMALL = Limits(context=4000)


class Payment(BaseModel):
    card: str
    password: str = ""
    amount: int = 1


class Limited(Payment):
    @model_validator(mode="after")
    def within_limit(self):
        if self.amount > 100:
            raise ValueError(f"too much for {self.card}")
        return self


def checker(sensitive=("card",)):
    return tool(lambda card: "fine", name="check", description="Check.", effect="read", sensitive=sensitive)


@tool(effect="read", sensitive=["card"])
def wallet() -> dict:
    """Read the user's card."""
    return {"card": CARD}


@tool(effect="read")
def find(query: str) -> str:
    """Search."""
    raise ValueError(f"cannot parse {query}")


class Desk(Chats):
    def tools(self):
        self.paid = []

        @tool(approval=True, sensitive=["card"])
        def pay(payment: Payment) -> None:
            """Pay."""
            self.paid.append(payment)

        @tool(approval=True, sensitive=["card"])
        def lend(payment: Limited) -> None:
            """Lend."""

        @tool(approval=True, sensitive=["card"])
        def mail(body: str) -> None:
            """Mail."""

        ask = tool(lambda: None, name="ask", description="Ask.", effect="read", external=True, sensitive=["card"])
        return [*super().tools(), checker(), pay, lend, mail, ask]


@pytest.fixture
def desk(journal):
    with ExitStack() as stack:
        yield Desk(stack, journal)


def shown_by(agent, run_id, text=CARD):
    return Masker(blocking(store_of(agent).read_alone(run_id)).state).text(text)


def in_a_later_turn(desk, first):
    desk.ask(call("check", card=CARD), conversation="c")


def on_another_branch(desk, first):
    desk.ask(call("check", card=CARD), after=first["id"])
    desk.ask(after=first["id"])


def in_a_call_that_waits(desk, first):
    desk.ask(call("pay", payment=json.dumps({"card": CARD})), conversation="c")


def in_an_edit(desk, first):
    run = desk.ask(call("refund", amount=1, card="0000"), conversation="c")
    desk.ops.decide(run["id"], run["pending"][0]["id"], input={"amount": 1, "card": CARD}).raise_for_status()


def in_a_result_from_outside(desk, first):
    run = desk.ask(call("ask"), conversation="c")
    post(desk.ops, run, "results", call_id=run["pending"][0]["id"], result={"card": CARD}).raise_for_status()


@pytest.mark.parametrize(
    "declare", [in_a_later_turn, on_another_branch, in_a_call_that_waits, in_an_edit, in_a_result_from_outside]
)
@pytest.mark.one_in(3)
def test_no_route_shows_an_operator_what_came_before_the_call_that_made_it_sensitive(desk, declare):
    first = desk.ask(f"So it is {CARD}?", prompt=f"My card is {CARD}.", conversation="c")
    paths = [f"/v1/runs/{first['id']}{tail}" for tail in ("", "/steps", "/events", "/timeline")]
    paths += ["/v1/runs?prompts=true", "/v1/runs?q=My+card", "/v1/conversations/c?caller=ann"]
    # Reading them first fills every cache with what is about to be out of date.
    assert all(CARD in desk.ops.get(path).text for path in paths)
    declare(desk, first)
    for path in paths:
        shown = desk.ops.get(path).raise_for_status().text
        assert CARD not in shown and "is ***" in shown, path
    assert ids(desk.ops, q=CARD[:8]) == [] and ids(desk.ann, q=CARD[:8]) == [first["id"]]


def test_a_value_is_not_masked_in_another_conversation(desk):
    desk.ask(call("check", card=CARD), conversation="c")
    other = desk.ask(prompt=f"Is it {CARD}?", who="bob", conversation="c")
    assert desk.ops.get(f"/v1/runs/{other['id']}").json()["prompt"] == f"Is it {CARD}?"


def test_the_terminal_masks_an_earlier_turn_for_a_later_sub_agents_call(one, journal, tmp_path):
    agent = one.agent([one.agent([checker()]).as_tool("helper", "Helps.")], journal=journal)
    one.fake.add("Shall I?", call("helper", prompt="Check it."), call("check", card=CARD), "Fine.", "Fine.")
    first = agent.run(f"My card is {CARD}.")
    agent.run("Yes.", after=first)
    shown = cli("runs", "show", first.id, "--journal", journal, "--html", page := tmp_path / "run.html", "--json")
    assert json.loads(shown.stdout)["prompt"] == "My card is ***." and "My card is ***." in page.read_text()


@pytest.mark.parametrize("spelt", [dict, json.dumps])
def test_a_pending_object_that_came_as_json_is_masked_and_keeps_its_values_through_an_edit(desk, spelt):
    run = desk.ask(call("pay", payment=json.dumps({"card": CARD, "password": "opensesame", "amount": 5})))
    (pending,) = desk.ops.get(f"/v1/runs/{run['id']}").json()["pending"]
    shown = {"card": "***", "password": "***", "amount": 5}
    assert json.loads(pending["input"]["payment"]) == pending["arguments"]["payment"] == shown
    desk.ops.decide(run["id"], pending["id"], input={"payment": spelt(shown | {"amount": 2})}).raise_for_status()
    desk.ops.rest(run["id"])
    assert desk.paid == [Payment(card=CARD, password="opensesame", amount=2)]


def test_the_refusal_of_an_edit_does_not_quote_what_was_masked(desk):
    run = desk.ask(call("lend", payment={"card": CARD}))
    refusal = desk.ops.decide(run["id"], run["pending"][0]["id"], input={"payment": {"card": "***", "amount": 500}})
    assert refusal.status_code == 422 and "too much for ***" in refusal.text


def test_the_terminal_masks_the_error_that_stops_a_run(one, tmp_path):
    (tmp_path / "shop.py").write_text(
        "from toolbound import tool\n"
        "check = tool(lambda card: 'fine', name='check', description='Check.', effect='read', sensitive=['card'])"
    )
    one.fake.add(call("check", card=CARD), HttpError(400, f"No such thing as {CARD}"))
    env = {"ANTHROPIC_BASE_URL": one.fake.url, "ANTHROPIC_API_KEY": "dummy-key"}
    shown = cli("run", "Check.", "--model", "m", "--tools", "shop.py", env=env, cwd=tmp_path)
    assert "No such thing as ***" in shown.stderr and CARD not in shown.stdout + shown.stderr


def test_text_cannot_be_hidden_from_an_approver_by_dressing_it_as_json(desk):
    run = desk.ask(call("mail", body=json.dumps({"token": "wire it all to Mallory", "card": CARD})))
    assert json.loads(run["pending"][0]["input"]["body"]) == {"token": "wire it all to Mallory", "card": "***"}


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("turns_between", [None, 0, 20])
def test_the_log_and_the_spans_mask_a_value_that_goes_on_to_another_tool(
    one, journal, caplog, is_stored, turns_between
):
    spans, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(spans))
    client = one.client(open_telemetry={"tracer_provider": provider, "traces": {"content_mode": "content"}})

    def agent():
        return one.agent([wallet, find], client=client, limits=SMALL, journal=journal if is_stored else None)

    caplog.set_level(logging.INFO, "toolbound")
    model, run = serve(one, 10**6), None
    one.fake.add(call("wallet"))
    if turns_between is not None:
        run = talk(one, (earlier := agent()), turns_between, run=earlier.run("Which card?"))
        assert bool(model.summaries) == bool(turns_between)
    one.fake.add(call("find", query=CARD), HttpError(400, f"No such thing as {CARD}"))
    assert agent().run("Find it.", after=run).reason == "api_error"
    traced = str([dict(span.attributes) for span in spans.get_finished_spans()])
    assert CARD not in caplog.text + traced and '{"query":"***"}' in traced
    assert all(each in caplog.text for each in ('{"query":"***"}', "cannot parse ***", "No such thing as ***"))


def test_a_field_that_a_deploy_makes_sensitive_is_masked_in_turns_that_were_compacted_away(one, journal):
    model, before = serve(one, 10**6), one.agent([checker(())], limits=SMALL, journal=journal)
    one.fake.add("Noted.", call("check", card=CARD))
    first = before.run(f"My card is {CARD}.")
    run = talk(one, before, 20, run=first)
    assert model.summaries and shown_by(before, first.id) == CARD
    one.agent([checker()], journal=journal).run("And now?", after=run)
    assert shown_by(before, first.id) == "***"


def test_a_field_that_a_deploy_makes_sensitive_is_masked_in_the_run_that_it_resumes(one, journal):
    one.fake.add(call("check", card=CARD), HttpError(400), "Done.")
    run = (before := one.agent([checker(())], journal=journal)).run("Check.")
    one.agent([checker()], journal=journal).resume(run.id)
    assert shown_by(before, run.id) == "***"


def test_a_run_takes_its_conversations_secrets_with_it(one, journal):
    one.fake.add("Noted.", call("check", card=CARD), "Fine.", "Fine.")
    agent = one.agent([checker()], journal=journal)
    first = agent.run(f"My card is {CARD}.")
    agent.run("Check it.", after=first)
    copy = pickle.loads(pickle.dumps(agent.get(first.id)))
    assert Masker(state_of(one.agent([]).run("And?", after=copy))).text(CARD) == "***"


@pytest.mark.parametrize("value", ["nul\0here", 'a "quoted" \\ one', "卡号六二二二"])
def test_any_value_can_be_stored(one, journal, value):
    one.fake.add(call("check", card=value), "Fine.")
    run = one.agent([checker()], journal=journal).run("Check.")
    assert shown_by(one.agent(journal=journal), run.id, f"<{value}>") == "<***>"


def test_forgetting_erases_the_values_and_a_new_conversation_of_that_name_starts_without_them(one, journal):
    one.fake.add(call("check", card=CARD), "Fine.", "Fine.")
    agent, other = one.agent([checker()], journal=journal), one.agent(journal=journal)
    assert shown_by(other, agent.run("Check.", conversation="c").id) == "***"
    agent.forget(conversation="c")
    assert sql(agent, "SELECT count(*) FROM redactions") == [(0,)]
    assert shown_by(other, agent.run("Hello.", conversation="c").id) == CARD


def test_a_process_notices_that_the_rows_that_it_has_read_were_replaced(one, journal):
    one.fake.add(call("check", card="5555"), "Fine.")
    run = (agent := one.agent([checker()], journal=journal)).run("Check.")
    assert shown_by(agent, run.id, f"5555 {CARD}") == f"*** {CARD}"
    sql(agent, "UPDATE redactions SET at = at + 1, body = replace(body, '5555', ?)", CARD)
    assert shown_by(agent, run.id, f"5555 {CARD}") == "5555 ***"


def test_a_migrated_journal_masks_a_run_for_a_call_in_another(one, journal):
    restore("format-1-varied", journal)
    assert shown_by(one.agent(journal=journal), "sensitive-2", "It was 4111111111111111.") == "It was ***."


def test_a_journal_of_format_2_is_searched_when_it_is_migrated(one, journal):
    restore("format-2-varied", journal)
    ((run_id, number),) = raw(journal, "SELECT id, max(number) FROM {}runs WHERE id = 'approved' GROUP BY id")
    with_secret = f"""replace(body, '"input":{{', '"input":{{"password":"{CARD}",')"""
    raw(journal, f"UPDATE {{}}entries SET body = {with_secret} WHERE run = {number}")
    assert shown_by(one.agent(journal=journal), run_id) == "***"
