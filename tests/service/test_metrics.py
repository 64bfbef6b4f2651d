"""The metrics of calls and notices."""

from callers import CALLERS, post
from prometheus_client.parser import text_string_to_metric_families
from serving import Api, in_thread, until
from support import MODEL, sql

from toolbound import AsyncAgent
from toolbound.service import create_app
from toolbound.testing import call


def samples(api, name):
    families = text_string_to_metric_families(api.get("/metrics").text)
    found = (sample for family in families for sample in family.samples if sample.name == name)
    return {(sample.labels.get("tool"), sample.labels.get("outcome")): sample.value for sample in found}


def test_each_call_counts_once_however_often_its_run_waits(chats):
    chats.go.set()
    script = call("wait"), call("invented_by_the_model"), *(call("refund", amount=n) for n in (1, 2)), call("ship")
    run = chats.ask(*script, conversation="c")
    for approve in (True, False):
        post(chats.ops, run, "approvals", call_id=run["pending"][0]["id"], approve=approve)
        run = chats.ann.rest(run["id"])
    post(chats.ops, run, "settlements", call_id=run["unsettled"][0]["id"], happened=True)
    chats.ask(call("wait", about=5), conversation="c")
    until(lambda: not samples(chats.root, "toolbound_runs_running")[None, None])
    assert samples(chats.root, "toolbound_calls_total") == {
        ("wait", "ok"): 1,
        ("wait", "invalid"): 1,
        ("(no such tool)", "invalid"): 1,
        ("refund", "ok"): 1,
        ("refund", "denied"): 1,
        ("ship", "unknown"): 1,
    }


def test_the_call_of_a_waiting_run_that_is_cancelled_counts_once(chats):
    run = chats.ask(call("refund", amount=1))
    for _ in range(2):
        post(chats.ann, run, "cancel")
    assert samples(chats.root, "toolbound_calls_total") == {("refund", "not_run"): 1}


def test_a_sub_agents_calls_count_once_too(chats, monkeypatch):
    helper = AsyncAgent(MODEL, chats.tools(), client=chats.fake.async_client()).as_tool("helper", "Helps.")
    monkeypatch.setattr(chats, "tools", lambda: [helper])
    chats.serve()
    run = chats.ask(call("helper", prompt="Refund."), call("invented"), call("refund", amount=1))
    post(chats.ops, run, "approvals", call_id=run["pending"][0]["id"], approve=True)
    until(lambda: ("helper", "ok") in samples(chats.root, "toolbound_calls_total"))
    counted = {("helper", "ok"): 1, ("refund", "ok"): 1, ("(no such tool)", "invalid"): 1}
    assert samples(chats.root, "toolbound_calls_total") == counted


def test_the_age_of_the_oldest_notice_is_shown_until_it_is_gone(chats, tmp_path):
    client = chats.fake.async_client()
    agent = AsyncAgent(MODEL, chats.tools(), client=client, journal=tmp_path / "own.db", notify=lambda notice: 1 / 0)
    with (
        in_thread(create_app(agent, authenticate=CALLERS.get)) as url,
        Api(url, "ann") as ann,
        Api(url, "root") as root,
    ):
        chats.fake.add(call("refund", amount=1))
        run = ann.rest(ann.start())
        sql(agent, "UPDATE notices SET created = created - 3600")
        assert 3600 <= samples(root, "toolbound_oldest_notice_seconds")[None, None] < 7200
        post(ann, run, "cancel")
        assert samples(root, "toolbound_oldest_notice_seconds")[None, None] == 0
